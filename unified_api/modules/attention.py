"""The `MultiheadAttention` layer.

What a mask hides must not affect the result, even if it is NaN, but a weight of 0 does not cancel a
NaN. So a masked call replaces non-finite inputs with 0 before any product, and at the end puts NaN
back into the results of the queries that could see such an input.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from unified_api.core import Data, DTypeLike, Tensor, dtypes, shapes_agree
from unified_api.core.spec import Shape
from unified_api.errors import ArgumentError, DTypeError, ShapeError
from unified_api.modules import checks, initializers
from unified_api.modules.layers import Linear, linear
from unified_api.modules.module import Module
from unified_api.ops import reductions
from unified_api.ops.arranging import split
from unified_api.ops.elementwise import add, isfinite, where
from unified_api.ops.manipulation import swapaxes
from unified_api.ops.nn.attention import (
    Causal,
    aligned_ends,
    attention_weights,
    causal_mask,
    visible_keys,
    where_spoiled_op,
)
from unified_api.ops.random.generator import Generator, dropout
from unified_api.ops.reductions import widened
from unified_api.ops.shapes import partial_sizes
from unified_api.ops.tensor.conversion import cast, promote, to_tensor


class MultiheadAttention(Module):
    """Attention in several heads, with learned projections of its inputs and its output.

    PyTorch's options `add_bias_kv` and `add_zero_attn` are not supported.

    Args:
        embed_dim: The number of features in a query and in the output.
        num_heads: How many heads share those features. It must divide `embed_dim`.
        dropout: The probability of dropout on the attention weights, while training.
        bias: Whether the projections have biases, which start as zeros.
        kdim: The number of features in a key, by default `embed_dim`.
        vdim: The number of features in a value, by default `embed_dim`.
        batch_first: Whether the inputs and the output have the batch axis before the time axis.
        rng: The generator that draws the initial weights, and the dropout.
        dtype: The dtype of the variables, float32 by default.

    Attributes:
        in_proj_weight: The projections of queries, keys and values, stacked in one variable of
            shape `(3 * embed_dim, embed_dim)`. It exists only if `kdim` and `vdim` are `embed_dim`.
        q_proj_weight, k_proj_weight, v_proj_weight: The three projections otherwise, each with
            `embed_dim` rows, and with `embed_dim`, `kdim` and `vdim` columns.
        in_proj_bias: Their biases, in one variable of shape `(3 * embed_dim,)`, or `None`.
        out_proj: The `Linear` layer that is applied to the concatenated heads.

    Example:
        >>> layer = ua.nn.MultiheadAttention(8, 2, batch_first=True, rng=ua.random.Generator(0))
        >>> x = np.ones((5, 3, 8))
        >>> output, weights = layer(x, x, x, is_causal=True)
        >>> output.shape, weights[0, 1].tolist()
        ((5, 3, 8), [0.5, 0.5, 0.0])
    """

    def __init__(
        self, embed_dim: int, num_heads: int, dropout: float = 0.0, bias: bool = True, *,
        kdim: int | None = None, vdim: int | None = None, batch_first: bool = False,
        rng: Generator, dtype: DTypeLike = None,
    ) -> None:  # fmt: skip
        self.embed_dim = width = checks.size(self, "embed_dim", embed_dim)
        self.num_heads = checks.size(self, "num_heads", num_heads)
        self.batch_first = bool(batch_first)
        self.kdim = checks.size(self, "kdim", width if kdim is None else kdim)
        self.vdim = checks.size(self, "vdim", width if vdim is None else vdim)
        self.dropout = checks.probability(self, "dropout", dropout)
        if width % num_heads:
            raise ArgumentError(
                f"MultiheadAttention: {width} features do not divide evenly into {num_heads} heads"
            )
        if self.kdim == self.vdim == width:
            shapes = {"in": (3 * width, width)}
        else:
            shapes = {"q": (width, width), "k": (width, self.kdim), "v": (width, self.vdim)}
        for name, shape in shapes.items():
            glorot_bound = math.sqrt(6 / sum(shape))
            weight = initializers.uniform(self, rng, shape, glorot_bound, dtype)
            setattr(self, f"{name}_proj_weight", weight)
        self.in_proj_bias = initializers.constant((3 * width,), 0, dtype) if bias else None
        self.out_proj = Linear(width, width, bias=False, rng=rng, dtype=dtype)
        self.out_proj.bias = initializers.constant((width,), 0, dtype) if bias else None
        self.rng = rng if dropout else None

    def __call__(
        self, query: Data, key: Data, value: Data, key_padding_mask: Data | None = None,
        need_weights: bool = True, attn_mask: Data | None = None,
        average_attn_weights: bool = True, is_causal: Causal = False,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        """Attend from each query to the keys that it may see.

        As in PyTorch, and unlike in `nn.attention`, a boolean mask is true where a key is hidden. A
        mask of floats is added to the scores. Hidden keys and values do not matter, even if they
        are NaN, and a query that sees no key gets weights of 0.

        Args:
            query: A tensor of shape `(queries, batch, embed_dim)`. With `batch_first`, the first
                two axes of all three inputs are swapped. For a single sequence, leave out the batch
                axis everywhere.
            key: A tensor of shape `(keys, batch, kdim)`.
            value: A tensor of shape `(keys, batch, vdim)`.
            key_padding_mask: A mask of shape `(batch, keys)`, which applies to all queries.
            need_weights: Whether to return the attention weights.
            attn_mask: A mask of shape `(queries, keys)` or `(batch * num_heads, queries, keys)`.
            average_attn_weights: Whether the returned weights are averaged over the heads.
            is_causal: Whether to hide later keys, which needs no `attn_mask`. `True` needs as many
                queries as keys. `"last"` lines up the last query with the last key, as for a cache
                of keys, and `"first"` lines up the first query with the first key.

        Returns:
            `output, weights`. The output is shaped like `query`. The weights have the shape
            `(batch, queries, keys)`, or `(batch, num_heads, queries, keys)` if they are not
            averaged, and are `None` without `need_weights`.

        Raises:
            ShapeError: The shapes of the inputs or the masks do not fit.
            DTypeError: A mask is neither boolean nor floating-point.
            ArgumentError: `is_causal` is an unknown string.
        """
        causal_ends = aligned_ends("MultiheadAttention", "is_causal", is_causal)
        has_batch = to_tensor(query).ndim == 3
        inputs = self._checked_inputs(query, key, value)
        finite_inputs = inputs
        if causal_ends or key_padding_mask is not None or attn_mask is not None:
            finite_inputs = _map_distinct(lambda x: where(isfinite(x), x, 0), inputs)
        projected = promote("MultiheadAttention", *self._project(*finite_inputs))
        dtype = projected[0].dtype
        q, k, v = (self._split_heads(self._with_batch_first(x)) for x in projected)
        batch_sizes = {x.shape[0] for x in (q, k, v)} - {None}
        if len(batch_sizes) > 1 or not shapes_agree(k.shape, v.shape):
            raise ShapeError(
                "MultiheadAttention: query, key and value must have the same batch size, and key "
                f"and value the same length; got {', '.join(str(x.shape) for x in inputs)}, "
                f"with batch_first={self.batch_first}"
            )

        is_visible, score_bias = self._combine_masks(
            q, k, key_padding_mask, attn_mask, causal_ends, has_batch
        )
        if is_visible is not None:  # finite padding may still have overflowed in its projection
            is_seen = reductions.any(is_visible, -2)[..., None]
            k, v = where(is_seen, k, 0), where(is_seen, v, 0)
        scores = (q * q.shape[-1] ** -0.5) @ k.mT
        weights, sees_any_key = attention_weights(scores, is_visible, score_bias)
        if sees_any_key is not None:
            weights = where(sees_any_key, weights, 0)
        if self.training and self.dropout:
            weights = dropout(weights, self.dropout, checks.generator(self, self.rng))
        y = self.out_proj(cast(self._merge_heads(weights @ v), dtype))
        if is_visible is not None:
            y, weights = self._restore_nans(y, weights, is_visible, inputs)

        if not has_batch:
            y = y[0]
        elif not self.batch_first:
            y = swapaxes(y, 0, 1)
        if not need_weights:
            return y, None
        if average_attn_weights:
            weights = reductions.mean(weights, 1)
        weights = cast(weights, dtype)
        return y, weights if has_batch else weights[0]

    def _checked_inputs(self, query: Data, key: Data, value: Data) -> list[Tensor]:
        """Return the inputs as tensors. An input that is given twice stays one tensor."""
        tensors = _map_distinct(to_tensor, [query, key, value])
        order = "batch, time" if self.batch_first else "time, batch"
        query_rank = tensors[0].ndim
        ranks = {query_rank} & {2, 3}
        for x, width in zip(tensors, (self.embed_dim, self.kdim, self.vdim)):
            expected = f"({order}, {width})"
            checks.input_tensor(self, x, ranks=ranks, axis=-1, size=width, expected=expected)
        return tensors

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Return the query, the key and the value, each after its input projection."""
        stacked = vars(self).get("in_proj_weight")
        if stacked is None:
            matrices = [vars(self)[f"{name}_proj_weight"] for name in "qkv"]
        elif query is key is value:  # self-attention needs only one product
            return list(split(linear(query, stacked, self.in_proj_bias), 3, -1))
        else:
            matrices = list(split(stacked, 3))
        biases = [None] * 3 if self.in_proj_bias is None else split(self.in_proj_bias, 3)
        return list(map(linear, (query, key, value), matrices, biases))

    def _with_batch_first(self, x: Tensor) -> Tensor:
        """Return an input in the layout `(batch, time, features)`."""
        if x.ndim == 2:
            return x[None]
        return x if self.batch_first else swapaxes(x, 0, 1)

    def _split_heads(self, x: Tensor) -> Tensor:
        """Turn `(batch, time, embed_dim)` into `(batch, head, time, features)`."""
        features = self.embed_dim // self.num_heads
        x = widened(x)  # half precision attends in float32
        x = x.reshape(*partial_sizes(x)[:2], self.num_heads, features)
        return swapaxes(x, 1, 2)

    def _merge_heads(self, x: Tensor) -> Tensor:
        """Turn `(batch, head, time, features)` into `(batch, time, embed_dim)`."""
        x = swapaxes(x, 1, 2)
        return x.reshape(*partial_sizes(x)[:2], self.embed_dim)

    def _combine_masks(
        self, q: Tensor, k: Tensor, key_padding_mask: Data | None, attn_mask: Data | None,
        causal_ends: str | None, has_batch: bool,
    ) -> tuple[Tensor | None, Tensor | None]:  # fmt: skip
        """Return which keys each query may see, and what to add to its scores.

        Each broadcasts to `(batch, head, queries, keys)`, or is `None` if no mask calls for it.
        `causal_ends` says which ends of the queries and the keys a causal mask lines up, if any.
        """
        batch, heads, queries, _ = q.shape
        keys = k.shape[2]
        # Unlike the sizes above, these are tensors where a trace does not know them.
        scores_shape = [*partial_sizes(q)[:3], partial_sizes(k)[2]]
        masks = []
        if key_padding_mask is not None:
            shape = (batch, keys) if has_batch else (keys,)
            mask = _checked_mask("key_padding_mask", key_padding_mask, shape)
            masks.append(mask[..., None, None, :])
        if attn_mask is not None:
            all_heads = None if batch is None else batch * heads
            shapes = [(queries, keys), (all_heads, queries, keys)]
            mask = _checked_mask("attn_mask", attn_mask, *shapes)
            masks.append(mask.reshape(scores_shape) if mask.ndim == 3 else mask)
        allowed = [~x for x in masks if x.dtype is dtypes.bool]
        if causal_ends:
            lengths = scores_shape[2:]
            allowed.append(causal_mask("MultiheadAttention", "is_causal", causal_ends, *lengths))
        added = [x for x in masks if x.dtype is not dtypes.bool]
        bias = cast(functools.reduce(add, added), q.dtype) if added else None
        return visible_keys(allowed, bias), bias

    def _restore_nans(
        self, y: Tensor, weights: Tensor, is_visible: Tensor, inputs: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return the output and the weights, with NaN where a non-finite input is not hidden."""

        def non_finite_steps(x: Tensor) -> Tensor:
            """Return which steps of an input are not finite, in the shape `(batch, 1, time, 1)`."""
            return reductions.any(~isfinite(self._with_batch_first(x)), -1)[:, None, :, None]

        def with_nans(x: Tensor, rows: Tensor) -> Tensor:
            """Return `x` with NaN in these rows. Gradients through those rows are NaN too."""
            return where_spoiled_op(rows, cast(math.nan, x.dtype), x)

        bad_query, bad_key, bad_value = _map_distinct(non_finite_steps, inputs)
        has_bad_score = reductions.any(is_visible & (bad_query | bad_key.mT), -1, keepdims=True)
        has_bad_value = reductions.any(is_visible & bad_value.mT, -1, keepdims=True)
        in_any_head = reductions.any(has_bad_score | has_bad_value, 1)
        return with_nans(y, in_any_head), with_nans(weights, has_bad_score)


def _map_distinct(f: Callable[[Any], Tensor], inputs: Sequence[Any]) -> list[Tensor]:
    """Return `f` of each input, computed only once for an input that is repeated."""
    distinct = {id(x): x for x in inputs}
    results = {key: f(x) for key, x in distinct.items()}
    return [results[id(x)] for x in inputs]


def _checked_mask(name: str, given: Data, *shapes: Shape) -> Tensor:
    """Return a mask as a tensor, after checking its dtype and that it has one of the shapes."""
    mask = to_tensor(given)
    if mask.dtype is not dtypes.bool and mask.dtype not in dtypes.FLOATING:
        raise DTypeError(f"MultiheadAttention: {name} must be bool or float, got {mask.dtype}")
    if not any(shapes_agree(mask.shape, shape) for shape in shapes):
        raise ShapeError(
            f"MultiheadAttention: {name} must have shape {' or '.join(map(str, shapes))}, "
            f"got {mask.shape}"
        )
    return mask
