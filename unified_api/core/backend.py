"""The `Backend` interface, and the functions through which the core finds and uses backends.

Backends are found by name among the installed entry points, ours included. So the core imports
none of them, and a backend's library is loaded only when it is first used.
"""

from __future__ import annotations

import functools
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from unified_api.core.attributes import Attrs
from unified_api.core.context import Op
from unified_api.core.lowering import lower
from unified_api.core.program import Program, map_programs, single_node
from unified_api.core.spec import TensorSpec
from unified_api.core.tensor import Array
from unified_api.core.types import Device
from unified_api.errors import BackendError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

Kernel: TypeAlias = Callable[..., Any]

ENTRY_POINT_GROUP = "unified_api.backends"
DEFAULT_BACKEND = "numpy"

_HOST_TYPES = (np.ndarray, np.generic, int, float, str)  # common values that no backend owns
_owning_backends: list[type[Backend]] = []  # the classes that define `owns`


class Backend(ABC):
    """Runs ops and programs on the arrays of one library.

    A subclass defines `kernel` and `compile`, and sets `name` and `array_types`. Pass an instance
    to `ImmediateContext` or `function`, or register the class under the entry-point group
    `unified_api.backends` to use it by name. Its arrays must have `shape` and `dtype`, and
    `np.asarray` must convert them.

    Args:
        device: Where to run. The base class accepts only `None` and `"cpu"`.

    Attributes:
        name: The backend's name, as it appears in modes. A registered backend is given the name
            of its entry point.
        array_types: The exact types of array that its kernels take. An array of any other type
            goes through `accept` first.

    Raises:
        BackendError: If the backend cannot run on the device.

    Example:
        >>> class Logging(ua.Backend):
        ...     name = "logging"
        ...     numpy = ua.ImmediateContext("numpy").backend
        ...     array_types = numpy.array_types
        ...
        ...     def kernel(self, op, specs, attrs):
        ...         print(op.name)
        ...         return self.numpy.kernel(op, specs, attrs)
        ...
        ...     def compile(self, program):
        ...         return self.numpy.compile(program)
        >>> with ua.ImmediateContext(Logging()):
        ...     y = ua.exp(np.zeros(2))
        exp
    """

    name: str
    array_types: frozenset[type]
    _mutable = False  # whether users can write to the arrays that the backend owns

    def __init__(self, device: Device = None) -> None:
        if device not in (None, "cpu"):
            raise BackendError(f"{type(self).__name__} runs on the device 'cpu', not {device!r}")

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        if "owns" in vars(cls):
            _owning_backends.append(cls)

    @abstractmethod
    def kernel(self, op: Op, specs: Sequence[TensorSpec], attrs: Attrs) -> Kernel:
        """Return the function that runs an op on inputs of the given shapes and dtypes.

        The result is cached, so this is the place for work that depends only on the arguments.
        The op's `infer` has already accepted them.

        Args:
            op: A primitive, or a composite that `supports` accepts. If `op.host` is set, the
                kernel must call that NumPy function. If `op.error` is set, the op is a check,
                and the kernel must raise that error when the check fails.
            specs: The shape and dtype of each input. Every size is known.
            attrs: The op's attributes, by name. Any programs among them, such as a loop's body,
                are in the form that `compile` receives.

        Returns:
            A function that takes the input arrays by position, and leaves them unchanged. It
            returns the output array, or a sequence of arrays if `op.multiple` is true.
        """

    @abstractmethod
    def compile(self, program: Program) -> Kernel:
        """Return the function that runs a whole program.

        Args:
            program: A program in which every size is known. It holds only primitives, and the
                composites that `supports` accepts.

        Returns:
            A function that takes the input arrays by position, and leaves them unchanged. It
            returns a sequence of the output arrays.
        """

    def supports(self, op: Op) -> bool:
        """Return whether the backend has a kernel for an op. By default, only primitives have one.

        A composite that is declined reaches the backend as the ops of its definition. A primitive
        has no definition, so it reaches the backend whatever the answer.

        Args:
            op: The op in question.
        """
        return op.definition is None

    @classmethod
    def owns(cls, array: object) -> bool:
        """Return whether an object is an array of this backend's library. By default none is.

        Such an array becomes a tensor without a copy to the host. A backend is asked only after
        its class, or a module with the name of its entry point, has been imported.

        Args:
            array: An object with a `shape` that a user has passed. It is never a NumPy array.
        """
        return False

    def devices(self) -> tuple[Any, ...]:
        """Return the devices that the backend can run on. By default that is `("cpu",)`."""
        return ("cpu",)

    def accept(self, array: Array) -> Array:
        """Return an array in a form that this backend's kernels take. By default that is NumPy's.

        Args:
            array: An input whose type is not in `array_types`. It may come from any backend.
        """
        return np.asarray(array)

    def place(self, array: np.ndarray) -> Array:
        """Return a NumPy array as an array of this backend. By default this calls `accept`.

        Args:
            array: The values of a new tensor, such as a constant. The result may share its memory.
        """
        return self.accept(array)

    # These two are properties so that a subclass need not call `Backend.__init__`.

    @functools.cached_property
    def plans(self) -> dict[Hashable, tuple[Kernel, Any]]:
        """`ImmediateContext`'s cache, from an op and its arguments to a kernel and output specs."""
        return {}

    @functools.cached_property
    def scalars(self) -> dict[Hashable, Any]:
        """`ImmediateContext`'s cache, from a Python number and a dtype to a tensor."""
        return {}

    # The remaining methods are hooks for our own backends, and are not public.

    @classmethod
    def _admit(cls, array: Array) -> Array:
        """Return what a tensor should hold when a user passes an array that this backend owns."""
        return array

    @classmethod
    def _place_like(cls, array: np.ndarray, like: Array) -> Array:
        """Return a NumPy array as an array of this backend, on the same devices as `like`."""
        return cls().place(array)

    @classmethod
    def _copy(cls, array: Array) -> Array:
        """Return a copy of an array that this backend owns, which shares no memory with it."""
        return cls._place_like(np.array(array), array)

    @classmethod
    def _from_dlpack(cls, array: Any, copy: bool | None) -> Array:
        """Import a DLPack array that NumPy cannot take, or return `None` if this backend cannot."""
        return None

    def _overwriting(self, program: Program, overwrites: Mapping[int, int]) -> Kernel | None:
        """Compile a program to update inputs in place, or return `None` if the backend cannot.

        `overwrites` maps the position of an output to the position of the input whose memory it
        may take. A call must overwrite all of those inputs or, if it fails, none of them.
        """
        return None

    def _quickened(self, kernel: Kernel) -> Kernel:
        """Return a compiled program, which is being called often, in a form that starts sooner."""
        return kernel


