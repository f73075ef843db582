"""Tests the checker on models in our own ops, and that it names the op at fault."""

import inspect

import numpy as np
import pytest

import unified_api as ua
from benchmarks.checker.corpus import normal
from unified_api.gradients.checker.explain import blame

X, W = normal(2, 3), normal(3, 2)


def sine(factor=1.0, name="sine"):
    return ua.custom_op(np.sin, vjp=lambda g, x: (factor * g * np.cos(x),), name=name)


def ops_blamed(report):
    assert report.verdict == "fail", report
    return {finding.op for finding in report.findings} - {None}


def test_a_nested_model_to_second_order(ua_mode):
    def model(params, x, labels, *, temperature):
        logits = ua.tanh(x @ params["w"]) * params["gain"] / temperature
        return {"loss": ua.nn.sparse_softmax_cross_entropy(logits, labels), "logits": logits}

    params, labels = {"w": W, "gain": 1.5}, np.array([1, 0])
    assert ua.check_gradients(model, params, X, labels, kwargs={"temperature": 2}, order=2)


def test_complex_values():
    z = X + 1j * W.T
    assert ua.check_gradients(lambda z: ua.exp(z) * ua.conj(z) + ua.abs(z), z, order=2)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [ua.float16, ua.bfloat16, ua.float32])
def test_narrow_dtypes(dtype):
    assert ua.check_gradients(lambda x: ua.tanh(x) * x, X.astype(dtype), order=2, probe=True)
    assert ops_blamed(ua.gradient_report(sine(2), X.astype(dtype))) == {"sine"}


@pytest.mark.parametrize("shape", [(), (0,), (2, 0)])
def test_scalar_and_empty_inputs(shape):
    assert ua.check_gradients(ua.multiply, np.ones(shape), 2.0, order=2, probe=True)


def test_a_cut_gradient_fails():
    report = ua.gradient_report(lambda x: ua.stop_gradient(x) * x, X)
    assert "0.5 times" in report.findings[0].diagnosis


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_variables_are_checked_and_left_as_they_were(ua_mode, dtype):
    given, captured = ua.Variable(X.astype(dtype)), ua.Variable(W.astype(dtype))
    steps, wrong = ua.Variable(1), sine(2)

    def model(x, op=ua.sin):
        steps.assign_add(1)
        return x @ op(captured) * steps.value

    assert ua.check_gradients(model, given)
    report = ua.gradient_report(model, given, kwargs={"op": wrong})
    assert [(each.argument, each.op) for each in report.findings] == [
        ("captured variable 0", "sine")
    ]
    assert steps.value.item() == 1 and (np.asarray(given.value) == X.astype(dtype)).all()


def test_the_state_of_a_generator_is_replayed(ua_mode):
    generator = ua.random.Generator(0)
    assert ua.check_gradients(lambda x: ua.sin(x * generator.normal(x.shape)), X)
    ua.testing.assert_close(generator.normal((2,)), ua.random.Generator(0).normal((2,)))


def test_pythons_own_randomness_is_inconclusive_even_in_a_trace():
    random = np.random.default_rng(0)
    report = ua.gradient_report(lambda x: x * random.random(), X, mode="numpy-traced")
    assert "f is random" in report.reasons[0]


@pytest.mark.slow
def test_one_wrong_op_of_fifty_is_named():
    ops = [sine(1.01 if number == 31 else 1, f"op{number:02}") for number in range(50)]

    def model(x):
        for op in ops:
            x = x + op(x) / 8
        return x

    report = ua.gradient_report(model, X[0])
    assert ops_blamed(report) == {"op31"}
    assert [op.name for op in ops if op.name in str(report)] == ["op31"]


def test_blame_gives_the_line_and_the_argument(ua_mode):
    line = inspect.currentframe().f_lineno + 2

    @ua.custom_gradient
    def product(a, b):
        return a * b, lambda g: (g * b, -g * a)

    inner = ua.function(lambda x: product(ua.exp(x), x))
    (finding,) = ua.gradient_report(lambda x: sine()(inner(x)), X).findings
    assert (finding.op, finding.op_argument) == ("product", "b")
    assert finding.location == f"{__file__}:{line}"
    assert "sign is flipped" in finding.diagnosis


def test_ops_whose_mistakes_play_no_part_are_not_blamed():
    scaled = ua.custom_op(np.multiply, vjp=lambda g, x, scale: (g * scale, None), name="scaled")
    unused, wrong = sine(3, "unused"), sine(2, "wrong")
    model = lambda x: wrong(scaled(x, np.full(3, 2.0))) + 0 * ua.stop_gradient(unused(x))
    assert ops_blamed(ua.gradient_report(model, X)) == {"wrong"}


