"""`backend="auto"`: answer at once from NumPy, and move to XLA if that proves faster."""

import collections
import math
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any, final

import numpy as np

from unified_api.backends.numpy import NumPyBackend
from unified_api.backends.numpy.buffers import aligned_empty
from unified_api.backends.numpy.kernels import registry
from unified_api.core import Array, Kernel, Op, Program, get_backend
from unified_api.tracing.passes.liveness import ALIGNMENT

# Rough costs, in seconds. They decide only when XLA is tried; a measurement decides what is kept.
_IMPORT_TIME = 0.7
_COMPILE_TIME = 0.3
_COMPILE_TIME_PER_NODE = 0.002
_TIME_PER_FLOP = 1e-11

_TIMED_CALLS = 10


class AutoBackend(NumPyBackend):
    """NumPy for single ops. Each graph finds its own faster compiler."""

    name = "auto"

    def supports(self, op: Op) -> bool:
        return registry.supports(op)

    def compile(self, program: Program) -> Kernel:
        return Adaptive(program, super().compile(program))


@final
class Adaptive:
    """Runs on NumPy until what XLA might have saved would pay for compiling, and then times both.

    Every call runs the program once, on one of them, so effects are never repeated.
    """

    def __init__(self, program: Program, on_numpy: Kernel) -> None:
        self.choice: str | None = None
        self._program, self._on_numpy = program, on_numpy
        self._run: Kernel = self._before_compiling
        self._debt = _COMPILE_TIME + _COMPILE_TIME_PER_NODE * _node_count(program)
        self._matmul_time = _TIME_PER_FLOP * _matmul_flops(program)
        self._numpy_times: collections.deque[float] = collections.deque(maxlen=_TIMED_CALLS)
        self._xla_times: list[float] = []
        self._compiling = threading.Lock()

    def __call__(self, *arrays: Array) -> Any:
        return self._run(*arrays)

    def _before_compiling(self, *arrays: Array) -> Any:
        debt = self._debt + (0 if "jax" in sys.modules else _IMPORT_TIME)
        due = debt <= 0 and len(self._numpy_times) == _TIMED_CALLS
        # A process that exits while a daemon thread compiles is aborted. The lock stays taken.
        may = due and not threading.current_thread().daemon
        if may and self._compiling.acquire(blocking=False):
            return self._compile(arrays)
        start = time.perf_counter()
        outputs = self._on_numpy(*arrays)
        self._numpy_times.append(elapsed := time.perf_counter() - start)
        self._debt -= max(elapsed - self._matmul_time, elapsed / 5)  # XLA is no faster at products
        return outputs

    def _compile(self, arrays: Sequence[Array]) -> Any:
        try:
            jax_backend: Any = get_backend("jax")
            launch, finish = jax_backend.stages(self._program)
            launched = launch(*arrays)
        except Exception:  # nothing has run yet
            self._settle("numpy", self._on_numpy)
            return self._on_numpy(*arrays)

        def wait(results: Any) -> list[np.ndarray]:
            return list(map(np.asarray, finish(results)))

        self._on_xla = _staged(self._program, lambda *arrays: wait(launch(*arrays)))
        self._run = self._trying_xla
        return wait(launched)

    def _trying_xla(self, *arrays: Array) -> Any:
        start = time.perf_counter()
        outputs = self._on_xla(*arrays)
        self._xla_times.append(time.perf_counter() - start)
        if len(self._xla_times) >= _TIMED_CALLS:
            faster = min(self._xla_times) < min(self._numpy_times)
            self._settle(*(("jax", self._on_xla) if faster else ("numpy", self._on_numpy)))
        return outputs

    def _settle(self, choice: str, run: Kernel) -> None:
        self.choice, self._run = choice, run


def _staged(program: Program, run: Kernel) -> Kernel:
    """XLA reads an aligned array in place, but copies any other into fresh pages, which is slow."""
    large = {index: spec for index, spec in enumerate(program.input_specs) if spec.large}
    if not large:
        return run
    local = threading.local()

    def staged(*arrays: Array) -> Any:
        inputs, stages = list(arrays), vars(local).setdefault("stages", {})
        for index, spec in large.items():
            x = arrays[index]
            if x.ctypes.data % ALIGNMENT or not x.flags.c_contiguous:
                if index not in stages:
                    stages[index] = aligned_empty(spec.dims, spec.dtype)
                np.copyto(stages[index], x)
                inputs[index] = stages[index]
        return run(*inputs)

    return staged


def _node_count(program: Program) -> int:
    return sum(1 + sum(map(_node_count, node.programs)) for node in program.nodes)


def _matmul_flops(program: Program) -> int:
    flops = 0
    for op, inputs, attrs, outputs, _ in program.nodes:
        if op.name == "matmul":
            inner = program.specs[inputs[0]].dims[-2 if attrs["flip_a"] else -1]
            flops += 2 * inner * math.prod(program.specs[outputs[0]].dims)
    return flops
