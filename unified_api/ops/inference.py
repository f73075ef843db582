"""The checks that the ops' `infer` rules share.

An `infer` rule takes the specs (shapes and dtypes) of an op's inputs, and its attributes. It
returns the spec of the output, or raises if a kernel could not run. `Op.output_specs` puts the op's
name before the message of any error, so "it" in a message means the op.
"""

from collections.abc import Callable, Collection
from typing import Any

from unified_api.core import DType, Ints, Op, TensorSpec, dtypes
from unified_api.errors import DTypeError, ShapeError


def demand(holds: bool, otherwise: str) -> None:
    """Raise a `ShapeError` with the message `otherwise`, unless the condition holds."""
    if not holds:
        raise ShapeError(otherwise)


def typed(x: TensorSpec, *others: TensorSpec, among: Collection[DType] = dtypes.ALL) -> TensorSpec:
    """Check that the specs have one dtype, and that it is in `among`. Return `x`."""
    if any(other.dtype is not x.dtype for other in others):
        raise DTypeError(f"its inputs must have one dtype, got {[str(y) for y in (x, *others)]}")
    if x.dtype not in among:
        raise DTypeError(f"it is not defined for {x.dtype}; convert the input with astype")
    return x


def with_axes(x: TensorSpec, axes: Ints) -> TensorSpec:
    """Check that `axes` are axes of `x`, counted from 0 and in increasing order. Return `x`."""
    fits = axes == tuple(axis for axis in range(x.rank) if axis in axes)
    demand(fits, f"axes {axes} must be in order, and within rank {x.rank}")
    return x


def transposed(g: TensorSpec, shape: Ints, infer: Callable[[TensorSpec], TensorSpec]) -> TensorSpec:
    """Return the output spec of a linear op's transpose, which computes that op's gradient.

    The linear op maps a tensor of `shape` to a tensor with the spec `g`, and the transpose maps
    back. This checks that `infer`, which is the linear op's rule, does give `g` for that shape.
    """
    x = g.with_shape(shape)
    demand(infer(x) is g, f"its input {g} and attributes do not fit the shape {shape}")
    return x


def declare_check(name: str, accept: Callable[..., object], error: Any, /, **attrs: object) -> Op:
    """Declare a check: an op without outputs, which tests the values of its inputs when it runs.

    Args:
        name: The op's name.
        accept: Takes the input specs and the attributes, and raises if they do not suit the op.
        error: Makes the exception for a failed check. It takes an integer that the check reports,
            such as the index that was out of range, and the attributes by keyword.
        **attrs: The type of each attribute.
    """

    def infer(*specs: TensorSpec, **given: object) -> tuple[()]:
        accept(*specs, **given)
        return ()

    return Op(name, infer, attrs=attrs, multiple=True, error=error)
