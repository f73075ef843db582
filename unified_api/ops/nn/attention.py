"""Scaled dot-product attention, and the rotary embedding of positions.

Attention is two matrix products with a softmax between them. The other steps here are for
grouped-query attention and for masks.

In grouped-query attention, several query heads share one head of keys and values. The queries of
such a *group* are stacked as more rows of one head, so the keys and values are never copied.

A key that is hidden from a query must not affect it, but a weight of 0 does not cancel NaN or
infinity. So under a mask, the entries that are not finite are replaced by 0 before the products.
A query that does see such an entry is called *spoiled*. Its true result is computed separately, on
a slow path that runs only when it is needed, and is put in place at the end.
"""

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


def _infer_non_finite_attention(visible: TensorSpec, *floats: TensorSpec) -> list[TensorSpec]:
    demand(len(floats) in (3, 4), "it takes a mask, queries, keys, values, and perhaps a bias")
    typed(visible, among=dtypes.BOOLEAN)
    typed(*floats, among=dtypes.FLOATING)
    query, key, value, *optional_bias = floats
    scores_shape = _scores_shape(query.dims, key.dims, value.dims)
    for spec in (visible, *optional_bias):
        fits = spec.dims[-2:] == scores_shape[-2:] and broadcasts_to(spec.dims, scores_shape)
        demand(fits, f"the shape {spec.dims} does not fit scores of shape {scores_shape}")
    rows = scores_shape[:-1]
    return [visible.with_shape((*rows, 1)), query.with_shape((*rows, value.dims[-1]))]


def _infer_where_spoiled(*specs: TensorSpec) -> TensorSpec:
    demand(len(specs) == 3, "it takes a mask and two tensors")
    _, *choices = specs
    typed(*choices, among=dtypes.FLOATING)
    return where_op.output_specs(specs, {})[0]


