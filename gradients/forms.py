"""Gives cotangents or tangents a common form, so that they can leave a branch or go round a loop.

A cotangent's *form* is "absent" (`None`), "plain" (a tensor), "flagged" (a `Masked` whose mask has
no axes) or "masked" (any other `Masked`). The form may differ between two branches or two steps,
but a traced branch or loop needs fixed specs. So each is converted to the most general of those
forms. An absent cotangent becomes masked zeros, which stay 0 even against an infinite derivative.

A `Masked` is a cotangent with a *mask*, which marks the entries that a selection such as `where`
kept.
"""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from unified_api.core import TensorSpec, dtypes
from unified_api.gradients.cotangents import Cotangent, Cotangents, Masked, unmasked
from unified_api.ops.creation import full, zeros
from unified_api.ops.manipulation import broadcast_to, reshape

Form: TypeAlias = Literal["absent", "plain", "flagged", "masked"]


def form_of(cotangent: Any) -> Form:
    """Return the form of a cotangent, which may have specs in place of its tensors."""
    if type(cotangent) is Masked:
        return "masked" if cotangent.mask.ndim else "flagged"
    return "absent" if cotangent is None else "plain"


def forms_of(cotangents: Sequence[Any]) -> list[Form]:
    return list(map(form_of, cotangents))


def common_form(a: Form, b: Form) -> Form:
    """Return the simplest form that can hold a cotangent of either form."""
    if a == b:
        return a
    return "masked" if "masked" in (a, b) else "flagged"


def conform(
    cotangents: Cotangents, forms: Sequence[Form], specs: Sequence[TensorSpec]
) -> Cotangents:
    """Return the cotangents in the given forms. In the form "masked", the mask has the full shape.

    `specs` has the spec of the tensor that each cotangent belongs to.
    """
    conformed: list[Cotangent | None] = []
    for g, form, spec in zip(cotangents, forms, specs):
        if form == "absent":
            conformed.append(None)
            continue
        value = zeros(spec.shape, spec.dtype) if g is None else unmasked(g)
        if form == "plain":
            conformed.append(value)
            continue
        mask = g.mask if isinstance(g, Masked) else full((), g is not None, dtypes.bool)
        if form == "masked":
            mask = broadcast_to(mask, spec.shape)
        conformed.append(Masked(value, mask))
    return conformed


def stackable(g: Cotangent | None) -> Cotangent | None:
    """Give any mask the rank of its value, so that it still broadcasts after a scan stacks both."""
    if not isinstance(g, Masked):
        return g
    missing_axes = g.value.ndim - g.mask.ndim
    return Masked(g.value, reshape(g.mask, (1,) * missing_axes + g.mask.shape))
