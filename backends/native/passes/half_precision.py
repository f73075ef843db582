"""A pass that makes each op on float16 or bfloat16 compute in float32, and round its result.

That is what NumPy does, so the results are the same, and sums and products accumulate in float32.
Afterwards a half-precision value is only moved, selected or converted. The conversions fuse like
any other elementwise op, so memory still holds two bytes for each element.
"""

from collections.abc import Callable
from typing import final

from unified_api.backends.native.passes.distinct_indices import has_distinct_indices
from unified_api.backends.native.passes.dtype_search import uses_dtypes
from unified_api.core import Attrs, Op, Program, Tensor, Tensors, dtypes
from unified_api.core.lowering import OpPredicate, Rewriter
from unified_api.core.program import map_programs
from unified_api.ops.elementwise import add, maximum, minimum, multiply
from unified_api.ops.indexing.declarations import gather_op, scatter_set_op
from unified_api.ops.reductions import widened
from unified_api.ops.tensor.conversion import cast

# The elementwise ops that native code can run on the bits of half-precision values.
_TAKE_HALVES = frozenset({"astype", "nextafter", "where"})
# How each kind of scatter combines an element with an update.
_SCATTER_COMBINERS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "scatter_add": add,
    "scatter_multiply": multiply,
    "scatter_max": maximum,
    "scatter_min": minimum,
}


def widen_halves(program: Program, takes_any_dtype: OpPredicate) -> Program:
    """Return the program with its half-precision arithmetic in float32, in nested programs too.

    The ops that `takes_any_dtype` accepts are left as they are.
    """
    if not uses_dtypes(program, dtypes.HALF):
        return program
    return _HalfWidener(takes_any_dtype).rewrite(program)


@final
class _HalfWidener(Rewriter):
    """Records each op on half-precision values between conversions to float32 and back."""

    def __init__(self, takes_any_dtype: OpPredicate) -> None:
        super().__init__()
        self._takes_any_dtype = takes_any_dtype

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        attrs = map_programs(lambda nested: widen_halves(nested, self._takes_any_dtype), attrs)
        has_halves = any(x.dtype in dtypes.HALF for x in inputs)
        keeps_halves = op.host or op.rebuild or op.name in _TAKE_HALVES or self._takes_any_dtype(op)
        if keeps_halves or not has_halves:
            return super().execute(op, inputs, attrs)
        if op.name in _SCATTER_COMBINERS:
            x, updates, *indices = inputs
            # If nothing accumulates, the rest of `x` need not be converted.
            if has_distinct_indices(x, indices):
                combined = _SCATTER_COMBINERS[op.name](gather_op(x, *indices), updates)
                return (scatter_set_op(x, combined, *indices),)
        specs = op.output_specs([x.spec for x in inputs], attrs)
        outputs = super().execute(op, tuple(map(widened, inputs)), attrs)
        return tuple([cast(y, spec.dtype) for y, spec in zip(outputs, specs)])
