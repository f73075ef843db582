"""Observing which library functions a trace really calls, through Python's profiler hook.

The analysis before a trace reads only the user's code. The observer covers the libraries:

- It reports each function of an installed package as it starts, so that it can be analyzed too.
- It reports each environment variable that is read, so that it can be guarded.
- It records each external read, such as of the clock or a file, which no guard can check.
- It notes which global random generators this thread may have drawn from.

Only calls that happen count. Code often names the clock on a branch that it does not take, as a
lazy default does once it is set. Profiling slows a trace, so it is on only if the analysis has
reached a library that does more than compute.
"""

import contextlib
import gc
import os
import re
import types
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Protocol, TypeAlias, final

from unified_api.core.types import R
from unified_api.tracing.callables import observing_calls
from unified_api.tracing.guards.external import (
    is_listed_reader,
    name_set,
    public_package,
    reads_externally,
)
from unified_api.tracing.guards.packages import (
    definitions_of,
    is_cython_function,
    kind_of_package,
    module_of,
    package_of,
)
from unified_api.tracing.guards.seeding import is_seeding

# Nothing that happens inside these packages affects a result. They log, import or clean up. JAX's
# functions are pure, though JAX times and caches its own work.
_IGNORED_PACKAGES = name_set(
    """logging warnings _py_warnings traceback tqdm importlib _frozen_importlib
    _frozen_importlib_external weakref jax jaxlib"""
)
# These packages only compute, so a trace that reaches no other library need not be observed.
_PURE_PACKAGES = _IGNORED_PACKAGES | name_set(
    """unified_api numpy einops ml_dtypes optree abc builtins cmath collections contextlib
    contextvars copy dataclasses enum functools itertools math numbers operator re string types
    typing"""
)
_NUMPY_MODULES_THAT_DRAW = ("numpy.random", "numpy.matlib")
# These can read any variable, without naming it in a way that the analysis can see.
_REFLECTIVE_BUILTINS = (eval, exec, globals, locals)
# Every read of `os.environ`, by any library, runs one of these methods.
_ENVIRON_GET_ITEM = type(os.environ).__getitem__.__code__
_ENVIRON_ITERATE = type(os.environ).__iter__.__code__
_ENVIRON_LENGTH = type(os.environ).__len__.__code__
# Matches names such as `random`, `_random_state` and `rng`, but not `operand`.
_NAMES_A_GENERATOR = re.compile("(?<![a-z])(mt)?rand|rng")


class CallListener(Protocol):
    """Receives what an observer sees that needs more analysis or more guards."""

    def on_installed_call(self, frame: types.FrameType) -> None:
        """A function of an installed package is starting, for the first time in this trace."""

    def on_environment_read(self, environ: Any, name: Any) -> None:
        """The trace is reading this environment variable, or all the names if `name` is `None`."""


# The observers of the traces that are open, outermost first. Each sees the calls of inner traces.
_ActiveObservers: TypeAlias = tuple[tuple["CallObserver", CallListener], ...]
_active: ContextVar[_ActiveObservers] = ContextVar("active_observers", default=())


