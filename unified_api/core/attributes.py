"""The attributes of ops, and how they are checked against the types that an op declares.

An attribute is a static keyword argument of an op, such as the `axis` of a concatenation. Saved
graphs hold attributes too, so this check also protects the kernels from a damaged file.
"""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from unified_api.errors import ArgumentTypeError

Attrs: TypeAlias = Mapping[str, Any]
Ints: TypeAlias = tuple[int, ...]

# Never changed. It is a plain dict because hot paths test its truth, which is slower for a proxy.
NO_ATTRS: Attrs = {}


def check_attributes(declared: Attrs, given: Attrs) -> None:
    """Check that exactly the declared attributes are given, each with a value of its type.

    The caller puts the op's name before the error's message.
    """
    if given.keys() != declared.keys():
        raise ArgumentTypeError(_describe_wrong_names(declared, given))
    for name, value in given.items():
        if not _has_type(value, declared[name]):
            raise ArgumentTypeError(f"its attribute {name!r} cannot be {value!r:.60}")


def _describe_wrong_names(declared: Attrs, given: Attrs) -> str:
    if declared:
        return f"its attributes are {list(declared)}, but it got {list(given)!r:.200}"
    types = ", ".join(f"{name!r}: {type(value).__name__}" for name, value in given.items())
    return (
        f"it declares no attributes, but got {list(given)!r:.200}. If the op is your own, "
        f"declare them: ua.Op(..., attrs={{{types:.200}}})"
    )


def _has_type(value: object, hint: Any) -> bool:
    """Return whether a value fits a hint: a class, a `Literal`, or a tuple or union of hints."""
    if hint is int:
        return type(value) is int  # `isinstance` would accept `True` as a size or an axis
    if isinstance(hint, type):
        return isinstance(value, hint)
    origin = getattr(hint, "__origin__", None)
    arguments = hint.__args__
    if origin is Literal:
        return value in arguments
    if origin is not tuple:  # a union
        return any(_has_type(value, alternative) for alternative in arguments)
    if type(value) is not tuple:
        return False
    item_hints = arguments[:1] * len(value) if arguments[-1] is ... else arguments
    return len(value) == len(item_hints) and all(map(_has_type, value, item_hints))
