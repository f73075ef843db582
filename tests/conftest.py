"""Which tests `make test` leaves to `make test-all`."""

import pytest


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects
def pytest_collection_modifyitems(items):
    for item in items:
        mode = item.callspec.params.get("ua_mode") if hasattr(item, "callspec") else None
        if any(mode in mark.args for mark in item.iter_markers("slow_in")):
            item.add_marker(pytest.mark.slow)
