"""The table of VJP rules, and the functions with which the files in `rules/` fill it.

The author of a rule writes only *formulas*, which compute the inputs' cotangents from the outputs'.
`define` and `define_joint` wrap the formulas in a `Rule`. The wrapper skips the inputs that need no
cotangent, and deals with masks and infinite constants as the op's `Traits` allow.

A *mask* says which entries of a cotangent a selection such as `where` kept, and a *flag* is a mask
with no axes. The other entries stay 0, even against an infinite derivative.
"""

from collections.abc import Callable, Collection, Sequence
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
    flag_of,
    flag_of_sum,
    full_mask,
    indicator,
    keep_mask,
    need_entrywise_mask,
    unbroadcast,
    unmasked,
)
from unified_api.gradients.sparse_cotangents import SparseCotangent
from unified_api.ops import reductions
from unified_api.ops.creation import ones_like
from unified_api.ops.elementwise import equal, isinf, logical_and, not_equal, where
from unified_api.ops.indexing.declarations import UPDATE_OPS
from unified_api.ops.manipulation import broadcast_to, reshape
from unified_api.ops.markers import stop_gradient_op
from unified_api.ops.tensor.conversion import cast

Formula: TypeAlias = Callable[..., Any]
# What a rule returns: pairs of an input and its cotangent.
InputCotangents: TypeAlias = list[tuple[Tensor, Cotangent | SparseCotangent]]
F = TypeVar("F", bound=Formula)


class Rule(NamedTuple):
    """The VJP of one op.

    Attributes:
        pull_back: `pull_back(gs, ys, xs, live, attrs)` takes the cotangents of the outputs, the
            outputs, the inputs, the `LiveKeys` of the backward pass and the op's attributes. It
            returns `InputCotangents` for the live inputs, which are those that need a cotangent.
        reaches: For each input, whether a gradient can reach it. `None` means all inputs.
        formulas: The formula for each input, if the rule was made by `define`.
        uses_masks: Whether a mask with axes can change what `pull_back` returns.
        shortcut: Pairs of an input's position and its formula. When there is no mask and no
            infinite constant, the backward pass calls these directly, in place of `pull_back`. It
            is empty if `pull_back` must always run.
    """

    pull_back: Callable[..., InputCotangents]
    reaches: Sequence[bool] | None = None
    formulas: Sequence[Formula | None] = ()
    uses_masks: bool = True
    shortcut: Sequence[tuple[int, Formula]] = ()


RULES: dict[Op, Rule] = {}
# For each op that has inexact outputs and yet no gradient, the reason.
NO_GRADIENT: dict[Op, str] = {}
# The rule of an op such as `scan` needs residuals from inside the op. For each such op, this has a
# function that changes the op's attributes so that it returns the residuals as further outputs.
WITH_RESIDUALS: dict[Op, Callable[..., Attrs]] = {}
# A branch or a loop that reads a small part of an input must not start that input's cotangent from
# zeros, which would cost as much as the whole input. For each such op, this has a function of the
# op's attributes that gives the positions of those inputs. The op's formula then gets the keyword
# `totals`, which has the cotangent so far, or `None`, for each input, and returns the new totals.
CONTINUED_INPUTS: dict[Op, Callable[..., Collection[int]]] = {}

# The reason for `no_gradient` to give when a tape or forward mode did not see an op run.
RAN_ELSEWHERE = (
    "it ran in another thread, task or generator, which the tape does not record. Compute it where "
    "the tape is, or run it under `contextvars.copy_context().run`"
)


