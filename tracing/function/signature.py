"""The arguments of a call to a `function`: which are traced, and the key that they make."""

import types
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, final

import numpy as np

from unified_api.core import Tensor, TensorSpec, WeakScalar, current, dtypes, make_spec
from unified_api.core.backend import owner
from unified_api.core.equality import Same, static_key
from unified_api.core.static import SLOT, Template
from unified_api.core.trees import (
    Matcher,
    Structure,
    are_leaves,
    exactly,
    fixed_leaves,
    flatten,
    map_leaves,
)
from unified_api.errors import ArgumentError, ArgumentTypeError
from unified_api.ops.tensor.conversion import to_numpy, to_tensor
from unified_api.ops.tensor.idle_gradient import IdleGradient
from unified_api.tracing.callables import parameters_of, positional_names

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_STRUCTURE = "the structure of the arguments"
_WRAPPERS: tuple[Any, ...] = (WeakScalar, IdleGradient)  # which the body gets as they were given


class Call(NamedTuple):
    """One call, flattened. The key is the structure followed by a part for each leaf."""

    key: tuple[Hashable, ...]
    structure: Structure
    leaves: list[Any]
    tensors: list[Tensor]

    @property
    def specs(self) -> list[TensorSpec]:
        return [x.spec for x in self.tensors]

    @property
    def template(self) -> Template:
        return Template(self.structure, [SLOT if isinstance(x, Tensor) else x for x in self.leaves])

    @property
    def static(self) -> list[Any]:
        return [x for x in self.leaves if not isinstance(x, Tensor)] + fixed_leaves(self.structure)

    @property
    def identified(self) -> list[Any]:
        """The objects whose ids are in the key, which means nothing once one of them has died."""
        pairs = zip(self.leaves, self.key[1:])
        objects = [x for x, part in pairs if type(part) is int or type(x) is types.MethodType]
        return [x.__self__ if type(x) is types.MethodType else x for x in objects]

    def rebuild(self, parameters: Sequence[Tensor]) -> Any:
        """The `(args, kwargs)` with the parameters in place of the tensors, inside their trace."""
        if parameters:
            parameters[0]._data.trace._arguments.update(zip(parameters, self.tensors))
        kinds: list[Any] = [type(x) for x in self.leaves if isinstance(x, Tensor)]
        pairs = zip(parameters, kinds)
        return self.template.fill([kind(x) if kind in _WRAPPERS else x for x, kind in pairs])

    def labels(self, names: Sequence[str]) -> list[str]:
        """What a function with these positional parameters calls each leaf, as `params['w']`."""
        labels = []
        for accessor in self.structure.accessors():
            name = accessor[1].entry
            if accessor[0].entry == 0:
                name = names[name] if name < len(names) else f"args[{name}]"
            labels.append(accessor[2:].codify(name))
        return labels

    def tensor_labels(self, labels: Sequence[str]) -> list[str]:
        return [label for label, x in zip(labels, self.leaves) if isinstance(x, Tensor)]

    def describe(self, labels: Sequence[str]) -> dict[str, Any]:
        """The signature, for `explain`."""
        parts = [x.spec if isinstance(x, Tensor) else _brief(x) for x in self.leaves]
        return {**dict(zip(labels, parts)), _STRUCTURE: str(self.structure)}


def flatten_call(arguments: Arguments, *, specs: bool = False) -> Call:
    """Flatten `(args, kwargs)`. With `specs`, a `TensorSpec` may stand for a tensor."""
    leaves, structure = flatten(arguments)
    if specs:
        leaves = list(map(_example, leaves))
    return _call_of(leaves, structure, exactly(structure))


def _example(leaf: Any) -> Any:
    """A tensor stands for any of its spec, even if it is passed twice."""
    if type(leaf) is Tensor:
        return Tensor(leaf._data, leaf.spec)
    return Tensor(None, leaf) if isinstance(leaf, TensorSpec) else leaf


def _call_of(leaves: list[Any], structure: Structure, first: Hashable) -> Call:
    key: list[Any] = [first]
    tensors = []
    for index, leaf in enumerate(leaves):
        if (kind := type(leaf)) is not Tensor:
            if kind is np.ndarray and leaf.dtype in dtypes.ALL:
                leaf = _host_tensor(leaf)
            elif isinstance(leaf, (np.ndarray, np.generic)):
                leaf = _host_tensor(to_numpy(leaf))
            elif kind in _WRAPPERS:
                tensors.append(leaf._tensor())
                key.append((kind, leaf.spec))
                continue
            elif isinstance(leaf, Tensor) or owner(leaf):
                leaf = to_tensor(leaf)
            else:
                key.append(_static_part(leaf))
                continue
            leaves[index] = leaf
        tensors.append(leaf)
        key.append(leaf.spec)
    return Call(tuple(key), structure, leaves, tensors)


