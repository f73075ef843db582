"""JAX functions, such as a `jax.custom_vjp`. Imported only for `engine="jax"`."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from unified_api.core import trees as structure
from unified_api.gradients.checker.subject import Array, Engine, Flat, Pullback


class JaxEngine(Engine):
    def __init__(self, args: tuple[Any, ...]) -> None:
        arrays = [leaf for leaf in structure.leaves(args) if isinstance(leaf, jax.Array)]
        devices = {device for array in arrays for device in array.devices()}
        self._device = devices.pop() if len(devices) == 1 else None

    def to_numpy(self, leaf: Any) -> Array | None:
        if isinstance(leaf, jax.Array) and jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return None
        return super().to_numpy(leaf)

    def constant(self, leaf: Any) -> Any:
        return self._put(leaf) if isinstance(leaf, np.ndarray) else leaf

    def evaluate(self, function: Flat, arrays: Sequence[Array]) -> list[Array]:
        with _precision_for(arrays):
            return [np.asarray(y) for y in function([self._put(array) for array in arrays])]

    def linearize(
        self, function: Flat, arrays: Sequence[Array], checked: Sequence[int]
    ) -> tuple[list[Array], Pullback]:
        with _precision_for(arrays):
            outputs, transpose = _vjp(function, [self._put(array) for array in arrays], checked)

        def pullback(cotangents: Sequence[Array]) -> list[Array | None]:
            with _precision_for(arrays):
                return [np.asarray(each) for each in transpose([self._put(g) for g in cotangents])]

        return [np.asarray(output) for output in outputs], pullback

    def backward(self, function: Flat, count: int, checked: Sequence[int]) -> Flat:
        return lambda values: _vjp(function, values[:count], checked)[1](values[count:])

    def _put(self, array: Array) -> jax.Array:
        # A copy, because device_put may share the memory, and f may donate its arguments.
        placed: jax.Array = jax.device_put(np.array(array), self._device)
        return placed


def _vjp(function: Flat, values: Sequence[Any], checked: Sequence[int]) -> tuple[list[Any], Flat]:
    def of_checked(*chosen: Any) -> list[Any]:
        given = dict(zip(checked, chosen))
        return function([given.get(position, value) for position, value in enumerate(values)])

    outputs, transpose = jax.vjp(of_checked, *(values[position] for position in checked))
    # JAX's complex cotangents and gradients are the conjugates of ours.
    return outputs, lambda seeds: _conjugates(transpose(_conjugates(seeds)))


def _conjugates(values: Sequence[Any]) -> list[Any]:
    return [value.conj() if value.dtype.kind == "c" else value for value in values]


def _precision_for(arrays: Sequence[Array]) -> Any:
    """Enables 64 bits only for 64-bit inputs, since that also widens the defaults within f."""
    wide = any(array.real.dtype == np.float64 for array in arrays)
    return jax.enable_x64(True) if wide else contextlib.nullcontext()
