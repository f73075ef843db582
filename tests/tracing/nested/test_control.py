"""Tests `cond`, `while_loop` and `scan`, and their gradients."""

import dataclasses

import numpy as np
import pytest

import unified_api as ua
from unified_api.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError
from unified_api.testing import assert_close

X = np.array([0.5, -1.0, 2.0])


@dataclasses.dataclass
class State:
    total: object
    seen: object


def test_while_loop(ua_mode):
    def model(a, b, **options):
        step = lambda s: (s[0] + s[1] + 1, s[1])
        return ua.while_loop(lambda s: s[0] < s[1], step, (a, b), **options)[0]

    def cases(a, b):
        return model(a, b), model(b, a), model(a - 20, b, max_steps=4), model(b, a, max_steps=0)

    assert_close(ua_mode.run(cases, np.int64(2), np.int64(5)), (8, 5, 6, 5))


def decayed(end, max_steps=256):
    """Euler's steps of 0.001 for `y' = -y`."""
    step = lambda s: (s[0] + 0.001, s[1] * 0.999)
    return ua.while_loop(lambda s: s[0] < end, step, (0.0, end), max_steps)[1]


@pytest.mark.parametrize(
    "model",
    [
        decayed,
        lambda end: decayed(end, max_steps=0),
        lambda end: [decayed(end), end][1],
        ua.grad(decayed),
        lambda end: ua.jvp(decayed, (end,), (end,)),
        lambda end: ua.vmap(decayed)(ua.stack([end / 100, end])),
        lambda end: ua.vmap(ua.grad(decayed))(ua.stack([end / 100, end])),
    ],
    ids=["plain", "no steps", "unused", "grad", "jvp", "vmap", "vmap of grad"],
)
def test_a_loop_that_max_steps_cuts_short_raises(ua_mode, model):
    with pytest.raises(ua.errors.NumericsError, match="put the cap in the condition"):
        ua_mode.run(model, np.float64(1))


def test_max_steps_binds_only_the_examples_that_reach_the_loop(ua_mode):
    model = lambda end: ua.cond(end < 0.1, decayed, ua.negative, end)
    assert_close(ua_mode.run(ua.vmap(model), np.array([1, 0.0025])), [-1, 0.0025 * 0.999**3])


def test_scan_over_trees(ua_mode):
    def step(state, x):
        return State(state.total + x["a"] * x["b"][0], state.seen + 1), [state.total, None]

    def model(a, b):
        return (
            ua.scan(step, State(0.0, 0), {"a": a, "b": (b,)}, reverse=True),
            ua.scan(lambda n, _: (2 * n, n), 1, length=3),
            ua.scan(lambda c, x: (c + x, ua.stack([c, x])), 7.0, a[:0]),
        )

    assert_close(
        ua_mode.run(model, X, np.array([2, 3, 4])),
        ((State(6, 3), [[5, 8, 0], None]), (8, [1, 2, 4]), (7, np.zeros((0, 2)))),
    )


@pytest.mark.parametrize("last", [1.0, None])
def test_branches_that_order_their_keys_differently(last):
    def model(x):
        return ua.cond(x > 0, lambda: [{"a": x, "b": last}], lambda: [{"b": last, "a": x}])

    assert [list(model(x)[0]) for x in (1.0, -1.0)] == [["a", "b"], ["b", "a"]]
    for both_branches in (lambda: ua.function(model)(X[0]), lambda: ua.vmap(model)(X)):
        with pytest.raises(ArgumentTypeError, match="Write the keys in one order"):
            both_branches()


def test_they_stay_subgraphs():
    def model(xs):
        total = ua.scan(lambda c, x: (ua.cond(x > 0, ua.add, ua.multiply, c, x), None), 0.0, xs)[0]
        return ua.while_loop(lambda t: t > 1, ua.sqrt, total)

    graph = ua.function(model).trace(ua.TensorSpec((1000,), ua.float64))
    assert [node.op.name for node in graph.nodes] == ["scan", "greater", "while_loop"]
    text = str(ua.export.to_stablehlo(graph))
    assert text.count("stablehlo.while") == 2 and "stablehlo.case" in text


def test_nested_with_captures_variables_and_a_generator(ua_mode):
    def model(xs, scale, count, generator):
        def halve(x):
            count.assign_add(1)
            return x / 2

        def step(total, x):
            shrink = lambda: ua.while_loop(lambda x: x > 0.1 * count, halve, x * scale)
            y = ua.cond(x > 0, shrink, generator.uniform)
            return total + y * count, y

        return ua.scan(step, 0.0, xs), count.value

    reference = ua.random.Generator(3)
    ys, second = [0.1875, reference.uniform().item(), 0.375], reference.uniform()
    count, generator = ua.Variable(0), ua.random.Generator(3)
    result = ua_mode.run(model, X, np.float64(3), count, generator)
    assert_close(result, ((np.dot(ys, [3, 3, 7]), ys), 7))
    assert_close([count, generator.uniform()], [7, second])


def test_a_condition_may_assign(ua_mode):
    tests = ua.Variable(0)
    ua_mode.run(ua.while_loop, lambda i: tests.assign_add(1) or i < 3, lambda i: i + 1, 0)
    assert tests.item() == 4


