"""When two Python values may share a graph."""

import struct
from collections.abc import Hashable
from typing import Any, final

import numpy as np


@final
class Same:
    """Compares an object by identity, and keeps it alive so that its id is not reused."""

    __slots__ = ("target",)

    def __init__(self, target: object) -> None:
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return type(other) is Same and other.target is self.target


def static_key(value: Any) -> Hashable:
    """Equal only for values that act alike: `1`, `1.0` and `True` differ, as do signed zeros."""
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
        return Same(value)
    try:
        hash(value)
    except TypeError:
        return Same(value)
    return kind, value
