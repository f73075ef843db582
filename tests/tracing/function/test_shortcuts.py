"""Tests that a function which is called often, and so has shortcuts, acts as a new one does."""

import collections
import dataclasses
import gc
import threading
import types
import weakref

import numpy as np
import pytest

import unified_api as ua
from unified_api.errors import ArgumentError, GradientError, MismatchError
from unified_api.testing import assert_close
from unified_api.tracing.function import cache, compiled

Pair = collections.namedtuple("Pair", "a b")
X = np.arange(3.0)


@dataclasses.dataclass
class Weights:
    w: np.ndarray
    scale: float = dataclasses.field(default=2.0, metadata={"static": True})


@pytest.fixture(autouse=True)
def _no_wait(monkeypatch):
    monkeypatch.setattr(cache, "_CALLS_PER_LEAF", 0)
    monkeypatch.setattr(compiled, "_TRACES_BEFORE_WARNING", 0)
    monkeypatch.delenv("UNIFIED_API_VERIFY", raising=False)


def by_shortcut(f, *args, **kwargs):
    """Call a function until it has a shortcut, and return the result of a call that takes it."""
    f(*args, **kwargs)
    f(*args, **kwargs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(f, "_call", None)
        return f(*args, **kwargs)


def echo(*args, **kwargs):
    """Return all that a trace can tell about the arguments, with their tensors doubled."""
    leaves = ua.tree.leaves((args, kwargs))
    tensors = [x + x for x in leaves if isinstance(x, ua.Tensor)]
    hidden = ua.tree.map(lambda x: x.spec if isinstance(x, ua.Tensor) else x, (args, kwargs))
    return repr(hidden), tensors


def assert_same(found, expected):
    assert found[0] == expected[0]
    for x, y in zip(found[1], expected[1], strict=True):
        np.testing.assert_array_equal(np.asarray(x), np.asarray(y), strict=True)


ARGUMENTS = [
    X, X[::-1], X[:2], X[:, None], X.astype("f4"), X.astype(int), ua.asarray(X + 1),
    np.float64(2), np.array(3.0), np.float32(2), 2.0, 2, True, 1, 0.0, -0.0, np.nan, 1j, "a", None,
    (), [], (X,), [X], (X, X), Pair(X, X), Pair(X, 1), {"a": X, "b": 1}, {"b": 1, "a": X},
    {"a": X, "b": 1.0}, {1: X}, {True: X}, collections.OrderedDict(a=X, b=1), Weights(X),
    Weights(X, 3.0), Weights(X[:2]), [None], frozenset([1]), frozenset([True]),
]  # fmt: skip


def test_a_shortcut_takes_no_call_that_has_another_signature():
    expected = [ua.function(echo, freeze=True)(x) for x in ARGUMENTS]
    for argument, own_result in zip(ARGUMENTS, expected):
        f = ua.function(echo, freeze=True)
        assert_same(by_shortcut(f, argument), own_result)
        f._call = lambda *_: None
        for other, result in zip(ARGUMENTS, expected):
            found = f(other)
            if found is not None:
                assert_same(found, result)
        assert f() is f(argument, argument) is f(argument, k=1) is f(k=argument) is None


@pytest.mark.parametrize("backend", ["numpy", "native", "auto", "jax"])
def test_results_are_right_and_share_no_memory_with_arguments(backend):
    captured = ua.asarray(shared := np.ones(3))
    variable = ua.Variable(X)

    @ua.function(backend=backend, dynamic=["rate", "count"])
    def f(x, others, *, rate, count):
        same = [x, x[1:], *others, captured]
        return {"same": same, "new": (x * rate * variable + count, None, "text")}

    for count in (1, 5):
        x, others = np.arange(3.0), [np.ones(2) for _ in range(count)]
        by_shortcut(f, x, others, rate=0.5, count=1)
        variable.assign(X * count)
        result = by_shortcut(f, x, others, rate=3.0, count=count)
        for array in (x, *others, shared):
            array += 10
        assert_close(result["same"], [X, X[1:], *[np.ones(2)] * count, shared - 10])
        assert_close(result["new"][0], 3 * X * X * count + count)
        assert result["new"][1:] == (None, "text")
    with pytest.raises(ArgumentError):
        f(x, others, rate=3.0, count=2**63)


def test_guards_still_see_every_change():
    config = types.SimpleNamespace(scale=2.0)
    data, strided = np.ones(3), np.ones(6)[::2]
    offset = 0.0
    f = ua.function(lambda x: x * config.scale * data * strided + offset)
    assert_close(by_shortcut(f, X), 2 * X)
    config.scale = 3.0
    assert_close(by_shortcut(f, X), 3 * X)
    data[:] = 2
    assert_close(by_shortcut(f, X), 6 * X)
    strided[2] = 2
    assert_close(by_shortcut(f, X), [0.0, 6, 24])
    offset = 1.0
    assert_close(by_shortcut(f, X), [1.0, 7, 25])
    data.resize((3, 1), refcheck=False)
    assert f(X).shape == (3, 3)
    by_shortcut(f, X)
    del f.__wrapped__.__closure__[2].cell_contents  # `offset`
    with pytest.raises(NameError):
        f(X)


def test_transforms_and_settings_still_apply(monkeypatch):
    calls = []
    f = ua.function(lambda x: calls.append(1) or ua.sum(x * x) * len(calls), freeze=True)
    by_shortcut(f, X)
    assert_close(ua.grad(f)(X), 2 * X)
    assert_close(ua.vmap(f)(np.stack([X, X])), [5.0, 5.0])
    assert_close(ua.function(lambda x: f(x) + 1)(X), 6.0)
    with ua.ImmediateContext("jax"):
        assert type(f(X)._data).__module__.startswith("jax")
    with ua.eager():
        assert f(X) == 10
    monkeypatch.setenv("UNIFIED_API_VERIFY", "1")
    with pytest.raises(MismatchError):
        f(X)
    monkeypatch.delenv("UNIFIED_API_VERIFY")
    compiled.clear_caches()
    assert f(X) == 20


def test_a_tape_learns_of_a_call_in_another_thread():
    f = ua.function(lambda x: x * x)
    x = ua.asarray(2.0)
    by_shortcut(f, x)
    results = []
    with pytest.raises(GradientError), ua.GradientTape() as tape:
        tape.watch(x)
        thread = threading.Thread(target=lambda: results.append(f(x)))
        thread.start()
        thread.join()
        tape.gradient(results[0] + x, x)


def test_variables_and_aliases():
    total = ua.Variable(0.0)

    @ua.function(backend="native", dynamic="step")
    def f(x, y, step):
        total.assign_add(step)
        with ua.GradientTape() as tape:
            tape.watch(x)
            product = x * y
        return tape.gradient(product, x)

    x, y = ua.asarray(3.0), ua.asarray(3.0)
    assert by_shortcut(f, x, y, 1.0) == 3 and by_shortcut(f, x, x, 2.0) == 6
    assert f(x, y, 1.0) == 3 and total.value == 10


def test_errors_and_strided_arrays_in_native_code():
    f = ua.function(lambda x, i: x[i], backend="native")
    assert by_shortcut(f, X, np.int64(1)) == 1 and by_shortcut(f, X[::-1], np.int64(0)) == 2
    with pytest.raises(IndexError):
        f(X, np.int64(3))


def test_a_class_that_becomes_a_container_is_traced_again():
    class Box:
        pass

    box = Box()
    box.x = X
    f = ua.function(lambda box: isinstance(box.x, ua.Tensor), freeze=True)
    assert not by_shortcut(f, box)
    ua.tree.register(Box, lambda b: ([b.x], None), lambda _, xs: types.SimpleNamespace(x=xs[0]))
    assert f(box)


def test_a_shortcut_keeps_no_static_argument_alive():
    class Model:
        def __init__(self):
            self.weight = ua.Variable(X)

    f = ua.function(lambda model, x: model.weight * x)
    model = Model()
    by_shortcut(f, model, X)
    weight = weakref.ref(model.weight)
    del model
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("x", [np.arange(6.0).reshape(2, 3).T, np.arange(6.0)[::2]])
def test_a_first_step_in_python_sees_a_strided_argument_once(x):
    seen = []
    double = ua.custom_op(lambda x: seen.append(x.tolist()) or 2 * x, infer=lambda x: x)
    f = ua.function(double, backend="native")
    for _ in range(3):
        assert_close(f(x), 2 * x)
    assert seen == [x.tolist()] * 3


@pytest.mark.parametrize("backend", ["numpy", "native", "auto"])
@pytest.mark.parametrize("size", [3, 3000])
def test_assignments_change_no_earlier_value_and_keep_no_argument(backend, size):
    total, latest, count = ua.Variable(np.zeros(size)), ua.Variable(np.zeros(size)), ua.Variable(0)

    @ua.function(backend=backend)
    def f(x, index):
        before = total.value
        total.assign_add(x[index] * x)
        latest.assign(x)
        count.assign_add(1)
        return before

    x = np.ones(size)
    before = by_shortcut(f, x, np.int64(0))
    held = total.value, count.value
    f(x, np.int64(0))
    with pytest.raises(IndexError):
        f(x, np.int64(size))
    x[:] = 9
    found = [before, *held, total, latest, count]
    assert [np.unique(np.asarray(y)).item() for y in found] == [2, 3, 3, 4, 1, 4]
