"""Cross-entropies. Each takes `(logits, labels)`, and averages nothing unless it is asked to."""

import math
from typing import Any

import numpy as np

from unified_api.core import Axes, Data, Tensor, current, dtypes
from unified_api.errors import ArgumentError, DTypeError, ShapeError
from unified_api.ops import reductions
from unified_api.ops.elementwise import equal, where
from unified_api.ops.indexing.declarations import gather_op
from unified_api.ops.indexing.reads import checked_index
from unified_api.ops.markers import require
from unified_api.ops.nn.activations import log_softmax, real_floats, softplus
from unified_api.ops.partial.deferred import deferrable
from unified_api.ops.reductions import widened
from unified_api.ops.shapes import as_axes, as_int
from unified_api.ops.tensor.conversion import cast, to_tensor


@deferrable
def sparse_softmax_cross_entropy(
    logits: Data,
    labels: Data,
    *,
    ignore_index: int | None = None,
    label_smoothing: Data = 0.0,
    reduction: str = "none",
) -> Tensor:
    """For each row of `logits`, minus the log-probability of the class that `labels` gives.

    A row whose label is `ignore_index` gives 0. `label_smoothing` spreads that share of each label
    over all classes. `reduction` may be "sum", or "mean" over the rows that are not ignored.

    >>> ua.nn.sparse_softmax_cross_entropy(np.zeros((1, 2)), np.array([1]))
    Tensor([0.69314718], dtype=float64)
    """
    name = "sparse_softmax_cross_entropy"
    (logits,) = real_floats(name, logits)
    labels = to_tensor(labels)
    dims = logits.spec.dims
    if not dims or labels.spec.dims != dims[:-1]:
        raise ShapeError(
            f"{name}: logits of shape {dims} need labels of shape {dims[:-1]}, got {labels.shape}"
        )
    if reduction not in ("none", "mean", "sum"):
        raise ArgumentError(f'{name}: reduction is "none", "mean" or "sum", not {reduction!r}')
    counted = None
    if ignore_index is not None and labels.dtype in dtypes.INTEGRAL:
        counted = cast(labels, dtypes.int64) != as_int(name, "ignore_index", ignore_index)
        labels, logits = where(counted, labels, 0), where(counted[..., None], logits, 0)
    labels = checked_index(name, labels, dims[-1], negative=False)
    rows = map(current().constant, np.indices(dims[:-1], np.int64, sparse=True))
    logs = log_softmax(logits)
    loss = -gather_op(logs, *rows, labels)
    if (share := _smoothing(name, label_smoothing, loss)) is not None:
        loss = _weighted(loss, 1 - share) + _weighted(-reductions.mean(logs, -1), share)
    loss = loss if counted is None else where(counted, loss, 0)
    if reduction == "none":
        return loss
    total = reductions.sum(widened(loss))
    count = loss.size if counted is None else reductions.sum(counted)
    return cast(total / count if reduction == "mean" else total, loss.dtype)


def _smoothing(name: str, share: Any, like: Tensor) -> Tensor | None:
    if type(share) in (int, float) and share == 0:
        return None
    weight = cast(share, like.dtype)
    require((weight >= 0) & (weight <= 1), ArgumentError, f"{name}: label_smoothing is from 0 to 1")
    return weight


@deferrable
def softmax_cross_entropy(
    logits: Data, labels: Data, axis: Axes = -1, *, label_smoothing: Data = 0.0
) -> Tensor:
    """`-sum(labels * log_softmax(logits))` along the axis, for labels that are probabilities.

    A class with label 0 adds nothing, even if its logit is `-inf`.
    """
    given = to_tensor(labels)
    if given.dtype in dtypes.INTEGRAL and not given.spec.rank:  # it would weigh every class
        raise DTypeError(
            "softmax_cross_entropy: its labels are probabilities, and it got one integer; "
            "use sparse_softmax_cross_entropy for the index of a class"
        )
    logits, labels, dtype = _paired("softmax_cross_entropy", logits, labels)
    if (share := _smoothing("softmax_cross_entropy", label_smoothing, logits)) is not None:
        axes = as_axes("softmax_cross_entropy", axis, logits.spec.rank)
        labels = labels * (1 - share) + share / math.prod([logits.shape[i] for i in axes])
    return cast(reductions.sum(_weighted(-log_softmax(logits, axis), labels), axis), dtype)


@deferrable
def sigmoid_cross_entropy(logits: Data, labels: Data) -> Tensor:
    """The binary cross-entropy of each logit, for labels from 0 to 1."""
    logits, labels, dtype = _paired("sigmoid_cross_entropy", logits, labels)
    loss = _weighted(softplus(-logits), labels) + _weighted(softplus(logits), 1 - labels)
    return cast(loss, dtype)


def _paired(name: str, logits: Any, labels: Any) -> tuple[Tensor, Tensor, dtypes.DType]:
    """Both in a dtype that is wide enough to work in, and the dtype of the loss."""
    logits, labels = real_floats(name, logits, labels)
    # Labels of shape (n,) against logits of shape (n, 1) would broadcast to a wrong loss.
    if labels.spec.dims not in (logits.spec.dims, ()):
        raise ShapeError(
            f"{name}: logits of shape {logits.shape} need labels of that shape, got "
            f"{labels.shape}; reshape them, or use sparse_softmax_cross_entropy for class indices"
        )
    return widened(logits), widened(labels), logits.dtype


def _weighted(surprise: Tensor, weight: Tensor) -> Tensor:
    """The product, in which an impossible outcome that has no weight counts as 0."""
    return weight * where(equal(surprise, np.inf) & equal(weight, 0), 0, surprise)
