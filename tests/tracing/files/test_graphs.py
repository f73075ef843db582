"""Tests that graphs still run and differentiate after `save` and `load`."""

import collections
import dataclasses
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest

import unified_api as ua
from tests.ops.table import all_rows
from tests.tracing.files.models import build_graph, cube, pass_through_exp
from unified_api.testing import assert_close

X = np.array([[0.1, 0.2], [0.3, -0.4], [0.5, 0.6]])
VECTOR = ua.TensorSpec((None,), ua.float64)
SCALAR = ua.TensorSpec((), ua.float64)


@pytest.fixture
def reload(tmp_path):
    def reload(graph, *args, **options):
        ua.save(graph, tmp_path / "graph.safetensors")
        return ua.load(tmp_path / "graph.safetensors", *args, **options)

    return reload


def traced(f, *args, **kwargs):
    return ua.function(f).trace(*args, **kwargs)


def test_runs_differentiates_and_nests(reload, ua_mode):
    graph = build_graph()
    loaded = reload(graph, [cube])

    def use(graph, x):
        return ua.value_and_grad(lambda x: graph(2 * x).loss)(x), graph(x[:1]).extras

    assert_close(ua_mode.run(use, loaded, X), ua.run(use, graph, X, mode="numpy-eager"))


def test_is_the_same_graph_and_saves_again(reload):
    graph = build_graph()
    twice = reload(reload(graph, [cube]), {"cube": cube})
    assert repr(twice) == repr(graph)
    assert twice.parameters == graph.parameters


def test_fresh_process_needs_only_the_file(tmp_path):
    ua.save(traced(lambda x: ua.sum(pass_through_exp(x) * x), VECTOR), tmp_path / "g")
    code = "import unified_api as ua; print(ua.grad(ua.load('g'))(ua.asarray([0.0, 0.0])).tolist())"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "[1.0, 1.0]\n", done.stderr


@pytest.mark.sampled(3)
@pytest.mark.parametrize("row", all_rows(), ids=lambda row: row.name)
def test_every_op_and_gradient(row, reload):
    sample = row.samples[0]
    is_array = lambda x: isinstance(x, np.ndarray)
    arrays = list(filter(is_array, ua.tree.leaves(sample)))

    def forward(*arrays):
        rest = iter(arrays)
        return row.function(*ua.tree.map(lambda x: next(rest) if is_array(x) else x, sample))

    def both(*arrays):
        with ua.GradientTape(persistent=True) as tape:
            tape.watch(arrays)
            results = [forward(*arrays)]
            for _ in range(2 * row.differentiable):
                results.append(tape.gradient(results[-1], arrays))
        return ua.tree.leaves(results)

    loose = [ua.TensorSpec((None, *x.shape[1:]), x.dtype) if x.ndim else x for x in arrays]
    for graph in (traced(both, *arrays), traced(lambda *xs: ua.tree.leaves(forward(*xs)), *loose)):
        loaded = reload(graph)
        assert repr(loaded) == repr(graph)  # which shows the attributes in their order
        assert_close(loaded(*arrays), graph(*arrays), rtol=0, atol=0, check_dtype=True)


@pytest.mark.parametrize("dtype", [ua.bool, ua.uint64, ua.bfloat16, ua.complex64, ua.complex128])
def test_constants_captures_and_variables_of_a_dtype(dtype, reload):
    array = np.arange(6).reshape(2, 3).T.astype(dtype)
    held = [array, array[1, 1], array[:0], ua.asarray(array), ua.Variable(array)]
    graph = traced(lambda: [ua.asarray(x) for x in held])
    assert_close(reload(graph)(), graph(), rtol=0, atol=0, check_dtype=True)


def test_variables_are_fresh_and_carry_on(reload, ua_mode):
    total, rng = ua.Variable(1.0), ua.random.Generator(3)

    def step(x):
        total.assign_add(x)
        return total.value, rng.normal((2,))

    graph = traced(step, SCALAR)
    graph(1.0)
    loaded = reload(graph)
    results = [ua_mode.run(loaded, 10.0) for _ in range(2)]
    assert (total.item(), loaded.variables[0].item()) == (2.0, 22.0)
    assert_close(results, [graph(10.0), graph(10.0)])


