"""Converts and copies PyTorch's tensors, keeping their strides, sparsity, subclass and device.

The checker works on NumPy arrays, but the function under test must receive tensors that are like
the caller's in every way that it could notice.
"""

import functools
from typing import Any

import ml_dtypes
import numpy as np
import torch

from unified_api.gradients.checker.engines.memory_layouts import MemoryLayout
from unified_api.gradients.checker.engines.precision import Array

# A copy of a view includes the storage around it, up to this many extra elements. A larger storage,
# such as the data set that a batch is a view of, would be too slow to copy for every call.
_MAX_SURROUNDING_ELEMENTS = 4096
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
# For each compressed sparse layout, the methods that return its indices.
_INDEX_METHODS = {
    torch.sparse_csr: ("crow_indices", "col_indices"),
    torch.sparse_bsr: ("crow_indices", "col_indices"),
    torch.sparse_csc: ("ccol_indices", "row_indices"),
    torch.sparse_bsc: ("ccol_indices", "row_indices"),
}


@functools.cache
def numpy_dtype(dtype: Any) -> np.dtype[Any] | None:
    """Return NumPy's dtype for PyTorch's, or None if there is none. complex32 gives complex64."""
    name = str(dtype).removeprefix("torch.").replace("complex32", "complex64")
    scalar_type = getattr(np, name, None) or getattr(ml_dtypes, name, None)
    return None if scalar_type is None else np.dtype(scalar_type)


def to_numpy(tensor: Any) -> Array:
    """Return a dense NumPy copy of a tensor or a number."""
    if not isinstance(tensor, torch.Tensor):
        return np.array(tensor)
    tensor = without_subclass(tensor).detach().to_dense()
    if tensor.dtype == torch.bfloat16:
        in_float32: Array = tensor.float().numpy(force=True)
        return in_float32.astype(ml_dtypes.bfloat16)
    if tensor.dtype == torch.complex32:
        tensor = tensor.cfloat()
    return np.array(tensor.numpy(force=True))


def from_numpy(array: Array) -> Any:
    """Return a tensor that shares the array's memory."""
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def widened(tensor: Any) -> Any:
    """Return a float or complex tensor in 64-bit floats. Float8 and integers stay as they are."""
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    if tensor.is_floating_point() and tensor.element_size() > 1:
        return tensor.double()
    return tensor


# Subclasses


def is_opaque(tensor: Any) -> bool:
    """Return whether a tensor's class implements every op itself, and so may hide its values."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _is_dense_subclass(tensor: Any) -> bool:
    """Return whether this is an ordinary dense tensor, but of a class of the user's."""
    if type(tensor) in _PLAIN_TYPES or not isinstance(tensor, torch.Tensor):
        return False
    return not is_opaque(tensor) and tensor.layout == torch.strided


def without_subclass(tensor: Any) -> Any:
    """Return a plain view of a tensor, since a subclass may redefine any of its methods."""
    return torch.Tensor.as_subclass(tensor, torch.Tensor) if _is_dense_subclass(tensor) else tensor


def with_class_of(tensor: Any, original: Any) -> Any:
    """Return a view of `tensor` that has the subclass and the attributes of `original`."""
    if tensor is original or not _is_dense_subclass(original):
        return tensor
    view = torch.Tensor.as_subclass(tensor, type(original))
    vars(view).update(vars(original))
    return view


# Sparse tensors


def is_sparse(value: Any) -> bool:
    """Return whether this is a tensor in any of PyTorch's sparse layouts."""
    return isinstance(value, torch.Tensor) and (value.is_sparse or value.layout in _INDEX_METHODS)


def stored_values(tensor: Any) -> Any:
    """Return the values that can be perturbed: a dense tensor whole, or a sparse one's entries."""
    tensor = without_subclass(tensor).detach()
    if tensor.is_sparse:
        tensor = tensor.coalesce()
    return tensor.values() if is_sparse(tensor) else tensor


