"""Tests that the memory of a compiled function is freed with that function."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest

import unified_api as ua
from unified_api.backends import auto
from unified_api.backends.numpy import arenas
from unified_api.tracing.builder import specialize
from unified_api.tracing.function import cache


class Static:
    """An argument that the cache knows by its identity."""


@pytest.mark.parametrize("assigns", [False, True])
@pytest.mark.parametrize("backend", ["numpy", "native", "auto"])
def test_memory_is_freed_at_once_while_other_functions_live(backend, assigns, monkeypatch):
    monkeypatch.setattr(auto, "_COMPILE_TIME", -1)
    monkeypatch.setattr(cache, "_CALLS_PER_LEAF", 0)
    monkeypatch.setattr(arenas, "_all_arenas", set())
    monkeypatch.setattr(arenas, "_needed_bytes", {})
    arenas.idle_arenas.clear()
    total = ua.Variable(0.0)

    def body(x, _):
        x = x + ua.asarray(np.arange(x.size) % 7.0).reshape(x.shape)  # a large constant
        y = ua.sum(ua.tanh(x @ x[:8]) @ x[:8])
        return total.assign_add(y) if assigns else y

    small, large, static = np.ones((1 << 11, 8)), np.ones((1 << 15, 8)), Static()
    survivor = ua.function(body, backend=backend)
    survivor(small, static)
    gc.disable()
    tracemalloc.start()
    try:
        f = ua.function(body, backend=backend)
        for _ in range(3):
            f(large, static)
        assert array_bytes() >= large.nbytes
        del f
        assert array_bytes() < large.nbytes / 4
    finally:
        tracemalloc.stop()
        gc.enable()
    survivor(small, static)


def array_bytes():
    """Return the bytes of the NumPy arrays that were made since tracing began, and still live."""
    only_arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
    return sum(x.size for x in tracemalloc.take_snapshot().filter_traces([only_arrays]).traces)


def test_a_graph_with_unknown_sizes_frees_its_kernels_at_once():
    graph = ua.function(lambda x: x * 2).trace(ua.TensorSpec((None,), ua.float64))
    graph(np.ones(3))
    program = weakref.ref(specialize(graph._program, [ua.TensorSpec((3,), ua.float64)]))
    del graph
    assert program() is None
