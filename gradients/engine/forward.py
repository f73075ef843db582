"""Forward mode: a context layer that carries a tangent along with each tensor.

Each op maps the tangents of its inputs to those of its outputs by its Jacobian-vector product
(JVP). Few ops have a JVP rule of their own. An elementwise op reuses its VJP formulas, a linear op
is applied to the tangents, a bilinear op follows the product rule, and any other op has its VJP
transposed.

An infinite constant needs more care here than in reverse mode. In `tanh(inf * s)` the tangent of
the product is infinite, and multiplying that by the derivative 0 of `tanh` gives NaN. So a tensor
that an infinite constant has reached carries a second, *guarded* tangent, which treats infinite
values as constants. The guarded tangent is used wherever a result is finite.

`xs` and `ys` are an op's inputs and outputs, and `ts` are the inputs' tangents. Tangents have the
same type as cotangents: a tensor, `None` for zeros, or a `Masked` pair, whose mask says which
entries a selection such as `where` kept. A mask with no axes is called a *flag*.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias, final

from unified_api.core import (
    OPS,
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
from unified_api.core.lowering import Rewriter
from unified_api.core.program import call_op, check_inputs, single_node, without_effects
from unified_api.core.source import origin
from unified_api.core.tensor import Key, key_of
from unified_api.errors import GradientError
from unified_api.gradients.analysis.infinities import (
    InfinityEvidence,
    evidence_after,
    has_infinity,
    is_finite_factor,
)
from unified_api.gradients.analysis.traits import TRAITS
from unified_api.gradients.cotangents import (
    Cotangent,
    Cotangents,
    Masked,
    accumulate,
    filled,
    flag_of,
    flag_of_sum,
    flagged,
    indicator,
    keep_mask,
    need_entrywise_mask,
    unbroadcast,
    unmasked,
)
from unified_api.gradients.engine.assignments import THROUGH_ASSIGNMENT, Differentiator
from unified_api.gradients.engine.reverse import backpropagate
from unified_api.gradients.engine.transposition import LinearMap, apply_transpose
from unified_api.gradients.table import RAN_ELSEWHERE, RULES, Formula, no_gradient
from unified_api.ops.creation import zeros_like
from unified_api.ops.elementwise import isfinite, isinf, logical_or, not_equal, where
from unified_api.ops.inference import demand
from unified_api.ops.manipulation import broadcast_to
from unified_api.ops.markers import identity, reassign
from unified_api.ops.partial.deferred import has_unknown_sizes
from unified_api.ops.shapes import shape
from unified_api.tracing.builder import subprogram


class Tangent(NamedTuple):
    """What forward mode knows about one tensor.

    Attributes:
        value: The tangent, which may be masked. It is `None` if it is known to be 0.
        error: Why the tangent cannot be computed. This is raised only if it reaches a result.
        guarded: The guarded tangent, if an infinite constant has reached the tensor.
        evidence: How strong the reason is to expect an infinity in the tensor.
    """

    value: Cotangent | None = None
    error: str | None = None
    guarded: Cotangent | None = None
    evidence: InfinityEvidence = InfinityEvidence.NONE

    def value_or_raise(self) -> Cotangent | None:
        """Return `value`, or raise `GradientError` if the tangent could not be computed."""
        if self.error:
            raise GradientError(self.error)
        return self.value


NO_TANGENT = Tangent()
Tangents: TypeAlias = Sequence[Tangent]

# For an op whose JVP cannot be derived from its VJP: `rule(ts, ys, xs, **attrs)` returns the
# outputs' tangents, given the inputs' tangents `ts`. These are plain values, and not `Tangent`s.
JVP_RULES: dict[Op, Callable[..., Cotangents]] = {}
# For an op that holds a program: `rule(tangents, xs, **attrs)` returns both the op's outputs and
# their `Tangent`s, so that the program runs only once.
FUSED_JVP_RULES: dict[Op, Callable[..., tuple[Sequence[Tensor], Tangents]]] = {}
# For an elementwise op: the formula for each input that gives the guarded tangent.
GUARDED_JVP_FORMULAS: dict[Op, Sequence[Formula | None]] = {}

_SUBTRACT = OPS["subtract"]


@final
class ForwardMode(Differentiator):
    """Computes the tangents of each op's outputs as the op runs.

    A tensor with a tangent stays an ordinary tensor. The tangent is held weakly under the tensor's
    key, so it is freed when the tensor is.
    """

    def __init__(self) -> None:
        super().__init__()
        self._tangents = weakref.WeakKeyDictionary[Key, Tangent]()

    def set_tangent(self, x: Tensor, tangent: Tangent) -> None:
        """Attach a tangent to `x`, unless `x` is not inexact or the tangent is known to be 0."""
        if x.spec.inexact and (tangent.value is not None or tangent.error):
            self._tangents[key_of(x)] = tangent

    def tangent(self, x: Tensor) -> Tangent:
        return NO_TANGENT if x._key is None else self._tangents.get(x._key, NO_TANGENT)

    def owns(self, x: Tensor) -> bool:
        return x._key is not None and x._key in self._tangents

    def is_recording(self, tensor: Tensor) -> bool:
        return self.owns(tensor) or self.parent.is_recording(tensor)

    def apply(self, op: Op, inputs: Tensors, attrs: Attrs) -> Sequence[Tensor] | None:
        """Run an op whose inputs include one with a tangent, and attach its outputs' tangents."""
        if op is call_op and self.tracing:
            return None  # so that the ops of its program are inlined in the trace
        input_tangents = list(map(self.tangent, inputs))
        if op in FUSED_JVP_RULES and not has_unknown_sizes(op, inputs, attrs):
            outputs, tangents = FUSED_JVP_RULES[op](input_tangents, inputs, **attrs)
        else:
            outputs = op.apply(*inputs, **attrs)
            tangents = op_jvp(op, input_tangents, outputs, inputs, attrs)
        for y, tangent in zip(outputs, tangents):
            self.set_tangent(y, tangent)
        return outputs

    def _missed_op(self, inputs: Tensors, outputs: Tensors) -> None:
        """Note an op that ran in another thread, so that using its outputs' tangents will raise."""
        if any(map(self.owns, inputs)):
            error = str(no_gradient("an op", RAN_ELSEWHERE))
            for y in outputs:
                self.set_tangent(y, Tangent(error=error))

    def __enter__(self) -> Self:
        other_threads.join(self)
        return super().__enter__()

    def _leave(self, interrupted: bool) -> None:
        super()._leave(interrupted)
        other_threads.leave(self)


