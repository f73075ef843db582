"""Moves the native backend's thresholds, so that small programs take the paths of large ones.

A threshold only chooses between two ways to compute a result, so any value must give right answers.
"""

import contextlib
import functools
import sys
from unittest import mock

import unified_api.backends.native.runtime.executable  # noqa: F401 (it imports all of the backend)

# The other values that each module-level constant may be given.
THRESHOLDS = {
    # Threads.
    "MIN_TASK_CYCLES": [1, 20, 300],
    "_MIN_INNERMOST_TRIPS": [1, 2],
    "_MIN_TERMS_PER_TASK": [4],
    "_MIN_TERMS_WHILE_FEW_TASKS": [2],
    # Hot nests, and the layout of small arrays.
    "_MIN_HOT_ELEMENTS": [1, 1, 32],
    "_MIN_UNEVEN_TRIPS": [1],
    "_SMALL_ARRAY": [0, 16],
    "_LONG_AXIS_VECTORS": [1],
    # Fusing and storing.
    "_TINY_ARRAY": [0, 4],
    "_MAX_EXPR_NODES": [6, 200],
    "_MAX_RECOMPUTE_CYCLES": [0, 100],
    "_MAX_GROUP_SIZE": [12],
    "_MAX_UNROLLED_TERMS": [1, 9],
    "MIN_UPDATED_SIZE": [2],
    # Pieces, windows and tiny axes.
    "MIN_PIECEWISE_SIZE": [1, 1, 8],
    "_MIN_PIECE_ELEMENTS": [1, 10**9],
    "_MIN_WINDOW": [2],
    "_MIN_VECTORS": [1],
    "_MAX_TRIPS_WITH_TAIL": [0],
    "_MIN_BATCH": [2],
    "_MIN_HOT_REPEATS": [1],
    "_MIN_USES_TO_TRANSPOSE": [2],
    "_MIN_VECTOR_AXIS": [2],
    "_LONG_LOOP_CYCLES": [30],
    "_MIN_SIZE_RATIO": [1],
    # Loops.
    "_MAX_INSTRUCTIONS": [0, 60],
    "_LONG_STEP_CYCLES": [10, 10**6],
    "_MIN_HOT_ITERATIONS": [1],
    "MAX_REGISTER_BYTES": [1, 16, 512],
    "_MIN_LENGTH": [2],
    "_MIN_WEIGHTS": [1],
    # Folds, sorts and Fourier transforms.
    "_MAX_UNROLLED_LENGTH": [1],
    "_MIN_SHARED_BLOCK_LINES": [2],
    "_RANKED_LENGTH_PER_BYTE": [0],
    "_MIN_ROUTINE_QUERIES": [1],
    "_MAX_SCALAR_RADIX": [7],
    # Products.
    "_MIN_TILED_WORK": [8],
    "_MIN_THIN_TILED_WORK": [64],
}
_MOVED_SHARE = 0.5  # of the thresholds, in a run that moves any


@functools.cache
def holders(name):
    """Return the backends' modules that define or import a constant of this name."""
    modules = [m for path, m in sys.modules.items() if path.startswith("unified_api.backends.")]
    return [module for module in modules if name in vars(module)]


def draw(choose):
    """Return new values for some thresholds, by name."""
    drawn = {name: choose.choice(values) for name, values in THRESHOLDS.items()}
    return {name: value for name, value in drawn.items() if choose.random() < _MOVED_SHARE}


@contextlib.contextmanager
def moved(values):
    """Give thresholds these values inside the block."""
    with contextlib.ExitStack() as patches:
        for name, value in values.items():
            for module in holders(name):
                patches.enter_context(mock.patch.object(module, name, value))
        yield
