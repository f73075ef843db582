"""What the ops' `infer` rules are written with."""

from collections.abc import Callable, Collection
from typing import Any

from unified_api.core import DType, Ints, Op, TensorSpec, dtypes
from unified_api.errors import DTypeError, ShapeError


def demand(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ShapeError(otherwise)


def typed(x: TensorSpec, *others: TensorSpec, among: Collection[DType] = dtypes.ALL) -> TensorSpec:
    """The first spec, if all have one dtype that the op is defined for."""
    if any(other.dtype is not x.dtype for other in others):
        raise DTypeError(f"its inputs must have one dtype, got {[str(y) for y in (x, *others)]}")
    if x.dtype not in among:
        raise DTypeError(f"it is not defined for {x.dtype}; convert the input with astype")
    return x


def with_axes(x: TensorSpec, axes: Ints) -> TensorSpec:
    """The spec, if it has these axes, and they are in order."""
    fits = axes == tuple(axis for axis in range(x.rank) if axis in axes)
    demand(fits, f"axes {axes} must be in order, and within rank {x.rank}")
    return x


def transposed(g: TensorSpec, shape: Ints, infer: Callable[[TensorSpec], TensorSpec]) -> TensorSpec:
    """The spec of that shape, if `infer`, of the op that is being transposed, takes it to `g`."""
    x = g.with_shape(shape)
    demand(infer(x) is g, f"its input {g} and attributes do not fit the shape {shape}")
    return x


def declare_check(name: str, accept: Callable[..., object], error: Any, /, **attrs: object) -> Op:
    """An op without outputs that raises `error(integer, **attrs)` if it fails when it runs."""

    def infer(*specs: TensorSpec, **given: object) -> tuple[()]:
        accept(*specs, **given)
        return ()

    return Op(name, infer, attrs=attrs, multiple=True, error=error)
