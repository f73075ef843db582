"""Transposition, which turns an op's VJP into its JVP, or its JVP into its VJP.

A VJP is a linear map of the cotangents, and the JVP is its transpose. The VJP of any linear map is
its transpose, at any point. So to transpose a rule, we run it on zeros under a recorder, and
backpropagate through it.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from unified_api.core import Tensor
from unified_api.gradients.cotangents import Cotangents, unmasked
from unified_api.gradients.engine.reverse import Recorder, backpropagate, initial_cotangents
from unified_api.ops.creation import zeros_like
from unified_api.ops.markers import identity

LinearMap: TypeAlias = Callable[[Sequence[Tensor]], Cotangents]


def apply_transpose(linear: LinearMap, likes: Sequence[Tensor], seeds: Cotangents) -> Cotangents:
    """Apply the transpose of a linear map to `seeds`, and return a result for each of its inputs.

    The map takes tensors with the specs of `likes`. There is one seed for each of its outputs.
    """
    with Recorder() as recorder:
        zeros = [identity(zeros_like(x)) for x in likes]
        for zero in zeros:
            recorder._track(zero)
        results = linear(zeros)
    pairs = [(unmasked(y), g) for y, g in zip(results, seeds, strict=True) if y is not None]
    live = recorder._tracked
    cotangents = initial_cotangents([y for y, _ in pairs], [g for _, g in pairs], live)
    keys = [zero._key for zero in zeros]
    backpropagate(recorder._entries, cotangents, live, set(keys), masked_sources=keys)
    return list(map(cotangents.get, keys))
