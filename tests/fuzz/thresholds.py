"""Moves the native backend's thresholds, so that small programs take the paths of large ones.

A threshold only chooses between two ways to compute a result, so any value must give right answers.
"""

import contextlib
import functools
import importlib
import pkgutil
from unittest import mock

# The thresholds are in these modules, and in the modules of these packages.
_MODULES = ("gradients.jacobians", "gradients.sparse_cotangents", "gradients.engine.long_tapes")
_PACKAGES = (
    "backends.native",
    "backends.shared",
    "gradients.rules",
    "gradients.residuals",
    "ops.indexing",
)

# The other values that each module-level constant may be given.
_SINGLE = {
    # Threads.
    "MIN_TASK_CYCLES": [1, 20, 300],
    "_MIN_TASKS": [1],
    "_MIN_INNERMOST_TRIPS": [2],
    "_MIN_TERMS_PER_TASK": [4],
    "_MIN_TERMS_WHILE_FEW_TASKS": [2],
    "_MIN_SHARED_BLOCK_LINES": [2],
    "_MAX_PARALLEL_STACK_BYTES": [0, 256],
    # Hot nests, and the layout of small arrays.
    "_MIN_HOT_ELEMENTS": [1, 1, 32],
    "_MIN_UNEVEN_TRIPS": [1],
    "_MIN_VECTORS": [1],
    "_MAX_TRIPS_WITH_TAIL": [0],
    "_MAX_UNROLLED_LANE_STORES": [0],
    "_MIN_HOT_REPEATS": [1],
    "_MIN_USES_TO_TRANSPOSE": [2],
    "_MIN_VECTOR_AXIS": [2],
    "_LONG_LOOP_CYCLES": [30],
    "_SMALL_ARRAY": [0, 16],
    "_LONG_AXIS_VECTORS": [1],
    # Fusing and storing.
    "_TINY_ARRAY": [0, 4],
    "_MAX_EXPR_NODES": [6, 200],
    "_MAX_RECOMPUTE_CYCLES": [0, 100],
    "_MAX_GROUP_SIZE": [12],
    "_MAX_UNROLLED_TERMS": [1, 9],
    # Pieces, windows and updates.
    "MIN_PIECEWISE_SIZE": [1, 1, 8],
    "_MAX_LAZY_PARTS": [2, 8],
    "_MIN_PIECE_ELEMENTS": [1, 8, 10**9],
    "_MIN_BATCH": [2],
    "_MIN_OVERWRITTEN_BYTES": [1, 1],
    "_MAX_SHIFTED_CYCLES": [40],
    "_MIN_TRANSPOSED_BYTES": [1, 1],
    "_CROWDED_STRIDE": [1, 1],
    "_MIN_STRIPS": [0],
    "_MIN_WINDOW": [2],
    "MIN_UPDATED_SIZE": [2],
    # Loops.
    "_MAX_INSTRUCTIONS": [0, 60],
    "_MIN_ARRAY_SIZE": [32],
    "_MIN_ARRAY_RATIO": [1],
    "_MIN_HOT_ITERATIONS": [1],
    "_LONG_STEP_CYCLES": [10, 10**6],
    "_MAX_UNPOLLED_CYCLES": [1],
    "MAX_REGISTER_BYTES": [1, 16, 512],
    "_MIN_LENGTH": [2],
    "_MIN_WEIGHTS": [1],
    "_VECTORS_PER_CHUNK": [1],
    "_CHUNK_ELEMENTS": [4, 32],
    "_LARGE_UPDATED_ARRAY": [1],
    "_SMALL_PART_RATIO": [2],
    "_MIN_WHOLE_SIZE": [2],
    "_MAX_TRACED_UPDATES": [1],
    "_MAX_UNSUMMED_UPDATES": [1],
    "_MAX_RESIDUALS_RATIO": [0, 1000],
    # Routines.
    "_MIN_TILED_WORK": [8],
    "_MIN_THIN_TILED_WORK": [64],
    "_ITEM_COLUMNS": [8],
    "_MAX_UNFUSED_ROWS": [4],
    "_RANKED_LENGTH_PER_BYTE": [0, 1, 4],
    "_MAX_SCALAR_RADIX": [7],
    "_MAX_UNROLLED_LENGTH": [1],
    "_MIN_ROUTINE_QUERIES": [1],
    "MAX_UNSPLIT_LENGTH": [128],
    # Code for any width of vector runs on any processor, since LLVM splits or widens the vectors.
    "vector_bytes": [functools.partial(int, size) for size in (16, 32, 64)],
}
# The thresholds in a group move together, since each would seldom matter alone.
GROUPS = [{name: values} for name, values in _SINGLE.items()] + [
    # A `while_loop` outgrows the memory for its gradient.
    {"_RING_BYTES": [1], "_SHORTEST_BLOCK": [2, 4], "_CHECKPOINTS": [2, 3, 16]},
    # A few scalar ops are packed into a vector.
    {
        "MIN_PACKED_NODES": [2],
        "_MIN_PACK_SIZE": [2, 3],
        "_MIN_UNIFORM_PACK_SIZE": [3, 32],
        "_MIN_GAIN": [0],
        "_MIN_RUN_LENGTH": [2, 4],
        "MAX_UNROLLED_TERMS": [2, 8],
    },
    # The JVPs of a short tape are put off until the graph is compiled.
    {"_MIN_ENTRIES": [1], "_MAX_FOLDED_BASIS": [0]},
    # A small matrix is factored in blocks, and with BLAS.
    {"_LARGE_BLOCK": [8, 12], "_MIN_BLAS_ROWS": [16, 384]},
]
_MOVED_SHARE = 0.5  # of the groups, in a run that moves any


@functools.cache
def _modules():
    """Import and return every module that may hold a threshold."""
    modules = [importlib.import_module(f"unified_api.{name}") for name in _MODULES]
    for name in _PACKAGES:
        package = importlib.import_module(f"unified_api.{name}")
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if not found.name.endswith("fit_coefficients"):  # a script, which needs mpmath
                modules.append(importlib.import_module(found.name))
    return modules


@functools.cache
def holders(name):
    """Return the modules that define or import a constant of this name."""
    return [module for module in _modules() if name in vars(module)]


def draw(choose):
    """Return new values for some thresholds, by name."""
    groups = [group for group in GROUPS if choose.random() < _MOVED_SHARE]
    return {name: choose.choice(values) for group in groups for name, values in group.items()}


@contextlib.contextmanager
def moved(values):
    """Give thresholds these values inside the block."""
    with contextlib.ExitStack() as patches:
        for name, value in values.items():
            for module in holders(name):
                patches.enter_context(mock.patch.object(module, name, value))
        yield
