"""The context layers through which the checker watches and alters a model in our own ops.

Here a *custom op* is a call of a `custom_op` or of a `custom_gradient` function. A *surrogate* is a
custom op whose backward is not meant to be true, such as a straight-through estimator.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from unified_api.core import Attrs, Cell, Layer, Op, Program, Tensor, Tensors
from unified_api.core.context import run_under
from unified_api.gradients.checker.engines.own_ops.padding_rows import padding_rows
from unified_api.gradients.checker.engines.precision import (
    Array,
    Precision,
    is_checkable_dtype,
    result_precision,
    widest,
)
from unified_api.ops.markers import identity
from unified_api.ops.tensor.conversion import astype_op
from unified_api.tracing.debug.constant_rows import declare_constant_row
from unified_api.tracing.nested.fixed_point import fixed_point_op
from unified_api.tracing.nested.unrolling import UNROLLED


class ExecutedCustomOp(NamedTuple):
    """One execution of a custom op. `function` is the user's `custom_op` or `custom_gradient`."""

    function: Any
    op: Op
    inputs: Tensors
    attrs: Attrs
    outputs: Tensors


def _custom_function(op: Op, attrs: Attrs) -> Any:
    """Return the user's `custom_op` or `custom_gradient` behind an op, or None for another op."""
    if op.name == "custom_op":
        return attrs["op"]
    if op.name == "custom_gradient":
        return attrs["backward"].function
    return None


class ModelObserver(Layer):
    """Records what a model does while it runs, and declares the padding rows of its graphs.

    Args:
        unroll: Run control-flow ops as Python, so that the custom ops inside them are seen too.
            Such ops occur even in an eager run: in a loaded graph, or in a mapped fixed point.

    Attributes:
        custom_ops: Each execution of a custom op.
        created_variables: The variables that the model creates, which are no inputs of it.
        fixed_point_steps: The outputs of one more step from each differentiated fixed point. The
            gradient of a fixed point uses that step, and so the custom ops in it.
    """

    def __init__(self, unroll: bool = False) -> None:
        self.custom_ops: list[ExecutedCustomOp] = []
        self.created_variables: set[Cell] = set()
        self.fixed_point_steps: list[Tensor] = []
        self._unroll = unroll
        self._copied_from: dict[Any, Any] = {}  # the source of each copy, cast and variable read

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        if self._unroll and op in UNROLLED:
            return tuple(run_under(self, lambda: UNROLLED[op](*inputs, **attrs)))
        outputs = self.parent.execute(op, inputs, attrs)
        if op in (identity, astype_op):
            self._copied_from[outputs[0]] = inputs[0]
        function = _custom_function(op, attrs)
        if function is not None:
            self.custom_ops.append(ExecutedCustomOp(function, op, inputs, attrs, outputs))
        if op is fixed_point_op and any(map(self.is_recording, outputs)):
            parameters = inputs[len(outputs) :]
            self.fixed_point_steps += run_under(self, attrs["step"].replay, outputs + parameters)
        return outputs

    def call(self, program: Program, inputs: Tensors) -> Tensors:
        for position, row in padding_rows(program):
            declare_constant_row(inputs[position], row)
        return super().call(program, inputs)

    def read(self, variable: Cell) -> Tensor:
        value = self.parent.read(variable)
        self._copied_from[value] = variable
        return value

    def declare(self, variable: Cell, value: Tensor) -> None:
        self.created_variables.add(variable)
        self.parent.declare(variable, value)

    def copy_sources(self, value: Any) -> set[Any]:
        """Return a tensor or a variable, with all that it was copied, cast or read from."""
        sources = set()
        while value is not None and value not in sources:
            sources.add(value)
            value = self._copied_from.get(value)
        return sources


class PrecisionTracker(Layer):
    """Keeps in `precisions` the lowest precision on the way from the inputs to each tensor."""

    def __init__(self, input_precisions: Mapping[Tensor, Precision]) -> None:
        self.precisions: dict[Tensor, Precision | None] = dict(input_precisions)

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        outputs = self.parent.execute(op, inputs, attrs)
        for output in outputs:
            operands = map(self.precisions.get, inputs)
            self.precisions[output] = result_precision(operands, output.dtype)
        return outputs


class CastWidener(Layer):
    """Turns every cast to a narrow float or complex dtype into a cast to 64-bit floats."""

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        if op is astype_op and is_checkable_dtype(attrs["dtype"]):
            attrs = {"dtype": widest(attrs["dtype"])}
        return self.parent.execute(op, inputs, attrs)


class Substitutions(Layer):
    """Substitutes given tensors for variables, and constants for the results of surrogates.

    The variables thereby become inputs of the model. With its surrogates held constant, the model
    has a true gradient again, along all the paths that avoid a surrogate.

    Args:
        variables: The tensor that each variable reads as, until the model assigns to it.
        surrogate_results: The results for each call of a surrogate, in the order of the calls.
    """

    def __init__(
        self, variables: dict[Cell, Tensor], surrogate_results: Iterator[Sequence[Array]]
    ) -> None:
        self._variables = variables
        self._surrogate_results = surrogate_results

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        outputs = self.parent.execute(op, inputs, attrs)
        function = _custom_function(op, attrs)
        if function is None or not function.surrogate:
            return outputs
        pairs = zip(next(self._surrogate_results), outputs, strict=True)
        return tuple(self.parent.constant(array.astype(output.dtype)) for array, output in pairs)

    def read(self, variable: Cell) -> Tensor:
        value = self._variables.get(variable)
        return self.parent.read(variable) if value is None else identity(value)

    def write(self, variable: Cell, value: Tensor) -> None:
        self._variables.pop(variable, None)
        self.parent.write(variable, value)