def program_jvp(
    program: Program, xs: Sequence[Tensor], tangents: Tangents
) -> tuple[Tensors, Tangents]:
    """Run a program op by op in forward mode, and return its outputs and their tangents."""
    with ForwardMode() as forward:
        # The copies have their own keys, since one tensor may be passed with two tangents.
        inputs = [identity(x) if x.spec.inexact else x for x in xs]
        for x, tangent in zip(inputs, tangents):
            forward.set_tangent(x, tangent)
        outputs = program.replay(inputs)
    return outputs, list(map(forward.tangent, outputs))


def op_jvp(op: Op, tangents: Tangents, ys: Tensors, xs: Tensors, attrs: Attrs) -> Tangents:
    """Return the tangents of the outputs `ys` of an op that has run, given those of its inputs."""
    if not any(y.spec.inexact for y in ys):
        return [NO_TANGENT] * len(ys)
    is_deferred = current().tracing and has_unknown_sizes(op, xs, attrs)
    if op in FUSED_JVP_RULES and not is_deferred:
        _, output_tangents = FUSED_JVP_RULES[op](tangents, xs, **without_effects(attrs))
        return output_tangents
    errors = [THROUGH_ASSIGNMENT] if op is reassign and tangents[0].value is not None else []
    tangents = _contributing_tangents(op, tangents, len(ys))
    error = pick_error([*errors, *(t.error for t in tangents)])
    ts = [t.value for t in tangents]
    values: Cotangents = [None] * len(ys)
    guarded: Cotangents = [None] * len(ys)
    evidence: InfinityEvidence = InfinityEvidence.NONE
    location = user_line() if current().locates else None
    if location and not location.backward_of:
        location = location._replace(backward_of=op.name)
    token = origin.set(location)
    try:
        if any(t is not None for t in ts):
            if is_deferred:
                values = _deferred_jvp(op, ts, ys, xs, attrs)
            else:
                values = _plain_jvp(op, ts, ys, xs, attrs)
                evidence = _evidence_among_inputs(op, tangents, ys, xs)
            if evidence:
                guarded = _guarded_jvp(op, tangents, ys, xs, attrs)
                values = list(map(_guarded_where_finite, ys, values, guarded))
    except GradientError as caught:
        error = str(caught)
    finally:
        origin.reset(token)
    if evidence:
        evidence = evidence_after(op, evidence)
    if not evidence:
        guarded = [None] * len(ys)
    return [
        Tangent(value, error, guarded_value, evidence) if y.spec.inexact else NO_TANGENT
        for value, guarded_value, y in zip(values, guarded, ys)
    ]


