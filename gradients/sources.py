"""Which arguments are differentiated."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from unified_api.core import ImmediateContext, Operand, Tensor, WeakScalar, current, with_own_memory
from unified_api.core.other_threads import everywhere
from unified_api.errors import ArgumentError
from unified_api.ops.markers import identity
from unified_api.ops.tensor.conversion import is_array, is_foreign, to_tensor
from unified_api.ops.tensor.idle_gradient import IdleGradient
from unified_api.ops.variable import Variable

Argnums: TypeAlias = int | Sequence[int]


def renamed(x: Tensor) -> Tensor:
    """Return `identity(x)`, without running that op where no context would see it."""
    if type(current()) is ImmediateContext and not everywhere:
        return Tensor(x._data, x.spec)
    return identity(x)


def as_source(x: Any) -> Any:
    """A leaf with an identity of its own, so that other uses of the same tensor do not count."""
    if type(x) is Tensor or type(x) is IdleGradient:
        if not x.spec.inexact:
            return x
        given = x._tensor()
        own = with_own_memory(given)
        is_new = own is not given and own._key is None
        return own if is_new else renamed(own)
    if type(x) in (float, complex) or (type(x) is WeakScalar and x.spec.inexact):
        return WeakScalar(identity(to_tensor(x)))
    if is_array(x) or (is_foreign(x) and hasattr(x, "__dlpack__")):  # so not a data frame
        return x if isinstance(x, Tensor) else with_own_memory(to_tensor(x))
    return x


def is_differentiable(x: Any) -> bool:
    return isinstance(x, Operand) and x.spec.inexact


def is_source(x: Any) -> bool:
    return is_differentiable(x) and (not isinstance(x, Variable) or x.trainable)


def several(argnums: Argnums) -> bool:
    return isinstance(argnums, (tuple, list, range))


def picked(name: str, argnums: Any, count: int) -> list[int]:
    if type(argnums) is int and 0 <= argnums < count:
        return [argnums]
    wanted = list(argnums) if several(argnums) else [argnums]
    if not all(isinstance(i, int | np.integer) and -count <= i < count for i in wanted):
        raise ArgumentError(
            f"{name}: argnums is {argnums!r}, but {count} positional arguments were given"
        )
    positions = [i % count for i in wanted]
    if len(set(positions)) < len(positions):
        raise ArgumentError(f"{name}: argnums {argnums!r} names an argument twice")
    return positions
