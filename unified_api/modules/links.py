"""Makes a module's references to itself, as in `self.f = self.method`, point to each copy of it.

A module is rebuilt from its leaves whenever it is mapped, differentiated or traced. The copy's `f`
must then read the copy's weights, and not the original's. So before a module is flattened, a `Link`
replaces each callable that refers to a part of the module, and each helper object that holds one of
the module's tensors. A link names those parts by their paths, and is turned back into an object
when the module is rebuilt. The module at which the paths start is *marked* with an attribute.

A *target* is whatever a link can name: a module, a variable, a generator, a tensor or an array. A
*helper object* is an ordinary instance that is not callable, such as a config. A *recipe* is an
object's parts, with a function that builds the object from them.

If a tree has a reference to itself that no link can replace, `core/trees/` refuses to copy that
tree with new leaves.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NoReturn, TypeAlias, final

from unified_api.core import Operand, references, trees
from unified_api.core.equality import ByIdentity, static_key
from unified_api.errors import ArgumentError
from unified_api.modules.recipes import Recipe, attributes_of, is_plain_class, recipe_of
from unified_api.ops.random.generator import Generator
from unified_api.ops.tensor.conversion import is_array
from unified_api.ops.variable import Variable

Path: TypeAlias = tuple[Hashable, ...]

MARK = "_holds_links"  # the attribute that marks the module at which the paths of links start
SCALAR_TYPES = frozenset({bool, int, float, str, type(None)})
_MAX_DEPTH = 8  # the most wrappers, closures and containers to follow from an attribute to a target

# The ids of the modules that store a callable which leads to a module or a variable outside them.
# While there are any, every module must search its submodules, since it may contain both such a
# callable and the callable's target.
leading_outside: set[int] = set()


@final
class _TargetPath:
    """Stands for a target among the parts of a link, by its path from the marked module."""

    def __init__(self, path: Path) -> None:
        self.path = path


class _MissingTarget(Exception):
    """A copy of a module has no target at some path, as a gradient has no frozen weight."""


@final
class Link:
    """Stands for an object that refers to its module: its recipe, with a path for each target.

    A module and its copies have equal links, so their trees have the same structure.
    """

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._key = (recipe.make, trees.StaticData(recipe.fixed), *map(_key_of, recipe.parts))

    def build(self, targets: dict[Path, Any]) -> Any:
        """Return the object for the module that has these targets, or raise `_MissingTarget`."""

        def resolve(part: Any) -> Any:
            if type(part) is Link:
                return part.build(targets)
            if type(part) is not _TargetPath:
                return part
            if part.path not in targets:
                raise _MissingTarget
            return targets[part.path]

        return self._recipe.make(self._recipe.fixed, *map(resolve, self._recipe.parts))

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
        return "<an object that reads its module>"


def _key_of(part: Any) -> Hashable:
    """Return the value by which a part of a link is hashed and compared."""
    if type(part) is _TargetPath:
        return part.path
    return ByIdentity(part) if is_array(part) else static_key(part)


def may_need_link(x: Any) -> bool:
    """Return whether a static value could refer to a target.

    A plain function such as `nn.relu` cannot, and neither can a config that holds only scalars.
    """
    if callable(x):
        return not references.is_plain_function(x)
    return _is_helper(x) and not SCALAR_TYPES.issuperset(map(type, attributes_of(x).values()))


def with_links(module: Any, candidates: Sequence[Any]) -> Any:
    """Return a marked copy of the module that has links, or the module itself if it needs none.

    `candidates` are the module's own static values for which `may_need_link` holds.
    """
    if MARK in vars(module):
        return module
    # The targets that the callables lead to, and the tensors and arrays that helper objects hold.
    called = [target for x in candidates if callable(x) for target in _targets_of(x)]
    held = [y for x in candidates if not callable(x) for y in _targets_of(x) if is_array(y)]
    if not (called or held or leading_outside):
        return module

    paths: dict[int, Path] = {}  # the first path of each target, by its id
    for path, target in _targets_by_path(module, ()):
        paths.setdefault(id(target), path)
    outside = [target for target in called if id(target) not in paths]
    if any(trees.is_module(x) or isinstance(x, Variable) for x in outside):
        _note_leading_outside(module)
    if not (leading_outside or any(id(target) in paths for target in (*called, *held))):
        return module

    def link(x: Any) -> Any:
        if trees.is_module(x):
            return _map_attributes(x, link, in_place=False)
        if _is_target(x) or not may_need_link(x):
            return x
        return _linked(x, paths, enclosing=())

    linked = link(module)
    if linked is not module:
        object.__setattr__(linked, MARK, True)
    return linked


def resolve_links(module: Any) -> None:
    """Replace the links of a marked module, which has just been rebuilt, with their objects.

    A link whose target is missing stays a link, and the module then stays marked.
    """
    targets = dict(_targets_by_path(module, ()))
    is_complete = True

    def resolve(x: Any) -> Any:
        nonlocal is_complete
        if trees.is_module(x):
            return _map_attributes(x, resolve, in_place=True)
        try:
            return x.build(targets) if type(x) is Link else x
        except _MissingTarget:
            is_complete = False
            return x

    resolve(module)
    if is_complete:
        object.__delattr__(module, MARK)


def _note_leading_outside(module: Any) -> None:
    """Keep the module's id in `leading_outside` for as long as the module lives."""
    if not leading_outside:
        trees.flatten_again()  # the modules around this one have been flattened without a search
    if id(module) not in leading_outside:
        leading_outside.add(id(module))
        weakref.finalize(module, leading_outside.discard, id(module))


