"""One direction of a derivative from the other: a rule is linear, so differentiate it."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from unified_api.core import Tensor
from unified_api.gradients.cotangents import Cotangents, unmasked
from unified_api.gradients.engine.reverse import Recorder, backpropagate, seeded
from unified_api.ops.creation import zeros_like
from unified_api.ops.markers import identity

Linear: TypeAlias = Callable[[Sequence[Tensor]], Cotangents]


def transposed(linear: Linear, likes: Sequence[Tensor], seeds: Cotangents) -> Cotangents:
    """The transpose of a linear map of tensors like `likes`, applied to a seed for each result."""
    with Recorder() as recorder:
        zeros = [identity(zeros_like(x)) for x in likes]
        for zero in zeros:
            recorder._follow(zero)
        results = linear(zeros)
    pairs = [(unmasked(y), g) for y, g in zip(results, seeds, strict=True) if y is not None]
    found = seeded([y for y, _ in pairs], [g for _, g in pairs], recorder._tracked)
    keys = [zero._key for zero in zeros]
    backpropagate(recorder._entries, found, recorder._tracked, set(keys), steep=keys)
    return list(map(found.get, keys))
