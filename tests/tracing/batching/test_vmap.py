"""Tests that `vmap` equals a loop, even with control flow, state, draws, custom code and files."""

import pickle

import numpy as np
import pytest
import scipy.special
import scipy.stats

import unified_api as ua
from unified_api import errors
from unified_api.testing import assert_close

RNG = np.random.default_rng(0)
X = np.array([4.0, -1.0, 0.25, 0.0, 9.0])


def loop(f, *batches):
    return ua.tree.map(lambda *ys: np.stack(ys), *[ua.run(f, *xs) for xs in zip(*batches)])


def test_axes_follow_a_prefix_of_the_trees(ua_mode):
    a, b, c = RNG.normal(size=(3, 4)), RNG.normal(size=(2, 3)), RNG.normal(size=4)
    f = lambda p, c, *, scale: {"u": p["a"] * c * scale, "v": (p["b"], ua.sum(c), "text")}
    mapped = ua.vmap(f, [{"b": -1, "a": 0}, None], {"u": 1, "v": (0, None, 0)})
    result = ua_mode.run(lambda p, c: mapped(p, c, scale=2.0), {"a": a, "b": b}, c)
    assert_close(result, {"u": (2 * a * c).T, "v": (b.T, c.sum(), "text")})


def test_what_is_not_mapped_is_repeated(ua_mode):
    assert_close(
        ua_mode.run(ua.vmap(lambda x: (1.5, np.arange(2))), X[:2]),
        loop(lambda x: (1.5, np.arange(2)), X[:2]),
    )


def test_nested_maps_keep_their_axes_apart(ua_mode):
    outer = lambda xs, ys: ua.vmap(lambda x: ua.vmap(lambda y: x * y + x)(ys))(xs)
    assert_close(ua_mode.run(outer, X, X[:3]), X[:, None] * X[:3] + X[:, None])


def test_no_examples(ua_mode):
    f = lambda x: ua.cond(
        x[0] > 0, ua.sqrt, ua.negative, ua.while_loop(lambda s: s[0] < 1, ua.exp, x)
    )
    assert ua_mode.run(ua.vmap(f), np.zeros((0, 3))).shape == (0, 3)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: ua.vmap(ua.add)(X, X[:2]), errors.ShapeError, r"5 in args\[0\], 2 in args\[1\]"),
        (
            lambda: ua.vmap(ua.add)(X[:2], [1.0, 2.0]),
            errors.ShapeError,
            r"args\[1\]\[0\] has shape",
        ),
        (lambda: ua.vmap(ua.sin, 1)(X), errors.ShapeError, "no axis 1"),
        (lambda: ua.vmap(ua.sin, None)(X), errors.ArgumentError, "no positional argument"),
        (lambda: ua.vmap(ua.sin, (0, 0))(X), errors.ArgumentTypeError, "in_axes"),
        (lambda: ua.vmap(ua.sin, 0, None)(X), errors.ArgumentError, "differs between examples"),
        (lambda: ua.vmap(lambda x: x if x > 0 else -x)(X), errors.TracedValueError, "ua.cond"),
        (lambda: ua.vmap(np.asarray)(X), errors.TracedValueError, "one for each example"),
        (lambda: ua.vmap(lambda x: x[x > 0])(np.eye(2)), errors.TracedValueError, "each example"),
    ],
)
def test_bad_input(call, error, text):
    with pytest.raises(error, match=text):
        call()


def test_an_example_that_escapes_cannot_be_used():
    kept = []
    ua.vmap(lambda x: kept.extend([x, ua.Variable(x)]))(X)
    for leaked in kept:
        with pytest.raises(errors.TracedValueError, match="vmap"):
            leaked + 1


def test_immediately_nothing_is_traced():
    seen = []

    def f(x, w):
        def branch():
            seen.append(float(w * 2))
            return x * 2

        return ua.while_loop(
            lambda s: s < 5, lambda s: s + (w + 1).item(), ua.cond(x > 0, branch, lambda: x)
        )

    assert_close(ua.vmap(f, (0, None))(X, ua.asarray(1.0)), np.array([8, 5, 6.5, 6, 18]))
    assert seen == [2.0]


