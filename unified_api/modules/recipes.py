"""Takes a closure, a bound method or another plain object apart, so that it can be made again.

A *recipe* holds an object's parts, and a function that builds the same kind of object from parts.
`links.py` uses recipes to give each copy of a module its own stored callables and helper objects.
"""

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from unified_api.core import Op, references
from unified_api.core.equality import ByIdentity
from unified_api.tracing.callables import Wrapper
from unified_api.tracing.function.compiled import _BoundFunction


class Recipe(NamedTuple):
    """How to make an object, which is `make(fixed, *parts)`.

    Attributes:
        make: The function that makes the object.
        fixed: What every copy shares, such as the object's class or a function's code.
        parts: The objects that it holds, which a copy may replace.
    """

    make: Callable[..., Any]
    fixed: Any
    parts: Sequence[Any]


def recipe_of(x: Any) -> Recipe | None:
    """Return the recipe of an object, or `None` if it is of a kind that cannot be made again."""
    kind: Any = type(x)
    if kind is types.MethodType:
        return Recipe(_call_class, kind, [x.__func__, x.__self__])
    if kind is _BoundFunction:
        _, arguments = x.__reduce__()
        return Recipe(_call_class, kind, arguments)
    if kind is weakref.ref:
        return Recipe(_call_class, kind, [x()])
    if kind is types.CellType:
        with contextlib.suppress(ValueError):  # the cell is empty
            return Recipe(_call_class, kind, [x.cell_contents])
    if kind is types.FunctionType:
        shared = map(ByIdentity, (x.__code__, x.__globals__, x.__dict__))
        parts = [x.__defaults__, x.__kwdefaults__, *(x.__closure__ or ())]
        return Recipe(_make_function, (*shared, x.__name__, x.__qualname__), parts)
    if issubclass(kind, Wrapper):
        return Recipe(_make_wrapper, (kind, x._options()), [x.__wrapped__])
    if issubclass(kind, functools.partial):
        return Recipe(_make_partial, (kind, *x.keywords), [x.func, *x.args, *x.keywords.values()])
    if kind in (tuple, list) and len(x) <= references.MAX_CONTAINER_LENGTH:
        return Recipe(_make_sequence, kind, x)
    if kind is dict and len(x) <= references.MAX_CONTAINER_LENGTH:
        return Recipe(_make_dict, tuple(x), list(x.values()))
    if is_plain_class(kind):
        attributes = attributes_of(x)
        return Recipe(_make_instance, (kind, *attributes), list(attributes.values()))
    return None


@functools.lru_cache(maxsize=256)
def is_plain_class(kind: Any) -> bool:
    """Return whether an instance of this class can be copied by copying its attributes."""
    if references.is_opaque(kind) or kind is Op or hasattr(kind, "__del__"):
        return False
    return kind.__new__ in (object.__new__, types.SimpleNamespace.__new__)


def attributes_of(instance: Any) -> dict[str, Any]:
    """Return an instance's attributes, including those in slots."""
    state: Any = object.__getstate__(instance)
    if type(state) is dict:  # it has no slots, as is usual
        return state
    in_dict, in_slots = state or (None, {})
    return {**(in_dict or {}), **in_slots}


# The `make` functions of recipes. Each unpacks the `fixed` value and parts that `recipe_of` chose.


def _call_class(kind: type, *parts: Any) -> Any:
    return kind(*parts)


def _make_function(fixed: Any, defaults: Any, keyword_defaults: Any, *cells: Any) -> Any:
    code, namespace, attributes, name, qualified_name = fixed
    function = types.FunctionType(code.target, namespace.target, name, defaults, cells)
    function.__kwdefaults__ = keyword_defaults
    function.__dict__ = attributes.target
    function.__qualname__ = qualified_name
    return function


def _make_wrapper(fixed: Any, function: Any) -> Any:
    kind, options = fixed
    return kind(function, *options)


def _make_partial(fixed: Any, function: Any, *arguments: Any) -> Any:
    kind, *keywords = fixed
    positional = len(arguments) - len(keywords)
    return kind(function, *arguments[:positional], **dict(zip(keywords, arguments[positional:])))


def _make_sequence(kind: type, *items: Any) -> Any:
    return kind(items)


def _make_dict(keys: Any, *values: Any) -> Any:
    return dict(zip(keys, values))


def _make_instance(fixed: Any, *values: Any) -> Any:
    kind, *names = fixed
    instance = kind.__new__(kind)
    for name, value in zip(names, values):
        object.__setattr__(instance, name, value)
    return instance
