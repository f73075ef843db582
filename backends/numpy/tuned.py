"""Kernels for the shapes and dtypes at which NumPy's obvious function is slow or loses digits.

Each planner looks at the input specs once, and returns the kernel that suits them. If it returns
`None`, the op runs as a shared kernel, as NumPy's function, or as its definition.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from unified_api.backends.numpy.kernels import planner, takes_out
from unified_api.core import Array, DType, Ints, Kernel, TensorSpec, broadcast_shape, dtypes

_BLAS_DTYPES = frozenset({dtypes.float32, dtypes.float64})
# `dot` starts in half the time of `matmul`, but clears its output first, which costs more than
# that once a side of a matrix is longer than this.
_MAX_DOT_SIDE = 128
# Up to this many rows, NumPy solves a stack of matrices quicker than a loop over LAPACK's calls.
_MAX_BATCHED_SOLVE_ROWS = 32
_SHORT_SUM = 1024  # up to this many terms, a running sum rounds about as well as a pairwise sum
_MAX_COPIED_BROADCAST = 1024  # up to this many elements, a copy is quicker than `np.broadcast_to`
_TINY_SIZE = 128  # up to this many elements, only the number of NumPy calls matters
_MIN_TANH_DERIVATIVE = 1 / 32  # below this, `1 - tanh(x) ** 2` has cancelled more than five bits


@planner
def matmul(a: TensorSpec, b: TensorSpec, flip_a: bool, flip_b: bool) -> Kernel:
    """Plan a matrix product. `flip_a` and `flip_b` say which factors to transpose first."""

    def general(x: Array, y: Array, out: Array = None) -> Array:
        # NumPy would add up a broadcast vector term by term, without BLAS, and lose digits.
        x = x.copy() if 0 in x.strides[-2:] else x
        y = y.copy() if 0 in y.strides[-2:] else y
        return np.matmul(x.mT if flip_a else x, y.mT if flip_b else y, out=out)

    if a.dtype in dtypes.HALF:
        return lambda x, y: general(x.astype(np.float32), y.astype(np.float32))
    are_blas_matrices = a.rank == b.rank == 2 and a.dtype in _BLAS_DTYPES
    # `dot` treats a factor with a side of 1 as a vector or a scalar, so such products are left out
    # too.
    if are_blas_matrices and all(1 < side <= _MAX_DOT_SIDE for side in (*a.dims, *b.dims)):
        if flip_a or flip_b:
            return lambda x, y: (x.T if flip_a else x).dot(y.T if flip_b else y)
        return np.ndarray.dot
    return takes_out(general)


@planner
def solve_triangular(a: TensorSpec, b: TensorSpec, lower: bool) -> Kernel | None:
    """Solve large systems by LAPACK's substitution, which NumPy does not offer."""
    if a.dims[-1] <= _MAX_BATCHED_SOLVE_ROWS or not b.size:
        return None
    from scipy.linalg import get_lapack_funcs  # slow to import

    substitute = get_lapack_funcs("trtrs", dtype=dtypes.promote_types(a.dtype, dtypes.float64))

    def run(matrices: Array, columns: Array) -> Array:
        result = np.empty(b.dims, b.dtype)
        for index in np.ndindex(a.dims[:-2]):
            # LAPACK is column-major, so it can take the transpose without a copy.
            x, singular = substitute(matrices[index].T, columns[index], lower=not lower, trans=1)
            result[index] = np.nan if singular else x
        return result

    return run


@planner
def cumulative_sum(x: TensorSpec, axis: int) -> Kernel | None:
    """Accumulate in double precision, since a long float32 sum drifts and then stops growing."""
    if x.dtype not in (dtypes.float32, dtypes.complex64) or x.dims[axis] <= _SHORT_SUM:
        return None
    total_dtype = dtypes.promote_types(x.dtype, dtypes.float64)
    return lambda terms: np.cumsum(terms, axis, total_dtype).astype(x.dtype)


