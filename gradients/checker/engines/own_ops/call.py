"""A call of a model f in our own ops, whose inputs include the float variables that it reads.

Before the check, f runs once under observation, to find those variables and its custom ops. A
*surrogate* is a custom op whose backward is not meant to be true, so the check holds its results
constant. A *place* is an index among the leaves of a call.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from unified_api.core import Cell, Operand, Tensor, WeakScalar, trees
from unified_api.errors import Error
from unified_api.gradients.checker.engines.call_budget import Budget
from unified_api.gradients.checker.engines.checked_call import CheckedCall, CustomOpCall
from unified_api.gradients.checker.engines.own_ops.engine import OwnOpsEngine, to_arrays
from unified_api.gradients.checker.engines.own_ops.layers import (
    CastWidener,
    ExecutedCustomOp,
    ModelObserver,
    PrecisionTracker,
    Substitutions,
)
from unified_api.gradients.checker.engines.precision import (
    Array,
    Precision,
    coarsest,
    is_checkable_dtype,
    lowest_known,
    unchanged,
)
from unified_api.gradients.tape import GradientTape
from unified_api.ops.markers import identity
from unified_api.ops.tensor.conversion import to_tensor
from unified_api.ops.variable import Variable
from unified_api.tracing.debug.constant_rows import listing_constant_rows
from unified_api.tracing.debug.sandbox import Sandbox
from unified_api.tracing.function.compiled import eagerly
from unified_api.tracing.function.modes import entered


class _ObservedRun(NamedTuple):
    """The checked outputs of one eager run of f, the variables that it read, and its observer."""

    outputs: list[Array]
    variables_read: list[Cell]
    observer: ModelObserver


class OwnOpsCall(CheckedCall):
    """A call of a model in our own ops."""

    engine: OwnOpsEngine
    _surrogate_results: Sequence[Sequence[Array]] = ()  # for each call of a surrogate, in order

    def session(self, budget: Budget) -> contextlib.AbstractContextManager[Any]:
        """Run f on the user's own arguments, to find its variables, padding rows and surrogates."""
        budget.spend()
        with entered(self.engine.mode):
            values = [self.engine.as_constant(self.leaves[place]) for place in self.input_values]
        with listing_constant_rows() as constant_rows:
            first_run = self._observed_run(values)
        observer = first_run.observer
        captured_inputs = self._capture_variables(first_run)
        self._fix_rows(constant_rows, [*values, *captured_inputs], observer)
        # Only a user's kernel can tell one memory layout from another.
        self.engine.has_layouts = any(each.op.name == "custom_op" for each in observer.custom_ops)

        surrogates = [each for each in observer.custom_ops if each.function.surrogate]
        self._surrogate_results = [to_arrays(each.outputs) for each in surrogates]
        for each in surrogates:
            name = each.function.name
            self.notes.append(f"`{name}` is a surrogate: no gradient through it was checked")

        if self.engine.mode.traced:
            # A trace would hide the calls of a surrogate, and freeze Python's own random numbers.
            budget.spend()
            if surrogates or not self._repeats_outputs(first_run, values):
                self.engine.mode = self.engine.eager_mode
                self.notes.append(f"the check ran in {self.engine.mode}")
        return super().session(budget)

    def _observed_run(self, values: Sequence[Any]) -> _ObservedRun:
        """Run f eagerly in a sandbox, and note its outputs, the variables read and its ops."""
        with (
            entered(self.engine.mode),
            eagerly(True),
            Sandbox() as sandbox,
            ModelObserver() as observer,
        ):
            result = self.f(*self.arguments(values), **self.keywords())
            outputs = to_arrays(self.checked_outputs(result))
        return _ObservedRun(outputs, list(sandbox.reads), observer)

    def _repeats_outputs(self, first_run: _ObservedRun, values: Sequence[Any]) -> bool:
        """Run f again, and return whether it gives exactly the same outputs."""
        return all(map(unchanged, first_run.outputs, self._observed_run(values).outputs))

    def _capture_variables(self, run: _ObservedRun) -> list[Cell]:
        """Add the float variables that f closes over as leaves. Return those that become inputs."""
        known = {leaf for leaf in self.leaves if isinstance(leaf, Variable)}
        excluded = known | run.observer.created_variables
        captured = [x for x in run.variables_read if x.spec.inexact and x not in excluded]
        for number, variable in enumerate(captured):
            self.add_leaf(f"captured variable {number}", variable)
        return [variable for variable in captured if is_checkable_dtype(variable.dtype)]

    def _fix_rows(
        self,
        constant_rows: Sequence[tuple[Operand, int]],
        inputs: Sequence[Any],
        observer: ModelObserver,
    ) -> None:
        """Add each `(table, row)` to `fixed_rows`, under the input that the table came from."""
        by_place = dict(zip(self.input_values, inputs, strict=True))
        for table, row in constant_rows:
            sources = observer.copy_sources(table)
            for place, value in by_place.items():
                if value in sources:
                    self.fixed_rows.setdefault(place, set()).add(row)

    def run(self, values: Sequence[Any]) -> Any:
        leaves = [self.leaves[place] for place in self.input_values]
        variables = {leaf: value for leaf, value in zip(leaves, values) if isinstance(leaf, Cell)}
        values = list(map(_in_form_of, leaves, values))
        is_overriding_casts = self.engine.is_overriding_casts
        if not (variables or self._surrogate_results or is_overriding_casts):
            return super().run(values)
        # A `function` inside f must run as Python if its graph would hide a cast or a surrogate,
        # or would read a widened variable in its declared dtype.
        is_widened = any(value.dtype != variable.dtype for variable, value in variables.items())
        with contextlib.ExitStack() as stack:
            if is_overriding_casts or self._surrogate_results or is_widened:
                stack.enter_context(eagerly(True))
            stack.enter_context(Substitutions(variables, iter(self._surrogate_results)))
            if is_overriding_casts:
                stack.enter_context(CastWidener())
            return _with_variables_read(super().run(values))

    def checked_outputs(self, result: Any) -> list[Any]:
        return list(map(to_tensor, super().checked_outputs(result)))

    def has_unchecked_ops(self, argnums: Any) -> bool:
        """Return whether f has a surrogate, whose constant results hide the ops that feed it."""
        return bool(self._surrogate_results)

    def find_inner_precision(self, arrays: Sequence[Array], budget: Budget) -> Precision | None:
        budget.spend()
        with entered(self.engine.mode), eagerly(True), Sandbox():
            values = self.engine.input_tensors(arrays)
            input_precisions = {value: coarsest([array]) for value, array in zip(values, arrays)}
            with PrecisionTracker(input_precisions) as tracker:
                outputs = self(values)
                return lowest_known(map(tracker.precisions.get, outputs))

    def custom_op_calls(
        self, arrays: Sequence[Array], checked: Sequence[int]
    ) -> Iterator[CustomOpCall]:
        self._surrogate_results = []  # from now on, gradients flow through surrogates as usual
        executed, differentiated = self._custom_ops_with_cotangents(arrays, checked)
        for each in executed:
            function = each.function
            # A custom gradient in a loaded graph is not callable, so it cannot be checked alone.
            if function.surrogate or not callable(function):
                continue
            args, kwargs = _user_arguments(each)
            places = [
                place
                for place, leaf in enumerate(trees.leaves(args))
                if type(leaf) is Tensor and leaf in differentiated
            ]
            if not places or not _has_own_rule(function):
                continue
            engine = OwnOpsEngine(self.engine.eager_mode)
            engine.has_layouts = self.engine.has_layouts
            yield CustomOpCall(
                name=function.name,
                location=str(function.location) if function.location else None,
                make_call=functools.partial(CheckedCall, engine, function, args, kwargs),
                differentiated_places=places,
            )

    def _custom_ops_with_cotangents(
        self, arrays: Sequence[Array], checked: Sequence[int]
    ) -> tuple[list[ExecutedCustomOp], set[Tensor]]:
        """Run f and its backward, and return the custom ops that a cotangent reaches.

        The second result has the operands of custom ops that depend on a checked input.
        """
        with entered(self.engine.eager_mode), Sandbox():
            values = [identity(each) for each in self.engine.input_tensors(arrays)]
            with GradientTape() as tape, ModelObserver(unroll=True) as observer:
                tape.watch([values[position] for position in checked])
                try:
                    outputs = self(values)
                except Error:  # f cannot be differentiated at all, and the report says why
                    return [], set()
                operands = [x for each in observer.custom_ops for x in each.inputs]
                differentiated = set(filter(tape.is_recording, operands))
            results = [each.outputs for each in observer.custom_ops]
            try:
                cotangents = tape.gradient([outputs, observer.fixed_point_steps], results)
            except Exception:  # a backward raises, and it could belong to any custom op
                return observer.custom_ops, differentiated
        reached = [
            each
            for each, own_cotangents in zip(observer.custom_ops, cotangents)
            if any(cotangent is not None for cotangent in own_cotangents)
        ]
        return reached, differentiated


