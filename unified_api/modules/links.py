"""Stored callables that lead back into a module, such as `self.step = self.forward`.

A module is rebuilt from its leaves whenever it is mapped, differentiated or traced, and the copy's
callables must read the copy. So before a module is taken apart, each such callable is replaced by a
`Link`, which says how to make it again for any copy. Whatever else leads back into a tree makes
`core/trees.py` refuse a copy with new leaves.
"""

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias, final

from unified_api.core import Op, Operand, trees
from unified_api.core.equality import Same, static_key
from unified_api.core.references import is_plain_function
from unified_api.errors import ArgumentError
from unified_api.ops.random.generator import Generator
from unified_api.ops.tensor.conversion import is_array
from unified_api.ops.variable import Variable
from unified_api.tracing.callables import Wrapper
from unified_api.tracing.function.compiled import _BoundFunction

Path: TypeAlias = tuple[Hashable, ...]

MARK = "_holds_links"  # the attribute of the module that the paths of links start from
_DEEPEST = 8  # wrappers, closures and containers between an attribute and the module
_LONGEST = 1024  # a longer container is data, and is not searched

# The ids of the modules that lead to a module or a variable outside them. While there are any,
# every module must search the modules in it, since it may hold both ends.
leading_outside: set[int] = set()


class _Recipe(NamedTuple):
    """An object is `make(label, *parts)`. Only the parts can lead to a module."""

    make: Callable[..., Any]
    label: Any
    parts: Sequence[Any]


@final
class _Place:
    """Where a module or a tensor stands within the marked module."""

    def __init__(self, path: Path) -> None:
        self.path = path


@final
class Link:
    """A recipe with places among its parts. It is equal for a module and for its copies."""

    def __init__(self, recipe: _Recipe) -> None:
        self._recipe = recipe
        self._key = (recipe.make, trees.Fixed(recipe.label), *map(_key_of, recipe.parts))

    def fits(self, contents: dict[Path, Any]) -> bool:
        """Whether each place holds something. In a gradient, some hold `None`."""
        return all(
            x.fits(contents) if type(x) is Link else type(x) is not _Place or x.path in contents
            for x in self._recipe.parts
        )

    def made(self, contents: dict[Path, Any]) -> Any:
        make, label, parts = self._recipe
        places = [contents[x.path] if type(x) is _Place else x for x in parts]
        return make(label, *[x.made(contents) if type(x) is Link else x for x in places])

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ArgumentError(
            "this callable reads a module or a tensor that this copy of its module lacks; "
            "call the original module, or use a method in place of a stored callable"
        )

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return type(other) is Link and other._key == self._key

    def __repr__(self) -> str:
        return "<a callable that reads its module>"


def _key_of(part: Any) -> Hashable:
    if type(part) is _Place:
        return part.path
    return Same(part) if is_array(part) else static_key(part)


def may_lead_anywhere(x: Any) -> bool:
    """Whether it is a callable that is worth a search. Most are activations, which are not."""
    return callable(x) and not is_plain_function(x)


def with_links(module: Any, own: Sequence[Any]) -> Any:
    """A marked twin with links in place of callables, or the module if it needs none.

    `own` are the callables that it holds directly.
    """
    targets = [target for x in own for target in _targets(x, ())]
    if not (targets or leading_outside) or MARK in vars(module):
        return module
    places: dict[int, Path] = {}
    for path, x in _contents(module, ()):
        places.setdefault(id(x), path)
    outside = [x for x in targets if id(x) not in places]
    if any(trees.is_module(x) or isinstance(x, Variable) for x in outside):
        _note_leading_outside(module)

    def linked(x: Any) -> Any:
        if trees.is_module(x):
            return _with_attributes(x, linked, in_place=False)
        return _linked(x, places, ()) if callable(x) else x

    twin = linked(module)
    if twin is not module:
        object.__setattr__(twin, MARK, True)
    return twin


def resolve_links(module: Any) -> None:
    """Make the callables of a marked module that has just been rebuilt."""
    contents = dict(_contents(module, ()))
    left: list[Link] = []

    def resolved(x: Any) -> Any:
        if trees.is_module(x):
            return _with_attributes(x, resolved, in_place=True)
        if type(x) is not Link:
            return x
        if x.fits(contents):
            return x.made(contents)
        left.append(x)
        return x

    resolved(module)
    if not left:
        object.__delattr__(module, MARK)


def attributes_of(module: Any) -> dict[str, Any]:
    state: Any = object.__getstate__(module)
    if type(state) is dict:  # it has no slots, as is usual
        return state
    own, slots = state or (None, {})
    return {**(own or {}), **slots}


def _note_leading_outside(module: Any) -> None:
    if not leading_outside:
        trees.flatten_again()  # the modules around this one have been passed without a search
    if id(module) not in leading_outside:
        leading_outside.add(id(module))
        weakref.finalize(module, leading_outside.discard, id(module))


