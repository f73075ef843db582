"""Trees: nested tuples, lists, dicts, named tuples and dataclasses. `None` is an empty tree."""

import collections
import dataclasses
import functools
import itertools
import operator
import re
import threading
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast, final

import optree

from unified_api.core import references
from unified_api.core.equality import static_key
from unified_api.core.types import Tree
from unified_api.errors import ArgumentError, ArgumentTypeError

Structure: TypeAlias = optree.PyTreeSpec
C = TypeVar("C", bound=type)

_NAMESPACE = "unified_api"
_ALL_FIELDS = "unified_api.all_fields"  # where a dataclass's static fields are leaves too

# Entered for good: the setting belongs to our namespace and reaches no other user of optree.
_in_order = [optree.dict_insertion_ordered(True, namespace=x) for x in (_NAMESPACE, _ALL_FIELDS)]
for _setting in _in_order:
    _setting.__enter__()

_leaf_types: set[type] = set()
_opaque_types: set[type] = set()  # of the leaves that cannot refer to a part of their tree
_classes: dict[type, bool] = {}  # that are registered, and whether their children are attributes
_lock = threading.RLock()
_revision = 0  # the value of `_alerts` when classes last changed how they take instances apart
_alerts = 0  # counts the revisions, and the static values that may refer to a part of their tree

# For a type of leaf that marks what is computed from it, how `map_leaves` wraps its function.
map_adapters: dict[type, Callable[[Callable[..., Any]], Callable[..., Any]]] = {}


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    """The leaves in order, and the structure whose `unflatten` puts them back."""
    alerts = _alerts
    found, structure = optree.tree_flatten(tree, namespace=_NAMESPACE)
    if _opaque_types.issuperset(map(type, found)) and alerts == _alerts:
        return found, structure
    if not are_leaves(found) or _revision > alerts:
        found, structure = flatten_unchecked(tree)
    return found, _checked(found, structure)


def flatten_unchecked(tree: Any) -> tuple[list[Any], Structure]:
    """`flatten`, with no search for values that refer back into the tree."""
    while True:
        revision = _revision
        found, structure = optree.tree_flatten(tree, namespace=_NAMESPACE)
        if _leaf_types.issuperset(map(type, found)) and revision == _revision:
            return found, structure
        # optree must be told of each dataclass, so they are registered as they turn up.
        for cls in set(map(type, found)) - _leaf_types:
            if dataclasses.is_dataclass(cls):
                _register_dataclass(cls)
            else:
                leaf(cls)


def flatten_again() -> None:
    """Make each `flatten` that is under way start over, since its parts so far are out of date."""
    global _alerts, _revision
    _alerts += 1
    _revision = _alerts


def is_module(x: Any) -> bool:
    """Whether it is a `Module`: a tree that its user also thinks of as one object with state."""
    return hasattr(type(x), "_is_module")


def leaf(cls: C) -> C:
    """Decorate a dataclass of ours that is one object, and no tree of its fields."""
    _leaf_types.add(cls)
    if references.is_opaque(cls):
        _opaque_types.add(cls)
    return cls


def leaves(tree: Tree, *, is_leaf: Callable[[Any], bool] | None = None) -> list[Any]:
    """The leaves of a tree, in order. Dicts keep their insertion order."""
    return (flatten_above(tree, is_leaf) if is_leaf else flatten(tree))[0]


def flatten_above(tree: Tree, stop: Callable[[Any], bool]) -> tuple[list[Any], Structure]:
    """`flatten`, with each part of the tree that `stop` picks taken as one leaf."""
    while True:
        revision = _revision
        found, structure = optree.tree_flatten(tree, stop, namespace=_NAMESPACE)
        unknown = set(map(type, found)) - _leaf_types
        new = [cls for cls in unknown if cls not in _classes and dataclasses.is_dataclass(cls)]
        if not new and revision == _revision:
            return found, structure
        for cls in new:
            _register_dataclass(cls)


def flatten_with_static_fields(tree: Tree) -> tuple[list[Any], Structure]:
    """`flatten` as it was in the first release, for the files that it wrote."""
    flatten(tree)
    found, structure = optree.tree_flatten(tree, namespace=_ALL_FIELDS)
    return found, structure


