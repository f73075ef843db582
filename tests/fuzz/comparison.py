"""Runs one random program in every mode, and tells a real disagreement from amplified rounding.

numpy-eager is the reference. When another result differs from it, the reference runs again with
random rounding errors (see noise.py). If those move it about as far, the gap counts as rounding.
"""

import enum
import functools
import types

import numpy as np

import unified_api as ua
from tests.fuzz import transforms
from tests.fuzz.noise import RoundingNoise
from unified_api.tracing.debug.compare import first_difference

_EAGER = ua.Mode("numpy-eager").run
_NOISY_RUNS = 24
_NOISE_MARGIN = 4  # a gap may be this many times as large as the largest that noise made


class Verdict(enum.StrEnum):
    SAME = "same values"
    SAME_ERROR = "same error"
    ROUNDING = "as far apart as rounding puts them"
    DIFFERENT = "different"


def compare(program):
    """Return the verdict on a program, and a description of what differed.

    Besides the modes, this tries a graph that was traced without the first size of any argument,
    and the program with its transforms replaced by loops and by reverse mode.
    """
    expected = outcome(program, _EAGER)
    runners = {mode: mode.run for mode in ua.modes() if mode != "numpy-eager"}
    if not isinstance(expected, Exception):  # at unknown sizes, errors come in another order
        runners["unknown sizes"] = _at_unknown_sizes
        runners["loops"] = functools.partial(_run_with_globals, transforms.LOOPS)
        runners["reverse mode"] = _in_reverse
    verdict = Verdict.SAME_ERROR if isinstance(expected, Exception) else Verdict.SAME
    for name, run in runners.items():
        actual = outcome(program, run)
        if run is _in_reverse and not isinstance(actual, Exception):
            # Reverse mode multiplies 0 by infinity in other places, so compare finite entries only.
            pairs = zip(actual, expected)
            actual = [np.where(np.isfinite(a) & np.isfinite(b), a, b) for a, b in pairs]
        found = difference(actual, expected)
        if not found:
            continue
        is_rounding = within_noise(program, actual, expected)
        if not is_rounding and run is _in_reverse:  # reverse mode may be the less stable of the two
            is_rounding = within_noise(program, expected, actual, run)
        if not is_rounding:
            return Verdict.DIFFERENT, f"{name}: {found}"
        verdict = Verdict.ROUNDING
    return verdict, ""


def outcome(program, run):
    """Return the program's results as arrays, or the exception that it raised."""
    try:
        results = run(program.function, *program.arguments())
    except Exception as error:
        return error
    arrays = [np.asarray(y) for y in results]
    for y, array in zip(results, arrays):
        if (y.shape, y.dtype) != (array.shape, array.dtype):
            return AssertionError(f"{y.spec} holds {array.shape} of {array.dtype}")
    return arrays


def _at_unknown_sizes(function, *arguments):
    """Trace the function with the first size of each array unknown, and run the graph."""

    def loosen(x):
        is_array = isinstance(x, np.ndarray) and x.ndim
        return ua.TensorSpec((None, *x.shape[1:]), x.dtype) if is_array else x

    with ua.ImmediateContext("numpy"):
        return ua.function(function).trace(*map(loosen, arguments))(*arguments)


def with_globals(function, names):
    """Return a copy of a function, with some of its global names replaced."""
    return types.FunctionType(function.__code__, function.__globals__ | names)


def _run_with_globals(names, function, *arguments):
    return _EAGER(with_globals(function, names), *arguments)


_in_reverse = functools.partial(_run_with_globals, transforms.REVERSE)


def difference(actual, expected):
    """Describe how two outcomes differ, or return None. Only our own errors may be raised."""
    if type(actual) is not type(expected):
        shown = [repr(x) if isinstance(x, Exception) else "values" for x in (actual, expected)]
        return f"got {shown[0]}, expected {shown[1]}"
    if isinstance(expected, Exception):
        return None if isinstance(expected, ua.errors.Error) else f"all raise {expected!r}"
    return first_difference(actual, expected)


def within_noise(program, actual, expected, reference=_EAGER):
    """Return whether rounding errors in each op can move the reference about as far as `actual`.

    That happens after cancellation, at a near tie, or with a float32 step in a float64 result.
    """
    runs = []
    for seed in range(_NOISY_RUNS):
        with RoundingNoise(seed):
            runs.append(outcome(program, reference))
    if isinstance(actual, Exception) or isinstance(expected, Exception):
        return any(difference(actual, run) is None for run in runs)
    runs = [run for run in runs if not isinstance(run, Exception)]
    for a, b, *noisy in zip(actual, expected, *runs):
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return False
        if first_difference(a, b):
            spread = np.max([_distance(x, b) for x in (b, *noisy)], axis=0)
            if first_difference(np.where(_distance(a, b) <= _NOISE_MARGIN * spread, b, a), b):
                return False
    return True


def _distance(a, b):
    """Return the gap between each pair of entries. NaN equals NaN, and is far from all else."""
    with np.errstate(all="ignore"):
        a, b = a.astype(np.complex128), b.astype(np.complex128)
        same = (a == b) | (np.isnan(a) & np.isnan(b))
        return np.where(same, 0, np.nan_to_num(abs(a - b), nan=np.inf, posinf=np.inf))
