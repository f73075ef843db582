"""The search behind `fixed_point`: repeating `x = step(x)` until every entry has converged.

A small step does not prove a small error, since many more steps may follow. So the steps are taken
in groups, called *windows*, and convergence is tested after each window. How far an entry moved in
the last two windows gives its rate of convergence, and so the distance that it has left to go. The
windows grow longer during the run, which averages out oscillation and rounding.

Each entry is judged relative to its own size, so a tiny entry ends up as accurate as a large one.
An entry also passes if it has stalled at rounding noise, or at the last step if it tends to 0.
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

# A window has one step, plus the number of steps so far divided by this. So a search overshoots by
# only a small share of its steps.
_WINDOW_DIVISOR = 12
# The rounding error of one step is taken to be at most this many times `eps`.
_NOISE_IN_EPS = 64
# A search is *late* after this many steps, or after half of `max_steps` if that is sooner. Larger
# movements then count as noise, since the entry has had time to show whether it still converges.
_LATE_STEPS = 500
# An entry has changed direction if its net movement is less than this share of its path's length.
_STRAIGHT_SHARE = 0.99


class _Limits(NamedTuple):
    """The settings of one search. `eps` is the machine epsilon of the least precise dtype."""

    tol: float
    eps: float
    max_steps: int


class _Window(NamedTuple):
    """The progress within the present window."""

    steps: Tensor  # the number of steps since the search began
    leaves: list[Tensor]  # the latest iterate
    entries: Tensor  # the same, with the entries of each problem along the last axis
    last_step: Tensor  # for each entry, the size of its latest step
    path: Tensor  # for each entry, the sum of the sizes of its steps in this window


class _SearchState(NamedTuple):
    """What one window hands to the next."""

    going: Tensor  # whether to run another window
    converged: Tensor
    passed: Tensor  # whether every entry passed the test after the latest window
    steps: Tensor  # the number of steps so far
    window_end: Tensor  # the number of steps after the next window
    leaves: list[Tensor]  # the latest iterate
    entries: Tensor  # the same, with the entries of each problem along the last axis
    mean_step: Tensor  # for each entry, the mean size of its steps in the latest window
    peak: Tensor  # for each entry, its largest size so far
    stalled: Tensor  # for each entry, whether its steps have ever stopped shrinking at noise level


def coarsest_eps(leaves: Sequence[Tensor]) -> float:
    """Return the `eps` of the least precise dtype, since its rounding may reach any entry."""
    return max(float(finfo(x.dtype).eps) for x in leaves)


def default_tolerance(eps: float) -> float:
    """Return the tolerance that asks for three quarters of a dtype's digits."""
    return math.pow(eps, 0.75)


def iterate(
    step: Flat, first: Sequence[Tensor], tol: float, max_steps: int, batch_axes: int
) -> tuple[Sequence[Tensor], Tensor]:
    """Repeat `x = step(*x)` from `first`, and return the last `x` and whether it has converged.

    The search gives up after `max_steps` steps, or once an entry is not finite. The first
    `batch_axes` axes of each tensor index separate problems, as they do under `vmap`.
    """
    limits = _Limits(tol=tol, eps=coarsest_eps(first), max_steps=max_steps)
    first_entries = _entries(first, batch_axes)
    first_sizes = where(isfinite(first_entries), abs(first_entries), 0)
    no_movement = zeros_like(first_sizes)

    def take_step(window: _Window) -> _Window:
        leaves = list(step(*window.leaves))
        entries = _entries(leaves, batch_axes)
        size = abs(entries - window.entries)
        return _Window(window.steps, leaves, entries, last_step=size, path=window.path + size)

    def take_counted_step(window: _Window) -> _Window:
        return take_step(window)._replace(steps=window.steps + 1)

    def take_window(state: _SearchState) -> _SearchState:
        end = state.window_end
        window = _Window(
            state.steps, state.leaves, state.entries, last_step=no_movement, path=no_movement
        )
        if _is_readable(state.steps):
            for _ in range(int(state.steps), int(end)):
                window = take_step(window)
            window = window._replace(steps=end)
        else:
            window = while_loop(lambda window: window.steps < end, take_counted_step, window)
        return _next_state_compiled(state, window, limits)

    false = to_tensor(False)
    state = _SearchState(
        going=~false,
        converged=false,
        passed=false,
        steps=to_tensor(0),
        window_end=to_tensor(1),
        leaves=list(first),
        entries=first_entries,
        mean_step=no_movement,
        peak=first_sizes,
        stalled=zeros_like(first_sizes, dtype=dtypes.bool),
    )
    # Use Python's loops where possible, as the checks in `while_loop` cost more than a small step.
    while _is_readable(state.going):
        if not state.going:
            return state.leaves, state.converged
        state = take_window(state)
    state = while_loop(lambda state: state.going, take_window, state)
    return state.leaves, state.converged


def _is_readable(x: Tensor) -> bool:
    """Return whether Python can branch on a tensor, which it cannot under a trace or `vmap`."""
    return not current().tracing and not is_mapped(x)


def _end_of_window(steps: Tensor, max_steps: int) -> Tensor:
    """Return the number of steps after the window that starts at `steps`."""
    length = steps // _WINDOW_DIVISOR + 1
    # If only a shorter window would be left afterwards, this window takes those steps too.
    return where(steps + 2 * length > max_steps, max_steps, steps + length)


