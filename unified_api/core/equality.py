"""Cache keys for static values, which say when two Python values may share a graph."""

import struct
from collections.abc import Hashable
from typing import Any, final

import numpy as np


@final
class ByIdentity:
    """A key that compares an object by identity, and keeps it alive so its id is not reused."""

    __slots__ = ("target",)

    def __init__(self, target: object) -> None:
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return type(other) is ByIdentity and other.target is self.target


def static_key(value: Any) -> Hashable:
    """Return a key that is equal only for values that a traced function cannot tell apart.

    So `1`, `1.0` and `True` differ, as do `0.0` and `-0.0`, while NaN equals NaN. An object that
    cannot be hashed, or has no equality of its own, is compared by identity.
    """
    kind: Any = type(value)
    if kind is int or kind is bool or kind is str:
        return kind, value
    if isinstance(value, np.ndarray | np.generic):
        return kind, value.dtype, value.shape, value.tobytes()
    if isinstance(value, float | complex):
        return kind, struct.pack("dd", value.real, value.imag)
    if isinstance(value, set | frozenset):
        return kind, frozenset(map(static_key, value))
    if kind is slice:
        return kind, *map(static_key, (value.start, value.stop, value.step))
    if kind is bytearray:
        return kind, bytes(value)
    if kind.__hash__ is object.__hash__:
        return ByIdentity(value)
    try:
        hash(value)
    except TypeError:
        return ByIdentity(value)
    return kind, value
