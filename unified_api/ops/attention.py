"""Attention, and the rotary embedding of positions."""

import contextlib
import functools
import math
from typing import Any

import numpy as np

from unified_api.core import Data, Tensor, dtypes
from unified_api.core.spec import broadcast_shape
from unified_api.errors import ArgumentError, DTypeError, ShapeError
from unified_api.ops import reductions
from unified_api.ops.activations import real_floats, softmax
from unified_api.ops.conversion import cast, to_tensor
from unified_api.ops.creation import arange
from unified_api.ops.deferred import deferrable
from unified_api.ops.elementwise import cos, logical_and, not_equal, sin, where
from unified_api.ops.layers import check_broadcasts
from unified_api.ops.manipulation import broadcast_to, concat, reshape, stack
from unified_api.ops.products import matmul, matmul_op
from unified_api.ops.reductions import widened
from unified_api.ops.shapes import partial_sizes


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
    enable_gqa: bool = False,
) -> Tensor:
    """Scaled dot-product attention: `softmax(query @ key.mT * scale + bias) @ value`.

    The shapes are `(..., queries, depth)`, `(..., keys, depth)` and `(..., keys, features)`. The
    leading axes, such as batch and heads, broadcast. `scale` defaults to `1 / sqrt(depth)`.

    The boolean `mask` is true where a query may see a key. It and `bias` broadcast to
    `(..., queries, keys)`. With `causal`, query `i` sees keys up to `i` only. A query that may see
    no key gives zeros. With `enable_gqa`, the third axis from the end counts heads, and each head
    of the keys and values serves a run of the queries' heads.

    >>> x = np.array([[1.0], [3.0]])
    >>> ua.nn.attention(0 * x, x, x, causal=True)
    Tensor([[1.],
            [2.]], dtype=float64)
    """
    tensors = real_floats("attention", query, key, value)
    q, k, v = map(widened, tensors)
    count = _heads_in_a_group(q.spec.dims, k.spec.dims) if enable_gqa else 1
    queries = q.spec.dims[-2:-1]
    if count > 1:  # a group's queries are more rows for its one head
        q = reshape(q, (*q.shape[:-3], k.shape[-3], count * q.shape[-2], q.shape[-1]))
    grouped = _scores_shape(q.spec.dims, k.spec.dims, v.spec.dims)
    shape = (*grouped[:-3], grouped[-3] * count, *queries, grouped[-1]) if count > 1 else grouped
    scale = 1 / math.sqrt(q.shape[-1] or 1) if scale is None else scale
    q = broadcast_to(cast(q * scale, q.dtype), (*grouped[:-1], q.shape[-1]))
    scores = reshape(matmul_op(q, k, flip_a=False, flip_b=True), shape)
    if mask is not None:
        mask = to_tensor(mask)
        if mask.dtype is not dtypes.bool:
            raise DTypeError(
                f"attention: the mask must be bool, got {mask.dtype}; pass `mask != 0`, or give "
                "numbers to add to the scores as `bias`"
            )
        check_broadcasts("attention", "mask", mask, shape)
    if bias is not None:
        (bias,) = real_floats("attention", bias)
        check_broadcasts("attention", "bias", bias, shape)
    weights, sees_any = attention_weights(scores, mask, causal, bias)
    mixed = reshape(matmul(reshape(weights, grouped), v), (*shape[:-1], v.shape[-1]))
    return cast(mixed if sees_any is None else where(sees_any, mixed, 0), tensors[0].dtype)


def _heads_in_a_group(q: tuple[int, ...], k: tuple[int, ...]) -> int:
    if min(len(q), len(k)) < 3 or not 0 < k[-3] <= q[-3] or q[-3] % k[-3]:
        raise ShapeError(
            "attention: with enable_gqa, the heads of the query, third from the end, must be a "
            f"multiple of the key's; got shapes {q} and {k}"
        )
    return q[-3] // k[-3]


def attention_weights(
    scores: Tensor, mask: Tensor | None, causal: bool, bias: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The softmax over the keys that may be seen and, unless that is all, which queries see any."""
    allowed = []
    if causal:
        queries, keys = partial_sizes(scores)[-2:]
        allowed.append(arange(queries)[:, None] >= arange(keys))
    if mask is not None:
        allowed.append(mask)
    if bias is not None:
        bias = cast(bias, scores.dtype)
        scores = scores + bias
        allowed.append(not_equal(bias, -np.inf))
    if not allowed:
        return softmax(scores), None

    seen = functools.reduce(logical_and, allowed)
    sees_any = reductions.any(seen, -1, keepdims=True) if seen.ndim else seen
    # A row of -inf would make NaN, so a query that sees nothing gets finite scores, then zeros.
    hidden = cast(where(sees_any, -np.inf, 0.0), scores.dtype)
    return softmax(where(seen, scores, hidden)), sees_any


def _scores_shape(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...]) -> tuple[Any, ...]:
    if min(map(len, (q, k, v))) >= 2 and q[-1] == k[-1] and k[-2] == v[-2]:
        with contextlib.suppress(ShapeError):
            return (*(broadcast_shape(q[:-2], k[:-2], v[:-2]) or ()), q[-2], k[-2])
    raise ShapeError(
        "attention: query, key and value need shapes (..., queries, depth), (..., keys, depth) "
        f"and (..., keys, features), with leading axes that broadcast; got {q}, {k} and {v}"
    )


@deferrable
def rotary_embedding(
    x: Data, /, positions: Data | None = None, *, base: float = 10000.0, interleaved: bool = False
) -> Tensor:
    """Turn pairs of features of `x`, of shape `(..., time, depth)`, by angles that grow with time.

    Pair `i` turns by `position * base ** (-2 * i / depth)`. It is the features `i` and
    `i + depth // 2`, as in Hugging Face's Llama, or with `interleaved`, `2 * i` and `2 * i + 1`.
    `positions` count from 0 by default, and broadcast to `(..., time)`.

    >>> ua.round(ua.nn.rotary_embedding(np.array([[1.0, 0.0]]), np.array([np.pi / 2])))
    Tensor([[0., 1.]], dtype=float64)
    """
    (x,) = real_floats("rotary_embedding", x)
    if x.spec.rank < 2 or x.spec.dims[-1] % 2:
        raise ShapeError(f"rotary_embedding: x needs shape (..., time, even depth), got {x.shape}")
    if not base > 0:
        raise ArgumentError(f"rotary_embedding: base must be positive, got {base!r}")
    wide, half = widened(x), x.shape[-1] // 2
    times = arange(x.shape[-2]) if positions is None else to_tensor(positions)
    check_broadcasts("rotary_embedding", "positions", times, x.shape[:-1])
    frequencies = float(base) ** (np.arange(half) / -(half or 1))
    # In float32, the angle at position 100,000 would be off by a hundredth.
    angles = cast(times, dtypes.float64)[..., None] * frequencies
    c, s = cast(cos(angles), wide.dtype), cast(sin(angles), wide.dtype)
    if interleaved:
        a, b = wide[..., ::2], wide[..., 1::2]
    else:
        a, b = wide[..., :half], wide[..., half:]
    turned = [a * c - b * s, a * s + b * c]
    return cast(reshape(stack(turned, -1), x.shape) if interleaved else concat(turned, -1), x.dtype)
