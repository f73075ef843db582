"""Value numbering, which finds the values of different programs that are sure to be equal.

Each value gets a *number* that stands for the expression which computes it. Two values with one
number are equal, even in programs that were traced separately, and that order their inputs
differently or return different results.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, final

import numpy as np

from unified_api.core import Node, Program

# A constant with more elements is known by its identity, since its bytes would be slow to compare.
_SMALL_CONSTANT = 64


class NumberedProgram(NamedTuple):
    """A program with the numbers of its values.

    Attributes:
        program: The program.
        numbers: The number of each value.
        work: For each node, the numbers of its outputs, and one more number for its checks if it
            can raise. A node without effects is redundant once other nodes have done all its work.
        checks: The numbers that stand for the checks of the nodes.
    """

    program: Program
    numbers: dict[int, int]
    work: list[tuple[int, ...]]
    checks: frozenset[int]

    @property
    def outputs(self) -> tuple[int, ...]:
        """The number of each of the program's outputs."""
        return tuple([self.numbers[y] for y in self.program.outputs])


class NumberedLoop(NamedTuple):
    """The body of a `while_loop`, and the numbers of the loop's carries and fixed operands."""

    body: Program
    inputs: Sequence[int]


@final
class ValueNumbering:
    """Hands out numbers. Only the numbers of one instance can be compared."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def number_of(self, *expression: Hashable) -> int:
        """Return the number of an expression, which is new if the expression is."""
        return self._numbers.setdefault(expression, len(self._numbers))

    def number(self, program: Program, inputs: Sequence[int], depth: int = 0) -> NumberedProgram:
        """Number a program whose inputs have these numbers, and which is `depth` loops deep."""
        numbers = dict(zip(program.inputs, inputs, strict=True))
        numbers.update({x: self._of_constant(array) for x, array in program.constants.items()})
        work = []
        checks = set()
        for node in program.nodes:
            outputs, check = self._of_node(node, [numbers[x] for x in node.inputs], depth)
            numbers.update(zip(node.outputs, outputs))
            if check is not None:
                checks.add(check)
                outputs.append(check)
            work.append(tuple(outputs))
        return NumberedProgram(program, numbers, work, frozenset(checks))

    def at_any_step(self, *loops: NumberedLoop) -> list[list[int]]:
        """Return numbers for the inputs of each loop's body that hold at every step.

        Two carries, of the same loop or not, get one number if they start equal and a step keeps
        them equal. All carries that start equal are assumed to stay so, until a step disproves it.
        """
        inputs = [list(loop.inputs) for loop in loops]
        changing = [
            (which, position)
            for which, (body, _) in enumerate(loops)
            for position, y in enumerate(body.outputs)
            if y != body.inputs[position]
        ]
        for which, position in changing:
            inputs[which][position] = self.number_of("first carry", inputs[which][position])
        classes = 0
        while classes < len({inputs[which][position] for which, position in changing}):
            classes = len({inputs[which][position] for which, position in changing})
            outputs = [self.number(loop.body, xs).outputs for loop, xs in zip(loops, inputs)]
            for which, position in changing:
                history = inputs[which][position], outputs[which][position]
                inputs[which][position] = self.number_of("next carry", *history)
        return inputs

    def _of_constant(self, array: np.ndarray) -> int:
        content = array.tobytes() if array.size <= _SMALL_CONSTANT else id(array)
        return self.number_of("constant", array.dtype, array.shape, content)

    def _of_node(self, node: Node, inputs: list[int], depth: int) -> tuple[list[int], int | None]:
        """Return the numbers of a node's outputs, and the number of its checks if it has any."""
        op = node.op
        plain_attrs = frozenset((k, x) for k, x in node.attrs.items() if type(x) is not Program)
        positions = range(len(node.outputs))
        # `context` is what all the outputs depend on, and `details` tells the outputs apart. A
        # branch or a loop is numbered output by output, so that other outputs make no difference.
        context: Hashable
        details: Sequence[Hashable]
        if op.name == "cond":
            branches = [node.attrs["if_true"], node.attrs["if_false"]]
            nested = [self.number(branch, inputs[1:], depth) for branch in branches]
            context = inputs[0]
            details = list(zip(*[branch.outputs for branch in nested]))
        elif op.name in ("scan", "while_loop"):
            carries = node.attrs["carries"]
            fixed_start = carries + node.attrs.get("scanned", 0)
            in_body = [self.number_of("carry", depth, i) for i in range(carries)]
            in_body += [self.number_of("row", depth, x) for x in inputs[carries:fixed_start]]
            body = self.number(node.attrs["body"], [*in_body, *inputs[fixed_start:]], depth + 1)
            nested = [body]
            plain_attrs -= {("scanned", fixed_start - carries)}
            context = (*inputs[:carries], *body.outputs[:carries])
            details = [*positions[:carries], *(("stacked", y) for y in body.outputs[carries:])]
        else:
            nested = [self._with_unknown_inputs(program, depth) for program in node.programs]
            context = (*inputs, *(program.outputs for program in nested))
            details = positions
        number = self.number_of(op, plain_attrs, context)
        outputs = [self.number_of("output", number, detail) for detail in details]
        checks = tuple([program.checks for program in nested])
        can_raise = (op.error or op.host or any(checks)) and not op.effect
        return outputs, self.number_of("checks", number, checks) if can_raise else None

    def _with_unknown_inputs(self, program: Program, depth: int) -> NumberedProgram:
        inputs = [self.number_of("input", depth, i) for i in range(len(program.inputs))]
        return self.number(program, inputs, depth + 1)
