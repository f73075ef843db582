"""Python's callables: their names, their parameters, and wrappers that behave as they do."""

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
    """What a decorator makes of a function. It is copied and pickled as that function would be."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__name__ = name_of(function)
        functools.update_wrapper(self, function, updated=())

    @abstractmethod
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

    @abstractmethod
    def _options(self) -> tuple[Any, ...]:
        """The arguments that make it again, after the function."""

    def __reduce__(self) -> str | tuple[Any, ...]:
        name = vars(self).get("__qualname__", "")
        found: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (type(self), (self.__wrapped__, *self._options()))

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        function = copy.deepcopy(self.__wrapped__, memo)  # a method goes with its object's copy
        return self if function is self.__wrapped__ else type(self)(function, *self._options())


@final
class Derived(Wrapper):
    """What `grad`, `vmap` and their kin return: `compute(f, args, kwargs, *options)`."""

    def __init__(self, f: Callable[..., Any], compute: Callable[..., Any], *options: Any) -> None:
        super().__init__(f)
        self._compute, self._settings = compute, options

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._compute(self.__wrapped__, args, kwargs, *self._settings)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def _options(self) -> tuple[Any, ...]:
        return self._compute, *self._settings

    def __repr__(self) -> str:
        return f"<ua.{self._compute.__name__.strip('_')} of {name_of(self.__wrapped__)}>"


def name_of(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return []


def positional_names(function: Callable[..., Any]) -> list[str]:
    return [p.name for p in parameters_of(function) if p.kind <= p.POSITIONAL_OR_KEYWORD]


def parameter_name(function: Callable[..., Any], key: int | str) -> str:
    """What the function calls the argument with this position or keyword."""
    names = positional_names(function)
    return key if isinstance(key, str) else names[key] if key < len(names) else f"args[{key}]"


@contextlib.contextmanager
def observing_calls(hook: Callable[[types.FrameType, str, Any], None]) -> Iterator[None]:
    """Inside this block the hook is this thread's profile function."""
    outer: Any = sys.getprofile()
    try:
        sys.setprofile(hook)
        yield
    finally:
        sys.setprofile(outer if callable(outer) else None)
        if hasattr(outer, "enable"):  # cProfile's hook is no Python function
            outer.enable()
