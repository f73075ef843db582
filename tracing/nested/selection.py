"""Running a branch or a loop's step for only some of the examples of a `vmap`.

A tensor is *mapped* if it has a value for each example. When a predicate is mapped, the examples
that take a branch are called *active*. The branch runs on the whole batch if any example is active.
An inactive example computes on the values of the first active example, so it can cause no error,
NaN or endless loop of its own. The caller then drops its results.

Code that will not be differentiated can do with less, since a NaN in a result that is dropped does
no harm. `run_masked` protects only the ops that could raise or hang.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, final

from unified_api.core import Attrs, Cell, Layer, Op, Program, Tensor, Tensors
from unified_api.core.context import run_under
from unified_api.core.layer import Owned
from unified_api.core.program import has_effects, single_node
from unified_api.core.types import R
from unified_api.ops.creation import zeros_like
from unified_api.ops.elementwise import where
from unified_api.ops.indexing.declarations import FIRST_INDEX
from unified_api.ops.markers import require_op
from unified_api.tracing.builder import subprogram
from unified_api.tracing.nested.control_ops import cond_op

# `run_for_active` or `run_masked`.
ActiveRunner: TypeAlias = Callable[..., Any]

# Besides the elementwise, linear and bilinear ops, these ops give a result for any values.
_HARMLESS_OPS = frozenset(
    {"all", "any", "argmax", "argmin", "max", "min", "prod", "softmax", "log_softmax"}
    | {"det", "solve", "solve_triangular", "searchsorted", "sort"}
)

# These two ops look across the examples, so they mean something only to `vmap`, whose rules remove
# them. The first says whether a condition holds for any example.
any_example_op = Op("any_example", lambda holds: holds, transparent=True)
# An active example gets its own `x`, and an inactive one gets the `x` of the first active example.
stand_in_op = Op("stand_in", lambda x, active: x, elementwise=True, transparent=True)


def is_mapped(x: Tensor) -> bool:
    """Return whether `x` has a value for each example of a `vmap`.

    Of the library's transforms, only `vmap` wraps its tensors' data in `Owned`.
    """
    return type(x._data) is Owned


def run_for_active(active: Tensor, function: Callable[..., R], *args: Any) -> R:
    """Return `function(*args)`, which is valid for the active examples only.

    `active` says whether each example is active, and must be true for at least one example.
    """
    with _ActiveExamples(active):
        return function(*args)


def run_masked(active: Tensor, replay: Callable[..., R], *args: Any) -> R:
    """Do as `run_for_active`, for a program that has no effects and will not be differentiated."""
    with _MaskedExamples(active):
        return replay(*args)


def is_harmless(op: Op, attrs: Attrs) -> bool:
    """Return whether an op is sure to end, and not to raise, whatever the values of its inputs."""
    if op.name in ("cond", "scan"):
        programs = [x for x in attrs.values() if type(x) is Program]
        return all(is_harmless(node.op, node.attrs) for x in programs for node in x.nodes)
    if op in FIRST_INDEX:
        return False
    return op.elementwise or op.linear or op.bilinear or op.name in _HARMLESS_OPS


def step_active(
    step: Callable[[Sequence[Tensor]], Sequence[Tensor]],
    going: Tensor,
    carry: Sequence[Tensor],
    run: ActiveRunner = run_for_active,
) -> list[Tensor]:
    """Take one step of a loop for the examples that are still `going`. The others keep their carry.

    Both `step(carry)` and this function return the next `going`, followed by the next carry.
    """
    pairs = zip(run(going, step, carry), (going, *carry), strict=True)
    return [old if new is old else where(going, new, old) for new, old in pairs]


@final
class _ActiveExamples(Layer):
    """Gives inactive examples an active example's values, and skips their effects and writes."""

    def __init__(self, active: Tensor) -> None:
        self._active = active
        # A tensor's *stand-in* has an active example's value in place of each inactive example's.
        # `_made` has the tensors that were computed from stand-ins, by id, and so need no stand-in.
        self._made: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._stand_ins: dict[Tensor, Tensor] = {}

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        inputs = tuple(map(self._stand_in, inputs))
        if not has_effects(op, attrs):
            return self._note_made(self.parent.execute(op, inputs, attrs))
        # `vmap` runs a `cond` with effects for one example at a time, so only active ones act.
        acting = single_node(op, [x.spec for x in inputs], attrs)
        branches = {"if_true": acting, "if_false": _returning_zeros(acting)}
        return self.parent.execute(cond_op, (self._active, *inputs), branches)

    def call(self, program: Program, inputs: Tensors) -> Tensors:
        if program.without_effects is not program:  # `execute` must see each effect
            return program.replay(inputs)
        return self._note_made(self.parent.call(program, tuple(map(self._stand_in, inputs))))

    def write(self, variable: Cell, value: Tensor) -> None:
        old = self.parent.read(variable)
        self.parent.write(variable, run_under(self.parent, where, self._active, value, old))

    def _stand_in(self, x: Tensor) -> Tensor:
        """Return `x` with an active example's value in the place of each inactive example's."""
        if not is_mapped(x) or id(x) in self._made:
            return x
        if x not in self._stand_ins:
            (self._stand_ins[x],) = self.parent.execute(stand_in_op, (x, self._active), {})
        return self._stand_ins[x]

    def _note_made(self, outputs: Tensors) -> Tensors:
        """Record that `outputs` were computed from stand-ins, and return them."""
        self._made.update({id(y): y for y in outputs})
        return outputs


