"""A traced function under an immediate tape: one compiled forward and one compiled backward."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import final

from unified_api.core.context import Tensors
from unified_api.core.op import Op
from unified_api.core.program import Program
from unified_api.core.tensor import Tensor
from unified_api.core.trees import flatten
from unified_api.gradients import tape
from unified_api.gradients.backward import define_joint
from unified_api.gradients.cotangents import Cotangent
from unified_api.tracing.builder import Value, nested_context, trace
from unified_api.tracing.graph import Graph

# Only ever an entry on a tape, for a call of `Split.forward`.
call_op = Op("call", lambda *_, split: split.forward.output_specs, multiple=True)


@final
class Split:
    """A program that also gives the residuals that its backward needs, and those backwards.

    `depends` says which outputs of `forward` depend on the wanted inputs.
    """

    def __init__(self, program: Program, wanted: Sequence[bool]) -> None:
        self._backwards: dict[Hashable, Graph] = {}
        self._context = nested_context("forward")
        with self._context, tape.GradientTape(persistent=True) as self._tape:
            self._inputs = [self._context.add_parameter(spec) for spec in program.input_specs]
            self._tape.watch([x for x, want in zip(self._inputs, wanted) if want])
            self._outputs = list(program.replay(self._inputs))
        try:
            usual = [y if self._tape.is_recording(y) else None for y in self._outputs]
            needed = self._backward_graph(usual, wanted)._captures
        except Exception:  # the backward pass raises it again, if that gradient is ever asked for
            needed = ()
        known = {*self._inputs, *self._outputs}
        self._outputs += [x for x in needed if self._owns(x) and x not in known]
        self.depends = [self._tape.is_recording(y) for y in self._outputs]
        self.forward = self._context._finalize(self._outputs)._program

    def _owns(self, x: Tensor) -> bool:
        return isinstance(x._data, Value) and x._data.trace is self._context

    def _backward_graph(self, gs: Sequence[Cotangent | None], wanted: Sequence[bool]) -> Graph:
        given = {index: g for index, g in enumerate(gs) if g is not None}
        leaves, structure = flatten(given)
        key = (structure, *[x.spec for x in leaves], *wanted)

        def backward(*parameters: Tensor) -> dict[int, Cotangent | None]:
            seeds = structure.unflatten(parameters)
            sources = {i: x for i, x in enumerate(self._inputs) if wanted[i]}
            targets = [self._outputs[index] for index in seeds]
            found = self._tape._backward(targets, list(seeds.values()), list(sources.values()))
            return dict(zip(sources, found))

        if key not in self._backwards:
            self._backwards[key] = trace(backward, [x.spec for x in leaves], "backward")
        return self._backwards[key]

    def backward(
        self, gs: Sequence[Cotangent | None], ys: Tensors, xs: Tensors, wanted: Sequence[bool]
    ) -> list[Cotangent | None]:
        graph = self._backward_graph(gs, wanted)
        saved = dict(zip([*self._outputs, *self._inputs], [*ys, *xs]))
        if any(self._owns(x) and x not in saved for x in graph._captures):
            # A higher order can need values that the usual backward does not, so recompute them.
            return tape.pull_back(self.forward.without_effects.replay, xs, wanted, gs)
        gradients = graph._run(flatten(gs)[0], [saved.get(x, x) for x in graph._captures])
        return [gradients.get(index) for index in range(len(xs))]


@define_joint("call", masks=True)
def _call(
    gs: Sequence[Cotangent | None], ys: Tensors, xs: Tensors, wanted: Sequence[bool], split: Split
) -> list[Cotangent | None]:
    return split.backward(gs, ys, xs, wanted)