def test_two_wrong_ops_are_both_named():
    first, second = sine(2, "first"), sine(3, "second")
    assert ops_blamed(ua.gradient_report(lambda x: second(first(x)), X)) == {"first", "second"}


def test_an_op_in_a_loop_is_named():
    wrong = sine(2)
    model = lambda xs: ua.scan(lambda total, x: (wrong(total + x), None), ua.zeros(3), xs)[0]
    assert ops_blamed(ua.gradient_report(model, X, mode="numpy-traced")) == {"sine"}


def test_an_op_is_named_for_a_wrong_shape_and_at_a_probe():
    short = ua.custom_op(np.sin, vjp=lambda g, x: (g[0],), name="short")
    assert ops_blamed(ua.gradient_report(lambda x: short(sine()(x)), X)) == {"short"}
    naive = ua.custom_op(np.abs, vjp=lambda g, x: (g * x / np.abs(x),), name="naive")
    assert ops_blamed(ua.gradient_report(lambda x: naive(2 * x), X, probe=True)) == {"naive"}


def test_second_order_of_custom_gradients():
    @ua.custom_gradient
    def frozen(x):
        return ua.exp(x), lambda g: g * ua.stop_gradient(ua.exp(x))

    assert ua.gradient_report(frozen, X)
    (finding,) = ua.gradient_report(frozen, X, order=2).findings
    assert (finding.order, finding.op) == (2, "frozen")
    opaque = ua.gradient_report(sine(), X, order=2)
    assert opaque.verdict == "inconclusive" and "cannot be differentiated" in opaque.reasons[0]


def test_a_surrogate_is_let_through_but_hides_nothing():
    body = lambda x: (ua.sign(x), lambda g: g)
    marked, unmarked = ua.custom_gradient(body, surrogate=True), ua.custom_gradient(body)
    report = ua.check_gradients(lambda x: marked(x) * ua.sin(x), X, mode="jax-traced")
    assert "is a surrogate" in report.notes[0]
    assert ua.gradient_report(lambda x: unmarked(x) * ua.sin(x), X).verdict == "fail"
    assert ops_blamed(ua.gradient_report(lambda x: marked(sine(2)(x)), X)) == {"sine"}


def test_arguments_that_are_right_only_up_to_rounding_share_one_note():
    saturated = [np.float32([9.5, 10])] * 3
    flat = ua.custom_op(np.tanh, vjp=lambda g, x: (g * (1 - np.tanh(x) ** 2),))
    report = ua.check_gradients(lambda xs: [flat(x) for x in xs], saturated)
    (note,) = (note for note in report.notes if "right in float64" in note)
    assert "like that of 2 more" in note


@pytest.mark.parametrize("dtype", [ua.float16, ua.bfloat16])
def test_a_cast_within_f_sets_the_resolution(ua_mode, dtype):
    narrowed = lambda op: lambda x: ua.astype(op(ua.astype(x, dtype)) @ W.astype(dtype), x.dtype)
    report = ua.check_gradients(narrowed(ua.sin), X, order=2)
    assert 1e-4 < report.resolution < 0.3
    assert ops_blamed(ua.gradient_report(narrowed(sine(2)), X)) == {"sine"}


def test_a_backward_that_draws_a_new_mask_fails(ua_mode):
    generator = ua.random.Generator(0)
    mask = lambda: ua.astype(generator.uniform(X.shape) > 0.5, X.dtype)

    @ua.custom_gradient
    def dropout(x, *, redraws):
        first = mask()
        return x * first, lambda g: g * (mask() if redraws else first)

    assert ua.gradient_report(dropout, X, kwargs={"redraws": False})
    assert ua.gradient_report(dropout, X, kwargs={"redraws": True}).verdict == "fail"


def test_each_finding_names_its_own_argument_of_the_op():
    wrong = ua.custom_op(np.multiply, vjp=lambda g, x, y: (2 * g * y, -g * x))
    report = ua.gradient_report(lambda a, b: wrong(b, ua.sin(a)), X, X + 1)
    assert [(each.argument, each.op_argument) for each in report.findings] == [
        ("a", "1"),
        ("b", "0"),
    ]
    assert "sign is flipped" in report.findings[0].diagnosis
    assert "2 times" in report.findings[1].diagnosis


def test_an_op_that_raises_alone_leaves_the_report_without_a_culprit():
    def kernel(x):
        if not is_open:
            raise RuntimeError("the device is closed")
        return np.sin(x)

    def model(x):
        is_open.append(True)
        y = op(x)
        is_open.clear()
        return y

    is_open, op = [], ua.custom_op(kernel, vjp=lambda g, x: (g,))
    report = ua.gradient_report(model, X)
    assert ops_blamed(report) == set() and "the device is closed" in str(report)


