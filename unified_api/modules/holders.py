"""Finds the models that hold an optimizer's variables, so that a replaced layer is noticed.

An optimizer may be given `net.parameters()`, a list of layers or one part of a model, none of which
leads back to the model. So every module is registered here when it is made, and a new optimizer
searches the registry for its variables' *holders*: the outermost modules that contain them.

The search meets modules that are unrelated to the optimizer, and that may be half built or refer to
each other. So it reads only attributes and plain containers, and never flattens a tree.
"""

import collections
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from unified_api.core import trees
from unified_api.core.references import MAX_CONTAINER_LENGTH
from unified_api.ops.variable import Variable

_live_modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Holder:
    """An outermost module that contained some of an optimizer's variables.

    A compiled function checks the Python state that it read, and traces again if that has changed.
    Those checks do not look inside a `Holder`, since it is not a tree. So keeping the module here
    never makes a compiled step trace again when an attribute of the module changes.
    """

    def __init__(self, module: Any) -> None:
        self.module = weakref.ref(module)
        self._original = weakref.WeakValueDictionary({id(x): x for x in _variables_in(module)})

    def compare(self) -> tuple[set[Variable], set[Variable], set[Variable]]:
        """Return the variables that the module has kept, lost and gained since it was found."""
        module = self.module()
        if module is None:
            return set(), set(), set()
        before, now = set(self._original.values()), set(_variables_in(module))
        return before & now, before - now, now - before


def register(module: Any) -> None:
    """Make a module known to `find_holders` for as long as it lives."""
    _live_modules[id(module)] = module


def find_holders(variables: Iterable[Variable]) -> list[Holder]:
    """Return a `Holder` for each outermost registered module that contains one of the variables."""
    parents = collections.defaultdict(list)
    for reference in _live_modules.valuerefs():
        module = reference()
        if module is not None:
            for child in _children(module):
                parents[id(child)].append(module)

    ancestors = {}
    pending: list[Any] = list(variables)
    while pending:
        for parent in parents.get(id(pending.pop()), ()):
            if id(parent) not in ancestors:
                ancestors[id(parent)] = parent
                pending.append(parent)
    return [Holder(module) for key, module in ancestors.items() if key not in parents]


def _children(module: Any) -> Iterator[Any]:
    """Yield the modules and variables in a module's attributes, and in its lists and dicts."""
    pending = list(vars(module).values())
    seen = set()
    for x in pending:
        kind = type(x)  # `isinstance` could run the code of a proxy
        if issubclass(kind, (list, tuple, dict)):
            if id(x) not in seen:
                seen.add(id(x))
                pending.extend(_stored_items(x))
        elif issubclass(kind, Variable) or trees.is_module(x):
            yield x


def _stored_items(container: Any) -> Iterable[Any]:
    """Return the items of a list, a tuple or a dict, or no items if it is too long to search.

    A subclass's own methods are not called, since they might load data or raise.
    """
    base: Any = next(x for x in (list, tuple, dict) if issubclass(type(container), x))
    if base.__len__(container) > MAX_CONTAINER_LENGTH:
        return ()
    items: Iterable[Any] = dict.values(container) if base is dict else base.__iter__(container)
    return items


def _variables_in(module: Any) -> Iterator[Variable]:
    """Yield the variables of a module and of all the modules inside it."""
    pending = [module]
    seen = {id(module)}
    for parent in pending:
        for child in _children(parent):
            if isinstance(child, Variable):
                yield child
            elif id(child) not in seen:
                seen.add(id(child))
                pending.append(child)