def test_an_untaken_branch_leaks_no_nan(ua_mode):
    f = lambda w, x: ua.cond(x > 0, lambda: ua.sqrt(w * x) * ua.log(x), lambda: w * x * x)
    each = loop(lambda x: ua.grad(f, (0, 1))(2.0, x), X)
    assert_close(ua_mode.run(ua.vmap(ua.grad(f, (0, 1)), (None, 0)), np.float64(2), X), each)
    total = ua.grad(lambda w, x: ua.sum(ua.vmap(f, (None, 0))(w, x)), (0, 1))
    assert_close(ua_mode.run(total, np.float64(2), X), (each[0].sum(), each[1]))
    along = lambda x: ua.jvp(ua.vmap(lambda x: f(2.0, x)), (x,), (np.ones(5),))[1]
    assert_close(ua_mode.run(along, X), each[1])


def test_a_shared_derivative_that_is_infinite_stays_with_the_examples_that_take_it(ua_mode):
    f = lambda w, x: ua.cond(x > 0, lambda: ua.sqrt(w), lambda: w)
    found = ua_mode.run(ua.vmap(ua.grad(f), (None, 0)), np.float64(0), X[:2])
    assert found.tolist() == [np.inf, 1]


def test_only_a_taken_branch_raises(ua_mode):
    table = ua.asarray([10.0, 20.0])
    f = ua.vmap(lambda i: ua.cond(i < 5, lambda: table[i], lambda: -1.0))
    assert ua_mode.run(f, np.array([7, 1, 9])).tolist() == [-1, 20, -1]
    assert ua_mode.run(f, np.array([7, 8, 9])).tolist() == [-1, -1, -1]
    assert ua_mode.run(ua.vmap(f), np.array([[7, 8], [9, 0]])).tolist() == [[-1, -1], [-1, 10]]
    with pytest.raises(errors.IndexingError, match="3"):
        ua_mode.run(f, np.array([7, 1, 3]))


def test_a_loop_in_an_untaken_branch_need_not_end(ua_mode):
    double = lambda x: ua.while_loop(lambda s: s < 10, lambda s: s * 2, x)
    f = lambda x: ua.cond(x > 0, double, ua.negative, x)
    assert_close(ua_mode.run(ua.vmap(f), X), loop(f, X))


def test_each_example_takes_its_own_steps(ua_mode):
    def f(x):
        step = lambda s: (ua.sqrt(s[0] - 1) * x[1], s[1] + 1)  # which is NaN after the last
        return ua.while_loop(lambda s: s[0] > 1.5, step, (x[0], 0), max_steps=9)

    xs = np.array([[900.0, 1.1], [0.5, 1.0], [3.0, 0.7]])
    assert_close(ua_mode.run(ua.vmap(f), xs), loop(f, xs))
    gradients = loop(ua.grad(lambda x: f(x)[0]), xs)
    assert_close(ua_mode.run(ua.vmap(ua.grad(lambda x: f(x)[0])), xs), gradients)
    assert_close(ua_mode.run(ua.grad(lambda xs: ua.vmap(f)(xs)[0].sum()), xs), gradients)


def test_scan(ua_mode):
    def f(w, xs):
        step = lambda c, x: ((ua.tanh(c[0] @ w + x), c[1] + 1), (c[0] * x, c[1]))
        (h, count), (ys, counts) = ua.scan(step, (ua.zeros(2), 0), xs, reverse=True)
        return ua.sum(h) + ua.sum(ys * counts[:, None]) / count

    w, xs = RNG.normal(size=(2, 2)), RNG.normal(size=(3, 4, 2))
    each = loop(lambda x: ua.value_and_grad(f)(w, x), xs)
    assert_close(ua_mode.run(ua.vmap(ua.value_and_grad(f), (None, 0)), w, xs), each)
    total = ua.grad(lambda w, xs: ua.vmap(f, (None, 0))(w, xs).sum())
    assert_close(ua_mode.run(total, w, xs), each[1].sum(0))


