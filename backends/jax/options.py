"""`jax.jit` with the compiler options under which XLA computes what a program says."""

import functools
import warnings
from typing import Any

import jax
import numpy as np

from unified_api.core import Array, Kernel

_ON_CPU: dict[str, str | bool] = {
    # In jaxlib 0.10.2 these fusions give wrong sums, lose a NaN in `max` and crash at high ranks.
    "xla_cpu_experimental_ynn_fusion_type": "",
    # Algebraic rewrites change what overflows, what rounds away and what is NaN.
    "xla_disable_hlo_passes": "algsimp",
    # Otherwise a chain of half-precision ops is rounded only at its end.
    "xla_allow_excess_precision": False,
}


def exact_jit(function: Kernel, platform: str | None = None, **options: Any) -> Kernel:
    """`jax.jit` for a platform; by default, JAX's own. No global setting changes."""
    function = with_defaults(function)
    inner = outermost = jax.jit(function, **options)
    if (platform or jax.default_backend()) == "cpu":
        outermost = jax.jit(function, compiler_options=_known_options(), **options)
    config: Any = jax.config

    def call(*arrays: Array) -> Any:
        if config.jax_disable_jit:  # which would run JAX's own ops, without our options
            with jax.disable_jit(False):
                return call(*arrays)
        try:
            return outermost(*arrays)
        except ValueError as error:
            if "compiler_options" not in str(error):
                raise
        return inner(*arrays)  # the user's own `jax.jit` is around us, and it does the compiling

    return call


def with_defaults(function: Kernel) -> Kernel:
    """The function under JAX's default promotion rules, whatever the user has set."""

    @functools.wraps(function)
    def call(*arrays: Array) -> Any:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return function(*arrays)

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
            message = f"JAX {jax.__version__} has no option {name}, so its results may differ"
            warnings.warn(f"{message} from NumPy's; upgrade unified-api", stacklevel=1)
