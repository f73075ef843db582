"""The attributes of ops, and checking them against what an op declares."""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from unified_api.errors import ArgumentTypeError

Attrs: TypeAlias = Mapping[str, Any]
Ints: TypeAlias = tuple[int, ...]

NO_ATTRS: Attrs = {}  # a plain dict, whose truth the hot paths test sooner


def check_attributes(declared: Attrs, given: Attrs) -> None:
    """Raise unless just the declared names are given, each with a value of its type."""
    if given.keys() != declared.keys():
        raise ArgumentTypeError(_describe_wrong_names(declared, given))
    for name, value in given.items():
        if not _conforms(value, declared[name]):
            raise ArgumentTypeError(f"its attribute {name!r} cannot be {value!r:.60}")


def _describe_wrong_names(declared: Attrs, given: Attrs) -> str:
    if declared:
        return f"its attributes are {list(declared)}, got {list(given)!r:.200}"
    types = ", ".join(f"{name!r}: {type(value).__name__}" for name, value in given.items())
    return (
        f"it declares no attributes, but got {list(given)!r:.200}. If the op is your own, "
        f"declare them: ua.Op(..., attrs={{{types:.200}}})"
    )


def _conforms(value: object, hint: Any) -> bool:
    if isinstance(hint, type):
        return type(value) is int if hint is int else isinstance(value, hint)  # True is no size
    origin, parts = getattr(hint, "__origin__", None), hint.__args__
    if origin is Literal:
        return value in parts
    if origin is not tuple:  # a union
        return any(_conforms(value, part) for part in parts)
    if type(value) is not tuple:
        return False
    parts = parts[:1] * len(value) if parts[-1] is ... else parts
    return len(value) == len(parts) and all(map(_conforms, value, parts))
