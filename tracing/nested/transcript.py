"""`Transcript`, which writes down the ops of some code as a program while that code really runs.

A trace would hide the values from the code. A transcript does not, so eager code can still branch
on them. `fixed_point` takes a transcript of its last step, and an eager `remat` of its function.
"""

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
    """A context layer that passes each op on, and records it as a node.

    It knows a tensor by its `Key`, an identity that holds no data. So it keeps alive only the
    tensors that came from outside, which are the inputs of the program.

    Args:
        first: Tensors that are to be the program's first inputs, whether or not they are used.

    Attributes:
        outside: The tensors from outside in order of first use, each under its value's number.
        keys: The key of each value of the program.
    """

    def __init__(self, first: Sequence[Tensor] = ()) -> None:
        self.outside: dict[int, Tensor] = {}
        self.keys: list[Key] = []
        self._specs: list[TensorSpec] = []
        self._values: dict[Key, int] = {}
        self._nodes: list[Node] = []
        for x in first:
            self._value_of(x)

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        outputs = self.parent.execute(op, inputs, attrs)
        return self._record(op, inputs, attrs, outputs)

    def call(self, program: Program, inputs: Tensors) -> Tensors:
        if self.tracing:
            return program.replay(inputs)
        outputs = run_under(self.parent, self.parent.call, program, inputs)
        return self._record(call_op, inputs, {"program": program}, outputs)

    def program(self, results: Sequence[Tensor]) -> Program:
        """Return the program that computes `results` from `outside`, without repeating effects."""
        outputs = tuple(map(self._value_of, results))
        return Program(
            specs=tuple(self._specs),
            inputs=tuple(self.outside),
            constants={},
            nodes=tuple(self._nodes),
            outputs=outputs,
        )

    def _record(self, op: Op, inputs: Tensors, attrs: Attrs, outputs: Tensors) -> Tensors:
        """Append a node for an op that has run, unless it has no outputs, and return `outputs`."""
        if outputs:
            sources = tuple(map(self._value_of, inputs))
            targets = tuple(map(self._new_value, outputs))
            location = user_line() if self.locates else None
            self._nodes.append(Node(op, sources, without_effects(attrs), targets, location))
        return outputs

    def _value_of(self, x: Tensor) -> int:
        """Return the number of a tensor's value. An unknown tensor becomes a new input."""
        if x._key not in self._values:
            value = self._new_value(x)
            self.outside[value] = with_own_memory(x)
        return self._values[x._key]  # type: ignore[index]

    def _new_value(self, x: Tensor) -> int:
        """Give `x` the next value number in the program, and return that number."""
        if x._key is None:
            x._key = Key()
        value = len(self.keys)
        self._values[x._key] = value
        self.keys.append(x._key)
        self._specs.append(x.spec)
        return value
