"""Tests that the kernels which NumPy's backend picks for certain sizes give the right values."""

import numpy as np
import pytest

import unified_api as ua
from unified_api.testing import assert_close


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [50, 50_000])
def test_tanh_keeps_its_derivative_in_the_tails(dtype, size):
    x = np.linspace(-30, 30, size).astype(dtype).reshape(2, -1).T
    derivative = ua.grad(lambda x: ua.sum(ua.tanh(x)))(x)
    assert_close(derivative, (np.cosh(x.astype(float)) ** -2).astype(dtype), atol=0)


def test_where_copies_bits():
    a = np.resize([np.nan, -0.0, np.inf, 1.5, -np.inf], 50_000)
    mask = np.random.default_rng(0).random(a.size) < 0.5
    for other in (0.0, -0.0, a[::-1]):
        assert np.asarray(ua.where(mask, a, other)).tobytes() == np.where(mask, a, other).tobytes()


def test_a_product_of_broadcast_vectors_keeps_its_digits():
    def model(x):
        return ua.broadcast_to(x, (10**6,)) @ ua.broadcast_to(x, (10**6,))

    for f in model, ua.function(model):
        assert_close(f(np.float32(0.3)), np.float32(9e4), rtol=1e-3)