# `non_finite_attention(visible, scaled_query, key, value[, bias])` gives a mask of the spoiled
# queries, and their results. Its definition needs control flow, and so is in
# `tracing/nested/non_finite_attention.py`.
non_finite_attention_op = Op("non_finite_attention", _infer_non_finite_attention, multiple=True)
# `where_spoiled(is_spoiled, spoiled_result, result)` has the value of `where`. A gradient through a
# spoiled entry is NaN, as it would be if nothing had been replaced.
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
    """Return scaled dot-product attention, `softmax(query @ key.mT * scale + bias) @ value`.

    The leading axes, such as batch and heads, broadcast. Heads come before positions, as in
    PyTorch's `scaled_dot_product_attention` and unlike JAX's `dot_product_attention`.

    `mask`, `causal` and `bias` may be combined, and a query sees a key only if all of them allow
    it. A hidden key or value has no effect, even if it is NaN. A query that sees no key gives 0.

    Args:
        query: A tensor of shape `(..., queries, depth)`.
        key: A tensor of shape `(..., keys, depth)`.
        value: A tensor of shape `(..., keys, features)`.
        mask: Booleans that broadcast to `(..., queries, keys)`, true where a query may see a key.
        causal: Whether to hide from each query the keys at later positions. "last" lines the last
            query up with the last key, as a cache of earlier keys needs. "first" lines the first
            query up with the first key, as PyTorch's `is_causal` does. `True` needs as many queries
            as keys, so that the two agree.
        bias: Numbers to add to the scores, which broadcast to `(..., queries, keys)`. A bias of
            `-inf` hides the key. Pass a floating `attn_mask` of PyTorch's here.
        scale: The factor of the scores. The default is `1 / sqrt(depth)`.
        enable_gqa: Whether to use grouped-query attention. The third axis from the end then counts
            heads. If `query` has `n` times as many heads as `key`, each head of `key` and `value`
            serves `n` consecutive heads of `query`.

    Returns:
        A tensor of shape `(..., queries, features)`, in the common floating dtype of `query`, `key`
        and `value`. Half precision is computed in float32.

    Raises:
        ShapeError: The shapes do not fit together, or `causal` is `True` and the numbers of queries
            and keys differ.
        DTypeError: `mask` is not boolean, or an operand is complex.
        ArgumentError: `causal` is an unknown string.

    Example:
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
    """Compute `attention`, with the parameters that a saved graph holds for a deferred call.

    `ends` is a result of `aligned_ends`. An older saved graph lacks it, and there `causal=True`
    lines up the first query and key. The public function gives `causal=True` a stricter meaning,
    which is why the two functions are separate.
    """
    tensors = real_floats("attention", query, key, value)
    result_dtype = tensors[0].dtype
    q, k, v = map(widened, tensors)

    # The products see scores of `grouped_shape`. Masks and the softmax see one head per query head.
    group_size = _group_size(q.spec.dims, k.spec.dims) if enable_gqa else 1
    if group_size == 1:
        scores_shape = grouped_shape = _scores_shape(q.spec.dims, k.spec.dims, v.spec.dims)
    else:
        *query_batch, _, queries, depth = q.shape
        q = reshape(q, (*query_batch, k.shape[-3], group_size * queries, depth))
        grouped_shape = _scores_shape(q.spec.dims, k.spec.dims, v.spec.dims)
        *batch, groups, _, keys = grouped_shape
        scores_shape = (*batch, groups * group_size, queries, keys)

    masks = [causal_mask("attention", "causal", ends, *scores_shape[-2:])] if causal else []
    if mask is not None:
        masks.append(_checked_mask(mask, scores_shape))
    if bias is not None:
        (bias,) = real_floats("attention", bias)
        bias = cast(bias, q.dtype)
        check_broadcasts("attention", "bias", bias, scores_shape)
    visible = visible_keys(masks, bias)

    if scale is None:
        scale = 1 / math.sqrt(max(q.shape[-1], 1))
    # The scores must have every leading axis, including any that only the values have.
    q = broadcast_to(cast(q * scale, q.dtype), (*grouped_shape[:-1], q.shape[-1]))
    spoiled: Tensors = ()
    if visible is not None:
        (q, k, v), spoiled = _clean_operands((q, k, v), visible, bias, group_size, scores_shape)

    scores = reshape(matmul_op(q, k, flip_a=False, flip_b=True), scores_shape)
    weights, sees_any_key = attention_weights(scores, visible, bias)
    result = matmul(reshape(weights, grouped_shape), v)
    if spoiled:
        result = where_spoiled_op(*spoiled, result)
    result = reshape(result, (*scores_shape[:-1], v.shape[-1]))
    if sees_any_key is not None:
        result = where(sees_any_key, result, 0)
    return cast(result, result_dtype)


_attend.__name__ = "attention"  # saved graphs know the deferred call by this name
_attend = deferrable(_attend)


def _scores_shape(query: Ints, key: Ints, value: Ints) -> tuple[Any, ...]:
    """Return `(..., queries, keys)` for operands of these shapes, after checking that they fit."""
    are_matrices = min(len(query), len(key), len(value)) >= 2
    if are_matrices and query[-1] == key[-1] and key[-2] == value[-2]:
        with contextlib.suppress(ShapeError):
            batch = broadcast_shape(query[:-2], key[:-2], value[:-2]) or ()
            return (*batch, query[-2], key[-2])
    raise ShapeError(
        "attention: query, key and value need shapes (..., queries, depth), (..., keys, depth) and "
        f"(..., keys, features), with leading axes that broadcast; got {query}, {key} and {value}"
    )


def _group_size(query: Ints, key: Ints) -> int:
    """Return how many query heads share each key head, for operands of these shapes."""
    if len(query) >= 3 and len(key) >= 3:
        query_heads, key_heads = query[-3], key[-3]
        if 0 < key_heads <= query_heads and query_heads % key_heads == 0:
            return query_heads // key_heads
    raise ShapeError(
        "attention: with enable_gqa, the third axis from the end counts heads, and the query's "
        f"heads must be a multiple of the key's; got shapes {query} and {key}"
    )


def _checked_mask(given: Data, scores_shape: Ints) -> Tensor:
    mask = to_tensor(given)
    if mask.dtype is not dtypes.bool:
        raise DTypeError(
            f"attention: the mask must be bool, got {mask.dtype}; pass `mask != 0`, or give "
            "numbers to add to the scores as `bias`"
        )
    check_broadcasts("attention", "mask", mask, scores_shape)
    return mask


def _clean_operands(
    operands: Tensors, visible: Tensor, bias: Tensor | None, group_size: int, scores_shape: Ints
) -> tuple[Tensors, Tensors]:
    """Replace by 0 the entries of the query, key and value that could leak NaN past the mask.

    Returns:
        The cleaned operands, and the pair of outputs of `non_finite_attention_op`. In place of that
        pair there is an empty tuple if nothing that a query sees was replaced.
    """
    q, k, v = operands
    queries = scores_shape[-2]
    group_shares_mask = group_size == 1 or visible.shape[-3:-2] in ((), (1,))
    has_one_mask_row = queries == 1 and group_shares_mask
    mask_rows = _stack_groups(visible, 1 if has_one_mask_row else group_size, scores_shape)
    is_key_used = reductions.any(mask_rows, -2)[..., None]
    if has_one_mask_row:
        # A key is hidden from all its queries or from none, so zeroing the hidden keys is enough.
        # This is the case in decoding, whose speed depends on how often it reads the cache.
        q = where(reductions.any(mask_rows, -1, keepdims=True), q, 0)
        return (q, where(is_key_used, k, 0), where(is_key_used, v, 0)), ()
    if bias is not None:
        operands = (*operands, _stack_groups(bias, group_size, scores_shape))
    spoiled = non_finite_attention_op.apply(mask_rows, *map(stop_gradient_op, operands))
    k = where(is_key_used & isfinite(k), k, 0)
    v = where(is_key_used & isfinite(v), v, 0)
    q = where(isfinite(q), q, 0)
    return (q, k, v), spoiled


def _stack_groups(x: Tensor, group_size: int, scores_shape: Ints) -> Tensor:
    """Return a mask or a bias with the query heads of each group stacked as the rows of one head.

    Its last two axes are broadcast to their full sizes, `(group_size * queries, keys)`.
    """
    queries, keys = scores_shape[-2:]
    if group_size == 1:
        return broadcast_to(x, (*x.shape[:-2], queries, keys))
    batch = x.shape[:-3]
    # If all heads share `x`, the heads of one group are enough, and broadcast to the other groups.
    heads = max([group_size, *x.shape[-3:-2]])
    by_head = broadcast_to(x, (*batch, heads, queries, keys))
    return reshape(by_head, (*batch, heads // group_size, group_size * queries, keys))


def aligned_ends(name: str, argument: str, causal: Causal) -> str | None:
    """Return which ends of the queries and the keys a causal mask lines up.

    That is "first", "last" or "both", or `None` if there is no causal mask. For errors, `name` is
    the public function, and `argument` is that function's name for `causal`.
    """
    if not isinstance(causal, str):
        return "both" if causal else None
    if causal not in ("first", "last"):
        raise ArgumentError(
            f'{name}: {argument} must be True, False, "first" or "last", got {causal!r}'
        )
    return causal


def causal_mask(
    name: str, argument: str, ends: str, queries: int | Tensor, keys: int | Tensor
) -> Tensor:
    """Return a mask of shape `(queries, keys)` that is true where the key is not after the query.

    `name`, `argument` and `ends` are the arguments and the result of `aligned_ends`. The counts
    `queries` and `keys` are tensors if a trace does not know them.
    """
    if ends == "both":
        message = (
            f"{name}: {argument}=True needs as many queries as keys; pass "
            f'{argument}="last" if the queries are the last positions, as with a cache of keys, '
            f'or {argument}="first" if they are the first, as in PyTorch'
        )
        are_equal = queries == keys
        if isinstance(are_equal, Tensor):
            require(are_equal, ShapeError, message)
        elif not are_equal:
            raise ShapeError(f"{message} (got {queries} and {keys})")
    query_positions = arange(queries)
    if ends == "last":
        query_positions = query_positions + (keys - queries)
    return query_positions[:, None] >= arange(keys)


def visible_keys(masks: list[Tensor], bias: Tensor | None) -> Tensor | None:
    """Return where every mask is true and the bias is not `-inf`, or `None` if there is neither."""
    if bias is not None:
        masks = [*masks, not_equal(bias, -np.inf)]
    return functools.reduce(logical_and, masks) if masks else None


def attention_weights(
    scores: Tensor, visible: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Return the softmax of `scores + bias` over the visible keys, and which queries see any key.

    `visible` is a result of `visible_keys`. If it is `None`, so is the second result. The weights
    of a query that sees no key mean nothing, so the caller must replace that query's result.
    """
    if visible is None:
        return softmax(scores), None
    sees_any_key = reductions.any(visible, -1, keepdims=True) if visible.ndim else visible
    # A row of -inf would make NaN, so a query that sees no key gets scores of 0.
    hidden_score = cast(where(sees_any_key, -np.inf, 0.0), scores.dtype)
    if bias is not None:
        scores = scores + bias
    return softmax(where(visible, scores, hidden_score)), sees_any_key


