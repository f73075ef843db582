"""The JAX backend: a jitted kernel for each op, and one `jax.jit` program for each graph."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from unified_api.backend import Backend, Kernel
from unified_api.backends.jax import (
    complex_edges,  # noqa: F401
    convolution,  # noqa: F401
    elementwise,  # noqa: F401
    indexing,  # noqa: F401
)
from unified_api.backends.jax.devices import find_device, jit
from unified_api.backends.jax.kernels import select
from unified_api.backends.jax.lowering import Lowering, has_native_kernel
from unified_api.backends.numpy import NumPyBackend
from unified_api.op import Attrs, Op
from unified_api.spec import TensorSpec
from unified_api.tensor import Array
from unified_api.tracing.program import Program, single_node

__all__ = ["JaxBackend"]

_EMBEDDED_SIZE = 1024  # larger constants are passed as arguments, since XLA is slow to compile them
_OPERAND_LIMIT = 64  # an op run by itself with more operands than this takes too long to compile


class JaxBackend(Backend):
    """Runs on `jax.Array`s. 64-bit types are enabled around each call, and never globally."""

    name = "jax"

    def __init__(self, device: Any = None) -> None:
        self.device = find_device(device)
        self.array_types = frozenset({type(jax.device_put(np.zeros((), np.float32)))})

    def devices(self) -> tuple[Any, ...]:
        return tuple(dict.fromkeys([*jax.local_devices(), *jax.local_devices(backend="cpu")]))

    def accept(self, array: Array) -> Array:
        # JAX may alias a host array and read it after the call returns, so it gets its own copy.
        return array if isinstance(array, jax.Array) else np.array(array)

    def place(self, array: np.ndarray) -> Array:
        with jax.enable_x64(True):
            return jax.device_put(self.accept(array), self.device)

    def kernel(self, op: Op, specs: Sequence[TensorSpec], attrs: Attrs) -> Kernel:
        operands = len(specs) + len(op.output_specs(specs, attrs))
        if (op.host and not has_native_kernel(attrs)) or (
            operands > _OPERAND_LIMIT and not op.rebuild
        ):
            return self._on_host(op, NumPyBackend().kernel(op, specs, attrs))
        if op.multiple:
            return single_node(op, specs, attrs).compiled(self)
        return jit(select(op, attrs), op.name, self.device)

    def _on_host(self, op: Op, kernel: Kernel) -> Kernel:
        def run(*arrays: Array) -> Any:
            result = kernel(*map(np.asarray, arrays))
            return [self.place(y) for y in result] if op.multiple else self.place(result)

        return run

    def compile(self, program: Program) -> Kernel:
        large = {value: x for value, x in program.constants.items() if x.size > _EMBEDDED_SIZE}
        lowering = Lowering()

        def graph(*arrays: Array) -> Any:
            return lowering.run(program, dict(zip((*large, *program.inputs), arrays)))

        call = jit(graph, "graph", self.device)
        if large:
            call = functools.partial(call, *map(self.place, large.values()))
        if not program.observable:
            return call

        def checked(*arrays: Array) -> Any:
            *outputs, status = call(*arrays)
            lowering.raise_failure(status)
            return outputs

        return checked
