"""Seeing which libraries a trace really runs, and what it takes from outside Python.

The clock, files, databases and the system's entropy are all reached through a few of Python's own
compiled modules. So a trace is followed down to those, and no library need be known by name.
"""

import contextlib
import gc
import os
import re
import types
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeAlias, final

from unified_api.core.types import R
from unified_api.tracing.callables import observing_calls
from unified_api.tracing.guards.packages import (
    definitions_of,
    is_cython,
    kind_of_package,
    module_of,
)
from unified_api.tracing.guards.seeding import is_seeding


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Whatever happens inside these packages leaves results as they are. They log, import or clean up.
# JAX's functions are pure, though it times and caches its own work.
_QUIET = _names(
    """logging warnings _py_warnings traceback tqdm importlib _frozen_importlib
    _frozen_importlib_external weakref jax jaxlib"""
)
# These only compute, so a trace that meets no other library need not be observed.
_INERT = _QUIET | _names(
    """unified_api numpy einops ml_dtypes optree abc builtins cmath collections contextlib
    contextvars copy dataclasses enum functools itertools math numbers operator re string types
    typing"""
)

# Python's compiled modules that reach outside, and their functions that take nothing from there.
_OUTSIDE = _names(
    """time posix nt io sqlite3 socket ssl select mmap queue dbm gdbm resource uuid posixsubprocess
    multiprocessing winapi winreg"""
)
_HARMLESS = _names(
    "write writelines flush close enter exit fspath path_normpath sleep getvalue isatty"
)
# The other ways out, in modules that otherwise only compute.
_WAYS_OUT = {
    "builtins": _names("input"),
    "datetime": _names("now utcnow today"),
    "numpy": _names("load loadtxt genfromtxt fromfile fromregex memmap open_memmap"),
    "thread": _names("start_new_thread start_joinable_thread"),
    "torch": _names("from_file"),
}
_SEES_EVERY_NAME = (eval, exec, globals, locals)
# Compiled classes that read when they are iterated over or indexed, which no profiler is told of.
_HANDLES = {"io.FileIO", "mmap.mmap", "dbm.dbm", "gdbm.gdbm", "sqlite3.Blob"}
_ENVIRONMENT_READERS = [
    getattr(type(os.environ), name).__code__ for name in ("__getitem__", "__iter__", "__len__")
]
_NAMES_A_GENERATOR = re.compile("(?<![a-z])(mt)?rand|rng")

Enter: TypeAlias = Callable[[types.FrameType], None]
Observers: TypeAlias = tuple[tuple["Observer", Enter], ...]
_observers: ContextVar[Observers] = ContextVar("observers", default=())


def _public(module: str) -> str:
    """The package of a module, by the name that users know: `io` for `_io`."""
    return module.partition(".")[0].lstrip("_")


