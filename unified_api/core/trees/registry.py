"""Which classes are the containers of a tree, and how each is taken apart and built again.

optree must be told of each container class. Users do not register their dataclasses, so a
flattening that meets a new class registers it and starts over. The static values of a container,
such as a module's sizes, go into the tree's structure as `StaticData`.
"""

import dataclasses
import functools
import threading
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeAlias, TypeVar, final

import optree

from unified_api.core import references
from unified_api.core.equality import static_key
from unified_api.core.types import Tree
from unified_api.errors import ArgumentTypeError

Structure: TypeAlias = optree.PyTreeSpec
C = TypeVar("C", bound=type)

# optree keeps our registrations apart from other libraries' by namespace. In
# `ALL_FIELDS_NAMESPACE`, a dataclass's static fields are leaves too, which
# `_migration/checkpoints.py` needs.
NAMESPACE = "unified_api"
ALL_FIELDS_NAMESPACE = "unified_api.all_fields"

# Dicts keep their order. These blocks are never left, which affects only our own namespaces.
_in_order = [
    optree.dict_insertion_ordered(True, namespace=namespace)
    for namespace in (NAMESPACE, ALL_FIELDS_NAMESPACE)
]
for _setting in _in_order:
    _setting.__enter__()

leaf_types: set[type] = set()  # the classes that are known not to be containers
opaque_types: set[type] = set()  # the leaf classes that cannot refer to a part of their tree
containers: dict[type, bool] = {}  # for each registered class, whether its children are attributes
_lock = threading.RLock()

# `alerts` counts the events that rule out the fast path of `flatten`: a static value was met that
# may refer back into its tree, or a class changed how it takes its instances apart. `revision` is
# the value that `alerts` had at the latest such change.
alerts = 0
revision = 0


def flatten_unchecked(tree: Any) -> tuple[list[Any], Structure]:
    """Return a tree's leaves and structure, with no search for back references."""
    while True:
        revision_before = revision
        found, structure = optree.tree_flatten(tree, namespace=NAMESPACE)
        if leaf_types.issuperset(map(type, found)) and revision == revision_before:
            return found, structure
        for cls in set(map(type, found)) - leaf_types:
            if dataclasses.is_dataclass(cls):
                _register_dataclass(cls)
            else:
                leaf(cls)


def flatten_above(tree: Tree, stop: Callable[[Any], bool]) -> tuple[list[Any], Structure]:
    """Return a tree's leaves and structure, taking each part that `stop` picks as one leaf."""
    while True:
        revision_before = revision
        found, structure = optree.tree_flatten(tree, stop, namespace=NAMESPACE)
        unknown = set(map(type, found)) - leaf_types
        new = [cls for cls in unknown if cls not in containers and dataclasses.is_dataclass(cls)]
        if not new and revision == revision_before:
            return found, structure
        for cls in new:
            _register_dataclass(cls)


def flatten_again() -> None:
    """Make each flattening that is under way start over, as its leaves so far are out of date."""
    global alerts, revision
    alerts += 1
    revision = alerts


def is_module(x: Any) -> bool:
    """Return whether `x` is an `nn.Module`, which the core cannot import."""
    return is_module_class(type(x))


def is_module_class(cls: type) -> bool:
    return hasattr(cls, "_is_module")


def leaf(cls: C) -> C:
    """Declare a class's instances to be leaves, even if it is a dataclass, and return the class."""
    leaf_types.add(cls)
    if references.is_opaque(cls):
        opaque_types.add(cls)
    return cls


def are_leaves(values: Iterable[Any]) -> bool:
    """Return whether each value is of a class that is already known not to be a container."""
    return leaf_types.issuperset(map(type, values))


def may_refer_back(x: Any) -> bool:
    """Return whether a leaf or a static value could hold a reference to a part of its tree."""
    return type(x) not in opaque_types and not references.is_plain_function(x)