@final
class Fixed:
    """Values that are part of a tree's structure. They are compared as static arguments are."""

    __slots__ = ("_hash", "_key", "_structure", "leaves", "referrers")

    def __init__(self, values: Tree) -> None:
        global _alerts
        before = _alerts
        self.leaves, self._structure = flatten_unchecked(values)
        inner = fixed_leaves(self._structure) if before != _alerts else []
        others = [x for x in (*self.leaves, *inner) if type(x) not in _opaque_types]
        self.referrers = list(filter(_may_refer, others))
        if self.referrers:
            _alerts += 1
        self._key = (exactly(self._structure), *map(static_key, self.leaves))
        self._hash = hash(self._key)

    @property
    def values(self) -> Any:
        return self._structure.unflatten(self.leaves)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return type(other) is Fixed and other._key == self._key

    def __repr__(self) -> str:
        return repr(self.values)


def fixed_leaves(structure: Structure) -> list[Any]:
    """The leaves of all that is `Fixed` in a structure."""
    found: list[Any] = []

    def note(cls: type, data: Any, children: Any) -> None:
        if type(data) is Fixed:
            found.extend([*data.leaves, *fixed_leaves(data._structure)])

    structure.walk([None] * structure.num_leaves, note)
    return found


def _may_refer(x: Any) -> bool:
    """Whether the value may refer to a part of its tree."""
    return type(x) not in _opaque_types and not references.is_plain_function(x)


class _BackReference(NamedTuple):
    """A value that a copy of the tree shares with the original, and that reads some leaves."""

    holder: type
    value: Any
    target: type
    positions: Sequence[int]
    leaves: Sequence[Any]


@final
class _CheckedStructure:
    """The structure of a tree with back references. It makes no copy that they would misread."""

    def __init__(self, structure: Structure, back_references: list[_BackReference]) -> None:
        self.structure, self.back_references = structure, back_references

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        leaves = list(leaves)
        copy = self.structure.unflatten(leaves)
        require_safe_copy(cast(Structure, self), leaves)
        return copy

    def __getattr__(self, name: str) -> Any:
        return getattr(self.structure, name)

    def __eq__(self, other: Any) -> bool:
        return bool(self.structure == unchecked(other))

    def __hash__(self) -> int:
        return hash(self.structure)

    def __len__(self) -> int:
        return len(self.structure)

    def __reduce__(self) -> tuple[Any, ...]:
        return unchecked, (self.structure,)

    def __repr__(self) -> str:
        return repr(self.structure)


def unchecked(structure: Structure) -> Structure:
    """The structure for a tree that only holds data about each leaf, such as its gradient."""
    given: Any = structure
    return given.structure if type(given) is _CheckedStructure else structure


def require_safe_copy(structure: Structure, new: Sequence[Any]) -> None:
    """Raise if a copy with these leaves would still read the leaves that they replace."""
    for holder, value, target, positions, old in getattr(structure, "back_references", ()):
        if not all(map(operator.is_, old, [new[i] for i in positions])):
            name = getattr(value, "__qualname__", type(value).__name__)
            shown = "a callable" if references.is_ours(type(value)) else f"`{name}`"
            raise ArgumentError(
                f"cannot copy this tree with new leaves: a {holder.__name__} in it holds "
                f"{shown}, which refers to a {target.__name__} in it, and would still read the "
                f"original. Use a method, or pass the {target.__name__} as an argument in place "
                "of storing it. A transform needs no new leaves if every array is in a "
                "ua.Variable or a ua.nn.Buffer."
            )


