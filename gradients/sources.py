"""Turns the arguments that `argnums` picks into *sources*: the leaves that are differentiated.

A tape knows a tensor by its *identity*, the key in `x._key`, and not by its values.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from unified_api.core import ImmediateContext, Operand, Tensor, WeakScalar, current, with_own_memory
from unified_api.core.other_threads import open_followers
from unified_api.errors import ArgumentError
from unified_api.ops.markers import identity
from unified_api.ops.tensor.conversion import is_array, is_foreign, to_tensor
from unified_api.ops.tensor.idle_gradient import IdleGradient
from unified_api.ops.variable import Variable

Argnums: TypeAlias = int | Sequence[int]


def picks_several(argnums: Argnums) -> bool:
    """Return whether `argnums` is a sequence, so that the result is a tuple of derivatives."""
    return isinstance(argnums, (tuple, list, range))


def argument_positions(caller: str, argnums: Any, count: int) -> list[int]:
    """Check `argnums` against `count` positional arguments, and return nonnegative positions.

    `caller` is the name of the public function, for error messages.
    """
    if type(argnums) is int and 0 <= argnums < count:
        return [argnums]
    given = list(argnums) if picks_several(argnums) else [argnums]
    if not all(isinstance(i, int | np.integer) and -count <= i < count for i in given):
        raise ArgumentError(
            f"{caller}: argnums is {argnums!r}, but {count} positional arguments were given"
        )
    positions = [i % count for i in given]
    if len(set(positions)) < len(positions):
        raise ArgumentError(f"{caller}: argnums {argnums!r} names an argument twice")
    return positions


def is_differentiable(x: Any) -> bool:
    """Return whether `x` is a tensor or a variable with a floating or complex dtype."""
    return isinstance(x, Operand) and x.spec.inexact


def is_source(x: Any) -> bool:
    """Return whether a leaf gets a gradient: it is differentiable and, if a variable, trainable."""
    return is_differentiable(x) and (not isinstance(x, Variable) or x.trainable)


def as_source(x: Any) -> Any:
    """Return a tensor, an array or a float as a tensor with an identity of its own.

    In `grad(f)(x, x)`, the second argument then adds nothing to the gradient of the first. A
    variable, an integer or boolean tensor, and any other kind of leaf are returned unchanged.
    """
    if type(x) is Tensor or type(x) is IdleGradient:
        if not x.spec.inexact:
            return x
        given = x._tensor()
        copy = with_own_memory(given)
        is_distinct = copy is not given and copy._key is None
        return copy if is_distinct else with_new_identity(copy)
    if type(x) in (float, complex) or (type(x) is WeakScalar and x.spec.inexact):
        return WeakScalar(identity(to_tensor(x)))  # so that it promotes as a Python number does
    if is_array(x) or (is_foreign(x) and hasattr(x, "__dlpack__")):  # a data frame has no DLPack
        return x if isinstance(x, Tensor) else with_own_memory(to_tensor(x))
    return x


def with_new_identity(x: Tensor) -> Tensor:
    """Return a new tensor with the values of `x`, which a tape can tell apart from `x`.

    The `identity` op does that. The op is skipped if no trace or transform is open here, and no
    tape is open in any thread.
    """
    if type(current()) is ImmediateContext and not open_followers:
        return Tensor(x._data, x.spec)
    return identity(x)
