"""Cotangents: fitting one to its tensor, adding two, and the masks that selections leave.

Inside the engine a complex cotangent is the conjugate of the gradient that users see. That way a
holomorphic op's rule is just its derivative, and only `GradientTape.gradient` and users' own
backward functions need to conjugate.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from unified_api.core import OPS, Operand, Placeholder, Tensor, TensorSpec, current, dtypes
from unified_api.core.attributes import NO_ATTRS
from unified_api.ops import reductions
from unified_api.ops.creation import zeros_like
from unified_api.ops.elementwise import add, logical_and, logical_or, real, where_op
from unified_api.ops.manipulation import broadcast_to, reshape
from unified_api.ops.tensor.conversion import cast

_ADD = OPS["add"]


class Masked(NamedTuple):
    """A cotangent that is 0 wherever `mask` is false because a selection left that entry out.

    Such a zero stays zero through elementwise, shape and sum ops, even against an infinite slope.
    Testing the value for 0 instead would break derivatives taken with respect to the cotangent. A
    mask with no axes, as an untaken branch leaves, is a *flag*: it covers the whole, so it passes
    any op. Tangents are masked in the same way.
    """

    value: Tensor
    mask: Tensor  # broadcasts to the value's shape

    @property
    def spec(self) -> None:
        """Equal to no tensor's spec, so the backward pass always fits it."""
        return None


Cotangent: TypeAlias = Tensor | Masked
Cotangents: TypeAlias = Sequence[Cotangent | None]


def unmasked(cotangent: Cotangent) -> Tensor:
    return cotangent.value if isinstance(cotangent, Masked) else cotangent


def filled(cotangent: Cotangent | None, like: Operand) -> Tensor:
    """The values, which are zeros if it is absent."""
    return zeros_like(like) if cotangent is None else unmasked(cotangent)


def selected(chosen: Tensor, cotangent: Tensor) -> Masked:
    """Return the cotangent where the boolean tensor `chosen` holds, masked elsewhere."""
    zero = current().scalar(0, cotangent.spec.dtype)
    return Masked(where_op(chosen, cotangent, zero), chosen)  # `where` would spend long promoting


def flagged(cotangent: Tensor, flag: Tensor | None) -> Cotangent:
    return cotangent if flag is None else selected(flag, cotangent)


def leave_out(cotangents: Cotangents) -> bool:
    """Whether they differ in what they select, among their entries or between them."""
    flags = set()
    for g in cotangents:
        if g is None or (type(g) is Masked and g.mask.ndim):
            return True
        flags.add(id(flag_of(g)))
    return len(flags) > 1


def indicator(cotangent: Cotangent) -> Tensor:
    """1 where an entry is selected, and else 0. An op that only moves entries can move this."""
    value, mask = cotangent if isinstance(cotangent, Masked) else (cotangent, True)
    return broadcast_to(cast(mask, value.dtype), value.shape)


def flag_of(cotangent: object) -> Tensor | None:
    return cotangent.mask if type(cotangent) is Masked and not cotangent.mask.ndim else None


def either(flags: Sequence[Any]) -> Tensor | None:
    """The flag of a sum, which has one only if each of its terms has."""
    return None if any(x is None for x in flags) else functools.reduce(logical_or, flags)


def keep_mask(cotangent: Masked, gradient: Cotangent) -> Masked:
    """What a rule made of `cotangent.value`, with the unselected entries cleared."""
    if isinstance(gradient, Masked):
        return Masked(gradient.value, logical_and(gradient.mask, cotangent.mask))
    if gradient is cotangent.value:
        return cotangent
    return selected(cotangent.mask, gradient)


def fit(cotangent: Cotangent, spec: TensorSpec) -> Cotangent:
    """Undo the broadcasting and promotion that a tensor went through on its way into an op."""
    if isinstance(cotangent, Masked):
        value, mask = cotangent
        if mask.ndim and value.shape != spec.shape:
            axes = _broadcast_axes(value.shape, spec.dims)
            mask = reshape(reductions.any(broadcast_to(mask, value.shape), axes), spec.shape)
        return Masked(unmasked(fit(value, spec)), mask)
    if cotangent.spec.shape != spec.shape:
        axes = _broadcast_axes(cotangent.spec.shape, spec.shape)
        keepdims = cotangent.spec.ndim == spec.ndim
        cotangent = reductions.sum_op(cotangent, axes=axes, keepdims=keepdims)
        if cotangent.spec is spec:
            return cotangent
        cotangent = reshape(cotangent, spec.shape)
    if cotangent.spec.dtype in dtypes.COMPLEX and spec.dtype not in dtypes.COMPLEX:
        cotangent = real(cotangent)
    return cast(cotangent, spec.dtype)


def accumulate(a: Cotangent | None, b: Cotangent) -> Cotangent:
    """The sum. An entry is selected if either term selects it."""
    if type(a) is Tensor and type(b) is Tensor:  # which have one spec, so nothing is promoted
        return current().execute(_ADD, (a, b), NO_ATTRS)[0]
    if a is None:
        return b
    if isinstance(a, Masked) and isinstance(b, Masked):
        total, mask = add(a.value, b.value), logical_or(a.mask, b.mask)
        known = mask._data.known if isinstance(mask._data, Placeholder) else None
        return total if known is not None and known.all() else Masked(total, mask)
    return add(unmasked(a), unmasked(b))


@functools.lru_cache(maxsize=4096)
def _broadcast_axes(result: tuple[int, ...], source: tuple[int, ...]) -> tuple[int, ...]:
    new = len(result) - len(source)
    return tuple([i for i, n in enumerate(result) if i < new or source[i - new] != n])
