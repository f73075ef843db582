"""Running chains of elementwise ops on large arrays in cache-sized blocks, on all cores."""

import contextvars
import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from unified_api.backends.shared.passes.liveness import KernelCall
from unified_api.core import Kernel, Node, Program, TensorSpec

BLOCK_BYTES = 1 << 18
_LEAST_BYTES = 1 << 21  # below this, the whole chain is near enough in cache already
# Blocks gain by keeping a chain's temporaries in the cache. With fewer temporaries than this, the
# gain is less than the cost of a Python call for each op and block, and of waking the threads.
_MIN_TEMPORARIES = 4
# From this size on, a single op runs for milliseconds, so the threads alone repay that cost.
_HUGE_BYTES = 1 << 24
_MOST_THREADS = 8  # more only queue for the GIL between ops


def rows_of(node: Node, specs: Sequence[TensorSpec]) -> tuple[int, int] | None:
    """The rank and first size of a node that is large and treats each row by itself."""
    if not node.op.elementwise or not (spec := specs[node.outputs[0]]).large:
        return None
    if (spec.size or 0) * specs[node.inputs[-1]].dtype.itemsize < _LEAST_BYTES or spec.dims[0] < 2:
        return None
    return spec.rank, spec.dims[0]


def gains_from_blocks(chain: Program) -> bool:
    """Return whether a fused chain is quicker in blocks than op by op on whole arrays."""
    results = [chain.specs[node.outputs[0]] for node in chain.nodes]
    temporaries = len(results) - len(chain.outputs)
    largest_bytes = max((spec.size or 0) * spec.dtype.itemsize for spec in results)
    return temporaries >= _MIN_TEMPORARIES or largest_bytes >= _HUGE_BYTES


def blocked(chain: Program, compile_block: Callable[[Program], Kernel]) -> KernelCall:
    """A chain over the same rows as one step. `compile_block` must take outputs to fill."""
    specs, inputs, outputs = chain.specs, chain.inputs, chain.outputs
    made = [y for node in chain.nodes for y in node.outputs]
    rank, rows = specs[made[0]].rank, specs[made[0]].dims[0]
    cut = {x for x in (*inputs, *made) if specs[x].rank == rank and specs[x].dims[0] == rows}
    widest = max((specs[y].size or 0) * specs[y].dtype.itemsize for y in cut)
    height = max(1, BLOCK_BYTES * rows // widest)

    @functools.cache
    def kernel_for(count: int) -> Kernel:
        sized = list(specs)
        for x in cut:
            sized[x] = specs[x].with_shape((count, *specs[x].dims[1:]))
        return compile_block(replace(chain, specs=tuple(sized)))

    starts = range(0, rows, height)
    blocks = [(slice(i, i + height), kernel_for(min(height, rows - i))) for i in starts]
    is_cut, shapes = [x in cut for x in inputs], [(specs[y].dims, specs[y].dtype) for y in outputs]

    def run(*arrays: Any, out: Sequence[np.ndarray | None] = ()) -> list[np.ndarray]:
        given = out or [None] * len(shapes)
        results = [np.empty(*shape) if y is None else y for y, shape in zip(given, shapes)]
        remaining = iter(blocks)  # shared, so a thread that is held up just takes fewer

        def work() -> None:
            for rows, kernel in remaining:
                parts = [x[rows] if sliced else x for x, sliced in zip(arrays, is_cut)]
                kernel(*parts, *[y[rows] for y in results])

        _on_all_cores(work, len(blocks))
        return results

    return KernelCall("blocked", run, inputs, outputs, True, chain.nodes[0].location, fills=True)


def _on_all_cores(work: Callable[[], None], most: int) -> None:
    executor, threads = _workers(os.getpid())
    futures = []
    try:
        for _ in range(min(threads, most) - 1):
            futures.append(executor.submit(contextvars.copy_context().run, work))
    except RuntimeError:  # the interpreter is exiting, and starts no more threads
        pass
    try:
        work()
    finally:
        for future in futures:
            if not future.cancel():
                future.result()


@functools.lru_cache(maxsize=1)
def _workers(process: int) -> tuple[ThreadPoolExecutor, int]:
    """Threads for this process; a forked child has none of its parent's."""
    threads = min(allowed_threads(), _MOST_THREADS)
    return ThreadPoolExecutor(threads, "unified_api"), threads


def allowed_threads() -> int:
    """The cores that this process may use, within the limit that BLAS obeys too."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return max(1, min(cores or 1, int(limit)) if limit.isdigit() else cores or 1)
