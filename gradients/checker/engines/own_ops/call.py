"""Models in our own ops, in any mode."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from unified_api.core import Attrs, Cell, Layer, Op, Operand, Tensor, Tensors, WeakScalar, make_spec
from unified_api.core import trees as structure
from unified_api.core.context import run_under
from unified_api.core.program import Program
from unified_api.errors import Error, GradientError
from unified_api.gradients.checker.engines.call_budget import Budget
from unified_api.gradients.checker.engines.checked_call import Call, Use
from unified_api.gradients.checker.engines.memory_layouts import copy_like
from unified_api.gradients.checker.engines.own_ops.padding_rows import padding_rows
from unified_api.gradients.checker.engines.precision import (
    Array,
    Precision,
    coarsest,
    is_inexact,
    passed_on,
    unchanged,
    widest,
)
from unified_api.gradients.checker.engines.subject_under_test import (
    Engine,
    Flat,
    MissingRule,
    Pullback,
    Pushed,
)
from unified_api.gradients.cotangents import filled
from unified_api.gradients.table import NoRule
from unified_api.gradients.tape import GradientTape
from unified_api.gradients.transforms import jvp
from unified_api.ops.markers import identity
from unified_api.ops.tensor.conversion import astype_op, is_array, to_tensor
from unified_api.ops.tensor.extraction import values as values_of
from unified_api.ops.variable import Variable
from unified_api.tracing.debug.constant_rows import declare_constant_row, listing_constant_rows
from unified_api.tracing.debug.sandbox import Sandbox
from unified_api.tracing.function.compiled import Function, eagerly
from unified_api.tracing.function.modes import Mode, entered
from unified_api.tracing.nested.fixed_point import fixed_point_op
from unified_api.tracing.nested.unrolling import UNROLLED

_WORTH_PLACING = 4096  # elements, from which an input is kept on the device between calls


class NativeEngine(Engine):
    """Runs every call in a sandbox, so all of them see the same variables and random state."""

    def __init__(self, mode: Mode) -> None:
        self.mode = mode
        self._compiled: dict[Any, Flat] = {}
        self._pullbacks: dict[Any, Flat] = {}
        self._pushes: dict[Any, Any] = {}
        self._ones: dict[Any, list[Array]] = {}  # cotangents, to run a pullback for its outputs
        self._placed: dict[int, tuple[Array, Tensor]] = {}

    @property
    def eager_mode(self) -> Mode:
        return Mode(f"{self.mode.backend}-eager")

    def to_numpy(self, leaf: Any) -> Array | None:
        if isinstance(leaf, Operand):
            return values_of(leaf, "the gradient checker")
        return np.asarray(leaf) if is_array(leaf) or type(leaf) in (float, complex) else None

    def constant(self, leaf: Any) -> Any:
        return to_tensor(leaf) if is_array(leaf) else leaf

    def evaluate(self, function: Flat, arrays: Sequence[Array]) -> list[Array]:
        with entered(self.mode), Sandbox():
            return _arrays(self._staged(function)(self.tensors(arrays)))

    def linearize(
        self, function: Flat, arrays: Sequence[Array], checked: Sequence[int]
    ) -> tuple[list[Array], Pullback]:
        if self.mode.traced:  # the tape goes inside the graph, as in a compiled training step
            both = self._both(function, len(arrays), checked)
            key = function, *(array.dtype for array in arrays)
            if key not in self._ones:
                self._ones[key] = list(map(np.ones_like, self.evaluate(function, arrays)))
            count = len(self._ones[key])
            with _needing_rules(NoRule):
                outputs = self.evaluate(both, [*arrays, *self._ones[key]])[:count]
            return outputs, lambda seeds: [*self.evaluate(both, [*arrays, *seeds])[count:]]
        with entered(self.mode), Sandbox() as forward:
            results, transpose = record(function, self.tensors(arrays), checked)

        def pullback(cotangents: Sequence[Array]) -> list[Array | None]:
            # It goes on from where f left off.
            with entered(self.mode), Sandbox(forward.values), _needing_rules(NoRule):
                return [*_arrays(transpose(list(map(_on_host, cotangents))))]

        return _arrays(results), pullback

    def backward(self, function: Flat, count: int, checked: Sequence[int]) -> Flat:
        both = self._both(function, count, checked)

        def gradients(values: Sequence[Any]) -> list[Any]:
            return both(values)[len(values) - count :]

        self._compiled[gradients] = gradients  # `both` is compiled already
        return gradients

    def push_forward(
        self, function: Flat, arrays: Sequence[Array], tangents: dict[int, Array]
    ) -> Pushed:
        count, positions = len(arrays), list(tangents)

        def pushed(values: Sequence[Any]) -> list[Any]:
            given = dict(zip(positions, values[count:]))
            directions = [given.get(position) for position in range(count)]
            outputs, found = jvp(function, [list(values[:count])], [directions])
            return [*outputs, *map(filled, found, outputs)]

        with _needing_rules(GradientError):
            pushed = self._pushes.setdefault((function, *positions), pushed)
            found = self.evaluate(pushed, [*arrays, *tangents.values()])
        return found[: len(found) // 2], found[len(found) // 2 :]

    def tensors(self, arrays: Sequence[Array]) -> list[Tensor]:
        return [self._tensor(position, array) for position, array in enumerate(arrays)]

    def _tensor(self, position: int, array: Array) -> Tensor:
        if self.layout:
            return _on_host(copy_like(array, array, self.layout))
        if array.size < _WORTH_PLACING:
            return _on_host(array)
        # A step changes one input, so the others need not go to the device again.
        if position not in self._placed or self._placed[position][0] is not array:
            self._placed[position] = array, to_tensor(array)
        return self._placed[position][1]

    def _staged(self, function: Flat) -> Flat:
        if not self.mode.traced:
            return function
        if function not in self._compiled:
            graph = Function(function, None, (), freeze=True)
            self._compiled[function] = lambda xs: (function if self.overrides else graph)(xs)
        return self._compiled[function]

    def _both(self, function: Flat, count: int, checked: Sequence[int]) -> Flat:
        """From the inputs and the cotangents to the outputs and the gradients."""

        def both(values: Sequence[Any]) -> list[Any]:
            outputs, transpose = record(function, values[:count], checked)
            return [*outputs, *transpose(values[count:])]

        key = (function, *checked)
        if key not in self._pullbacks:
            staged = self._pullbacks[key] = self._staged(both)
            self._compiled[staged] = staged
        return self._pullbacks[key]


@contextlib.contextmanager
def _needing_rules(kind: type[GradientError]) -> Iterator[None]:
    try:
        yield
    except kind as error:
        raise MissingRule(f"GradientError: {error}") from error


def record(
    function: Flat, values: Sequence[Tensor], checked: Sequence[int]
) -> tuple[list[Tensor], Flat]:
    """Runs `function` under a tape. Gives its outputs, and the pullback to the checked values."""
    values = [identity(value) for value in values]
    sources = [values[position] for position in checked]
    with GradientTape(persistent=True) as tape:
        tape.watch(sources)
        outputs = function(values)
    return outputs, lambda seeds: tape.gradient(outputs, sources, list(seeds), "zeros")


class NativeCall(Call):
    """A call whose inputs also include the float variables that f reads."""

    engine: NativeEngine
    surrogates: Sequence[Sequence[Array]] = ()  # the results of each call of a surrogate

    def session(self, budget: Budget) -> contextlib.AbstractContextManager[Any]:
        """Runs f as it was given, to see which variables and surrogates it uses."""
        budget.spend()
        given = self._given()
        with listing_constant_rows() as tables:
            first, sandbox, spy = self._spied_on(given)
        known = {leaf for leaf in self.leaves if isinstance(leaf, Variable)} | spy.declared
        captured = [each for each in sandbox.reads if each.spec.inexact and each not in known]
        for number, variable in enumerate(captured):
            self.add(f"captured variable {number}", variable)
        movable = [each for each in captured if is_inexact(each.dtype)]
        inputs = dict(zip(self.values, [*given, *movable], strict=True))
        for table, row in tables:
            sources = spy.sources(table)
            for place, leaf in inputs.items():
                if leaf in sources:
                    self.fixed_rows.setdefault(place, set()).add(row)
        calls = [(custom(op, attrs), results) for op, _, attrs, results in spy.calls]
        # Only a user's kernel can tell one layout from another.
        self.engine.has_layouts = any(op.name == "custom_op" for op, *_ in spy.calls)
        self.surrogates = [_arrays(results) for each, results in calls if each.surrogate]
        for name in (each.name for each, _ in calls if each.surrogate):
            self.notes.append(f"`{name}` is a surrogate: no gradient through it was checked")
        if self.engine.mode.traced:
            # A trace would freeze Python's own random numbers, and hide the calls of a surrogate.
            budget.spend()
            if self.surrogates or not all(map(unchanged, first, self._spied_on(given)[0])):
                self.engine.mode = self.engine.eager_mode
                self.notes.append(f"the check ran in {self.engine.mode}")
        return super().session(budget)

    def has_unchecked_ops(self, argnums: Any) -> bool:
        return bool(self.surrogates)  # those before a surrogate

    def look_inside(self, arrays: Sequence[Array], budget: Budget) -> Precision | None:
        budget.spend()
        with entered(self.engine.mode), eagerly(True), Sandbox():
            values = self.engine.tensors(arrays)
            with _Precisions({x: coarsest([a]) for x, a in zip(values, arrays)}) as layer:
                return passed_on(map(layer.known.get, self(values)), np.dtype(float))

    def uses(self, arrays: Sequence[Array], checked: Sequence[int]) -> Iterator[Use]:
        self.surrogates = []  # from here on, gradients flow as they really do
        mode = self.engine.eager_mode
        with entered(mode), Sandbox():
            values = [identity(each) for each in self.engine.tensors(arrays)]
            with GradientTape() as tape, Spy(unrolls=True) as spy:
                tape.watch([values[position] for position in checked])
                try:
                    outputs = self(values)
                except Error:  # f cannot be differentiated at all, and its finding says why
                    return
                operands = [x for _, inputs, _, _ in spy.calls for x in inputs]
                followed = set(filter(tape.is_recording, operands))
            results = [each[-1] for each in spy.calls]
            try:
                reached = tape.gradient([outputs, spy.steps], results)
            except Exception:  # a backward is broken, and any of them may be the one
                reached = results
        for (op, inputs, attrs, _), cotangents in zip(spy.calls, reached):
            own = custom(op, attrs)
            # One from a file is no function, so it cannot be checked by itself.
            if own.surrogate or not callable(own) or all(g is None for g in cotangents):
                continue
            if op.name == "custom_op":
                args, kwargs = tuple(inputs), attrs["options"].fill()
            else:
                given = inputs[attrs["results"] :][: attrs["arguments"]]
                args, kwargs = attrs["backward"].arguments.fill(given), attrs["backward"].kwargs
            leaves = enumerate(structure.leaves(args))
            wanted = [place for place, x in leaves if type(x) is Tensor and x in followed]
            if wanted and any(getattr(own, rule, True) for rule in ("vjp", "backward", "jvp")):
                engine = NativeEngine(mode)
                engine.has_layouts = self.engine.has_layouts
                alone = functools.partial(Call, engine, own, args, kwargs)
                yield Use(own.name, str(own.location) if own.location else None, alone, wanted)

    def run(self, values: Sequence[Any]) -> Any:
        leaves = [self.leaves[place] for place in self.values]
        stand_ins = {leaf: value for leaf, value in zip(leaves, values) if isinstance(leaf, Cell)}
        values = list(map(_as_given, leaves, values))
        if self.engine.overrides:
            with eagerly(True), _StandIns(stand_ins, iter(self.surrogates)), _InDouble():
                return _read(super().run(values))
        if not stand_ins and not self.surrogates:
            return super().run(values)
        # A graph would read the variable in its declared dtype, and not in the stand-in's.
        widened = any(value.dtype != variable.dtype for variable, value in stand_ins.items())
        inlined = eagerly(True) if widened or self.surrogates else contextlib.nullcontext()
        with inlined, _StandIns(stand_ins, iter(self.surrogates)):
            return _read(super().run(values))

    def select(self, result: Any) -> list[Any]:
        return list(map(to_tensor, super().select(result)))

    def _given(self) -> list[Any]:
        with entered(self.engine.mode):
            return [self.engine.constant(self.leaves[place]) for place in self.values]

    def _spied_on(self, values: Sequence[Any]) -> tuple[list[Array], Sandbox, "Spy"]:
        with entered(self.engine.mode), eagerly(True), Sandbox() as sandbox, Spy() as spy:
            args = self.arguments(values)
            return _arrays(self.select(self.f(*args, **self.keywords()))), sandbox, spy


def custom(op: Op, attrs: Attrs) -> Any:
    """The user's `custom_op` or `custom_gradient` behind a node, if there is one."""
    if op.name == "custom_op":
        return attrs["op"]
    return attrs["backward"].function if op.name == "custom_gradient" else None