@final
class StaticData:
    """Values that belong to a tree's structure. They are compared as static arguments are.

    Attributes:
        leaves: The leaves of the values.
        referrers: The leaves, at any depth, that may refer back into the tree.
    """

    __slots__ = ("_hash", "_key", "_structure", "leaves", "referrers")

    def __init__(self, values: Tree) -> None:
        global alerts
        alerts_before = alerts
        self.leaves, self._structure = flatten_unchecked(values)
        nested = static_leaves_in(self._structure) if alerts != alerts_before else []
        # Testing the type first saves a call for each number and string.
        others = [x for x in (*self.leaves, *nested) if type(x) not in opaque_types]
        self.referrers = list(filter(may_refer_back, others))
        if self.referrers:
            alerts += 1
        self._key = (structure_key(self._structure), *map(static_key, self.leaves))
        self._hash = hash(self._key)

    @property
    def values(self) -> Any:
        return self._structure.unflatten(self.leaves)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return type(other) is StaticData and other._key == self._key

    def __repr__(self) -> str:
        return repr(self.values)


def static_leaves_in(structure: Structure) -> list[Any]:
    """Return the leaves of all the `StaticData` in a structure, at any depth."""
    found: list[Any] = []

    def visit(cls: type, data: Any, children: Any) -> None:
        if type(data) is StaticData:
            found.extend([*data.leaves, *static_leaves_in(data._structure)])

    structure.walk([None] * structure.num_leaves, visit)
    return found


def structure_key(structure: Structure) -> Hashable:
    """Return a cache key for a structure, whose own `==` confuses the dict keys 1, 1.0 and True."""
    if type(structure) is not Structure:  # it is wrapped in a check for back references
        structure = structure.structure
    return structure if has_only_string_keys(structure) else (structure, str(structure))


@functools.lru_cache(maxsize=1024)
def has_only_string_keys(structure: Structure) -> bool:
    """Return whether every key of every dict in the structure is a string."""
    is_dict = issubclass(structure.type or object, dict)
    if is_dict and any(type(key) is not str for key in structure.entries()):
        return False
    return all(map(has_only_string_keys, structure.children()))


def describe(structure: Structure) -> str:
    """Return the structure as text for an error message, with a star for each leaf."""
    inside = str(structure).removeprefix("PyTreeSpec(").removesuffix(")")
    return inside.removesuffix(f", namespace={NAMESPACE!r}")


def register(
    cls: type,
    flatten: Callable[[Any], tuple[Iterable[Any], Any]],
    unflatten: Callable[[Any, Any], Any],
) -> None:
    """Make a class a container of trees, as JAX's `register_pytree_node` does.

    Dataclasses, named tuples and modules need no registration.

    Args:
        cls: The class. Its subclasses are not registered with it.
        flatten: A function from an instance to `(children, static)`. `children` is a list or a
            tuple of subtrees. `static` is whatever else the instance holds, and a change to it
            causes a new trace.
        unflatten: A function from `(static, children)` to an instance. It should not check or
            convert the children, which may be gradients or `None`.

    Raises:
        ArgumentTypeError: `cls` is not a class, or one of the functions is not callable.

    Example:
        >>> class Scaled:
        ...     def __init__(self, value, unit):
        ...         self.value, self.unit = value, unit
        >>> ua.tree.register(Scaled, lambda x: ([x.value], x.unit), lambda u, xs: Scaled(*xs, u))
        >>> vars(ua.grad(lambda x: x.value**2)(Scaled(3.0, "m")))
        {'value': Tensor(6., dtype=float64), 'unit': 'm'}
    """
    if not (isinstance(cls, type) and callable(flatten) and callable(unflatten)):
        raise ArgumentTypeError(f"tree.register needs a class and two functions, got {cls!r} first")

    def take_apart(instance: Any) -> tuple[list[Any], StaticData]:
        match flatten(instance):
            case (tuple() | list() as children, static):
                return list(children), StaticData(static)
            case other:
                raise ArgumentTypeError(
                    f"the flatten of {cls.__name__} must give (children, static), of which the "
                    f"first is a list or a tuple; got {other!r:.80}"
                )

    def rebuild(static: StaticData, children: Iterable[Any]) -> Any:
        return unflatten(static.values, children)

    register_class(cls, take_apart, rebuild, by_attribute=False)


