"""Tests sorting and ties, and the functions whose result has a size that depends on values."""

import numpy as np
import pytest

import unified_api as ua
from unified_api.testing import assert_close


@pytest.mark.parametrize("dtype", [ua.float64, ua.bfloat16], ids=str)
def test_nan_is_largest_and_zeros_keep_their_order(dtype, ua_mode):
    def model(x):
        return ua.sort(x), ua.argsort(x), ua.argsort(x, descending=True)

    x = np.array([np.nan, 0.0, -0.0, -np.nan, -np.inf, 0.0], dtype)
    values, up, down = ua_mode.run(model, x)
    assert (up.tolist(), down.tolist()) == ([4, 1, 2, 5, 0, 3], [0, 3, 1, 2, 5, 4])
    assert np.asarray(values)[:4].tobytes() == x[[4, 1, 2, 5]].tobytes()


@pytest.mark.parametrize(("descending", "expected"), [(False, [3, 1, 3]), (True, [1.5, 4, 1.5])])
def test_ties_in_sort_share_their_gradient_evenly(descending, expected, ua_mode):
    gradient = ua.grad(lambda x: ua.sum(ua.sort(x, descending=descending) * np.array([1, 2, 4])))
    assert ua_mode.run(gradient, np.array([5.0, 0.0, 5.0])).tolist() == expected


@pytest.mark.parametrize(
    "x",
    [
        np.array([[3, 1], [3, 0]], np.int8),
        np.array([np.nan, 0.0, np.nan, -0.0, 2.0], np.float32),
        np.array([1j, 1, 1j]),
        np.array([True, False, True]),
        np.zeros((0, 2)),
    ],
    ids=lambda x: x.dtype.name,
)
def test_value_dependent_sizes_agree_with_numpy(x, ua_mode):
    flat = np.unique(x.ravel(), True, True, True, equal_nan=False)
    values, _, inverse, counts = expected = flat[0], flat[1], flat[2].reshape(x.shape), flat[3]
    # A captured array is a constant, so this works under a trace too.
    assert_close(tuple(ua_mode.run(lambda: ua.unique_all(x))), expected, check_dtype=True)
    tensor = ua.asarray(x)
    assert_close(tuple(ua.unique_counts(tensor)), (values, counts))
    assert_close(tuple(ua.unique_inverse(tensor)), (values, inverse))
    assert_close(ua.unique_values(tensor), values)
    assert_close(ua.nonzero(tensor), np.nonzero(x), check_dtype=True)


def test_nonzero_needs_an_axis():
    with pytest.raises(ua.errors.ShapeError, match="0-d"):
        ua.nonzero(ua.asarray(1))


@pytest.mark.parametrize("ua_mode", ["numpy-eager", "jax-eager"], indirect=True)
def test_gradients_pass_through_indices_found_on_the_host(ua_mode):
    x, counts = np.array([2.0, 1.0, 2.0]), ua.asarray([0, 3, 1])
    assert ua.grad(lambda x: ua.sum(ua.unique_values(x)))(x).tolist() == [1, 1, 0]
    assert ua.grad(lambda x: ua.sum(ua.repeat(x, counts)))(x).tolist() == [0, 3, 1]
    assert ua.grad(lambda x: ua.sum(x[ua.nonzero(x - 1)]))(x).tolist() == [1, 0, 1]
