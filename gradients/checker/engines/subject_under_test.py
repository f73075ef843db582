"""What the checker knows of a function: flat lists of NumPy arrays, in and out."""

import dataclasses
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from unified_api.core import trees as structure
from unified_api.errors import ArgumentError
from unified_api.gradients.checker.engines.call_budget import Budget
from unified_api.gradients.checker.engines.precision import DOUBLE, Array, Precision

Flat: TypeAlias = Callable[[Sequence[Any]], list[Any]]
"""A function from a list of an engine's own arrays to another such list."""
Pullback: TypeAlias = Callable[[Sequence[Array]], list[Array | None]]
"""From a cotangent per output to a gradient or None per checked input. It lasts until f is run."""
Pushed: TypeAlias = tuple[list[Array], list[Array]]
"""The outputs as forward mode computes them, and their tangents."""


class BrokenContract(Exception):
    """The backward did something that no backward may do, whatever numbers it returns."""

    def __init__(self, problem: str, argument: str = "") -> None:
        super().__init__(problem)
        self.argument = argument


class NotDifferentiable(Exception):
    """The engine has no gradient to offer."""


class MissingRule(NotDifferentiable):
    """Some op has no rule for this direction, though it may have one for the other."""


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
    fixed_rows: tuple[int, ...] = ()
    """Rows that f declares to be constants, such as an embedding's padding. They are not moved."""


class Opened(NamedTuple):
    """The leaves of a tree, their paths, and what makes such a tree of other leaves."""

    leaves: list[Any]
    names: list[str]
    rebuild: Callable[[Any], Any]


def joined(trees: Sequence[Opened], build: Callable[[list[Any]], Any]) -> Opened:
    """The tree that `build` makes of these subtrees."""

    def rebuild(leaves: Any) -> Any:
        rest = iter(leaves)
        return build([x.rebuild([*itertools.islice(rest, len(x.leaves))]) for x in trees])

    leaves = [leaf for tree in trees for leaf in tree.leaves]
    return Opened(leaves, [name for tree in trees for name in tree.names], rebuild)


class Engine(ABC):
    """How one library runs and differentiates a function.

    Complex gradients cross this interface as directions of steepest ascent.
    """

    has_layouts = False
    """Whether f can tell how its inputs lie in memory."""
    draws_by_layout = False
    """Whether f draws random numbers, which the library hands out in the order of memory."""
    records = True
    """Whether it builds the backward, and so knows which inputs and outputs are wanted."""
    wide = False
    """Set before each call: whether all of f should run in double precision."""
    casts = False
    """Whether a wide call has to override the dtypes that f names, since wide inputs won't do."""
    layout: str | None = None
    """Set before each call: the layout of the inputs, unless it is the caller's."""

    @property
    def overrides(self) -> bool:
        return self.wide and self.casts

    def open(self, tree: Any, name: str) -> Opened:
        leaves, found = structure.flatten(tree)
        return Opened(leaves, structure.paths(tree, name), found.unflatten)

    def leaves(self, tree: Any) -> list[Any]:
        return structure.leaves(tree)

    def to_numpy(self, leaf: Any) -> Array | None:
        """The value of an array or a number. None for anything else."""
        if isinstance(leaf, float | complex) or hasattr(leaf, "__array__"):
            return np.asarray(leaf)
        return None

    def dtype(self, leaf: Any) -> np.dtype[Any] | None:
        """The dtype of a result, which may have no value yet. None if it is no array or number."""
        if isinstance(leaf, int | float | complex):
            return np.dtype(type(leaf))
        dtype = getattr(leaf, "dtype", None)
        return dtype if isinstance(dtype, np.dtype) else None

    def constant(self, leaf: Any) -> Any:
        """What f receives for an argument that is not differentiated."""
        return leaf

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

    def push_forward(
        self, function: Flat, arrays: Sequence[Array], tangents: dict[int, Array]
    ) -> Pushed:
        """Runs `function` in forward mode, with tangents for the inputs at some positions."""
        raise MissingRule("there is no forward rule")


@dataclasses.dataclass(frozen=True)
class Subject:
    """A function under test, with the engine that claims to know its gradient."""

    engine: Engine
    function: Flat
    inputs: Sequence[Input]
    output_names: Sequence[str]
    budget: Budget
    inner: Callable[[Sequence[Array]], Precision] = lambda arrays: DOUBLE
    """The coarsest precision on the way from such inputs to the outputs."""
    reference: Callable[[Sequence[Array]], list[Array]] | None = None
    """A trusted function, whose slopes are measured in place of this one's."""
    order: int = 1
    forward: bool = False
    """Whether the claim is that of the forward rule."""
    wide: bool = False
    layout: str | None = None

    @property
    def checked(self) -> list[int]:
        return [position for position, each in enumerate(self.inputs) if each.checked]

    @property
    def arrays(self) -> list[Array]:
        return [each.value for each in self.inputs]

    def evaluate(self, arrays: Sequence[Array]) -> list[Array]:
        self.budget.spend()
        return self._engine().evaluate(self.function, arrays)

    def linearize(self, arrays: Sequence[Array]) -> tuple[list[Array], Pullback]:
        self.budget.spend()
        return self._engine().linearize(self.function, arrays, self.checked)

    def push_forward(self, arrays: Sequence[Array], tangents: dict[int, Array]) -> Pushed:
        self.budget.spend()
        return self._engine().push_forward(self.function, arrays, tangents)

    def inner_precision(self, arrays: Sequence[Array]) -> Precision:
        self._engine()  # `inner` runs f on it
        return self.inner(arrays)

    def only(self, positions: Sequence[int]) -> "Subject":
        """With just these inputs checked."""
        numbered = enumerate(self.inputs)
        inputs = [dataclasses.replace(each, checked=n in positions) for n, each in numbered]
        return dataclasses.replace(self, inputs=inputs)

    def differentiated(self, cotangents: Sequence[Array]) -> "Subject":
        """The backward as a subject of its own: a function of the inputs and the cotangents."""
        count = len(self.inputs)
        named = zip(self.output_names, cotangents)
        seeds = [Input(f"cotangent of {name}", value, is_cotangent=True) for name, value in named]
        return Subject(
            self.engine,
            self.engine.backward(self.function, count, self.checked),
            [*self.inputs, *seeds],
            [f"gradient of {self.inputs[position].name}" for position in self.checked],
            self.budget,
            lambda arrays: self.inner(arrays[:count]),
            order=self.order + 1,
        )

    def _engine(self) -> Engine:
        """The engine, set to this subject's precision and layout."""
        self.engine.wide, self.engine.layout = self.wide, self.layout
        return self.engine
