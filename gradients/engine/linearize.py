"""Reverse mode for the traced programs inside calls, branches, loops and composite ops.

To *linearize* a program is to replay it once under a recorder. Two things are derived from that
tape: a forward program that also returns the residuals, and backward graphs that map the outputs'
cotangents to the inputs'. Both are cached with the program. A nested program has its own cache, so
the work does not multiply with each level of nesting.

*Residuals* are the values of the forward pass that the backward pass reads.
"""

import bisect
import itertools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import final

from unified_api.core import Program, Tensor, current
from unified_api.core.static import split
from unified_api.gradients.analysis.liveness import WITH_MASK, find_needs_mask
from unified_api.gradients.analysis.repeats import RECORDED_PROGRAMS
from unified_api.gradients.cotangents import Cotangent, Cotangents
from unified_api.gradients.engine.reverse import Recorder, backpropagate, initial_cotangents
from unified_api.gradients.entries import OptionalKey
from unified_api.gradients.table import RULES
from unified_api.tracing.builder import Builder, TracedValue, simplify
from unified_api.tracing.graph import Graph
from unified_api.tracing.nested.subgraphs import values_read
from unified_api.tracing.tracing_context import trace


def linearize(program: Program, wanted: Sequence[int]) -> "Linearization":
    """Return the cached linearization of a program with respect to the wanted inputs.

    All of the program's sizes must be known.
    """
    is_wanted = list(map(bool, wanted))
    return program.derive((Linearization, *is_wanted), lambda: Linearization(program, is_wanted))


