"""Flattening the arguments of a call to a `function`, and making the cache's key from them.

Arrays and tensors, at any depth of the arguments' trees, are traced: only their shapes and dtypes
are in the key. Every other leaf is *static*: its value is in the key, or else its identity.
"""

import types
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias, final

import numpy as np

from unified_api.core import Tensor, TensorSpec, WeakScalar, current, dtypes, make_spec
from unified_api.core.backend import owner
from unified_api.core.equality import ByIdentity, static_key
from unified_api.core.static import SLOT, Template
from unified_api.core.trees import (
    Matcher,
    Structure,
    are_leaves,
    flatten,
    static_leaves_in,
    structure_key,
)
from unified_api.errors import ArgumentTypeError
from unified_api.ops.tensor.conversion import to_numpy, to_tensor
from unified_api.ops.tensor.idle_gradient import IdleGradient

ArgsAndKwargs: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]

# These subclasses of `Tensor` change how ops treat a value. So the class is part of the key, and
# the body gets a traced tensor of the same class.
_MARKED_TENSOR_TYPES: tuple[Any, ...] = (WeakScalar, IdleGradient)
_MAX_MATCHERS = 3  # the first calls often differ from the others, as when a state starts as `None`


class FlatCall(NamedTuple):
    """The flattened `(args, kwargs)` of one call.

    Attributes:
        key: The cache's key: the structure, followed by one part for each leaf.
        structure: The structure of `(args, kwargs)`.
        leaves: All its leaves, with each array made a tensor.
        tensors: The tensors among those leaves, which are the arguments of the graph.
    """

    key: tuple[Hashable, ...]
    structure: Structure
    leaves: list[Any]
    tensors: list[Tensor]

    @property
    def specs(self) -> list[TensorSpec]:
        return [x.spec for x in self.tensors]

    @property
    def template(self) -> Template:
        """The arguments with their tensors taken out."""
        return Template(self.structure, [SLOT if isinstance(x, Tensor) else x for x in self.leaves])

    @property
    def static_leaves(self) -> list[Any]:
        """The leaves that are not tensors, and the values that the structure itself holds."""
        non_tensors = [x for x in self.leaves if not isinstance(x, Tensor)]
        return non_tensors + static_leaves_in(self.structure)

    @property
    def objects_keyed_by_id(self) -> list[Any]:
        """The objects whose ids are in the key. The key means nothing once one of them has died."""
        objects = []
        for leaf, key_part in zip(self.leaves, self.key[1:]):
            if type(leaf) is types.MethodType:
                objects.append(leaf.__self__)
            elif type(key_part) is int:
                objects.append(leaf)
        return objects

    def traced_arguments(self, parameters: Sequence[Tensor]) -> Any:
        """Return a copy of `(args, kwargs)` with a trace's parameters in place of the tensors."""
        if parameters:  # a tape in the trace needs to know which tensor each parameter stands for
            builder = parameters[0]._data.trace
            builder._arguments.update(zip(parameters, self.tensors))
        classes: list[Any] = [type(x) for x in self.leaves if isinstance(x, Tensor)]
        marked = [
            cls(x) if cls in _MARKED_TENSOR_TYPES else x for x, cls in zip(parameters, classes)
        ]
        return self.template.fill(marked)

    def labels(self, positional_names: Sequence[str]) -> list[str]:
        """Return what the function's own code would call each leaf, such as `params['w']`."""
        labels = []
        for accessor in self.structure.accessors():
            # The first step picks `args` or `kwargs`, and the second picks one argument.
            is_positional = accessor[0].entry == 0
            name = accessor[1].entry
            if is_positional:
                name = positional_names[name] if name < len(positional_names) else f"args[{name}]"
            labels.append(accessor[2:].codify(name))
        return labels

    def tensor_labels(self, labels: Sequence[str]) -> list[str]:
        """Given a label for each leaf, return the labels of the tensors."""
        return [label for label, x in zip(labels, self.leaves) if isinstance(x, Tensor)]


