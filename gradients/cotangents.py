"""Cotangents, the masks that they may carry, and how to add and unbroadcast them.

The cotangent of a tensor is the derivative of the loss with respect to that tensor. It is a plain
tensor, a `Masked` pair, or `None` if it is *absent* because the loss does not use the tensor.
Forward mode holds its tangents in the same three ways, and shares these functions.

In a backward pass, a complex cotangent is the conjugate of the gradient that users see. A
holomorphic op's rule is then just its derivative, and conjugation is needed only where a value
passes to or from users.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from unified_api.core import OPS, Operand, Placeholder, Tensor, TensorSpec, current, dtypes
from unified_api.core.attributes import NO_ATTRS
from unified_api.ops import reductions
from unified_api.ops.creation import zeros_like
from unified_api.ops.elementwise import add, logical_and, logical_or, real, where_op
from unified_api.ops.manipulation import broadcast_op, broadcast_to, reshape
from unified_api.ops.tensor.conversion import cast

_ADD = OPS["add"]


class Masked(NamedTuple):
    """A cotangent or tangent that is 0 wherever `mask` is false, as a selection left it out.

    Such a zero stays zero through elementwise, shape and sum ops, even where it meets an infinite
    derivative. Testing the value for 0 instead would break derivatives that are taken with respect
    to the cotangent.

    A mask with no axes is called a *flag*. A branch that may not be taken leaves a flag. It covers
    the whole tensor, so it can pass through any op.
    """

    value: Tensor
    mask: Tensor  # boolean, and broadcasts to the value's shape

    @property
    def spec(self) -> None:
        """`None`, so that the backward pass's fast path, taken if `g.spec is x.spec`, skips it."""
        return None


Cotangent: TypeAlias = Tensor | Masked
Cotangents: TypeAlias = Sequence[Cotangent | None]


def unmasked(cotangent: Cotangent) -> Tensor:
    """Return the cotangent's values, without any mask."""
    return cotangent.value if isinstance(cotangent, Masked) else cotangent


def filled(cotangent: Cotangent | None, like: Operand) -> Tensor:
    """Return the cotangent's values, or zeros with the spec of `like` if it is absent."""
    return zeros_like(like) if cotangent is None else unmasked(cotangent)


def selected(chosen: Tensor, cotangent: Tensor) -> Masked:
    """Return the cotangent where the boolean tensor `chosen` holds, and masked zeros elsewhere."""
    zero = current().scalar(0, cotangent.spec.dtype)
    return Masked(where_op(chosen, cotangent, zero), chosen)  # the bare op skips slow promotion


def flagged(cotangent: Tensor, flag: Tensor | None) -> Cotangent:
    """Return the cotangent masked by a flag, or unchanged if there is no flag."""
    return cotangent if flag is None else selected(flag, cotangent)


def flag_of(cotangent: object) -> Tensor | None:
    """Return the cotangent's mask if that has no axes, and otherwise `None`."""
    return cotangent.mask if type(cotangent) is Masked and not cotangent.mask.ndim else None


def flag_of_sum(flags: Sequence[Any]) -> Tensor | None:
    """Return the flag of a sum of terms with these flags, or `None` if some term has no flag."""
    return None if any(flag is None for flag in flags) else functools.reduce(logical_or, flags)


def need_entrywise_mask(cotangents: Cotangents) -> bool:
    """Return whether no single flag can say which entries of these cotangents are selected.

    That is so if one of them is absent or has a mask with axes, or if their flags differ.
    """
    flag_ids = set()
    for g in cotangents:
        if g is None or (type(g) is Masked and g.mask.ndim):
            return True
        flag_ids.add(id(flag_of(g)))
    return len(flag_ids) > 1


def indicator(cotangent: Cotangent) -> Tensor:
    """Return a tensor like the cotangent that is 1 where an entry is selected, and 0 elsewhere.

    A rule that only moves entries can be applied to the indicator, to show where the mask goes.
    """
    value, mask = cotangent if isinstance(cotangent, Masked) else (cotangent, True)
    return broadcast_to(cast(mask, value.dtype), value.shape)


def full_mask(cotangent: Cotangent) -> Tensor:
    """Return a boolean tensor of the cotangent's shape that says which entries are selected."""
    if isinstance(cotangent, Masked):
        return broadcast_to(cotangent.mask, cotangent.value.shape)
    return broadcast_op(current().scalar(True, dtypes.bool), shape=cotangent.shape)


def keep_mask(cotangent: Masked, result: Cotangent) -> Masked:
    """Give the cotangent's mask to the `result` that an elementwise rule made from its value.

    The rule may have turned the unselected zeros into NaN, so those entries of a plain result are
    set to 0 again.
    """
    if isinstance(result, Masked):
        return Masked(result.value, logical_and(result.mask, cotangent.mask))
    if result is cotangent.value:
        return cotangent
    return selected(cotangent.mask, result)


def unbroadcast(cotangent: Cotangent, spec: TensorSpec) -> Cotangent:
    """Return the cotangent of an input with this spec, which an op has broadcast and promoted.

    The cotangent is summed over the broadcast axes, and cast back to the input's dtype.
    """
    if isinstance(cotangent, Masked):
        value, mask = cotangent
        if mask.ndim and value.shape != spec.shape:
            axes = _broadcast_axes(value.shape, spec.dims)
            mask = reshape(reductions.any(broadcast_to(mask, value.shape), axes), spec.shape)
        return Masked(unmasked(unbroadcast(value, spec)), mask)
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
    """Return the sum of two cotangents of one tensor. An entry is selected if either selects it."""
    if type(a) is Tensor and type(b) is Tensor:  # they have the same spec, so skip promotion
        return current().execute(_ADD, (a, b), NO_ATTRS)[0]
    if a is None:
        return b
    if isinstance(a, Masked) and isinstance(b, Masked):
        total = add(a.value, b.value)
        mask = logical_or(a.mask, b.mask)
        constant_mask = mask._data.known if isinstance(mask._data, Placeholder) else None
        if constant_mask is not None and constant_mask.all():
            return total
        return Masked(total, mask)
    return add(unmasked(a), unmasked(b))


@functools.lru_cache(maxsize=4096)
def _broadcast_axes(result: tuple[int, ...], source: tuple[int, ...]) -> tuple[int, ...]:
    """Return the axes of the shape `result` that broadcasting added to `source` or stretched."""
    added = len(result) - len(source)
    return tuple([i for i, n in enumerate(result) if i < added or source[i - added] != n])
