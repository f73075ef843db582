"""Tests `Mode` as a context manager."""

import numpy as np
import pytest

import unified_api as ua
from unified_api.core.backend import owner


def kind_of_array():
    backend = owner(ua.exp(np.ones(2))._data)
    return backend.name if backend else "numpy"


@pytest.mark.parametrize("mode", ua.modes())
def test_a_block_sets_the_backend_and_whether_functions_are_traced(mode):
    double = ua.function(lambda x: x + x)
    with ua.Mode(mode) as entered:
        assert double(np.ones(1)).tolist() == [2]
        kind = "numpy" if mode.backend == "native" else mode.backend
        assert (entered, kind_of_array(), double.trace_count) == (mode, kind, mode.traced)


def test_blocks_nest_and_are_left_by_an_error():
    outer, double = ua.Mode("jax-traced"), ua.function(lambda x: x + x)
    with outer:
        with pytest.raises(KeyError), outer, ua.Mode("numpy-eager"):
            raise KeyError
        double(np.ones(1))
        assert (kind_of_array(), double.trace_count) == ("jax", 1)
    assert kind_of_array() == "numpy"