def flatten_call(arguments: ArgsAndKwargs, *, as_examples: bool = False) -> FlatCall:
    """Flatten a call. With `as_examples`, only specs matter, so a `TensorSpec` may be passed."""
    leaves, structure = flatten(arguments)
    if as_examples:
        leaves = list(map(_as_example, leaves))
    return _make_flat_call(leaves, structure, structure_key(structure))


def _as_example(leaf: Any) -> Any:
    """Return a new tensor for a spec or a tensor, so that a tensor passed twice counts as two."""
    if type(leaf) is Tensor:
        return Tensor(leaf._data, leaf.spec)
    return Tensor(None, leaf) if isinstance(leaf, TensorSpec) else leaf


def _make_flat_call(leaves: list[Any], structure: Structure, structure_key: Hashable) -> FlatCall:
    """Build the key, and replace each array in `leaves` by a tensor."""
    key: list[Any] = [structure_key]
    tensors = []
    # This runs at every call, so it is one loop that tests the commonest types first.
    for index, leaf in enumerate(leaves):
        leaf_type = type(leaf)
        if leaf_type is not Tensor:
            if leaf_type is np.ndarray and leaf.dtype in dtypes.ALL:
                leaf = host_tensor(leaf)
            elif leaf_type in _MARKED_TENSOR_TYPES:
                tensors.append(leaf._tensor())
                key.append((leaf_type, leaf.spec))
                continue
            else:
                tensor = array_as_tensor(leaf)
                if tensor is None:
                    key.append(key_of_static_leaf(leaf))
                    continue
                leaf = tensor
            leaves[index] = leaf
        tensors.append(leaf)
        key.append(leaf.spec)
    return FlatCall(tuple(key), structure, leaves, tensors)


def array_as_tensor(leaf: Any) -> Tensor | None:
    """Return an array of any library as a tensor, or `None` if the leaf is static."""
    if isinstance(leaf, np.generic) and leaf.dtype in dtypes.ALL:  # `to_numpy` would be slow
        return host_tensor(np.asarray(leaf))
    if isinstance(leaf, (np.ndarray, np.generic)):
        return host_tensor(to_numpy(leaf))
    return to_tensor(leaf) if isinstance(leaf, Tensor) or owner(leaf) else None


def key_of_static_leaf(leaf: Any) -> Hashable:
    """Return a leaf's part of the key. An id stands for an object, so as not to keep it alive."""
    if isinstance(leaf, TensorSpec):
        raise ArgumentTypeError("a TensorSpec has no values to run on; pass it to .trace()")
    if type(leaf) is types.MethodType:
        return leaf.__func__, id(leaf.__self__)
    key = static_key(leaf)
    return id(leaf) if type(key) is ByIdentity else key


@final
class CallFlattener:
    """A quicker `flatten_call` for one function, whose arguments nearly always have one structure.

    Checking a tree against an earlier call's structure is several times quicker than discovering
    it. But a check that fails is very slow, as optree prints the whole tree for its error. So a
    function whose structure keeps changing soon does without.
    """

    def __init__(self) -> None:
        self._matcher: Matcher | None = None
        self._matchers_made = 0

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> FlatCall:
        matcher = self._matcher
        if matcher:
            leaves = matcher.parts((args, kwargs))
            if leaves is not None:
                specs = [x.spec for x in leaves if type(x) is Tensor]
                if len(specs) == len(leaves):  # every leaf is already a tensor
                    return FlatCall((matcher.structure, *specs), matcher.structure, leaves, leaves)
                if are_leaves(leaves):
                    return _make_flat_call(leaves, matcher.structure, matcher.structure)
        call = flatten_call((args, kwargs))
        if matcher is None or matcher.structure != call.structure:
            self._matchers_made += 1
            self._matcher = (
                Matcher(call.structure) if self._matchers_made <= _MAX_MATCHERS else None
            )
        return call


def host_tensor(array: np.ndarray) -> Tensor:
    """Return a NumPy array as a tensor, with no copy, and without moving it to the backend.

    The compiled call moves the array to its backend faster than `asarray` would.
    """
    if current().tracing:
        return current().constant(array)
    return Tensor(array.view(), make_spec(array.shape, array.dtype), True)  # marked as borrowed
