"""The kernels that JAX does not share with NumPy, or where it departs from the standard."""

import math
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import lax
from jax.scipy import special

from unified_api.backends.jax.options import is_defensive, opaque
from unified_api.backends.shared.kernels import as_key
from unified_api.backends.shared.registry import Registry, shared
from unified_api.core import Array, Ints, dtypes
from unified_api.ops.indexing.subscripts import Window

registry = Registry(jnp, "jax.scipy.special")
kernel = registry.kernel


@kernel
def astype(x: Array, dtype: dtypes.DType) -> Array:
    # XLA turns a product with a converted bool into a choice, which makes `False * inf` 0.
    hide = x.dtype == dtypes.bool and dtype in dtypes.INEXACT
    return (x.astype(dtypes.uint8) if hide else x).astype(dtype)


@kernel
def second_run(*arrays: Array) -> tuple[Array, ...]:
    return tuple(lax.optimization_barrier(arrays))


@kernel
def divide(a: Array, b: Array) -> Array:
    # XLA would multiply by the reciprocal of a divisor that it can see is broadcast.
    return jnp.divide(a, opaque(jnp.broadcast_arrays(a, b)[1]) if is_defensive() else b)


# Each reduction's start, and its step in a form that XLA does not know. It hands the usual forms to
# a library which drops NaN, gives wrong sums and crashes at high ranks.
_DISGUISED = {
    "sum": (0.0, lambda a, b: a - opaque(-b)),
    "max": (-math.inf, lambda a, b: -opaque(lax.min(opaque(-a), opaque(-b)))),
    "min": (math.inf, lambda a, b: -opaque(lax.max(opaque(-a), opaque(-b)))),
}


def _reduce(name: str, x: Array, axes: Ints, keepdims: bool) -> Array:
    if not is_defensive() or x.dtype not in dtypes.FLOATING:
        return shared[name](jnp, x, axes, keepdims)
    start, step = _DISGUISED[name]
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    found = lax.reduce(wide, jnp.asarray(start, wide.dtype), step, axes).astype(x.dtype)
    return jnp.expand_dims(found, axes) if keepdims else found


kernel.update({name: partial(_reduce, name) for name in _DISGUISED})


@kernel
def atan2(y: Array, x: Array) -> Array:
    # The compiler folds two constant zeros to NaN.
    at_origin = jnp.copysign(jnp.signbit(x) * jnp.asarray(math.pi, x.dtype), y)
    return jnp.where((y == 0) & (x == 0), at_origin, jnp.atan2(y, x))


@kernel
def unslice(part: Array, window: Window, shape: Ints) -> Array:
    if not part.size:
        return jnp.zeros(shape, part.dtype)
    ranges = [(each, 1, 1) if isinstance(each, int) else each for each in window]
    part = part.reshape((*(count for _, count, _ in ranges), *shape[len(window) :]))
    widths = [(0, 0, 0)] * len(shape)
    for axis, (start, count, step) in enumerate(ranges):
        first, last = sorted((start, start + (count - 1) * step))
        part = part if step > 0 else jnp.flip(part, axis)
        widths[axis] = (first, shape[axis] - 1 - last, abs(step) - 1)
    return lax.pad(part, jnp.zeros((), part.dtype), widths)


@kernel
def gather(x: Array, *indices: Array) -> Array:
    if 0 in x.shape[: len(indices)]:  # then no index is valid, and JAX refuses even to trace it
        shape = jnp.broadcast_shapes(*[index.shape for index in indices])
        return jnp.zeros((*shape, *x.shape[len(indices) :]), x.dtype)
    return x.at[indices].get(mode="clip")


def _scatter(how: str, x: Array, updates: Array, *indices: Array) -> Array:
    wide = dtypes.float32 if x.dtype in dtypes.HALF else x.dtype  # or many repeats stall
    if not x.size:
        return x
    combined: Array = getattr(x.astype(wide).at[indices], how)(updates.astype(wide))
    return combined.astype(x.dtype)


kernel.update({f"scatter_{h}": partial(_scatter, h) for h in ("add", "multiply", "max", "min")})


@kernel
def matmul(a: Array, b: Array, flip_a: bool, flip_b: bool) -> Array:
    # Accelerators default to fewer bits than float32 has, which NumPy would not agree with.
    precision = lax.Precision.HIGHEST
    if a.shape[:-2] != b.shape[:-2]:
        return jnp.matmul(a.mT if flip_a else a, b.mT if flip_b else b, precision=precision)
    batch = tuple(range(a.ndim - 2))
    contracted = ((a.ndim - 1 - flip_a,), (b.ndim - 2 + flip_b,))
    return lax.dot_general(a, b, (contracted, (batch, batch)), precision=precision)


def _search(find: Callable[..., Array]) -> Callable[..., Array]:
    def search(x: Array, axes: Ints, keepdims: bool) -> Array:
        kept = [1 if i in axes else n for i, n in enumerate(x.shape) if keepdims or i not in axes]
        x, axis = (x, axes[0]) if len(axes) == 1 else (x.ravel(), 0)
        # JAX expands this op only as it compiles, and the caller of an exported graph may do that
        # without 64-bit types.
        index = jnp.int32 if x.shape[axis] < 2**31 else jnp.int64
        return find(x, axis, index).astype(jnp.int64).reshape(kept)

    return search


kernel.update(argmax=_search(lax.argmax), argmin=_search(lax.argmin))


@kernel
def set_slice(x: Array, part: Array, window: Window) -> Array:
    return x.at[as_key(window)].set(part)


@kernel
def scatter_set(x: Array, updates: Array, *indices: Array) -> Array:
    shape = updates.shape[: updates.ndim - x.ndim + len(indices)]
    if not x.size or not updates.size:
        return x
    if math.prod(shape) == 1:
        return x.at[indices].set(updates)
    # XLA writes repeated indices in any order, so all but the last are sent out of range.
    order = jnp.arange(math.prod(shape)).reshape(shape)
    last = jnp.zeros(x.shape[: len(indices)], order.dtype).at[indices].max(order)
    first = jnp.where(last[indices] == order, indices[0], x.shape[0])
    return x.at[(first, *indices[1:])].set(updates, mode="drop")


@kernel
def sign(x: Array) -> Array:
    return jnp.where(x == 0, 0, jnp.sign(x))


@kernel
def remainder(a: Array, b: Array) -> Array:
    result = jnp.remainder(a, b)
    return result if a.dtype in dtypes.INTEGRAL else jnp.copysign(result, b)


@kernel
def logaddexp(a: Array, b: Array) -> Array:
    wide = jnp.promote_types(a.dtype, jnp.float32)
    return jnp.logaddexp(a.astype(wide), b.astype(wide)).astype(a.dtype)


@kernel
def pow_(a: Array, b: Array) -> Array:
    if a.dtype in dtypes.COMPLEX:
        nan = complex(math.nan, math.nan)  # to which XLA raises 1 and gets 1
        return jnp.where((a == 0) & (b.real > 0), 0, jnp.where(jnp.isnan(b), nan, jnp.pow(a, b)))
    if a.dtype in dtypes.FLOATING:
        return jnp.pow(a, b)
    power = jnp.ones_like(a)  # JAX's own reads only the lowest six bits of the exponent
    for bit in range(8 * a.dtype.itemsize):
        power, a = jnp.where((b >> bit) & 1, power * a, power), a * a
    return power


# Its other special functions lose digits in a tail or near a zero, so their definitions run.
kernel.update(erfc=special.erfc, ndtri=special.ndtri, i0e=special.i0e, i1e=special.i1e)
