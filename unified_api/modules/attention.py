"""`MultiheadAttention`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from unified_api.core import Data, DTypeLike, Tensor, dtypes, shapes_agree
from unified_api.core.spec import Shape
from unified_api.errors import ArgumentError, DTypeError, ShapeError
from unified_api.modules import weights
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
    visible,
    where_spoiled_op,
)
from unified_api.ops.random.generator import Generator, dropout
from unified_api.ops.reductions import widened
from unified_api.ops.shapes import partial_sizes
from unified_api.ops.tensor.conversion import cast, promote, to_tensor


class MultiheadAttention(Module):
    """Attention in several heads, on sequences of shape `(time, batch, features)`.

    A call gives `(output, weights)`. As in PyTorch, and unlike in `attention`, a boolean mask is
    true where a key is hidden, and one of floats is added to the scores. A query that sees no key
    attends to nothing, and what is hidden does not matter, even if it is NaN. `is_causal` needs no
    `attn_mask`, and is `True`, `"first"` or `"last"`, like `causal` in `attention`.
    """

    def __init__(
        self, embed_dim: int, num_heads: int, dropout: float = 0.0, bias: bool = True, *,
        kdim: int | None = None, vdim: int | None = None, batch_first: bool = False,
        rng: Generator, dtype: DTypeLike = None,
    ) -> None:  # fmt: skip
        self.embed_dim = width = weights.size(self, "embed_dim", embed_dim)
        self.num_heads = weights.size(self, "num_heads", num_heads)
        self.batch_first = bool(batch_first)
        self.kdim = weights.size(self, "kdim", width if kdim is None else kdim)
        self.vdim = weights.size(self, "vdim", width if vdim is None else vdim)
        self.dropout = weights.probability(self, "dropout", dropout)
        if width % num_heads:
            raise ArgumentError(
                f"MultiheadAttention: {width} features do not fall into {num_heads} heads"
            )
        if self.kdim == self.vdim == width:
            shapes = {"in": (3 * width, width)}
        else:
            shapes = {"q": (width, width), "k": (width, self.kdim), "v": (width, self.vdim)}
        for name, shape in shapes.items():
            bound = math.sqrt(6 / sum(shape))  # Glorot's
            setattr(self, f"{name}_proj_weight", weights.uniform(self, rng, shape, bound, dtype))
        self.in_proj_bias = weights.filled((3 * width,), 0, dtype) if bias else None
        self.out_proj = Linear(width, width, False, rng=rng, dtype=dtype)
        self.out_proj.bias = weights.filled((width,), 0, dtype) if bias else None
        self.rng = rng if dropout else None

    def __call__(
        self, query: Data, key: Data, value: Data, key_padding_mask: Data | None = None,
        need_weights: bool = True, attn_mask: Data | None = None,
        average_attn_weights: bool = True, is_causal: Causal = False,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        ends = aligned_ends("MultiheadAttention", "is_causal", is_causal)
        is_batch = to_tensor(query).ndim == 3
        inputs = self._checked(query, key, value)
        is_masked = ends or key_padding_mask is not None or attn_mask is not None
        # A weight of 0 does not cancel NaN, so no product may see one, the projections included.
        operands = _once_each(lambda x: where(isfinite(x), x, 0), inputs) if is_masked else inputs
        projected = promote("MultiheadAttention", *self._projected(*operands))
        q, k, v = (self._heads(self._batch_first(x)) for x in projected)
        batches = {x.shape[0] for x in (q, k, v)} - {None}
        if len(batches) > 1 or not shapes_agree(k.shape, v.shape):
            raise ShapeError(
                "MultiheadAttention: query, key and value need one batch, and the last two one "
                f"length; got {', '.join(str(x.shape) for x in inputs)}, "
                f"with batch_first={self.batch_first}"
            )
        seen, bias = self._visible(q, k, key_padding_mask, attn_mask, ends, is_batch)
        if seen is not None:  # the projection of large padding may overflow
            is_used = reductions.any(seen, -2)[..., None]
            k, v = where(is_used, k, 0), where(is_used, v, 0)
        shares, sees_any = attention_weights((q * q.shape[-1] ** -0.5) @ k.mT, seen, bias)
        shares = shares if sees_any is None else where(sees_any, shares, 0)
        if self.training and self.dropout:
            shares = dropout(shares, self.dropout, weights.generator(self, self.rng))
        dtype = projected[0].dtype
        mixed = swapaxes(shares @ v, 1, 2)
        y = self.out_proj(cast(mixed.reshape(*partial_sizes(mixed)[:2], self.embed_dim), dtype))
        if seen is not None:
            y, shares = self._with_seen_nans(y, shares, seen, inputs)
        if not is_batch:
            y = y[0]
        elif not self.batch_first:
            y = swapaxes(y, 0, 1)
        if not need_weights:
            return y, None
        shares = cast(reductions.mean(shares, 1) if average_attn_weights else shares, dtype)
        return y, shares if is_batch else shares[0]

    def _checked(self, query: Data, key: Data, value: Data) -> list[Tensor]:
        """The inputs as tensors. One that is given twice stays one tensor."""
        tensors = _once_each(to_tensor, [query, key, value])
        order = "batch, time" if self.batch_first else "time, batch"
        rank = tensors[0].ndim
        ranks = (rank,) if rank in (2, 3) else ()
        for x, width in zip(tensors, (self.embed_dim, self.kdim, self.vdim)):
            weights.checked(self, x, ranks, -1, width, f"({order}, {width})")
        return tensors

    def _projected(self, *inputs: Tensor) -> list[Tensor]:
        own = vars(self)
        if "in_proj_weight" not in own:
            matrices = [own[f"{name}_proj_weight"] for name in "qkv"]
        elif inputs[0] is inputs[1] is inputs[2]:
            return list(split(linear(inputs[0], own["in_proj_weight"], self.in_proj_bias), 3, -1))
        else:
            matrices = list(split(own["in_proj_weight"], 3))
        biases = [None] * 3 if self.in_proj_bias is None else split(self.in_proj_bias, 3)
        return list(map(linear, inputs, matrices, biases))

    def _batch_first(self, x: Tensor) -> Tensor:
        if x.ndim == 2:
            return x[None]
        return x if self.batch_first else swapaxes(x, 0, 1)

    def _heads(self, x: Tensor) -> Tensor:
        parts = self.num_heads, self.embed_dim // self.num_heads
        return swapaxes(widened(x).reshape(*partial_sizes(x)[:2], *parts), 1, 2)

    def _visible(
        self, q: Tensor, k: Tensor, padding: Data | None, pairs: Data | None, ends: str | None,
        is_batch: bool,
    ) -> tuple[Tensor | None, Tensor | None]:  # fmt: skip
        """Which keys each query sees, and what is added to its scores. Both broadcast to those."""
        batch, heads, queries, _ = q.shape
        keys = k.shape[2]
        sizes = [*partial_sizes(q)[:3], partial_sizes(k)[2]]
        masks = []
        if padding is not None:
            mask = _as_mask("key_padding_mask", padding, (batch, keys) if is_batch else (keys,))
            masks.append(mask[..., None, None, :])
        if pairs is not None:
            stacked = None if batch is None else batch * heads
            mask = _as_mask("attn_mask", pairs, (queries, keys), (stacked, queries, keys))
            masks.append(mask.reshape(sizes) if mask.ndim == 3 else mask)
        allowed = [~x for x in masks if x.dtype is dtypes.bool]
        if ends:
            allowed.append(causal_mask("MultiheadAttention", "is_causal", ends, *sizes[2:]))
        added = [x for x in masks if x.dtype is not dtypes.bool]
        bias = cast(functools.reduce(add, added), q.dtype) if added else None
        return visible(allowed, bias), bias

    def _with_seen_nans(
        self, y: Tensor, shares: Tensor, seen: Tensor, inputs: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The output and the weights, with NaN for each query that meets a non-finite input."""

        def is_bad(x: Tensor) -> Tensor:
            return reductions.any(~isfinite(self._batch_first(x)), -1)[:, None, :, None]

        def spoiled(x: Tensor, rows: Tensor) -> Tensor:
            return where_spoiled_op(rows, cast(math.nan, x.dtype), x)

        bad_query, bad_key, bad_value = _once_each(is_bad, inputs)
        in_scores = reductions.any(seen & (bad_query | bad_key.mT), -1, keepdims=True)
        in_values = reductions.any(seen & bad_value.mT, -1, keepdims=True)
        return spoiled(y, reductions.any(in_scores | in_values, 1)), spoiled(shares, in_scores)


def _once_each(f: Callable[[Any], Tensor], inputs: Sequence[Any]) -> list[Tensor]:
    """`f` of each input. Self-attention passes one input three times."""
    results = {key: f(x) for key, x in {id(x): x for x in inputs}.items()}
    return [results[id(x)] for x in inputs]


def _as_mask(name: str, given: Data, *shapes: Shape) -> Tensor:
    mask = to_tensor(given)
    if mask.dtype is not dtypes.bool and mask.dtype not in dtypes.FLOATING:
        raise DTypeError(f"MultiheadAttention: {name} is bool or float, got {mask.dtype}")
    if not any(shapes_agree(mask.shape, shape) for shape in shapes):
        raise ShapeError(
            f"MultiheadAttention: {name} must have shape {' or '.join(map(str, shapes))}, "
            f"got {mask.shape}"
        )
    return mask
