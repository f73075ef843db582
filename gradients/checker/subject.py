"""What the checker knows of a function: flat lists of NumPy arrays in, the same out."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from unified_api.errors import ArgumentError
from unified_api.gradients.checker.budget import Budget

Array: TypeAlias = npt.NDArray[Any]
Flat: TypeAlias = Callable[[Sequence[Any]], list[Any]]
"""A function from a list of an engine's own arrays to another such list."""
Pullback: TypeAlias = Callable[[Sequence[Array]], list[Array | None]]
"""From one cotangent per output to one gradient, or None, per checked input."""


class BrokenContract(Exception):
    """The backward did something that no backward may do, whatever numbers it returns."""

    def __init__(self, problem: str, argument: str = "") -> None:
        super().__init__(problem)
        self.argument = argument


class NotDifferentiable(Exception):
    """The engine has no gradient to offer."""


class WrongGradientCount(ArgumentError):
    """A `vjp` does not return one gradient per argument."""


@dataclasses.dataclass(frozen=True)
class Input:
    """A floating-point or complex array among the arguments."""

    name: str
    value: Array
    checked: bool = True
    constraint: str | None = None
    is_cotangent: bool = False


class Engine(ABC):
    """How one library runs and differentiates a function.

    Complex gradients cross this interface as directions of steepest ascent.
    """

    def to_numpy(self, leaf: Any) -> Array | None:
        """The value of an array or a number. None for anything else."""
        if isinstance(leaf, float | complex) or hasattr(leaf, "__array__"):
            return np.asarray(leaf)
        return None

    def dtype(self, leaf: Any) -> np.dtype[Any] | None:
        """The dtype of a result, which may have no value yet. None if it is no array or number."""
        if isinstance(leaf, int | float | complex):
            return np.dtype(type(leaf))
        return np.dtype(leaf.dtype) if hasattr(leaf, "dtype") else None

    def constant(self, leaf: Any) -> Any:
        """What f receives for an argument that is not differentiated."""
        return leaf

    def is_wanted(self, leaf: Any) -> bool:
        """Whether an inexact argument is checked when the caller does not say which are."""
        return True

    def first_call(self, subject: "Subject") -> list[Array]:
        """Evaluates a subject, and learns what has to be known about it from then on."""
        return subject.evaluate(subject.arrays)

    @abstractmethod
    def evaluate(self, function: Flat, arrays: Sequence[Array]) -> list[Array]:
        """Runs `function` without differentiating it. Leaves `arrays` as they are."""

    @abstractmethod
    def linearize(
        self, function: Flat, arrays: Sequence[Array], checked: Sequence[int]
    ) -> tuple[list[Array], Pullback]:
        """The outputs under differentiation, and a pullback that can be called many times."""

    @abstractmethod
    def backward(self, function: Flat, count: int, checked: Sequence[int]) -> Flat:
        """The function from `count` inputs, followed by the cotangents, to the gradients."""


@dataclasses.dataclass(frozen=True)
class Subject:
    """A function under test, with the engine that claims to know its gradient."""

    engine: Engine
    function: Flat
    inputs: Sequence[Input]
    output_names: Sequence[str]
    budget: Budget
    order: int = 1

    @property
    def checked(self) -> list[int]:
        return [position for position, each in enumerate(self.inputs) if each.checked]

    @property
    def arrays(self) -> list[Array]:
        return [each.value for each in self.inputs]

    def evaluate(self, arrays: Sequence[Array]) -> list[Array]:
        self.budget.spend()
        return self.engine.evaluate(self.function, arrays)

    def linearize(self, arrays: Sequence[Array]) -> tuple[list[Array], Pullback]:
        self.budget.spend()
        return self.engine.linearize(self.function, arrays, self.checked)

    def differentiated(self, cotangents: Sequence[Array]) -> "Subject":
        """The backward as a subject of its own: a function of the inputs and the cotangents."""
        named = zip(self.output_names, cotangents)
        seeds = [Input(f"cotangent of {name}", value, is_cotangent=True) for name, value in named]
        backward = self.engine.backward(self.function, len(self.inputs), self.checked)
        names = [f"gradient of {self.inputs[position].name}" for position in self.checked]
        inputs = [*self.inputs, *seeds]
        return Subject(self.engine, backward, inputs, names, self.budget, self.order + 1)


def unchanged(before: Array, after: Array) -> bool:
    """Whether two arrays hold the same values, NaN included."""
    return before.shape == after.shape and before.tobytes() == after.tobytes()
