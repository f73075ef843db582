"""Setting the `__module__` of each public class and function to the facade that exports it.

A facade is a public module, such as `unified_api.nn`, that only lists names defined elsewhere.
"""

import inspect
import typing
from collections.abc import Iterable, Mapping
from typing import Any

_published: set[object] = set()


def publish(facade: str, namespace: Mapping[str, Any], names: Iterable[str]) -> None:
    """Set `__module__` to `facade` on each class and function of ours that has one of these names.

    Pickles, `help` and error messages then show the public name, and the private module that
    defines the object is free to move. An object that two facades export belongs to the first.
    """
    exported = {name: namespace[name] for name in names if name in namespace}
    for name, value in exported.items():
        is_definition = inspect.isclass(value) or inspect.isfunction(value)
        if not is_definition or not value.__module__.startswith("unified_api."):
            continue
        if value in _published:
            continue
        _published.add(value)
        if inspect.isclass(value):
            _evaluate_annotations(value)
        value.__module__ = facade
        if exported.get(value.__qualname__) is not value:  # it is exported under another name
            value.__name__ = value.__qualname__ = name


def _evaluate_annotations(cls: type) -> None:
    """Evaluate a class's postponed annotations, which `typing` would look up in the facade."""
    annotations = inspect.get_annotations(cls)
    if any(isinstance(x, str | typing.ForwardRef) for x in annotations.values()):
        hints = typing.get_type_hints(cls)
        cls.__annotations__ = {name: hints[name] for name in annotations}