def define(name: str, *formulas: Formula | None, traits: Traits | None = None) -> None:
    """Register the VJP of an op that has one output.

    Args:
        name: The op's name.
        *formulas: For each input, `formula(g, y, *inputs, **attrs)`, where `g` is the cotangent of
            the output `y`. It returns the input's cotangent, which the backward pass unbroadcasts.
            An input whose formula is `None` or missing gets no gradient.
        traits: How the op treats masks and infinities.
    """
    op = OPS[name]
    is_rowwise = declare(name, traits).rowwise
    numbered = [(i, formula) for i, formula in enumerate(formulas) if formula]
    if op in UPDATE_OPS:  # read the cotangent before changing it, so that it can change in place
        numbered.reverse()

    def pull_back(
        gs: Any, ys: Tensors, xs: Tensors, live: LiveKeys, attrs: Attrs
    ) -> InputCotangents:
        pairs: list[Any] = []
        (g,), (y,) = gs, ys
        if type(g) is Masked:
            pairs += pull_back([g.value], ys, xs, live, attrs)
            if op.elementwise:
                return [(x, keep_mask(g, result)) for x, result in pairs]
            if is_rowwise and g.mask.ndim:
                return [
                    (x, keep_mask(_with_row_mask(g, x, attrs["axes"]), result))
                    for x, result in pairs
                ]
            return _keep_flag(op, pairs, flag_of(g))
        if live.infinities and op.bilinear and InfinityEvidence.DIRECT in map(live.evidence, xs):
            return _guarded_bilinear(formulas, g, y, xs, live, attrs)
        for index, formula in numbered:
            if xs[index]._key in live:
                result = formula(g, y, *xs, **attrs) if attrs else formula(g, y, *xs)
                pairs.append((xs[index], result))
        return pairs

    rule = Rule(
        pull_back,
        reaches=[formula is not None for formula in formulas],
        formulas=formulas,
        uses_masks=op.elementwise or is_rowwise,
        shortcut=numbered,
    )
    _register(op, rule)


def define_joint(
    name: str,
    *,
    masks: bool = False,
    reaches: Sequence[bool] | None = None,
    traits: Traits | None = None,
) -> Callable[[F], F]:
    """Return a decorator that registers one formula as the VJP for all the inputs of an op.

    This is for ops with many inputs or outputs. The formula is called as
    `formula(gs, ys, xs, wanted, **attrs)`. An output that nothing used has `None` in `gs`, and
    `wanted` says which inputs need a cotangent. The formula returns a cotangent or `None` for each
    input, and may leave off trailing `None`s.

    Args:
        name: The op's name.
        masks: Whether the formula handles masks itself. If so, `gs` may hold `Masked` cotangents,
            and `wanted` holds `WITH_MASK` for each input whose cotangent should keep its mask.
        reaches: For each input, whether a gradient can reach it. The default is all inputs.
        traits: How the op treats masks and infinities.
    """
    op = OPS[name]
    declare(name, traits)

    def register(formula: F) -> F:
        def pull_back(
            gs: Any, ys: Tensors, xs: Tensors, live: LiveKeys, attrs: Attrs
        ) -> InputCotangents:
            wanted: list[int] = [x._key in live for x in xs]
            if masks:
                flag = None
                wanted = [
                    WITH_MASK if x._key in live.needs_mask else is_wanted
                    for x, is_wanted in zip(xs, wanted)
                ]
            else:
                flag = flag_of_sum([flag_of(g) for g in gs if g is not None])
                gs = [None if g is None else unmasked(g) for g in gs]
            results = formula(gs, ys, xs, wanted, **attrs) if any(wanted) else ()
            pairs = [(x, g) for x, g in zip(xs, results) if g is not None and x._key in live]
            return _keep_flag(op, pairs, flag)

        _register(op, Rule(pull_back, reaches=reaches, uses_masks=masks))
        return formula

    return register


def define_no_gradient(name: str, reason: str) -> None:
    """Record why an op with inexact outputs has no gradient, for the error message."""
    NO_GRADIENT[OPS[name]] = reason


class NoRule(GradientError):
    """An op has no derivative in this mode, forward or reverse. The other mode may still work."""


def no_gradient(name: str, reason: str) -> GradientError:
    """Return the error for a gradient that has to pass through an op that has no rule."""
    location = origin.get()
    place = f" (at {location.file}:{location.line})" if location else ""
    return NoRule(
        f"{name}{place} has no gradient: {reason}. If none should flow there, pass its input "
        "through ua.stop_gradient."
    )


