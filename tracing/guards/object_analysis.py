"""The half of the guards' analysis that follows access paths through live objects.

An access path is a variable with the attributes and items that are then taken from it. There are
three ways in which state is found, and all of it is recorded in a `StateSnapshot`.

- A path with a known root, such as `self.optimizer.rate`, reads just the attributes along it.
- A value *escapes* when it goes where the analysis cannot follow it, such as into a list or to a
  library. All that could then be read from it without naming an attribute counts as read: the items
  of a container, the fields of a tree, special methods, and the contents of an array.
- A path is *unrooted* when it starts from an unknown value, as `layer.weight` does in a loop over
  layers. Its root may be any escaped object, so it is followed from each that has the attribute.

Each way can find more work for the others, so the work is a queue of tasks that runs until it is
empty. The other half, `CallAnalysis`, follows calls into other functions.

*Trusted* packages, such as the standard library and NumPy, are never analyzed. An *installed*
package is analyzed one function at a time, as the trace calls it. Both kinds are *libraries*.
"""

import collections
import contextvars
import functools
import importlib.util
import io
import string
import sys
import types
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from unified_api.core.memory import without_broadcast
from unified_api.core.trees import is_registered
from unified_api.ops.variable import Variable
from unified_api.tracing.guards import libraries
from unified_api.tracing.guards.arrays import MAX_COMPARED_BYTES, as_array
from unified_api.tracing.guards.bytecode import ANY_ATTRIBUTE, ANY_NAME, Access
from unified_api.tracing.guards.external import is_compiled_reader, name_set
from unified_api.tracing.guards.lookups import CONTAINER_TYPES, MISSING, RANDOM_STATE, TrackedValue
from unified_api.tracing.guards.observer import CallObserver
from unified_api.tracing.guards.packages import (
    has_type,
    is_library,
    is_trusted,
    package_of,
    user_defines,
)
from unified_api.tracing.guards.snapshot import (
    MAPPING_TYPES,
    StateSnapshot,
    can_read_item,
    classes_of,
    is_stored_outside_dict,
)


class BoundMethod(NamedTuple):
    """A function that was found on a class, and the instance that it receives as `self`."""

    function: TrackedValue
    instance: TrackedValue


# What an access path leads to. `None` stands for a value that is not known.
Resolved: TypeAlias = TrackedValue | BoundMethod | None
Accesses: TypeAlias = tuple[Access, ...]
ResolvedArgs: TypeAlias = tuple[Resolved, ...]
ResolvedKwargs: TypeAlias = tuple[tuple[str, Resolved], ...]

# Special methods that make, copy or show an object. Once an object exists, they do not affect what
# a model computes with it.
_LIFE_CYCLE_METHODS = name_set(
    """__init__ __new__ __post_init__ __init_subclass__ __del__ __repr__ __reduce__ __reduce_ex__
    __getstate__ __setstate__"""
)
_ARRAY_METADATA = ("shape", "ndim", "size", "dtype")


