"""The ops that stand for `ua.remat` in a graph.

To rematerialize a function is to keep only its inputs for the backward pass, and to compute its
intermediate values again there. That trades time for memory. `gradients/remat.py` has the public
function.
"""

from collections.abc import Callable, Sequence

from unified_api.core import Op, Program, Tensor, Tensors, TensorSpec
from unified_api.core.program import call_op
from unified_api.core.types import R
from unified_api.ops.manipulation import reshape_op
from unified_api.tracing.builder import specialize
from unified_api.tracing.tracing_context import trace


def _rebuild(*inputs: Tensor, program: Program) -> Tensors:
    return remat_op.apply(*inputs, program=specialize(program, (), inputs))


# A call of a program, whose backward pass keeps nothing but the inputs. Lowering inlines it.
remat_op = Op(
    "remat",
    call_op.infer,
    attrs=call_op.attrs,
    definition=call_op.definition,
    multiple=True,
    rebuild=_rebuild,
)


def _infer_second_run(*specs: TensorSpec) -> Sequence[TensorSpec]:
    return specs


# Returns its inputs, and is a barrier to compilers. The backward pass recomputes from its outputs.
# Without it, a compiler would merge the second run with the first, or start the second run before
# the cotangents exist. Either would keep the intermediate values in memory after all.
second_run_op = Op(
    "second_run",
    _infer_second_run,
    definition=lambda *inputs: [reshape_op(x, shape=x.shape) for x in inputs],
    multiple=True,
    linear=True,
)


def traced_remat(function: Callable[[], R]) -> R:
    """Record `function()` as one `remat` node, and return its result."""

    def record(program: Program, inputs: Tensors) -> Tensors:
        return remat_op.apply(*inputs, program=program)

    result: R = trace(function, name="remat")._run((), call=record)
    return result