def test_a_loaded_model_trains(reload):
    w = ua.Variable([1.0, 2.0])
    loaded = reload(traced(lambda x: ua.sum(w * x) ** 2, VECTOR))
    with ua.GradientTape() as tape:
        loss = loaded(np.array([1.0, 1.0]))
    assert_close(tape.gradient(loss, loaded.variables[0]), [6.0, 6.0])


def test_loading_inside_a_trace(tmp_path):
    w = ua.Variable(2.0)
    ua.save(traced(lambda x: w * x, SCALAR), tmp_path / "g")
    function = ua.function(lambda x: ua.load(tmp_path / "g")(x), freeze=True)
    assert function(np.float64(3)).item() == 6


def test_gradient_at_partial_shapes(reload):
    loaded = reload(traced(ua.grad(lambda x: ua.mean(x[1:] ** 2)), ua.TensorSpec(None, ua.float64)))
    assert_close(loaded(np.array([1.0, 2.0, 3.0])), [0.0, 2.0, 3.0])


def test_gradients_of_control_flow(reload):
    def f(x):
        step = lambda c, row: (ua.cond(c[0] > 0, ua.sin, cube_of, c + row), c)
        cube_of = lambda x: cube(x, k=1)
        carry, ys = ua.scan(step, x[0], x)
        return ua.sum(ua.while_loop(lambda c: c[0] < 1, ua.exp, carry, max_steps=3) * ys)

    assert_close(reload(traced(ua.grad(f), X), [cube])(X), ua.grad(f)(X))


def test_parameter_names_and_attributes(reload):
    attrs = {"unit": "m", "range": (0.0, np.inf), 3: [None, b"\0", {1j}], "kind": ua.int8}
    with ua.TracingContext("a\n'name'") as context:
        x = context.add_parameter(ua.TensorSpec(None, ua.float32), "x); import os #", attrs)
        y = x + x
    loaded = reload(context.finalize(y))
    assert (loaded.name, loaded.inputs[0].shape) == ("a\n'name'", None)
    assert loaded.parameters[0][::2] == ("x); import os #", attrs)
    assert loaded(2.0).item() == 4


class Pair(NamedTuple):
    first: object
    second: object


@dataclasses.dataclass(frozen=True)
class Layer:
    w: object
    name: str


def swap(pair, *, scale):
    layer = dataclasses.replace(pair.second["b"], w=pair.second["b"].w * scale)
    return collections.OrderedDict(pair=Pair(pair.first, {"b": layer}), rest=[None, 1.5])


def test_classes_get_stand_ins_and_callers_pass_their_own(reload):
    given = Pair(X, {"b": Layer(X, "dense")})
    loaded = reload(traced(swap, given, scale=2))
    result = loaded(given, scale=2)
    assert (list(result), result["rest"]) == (["pair", "rest"], [None, 1.5])
    assert (type(result["pair"]).__name__, result["pair"]._fields) == ("Pair", Pair._fields)
    layer = loaded(result["pair"], scale=2)["pair"].second["b"]
    assert_close(dataclasses.asdict(layer), {"w": 4 * X, "name": "dense"})
    with pytest.raises(ValueError, match="static argument 2"):
        loaded(given, scale=3)
    with pytest.raises(TypeError, match="structure"):
        loaded(Pair(X, {"b": Pair(X, "dense")}), scale=2)


def test_classes_can_be_supplied(reload):
    given = Pair(X, {"b": Layer(X, "dense")})
    loaded = reload(traced(swap, given, scale=2), types=[Pair, Layer])
    assert_close(loaded(given, scale=2), swap(given, scale=2))


def test_a_method_is_saved_without_self(reload):
    class Model:
        w = ua.Variable(3.0)

        @ua.function
        def apply(self, x):
            return self.w * x

    assert reload(Model().apply.trace(SCALAR))(2.0).item() == 6


def test_what_cannot_be_saved(tmp_path):
    twins = [ua.custom_op(lambda x: x), ua.custom_op(lambda x: -x)]
    for graph, message in [
        (ua.function(ua.exp), "needs a ua.Graph"),
        (traced(lambda f, x: f(x), ua.exp, X), "close over it"),
        (traced(lambda x: twins[0](twins[1](x)), X), "two different custom ops"),
    ]:
        with pytest.raises(ua.errors.Error, match=message):
            ua.save(graph, tmp_path / "g")
    assert not list(tmp_path.iterdir())


