"""Tests that the fast paths for common keys keep the general values, errors and gradients."""

import itertools

import numpy as np
import pytest

import unified_api as ua
from tests.ops.table.row import normal
from unified_api.ops.indexing import fast_paths, reads
from unified_api.testing import assert_close

INDICES = [
    np.array(x, dtype) for x in (1, [2, 0, 2], [[1], [0]], [9], []) for dtype in ("i8", "u1")
]
SLICES = [slice(*bounds) for bounds in itertools.product([None, -9, -2, 0, 1, 9], repeat=2)]
PARTS = [0, -1, 3, True, slice(None), slice(1, None), *map(ua.asarray, INDICES)]
KEYS = [*SLICES, slice(0, 3, 2), slice(0.0, 1), *PARTS, *itertools.product(PARTS, repeat=2)]


def outcome(read, x, key):
    try:
        y, gradient = read(ua.asarray(x), key), ua.grad(lambda x: ua.sum(read(x, key) ** 2))(x)
    except ua.errors.Error as error:
        return repr(error), []
    assert y.shape == np.shape(np.asarray(y)) and not np.shares_memory(y._data, x)
    return None, [y, gradient]


@pytest.mark.parametrize("shape", [(3,), (3, 4), (3, 3, 2), (0, 3), (3, 0), (3, 300)], ids=str)
def test_every_key(shape):
    for key in KEYS:
        found, due = (outcome(m.getitem, normal(*shape), key) for m in (fast_paths, reads))
        assert found[0] == due[0], key
        assert_close(found[1], due[1], check_dtype=True)


def test_a_loop_over_positions_plans_few_kernels():
    with ua.ImmediateContext("numpy") as context:
        x = ua.ones((99, 2))
        context.backend.plans.clear()
        for i in range(90):
            x[i], x[i, 1], x[i : i + 2]
        assert len(context.backend.plans) == 3
