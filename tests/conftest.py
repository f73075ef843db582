"""The rules that decide which tests are quick, which are slow, and which cases are dropped.

`make test` runs the quick tests, and `make test-slow` runs the slow ones. Most of the time goes to
compilers: XLA and LLVM take tens of milliseconds for each graph, and in jax-eager XLA takes as long
for each op. Both always compile with the options that users get.

A test is slow if any of these holds:

1. It is marked `slow`, or marked `slow_in` its mode. Mark a test that takes over two seconds.
2. It is marked `sampled(n)`, and is not one of every `n` cases in its mode, counted from the first.
3. Its mode is one of `COMPILING_MODES`, and `QUICK_WHEN_COMPILING` does not list the test.

A case is dropped, since other cases make its check, if either of these holds:

4. It is marked `redundant_in` its mode.
5. It is in jax-eager and is not its test's first case, the test also runs in jax-traced, and
   `WHOLE_IN_JAX_EAGER` does not list the test. Both JAX modes call the same kernels, and the rest
   of an eager call is the code that numpy-eager runs. `--ua-modes jax-eager` keeps these cases.
"""

import collections
import gc
import os

import pytest

# No test, and no process that a test starts, may read or fill the user's cache of compiled code.
os.environ["UNIFIED_API_CACHE_DIR"] = "off"

COMPILING_MODES = ("jax-eager", "jax-traced", "native-traced")
# These reach each part of a backend: its options, its kernels and its control flow.
QUICK_WHEN_COMPILING = (
    "tests/backends/",
    "tests/ops/test_table.py::test_values",
    "tests/tracing/nested/test_control.py",
)
# These test what only jax-eager does: it compiles an op alone, and holds JAX's arrays between ops.
WHOLE_IN_JAX_EAGER = (
    "tests/backends/",
    "tests/bridges/",
    "tests/core/",
    "tests/ops/indexing/",
    "tests/ops/tensor/",
    "tests/ops/test_edges.py",
    "tests/ops/test_large.py::test_values",
    "tests/ops/test_table.py",
)
# Tracing allocates so many objects that Python's default, a collection for every 700, is costly.
ALLOCATIONS_PER_COLLECTION = 10_000


def mode_of(item):
    """Return the mode that the `ua_mode` fixture gives a test, or None if it takes no mode."""
    return item.callspec.params.get("ua_mode") if hasattr(item, "callspec") else None


def name_of(item):
    """Return a test's id without the parameters that tell its cases apart."""
    return item.nodeid.partition("[")[0]


def is_marked_for_its_mode(item, mark_name):
    return any(mode_of(item) in mark.args for mark in item.iter_markers(mark_name))


def is_slow(item, position):
    """Apply rules 1 to 3. `position` counts the test's earlier cases in the same mode."""
    if is_marked_for_its_mode(item, "slow_in"):
        return True
    if any(position % mark.args[0] != 0 for mark in item.iter_markers("sampled")):
        return True
    return mode_of(item) in COMPILING_MODES and not item.nodeid.startswith(QUICK_WHEN_COMPILING)


def is_redundant(item, position, tests_in_jax_traced):
    """Apply rules 4 and 5. `position` counts the test's earlier cases in the same mode."""
    if is_marked_for_its_mode(item, "redundant_in"):
        return True
    if mode_of(item) != "jax-eager" or item.nodeid.startswith(WHOLE_IN_JAX_EAGER):
        return False
    return position > 0 and name_of(item) in tests_in_jax_traced


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects
def pytest_collection_modifyitems(items):
    tests_in_jax_traced = {name_of(item) for item in items if mode_of(item) == "jax-traced"}
    kept = []
    cases_so_far = collections.Counter()
    for item in items:
        test_and_mode = (name_of(item), mode_of(item))
        position = cases_so_far[test_and_mode]
        cases_so_far[test_and_mode] += 1
        if is_slow(item, position):
            item.add_marker(pytest.mark.slow)
        if not is_redundant(item, position, tests_in_jax_traced):
            kept.append(item)
    items[:] = kept


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Hide the imported libraries and the collected tests from the garbage collector.

    They are millions of objects that live to the end, and each pass over them takes seconds.
    """
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(ALLOCATIONS_PER_COLLECTION)
        gc.enable()
