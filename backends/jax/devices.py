"""Where a jitted function runs: on a chosen device, or on the mesh of its sharded inputs.

On a mesh's Explicit axes JAX refuses any op whose result could be sharded in several ways, such as
the product in a weight's gradient. So such arrays are viewed with Auto axes, which leave the choice
to XLA, and the results are viewed back. Neither step moves any data.
"""

import contextlib
import functools
import re
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding

from unified_api.backends.jax.options import exact_jit, is_nested
from unified_api.core import Array, Kernel
from unified_api.errors import BackendError


class _ExplicitAxes(BackendError):
    """Stops a JAX trace that has met them. Users see it only if there is no one mesh to view."""


def find_device(device: Any) -> Any:
    """The `jax.Device` for one, or for a name such as `"gpu"` or `"cpu:1"`."""
    if device is None or isinstance(device, jax.Device):
        return device
    if isinstance(device, str) and (match := re.fullmatch(r"([a-z]+)(?::([0-9]+))?", device)):
        with contextlib.suppress(RuntimeError, IndexError):
            return jax.local_devices(backend=match[1])[int(match[2] or 0)]
    names = [f"{each.platform}:{index}" for index, each in enumerate(jax.local_devices())]
    raise BackendError(f"JAX has no device {device!r}; pass a jax.Device, or one of {names}")


def jit(function: Kernel, name: str, device: Any) -> Kernel:
    """`jax.jit` with 64-bit types enabled. Without a device, it runs where its inputs are."""

    def traced(*arrays: Array) -> Any:
        meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
        if any(map(_is_explicit, meshes)):
            raise _ExplicitAxes("arrays with Explicit axes must be concrete, and on one mesh")
        return function(*arrays)

    traced.__name__ = name
    jitted = exact_jit(traced) if device is None else _jit_on(device, traced)
    target, enable_x64 = getattr(jitted, "outermost", jitted), jax.enable_x64

    def call(*arrays: Array) -> Any:
        # Inputs are looked at only once a trace has asked for that, so other calls pay nothing.
        nonlocal target
        with enable_x64(True):
            try:
                return target(*arrays)
            except _ExplicitAxes:
                target = functools.partial(_with_auto_axes, jitted)
            except ValueError as error:
                if not is_nested(error):
                    raise
                return jitted(*arrays)
            return target(*arrays)

    return call


def _jit_on(device: Any, function: Kernel) -> Kernel:
    there = jax.sharding.make_single_device_sharding(device)
    jitted = exact_jit(function, device.platform, out_shardings=there)

    def brought(x: Array) -> Array:
        return jax.device_put(x, there) if isinstance(x, jax.Array) and x.sharding != there else x

    return lambda *arrays: jitted(*map(brought, arrays))


def _with_auto_axes(jitted: Kernel, *arrays: Array) -> Any:
    ambient = jax.sharding.get_mesh()
    meshes: Sequence[Any] = [*map(_mesh_of, arrays), ambient]
    mesh = next(filter(_is_explicit, meshes), None)
    if mesh is None:
        return jitted(*arrays)
    auto = Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))
    viewed = [_viewed(x, mesh, auto) for x in arrays]
    with contextlib.nullcontext() if ambient.empty else jax.set_mesh(auto):
        results = jitted(*viewed)
    return jax.tree.map(lambda y: _viewed(y, auto, mesh), results)


def _viewed(x: Array, old: Mesh, new: Mesh) -> Array:
    """The same shards on a mesh that differs only in its axes' types."""
    if _mesh_of(x) != old:
        return x
    shards = [shard.data for shard in x.addressable_shards]
    sharding = NamedSharding(new, x.sharding.spec)
    return jax.make_array_from_single_device_arrays(x.shape, sharding, shards)


def _mesh_of(x: Array) -> Any:
    return getattr(getattr(x, "sharding", None), "mesh", None)


def _is_explicit(mesh: Any) -> bool:
    return mesh is not None and AxisType.Explicit in mesh.axis_types
