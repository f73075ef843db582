"""The JAX backend's registry, with the kernels for which JAX needs code of its own.

Either JAX's interface differs from NumPy's here, or its result departs from the Array API standard.
The kernels run while JAX traces. Some take extra care in a *defensive* trace, which is one that XLA
will compile with its default options, and so may rewrite unsafely; see `options.py`.
"""

import math
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import lax
from jax.scipy import special

from unified_api.backends.jax.options import barrier_in_loop, is_defensive, opaque
from unified_api.backends.shared.accumulation import scatter_add_dtype
from unified_api.backends.shared.kernels import as_key
from unified_api.backends.shared.registry import Registry, shared
from unified_api.core import Array, Ints, dtypes
from unified_api.ops.indexing.subscripts import Window
from unified_api.ops.repeated_indices import SORTING_RATIO

registry = Registry(jnp, "jax.scipy.special")
kernel = registry.kernel


@kernel
def astype(x: Array, dtype: dtypes.DType) -> Array:
    if x.dtype == dtypes.bool and dtype in dtypes.INEXACT:
        # XLA turns a product with a converted bool into a selection, which makes `False * inf` 0.
        x = x.astype(dtypes.uint8)
    return x.astype(dtype)


@kernel
def second_run(*arrays: Array) -> tuple[Array, ...]:
    """Hide the inputs of a `remat`'s recomputation, so that XLA cannot reuse the first run."""
    return tuple(lax.optimization_barrier(arrays))


@kernel
def divide(a: Array, b: Array) -> Array:
    if is_defensive():
        # XLA would multiply by the reciprocal of a divisor that it can see is broadcast.
        b = opaque(jnp.broadcast_arrays(a, b)[1])
    return jnp.divide(a, b)


# Each reduction's initial value, and its step in a form that XLA does not recognize. By default XLA
# hands the usual forms to a library that drops NaN, gives wrong sums and crashes at high ranks.
_DISGUISED_REDUCTIONS = {
    "sum": (0.0, lambda a, b: a - opaque(-b)),
    "max": (-math.inf, lambda a, b: -opaque(lax.min(opaque(-a), opaque(-b)))),
    "min": (math.inf, lambda a, b: -opaque(lax.max(opaque(-a), opaque(-b)))),
}


def _reduce(name: str, x: Array, axes: Ints, keepdims: bool) -> Array:
    """Run `sum`, `max` or `min`. In a defensive trace, floats use the disguised forms above."""
    if not is_defensive() or x.dtype not in dtypes.FLOATING:
        return shared[name](jnp, x, axes, keepdims)
    initial, step = _DISGUISED_REDUCTIONS[name]
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    result = lax.reduce(wide, jnp.asarray(initial, wide.dtype), step, axes).astype(x.dtype)
    return jnp.expand_dims(result, axes) if keepdims else result


kernel.update({name: partial(_reduce, name) for name in _DISGUISED_REDUCTIONS})


@kernel
def atan2(y: Array, x: Array) -> Array:
    # XLA would fold two constant zeros to NaN.
    at_origin = jnp.copysign(jnp.signbit(x) * jnp.asarray(math.pi, x.dtype), y)
    return jnp.where((y == 0) & (x == 0), at_origin, jnp.atan2(y, x))


@kernel
def unslice(part: Array, window: Window, shape: Ints) -> Array:
    """Return zeros of this `shape`, with `part` in the slice that `window` describes."""
    if not part.size:
        return jnp.zeros(shape, part.dtype)
    ranges = [(each, 1, 1) if isinstance(each, int) else each for each in window]
    part = part.reshape((*(count for _, count, _ in ranges), *shape[len(window) :]))
    widths = [(0, 0, 0)] * len(shape)  # before, after and between the elements of each axis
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
    # Both forms clamp an index that is out of range, which a separate check reports.
    if not _are_scalars(indices):
        return x.at[indices].get(mode="clip")
    row_shape = x.shape[len(indices) :]
    part = lax.dynamic_slice(x, _starts(x, indices), (1,) * len(indices) + row_shape)
    return part.reshape(row_shape)


def _are_scalars(indices: tuple[Array, ...]) -> bool:
    """Return whether the indices select one row, for which XLA's dynamic slices are quickest."""
    return not any(jnp.ndim(index) for index in indices)


def _starts(x: Array, indices: tuple[Array, ...]) -> list[Array]:
    """Return, for every axis of `x`, the start of the row that scalar indices select."""
    return [*indices, *[jnp.zeros_like(indices[0])] * (x.ndim - len(indices))]


def _scatter(method: str, x: Array, updates: Array, *indices: Array) -> Array:
    """Combine each update with the element at its index, by the named method of `x.at[...]`."""
    if not x.size:
        return x
    if method == "add" and _are_scalars(indices):
        # Without the barrier XLA would fuse the read into the next update, and copy `x` for it.
        x, total = barrier_in_loop((x, jnp.add(gather(x, *indices), updates)))
        return scatter_set(x, total, *indices)
    total_dtype = dtypes.float32 if x.dtype in dtypes.HALF else x.dtype  # as in NumPy's kernel
    if method == "add":
        total_dtype = scatter_add_dtype(x.dtype, updates.shape, x.ndim - len(indices))
    if method == "add" and x.dtype == dtypes.bool:
        method = "max"  # NumPy adds booleans with "or", and JAX refuses to add them
    combine = getattr(x.astype(total_dtype).at[indices], method)
    return combine(updates.astype(total_dtype)).astype(x.dtype)


