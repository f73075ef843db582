"""The pytest plugin, which loads on install: the `ua_mode` fixture and `--ua-modes`.

pytest loads it for every project in the environment. So it stands outside the package, which it
imports only for a test that asks for a mode, and it uses nothing that pytest 7 lacks.
"""

import os
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from unified_api import Mode

_CHECK = "_unified_api_check"


def pytest_addoption(parser: "pytest.Parser") -> None:
    parser.getgroup("unified-api").addoption(
        "--ua-modes",
        metavar="MODES",
        help="comma-separated modes, backends, 'eager' or 'traced' to test in; "
        "overrides $UNIFIED_API_MODES",
    )


def pytest_configure(config: "pytest.Config") -> None:
    if (selection := config.getoption("--ua-modes")) is not None:
        patch = pytest.MonkeyPatch()
        patch.setenv("UNIFIED_API_MODES", selection)
        config.add_cleanup(patch.undo)
    if os.environ.get("UNIFIED_API_MODES"):
        import unified_api as ua

        try:
            ua.modes()
        except ua.errors.BackendError as error:
            raise pytest.UsageError(str(error)) from None


def pytest_generate_tests(metafunc: "pytest.Metafunc") -> None:
    if "ua_mode" in metafunc.fixturenames:
        import unified_api as ua

        marks = metafunc.definition.iter_markers("parametrize")
        chosen = [mark.args[0] if mark.args else mark.kwargs["argnames"] for mark in marks]
        if not re.search(r"\bua_mode\b", str(chosen)):
            metafunc.parametrize("ua_mode", ua.modes(), indirect=True)


@pytest.fixture
def ua_mode(request: "pytest.FixtureRequest") -> Iterator["Mode"]:
    """Runs the test once in each mode, inside that mode's backend."""
    from unified_api import Mode
    from unified_api.testing.runners import fresh_mode, trace_check

    mode = Mode(request.param)
    setattr(request.node, _CHECK, trace_check(mode))
    with fresh_mode(mode):
        yield mode


@pytest.hookimpl(trylast=True)  # so after the test, and only if that has passed
def pytest_runtest_call(item: "pytest.Item") -> None:
    check: Callable[[], None] = getattr(item, _CHECK, lambda: None)
    check()
