"""Stand-ins for the named tuples and dataclasses of a loaded graph, which imports nothing.

They are made with `type`, because `namedtuple` and `make_dataclass` put names into source code.
"""

import dataclasses
import functools
import operator
from collections.abc import Iterable
from typing import Any, ClassVar, Self


class _NamedTuple(tuple[Any, ...]):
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
        return _text(self, self._asdict())


class _Dataclass:
    def __init__(self, /, **values: Any) -> None:
        vars(self).update(values)

    def __repr__(self) -> str:
        return _text(self, vars(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (type(self).__name__, vars(self), False)


def _restored(name: str, values: dict[str, Any], is_tuple: bool) -> Any:
    return build(stand_in(name, tuple(values), is_tuple), values.values())


def _text(record: object, values: dict[str, Any]) -> str:
    items = ", ".join(f"{name}={value!r}" for name, value in values.items())
    return f"{type(record).__name__}({items})"


@functools.cache
def stand_in(name: str, fields: tuple[str, ...], is_tuple: bool) -> type:
    """A class with that name and those fields."""
    if is_tuple:
        getters = {field: property(operator.itemgetter(i)) for i, field in enumerate(fields)}
        return type(name, (_NamedTuple,), {**getters, "_fields": fields, "__slots__": ()})
    namespace = {"__annotations__": dict.fromkeys(fields, Any), "__doc__": "From a saved graph."}
    cls = type(name, (_Dataclass,), namespace)
    return dataclasses.dataclass(init=False, repr=False, eq=False)(cls)


def fields_of(cls: type) -> tuple[str, ...] | None:
    """The fields of a named tuple's or a dataclass's class, and else `None`."""
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    return getattr(cls, "_fields", None) if issubclass(cls, tuple) else None


def build(cls: Any, values: Iterable[Any]) -> Any:
    """An instance of either kind of class. As in a tree's `unflatten`, no `__init__` runs."""
    if issubclass(cls, tuple):
        return tuple.__new__(cls, values)
    instance = cls.__new__(cls)
    for field, value in zip(fields_of(cls) or (), values, strict=True):
        object.__setattr__(instance, field, value)
    return instance


def adapted(example: Any, tree: Any) -> Any:
    """`tree`, with a stand-in wherever `example` has one and the fields are the same."""
    fields = fields_of(type(example))
    if fields is not None:
        fits = type(tree) is type(example) or isinstance(example, _NamedTuple | _Dataclass)
        if fits and fields_of(type(tree)) == fields:
            pairs = [(getattr(example, field), getattr(tree, field)) for field in fields]
            return build(type(example), [adapted(*pair) for pair in pairs])
    elif isinstance(example, dict) and isinstance(tree, dict):
        return {key: adapted(example.get(key), value) for key, value in tree.items()}
    elif type(example) is type(tree) in (tuple, list) and len(example) == len(tree):
        return type(tree)(map(adapted, example, tree))
    return tree
