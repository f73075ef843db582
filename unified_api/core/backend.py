"""The `Backend` interface, and finding backends by name."""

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

_NEVER_OWNED = (np.ndarray, np.generic, int, float, str)
_owners: list[type[Backend]] = []  # the backends that have arrays of their own


class Backend(ABC):
    """Kernels for ops and a compiler for programs, over one library's arrays.

    Register a subclass under the entry-point group `unified_api.backends`. Its arrays must have
    `shape` and `dtype`, and convert with `np.asarray`.
    """

    name: str
    array_types: frozenset[type]
    """The exact types that kernels take. Other arrays go through `accept` first."""
    _mutable = False  # whether users can write to the arrays that it owns

    def __init__(self, device: Device = None) -> None:
        if device not in (None, "cpu"):
            raise BackendError(f"{type(self).__name__} runs on the device 'cpu', not {device!r}")

    @abstractmethod
    def kernel(self, op: Op, specs: Sequence[TensorSpec], attrs: Attrs) -> Kernel:
        """A function from input arrays to the output array, or to a tuple if `op.multiple`.

        It is asked for once per signature, after `infer` has accepted that signature. See `Op` for
        ops that are checks or have a `host` kernel.
        """

    @abstractmethod
    def compile(self, program: Program) -> Kernel:
        """A function from the program's input arrays to a sequence of its output arrays."""

    def supports(self, op: Op) -> bool:
        """Whether it has a kernel for the op; by default, only for the primitives.

        An op that it lacks arrives as its definition. One without a definition arrives regardless.
        """
        return op.definition is None

    @classmethod
    def owns(cls, array: object) -> bool:
        """Whether this is its library's array, which then becomes a tensor where it lies.

        A backend is asked once it, or a module of its name, has been imported.
        """
        return False

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        if "owns" in vars(cls):
            _owners.append(cls)

    @classmethod
    def _place_like(cls, array: np.ndarray, like: Array) -> Array:
        """A NumPy array as one of its own, on the same devices as another."""
        return cls().place(array)

    @classmethod
    def _admit(cls, array: Array) -> Array:
        """What a tensor holds when a user passes one of its library's arrays."""
        return array

    @classmethod
    def _copy(cls, array: Array) -> Array:
        """One of its own arrays, in memory that the user has no hold on."""
        return cls._place_like(np.array(array), array)

    @classmethod
    def _from_dlpack(cls, array: Any, copy: bool | None) -> Array:
        """An array of its own for what NumPy cannot take through DLPack, or `None`."""
        return None

    def _overwriting(self, program: Program, overwrites: Mapping[int, int]) -> Kernel | None:
        """As `compile`, but it may write some outputs over inputs, all of them or none."""
        return None

    def devices(self) -> tuple[Any, ...]:
        """The devices that it can run on."""
        return ("cpu",)

    def accept(self, array: Array) -> Array:
        """An array of any backend, in a form that kernels take."""
        return np.asarray(array)

    def place(self, array: np.ndarray) -> Array:
        """A NumPy array as one of this backend's own, sharing memory if it can."""
        return self.accept(array)

    @functools.cached_property
    def plans(self) -> dict[Hashable, tuple[Kernel, Any]]:
        """The kernel and output specs of each signature that has run immediately."""
        return {}

    @functools.cached_property
    def scalars(self) -> dict[Hashable, Any]:
        """The tensors that Python scalars have become."""
        return {}


def compiled(program: Program, backend: Backend) -> Kernel:
    """The backend's function for a program, which it compiles once."""
    return program.derive(backend, lambda: backend.compile(lower(program, backend.supports)))


def kernel_for(backend: Backend, op: Op, specs: Sequence[TensorSpec], attrs: Attrs) -> Kernel:
    """The backend's own kernel for an op, or else the op's definition, compiled."""
    if op.definition is None or backend.supports(op):
        return backend.kernel(op, specs, map_programs(lambda p: lower(p, backend.supports), attrs))
    return as_op_kernel(op, compiled(single_node(op, specs, attrs), backend))


def as_op_kernel(op: Op, kernel: Kernel) -> Kernel:
    """The op's kernel, given that of the program that is just this op."""
    return kernel if op.multiple else lambda *arrays: kernel(*arrays)[0]


def owner(x: object) -> type[Backend] | None:
    """The backend whose array this is. NumPy's arrays are host data, which is nobody's."""
    if isinstance(x, _NEVER_OWNED) or not hasattr(type(x), "shape"):
        return None
    for name in entry_points():
        if name in sys.modules:  # a library that was never imported has made no array
            backend_class(name)
    return next((cls for cls in _owners if cls.owns(x)), None)


@functools.cache
def entry_points() -> dict[str, EntryPoint]:
    """The installed backends, none of them loaded."""
    from importlib import metadata  # slow to import, so not before it is needed

    found = sorted(metadata.entry_points(group=ENTRY_POINT_GROUP), key=is_ours, reverse=True)
    return {entry.name: entry for entry in found}  # a user's own keeps its name, if we take it too


def is_ours(entry: EntryPoint) -> bool:
    return entry.value.startswith("unified_api.")


def get_backend(backend: str | Backend | None = None, device: Any = None) -> Backend:
    """The backend of that name; by default `$UNIFIED_API_BACKEND`, or else NumPy."""
    if isinstance(backend, Backend):
        return backend if device is None else type(backend)(device)
    if backend is None:
        backend = os.environ.get("UNIFIED_API_BACKEND") or DEFAULT_BACKEND
    check_backend(backend)
    return _load(backend, device)


def check_backend(backend: object) -> None:
    """Raise unless `get_backend` could take this, without loading anything."""
    if backend is None or isinstance(backend, Backend):
        return
    if not isinstance(backend, str) or backend not in entry_points():
        raise BackendError(
            f"there is no backend {backend!r}; the installed ones are {sorted(entry_points())}"
        )


@functools.cache
def backend_class(name: str) -> Any:
    """What the entry point of that name refers to."""
    entry = entry_points()[name]
    try:
        return entry.load()
    except ModuleNotFoundError as error:
        if error.name != name or not is_ours(entry):
            raise
        raise BackendError(f"{name} is not installed; pip install 'unified-api[{name}]'") from None


@functools.cache
def _load(name: str, device: Any) -> Backend:
    factory = backend_class(name)
    backend: Backend = factory() if device is None else factory(device)
    backend.name = name
    return backend