for _method in ("add", "multiply", "max", "min"):
    kernel[f"scatter_{_method}"] = partial(_scatter, _method)


@kernel
def matmul(a: Array, b: Array, flip_a: bool, flip_b: bool) -> Array:
    """Return a matrix product. `flip_a` and `flip_b` say which factors to transpose first."""
    # Accelerators default to fewer bits than float32 has, and so would disagree with NumPy.
    precision = lax.Precision.HIGHEST
    if a.shape[:-2] != b.shape[:-2]:  # `dot_general` does not broadcast
        return jnp.matmul(a.mT if flip_a else a, b.mT if flip_b else b, precision=precision)
    batch = tuple(range(a.ndim - 2))
    a_axis = a.ndim - 2 if flip_a else a.ndim - 1
    b_axis = b.ndim - 1 if flip_b else b.ndim - 2
    contracted = ((a_axis,), (b_axis,))
    return lax.dot_general(a, b, (contracted, (batch, batch)), precision=precision)


def _arg_reduce(find: Callable[..., Array], x: Array, axes: Ints, keepdims: bool) -> Array:
    """Run `lax.argmax` or `lax.argmin` over `axes`, which are either one axis or all of them."""
    shape = [1 if i in axes else n for i, n in enumerate(x.shape) if keepdims or i not in axes]
    if len(axes) == 1:
        (axis,) = axes
    else:
        x, axis = x.ravel(), 0
    # JAX expands this op only as it compiles, and the caller of an exported graph may do that
    # without 64-bit types.
    index_dtype = jnp.int32 if x.shape[axis] < 2**31 else jnp.int64
    return find(x, axis, index_dtype).astype(jnp.int64).reshape(shape)


kernel.update(argmax=partial(_arg_reduce, lax.argmax), argmin=partial(_arg_reduce, lax.argmin))


@kernel
def set_slice(x: Array, part: Array, window: Window) -> Array:
    return x.at[as_key(window)].set(part)


@kernel
def scatter_set(x: Array, updates: Array, *indices: Array) -> Array:
    """Return `x` with the updates at their indices. The last update wins if an index repeats."""
    if not x.size or not updates.size:
        return x
    if _are_scalars(indices):
        part = jnp.expand_dims(updates, range(len(indices)))
        return lax.dynamic_update_slice(x, part, _starts(x, indices))
    index_shape = updates.shape[: updates.ndim - x.ndim + len(indices)]
    if math.prod(index_shape) == 1:
        return x.at[indices].set(updates)
    # XLA writes repeated indices in any order, so all but the last are sent out of range.
    is_last = _is_last_update(x.shape[: len(indices)], indices, index_shape)
    leading_index = jnp.where(is_last, indices[0], x.shape[0])
    return x.at[(leading_index, *indices[1:])].set(updates, mode="drop")


def _is_last_update(sizes: Ints, indices: tuple[Array, ...], shape: Ints) -> Array:
    """Return whether each update is the last to go to its place, among axes of these sizes."""
    count = math.prod(shape)
    if count * SORTING_RATIO > math.prod(sizes):
        order = jnp.arange(count).reshape(shape)
        return jnp.zeros(sizes, order.dtype).at[indices].max(order)[indices] == order
    targets = jnp.ravel_multi_index(indices, sizes, mode="wrap").ravel()
    order = jnp.argsort(targets, stable=True)
    ends_a_run = jnp.append(jnp.diff(targets[order]) != 0, True)
    return jnp.zeros(count, bool).at[order].set(ends_a_run).reshape(shape)


@kernel
def sign(x: Array) -> Array:
    return jnp.where(x == 0, 0, jnp.sign(x))  # JAX would keep the sign of -0.0


@kernel
def remainder(a: Array, b: Array) -> Array:
    """Give a float result the sign of the divisor even if it is zero, as the standard asks."""
    result = jnp.remainder(a, b)
    return result if a.dtype in dtypes.INTEGRAL else jnp.copysign(result, b)


@kernel
def logaddexp(a: Array, b: Array) -> Array:
    """Compute in at least float32, so that a half-precision result is rounded only once."""
    wide = jnp.promote_types(a.dtype, jnp.float32)
    return jnp.logaddexp(a.astype(wide), b.astype(wide)).astype(a.dtype)


@kernel
def pow_(a: Array, b: Array) -> Array:
    if a.dtype in dtypes.COMPLEX:
        # XLA would give 1 for `1 ** nan`.
        power = jnp.where(jnp.isnan(b), complex(math.nan, math.nan), jnp.pow(a, b))
        return jnp.where((a == 0) & (b.real > 0), 0, power)
    if a.dtype in dtypes.FLOATING:
        return jnp.pow(a, b)
    # JAX's integer power reads only the lowest six bits of the exponent, so square and multiply.
    power = jnp.ones_like(a)
    for bit in range(8 * a.dtype.itemsize):
        power = jnp.where((b >> bit) & 1, power * a, power)
        a = a * a
    return power


# JAX's other special functions lose digits in a tail or near a zero, so those ops run as their
# definitions instead.
kernel.update(erfc=special.erfc, ndtri=special.ndtri, i0e=special.i0e, i1e=special.i1e)