def with_values(sparse: Any, values: Any) -> Any:
    """Return a sparse tensor with the sparsity pattern of `sparse` and these stored values."""
    sparse = sparse.detach()
    if sparse.is_sparse:  # which is true only of the COO layout
        indices = sparse.coalesce().indices().clone()
        return torch.sparse_coo_tensor(
            indices, values, sparse.shape, is_coalesced=True, check_invariants=False
        )
    if values.is_complex() and values.requires_grad and torch.is_grad_enabled():
        return _ComplexCompressedSparse.apply(values, sparse)
    indices = [getattr(sparse, name)().clone() for name in _INDEX_METHODS[sparse.layout]]
    return torch.sparse_compressed_tensor(
        *indices, values, sparse.shape, layout=sparse.layout, check_invariants=False
    )


class _ComplexCompressedSparse(torch.autograd.Function):  # type: ignore[misc]
    """Builds a compressed sparse tensor. PyTorch's constructor has no complex gradient."""

    @staticmethod
    def forward(ctx: Any, values: Any, sparse: Any) -> Any:
        ctx.pattern = sparse.to(values.dtype)
        return with_values(sparse, values)

    @staticmethod
    def backward(ctx: Any, cotangent: Any) -> Any:
        return cotangent.to_dense().sparse_mask(ctx.pattern).values(), None


# Memory layouts


def layout_of(tensor: Any) -> MemoryLayout | None:
    """Return the layout of a dense tensor, or None if it is contiguous and fills its storage."""
    tensor = without_subclass(tensor)
    if not tensor.numel() or _fills_its_storage(tensor):
        return None
    strides_only = MemoryLayout(tensor.stride())
    storage_size = _storage_size(tensor)
    if storage_size > strides_only.buffer_size(tensor.shape) + _MAX_SURROUNDING_ELEMENTS:
        return strides_only
    storage = to_numpy(tensor.detach().as_strided([storage_size], [1], 0))
    return MemoryLayout(tensor.stride(), offset=tensor.storage_offset(), buffer=storage)


def copy_in_layout(array: Array, layout: MemoryLayout | None, device: Any) -> Any:
    """Return a new tensor with the array's values, in this layout.

    It is contiguous if `layout` is None, or has a broadcast axis along which the values differ.
    """
    stored = None if layout is None else layout.store(array)
    if layout is None or stored is None:
        return from_numpy(np.array(array, order="C")).to(device)
    buffer, _ = stored
    return from_numpy(buffer).to(device).as_strided(array.shape, layout.strides, layout.offset)


def detached_copy(tensor: Any) -> Any:
    """Return a copy outside any autograd graph, with the same strides and no subclass."""
    tensor = without_subclass(tensor).detach()
    if is_opaque(tensor) or tensor.layout != torch.strided:
        return tensor.clone()
    if numpy_dtype(tensor.dtype) is None or tensor.is_contiguous():
        return tensor.clone()
    # `clone` would close the gaps between the elements, so the buffer is copied instead.
    strides = tensor.stride()
    buffer = tensor.as_strided([MemoryLayout(strides).buffer_size(tensor.shape)], [1])
    return buffer.clone().as_strided(tensor.shape, strides)


def writable_copy(tensor: Any) -> Any:
    """Return a differentiable copy in the same layout, since autograd forbids writes to a leaf."""
    return tensor.clone() if _fills_its_storage(tensor) else _CopyWithStorage.apply(tensor)


class _CopyWithStorage(torch.autograd.Function):  # type: ignore[misc]
    """Copies a tensor with its whole storage, so the copy has the same strides and offset."""

    @staticmethod
    def forward(ctx: Any, x: Any) -> Any:
        storage = x.as_strided([_storage_size(x)], [1], 0).clone().untyped_storage()
        return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())

    @staticmethod
    def backward(ctx: Any, cotangent: Any) -> Any:
        return cotangent


def _fills_its_storage(tensor: Any) -> bool:
    """Return whether a tensor is contiguous, and its storage holds nothing else."""
    return bool(tensor.is_contiguous() and _storage_size(tensor) == tensor.numel())


def _storage_size(tensor: Any) -> int:
    """Return the number of elements in the storage that a tensor is a view of."""
    return int(tensor.untyped_storage().nbytes() // tensor.element_size())