def _next_state_compiled(state: _SearchState, window: _Window, limits: _Limits) -> _SearchState:
    """Run `_next_state` as one compiled call, as its many small ops cost more than the steps."""
    inputs, structure = flatten((state._replace(leaves=[]), window._replace(leaves=[])))
    specs = tuple([x.spec for x in inputs])
    if not all(spec.static for spec in specs):
        return _next_state(state, window, limits)
    outputs = current().call(_next_state_program(structure, specs, limits), tuple(inputs))
    state_structure = structure.child(0)
    next_state: _SearchState = state_structure.unflatten(outputs)
    return next_state._replace(leaves=window.leaves)


@functools.lru_cache(maxsize=64)
def _next_state_program(
    structure: Structure, specs: tuple[TensorSpec, ...], limits: _Limits
) -> Program:
    """Return `_next_state` as a program over the leaves of the pair `(state, window)`."""

    def run(*inputs: Tensor) -> list[Tensor]:
        state, window = structure.unflatten(inputs)
        outputs, _ = flatten(_next_state(state, window, limits))
        return outputs

    return subprogram(run, specs)


def _next_state(state: _SearchState, window: _Window, limits: _Limits) -> _SearchState:
    """Test for convergence after a window, and return the state for the next window."""
    size = abs(window.entries)
    peak = maximum(state.peak, size)
    mean_step = window.path / cast(window.steps - state.steps, window.path.dtype)
    is_last = window.steps >= limits.max_steps

    # If the steps keep shrinking at the present rate, the rest of the way is a geometric series.
    shrinks = mean_step < state.mean_step
    series = window.path * (mean_step / (state.mean_step - mean_step))
    remaining = where(shrinks, series, math.inf)
    is_close = maximum(remaining, window.last_step) <= limits.tol * size

    # An entry that tends to 0 never has a small relative error. It passes only at the last step,
    # since until then it could still turn out to have a tiny limit.
    could_reach_zero = size <= 2 * remaining
    vanishes = is_last & shrinks & (size <= limits.tol * peak) & could_reach_zero

    stalled, is_noise = _find_noise(state, window, limits, size, peak, mean_step)

    passed = reductions.all(is_close | vanishes | is_noise)
    # An error that dies quickly can hide a slower one for a window, so two in a row must pass.
    is_confirmed = passed & (state.passed | is_last)
    is_at_rest = reductions.all(window.last_step == 0)
    is_finite = reductions.all(isfinite(window.entries))
    converged = is_finite & (is_at_rest | is_confirmed)
    return _SearchState(
        going=is_finite & ~converged & ~is_last,
        converged=converged,
        passed=passed,
        steps=window.steps,
        window_end=_end_of_window(window.steps, limits.max_steps),
        leaves=window.leaves,
        entries=window.entries,
        mean_step=mean_step,
        peak=peak,
        stalled=stalled,
    )


def _find_noise(
    state: _SearchState,
    window: _Window,
    limits: _Limits,
    size: Tensor,
    peak: Tensor,
    mean_step: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return for each entry whether it has ever stalled, and whether it now moves only by noise.

    Rounding noise is small, changes direction, and does not die down. `size`, `peak` and
    `mean_step` are each entry's magnitude, largest magnitude and mean step, after this window.
    """
    tol, eps, max_steps = limits
    relative_noise = min(_NOISE_IN_EPS * eps, default_tolerance(eps))
    is_late = window.steps >= min(max_steps // 2, _LATE_STEPS)

    # An entry's own noise follows from its present and its largest size. Late in the search it may
    # be as large as `tol`, to allow for a step that is itself only that accurate.
    noise_of_peak = where(is_late, tol * peak, relative_noise * peak)
    own_noise = maximum(default_tolerance(eps) * size, noise_of_peak)
    # The rounding of the largest entry may reach this entry too.
    possible_noise = maximum(own_noise, relative_noise * _largest(size))

    net_movement = abs(window.entries - state.entries)
    wanders = (net_movement < _STRAIGHT_SHARE * window.path) | (window.last_step == 0)
    shrinks = mean_step < state.mean_step
    moves_like_noise = wanders & ~shrinks & (mean_step > 0) & (mean_step <= possible_noise)
    stalled = state.stalled | moves_like_noise

    # A large entry may have nothing to do with a small one. So its noise excuses the small entry
    # only late in the search, or while the large entry has itself stalled and still moves.
    allowed = where(is_late, possible_noise, own_noise)
    is_within_allowed = wanders & (maximum(mean_step, net_movement) <= allowed)
    largest_noisy = _largest(where(stalled & (window.path > 0), size, 0))
    is_noise_of_another = mean_step <= relative_noise * largest_noisy
    is_below_rounding = mean_step <= eps * size
    return stalled, (stalled & (is_within_allowed | is_noise_of_another)) | is_below_rounding


def _entries(leaves: Sequence[Tensor], batch_axes: int) -> Tensor:
    """Return all the entries of each problem along the last axis, in at least single precision."""

    def flatten_problem(x: Tensor) -> Tensor:
        if not batch_axes:
            return x if x.spec.ndim == 1 else reshape(x, -1)
        shape: Any = x.shape
        return reshape(x, (*shape[:batch_axes], math.prod(shape[batch_axes:])))

    rows = [widened(flatten_problem(x)) for x in leaves]
    return rows[0] if len(rows) == 1 else concat(rows, -1)


def _largest(sizes: Tensor) -> Tensor:
    """Return the largest size in each problem, or 0 if the problem has no entries."""
    zero = full((*sizes.shape[:-1], 1), 0, sizes.dtype)
    return reductions.max(concat([sizes, zero], -1), -1, keepdims=True)