def pick_error(errors: Iterable[str | None]) -> str | None:
    """Return one of the error messages, or `None` if there are none.

    The choice does not depend on their order, so that the errors of a loop's carries converge.
    """
    return max(filter(None, errors), default=None)


def _contributing_tangents(op: Op, tangents: Tangents, output_count: int) -> Tangents:
    """Return the inputs' tangents, with `NO_TANGENT` for each input that passes no derivative."""
    if op.transparent and op.multiple:
        # An op such as `custom_gradient` returns its first inputs, but replaces their derivative.
        return [NO_TANGENT] * output_count + list(tangents[output_count:])
    reaches = RULES[op].reaches if op in RULES else None
    if reaches is None:
        return tangents
    return [t if i < len(reaches) and reaches[i] else NO_TANGENT for i, t in enumerate(tangents)]


def _evidence_among_inputs(
    op: Op, tangents: Tangents, ys: Tensors, xs: Tensors
) -> InfinityEvidence:
    """Return the strongest evidence that an infinite constant has reached an op's inputs."""
    strongest = InfinityEvidence.NONE
    if op.multiple and not TRAITS[op].keeps_infinity:
        return strongest  # its rule may be a user's or a solver, which must not run twice
    for t, x in zip(tangents, xs):
        if t.guarded is not None:
            strongest = max(strongest, t.evidence)
        elif t.value is None and not x._finite:
            is_infinite = not is_finite_factor(op, x, ys[0]) and has_infinity(x, fetch=True)
            if is_infinite:
                return InfinityEvidence.DIRECT
    return strongest


def _guarded_jvp(op: Op, tangents: Tangents, ys: Tensors, xs: Tensors, attrs: Attrs) -> Cotangents:
    """Return the guarded tangents of an op's outputs, which treat infinite values as constants."""
    ts = [t.value if t.guarded is None else t.guarded for t in tangents]
    if op in GUARDED_JVP_FORMULAS:
        return [elementwise_jvp(GUARDED_JVP_FORMULAS[op], ts, ys[0], xs, attrs)]
    if op.bilinear:
        xs = tuple([where(isinf(x), 0, x) for x in xs])
    return _plain_jvp(op, ts, ys, xs, attrs)


def _guarded_where_finite(
    y: Tensor, tangent: Cotangent | None, guarded: Cotangent | None
) -> Cotangent | None:
    """Return the guarded tangent where `y` is finite. An infinite `y` keeps its plain tangent."""
    if tangent is None or guarded is None:
        return tangent
    value = where(isfinite(y), unmasked(guarded), unmasked(tangent))
    return Masked(value, tangent.mask) if isinstance(tangent, Masked) else value


