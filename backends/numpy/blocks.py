"""Runs a chain of elementwise ops on large arrays in cache-sized blocks, on a thread pool.

Op by op, each temporary of a chain would be written to main memory and read back. So the arrays
are split along their first axis into blocks of rows, and the whole chain runs on one block at a
time. NumPy releases the GIL inside an op, which lets threads work on different blocks at once.
"""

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

_BLOCK_BYTES = 1 << 18  # for a block of one array, so that a few such blocks fit in the L2 cache
_MIN_ARRAY_BYTES = 1 << 21  # smaller arrays mostly stay in the cache without being split
# Blocks gain by keeping a chain's temporaries in the cache. With fewer temporaries than this, the
# gain is less than the cost of a Python call for each op and block, and of waking the threads.
_MIN_TEMPORARIES = 4
# From this size on, a single op runs for milliseconds, so the threads alone repay that cost.
_HUGE_BYTES = 1 << 24
_MAX_THREADS = 8  # any more would only queue for the GIL between ops


def fusion_key(node: Node, specs: Sequence[TensorSpec]) -> tuple[int, int] | None:
    """Return the rank and the row count of a large elementwise node, or `None` for any other node.

    Nodes with the same rank and row count can be split into the same blocks.
    """
    if not node.op.elementwise:
        return None
    result = specs[node.outputs[0]]
    if not result.large or result.dims[0] < 2:
        return None
    # The last input's dtype counts, since the result or the first input may be a boolean mask.
    operand_bytes = (result.size or 0) * specs[node.inputs[-1]].dtype.itemsize
    return (result.rank, result.dims[0]) if operand_bytes >= _MIN_ARRAY_BYTES else None


def gains_from_blocks(chain: Program) -> bool:
    """Return whether a fused chain is quicker in blocks than op by op on whole arrays."""
    results = [chain.specs[node.outputs[0]] for node in chain.nodes]
    temporaries = len(results) - len(chain.outputs)
    return temporaries >= _MIN_TEMPORARIES or max(map(_size_in_bytes, results)) >= _HUGE_BYTES


def _size_in_bytes(spec: TensorSpec) -> int:
    return (spec.size or 0) * spec.dtype.itemsize


def blocked_call(chain: Program, compile_block: Callable[[Program], Kernel]) -> KernelCall:
    """Return one kernel call that runs a whole chain, block by block.

    `compile_block` compiles the chain for the shapes of one block. The function that it returns
    must take the input arrays, followed by arrays to write the outputs into.
    """
    specs = chain.specs
    results = [y for node in chain.nodes for y in node.outputs]
    rank = specs[results[0]].rank
    row_count = specs[results[0]].dims[0]
    # An input that is broadcast along the first axis is passed whole to every block.
    split_values = {
        x
        for x in (*chain.inputs, *results)
        if specs[x].rank == rank and specs[x].dims[0] == row_count
    }
    largest_bytes = max(_size_in_bytes(specs[x]) for x in split_values)
    block_rows = max(1, _BLOCK_BYTES * row_count // largest_bytes)

    @functools.cache
    def kernel_for_rows(count: int) -> Kernel:
        block_specs = list(specs)
        for x in split_values:
            block_specs[x] = specs[x].with_shape((count, *specs[x].dims[1:]))
        return compile_block(replace(chain, specs=tuple(block_specs)))

    blocks = [
        (slice(start, start + block_rows), kernel_for_rows(min(block_rows, row_count - start)))
        for start in range(0, row_count, block_rows)
    ]
    is_split = [x in split_values for x in chain.inputs]
    output_specs = chain.output_specs

    def run(*arrays: Any, out: Sequence[np.ndarray | None] = ()) -> list[np.ndarray]:
        outputs = [
            np.empty(spec.dims, spec.dtype) if given is None else given
            for given, spec in zip(out or [None] * len(output_specs), output_specs)
        ]
        remaining = iter(blocks)  # the threads share it, so a delayed thread just takes fewer

        def run_blocks() -> None:
            for rows, kernel in remaining:
                parts = [x[rows] if split else x for x, split in zip(arrays, is_split)]
                kernel(*parts, *[y[rows] for y in outputs])

        _run_on_threads(run_blocks, max_threads=len(blocks))
        return outputs

    return KernelCall(
        name="blocked",
        kernel=run,
        inputs=chain.inputs,
        outputs=chain.outputs,
        multiple=True,
        location=chain.nodes[0].location,
        takes_out=True,
    )


def _run_on_threads(work: Callable[[], None], max_threads: int) -> None:
    """Call `work` on this thread and on the pool's idle threads, and wait for all those calls."""
    pool, pool_size = _thread_pool(os.getpid())
    futures = []
    try:
        for _ in range(min(pool_size, max_threads) - 1):
            # The copied context carries NumPy's error state, which silences its warnings.
            futures.append(pool.submit(contextvars.copy_context().run, work))
    except RuntimeError:  # the interpreter is exiting, and starts no more threads
        pass
    try:
        work()
    finally:
        for future in futures:
            if not future.cancel():
                future.result()


@functools.lru_cache(maxsize=1)
def _thread_pool(process_id: int) -> tuple[ThreadPoolExecutor, int]:
    """Return the pool and its size. It is cached by process, as no thread survives a fork."""
    size = min(allowed_threads(), _MAX_THREADS)
    return ThreadPoolExecutor(size, "unified_api"), size


def allowed_threads() -> int:
    """Return how many cores this process may use, within `$OMP_NUM_THREADS`, as BLAS does."""
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if limit.isdigit():
        cores = min(cores, int(limit))
    return max(1, cores)