def _is_target(x: Any) -> bool:
    return trees.is_module(x) or isinstance(x, Operand | Generator) or is_array(x)


def _contents(module: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    """The module, and all the modules and state in it."""
    yield path, module
    found, structure = trees.flatten_above(attributes_of(module), trees.is_module)
    for steps, x in zip(structure.paths(), found):
        if trees.is_module(x):
            yield from _contents(x, (*path, *steps))
        elif _is_target(x):
            yield (*path, *steps), x


def _with_attributes(module: Any, f: Callable[[Any], Any], in_place: bool) -> Any:
    """The module with `f` of each part of its attributes. It is copied only if one changes."""
    attributes, changed = attributes_of(module), {}
    for name, value in attributes.items():
        parts, structure = trees.flatten_above(value, trees.is_module)
        mapped = list(map(f, parts))
        if any(a is not b for a, b in zip(parts, mapped)):
            changed[name] = structure.unflatten(mapped)
    if changed and not in_place:
        module, changed = object.__new__(type(module)), attributes | changed
    for name, value in changed.items():
        object.__setattr__(module, name, value)
    return module


def _targets(x: Any, around: tuple[int, ...]) -> Iterator[Any]:
    """The modules and state that an object leads to."""
    if _is_target(x):
        yield x
    elif recipe := _recipe_of(x, around):
        for part in recipe.parts:
            yield from _targets(part, (*around, id(x)))


def _linked(x: Any, places: dict[int, Path], around: tuple[int, ...]) -> Any:
    """A place or a link if the object is in the module or leads into it, and else the object."""
    if _is_target(x):
        return _Place(places[id(x)]) if around and id(x) in places else x
    if not (recipe := _recipe_of(x, around)):
        return x
    parts = [_linked(part, places, (*around, id(x))) for part in recipe.parts]
    leads_in = any(a is not b for a, b in zip(parts, recipe.parts))
    return Link(recipe._replace(parts=parts)) if leads_in else x


def _recipe_of(x: Any, around: tuple[int, ...]) -> _Recipe | None:
    if id(x) in around or len(around) > _DEEPEST:
        return None
    kind: Any = type(x)
    if kind is types.MethodType:
        return _Recipe(_construct, kind, [x.__func__, x.__self__])
    if kind is _BoundFunction:
        return _Recipe(_construct, kind, x.__reduce__()[1])
    if kind is weakref.ref:
        return _Recipe(_construct, kind, [x()])
    if kind is types.CellType:
        with contextlib.suppress(ValueError):  # it is empty
            return _Recipe(_construct, kind, [x.cell_contents])
    if kind is types.FunctionType:
        names = map(Same, (x.__code__, x.__globals__, x.__dict__))
        parts = [x.__defaults__, x.__kwdefaults__, *(x.__closure__ or ())]
        return _Recipe(_function, (*names, x.__name__, x.__qualname__), parts)
    if isinstance(x, Wrapper):
        return _Recipe(_wrapper, (kind, x._options()), [x.__wrapped__])
    if isinstance(x, functools.partial):
        return _Recipe(_partial, (kind, *x.keywords), [x.func, *x.args, *x.keywords.values()])
    if kind in (tuple, list) and len(x) <= _LONGEST:
        return _Recipe(_sequence, kind, x)
    if kind is dict and len(x) <= _LONGEST:
        return _Recipe(_dict, tuple(x), list(x.values()))
    if callable(x) and _is_plain_class(kind):
        return _Recipe(_instance, (kind, *vars(x)), list(vars(x).values()))
    return None


@functools.lru_cache(maxsize=256)
def _is_plain_class(kind: Any) -> bool:
    """Whether its instances are just their `__dict__`."""
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    is_python = kind.__new__ is object.__new__ and bool(kind.__dictoffset__)
    return is_python and not (has_slots or hasattr(kind, "__del__") or kind in (Op, Link))


def _construct(kind: type, *parts: Any) -> Any:
    return kind(*parts)


def _function(label: Any, defaults: Any, keyword_defaults: Any, *cells: Any) -> Any:
    code, namespace, attributes, name, qualified_name = label
    function = types.FunctionType(code.target, namespace.target, name, defaults, cells)
    function.__kwdefaults__, function.__dict__ = keyword_defaults, attributes.target
    function.__qualname__ = qualified_name
    return function


def _wrapper(label: Any, function: Any) -> Any:
    kind, options = label
    return kind(function, *options)


def _partial(label: Any, function: Any, *parts: Any) -> Any:
    kind, *names = label
    count = len(parts) - len(names)
    return kind(function, *parts[:count], **dict(zip(names, parts[count:])))


def _sequence(kind: type, *parts: Any) -> Any:
    return kind(parts)


def _dict(keys: Any, *values: Any) -> Any:
    return dict(zip(keys, values))


def _instance(label: Any, *values: Any) -> Any:
    kind, *names = label
    instance = object.__new__(kind)
    vars(instance).update(zip(names, values))
    return instance
