"""From tensors to NumPy arrays and back, keeping their strides, sparsity and device."""

import functools
from typing import Any

import ml_dtypes
import numpy as np
import torch

from unified_api.gradients.checker.engines.memory_layouts import Layout
from unified_api.gradients.checker.engines.precision import Array

_MOST_SURROUNDINGS = 4096  # elements around a view, such as a batch of a data set, that are kept
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_INDICES = {
    torch.sparse_csr: ("crow_indices", "col_indices"),
    torch.sparse_bsr: ("crow_indices", "col_indices"),
    torch.sparse_csc: ("ccol_indices", "row_indices"),
    torch.sparse_bsc: ("ccol_indices", "row_indices"),
}


@functools.cache
def dtype_of(dtype: Any) -> np.dtype[Any] | None:
    """A result in complex32, which NumPy lacks, is read as complex64."""
    name = str(dtype).removeprefix("torch.").replace("complex32", "complex64")
    found = getattr(np, name, None) or getattr(ml_dtypes, name, None)
    return None if found is None else np.dtype(found)


def to_numpy(tensor: Any) -> Array:
    """A dense copy."""
    if not isinstance(tensor, torch.Tensor):
        return np.array(tensor)
    tensor = plain(tensor).detach().to_dense()
    if tensor.dtype == torch.bfloat16:
        widened: Array = tensor.float().numpy(force=True)
        return widened.astype(ml_dtypes.bfloat16)
    tensor = tensor.cfloat() if tensor.dtype == torch.complex32 else tensor
    return np.array(tensor.numpy(force=True))


def from_numpy(array: Array) -> Any:
    """A tensor that shares the array's memory."""
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def plain(tensor: Any) -> Any:
    """The same memory without the subclass, whose `__torch_function__` may change any method."""
    if type(tensor) in _PLAIN or is_opaque(tensor) or tensor.layout != torch.strided:
        return tensor
    return torch.Tensor.as_subclass(tensor, torch.Tensor)


def of_its_class(tensor: Any, given: Any) -> Any:
    """A view of the tensor, with the subclass and the attributes of the one that was given."""
    if tensor is given or type(given) in _PLAIN or not isinstance(given, torch.Tensor):
        return tensor
    if is_opaque(given) or given.layout != torch.strided:
        return tensor
    view = torch.Tensor.as_subclass(tensor, type(given))
    vars(view).update(vars(given))
    return view


def is_opaque(tensor: Any) -> bool:
    """Whether its class runs every op itself, so that its numbers may be anywhere."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_sparse(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and (x.is_sparse or x.layout in _INDICES)


def stored_values(tensor: Any) -> Any:
    """The numbers of a tensor that are free to move: all, unless it is sparse."""
    tensor = plain(tensor).detach()
    if tensor.is_sparse:
        tensor = tensor.coalesce()
    return tensor.values() if is_sparse(tensor) else tensor


def with_values(sparse: Any, values: Any) -> Any:
    """A sparse tensor of the same pattern."""
    sparse = sparse.detach()
    if sparse.is_sparse:
        indices = sparse.coalesce().indices().clone()
        return torch.sparse_coo_tensor(
            indices, values, sparse.shape, is_coalesced=True, check_invariants=False
        )
    if values.is_complex() and values.requires_grad and torch.is_grad_enabled():
        return _Compressed.apply(values, sparse)
    indices = [getattr(sparse, name)().clone() for name in _INDICES[sparse.layout]]
    return torch.sparse_compressed_tensor(
        *indices, values, sparse.shape, layout=sparse.layout, check_invariants=False
    )


class _Compressed(torch.autograd.Function):  # type: ignore[misc]
    """PyTorch's own constructor has no gradient for complex values."""

    @staticmethod
    def forward(ctx: Any, values: Any, sparse: Any) -> Any:
        ctx.pattern = sparse.to(values.dtype)
        return with_values(sparse, values)

    @staticmethod
    def backward(ctx: Any, g: Any) -> Any:
        return g.to_dense().sparse_mask(ctx.pattern).values(), None


def widened(tensor: Any) -> Any:
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.double() if tensor.is_floating_point() and tensor.element_size() > 1 else tensor


def layout_of(tensor: Any) -> Layout | None:
    """None for a tensor that is contiguous, and has its memory to itself."""
    tensor = plain(tensor)
    stored, start = _stored(tensor), tensor.storage_offset()
    if not tensor.numel() or (tensor.is_contiguous() and stored == tensor.numel()):
        return None
    layout = Layout(tensor.stride())
    if stored > layout.extent(tensor.shape) + _MOST_SURROUNDINGS:
        return layout
    return Layout(layout.strides, start, to_numpy(tensor.detach().as_strided([stored], [1], 0)))


def laid_out(array: Array, layout: Layout | None, device: Any) -> Any:
    """A new tensor. It is contiguous if the layout, being broadcast, cannot hold those values."""
    if layout is None or (held := layout.holding(array)) is None:
        return from_numpy(np.array(array, order="C")).to(device)
    return from_numpy(held[0]).to(device).as_strided(array.shape, layout.strides, layout.offset)


def twin(tensor: Any) -> Any:
    """A copy outside any graph, with the same strides and no subclass."""
    tensor = plain(tensor).detach()
    if is_opaque(tensor):
        return tensor.clone()
    if tensor.layout != torch.strided or dtype_of(tensor.dtype) is None or tensor.is_contiguous():
        return tensor.clone()
    strides = tensor.stride()
    extent = Layout(strides).extent(tensor.shape)
    return tensor.as_strided([extent], [1]).clone().as_strided(tensor.shape, strides)


def writable(tensor: Any) -> Any:
    """A differentiable copy that lies in memory as the tensor does. A leaf could not be changed."""
    if tensor.is_contiguous() and _stored(tensor) == tensor.numel():
        return tensor.clone()
    return _SameLayout.apply(tensor)


class _SameLayout(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Any) -> Any:
        memory = x.as_strided([_stored(x)], [1], 0).clone().untyped_storage()
        return x.new_empty(0).set_(memory, x.storage_offset(), x.shape, x.stride())

    @staticmethod
    def backward(ctx: Any, g: Any) -> Any:
        return g


def _stored(tensor: Any) -> int:
    return int(tensor.untyped_storage().nbytes() // tensor.element_size())
