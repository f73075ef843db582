"""Tensors made from a shape or a range."""

from typing import Any

import numpy as np

from unified_api import dtypes
from unified_api.context import current
from unified_api.convert import to_tensor
from unified_api.errors import ArgumentError
from unified_api.ops.casting import asarray
from unified_api.ops.deferred import deferrable
from unified_api.ops.manipulation import broadcast_to
from unified_api.ops.shapes import ensure_shape
from unified_api.ops.shapes import shape as shape_of
from unified_api.tensor import Operand, Tensor


def full(shape: Any, fill_value: Any, dtype: Any = None, *, device: Any = None) -> Tensor:
    """A tensor with one value everywhere."""
    return broadcast_to(asarray(fill_value, dtype=dtype), shape)


def zeros(shape: Any, dtype: Any = None, *, device: Any = None) -> Tensor:
    """A tensor of zeros, float64 by default."""
    return full(shape, 0.0, dtype, device=device)


def ones(shape: Any, dtype: Any = None, *, device: Any = None) -> Tensor:
    """A tensor of ones, float64 by default."""
    return full(shape, 1.0, dtype, device=device)


def full_like(x: Any, /, fill_value: Any, dtype: Any = None, *, device: Any = None) -> Tensor:
    """One value everywhere, in the shape and by default the dtype of `x`."""
    like = x if isinstance(x, Operand) else to_tensor(x)
    dtype = like.dtype if dtype is None else dtype
    if like.spec.static:
        return full(like.shape, fill_value, dtype, device=device)
    return ensure_shape(full(shape_of(like), fill_value, dtype, device=device), like.shape)


def zeros_like(x: Any, /, dtype: Any = None, *, device: Any = None) -> Tensor:
    """Zeros in the shape and by default the dtype of `x`."""
    return full_like(x, 0, dtype, device=device)


def ones_like(x: Any, /, dtype: Any = None, *, device: Any = None) -> Tensor:
    """Ones in the shape and by default the dtype of `x`."""
    return full_like(x, 1, dtype, device=device)


@deferrable
def arange(
    start: Any, /, stop: Any = None, step: Any = 1, *, dtype: Any = None, device: Any = None
) -> Tensor:
    """Evenly spaced values from `start` up to but not including `stop`."""
    start, stop, step = (int(n) if isinstance(n, Operand) else n for n in (start, stop, step))
    if step == 0:
        raise ArgumentError("arange: the step must not be 0")
    dtype = None if dtype is None else dtypes.as_dtype(dtype)
    return current().constant(np.arange(start, stop, step, dtype=dtype))
