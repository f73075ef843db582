"""Graphs between flat lists of tensors, from which the JAX and PyTorch exports are built.

When the other library differentiates or batches an exported graph, the rule that we give it is
another such graph, derived here with our own transforms. That is how an export keeps our
derivatives, to any order.

A graph's program has *hidden inputs* after its parameters: first the *captures*, which are the
tensors that the traced function closed over, and then the values of the graph's variables.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, TypeAlias, final

from unified_api.core import Program, Tensor, Tensors
from unified_api.core.static import SLOT, split, spread
from unified_api.gradients.cotangents import filled
from unified_api.gradients.engine.forward import Tangent, program_jvp
from unified_api.gradients.engine.linearize import linearize
from unified_api.tracing.batching.vmap import vmap
from unified_api.tracing.builder import specialize
from unified_api.tracing.graph import Graph
from unified_api.tracing.tracing_context import trace

Flags: TypeAlias = tuple[bool, ...]


def run_with_state(
    graph: Graph, program: Program, arguments: Sequence[Tensor], state: Sequence[Tensor]
) -> tuple[Tensors, list[Tensor]]:
    """Run a graph's program as a pure function, and return its results and the next state.

    A state has a value for each of `graph.variables`. The variables themselves are left alone.
    """
    inputs = [*arguments, *graph._captures, *state]
    outputs = specialize(program, [x.spec for x in inputs]).replay(inputs)
    result_count = len(graph.outputs)
    next_state = dict(zip(graph.variables, state))
    next_state.update(zip(graph._writes, outputs[result_count:]))
    return outputs[:result_count], list(next_state.values())


@final
class FlatGraph:
    """A graph from a list of tensors to a list of tensors, all of whose sizes are known.

    Its methods derive other flat graphs, and cache them. In their parameters, `wanted` flags the
    inputs that need a gradient, and `given` flags the values that have a cotangent or a tangent.
    Complex cotangents follow the convention of our engine, which is also JAX's.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        for name in ("with_residuals", "pullback", "pushforward", "batched"):
            setattr(self, name, functools.cache(getattr(self, name)))

    def with_residuals(self, wanted: Flags) -> "FlatGraph":
        """Return this graph with further outputs: the residuals, which its gradient needs."""
        program = linearize(self.graph._program, self._padded(wanted, False)).forward
        results = split([SLOT] * len(program.outputs)).template
        return FlatGraph(dataclasses.replace(self.graph, _program=program, _results=results))

    def pullback(self, wanted: Flags, given: Flags, takes_outputs: bool = False) -> "FlatGraph":
        """Return the VJP, which gives the gradients of the wanted inputs.

        It takes this graph's inputs, then its outputs if `takes_outputs`, then the cotangents.
        """
        graph = self.graph
        all_wanted = self._padded(wanted, False)
        primals = [*graph.inputs, *graph.outputs] if takes_outputs else list(graph.inputs)

        def pull_back(*tensors: Tensor) -> list[Tensor]:
            xs = tensors[: len(wanted)]
            ys = tensors[len(wanted) : len(primals)]
            cotangents = spread(tensors[len(primals) :], given)
            inputs = [*xs, *self._hidden_inputs()]
            if not takes_outputs and graph._program.observable:
                # The caller may run only this VJP, so it must make the graph's run-time checks.
                graph._program.without_effects.replay(inputs)
            linearized = linearize(graph._program, all_wanted)
            gradients = linearized.pull_back(cotangents, all_wanted, inputs, ys)
            return list(map(filled, compress(gradients, wanted), compress(xs, wanted)))

        return trace_flat(pull_back, [*primals, *compress(graph.outputs, given)])

    def pushforward(self, given: Flags) -> "FlatGraph":
        """Return the JVP, from the inputs and their tangents to the inexact outputs' tangents."""
        graph = self.graph

        def push(*tensors: Tensor) -> list[Tensor]:
            inputs = [*tensors[: len(given)], *self._hidden_inputs()]
            tangents = self._padded(spread(tensors[len(given) :], given), None)
            program = graph._program.without_effects
            ys, found = program_jvp(program, inputs, list(map(Tangent, tangents)))
            return [filled(t.value_or_raise(), y) for t, y in zip(found, ys) if y.spec.inexact]

        return trace_flat(push, [*graph.inputs, *compress(graph.inputs, given)])

    def batched(self, axes: tuple[int | None, ...], size: int) -> "FlatGraph":
        """Return this graph mapped over a batch of `size` examples.

        `axes` has the batch axis of each input, or `None` for an input that the examples share.
        The batch axis of every output is 0.
        """
        specs = [
            x if axis is None else x.with_shape((*x.dims[:axis], size, *x.dims[axis:]))
            for x, axis in zip(self.graph.inputs, axes)
        ]
        return trace_flat(vmap(lambda *xs: self.graph._run(xs), axes), specs)

    def _hidden_inputs(self) -> list[Tensor]:
        """Return the captures, and then the variables' present values."""
        return [*self.graph._captures, *(variable.value for variable in self.graph.variables)]

    def _padded(self, entries: Sequence[Any], filler: Any) -> list[Any]:
        """Return the parameters' entries, followed by `filler` for each hidden input."""
        hidden_count = len(self.graph._program.inputs) - len(entries)
        return [*entries, *[filler] * hidden_count]


def trace_flat(function: Callable[..., Sequence[Tensor]], specs: Sequence[Any]) -> FlatGraph:
    """Return the flat graph of a function that takes a tensor of each spec."""
    return FlatGraph(trace(function, specs))
