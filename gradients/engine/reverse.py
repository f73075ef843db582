"""Reverse mode: a layer that records ops, and the backward pass over them. It knows no op."""

import collections
import functools
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeAlias

from unified_api.core import (
    Attrs,
    Op,
    Program,
    Tensor,
    Tensors,
    TensorSpec,
    current,
    leaves,
    with_own_memory,
)
from unified_api.core.lowering import definition_of
from unified_api.core.program import call_op
from unified_api.core.source import origin, user_line
from unified_api.core.tensor import Key as NewKey
from unified_api.errors import GradientError
from unified_api.gradients.analysis.infinities import has_infinity, saved_constant
from unified_api.gradients.analysis.liveness import Key, LiveKeys
from unified_api.gradients.analysis.traits import TRAITS
from unified_api.gradients.cotangents import Cotangents, Masked, accumulate, fit
from unified_api.gradients.engine.assignments import Differentiator
from unified_api.gradients.engine.dependence import dependent_outputs
from unified_api.gradients.engine.segments import segment_op
from unified_api.gradients.entries import Entry, without_values
from unified_api.gradients.sparse_cotangents import Part, Parts
from unified_api.gradients.table import KEEPING, NO_GRADIENT, RULES, no_gradient
from unified_api.ops.markers import stop_gradient_op
from unified_api.ops.partial.deferred import has_unknown_sizes
from unified_api.tracing.builder import subprogram

Sums: TypeAlias = dict[Key, Any]  # the cotangent of each tensor, so far


