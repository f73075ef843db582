"""Finding the op at which two modes part, by running both again with every result logged."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Self, final

import numpy as np

from unified_api.core import Location, Op, Tensors, user_line
from unified_api.tracing.debug.compare import first_difference
from unified_api.tracing.debug.instrument import Instrument
from unified_api.tracing.debug.sandbox import Sandbox
from unified_api.tracing.function.modes import Mode

_SEARCHED = 1000  # how many results of one op on one line are tried as the match for another


class _Site(NamedTuple):
    name: str
    location: Location


@final
class _Log:
    """The results of a run's ops, in order."""

    def __init__(self) -> None:
        self.events: list[tuple[_Site, list[np.ndarray]]] = []


def _append(*arrays: np.ndarray, log: _Log, site: _Site) -> tuple[()]:
    log.events.append((site, [np.array(array) for array in arrays]))
    return ()


# Not an effect, so that it also runs in a sandbox, and again where a backward pass recomputes.
_ATTRS = {"log": _Log, "site": _Site}
_log_op = Op("log_results", lambda *_, **__: (), attrs=_ATTRS, multiple=True, host=_append)


@final
class _Logging(Instrument):
    def __init__(self, log: _Log) -> None:
        self._log = log

    def new_instance(self) -> Self:
        return type(self)(self._log)

    @property
    def key(self) -> Hashable:
        return self._log

    def observe(self, name: str, op: Op, inputs: Tensors, outputs: Tensors) -> None:
        if outputs:
            site = _Site(name, user_line())
            self.parent.execute(_log_op, outputs, {"log": self._log, "site": site})


def first_parting(call: Callable[[Mode, Callable[..., Any]], Any], a: Mode, b: Mode) -> str:
    """Say where `b` first parts from `a`. `call(mode, around)` runs the model inside `around()`."""
    # Passes merge and drop ops and backward passes repeat them, so the logs do not line up. An op
    # is at fault if the other mode ran it on the same line too, and never with that result.
    logs = []
    for mode in (a, b):
        log = _Log()
        with contextlib.suppress(Exception), Sandbox():
            call(mode, lambda log=log: _Logging(log))
        logs.append(log.events)
        log.events = []  # kernels that are cached hold on to the log
    expected: dict[_Site, list[list[np.ndarray]]] = collections.defaultdict(list)
    for site, results in logs[0]:
        expected[site].append(results)
    seen = collections.Counter[_Site]()
    for site, results in logs[1]:
        if site not in expected:
            continue
        turn = seen[site] % len(expected[site])
        seen[site] += 1
        if difference := _difference(results, expected[site][turn]):
            others = itertools.islice(expected[site], _SEARCHED)
            if all(_difference(results, other) for other in others):
                return f"They first part at {site.name} ({site.location}): {difference}"
    for mode, own, other in ((b, logs[1], logs[0]), (a, logs[0], logs[1])):
        sites = {site for site, _ in other}
        for site, _ in own:
            if site not in sites and site.name not in ("stack", "unstack"):  # an eager `scan`'s
                return f"Only {mode} runs {site.name} ({site.location})."
    return (
        "No single op differs when each is looked at. The cause is in the Python around the ops, "
        "or in how a compiler fuses them."
    )


def _difference(actual: list[np.ndarray], expected: list[np.ndarray]) -> str | None:
    if len(actual) == len(expected) == 1:
        return first_difference(actual[0], expected[0])
    return first_difference(actual, expected)