class Spy(Layer):
    """Lists the calls of custom ops, and the variables that are made along the way."""

    def __init__(self, unrolls: bool = False) -> None:
        self._unrolls = unrolls  # the loops of a loaded graph, or of a mapped fixed point
        self.calls: list[tuple[Op, Tensors, Attrs, Tensors]] = []
        self.declared: set[Cell] = set()
        self.steps: list[Tensor] = []  # one from each fixed point, as its gradient takes them
        self._copied_from: dict[Any, Any] = {}  # for each copy, cast and read of a variable

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        if op in UNROLLED and self._unrolls:
            return tuple(run_under(self, lambda: UNROLLED[op](*inputs, **attrs)))
        outputs = self.parent.execute(op, inputs, attrs)
        if op in (identity, astype_op):
            self._copied_from[outputs[0]] = inputs[0]
        if custom(op, attrs) is not None:
            self.calls.append((op, inputs, attrs, outputs))
        if op is fixed_point_op and any(map(self.is_recording, outputs)):
            self.steps += run_under(self, attrs["step"].replay, outputs + inputs[len(outputs) :])
        return outputs

    def call(self, program: Program, inputs: Tensors) -> Tensors:
        for position, row in padding_rows(program):
            declare_constant_row(inputs[position], row)
        return super().call(program, inputs)

    def read(self, variable: Cell) -> Tensor:
        value = self.parent.read(variable)
        self._copied_from[value] = variable
        return value

    def declare(self, variable: Cell, value: Tensor) -> None:
        self.declared.add(variable)
        self.parent.declare(variable, value)

    def sources(self, x: Any) -> set[Any]:
        """The tensor or the variable, and all of which it is a copy."""
        found = set()
        while x is not None and x not in found:
            found.add(x)
            x = self._copied_from.get(x)
        return found


