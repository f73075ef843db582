"""The `Engine` base class, through which the checker runs and differentiates f in any library.

A *flat function* maps a list of one library's arrays to another such list. The *checked* inputs are
those whose gradients are under test, and are given by their positions in that list.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from unified_api.core import trees
from unified_api.errors import ArgumentError
from unified_api.gradients.checker.engines.precision import Array

FlatFunction: TypeAlias = Callable[[Sequence[Any]], list[Any]]
"""A function from a list of an engine's own arrays to another such list."""

Pullback: TypeAlias = Callable[[Sequence[Array]], list[Array | None]]
"""A function from one cotangent per output to one gradient, or None, per checked input.

It is valid until f runs again.
"""

OutputsAndTangents: TypeAlias = tuple[list[Array], list[Array]]
"""The outputs as forward mode computes them, and their tangents."""


class BrokenContract(Exception):
    """The backward did something that is wrong whatever it returns, such as overwriting an input.

    `argument` names the input concerned, and is empty if that is not known.
    """

    def __init__(self, problem: str, argument: str = "") -> None:
        super().__init__(problem)
        self.argument = argument


class NotDifferentiable(Exception):
    """The engine cannot differentiate f."""


class MissingRule(NotDifferentiable):
    """An op lacks the rule for forward mode or for reverse mode. The other mode may still work."""


class WrongGradientCount(ArgumentError):
    """A `vjp` does not return one gradient per argument."""


class FlatTree(NamedTuple):
    """The leaves of a tree, their paths, and a function that builds the tree from new leaves."""

    leaves: list[Any]
    names: list[str]
    rebuild: Callable[[Any], Any]


def join_trees(subtrees: Sequence[FlatTree], build: Callable[[list[Any]], Any]) -> FlatTree:
    """Return the flat form of the tree that `build` makes from a list of these subtrees."""

    def rebuild(leaves: Any) -> Any:
        remaining = iter(leaves)
        children = []
        for subtree in subtrees:
            own_leaves = list(itertools.islice(remaining, len(subtree.leaves)))
            children.append(subtree.rebuild(own_leaves))
        return build(children)

    leaves = [leaf for subtree in subtrees for leaf in subtree.leaves]
    names = [name for subtree in subtrees for name in subtree.names]
    return FlatTree(leaves, names, rebuild)


def split_outputs_and_tangents(arrays: list[Array]) -> OutputsAndTangents:
    """Split a list that holds the outputs and then their tangents."""
    count = len(arrays) // 2
    return arrays[:count], arrays[count:]


class Engine(ABC):
    """Runs and differentiates flat functions in one library, taking and returning NumPy arrays.

    A complex gradient is the direction of steepest ascent, whatever the library's own convention.

    Attributes:
        has_layouts: Whether f can see the strides of its inputs, and so could mishandle them.
        randomness_follows_layout: Whether f draws random numbers that the library assigns in
            memory order, so that another layout rightly gives other values.
        has_autodiff: Whether a library derives the backward from f. Such a backward can depend on
            which inputs need a gradient and which outputs have a cotangent.
        must_override_casts: Whether f names narrow dtypes itself, so that float64 inputs are not
            enough to make it run in float64.
        wide: Whether f should run in float64. It is set before each call.
        layout: The name of the memory layout that the inputs should have, or None for the layout
            that the caller gave them. It is set before each call.
    """

    has_layouts = False
    randomness_follows_layout = False
    has_autodiff = True
    must_override_casts = False
    wide = False
    layout: str | None = None

    @property
    def is_overriding_casts(self) -> bool:
        """Whether this call replaces the narrow dtypes that f names by float64."""
        return self.wide and self.must_override_casts

    def flatten(self, tree: Any, name: str) -> FlatTree:
        """Flatten a tree. The paths of its leaves start with `name`."""
        leaves, structure = trees.flatten(tree)
        return FlatTree(leaves, trees.paths(tree, name), structure.unflatten)

    def leaves(self, tree: Any) -> list[Any]:
        """Return the leaves that `flatten` would, without the cost of naming them."""
        return trees.leaves(tree)

    def to_numpy(self, leaf: Any) -> Array | None:
        """Return the value of an array or a float, or None if the leaf cannot be an input."""
        if isinstance(leaf, float | complex) or hasattr(leaf, "__array__"):
            return np.asarray(leaf)
        return None

    def dtype(self, leaf: Any) -> np.dtype[Any] | None:
        """Return the dtype of an array or a number, even a traced one. Anything else gives None."""
        if isinstance(leaf, int | float | complex):
            return np.dtype(type(leaf))
        dtype = getattr(leaf, "dtype", None)
        return dtype if isinstance(dtype, np.dtype) else None

    def as_constant(self, leaf: Any) -> Any:
        """Return what f receives for a leaf that is not differentiated."""
        return leaf

    @abstractmethod
    def evaluate(self, function: FlatFunction, arrays: Sequence[Array]) -> list[Array]:
        """Return the outputs of `function`, without differentiating it or changing `arrays`."""

    @abstractmethod
    def linearize(
        self, function: FlatFunction, arrays: Sequence[Array], checked: Sequence[int]
    ) -> tuple[list[Array], Pullback]:
        """Return the outputs under differentiation, and a pullback that can be called often."""

    @abstractmethod
    def backward_function(
        self, function: FlatFunction, num_inputs: int, checked: Sequence[int]
    ) -> FlatFunction:
        """Return a flat function that takes the inputs and then cotangents, and gives gradients."""

    def push_forward(
        self, function: FlatFunction, arrays: Sequence[Array], tangents: dict[int, Array]
    ) -> OutputsAndTangents:
        """Run `function` in forward mode. `tangents` maps positions of inputs to their tangents."""
        raise MissingRule("there is no forward rule")
