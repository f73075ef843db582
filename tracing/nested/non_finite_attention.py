"""What NaN and infinity do to attention. It stands above the other ops, as it holds a branch."""

import numpy as np

from unified_api.core import Tensor, Tensors
from unified_api.core.context import define
from unified_api.ops import reductions
from unified_api.ops.creation import zeros
from unified_api.ops.elementwise import isfinite, isnan, where
from unified_api.ops.manipulation import broadcast_to
from unified_api.ops.nn.attention import attention_weights, non_finite_attention_op
from unified_api.ops.tensor.conversion import cast
from unified_api.tracing.builder import subprogram
from unified_api.tracing.nested.control_ops import cond_op


def _spoiled(seen: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensors:
    """Attention in which each query meets only the values that it sees."""

    def meets(pairs: Tensor, flags: Tensor) -> Tensor:
        return cast(pairs, v.dtype) @ cast(flags, v.dtype) > 0

    weights, _ = attention_weights(q @ k.mT, seen, bias)
    result = weights @ where(isfinite(v), v, 0)
    for infinity in (np.inf, -np.inf):
        result = where(meets(seen, v == infinity), result + infinity, result)
    is_nan = meets(seen, isnan(v)) | meets(seen & (weights == 0), ~isfinite(v))
    bad_query, bad_key, bad_value = (
        reductions.any(~isfinite(x), -1, keepdims=True) for x in (q, k, v)
    )
    return bad_query | meets(seen, bad_key | bad_value), where(is_nan, np.nan, result)


def _non_finite_attention(*operands: Tensor) -> Tensors:
    """`_spoiled` costs more than attention itself, so it runs only if it is needed."""
    specs = non_finite_attention_op.output_specs([x.spec for x in operands], {})

    def nothing(*_: Tensor) -> Tensors:
        return tuple([zeros(spec.dims, dtype=spec.dtype) for spec in specs])

    def spoiled(*inputs: Tensor) -> Tensors:
        return tuple([broadcast_to(y, spec.dims) for y, spec in zip(_spoiled(*inputs), specs)])

    finite_q, finite_k, finite_v = (reductions.all(isfinite(x)) for x in operands[1:4])
    if_true, if_false = (subprogram(branch, (), operands) for branch in (nothing, spoiled))
    is_finite = finite_q & finite_k & finite_v
    return cond_op.apply(is_finite, *operands, if_true=if_true, if_false=if_false)


define("non_finite_attention", _non_finite_attention)
