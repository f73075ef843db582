"""PyTorch's kernels that move elements, and its checks."""

import math
from functools import partial
from operator import methodcaller

import torch
from torch import Tensor

from unified_api.backends.shared.kernels import as_key
from unified_api.backends.torch.registry import kernel, planner
from unified_api.core import Ints, Kernel, TensorSpec
from unified_api.ops.indexing.subscripts import Window


def _method(name: str, numbers: Ints) -> Kernel:
    """PyTorch reads numbers one by one in half the time that it takes for a tuple."""
    return methodcaller(name, *numbers or [()])


planner.update(
    reshape=lambda _, shape: _method("reshape", shape),
    permute_dims=lambda _, axes: _method("permute", axes),
    broadcast_to=lambda _, shape: _method("expand", shape),
)
kernel.update(
    concat=lambda *tensors, axis: torch.cat(tensors, axis),
    stack=lambda *tensors: torch.stack(tensors),
    unstack=torch.unbind,
    gather=lambda x, *indices: x[indices],
    fail=lambda failed, detail, **_: (failed, detail),
    require=lambda ok, **_: (not (ok.all() if ok.ndim else ok), 0),
)


@kernel
def check_index(index: Tensor, size: int, lowest: int, name: str) -> tuple[bool, int]:
    low, high = map(int, torch.aminmax(index))
    return low < lowest or high >= size, high if high >= size else low


def _forward(window: Window) -> tuple[tuple[int | slice, ...], list[int]]:
    """PyTorch has no negative strides. So a key that goes forward, and the axes to flip."""
    parts = [
        x if isinstance(x, int) or x[2] > 0 else (x[0] + (x[1] - 1) * x[2], x[1], -x[2])
        for x in window
    ]
    steps = [part[2] for part in window if isinstance(part, tuple)]
    return as_key(tuple(parts)), [axis for axis, step in enumerate(steps) if step < 0]


@planner
def slice_(x: TensorSpec, window: Window) -> Kernel:
    key, flipped = _forward(window)
    return (lambda x: x[key].flip(flipped)) if flipped else lambda x: x[key]


@planner
def set_slice(x: TensorSpec, part: TensorSpec, window: Window) -> Kernel:
    key, flipped = _forward(window)

    def run(whole: Tensor, part: Tensor, copy: bool | None = True) -> Tensor:
        whole = whole.clone() if copy else whole
        whole[key] = part.flip(flipped) if flipped else part
        return whole

    return run


@planner
def unslice(x: TensorSpec, window: Window, shape: Ints) -> Kernel:
    put = set_slice(x.with_shape(shape), x, window)
    return lambda part: put(part.new_zeros(shape), part, None)


def _scatter(
    add: bool, x: Tensor, new: Tensor, *indices: Tensor, copy: bool | None = True
) -> Tensor:
    """By one flat index, for which PyTorch adds in a fixed order on a CPU."""
    leading, rest = x.shape[: len(indices)], x.shape[len(indices) :]
    places = indices[0] % leading[0]
    for index, size in zip(indices[1:], leading[1:]):
        places = places * size + index % size
    places, new = places.reshape(-1), new.reshape(-1, *rest)
    x = x.clone(memory_format=torch.contiguous_format) if copy else x.contiguous()
    rows = x.view(-1, *rest)
    if add and x.dtype in (torch.float16, torch.bfloat16):  # or many repeats stall
        rows.copy_(rows.float().index_add_(0, places, new.float()))
    elif add and x.is_complex():
        torch.view_as_real(rows).index_add_(0, places, torch.view_as_real(new))
    elif add:
        rows.index_add_(0, places, new)
    else:  # repeated places are written in any order, so each is given its last value
        order = torch.arange(len(places), device=x.device)
        last = places.new_empty(math.prod(leading))
        last.scatter_reduce_(0, places, order, "amax", include_self=False)
        rows[places] = new[last[places]]
    return x


kernel.update(scatter_add=partial(_scatter, True))


@planner
def scatter_set(x: TensorSpec, updates: TensorSpec, *indices: TensorSpec) -> Kernel:
    def at_one_place(x: Tensor, new: Tensor, *indices: Tensor, copy: bool | None = True) -> Tensor:
        x = x.clone(memory_format=torch.contiguous_format) if copy else x.contiguous()
        x[indices] = new
        return x

    return partial(_scatter, False) if any(index.ndim for index in indices) else at_one_place