class ObjectAnalysis(ABC):
    """Records in a snapshot all the state that some access paths and escaped values can reach.

    `strings` has the strings that the code can reach, from which it may compute attributes' names.
    It grows as the analysis goes on.
    """

    def __init__(self, snapshot: StateSnapshot, strings: set[str], observer: CallObserver) -> None:
        self._snapshot = snapshot
        self._strings = strings
        self._observer = observer
        # Each task is a method followed by its arguments, and is queued at most once.
        self._queue: collections.deque[tuple[Any, ...]] = collections.deque()
        self._ever_queued: set[tuple[Any, ...]] = set()

        # Each escaped object, with the names of its attributes.
        self._escaped: dict[TrackedValue, frozenset[str]] = {}
        # The unrooted paths, by the name of their first attribute.
        self._unrooted: dict[str, list[Accesses]] = {}
        # The attributes whose absence may matter, as with `hasattr`.
        self._optional_names = {ANY_NAME}
        # The objects from which an attribute is taken by a computed name, as an ordered set.
        self._read_by_computed_name: dict[TrackedValue, None] = {}
        # The attributes, keys and variables that the code assigns.
        self._assigned_names: set[Any] = set()
        # For each attribute, key or variable, the steps that follow it in some path. If the call
        # can store any object under that name, those steps become unrooted paths.
        self._steps_after: dict[Any, dict[Accesses, None]] = collections.defaultdict(dict)
        # Once the trace has begun, only the code of installed packages is still being analyzed.
        self._in_installed_code = False

        self._unguardable: list[TrackedValue] = []
        self._clock_word: str | None = None
        self._can_parse_dates = False

    def unguardable(self) -> list[TrackedValue]:
        """Return the values that the call can reach, and whose state no guard can check."""
        # NumPy reads the clock for `np.datetime64("now")`, with no call that can be observed.
        if self._clock_word is not None and self._can_parse_dates:
            return [*self._unguardable, TrackedValue(self._clock_word, repr(self._clock_word))]
        return self._unguardable

    @abstractmethod
    def _call(
        self, f: Resolved, args: ResolvedArgs, kwargs: ResolvedKwargs, has_all_args: bool = True
    ) -> None:
        """Follow a call. If `has_all_args` is false, it may have more arguments than these."""

    @abstractmethod
    def _expect_installed(self, f: TrackedValue) -> None:
        """Note a function of an installed package, which is analyzed if the trace calls it."""

    # The queue

    def _schedule(self, method: Callable[..., None], *args: Any) -> None:
        """Queue the task `method(*args)`, unless it has ever been queued before."""
        task = (method, *args)
        if task not in self._ever_queued:
            self._ever_queued.add(task)
            self._queue.append(task)

    def _schedule_unknown_call(self, f: Resolved) -> None:
        """Follow a call of which no argument is known."""
        self._schedule(self._call, f, (), (), False)

    def _run_queue(self) -> None:
        """Run tasks until no more state is found."""
        while self._queue:
            while self._queue:
                method, *args = self._queue.popleft()
                method(*args)
            # These two steps depend on all that has been found so far, and may queue more tasks.
            for name in list(filter(self._may_hold_any_object, self._steps_after)):
                for steps in self._steps_after.pop(name):
                    self._schedule(self._follow_unrooted, steps)
            if not self._in_installed_code:
                for parent in self._read_by_computed_name:
                    self._read_computable_attributes(parent)

    # Paths with a known root

    def _follow(self, current: Resolved, steps: Accesses) -> Resolved:
        """Return what these steps lead to from a value."""
        for index, (kind, key) in enumerate(steps):
            if type(current) is not TrackedValue:
                self._escape(current)
                self._schedule(self._follow_unrooted, steps[index:])
                return None
            later_steps = steps[index + 1 :]
            if later_steps:
                self._steps_after[key][later_steps] = None
            if libraries.is_stateless(current.value):
                self._escape(current)
                return None
            if kind == ".":
                current = self._attribute(current, key)
            else:
                current = self._item(current, kind, key)
        return current

    def _item(self, container: TrackedValue, kind: str, key: Any) -> Resolved:
        """Follow `container[key]` or `key in container`, whichever `kind` says."""
        value = container.value
        if can_read_item(value, key) and (kind == "[]" or type(value) in MAPPING_TYPES):
            item = self._snapshot.item(container, key)
            if item.value is not MISSING or not hasattr(type(value), "__missing__"):
                return item
        elif kind == "[]" and type(key) is str and libraries.is_library_mapping(value):
            label = f"{container.label}[{key!r}]"
            found = self._snapshot.read_if_repeatable(container, "{parent}[{key}]", label, key=key)
            if found:
                return found
        self._escape(container)
        return None

    def _attribute(self, parent: TrackedValue, name: str) -> Resolved:
        """Follow `parent.name`."""
        snapshot, value = self._snapshot, parent.value
        label = f"{parent.label}.{name}"
        if has_type(value, types.ModuleType | type) and is_trusted(value):
            return self._trusted_attribute(parent, name, label)
        if name == "__class__":
            return snapshot.class_of(parent)
        if has_type(value, np.ndarray) and name in _ARRAY_METADATA:  # the contents are not read
            snapshot.read(parent, "getattr({parent}, {key})", label, key=name, role="equal")
            if name == "dtype":
                self._note_dates(value)
            return None
        if name == ANY_NAME or (name == "__dict__" and has_type(value, type)):
            if self._in_installed_code:
                self._schedule(self._read_all_settings, parent)
            else:
                self._read_by_computed_name[parent] = None
        elif is_stored_outside_dict(value, name):
            return snapshot.own_attribute(parent, name)
        elif not user_defines(value, "__getattribute__"):
            return self._ordinary_attribute(parent, name, label)
        self._escape(parent)
        return None

    def _ordinary_attribute(self, parent: TrackedValue, name: str, label: str) -> Resolved:
        """Look in Python's order: a data descriptor, the instance, its classes, `__getattr__`."""
        definition = next(self._snapshot.class_attributes(parent, name), None)
        definition_type = type(definition.value if definition else None)
        # The function gets a copy of an argument's tree, without the values of cached properties.
        # So there, every descriptor comes before the instance.
        overriding_method = "__get__" if parent.in_cache_key else "__set__"
        class_comes_first = hasattr(definition_type, overriding_method)
        if not class_comes_first and not has_type(parent.value, type):
            own = self._snapshot.own_attribute(parent, name)
            if own.value is not MISSING:
                return own
        if definition is None:
            return self._computed_attribute(parent, name, label, is_defined=False)
        if definition_type is property and libraries.is_pure_library_code(definition.value.fget):
            return self._computed_attribute(parent, name, label, is_defined=True)
        return self._bind(definition, parent)

    def _trusted_attribute(self, parent: TrackedValue, name: str, label: str) -> Resolved:
        """Follow an attribute of a trusted module or class.

        A module's attributes are guarded, except in our own modules. Our modules' attributes, and
        the attributes of a class, are assumed not to change.
        """
        snapshot, value = self._snapshot, parent.value
        if has_type(value, type):
            found: Any = next((vars(cls)[name] for cls in value.__mro__ if name in vars(cls)), None)
            if has_type(found, classmethod):
                found = found.__func__
            return snapshot.root(found if callable(found) else None, label)
        if package_of(value) == "unified_api":
            return snapshot.root(getattr(value, name, None), label)
        if value is sys and name in ("stdout", "stderr"):  # what they count or buffer is no input
            snapshot.own_attribute(parent, name)
            return None
        if name not in vars(value) and _is_submodule(value, name):
            getattr(value, name, None)  # this imports a lazy submodule, such as `np.random`
        return snapshot.own_attribute(parent, name)

    def _computed_attribute(
        self, parent: TrackedValue, name: str, label: str, is_defined: bool
    ) -> Resolved:
        """Follow an attribute that comes from a metaclass, `__getattr__` or a library's property.

        `is_defined` says that the attribute is a library's property, so `__getattr__` is not asked.
        """
        snapshot, value = self._snapshot, parent.value
        hook = None if is_defined else next(snapshot.class_attributes(parent, "__getattr__"), None)
        if has_type(value, type):
            if not is_library(type(value)):
                self._escape(parent)
            self._schedule(self._follow_unrooted, ((".", name),))
        elif hook and has_type(hook.value, types.FunctionType) and not is_library(hook.value):
            self._schedule(self._call, hook, (parent, snapshot.root(name)), ())
        elif hook or is_defined or has_type(value, types.ModuleType):
            if not libraries.is_any_array(value) and not libraries.is_mock(value):
                expression = "getattr({parent}, {key})"
                found = snapshot.read_if_repeatable(parent, expression, label, key=name)
                if found:
                    return found
            self._escape(parent)
        return None

    def _bind(self, definition: TrackedValue, parent: TrackedValue) -> Resolved:
        """Return what a class's attribute gives when taken from `parent`, as `__get__` does."""
        snapshot, value = self._snapshot, definition.value
        if has_type(value, staticmethod):
            return snapshot.builtin_attribute(definition, "__func__")
        if has_type(value, classmethod):
            function = snapshot.builtin_attribute(definition, "__func__")
            return BoundMethod(function, snapshot.class_of(parent))
        if not hasattr(type(value), "__get__"):
            return definition
        if is_library(type(value)):  # a function, or another descriptor that behaves as usual
            if has_type(parent.value, type):
                return definition
            if callable(value):
                return BoundMethod(definition, parent)
        if has_type(value, property | functools.cached_property):
            getter_name = "fget" if has_type(value, property) else "func"
            getter = snapshot.builtin_attribute(definition, getter_name)
            self._schedule(self._call, getter, (parent,), ())
        else:
            self._escape(definition, parent)
        return None

    # Escaped values

    def _escape(self, *values: Resolved) -> None:
        """Note that any code may do anything with these values."""
        for each in values:
            if type(each) is BoundMethod:
                self._schedule_unknown_call(each)
            elif type(each) is TrackedValue:
                self._escape_value(each)

    def _escape_value(self, tracked: TrackedValue) -> None:
        """Note that one value has escaped, and queue the reading of any state that it has."""
        value = tracked.value
        self._note_dates(value)
        if type(value) is str:
            self._strings.add(value)
        elif has_type(value, Variable) and value.spec.inexact:
            variable = self._snapshot.root(value, tracked.label)
            label = f"{tracked.label}.trainable"
            self._snapshot.read(variable, "{parent}.trainable", label, role="equal")
        if is_compiled_reader(value):  # compiled code such as `map` may call it unobserved
            self._unguardable.append(tracked)
        elif not libraries.is_stateless(value):
            self._schedule(self._read_escaped, tracked)

    def _note_dates(self, value: Any) -> None:
        """Note a word such as "now", or a date parser. Together they make NumPy read the clock."""
        if libraries.is_clock_word(value):
            self._clock_word = value
        elif libraries.can_parse_dates(value):
            self._can_parse_dates = True

    def _read_escaped(self, tracked: TrackedValue) -> None:
        """Read all that any code, a library's too, may take from an object without naming it."""
        value = tracked.value
        if value is sys.modules or libraries.is_frozen(value):
            return
        self._read_library_state(tracked)
        if type(value) is np.ndarray or has_type(value, io.IOBase):
            return
        is_installed_class = has_type(value, type) and not is_trusted(value)
        if libraries.is_pure_library_code(value) and not is_installed_class:
            return
        if has_type(value, (*CONTAINER_TYPES, *MAPPING_TYPES)):
            self._escape(*self._snapshot.items(tracked))
            members = dict.keys(value) if has_type(value, dict) else value
            self._strings.update(x for x in members if type(x) is str)
            if type(value) in CONTAINER_TYPES:  # unlike a subclass, it has no attributes
                return
        elif has_type(value, types.FunctionType) and not is_library(value):
            self._schedule_unknown_call(tracked)
        self._schedule(self._offer_to_unrooted_paths, tracked)
        self._read_implicit_attributes(tracked)

    def _read_implicit_attributes(self, tracked: TrackedValue) -> None:
        """Mark as escaped the methods and fields that Python or a library may use implicitly."""
        snapshot, value = self._snapshot, tracked.value
        classes = classes_of(value)
        is_class = has_type(value, type)
        method_names = _implicitly_called_methods(classes)
        if not is_class:
            method_names -= _LIFE_CYCLE_METHODS
        for name in method_names:
            self._escape(
                *[self._bind(x, tracked) for x in snapshot.class_attributes(tracked, name)]
            )

        is_tree = libraries.is_tree_object(value)
        if is_class and not is_library(type(value)):
            self._escape(snapshot.builtin_attribute(tracked, "__class__"))  # the user's metaclass
        elif is_tree and not is_class:
            self._escape_own_attributes(tracked, libraries.declared_fields(value))

        has_library_methods = any(map(is_library, classes[:-1]))  # the last class is `object`
        if is_tree or user_defines(value, "__getattribute__"):
            self._escape(snapshot.instance_dict(tracked))
        elif has_library_methods and not has_type(value, types.ModuleType | type):
            self._escape_own_attributes(tracked, libraries.state_attributes(value))

    def _escape_own_attributes(self, parent: TrackedValue, names: Sequence[str]) -> None:
        self._escape(*[self._snapshot.own_attribute(parent, name) for name in names])

    def _read_library_state(self, tracked: TrackedValue) -> None:
        """Read the state that a library's object may have, other than in its attributes."""
        snapshot, value, label = self._snapshot, tracked.value, tracked.label
        packages = self._observer.expect(value)
        for package in packages & libraries.HIDDEN_SETTINGS.keys():
            module = snapshot.root(sys.modules[package], package)
            snapshot.read(module, libraries.HIDDEN_SETTINGS[package], f"{package}'s settings")

        if libraries.is_any_array(value):
            self._read_array(tracked)
        elif libraries.is_unguardable(value):
            self._unguardable.append(tracked)
        elif libraries.is_view(value):
            self._escape(*snapshot.iterate(tracked, "referents({parent})"))
        elif libraries.is_mock(value):
            result = snapshot.read(tracked, "{parent}.return_value", f"{label}.return_value")
            if not libraries.is_mock(result.value):  # mocks return new mocks without end
                self._escape(result)
        elif value is chr:  # it can spell an attribute's name that is in no string
            self._strings.update(string.ascii_lowercase)
        elif libraries.is_random_generator(value):
            snapshot.read(tracked, RANDOM_STATE, label, role="random")
        elif type(value) is contextvars.ContextVar:
            self._escape(snapshot.read(tracked, "{parent}.get(MISSING)", label))
        elif has_type(value, weakref.ref):
            self._escape(snapshot.read(tracked, "{parent}()", label))
        elif value is vars:
            self._schedule(self._follow_unrooted, ((".", "__dict__"),))
        elif libraries.reads_attributes_by_name(value):
            self._strings.add(repr(value))  # an `attrgetter` shows its names only there
            self._schedule(self._follow_unrooted, (ANY_ATTRIBUTE,))
        elif has_type(value, types.FunctionType) and is_library(value):
            for index in libraries.cells_with_users_functions(value):
                self._escape(snapshot.closure_variable(tracked, index, label))
            if not is_trusted(value):
                self._expect_installed(tracked)

    def _read_array(self, tracked: TrackedValue) -> None:
        """Guard the contents of any library's array, and the objects that it holds."""
        snapshot, value = self._snapshot, tracked.value
        try:
            array = without_broadcast(as_array(value))
        except (TypeError, ValueError, RuntimeError):
            self._unguardable.append(tracked)
            return
        if array.dtype == object and has_type(value, np.ndarray):
            self._escape(*snapshot.iterate(tracked, "{parent}.flat"))
        elif array.dtype.names and array.dtype.hasobject:
            self._unguardable.append(tracked)

        if not libraries.is_writable(value):
            if has_type(value, np.ndarray):  # a JAX array can never change
                snapshot.read_only_array(tracked)
        elif array.nbytes > MAX_COMPARED_BYTES:
            self._unguardable.append(tracked)
        else:
            snapshot.array_contents(tracked)

    # Unrooted paths

    def _follow_unrooted(self, steps: Accesses) -> None:
        """Follow a path from every escaped object, and keep it for objects that escape later."""
        while steps and steps[0][0] != ".":  # the items of an escaped container have escaped too
            steps = steps[1:]
        if not steps:
            return
        _, name = steps[0]
        self._unrooted.setdefault(name, []).append(steps)
        self._steps_after[name][steps[1:]] = None
        is_optional = name in self._optional_names
        for tracked, attributes in self._escaped.items():
            if name in attributes or is_optional or libraries.has_library_getattr(tracked.value):
                self._schedule(self._follow_from, tracked, steps)

    def _offer_to_unrooted_paths(self, tracked: TrackedValue) -> None:
        """Follow the unrooted paths so far from an object, and keep the object for later paths."""
        instance_dict = self._snapshot.instance_dict(tracked)
        attributes = frozenset(instance_dict.value if instance_dict else ())
        if not has_type(tracked.value, types.FunctionType | types.ModuleType):
            attributes = attributes.union(*map(vars, classes_of(tracked.value)))
        self._escaped[tracked] = attributes
        if libraries.has_library_getattr(tracked.value):  # it may have any attribute
            names = set(self._unrooted)
        else:
            names = self._unrooted.keys() & (attributes | self._optional_names)
        for name in sorted(names):
            for steps in self._unrooted[name]:
                self._schedule(self._follow_from, tracked, steps)

    def _follow_from(self, tracked: TrackedValue, steps: Accesses) -> None:
        """Follow an unrooted path from one escaped object, and let its end escape."""
        self._escape(self._follow(tracked, steps))
        _, name = steps[0]
        overridden = list(self._snapshot.class_attributes(tracked, name))[1:]
        for definition in overridden:  # the path's root may have been `super()`
            self._escape(self._follow(self._bind(definition, tracked), steps[1:]))

    def _make_optional(self, name: str) -> None:
        """Guard an attribute even on the escaped objects that lack it, since the code tests it."""
        self._optional_names.add(name)
        for steps in self._unrooted.pop(name, ()):
            self._follow_unrooted(steps)

    def _may_hold_any_object(self, name: Any) -> bool:
        """Return whether the call may store an object under this name, which a path then reads.

        The code may assign to the name. It may also make a new object with such an attribute, as
        `SimpleNamespace(layer=...)` does, and read that through an unrooted path.
        """
        if name in self._assigned_names:
            return True
        if name not in self._unrooted:
            return False
        owners = [x.value for x, attributes in self._escaped.items() if name in attributes]
        if not owners or any(has_type(x, type) for x in owners):
            return True  # the attribute may belong to an instance that the call makes
        return name in libraries.WRAPPER_ATTRIBUTES or any(name in x for x in self._strings)

    # Attributes whose names are computed

    def _read_all_settings(self, parent: TrackedValue) -> None:
        """Read all of an object's plain data, since an installed package may read any setting."""
        attributes = getattr(parent.value, "__dict__", {})
        names = [
            name
            for name, value in attributes.items()
            if name[:2] != "__" and libraries.is_plain_data(value)
        ]
        self._escape_own_attributes(parent, names)

    def _read_computable_attributes(self, parent: TrackedValue) -> None:
        """Read each attribute whose name the user's code could build, as with `f"layer{i}"`.

        Such a name is a number, or it contains or is part of a string that the code can reach.
        """
        snapshot = self._snapshot
        for namespace in [snapshot.instance_dict(parent), *snapshot.user_classes(parent)]:
            if namespace:
                label = f"the attributes of {namespace.label}"
                snapshot.read(namespace, "attribute_names({parent})", label, role="equal")
        fragments = [text.lower() for text in self._strings if text.strip("_")]
        for name in sorted(self._escaped.get(parent, ())):
            lowered = name.lower()
            can_be_built = name.isdigit() or any(x in lowered or lowered in x for x in fragments)
            if can_be_built and not name.startswith("__"):
                self._schedule(self._follow_from, parent, ((".", name),))


def _is_submodule(module: types.ModuleType, name: str) -> bool:
    is_package = "__path__" in vars(module)
    return is_package and importlib.util.find_spec(f"{module.__name__}.{name}") is not None


def _implicitly_called_methods(classes: Sequence[type]) -> set[str]:
    """Return the names of the user's methods that can run although the user's code names none.

    Python calls the special methods, and a library calls the methods that override its own.
    """
    library_names = {name for cls in classes if is_library(cls) for name in vars(cls)}
    members = [member for cls in classes if not is_library(cls) for member in vars(cls).items()]
    names = {
        name
        for name, value in members
        if callable(value) and (name[:2] == "__" or name in library_names)
    }
    # A subclass of one of our layers, and not just of `Module`, may make its weight a property.
    tree_bases = [cls for cls in classes if is_library(cls) and is_registered(cls)]
    if len(tree_bases) > 1:
        names |= {name for name, value in members if has_type(value, property)}
    return names
