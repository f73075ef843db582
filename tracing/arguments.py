"""The arguments that a transform passes on, with its own tensors in place of the caller's.

A tree in which nothing is replaced is passed as it is. Any other is a copy, and a change to it must
not be lost. Changes to a module's attributes are made in the caller's module too, and others raise.
"""

import collections
import dataclasses
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, final

from unified_api.core import Tensor
from unified_api.core.references import reachable
from unified_api.core.trees import (
    Structure,
    flatten,
    flatten_above,
    is_module,
    paths,
    require_safe_copy,
)
from unified_api.errors import TraceError
from unified_api.ops.tensor.conversion import is_array, to_tensor
from unified_api.tracing.callables import name_of, parameter_name

_MISSING = object()


@dataclasses.dataclass(slots=True)
class _Copy:
    key: int | str
    original: Any
    copy: Any
    structure: Structure
    old: Sequence[Any]  # the leaves of the original
    new: Sequence[Any]


@final
class Arguments:
    """Those of one call. Each is known by its position or its keyword."""

    __slots__ = ("_args", "_copies", "_kwargs", "may_be_changed")

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._args, self._kwargs = list(args), dict(kwargs)
        self._copies: list[_Copy] = []
        self.may_be_changed: set[int | str] = set()  # the caller's own trees that the call reaches

    def __getitem__(self, key: int | str) -> Any:
        return self._kwargs[key] if isinstance(key, str) else self._args[key]

    def __setitem__(self, key: int | str, value: Any) -> None:
        if isinstance(key, str):
            self._kwargs[key] = value
        else:
            self._args[key] = value

    def replace(
        self, key: int | str, structure: Structure, old: Sequence[Any], new: Sequence[Any]
    ) -> None:
        """Give an argument new leaves. `structure` and `old` are what it flattens to."""
        if structure.is_leaf():
            value = new[0]
        elif new is old or all(map(operator.is_, old, new)):
            self.may_be_changed.add(key)
            return
        else:
            value = structure.unflatten(new)
            self._copies.append(_Copy(key, self[key], value, structure, old, new))
        self[key] = value

    def replace_each(
        self, keys: Sequence[int], structure: Structure, old: Sequence[Any], new: Sequence[Any]
    ) -> None:
        """`replace` for several arguments, which were flattened together."""
        if structure.num_nodes == len(new) + 1:  # each is a leaf, as is usual
            for key, x in zip(keys, new):
                self._args[key] = x
            return
        if type(structure) is not Structure:  # one argument may refer to another
            require_safe_copy(structure, new)
        if len(keys) == 1:  # as for most gradients, which then need no slices
            self.replace(keys[0], structure.child(0), old, new)
            return
        start = 0
        for key, child in zip(keys, structure.children()):
            end = start + child.num_leaves
            self.replace(key, child, old[start:end], new[start:end])
            start = end

    def convert(self, keys: Iterable[int | str]) -> None:
        """Make tensors of the arrays in these arguments."""
        for key in keys:
            if type(tree := self[key]) is not Tensor:
                old, structure = flatten(tree)
                self.replace(key, structure, old, list(map(array_to_tensor, old)))

    def pass_to(self, f: Callable[..., Any]) -> Any:
        """Call the function, and see that no change to a copy is lost."""
        result = f(*self._args, **self._kwargs)
        for made in self._copies:
            if _is_changed(made) and not is_within(made.copy, result):
                if not _hand_back(made):
                    raise lost_change(f, made.key, made.copy, made.structure, made.new)
                self.may_be_changed.add(made.key)
        return result


def array_to_tensor(x: Any) -> Any:
    return to_tensor(x) if not isinstance(x, Tensor) and is_array(x) else x


def is_within(tree: Any, result: Any) -> bool:
    return any(x is tree for x in flatten_above(result, lambda x: x is tree)[0])


def lost_change(
    f: Callable[..., Any], key: int | str, copy: Any, structure: Structure, leaves: Sequence[Any]
) -> TraceError:
    """The error for a copy that flattened to this structure and these leaves before the call."""
    label, (found, now) = parameter_name(f, key), flatten(copy)
    if now == structure:
        label = next(path for path, a, b in zip(paths(copy, label), leaves, found) if a is not b)
    return TraceError(
        f"{name_of(f)!r} changes `{label}` in its own copy of that argument, so the caller sees "
        "no change. Return the new value, or keep it in a ua.Variable. If the change is only for "
        "the function's own use, make it in a new container."
    )


def _is_still(tree: Any, structure: Structure, leaves: Sequence[Any]) -> bool:
    found, now = flatten(tree)
    return now == structure and all(map(operator.is_, found, leaves))


def _is_changed(made: _Copy) -> bool:
    try:  # which is quicker than flattening it
        if all(map(operator.is_, made.structure.flatten_up_to(made.copy), made.new)):
            return False
    except ValueError:
        pass
    # A registered class may convert its leaves as it is rebuilt, so compare with a fresh copy.
    found, structure = flatten(made.copy)
    fresh, expected = flatten(made.structure.unflatten(made.new))
    rows = zip(found, fresh, made.new)
    return structure != expected or any(a is not new and b is new for a, b, new in rows)


def _hand_back(made: _Copy) -> bool:
    """Change the caller's modules as their copies were changed. Say if the trees are now alike."""
    if not _is_still(made.original, made.structure, made.old):
        return False  # it has been changed under another name too
    originals = {id(new): old for old, new in zip(made.old, made.new)}
    visits, changed = collections.Counter[int](), set[int]()

    def restored(found: Sequence[Any]) -> list[Any]:
        return [originals.get(id(x), x) for x in found]

    def holds_new_leaf(x: Any) -> bool:
        """Return whether `x` is a helper object that was made again around the copy's tensors."""
        held = itertools.islice(reachable(x, is_module), 1, None)
        return any(originals.get(id(y), y) is not y for y in held)

    def visit(original: Any, copy: Any) -> None:
        pairs = zip(flatten_above(original, is_module)[0], flatten_above(copy, is_module)[0])
        for module, twin in pairs:
            if is_module(module) and type(twin) is type(module):
                visits[id(module)] += 1
                if update(module, twin):
                    changed.add(id(module))

    def update(module: Any, twin: Any) -> bool:
        deleted = vars(module).keys() - vars(twin).keys()
        for name in deleted:
            del vars(module)[name]
        is_changed = bool(deleted)
        for name, value in vars(twin).items():
            parts, structure = flatten_above(value, is_module)
            before = getattr(module, name, _MISSING)
            # A layer, or what may be bound to the copy, is never handed back.
            if any(callable(x) or holds_new_leaf(x) for x in parts):
                visit(before, value)
            elif not _is_still(before, structure, parts := restored(parts)):
                vars(module)[name] = _grown(before, structure.unflatten(parts))
                is_changed = True
        return is_changed

    visit(made.original, made.copy)
    found, structure = flatten(made.copy)
    is_tied = any(visits[each] > 1 for each in changed)  # each place had a copy of its own
    return not is_tied and _is_still(made.original, structure, restored(found))


def _grown(before: Any, after: Any) -> Any:
    """`after`, but a list or a dict that has only grown stays the object that others may hold."""
    if type(before) is type(after) is list and len(after) > len(before):
        kept, structure = flatten(after[: len(before)])
        if _is_still(before, structure, kept):
            before.extend(after[len(before) :])
            return before
    if isinstance(before, dict) and type(after) is type(before) and after.keys() >= before.keys():
        for key, value in after.items():  # since a `Counter`'s `update` would add
            before[key] = value
        return before
    return after
