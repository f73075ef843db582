"""`Splicer`, with which a pass replaces single nodes of a program and keeps all other nodes.

Replaying a program under a `Rewriter` would trace every node again, users' custom gradients too.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import final

from unified_api.core import Node, Program, Tensor, current
from unified_api.tracing.builder import subprogram


@final
class Splicer:
    """Copies a program node by node, with the ops of a traced function in place of some nodes."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._specs = list(program.specs)
        self._constants = dict(program.constants)
        self._nodes: list[Node] = []

    def keep(self, node: Node) -> None:
        self._nodes.append(node)

    def replace(self, node: Node, values: Sequence[int], function: Callable[..., Tensor]) -> None:
        """Compute a node's one output as `function` of the program's `values`.

        The function's result must be the output of one of its ops, or a constant.
        """
        constants = self._program.constants
        unknown = [x for x in values if x not in constants]

        def run(*inputs: Tensor) -> list[Tensor]:
            given = dict(zip(unknown, inputs))
            tensors = [given[x] if x in given else current().constant(constants[x]) for x in values]
            return [function(*tensors)]

        part = subprogram(run, [self._specs[x] for x in unknown])
        first_new = len(self._specs)
        self._specs += part.specs
        numbers = {x: first_new + x for x in range(len(part.specs))}
        numbers.update(zip(part.inputs, unknown))
        numbers.update(zip(part.outputs, node.outputs))
        self._constants.update({numbers[x]: array for x, array in part.constants.items()})
        for op, inputs, attrs, outputs, _ in part.nodes:
            inputs, outputs = (tuple([numbers[x] for x in each]) for each in (inputs, outputs))
            self._nodes.append(Node(op, inputs, attrs, outputs, node.location))

    def program(self) -> Program:
        return replace(
            self._program,
            specs=tuple(self._specs),
            constants=MappingProxyType(self._constants),
            nodes=tuple(self._nodes),
        )
