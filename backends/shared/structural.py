"""Kernels that move, reduce, multiply or check elements."""

from typing import Any

from unified_api.backends.shared.table import KERNELS, kernel
from unified_api.core import dtypes
from unified_api.core.tensor import Array
from unified_api.ops.indexing import Window

Axes = tuple[int, ...]


@kernel
def reshape(xp: Any, x: Array, shape: Axes) -> Array:
    return x.reshape(shape)


@kernel
def permute_dims(xp: Any, x: Array, axes: Axes) -> Array:
    return x.transpose(axes)


@kernel
def broadcast_to(xp: Any, x: Array, shape: Axes) -> Array:
    return xp.broadcast_to(x, shape)


@kernel
def concat(xp: Any, *arrays: Array, axis: int) -> Array:
    return xp.concatenate(arrays, axis)


@kernel
def stack(xp: Any, *arrays: Array) -> Array:
    return xp.stack(arrays)


@kernel
def unstack(xp: Any, x: Array) -> tuple[Array, ...]:
    return tuple(xp.unstack(x))


def as_key(window: Window) -> tuple[int | slice, ...]:
    """A window as NumPy indexes with it."""
    return tuple(part if isinstance(part, int) else _as_slice(*part) for part in window)


def _as_slice(start: int, count: int, step: int) -> slice:
    stop = start + count * step
    return slice(start, stop if stop >= 0 else None, step)


@kernel
def slice_(xp: Any, x: Array, window: Window) -> Array:
    return x[as_key(window)]


@kernel
def gather(xp: Any, x: Array, *indices: Array) -> Array:
    return x[indices]


@kernel
def sort(xp: Any, x: Array, axis: int) -> Array:
    return xp.sort(x, axis, stable=True)


@kernel
def argsort(xp: Any, x: Array, axis: int) -> Array:
    return xp.argsort(x, axis, stable=True).astype(dtypes.int64)


@kernel
def searchsorted(xp: Any, table: Array, x: Array, side: str) -> Array:
    return xp.searchsorted(table, x, side).astype(dtypes.int64)


@kernel
def sum_(xp: Any, x: Array, axes: Axes, keepdims: bool) -> Array:
    wide = dtypes.float32 if x.dtype in dtypes.HALF else x.dtype
    return xp.sum(x, axes, dtype=wide, keepdims=keepdims).astype(x.dtype)


def _reduction(name: str) -> None:
    KERNELS[name] = lambda xp, x, axes, keepdims: getattr(xp, name)(x, axes, keepdims=keepdims)


def _search(name: str) -> None:
    def search(xp: Any, x: Array, axes: Axes, keepdims: bool) -> Array:
        return getattr(xp, name)(x, axes[0] if len(axes) == 1 else None, keepdims=keepdims)

    KERNELS[name] = search


for _name in ("max", "min", "any", "all"):
    _reduction(_name)
for _name in ("argmax", "argmin"):
    _search(_name)


@kernel
def require(xp: Any, ok: Array, **_: Any) -> tuple[Array, int]:
    return ~xp.all(ok), 0


@kernel
def check_index(xp: Any, index: Array, size: int, lowest: int, name: str) -> tuple[Array, Array]:
    if not index.size:
        return False, 0
    low, high = index.min(), index.max()
    return (low < lowest) | (high >= size), xp.where(high >= size, high, low)
