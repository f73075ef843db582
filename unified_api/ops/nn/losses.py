"""Cross-entropy losses. Each takes logits and labels, and averages nothing unless it is asked to.

They work with logarithms of probabilities throughout, so they stay accurate where a probability
would round to 0 or 1.
"""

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
    """Return the negative log-probability that each row of logits gives to its labelled class.

    This is PyTorch's `cross_entropy` for class indices, with three differences: the classes are on
    the last axis, the default is not to average, and no label is ignored by default, not even -100.

    Args:
        logits: Unnormalized log-probabilities, of shape `(..., classes)`.
        labels: The class of each row, as integers from 0 to `classes - 1`, of shape `(...)`.
        ignore_index: A label that marks the rows to leave out, such as padding. Their loss and
            gradient are 0, whatever their logits are.
        label_smoothing: The share of each label, from 0 to 1, to spread evenly over all classes.
        reduction: "none" for the loss of each row, "sum" for their total, or "mean" for their mean
            over the rows that are not ignored, which is NaN if there are no such rows.

    Returns:
        A tensor with the shape of `labels`, or a scalar for "sum" and "mean".

    Raises:
        ShapeError: The shape of `labels` is not that of `logits` without its last axis.
        IndexingError: The labels are not integers, or a label is out of range and not ignored. A
            graph checks the range when it runs.
        ArgumentError: `reduction` is unknown, or `label_smoothing` is not from 0 to 1.
        DTypeError: `logits` is complex.

    Example:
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
        raise ArgumentError(f'{name}: reduction must be "none", "mean" or "sum", got {reduction!r}')

    is_counted = None
    if ignore_index is not None and labels.dtype in dtypes.INTEGRAL:  # other labels raise below
        is_counted = cast(labels, dtypes.int64) != as_int(name, "ignore_index", ignore_index)
        # An ignored row gets a valid label and finite logits, so it can neither raise nor make NaN.
        labels = where(is_counted, labels, 0)
        logits = where(is_counted[..., None], logits, 0)
    labels = checked_index(name, labels, dims[-1], negative=False)

    log_probabilities = log_softmax(logits)
    row_indices = map(current().constant, np.indices(dims[:-1], np.int64, sparse=True))
    loss = -gather_op(log_probabilities, *row_indices, labels)
    smoothing = _checked_smoothing(name, label_smoothing, loss.dtype)
    if smoothing is not None:
        labelled_part = _weighted(loss, 1 - smoothing)
        uniform_part = _weighted(-reductions.mean(log_probabilities, -1), smoothing)
        loss = labelled_part + uniform_part
    if is_counted is not None:
        loss = where(is_counted, loss, 0)

    if reduction == "none":
        return loss
    total = reductions.sum(widened(loss))
    count = loss.size if is_counted is None else reductions.sum(is_counted)
    return cast(total / count if reduction == "mean" else total, loss.dtype)


@deferrable
def softmax_cross_entropy(
    logits: Data, labels: Data, axis: Axes = -1, *, label_smoothing: Data = 0.0
) -> Tensor:
    """Return `-sum(labels * log_softmax(logits))` along an axis, for labels that are probabilities.

    A class whose label is 0 adds nothing, even if its logit is `-inf`. Unlike PyTorch's
    `cross_entropy`, this does not average over the batch, and the classes are last by default. For
    labels that are class indices, use `sparse_softmax_cross_entropy`.

    Args:
        logits: Unnormalized log-probabilities.
        labels: The target probability of each class, with the shape of `logits`, or one float for
            every class. They are not checked to sum to 1.
        axis: The axis or axes of the classes, or `None` for all.
        label_smoothing: The share of the labels, from 0 to 1, to spread evenly over all classes.

    Returns:
        A tensor with the shape of `logits`, less the axes of the classes.

    Raises:
        ShapeError: The shapes differ, even if they would broadcast, or an axis is out of range.
        DTypeError: `labels` is a single integer, which looks like a class index, or an operand is
            complex.
        ArgumentError: `label_smoothing` is not from 0 to 1.

    Example:
        >>> ua.nn.softmax_cross_entropy(np.array([0.0, 0.0, -np.inf]), np.array([0.5, 0.5, 0.0]))
        Tensor(0.69314718, dtype=float64)
    """
    name = "softmax_cross_entropy"
    given_labels = to_tensor(labels)
    if given_labels.dtype in dtypes.INTEGRAL and given_labels.spec.rank == 0:
        raise DTypeError(
            f"{name}: its labels are probabilities, and it got one integer; "
            "use sparse_softmax_cross_entropy for the index of a class"
        )
    logits, labels, result_dtype = _matching_operands(name, logits, labels)
    smoothing = _checked_smoothing(name, label_smoothing, logits.dtype)
    if smoothing is not None:
        class_count = math.prod([logits.shape[i] for i in as_axes(name, axis, logits.spec.rank)])
        labels = labels * (1 - smoothing) + smoothing / class_count
    terms = _weighted(-log_softmax(logits, axis), labels)
    return cast(reductions.sum(terms, axis), result_dtype)


@deferrable
def sigmoid_cross_entropy(logits: Data, labels: Data) -> Tensor:
    """Return the binary cross-entropy of each logit, accurately for logits of any size.

    That is `-labels * log(p) - (1 - labels) * log(1 - p)`, where `p` is `sigmoid(logits)`. It is
    PyTorch's `binary_cross_entropy_with_logits` with `reduction="none"`.

    Args:
        logits: The log-odds of the positive class, in any shape.
        labels: The target probability of the positive class, as numbers or booleans with the shape
            of `logits`, or as one number for all. They are not checked to be from 0 to 1.

    Returns:
        A tensor with the shape of `logits`.

    Raises:
        ShapeError: The shapes differ, even if they would broadcast.
        DTypeError: An operand is complex.
    """
    logits, labels, result_dtype = _matching_operands("sigmoid_cross_entropy", logits, labels)
    loss = _weighted(softplus(-logits), labels) + _weighted(softplus(logits), 1 - labels)
    return cast(loss, result_dtype)


def _checked_smoothing(name: str, label_smoothing: Any, dtype: dtypes.DType) -> Tensor | None:
    """Return `label_smoothing` as a checked tensor, or `None` if it is the Python number 0."""
    if type(label_smoothing) in (int, float) and label_smoothing == 0:
        return None
    share = cast(label_smoothing, dtype)
    message = f"{name}: label_smoothing must be from 0 to 1"
    require((share >= 0) & (share <= 1), ArgumentError, message)
    return share


def _matching_operands(name: str, logits: Any, labels: Any) -> tuple[Tensor, Tensor, dtypes.DType]:
    """Return the logits and the labels in at least float32, and the dtype that the loss needs."""
    logits, labels = real_floats(name, logits, labels)
    # Labels of shape (n,) against logits of shape (n, 1) would broadcast to a wrong loss.
    if labels.spec.dims not in (logits.spec.dims, ()):
        raise ShapeError(
            f"{name}: logits of shape {logits.shape} need labels of that shape, got "
            f"{labels.shape}; reshape them, or use sparse_softmax_cross_entropy for class indices"
        )
    return widened(logits), widened(labels), logits.dtype


def _weighted(loss: Tensor, weight: Tensor) -> Tensor:
    """Return `weight * loss`, in which an infinite loss with a weight of 0 gives 0 and not NaN."""
    return weight * where(equal(loss, np.inf) & equal(weight, 0), 0, loss)