@deferrable
def rotary_embedding(
    x: Data, /, positions: Data | None = None, *, base: float = 10000.0, interleaved: bool = False
) -> Tensor:
    """Rotate pairs of features by angles that grow with position: the rotary embedding, or RoPE.

    Pair `i` turns by the angle `position * base ** (-2 * i / depth)`. Apply this to the queries and
    to the keys, and their scores depend on positions only through the difference between them.

    Args:
        x: A real tensor of shape `(..., time, depth)`, where `depth` is even.
        positions: The position of each step, which broadcasts to `(..., time)` and need not be
            whole. The default counts from 0.
        base: The positive number whose powers give the frequencies. It is not differentiable.
        interleaved: Whether pair `i` is the features `2 * i` and `2 * i + 1`. By default it is the
            features `i` and `i + depth // 2`, as in Hugging Face's Llama.

    Returns:
        A tensor with the shape of `x`. Floats keep their dtype, and integers become float64.

    Raises:
        ShapeError: `x` has fewer than two axes or an odd depth, or `positions` does not broadcast.
        ArgumentError: `base` is not positive.
        DTypeError: `x` is complex.

    Example:
        >>> ua.round(ua.nn.rotary_embedding(np.array([[1.0, 0.0]]), np.array([np.pi / 2])))
        Tensor([[0., 1.]], dtype=float64)
    """
    (x,) = real_floats("rotary_embedding", x)
    if x.spec.rank < 2 or x.spec.dims[-1] % 2:
        raise ShapeError(f"rotary_embedding: x needs shape (..., time, even depth), got {x.shape}")
    if not base > 0:
        raise ArgumentError(f"rotary_embedding: base must be positive, got {base!r}")
    features = widened(x)
    pair_count = x.shape[-1] // 2
    times = arange(x.shape[-2]) if positions is None else to_tensor(positions)
    check_broadcasts("rotary_embedding", "positions", times, x.shape[:-1])
    frequencies = float(base) ** (np.arange(pair_count) / -max(pair_count, 1))
    # In float32, the angle at position 100,000 would be off by a hundredth.
    angles = cast(times, dtypes.float64)[..., None] * frequencies
    cosine = cast(cos(angles), features.dtype)
    sine = cast(sin(angles), features.dtype)
    if interleaved:
        first, second = features[..., ::2], features[..., 1::2]
    else:
        first, second = features[..., :pair_count], features[..., pair_count:]
    rotated = [first * cosine - second * sine, first * sine + second * cosine]
    result = reshape(stack(rotated, -1), x.shape) if interleaved else concat(rotated, -1)
    return cast(result, x.dtype)
