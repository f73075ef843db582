"""The one way in which a program is differentiated: for calls, branches, loops and composites."""

import bisect
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import final

from unified_api.core import Program, Tensor, current
from unified_api.core.static import split
from unified_api.gradients.analysis.liveness import WITH_MASK, Key
from unified_api.gradients.cotangents import Cotangent, Cotangents
from unified_api.gradients.engine.reverse import Recorder, backpropagate, seeded
from unified_api.tracing.builder import Builder, TracedValue, simplify
from unified_api.tracing.graph import Graph
from unified_api.tracing.tracing_context import trace


def linearize(program: Program, wanted: Sequence[int]) -> "Linearization":
    """The linearization of a settled program in the wanted inputs, which is made once."""
    flags = list(map(bool, wanted))
    return program.derive((Linearization, *flags), lambda: Linearization(program, flags))


@final
class Linearization:
    """A program replayed under a recorder, and the backward graphs traced from that record.

    There is a backward graph for each form that the cotangents come in: absent, plain or masked.
    Those of nested programs are cached in the same way, so depth does not multiply the work.
    """

    def __init__(self, program: Program, wanted: Sequence[bool]) -> None:
        self._wanted = tuple(wanted)
        self._backwards: dict[Hashable, Graph] = {}
        with Builder("forward") as self._builder, Recorder() as self._recorder:
            self._inputs = list(map(self._builder._input, program.input_specs))
            for x, want in zip(self._inputs, wanted):
                if want:
                    self._recorder._follow(x)
            self._outputs = list(program.replay(self._inputs))
        self._record = self._builder._program(())
        self._count = len(self._outputs)
        self._builder._close()

    @cached_property
    def forward(self) -> Program:
        """The program, with the values that its backward needs as further outputs."""
        outputs = self._outputs[: self._count]
        needed = self._usually_needed(outputs)
        known = {*self._inputs, *outputs}
        self._outputs = outputs + [x for x in self._ours(needed) if x not in known]
        values = tuple([y._data.index for y in self._outputs])
        forward = simplify(replace(self._record, outputs=values))
        forward.derive((Linearization, *self._wanted), lambda: self)
        return forward

    @cached_property
    def depends(self) -> list[bool]:
        """Which outputs of `forward` depend on the wanted inputs."""
        return [self._recorder.owns(y) for y in self._outputs[: len(self.forward.outputs)]]

    def forms(self, gs: Cotangents, wanted: Sequence[int]) -> Cotangents:
        """What `pull_back` would give, with specs in place of tensors."""
        graph = self._backward(gs, wanted, None)
        forms: Cotangents = graph._results.fill(graph.outputs)
        return forms

    def pull_back(
        self,
        gs: Cotangents,
        wanted: Sequence[int],
        xs: Sequence[Tensor],
        ys: Sequence[Tensor | None] = (),
        of: range | None = None,
    ) -> Cotangents:
        """The cotangent of each input, or of the outputs that `of` picks, given those of outputs.

        What the backward needs is taken from the outputs `ys`, or else computed from them and `xs`.
        """
        graph = self._backward(gs, wanted, of)
        pairs = zip([*self._outputs[: len(ys)], *self._inputs], [*ys, *xs], strict=True)
        values = {ours: x for ours, x in pairs if x is not None}
        if missing := [x for x in self._ours(graph._captures) if x not in values]:
            ends = [tuple([x._data.index for x in each]) for each in (values, missing)]
            again = self._record.derive(tuple(ends), lambda: _between(self._record, *ends))
            values.update(zip(missing, current().call(again, tuple(values.values()))))
        captures = [values.get(x, x) for x in graph._captures]
        found: Cotangents = graph._run(split(gs, Tensor).taken, captures)
        return found

    def _backward(self, gs: Cotangents, wanted: Sequence[int], of: range | None) -> Graph:
        template, tensors = split({i: g for i, g in enumerate(gs) if g is not None}, Tensor)
        specs = [x.spec for x in tensors]
        steep = tuple([x._key for x, want in zip(self._inputs, wanted) if want == WITH_MASK])
        key = (template, of, steep, *specs)
        if key not in self._backwards:
            propagate = lambda *gs: self._propagate(template.fill(gs), steep, of)
            self._backwards[key] = trace(propagate, specs, "backward")
        return self._backwards[key]

    def _propagate(
        self, seeds: dict[int, Cotangent], steep: Sequence[Key], of: range | None
    ) -> Cotangents:
        sources = self._inputs if of is None else [self._outputs[i] for i in of]
        live = self._recorder._tracked
        keys = {x._key for x in sources}
        cotangents = seeded([self._outputs[i] for i in seeds], list(seeds.values()), live)
        backpropagate(list(self._recorder._entries), cotangents, live, keys, steep=steep)
        return [cotangents.get(x._key) for x in sources]

    def _usually_needed(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """What the backward reads, given a cotangent for as many first outputs as can take one.

        The last ones may be the next values of variables, whose gradient raises.
        """
        seeds = [y if self._recorder.owns(y) else None for y in outputs]

        def fails(count: int) -> bool:
            try:
                self._backward(seeds[:count], (), None)
            except Exception:  # the backward pass raises it again, if it is ever asked for
                return True
            return False

        count = len(seeds)
        if fails(count):
            count = bisect.bisect_left(range(1, count), True, key=fails)
        return self._backward(seeds[:count], (), None)._captures

    def _ours(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Those that the forward made. A user's own backward may capture others."""
        return [
            x for x in tensors if type(x._data) is TracedValue and x._data.trace is self._builder
        ]


def _between(program: Program, given: Sequence[int], wanted: Sequence[int]) -> Program:
    """The part of a program that has run which gives some values from others. It checks nothing."""
    inputs = dict(zip(given, itertools.count(len(program.specs))))
    live = set(wanted)
    nodes = []
    for node in reversed(program.without_effects.nodes):
        if not live.isdisjoint(node.outputs):
            nodes.append(node._replace(inputs=tuple([inputs.get(x, x) for x in node.inputs])))
            live.update(nodes[-1].inputs)
    nodes.reverse()
    specs = program.specs + tuple([program.specs[x] for x in given])
    part = Program(specs, tuple(inputs.values()), program.constants, tuple(nodes), tuple(wanted))
    return simplify(part)
