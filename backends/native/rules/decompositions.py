"""The ops that have a NumPy kernel, but are lowered through their definitions to stay native.

An op's definition is the same computation written in simpler ops.
"""

import functools
from typing import Any

from unified_api.backends.native.ir.lazy_arrays import LazyArray
from unified_api.backends.native.schedule.scheduler import OpSite, Scheduler, arithmetic_rules

_ALWAYS = (
    "argmax",
    "argmin",
    "max_pool",
    "max_pool_backward",
    "random_bits",
    "require",
)
# A definition that does more work than NumPy's kernel wins only up to this many elements, where
# the return to Python would be most of the time.
_SMALL_INPUT = 64
_MAX_INPUT_SIZES = {
    "cumulative_prod": _SMALL_INPUT,
    "cumulative_sum": _SMALL_INPUT,
    "prod": _SMALL_INPUT,
    "searchsorted": _SMALL_INPUT,
    "gamma_quantile_slope": 1 << 16,  # its definition stores 80 terms for each element
}


def _decompose_if_small(
    max_size: int, s: Scheduler, site: OpSite, *inputs: LazyArray, **attrs: Any
) -> list[LazyArray] | None:
    """Lower an op's definition, or leave the op to NumPy if an input has over `max_size` items."""
    if any(x.size > max_size for x in inputs):
        return None
    return s.decompose(site, *inputs, **attrs)


arithmetic_rules.update(dict.fromkeys(_ALWAYS, Scheduler.decompose))
arithmetic_rules.update(
    {name: functools.partial(_decompose_if_small, n) for name, n in _MAX_INPUT_SIZES.items()}
)
