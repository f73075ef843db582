"""Tests the native matrix products that are long, tall or many, against NumPy."""

import numpy as np
import pytest

import unified_api as ua
from tests.backends.native.runtime.test_interrupts import alarm, give_up
from tests.ops.table.row import normal
from unified_api.backends.native.runtime import executable
from unified_api.backends.native.schedule.tiling import MatmulOperands, plan_matmul
from unified_api.testing import assert_close


@pytest.mark.parametrize(
    ("f", "a_shape", "b_shape"),
    [
        (lambda a, b: a.mT @ b, (3, 1001, 30), (3, 1001, 20)),  # prefetches
        (lambda a, b: a.mT @ b, (2053, 7), (2053, 9)),  # a prime depth, split among threads
        (lambda a, b: a @ b, (259,), (259, 300)),  # terms in groups, with some left over
        (lambda a, b: (a @ b[::3], a @ b[1::3]), (40, 30), (90,)),  # dense copies of the vectors
        (lambda a, b: a[:, :11, :3] @ b, (41, 12, 4, 6), (6, 5)),  # rows on three axes
        (lambda a, b: a @ b, (23, 1, 11, 12), (19, 12, 13)),  # several matrices to a task
    ],
)
def test_against_numpy(f, a_shape, b_shape):
    a, b = normal(*a_shape), normal(*b_shape, seed=1)
    assert_close(ua.run(f, a, b, mode="native-traced"), f(a, b))


def test_a_depth_that_is_just_over_a_whole_number_of_passes():
    depth = 300 * 256 + 1
    rows = lambda x, count: ua.broadcast_to(x[:, None], (2, count, depth))
    f = lambda a, b: rows(a, 4) @ rows(b, 16).mT
    a, b = normal(2, depth), normal(2, depth, seed=1)
    expected = np.broadcast_to(np.vecdot(a, b)[:, None, None], (2, 4, 16))
    assert_close(ua.run(f, a, b, mode="native-traced"), expected)


def test_a_signal_stops_a_product_that_would_take_hours():
    f = lambda x: ua.broadcast_to(x, (500, 10**9)) @ ua.broadcast_to(x, (10**9, 500))
    compiled = executable.Executable(ua.function(f).trace(np.ones(()))._program, {})
    with pytest.raises(TimeoutError, match="from the handler"), alarm(give_up):
        compiled(np.ones(()))


def test_the_table_of_a_product_does_not_grow_with_it():
    def table_size(n):
        operands = MatmulOperands(
            dtype=np.dtype(np.float64),
            a_batch=((n, 8 * n * n),),
            a_rows=((n, 8 * n),),
            a_columns=((n, 8),),
            b_batch=((n, 64 * n),),
            b_row_stride=64,
            b_column_stride=8,
            n=8,
        )
        return plan_matmul(operands, 32, 2).table.size

    assert table_size(10) == table_size(100_000)
