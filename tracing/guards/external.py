"""Recognizing external reads: calls that take a value from outside Python's objects.

No guard can check the clock, a file, a database or the system's entropy, so a trace that reads any
of them is not cached. Nearly every library reaches such state through a few compiled modules of
Python's own. Those modules are listed here, so that the libraries above them need not be known by
name.
"""

import types
from typing import Any

from unified_api.tracing.guards.packages import has_type, module_of


def name_set(text: str) -> frozenset[str]:
    """Return the words of a string, which is a compact way to write a long set of names."""
    return frozenset(text.split())


# Every function of these modules is an external read, unless it is listed as harmless.
_SYSTEM_MODULES = name_set(
    """time posix nt io sqlite3 socket ssl select mmap queue dbm gdbm resource uuid posixsubprocess
    multiprocessing winapi winreg"""
)
_HARMLESS_FUNCTIONS = name_set(
    "write writelines flush close enter exit fspath path_normpath sleep getvalue isatty"
)
# The external reads in packages that otherwise only compute. A new thread counts, since nothing
# observes what it does.
_OTHER_READERS = {
    "builtins": name_set("input"),
    "datetime": name_set("now utcnow today"),
    "numpy": name_set("load loadtxt genfromtxt fromfile fromregex memmap open_memmap"),
    "thread": name_set("start_new_thread start_joinable_thread"),
    "torch": name_set("from_file"),
}
# Compiled classes whose instances read when they are iterated over or indexed. Python's profiler
# hook sees neither such a read nor the call that makes the instance.
_HANDLE_CLASSES = name_set("io.FileIO mmap.mmap dbm.dbm gdbm.gdbm sqlite3.Blob")


def public_package(module: str) -> str:
    """Return a module's package by the name that users know, such as `io` for `_io`."""
    return module.partition(".")[0].lstrip("_")


def is_listed_reader(package: str, name: str) -> bool:
    """Return whether this is one of the few external reads in a package that mostly computes."""
    return name in _OTHER_READERS.get(package, ())


def reads_externally(f: Any) -> bool:
    """Return whether a call of this compiled function is an external read."""
    package = public_package(module_of(f))
    if package in _SYSTEM_MODULES:
        return f.__name__.strip("_") not in _HARMLESS_FUNCTIONS
    return is_listed_reader(package, f.__name__)


def is_compiled_reader(x: Any) -> bool:
    """Return whether `x` is a compiled function that makes an external read, as `time.time` is."""
    return type(x) is types.BuiltinFunctionType and reads_externally(x)


def is_handle(x: Any) -> bool:
    """Return whether `x` is, or is an instance of, a class like `mmap` whose reads go unseen."""
    classes = x.__mro__ if has_type(x, type) else type(x).__mro__
    names = (f"{public_package(str(cls.__module__))}.{cls.__name__}" for cls in classes)
    return not _HANDLE_CLASSES.isdisjoint(names)
