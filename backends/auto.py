"""`backend="auto"`: answer at once from NumPy, and move to native code when that will pay."""

import functools
import math
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, final

from unified_api.backends.numpy import NumPyBackend
from unified_api.core import Array, Kernel, Program, get_backend

# Rough costs, in seconds. They decide only when to compile; a measurement decides what is kept.
_COMPILE_TIME = 0.1
_COMPILE_TIME_PER_NODE = 0.0003
_TIME_PER_OP = 1e-6  # on NumPy, at the least
_TIME_PER_FLOP = 1e-11

_TRIALS = 20  # calls in which native code must come near NumPy's best once
_NEAR = 1.25  # less is noise, or BLAS's threads that still spin


class AutoBackend(NumPyBackend):
    """NumPy for single ops. Each graph is compiled once it has run for long enough."""

    name = "auto"

    def compile(self, program: Program) -> Kernel:
        return self._overwriting(program, {})

    def _overwriting(self, program: Program, overwrites: Mapping[int, int]) -> Kernel:
        on_numpy = lambda: NumPyBackend.compile(self, program)
        return Adaptive(
            program, on_numpy, lambda: get_backend("native")._overwriting(program, overwrites)
        )


@final
class Adaptive:
    """Runs on NumPy until what native code would have saved pays for compiling it.

    If native code fails, the call and all later ones run on NumPy. Effects are never repeated.
    """

    def __init__(
        self, program: Program, on_numpy: Callable[[], Kernel], native: Callable[[], Any]
    ) -> None:
        self.choice: str | None = None
        self._make_numpy, self._make_native = on_numpy, native
        self._run: Kernel = self._before_compiling
        nodes, ops, flops = _counts(program)
        # A long loop repays the compile within its first call.
        self._debt = _COMPILE_TIME + _COMPILE_TIME_PER_NODE * nodes - _TIME_PER_OP * ops
        self._matmul_time, self._best, self._trials = _TIME_PER_FLOP * flops, math.inf, 0
        self._compiling = threading.Lock()
        self._has_effects = _has_effects(program)

    def __call__(self, *arrays: Array) -> Any:
        return self._run(*arrays)

    @functools.cached_property
    def _on_numpy(self) -> Kernel:
        return self._make_numpy()

    def _before_compiling(self, *arrays: Array) -> Any:
        if self._debt <= 0 and self._compiling.acquire(blocking=False):
            try:
                self._native, self._run = self._make_native(), self._trying_native
            except Exception:  # nothing has run yet
                self._settle("numpy", self._on_numpy)
            finally:
                self._compiling.release()
            return self._run(*arrays)
        run, start = self._on_numpy, time.perf_counter()
        outputs = run(*arrays)
        elapsed = time.perf_counter() - start
        self._best = min(self._best, elapsed)
        self._debt -= max(elapsed - self._matmul_time, elapsed / 5)  # products gain little
        return outputs

    def _trying_native(self, *arrays: Array) -> Any:
        start = time.perf_counter()
        outputs = self._on_native(*arrays)
        self._trials += 1
        if self.choice is None and time.perf_counter() - start < _NEAR * self._best:
            self._settle("native", self._on_native)
        elif self.choice is None and self._trials >= _TRIALS:
            self._settle("numpy", self._on_numpy)
        return outputs

    def _on_native(self, *arrays: Array) -> Any:
        try:
            return self._native(*arrays)
        except Exception as error:
            is_midway = hasattr(error, "_midway")
            if is_midway and not isinstance(error, MemoryError):  # the model's own
                raise
            self._settle("numpy", self._on_numpy)
            if is_midway and self._has_effects:
                raise
        return self._run(*arrays)  # now that the traceback has let go of native code's memory

    def _settle(self, choice: str, run: Kernel) -> None:
        self.choice, self._run = choice, run
        vars(self).pop("_on_numpy", None)  # which frees its temporaries, unless it was chosen
        if choice == "numpy":
            self._native = run  # which frees native code's, and serves a thread that is on its way


def _has_effects(program: Program) -> bool:
    return any(node.op.effect or any(map(_has_effects, node.programs)) for node in program.nodes)


def _counts(program: Program) -> tuple[int, int, int]:
    """Its nodes, the ops that a call runs at the least, and the flops of their products."""
    nodes = ops = len(program.nodes)
    flops = 0
    for node in program.nodes:
        for inner in map(_counts, node.programs):
            times = node.attrs.get("length", 0)
            nodes, ops, flops = nodes + inner[0], ops + times * inner[1], flops + times * inner[2]
        if node.op.name == "matmul":
            terms = program.specs[node.inputs[0]].dims[-2 if node.attrs["flip_a"] else -1]
            flops += 2 * terms * math.prod(program.specs[node.outputs[0]].dims)
    return nodes, ops, flops
