"""Compares the native backend with NumPy on random programs, at awkward sizes and in any layout.

An odd seed gives a program of `layouts.py`, whose results must be exactly equal. An even seed gives
a program of `programs.py`, which may differ by rounding. `zones.py` surrounds the arrays with guard
pages, so that an access out of bounds does not pass unseen.
"""

import functools
import random
from unittest import mock

import numpy as np

import unified_api as ua
from tests.fuzz import comparison, layouts, programs, zones
from tests.fuzz.comparison import Verdict
from unified_api.backends.native.runtime import step_table

_MAX_ELEMENTS = 20_000


def _is_exact(seed):
    return seed % 2 == 1


def generate(seed):
    if _is_exact(seed):
        return layouts.generate(seed)
    choose = random.Random(seed)
    shape = ()
    while not shape:
        shape = layouts.awkward_shape(choose, _MAX_ELEMENTS)
    return programs.generate(seed, shape)


def compare(program):
    """Return the verdict on a program, and a description of what differed."""
    choose = random.Random(program.seed)

    def on_native(function, *arguments):
        arguments = [
            zones.in_random_layout(x, choose) if type(x) is np.ndarray else x for x in arguments
        ]
        return _results_and_variables("native-traced", function, *arguments)

    on_numpy = functools.partial(_results_and_variables, "numpy-eager")

    # Cold routines, which run too little to be worth optimizing, get another level of LLVM's
    # optimization. Varying which routines are cold tests both levels.
    none_cold = lambda routines: ()
    all_cold = set
    cold = choose.choice([step_table._cold_routines, none_cold, none_cold, all_cold])
    with zones.guarded(choose), mock.patch.object(step_table, "_cold_routines", cold):
        actual = comparison.outcome(program, on_native)
    expected = comparison.outcome(program, on_numpy)

    if isinstance(actual, Exception) and isinstance(expected, Exception):
        # The message and its notes must be those of a traced call.
        expected = comparison.outcome(program, ua.Mode("numpy-traced").run)
        if _error_details(actual) == _error_details(expected):
            return Verdict.SAME_ERROR, ""
        return Verdict.DIFFERENT, f"{actual!r} {expected!r}"

    difference = comparison.difference(actual, expected)
    is_exact = _is_exact(program.seed)
    if difference:
        if not is_exact and comparison.within_noise(program, actual, expected, on_numpy):
            return Verdict.ROUNDING, ""
        return Verdict.DIFFERENT, difference
    if is_exact and not all(np.array_equal(a, b, equal_nan=True) for a, b in zip(actual, expected)):
        return Verdict.DIFFERENT, "the values are close, but should be equal"
    return Verdict.SAME, ""


def _results_and_variables(mode, function, *arguments):
    """Run a function, and return its results followed by the values of its variable arguments."""
    results = ua.Mode(mode).run(function, *arguments)
    return [*results, *(x.value for x in arguments if isinstance(x, ua.Variable))]


def _error_details(error):
    return type(error), str(error), getattr(error, "__notes__", None)
