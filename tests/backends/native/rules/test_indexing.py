"""Tests that native gathers and scatters never reach outside their buffers."""

import numpy as np

import unified_api as ua


def test_an_index_that_no_check_guards_stays_inside_its_array():
    from unified_api.ops.indexing.declarations import gather_op, scatter_set_op

    f = lambda x, i: (gather_op(x, i), scatter_set_op(x, x, i))
    read, written = ua.run(f, np.arange(3.0), np.array([2**62, -(2**63), 0]), mode="native-traced")
    assert (read.tolist(), written.tolist()) == ([2, 2, 0], [2, 1, 1])


def test_an_update_beside_a_very_long_chain_of_views():
    def f(x):
        updated = x.at[0].set(-1.0)
        for _ in range(1100):
            x = x[1:]
        return updated, x

    x = np.arange(3000.0)
    updated, rest = ua.function(f, backend="native")(x)
    np.testing.assert_array_equal(updated, [-1, *x[1:]])
    np.testing.assert_array_equal(rest, x[1100:])
