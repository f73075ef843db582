"""Finds the first op at which two modes diverge, for the message of a failed `check_parity`.

The model runs again in both modes, with the results of every op logged. The two logs do not line
up, because compilers merge and drop ops and backward passes repeat them. So results are matched by
*site*: the op's name and the line that called it. An op is at fault if the other mode also ran its
site, but never got the same result there.
"""

import collections
import contextlib
import itertools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Self, TypeAlias, final

import numpy as np

from unified_api.core import Location, Op, Tensors, user_line
from unified_api.tracing.debug.compare import first_difference
from unified_api.tracing.debug.instrument import Instrument
from unified_api.tracing.debug.sandbox import Sandbox
from unified_api.tracing.function.modes import Mode

# A result is compared with at most this many results from the same site, to bound the time.
_MAX_CANDIDATES = 1000
# An eager `scan` runs these ops and a traced one does not, which is no divergence.
_EAGER_SCAN_OPS = ("stack", "unstack")

ModelRunner: TypeAlias = Callable[[Mode, Callable[[], Any]], Any]
"""`run_model(mode, make_context)` runs the model in a mode, inside `with make_context()`."""


class _OpSite(NamedTuple):
    """The name of an op, and the line of the user's code that called it."""

    name: str
    location: Location


_Events: TypeAlias = list[tuple[_OpSite, list[np.ndarray]]]  # each op's site and results, in order


@final
class _ResultLog:
    """Holds the site and the results of each op in one run.

    Unlike a list it is hashable, as an op's attribute must be.
    """

    def __init__(self) -> None:
        self.events: _Events = []


def _append_to_log(*arrays: np.ndarray, log: _ResultLog, site: _OpSite) -> tuple[()]:
    log.events.append((site, [np.array(array) for array in arrays]))
    return ()


# This op is not declared as an effect, since effects are dropped in a `Sandbox`, and when a
# backward pass recomputes values.
_log_op = Op(
    "log_results",
    lambda *_, **__: (),
    attrs={"log": _ResultLog, "site": _OpSite},
    multiple=True,
    host=_append_to_log,
)


@final
class _ResultLogger(Instrument):
    """A context layer that runs `_log_op` on the results of every op, inside graphs too."""

    def __init__(self, log: _ResultLog) -> None:
        self._log = log

    def new_instance(self) -> Self:
        return type(self)(self._log)

    @property
    def key(self) -> Hashable:
        return self._log

    def observe(self, name: str, op: Op, inputs: Tensors, outputs: Tensors) -> None:
        if outputs:
            site = _OpSite(name, user_line())
            self.parent.execute(_log_op, outputs, {"log": self._log, "site": site})


def describe_divergence(run_model: ModelRunner, expected_mode: Mode, actual_mode: Mode) -> str:
    """Return a sentence that says where the model first behaves differently in two modes."""
    expected = _logged_run(run_model, expected_mode)
    actual = _logged_run(run_model, actual_mode)
    description = (
        _first_unmatched_result(actual, expected)
        or _first_unmatched_site(actual_mode, actual, expected)
        or _first_unmatched_site(expected_mode, expected, actual)
    )
    return description or (
        "No single op differs when each is looked at. The cause is in the Python around the ops, "
        "or in how a compiler fuses them."
    )


def _logged_run(run_model: ModelRunner, mode: Mode) -> _Events:
    """Run the model, and return the results of its ops up to its end or to its error."""
    log = _ResultLog()
    with contextlib.suppress(Exception), Sandbox():
        run_model(mode, lambda: _ResultLogger(log))
    events = log.events
    log.events = []  # cached kernels keep the log alive, and must not keep the arrays alive too
    return events


def _first_unmatched_result(actual: _Events, expected: _Events) -> str | None:
    """Describe the first result in `actual` that its site never gave in `expected`, if any."""
    expected_by_site: dict[_OpSite, list[list[np.ndarray]]] = collections.defaultdict(list)
    for site, results in expected:
        expected_by_site[site].append(results)
    times_seen = collections.Counter[_OpSite]()
    for site, results in actual:
        candidates = expected_by_site.get(site)
        if not candidates:
            continue
        # The likeliest match for a site's nth result is its nth result in the other mode.
        likeliest = candidates[times_seen[site] % len(candidates)]
        times_seen[site] += 1
        if difference := _difference(results, likeliest):
            others = itertools.islice(candidates, _MAX_CANDIDATES)
            if all(_difference(results, other) for other in others):
                return f"They first differ at {site.name} ({site.location}): {difference}"
    return None


def _first_unmatched_site(mode: Mode, events: _Events, other_events: _Events) -> str | None:
    """Describe the first site that runs in this mode and not in the other, if any."""
    other_sites = {site for site, _ in other_events}
    for site, _ in events:
        if site not in other_sites and site.name not in _EAGER_SCAN_OPS:
            return f"Only {mode} runs {site.name} ({site.location})."
    return None


def _difference(actual: list[np.ndarray], expected: list[np.ndarray]) -> str | None:
    """Compare the results of two ops. A single result is described without an index."""
    if len(actual) == len(expected) == 1:
        return first_difference(actual[0], expected[0])
    return first_difference(actual, expected)
