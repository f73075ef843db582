"""`Sequential`, a module that calls its layers in turn.

Each layer is an attribute, named by its position, such as `"0"`, or by a name of the user's. That
gives a checkpoint the same keys as in PyTorch. The layers run in the order of the attributes.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self, TypeAlias, overload

from unified_api.errors import ArgumentError, ArgumentTypeError
from unified_api.modules.module import Module
from unified_api.ops.shapes import as_int

NetworkLayer: TypeAlias = Callable[[Any], Any]


class Sequential(Module):
    """A chain of layers, each of which is called on the result of the one before.

    It can be indexed, sliced, iterated and changed like a list. A slice shares its layers, and
    numbers them from 0. As in PyTorch, a module that is assigned to a new attribute becomes the
    last layer. To add a function, call `append` or `add_module`.

    Args:
        *layers: Modules and functions of one argument, which are named by their positions, or a
            single dict of them by name.

    Raises:
        ArgumentTypeError: A layer is not callable, or is a class.

    Example:
        >>> rng = ua.random.Generator(0)
        >>> net = ua.nn.Sequential(ua.nn.Linear(2, 3, False, rng=rng), ua.tanh)
        >>> net.head = ua.nn.Linear(3, 1, False, rng=rng)
        >>> len(net), [*net.parameters()]
        (3, ['0.weight', 'head.weight'])
    """

    _names: tuple[str, ...] = ()  # the names of the layers that are not named by position

    def __init__(self, *layers: NetworkLayer | Mapping[str, NetworkLayer]) -> None:
        if layers and self._names:
            raise ArgumentTypeError(
                f"{type(self).__name__}: {self._names[0]!r} was assigned before "
                "Sequential.__init__, and would be its first layer. If that is meant, pass it to "
                "__init__; to call it yourself, subclass Module and keep the Sequential in an "
                "attribute"
            )
        if len(layers) == 1 and isinstance(layers[0], Mapping):
            for name, layer in layers[0].items():
                self.add_module(name, layer)
        else:
            for index, given in enumerate(layers):
                self.append(_checked_layer(given, f"argument {index}"))

    def __call__(self, x: Any) -> Any:
        """Pass the input through each layer in turn.

        Args:
            x: The input of the first layer.

        Returns:
            The output of the last layer, or `x` if there are no layers.
        """
        for layer in self:
            x = layer(x)
        return x

    def _named_layers(self) -> list[tuple[str, Any]]:
        return [(key, x) for key, x in vars(self).items() if key.isdigit() or key in self._names]

    def _replace_layers(self, layers: list[tuple[str, Any]]) -> None:
        """Replace all the layers. A layer that is named by position gets its new position."""
        for name, _ in self._named_layers():
            delattr(self, name)
        for index, (name, layer) in enumerate(layers):
            self.add_module(str(index) if name.isdigit() else name, layer)

    def __setattr__(self, name: str, value: Any) -> None:
        # A subclass with its own `__call__` may mean to call the new attribute itself.
        has_own_call = type(self).__call__ is not Sequential.__call__
        if name.isdigit() or name in self._names:
            self.add_module(name, value)
        elif isinstance(value, Module):
            if has_own_call and any(key.isdigit() for key in vars(self)):
                raise ArgumentTypeError(
                    f"{type(self).__name__}: {name!r} would be its last layer, as in PyTorch. If "
                    f"that is meant, write add_module({name!r}, ...); to call it yourself, "
                    "subclass Module and keep the Sequential in an attribute"
                )
            self.add_module(name, value)
        elif callable(value) and not (has_own_call or isinstance(value, type)):
            raise ArgumentTypeError(
                f"Sequential: a function that is assigned to {name!r} would not be called; "
                f"to make it a layer, write add_module({name!r}, function)"
            )
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        if name in self._names:
            self._names = tuple([key for key in self._names if key != name])

    def add_module(self, name: str, module: NetworkLayer) -> None:
        """Add a named layer at the end, or replace the layer that has this name.

        Args:
            name: The layer's attribute name, which is also its part of a path in a checkpoint.
            module: A module, or a function of one argument.

        Raises:
            ArgumentError: The name is empty, has a dot, or is that of a method of `Sequential`.
            ArgumentTypeError: The layer is not callable, or is a class.
        """
        if not isinstance(name, str) or not name or "." in name or hasattr(Sequential, name):
            raise ArgumentError(
                f"Sequential: {name!r} cannot be the name of a layer; use a string with no dot "
                "that is not already an attribute of Sequential"
            )
        vars(self)[name] = _checked_layer(module, repr(name))
        if not name.isdigit() and name not in self._names:
            self._names += (name,)

    def append(self, module: NetworkLayer) -> Self:
        """Add a layer at the end, and return this `Sequential`.

        Args:
            module: A module, or a function of one argument.
        """
        # A deleted attribute leaves a gap in the numbers, so the length may be a name in use.
        after_taken = [int(name) + 1 for name in vars(self) if name.isdigit()]
        self.add_module(str(max([len(self), *after_taken])), module)
        return self

    def extend(self, sequential: Iterable[NetworkLayer]) -> Self:
        """Add several layers at the end, and return this `Sequential`.

        Args:
            sequential: Another `Sequential`, or any iterable of layers.
        """
        for layer in list(sequential):
            self.append(layer)
        return self

    def insert(self, index: int, module: NetworkLayer) -> Self:
        """Insert a layer, renumber the layers after it, and return this `Sequential`.

        Args:
            index: The position of the layer that the new one goes before, as for `list.insert`.
            module: A module, or a function of one argument.
        """
        layers = self._named_layers()
        layers.insert(index, ("0", _checked_layer(module, "what is inserted")))  # any number serves
        self._replace_layers(layers)
        return self

    def __iter__(self) -> Iterator[Any]:
        return iter([layer for _, layer in self._named_layers()])

    def __len__(self) -> int:
        return len(self._named_layers())

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> "Sequential": ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            part = Sequential()
            part._replace_layers(self._named_layers()[index])
            part.training = self.training
            return part
        _, layer = self._named_layers()[index]
        return layer

    def __setitem__(self, index: int, layer: NetworkLayer) -> None:
        name, _ = self._named_layers()[as_int("Sequential", "an index", index)]
        self.add_module(name, layer)

    def __delitem__(self, index: int | slice) -> None:
        layers = self._named_layers()
        del layers[index]
        self._replace_layers(layers)


def _checked_layer(layer: Any, description: str) -> Any:
    """Return the layer if it is callable and not a class. Errors call it `description`."""
    if not callable(layer) or isinstance(layer, type):
        raise ArgumentTypeError(
            f"Sequential: {description} must be a layer or a function, got {layer!r:.60}"
        )
    return layer
