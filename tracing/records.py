"""Stand-in classes for the *records*, the named tuples and dataclasses, of a loaded graph.

A file gives only a record's class name and fields, and loading imports nothing. So unless the user
supplies the real class, the graph gets a stand-in with the same name and fields. Stand-ins are made
with `type`, because `namedtuple` and `make_dataclass` would put a file's text into source code.
"""

import dataclasses
import functools
import operator
from collections.abc import Iterable
from typing import Any, ClassVar, Self


class _NamedTupleStandIn(tuple[Any, ...]):
    """The base of stand-ins for named tuples, with the methods that `namedtuple` provides."""

    __slots__ = ()
    _fields: ClassVar[tuple[str, ...]]

    def __new__(cls, *values: Any) -> Self:
        return super().__new__(cls, values)

    @classmethod
    def _make(cls, values: Iterable[Any]) -> Self:
        return cls(*values)

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self))

    def _replace(self, /, **changes: Any) -> Self:
        return self._make((self._asdict() | changes).values())

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (type(self).__name__, self._asdict(), True)

    def __repr__(self) -> str:
        return _record_repr(self, self._asdict())


class _DataclassStandIn:
    """The base of stand-ins for dataclasses."""

    def __init__(self, /, **values: Any) -> None:
        vars(self).update(values)

    def __repr__(self) -> str:
        return _record_repr(self, vars(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (type(self).__name__, vars(self), False)


def _restored(name: str, values: dict[str, Any], is_tuple: bool) -> Any:
    """Return an unpickled stand-in. Pickles name this function, so it must keep its name."""
    return build(stand_in(name, tuple(values), is_tuple), values.values())


def _record_repr(record: object, values: dict[str, Any]) -> str:
    items = ", ".join(f"{name}={value!r}" for name, value in values.items())
    return f"{type(record).__name__}({items})"


@functools.cache
def stand_in(name: str, fields: tuple[str, ...], is_tuple: bool) -> type:
    """Return a named tuple class or a dataclass with this name and these fields."""
    if is_tuple:
        getters = {field: property(operator.itemgetter(i)) for i, field in enumerate(fields)}
        return type(name, (_NamedTupleStandIn,), {**getters, "_fields": fields, "__slots__": ()})
    namespace = {"__annotations__": dict.fromkeys(fields, Any), "__doc__": "From a saved graph."}
    cls = type(name, (_DataclassStandIn,), namespace)
    return dataclasses.dataclass(init=False, repr=False, eq=False)(cls)


def fields_of(cls: type) -> tuple[str, ...] | None:
    """Return the field names of a named tuple class or a dataclass, or `None` for other classes."""
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    return getattr(cls, "_fields", None) if issubclass(cls, tuple) else None


def build(cls: Any, values: Iterable[Any]) -> Any:
    """Return a record of the class `cls` with these values, without running its `__init__`."""
    if issubclass(cls, tuple):
        return tuple.__new__(cls, values)
    instance = cls.__new__(cls)
    for field, value in zip(fields_of(cls) or (), values, strict=True):
        object.__setattr__(instance, field, value)
    return instance


def with_stand_ins(tree: Any, like: Any) -> Any:
    """Return `tree`, with a stand-in for each record where `like` has one with the same fields.

    Any part of `tree` that does not match `like` is left as it is.
    """
    fields = fields_of(type(like))
    if fields is not None:
        is_stand_in = isinstance(like, _NamedTupleStandIn | _DataclassStandIn)
        if (is_stand_in or type(tree) is type(like)) and fields_of(type(tree)) == fields:
            values = [with_stand_ins(getattr(tree, name), getattr(like, name)) for name in fields]
            return build(type(like), values)
    elif isinstance(like, dict) and isinstance(tree, dict):
        return {key: with_stand_ins(value, like.get(key)) for key, value in tree.items()}
    elif type(like) in (tuple, list) and type(tree) is type(like) and len(tree) == len(like):
        return type(tree)(map(with_stand_ins, tree, like))
    return tree