def _plain_jvp(op: Op, ts: Cotangents, ys: Tensors, xs: Tensors, attrs: Attrs) -> Cotangents:
    """Apply an op's JVP to the tangent values `ts`, by the cheapest method that suits the op."""
    if op in JVP_RULES:
        return JVP_RULES[op](ts, ys, xs, **attrs)
    if op is _SUBTRACT and ts[0] is not None and ts[1] is not None:
        return [_difference(*[broadcast_tangent(t, ys[0].spec) for t in (ts[0], ts[1])])]
    if op.elementwise and op in RULES and RULES[op].formulas:
        return [elementwise_jvp(RULES[op].formulas, ts, ys[0], xs, attrs)]
    if op.bilinear:
        return [_bilinear_jvp(op, ts, xs, attrs)]
    if op.linear:
        return _linear_jvp(op, ts, xs, attrs)
    return jvp_by_transposition(op, ts, ys, xs, attrs)


def elementwise_jvp(
    formulas: Sequence[Formula | None], ts: Cotangents, y: Tensor, xs: Tensors, attrs: Attrs
) -> Cotangent | None:
    """Return the tangent of an elementwise op's output, by applying its VJP formulas to `ts`.

    That is right because the Jacobian for each input is diagonal, and so is its own transpose.
    """
    total = None
    for t, formula in zip(ts, formulas):
        if t is not None and formula is not None:
            term = formula(unmasked(t), y, *xs, **attrs)
            if type(t) is Masked:
                term = keep_mask(t, term)
            total = accumulate(total, broadcast_tangent(term, y.spec))
    return total


def _difference(a: Cotangent, b: Cotangent) -> Cotangent:
    """Return `a - b`. Adding `-b` would take two more ops, since its zeros must be masked again."""
    value = _SUBTRACT(unmasked(a), unmasked(b))
    if isinstance(a, Masked) and isinstance(b, Masked):
        return Masked(value, logical_or(a.mask, b.mask))
    return value


def broadcast_tangent(tangent: Cotangent, spec: TensorSpec) -> Cotangent:
    """Return the tangent, broadcast and cast to the spec of an op's output."""
    if isinstance(tangent, Masked):
        return Masked(unmasked(broadcast_tangent(tangent.value, spec)), tangent.mask)
    if tangent.spec is spec:
        return tangent
    return unbroadcast(broadcast_to(tangent, spec.dims), spec)  # the shapes match, so this casts


def _bilinear_jvp(op: Op, ts: Cotangents, xs: Tensors, attrs: Attrs) -> Cotangent:
    """Apply the product rule: add up the op's results with each tangent in its input's place."""
    terms = [
        flagged(op(*xs[:i], unmasked(t), *xs[i + 1 :], **attrs), flag_of(t))
        for i, t in enumerate(ts)
        if t is not None
    ]
    return functools.reduce(accumulate, terms)


def _linear_jvp(op: Op, ts: Cotangents, xs: Tensors, attrs: Attrs) -> Cotangents:
    """Apply a linear op to the tangents. If it only moves entries, move their masks too."""

    def for_constant(x: Tensor) -> Tensor:
        return zeros_like(x) if x.spec.inexact else x  # an index stays as it is

    def apply_to(part_of: Callable[[Any], Tensor]) -> Tensors:
        inputs = [for_constant(x) if t is None else part_of(t) for t, x in zip(ts, xs)]
        return op.apply(*inputs, **attrs)

    values = apply_to(unmasked)
    inexact_ts = [t for t, x in zip(ts, xs) if x.spec.inexact]
    if TRAITS[op].moves and (TRAITS[op].pads or need_entrywise_mask(inexact_ts)):
        if TRAITS[op].keeps_dtype or op.name in ("unstack", "broadcast_to"):
            masks = op.apply(*map(_whole_mask, ts, xs), **attrs)
        else:
            masks = tuple([not_equal(y, 0) for y in apply_to(indicator)])
        return list(map(Masked, values, masks))
    flag = flag_of_sum([flag_of(t) for t in inexact_ts if t is not None])
    return values if flag is None else [Masked(value, flag) for value in values]


def _whole_mask(t: Cotangent | None, x: Tensor) -> Tensor:
    """Return the mask of an input's tangent with the input's shape. An index stays as it is."""
    if not x.spec.inexact:
        return x
    return broadcast_to(t.mask if isinstance(t, Masked) else t is not None, x.shape)


