"""The JAX backend, which runs each op, and each whole graph, as one function under `jax.jit`.

Only JAX's compiler is used, and never its autodiff. `lowering.py` turns a program into a function
that JAX can trace, from the kernels that the other modules register. `options.py` and `devices.py`
wrap `jax.jit`, to keep XLA's arithmetic exact and to choose where it runs.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn

import jax
import numpy as np

# Importing these registers their kernels.
from unified_api.backends.jax import complex_edges, convolution, linalg, random  # noqa: F401
from unified_api.backends.jax.devices import find_device, jit_on_device
from unified_api.backends.jax.kernels import registry
from unified_api.backends.jax.lowering import evaluate, has_jax_kernel, prepare, supports
from unified_api.backends.jax.windows import dynamic_slice, dynamic_unslice, split_window
from unified_api.backends.numpy import NumPyBackend
from unified_api.backends.numpy.arenas import aligned_empty
from unified_api.core import Array, Attrs, Backend, Kernel, Op, Program, TensorSpec
from unified_api.core.backend import as_op_kernel, compiled
from unified_api.core.program import single_node
from unified_api.core.spec import LARGE_BYTES
from unified_api.errors import BackendError, GradientError
from unified_api.tracing.guards.kernels import remade_when_stale

__all__ = ["JaxBackend"]

# A constant with more elements is passed as an argument, since embedding it slows XLA's compile.
_MAX_EMBEDDED_SIZE = 1024
# An eager op with more inputs and outputs runs on NumPy, since it would take too long to compile.
_MAX_OPERANDS = 64


class JaxBackend(Backend):
    """Runs on `jax.Array`s. It enables 64-bit types around each call, and never globally.

    Args:
        device: A `jax.Device`, or a name such as `"gpu"` or `"cpu:1"`. By default an op runs where
            its inputs are.
    """

    name = "jax"

    def __init__(self, device: Any = None) -> None:
        self.device = find_device(device)
        self._slice_kernels: dict[Hashable, Kernel] = {}
        # `jax.Array` is abstract, and JAX does not export the concrete class.
        self.array_types = frozenset({type(jax.device_put(np.zeros((), np.float32)))})

    def devices(self) -> tuple[Any, ...]:
        return tuple(dict.fromkeys([*jax.local_devices(), *jax.local_devices(backend="cpu")]))

    def accept(self, array: Array) -> Array:
        if isinstance(array, jax.Array):
            return array
        # JAX may alias a host array and read it after the call returns, so it gets its own copy.
        source = np.asarray(array)
        if source.nbytes < LARGE_BYTES:
            return source.copy()
        copy = aligned_empty(source.shape, source.dtype)  # JAX would copy an unaligned array again
        np.copyto(copy, source)
        return copy

    def place(self, array: np.ndarray) -> Array:
        # The result may be cached, so it must not be a tracer of a user's enclosing `jax.jit`.
        with jax.enable_x64(True), jax.ensure_compile_time_eval():
            return jax.device_put(self.accept(array), self.device)

    def supports(self, op: Op) -> bool:
        return supports(op)

    @classmethod
    def owns(cls, array: object) -> bool:
        return isinstance(array, jax.Array)

    @classmethod
    def _admit(cls, array: Array) -> Array:
        return _refusing_jax_gradient(array) if isinstance(array, jax.core.Tracer) else array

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
        def compile_as_program() -> Kernel:
            return as_op_kernel(op, compiled(single_node(op, specs, attrs), self))

        operands = len(specs) + len(op.output_specs(specs, attrs))
        is_slow_to_compile = operands > _MAX_OPERANDS and not op.rebuild  # control flow is exempt
        if is_slow_to_compile or (op.host and not has_jax_kernel(op, attrs)):
            return self._on_host(op, NumPyBackend().kernel(op, specs, attrs))
        if has_jax_kernel(op, attrs):
            # JAX traces the user's function, so it is compiled again if what it reads changes.
            return remade_when_stale(attrs["op"].jax, compile_as_program)
        if op.name in ("slice", "unslice"):
            slice_kernel = self._dynamic_slice_kernel(op, attrs)
            if slice_kernel:
                return slice_kernel
        function = None if op.multiple else registry.find(op, specs, attrs)
        if function is None:
            return compile_as_program()
        return jit_on_device(function, op.name, self.device)

    def _dynamic_slice_kernel(self, op: Op, attrs: Attrs) -> Kernel | None:
        """Return a kernel for `slice` or its transpose, `unslice`, or `None` if a step is not 1.

        Slices of equal size share their compiled code, so a Python loop over `x[i]` compiles once.
        """
        extents, starts = split_window(attrs["window"])
        if extents is None:
            return None
        key = (extents, attrs.get("shape"))
        if key not in self._slice_kernels:
            if op.name == "slice":
                function = functools.partial(dynamic_slice, extents)
            else:
                function = functools.partial(dynamic_unslice, extents, attrs["shape"])
            self._slice_kernels[key] = jit_on_device(function, op.name, self.device)
        return functools.partial(self._slice_kernels[key], self.place(np.array(starts, np.int64)))

    def _on_host(self, op: Op, numpy_kernel: Kernel) -> Kernel:
        """Wrap a kernel of the NumPy backend so that it takes and returns JAX's arrays."""

        def run(*arrays: Array) -> Any:
            result = numpy_kernel(*map(np.asarray, arrays))
            return [self.place(y) for y in result] if op.multiple else self.place(result)

        return run

    def compile(self, program: Program) -> Kernel:
        program, failures = prepare(program)
        launch = self._jit_program(program)
        if failures is None:  # nothing can fail, so the call need not wait for the results
            return launch

        def run(*arrays: Array) -> Any:
            *outputs, status = launch(*arrays)
            if isinstance(status, jax.core.Tracer):
                raise BackendError(
                    "this op or graph can fail or has an effect, which we cannot wait for inside "
                    "a JAX transform. Give the transform ua.export.to_jax(graph) instead."
                )
            failures.check(status)
            return outputs

        return run

    def _jit_program(self, program: Program) -> Kernel:
        """Return a jitted function that runs a program, which `prepare` must have returned."""
        large = {value: x for value, x in program.constants.items() if x.size > _MAX_EMBEDDED_SIZE}

        def graph(*arrays: Array) -> Any:
            constants, inputs = arrays[: len(large)], arrays[len(large) :]
            return evaluate(program, *inputs, passed_constants=dict(zip(large, constants)))

        call = jit_on_device(graph, "graph", self.device)
        return functools.partial(call, *map(self.place, large.values())) if large else call


@jax.custom_jvp
def _refusing_jax_gradient(x: Array) -> Array:
    """Return `x`, but raise if JAX's own autodiff is differentiating it."""
    return x


@_refusing_jax_gradient.defjvp
def _refuse(primals: Any, tangents: Any) -> NoReturn:
    raise GradientError(
        "JAX is differentiating our ops by its own rules, which know nothing of ua.stop_gradient, "
        "custom gradients or our derivatives at kinks. Give it ua.export.to_jax(graph) instead."
    )
