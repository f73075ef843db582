"""Repeating a map until every entry has converged, each relative to its own size.

A small step does not show a small error, as many more may follow. So the steps are taken in
windows, and what an entry has left to go is extrapolated from how far it moved in the last two. The
windows grow with the run, which evens out rotation and rounding.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from unified_api.core import Program, Tensor, TensorSpec, current, dtypes
from unified_api.core.trees import Structure, flatten
from unified_api.ops import reductions
from unified_api.ops.creation import full, zeros_like
from unified_api.ops.elementwise import abs, isfinite, maximum, where
from unified_api.ops.manipulation import concat, reshape
from unified_api.ops.reductions import widened
from unified_api.ops.tensor.conversion import cast, to_tensor
from unified_api.ops.tensor.dtype_info import finfo
from unified_api.tracing.builder import Flat, subprogram
from unified_api.tracing.nested.control import while_loop
from unified_api.tracing.nested.selection import is_mapped

_STEPS_PER_WINDOW_STEP = 12  # a window has one step, and one more for so many that went before
_NOISE = 64  # how many times eps the rounding of one step may come to
_PATIENCE = 1000  # a run is late from half of this many steps, or half of `max_steps`


class _Window(NamedTuple):
    """The steps since the last judgement. The last three fields have a value for each entry."""

    steps: Tensor  # all of them so far
    leaves: list[Tensor]
    entries: Tensor
    last_step: Tensor
    path: Tensor  # the sum of the sizes of the steps


class _Run(NamedTuple):
    """What one window leaves to the next. The last four fields have a value for each entry."""

    going: Tensor
    converged: Tensor
    passed: Tensor  # whether every entry was within its tolerance
    steps: Tensor
    end: Tensor  # the number of steps after the next window
    leaves: list[Tensor]
    entries: Tensor
    mean_step: Tensor
    peak: Tensor  # the largest size so far
    stalled: Tensor  # whether its steps have ever stopped shrinking, at the size of noise


def precision(leaves: Sequence[Tensor]) -> float:
    """The `eps` of the coarsest dtype, whose rounding may reach any entry."""
    return max(float(finfo(x.dtype).eps) for x in leaves)


def default_tolerance(eps: float) -> float:
    return math.pow(eps, 0.75)


def iterate(
    step: Flat, first: Sequence[Tensor], tol: float, max_steps: int, batch_axes: int
) -> tuple[Sequence[Tensor], Tensor]:
    """The last iterate, and whether it has converged. The first axes count separate problems."""
    eps = precision(first)

    def take_step(window: _Window) -> _Window:
        leaves = list(step(*window.leaves))
        entries = _entries(leaves, batch_axes)
        size = abs(entries - window.entries)
        return _Window(window.steps, leaves, entries, size, window.path + size)

    def take_counted_step(window: _Window) -> _Window:
        return take_step(window)._replace(steps=window.steps + 1)

    def take_window(run: _Run) -> _Run:
        window = _Window(run.steps, run.leaves, run.entries, zero, zero)
        if _is_readable(run.steps):
            for _ in range(int(run.steps), int(run.end)):
                window = take_step(window)
            window = window._replace(steps=run.end)
        else:
            window = while_loop(lambda window: window.steps < run.end, take_counted_step, window)
        return _judged_at_once(run, window, (tol, eps, max_steps))

    entries, no = _entries(first, batch_axes), to_tensor(False)
    peak = where(isfinite(entries), abs(entries), 0)
    zero, none = zeros_like(peak), zeros_like(peak, dtype=dtypes.bool)
    run = _Run(
        going=~no,
        converged=no,
        passed=no,
        steps=to_tensor(0),
        end=to_tensor(1),
        leaves=list(first),
        entries=entries,
        mean_step=zero,
        peak=peak,
        stalled=none,
    )
    # Python's own loops do while they can, since the checks of `while_loop` outlast a small step.
    while _is_readable(run.going):
        if not run.going:
            return run.leaves, run.converged
        run = take_window(run)
    run = while_loop(lambda run: run.going, take_window, run)
    return run.leaves, run.converged


def _is_readable(x: Tensor) -> bool:
    """Return whether Python can branch on a tensor, which it cannot under a trace or `vmap`."""
    return not current().tracing and not is_mapped(x)


def _end_of_window(steps: Tensor, max_steps: int) -> Tensor:
    """Return the number of steps after the window that starts at `steps`."""
    length = steps // _STEPS_PER_WINDOW_STEP + 1
    # The last window takes in what would be too short a one after it.
    return where(steps + 2 * length > max_steps, max_steps, steps + length)


def _judged_at_once(run: _Run, window: _Window, limits: tuple[float, float, int]) -> _Run:
    """`_judged` as one compiled call, since its many small ops would take longer than the steps."""
    inputs, structure = flatten((run._replace(leaves=[]), window._replace(leaves=[])))
    specs = tuple([x.spec for x in inputs])
    if not all(spec.static for spec in specs):
        return _judged(run, window, *limits)
    outputs = current().call(_judging(structure, specs, limits), tuple(inputs))
    judged: _Run = structure.child(0).unflatten(outputs)
    return judged._replace(leaves=window.leaves)


@functools.lru_cache(maxsize=64)
def _judging(
    structure: Structure, specs: tuple[TensorSpec, ...], limits: tuple[float, float, int]
) -> Program:
    def judge(*inputs: Tensor) -> list[Tensor]:
        run, window = structure.unflatten(inputs)
        return flatten(_judged(run, window, *limits))[0]

    return subprogram(judge, specs)


def _judged(run: _Run, window: _Window, tol: float, eps: float, max_steps: int) -> _Run:
    size, path = abs(window.entries), window.path
    peak = maximum(run.peak, size)
    mean_step = path / cast(window.steps - run.steps, path.dtype)
    distance = abs(window.entries - run.entries)
    is_last = window.steps >= max_steps

    # The rest of the way is a geometric series.
    shrinks = mean_step < run.mean_step
    remaining = where(shrinks, path * (mean_step / (run.mean_step - mean_step)), math.inf)
    is_close = maximum(remaining, window.last_step) <= tol * size
    # Zero has no size for an error to be relative to, and only the end tells it from a tiny limit.
    vanishes = is_last & shrinks & (size <= tol * peak) & (size <= 2 * remaining)

    # Rounding noise is small, goes to and fro, and does not die down. Late in the run, so does the
    # error of a map that is only good to `tol`.
    noise = min(_NOISE * eps, default_tolerance(eps))
    is_late = window.steps >= min(max_steps, _PATIENCE) // 2
    own_noise = maximum(default_tolerance(eps) * size, where(is_late, tol * peak, noise * peak))
    any_noise = maximum(own_noise, noise * _largest(size))
    wanders = (distance < 0.99 * path) | (window.last_step == 0)
    stalled = run.stalled | (wanders & ~shrinks & (mean_step > 0) & (mean_step <= any_noise))
    # A large entry at rest may have nothing to do with a small one, which gets time to show that.
    is_own = wanders & (maximum(mean_step, distance) <= where(is_late, any_noise, own_noise))
    is_shared = mean_step <= noise * _largest(where(stalled & (path > 0), size, 0))
    is_noise = (stalled & (is_own | is_shared)) | (mean_step <= eps * size)

    # A fast rate can hide a slow one for a window, so two in a row must pass.
    passed = reductions.all(is_close | vanishes | is_noise)
    is_at_rest = reductions.all(window.last_step == 0)
    finite = reductions.all(isfinite(window.entries))
    converged = finite & (is_at_rest | (passed & (run.passed | is_last)))
    going = finite & ~converged & ~is_last
    return _Run(
        going=going,
        converged=converged,
        passed=passed,
        steps=window.steps,
        end=_end_of_window(window.steps, max_steps),
        leaves=window.leaves,
        entries=window.entries,
        mean_step=mean_step,
        peak=peak,
        stalled=stalled,
    )


def _entries(leaves: Sequence[Tensor], batch_axes: int) -> Tensor:
    """All the entries of each problem, along one axis."""

    def flat(x: Tensor) -> Tensor:
        shape: Any = x.shape
        if not batch_axes:
            return x if x.spec.ndim == 1 else reshape(x, -1)
        return reshape(x, (*shape[:batch_axes], math.prod(shape[batch_axes:])))

    rows = [widened(flat(x)) for x in leaves]
    return rows[0] if len(rows) == 1 else concat(rows, -1)


def _largest(sizes: Tensor) -> Tensor:
    """The largest of each problem's entries, which may be none."""
    zero = full((*sizes.shape[:-1], 1), 0, sizes.dtype)
    return reductions.max(concat([sizes, zero], -1), -1, keepdims=True)
