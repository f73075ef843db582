"""Decides where a jitted function runs: on a chosen device, or on the mesh of its sharded inputs.

A JAX mesh has Explicit or Auto axes. On Explicit axes, JAX refuses any op whose result could be
sharded in several ways, such as the product in a weight's gradient. So such arrays are viewed on a
mesh with Auto axes, which leave the choice to XLA, and the results are viewed back on the user's
mesh. Neither step moves any data.
"""

import contextlib
import functools
import re
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding

from unified_api.backends.jax.options import exact_jit, is_nested_jit_error
from unified_api.core import Array, Kernel
from unified_api.errors import BackendError


class _ExplicitAxes(BackendError):
    """Stops a JAX trace that has met Explicit axes, so that the call can be retried on Auto axes.

    Users see it only if the retry fails too, because the arrays are traced or on several meshes.
    """


def find_device(device: Any) -> Any:
    """Look up a name such as `"gpu"` or `"cpu:1"`. Return a `jax.Device` or `None` as it is."""
    if device is None or isinstance(device, jax.Device):
        return device
    match = re.fullmatch(r"([a-z]+)(?::([0-9]+))?", device) if isinstance(device, str) else None
    if match:
        platform, number = match.groups()
        with contextlib.suppress(RuntimeError, IndexError):
            return jax.local_devices(backend=platform)[int(number or 0)]
    names = [f"{each.platform}:{index}" for index, each in enumerate(jax.local_devices())]
    raise BackendError(f"JAX has no device {device!r}; pass a jax.Device, or one of {names}")


def jit_on_device(function: Kernel, name: str, device: Any) -> Kernel:
    """Return the function jitted under a name, with 64-bit types enabled during each call.

    If `device` is `None`, it runs where its inputs are.
    """

    def traced(*arrays: Array) -> Any:
        meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
        if any(map(_has_explicit_axes, meshes)):
            raise _ExplicitAxes(
                "arrays that are sharded over Explicit axes must all be on one mesh, and cannot be "
                "tracers of a JAX transform; use a mesh with Auto axes instead"
            )
        return function(*arrays)

    traced.__name__ = name
    jitted = exact_jit(traced) if device is None else _jit_on_one_device(traced, device)
    # Every eager op passes through `call`, so it skips `exact_jit`'s wrapper where it can, and
    # looks at its inputs' meshes only after a trace has met Explicit axes.
    target = getattr(jitted, "outermost", jitted)
    enable_x64 = jax.enable_x64

    def call(*arrays: Array) -> Any:
        nonlocal target
        with enable_x64(True):
            try:
                return target(*arrays)
            except _ExplicitAxes:
                target = functools.partial(_call_on_auto_axes, jitted)
            except ValueError as error:
                if not is_nested_jit_error(error):
                    raise
                return jitted(*arrays)
            return target(*arrays)

    return call


def _jit_on_one_device(function: Kernel, device: Any) -> Kernel:
    """Return the function jitted for a device, to which it first moves its inputs."""
    sharding = jax.sharding.make_single_device_sharding(device)
    jitted = exact_jit(function, device.platform, out_shardings=sharding)

    def move(x: Array) -> Array:
        is_elsewhere = isinstance(x, jax.Array) and x.sharding != sharding
        return jax.device_put(x, sharding) if is_elsewhere else x

    return lambda *arrays: jitted(*map(move, arrays))


def _call_on_auto_axes(jitted: Kernel, *arrays: Array) -> Any:
    """Call a jitted function with the first mesh that has Explicit axes replaced by an Auto one."""
    ambient_mesh = jax.sharding.get_mesh()
    meshes: Sequence[Any] = [*map(_mesh_of, arrays), ambient_mesh]
    mesh = next(filter(_has_explicit_axes, meshes), None)
    if mesh is None:
        return jitted(*arrays)
    axis_types = (AxisType.Auto,) * len(mesh.axis_names)
    auto_mesh = Mesh(mesh.devices, mesh.axis_names, axis_types=axis_types)
    views = [_view_on_mesh(x, mesh, auto_mesh) for x in arrays]
    with contextlib.nullcontext() if ambient_mesh.empty else jax.set_mesh(auto_mesh):
        results = jitted(*views)
    return jax.tree.map(lambda y: _view_on_mesh(y, auto_mesh, mesh), results)


def _view_on_mesh(x: Array, old: Mesh, new: Mesh) -> Array:
    """Return `x` on the `new` mesh if it is on `old`. The meshes differ only in axis types."""
    if _mesh_of(x) != old:
        return x
    shards = [shard.data for shard in x.addressable_shards]
    sharding = NamedSharding(new, x.sharding.spec)
    return jax.make_array_from_single_device_arrays(x.shape, sharding, shards)


def _mesh_of(x: Array) -> Any:
    """Return the mesh that an array is sharded over, or `None`."""
    return getattr(getattr(x, "sharding", None), "mesh", None)


def _has_explicit_axes(mesh: Any) -> bool:
    return mesh is not None and AxisType.Explicit in mesh.axis_types
