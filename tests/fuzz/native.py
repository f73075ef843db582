"""Compares the native backend with eager NumPy on random programs.

The seeds take the families of programs in turn. Each run draws its own conditions from the seed:
guard pages and layouts (`zones.py`), the compiler's thresholds (`thresholds.py`), and how much LLVM
optimizes.
"""

import collections
import functools
import random
import traceback
from unittest import mock

import numpy as np

import unified_api as ua
from tests.fuzz import comparison, layouts, programs, thresholds
from tests.fuzz.comparison import Verdict
from tests.fuzz.families import arithmetic, mapped, routines, scalars, shifts, updates
from tests.fuzz.zones import Zones
from unified_api.backends.native.codegen import jit
from unified_api.backends.native.runtime import step_table
from unified_api.tracing.function import cache as function_cache

_MAX_MIXED_ELEMENTS = 20_000
_SHOWN_FRAMES = 4  # of the traceback of an error that differs
_MAX_LOOPED_EXAMPLES = 5  # up to this many, the reference maps a function by a Python loop
_MOVED_THRESHOLDS_SHARE = 0.6  # of the runs
_CALLED_OFTEN_SHARE = 0.15  # of the runs

# Many programs share routines, so the fuzzer keeps far more machine code than the library does.
_recent_routines = collections.deque(maxlen=8192)


def _mixed(seed):
    """Return a program of the fuzzer for all modes, at an awkward size."""
    choose = random.Random(seed)
    shape = ()
    while not shape:
        shape = layouts.awkward_shape(choose, _MAX_MIXED_ELEMENTS)
    return programs.generate(seed, shape)


FAMILIES = {
    "shifts": shifts.generate,
    "updates": updates.generate,
    "mapped": mapped.generate,
    "arithmetic": arithmetic.generate,
    "routines": routines.generate,
    "scalars": scalars.generate,
    "layouts": layouts.generate,
    "mixed": _mixed,
}
# The family of each seed, in a cycle. Its length is prime, since `programs.py` has cycles too.
_CYCLE = [
    *("shifts", "updates", "mapped", "arithmetic", "routines", "scalars", "layouts", "mixed"),
    *("shifts", "updates", "mapped", "arithmetic", "routines", "scalars"),
    *("shifts", "updates", "mapped", "arithmetic", "routines"),
    *("shifts", "updates", "arithmetic", "routines"),
    *["shifts"] * 8,  # these are the quickest, and have the most combinations of ops
]


def family_of(seed):
    return _CYCLE[seed % len(_CYCLE)]


def generate(seed):
    with ua.ImmediateContext("numpy"), ua.eager():
        return FAMILIES[family_of(seed)](seed)


def compare(program):
    """Return the verdict on a program, and a description of what differed."""
    choose = random.Random(f"conditions {program.seed}")
    zones = Zones(choose)
    is_called_often = choose.random() < _CALLED_OFTEN_SHARE and family_of(program.seed) != "mixed"
    moved = thresholds.draw(choose) if choose.random() < _MOVED_THRESHOLDS_SHARE else {}
    # Cold routines, which run too little to be worth optimizing, get another level of LLVM's
    # optimization. Varying which routines are cold tests both levels.
    none_cold = lambda routines: ()
    all_cold = set
    cold = choose.choices([step_table._cold_routines, none_cold, all_cold], [2, 1, 2])[0]

    def on_native(function, *arguments):
        if is_called_often and not program.initial:
            return _called_often(function, arguments, zones)
        return _results_and_variables("native-traced", function, *zones.inputs(arguments))

    with (
        zones.guarding(),
        thresholds.moved(moved),
        mock.patch.object(step_table, "_cold_routines", cold),
        mock.patch.object(jit, "_recent", _recent_routines),
    ):
        actual = comparison.outcome(program, on_native)
    if damage := zones.damage():
        verdict, difference = Verdict.DIFFERENT, damage
    else:
        verdict, difference = _judge(program, actual)
    if verdict is Verdict.DIFFERENT:
        if isinstance(actual, Exception):
            difference += "\n" + "".join(traceback.format_tb(actual.__traceback__)[-_SHOWN_FRAMES:])
        difference += f"\n{_diagnosis(program)}\n# moved thresholds: {moved}"
    return verdict, difference


def _judge(program, actual):
    """Compare native code's results, or its error, with the reference's."""
    expected = comparison.outcome(program, _on_numpy)
    if isinstance(actual, Exception) and isinstance(expected, Exception):
        if not isinstance(expected, ua.errors.Error):
            return Verdict.DIFFERENT, f"all raise {expected!r}"
        # The message and its notes must be those of a traced call.
        expected = comparison.outcome(program, ua.Mode("numpy-traced").run)
        if _error_details(actual) == _error_details(expected):
            return Verdict.SAME_ERROR, ""
        return Verdict.DIFFERENT, f"{actual!r} {expected!r}"

    difference = comparison.difference(actual, expected)
    if difference:
        if not program.is_exact and comparison.within_noise(program, actual, expected, _on_numpy):
            return Verdict.ROUNDING, ""
        return Verdict.DIFFERENT, difference
    if program.is_exact and not all(map(_are_equal, actual, expected)):
        return Verdict.DIFFERENT, "the values are close, but should be equal"
    return Verdict.SAME, ""


def _diagnosis(program):
    """Say whether NumPy's traced mode is wrong too, which puts the fault before native code."""
    traced = comparison.outcome(program, functools.partial(_results_and_variables, "numpy-traced"))
    difference = comparison.difference(traced, comparison.outcome(program, _on_numpy))
    return f"# numpy-traced: {difference or 'agrees with numpy-eager'}"


def _called_often(function, arguments, zones):
    """Call a function until it takes its shortcut, and return the last results if all are the same.

    The function must not use its first argument, which is the random generator.
    """
    compiled = ua.function(lambda *arrays: function(None, *arrays), backend="native")
    with mock.patch.object(function_cache, "_CALLS_PER_LEAF", 0):
        first, *later = [compiled(*zones.inputs(arguments[1:])) for _ in range(3)]
    for results in later:
        difference = comparison.difference([*map(np.asarray, results)], [*map(np.asarray, first)])
        assert not difference, f"a later call differs from the first: {difference}"
    return later[-1]


def _on_numpy(function, *arguments):
    """Run the reference, which is eager, and maps a few examples by a loop."""
    function = comparison.with_globals(function, {"vmap": _vmap_by_loop})
    return _results_and_variables("numpy-eager", function, *arguments)


def _vmap_by_loop(f, *axes):
    def call(*arguments):
        if axes or not 0 < len(arguments[0]) <= _MAX_LOOPED_EXAMPLES:
            return ua.vmap(f, *axes)(*arguments)
        return ua.stack([f(*example) for example in zip(*map(ua.unstack, arguments))])

    return call


def _results_and_variables(mode, function, *arguments):
    """Run a function, and return its results followed by the values of its variable arguments."""
    results = ua.Mode(mode).run(function, *arguments)
    return [*results, *(x.value for x in arguments if isinstance(x, ua.Variable))]


def _are_equal(a, b):
    return bool(np.all((a == b) | ((a != a) & (b != b))))


def _error_details(error):
    return type(error), str(error), getattr(error, "__notes__", None)
