"""The definition of the op that handles NaN and infinities among the inputs of attention.

A query must not be affected by a key or a value that its mask hides. A plain product of the weights
and the values breaks that, since a weight of 0 times an infinity is NaN. The op
`non_finite_attention` therefore returns which queries meet a non-finite number, and their results.

`ops/nn/attention.py` declares and uses the op. Its definition is here because it needs a `cond`,
which `ops/` may not import.
"""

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


def _affected_queries(
    seen: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None
) -> Tensors:
    """Return which queries meet a non-finite number, and the result of attention for those queries.

    `seen` says for each query and each key whether the query may attend to the key.
    """

    def meets(pairs: Tensor, flags: Tensor) -> Tensor:
        """Return whether each query is paired with a key whose flag is set, for each column."""
        return cast(pairs, v.dtype) @ cast(flags, v.dtype) > 0

    def rows_not_finite(x: Tensor) -> Tensor:
        return reductions.any(~isfinite(x), -1, keepdims=True)

    weights, _ = attention_weights(q @ k.mT, seen, bias)
    result = weights @ where(isfinite(v), v, 0)
    for infinity in (np.inf, -np.inf):
        result = where(meets(seen, v == infinity), result + infinity, result)
    # A visible infinity whose weight has rounded to 0 gives NaN, as it does in the plain formula.
    is_nan = meets(seen, isnan(v)) | meets(seen & (weights == 0), ~isfinite(v))
    is_affected = rows_not_finite(q) | meets(seen, rows_not_finite(k) | rows_not_finite(v))
    return is_affected, where(is_nan, np.nan, result)


def _non_finite_attention(*operands: Tensor) -> Tensors:
    """Run `_affected_queries` only if an input is not finite, as it costs more than attention."""
    specs = non_finite_attention_op.output_specs([x.spec for x in operands], {})

    def none_affected(*_: Tensor) -> Tensors:
        return tuple([zeros(spec.dims, dtype=spec.dtype) for spec in specs])

    def some_affected(*inputs: Tensor) -> Tensors:
        outputs = _affected_queries(*inputs)
        return tuple([broadcast_to(y, spec.dims) for y, spec in zip(outputs, specs)])

    _seen, q, k, v, *_bias = operands
    finite_q, finite_k, finite_v = (reductions.all(isfinite(x)) for x in (q, k, v))
    return cond_op.apply(
        finite_q & finite_k & finite_v,
        *operands,
        if_true=subprogram(none_affected, (), operands),
        if_false=subprogram(some_affected, (), operands),
    )


define("non_finite_attention", _non_finite_attention)
