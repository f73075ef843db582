"""`jax.jit` with the compiler options under which XLA computes what a program says.

Only the outermost `jax.jit` can have options, and a later XLA may drop one. Without them, a program
is traced defensively: in forms that XLA's defaults get right.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, cast

import jax
import numpy as np
from jax import lax

from unified_api.core import Array, Kernel

_ON_CPU: dict[str, str | bool] = {
    # In jaxlib 0.10.2 these fusions give wrong sums, lose a NaN in `max` and crash at high ranks.
    "xla_cpu_experimental_ynn_fusion_type": "",
    # Algebraic rewrites change what overflows, what rounds away and what is NaN. The other pass
    # drops barriers early, after which the second run of a `remat` is merged with the first.
    "xla_disable_hlo_passes": "algsimp,cse_barrier_expander",
    # Otherwise a chain of half-precision ops is rounded only at its end.
    "xla_allow_excess_precision": False,
}

_defensive: ContextVar[bool] = ContextVar("defensive", default=False)
is_defensive = _defensive.get


def opaque(x: Array) -> Array:
    """In a defensive trace, the value behind a barrier, which XLA removes only before it fuses."""
    return lax.optimization_barrier(x) if is_defensive() else x


def exact_jit(
    function: Kernel,
    platform: str | None = None,
    wrap: Callable[[Kernel], Kernel] = lambda function: function,
    **options: Any,
) -> Kernel:
    """`jax.jit` of `wrap(function)` for a platform; by default, JAX's own. No setting changes."""
    config = cast(Any, jax.config)

    def jitted(defensive: bool, **more: Any) -> Kernel:
        wrapped = wrap(_with_settings(function, defensive))

        @functools.wraps(function)
        def body(*arrays: Array) -> Any:
            if not config.jax_disable_jit:
                return wrapped(*arrays)
            with jax.disable_jit(False):  # or JAX would run its own ops, without our options
                return call(*arrays)

        return jax.jit(body, **options, **more)

    on_cpu = (platform or jax.default_backend()) == "cpu"
    inner = outermost = jitted(on_cpu)
    if on_cpu:
        known = _known_options()
        outermost = jitted(len(known) < len(_ON_CPU), compiler_options=known)

    def call(*arrays: Array) -> Any:
        try:
            return outermost(*arrays)
        except ValueError as error:
            if not is_nested(error):
                raise
        return inner(*arrays)

    vars(call)["outermost"] = outermost  # for a hot path, which can itself catch that error
    return call


def is_nested(error: ValueError) -> bool:
    """Whether it says that the user's own `jax.jit` is around us, and does the compiling."""
    return "compiler_options" in str(error)


def _with_settings(function: Kernel, defensive: bool) -> Kernel:
    """The function under JAX's default promotion rules, whatever the user has set."""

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
    """XLA refuses an option that it has dropped, and experimental ones come and go."""
    trial = jax.jit(lambda x: x).lower(np.float32(0))
    known = dict(_ON_CPU)
    while True:
        try:
            trial.compile(known)
            return known
        except jax.errors.JaxRuntimeError as error:
            name = next((name for name in known if name in str(error)), None)
            if name is None:
                raise
            del known[name]
