"""`backend="auto"`, which answers at once on NumPy, and moves to native code when that will pay.

Each program goes through three phases:

1. It runs on NumPy, until the time that native code might have saved exceeds the estimated time
   to compile it. A program with a loop that may be long skips this phase.
2. It is compiled, and native code is timed on the next few calls.
3. It stays on native code if one of those calls came near NumPy's best time, and otherwise
   returns to NumPy for good.
"""

import functools
import math
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, final

from unified_api.backends.numpy import NumPyBackend
from unified_api.core import Array, Kernel, Program, get_backend

# Rough costs, in seconds. They decide only when to compile; a measurement decides what is kept.
_COMPILE_TIME = 0.1
_LOAD_TIME = 0.08  # the part of that which only the first compile of a process takes
_COMPILE_TIME_PER_NODE = 0.0003
_TIME_PER_OP = 1e-6  # the least that an op takes on NumPy
_TIME_PER_FLOP = 1e-11  # in a matrix product
# Native code gains little on matrix products, but is assumed to save this share of any call.
_MIN_SAVED_SHARE = 0.2
_UNLIMITED_STEPS = 10**6  # assumed for a `while_loop` that has no `max_steps`

_TRIAL_CALLS = 20  # native code has this many calls in which to come near NumPy's best time
# A smaller slowdown than this may be noise, or come from BLAS's threads, which spin for a while.
_TOLERATED_SLOWDOWN = 1.25


class AutoBackend(NumPyBackend):
    """Runs single ops on NumPy, and compiles a graph to native code once that is likely to pay."""

    name = "auto"

    def compile(self, program: Program) -> Kernel:
        return self._overwriting(program, {})

    def _overwriting(self, program: Program, overwrites: Mapping[int, int]) -> Kernel:
        compile_numpy = lambda: NumPyBackend.compile(self, program)
        compile_native = lambda: _compile_native(program, overwrites)
        return AdaptiveKernel(program, compile_numpy, compile_native)

    def _quickened(self, kernel: Any) -> Kernel:
        bound_method: Kernel = kernel.__call__  # Python calls this sooner than it does an instance
        return bound_method


def _compile_native(program: Program, overwrites: Mapping[int, int]) -> Any:
    native: Any = get_backend("native")
    return native._quickened(native._overwriting(program, overwrites))


@final
class AdaptiveKernel:
    """Runs one program, on NumPy or as native code according to its phase.

    If native code fails, that call and all later calls run on NumPy. A call that may already have
    had an effect raises instead, so that no effect is repeated.

    Attributes:
        choice: `"numpy"` or `"native"` once the choice is final, and `None` until then.
    """

    def __init__(
        self,
        program: Program,
        compile_numpy: Callable[[], Kernel],
        compile_native: Callable[[], Any],
    ) -> None:
        self.choice: str | None = None
        self._compile_numpy = compile_numpy
        self._compile_native = compile_native
        self._native_kernel: Kernel | None = None
        self._compiling = threading.Lock()
        self._has_effects = _has_effects(program)

        work = _count_work(program)
        compile_time = _COMPILE_TIME + _COMPILE_TIME_PER_NODE * work.nodes
        # The first call's ops count in advance, since a long loop repays the compile in that call.
        self._time_to_repay = compile_time - _TIME_PER_OP * work.ops_run
        self._matmul_time = _TIME_PER_FLOP * work.matmul_flops
        self._best_numpy_time = math.inf
        self._trials = 0

    def __call__(self, *arrays: Array) -> Any:
        # The phase is not kept as a bound method, since that cycle would delay freeing the kernels.
        native_kernel = self._native_kernel
        if native_kernel is None:
            run = self._run_before_compiling if self.choice is None else self._numpy_kernel
            return run(*arrays)
        try:
            if self.choice is None:
                return self._run_trial(native_kernel, arrays)
            return native_kernel(*arrays)
        except Exception as error:
            has_started = hasattr(error, "_midway")  # set on errors raised while the program runs
            if has_started and not isinstance(error, MemoryError):
                raise  # a check or a user's kernel failed, as it would on NumPy
            self._choose("numpy")
            if has_started and self._has_effects:
                raise
        # The retry is outside the handler, where the traceback no longer holds native memory.
        del native_kernel
        return self._numpy_kernel(*arrays)

    @functools.cached_property
    def _numpy_kernel(self) -> Kernel:
        return self._compile_numpy()

    def _run_before_compiling(self, *arrays: Array) -> Any:
        """Time a call on NumPy, or compile native code if the calls so far would have repaid it."""
        # While one thread compiles, the others carry on with NumPy.
        time_not_needed = _LOAD_TIME if "llvmlite.binding" in sys.modules else 0
        if self._time_to_repay <= time_not_needed and self._compiling.acquire(blocking=False):
            try:
                if self._native_kernel is None and self.choice is None:
                    self._native_kernel = self._compile_native()
            except Exception:  # nothing has run yet, so NumPy can take over
                self._choose("numpy")
            finally:
                self._compiling.release()
            return self(*arrays)
        kernel = self._numpy_kernel  # the first use compiles it, which must not be timed
        start = time.perf_counter()
        outputs = kernel(*arrays)
        elapsed = time.perf_counter() - start
        self._best_numpy_time = min(self._best_numpy_time, elapsed)
        self._time_to_repay -= max(elapsed - self._matmul_time, _MIN_SAVED_SHARE * elapsed)
        return outputs

    def _run_trial(self, native_kernel: Kernel, arrays: Sequence[Array]) -> Any:
        """Time a call of native code, and make the final choice if there is enough evidence."""
        start = time.perf_counter()
        outputs = native_kernel(*arrays)
        self._trials += 1
        if self.choice is None:
            elapsed = time.perf_counter() - start
            if elapsed < _TOLERATED_SLOWDOWN * self._best_numpy_time:
                self._choose("native")
            elif self._trials >= _TRIAL_CALLS:
                self._choose("numpy")
        return outputs

    def _choose(self, choice: str) -> None:
        """Make the choice final, and free the memory of the kernel that was not chosen."""
        self.choice = choice
        if choice == "numpy":
            self._native_kernel = None
        else:
            vars(self).pop("_numpy_kernel", None)


def _has_effects(program: Program) -> bool:
    return any(node.op.effect or any(map(_has_effects, node.programs)) for node in program.nodes)


class _WorkCounts(NamedTuple):
    """The size of a program, with its nested programs, and the work of a call.

    `ops_run` takes each `while_loop` to run as long as it may, since a call that has started on
    NumPy cannot switch. `matmul_flops` counts only what is certain to run.
    """

    nodes: int
    ops_run: int
    matmul_flops: int


def _count_work(program: Program) -> _WorkCounts:
    """Return a program's counts of nodes, ops run and matmul flops, with its nested programs."""
    nodes = ops_run = len(program.nodes)
    flops = 0
    for node in program.nodes:
        for nested in map(_count_work, node.programs):
            repeats = node.attrs.get("length", 0)  # only the body of a `scan` is certain to run
            nodes += nested.nodes
            most_repeats = node.attrs.get("max_steps", repeats)
            ops_run += (_UNLIMITED_STEPS if most_repeats is None else most_repeats) * nested.ops_run
            flops += repeats * nested.matmul_flops
        if node.op.name == "matmul":
            terms = program.specs[node.inputs[0]].dims[-2 if node.attrs["flip_a"] else -1]
            flops += 2 * terms * math.prod(program.specs[node.outputs[0]].dims)
    return _WorkCounts(nodes, ops_run, flops)
