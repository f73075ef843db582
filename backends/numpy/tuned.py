"""Kernels for the signatures at which NumPy's obvious function is slow."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from unified_api.backends.numpy.kernels import fills, planner
from unified_api.core import Array, DType, Ints, Kernel, TensorSpec, broadcast_shape, dtypes

_BLAS = frozenset({dtypes.float32, dtypes.float64})
_SHORT_SUM = 1024  # up to this many terms, BLAS's running sums round about as pairwise ones do
_TINY = 128  # up to this many elements, the number of calls is all that matters
_FEW_ROWS = 32  # up to this many, NumPy solves a stack before a loop over SciPy would


@planner
def matmul(a: TensorSpec, b: TensorSpec, flip_a: bool, flip_b: bool) -> Kernel:
    def general(x: Array, y: Array, out: Array = None) -> Array:
        # NumPy would add up a broadcast vector term by term, without BLAS, and lose digits.
        x = x.copy() if 0 in x.strides[-2:] else x
        y = y.copy() if 0 in y.strides[-2:] else y
        return np.matmul(x.mT if flip_a else x, y.mT if flip_b else y, out=out)

    if a.dtype in dtypes.HALF:
        return lambda x, y: general(x.astype(np.float32), y.astype(np.float32))
    # `dot` starts in half the time, but clears its output first and treats a size of 1 as a scalar.
    sizes = (*a.dims, *b.dims)
    if len(sizes) == 4 and a.dtype in _BLAS and min(sizes) > 1 and max(sizes) <= 128:
        if flip_a or flip_b:
            return lambda x, y: (x.T if flip_a else x).dot(y.T if flip_b else y)
        return np.ndarray.dot
    return fills(general)


@planner
def solve_triangular(a: TensorSpec, b: TensorSpec, lower: bool) -> Kernel | None:
    if a.dims[-1] <= _FEW_ROWS or not b.size:
        return None
    from scipy.linalg import get_lapack_funcs  # slow to import

    substitute = get_lapack_funcs("trtrs", dtype=dtypes.promote_types(a.dtype, dtypes.float64))

    def run(matrices: Array, columns: Array) -> Array:
        result = np.empty(b.dims, b.dtype)
        for index in np.ndindex(a.dims[:-2]):
            # LAPACK goes by columns, so it can take the transpose without a copy.
            x, singular = substitute(matrices[index].T, columns[index], lower=not lower, trans=1)
            result[index] = np.nan if singular else x
        return result

    return run


@planner
def cumulative_sum(x: TensorSpec, axis: int) -> Kernel | None:
    """In single precision a long running sum drifts, and at last stops growing."""
    if x.dtype not in (dtypes.float32, dtypes.complex64) or x.dims[axis] <= _SHORT_SUM:
        return None
    wide = dtypes.promote_types(x.dtype, dtypes.float64)
    return lambda terms: np.cumsum(terms, axis, wide).astype(x.dtype)


@planner
def sum_(x: TensorSpec, axes: Ints, keepdims: bool) -> Kernel | None:
    if x.dtype in dtypes.HALF:
        return None
    dims = x.dims
    terms = math.prod([dims[axis] for axis in axes])
    if x.dtype in _BLAS and 1 < terms <= _SHORT_SUM and terms < math.prod(dims):
        # NumPy restarts its inner loop for each row, and a product with ones does not.
        ones = np.ones(terms, x.dtype)
        shape = [1 if i in axes else n for i, n in enumerate(dims) if keepdims or i not in axes]
        if axes == tuple(range(len(axes))):
            return lambda x: ones.dot(x.reshape(terms, -1)).reshape(shape)
        if axes == tuple(range(len(dims) - len(axes), len(dims))):
            return lambda x: x.reshape(-1, terms).dot(ones).reshape(shape)
    plain = _reduction(np.add, x, axes, keepdims)
    if terms <= _SHORT_SUM or dtypes.real_dtype(x.dtype) is not dtypes.float32:
        return plain
    trailing, wide = axes[0] == len(dims) - len(axes), dtypes.promote_types(x.dtype, dtypes.float64)

    def long_sum(array: Array) -> Array:
        # NumPy is pairwise only along memory. Across it, a running total drifts by whole percents.
        if trailing and array.flags.c_contiguous:
            return plain(array)
        return array.sum(axes, wide, keepdims=keepdims).astype(x.dtype)

    return long_sum


def _reduction(ufunc: np.ufunc, x: TensorSpec, axes: Ints, keepdims: bool) -> Kernel:
    reduce: Callable[..., Array] = ufunc.reduce
    dtype = x.dtype
    return fills(lambda x, out=None: reduce(x, axes, dtype, out, keepdims))


planner["max"] = functools.partial(_reduction, np.maximum)
planner["min"] = functools.partial(_reduction, np.minimum)


@planner
def permute_dims(x: TensorSpec, axes: Ints) -> Kernel:
    return operator.methodcaller("transpose", axes)


@planner
def broadcast_to(x: TensorSpec, shape: Ints) -> Kernel | None:
    if math.prod(shape) > 1024:
        return None

    def copy(array: Array) -> Array:  # which is sooner done than `np.broadcast_to`
        result = np.empty(shape, x.dtype)
        result[...] = array
        return result

    return copy


@planner
def relu(x: TensorSpec) -> Kernel:
    zero = np.zeros((), x.dtype)
    return fills(lambda x, out=None: np.maximum(x, zero, out=out))


@planner
def where(condition: TensorSpec, a: TensorSpec, b: TensorSpec) -> Kernel | None:
    shape: Any = broadcast_shape(condition.shape, a.shape, b.shape)
    if not a.with_shape(shape).large or a.dtype not in _BLAS:
        return None
    dtype, bits = a.dtype, np.dtype(f"i{a.dtype.itemsize}")

    @fills
    def select(condition: Array, a: Array, b: Array, out: Array = None) -> Array:
        # `np.where` branches for each element, which on a random mask costs several times this.
        out = np.empty(shape, dtype) if out is None else out
        result, a, b = out.view(bits), a.view(bits), b.view(bits)
        if b.ndim == 0 and b == 0:
            np.multiply(a, condition, out=result)
        else:
            np.multiply(np.bitwise_xor(a, b, out=result), condition, out=result)
            result ^= b
        return out

    return select


@planner
def tanh_backward(g: TensorSpec, x: TensorSpec, y: TensorSpec) -> Kernel | None:
    if x.dtype not in _BLAS or not x.shape == y.shape == broadcast_shape(g.shape, x.shape):
        return None
    if math.prod(x.dims) <= _TINY:
        return _exact_tanh_backward
    return fills(_tanh_backward_from_output(x.dtype))


def _exact_tanh_backward(g: Array, x: Array, y: Array = None) -> Array:
    cosh = np.cosh(x)
    return g / cosh / cosh


def _tanh_backward_from_output(dtype: DType) -> Callable[..., Array]:
    one, least = np.array(1, dtype), np.array(1 / 32, dtype)

    def run(g: Array, x: Array, y: Array, out: Array = None) -> Array:
        slope = np.multiply(y, y, out=out, order="C")
        np.subtract(one, slope, out=slope)
        flat = slope.reshape(-1)
        (tails,) = np.less(flat, least).nonzero()  # where that has cancelled more than five bits
        if tails.size:
            flat[tails] = _exact_tanh_backward(one, x.take(tails))
        return np.multiply(slope, g, out=slope)

    return run
