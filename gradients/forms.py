"""The forms that a cotangent or a tangent comes in.

One may be absent in one branch or step and present in another. A subgraph needs one form for it,
so there it is masked: that way an absent one still adds nothing against an infinite slope.
"""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from unified_api.core import TensorSpec, dtypes
from unified_api.gradients.cotangents import Cotangent, Cotangents, Masked, unmasked
from unified_api.ops.creation import full, zeros
from unified_api.ops.manipulation import broadcast_to, reshape

Form: TypeAlias = Literal["absent", "plain", "flagged", "masked"]


def forms_of(cotangents: Sequence[Any]) -> list[Form]:
    def form(g: Any) -> Form:
        if type(g) is Masked:
            return "masked" if g.mask.ndim else "flagged"
        return "absent" if g is None else "plain"

    return list(map(form, cotangents))


def joined(a: Sequence[Form], b: Sequence[Form]) -> list[Form]:
    return [x if x == y else "masked" if "masked" in (x, y) else "flagged" for x, y in zip(a, b)]


def conform(
    cotangents: Cotangents, forms: Sequence[Form], specs: Sequence[TensorSpec]
) -> Cotangents:
    """The cotangents in the given forms, with every mask but a flag at full size."""
    conformed: list[Cotangent | None] = []
    for g, form, spec in zip(cotangents, forms, specs):
        if form == "absent":
            conformed.append(None)
            continue
        value = zeros(spec.shape, spec.dtype) if g is None else unmasked(g)
        if form == "plain":
            conformed.append(value)
        else:
            mask = g.mask if isinstance(g, Masked) else full((), g is not None, dtypes.bool)
            mask = mask if form == "flagged" else broadcast_to(mask, spec.shape)
            conformed.append(Masked(value, mask))
    return conformed


def stackable(g: Cotangent | None) -> Cotangent | None:
    """The same, with any mask in the rank of its value."""
    if not isinstance(g, Masked):
        return g
    return Masked(g.value, reshape(g.mask, (1,) * (g.value.ndim - g.mask.ndim) + g.mask.shape))
