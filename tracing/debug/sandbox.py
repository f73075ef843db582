"""`Sandbox`, which runs code without letting it change a variable or have an effect.

The gradient checker and the comparisons between modes run a stateful model many times, and each run
must start from the same state.
"""

from typing import final

from unified_api.core import Attrs, Cell, Op, Program, Tensor, Tensors
from unified_api.core.program import without_effects
from unified_api.tracing.debug.compare import first_difference
from unified_api.tracing.nested.local_variables import LocalVariablesLayer


@final
class Sandbox(LocalVariablesLayer):
    """A context layer that keeps assignments to itself, and drops effects such as prints.

    Enter it before any tape, so that the tape sees the sandbox's values of the variables.

    Args:
        values: Values to give for some variables, in place of their real ones.

    Attributes:
        values: The given values, updated by every assignment to an outer variable.
        reads: The outer variables that were read, as the keys of a dict, in order of first use.
    """

    def __init__(self, values: dict[Cell, Tensor] | None = None) -> None:
        super().__init__()
        self.values = dict(values or {})
        self.reads: dict[Cell, None] = {}

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        if op.multiple:  # Only such an op can be an effect, or hold a program that has one.
            if op.effect:
                return ()
            attrs = without_effects(attrs)
        return self.parent.execute(op, inputs, attrs)

    def call(self, program: Program, inputs: Tensors) -> Tensors:
        return self.parent.call(program.without_effects, inputs)

    def read(self, variable: Cell) -> Tensor:
        if variable not in self.local_variables:
            self.reads[variable] = None
        value = self.values.get(variable)
        if value is None:
            return self.parent.read(variable)
        return Tensor(value._data, value.spec)  # As in any context, each read is a new tensor.

    def write(self, variable: Cell, value: Tensor) -> None:
        if variable in self.local_variables:
            self.parent.write(variable, value)
        else:
            self.values[variable] = value

    def difference(self, expected: "Sandbox") -> str | None:
        """Describe the first variable whose final value differs in `expected`, if any does."""
        for variable in {**expected.values, **self.values}:
            difference = first_difference(
                self.values.get(variable, variable),
                expected.values.get(variable, variable),
                root=f"the final value of a Variable of {variable.spec}",
            )
            if difference:
                return difference
        return None
