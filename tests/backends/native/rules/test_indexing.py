"""Tests that native gathers and scatters never reach outside their buffers."""

import numpy as np

import unified_api as ua


def test_an_index_that_no_check_guards_stays_inside_its_array():
    from unified_api.ops.indexing.declarations import gather_op, scatter_set_op

    f = lambda x, i: (gather_op(x, i), scatter_set_op(x, x, i))
    read, written = ua.run(f, np.arange(3.0), np.array([2**62, -(2**63), 0]), mode="native-traced")
    assert (read.tolist(), written.tolist()) == ([2, 2, 0], [2, 1, 1])
