"""Tests `assert_close`, `check_parity` and `check_op` from `ua.testing`."""

import inspect
import itertools

import numpy as np
import pytest

import unified_api as ua
from unified_api.errors import MismatchError
from unified_api.testing import assert_close, check_op, check_parity

X = np.array([1.0, 2.0, 3.0])


@pytest.fixture(autouse=True)
def every_mode(monkeypatch):
    """Ignore `--ua-modes`, since these tests are about differences between modes."""
    monkeypatch.delenv("UNIFIED_API_MODES", raising=False)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (ua.asarray(X), [1, 2, 3]),
        (np.float32(0.1), 0.1),
        (np.array([np.nan, np.inf]), [np.nan, np.inf]),
        (np.array([1e-17, 1.0]), [0, 1]),
        (1e-17, 0),
        (np.zeros((1, 0)), [[]]),
        ({"a": X, "b": None, "c": "text"}, {"b": None, "a": X, "c": "text"}),
    ],
)
def test_close(actual, expected):
    assert_close(actual, expected)


@pytest.mark.parametrize(
    ("actual", "expected", "message"),
    [
        ({"w": [X]}, {"w": [[1, 2, 4]]}, r"result\['w'\]\[0\]: got 3.0, expected 4.0 at \[2\]"),
        (np.float32([-1e9, 1]), [-1e9, 1.01], "1 of 2"),
        (X * 1e-20, X * 2e-20, "3 of 3"),
        (np.array(2**62), 2**62 + 1, "1 of 1"),
        (np.inf, -np.inf, "got inf"),
        (np.nan, 0.0, "got nan"),
        (np.ones(1), 1.0, "shape"),
        (X, None, "expected None"),
        (None, X, "structure"),
        (1.0, {"a": 1.0}, "expected {"),
        ([X], [X, X], "structure"),
    ],
)
def test_not_close(actual, expected, message):
    with pytest.raises(MismatchError, match=message):
        assert_close(actual, expected)


def test_tolerances_and_dtypes():
    assert_close(1.01, 1.0, rtol=0.02)
    assert_close(0.01, 0.0, atol=0.02)
    with pytest.raises(MismatchError):
        assert_close(1 + 1e-15, 1.0, rtol=0)
    with pytest.raises(MismatchError, match="dtype"):
        assert_close(np.float32(1), np.float64(1), check_dtype=True)


def test_parity_starts_each_mode_from_the_same_state():
    v, generator = ua.Variable(1.0), ua.random.Generator(0)

    def model(x, *, scale):
        v.assign_add(scale)
        return x * v + generator.uniform(3)

    result = check_parity(model, X, scale=2.0)
    assert v.item() == 1
    assert_close(result, X * 3 + generator.uniform(3))


def test_parity_names_the_op_inside_a_loop():
    double = ua.custom_op(lambda x: 2 * x, jax=lambda x: 2 * x + (x > 1), name="double")
    line = inspect.currentframe().f_lineno + 3

    def step(total, x):
        doubled = double(x)
        return total + doubled, None

    with pytest.raises(MismatchError) as caught:
        check_parity(lambda xs: ua.scan(step, 0.0, xs)[0] * 3, X)
    assert str(caught.value).startswith("jax-eager differs from numpy-eager")
    assert f"first differ at double ({__file__}:{line}): result: got 5.0" in str(caught.value)


@pytest.mark.filterwarnings("ignore:.*uses `np.load`")
def test_parity_names_the_op_that_reads_a_stale_file(tmp_path):
    path = str(tmp_path / "table.npy")
    np.save(path, np.ones(3))
    model = ua.function(lambda x: ua.sin(ua.exp(x) * np.load(path)), freeze=True)
    model(X)
    np.save(path, [5.0, 1, 1])
    with pytest.raises(MismatchError, match=r"(?s)^numpy-traced differs.*differ at multiply \("):
        check_parity(model, X)


def test_parity_compares_variables():
    v, numbers = ua.Variable(X), itertools.count()
    with pytest.raises(MismatchError, match=r"(?s)final value of a Variable.*differ at add"):
        check_parity(lambda: v.assign_add(next(numbers)))


def test_parity_compares_exceptions():
    with pytest.raises(MismatchError, match=r"got TracedValueError.*expected a result"):
        check_parity(lambda x: x if x[0] > 0 else -x, X)
    with pytest.raises(IndexError):
        check_parity(lambda x, i: x[i], X, np.int64(7))


def test_parity_when_no_op_is_at_fault():
    numbers = itertools.count()
    with pytest.raises(MismatchError, match="No single op"):
        check_parity(lambda x: (x * 2, next(numbers)), X)


def test_check_op():
    def cube(factor):
        return ua.custom_op(lambda x, n: x**n, vjp=lambda g, x, n: (g * factor * x**2,))

    check_op(cube(3), X, kwargs={"n": 3})
    with pytest.raises(ua.errors.GradientCheckError, match="in the mode numpy-eager"):
        check_op(cube(2), X, kwargs={"n": 3})
    with pytest.raises(ua.errors.ArgumentError, match="every mode"):
        check_op(ua.exp, X, mode="jax-eager")


@pytest.mark.parametrize("check", [check_parity, check_op])
@pytest.mark.parametrize(
    "around", [lambda op: op, ua.vmap, ua.function], ids=["op", "map", "graph"]
)
def test_a_torch_kernel_is_checked(check, around):
    wrong = ua.custom_op(np.sin, vjp=lambda g, x: (g * np.cos(x),), torch=lambda x: x.cos())
    with pytest.raises(MismatchError, match=r"^torch-eager differs"):
        check(around(wrong), X)


def test_a_selection_of_modes_holds_for_a_torch_kernel(monkeypatch):
    check_op(ua.custom_op(np.sin, vjp=lambda g, x: (g * np.cos(x),), torch=lambda x: x.sin()), X)
    monkeypatch.setenv("UNIFIED_API_MODES", "numpy")
    check_parity(ua.custom_op(np.sin, torch=lambda x: x.cos()), X)


def test_a_forward_rule_is_checked(monkeypatch):
    def sine(factor):
        jvp = lambda tangents, x: factor * tangents[0] * ua.cos(x)
        return ua.custom_op(np.sin, vjp=lambda g, x: (g * np.cos(x),), jvp=jvp)

    monkeypatch.setenv("UNIFIED_API_MODES", "numpy")
    check_op(sine(1), X)
    with pytest.raises(ua.errors.GradientCheckError, match="forward-mode"):
        check_op(sine(2), X)