def _checked(found: list[Any], structure: Structure) -> Structure:
    """The structure, with a check on its copies if the tree has back references."""
    if structure.is_leaf():
        return structure
    nodes: list[tuple[type, list[int]]] = []  # of registered classes, with their leaves' positions
    held: dict[int, tuple[type, Any]] = {}
    # A leaf counts only inside such a class. Elsewhere it is as a second argument would be.
    unclaimed = {i for i, x in enumerate(found) if _may_refer(x)}

    def visit(cls: type, data: Any, children: Any) -> list[int]:
        positions = list(itertools.chain.from_iterable(children))
        if cls in _classes and (hasattr(cls, "_is_module") or not references.is_ours(cls)):
            nodes.append((cls, positions))
            values = [found[i] for i in sorted(unclaimed.intersection(positions))]
            unclaimed.difference_update(positions)
            values = [x for x in values if not _is_rebound(x, nodes[-1], found)]
            for x in (*values, *(data.referrers if type(data) is Fixed else ())):
                held.setdefault(id(x), (cls, x))
        return positions

    structure.walk([[i] for i in range(len(found))], visit)
    back_references = [
        _BackReference(holder, value, type(target), positions, [found[i] for i in positions])
        for holder, value in held.values()
        for target in references.reachable(value, is_module)
        for positions in _positions_read(target, nodes, found, holder)
    ]
    if not back_references:
        return structure
    return cast(Structure, _CheckedStructure(structure, back_references))


def _is_rebound(x: Any, node: tuple[type, list[int]], found: list[Any]) -> bool:
    """Whether it is a method that this node, a dataclass, binds again in each copy."""
    if type(x) is not types.MethodType or not dataclasses.is_dataclass(instance := x.__self__):
        return False
    names = [*(f.name for f in dataclasses.fields(instance)), *getattr(instance, "__dict__", ())]
    is_stored = any(getattr(instance, name, None) is x for name in names)
    return is_stored and bool(_positions_read(instance, [node], found, type(instance)))


def _positions_read(
    target: Any, nodes: list[tuple[type, list[int]]], found: list[Any], holder: type
) -> list[list[int]]:
    """Where the leaves of an object stand in the tree, for each time that it is in the tree.

    A node is known by its class and its leaves, since it may be a copy that shares them all. A
    tensor counts only if the `holder`, the class that holds the reference to it, is a module.
    """
    kind = type(target)
    if kind not in _classes:
        marker = "_tensor" if hasattr(holder, "_is_module") else "assign"
        is_state = kind in _opaque_types and hasattr(kind, marker)
        return [[i] for i, x in enumerate(found) if x is target] if is_state else []
    alike = [positions for cls, positions in nodes if cls is kind and positions]
    own = {id(x): x for x in flatten_unchecked(target)[0]} if alike else {}  # kept, so ids hold
    return [positions for positions in alike if all(id(found[i]) in own for i in positions)]


def exactly(structure: Structure) -> Hashable:
    """The structure as a key. Its own `==` confuses the dict keys `1`, `1.0` and `True`."""
    if type(structure) is not Structure:
        structure = unchecked(structure)
    return structure if _has_only_names(structure) else (structure, str(structure))


@functools.lru_cache(maxsize=1024)
def _has_only_names(structure: Structure) -> bool:
    keys = structure.entries() if issubclass(structure.type or object, dict) else ()
    return all(type(key) is str for key in keys) and all(map(_has_only_names, structure.children()))


def paths(tree: Any, root: str = "") -> list[str]:
    """How Python code would reach each leaf from a variable named `root`: `root['w'][0]`."""
    return [accessor.codify(root) for accessor in flatten(tree)[1].accessors()]


def dotted_paths(tree: Tree, *, is_leaf: Callable[[Any], bool] | None = None) -> list[str]:
    """The name of each leaf, as in a checkpoint. Names that would clash are written as in Python.

    >>> ua.tree.paths({"layers": [{"weight": 1.0}], "rate": 0.1})
    ['layers.0.weight', 'rate']
    """
    return dotted((flatten_above(tree, is_leaf) if is_leaf else flatten(tree))[1])


def dotted(structure: Structure) -> list[str]:
    accessors = structure.accessors()
    # A named tuple's entry is a position.
    steps = [[str(getattr(x, "field", x.entry)) for x in accessor] for accessor in accessors]
    names = [".".join(each) if each else "value" for each in steps]
    counts = collections.Counter([*names, "__metadata__"])  # a name that safetensors reserves
    return [name if counts[name] == 1 else a.codify("") for name, a in zip(names, accessors)]