@final
class CallObserver:
    """Observes the calls of one trace.

    Attributes:
        is_needed: Whether the trace can reach code that must be observed.
        external_reads: The name of each function that has made an external read, with the file and
            line of the call that led to it.
        generators_in_use: The packages ("random", "numpy", "torch") from whose global generator
            this thread may have drawn. A change to any other is another thread's doing.
    """

    def __init__(self) -> None:
        self.is_needed = False
        self.external_reads: dict[str, str] = {}
        self.generators_in_use: set[str] = set()
        self._reached_installed_packages: set[str] = set()
        self._getter_labels: dict[Any, str] = {}  # by code object, or by compiled function
        self._reported_code: set[types.CodeType] = set()
        self._code_checked_for_draws: set[types.CodeType] = set()

    def expect(self, value: Any) -> set[str]:
        """Note a function, a class or an instance that the trace may use. Return its packages."""
        packages = set()
        for definition in definitions_of(value):
            package = package_of(definition)
            packages.add(package)
            kind = kind_of_package(package)
            if kind == "installed":
                self._reached_installed_packages.add(package)
            if kind != "user" and not _only_computes(definition):
                self.is_needed = True
                self._note_use_of(public_package(package))
                if is_cython_function(definition):  # it may draw, and no profiler sees its calls
                    self.generators_in_use.add("numpy")
        if _is_reflective(value):
            self.is_needed = True
        return packages

    def expect_getter(self, f: Any, label: str) -> None:
        """Count the user's call of a trusted function, such as `np.geterr`, as an external read."""
        package = public_package(module_of(f))
        if package not in _IGNORED_PACKAGES and package not in ("unified_api", "builtins"):
            self._getter_labels[f.__code__ if type(f) is types.FunctionType else f] = label
            self.is_needed = True

    def run(self, trace: Callable[[], R], listener: CallListener) -> R:
        """Return `trace()`, and observe its calls if that is needed."""
        if not self.is_needed:
            return trace()
        with _observed_by((*_active.get(), (self, listener))):
            return trace()

    def _on_python_call(self, frame: types.FrameType, listener: CallListener) -> None:
        """Handle the start of a Python function, which runs in `frame`."""
        code, caller = frame.f_code, frame.f_back
        if code not in self._code_checked_for_draws:
            self._check_for_draws(frame)
        if code is _ENVIRON_GET_ITEM or code is _ENVIRON_ITERATE or code is _ENVIRON_LENGTH:
            if self._responsible_frame(frame):
                listener.on_environment_read(frame.f_locals["self"], frame.f_locals.get("key"))
        elif code in self._getter_labels and caller and _is_users(caller):
            self._record_read(self._getter_labels[code], caller)
        elif code not in self._reported_code and _is_installed(frame):
            self._report_installed(frame, listener)

    def _report_installed(self, frame: types.FrameType, listener: CallListener) -> None:
        """Tell the listener of an installed package's function, if its work can affect a result."""
        if self._responsible_frame(frame):
            self._reported_code.add(frame.f_code)
            listener.on_installed_call(frame)

    def _on_compiled_call(self, f: Any, caller: types.FrameType) -> None:
        """Handle a call of the compiled function `f`, and record it if it is an external read."""
        if _is_users(caller) and (f in self._getter_labels or _is_reflective(f)):
            self._record_read(self._getter_labels.get(f, f.__name__), caller)
            return
        if f is os.urandom and caller.f_back and is_seeding(caller.f_back):
            return
        package = package_of(f)
        self._note_use_of(public_package(package))
        may_do_anything = kind_of_package(package) != "trusted"
        if may_do_anything or reads_externally(f):
            responsible = self._responsible_frame(caller)
            if responsible:
                self._record_read(f"{public_package(package)}.{f.__name__}", responsible)

    def _check_for_draws(self, frame: types.FrameType) -> None:
        """Note the global generators that a library's function, which is starting, may draw from.

        NumPy's generator is written in Cython, so a draw from it makes no call that can be seen.
        What can be seen is that the function names a generator, as it must to get hold of one.
        """
        self._code_checked_for_draws.add(frame.f_code)
        if _is_users(frame):  # the analysis has already found the generators that it can reach
            return
        self._note_use_of(_package_running(frame))
        if any(map(_NAMES_A_GENERATOR.search, frame.f_code.co_names)):
            self.generators_in_use.add("numpy")

    def _note_use_of(self, package: str) -> None:
        if package in ("random", "torch"):  # any of their functions may draw
            self.generators_in_use.add(package)

    def _responsible_frame(self, frame: types.FrameType | None) -> types.FrameType | None:
        """Return the frame on whose behalf this frame runs, or `None` if its work does not matter.

        The result is the nearest frame of the user's code. If a frame of our own is nearer, the
        result is instead the outermost frame of the installed package that the user asked us to
        call, as in `ua.vmap(package.function)`.
        """
        installed_frame = None
        while frame is not None:
            package = _package_running(frame)
            if package == "unified_api":
                break
            if package in _IGNORED_PACKAGES or _is_housekeeping(frame.f_code):
                return None
            if _is_users(frame):
                return frame
            if package in self._reached_installed_packages:
                installed_frame = frame
            frame = frame.f_back
        return installed_frame

    def _record_read(self, name: str, frame: types.FrameType) -> None:
        self.external_reads.setdefault(name, f"{frame.f_code.co_filename}:{frame.f_lineno}")


def unobserved() -> contextlib.AbstractContextManager[None]:
    """Return a context in which the observers of the enclosing traces see no calls."""
    return _observed_by(()) if _active.get() else contextlib.nullcontext()


@contextlib.contextmanager
def _observed_by(observers: _ActiveObservers) -> Iterator[None]:
    """Send the calls that this thread makes inside the block to these observers, and no others."""

    def hook(frame: types.FrameType, event: str, compiled_function: Any) -> None:
        if _package_running(frame) == "unified_api":  # most events are ours, so drop those first
            return
        for observer, listener in observers:
            if event == "call":
                observer._on_python_call(frame, listener)
            elif event == "c_call":
                observer._on_compiled_call(compiled_function, frame)

    token = _active.set(observers)
    try:
        with observing_calls(hook):
            yield
    finally:
        _active.reset(token)


def _only_computes(definition: Any) -> bool:
    """Return whether a library's function or class is known not to draw or read externally."""
    module = module_of(definition)
    package = public_package(module)
    if module.startswith(_NUMPY_MODULES_THAT_DRAW):
        return False
    return package in _PURE_PACKAGES and not is_listed_reader(package, definition.__name__)


def _is_reflective(x: Any) -> bool:
    return any(x is f for f in _REFLECTIVE_BUILTINS)


def _package_running(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_installed(frame: types.FrameType) -> bool:
    return kind_of_package(_package_running(frame)) == "installed"


def _is_users(frame: types.FrameType) -> bool:
    return kind_of_package(_package_running(frame)) == "user"


def _is_housekeeping(code: types.CodeType) -> bool:
    """Return whether the code writes to a stream, or is run by the garbage collector."""
    callbacks = [getattr(callback, "__code__", None) for callback in gc.callbacks]
    return code.co_name in ("write", "flush", "__del__") or code in callbacks
