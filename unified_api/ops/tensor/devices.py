"""Devices: where a tensor's values are, and moving them."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from unified_api.core import (
    Backend,
    Data,
    Device,
    Op,
    Operand,
    Placeholder,
    Tensor,
    current,
    with_own_memory,
)
from unified_api.core.backend import entry_points, get_backend, owner
from unified_api.core.immediate import current_backend
from unified_api.errors import ArgumentError, BackendError
from unified_api.ops.tensor.conversion import to_tensor

# The values are the first input's and the gradient is the second's. It never enters a graph.
_SOURCE = {"source": object}
moved_op = Op("moved", lambda x, _, source: x, attrs=_SOURCE, elementwise=True, transparent=True)


def device_of(x: Operand) -> Device:
    """Where the values are: "cpu" on the host, else what their backend says; traced, `None`."""
    data = x._tensor()._data
    return "cpu" if isinstance(data, np.generic) else getattr(data, "device", None)


def backend_on(device: Any) -> Backend:
    """The current backend on that device or, if it has no such device, the first that does."""
    if not isinstance(device, Hashable):
        raise BackendError(f"a device is a name such as 'cpu', or a backend's own; got {device!r}")
    refusals = []
    for name in dict.fromkeys([current_backend().name, *entry_points()]):
        try:
            return get_backend(name, device)
        except BackendError as error:
            refusals.append(str(error))
    raise BackendError(". ".join(refusals))


def device_beside(x: Operand) -> Any:
    """The device for a tensor that is made to go with `x`, or `None` for the usual one."""
    if not isinstance(x, Tensor) or not owner(x._data) or current().tracing:
        return None
    return x.device if x.device in current_backend().devices() else None


def to_device(x: Data, device: Device, /, *, stream: None = None) -> Tensor:
    """`x` on a device. Gradients flow back to where it was.

    A graph runs on one device as a whole, so under a trace this only checks that the device exists.
    """
    if stream is not None:
        raise ArgumentError(f"to_device: the backend picks its own streams; got stream={stream!r}")
    tensor = to_tensor(x)
    if device is None or device == (source := device_of(tensor)):
        return with_own_memory(tensor)
    backend = backend_on(device)
    if current().tracing:
        return tensor
    if isinstance(tensor._data, Placeholder):
        tensor._data.refuse("to_device")
    return moved_op(
        Tensor(backend.place(with_own_memory(tensor)._data), tensor.spec), tensor, source=source
    )