def register_class(cls: type, take_apart: Any, rebuild: Any, by_attribute: bool = True) -> None:
    """Register a container with functions in optree's own form, replacing any earlier ones.

    `by_attribute` says that the children are attributes, whose names `take_apart` returns last.
    """
    with _lock:
        for namespace in (NAMESPACE, ALL_FIELDS_NAMESPACE):
            _register_in(namespace, cls, take_apart, rebuild, by_attribute)
        containers[cls] = by_attribute
        leaf_types.discard(cls)
        opaque_types.discard(cls)


def _register_in(
    namespace: str, cls: type, take_apart: Any, rebuild: Any, by_attribute: bool
) -> None:
    """Register a container class with optree in one namespace, replacing any earlier entry."""
    if cls in containers:
        optree.unregister_pytree_node(cls, namespace=namespace)
    entry = optree.GetAttrEntry if by_attribute else optree.FlattenedEntry
    optree.register_pytree_node(
        cls, take_apart, rebuild, path_entry_type=entry, namespace=namespace
    )


def is_registered(cls: type) -> bool:
    return cls in containers


def static_fields(cls: type) -> tuple[str, ...]:
    """Return the names of a dataclass's fields that have `metadata={"static": True}`."""
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return tuple([field.name for field in fields if field.metadata.get("static")])


def _register_dataclass(cls: type) -> None:
    with _lock:
        if cls in containers:
            return
        for namespace, static in ((NAMESPACE, static_fields(cls)), (ALL_FIELDS_NAMESPACE, ())):
            take_apart, rebuild = _dataclass_functions(cls, static)
            _register_in(namespace, cls, take_apart, rebuild, by_attribute=True)
        containers[cls] = True


def _dataclass_functions(cls: type, static: tuple[str, ...]) -> tuple[Any, Any]:
    """Return optree's two functions for a dataclass. The fields in `static` go into the structure.

    An attribute that `__post_init__` added is a child too, or a copy would lack it. An attribute
    that holds a method of the instance itself is bound again in each copy, so it reads the copy.
    """
    all_fields = tuple([field.name for field in dataclasses.fields(cls)])
    child_fields = tuple([name for name in all_fields if name not in static])

    def take_apart(instance: Any) -> tuple[list[Any], Any, tuple[str, ...]]:
        added = tuple(
            name
            for name in getattr(instance, "__dict__", ())
            if name not in all_fields and not hasattr(getattr(cls, name, None), "__get__")
        )
        names = child_fields + added
        children = [getattr(instance, name) for name in names]
        methods = []
        if static or types.MethodType in map(type, children):
            methods = [name for name in all_fields + added if _holds_own_method(instance, name)]
        if not static and not methods:
            return children, added or None, names
        static_values = {name: getattr(instance, name) for name in static}
        static_values |= {name: static_values[name].__func__ for name in methods if name in static}
        return children, StaticData((added, static_values, *methods)), names

    def rebuild(data: Any, children: Iterable[Any]) -> Any:
        if type(data) is StaticData:
            added, static_values, *methods = data.values
        else:
            added, static_values, methods = data or (), {}, []
        # This skips __init__ and __post_init__, which would check or convert a tree of gradients.
        instance: Any = object.__new__(cls)
        for name, value in (*zip(child_fields + added, children), *static_values.items()):
            if name in methods and name in static:
                value = types.MethodType(value, instance)
            elif name in methods and type(value) is types.MethodType:
                value = types.MethodType(value.__func__, instance)
            object.__setattr__(instance, name, value)
        return instance

    return take_apart, rebuild


def _holds_own_method(instance: Any, name: str) -> bool:
    value = getattr(instance, name)
    return type(value) is types.MethodType and value.__self__ is instance
