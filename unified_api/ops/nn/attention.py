"""Attention, and the rotary embedding of positions."""

import contextlib
import functools
import math
from typing import Any, Literal, TypeAlias

import numpy as np

from unified_api.core import Data, Ints, Op, Tensor, Tensors, TensorSpec, dtypes
from unified_api.core.spec import broadcast_shape, broadcasts_to
from unified_api.errors import ArgumentError, DTypeError, ShapeError
from unified_api.ops import reductions
from unified_api.ops.creation import arange
from unified_api.ops.elementwise import cos, isfinite, logical_and, not_equal, sin, where, where_op
from unified_api.ops.inference import demand, typed
from unified_api.ops.manipulation import broadcast_to, concat, reshape, stack
from unified_api.ops.markers import require, stop_gradient_op
from unified_api.ops.nn.activations import real_floats, softmax
from unified_api.ops.nn.layer_functions import check_broadcasts
from unified_api.ops.partial.deferred import deferrable
from unified_api.ops.products import matmul, matmul_op
from unified_api.ops.reductions import widened
from unified_api.ops.tensor.conversion import cast, to_tensor

Causal: TypeAlias = bool | Literal["first", "last"]


def _infer_non_finite(seen: TensorSpec, *floats: TensorSpec) -> list[TensorSpec]:
    demand(len(floats) in (3, 4), "it takes a mask, queries, keys, values, and perhaps a bias")
    typed(seen, among=dtypes.BOOLEAN)
    typed(*floats, among=dtypes.FLOATING)
    q, k, v, *bias = (x.dims for x in floats)
    scores = _scores_shape(q, k, v)
    for shape in (seen.dims, *bias):
        fits = shape[-2:] == scores[-2:] and broadcasts_to(shape, scores)
        demand(fits, f"the shape {shape} does not fit scores of shape {scores}")
    rows = scores[:-1]
    return [seen.with_shape((*rows, 1)), floats[0].with_shape((*rows, v[-1]))]


def _infer_where_spoiled(*specs: TensorSpec) -> TensorSpec:
    demand(len(specs) == 3, "it takes a mask and two tensors")
    typed(*specs[1:], among=dtypes.FLOATING)
    return where_op.output_specs(specs, {})[0]


# Which queries meet NaN or an infinity, and their results. tracing/nested/ has its definition.
non_finite_attention_op = Op("non_finite_attention", _infer_non_finite, multiple=True)
# `where`, for results that came from NaN or an infinity, so that a gradient through them is NaN.
where_spoiled_op = Op("where_spoiled", _infer_where_spoiled, definition=where, elementwise=True)


