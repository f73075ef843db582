"""The ops behind `remat` in a graph."""

from collections.abc import Callable, Sequence

from unified_api.core import Op, Program, Tensor, Tensors, TensorSpec
from unified_api.core.program import call_op
from unified_api.core.types import R
from unified_api.ops.manipulation import reshape_op
from unified_api.tracing.builder import specialize
from unified_api.tracing.tracing_context import trace


def _rebuild(*inputs: Tensor, program: Program) -> Tensors:
    return remat_op.apply(*inputs, program=specialize(program, (), inputs))


# A call whose backward keeps nothing but its inputs. Lowering inlines it.
remat_op = Op(
    "remat",
    call_op.infer,
    attrs=call_op.attrs,
    definition=call_op.definition,
    multiple=True,
    rebuild=_rebuild,
)


def _same(*specs: TensorSpec) -> Sequence[TensorSpec]:
    return specs


# Its inputs, as values that no compiler can tell are the same, nor have before all are there.
second_run_op = Op(
    "second_run",
    _same,
    definition=lambda *inputs: [reshape_op(x, shape=x.shape) for x in inputs],
    multiple=True,
    linear=True,
)


def traced_remat(function: Callable[[], R]) -> R:
    """Record `function()` as one `remat` node."""
    graph = trace(function, name="remat")
    return graph._run((), call=lambda program, inputs: remat_op.apply(*inputs, program=program))  # type: ignore[no-any-return]