def test_only_what_runs_can_fail(ua_mode):
    @ua.function
    def model(x, i, look):
        forever = lambda: ua.while_loop(lambda j: x[j] < 9, lambda j: j + 1, i)
        return ua.cond(look, forever, lambda: i)

    assert model(X, np.int64(7), np.False_).item() == 7
    with pytest.raises(IndexError, match="index 3 is out of range"):
        model(X, np.int64(0), np.True_)


def recurrence(xs, w):
    def step(h, x):
        h = ua.cond(x > 0, lambda: ua.sin(h * w) + x, lambda: h * x)
        return h, h * w

    h, ys = ua.scan(step, w, xs)
    return h + ua.sum(ys * ys)


def unrolled(xs, w):
    h, total = w, 0.0
    for x, positive in zip(xs, X > 0):
        h = ua.sin(h * w) + x if positive else h * x
        total = total + (h * w) ** 2
    return h + total


def test_second_order_through_scan_and_cond(ua_mode):
    def derivatives(f):
        def first(xs, w):
            by_xs, by_w = ua.grad(f, (0, 1))(xs, w)
            return ua.sum(by_xs) * by_w

        return ua.value_and_grad(first, (0, 1))

    with ua.ImmediateContext("numpy"):
        expected = derivatives(unrolled)(X, np.float64(0.7))
    assert_close(ua_mode.run(derivatives(recurrence), X, np.float64(0.7)), expected)


def test_a_compiled_loop_under_an_immediate_tape():
    hessians = [ua.hessian(f)(X, np.float64(0.7)) for f in (ua.function(recurrence), unrolled)]
    assert_close(*hessians)


def test_second_order_through_a_bounded_while_loop(ua_mode):
    def power(x):
        return ua.while_loop(lambda y: y < 10, lambda y: y * x, x, max_steps=9)

    assert_close(ua_mode.run(ua.value_and_grad(ua.grad(power)), np.float64(2)), (32, 48))


def test_the_gradient_of_a_variable_that_a_loop_reads_and_assigns(ua_mode):
    v = ua.Variable(1.0)

    def model(xs):
        with ua.GradientTape() as tape:
            total, _ = ua.scan(lambda c, x: (c + x * v * v, v.assign_add(1)), 0.0, xs)
        return tape.gradient(total, v), v.value

    assert_close(ua_mode.run(model, X), (2 * X @ [1, 2, 3], 4))


def test_what_is_not_selected_adds_no_nan(ua_mode):
    def loss(x):
        root = ua.sqrt(x)
        chosen = ua.cond(x[1] > 0, lambda: ua.where(x > 0, root, 0), lambda: root)
        skipped = ua.cond(x[1] < 0, lambda: root, lambda: x)
        looped, _ = ua.scan(lambda c, _: (c + ua.where(x > 0, root, 0), ua.log(c)), x, length=2)
        return ua.sum(chosen + skipped + looped)

    assert_close(ua_mode.run(ua.grad(loss), np.array([0.0, 4.0])), [2, 2.75])


def sized(x):
    n = ua.shape(x)[0]
    grown = ua.cond(x[0] > 0, lambda: ua.sum(ua.arange(2 * n) * x[0]), lambda: x[0])
    looped, _ = ua.scan(lambda c, _: (c * ua.mean(ua.ones(n + 1) * x[1]), None), x, length=n)
    shrunk = ua.while_loop(lambda y: ua.sum(y) > 1, lambda y: y / ua.full(n * 1, 2.0), x, 5)
    return grown + ua.sum(looped + shrunk) + ua.scan(lambda c, e: (c * e, None), 1.0, x)[0]


@pytest.mark.parametrize("backend", ["numpy", "jax"])
def test_partial_shapes(backend):
    model = ua.value_and_grad(sized)
    graph = ua.function(model).trace(ua.TensorSpec((None,), ua.float64))
    for x in (X, X[:2]) if backend == "numpy" else (X,):
        expected = model(x)
        with ua.ImmediateContext(backend):
            assert_close(graph(x), expected)


def test_a_static_size_stays_a_size_in_a_branch():
    assert_close(ua.function(sized)(X), sized(ua.asarray(X)))


@pytest.mark.parametrize(
    ("error", "message", "model"),
    [
        (DTypeError, "must be a bool", lambda x: ua.cond(x[0], abs, abs, x)),
        (ShapeError, "one value", lambda x: ua.cond(x > 0, abs, abs, x)),
        (ShapeError, "come back", lambda x: ua.while_loop(lambda s: True, ua.sum, x)),
        (ArgumentError, "negative", lambda x: ua.while_loop(ua.any, abs, x, max_steps=-1)),
        (DTypeError, "int64 and then float64", lambda x: ua.scan(lambda c, e: (c + e, e), 0, x)),
        (ArgumentTypeError, "structure", lambda x: ua.scan(lambda c, e: ([c], e), (0,), x)),
        (ArgumentTypeError, "a pair", lambda x: ua.scan(lambda c, e: c, 0, x)),
        (ArgumentTypeError, "close over", lambda x: ua.scan(lambda c, e: (c, e), "text", x)),
        (ShapeError, "one length", lambda x: ua.scan(lambda c, e: (c, e), 0, (x, x[1:]))),
        (ShapeError, "first axis", lambda x: ua.scan(lambda c, e: (c, e), 0, x[0])),
        (ArgumentError, "length", lambda x: ua.scan(lambda c, e: (c, e), 0)),
    ],
)
def test_misuse(ua_mode, error, message, model):
    with pytest.raises(error, match=message):
        ua_mode.run(model, X)
