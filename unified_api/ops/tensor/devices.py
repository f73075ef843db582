"""Finding the device that holds a tensor's values, and moving them to another."""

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

# `moved(copy, original)` links a copy on another device to the original, which is on the device
# `source`. The result has the copy's values, and its gradient goes to the original. A trace moves
# nothing, so this op never enters a graph.
moved_op = Op(
    "moved",
    lambda copy, original, source: copy,
    attrs={"source": object},
    elementwise=True,
    transparent=True,
)


def device_of(x: Operand) -> Device:
    """The device that holds the values.

    It is "cpu" for values in a NumPy array, and that library's own device object for values in an
    array of JAX or PyTorch. It is `None` for a traced tensor, which has no values.
    """
    data = x._tensor()._data
    return "cpu" if isinstance(data, np.generic) else getattr(data, "device", None)


def backend_on(device: Any) -> Backend:
    """Return a backend that runs on `device`.

    The current backend is tried first, and then each installed backend in turn.
    """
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
    """Return the device for a new tensor that will be used with `x`, or `None` for the default.

    That is the device of `x`, if `x` holds a backend's own array, such as JAX's, on a device that
    the current backend has.
    """
    if not isinstance(x, Tensor) or not owner(x._data) or current().tracing:
        return None
    return x.device if x.device in current_backend().devices() else None


def to_device(x: Data, device: Device, /, *, stream: None = None) -> Tensor:
    """Return the tensor on another device. Its gradient flows back to the device that it came from.

    A graph runs on one device as a whole, so under a trace this only checks that the device exists.

    Args:
        x: The tensor to move.
        device: A name such as "cpu", "gpu" or "cuda:0", or a device of JAX or PyTorch. With
            `None`, the tensor stays where it is.
        stream: Must be `None`, since the backend picks its own streams.

    Raises:
        BackendError: If no installed backend has that device.
        ArgumentError: If a stream is given.
    """
    if stream is not None:
        raise ArgumentError(f"to_device: the backend picks its own streams; got stream={stream!r}")
    tensor = to_tensor(x)
    source = device_of(tensor)
    if device is None or device == source:
        return with_own_memory(tensor)
    backend = backend_on(device)
    if current().tracing:
        return tensor
    if isinstance(tensor._data, Placeholder):
        tensor._data.refuse("to_device")
    copy = Tensor(backend.place(with_own_memory(tensor)._data), tensor.spec)
    return moved_op(copy, tensor, source=source)
