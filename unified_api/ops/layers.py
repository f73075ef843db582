"""The stateless parts of common layers, composed of other ops."""

import contextlib
import functools
import math
from typing import Any

import numpy as np

from unified_api.core import Axes, Data, DTypeLike, Size, Tensor, dtypes
from unified_api.core.spec import broadcast_shape, broadcasts_to
from unified_api.errors import ArgumentError, DTypeError, ShapeError
from unified_api.ops import reductions
from unified_api.ops.activations import real_floats, softmax
from unified_api.ops.conversion import cast, promote, to_tensor
from unified_api.ops.creation import arange
from unified_api.ops.deferred import deferrable
from unified_api.ops.elementwise import equal, logical_and, not_equal, sqrt, square, where
from unified_api.ops.indexing import checked_index
from unified_api.ops.manipulation import broadcast_to, expand_dims, reshape
from unified_api.ops.products import matmul, matmul_op
from unified_api.ops.reductions import widened
from unified_api.ops.shapes import as_axes, as_axis, as_int


@deferrable
def bias_add(x: Data, bias: Data, /) -> Tensor:
    """`x + bias`, for a vector `bias` as long as the last axis of `x`."""
    x, bias = promote("bias_add", x, bias)
    if bias.spec.rank != 1 or x.spec.dims[-1:] != bias.spec.dims:
        raise ShapeError(
            f"bias_add: the bias must be a vector as long as the last axis of {x.shape}, "
            f"got shape {bias.shape}"
        )
    return x + bias


@deferrable
def one_hot(
    indices: Data, /, num_classes: Size, *, dtype: DTypeLike = None, axis: int = -1
) -> Tensor:
    """A new axis with 1 at each index and 0 elsewhere, float64 by default.

    An index outside `range(num_classes)` raises.

    >>> ua.nn.one_hot(np.array([2, 0]), 3, dtype=ua.int32)
    Tensor([[0, 0, 1],
            [1, 0, 0]], dtype=int32)
    """
    count = as_int("one_hot", "num_classes", num_classes)
    if count < 0:
        raise ArgumentError(f"one_hot: num_classes cannot be negative, got {count}")
    index = checked_index("one_hot", indices, count, negative=False)
    rank = index.spec.rank + 1
    axis = as_axis("one_hot", axis, rank)
    classes = reshape(arange(count), [count if i == axis else 1 for i in range(rank)])
    hot = equal(expand_dims(index, axis), classes)
    return cast(hot, dtypes.float64 if dtype is None else dtypes.as_dtype(dtype))


@deferrable
def layer_norm(
    x: Data,
    /,
    scale: Data | None = None,
    bias: Data | None = None,
    *,
    axis: Axes = -1,
    epsilon: Data = 1e-5,
) -> Tensor:
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, with statistics over the axes.

    `scale` and `bias` broadcast to the shape of `x`. Half precision is normalized in float32.
    """
    tensor = real_floats("layer_norm", x, *[p for p in (scale, bias) if p is not None])[0]
    axes = as_axes("layer_norm", axis, tensor.spec.rank)
    for what, parameter in (("scale", scale), ("bias", bias)):
        if parameter is not None:
            _check_fits("layer_norm", what, to_tensor(parameter), tensor.spec.dims)
    wide = widened(tensor)
    centered = wide - reductions.mean(wide, axes, keepdims=True)
    variance = reductions.mean(square(centered), axes, keepdims=True) + epsilon
    # A product has a cheaper gradient than a quotient, and the factor is small. If the variance
    # overflows it is NaN, where `1 / sqrt(variance)` would pass for a result of 0.
    y = centered * (sqrt(variance) / variance)
    y = y if scale is None else y * scale
    return cast(y if bias is None else y + bias, tensor.dtype)


@deferrable
def attention(
    query: Data,
    key: Data,
    value: Data,
    mask: Data | None = None,
    *,
    causal: bool = False,
    bias: Data | None = None,
    scale: Data | None = None,
) -> Tensor:
    """Scaled dot-product attention: `softmax(query @ key.mT * scale + bias) @ value`.

    The shapes are `(..., queries, depth)`, `(..., keys, depth)` and `(..., keys, features)`. The
    leading axes, such as batch and heads, broadcast. `scale` defaults to `1 / sqrt(depth)`.

    The boolean `mask` is true where a query may see a key. It and `bias` broadcast to
    `(..., queries, keys)`. With `causal`, query `i` sees keys up to `i` only. A query that may see
    no key gives zeros.

    >>> x = np.array([[1.0], [3.0]])
    >>> ua.nn.attention(0 * x, x, x, causal=True)
    Tensor([[1.],
            [2.]], dtype=float64)
    """
    tensors = real_floats("attention", query, key, value)
    q, k, v = map(widened, tensors)
    shape = _scores_shape(q.spec.dims, k.spec.dims, v.spec.dims)
    scale = 1 / math.sqrt(q.shape[-1] or 1) if scale is None else scale
    q = broadcast_to(cast(q * scale, q.dtype), (*shape[:-1], q.shape[-1]))
    scores = matmul_op(q, k, flip_a=False, flip_b=True)

    allowed = [arange(shape[-2])[:, None] >= arange(shape[-1])] if causal else []
    if mask is not None:
        allowed.append(mask := to_tensor(mask))
        if mask.dtype is not dtypes.bool:
            raise DTypeError(
                f"attention: the mask must be bool, got {mask.dtype}; pass `mask != 0`, or give "
                "numbers to add to the scores as `bias`"
            )
        _check_fits("attention", "mask", mask, shape)
    if bias is not None:
        bias = cast(real_floats("attention", bias)[0], q.dtype)
        _check_fits("attention", "bias", bias, shape)
        scores = scores + bias
        allowed.append(not_equal(bias, -np.inf))
    if not allowed:
        return cast(matmul(softmax(scores), v), tensors[0].dtype)

    seen = functools.reduce(logical_and, allowed)
    sees_any = reductions.any(seen, -1, keepdims=True) if seen.ndim else seen
    # A row of -inf would make NaN, so a query that sees nothing gets finite scores, then zeros.
    hidden = cast(where(sees_any, -np.inf, 0.0), q.dtype)
    mixed = matmul(softmax(where(seen, scores, hidden)), v)
    return cast(where(sees_any, mixed, 0), tensors[0].dtype)


def _scores_shape(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...]) -> tuple[Any, ...]:
    if min(map(len, (q, k, v))) >= 2 and q[-1] == k[-1] and k[-2] == v[-2]:
        with contextlib.suppress(ShapeError):
            return (*(broadcast_shape(q[:-2], k[:-2], v[:-2]) or ()), q[-2], k[-2])
    raise ShapeError(
        "attention: query, key and value need shapes (..., queries, depth), (..., keys, depth) "
        f"and (..., keys, features), with leading axes that broadcast; got {q}, {k} and {v}"
    )


def _check_fits(name: str, what: str, x: Tensor, shape: tuple[int, ...]) -> None:
    dims = x.spec.dims
    if not broadcasts_to(dims, shape):
        raise ShapeError(f"{name}: the {what} must broadcast to shape {shape}, got {dims}")
