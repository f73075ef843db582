"""Forward mode: a layer that gives each tensor a tangent, which lives as long as the tensor does.

It has no table of its own for plain ops. An elementwise op's reverse rule is its forward rule too,
a linear op is its own, and any other reverse rule is transposed.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias, final

from unified_api.core import (
    Attrs,
    Op,
    Program,
    Tensor,
    Tensors,
    TensorSpec,
    current,
    dtypes,
    leaves,
    other_threads,
    user_line,
)
from unified_api.core.program import call_op, check_inputs, single_node, without_effects
from unified_api.core.source import origin
from unified_api.core.tensor import Key
from unified_api.errors import GradientError
from unified_api.gradients import cotangents
from unified_api.gradients.analysis.infinities import (
    InfinityEvidence,
    evidence_after,
    has_infinity,
    is_finite_factor,
)
from unified_api.gradients.analysis.traits import TRAITS
from unified_api.gradients.cotangents import Cotangent, Cotangents, Masked, accumulate, unmasked
from unified_api.gradients.engine.assignments import CUT, Differentiator
from unified_api.gradients.engine.reverse import backpropagate
from unified_api.gradients.engine.transposition import transposed
from unified_api.gradients.table import MISSED, RULES, Formula, no_gradient
from unified_api.ops.creation import zeros_like
from unified_api.ops.elementwise import isfinite, isinf, not_equal, where
from unified_api.ops.inference import demand
from unified_api.ops.manipulation import broadcast_to
from unified_api.ops.markers import identity, reassign
from unified_api.ops.partial.deferred import has_unknown_sizes
from unified_api.ops.shapes import shape

# Why a tangent cannot be given. It is reported only if the tangent reaches a result.
Fault: TypeAlias = str


class Tangent(NamedTuple):
    value: Cotangent | None = None
    fault: Fault | None = None
    # If an infinite constant has reached its tensor: the value, were infinities to stand still.
    steady: Cotangent | None = None
    evidence: InfinityEvidence = InfinityEvidence.NONE  # of that infinity

    def value_or_raise(self) -> Cotangent | None:
        if self.fault:
            raise GradientError(self.fault)
        return self.value


NOTHING = Tangent()
Tangents: TypeAlias = Sequence[Tangent]

# `rule(ts, ys, xs, **attrs)`, for the ops whose reverse rule will not do.
PUSHES: dict[Op, Callable[..., Cotangents]] = {}
# `rule(tangents, xs, **attrs)` gives an op's outputs and their tangents from one run of a program.
TOGETHER: dict[Op, Callable[..., tuple[Sequence[Tensor], Tangents]]] = {}
# The formulas of an elementwise op that give a `steady` tangent.
GUARDED: dict[Op, Sequence[Formula | None]] = {}


@final
class Forward(Differentiator):
    """Owns the tensors that have a tangent. Like a tape's, they stay ordinary ones with a key."""

    def __init__(self) -> None:
        super().__init__()
        self._tangents = weakref.WeakKeyDictionary[Key, Tangent]()

    def give(self, x: Tensor, tangent: Tangent) -> None:
        if x.spec.inexact and (tangent.value is not None or tangent.fault):
            x._key = x._key or Key()
            self._tangents[x._key] = tangent

    def tangent(self, x: Tensor) -> Tangent:
        return NOTHING if x._key is None else self._tangents.get(x._key, NOTHING)

    def owns(self, x: Tensor) -> bool:
        return x._key is not None and x._key in self._tangents

    def is_recording(self, tensor: Tensor) -> bool:
        return self.owns(tensor) or self.parent.is_recording(tensor)

    def apply(self, op: Op, inputs: Tensors, attrs: Attrs) -> Sequence[Tensor] | None:
        if op is call_op and self.tracing:
            return None
        given = list(map(self.tangent, inputs))
        if op in TOGETHER and not has_unknown_sizes(op, inputs, attrs):
            outputs, tangents = TOGETHER[op](given, inputs, **attrs)
        else:
            outputs = op.apply(*inputs, **attrs)
            tangents = push(op, given, outputs, inputs, attrs)
        for y, tangent in zip(outputs, tangents):
            self.give(y, tangent)
        return outputs

    def _missed_op(self, inputs: Tensors, outputs: Tensors) -> None:
        if any(map(self.owns, inputs)):
            fault = str(no_gradient("an op", MISSED))
            for y in outputs:
                self.give(y, Tangent(None, fault))

    def __enter__(self) -> Self:
        other_threads.join(self)
        return super().__enter__()

    def _leave(self, interrupted: bool) -> None:
        super()._leave(interrupted)
        other_threads.leave(self)


def worst(faults: Iterable[Fault | None]) -> Fault | None:
    return max(filter(None, faults), default=None)


