"""Activations, and the losses that are built on them."""

from typing import Any

from unified_api import dtypes
from unified_api.convert import to_tensor
from unified_api.errors import ShapeError
from unified_api.ops import reductions
from unified_api.ops.casting import promote
from unified_api.ops.deferred import deferrable
from unified_api.ops.elementwise import exp, log, unary
from unified_api.ops.indexing import checked_index, take_along_axis
from unified_api.ops.markers import stop_gradient_op
from unified_api.spec import shapes_agree
from unified_api.tensor import Tensor

relu = unary("relu", dtypes.REAL, "`maximum(x, 0)`, with slope 0 at 0.")


@deferrable
def bias_add(x: Any, bias: Any, /) -> Tensor:
    """`x + bias`, for a vector `bias` as long as the last axis of `x`."""
    x, bias = promote("bias_add", x, bias)
    if bias.spec.rank != 1 or not x.spec.rank or not shapes_agree(x.shape[-1:], bias.shape):
        raise ShapeError(
            f"bias_add: the bias must be a vector as long as the last axis of {x.shape}, "
            f"got shape {bias.shape}"
        )
    total: Tensor = x + bias
    return total


def softmax(x: Any, /, axis: Any = -1) -> Tensor:
    """`exp(x)` scaled to sum to 1 along the axis. It does not overflow."""
    weights = exp(_shifted("softmax", x, axis))
    return weights / reductions.sum(weights, axis, keepdims=True)


def log_softmax(x: Any, /, axis: Any = -1) -> Tensor:
    """`log(softmax(x))`, accurate where the softmax underflows."""
    shifted = _shifted("log_softmax", x, axis)
    return shifted - log(reductions.sum(exp(shifted), axis, keepdims=True))


@deferrable
def sparse_softmax_cross_entropy(logits: Any, labels: Any) -> Tensor:
    """For each row of `logits`, minus the log-probability of the class that `labels` gives."""
    name = "sparse_softmax_cross_entropy"
    logits, labels = to_tensor(logits), to_tensor(labels)
    dims = logits.spec.dims
    if not dims or labels.spec.dims != dims[:-1]:
        raise ShapeError(
            f"{name}: logits of shape {dims} need labels of shape {dims[:-1]}, got {labels.shape}"
        )
    labels = checked_index(name, labels, dims[-1], negative=False)
    return -take_along_axis(log_softmax(logits), labels[..., None])[..., 0]


def _shifted(name: str, x: Any, axis: Any) -> Tensor:
    (tensor,) = promote(name, x, inexact=True)
    return tensor - stop_gradient_op(reductions.max(tensor, axis, keepdims=True))
