"""Reverse mode: a context layer that records ops on a tape, and the backward pass over that tape.

`Recorder` appends an entry for each op that has a tracked input. `backpropagate` pops the entries,
applies each op's VJP rule, and adds the results to the cotangents of the op's inputs.

The derivatives themselves are all in the table of rules. This file singles out only three ops:
`stop_gradient`, which is not recorded; `call`, through which an op without a rule is
differentiated; and `segment`, which marks where checkpointed values must be recomputed.

`Recorder.execute` and the loop of `backpropagate` run for every op of an eager gradient. They are
unrolled, and avoid calls and allocations, because every call and allocation shows in a small
model's time.
"""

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
from unified_api.core.tensor import Key
from unified_api.errors import GradientError
from unified_api.gradients.analysis.infinities import has_infinity, saved_constant
from unified_api.gradients.analysis.liveness import LiveKeys
from unified_api.gradients.analysis.traits import TRAITS
from unified_api.gradients.cotangents import Cotangents, Masked, accumulate, unbroadcast
from unified_api.gradients.engine.assignments import Differentiator
from unified_api.gradients.engine.dependence import dependent_outputs
from unified_api.gradients.engine.segments import segment_op
from unified_api.gradients.entries import Entry, OptionalKey, without_values
from unified_api.gradients.sparse_cotangents import SparseCotangent, SparseSum
from unified_api.gradients.table import (
    CONTINUED_INPUTS,
    NO_GRADIENT,
    RULES,
    WITH_RESIDUALS,
    no_gradient,
)
from unified_api.ops.markers import stop_gradient_op
from unified_api.ops.partial.deferred import has_unknown_sizes
from unified_api.tracing.builder import subprogram

# The cotangent of each tensor so far, by the tensor's key.
CotangentMap: TypeAlias = dict[OptionalKey, Any]