@final
class Observer:
    """Follows the calls of one trace, if the walk has met anything that calls for that.

    Code may well name the clock on a path that it does not take, as a lazy default does once it is
    set. So only what is called counts.
    """

    def __init__(self) -> None:
        self.is_needed = False
        self.readers: dict[str, str] = {}  # each function that read the outside, and the line
        self._packages: set[str] = set()  # the installed ones that the walk has met
        self._getters: dict[Any, str] = {}
        self._entered: set[types.CodeType] = set()
        self._examined: set[types.CodeType] = set()
        self.usable_generators: set[str] = set()  # the packages of those this thread may draw from

    def meet(self, value: Any) -> set[str]:
        """Note a function, a class or an instance that the trace may use; give its packages."""
        packages = set()
        for definition in definitions_of(value):
            module = module_of(definition)
            package, name = module.partition(".")[0], definition.__name__
            kind = kind_of_package(package)
            packages.add(package)
            if kind == "installed":
                self._packages.add(package)
            draws = module.startswith(("numpy.random", "numpy.matlib"))
            is_inert = _public(module) in _INERT and not draws
            self._note_use_of(_public(module))
            if is_cython(definition) and not is_inert:
                self.usable_generators.add("numpy")
            leads_out = name in _WAYS_OUT.get(_public(module), ())
            self.is_needed |= kind != "user" and (leads_out or not is_inert)
        self.is_needed |= any(value is f for f in _SEES_EVERY_NAME)
        return packages

    def meet_getter(self, f: Any, label: str) -> None:
        """Note a trusted function that is called with no arguments, and so can only give state."""
        package = _public(module_of(f))
        if package not in _QUIET and package not in ("unified_api", "builtins"):
            self._getters[f.__code__ if type(f) is types.FunctionType else f] = label
            self.is_needed = True

    def run(self, trace: Callable[[], R], enter: Enter) -> R:
        """`trace()`. `enter` gets the first frame of each installed package's function it runs."""
        if not self.is_needed:
            return trace()
        with _observed_by((*_observers.get(), (self, enter))):
            return trace()

    def _called(self, frame: types.FrameType, enter: Enter) -> None:
        code = frame.f_code
        if code not in self._examined and not _is_users(frame):
            self._examined.add(code)
            self._note_use_of(_package_running(frame))
            if any(map(_NAMES_A_GENERATOR.search, code.co_names)):
                self.usable_generators.add("numpy")
        if reads_environment(frame):
            if self._caller(frame):
                enter(frame)
        elif code in self._getters and frame.f_back and _is_users(frame.f_back):
            self._note(self._getters[code], frame.f_back)
        elif code not in self._entered and _is_installed(frame) and self._caller(frame):
            self._entered.add(code)
            enter(frame)

    def _called_compiled(self, f: Any, frame: types.FrameType) -> None:
        if _is_users(frame) and (f in self._getters or any(f is g for g in _SEES_EVERY_NAME)):
            self._note(self._getters.get(f, f.__name__), frame)
            return
        if f is os.urandom and frame.f_back and is_seeding(frame.f_back):
            return
        module = module_of(f)
        self._note_use_of(_public(module))
        is_anyones = kind_of_package(module.partition(".")[0]) != "trusted"  # so it may do anything
        if (is_anyones or _reads_outside(f)) and (caller := self._caller(frame)):
            self._note(f"{_public(module)}.{f.__name__}", caller)

    def _note_use_of(self, package: str) -> None:
        if package in ("random", "torch"):
            self.usable_generators.add(package)

    def _caller(self, frame: types.FrameType | None) -> types.FrameType | None:
        """The frame for whose sake this one runs, or `None` if its work does not matter.

        That is the user's nearest frame, or a package's function that the user gave us to call.
        """
        given = None
        while frame is not None and (package := _package_running(frame)) != "unified_api":
            if package in _QUIET or _is_housekeeping(frame.f_code):
                return None
            if _is_users(frame):
                return frame
            if package in self._packages:
                given = frame
            frame = frame.f_back
        return given

    def _note(self, reader: str, frame: types.FrameType) -> None:
        self.readers.setdefault(reader, f"{frame.f_code.co_filename}:{frame.f_lineno}")


def is_compiled_reader(f: Any) -> bool:
    """Whether it is a compiled function that reads from outside Python, as `time.time` does."""
    return type(f) is types.BuiltinFunctionType and _reads_outside(f)


def is_handle(x: Any) -> bool:
    """Whether it is one of the classes that read unobserved, or an instance of one."""
    classes = x.__mro__ if issubclass(type(x), type) else type(x).__mro__
    return any(f"{_public(str(cls.__module__))}.{cls.__name__}" in _HANDLES for cls in classes)


def reads_environment(frame: types.FrameType) -> bool:
    return any(frame.f_code is code for code in _ENVIRONMENT_READERS)


def _reads_outside(f: Any) -> bool:
    package, name = _public(module_of(f)), f.__name__
    if package in _OUTSIDE:
        return name.strip("_") not in _HARMLESS
    return name in _WAYS_OUT.get(package, ())


def unobserved() -> contextlib.AbstractContextManager[None]:
    """Inside this block, the traces around it see no calls."""
    return _observed_by(()) if _observers.get() else contextlib.nullcontext()


@contextlib.contextmanager
def _observed_by(observers: Observers) -> Iterator[None]:
    def hook(frame: types.FrameType, event: str, f: Any) -> None:
        if _package_running(frame) == "unified_api":  # most events, so they are dropped first
            return
        for observer, enter in observers:
            if event == "call":
                observer._called(frame, enter)
            elif event == "c_call":
                observer._called_compiled(f, frame)

    token = _observers.set(observers)
    try:
        with observing_calls(hook):
            yield
    finally:
        _observers.reset(token)


def _package_running(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_installed(frame: types.FrameType) -> bool:
    return kind_of_package(_package_running(frame)) == "installed"


def _is_users(frame: types.FrameType) -> bool:
    return kind_of_package(_package_running(frame)) == "user"


def _is_housekeeping(code: types.CodeType) -> bool:
    """Whether it writes to a stream, or is run by the garbage collector at a time of its own."""
    callbacks = [getattr(callback, "__code__", None) for callback in gc.callbacks]
    return code.co_name in ("write", "flush", "__del__") or code in callbacks
