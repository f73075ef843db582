"""Running code without letting it change any state."""

from typing import final

from unified_api.core import Attrs, Cell, Op, Program, Tensor, Tensors
from unified_api.core.program import without_effects
from unified_api.tracing.debug.compare import first_difference
from unified_api.tracing.nested.local_variables import LocalVariablesLayer


@final
class Sandbox(LocalVariablesLayer):
    """Keeps assignments to itself and drops effects, so every run starts from the same state.

    Enter it before any tape. `values` holds what was assigned, and may be filled in beforehand to
    stand in for variables' values. `reads` lists the variables that were read, in order.
    """

    def __init__(self, values: dict[Cell, Tensor] | None = None) -> None:
        super().__init__()
        self.values = dict(values or {})
        self.reads: dict[Cell, None] = {}

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        if op.multiple:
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
        return self.parent.read(variable) if value is None else Tensor(value._data, value.spec)

    def write(self, variable: Cell, value: Tensor) -> None:
        if variable in self.local_variables:
            self.parent.write(variable, value)
        else:
            self.values[variable] = value

    def difference(self, expected: "Sandbox") -> str | None:
        """How the state that this run would have left first differs from another's."""
        for variable in {**expected.values, **self.values}:
            finals = (box.values.get(variable, variable) for box in (self, expected))
            root = f"the final value of a Variable of {variable.spec}"
            if difference := first_difference(*finals, root=root):
                return difference
        return None