class Recorder(Differentiator):
    """Records the ops on the tensors that it tracks, and tracks their inexact results.

    A tracked tensor is an ordinary tensor whose key is in a set here. It is not wrapped, since it
    stays in use after the recorder has been left.
    """

    def __init__(self) -> None:
        super().__init__()
        self._entries: list[Entry] = []
        self._tracked: set[OptionalKey] = set()
        self._from_infinities: set[Tensor] = set()  # traced constants that an infinity may reach

    def _track(self, x: Tensor) -> None:
        if x._key is None:
            x._key = Key()
        self._tracked.add(x._key)

    def owns(self, x: Tensor) -> bool:
        """Return whether the tensor is tracked: it is a source, or was computed from a source.

        Args:
            x: Any tensor.
        """
        return x._key in self._tracked

    def is_recording(self, tensor: Tensor) -> bool:
        return self.owns(tensor) or self.parent.is_recording(tensor)

    def apply(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors | None:
        """Run and record an op that has several outputs. `execute` handles all other ops."""
        if op is call_op:
            return None  # so that the ops of its program are recorded one by one
        result_count = None
        if op in WITH_RESIDUALS and not has_unknown_sizes(op, inputs, attrs):
            result_count = len(op.output_specs([x.spec for x in inputs], attrs))
            attrs = WITH_RESIDUALS[op](**attrs)
        outputs = op.apply(*inputs, **attrs)
        # A custom gradient's inputs are not copied: its backward recognizes the original objects,
        # and has made its own copies of their values.
        saved = inputs if op.transparent else tuple(map(with_own_memory, inputs))
        dependent = dependent_outputs(op, attrs, list(map(self.owns, inputs)))
        self._record(op, saved, attrs, outputs, dependent or [y.spec.inexact for y in outputs])
        return outputs[:result_count]

    def _record(
        self, op: Op, inputs: Tensors, attrs: Attrs, outputs: Tensors, dependent: Sequence[bool]
    ) -> None:
        """Track the outputs that are `dependent` on a source, and record the op if any is."""
        for y in itertools.compress(outputs, dependent):
            Recorder._track(self, y)  # not a subclass's method, which would make `y` a source
        if any(dependent):
            location = user_line() if self.locates else None
            self._entries.append((op, inputs, attrs, outputs, location))

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        """Run an op in the context below and return its outputs. Record it if an input is tracked.

        The library calls this for each op inside the `with` block.

        Args:
            op: The op.
            inputs: Its input tensors.
            attrs: Its attributes, by name.
        """
        if op.multiple:
            return super().execute(op, inputs, attrs)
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
            y._key = Key()
        tracked.add(y._key)
        if self.locates:
            self._entries.append(
                (op, tuple(map(with_own_memory, inputs)), attrs, outputs, user_line())
            )
        elif y.spec.large or x.spec.large:  # `x` is the first tracked input
            self._entries.append(self._entry_with_only_residuals(op, inputs, attrs, y))
        else:
            # The user may overwrite borrowed memory before the backward pass, so it is copied. The
            # rule of a linear op reads only its integer inputs.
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

    def _entry_with_only_residuals(self, op: Op, inputs: Tensors, attrs: Attrs, y: Tensor) -> Entry:
        """Return an op's entry for the tape, without the values that its rule will not read."""
        # Plain loops, since comprehensions would double the time that this adds to an op.
        specs = [y.spec]
        wanted = []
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
    op: Op, specs: tuple[TensorSpec, ...], attr_items: Any, wanted: tuple[bool, ...]
) -> Sequence[bool]:
    """Return which values an op's rule reads, as a trace of the rule shows.

    Both `specs` and the result have an entry for the op's output, and then one for each input.
    """
    if op not in RULES:
        return [True] * len(specs)
    if op.linear or op.transparent:
        return [not spec.inexact for spec in specs]

    def apply_rule(g: Tensor, y: Tensor, *inputs: Tensor) -> list[Tensor]:
        for x in (y, *inputs):
            x._key = Key()
        keys = {x._key for x in itertools.compress(inputs, wanted)}
        live = LiveKeys(keys, entries=[], masked_sources=(), rules=RULES)
        pairs = RULES[op].pull_back([g], (y,), inputs, live, dict(attr_items))
        return leaves([cotangent for _, cotangent in pairs])

    cotangent_spec = specs[0]
    try:
        program = subprogram(apply_rule, (cotangent_spec, *specs))
    except GradientError:  # the backward pass raises it again, if it ever reaches this op
        return [True] * len(specs)
    used = {*program.outputs, *(value for node in program.nodes for value in node.inputs)}
    return [value in used for value in program.inputs[1:]]


def descendants(entries: Sequence[Entry], sources: set[OptionalKey]) -> set[OptionalKey]:
    """Return the keys of the sources, and of the inexact tensors that were computed from them."""
    live = set(sources)
    for op, inputs, attrs, outputs, _ in entries:
        for x in inputs:
            if x._key in live:
                if op.multiple:
                    dependent = dependent_outputs(op, attrs, [x._key in live for x in inputs])
                    if dependent:
                        outputs = tuple(itertools.compress(outputs, dependent))
                live.update([y._key for y in outputs if y.spec.inexact and y._key])
                break
    return live


def initial_cotangents(
    targets: Sequence[Tensor], seeds: Cotangents, live: set[OptionalKey]
) -> CotangentMap:
    """Return the cotangents that a backward pass starts from, given a seed for each target."""
    cotangents: CotangentMap = {}
    for y, g in zip(targets, seeds):
        if g is not None and y._key in live:
            cotangents[y._key] = accumulate(cotangents.get(y._key), g)
    return cotangents