class Recorder(Differentiator):
    """Owns the tensors that it is told to follow, and the inexact ones computed from them.

    They stay ordinary tensors, marked by a key, since they are used on after it has been left.
    """

    def __init__(self) -> None:
        super().__init__()
        self._entries: list[Entry] = []
        self._tracked: set[Key] = set()
        self._from_infinities: set[Tensor] = set()  # traced constants that one may have reached

    def _follow(self, x: Tensor) -> None:
        if x._key is None:
            x._key = NewKey()
        self._tracked.add(x._key)

    def owns(self, x: Tensor) -> bool:
        return x._key in self._tracked

    def is_recording(self, tensor: Tensor) -> bool:
        return self.owns(tensor) or self.parent.is_recording(tensor)

    def apply(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors | None:
        if op is call_op:
            return None
        count = None
        if op in KEEPING and not has_unknown_sizes(op, inputs, attrs):
            count = len(op.output_specs([x.spec for x in inputs], attrs))
            attrs = KEEPING[op](**attrs)
        outputs = op.apply(*inputs, **attrs)
        # A custom gradient's backward knows its inputs by identity, and has its own copies.
        saved = inputs if op.transparent else tuple(map(with_own_memory, inputs))
        follow = dependent_outputs(op, attrs, list(map(self.owns, inputs)))
        self._record(op, saved, attrs, outputs, follow or [y.spec.inexact for y in outputs])
        return outputs[:count]

    def _record(
        self, op: Op, inputs: Tensors, attrs: Attrs, outputs: Tensors, follow: Sequence[bool]
    ) -> None:
        for y in itertools.compress(outputs, follow):
            Recorder._follow(self, y)
        if any(follow):
            location = user_line() if self.locates else None
            self._entries.append((op, inputs, attrs, outputs, location))

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        if op.multiple:
            return super().execute(op, inputs, attrs)
        # The same as `apply`, unrolled for one output: this runs once for every op of a model.
        outputs = self.parent.execute(op, inputs, attrs)
        tracked = self._tracked
        for x in inputs:
            if x._key in tracked:
                break
        else:
            if self.tracing:
                self._note_infinities(op, inputs, attrs, outputs[0])
            return outputs
        y = outputs[0]
        if not y.spec.inexact or op is stop_gradient_op:
            return outputs
        if y._key is None:
            y._key = NewKey()
        tracked.add(y._key)
        if self.locates:
            self._entries.append(
                (op, tuple(map(with_own_memory, inputs)), attrs, outputs, user_line())
            )
        elif y.spec.large or x.spec.large:
            self._entries.append(self._lean_entry(op, inputs, attrs, y))
        else:
            for x in inputs:
                if x._borrowed and not (op.linear and x.spec.inexact):
                    inputs = tuple([with_own_memory(x) if x._borrowed else x for x in inputs])
                    break
            self._entries.append((op, inputs, attrs, outputs, None))
        return outputs

    def _note_infinities(self, op: Op, inputs: Tensors, attrs: Attrs, y: Tensor) -> None:
        """Record a traced op on constants that may pass on an infinity, as `where(m, inf, 0)` can.

        No gradient flows through the entry. It shows the backward pass where guards are needed.
        """
        if not y.spec.inexact or TRAITS[op].saturates or has_infinity(y) is not None:
            return
        if any(x in self._from_infinities or has_infinity(x) for x in inputs):
            self._from_infinities.add(y)
            self._entries.append((op, inputs, attrs, (y,), user_line()))

    def _lean_entry(self, op: Op, inputs: Tensors, attrs: Attrs, y: Tensor) -> Entry:
        """Return an op's entry for the tape, without the values that its rule will not read."""
        # Plain loops, since comprehensions would double the time that this adds to an op.
        specs, wanted = [y.spec], []
        for x in inputs:
            specs.append(x.spec)
            wanted.append(x._key in self._tracked)
        reads_output, *reads = _values_read(op, tuple(specs), tuple(attrs.items()), tuple(wanted))
        saved = []
        for x, is_wanted, is_read in zip(inputs, wanted, reads):
            if not is_wanted and not x._finite:
                saved.append(saved_constant(op, x, y, is_read))
            elif is_read:
                saved.append(with_own_memory(x) if x._borrowed else x)
            else:
                saved.append(without_values(x))
        return op, tuple(saved), attrs, (y if reads_output else without_values(y),), None


@functools.lru_cache(maxsize=4096)
def _values_read(
    op: Op, specs: tuple[TensorSpec, ...], attrs: Any, wanted: tuple[bool, ...]
) -> Sequence[bool]:
    """Return whether an op's rule reads its output, and then each input, as a trace of it shows."""
    if op not in RULES:
        return [True] * len(specs)
    if op.linear or op.transparent:
        return [not spec.inexact for spec in specs]

    def rule(g: Tensor, y: Tensor, *inputs: Tensor) -> list[Tensor]:
        for x in (y, *inputs):
            x._key = NewKey()
        live = LiveKeys({x._key for x in itertools.compress(inputs, wanted)}, [], (), RULES)
        found = RULES[op].pull_back([g], (y,), inputs, live, dict(attrs))
        return leaves([gradient for _, gradient in found])

    try:
        program = subprogram(rule, (specs[0], *specs))
    except GradientError:  # which is for the backward pass to raise, if it ever gets here
        return [True] * len(specs)
    used = {*program.outputs, *(value for node in program.nodes for value in node.inputs)}
    return [value in used for value in program.inputs[1:]]


def descendants(entries: Sequence[Entry], sources: set[Key]) -> set[Key]:
    """The sources, and the inexact tensors that were computed from them."""
    live = set(sources)
    for op, inputs, attrs, outputs, _ in entries:
        for x in inputs:
            if x._key in live:
                if op.multiple:
                    flags = dependent_outputs(op, attrs, [x._key in live for x in inputs])
                    outputs = tuple(itertools.compress(outputs, flags)) if flags else outputs
                live.update([y._key for y in outputs if y.spec.inexact and y._key])
                break
    return live


def seeded(targets: Sequence[Tensor], seeds: Cotangents, live: set[Key]) -> Sums:
    """The cotangents that a backward pass starts from."""
    cotangents: Sums = {}
    for y, g in zip(targets, seeds):
        if g is not None and y._key in live:
            cotangents[y._key] = accumulate(cotangents.get(y._key), g)
    return cotangents


def backpropagate(
    entries: list[Entry],
    cotangents: Sums,
    live: set[Key],
    sources: set[Key],
    start: int = 0,
    steep: Iterable[Key] = (),
    losses: Iterable[Key] = (),
) -> None:
    """Consume `entries[start:]` from the last, leaving the cotangents of `sources` in `cotangents`.

    Only tensors in `live` get one, and of the sources only the `steep` ones keep a mask. Each
    value is released as soon as it has been used. `losses` are the scalars that nothing else uses.
    """
    live = LiveKeys(live, entries, steep, RULES, start, losses)
    locates = current().locates
    waiting: dict[Key, Parts] = collections.defaultdict(Parts)
    get, pop = cotangents.get, cotangents.pop

    def settle(key: Key) -> None:
        cotangents[key] = accumulate(get(key), waiting.pop(key).total())

    def add(x: Tensor, g: Any) -> None:
        """Add what a rule has given to the cotangent of one of the op's inputs."""
        key = x._key
        if g.spec is not x.spec:
            if type(g) is Part and g.waits:
                if waiting[key].add(g):
                    settle(key)
                return
            if type(g) is Masked and g.mask.ndim and key not in live.needs_mask:
                g = g.value
            g = g.dense() if type(g) is Part else fit(g, x.spec)
        cotangents[key] = accumulate(cotangents[key], g) if key in cotangents else g

    gs: Any
    takes_shortcuts = not live.reached and not locates
    token = origin.set(origin.get())
    try:
        for _ in range(len(entries) - start):
            op, inputs, attrs, outputs, location = entries.pop()
            if waiting:
                for key in [y._key for y in outputs if y._key in waiting]:
                    settle(key)
            rule = RULES.get(op)
            if op.multiple:
                if op is segment_op:
                    attrs["segment"].restore(entries, inputs)
                gs = [(get if y._key in sources else pop)(y._key, None) for y in outputs]
                if all(g is None for g in gs):
                    continue
            else:  # the same without the loops and most of the calls, which would slow every op
                y = outputs[0]
                g = get(y._key) if y._key in sources else pop(y._key, None)
                if g is None:
                    continue
                if takes_shortcuts and rule and rule.shortcut and type(g) is Tensor:
                    for index, formula in rule.shortcut:
                        x = inputs[index]
                        if x._key in live:
                            if attrs:
                                term = formula(g, y, *inputs, **attrs)
                            else:
                                term = formula(g, y, *inputs)
                            if term.spec is x.spec and x._key not in cotangents:
                                cotangents[x._key] = term
                            else:
                                add(x, term)
                    g = gs = term = None  # or they would stay alive during the next rule
                    continue
                gs = [g]
            if locates and location is not None:
                origin.set(location._replace(backward_of=location.backward_of or op.name))
            if rule is None:
                if live.isdisjoint([x._key for x in inputs]):
                    continue
                rule, attrs = RULES[call_op], {"program": _definition(op, inputs, attrs)}
            for x, g in rule.pull_back(gs, outputs, inputs, live, attrs):
                add(x, g)
            g = None  # or it would stay alive during the next rule
        for key in list(waiting):
            settle(key)
    finally:
        origin.reset(token)


def _definition(op: Op, inputs: Tensors, attrs: Attrs) -> Program:
    """An op without a rule is differentiated as a call of its definition."""
    if op.definition is None or op in NO_GRADIENT:
        raise no_gradient(op.name, NO_GRADIENT.get(op, "none is defined"))
    return _cached_definition(op, tuple(x.spec for x in inputs), tuple(attrs.items()), origin.get())


@functools.lru_cache(maxsize=1024)
def _cached_definition(op: Op, specs: Sequence[TensorSpec], attrs: Any, line: Hashable) -> Program:
    """There is one for each line, as its backward graph will blame the line of its first use."""
    return definition_of(op, specs, dict(attrs))
