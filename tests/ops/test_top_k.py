"""Tests that each of `top_k`'s several algorithms gives the start of a stable sort."""

import numpy as np
import pytest
import torch

import unified_api as ua
from tests.ops.table.row import normal
from tests.ops.test_definitions import on_primitives
from unified_api.testing import assert_close

SIZES = [((7,), 7), ((40_001,), 9), ((90, 7), 3), ((9, 301), 1), ((9, 301), 20), ((5, 7001), 6)]


def contents(shape, dtype):
    """Distinct values, runs in either direction, ties, and the extremes of the dtype."""
    rng, x = np.random.default_rng(0), normal(*shape) * 30
    rows = [x, np.sort(x), -np.sort(x), np.sign(x), x * 0]
    if np.dtype(dtype).kind in "iu":
        limits = np.iinfo(dtype)
        rows.append(rng.choice(np.array([limits.min, limits.max], dtype), shape, p=[0.998, 0.002]))
        return [row.astype(np.int64).astype(dtype) for row in rows]
    for share in (0.001, 0.3, 1):
        odd = rng.choice([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0], shape)
        rows.append(np.where(rng.random(shape) < share, odd, -abs(x)))
    return [row.astype(dtype) for row in (*rows, np.full(shape, -np.inf))]


def check(run, shape, k, dtype):
    for x in contents(shape, dtype):
        with ua.ImmediateContext("numpy"):
            indices = ua.argsort(x, descending=True)[..., :k]
            expected = ua.take_along_axis(x, indices), indices
        assert_close(run(x, k), expected, rtol=0, atol=0, check_dtype=True)


@pytest.mark.parametrize(("shape", "k"), SIZES)
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int8", "uint64", "bool"])
def test_on_numpy_and_by_the_definition(shape, k, dtype):
    check(lambda x, k: ua.run(ua.top_k, x, k, mode="numpy-eager"), shape, k, dtype)
    check(lambda x, k: on_primitives(ua.top_k, x, k), shape, k, dtype)


@pytest.mark.parametrize(("shape", "k"), SIZES)
@pytest.mark.parametrize(
    "dtype", ["float32", *(pytest.param(d, marks=pytest.mark.slow) for d in ("float64", "int8"))]
)
def test_on_jax(shape, k, dtype):
    check(ua.function(ua.top_k, backend="jax"), shape, k, dtype)


def test_values_and_gradients_are_pytorchs():
    x, g = normal(4, 50, 3), normal(4, 5, 3)
    theirs = torch.topk(leaf := torch.tensor(x, requires_grad=True), 5, 1)
    theirs.values.backward(torch.tensor(g))
    assert_close(ua.top_k(x, 5, 1), tuple(y.detach().numpy() for y in theirs), rtol=0)
    assert_close(ua.grad(lambda x: ua.sum(ua.top_k(x, 5, 1)[0] * g))(x), leaf.grad.numpy())


def test_at_a_tie_the_gradient_follows_the_indices(ua_mode):
    gradient = ua.grad(lambda x: ua.top_k(x, 2)[0] @ np.array([10.0, 1.0]))
    assert_close(ua_mode.run(gradient, np.array([3.0, 5, 3, 3])), [1, 10, 0, 0])