def backpropagate(
    entries: list[Entry],
    cotangents: CotangentMap,
    live: set[OptionalKey],
    sources: set[OptionalKey],
    start: int = 0,
    masked_sources: Iterable[OptionalKey] = (),
    losses: Iterable[OptionalKey] = (),
) -> None:
    """Run the backward pass, and leave the cotangents of the sources in `cotangents`.

    Args:
        entries: The tape. Each entry is popped as it is visited, which frees its residuals.
        cotangents: The initial cotangents, which are updated in place. The cotangent of an op's
            output is removed once it has been used, unless that output is a source.
        live: The keys of the tensors that need a cotangent.
        sources: The keys of the tensors whose cotangents the caller wants.
        start: The index of the earliest entry to visit.
        masked_sources: The sources whose cotangents should keep their masks.
        losses: The keys of the scalar targets. Terms that only add up to these need fewer guards.
    """
    live = LiveKeys(live, entries, masked_sources, RULES, start, losses)
    locates = current().locates
    sparse_sums: dict[OptionalKey, SparseSum] = collections.defaultdict(SparseSum)
    get, pop = cotangents.get, cotangents.pop

    def flush_sparse(key: OptionalKey) -> None:
        """Add the sparse cotangents that a tensor has collected to its dense cotangent."""
        cotangents[key] = sparse_sums.pop(key).added_to(get(key))

    def add(x: Tensor, g: Any) -> None:
        """Add a rule's result `g` to the cotangent of the op's input `x`."""
        key = x._key
        if g.spec is not x.spec:  # it is sparse, masked, broadcast or promoted
            if type(g) is SparseCotangent and g.is_worth_collecting:
                if sparse_sums[key].add(g):
                    flush_sparse(key)
                return
            if type(g) is Masked and g.mask.ndim and key not in live.needs_mask:
                g = g.value
            g = g.dense() if type(g) is SparseCotangent else unbroadcast(g, x.spec)
        cotangents[key] = accumulate(cotangents[key], g) if key in cotangents else g

    gs: Any
    takes_shortcuts = not live.infinities and not locates
    token = origin.set(origin.get())  # the loop changes the line that errors blame
    try:
        for _ in range(len(entries) - start):
            op, inputs, attrs, outputs, location = entries.pop()
            if sparse_sums:
                for key in [y._key for y in outputs if y._key in sparse_sums]:
                    flush_sparse(key)
            rule = RULES.get(op)
            if op.multiple:
                if op is segment_op:
                    attrs["segment"].restore(entries, inputs)
                gs = [get(y._key) if y._key in sources else pop(y._key, None) for y in outputs]
                if all(g is None for g in gs):
                    continue
                if op in CONTINUED_INPUTS:
                    continued = CONTINUED_INPUTS[op](**attrs)
                    totals = [
                        pop(x._key, None) if i in continued else None for i, x in enumerate(inputs)
                    ]
                    attrs = {**attrs, "totals": totals}
            else:
                y = outputs[0]
                g = get(y._key) if y._key in sources else pop(y._key, None)
                if g is None:
                    continue
                if takes_shortcuts and rule and rule.shortcut and type(g) is Tensor:
                    # The usual case: `rule.pull_back` and the common path of `add`, inlined.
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
                    g = gs = term = None  # free their memory before the next rule runs
                    continue
                gs = [g]
            if locates and location is not None:
                origin.set(location._replace(backward_of=location.backward_of or op.name))
            if rule is None:  # differentiate the op as a call of its definition
                if live.isdisjoint([x._key for x in inputs]):
                    continue
                attrs = {"program": _definition(op, inputs, attrs)}
                rule = RULES[call_op]
            for x, g in rule.pull_back(gs, outputs, inputs, live, attrs):
                add(x, g)
            g = None  # free its memory before the next rule runs
        for key in list(sparse_sums):
            flush_sparse(key)
    finally:
        origin.reset(token)


def _definition(op: Op, inputs: Tensors, attrs: Attrs) -> Program:
    """Return the definition of an op that has no rule, or raise if the op has no gradient."""
    if op.definition is None or op in NO_GRADIENT:
        raise no_gradient(op.name, NO_GRADIENT.get(op, "none is defined"))
    return _cached_definition(op, tuple(x.spec for x in inputs), tuple(attrs.items()), origin.get())


@functools.lru_cache(maxsize=1024)
def _cached_definition(
    op: Op, specs: Sequence[TensorSpec], attr_items: Any, line: Hashable
) -> Program:
    """Return an op's definition as a program.

    The user's `line` is part of the cache's key, because the backward graph that is cached with the
    program blames its errors on the line where it was first used.
    """
    return definition_of(op, specs, dict(attr_items))