def test_effects_happen_for_the_examples_that_reach_them(ua_mode, capsys):
    def f(x):
        ua.debug.print("once")
        ua.cond(x > 1, lambda: ua.debug.print("large", x), lambda: None)
        return ua.while_loop(lambda s: s < 0.5, lambda s: (ua.debug.print("at", s), s + 1)[1], x)

    ua_mode.run(ua.vmap(f), X)
    lines = ["once", "large 4.0", "large 9.0", "at -1.0", "at 0.25", "at 0.0", "at 0.0"]
    assert capsys.readouterr().out.splitlines() == lines


def test_variables(ua_mode):
    calls, w = ua.Variable(0), ua.Variable(2.0)

    def f(x):
        calls.assign_add(1)
        total = ua.Variable(x)
        ua.scan(lambda c, _: (c, total.assign_add(x) or calls.assign_add(10)), x, length=2)
        return total * w

    assert_close(ua_mode.run(ua.vmap(f), X), 6 * X)
    assert calls.value.item() == 21
    each = ua.vmap(ua.grad(lambda w, x: w * w * x), (None, 0))
    assert_close(ua_mode.run(lambda x: each(w, x), X), 4 * X)
    assert_close(
        ua_mode.run(lambda x: ua.grad(lambda w: ua.vmap(lambda x: w * x)(x).sum())(w), X), X.sum()
    )


@pytest.mark.parametrize("how", ["value", "branch", "compiled"])
def test_an_assignment_that_differs_between_examples_raises(ua_mode, how):
    v = ua.Variable(0.0)
    branch = lambda x: ua.cond(x > 0, lambda: v.assign(1.0), lambda: None)
    f = {"value": v.assign, "branch": branch, "compiled": ua.function(v.assign_add)}[how]
    with pytest.raises(errors.TraceError, match="differs between examples"):
        ua_mode.run(ua.vmap(f), X)
    assert v.value.item() == 0


def sampler(generator):
    def f(x):
        first = generator.uniform() + ua.cond(x > 0, generator.uniform, lambda: 0.0)
        redraw = lambda _: generator.uniform()
        return first, ua.while_loop(lambda u: u > 0.3, redraw, 1.0), ua.vmap(redraw)(ua.ones(2))

    return f


def test_each_example_draws_its_own_numbers_in_every_mode(ua_mode):
    ours, reference = ua.random.Generator(1), ua.random.Generator(1)
    found = [
        ua_mode.run(ua.vmap(sampler(ours)), X),
        ua_mode.run(ua.vmap(ua.function(sampler(ours))), X),
    ]
    assert_close(found, [ua.vmap(sampler(reference))(X) for _ in range(2)])
    assert len(np.unique(np.concatenate(ua.tree.leaves(found), None))) == 40
    assert ours.uniform().item() == reference.uniform().item()


def test_mapped_draws_are_independent():
    generator = ua.random.Generator(2)
    draws = np.asarray(ua.vmap(lambda _: generator.normal(200))(np.zeros(200)))
    assert scipy.stats.kstest(draws.ravel(), "norm").pvalue > 0.01
    assert max(np.abs(np.corrcoef(x) - np.eye(200)).max() for x in (draws, draws.T)) < 0.35


def test_a_draw_that_no_example_makes_does_not_count(ua_mode):
    generator = ua.random.Generator(3)
    ua_mode.run(ua.vmap(lambda x: ua.cond(x > 99, generator.uniform, lambda: x)), X)
    assert generator.uniform().item() == ua.random.Generator(3).uniform().item()


def test_a_generator_made_inside_is_pure(ua_mode):
    f = lambda seed: (ua.random.Generator(seed).normal(3), ua.random.Generator(7).uniform())
    assert_close(ua_mode.run(ua.vmap(f), np.arange(3)), loop(f, np.arange(3)))


def test_a_saved_or_pickled_graph_maps_and_draws_as_its_function_does(tmp_path):
    graph = ua.function(sampler(ua.random.Generator(1))).trace(X[0])
    ua.save(graph, tmp_path / "g")
    expected = ua.vmap(sampler(ua.random.Generator(1)))(X)
    for copy in (ua.load(tmp_path / "g"), pickle.loads(pickle.dumps(graph))):
        assert_close(ua.vmap(copy)(X), expected)


