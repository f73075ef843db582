"""Control flow where the examples of a `vmap` disagree on the predicate.

A branch runs for all examples if any takes it. The others compute on the values of one that does,
so they meet no error, NaN or endless loop that it does not, and their results are then dropped.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, final

from unified_api.core import Attrs, Cell, Layer, Op, Program, Tensor, Tensors
from unified_api.core.context import run_under
from unified_api.core.layer import Owned
from unified_api.core.program import has_effects, single_node
from unified_api.core.types import R
from unified_api.ops.creation import zeros_like
from unified_api.ops.elementwise import where
from unified_api.tracing.builder import subprogram
from unified_api.tracing.nested.control_ops import cond_op

# These two look across examples, so they mean something only to `vmap`, which consumes them.
any_example_op = Op("any_example", lambda holds: holds, transparent=True)
# `x` for the examples that are active, and for the others the `x` of the first of those.
stand_in_op = Op("stand_in", lambda x, active: x, elementwise=True, transparent=True)


def is_mapped(x: Tensor) -> bool:
    return type(x._data) is Owned


def among(active: Tensor, function: Callable[..., R], *args: Any) -> R:
    """`function(*args)` for the active examples, of which there must be one."""
    with _Among(active):
        return function(*args)


def advance(
    step: Callable[[Sequence[Tensor]], Sequence[Tensor]], going: Tensor, carry: Sequence[Tensor]
) -> list[Tensor]:
    """One step of a loop, for the examples that are still in it: the next `going` and carry."""
    pairs = zip(among(going, step, carry), (going, *carry), strict=True)
    return [old if new is old else where(going, new, old) for new, old in pairs]


@final
class _Among(Layer):
    def __init__(self, active: Tensor) -> None:
        self._active = active
        self._made: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._stand_ins: dict[Tensor, Tensor] = {}

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        inputs = tuple(map(self._inside, inputs))
        if not has_effects(op, attrs):
            return self._note(self.parent.execute(op, inputs, attrs))
        acting = single_node(op, [x.spec for x in inputs], attrs)
        branches = {"if_true": acting, "if_false": _idle(acting)}
        return self.parent.execute(cond_op, (self._active, *inputs), branches)

    def call(self, program: Program, inputs: Tensors) -> Tensors:
        if program.without_effects is not program:
            return program.replay(inputs)
        return self._note(self.parent.call(program, tuple(map(self._inside, inputs))))

    def write(self, variable: Cell, value: Tensor) -> None:
        old = self.parent.read(variable)
        self.parent.write(variable, run_under(self.parent, where, self._active, value, old))

    def _inside(self, x: Tensor) -> Tensor:
        if not is_mapped(x) or id(x) in self._made:
            return x
        if x not in self._stand_ins:
            (self._stand_ins[x],) = self.parent.execute(stand_in_op, (x, self._active), {})
        return self._stand_ins[x]

    def _note(self, outputs: Tensors) -> Tensors:
        self._made.update({id(y): y for y in outputs})
        return outputs


def _idle(program: Program) -> Program:
    """One of the same type that gives zeros."""
    likes = [Tensor(None, spec) for spec in program.output_specs]
    return subprogram(lambda *_: list(map(zeros_like, likes)), program.input_specs)