@final
class _MaskedExamples(Layer):
    """Lets inactive examples compute on their own values, but not raise or loop forever."""

    def __init__(self, active: Tensor) -> None:
        self._active = active

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        if is_harmless(op, attrs):
            return self.parent.execute(op, inputs, attrs)
        if op is cond_op:
            return run_under(self.parent, self._masked_cond, inputs, attrs)
        safe_inputs = run_under(self.parent, self._safe_inputs, op, inputs, attrs)
        return self.parent.execute(op, tuple(safe_inputs), attrs)

    def call(self, program: Program, inputs: Tensors) -> Tensors:
        return program.replay(inputs)

    def _masked_cond(self, inputs: Tensors, branches: Attrs) -> Tensors:
        """Run a `cond` in which an inactive example takes neither branch."""
        pred, *operands = inputs

        def where_taken(holds: Tensor, branch: Program) -> Tensors:
            idle = _returning_zeros(branch)
            return cond_op.apply(holds & self._active, *operands, if_true=branch, if_false=idle)

        if_true = where_taken(pred, branches["if_true"])
        if_false = where_taken(~pred, branches["if_false"])
        return tuple(where(pred, a, b) for a, b in zip(if_true, if_false))

    def _safe_inputs(self, op: Op, inputs: Tensors, attrs: Attrs) -> Sequence[Tensor]:
        """Return inputs on which an op cannot fail for an inactive example."""
        active = self._active
        if op is require_op:
            return [ok | ~active if is_mapped(ok) else ok for ok in inputs]
        if op in FIRST_INDEX:
            first = FIRST_INDEX[op]
            indices = [where(active, i, 0) if is_mapped(i) else i for i in inputs[first:]]
            return [*inputs[:first], *indices]
        if op.name in ("while_loop", "rewind"):  # An inactive example takes no step.
            flag = len(attrs["backward"].outputs) if op.name == "rewind" else 0
            return [*inputs[:flag], inputs[flag] & active, *inputs[flag + 1 :]]
        return [stand_in_op(x, active) if is_mapped(x) else x for x in inputs]


def _returning_zeros(program: Program) -> Program:
    """Return a program with the same input and output specs, which only returns zeros."""
    outputs = [Tensor(None, spec) for spec in program.output_specs]
    return subprogram(lambda *_: list(map(zeros_like, outputs)), program.input_specs)
