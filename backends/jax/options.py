"""`jax.jit` with the compiler options under which XLA computes exactly what a program says.

Only the outermost `jax.jit` can have options, and a later XLA may drop one of them. Without the
options, a program is traced *defensively*: with barriers between its ops, and with kernels in forms
that XLA's defaults get right.
"""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, cast

import jax
import numpy as np
from jax import lax

from unified_api.core import Array, Kernel

_CPU_OPTIONS: dict[str, str | bool] = {
    # In jaxlib 0.10.2 these fusions give wrong sums, lose a NaN in `max` and crash at high ranks.
    "xla_cpu_experimental_ynn_fusion_type": "",
    # The first pass makes algebraic rewrites, which change what overflows, rounds away or is NaN.
    # The second drops barriers early, after which a `remat` is merged with its recomputation.
    "xla_disable_hlo_passes": "algsimp,cse_barrier_expander",
    # Otherwise a chain of half-precision ops is rounded only at its end.
    "xla_allow_excess_precision": False,
}
# With jaxlib 0.10.2, a barrier on 1 KiB aborts and one on 4 KiB does not. This leaves a margin.
_MIN_BARRIER_BYTES = 1 << 14

_defensive: ContextVar[bool] = ContextVar("defensive", default=False)
is_defensive = _defensive.get


def opaque(x: Array) -> Array:
    """Return `x`, and in a defensive trace put a barrier before it.

    XLA makes no algebraic rewrite across the barrier, but removes it in time to fuse the ops.
    """
    return lax.optimization_barrier(x) if is_defensive() else x


def barrier_in_loop(arrays: Sequence[Array]) -> Sequence[Array]:
    """Put arrays behind one barrier that is safe inside a loop, unless they are small.

    XLA compiles a loop that touches at most a few kilobytes into one kernel, and aborts the process
    if that loop has a barrier. A barrier on large arrays keeps its loop from counting as small.
    """
    size = sum(x.size * x.dtype.itemsize for x in arrays)
    return lax.optimization_barrier(arrays) if size >= _MIN_BARRIER_BYTES else arrays


def exact_jit(
    function: Kernel,
    platform: str | None = None,
    wrap: Callable[[Kernel], Kernel] = lambda function: function,
    **options: Any,
) -> Kernel:
    """Return a jitted function whose arithmetic XLA does not rewrite. No global setting changes.

    Args:
        function: A function of arrays.
        platform: The platform that it will run on, such as `"cpu"`. By default, JAX's default.
        wrap: A transform that is applied to the function inside the `jax.jit`.
        **options: Further arguments for `jax.jit`.

    Returns:
        A function that also works inside a user's own `jax.jit`. Its attribute `outermost` is the
        bare jitted function, which raises there; see `is_nested_jit_error`.
    """
    config = cast(Any, jax.config)

    def make_jitted(*, defensive: bool, **more_options: Any) -> Kernel:
        wrapped = wrap(_with_trace_settings(function, defensive))

        @functools.wraps(function)
        def body(*arrays: Array) -> Any:
            if not config.jax_disable_jit:
                return wrapped(*arrays)
            with jax.disable_jit(False):  # or JAX would run op by op, without our options
                return call(*arrays)

        return jax.jit(body, **options, **more_options)

    on_cpu = (platform or jax.default_backend()) == "cpu"
    nested = outermost = make_jitted(defensive=on_cpu)
    if on_cpu:
        known = _known_options()
        outermost = make_jitted(defensive=len(known) < len(_CPU_OPTIONS), compiler_options=known)

    def call(*arrays: Array) -> Any:
        try:
            return outermost(*arrays)
        except ValueError as error:
            if not is_nested_jit_error(error):
                raise
        return nested(*arrays)

    vars(call)["outermost"] = outermost
    return call


def is_nested_jit_error(error: ValueError) -> bool:
    """Return whether JAX refused our compiler options because another `jax.jit` is around ours."""
    return "compiler_options" in str(error)


def _with_trace_settings(function: Kernel, defensive: bool) -> Kernel:
    """Wrap a function to run with `is_defensive()` set, and under JAX's default promotion rules."""

    @functools.wraps(function)
    def call(*arrays: Array) -> Any:
        token = _defensive.set(defensive)
        try:
            with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
                return function(*map(opaque, arrays))
        finally:
            _defensive.reset(token)

    return call


@functools.cache
def _known_options() -> dict[str, str | bool]:
    """Return those of our options that the installed XLA accepts, by compiling a trial program."""
    trial = jax.jit(lambda x: x).lower(np.float32(0))
    known = dict(_CPU_OPTIONS)
    while True:
        try:
            trial.compile(known)
            return known
        except jax.errors.JaxRuntimeError as error:
            refused = next((name for name in known if name in str(error)), None)
            if refused is None:
                raise
            del known[refused]