def _register(op: Op, rule: Rule) -> None:
    """Put a rule in the table. If its op only moves entries, make the rule move masks too."""
    selects = TRAITS[op].selects
    as_tensor = full_mask if TRAITS[op].keeps_dtype else indicator
    pull_back = rule.pull_back

    def pull_back_with_masks(
        gs: Any, ys: Tensors, xs: Tensors, live: LiveKeys, attrs: Attrs
    ) -> InputCotangents:
        """Apply the rule to the cotangents, and again to their masks."""
        leaves_entries_out = selects or need_entrywise_mask(gs)
        if not leaves_entries_out or live.needs_mask.isdisjoint([x._key for x in xs]):
            return pull_back(gs, ys, xs, live, attrs)
        values = pull_back([g if g is None else unmasked(g) for g in gs], ys, xs, live, attrs)
        moved = pull_back([g if g is None else as_tensor(g) for g in gs], ys, xs, live, attrs)
        return [(x, _masked_by(g, selection)) for (x, g), (_, selection) in zip(values, moved)]

    if TRAITS[op].moves:
        # A selection starts a mask even from a plain cotangent, so it has no shortcut.
        shortcut = () if selects else rule.shortcut
        rule = rule._replace(pull_back=pull_back_with_masks, shortcut=shortcut)
    RULES[op] = rule


def _masked_by(g: Any, selection: Any) -> Cotangent | SparseCotangent:
    """Return `g` masked wherever `selection` is 0. Both are dense, or both are sparse."""
    if type(g) is SparseCotangent:
        return g._replace(selection=selection.value)
    return Masked(g, not_equal(selection, 0) if selection.spec.inexact else selection)


def _with_row_mask(g: Masked, x: Tensor, axes: tuple[int, ...]) -> Masked:
    """Return the cotangent of a rowwise op's output, with a mask that broadcasts to its input `x`.

    A row along `axes` is selected if any of the outputs that come from it is selected.
    """
    mask = broadcast_to(g.mask, g.value.shape)
    if g.value.shape == x.shape:
        return Masked(g.value, reductions.any(mask, axes, keepdims=True))
    return Masked(g.value, reshape(mask, [1 if i in axes else n for i, n in enumerate(x.shape)]))


def _keep_flag(op: Op, pairs: InputCotangents, flag: Tensor | None) -> InputCotangents:
    """Pass the flag, or scalar mask, of the outputs' cotangents on to the inputs' cotangents."""
    if flag is None:
        return pairs

    def with_flag(g: Cotangent | SparseCotangent) -> Cotangent | SparseCotangent:
        if isinstance(g, SparseCotangent):
            return g._replace(flag=flag)
        if isinstance(g, Masked):
            return Masked(where(flag, g.value, 0), logical_and(g.mask, flag))
        # The rule of a linear op cannot turn 0 into NaN, so its result needs no clearing.
        return Masked(g if op.linear else where(flag, g, 0), flag)

    return [(x, with_flag(g)) for x, g in pairs]


def _guarded_bilinear(
    formulas: Sequence[Any], g: Tensor, y: Tensor, xs: Tensors, live: LiveKeys, attrs: Attrs
) -> InputCotangents:
    """Apply the rule of a matrix product or a convolution, one of whose factors may be infinite.

    An infinite entry counts as 0 if every cotangent that it would be multiplied by is 0.
    """
    pairs: InputCotangents = []
    for index, other in (0, 1), (1, 0):
        if xs[index]._key not in live:
            continue
        factors = list(xs)
        if live.evidence(xs[other]) is InfinityEvidence.DIRECT:
            # Given 0s and 1s, the infinite factor's formula counts the nonzero cotangents that each
            # entry of that factor is multiplied by.
            factors[index] = ones_like(xs[index])
            counts = formulas[other](cast(not_equal(g, 0), g.dtype), y, *factors, **attrs)
            counts = unmasked(unbroadcast(stop_gradient_op(counts), xs[other].spec))
            factors[other] = where(isinf(xs[other]) & equal(counts, 0), 0, xs[other])
        pairs.append((xs[index], formulas[index](g, y, *factors, **attrs)))
    return pairs
