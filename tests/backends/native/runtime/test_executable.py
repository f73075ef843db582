"""Tests calls of native code with inputs that are not contiguous."""

import numpy as np
import pytest

import unified_api as ua
from unified_api.testing import assert_close

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("dtype", [np.float32, ua.bfloat16])
def test_large_inputs_are_read_where_they_lie(dtype):
    table = RNG.integers(-3, 3, (900, 700)).astype(dtype)
    views = [table.T[:300, :300], table[:300, 5:305], np.broadcast_to(table[0, :300], (300, 300))]
    views += [
        table[::3, :600:2],
        table[:600:2, :300],
        table[299::-1, :300],
        table[:300, :300].copy(),
    ]
    sort_on_numpy = ua.custom_op(np.sort, infer=lambda x: x)
    f = ua.function(lambda x: (x, ua.sum(x, 0), sort_on_numpy(x[1:, 2])), backend="native")
    for x in views * 2:  # more layouts than get code of their own
        assert_close(f(x), (x, x.astype(float).sum(0).astype(dtype), np.sort(x[1:, 2])))
