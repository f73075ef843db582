"""The `Backend` interface, and finding backends by name."""

from __future__ import annotations

import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from unified_api.errors import BackendError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

    from unified_api.core.op import Attrs, Op
    from unified_api.core.program import Program
    from unified_api.core.spec import TensorSpec
    from unified_api.core.tensor import Array

Kernel: TypeAlias = Callable[..., Any]

ENTRY_POINT_GROUP = "unified_api.backends"


class Backend(ABC):
    """Kernels for ops and a compiler for programs, over one library's arrays.

    Register a subclass under the entry-point group `unified_api.backends`. Its arrays must have
    `shape` and `dtype`, and convert with `np.asarray`.
    """

    name: str
    array_types: frozenset[type]
    """The exact types that kernels take. Other arrays go through `accept` first."""

    def __init__(self, device: Any = None) -> None:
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


@functools.cache
def entry_points() -> dict[str, EntryPoint]:
    """The installed backends, none of them loaded."""
    from importlib import metadata  # slow to import, so not before it is needed

    return {entry.name: entry for entry in metadata.entry_points(group=ENTRY_POINT_GROUP)}


def get_backend(backend: str | Backend | None = None, device: Any = None) -> Backend:
    """The backend of that name; by default `$UNIFIED_API_BACKEND`, or else NumPy."""
    if isinstance(backend, Backend):
        return backend if device is None else type(backend)(device)
    if backend is None:
        backend = os.environ.get("UNIFIED_API_BACKEND") or "numpy"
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
def _load(name: str, device: Any) -> Backend:
    factory = entry_points()[name].load()
    backend: Backend = factory() if device is None else factory(device)
    backend.name = name
    return backend
