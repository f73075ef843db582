"""PyTorch's kernels for views, indexing and checks.

A *window* is the attribute that says what a slice takes. For each leading axis it has an index,
which drops the axis, or a tuple `(start, count, step)`. The kernels that update a part of a tensor
take `copy`, and the compiler passes `None` for it when the tensor may be overwritten.
"""

from operator import methodcaller

import torch
from torch import Tensor

from unified_api.backends.shared.accumulation import scatter_add_dtype
from unified_api.backends.shared.kernels import as_key
from unified_api.backends.torch.arrays import TORCH_DTYPES, dtype_of
from unified_api.backends.torch.registry import kernel, planner
from unified_api.core import Ints, Kernel, TensorSpec
from unified_api.ops.indexing.subscripts import Window


def _method_with_ints(name: str, numbers: Ints) -> Kernel:
    """Return a caller of a tensor's method. PyTorch parses separate ints quicker than a tuple."""
    return methodcaller(name, *numbers) if numbers else methodcaller(name, ())


planner.update(
    reshape=lambda _, shape: _method_with_ints("reshape", shape),
    permute_dims=lambda _, axes: _method_with_ints("permute", axes),
    broadcast_to=lambda _, shape: _method_with_ints("expand", shape),
)
kernel.update(
    concat=lambda *tensors, axis: torch.cat(tensors, axis),
    stack=lambda *tensors: torch.stack(tensors),
    unstack=torch.unbind,
    gather=lambda x, *indices: x[indices],
)

# A check's kernel returns whether it failed, and an integer for the error's message.
kernel["fail"] = lambda failed, detail, **_: (failed, detail)
kernel["require"] = lambda ok, **_: (not (ok.all() if ok.ndim else ok), 0)


@kernel
def check_index(index: Tensor, size: int, lowest: int, name: str) -> tuple[bool, int]:
    """Return whether any index is outside `range(lowest, size)`, and the index to report if so."""
    low, high = map(int, torch.aminmax(index))
    if high >= size:
        return True, high
    return low < lowest, low


def _forward_key(window: Window) -> tuple[tuple[int | slice, ...], list[int]]:
    """Return a subscript with positive steps for a window, and the result's axes to flip.

    PyTorch has no negative strides.
    """
    parts: list[int | tuple[int, int, int]] = []
    steps = []  # one for each axis that the result keeps
    for part in window:
        if isinstance(part, int):
            parts.append(part)
            continue
        start, count, step = part
        last = start + (count - 1) * step
        parts.append(part if step > 0 else (last, count, -step))
        steps.append(step)
    return as_key(tuple(parts)), [axis for axis, step in enumerate(steps) if step < 0]


@planner
def slice_(x: TensorSpec, window: Window) -> Kernel:
    key, flipped_axes = _forward_key(window)
    if flipped_axes:
        return lambda x: x[key].flip(flipped_axes)
    return lambda x: x[key]


@planner
def set_slice(x: TensorSpec, part: TensorSpec, window: Window) -> Kernel:
    key, flipped_axes = _forward_key(window)

    def run(whole: Tensor, part: Tensor, copy: bool | None = True) -> Tensor:
        whole = whole.clone() if copy else whole
        whole[key] = part.flip(flipped_axes) if flipped_axes else part
        return whole

    return run


@planner
def unslice(x: TensorSpec, window: Window, shape: Ints) -> Kernel:
    """Plan the transpose of `slice`, which gives zeros of this `shape` with `x` in the window."""
    put = set_slice(x.with_shape(shape), x, window)
    return lambda part: put(part.new_zeros(shape), part, copy=None)


def _contiguous_target(x: Tensor, copy: bool | None) -> Tensor:
    """Return a contiguous tensor to write an update into. It may be `x` if `copy` is `None`."""
    return x.clone(memory_format=torch.contiguous_format) if copy else x.contiguous()


def _flat_index(shape: Ints, indices: tuple[Tensor, ...]) -> Tensor:
    """Combine indices into the leading axes of a shape into one vector of row numbers."""
    flat = indices[0] % shape[0]
    for index, size in zip(indices[1:], shape[1:]):
        flat = flat * size + index % size
    return flat.reshape(-1)


@kernel
def scatter_add(x: Tensor, updates: Tensor, *indices: Tensor, copy: bool | None = True) -> Tensor:
    """Add the updates through one flat index, for which PyTorch's order is fixed on a CPU."""
    row_shape = x.shape[len(indices) :]
    flat_index = _flat_index(x.shape, indices)
    updates = updates.reshape(-1, *row_shape)
    x = _contiguous_target(x, copy)
    rows = x.view(-1, *row_shape)
    dtype = TORCH_DTYPES[scatter_add_dtype(dtype_of(x), updates.shape, len(row_shape))]
    if dtype != x.dtype and x.is_mps:  # Apple's GPUs have no double precision
        dtype = torch.promote_types(x.dtype, torch.float32)
    if dtype == x.dtype:
        _add_rows(rows, flat_index, updates)
    else:
        totals = rows.to(dtype)
        _add_rows(totals, flat_index, updates.to(dtype))
        rows.copy_(totals)
    return x


def _add_rows(rows: Tensor, index: Tensor, updates: Tensor) -> None:
    """Add each `updates[i]` to `rows[index[i]]`, in place."""
    if rows.is_complex():  # PyTorch would multiply by `1 + 0j`, which turns an infinity into NaN
        rows, updates = torch.view_as_real(rows), torch.view_as_real(updates)
    rows.index_add_(0, index, updates)


@planner
def scatter_set(x: TensorSpec, updates: TensorSpec, *indices: TensorSpec) -> Kernel:
    """Plan `x[indices] = updates`, in which the last update wins if an index is repeated."""
    return _set_rows if any(index.ndim for index in indices) else _set_row


def _set_row(x: Tensor, updates: Tensor, *indices: Tensor, copy: bool | None = True) -> Tensor:
    """Run `scatter_set` for scalar indices, which cannot repeat."""
    x = _contiguous_target(x, copy)
    x[indices] = updates
    return x


def _set_rows(x: Tensor, updates: Tensor, *indices: Tensor, copy: bool | None = True) -> Tensor:
    """Run `scatter_set` for arrays of indices, which may repeat."""
    row_shape = x.shape[len(indices) :]
    flat_index = _flat_index(x.shape, indices)
    x = _contiguous_target(x, copy)
    rows = x.view(-1, *row_shape)
    # PyTorch writes repeated indices in any order, so every repeat is given the last update.
    order = torch.arange(len(flat_index), device=x.device)
    last_writer = flat_index.new_empty(len(rows))
    last_writer.scatter_reduce_(0, flat_index, order, "amax", include_self=False)
    rows[flat_index] = updates.reshape(-1, *row_shape)[last_writer[flat_index]]
    return x
