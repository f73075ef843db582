"""Helpers for Python's callables: their names, their parameters, and wrappers around them.

`Wrapper` is the base of what our decorators return, and `Derived` is the wrapper that `grad`,
`vmap` and the other function transforms share.
"""

import contextlib
import copy
import functools
import inspect
import sys
import types
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Self, final


class Wrapper(ABC):
    """A decorated function. It has the function's name, and copies and pickles like a function."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__name__ = name_of(function)
        functools.update_wrapper(self, function, updated=())

    @abstractmethod
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

    @abstractmethod
    def _options(self) -> tuple[Any, ...]:
        """Return the constructor's arguments after the function, to make this wrapper again."""

    def __reduce__(self) -> str | tuple[Any, ...]:
        # If the module holds this wrapper under its name, as after `@decorator`, pickle that name.
        name: str = vars(self).get("__qualname__", "")
        found: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is self:
            return name
        return type(self), (self.__wrapped__, *self._options())

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # A plain function is not copied, but a bound method is bound to its object's copy.
        function = copy.deepcopy(self.__wrapped__, memo)
        return self if function is self.__wrapped__ else type(self)(function, *self._options())


@final
class Derived(Wrapper):
    """The function that a transform such as `grad` or `vmap` makes of `f`.

    A call returns `compute(f, args, kwargs, *options)`. Unlike a closure, this can be pickled.
    """

    def __init__(self, f: Callable[..., Any], compute: Callable[..., Any], *options: Any) -> None:
        super().__init__(f)
        self._compute = compute
        self._settings = options

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._compute(self.__wrapped__, args, kwargs, *self._settings)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def _options(self) -> tuple[Any, ...]:
        return self._compute, *self._settings

    def __repr__(self) -> str:
        transform = self._compute.__name__.strip("_").removesuffix("_at")
        return f"<ua.{transform} of {name_of(self.__wrapped__)}>"


def name_of(function: object) -> str:
    """Return a function's name, or the name of a callable object's class."""
    return getattr(function, "__name__", type(function).__name__)


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Return the function's parameters, or an empty list if Python cannot find its signature."""
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return []


def positional_names(function: Callable[..., Any]) -> list[str]:
    """Return the names of the parameters that may be passed by position, without `*args`."""
    return [p.name for p in parameters_of(function) if p.kind <= p.POSITIONAL_OR_KEYWORD]


def parameter_name(function: Callable[..., Any], key: int | str) -> str:
    """Return the function's own name for the argument with this position or keyword."""
    if isinstance(key, str):
        return key
    names = positional_names(function)
    return names[key] if key < len(names) else f"args[{key}]"


@contextlib.contextmanager
def observing_calls(hook: Callable[[types.FrameType, str, Any], None]) -> Iterator[None]:
    """Make `hook` this thread's profile function for the block, and then restore the old one."""
    outer: Any = sys.getprofile()
    try:
        sys.setprofile(hook)
        yield
    finally:
        sys.setprofile(outer if callable(outer) else None)
        if hasattr(outer, "enable"):  # cProfile installs a hook in C, which only it can restore
            outer.enable()
