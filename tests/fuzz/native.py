"""The native backend against NumPy: awkward sizes, inputs in any layout, and guard zones.

Odd seeds are programs of `layouts.py`, whose results must be exact. Even ones are those of
`programs.py`, around an awkward shape.
"""

import random
from unittest import mock

import numpy as np

import unified_api as ua
from tests.fuzz import comparison, layouts, programs, zones
from tests.fuzz.comparison import Verdict
from unified_api.backends.native.runtime import step_table


def generate(seed):
    if seed % 2:
        return layouts.generate(seed)
    choose = random.Random(seed)
    while not (shape := layouts.awkward_shape(choose, 20_000)):
        pass
    return programs.generate(seed, shape)


def compare(program):
    choose = random.Random(program.seed)

    def run(mode, function, *arguments):
        if mode == "native-traced":
            arguments = [
                zones.disguised(x, choose) if type(x) is np.ndarray else x for x in arguments
            ]
        results = ua.Mode(mode).run(function, *arguments)
        return [*results, *(x.value for x in arguments if isinstance(x, ua.Variable))]

    native, eager = (
        lambda *x, mode=mode: run(mode, *x) for mode in ("native-traced", "numpy-eager")
    )
    cold = choose.choice(
        [step_table._cold_routines, lambda _: (), lambda _: (), set]
    )  # both of LLVM's levels
    with zones.guarded(choose), mock.patch.object(step_table, "_cold_routines", cold):
        actual = comparison.outcome(program, native)
    expected = comparison.outcome(program, eager)
    if isinstance(actual, Exception) and isinstance(expected, Exception):
        expected = comparison.outcome(program, ua.Mode("numpy-traced").run)
        same = (type(actual), _message(actual)) == (type(expected), _message(expected))
        return (Verdict.SAME_ERROR, "") if same else (Verdict.DIFFERENT, f"{actual!r} {expected!r}")
    difference = comparison.difference(actual, expected)
    if program.seed % 2 and not difference:
        exact = all(np.array_equal(a, b, equal_nan=True) for a, b in zip(actual, expected))
        difference = None if exact else "the values are close, but should be equal"
    if (
        difference
        and program.seed % 2 == 0
        and comparison.within_noise(program, actual, expected, eager)
    ):
        return Verdict.ROUNDING, ""
    return (Verdict.DIFFERENT, difference) if difference else (Verdict.SAME, "")


def _message(error):
    return str(error), getattr(error, "__notes__", None)
