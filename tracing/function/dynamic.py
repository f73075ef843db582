"""The `dynamic` option of `function`: tracing the Python numbers in some arguments.

A Python number is normally static, so each new value needs a new trace. In a dynamic argument it
becomes a weak scalar: a tensor that, like the number, takes the dtype of what it is combined with.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, final

import numpy as np

from unified_api.core import WeakScalar, dtypes
from unified_api.core.trees import map_leaves
from unified_api.errors import ArgumentError
from unified_api.ops.tensor.conversion import to_numpy
from unified_api.tracing.callables import parameters_of, positional_names
from unified_api.tracing.function.signature import ArgsAndKwargs, host_tensor

NamesOrPositions: TypeAlias = Iterable[str | int] | str | int


@final
class DynamicArguments:
    """The dynamic parameters of one function, each of which may be passed by position or by name.

    `requested` has the names and positions as the user gave them.
    """

    def __init__(self, function: Callable[..., Any], requested: NamesOrPositions) -> None:
        self.requested = [requested] if isinstance(requested, str | int) else list(requested)
        positions = [x for x in self.requested if isinstance(x, int)]
        names = [x for x in self.requested if isinstance(x, str)]
        _check_names(function, names)
        positional = positional_names(function)
        self._names = {*names, *(positional[i] for i in positions if i < len(positional))}
        self._positions = {i for i, name in enumerate(positional) if name in self._names}
        self._positions.update(positions)

    def includes(self, key: int | str) -> bool:
        """Return whether the argument with this position or keyword is dynamic."""
        return key in (self._names if isinstance(key, str) else self._positions)

    def convert(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ArgsAndKwargs:
        """Return the arguments, with the numbers in the dynamic ones made weak scalars."""
        return (
            tuple([_to_weak_scalars(x) if i in self._positions else x for i, x in enumerate(args)]),
            {name: _to_weak_scalars(x) if name in self._names else x for name, x in kwargs.items()},
        )


def _check_names(function: Callable[..., Any], names: Iterable[str]) -> None:
    """Check that the function has a parameter with each of these names, or takes `**kwargs`."""
    parameters = parameters_of(function)
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        return
    known = [p.name for p in parameters]
    for name in names:
        if name not in known:
            raise ArgumentError(
                f"function: `dynamic` names {name!r}, but the parameters are {known}"
            )


def _to_weak_scalars(tree: Any) -> Any:
    """Return the tree with each Python number made a tensor that promotes as the number would."""
    if type(tree) in dtypes.DEFAULTS:  # a bare number is usual, and needs no walk over a tree
        if type(tree) is float:
            array = np.array(tree)
        else:
            array = to_numpy(tree, dtypes.DEFAULTS[type(tree)])
        return WeakScalar(host_tensor(array))
    return map_leaves(lambda x: _to_weak_scalars(x) if type(x) in dtypes.DEFAULTS else x, tree)