def _static_part(leaf: Any) -> Hashable:
    """An object that counts by identity is there as its id, so that the key does not keep it."""
    if isinstance(leaf, TensorSpec):
        raise ArgumentTypeError("a TensorSpec has no values to run on; pass it to .trace()")
    if type(leaf) is types.MethodType:
        return leaf.__func__, id(leaf.__self__)
    return id(leaf) if type(part := static_key(leaf)) is Same else part


@final
class Flattener:
    """`flatten_call` for one function, which is nearly always called with the same kind of tree.

    Checking a tree against the first one's structure is several times quicker than discovering it.
    """

    def __init__(self) -> None:
        self._known: Matcher | None = None

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        if (known := self._known) and (leaves := known.parts((args, kwargs))) is not None:
            specs = [x.spec for x in leaves if type(x) is Tensor]
            if len(specs) == len(leaves):
                return Call((known.structure, *specs), known.structure, leaves, leaves)
            if are_leaves(leaves):
                return _call_of(leaves, known.structure, known.structure)
        call = flatten_call((args, kwargs))
        self._known = known or Matcher(call.structure)
        return call


def _host_tensor(array: np.ndarray) -> Tensor:
    """The array as it is: a compiled call takes it to its device faster than `asarray` would."""
    if current().tracing:
        return current().constant(array)
    return Tensor(array.view(), make_spec(array.shape, array.dtype), True)


@final
class Dynamic:
    """The arguments whose Python numbers are traced."""

    def __init__(
        self, function: Callable[..., Any], wanted: Iterable[str | int] | str | int
    ) -> None:
        wanted = [wanted] if isinstance(wanted, str | int) else list(wanted)
        names, parameters = positional_names(function), parameters_of(function)
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.wanted = wanted
        self._names = {names[x] if isinstance(x, int) and x < len(names) else x for x in wanted}
        self._positions = {i for i, name in enumerate(names) if name in self._names}
        self._positions |= {x for x in wanted if isinstance(x, int)}
        for name in wanted:
            if isinstance(name, str) and not takes_any and name not in [p.name for p in parameters]:
                raise ArgumentError(
                    f"function: `dynamic` names {name!r}, but the parameters are "
                    f"{[p.name for p in parameters]}"
                )

    def mark(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """The arguments with those numbers as weak scalars."""
        return (
            tuple([_weaken(x) if i in self._positions else x for i, x in enumerate(args)]),
            {name: _weaken(x) if name in self._names else x for name, x in kwargs.items()},
        )


def _weaken(x: Any) -> Any:
    if type(x) in dtypes.DEFAULTS:
        array = np.array(x) if type(x) is float else to_numpy(x, dtypes.DEFAULTS[type(x)])
        return WeakScalar(_host_tensor(array))
    return map_leaves(lambda leaf: _weaken(leaf) if type(leaf) in dtypes.DEFAULTS else leaf, x)


def explain(old: dict[str, Any], new: dict[str, Any], rebound: str | None) -> str:
    """Why a function was traced again, and what to do about it."""
    if rebound is not None:
        return (
            f"`{rebound}`, which its body reads, keeps changing. "
            "Pass it as an argument, or keep it in a ua.Variable."
        )
    for label, now in new.items():
        before = old.get(label, "absent")
        if before == now:
            continue
        if label == _STRUCTURE:
            fix = "Keep it the same from call to call"
        elif isinstance(now, TensorSpec):
            fix = "Pad to a few sizes, or use .trace(ua.TensorSpec(...)) with None for that size"
            before, now = (
                f"{x} {x.shape}" if isinstance(x, TensorSpec) else x for x in (before, now)
            )
        else:
            name = label.partition("[")[0].partition(".")[0]
            fix = f"If it is a number, pass dynamic=[{name!r}]; else reuse one object"
        return f"argument `{label}` was {before} and is now {now}. {fix}."
    return "a static argument is a new object at each call. Reuse one object."


def _brief(value: Any) -> str:
    plain = type(value) in dtypes.DEFAULTS or type(value) is str
    return repr(value)[:60] if plain else f"<{type(value).__name__} at {id(value):#x}>"
