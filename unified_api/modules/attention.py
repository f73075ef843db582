"""`MultiheadAttention`."""

import functools
import math

from unified_api.core import Data, DTypeLike, Tensor, dtypes, shapes_agree
from unified_api.core.spec import Shape
from unified_api.errors import ArgumentError, DTypeError, ShapeError
from unified_api.modules import weights
from unified_api.modules.layers import Linear, linear
from unified_api.modules.module import Module
from unified_api.ops.arranging import split
from unified_api.ops.attention import attention_weights
from unified_api.ops.conversion import cast, promote, to_tensor
from unified_api.ops.elementwise import add, logical_or, where
from unified_api.ops.generator import Generator, dropout
from unified_api.ops.manipulation import swapaxes
from unified_api.ops.reductions import mean, widened
from unified_api.ops.shapes import partial_sizes


class MultiheadAttention(Module):
    """Attention in several heads, on sequences of shape `(time, batch, features)`.

    A call gives `(output, weights)`. As in PyTorch, and unlike in `attention`, a boolean mask is
    true where a key is hidden, and one of floats is added to the scores. A query that sees no key
    attends to nothing. `is_causal` needs no `attn_mask`.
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
        average_attn_weights: bool = True, is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        is_batch = to_tensor(query).ndim == 3
        projected = promote("MultiheadAttention", *self._projected(query, key, value))
        if is_batch and not self.batch_first:
            projected = tuple([swapaxes(x, 0, 1) for x in projected])
        q, k, v = (self._heads(x if is_batch else x[None]) for x in projected)
        batches = {x.shape[0] for x in (q, k, v)} - {None}
        if len(batches) > 1 or not shapes_agree(k.shape, v.shape):
            raise ShapeError(
                "MultiheadAttention: query, key and value need one batch, and the last two one "
                f"length; got {', '.join(str(to_tensor(x).shape) for x in (query, key, value))}, "
                f"with batch_first={self.batch_first}"
            )
        scores = (q * q.shape[-1] ** -0.5) @ k.mT
        masks = self._masks(scores, key_padding_mask, attn_mask, is_batch)
        hidden = [x for x in masks if x.dtype is dtypes.bool]
        added = [x for x in masks if x.dtype is not dtypes.bool]
        mask = ~functools.reduce(logical_or, hidden) if hidden else None
        bias = functools.reduce(add, added) if added else None
        shares, sees_any = attention_weights(scores, mask, is_causal, bias)
        shares = shares if sees_any is None else where(sees_any, shares, 0)
        if self.training and self.dropout:
            shares = dropout(shares, self.dropout, weights.generator(self, self.rng))
        dtype = projected[0].dtype
        mixed = swapaxes(shares @ v, 1, 2)
        y = self.out_proj(cast(mixed.reshape(*partial_sizes(mixed)[:2], self.embed_dim), dtype))
        if not is_batch:
            y = y[0]
        elif not self.batch_first:
            y = swapaxes(y, 0, 1)
        if not need_weights:
            return y, None
        shares = cast(mean(shares, 1) if average_attn_weights else shares, dtype)
        return y, shares if is_batch else shares[0]

    def _projected(self, *inputs: Data) -> list[Tensor]:
        widths = self.embed_dim, self.kdim, self.vdim
        order = "batch, time" if self.batch_first else "time, batch"
        rank = to_tensor(inputs[0]).ndim
        ranks = (rank,) if rank in (2, 3) else ()
        tensors = [
            weights.checked(self, x, ranks, -1, n, f"({order}, {n})")
            for x, n in zip(inputs, widths)
        ]
        own = vars(self)
        if "in_proj_weight" not in own:
            matrices = [own[f"{name}_proj_weight"] for name in "qkv"]
        elif inputs[0] is inputs[1] is inputs[2]:
            return list(split(linear(tensors[0], own["in_proj_weight"], self.in_proj_bias), 3, -1))
        else:
            matrices = list(split(own["in_proj_weight"], 3))
        biases = [None] * 3 if self.in_proj_bias is None else split(self.in_proj_bias, 3)
        return list(map(linear, tensors, matrices, biases))

    def _heads(self, x: Tensor) -> Tensor:
        parts = self.num_heads, self.embed_dim // self.num_heads
        return swapaxes(widened(x).reshape(*partial_sizes(x)[:2], *parts), 1, 2)

    def _masks(
        self, scores: Tensor, padding: Data | None, pairs: Data | None, is_batch: bool
    ) -> list[Tensor]:
        """Each in a shape that broadcasts to that of the scores."""
        batch, heads, queries, keys = scores.shape
        masks = []
        if padding is not None:
            mask = _as_mask("key_padding_mask", padding, (batch, keys) if is_batch else (keys,))
            masks.append(mask[..., None, None, :])
        if pairs is not None:
            stacked = None if batch is None else batch * heads
            mask = _as_mask("attn_mask", pairs, (queries, keys), (stacked, queries, keys))
            masks.append(mask.reshape(partial_sizes(scores)) if mask.ndim == 3 else mask)
        return masks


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
