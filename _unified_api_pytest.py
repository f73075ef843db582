"""The pytest plugin of unified-api, which provides the `ua_mode` fixture and `--ua-modes`.

Once the package is installed, pytest loads this plugin for every project in the environment. So it
stands outside the package, imports the package only when modes are asked for, and uses nothing that
pytest 7 lacks.
"""

import os
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from unified_api import Mode

# The name of an attribute that `ua_mode` sets on a test item. The attribute holds a function that
# raises if the test ran in a traced mode and traced nothing.
_TRACE_CHECK = "_unified_api_trace_check"


def pytest_addoption(parser: "pytest.Parser") -> None:
    parser.getgroup("unified-api").addoption(
        "--ua-modes",
        metavar="MODES",
        help="comma-separated modes, backends, 'eager' or 'traced' to test in; "
        "overrides $UNIFIED_API_MODES",
    )


def pytest_configure(config: "pytest.Config") -> None:
    """Export `--ua-modes` as `UNIFIED_API_MODES`, and reject a bad selection before any test."""
    selection = config.getoption("--ua-modes")
    if selection is not None:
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
    """Run a test that takes `ua_mode` in every mode, unless it parametrizes `ua_mode` itself."""
    if "ua_mode" not in metafunc.fixturenames:
        return
    import unified_api as ua

    marks = metafunc.definition.iter_markers("parametrize")
    argnames = [mark.args[0] if mark.args else mark.kwargs["argnames"] for mark in marks]
    # A mark gives its names as a list or as one string with commas, so search the text of both.
    if not re.search(r"\bua_mode\b", str(argnames)):
        metafunc.parametrize("ua_mode", ua.modes(), indirect=True)


@pytest.fixture
def ua_mode(request: "pytest.FixtureRequest") -> Iterator["Mode"]:
    """Run the test once inside each mode, with empty trace caches, and give it that `ua.Mode`.

    In a traced mode, a test that traces nothing fails, since it only repeated the eager run.
    """
    from unified_api import Mode
    from unified_api.testing.runners import fresh_mode, make_trace_check

    mode = Mode(request.param)
    setattr(request.node, _TRACE_CHECK, make_trace_check(mode))
    with fresh_mode(mode):
        yield mode


@pytest.hookimpl(trylast=True)  # so this runs after the test, and only if the test has passed
def pytest_runtest_call(item: "pytest.Item") -> None:
    """Fail a test that ran in a traced mode and traced nothing."""
    check_traced: Callable[[], None] | None = getattr(item, _TRACE_CHECK, None)
    if check_traced is not None:
        check_traced()
