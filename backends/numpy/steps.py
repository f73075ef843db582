"""The NumPy compiler's form of a program: calls of kernels, and what each does with memory."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from unified_api.backends.numpy.kernels import select, takes_out
from unified_api.core.backend import Kernel
from unified_api.core.program import Node, Program
from unified_api.core.source import Location
from unified_api.core.spec import TensorSpec
from unified_api.ops.manipulation import broadcast_op
from unified_api.tracing import passes

_VIEWS = frozenset({"broadcast_to", "permute_dims", "reshape", "slice", "unstack"})


class Step(NamedTuple):
    """One line of generated code."""

    name: str
    kernel: Kernel
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    multiple: bool
    location: Location | None
    fills: bool = False
    """It takes `out`, and otherwise gives new arrays."""
    views: bool = False
    """Its outputs are meant to share memory with its inputs."""
    keeps: bool = False
    """It runs a user's code, which may hold on to its inputs."""


class StepMaker:
    """Makes the steps of nodes, choosing a kernel once for each signature."""

    def __init__(self, specs: Sequence[TensorSpec]) -> None:
        self._specs = specs
        self._kernels: dict[Hashable, tuple[Kernel, bool]] = {}

    def __call__(self, node: Node) -> Step:
        op, inputs, attrs, outputs, location = node
        specs = [self._specs[value] for value in inputs]
        key = (op, *specs, *attrs.values())
        if key not in self._kernels:
            kernel = select(op, specs, attrs)
            self._kernels[key] = kernel, takes_out(kernel)
        kernel, fills = self._kernels[key]
        keeps = node.observable and op.error is None
        return Step(
            op.name, kernel, inputs, outputs, op.multiple, location, fills, op.name in _VIEWS, keeps
        )


def delay_broadcasts(program: Program) -> Program:
    """Let elementwise ops work on what was broadcast, and broadcast their results if need be.

    The gradient of a sum or a mean starts as one number spread over a whole array.
    """
    specs, nodes = list(program.specs), []
    sources: dict[int, int] = {}
    for node in program.nodes:
        op, inputs, attrs, outputs, location = node
        if op.elementwise and not sources.keys().isdisjoint(inputs):
            inputs = tuple([sources.get(value, value) for value in inputs])
            (spec,), shape = (
                op.output_specs([specs[x] for x in inputs], attrs),
                specs[outputs[0]].shape,
            )
            node = node._replace(inputs=inputs)
            if spec.shape != shape:
                specs.append(spec)
                nodes.append(node._replace(outputs=(len(specs) - 1,)))
                node = Node(broadcast_op, nodes[-1].outputs, {"shape": shape}, outputs, location)
        if node.op is broadcast_op:
            sources[outputs[0]] = node.inputs[0]
        nodes.append(node)
    return (
        passes.lower(replace(program, specs=tuple(specs), nodes=tuple(nodes)))
        if sources
        else program
    )
