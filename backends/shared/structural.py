"""Kernels that move or order elements."""

from unified_api.backends.shared.registry import shared
from unified_api.core.dtypes import int64
from unified_api.ops.keys import Window


def as_key(window: Window) -> tuple[int | slice, ...]:
    """A window as NumPy indexes with it."""
    return tuple(part if isinstance(part, int) else _as_slice(*part) for part in window)


def _as_slice(start: int, count: int, step: int) -> slice:
    stop = start + count * step
    return slice(start, stop if stop >= 0 else None, step)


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
