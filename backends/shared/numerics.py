"""The kernel of `debug.check_numerics`."""

from typing import Any

from unified_api.backends.shared.table import kernel
from unified_api.core.tensor import Array


@kernel
def check_numerics(
    xp: Any, y: Array, *operands: Array, name: str, elementwise: bool
) -> tuple[Array, Array]:
    nan, infinite = xp.isnan(y), xp.isinf(y)
    for x in operands:
        had_nan, finite = xp.isnan(x), xp.isfinite(x)
        nan = nan & ~(had_nan if elementwise else xp.any(had_nan))
        infinite = infinite & (finite if elementwise else xp.all(finite))
    return xp.any(nan | infinite), xp.any(nan)