@planner
def sum_(x: TensorSpec, axes: Ints, keepdims: bool) -> Kernel | None:
    """Plan short sums as a product with ones, and keep the digits of long float32 sums."""
    if x.dtype in dtypes.HALF:
        return None
    dims = x.dims
    terms = math.prod([dims[axis] for axis in axes])
    are_leading = axes == tuple(range(len(axes)))
    are_trailing = axes == tuple(range(len(dims) - len(axes), len(dims)))
    has_several_results = terms < math.prod(dims)
    if x.dtype in _BLAS_DTYPES and 1 < terms <= _SHORT_SUM and has_several_results:
        # NumPy restarts its inner loop for each row, and a product with ones does not.
        ones = np.ones(terms, x.dtype)
        shape = [1 if i in axes else n for i, n in enumerate(dims) if keepdims or i not in axes]
        if are_leading:
            return lambda x: ones.dot(x.reshape(terms, -1)).reshape(shape)
        if are_trailing:
            return lambda x: x.reshape(-1, terms).dot(ones).reshape(shape)
    plain_sum = _plan_reduction(np.add, x, axes, keepdims)
    if terms <= _SHORT_SUM or dtypes.real_dtype(x.dtype) is not dtypes.float32:
        return plain_sum
    total_dtype = dtypes.promote_types(x.dtype, dtypes.float64)

    def long_sum(array: Array) -> Array:
        # NumPy sums pairwise only along contiguous memory. Otherwise it can be off by percents.
        if are_trailing and array.flags.c_contiguous:
            return plain_sum(array)
        return array.sum(axes, total_dtype, keepdims=keepdims).astype(x.dtype)

    return long_sum


def _plan_reduction(ufunc: np.ufunc, x: TensorSpec, axes: Ints, keepdims: bool) -> Kernel:
    """Call the ufunc's `reduce` directly, which skips the Python wrapper in `np.max`."""
    reduce: Callable[..., Array] = ufunc.reduce
    dtype = x.dtype
    return takes_out(lambda x, out=None: reduce(x, axes, dtype, out, keepdims))


planner["max"] = functools.partial(_plan_reduction, np.maximum)
planner["min"] = functools.partial(_plan_reduction, np.minimum)


@planner
def permute_dims(x: TensorSpec, axes: Ints) -> Kernel:
    return operator.methodcaller("transpose", axes)


@planner
def broadcast_to(x: TensorSpec, shape: Ints) -> Kernel | None:
    """Plan a small broadcast as a copy, and leave a large one to `np.broadcast_to`."""
    if math.prod(shape) > _MAX_COPIED_BROADCAST:
        return None

    def copy(array: Array) -> Array:
        result = np.empty(shape, x.dtype)
        result[...] = array
        return result

    return copy


@planner
def relu(x: TensorSpec) -> Kernel:
    zero = np.zeros((), x.dtype)
    return takes_out(lambda x, out=None: np.maximum(x, zero, out=out))


@planner
def where(condition: TensorSpec, a: TensorSpec, b: TensorSpec) -> Kernel | None:
    """Select large float arrays by integer arithmetic on their bits: `((a ^ b) * condition) ^ b`.

    `np.where` branches for each element, which on a random mask takes several times as long.
    """
    shape: Any = broadcast_shape(condition.shape, a.shape, b.shape)
    if not a.with_shape(shape).large or a.dtype not in _BLAS_DTYPES:
        return None
    dtype = a.dtype
    bits = np.dtype(f"i{dtype.itemsize}")

    @takes_out
    def select(condition: Array, a: Array, b: Array, out: Array = None) -> Array:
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
    """Plan the gradient of `y = tanh(x)`, which is `g / cosh(x) ** 2` for the cotangent `g`."""
    if x.dtype not in _BLAS_DTYPES or not x.shape == y.shape == broadcast_shape(g.shape, x.shape):
        return None
    if math.prod(x.dims) <= _TINY_SIZE:
        return _tanh_backward_from_input
    return takes_out(_tanh_backward_from_output(x.dtype))


def _tanh_backward_from_input(g: Array, x: Array, y: Array = None) -> Array:
    """Return `g / cosh(x) ** 2`. It takes the unused `y` so that it can serve as the kernel."""
    cosh = np.cosh(x)
    return g / cosh / cosh


def _tanh_backward_from_output(dtype: DType) -> Callable[..., Array]:
    """Return a kernel that takes the cheap `1 - y * y`, and uses `cosh` only where that cancels."""
    one = np.array(1, dtype)
    smallest_accurate = np.array(_MIN_TANH_DERIVATIVE, dtype)

    def run(g: Array, x: Array, y: Array, out: Array = None) -> Array:
        derivative = np.multiply(y, y, out=out, order="C")
        np.subtract(one, derivative, out=derivative)
        flat = derivative.reshape(-1)
        (tails,) = np.less(flat, smallest_accurate).nonzero()
        if tails.size:
            flat[tails] = _tanh_backward_from_input(one, x.take(tails))
        return np.multiply(derivative, g, out=derivative)

    return run