def push(op: Op, given: Tangents, ys: Tensors, xs: Tensors, attrs: Attrs) -> Tangents:
    """The tangents of the outputs of an op that has run."""
    if not any(y.spec.inexact for y in ys):
        return [NOTHING] * len(ys)
    postponed = current().tracing and has_unknown_sizes(op, xs, attrs)
    if op in TOGETHER and not postponed:
        return TOGETHER[op](given, xs, **without_effects(attrs))[1]
    faults = [CUT] if op is reassign and given[0].value is not None else []
    if op.transparent and op.multiple:  # it takes over the derivative of its first inputs
        given = [NOTHING] * len(ys) + list(given[len(ys) :])
    elif op in RULES and (reaches := RULES[op].reaches) is not None:
        given = [t if any(reaches[i : i + 1]) else NOTHING for i, t in enumerate(given)]
    ts = [t.value for t in given]
    fault = worst([*faults, *(t.fault for t in given)])
    found: Cotangents = [None] * len(ys)
    steady: Cotangents = [None] * len(ys)
    evidence: InfinityEvidence = InfinityEvidence.NONE
    location = user_line() if current().locates else None
    token = origin.set(location and location._replace(backward_of=location.backward_of or op.name))
    try:
        if any(t is not None for t in ts):
            found = (_postponed if postponed else _values)(op, ts, ys, xs, attrs)
            if not postponed:
                evidence = _evidence_among_inputs(op, given, ys, xs)
            if evidence:
                steady = _steady_values(op, given, ys, xs, attrs)
                found = list(map(_steady_where_finite, ys, found, steady))
    except GradientError as error:
        fault = str(error)
    finally:
        origin.reset(token)
    if evidence:
        evidence = evidence_after(op, evidence)
    if not evidence:
        steady = [None] * len(ys)
    return [
        Tangent(t, fault, still, evidence) if y.spec.inexact else NOTHING
        for t, still, y in zip(found, steady, ys)
    ]


def _evidence_among_inputs(op: Op, given: Tangents, ys: Tensors, xs: Tensors) -> InfinityEvidence:
    """Return the strongest evidence that an infinite constant has reached an op's inputs."""
    strongest = InfinityEvidence.NONE
    if op.multiple and not TRAITS[op].keeps_infinity:
        return strongest  # its rule may be a user's or a solver, which must not run twice
    for t, x in zip(given, xs):
        if t.steady is not None:
            strongest = max(strongest, t.evidence)
        elif t.value is None and not x._finite:
            is_infinite = not is_finite_factor(op, x, ys[0]) and has_infinity(x, fetch=True)
            if is_infinite:
                return InfinityEvidence.DIRECT
    return strongest


def _steady_values(op: Op, given: Tangents, ys: Tensors, xs: Tensors, attrs: Attrs) -> Cotangents:
    ts = [t.value if t.steady is None else t.steady for t in given]
    if op in GUARDED:
        return [elementwise(GUARDED[op], ts, ys[0], xs, attrs)]
    if op.bilinear:
        xs = tuple([where(isinf(x), 0, x) for x in xs])
    return _values(op, ts, ys, xs, attrs)


def _steady_where_finite(
    y: Tensor, tangent: Cotangent | None, steady: Cotangent | None
) -> Cotangent | None:
    """An infinite result keeps its infinite slope, but one that has saturated does not move."""
    if tangent is None or steady is None:
        return tangent
    value = where(isfinite(y), unmasked(steady), unmasked(tangent))
    return Masked(value, tangent.mask) if isinstance(tangent, Masked) else value


def _values(op: Op, ts: Cotangents, ys: Tensors, xs: Tensors, attrs: Attrs) -> Cotangents:
    if op in PUSHES:
        return PUSHES[op](ts, ys, xs, **attrs)
    if op.elementwise and op in RULES and RULES[op].formulas:
        return [elementwise(RULES[op].formulas, ts, ys[0], xs, attrs)]
    if op.bilinear:
        return [_bilinear(op, ts, xs, attrs)]
    return _linear(op, ts, xs, attrs) if op.linear else by_transposing(op, ts, ys, xs, attrs)


def elementwise(
    formulas: Sequence[Formula | None], ts: Cotangents, y: Tensor, xs: Tensors, attrs: Attrs
) -> Cotangent | None:
    """Each input's slope is a diagonal matrix, which is its own transpose."""
    total = None
    for t, formula in zip(ts, formulas):
        if t is not None and formula is not None:
            term = formula(unmasked(t), y, *xs, **attrs)
            term = cotangents.keep_mask(t, term) if type(t) is Masked else term
            total = accumulate(total, spread(term, y.spec))
    return total


