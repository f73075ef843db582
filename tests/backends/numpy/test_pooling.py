"""Tests NumPy's and PyTorch's kernels for max pooling against the definitions, on large images."""

import numpy as np
import pytest

import unified_api as ua
from tests.ops.table.row import Draw
from tests.ops.test_definitions import on_primitives
from unified_api.testing import assert_close

WINDOWS = [
    (2, 2, "VALID"),
    (3, 2, 1),
    (3, 1, "SAME"),
    (1, 1, "VALID"),
    (2, 3, "VALID"),  # which skips pixels
    ((4, 1), (3, 2), ((3, 2), (0, 0))),
    ((2, 5), (1, 2), ((0, 1), (4, 4))),
]


@pytest.mark.parametrize("window", WINDOWS, ids=str)
@pytest.mark.parametrize(
    ("shape", "layout", "dtype"),
    [
        ((41, 23, 22, 5), "NHWC", "float64"),
        ((3, 2, 151, 150), "NCHW", "float32"),
        ((9, 48, 50, 3), "NHWC", "float32"),
    ],
)
def test_values_and_gradients(shape, layout, dtype, window):
    def model(x, g):
        y, pullback = ua.vjp(lambda x: ua.nn.max_pool(x, *window, layout), x)
        return y, pullback(g)

    for planting in ("finite", "many"):
        draw = Draw(dtype, planting)
        x = np.round(draw(*shape))  # for many ties
        x[0] = -np.inf  # which ties with the padding
        g = abs(draw(*ua.nn.max_pool(x, *window, layout).shape))
        assert ua.asarray(x).spec.large
        expected = on_primitives(model, x, g)
        for mode in ("numpy-traced", "torch-traced"):
            assert_close(ua.run(model, x, g, mode=mode), expected, check_dtype=True)
