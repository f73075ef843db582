"""The subject of a check: a function from a list of NumPy arrays to another, and its inputs.

This is all that the measuring and judging parts of the checker see of the user's function f. A
subject is immutable, and variants of it, such as f in float64, come from `dataclasses.replace`.
"""

import dataclasses
from collections.abc import Callable, Sequence

from unified_api.gradients.checker.engines.call_budget import Budget
from unified_api.gradients.checker.engines.interface import (
    Engine,
    FlatFunction,
    OutputsAndTangents,
    Pullback,
)
from unified_api.gradients.checker.engines.precision import DOUBLE, Array, Precision


@dataclasses.dataclass(frozen=True)
class Input:
    """A floating-point or complex array that f depends on.

    Attributes:
        name: Its path, such as `params['w']`.
        value: Its value at the point that is checked.
        checked: Whether its gradient is under test.
        constraint: "positive" or "symmetric" if it must stay so when it is perturbed.
        is_cotangent: Whether it is a cotangent, which is an input when a backward is under test.
        fixed_rows: The rows that f declares to be constants, such as an embedding's padding row.
            They are never perturbed.
    """

    name: str
    value: Array
    checked: bool = True
    constraint: str | None = None
    is_cotangent: bool = False
    fixed_rows: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True)
class Subject:
    """A function under test, with the engine that runs it and supplies its claimed gradient.

    Attributes:
        engine: Runs and differentiates `function`.
        function: f, from a list of the engine's arrays to another such list.
        inputs: The inputs of `function`. An input's index in this list is its *position*.
        output_names: The path of each output.
        budget: Counts every call of `function`.
        find_inner_precision: Returns the lowest precision in which f computes at the given inputs.
        reference: A trusted implementation, whose derivatives are measured in place of f's.
        order: 1 for f itself, and 2 for its backward.
        forward: Whether forward mode is under test, and not reverse mode.
        wide: Whether f runs in float64.
        layout: The name of the inputs' memory layout, or None for the caller's layout.
    """

    engine: Engine
    function: FlatFunction
    inputs: Sequence[Input]
    output_names: Sequence[str]
    budget: Budget
    find_inner_precision: Callable[[Sequence[Array]], Precision] = lambda arrays: DOUBLE
    reference: Callable[[Sequence[Array]], list[Array]] | None = None
    order: int = 1
    forward: bool = False
    wide: bool = False
    layout: str | None = None

    @property
    def checked(self) -> list[int]:
        """The positions of the inputs whose gradients are under test."""
        return [position for position, each in enumerate(self.inputs) if each.checked]

    @property
    def arrays(self) -> list[Array]:
        """The values of all inputs, checked or not."""
        return [each.value for each in self.inputs]

    def evaluate(self, arrays: Sequence[Array]) -> list[Array]:
        """Return the outputs at these inputs."""
        self.budget.spend()
        self._configure_engine()
        return self.engine.evaluate(self.function, arrays)

    def linearize(self, arrays: Sequence[Array]) -> tuple[list[Array], Pullback]:
        """Return the outputs, and the function from their cotangents to the checked gradients."""
        self.budget.spend()
        self._configure_engine()
        return self.engine.linearize(self.function, arrays, self.checked)

    def push_forward(
        self, arrays: Sequence[Array], tangents: dict[int, Array]
    ) -> OutputsAndTangents:
        """Run forward mode. `tangents` maps positions of inputs to their tangents."""
        self.budget.spend()
        self._configure_engine()
        return self.engine.push_forward(self.function, arrays, tangents)

    def inner_precision(self, arrays: Sequence[Array]) -> Precision:
        """Return the lowest precision on any path from these inputs to the outputs."""
        self._configure_engine()  # finding the precision may run f
        return self.find_inner_precision(arrays)

    def checking_only(self, positions: Sequence[int]) -> "Subject":
        """Return this subject with only the inputs at these positions checked."""
        inputs = [
            dataclasses.replace(each, checked=position in positions)
            for position, each in enumerate(self.inputs)
        ]
        return dataclasses.replace(self, inputs=inputs)

    def backward_as_subject(self, cotangents: Sequence[Array]) -> "Subject":
        """Return the backward as a function of the inputs and the cotangents, for second order."""
        num_inputs = len(self.inputs)
        cotangent_inputs = [
            Input(f"cotangent of {name}", value, is_cotangent=True)
            for name, value in zip(self.output_names, cotangents)
        ]
        return Subject(
            engine=self.engine,
            function=self.engine.backward_function(self.function, num_inputs, self.checked),
            inputs=[*self.inputs, *cotangent_inputs],
            output_names=[f"gradient of {self.inputs[position].name}" for position in self.checked],
            budget=self.budget,
            find_inner_precision=lambda arrays: self.find_inner_precision(arrays[:num_inputs]),
            order=self.order + 1,
        )

    def _configure_engine(self) -> None:
        """Set the engine, which all variants of a subject share, to this precision and layout."""
        self.engine.wide = self.wide
        self.engine.layout = self.layout
