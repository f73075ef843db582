"""Running chains of elementwise ops on large arrays in cache-sized blocks, on all cores."""

import contextvars
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from unified_api.backends.numpy.steps import Step, StepMaker
from unified_api.core.backend import Kernel
from unified_api.core.program import Node, Program
from unified_api.core.spec import TensorSpec

BLOCK_BYTES = 1 << 18
_LEAST_BYTES = 1 << 21  # below this, the whole chain is near enough in cache already
_PATIENCE = 8  # how many nodes may wait on a chain before it is cut
_MOST_THREADS = 8  # more only queue for the GIL between ops


def schedule(program: Program, compile_block: Callable[[Program], Kernel]) -> list[Step]:
    """The program's steps, with each chain as one. `compile_block` must take outputs to fill."""
    make_step = StepMaker(program.specs)
    if not any(_rows(node, program.specs) for node in program.nodes):
        return list(map(make_step, program.nodes))
    users: dict[int, int] = dict.fromkeys(program.outputs, -1)
    groups = list(_chains(program))
    for index, group in enumerate(groups):
        for value in (value for node in group for value in node.inputs):
            users[value] = index if users.get(value, index) == index else -1
    steps = []
    for index, group in enumerate(groups):
        if _rows(group[0], program.specs):
            outputs = tuple(y for node in group for y in node.outputs if users.get(y) != index)
            steps.append(_blocked(program, group, outputs, compile_block))
        else:
            steps.append(make_step(group[0]))
    return steps


def _rows(node: Node, specs: Sequence[TensorSpec]) -> tuple[int, int] | None:
    """The rank and first size of a node that is large and treats each row by itself."""
    if not node.op.elementwise or not (spec := specs[node.outputs[0]]).large:
        return None
    if (spec.size or 0) * specs[node.inputs[-1]].dtype.itemsize < _LEAST_BYTES or spec.dims[0] < 2:
        return None
    return spec.rank, spec.dims[0]


def _chains(program: Program) -> Iterator[list[Node]]:
    """The nodes in a valid order: chains over the same rows together, and the others alone."""
    pending = list(reversed(program.nodes))
    while pending:
        chain = [pending.pop()]
        rows, made = _rows(chain[0], program.specs), set(chain[0].outputs)
        waiting: list[Node] = []
        blocked: set[int] = set()
        while rows and pending and len(waiting) < _PATIENCE and not pending[-1].observable:
            node = pending.pop()
            own = _rows(node, program.specs)
            if own == rows and blocked.isdisjoint(node.inputs):
                chain.append(node)
                made.update(node.outputs)
            elif not own and made.isdisjoint(node.inputs) and blocked.isdisjoint(node.inputs):
                yield [node]
            else:
                waiting.append(node)
                blocked.update(node.outputs)
        yield chain
        pending += reversed(waiting)


def _blocked(
    program: Program,
    chain: Sequence[Node],
    outputs: tuple[int, ...],
    compile_block: Callable[[Program], Kernel],
) -> Step:
    specs = program.specs
    made = [y for node in chain for y in node.outputs]
    inputs = tuple(dict.fromkeys(x for node in chain for x in node.inputs if x not in made))
    rank, rows = specs[made[0]].rank, specs[made[0]].dims[0]
    cut = {x for x in (*inputs, *made) if specs[x].rank == rank and specs[x].dims[0] == rows}
    widest = max((specs[y].size or 0) * specs[y].dtype.itemsize for y in cut)
    height = max(1, BLOCK_BYTES * rows // widest)

    @functools.cache
    def kernel_for(count: int) -> Kernel:
        sized = list(specs)
        for x in cut:
            sized[x] = specs[x].with_shape((count, *specs[x].dims[1:]))
        block = Program(tuple(sized), inputs, {}, tuple(chain), outputs)
        return compile_block(block)

    blocks = [
        (slice(i, i + height), kernel_for(min(height, rows - i))) for i in range(0, rows, height)
    ]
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

    return Step("blocked", run, inputs, outputs, True, chain[0].location, fills=True)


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
    """Threads for this process; a forked child has none of its parent's. They obey BLAS's limit."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limit = os.environ.get("OMP_NUM_THREADS", "")
    threads = max(1, min(int(limit) if limit.isdigit() else cores or 1, _MOST_THREADS))
    return ThreadPoolExecutor(threads, "unified_api"), threads