def test_a_probe_finds_a_kernel_that_ignores_strides():
    kernel = lambda x: np.sin(x.ravel(order="K")).reshape(x.shape)
    flat = ua.custom_op(kernel, vjp=lambda g, x: (g * np.cos(x),), name="flat")
    assert ua.gradient_report(flat, X)
    assert ops_blamed(ua.gradient_report(flat, X, probe=True)) == {"flat"}


TOKENS = np.array([[0, 2, 1], [3, 0, 0]])


def embedding():
    return ua.nn.Embedding(4, 3, padding_idx=0, rng=ua.random.Generator(0))


def test_the_padding_of_an_embedding_is_a_constant(ua_mode):
    layer = embedding()
    report = ua.check_gradients(lambda layer: ua.sin(layer(TOKENS)), layer)
    assert report.unmoved[0] == "layer.weight[0]"
    gradient = ua.grad(lambda layer: ua.sum(layer(TOKENS)))(layer)
    assert np.asarray(gradient.weight)[:, 0].tolist() == [0, 1, 1, 1]


@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    "use",
    [
        lambda layer: layer(TOKENS),
        lambda layer: layer(TOKENS) @ layer.weight.T,
        lambda layer: ua.vmap(layer)(TOKENS),
        lambda layer: ua.function(layer)(TOKENS),
        lambda layer: ua.scan(lambda h, t: (ua.tanh(h + layer(t)), h), ua.zeros((3, 3)), TOKENS),
    ],
    ids=["plain", "tied", "mapped", "compiled", "in a loop"],
)
def test_an_embedding_passes_however_it_is_reached(use):
    layer = embedding()
    ua.check_gradients(lambda: use(layer), order=2, forward=True)
    ua.check_gradients(use, ua.tree.map(ua.asarray, layer))
    wrong = lambda: sine(2)(ua.tree.leaves(use(layer))[0])
    assert ops_blamed(ua.gradient_report(wrong)) == {"sine"}


def saved_and_loaded(f, spec, folder):
    ua.save(ua.function(f).trace(spec), folder / "model.graph")
    return ua.load(folder / "model.graph")


@pytest.mark.parametrize(
    ("use", "spec"),
    [
        (lambda layer, t: layer(t), TOKENS),
        (lambda layer, t: layer(t), ua.TensorSpec((None, None), ua.int64)),
        (lambda layer, t: layer(TOKENS), TOKENS),
        (lambda layer, t: ua.scan(lambda h, x: (h, layer(x)), 0.0, t)[1], TOKENS),
        (lambda layer, t: ua.cond(t[0, 0] == 0, layer, lambda x: layer(x) * 2, t), TOKENS),
    ],
    ids=["plain", "of unknown size", "constant tokens", "in a loop", "in a branch"],
)
def test_the_padding_is_a_constant_in_a_loaded_graph(use, spec, tmp_path):
    layer = ua.nn.Embedding(4, 1, padding_idx=2, rng=ua.random.Generator(0))
    loaded = saved_and_loaded(lambda t: use(layer, t), spec, tmp_path)
    assert ua.check_gradients(lambda: loaded(TOKENS)).unmoved[0] == "captured variable 0[2]"


@pytest.mark.parametrize(
    "index_and_mask",
    [
        lambda t: (t, t < 2),
        lambda t: (t, t[::-1] == 0),
        lambda t: (TOKENS, TOKENS < 2),
        lambda t: ((t, t // 2), t == 0),
    ],
    ids=["two rows", "other tokens", "two constant rows", "two indices"],
)
def test_other_stopped_rows_fail_in_a_loaded_graph(index_and_mask, tmp_path):
    matrix, cube = ua.Variable(normal(4, 1)), ua.Variable(normal(4, 2, 1))

    def lookup(t):
        index, mask = index_and_mask(t)
        rows = cube[index] if isinstance(index, tuple) else matrix[index]
        return ua.where(mask[..., None], ua.stop_gradient(rows), rows)

    loaded = saved_and_loaded(lookup, TOKENS, tmp_path)
    assert ua.gradient_report(lambda: loaded(TOKENS)).verdict == "fail"


def test_screening_stops_once_enough_calls_look_wrong(monkeypatch):
    screened = []

    def looks_wrong(use, options):
        screened.append(use)
        return True

    monkeypatch.setattr(blame, "_looks_wrong", looks_wrong)
    chosen = list(blame._uses_worth_checking(range(100), options=None))
    assert screened == chosen[: blame._MAX_CHECKED_USES]
