"""Tests the checker on a few of PyTorch's operators and of JAX's functions."""

import numpy as np
import pytest

from benchmarks.checker import jax_ops, twins

pytestmark = pytest.mark.slow


def assert_all_as_hoped(trials, count):
    counts, surprises = twins.tally(trials, rival=False)
    assert surprises == []
    assert counts["ours", "right"] == {"pass": count} and counts["ours", "planted"] == {
        "fail": count
    }


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", ["float64", "float32", "complex128"])
def test_pytorch(dtype):
    import torch

    from benchmarks.checker import torch_ops

    names = ["addmm", "linalg.svd", "matrix_exp", "as_strided", "sparse.sampled_addmm", "chalf"]
    assert_all_as_hoped(torch_ops.trials(getattr(torch, dtype), names), len(names))


def test_jax():
    names = ["jax.nn.softmax", "jax.scipy.linalg.cholesky", "jax.scipy.special.gammaln"]
    assert_all_as_hoped(jax_ops.trials(np.float32, names), len(names))
