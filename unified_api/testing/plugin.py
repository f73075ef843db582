"""The pytest plugin, which loads on install: the `ua_mode` fixture and `--ua-modes`."""

import os
from collections.abc import Callable, Generator, Iterator

import pytest

from unified_api.errors import BackendError
from unified_api.testing.runners import fresh_mode, trace_check
from unified_api.tracing.function.modes import Mode, modes

_CHECK = pytest.StashKey[Callable[[], None]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("unified-api").addoption(
        "--ua-modes",
        metavar="MODES",
        help="comma-separated modes, backends, 'eager' or 'traced' to test in; "
        "overrides $UNIFIED_API_MODES",
    )


def pytest_configure(config: pytest.Config) -> None:
    if (selection := config.getoption("--ua-modes")) is not None:
        patch = pytest.MonkeyPatch()
        patch.setenv("UNIFIED_API_MODES", selection)
        config.add_cleanup(patch.undo)
    if os.environ.get("UNIFIED_API_MODES"):
        try:
            modes()
        except BackendError as error:
            raise pytest.UsageError(str(error)) from None


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marks = metafunc.definition.iter_markers("parametrize")
    chosen = any("ua_mode" in mark.args[0] for mark in marks if mark.args)
    if "ua_mode" in metafunc.fixturenames and not chosen:
        metafunc.parametrize("ua_mode", modes(), indirect=True)


@pytest.fixture
def ua_mode(request: pytest.FixtureRequest) -> Iterator[Mode]:
    """Runs the test once in each mode, inside that mode's backend."""
    mode = Mode(request.param)
    request.node.stash[_CHECK] = trace_check(mode)
    with fresh_mode(mode):
        yield mode


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    yield  # a test that failed or was skipped raises here
    if _CHECK in item.stash:
        item.stash[_CHECK]()
