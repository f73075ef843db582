"""The table of gradient rules."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from unified_api.core import OPS, Attrs, Op, Tensor, Tensors
from unified_api.core.source import origin
from unified_api.errors import GradientError
from unified_api.gradients.analysis.infinities import InfinityEvidence
from unified_api.gradients.analysis.liveness import WITH_MASK, LiveKeys
from unified_api.gradients.analysis.traits import TRAITS, Traits, declare
from unified_api.gradients.cotangents import (
    Cotangent,
    Masked,
    either,
    fit,
    flag_of,
    indicator,
    keep_mask,
    leave_out,
    unmasked,
)
from unified_api.gradients.sparse_cotangents import Part
from unified_api.ops import reductions
from unified_api.ops.creation import ones_like
from unified_api.ops.elementwise import equal, isinf, logical_and, not_equal, where
from unified_api.ops.manipulation import broadcast_to, reshape
from unified_api.ops.markers import stop_gradient_op
from unified_api.ops.tensor.conversion import cast

Formula: TypeAlias = Callable[..., Any]
Found: TypeAlias = list[tuple[Tensor, Cotangent | Part]]
F = TypeVar("F", bound=Formula)


class Rule(NamedTuple):
    """`pull_back(gs, ys, xs, live, attrs)` gives pairs of a live input and its cotangent."""

    pull_back: Callable[..., Found]
    reaches: Sequence[bool] | None = None  # which inputs can get a gradient, unless all can
    formulas: Sequence[Formula | None] = ()
    uses_masks: bool = True  # whether a cotangent's mask can change what `pull_back` gives
    # Pairs of an input's position and its formula, if `pull_back` does no more than call these
    # when there is no mask and no infinite constant. The backward pass then calls them itself.
    shortcut: Sequence[tuple[int, Formula]] = ()


RULES: dict[Op, Rule] = {}
NO_GRADIENT: dict[Op, str] = {}
# From an op's attributes to those with which it gives more outputs, for its rule to read.
KEEPING: dict[Op, Callable[..., Attrs]] = {}

MISSED = (
    "it ran in another thread, task or generator, which the tape does not record. Compute it where "
    "the tape is, or run it under `contextvars.copy_context().run`"
)


def define(name: str, *formulas: Formula | None, traits: Traits | None = None) -> None:
    """Give an op a `formula(g, y, *inputs, **attrs)` for each input, where `y` is its output.

    An input whose formula is `None` or missing gets no gradient. The engine un-broadcasts the rest.
    """
    op = OPS[name]
    is_rowwise = declare(name, traits).rowwise
    given = [(i, formula) for i, formula in enumerate(formulas) if formula]

    def pull_back(gs: Any, ys: Tensors, xs: Tensors, live: LiveKeys, attrs: Attrs) -> Found:
        found: list[Any] = []
        (g,), (y,) = gs, ys
        if type(g) is Masked:
            found += pull_back([g.value], ys, xs, live, attrs)
            if op.elementwise:
                return [(x, keep_mask(g, each)) for x, each in found]
            if is_rowwise and g.mask.ndim:
                return [(x, keep_mask(_by_rows(g, x, attrs["axes"]), each)) for x, each in found]
            return _flagged(op, found, flag_of(g))
        if live.reached and op.bilinear and InfinityEvidence.DIRECT in map(live.evidence, xs):
            return _guarded_bilinear(formulas, g, y, xs, live, attrs)
        for index, formula in given:
            if xs[index]._key in live:
                gradient = formula(g, y, *xs, **attrs) if attrs else formula(g, y, *xs)
                found.append((xs[index], gradient))
        return found

    reaches = [formula is not None for formula in formulas]
    uses_masks = op.elementwise or is_rowwise
    _register(op, Rule(pull_back, reaches, formulas, uses_masks, shortcut=given))


def _guarded_bilinear(
    formulas: Sequence[Any], g: Tensor, y: Tensor, xs: Tensors, live: LiveKeys, attrs: Attrs
) -> Found:
    """Apply the rule of a matrix product or a convolution, one of whose factors may be infinite.

    An infinite entry counts as 0 if every cotangent that it would be multiplied by is 0.
    """
    found: Found = []
    for index, other in (0, 1), (1, 0):
        if xs[index]._key not in live:
            continue
        factors = list(xs)
        if live.evidence(xs[other]) is InfinityEvidence.DIRECT:
            # The factor's own formula counts, for each entry, the nonzero cotangents that it meets.
            factors[index] = ones_like(xs[index])
            counts = formulas[other](cast(not_equal(g, 0), g.dtype), y, *factors, **attrs)
            counts = unmasked(fit(stop_gradient_op(counts), xs[other].spec))
            factors[other] = where(isinf(xs[other]) & equal(counts, 0), 0, xs[other])
        found.append((xs[index], formulas[index](g, y, *factors, **attrs)))
    return found


def define_joint(
    name: str,
    *,
    masks: bool = False,
    reaches: Sequence[bool] | None = None,
    traits: Traits | None = None,
) -> Callable[[F], F]:
    """Give an op one `formula(gs, ys, xs, wanted, **attrs)` that returns a gradient per input.

    This is for ops with many inputs or outputs. An output that nothing used has `None` in `gs`, and
    any input may get `None`. With `masks`, cotangents in and out may be `Masked`, and an input
    that has a use for its mask is wanted `WITH_MASK`.
    """
    op = OPS[name]
    declare(name, traits)

    def register(formula: F) -> F:
        def pull_back(gs: Any, ys: Tensors, xs: Tensors, live: LiveKeys, attrs: Attrs) -> Found:
            wanted: list[int] = [x._key in live for x in xs]
            if masks:
                flag = None
                wanted = [
                    WITH_MASK if x._key in live.needs_mask else on for x, on in zip(xs, wanted)
                ]
            else:
                flag = either([flag_of(g) for g in gs if g is not None])
                gs = [None if g is None else unmasked(g) for g in gs]
            gradients = formula(gs, ys, xs, wanted, **attrs) if any(wanted) else ()
            found = [(x, g) for x, g in zip(xs, gradients) if g is not None and x._key in live]
            return _flagged(op, found, flag)

        _register(op, Rule(pull_back, reaches, uses_masks=masks))
        return formula

    return register


def _register(op: Op, rule: Rule) -> None:
    selects = TRAITS[op].selects
    raw = rule.pull_back

    def moving(gs: Any, ys: Tensors, xs: Tensors, live: LiveKeys, attrs: Attrs) -> Found:
        """The rule, which shows what it selects by moving indicators as it moves cotangents."""
        if not (selects or leave_out(gs)) or live.needs_mask.isdisjoint([x._key for x in xs]):
            return raw(gs, ys, xs, live, attrs)
        values = raw([g if g is None else unmasked(g) for g in gs], ys, xs, live, attrs)
        marks = raw([g if g is None else indicator(g) for g in gs], ys, xs, live, attrs)
        return [(x, _marked(g, mark)) for (x, g), (_, mark) in zip(values, marks)]

    if TRAITS[op].moves:
        rule = rule._replace(pull_back=moving, shortcut=() if selects else rule.shortcut)
    RULES[op] = rule


def _marked(g: Any, mark: Any) -> Cotangent | Part:
    return g._replace(seen=mark.value) if type(g) is Part else Masked(g, not_equal(mark, 0))


def _by_rows(g: Masked, x: Tensor, axes: tuple[int, ...]) -> Masked:
    """The cotangent of an op along axes, with a mask of the rows of `x` that it selects any of."""
    mask = broadcast_to(g.mask, g.value.shape)
    if g.value.shape == x.shape:
        return Masked(g.value, reductions.any(mask, axes, keepdims=True))
    return Masked(g.value, reshape(mask, [1 if i in axes else n for i, n in enumerate(x.shape)]))


def _flagged(op: Op, found: Found, flag: Tensor | None) -> Found:
    """What a rule found, given the flag of its cotangents. A linear op has made no NaN of a 0."""
    if flag is None:
        return found

    def under(g: Cotangent | Part) -> Cotangent | Part:
        if isinstance(g, Part):
            return g._replace(flag=flag)
        if isinstance(g, Masked):
            return Masked(where(flag, g.value, 0), logical_and(g.mask, flag))
        return Masked(g if op.linear else where(flag, g, 0), flag)

    return [(x, under(g)) for x, g in found]


def define_no_gradient(name: str, reason: str) -> None:
    """Say why an op with inexact outputs has no gradient."""
    NO_GRADIENT[OPS[name]] = reason


class NoRule(GradientError):
    """An op has no rule for this direction, though it may have one for the other."""


def no_gradient(name: str, reason: str) -> GradientError:
    """The error for a gradient that has to pass through an op that has none."""
    location = origin.get()
    place = f" (at {location.file}:{location.line})" if location else ""
    return NoRule(
        f"{name}{place} has no gradient: {reason}. If none should flow there, pass its input "
        "through ua.stop_gradient."
    )