def attention(
    query: Data,
    key: Data,
    value: Data,
    mask: Data | None = None,
    *,
    causal: Causal = False,
    bias: Data | None = None,
    scale: Data | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Scaled dot-product attention: `softmax(query @ key.mT * scale + bias) @ value`.

    The shapes are `(..., queries, depth)`, `(..., keys, depth)` and `(..., keys, features)`. The
    leading axes, such as batch and heads, broadcast. `scale` defaults to `1 / sqrt(depth)`. With
    `enable_gqa`, the third axis from the end counts heads, and each head of the keys and values
    serves a run of the queries' heads.

    The boolean `mask` is true where a query may see a key, and a `bias` of `-inf` hides a key too.
    Both broadcast to `(..., queries, keys)`. What is hidden does not matter, even if it is NaN. A
    query that may see no key gives zeros.

    With `causal`, a query sees no later key. `"last"` lines the last query up with the last key,
    as a cache of earlier keys needs. `"first"` lines up the first ones, as PyTorch's `is_causal`
    does. `True` raises unless there are as many queries as keys.

    >>> x = np.array([[1.0], [3.0]])
    >>> ua.nn.attention(0 * x, x, x, causal=True)
    Tensor([[1.],
            [2.]], dtype=float64)
    >>> ua.nn.attention(0 * x[1:], x, x, causal="last")
    Tensor([[2.]], dtype=float64)
    """
    ends = aligned_ends("attention", "causal", causal)
    options: dict[str, Any] = {"causal": True, "ends": ends} if ends else {}
    return _attend(
        query, key, value, mask, bias=bias, scale=scale, enable_gqa=enable_gqa, **options
    )


def _attend(
    query: Data,
    key: Data,
    value: Data,
    mask: Data | None = None,
    *,
    causal: bool = False,
    bias: Data | None = None,
    scale: Data | None = None,
    enable_gqa: bool = False,
    ends: str = "first",
) -> Tensor:
    """`attention` as a saved graph calls it. A call that names no `ends` means the first ones."""
    tensors = real_floats("attention", query, key, value)
    q, k, v = map(widened, tensors)
    count = _heads_in_a_group(q.spec.dims, k.spec.dims) if enable_gqa else 1
    queries = q.spec.dims[-2:-1]
    if count > 1:  # a group's queries are more rows for its one head
        q = reshape(q, (*q.shape[:-3], k.shape[-3], count * q.shape[-2], q.shape[-1]))
    grouped = _scores_shape(q.spec.dims, k.spec.dims, v.spec.dims)
    shape = (*grouped[:-3], grouped[-3] * count, *queries, grouped[-1]) if count > 1 else grouped
    masks = [causal_mask("attention", "causal", ends, *shape[-2:])] if causal else []
    if mask is not None:
        masks.append(_checked_mask(mask, shape))
    if bias is not None:
        bias = cast(real_floats("attention", bias)[0], q.dtype)
        check_broadcasts("attention", "bias", bias, shape)
    seen = visible_keys(masks, bias)
    scale = 1 / math.sqrt(q.shape[-1] or 1) if scale is None else scale
    q = broadcast_to(cast(q * scale, q.dtype), (*grouped[:-1], q.shape[-1]))
    spoiled: Tensors = ()
    if seen is not None:
        (q, k, v), spoiled = _without_hidden((q, k, v), seen, bias, count, shape)
    scores = reshape(matmul_op(q, k, flip_a=False, flip_b=True), shape)
    weights, sees_any = attention_weights(scores, seen, bias)
    mixed = matmul(reshape(weights, grouped), v)
    mixed = where_spoiled_op(*spoiled, mixed) if spoiled else mixed
    mixed = reshape(mixed, (*shape[:-1], v.shape[-1]))
    return cast(mixed if sees_any is None else where(sees_any, mixed, 0), tensors[0].dtype)


_attend.__name__ = "attention"  # by which saved graphs know it
_attend = deferrable(_attend)


def _heads_in_a_group(q: tuple[int, ...], k: tuple[int, ...]) -> int:
    if min(len(q), len(k)) < 3 or not 0 < k[-3] <= q[-3] or q[-3] % k[-3]:
        raise ShapeError(
            "attention: with enable_gqa, the heads of the query, third from the end, must be a "
            f"multiple of the key's; got shapes {q} and {k}"
        )
    return q[-3] // k[-3]


def _checked_mask(given: Data, shape: Ints) -> Tensor:
    mask = to_tensor(given)
    if mask.dtype is not dtypes.bool:
        raise DTypeError(
            f"attention: the mask must be bool, got {mask.dtype}; pass `mask != 0`, or give "
            "numbers to add to the scores as `bias`"
        )
    check_broadcasts("attention", "mask", mask, shape)
    return mask


def _without_hidden(
    operands: Tensors, seen: Tensor, bias: Tensor | None, count: int, shape: Ints
) -> tuple[Tensors, Tensors]:
    """Operands that are safe to multiply, since a weight of 0 does not cancel NaN or infinity.

    A key that one query sees may be hidden from another. So all that is not finite is left out of
    the products, and the queries that do see it are returned too, with their true results.
    """
    q, k, v = operands
    has_one_query = shape[-2] == 1 and (count == 1 or seen.shape[-3:-2] in ((), (1,)))
    rows = _by_group(seen, 1 if has_one_query else count, shape)
    is_used = reductions.any(rows, -2)[..., None]
    if has_one_query:  # as in decoding, which is bound by the passes over the cache
        q = where(reductions.any(rows, -1, keepdims=True), q, 0)
        return (q, where(is_used, k, 0), where(is_used, v, 0)), ()
    floats = operands if bias is None else (*operands, _by_group(bias, count, shape))
    spoiled = non_finite_attention_op.apply(rows, *map(stop_gradient_op, floats))
    k, v = (where(is_used & isfinite(x), x, 0) for x in (k, v))
    return (where(isfinite(q), q, 0), k, v), spoiled


def _by_group(x: Tensor, count: int, shape: Ints) -> Tensor:
    """A mask or bias for scores of that shape, with each `count` heads' rows under one head."""
    if count == 1:
        return broadcast_to(x, (*x.shape[:-2], *shape[-2:]))
    queries, keys = shape[-2:]
    batch = x.shape[:-3]
    heads = max([count, *x.shape[-3:-2]])
    by_head = broadcast_to(x, (*batch, heads, queries, keys))
    return reshape(by_head, (*batch, heads // count, count * queries, keys))


def aligned_ends(name: str, argument: str, causal: Causal) -> str | None:
    """Which ends of the queries and keys line up: "first", "last", "both", or none for no mask."""
    if not isinstance(causal, str):
        return "both" if causal else None
    if causal not in ("first", "last"):
        raise ArgumentError(f'{name}: {argument} is True, False, "first" or "last", not {causal!r}')
    return causal


def causal_mask(
    name: str, argument: str, ends: str, queries: int | Tensor, keys: int | Tensor
) -> Tensor:
    """Which keys are not later than each query. A size is a tensor if a trace does not know it."""
    if ends == "both":
        message = (
            f"{name}: {argument}=True needs as many queries as keys; pass "
            f'{argument}="last" if the queries are the last positions, as with a cache of keys, '
            f'or {argument}="first" if they are the first, as in PyTorch'
        )
        if isinstance(same := queries == keys, Tensor):
            require(same, ShapeError, message)
        elif not same:
            raise ShapeError(f"{message} (got {queries} and {keys})")
    positions = arange(queries) + (keys - queries) if ends == "last" else arange(queries)
    return positions[:, None] >= arange(keys)


def visible_keys(masks: list[Tensor], bias: Tensor | None) -> Tensor | None:
    """Where every mask is true and the bias is not `-inf`, or `None` if nothing hides a key."""
    masks = masks if bias is None else [*masks, not_equal(bias, -np.inf)]
    return functools.reduce(logical_and, masks) if masks else None


def attention_weights(
    scores: Tensor, seen: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The softmax over the keys that may be seen and, unless that is all, which queries see any."""
    if seen is None:
        return softmax(scores), None
    sees_any = reductions.any(seen, -1, keepdims=True) if seen.ndim else seen
    # A row of -inf would make NaN, so a query that sees nothing gets finite scores, then zeros.
    hidden = cast(where(sees_any, -np.inf, 0.0), scores.dtype)
    return softmax(where(seen, scores if bias is None else scores + bias, hidden)), sees_any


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