def _user_arguments(executed: ExecutedCustomOp) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the `args` and `kwargs` with which the model called a custom op."""
    attrs = executed.attrs
    if executed.op.name == "custom_op":
        return tuple(executed.inputs), attrs["options"].fill()
    # The inputs of a `custom_gradient` op begin with the function's results, then its arguments.
    start = attrs["results"]
    tensors = executed.inputs[start : start + attrs["arguments"]]
    backward = attrs["backward"]
    return backward.arguments.fill(tensors), backward.kwargs


def _has_own_rule(function: Any) -> bool:
    """Return whether a custom op has a derivative rule to check.

    A `custom_gradient` function lacks these attributes, and always has a rule.
    """
    return any(getattr(function, rule, True) for rule in ("vjp", "backward", "jvp"))


def _in_form_of(leaf: Any, value: Tensor) -> Any:
    """Return what f receives for an input that the user gave as `leaf`, and that is now `value`."""
    if isinstance(leaf, Variable):  # `Substitutions` makes it read as the value
        return leaf
    if type(leaf) in (float, complex):  # so that it promotes as a Python number does
        return WeakScalar(value)
    return value


def _with_variables_read(result: Any) -> Any:
    """Replace each variable in a result by its value, while the substitutions still apply."""
    return trees.map_leaves(lambda y: y.value if isinstance(y, Variable) else y, result)
