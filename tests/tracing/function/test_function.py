"""Tests what `function` traces, what it returns, and how its graph is called."""

import collections
import dataclasses

import numpy as np
import pytest

import unified_api as ua
from unified_api.testing import assert_close

X = np.float32([1, 2, 3])
Pair = collections.namedtuple("Pair", "a b")


@dataclasses.dataclass(frozen=True)
class Layer:
    weight: object
    name: str


def names(graph):
    return [node.op.name for node in graph.nodes]


def test_one_trace_per_signature():
    f = ua.function(lambda x, k: x * k)
    calls = [(X, 1), (X + 1, 1), (X[:2], 1), (X.astype("f8"), 1), (X, 1.0), (X, True), (X, 1)]
    counts = [(f(*args), f.trace_count)[1] for args in calls]
    assert counts == [1, 1, 2, 3, 4, 5, 5]
    for k in (0.0, -0.0, float("nan"), float("nan")):
        f(X, k)
    assert f.trace_count == 8


def test_a_familiar_structure_is_not_assumed():
    x, y = ua.asarray(X), ua.asarray(-X)
    for calls in [
        ([x, y], (x, y), [x, [y]], [x, None], [x, X], [x, 2], Pair(x, y), [y, x]),
        ({"a": x, "b": y}, {"b": y, "a": x}),
        (Layer(x, y), Layer(x, "name"), Pair(x, y)),
    ]:
        for other in calls[1:]:
            same = ua.function(lambda tree: (tree, ua.tree.leaves(tree)))
            for tree in (calls[0], other, calls[0]):
                assert type(same(tree)[0]) is type(tree)
                assert_close(same(tree), (tree, ua.tree.leaves(tree)))


def test_trees(ua_mode):
    def model(tree, *, scale):
        return {"z": Pair(tree["b"].weight * scale, tree["b"].name), "a": [tree["a"][0], None]}

    found = ua_mode.run(model, {"b": Layer(X, "w"), "a": (X,)}, scale=2)
    assert list(found) == ["z", "a"]
    assert_close(found, {"z": Pair(2 * X, "w"), "a": [X, None]})


def test_a_dataclass_keeps_what_it_added_to_itself(ua_mode):
    @dataclasses.dataclass
    class Model:
        size: int

        def __post_init__(self):
            self.weight = ua.Variable(np.full(self.size, 2, "f4"))

        @ua.function
        def __call__(self, x):
            return x * self.weight

    assert_close(Model(3)(X), 2 * X)


def test_dynamic_scalars(ua_mode):
    step = ua.function(lambda x, rate, t: x * (1 - rate / 2) ** t + (t > 1), dynamic=["rate", "t"])
    for rate, t in [(0.5, 1), (0.25, 2)]:
        assert_close(step(X, rate, t=t), X * (1 - rate / 2) ** t + (t > 1), check_dtype=True)
    assert step.trace_count == ua_mode.traced


def test_dynamic_must_name_a_parameter():
    with pytest.raises(ValueError, match="'lr'"):
        ua.function(lambda x, rate: x, dynamic=["lr"])


def test_eager_bypasses_tracing():
    f = ua.function(lambda x: x if x[0] > 0 else -x)
    with ua.eager():
        assert_close(f(-X), X)
    assert f.trace_count == 0


def test_nested_calls_share_a_trace():
    inner = ua.function(ua.exp)
    assert_close(ua.function(lambda x: inner(inner(x)))(X), np.exp(np.exp(X)))
    assert inner.trace_count == 1


def test_the_backend_is_resolved_at_each_call():
    f = ua.function(ua.exp)
    with ua.ImmediateContext("jax"):
        assert f(X).device != "cpu"
        assert ua.function(ua.exp, backend="numpy")(X).device == "cpu"
    assert f(X).device == "cpu" and f.trace_count == 1


def test_passes():
    def model(x):
        ua.sin(x)
        return ua.exp(x) + ua.exp(x) * ua.sqrt(ua.asarray(np.float32(4)))

    assert names(ua.function(model).trace(X)) == ["exp", "multiply", "add"]


def test_no_pass_changes_a_value(ua_mode):
    found = ua_mode.run(lambda x: [1 + 0 * x, x - x, x * 0], np.float32("nan"))
    assert np.isnan(found).all()


def test_an_unused_op_still_raises(ua_mode):
    def model(x, index):
        ua.take_along_axis(x, index)
        return x

    with pytest.raises(IndexError, match="7") as caught:
        ua_mode.run(model, X, np.array([7]))
    assert not ua_mode.traced or __file__ in str(caught.value)


def test_results_are_not_reused(ua_mode):
    f = ua.function(lambda x: [ua.exp(x * 2) + 1, ua.reshape(x * 3, (2, -1))])
    first = f(np.zeros(100_000))
    f(np.ones(100_000))
    assert_close(first, [np.full(100_000, 2), np.zeros((2, 50_000))])


def test_an_exception_leaves_the_library_usable(ua_mode):
    def broken(x):
        with ua.GradientTape() as tape:
            tape.watch(x)
            raise KeyError("boom")

    with pytest.raises(KeyError):
        ua_mode.run(broken, X)
    assert_close(np.asarray(ua.exp(X)), np.exp(X))


def test_graph_checks_its_arguments():
    graph = ua.function(lambda x, k: x * k).trace(ua.TensorSpec((None, 2), ua.float32), 2)
    assert graph.inputs == graph.outputs == (ua.TensorSpec((None, 2), ua.float32),)
    ok = np.ones((3, 2), "f4")
    for args, error in [
        ((X, 2), ValueError),
        ((ok, 3), ValueError),
        ((ok.astype("f8"), 2), TypeError),
        ((ok,), TypeError),
    ]:
        with pytest.raises(error, match="<lambda>"):
            graph(*args)
    with pytest.raises(AttributeError):
        graph.name = "other"


def test_graph_takes_arguments_by_position_or_name():
    graph = ua.function(lambda a, b: a - b).trace(X, b=X)
    calls = [graph(X, 2 * X), graph(b=2 * X, a=X), graph([1, 2, 3], b=[2, 4, 6])]
    assert_close(calls, [-X] * 3, check_dtype=True)


@pytest.mark.slow
def test_a_long_model():
    def model(x):
        for _ in range(50_000):
            x = ua.sin(x) * 1.0
        return x

    value, derivative = ua.function(ua.value_and_grad(model))(np.float64(0))
    assert (value.item(), derivative.item()) == (0, 1)
    assert ua.grad(model)(0.0).item() == 1
