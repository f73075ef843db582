"""Tests loops that are compiled, with their bodies, into one native routine."""

import numpy as np
import pytest

import unified_api as ua


@pytest.mark.parametrize("steps", [5, 3_000_000])
def test_a_check_in_a_compiled_loop_raises_at_its_first_failure(steps):
    def walk(table, limit):
        step = lambda s: (s[0] + 1, s[1] + table[ua.maximum(s[0] - limit, 0) * 7])
        return ua.while_loop(lambda s: s[0] < steps, step, (0, 0.0))[1]

    run = ua.function(walk, backend="native")
    assert run(np.ones(3), np.int64(steps)) == steps
    with pytest.raises(IndexError, match=r"index 7 .*\n.*test_inlining\.py"):
        run(np.ones(3), np.int64(steps - 4))


def test_a_hot_loop_over_more_arrays_than_a_routine_can_be_passed():
    def delay_line(arrays):
        step = lambda line, _: ([*line[1:], line[0]], None)
        return ua.scan(step, arrays, length=300)[0]

    arrays = np.random.default_rng(0).random((1030, 17))
    result = ua.function(delay_line, backend="native")(list(arrays))
    np.testing.assert_array_equal(result, np.roll(arrays, -300, axis=0))
