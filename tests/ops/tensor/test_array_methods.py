"""Tests the methods that tensors share with NumPy's arrays."""

import inspect

import numpy as np
import pytest

import unified_api as ua
from unified_api.testing import assert_close

X = np.random.default_rng(0).normal(size=(2, 1, 3)) * 30


def reduced(x):
    names = ("sum", "prod", "mean", "max", "min", "argmax", "argmin", "any", "all", "std", "var")
    methods = [getattr(x, name) for name in names]
    return [[method(), method(-1), method(axis=0, keepdims=True)] for method in methods]


def others(x):
    return [
        [x.std(ddof=1), x.var((0, 2), None, None, 1, True), x.prod(0, np.float32)],
        [x.transpose(), x.transpose(1, 2, 0), x.transpose((2, 0, 1)), x.swapaxes(0, -1)],
        [x.flatten(), x.ravel("F"), x.squeeze(), x.squeeze(1)],
        [x.clip(-1, 9), x.clip(max=0), x.round(), x.round(2), x.round(-1)],
        [x.real, x.imag, x.conj(), (x * 1j).real, (x * 1j).imag, (x * 1j).conj()],
    ]


@pytest.mark.parametrize("model", [reduced, others])
def test_they_give_what_numpy_does(model, ua_mode):
    assert_close(ua_mode.run(model, X), model(X), check_dtype=True)


def test_variables_integers_and_unknown_sizes():
    variable, integers = ua.Variable(X), X.astype(np.int64)
    assert_close(ua.function(lambda: others(variable))(), others(X), check_dtype=True)
    assert_close(others(ua.asarray(integers))[1:], others(integers)[1:], check_dtype=True)
    graph = ua.function(reduced).trace(ua.TensorSpec((None, 1, None), ua.float64))
    assert_close(graph(X), reduced(X), check_dtype=True)
    assert_close([ua.asarray(True).real, ua.asarray(True).imag], [True, False], check_dtype=True)


def test_gradients():
    model = lambda x: x.transpose().squeeze().std(0).max() * x.ravel().clip(-9, 9).prod().real
    ua.check_gradients(model, X, order=2, mode="numpy-eager")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_decimals_are_rounded_to_the_bit(dtype, ua_mode):
    x = (np.arange(-999, 999) / 200).astype(dtype)
    assert_close(ua_mode.run(lambda x: round(x, 2), x), x.round(2), rtol=0, atol=0)
    huge = np.array([np.finfo(dtype).max, -np.inf, np.nan], dtype)
    assert_close(ua_mode.run(lambda x: x.round(3), huge), huge, rtol=0)


def test_a_dynamic_number_rounds_as_in_python_or_raises():
    rounded = ua.function(lambda n: ua.ones((), ua.int8) * round(n), dynamic="n")
    assert_close([rounded(2.5), rounded(3.5)], [np.int8(2), np.int8(4)], check_dtype=True)
    with pytest.raises(ValueError, match="NaN"):
        rounded(np.nan)
    with pytest.raises(TypeError, match="decimal digits"):
        ua.function(lambda n: round(n, 2), dynamic="n")(0.015)


@pytest.mark.parametrize(
    "call",
    [
        *(np.max, np.min, np.argmax, np.argmin, np.any, np.all, np.std, np.var, np.prod),
        *(np.transpose, np.squeeze, np.ravel, np.round, np.real, np.imag, np.conj, np.cumsum),
        lambda x: np.max(x, initial=99, where=X > 0),
        lambda x: np.std(x, 0, out=np.empty((1, 3)), correction=1),
        lambda x: np.clip(x, 0, 1),
        lambda x: np.swapaxes(x, 0, 1),
    ],
)
def test_numpys_functions_convert_a_tensor_and_cut_no_gradient(call):
    found, expected = call(ua.asarray(X)), call(X)
    assert type(found) is type(expected) and np.array_equal(found, expected)
    with pytest.raises(ua.errors.GradientError):
        ua.grad(lambda x: ua.sum(x * call(x).sum()))(X)


def test_arguments_from_other_libraries_are_refused():
    x = ua.asarray(X)
    with pytest.raises(TypeError, match=r"Tensor\.max\(\) got an unexpected keyword .*'dim'"):
        x.max(dim=0)
    with pytest.raises(TypeError, match="`out`"):
        x.max(0, True)
    with pytest.raises(ValueError, match="use reshape"):
        x.flatten(1)
    with pytest.raises(ValueError):
        x.transpose(0, 1)


def test_help_shows_them():
    assert "ddof" in inspect.signature(ua.Tensor.std).parameters and ua.Tensor.real.__doc__
