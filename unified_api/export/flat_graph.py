"""A graph between flat lists of tensors, and the ones that another library's transforms ask for."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, TypeAlias, final

from unified_api.core import Program, Tensor, Tensors
from unified_api.core.static import SLOT, split, spread
from unified_api.gradients.cotangents import filled
from unified_api.gradients.forward import Tangent, pushed
from unified_api.gradients.linearize import linearize
from unified_api.tracing.batching.vmap import vmap
from unified_api.tracing.builder import specialize
from unified_api.tracing.graph import Graph, trace

Mask: TypeAlias = tuple[bool, ...]


def purely(
    graph: Graph, program: Program, arguments: Sequence[Tensor], state: Sequence[Tensor]
) -> tuple[Tensors, list[Tensor]]:
    """The outputs of a graph's program, and the next value of each variable, given its last."""
    inputs = [*arguments, *graph._captures, *state]
    outputs, count = (
        specialize(program, [x.spec for x in inputs]).replay(inputs),
        len(graph.outputs),
    )
    following = dict(zip(graph.variables, state)) | dict(zip(graph._writes, outputs[count:]))
    return outputs[:count], list(following.values())


@final
class FlatGraph:
    """All of its sizes are known. Its complex cotangents are the engine's, as JAX's are."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        for name in ("saving", "pullback", "pushforward", "mapped"):
            setattr(self, name, functools.cache(getattr(self, name)))

    def hidden(self) -> list[Tensor]:
        """The inputs of its program that follow the parameters."""
        return [*self.graph._captures, *(variable.value for variable in self.graph.variables)]

    def saving(self, wanted: Mask) -> "FlatGraph":
        """The same, with the values that its gradient needs as further outputs."""
        program = linearize(self.graph._program, self._padded(wanted, False)).forward
        results = split([SLOT] * len(program.outputs)).template
        return FlatGraph(dataclasses.replace(self.graph, _program=program, _results=results))

    def pullback(self, wanted: Mask, given: Mask, outputs: bool = False) -> "FlatGraph":
        """From the inputs, any `outputs` and the given cotangents to those of the wanted inputs.

        Without the outputs, the graph itself may never run, so its checks are made here.
        """
        graph, flags = self.graph, self._padded(wanted, False)
        known = [*graph.inputs, *(graph.outputs if outputs else ())]

        def pull_back(*tensors: Tensor) -> list[Tensor]:
            xs, ys = tensors[: len(wanted)], tensors[len(wanted) : len(known)]
            gs = spread(tensors[len(known) :], given)
            if not outputs and graph._program.observable:
                graph._program.without_effects.replay([*xs, *self.hidden()])
            found = linearize(graph._program, flags).pull_back(gs, flags, [*xs, *self.hidden()], ys)
            return list(map(filled, compress(found, wanted), compress(xs, wanted)))

        return flat_graph(pull_back, [*known, *compress(graph.outputs, given)])

    def pushforward(self, given: Mask) -> "FlatGraph":
        """From the inputs and the given tangents to those of the inexact outputs."""
        graph = self.graph

        def push(*tensors: Tensor) -> list[Tensor]:
            xs, ts = tensors[: len(given)], spread(tensors[len(given) :], given)
            tangents = list(map(Tangent, self._padded(ts, None)))
            ys, found = pushed(graph._program.without_effects, [*xs, *self.hidden()], tangents)
            return [filled(t.reported(), y) for t, y in zip(found, ys) if y.spec.inexact]

        return flat_graph(push, [*graph.inputs, *compress(graph.inputs, given)])

    def mapped(self, axes: tuple[int | None, ...], size: int) -> "FlatGraph":
        """The same for a batch, which is the first axis of each output."""
        specs = [
            x if axis is None else x.with_shape((*x.dims[:axis], size, *x.dims[axis:]))
            for x, axis in zip(self.graph.inputs, axes)
        ]
        return flat_graph(vmap(lambda *xs: self.graph._run(xs), axes), specs)

    def _padded(self, given: Sequence[Any], filler: Any) -> list[Any]:
        return [*given, *[filler] * (len(self.graph._program.inputs) - len(given))]


def flat_graph(function: Callable[..., Sequence[Tensor]], specs: Sequence[Any]) -> FlatGraph:
    return FlatGraph(trace(function, specs))
