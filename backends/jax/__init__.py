"""The JAX backend: a jitted kernel for each op, and one `jax.jit` program for each graph."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn

import jax
import numpy as np

from unified_api.backends.jax import complex_edges, convolution, linalg, random  # noqa: F401
from unified_api.backends.jax.devices import find_device, jit
from unified_api.backends.jax.kernels import registry
from unified_api.backends.jax.lowering import evaluate, has_jax_kernel, prepare
from unified_api.backends.jax.windows import slide, split_window
from unified_api.backends.numpy import NumPyBackend
from unified_api.backends.numpy.buffers import aligned_empty
from unified_api.core import Array, Attrs, Backend, Kernel, Op, Program, TensorSpec
from unified_api.core.backend import as_op_kernel, compiled
from unified_api.core.program import single_node
from unified_api.core.spec import LARGE_BYTES
from unified_api.errors import BackendError, GradientError
from unified_api.tracing.guards.kernels import remade_when_stale

__all__ = ["JaxBackend"]

_EMBEDDED_SIZE = 1024  # larger constants are passed as arguments, since XLA is slow to compile them
_OPERAND_LIMIT = 64  # an op run by itself with more operands than this takes too long to compile


class JaxBackend(Backend):
    """Runs on `jax.Array`s. 64-bit types are enabled around each call, and never globally."""

    name = "jax"

    def __init__(self, device: Any = None) -> None:
        self.device = find_device(device)
        self._sliders: dict[Hashable, Kernel] = {}
        self.array_types = frozenset({type(jax.device_put(np.zeros((), np.float32)))})

    def devices(self) -> tuple[Any, ...]:
        return tuple(dict.fromkeys([*jax.local_devices(), *jax.local_devices(backend="cpu")]))

    def accept(self, array: Array) -> Array:
        if isinstance(array, jax.Array):
            return array
        # JAX may alias a host array and read it after the call returns, so it gets its own copy.
        # An aligned one saves it from making a second.
        source = np.asarray(array)
        if source.nbytes < LARGE_BYTES:
            return source.copy()
        np.copyto(copy := aligned_empty(source.shape, source.dtype), source)
        return copy

    def place(self, array: np.ndarray) -> Array:
        # What is placed may be cached, so it must be no tracer of a `jax.jit` around us.
        with jax.enable_x64(True), jax.ensure_compile_time_eval():
            return jax.device_put(self.accept(array), self.device)

    def supports(self, op: Op) -> bool:
        return registry.supports(op)

    @classmethod
    def owns(cls, array: object) -> bool:
        return isinstance(array, jax.Array)

    @classmethod
    def _admit(cls, array: Array) -> Array:
        return _without_jax_gradient(array) if isinstance(array, jax.core.Tracer) else array

    @classmethod
    def _copy(cls, array: Array) -> Array:
        if isinstance(array, jax.core.Tracer):
            return array
        with jax.enable_x64(True), jax.ensure_compile_time_eval():
            return jax.device_put(array, may_alias=False)

    @classmethod
    def _place_like(cls, array: np.ndarray, like: Array) -> Array:
        with jax.enable_x64(True):
            if not like.committed:
                return jax.device_put(array)
            return jax.make_array_from_callback(array.shape, like.sharding, lambda key: array[key])

    @classmethod
    def _from_dlpack(cls, array: Any, copy: bool | None) -> Array:
        if isinstance(array, np.ndarray):
            return cls().place(array)
        with jax.enable_x64(True):
            return jax.dlpack.from_dlpack(array, copy=copy)

    def kernel(self, op: Op, specs: Sequence[TensorSpec], attrs: Attrs) -> Kernel:
        operands = len(specs) + len(op.output_specs(specs, attrs))
        crowded = operands > _OPERAND_LIMIT and not op.rebuild
        if crowded or (op.host and not has_jax_kernel(op, attrs)):
            return self._on_host(op, NumPyBackend().kernel(op, specs, attrs))
        if op.name in ("slice", "unslice") and (sliding := self._sliding(op, attrs)):
            return sliding
        if has_jax_kernel(op, attrs):
            make = lambda: as_op_kernel(op, compiled(single_node(op, specs, attrs), self))
            return remade_when_stale(attrs["op"].jax, make)
        if op.multiple or not (found := registry.find(op, specs, attrs)):
            return as_op_kernel(op, compiled(single_node(op, specs, attrs), self))
        return jit(found, op.name, self.device)

    def _sliding(self, op: Op, attrs: Attrs) -> Kernel | None:
        """A kernel that takes its window's position as data: a loop over `x[i]` compiles once."""
        extents, starts = split_window(attrs["window"])
        if extents is None:
            return None
        key = (extents, attrs.get("shape"))
        if key not in self._sliders:
            self._sliders[key] = jit(functools.partial(slide, *key), op.name, self.device)
        return functools.partial(self._sliders[key], self.place(np.array(starts, np.int64)))

    def _on_host(self, op: Op, kernel: Kernel) -> Kernel:
        def run(*arrays: Array) -> Any:
            result = kernel(*map(np.asarray, arrays))
            return [self.place(y) for y in result] if op.multiple else self.place(result)

        return run

    def compile(self, program: Program) -> Kernel:
        launch, finish = self.stages(program)
        return (lambda *arrays: finish(launch(*arrays))) if program.observable else launch

    def stages(self, program: Program) -> tuple[Kernel, Kernel]:
        """A function that compiles and starts the program, and one that raises its errors."""
        program, failures = prepare(program)
        large = {value: x for value, x in program.constants.items() if x.size > _EMBEDDED_SIZE}

        def graph(*arrays: Array) -> Any:
            return evaluate(program, *arrays[len(large) :], given=dict(zip(large, arrays)))

        def finish(results: Sequence[Array]) -> Sequence[Array]:
            if failures is None:
                return results
            if isinstance(results[-1], jax.core.Tracer):
                raise BackendError(
                    "this op or graph can fail or has an effect, which we cannot wait for inside "
                    "a JAX transform. Give the transform ua.export.to_jax(graph) instead."
                )
            failures.check(results[-1])
            return results[:-1]

        call = jit(graph, "graph", self.device)
        return functools.partial(call, *map(self.place, large.values())) if large else call, finish


@jax.custom_jvp
def _without_jax_gradient(x: Array) -> Array:
    return x


@_without_jax_gradient.defjvp
def _refuse(primals: Any, tangents: Any) -> NoReturn:
    raise GradientError(
        "JAX is differentiating our ops by its own rules, which know nothing of ua.stop_gradient, "
        "custom gradients or our slopes at kinks. Give it ua.export.to_jax(graph) instead."
    )
