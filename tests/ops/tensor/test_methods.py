"""Tests the basics of tensors: operators, promotion, conversion and moves between backends."""

import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import unified_api as ua
from unified_api.testing import assert_close


def test_import_is_light():
    heavy = ["jax", "pytest", "scipy", "torch", "tqdm", "matplotlib", "safetensors"]
    code = f"import sys, unified_api as ua; ua.exp(1.0); print(*sys.modules.keys() & {heavy})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (np.ones(2, "f4"), 0.1, "f4"),
        (np.ones(2, "f4"), np.float64(0.1), "f8"),
        (np.ones(2, "f4"), np.ones(2, "i8"), "f4"),
        (np.ones(2, "f2"), np.ones(2, ua.bfloat16), "f4"),
        (np.ones(2, "i1"), np.ones(2, "u1"), "i2"),
        (np.ones(2, "i1"), 3, "i1"),
        (np.ones(2, "i1"), 0.5, "f8"),
        (np.ones(2, "?"), 3, "i8"),
        (np.ones(2, "f4"), 1j, "c8"),
        (np.ones(2, "f8"), np.ones(2, "c8"), "c16"),
    ],
)
def test_promotion(ua_mode, a, b, expected):
    for y in ua_mode.run(lambda a, b: (a * b, b * a), a, b):
        assert y.dtype == np.asarray(y).dtype == expected


def test_arrays_on_either_side(ua_mode):
    a = np.arange(1.0, 5.0).reshape(2, 2)
    found = ua_mode.run(lambda x: [a - x, a @ x, a < x, np.float64(2) ** x, 1 / x], a.T)
    assert all(type(y) is ua.Tensor for y in found)
    assert_close(found, [a - a.T, a @ a.T, a < a.T, 2**a.T, 1 / a.T])


def test_numpy_reductions_take_tensors():
    x = ua.asarray([[1.0, 2.0], [3.0, 4.0]])
    assert_close([np.sum(x), np.mean(x, axis=0), np.max(x)], [10, [2, 3], 4])


def test_zeros_keep_their_sign(ua_mode):
    found = ua_mode.run(lambda x: [1 / (x * 0.0), 1 / (x * -0.0)], np.float32(1))
    assert [y.item() for y in found] == [np.inf, -np.inf]


def test_memory_is_shared_and_read_only():
    array = np.ones(3)
    view = np.asarray(ua.asarray(array))
    assert np.shares_memory(view, array) and not view.flags.writeable and array.flags.writeable
    with pytest.raises(TypeError, match="immutable"):
        ua.asarray(array)[0] = 1


def test_tensors_cross_backends():
    with ua.ImmediateContext("jax"):
        x = ua.asarray([1.0, 2.0]) + 1
    assert isinstance(x.device, jax.Device) and x.dtype == np.asarray(x).dtype == "f8"
    assert (x * 2).device == "cpu"
    assert isinstance(ua.asarray(jax.numpy.ones(2)).device, jax.Device)
    assert not jax.config.jax_enable_x64


def test_repr_and_copies():
    x = ua.asarray([1, 2], dtype=ua.int8)
    assert repr(x) == "Tensor([1, 2], dtype=int8)"
    assert f"{ua.asarray(1.234):.1f}" == "1.2"
    assert_close([copy.deepcopy(x), pickle.loads(pickle.dumps(x))], [x, x], check_dtype=True)


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        ("text", TypeError),
        (None, TypeError),
        ([[1], [1, 2]], ValueError),
        (np.ma.ones(2), TypeError),
    ],
)
def test_bad_values(bad, error):
    with pytest.raises(error) as caught:
        ua.asarray(bad)
    assert isinstance(caught.value, ua.errors.Error)


def test_unknown_backend_and_mode():
    with pytest.raises(ValueError, match=r"'nunpy'.*numpy"):
        ua.ImmediateContext("nunpy")
    with pytest.raises(ValueError, match="jax-traced"):
        ua.run(ua.exp, 1.0, mode="jax")


def test_contexts_belong_to_their_thread():
    shared = ua.ImmediateContext("jax")

    def work(n):
        with shared if n % 2 else ua.ImmediateContext("numpy"):
            f = ua.grad(lambda x: ua.sum(x * x * n))
            results = [(f if i % 2 else ua.function(f))(np.ones(2)) for i in range(6)]
        return {(y[0].item(), y.device == "cpu") for y in results}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [{(2 * n, n % 2 == 0)} for n in range(4)]