class _Precisions(Layer):
    """Follows the coarsest precision that each value has passed through since the inputs."""

    def __init__(self, known: Mapping[Tensor, Precision]) -> None:
        self.known: dict[Tensor, Precision | None] = dict(known)

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        outputs = self.parent.execute(op, inputs, attrs)
        self.known.update((y, passed_on(map(self.known.get, inputs), y.dtype)) for y in outputs)
        return outputs


class _InDouble(Layer):
    """Makes f's own casts to a narrow float go to float64."""

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        if op is astype_op and is_inexact(attrs["dtype"]):
            attrs = {"dtype": widest(attrs["dtype"])}
        return self.parent.execute(op, inputs, attrs)


class _StandIns(Layer):
    """Makes variables inputs of f, and the results of surrogates constants.

    With a surrogate held at its value, f has a true gradient again, along all other paths.
    """

    def __init__(self, values: dict[Cell, Tensor], surrogates: Iterator[Sequence[Array]]) -> None:
        self._values, self._surrogates = values, surrogates

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        outputs = self.parent.execute(op, inputs, attrs)
        if not getattr(custom(op, attrs), "surrogate", False):
            return outputs
        held = zip(next(self._surrogates), outputs, strict=True)
        return tuple(self.parent.constant(array.astype(output.dtype)) for array, output in held)

    def read(self, variable: Cell) -> Tensor:
        value = self._values.get(variable)
        return self.parent.read(variable) if value is None else identity(value)

    def write(self, variable: Cell, value: Tensor) -> None:
        self._values.pop(variable, None)
        self.parent.write(variable, value)


def _on_host(array: Array) -> Tensor:
    """A kernel takes a small array from the host faster than it could be placed beforehand."""
    return Tensor(array, make_spec(array.shape, array.dtype))


def _read(result: Any) -> Any:
    return structure.map_leaves(lambda y: y.value if isinstance(y, Variable) else y, result)


def _as_given(leaf: Any, value: Tensor) -> Any:
    if isinstance(leaf, Variable):
        return leaf
    return WeakScalar(value) if type(leaf) in (float, complex) else value


def _arrays(tensors: Sequence[Tensor]) -> list[Array]:
    return [values_of(tensor, "the gradient checker") for tensor in tensors]
