"""Runs and differentiates a flat function of our own tensors, in one mode.

Reverse mode uses a `GradientTape`, and forward mode uses `jvp`. In a traced mode each function is
compiled once and then reused, with the tape inside the graph as in a compiled training step.

A *flat function* maps a list of tensors to another. An *engine* is the adapter through which the
gradient checker runs and differentiates the user's function f.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from unified_api.core import Operand, Tensor, make_spec
from unified_api.errors import GradientError
from unified_api.gradients.checker.engines.interface import (
    Engine,
    FlatFunction,
    MissingRule,
    OutputsAndTangents,
    Pullback,
    split_outputs_and_tangents,
)
from unified_api.gradients.checker.engines.memory_layouts import copy_like
from unified_api.gradients.checker.engines.precision import Array
from unified_api.gradients.cotangents import filled
from unified_api.gradients.table import NoRule
from unified_api.gradients.tape import GradientTape
from unified_api.gradients.transforms import jvp
from unified_api.ops.markers import identity
from unified_api.ops.tensor.conversion import is_array, to_tensor
from unified_api.ops.tensor.extraction import values as values_of
from unified_api.tracing.debug.sandbox import Sandbox
from unified_api.tracing.function.compiled import Function
from unified_api.tracing.function.modes import Mode, entered

# An input with at least this many elements stays on the device between calls. A kernel takes a
# smaller array from the host in less time than a separate transfer would need.
_MIN_SIZE_KEPT_ON_DEVICE = 4096


class OwnOpsEngine(Engine):
    """The engine for our own ops.

    Every call runs in a `Sandbox`, which discards its assignments, so all calls see the same
    variables and the same random state.
    """

    def __init__(self, mode: Mode) -> None:
        self.mode = mode
        self._compiled: dict[FlatFunction, FlatFunction] = {}
        # Derived functions are cached, because `_compiled` knows a function by its identity.
        self._reverse_mode_functions: dict[Any, FlatFunction] = {}
        self._forward_mode_functions: dict[Any, FlatFunction] = {}
        self._unit_cotangents: dict[Any, list[Array]] = {}
        self._on_device: dict[int, tuple[Array, Tensor]] = {}  # by the position of the input

    @property
    def eager_mode(self) -> Mode:
        """The eager mode of the same backend."""
        return Mode(f"{self.mode.backend}-eager")

    def to_numpy(self, leaf: Any) -> Array | None:
        if isinstance(leaf, Operand):
            return values_of(leaf, "the gradient checker")
        if is_array(leaf) or type(leaf) in (float, complex):
            return np.asarray(leaf)
        return None

    def as_constant(self, leaf: Any) -> Any:
        return to_tensor(leaf) if is_array(leaf) else leaf

    def evaluate(self, function: FlatFunction, arrays: Sequence[Array]) -> list[Array]:
        with entered(self.mode), Sandbox():
            runnable = self._compiled_if_traced(function)
            return to_arrays(runnable(self.input_tensors(arrays)))

    def linearize(
        self, function: FlatFunction, arrays: Sequence[Array], checked: Sequence[int]
    ) -> tuple[list[Array], Pullback]:
        if self.mode.traced:
            return self._linearize_traced(function, arrays, checked)
        with entered(self.mode), Sandbox() as forward_run:
            outputs, tape_pullback = _vjp(function, self.input_tensors(arrays), checked)

        def pullback(cotangents: Sequence[Array]) -> list[Array | None]:
            # The backward sees the variables as f left them.
            with entered(self.mode), Sandbox(forward_run.values), _as_missing_rule(NoRule):
                gradients = tape_pullback([_host_tensor(each) for each in cotangents])
                return [*to_arrays(gradients)]

        return to_arrays(outputs), pullback

    def _linearize_traced(
        self, function: FlatFunction, arrays: Sequence[Array], checked: Sequence[int]
    ) -> tuple[list[Array], Pullback]:
        """Linearize with one graph that computes both the outputs and the gradients."""
        reverse_mode = self._reverse_mode(function, len(arrays), checked)
        # That graph needs cotangents even when only its outputs are wanted, so it is given ones.
        key = (function, *(array.dtype for array in arrays))
        if key not in self._unit_cotangents:
            self._unit_cotangents[key] = [np.ones_like(y) for y in self.evaluate(function, arrays)]
        ones = self._unit_cotangents[key]
        num_outputs = len(ones)
        with _as_missing_rule(NoRule):
            outputs = self.evaluate(reverse_mode, [*arrays, *ones])[:num_outputs]

        def pullback(cotangents: Sequence[Array]) -> list[Array | None]:
            return [*self.evaluate(reverse_mode, [*arrays, *cotangents])[num_outputs:]]

        return outputs, pullback

    def backward_function(
        self, function: FlatFunction, num_inputs: int, checked: Sequence[int]
    ) -> FlatFunction:
        reverse_mode = self._reverse_mode(function, num_inputs, checked)

        def gradients(values: Sequence[Any]) -> list[Any]:
            num_outputs = len(values) - num_inputs  # there is one cotangent per output
            return reverse_mode(values)[num_outputs:]

        self._compiled[gradients] = gradients  # `reverse_mode` is compiled already
        return gradients

    def push_forward(
        self, function: FlatFunction, arrays: Sequence[Array], tangents: dict[int, Array]
    ) -> OutputsAndTangents:
        num_inputs = len(arrays)
        positions = list(tangents)

        def forward_mode(values: Sequence[Any]) -> list[Any]:
            by_position = dict(zip(positions, values[num_inputs:]))
            input_tangents = [by_position.get(position) for position in range(num_inputs)]
            outputs, output_tangents = jvp(function, [list(values[:num_inputs])], [input_tangents])
            return [*outputs, *map(filled, output_tangents, outputs)]

        cached = self._forward_mode_functions.setdefault((function, *positions), forward_mode)
        with _as_missing_rule(GradientError):
            results = self.evaluate(cached, [*arrays, *tangents.values()])
        return split_outputs_and_tangents(results)

    def input_tensors(self, arrays: Sequence[Array]) -> list[Tensor]:
        """Return a tensor for each input, in the memory layout that the engine is set to."""
        return [self._input_tensor(position, array) for position, array in enumerate(arrays)]

    def _input_tensor(self, position: int, array: Array) -> Tensor:
        if self.layout:
            return _host_tensor(copy_like(array, array, self.layout))
        if array.size < _MIN_SIZE_KEPT_ON_DEVICE:
            return _host_tensor(array)
        # Most steps change one input, so the others need not go to the device again.
        if position in self._on_device:
            last_array, tensor = self._on_device[position]
            if last_array is array:
                return tensor
        tensor = to_tensor(array)
        self._on_device[position] = (array, tensor)
        return tensor

    def _compiled_if_traced(self, function: FlatFunction) -> FlatFunction:
        """Return the function as this mode runs it: compiled in a traced mode, or else as it is."""
        if not self.mode.traced:
            return function
        if function not in self._compiled:
            compiled = Function(function, backend=None, dynamic=(), freeze=True)

            def run(values: Sequence[Any]) -> list[Any]:
                # A cached graph may hold the casts that are to be overridden now.
                return function(values) if self.is_overriding_casts else compiled(values)

            self._compiled[function] = run
        return self._compiled[function]

    def _reverse_mode(
        self, function: FlatFunction, num_inputs: int, checked: Sequence[int]
    ) -> FlatFunction:
        """Return the function from the inputs and cotangents to the outputs and gradients."""

        def outputs_and_gradients(values: Sequence[Any]) -> list[Any]:
            outputs, pullback = _vjp(function, values[:num_inputs], checked)
            return [*outputs, *pullback(values[num_inputs:])]

        key = (function, *checked)
        if key not in self._reverse_mode_functions:
            runnable = self._compiled_if_traced(outputs_and_gradients)
            self._compiled[runnable] = runnable  # so that it is not compiled a second time
            self._reverse_mode_functions[key] = runnable
        return self._reverse_mode_functions[key]


def to_arrays(tensors: Sequence[Tensor]) -> list[Array]:
    return [values_of(tensor, "the gradient checker") for tensor in tensors]


def _host_tensor(array: Array) -> Tensor:
    """Wrap an array as a tensor, without copying it or sending it to the device."""
    return Tensor(array, make_spec(array.shape, array.dtype))


def _vjp(
    function: FlatFunction, values: Sequence[Tensor], checked: Sequence[int]
) -> tuple[list[Tensor], FlatFunction]:
    """Run `function` under a tape. Return its outputs, and the pullback to the checked inputs."""
    values = [identity(value) for value in values]  # so that the tape can tell each input apart
    sources = [values[position] for position in checked]
    with GradientTape(persistent=True) as tape:
        tape.watch(sources)
        outputs = function(values)
    return outputs, lambda cotangents: tape.gradient(outputs, sources, list(cotangents), "zeros")


@contextlib.contextmanager
def _as_missing_rule(error_type: type[GradientError]) -> Iterator[None]:
    """Turn an error of this type into `MissingRule`."""
    try:
        yield
    except error_type as error:
        raise MissingRule(f"GradientError: {error}") from error