def compiled(program: Program, backend: Backend) -> Kernel:
    """Return the backend's function for a program. It is compiled once, and then cached."""
    return program.derive(backend, lambda: backend.compile(lower(program, backend.supports)))


def kernel_for(backend: Backend, op: Op, specs: Sequence[TensorSpec], attrs: Attrs) -> Kernel:
    """Return the backend's kernel for an op, or compile the op's definition if it has no kernel."""
    if op.definition is None or backend.supports(op):
        lowered_attrs = map_programs(lambda body: lower(body, backend.supports), attrs)
        return backend.kernel(op, specs, lowered_attrs)
    return as_op_kernel(op, compiled(single_node(op, specs, attrs), backend))


def as_op_kernel(op: Op, run_program: Kernel) -> Kernel:
    """Return an op's kernel, given a compiled program for the op, which returns a sequence."""
    return run_program if op.multiple else lambda *arrays: run_program(*arrays)[0]


def owner(x: object) -> type[Backend] | None:
    """Return the backend whose library made an array, or `None`. No backend owns NumPy's arrays."""
    if isinstance(x, _HOST_TYPES) or not hasattr(type(x), "shape"):
        return None
    for name in entry_points():
        if name in sys.modules:  # a library that was never imported has made no array
            backend_class(name)  # loading the class adds it to `_owning_backends`
    return next((cls for cls in _owning_backends if cls.owns(x)), None)


@functools.cache
def entry_points() -> dict[str, EntryPoint]:
    """Return the entry points of the installed backends by name, without loading any.

    If another package registers a name that we use too, that package's backend is chosen.
    """
    from importlib import metadata  # slow to import, so not before it is needed

    ours_first = sorted(
        metadata.entry_points(group=ENTRY_POINT_GROUP), key=is_builtin_backend, reverse=True
    )
    return {entry.name: entry for entry in ours_first}


def is_builtin_backend(entry: EntryPoint) -> bool:
    """Return whether an entry point refers to a backend that ships with this library."""
    return entry.value.startswith("unified_api.")


def get_backend(backend: str | Backend | None = None, device: Any = None) -> Backend:
    """Return the backend that a user's `backend=` and `device=` arguments ask for.

    The default is the backend that `$UNIFIED_API_BACKEND` names, or else NumPy. Each name and
    device has one shared instance.
    """
    if isinstance(backend, Backend):
        return backend if device is None else type(backend)(device)
    if backend is None:
        backend = os.environ.get("UNIFIED_API_BACKEND") or DEFAULT_BACKEND
    check_backend(backend)
    return _shared_instance(backend, device)


def check_backend(backend: object) -> None:
    """Check that a `backend=` argument is valid, without loading the backend."""
    if backend is None or isinstance(backend, Backend):
        return
    if not isinstance(backend, str) or backend not in entry_points():
        raise BackendError(
            f"there is no backend {backend!r}; the installed ones are {sorted(entry_points())}"
        )


@functools.cache
def backend_class(name: str) -> Any:
    """Import and return the class that is registered under a name."""
    entry = entry_points()[name]
    try:
        return entry.load()
    except ModuleNotFoundError as error:
        if error.name != name or not is_builtin_backend(entry):
            raise
        raise BackendError(f"{name} is not installed; pip install 'unified-api[{name}]'") from None


@functools.cache
def _shared_instance(name: str, device: Any) -> Backend:
    """Return the one instance of the named backend for a device, so that its caches are shared."""
    factory = backend_class(name)
    backend: Backend = factory() if device is None else factory(device)
    backend.name = name
    return backend
