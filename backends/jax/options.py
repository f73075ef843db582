"""`jax.jit` with the compiler options under which XLA computes what a program says."""

import functools
import warnings
from typing import Any, cast

import jax
import numpy as np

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


def exact_jit(function: Kernel, platform: str | None = None, **options: Any) -> Kernel:
    """`jax.jit` for a platform; by default, JAX's own. No global setting changes."""
    plain, config = with_defaults(function), cast(Any, jax.config)

    @functools.wraps(function)
    def body(*arrays: Array) -> Any:
        if not config.jax_disable_jit:
            return plain(*arrays)
        with jax.disable_jit(False):  # or JAX would run its own ops, without our options
            return call(*arrays)

    inner = outermost = jax.jit(body, **options)
    if (platform or jax.default_backend()) == "cpu":
        outermost = jax.jit(body, compiler_options=_known_options(), **options)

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