def test_custom_ops_are_asked_for_and_checked(reload):
    graph = traced(lambda x: cube(x, k=1), X)
    with pytest.raises(ValueError, match=r"custom ops \['cube'\].*ops="):
        reload(graph)
    other = ua.custom_op(np.sum, infer=lambda x, k: x.with_shape(()), name="cube")
    with pytest.raises(ValueError, match="but the file says"):
        reload(graph, [other])
    with pytest.raises(ValueError, match="saved with a vjp"):
        reload(traced(ua.grad(lambda x: cube(x, k=1)), SCALAR), [ua.custom_op(abs, name="cube")])


def test_custom_gradient_keeps_what_its_backward_uses(reload, ua_mode):
    outside, gain = ua.asarray(5.0), ua.Variable(7.0)

    @ua.custom_gradient
    def f(x, n):
        y = x * x
        return y, lambda g: (g * y * outside * gain, None)

    loaded = reload(traced(lambda x: f(x, ua.asarray(1)), SCALAR), [f])
    gain.assign(0.0)
    assert ua_mode.run(ua.grad(loaded), np.float64(3)).item() == 9 * 35
    assert ua_mode.run(ua.grad(ua.grad(loaded)), np.float64(3)).item() != 0


def test_a_backward_that_calls_its_function_is_kept_to_order_four(reload):
    @ua.custom_gradient
    def twice(x):
        return ua.exp(x), lambda g: 2 * g * twice(x)

    f = reload(traced(twice, SCALAR))
    for order in range(1, 5):
        f = ua.grad(f)
        assert f(0.0).item() == 2**order
    with pytest.raises(ua.errors.GradientError, match="up to order 4"):
        ua.grad(f)(0.0)


def test_an_untraceable_backward_is_never_replaced(reload):
    f = ua.custom_gradient(lambda x: (x * 2, lambda g: np.asarray(g)))
    loaded = reload(traced(f, SCALAR))
    assert loaded(1.0).item() == 2
    with pytest.raises(ua.errors.GradientError, match="TracedValueError"):
        ua.grad(loaded)(1.0)


def test_the_checker_judges_a_saved_backward(reload):
    wrong = ua.custom_gradient(lambda x: (ua.exp(x), lambda g: g))
    assert ua.gradient_report(reload(traced(wrong, X)), X).verdict == "fail"


def test_effects_are_kept_but_the_loader_chooses_where_to_write(reload, tmp_path, capsys):
    def noisy(x):
        ua.debug.print("x is {:.1f}", x)
        ua.cond(x > 0, lambda: ua.debug.dump(tmp_path / "theirs", **{"../x": x}), lambda: None)

    graph = traced(noisy, SCALAR)
    with pytest.raises(ValueError, match="dump_to="):
        reload(graph)
    reload(graph, dump_to=tmp_path / "mine")(2.0)
    assert list(tmp_path.rglob("*.npy")) == [tmp_path / "mine" / "000000_x.npy"]
    assert capsys.readouterr().out == "x is 2.0\n"


def test_numerics_checks_are_kept(reload):
    def checked_log(x):
        with ua.debug.check_numerics():
            return ua.log(x)

    with pytest.raises(ua.errors.NumericsError, match="log"):
        reload(traced(checked_log, SCALAR))(-1.0)


def test_an_error_names_the_line_but_no_folder(reload):
    loaded = reload(traced(lambda x, i: x[i], X, np.int64(0)))
    with pytest.raises(IndexError, match=r"at test_graphs\.py:\d+"):
        loaded(X, 7)


def test_a_saved_assignment_still_refuses_a_gradient(tmp_path):
    def model(x):
        v.assign(x)
        return v * x

    v, x = ua.Variable(0.0), np.float64(3)
    ua.save(ua.function(model).trace(x), tmp_path / "graph")
    with pytest.raises(ua.errors.GradientError, match="through an assignment"):
        ua.grad(ua.load(tmp_path / "graph"))(x)


def test_an_optimizer_skips_a_variable_that_a_loaded_loss_does_not_use(reload):
    used, unused = ua.Variable(1.0), ua.Variable(1.0)
    loaded = reload(traced(lambda: ua.grad(lambda pair: 2 * pair[0])([used, unused])))
    fresh = [ua.Variable(1.0), ua.Variable(1.0)]
    ua.optim.SGD(fresh, lr=0.25, weight_decay=1.0).step(loaded())
    assert [x.item() for x in fresh] == [0.25, 1.0]
