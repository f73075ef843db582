"""`Transcript`: the program of what some code did, taken down while it really runs."""

from collections.abc import Sequence

from unified_api.core import (
    Attrs,
    Layer,
    Node,
    Op,
    Program,
    Tensor,
    Tensors,
    TensorSpec,
    with_own_memory,
)
from unified_api.core.context import run_under
from unified_api.core.program import call_op, without_effects
from unified_api.core.source import user_line
from unified_api.core.tensor import Key


class Transcript(Layer):
    """Knows tensors by their keys, so it keeps alive only those that came from outside.

    The program takes those, in order of first use. It has no effects.
    """

    def __init__(self, first: Sequence[Tensor] = ()) -> None:
        self.outside: dict[int, Tensor] = {}
        self.keys: list[Key] = []  # of each value
        self._specs: list[TensorSpec] = []
        self._values: dict[Key, int] = {}
        self._nodes: list[Node] = []
        for x in first:
            self._value_of(x)

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        return self._note(op, inputs, attrs, self.parent.execute(op, inputs, attrs))

    def call(self, program: Program, inputs: Tensors) -> Tensors:
        if self.tracing:
            return program.replay(inputs)
        outputs = run_under(self.parent, self.parent.call, program, inputs)
        return self._note(call_op, inputs, {"program": program}, outputs)

    def program(self, results: Sequence[Tensor]) -> Program:
        outputs = tuple(map(self._value_of, results))
        return Program(tuple(self._specs), tuple(self.outside), {}, tuple(self._nodes), outputs)

    def _note(self, op: Op, inputs: Tensors, attrs: Attrs, outputs: Tensors) -> Tensors:
        if outputs:
            sources = tuple(map(self._value_of, inputs))
            targets = tuple(map(self._new_value, outputs))
            location = user_line() if self.locates else None
            self._nodes.append(Node(op, sources, without_effects(attrs), targets, location))
        return outputs

    def _value_of(self, x: Tensor) -> int:
        if x._key not in self._values:
            value = self._new_value(x)
            self.outside[value] = with_own_memory(x)
        return self._values[x._key]  # type: ignore[index]

    def _new_value(self, x: Tensor) -> int:
        key = x._key = x._key or Key()
        self._values[key] = len(self.keys)
        self.keys.append(key)
        self._specs.append(x.spec)
        return self._values[key]
