"""Kernels that NumPy and JAX share, for ops that are not simply a function of the same name.

Each takes the library's module, `xp`, then the op's input arrays, and then its attributes. A
backend may override any of them in its own `Registry`.
"""

from functools import partial
from typing import Any

from unified_api.backends.shared.registry import shared
from unified_api.core import Array, DType, Ints, dtypes
from unified_api.core.dtypes import int64
from unified_api.ops.indexing.subscripts import Window


@shared
def astype(xp: Any, x: Array, dtype: DType) -> Array:
    return x.astype(dtype)


@shared
def floor_divide(xp: Any, a: Array, b: Array) -> Array:
    """Return `a // b`, with the same edge cases in both libraries.

    An integer divided by 0 gives 0. At a float infinity or zero the result is the Array API
    standard's, where the libraries would follow Python.
    """
    if a.dtype in dtypes.INTEGRAL:
        return xp.where(b == 0, 0, a // b)
    x, y = (z.astype(dtypes.promote_types(z.dtype, dtypes.float32)) for z in (a, b))
    is_special = xp.isinf(x) | xp.isinf(y) | (y == 0)
    return xp.where(is_special, x / y, xp.copysign(x // y, x / y)).astype(a.dtype)


@shared
def round_(xp: Any, x: Array) -> Array:
    return x if x.dtype in dtypes.INTEGRAL else xp.rint(x)


@shared
def sum_(xp: Any, x: Array, axes: Ints, keepdims: bool) -> Array:
    """Return the sum in the dtype of `x`. Half precision is accumulated in float32."""
    total_dtype = dtypes.float32 if x.dtype in dtypes.HALF else x.dtype
    return xp.sum(x, axes, dtype=total_dtype, keepdims=keepdims).astype(x.dtype)


def _reduce(name: str, xp: Any, x: Array, axes: Ints, keepdims: bool) -> Array:
    return getattr(xp, name)(x, axes, keepdims=keepdims)


def _arg_reduce(name: str, xp: Any, x: Array, axes: Ints, keepdims: bool) -> Array:
    """Run `argmax` or `argmin`, whose `axes` are either one axis or all of them."""
    axis = axes[0] if len(axes) == 1 else None
    return getattr(xp, name)(x, axis, keepdims=keepdims)


def _fourier_transform(name: str, xp: Any, x: Array, n: int, axis: int, norm: str) -> Array:
    return getattr(xp.fft, name)(x, n, axis, norm)


shared.update(
    prod=lambda xp, x, axes, keepdims: xp.prod(x, axes, dtype=x.dtype, keepdims=keepdims),
    cumulative_sum=lambda xp, x, axis: xp.cumsum(x, axis, dtype=x.dtype),
    cumulative_prod=lambda xp, x, axis: xp.cumprod(x, axis, dtype=x.dtype),
    **{name: partial(_reduce, name) for name in ("max", "min", "any", "all")},
    **{name: partial(_arg_reduce, name) for name in ("argmax", "argmin")},
    **{name: partial(_fourier_transform, name) for name in ("fft", "ifft", "rfft", "irfft")},
)


def as_key(window: Window) -> tuple[int | slice, ...]:
    """Return the `key` for which `x[key]` takes a window of `x`.

    A window has an integer index or a tuple `(start, count, step)` for each leading axis.
    """
    return tuple(part if isinstance(part, int) else _as_slice(*part) for part in window)


def _as_slice(start: int, count: int, step: int) -> slice:
    stop = start + count * step
    if count and stop < 0:  # it runs backward to the first element, and -1 would mean the last
        return slice(start, None, step)
    return slice(start, stop, step)


shared.update(
    reshape=lambda xp, x, shape: x.reshape(shape),
    permute_dims=lambda xp, x, axes: x.transpose(axes),
    broadcast_to=lambda xp, x, shape: xp.broadcast_to(x, shape),
    concat=lambda xp, *arrays, axis: xp.concatenate(arrays, axis),
    stack=lambda xp, *arrays: xp.stack(arrays),
    unstack=lambda xp, x: tuple(xp.unstack(x)),
    slice=lambda xp, x, window: x[as_key(window)],
    gather=lambda xp, x, *indices: x[indices],
    sort=lambda xp, x, axis: xp.sort(x, axis, stable=True),
    argsort=lambda xp, x, axis: xp.argsort(x, axis, stable=True).astype(int64),
    searchsorted=lambda xp, table, x, side: xp.searchsorted(table, x, side).astype(int64),
)
