"""Running code without letting it change any state."""

from typing import final

from unified_api.core import Attrs, Cell, Layer, Op, Program, Tensor, Tensors
from unified_api.core.program import without_effects
from unified_api.tracing.debug.compare import first_difference


@final
class Sandbox(Layer):
    """Keeps assignments to itself and drops effects, so every run starts from the same state.

    Enter it before any tape. `values` holds what was assigned, and may be filled in beforehand to
    stand in for variables' values. `reads` lists the variables that were read, in order.
    """

    def __init__(self, values: dict[Cell, Tensor] | None = None) -> None:
        self.values = dict(values or {})
        self.reads: dict[Cell, None] = {}
        self._local: set[Cell] = set()  # made in here, so they are no part of the state

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        if op.multiple:
            if op.effect:
                return ()
            attrs = without_effects(attrs)
        return self.parent.execute(op, inputs, attrs)

    def call(self, program: Program, inputs: Tensors) -> Tensors:
        return self.parent.call(program.without_effects, inputs)

    def read(self, variable: Cell) -> Tensor:
        if variable not in self._local:
            self.reads[variable] = None
        value = self.values.get(variable)
        return self.parent.read(variable) if value is None else Tensor(value._data, value.spec)

    def write(self, variable: Cell, value: Tensor) -> None:
        if variable in self._local:
            self.parent.write(variable, value)
        else:
            self.values[variable] = value

    def declare(self, variable: Cell, value: Tensor) -> None:
        self._local.add(variable)
        self.parent.declare(variable, value)

    def difference(self, expected: "Sandbox") -> str | None:
        """How the state that this run would have left first differs from another's."""
        for variable in {**expected.values, **self.values}:
            finals = (box.values.get(variable, variable) for box in (self, expected))
            root = f"the final value of a Variable of {variable.spec}"
            if difference := first_difference(*finals, root=root):
                return difference
        return None
