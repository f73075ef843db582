"""The one way in which a program is differentiated: for calls, branches, loops and composites."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, final

from unified_api.core import Program, Tensor, Tensors, current
from unified_api.core.static import Template, split
from unified_api.gradients.cotangents import Cotangents
from unified_api.gradients.reverse import Recorder, backpropagate, seeded
from unified_api.gradients.table import held_warnings, warn_of_cut
from unified_api.tracing.builder import Builder, Value, simplify
from unified_api.tracing.graph import Graph, trace


def linearize(program: Program, wanted: Sequence[bool]) -> "Linearization":
    """The linearization of a settled program in the wanted inputs, which is made once."""
    return program.derive((Linearization, *wanted), lambda: Linearization(program, wanted))


class _Backward(NamedTuple):
    graph: Graph
    again: Program  # gives what the graph captures from the forward
    warnings: list[str]


@final
class Linearization:
    """A program replayed under a recorder, and the backward graphs traced from that record.

    There is a backward graph for each form that the cotangents come in: absent, plain or masked.
    Those of nested programs are cached in the same way, so depth does not multiply the work.
    """

    def __init__(self, program: Program, wanted: Sequence[bool]) -> None:
        self._wanted, self._backwards = tuple(wanted), dict[Hashable, _Backward]()
        with Builder("forward") as self._builder, Recorder() as self._recorder:
            self._inputs = list(map(self._builder._input, program.input_specs))
            for x, want in zip(self._inputs, wanted):
                if want:
                    self._recorder._follow(x)
            self._outputs = list(program.replay(self._inputs))
        self._record, self._count = self._builder._program(()), len(self._outputs)
        self._builder._close()

    @cached_property
    def forward(self) -> Program:
        """The program, with the values that its backward needs as further outputs."""
        outputs = self._outputs[: self._count]
        try:
            usual = [y if self._recorder.owns(y) else None for y in outputs]
            needed = self._backward(usual, None).graph._captures
        except Exception:  # the backward pass raises it again, if that gradient is ever asked for
            needed = ()
        known = {*self._inputs, *outputs}
        self._outputs = outputs + [x for x in self._ours(needed) if x not in known]
        forward = self._giving(self._outputs)
        forward.derive((Linearization, *self._wanted), lambda: self)
        return forward

    @cached_property
    def depends(self) -> list[bool]:
        """Which outputs of `forward` depend on the wanted inputs."""
        return [self._recorder.owns(y) for y in self._outputs[: len(self.forward.outputs)]]

    def forms(self, gs: Cotangents) -> Cotangents:
        """What `pull_back` would give, with specs in place of tensors."""
        graph = self._backward(gs, None).graph
        forms: Cotangents = graph._results.fill(graph.outputs)
        return forms

    def pull_back(
        self, gs: Cotangents, xs: Sequence[Tensor], ys: Tensors = (), of: range | None = None
    ) -> Cotangents:
        """The cotangent of each input, or of the outputs that `of` picks, given those of outputs.

        What the backward needs is taken from the outputs `ys`, or else computed again from `xs`.
        """
        graph, again, warnings = self._backward(gs, of)
        for message in warnings:
            warn_of_cut(message)
        values = dict(zip([*self._outputs[: len(ys)], *self._inputs], [*ys, *xs], strict=True))
        needed = self._ours(graph._captures)
        if any(x not in values for x in needed):
            values = dict(zip(needed, current().call(again, tuple(xs)))) | values
        captures = [values.get(x, x) for x in graph._captures]
        found: Cotangents = graph._run(split(gs, Tensor).taken, captures)
        return found

    def _backward(self, gs: Cotangents, of: range | None) -> _Backward:
        template, tensors = split({i: g for i, g in enumerate(gs) if g is not None}, Tensor)
        specs = [x.spec for x in tensors]
        if (key := (template, of, *specs)) not in self._backwards:
            token = held_warnings.set(warnings := list[str]())
            try:
                graph = trace(lambda *gs: self._propagate(template, gs, of), specs, "backward")
            finally:
                held_warnings.reset(token)
            again = self._giving(self._ours(graph._captures)).without_effects
            self._backwards[key] = _Backward(graph, again, warnings[:1])
        return self._backwards[key]

    def _propagate(self, template: Template, leaves: Tensors, of: range | None) -> Cotangents:
        sources = self._inputs if of is None else [self._outputs[i] for i in of]
        live = self._recorder._tracked
        seeds = template.fill(leaves)
        cotangents = seeded([self._outputs[i] for i in seeds], list(seeds.values()), live)
        backpropagate(list(self._recorder._entries), cotangents, live, {x._key for x in sources})
        return [cotangents.get(x._key) for x in sources]

    def _ours(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Those that the forward made. A user's own backward may capture others."""
        return [x for x in tensors if type(x._data) is Value and x._data.trace is self._builder]

    def _giving(self, tensors: Sequence[Tensor]) -> Program:
        return simplify(replace(self._record, outputs=tuple(x._data.index for x in tensors)))
