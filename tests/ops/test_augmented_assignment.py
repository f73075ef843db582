"""`+=` and its kin, on arrays, tensors and variables."""

import numpy as np
import pytest

import unified_api as ua
from unified_api.errors import InPlaceWarning
from unified_api.testing import assert_close


@pytest.mark.parametrize("params", [[np.ones(2)], np.ones((1, 2))])
def test_an_update_in_place_that_only_rebinds_a_name(params):
    with pytest.warns(InPlaceWarning, match="array -= tensor") as caught:
        for p, g in zip(params, [ua.ones(2)]):
            p -= 0.1 * g
    assert [warning.filename for warning in caught] == [__file__]


def test_updates_in_place_that_lose_nothing(ua_mode):
    def loss(w):
        total, rows = np.zeros(2), np.arange(2.0).reshape(1, 2)
        total += w * w
        rows *= w
        return ua.sum(total + rows)

    params, matrix, w = {"w": np.ones(2)}, np.ones((1, 2)), np.ones(2)
    gradient = ua.function(ua.grad(loss))
    params["w"] -= gradient(params["w"])
    matrix[0] -= gradient(matrix[0])
    w -= gradient(w)
    assert_close([params["w"], matrix[0], w], [[-1, -2]] * 3)