def spread(tangent: Cotangent, spec: TensorSpec) -> Cotangent:
    """The tangent, broadcast and converted as its tensor was."""
    if isinstance(tangent, Masked):
        return Masked(unmasked(spread(tangent.value, spec)), tangent.mask)
    if tangent.spec is spec:
        return tangent
    return cotangents.fit(broadcast_to(tangent, spec.dims), spec)


def _bilinear(op: Op, ts: Cotangents, xs: Tensors, attrs: Attrs) -> Cotangent:
    terms = [
        cotangents.flagged(op(*xs[:i], unmasked(t), *xs[i + 1 :], **attrs), cotangents.flag_of(t))
        for i, t in enumerate(ts)
        if t is not None
    ]
    return functools.reduce(accumulate, terms)


def _linear(op: Op, ts: Cotangents, xs: Tensors, attrs: Attrs) -> Cotangents:
    def still(x: Tensor) -> Tensor:
        return zeros_like(x) if x.spec.inexact else x  # an index stays as it is

    def run(part: Callable[[Any], Tensor]) -> Tensors:
        return op.apply(*[still(x) if t is None else part(t) for t, x in zip(ts, xs)], **attrs)

    values = run(unmasked)
    given = [t for t, x in zip(ts, xs) if x.spec.inexact]
    if TRAITS[op].moves and (TRAITS[op].pads or cotangents.leave_out(given)):
        return list(map(Masked, values, [not_equal(y, 0) for y in run(cotangents.indicator)]))
    flag = cotangents.either([cotangents.flag_of(t) for t in given if t is not None])
    return values if flag is None else [Masked(value, flag) for value in values]


def by_transposing(
    op: Op, ts: Cotangents, ys: Tensors, xs: Tensors, attrs: Attrs, wrap: Any = lambda rule: rule
) -> Cotangents:
    """The transpose of the op's reverse rule, which `wrap` may add a check to."""
    seeds = {x._key: t for x, t in zip(xs, ts) if t is not None}
    floats = [y for y in ys if y.spec.inexact]
    for y in floats:
        y._key = y._key or Key()

    def pull_back(gs: Sequence[Tensor]) -> Cotangents:
        found = {y._key: g for y, g in zip(floats, gs)}
        backpropagate([(op, xs, attrs, ys, None)], found, set(seeds), set(seeds))
        return list(map(found.get, seeds))

    found = iter(transposed(wrap(pull_back), floats, list(seeds.values())))
    return [next(found) if y.spec.inexact else None for y in ys]


def program_jvp(
    program: Program, xs: Sequence[Tensor], given: Tangents
) -> tuple[Tensors, Tangents]:
    """The outputs of a program and their tangents, op by op."""
    with Forward() as layer:
        inputs = [identity(x) if x.spec.inexact else x for x in xs]
        for x, tangent in zip(inputs, given):
            layer.give(x, tangent)
        outputs = program.replay(inputs)
    return outputs, list(map(layer.tangent, outputs))


def _postponed(op: Op, ts: Cotangents, ys: Tensors, xs: Tensors, attrs: Attrs) -> Cotangents:
    program = single_node(op, [x.spec for x in xs], without_effects(attrs))
    counts = tuple([len(leaves(t)) for t in ts])
    found = iter(deferred_tangent_op.apply(*xs, *leaves(ts), program=program, counts=counts))
    return [Masked(next(found), next(found)) if y.spec.inexact else None for y in ys]


def _infer(*specs: TensorSpec, program: Program, counts: Sequence[int]) -> list[TensorSpec]:
    check_inputs(program, specs[: len(counts)])
    fits = len(specs) == len(counts) + sum(counts) and set(counts) <= {0, 1, 2}
    demand(fits, "its tangents do not fit its inputs")
    floats = [spec for spec in program.output_specs if spec.inexact]
    return [part for spec in floats for part in (spec, spec.with_dtype(dtypes.bool))]


def _expand(*inputs: Tensor, program: Program, counts: Sequence[int]) -> list[Tensor]:
    xs, rest = inputs[: len(counts)], iter(inputs[len(counts) :])
    given = [
        Masked(next(rest), next(rest)) if n == 2 else next(rest) if n else None for n in counts
    ]
    ys, tangents = program_jvp(program, xs, list(map(Tangent, given)))
    parts = []
    for y, t in [(y, t.value_or_raise()) for y, t in zip(ys, tangents) if y.spec.inexact]:
        mask = t.mask if isinstance(t, Masked) else t is not None
        parts += [cotangents.filled(t, y), broadcast_to(mask, shape(y))]
    return parts


# The tangents of a program's inexact outputs and their masks, once the sizes are known. Inputs: the
# program's, and then so many tensors for each: none, a tangent, or a tangent and its mask.
_ATTRS = {"program": Program, "counts": tuple[int, ...]}
deferred_tangent_op = Op(
    "deferred_tangent", _infer, attrs=_ATTRS, definition=_expand, multiple=True, rebuild=_expand
)