def leaves_like(structure: Structure, tree: Any, what: str) -> list[Any]:
    """The parts of `tree` that stand where `structure` has leaves. Dicts are matched by key."""
    try:
        return list(structure.flatten_up_to(tree))
    except ValueError:
        raise ArgumentTypeError(
            f"{what} must have the structure {describe(structure)}, "
            f"but has {describe(flatten(tree)[1])}"
        ) from None


def map_leaves(
    f: Callable[..., Tree], tree: Tree, *others: Tree, is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """A tree of `f` applied to each leaf, and to the matching leaves of `others`.

    Where one of those is `None`, as a gradient may be, and `f` cannot take that, the leaf stays.

    >>> ua.tree.map(lambda p, g: p - g, {"w": [11, 22], "n": 3}, {"w": [1, 2], "n": None})
    {'w': [10, 20], 'n': 3}
    """
    found, structure = flatten_above(tree, is_leaf) if is_leaf else flatten(tree)
    if is_leaf:
        structure = _checked(found, structure)
    columns = [leaves_like(structure, other, "tree.map: every tree") for other in others]
    for kind in map_adapters.keys() & map(type, itertools.chain(found, *columns)):
        f = map_adapters[kind](f)
    return structure.unflatten([_apply(f, *row) for row in zip(found, *columns)])


def _apply(f: Callable[..., Tree], first: Any, *others: Any) -> Any:
    try:
        return f(first, *others)
    except (TypeError, AttributeError) as error:
        if "None" in str(error) and any(x is None for x in others):
            return first
        raise


@final
class Matcher:
    """Takes from a tree what stands at the leaves of one structure, if it begins with just that."""

    def __init__(self, structure: Structure) -> None:
        self.structure, self._dicts = structure, list(_dicts_in(structure, ()))
        # Nor does it compare a `defaultdict`'s factory, or a `deque`'s bound.
        is_plain = structure is unchecked(structure)  # since a check holds for one tree alone
        is_plain = is_plain and _has_only_names(structure)
        is_plain = is_plain and all(x is not None for x, *_ in self._dicts)
        self._is_exact = is_plain and not re.search("defaultdict|deque", str(structure))

    def parts(self, tree: Any) -> list[Any] | None:
        if not self._is_exact:
            return None
        try:
            found: list[Any] = self.structure.flatten_up_to(tree)
        except ValueError:
            return None
        for path, kind, keys in self._dicts:  # optree overlooks a dict's class and order
            node: Any = tree
            for is_attribute, step in path:
                node = getattr(node, step) if is_attribute else node[step]
            if (type(node), list(node)) != (kind, keys):
                return None
        return found


def are_leaves(parts: Iterable[Any]) -> bool:
    """Whether each is of a type that has been seen to be no container."""
    return _leaf_types.issuperset(map(type, parts))


def _dicts_in(structure: Structure, path: Any) -> Iterator[tuple[Any, type, list[Any]]]:
    """The path is `None` for a dict that only a user's `flatten` can find."""
    kind = structure.type or object
    if issubclass(kind, dict) and kind not in _classes:
        yield path, kind, structure.entries()
    is_known = path is not None and _classes.get(kind, True)
    for step, child in zip(structure.entries(), structure.children()):
        yield from _dicts_in(child, (*path, (kind in _classes, step)) if is_known else None)


def describe(structure: Structure) -> str:
    """The structure as text, with a star for each leaf."""
    inside = str(structure).removeprefix("PyTreeSpec(").removesuffix(")")
    return inside.removesuffix(f", namespace={_NAMESPACE!r}")


def register(
    cls: type,
    flatten: Callable[[Any], tuple[Iterable[Any], Any]],
    unflatten: Callable[[Any, Any], Any],
) -> None:
    """Make a class a tree, as JAX's `register_pytree_node` does.

    `flatten(x)` gives `(children, static)`, and `unflatten(static, children)` an instance.

    >>> class Scaled:
    ...     def __init__(self, values, unit):
    ...         self.values, self.unit = values, unit
    >>> ua.tree.register(Scaled, lambda x: ([x.values], x.unit), lambda unit, xs: Scaled(*xs, unit))
    >>> vars(ua.grad(lambda x: x.values**2)(Scaled(3.0, "m")))
    {'values': Tensor(6., dtype=float64), 'unit': 'm'}
    """
    if not (isinstance(cls, type) and callable(flatten) and callable(unflatten)):
        raise ArgumentTypeError(f"tree.register needs a class and two functions, got {cls!r} first")

    def take_apart(instance: Any) -> tuple[list[Any], Fixed]:
        match flatten(instance):
            case (tuple() | list() as children, static):
                return list(children), Fixed(static)
            case other:
                raise ArgumentTypeError(
                    f"the flatten of {cls.__name__} must give (children, static), of which the "
                    f"first is a list or a tuple; got {other!r:.80}"
                )

    register_class(
        cls, take_apart, lambda fixed, children: unflatten(fixed.values, children), False
    )


def register_class(cls: type, take_apart: Any, rebuild: Any, by_attribute: bool = True) -> None:
    with _lock:
        for namespace in (_NAMESPACE, _ALL_FIELDS):
            _register_in(namespace, cls, take_apart, rebuild, by_attribute)
        _classes[cls] = by_attribute
        _leaf_types.discard(cls)
        _opaque_types.discard(cls)


def _register_in(
    namespace: str, cls: type, take_apart: Any, rebuild: Any, by_attribute: bool
) -> None:
    if cls in _classes:
        optree.unregister_pytree_node(cls, namespace=namespace)
    entry = optree.GetAttrEntry if by_attribute else optree.FlattenedEntry
    optree.register_pytree_node(
        cls, take_apart, rebuild, path_entry_type=entry, namespace=namespace
    )


def is_registered(cls: type) -> bool:
    return cls in _classes


def static_fields(cls: type) -> tuple[str, ...]:
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return tuple([x.name for x in fields if x.metadata.get("static")])


def _register_dataclass(cls: type) -> None:
    with _lock:
        if cls not in _classes:
            for namespace, static in ((_NAMESPACE, static_fields(cls)), (_ALL_FIELDS, ())):
                _register_in(namespace, cls, *_of_dataclass(cls, static), True)
            _classes[cls] = True


def _of_dataclass(cls: type, static: tuple[str, ...]) -> tuple[Any, Any]:
    every = tuple([field.name for field in dataclasses.fields(cls)])
    fields = tuple([name for name in every if name not in static])

    def take_apart(instance: Any) -> tuple[list[Any], Any, tuple[str, ...]]:
        # What __post_init__ added is part of the tree too, or a rebuilt instance would lack it.
        added = tuple(
            name
            for name in getattr(instance, "__dict__", ())
            if name not in every and not hasattr(getattr(cls, name, None), "__get__")
        )
        children = [getattr(instance, name) for name in fields + added]
        if not static and types.MethodType not in map(type, children):
            return children, added or None, fields + added
        # A method of the instance itself is bound again in each copy, so that it reads the copy.
        own = [name for name in every + added if _is_method_of(instance, getattr(instance, name))]
        fixed = {name: getattr(instance, name) for name in static}
        fixed |= {name: fixed[name].__func__ for name in own if name in static}
        data = Fixed((added, fixed, *own)) if static or own else added or None
        return children, data, fields + added

    def rebuild(data: Any, children: Iterable[Any]) -> Any:
        # Skips __init__ and __post_init__, which would check or convert a tree of gradients.
        added, fixed, *own = data.values if type(data) is Fixed else (data or (), {})
        instance: Any = object.__new__(cls)
        for name, child in (*zip(fields + added, children), *fixed.items()):
            if name in own and (name in static or type(child) is types.MethodType):
                child = types.MethodType(child if name in static else child.__func__, instance)
            object.__setattr__(instance, name, child)
        return instance

    return take_apart, rebuild


def _is_method_of(instance: Any, x: Any) -> bool:
    return type(x) is types.MethodType and x.__self__ is instance