def test_a_custom_op_loops(ua_mode):
    softmax = ua.custom_op(
        scipy.special.softmax, vjp=lambda g, x, outputs: outputs * (g - g @ outputs)
    )
    xs, f = RNG.normal(size=(3, 4)), lambda op: lambda x: ua.sum(op(x) ** 2)
    expected = loop(ua.value_and_grad(f(ua.nn.softmax)), xs)
    assert_close(ua_mode.run(ua.vmap(ua.value_and_grad(f(softmax))), xs), expected)
    assert_close(ua_mode.run(ua.grad(lambda xs: ua.vmap(f(softmax))(xs).sum()), xs), expected[1])


@ua.custom_gradient(surrogate=True)
def scaled_with_unit_gradients(x, w):
    y = ua.sin(x * w)
    return y, lambda g: (g / ua.linalg.vector_norm(g), g * y)


def test_a_custom_backward_sees_one_example(ua_mode, tmp_path):
    xs, w = RNG.normal(size=(2, 3, 4)), np.float64(0.7)
    f = lambda x, w: ua.sum(scaled_with_unit_gradients(x, w) * x)
    each = loop(lambda x: ua.grad(f, (0, 1))(x, w), xs.reshape(6, 4))
    total = lambda xs, w: ua.vmap(ua.vmap(f, (0, None)), (0, None))(xs, w).sum()
    ua.save(ua.function(total).trace(xs, w), tmp_path / "g")
    for function in (total, ua.function(total), ua.load(tmp_path / "g")):
        found = ua_mode.run(ua.grad(function, (0, 1)), xs, w)
        assert_close(found, (each[0].reshape(xs.shape), each[1].sum()))


@pytest.mark.parametrize("shape", [(None, 3), (4, None), (None, None)])
def test_unknown_sizes(shape, tmp_path):
    def f(x):
        noise = generator.normal(ua.shape(x))
        y = ua.cond(x[0] > 0, ua.sin, ua.cos, ua.reshape(x, (1, -1))[0] + noise)
        return ua.mean(y * ua.scan(lambda c, x: (c * x, c), 1.0, x)[1]), 2.0

    xs, spec = RNG.normal(size=(4, 3)), ua.TensorSpec(shape, ua.float64)
    total = lambda xs: ua.vmap(f)(xs)[0].sum()
    for g in (ua.vmap(f), ua.vmap(ua.grad(f, has_aux=True)), ua.grad(total)):
        generator = ua.random.Generator(0)
        ua.save(ua.function(g).trace(spec), tmp_path / "g")
        assert_close(ua.load(tmp_path / "g")(xs), g(xs))


def test_unknown_sizes_must_turn_out_equal():
    graph = ua.function(ua.vmap(ua.add)).trace(*[ua.TensorSpec((None,), ua.float64)] * 2)
    with pytest.raises(errors.ShapeError, match="one size"):
        graph(X, X[:1])


def test_check_numerics_names_the_op_and_passes_an_untaken_branch(ua_mode):
    with ua.debug.check_numerics():
        ua_mode.run(ua.vmap(ua.grad(lambda x: ua.cond(x > 0, ua.log, ua.sin, x))), X)
    with pytest.raises(errors.NumericsError, match="sqrt made a NaN"), ua.debug.check_numerics():
        ua_mode.run(ua.vmap(ua.sqrt), X)

    def inside(x):
        with ua.debug.check_numerics():
            return ua.sum(x)

    with pytest.raises(errors.NumericsError, match="sum made an infinity"):
        ua_mode.run(ua.vmap(inside), np.array([[np.inf, 1], [1e308, 1e308]]))


def test_an_out_axis_that_the_result_lacks_is_named():
    with pytest.raises(ua.errors.ShapeError, match="vmap: out_axes is 2 for result"):
        ua.vmap(ua.sin, out_axes=2)(np.ones((2, 3)))