def _is_target(x: Any) -> bool:
    return trees.is_module(x) or isinstance(x, Operand | Generator) or is_array(x)


def _targets_by_path(module: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    """Yield the module, which stands at `path`, and every target inside it, each with its path."""
    yield path, module
    leaves, structure = trees.flatten_above(attributes_of(module), trees.is_module)
    for steps, x in zip(structure.paths(), leaves):
        if trees.is_module(x):
            yield from _targets_by_path(x, (*path, *steps))
        elif _is_target(x):
            yield (*path, *steps), x


def _map_attributes(module: Any, f: Callable[[Any], Any], in_place: bool) -> Any:
    """Apply `f` to each leaf and submodule in a module's attributes, and return the module.

    Unless `in_place`, a module in which anything changes is copied first.
    """
    attributes = attributes_of(module)
    changed = {}
    for name, value in attributes.items():
        parts, structure = trees.flatten_above(value, trees.is_module)
        mapped = list(map(f, parts))
        if any(old is not new for old, new in zip(parts, mapped)):
            changed[name] = structure.unflatten(mapped)
    if changed and not in_place:
        module = object.__new__(type(module))
        changed = attributes | changed
    for name, value in changed.items():
        object.__setattr__(module, name, value)
    return module


def _targets_of(start: Any) -> list[Any]:
    """Return the targets that an object leads to through the parts of recipes."""

    def parts_of(x: Any) -> list[Any]:
        recipe = None if _is_target(x) or type(x) is Link else recipe_of(x)
        return [part for part in recipe.parts if type(part) not in SCALAR_TYPES] if recipe else []

    return list(filter(_is_target, references.search(start, parts_of)))


def _linked(x: Any, paths: dict[int, Path], enclosing: tuple[int, ...]) -> Any:
    """Return a `_TargetPath` for one of the module's targets, or a `Link` for what leads to one.

    Any other object is returned as it is. `paths` has the module's targets by id, and `enclosing`
    the ids of the objects through which `x` was reached.
    """
    if _is_target(x):
        return _TargetPath(paths[id(x)]) if id(x) in paths else x
    if type(x) is Link or id(x) in enclosing or len(enclosing) > _MAX_DEPTH:
        return x
    recipe = recipe_of(x)
    if recipe is None or (_is_helper(x) and not _goes_with_copies(x, paths)):
        return x
    parts = [_linked(part, paths, (*enclosing, id(x))) for part in recipe.parts]
    leads_in = any(new is not old for new, old in zip(parts, recipe.parts))
    return Link(recipe._replace(parts=parts)) if leads_in else x


def _is_helper(x: Any) -> bool:
    """Return whether `x` is a helper object: a plain instance that is not callable."""
    kind: Any = type(x)
    return not callable(x) and is_plain_class(kind)


def _goes_with_copies(helper: Any, paths: dict[int, Path]) -> bool:
    """Return whether a helper object holds a tensor or an array of the module, and no submodule.

    Only such a helper is copied with the module. An object that holds the module or just its
    variables, as a trainer does, has state of its own that must stay in one place. A transform
    needs no copy of that object.
    """
    own = [target for target in _targets_of(helper) if id(target) in paths]
    return any(map(is_array, own)) and not any(map(trees.is_module, own))
