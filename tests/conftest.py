"""Which tests `make test` leaves to `make test-all`."""

import pytest

# jax-eager has XLA compile every op that it meets, so `make test` runs only these in that mode.
QUICK_IN_JAX_EAGER = ("tests/backends/", "tests/ops/test_table.py::test_values")


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects
def pytest_collection_modifyitems(items):
    for item in items:
        mode = item.callspec.params.get("ua_mode") if hasattr(item, "callspec") else None
        marked = any(mode in mark.args for mark in item.iter_markers("slow_in"))
        if marked or (mode == "jax-eager" and not item.nodeid.startswith(QUICK_IN_JAX_EAGER)):
            item.add_marker(pytest.mark.slow)