def jvp_by_transposition(
    op: Op,
    ts: Cotangents,
    ys: Tensors,
    xs: Tensors,
    attrs: Attrs,
    wrap: Callable[[LinearMap], LinearMap] = lambda vjp: vjp,
) -> Cotangents:
    """Return the outputs' tangents by transposing the op's VJP, to which `wrap` may add a check."""
    seeds = {x._key: t for x, t in zip(xs, ts) if t is not None}
    inexact_ys = [y for y in ys if y.spec.inexact]
    output_keys = list(map(key_of, inexact_ys))

    def vjp(gs: Sequence[Tensor]) -> Cotangents:
        cotangents: Any = dict(zip(output_keys, gs))
        entry = (op, xs, attrs, ys, None)
        backpropagate([entry], cotangents, live=set(seeds), sources=set(seeds))
        return list(map(cotangents.get, seeds))

    tangents = iter(apply_transpose(wrap(vjp), inexact_ys, list(seeds.values())))
    return [next(tangents) if y.spec.inexact else None for y in ys]


# How many inputs of a `deferred_tangent` op hold a tangent of each kind.
_ABSENT, _PLAIN, _MASKED = 0, 1, 2


def _deferred_jvp(op: Op, ts: Cotangents, ys: Tensors, xs: Tensors, attrs: Attrs) -> Cotangents:
    """Return the outputs' tangents for an op whose sizes the trace does not know.

    JVP rules need sizes, so this records a `deferred_tangent` op, which applies the rule later.
    """
    program = single_node(op, [x.spec for x in xs], without_effects(attrs))
    counts = tuple([len(leaves(t)) for t in ts])
    outputs = iter(deferred_tangent_op.apply(*xs, *leaves(ts), program=program, counts=counts))
    return [Masked(next(outputs), next(outputs)) if y.spec.inexact else None for y in ys]


def _infer_deferred(
    *specs: TensorSpec, program: Program, counts: Sequence[int]
) -> list[TensorSpec]:
    """Check the inputs of a `deferred_tangent` op, and return the specs of its outputs."""
    check_inputs(program, specs[: len(counts)])
    fits = len(specs) == len(counts) + sum(counts) and set(counts) <= {_ABSENT, _PLAIN, _MASKED}
    demand(fits, "its tangents do not fit its inputs")
    inexact = [spec for spec in program.output_specs if spec.inexact]
    return [part for spec in inexact for part in (spec, spec.with_dtype(dtypes.bool))]


def _expand_deferred(*inputs: Tensor, program: Program, counts: Sequence[int]) -> list[Tensor]:
    """Compute a `deferred_tangent` op. A JVP whose sizes are still unknown is deferred again."""
    if isinstance(current().root, Rewriter):
        # Rules look at constants such as `exponent - 1`, which only a trace computes at once.
        expand = functools.partial(_expand_deferred, program=program, counts=counts)
        return list(subprogram(expand, [x.spec for x in inputs]).replay(inputs))
    xs = inputs[: len(counts)]
    remaining = iter(inputs[len(counts) :])

    def next_tangent(count: int) -> Tangent:
        if count == _MASKED:
            return Tangent(Masked(next(remaining), next(remaining)))
        return Tangent(next(remaining)) if count == _PLAIN else NO_TANGENT

    ys, tangents = program_jvp(program, xs, list(map(next_tangent, counts)))
    pairs = [(y, t.value_or_raise()) for y, t in zip(ys, tangents) if y.spec.inexact]
    outputs = []
    for y, t in pairs:
        mask = t.mask if isinstance(t, Masked) else t is not None
        outputs += [filled(t, y), broadcast_to(mask, shape(y))]
    return outputs


# The JVP of a program, put off until its sizes are known or until it is compiled. The op takes the
# program's inputs, and then their tangents. `counts` says how many tensors make up each tangent.
# The op returns a tangent and a mask for each inexact output of the program.
deferred_tangent_op = Op(
    "deferred_tangent",
    _infer_deferred,
    attrs={"program": Program, "counts": tuple[int, ...]},
    definition=_expand_deferred,
    multiple=True,
    rebuild=_expand_deferred,
)