@final
class Linearization:
    """A program's tape, and the forward program and the backward graphs that are made from it.

    There is one backward graph for each way in which the cotangents are absent, plain or masked. A
    backward graph captures its residuals, as traced tensors of the replay. `pull_back` replaces the
    traced tensors with real tensors.
    """

    def __init__(self, program: Program, wanted: Sequence[bool]) -> None:
        self._wanted = tuple(wanted)
        self._backward_graphs: dict[Hashable, Graph] = {}
        self._needs_mask: dict[Hashable, list[bool]] = {}
        with Builder("forward") as self._builder, Recorder() as self._recorder:
            self._inputs = list(map(self._builder._input, program.input_specs))
            for x, is_wanted in zip(self._inputs, wanted):
                if is_wanted:
                    self._recorder._track(x)
            self._outputs = list(program.replay(self._inputs))  # `forward` appends the residuals
        self._replayed = self._builder._program(())  # every node of the replay, with no outputs
        RECORDED_PROGRAMS[self._builder] = self._replayed
        self._result_count = len(self._outputs)
        self._builder._close()

    @cached_property
    def forward(self) -> Program:
        """The program, with the residuals as further outputs."""
        results = self._outputs[: self._result_count]
        residuals = self._from_replay(self._usual_residuals(results))
        available = {*self._inputs, *results}
        self._outputs = results + [x for x in residuals if x not in available]
        forward = simplify(replace(self._replayed, outputs=_value_numbers(self._outputs)))
        # A tape records a call of `forward`, whose rule must come back to this linearization.
        forward.derive((Linearization, *self._wanted), lambda: self)
        return forward

    @cached_property
    def dependent(self) -> list[bool]:
        """Whether each output of `forward` depends on the wanted inputs."""
        output_count = len(self.forward.outputs)  # first, since `forward` extends `_outputs`
        return [self._recorder.owns(y) for y in self._outputs[:output_count]]

    def outputs_needing_masks(self, wanted: Sequence[int]) -> list[bool]:
        """Return whether a mask on the cotangent of each output could change what is wanted."""
        sources = self._masked_sources(wanted)
        if sources not in self._needs_mask:
            recorder = self._recorder
            keys = find_needs_mask(recorder._entries, recorder._tracked, sources, RULES)
            results = self._outputs[: self._result_count]
            self._needs_mask[sources] = [y._key in keys for y in results]
        return self._needs_mask[sources]

    def cotangent_specs(
        self, gs: Cotangents, wanted: Sequence[int], totals: Cotangents = ()
    ) -> Cotangents:
        """Return what `pull_back` would return, with specs in place of tensors."""
        graph = self._backward_graph(gs, wanted, None, totals)
        specs: Cotangents = graph._results.fill(graph.outputs)
        return specs

    def inputs_read(
        self, gs: Cotangents, wanted: Sequence[int], totals: Cotangents, first_given: int
    ) -> list[bool]:
        """Return whether `pull_back` reads each input, if given the outputs from a position on."""
        graph = self._backward_graph(gs, wanted, None, totals)
        given = set(_value_numbers(self._outputs[first_given : self._result_count]))
        needed = set(_value_numbers(self._from_replay(graph._captures))) - given
        for node in reversed(self._replayed.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update([x for x in node.inputs if x not in given])
        return [value in needed for value in _value_numbers(self._inputs)]

    def pull_back(
        self,
        gs: Cotangents,
        wanted: Sequence[int],
        xs: Sequence[Tensor | None],
        ys: Sequence[Tensor | None] = (),
        source_outputs: range | None = None,
        totals: Cotangents = (),
    ) -> Cotangents:
        """Apply the program's VJP, and return a cotangent or `None` for each input.

        Args:
            gs: The cotangents of the first outputs.
            wanted: For each input, whether it needs a cotangent, or `WITH_MASK`.
            xs: The program's inputs. An input that is not read may be `None`.
            ys: The first outputs of `forward`, as far as they are at hand. A residual that is not
                among these is recomputed from them and `xs`.
            source_outputs: The positions of outputs whose cotangents to return, in place of the
                cotangents of the inputs.
            totals: Cotangents that the first inputs have already, to which the VJP's are added.
        """
        graph = self._backward_graph(gs, wanted, source_outputs, totals)
        pairs = zip([*self._outputs[: len(ys)], *self._inputs], [*ys, *xs], strict=True)
        # A constant output is left out, since it may stand for equal constants elsewhere too.
        values = {traced: x for traced, x in pairs if x is not None and traced._data.known is None}
        missing = [x for x in self._from_replay(graph._captures) if x not in values]
        if missing:
            ends = _value_numbers(values), _value_numbers(missing)
            recompute = self._replayed.derive(ends, lambda: _program_between(self._replayed, *ends))
            values.update(zip(missing, current().call(recompute, tuple(values.values()))))
        captures = [values.get(x, x) for x in graph._captures]
        cotangents: Cotangents = graph._run(split((gs, totals), Tensor).taken, captures)
        return cotangents

    def _masked_sources(self, wanted: Sequence[int]) -> tuple[OptionalKey, ...]:
        return tuple([x._key for x, want in zip(self._inputs, wanted) if want == WITH_MASK])

    def _backward_graph(
        self,
        gs: Cotangents,
        wanted: Sequence[int],
        source_outputs: range | None,
        totals: Cotangents = (),
    ) -> Graph:
        """Return the cached backward graph for such `gs` and `totals`. It takes their tensors."""
        template, tensors = split((_by_position(gs), _by_position(totals)), Tensor)
        specs = [x.spec for x in tensors]
        masked = self._masked_sources(wanted)
        key = (template, source_outputs, masked, *specs)

        def backward(*tensors: Tensor) -> Cotangents:
            seeds, input_seeds = template.fill(tensors)
            return self._backpropagate(seeds, input_seeds, masked, source_outputs)

        if key not in self._backward_graphs:
            graph = trace(backward, specs, "backward")
            self._backward_graphs[key] = _without_unread_captures(graph)
        return self._backward_graphs[key]

    def _backpropagate(
        self,
        seeds: dict[int, Cotangent],
        input_seeds: dict[int, Cotangent],
        masked_sources: Sequence[OptionalKey],
        source_outputs: range | None,
    ) -> Cotangents:
        """Run the backward pass over a copy of the tape.

        `seeds` are keyed by the position of an output, and `input_seeds` by that of an input.
        """
        if source_outputs is None:
            sources = self._inputs
        else:
            sources = [self._outputs[i] for i in source_outputs]
        live = self._recorder._tracked
        targets = [*(self._outputs[i] for i in seeds), *(self._inputs[i] for i in input_seeds)]
        cotangents = initial_cotangents(targets, [*seeds.values(), *input_seeds.values()], live)
        entries = list(self._recorder._entries)
        source_keys = {x._key for x in sources}
        backpropagate(entries, cotangents, live, source_keys, masked_sources=masked_sources)
        return [cotangents.get(x._key) for x in sources]

    def _usual_residuals(self, results: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the tensors that the backward pass reads when every result has a cotangent.

        The last results may be the next values of variables, whose gradient raises. In that case,
        only the longest run of leading results that does not raise is given cotangents.
        """
        # Only the specs of the seeds matter, so each result stands for its own cotangent.
        seeds = [y if self._recorder.owns(y) else None for y in results]

        def fails(count: int) -> bool:
            try:
                self._backward_graph(seeds[:count], (), None)
            except Exception:  # the backward pass raises it again, if it is ever asked for
                return True
            return False

        count = len(seeds)
        if fails(count):
            count = bisect.bisect_left(range(1, count), True, key=fails)  # the most that succeed
        return self._backward_graph(seeds[:count], (), None)._captures

    def _from_replay(self, captures: Sequence[Tensor]) -> list[Tensor]:
        """Return the captures that the replay made. A user's own backward may capture others."""
        return [
            x for x in captures if type(x._data) is TracedValue and x._data.trace is self._builder
        ]


def _by_position(cotangents: Cotangents) -> dict[int, Cotangent]:
    return {i: g for i, g in enumerate(cotangents) if g is not None}


def _without_unread_captures(graph: Graph) -> Graph:
    """Return the graph without the captures that only its removed dead nodes read."""
    program = graph._program
    first = len(graph.parameters)
    end = first + len(graph._captures)
    read = values_read(program)
    is_read = [value in read for value in program.inputs[first:end]]
    if all(is_read):
        return graph
    kept = itertools.compress(program.inputs[first:end], is_read)
    program = replace(program, inputs=(*program.inputs[:first], *kept, *program.inputs[end:]))
    captures = tuple(itertools.compress(graph._captures, is_read))
    return replace(graph, _program=program, _captures=captures)


def _value_numbers(tensors: Iterable[Tensor]) -> tuple[int, ...]:
    """Return the numbers that traced tensors have in their program."""
    return tuple([x._data.index for x in tensors])


def _program_between(program: Program, given: Sequence[int], wanted: Sequence[int]) -> Program:
    """Return the part of a program that computes the `wanted` values from the `given` values.

    The whole program has run already, so the part repeats none of its effects or checks.
    """
    # A given value may also be the output of a node that is kept, so it gets a new number.
    inputs = dict(zip(given, itertools.count(len(program.specs))))
    needed = set(wanted)
    nodes = []
    for node in reversed(program.without_effects.nodes):
        if not needed.isdisjoint(node.outputs):
            node_inputs = tuple([inputs.get(x, x) for x in node.inputs])
            nodes.append(node._replace(inputs=node_inputs))
            needed.update(node_inputs)
    part = Program(
        specs=program.specs + tuple([program.specs[x] for x in given]),
        inputs=tuple(inputs.values()),
        constants=program.constants,
        nodes=tuple(reversed(nodes)),
        outputs=tuple(wanted),
    )
    return simplify(part)
