"""What one backward pass knows about its tensors: which need a cotangent, a mask or a guard.

A tensor is *live* if it depends on a source, so that it needs a cotangent. Every rule is given the
`LiveKeys` of its backward pass, and does only the work that they call for.

Masks and guards both keep `0 * inf` from giving NaN. A *mask* marks the entries of a cotangent that
a selection such as `where` kept. A *guard* is a test in a rule for a cotangent of 0 beside an
infinite factor.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, final

import numpy as np

from unified_api.core import Op, Placeholder, Program, Tensor
from unified_api.gradients.analysis.infinities import (
    InfinityEvidence,
    find_infinities,
    find_only_summed,
)
from unified_api.gradients.analysis.traits import TRAITS
from unified_api.gradients.entries import Entry, OptionalKey

# A list named `wanted` has an entry for each input of an op or a program. The entry is false if the
# input needs no cotangent, true if it needs one, and this value if it needs one with a mask.
WITH_MASK = 2

# For a branch or a loop: `function(wanted, **attrs)` says whether the cotangent of each of the op's
# outputs must keep its mask. Without an entry here, they all must.
OUTPUTS_NEEDING_MASKS: dict[Op, Callable[..., Sequence[bool]]] = {}

# If one of these inputs is an ordinary number, the op only scales its other input.
_FACTORS = {"multiply": slice(0, 2), "divide": slice(1, 2)}


@final
class LiveKeys(set[OptionalKey]):
    """The keys of the tensors that need a cotangent, and where masks and guards are needed.

    Args:
        keys: The keys of the live tensors.
        entries: The tape.
        masked_sources: The sources whose cotangents should keep their masks.
        rules: The table of rules, which cannot be imported here because it imports this file.
        start: The index of the first entry that the backward pass visits.
        losses: The keys of the scalar targets.

    Attributes:
        infinities: The evidence for each tensor that an infinite constant may reach. This is
            usually empty, and most rules then skip their guards at once.
        only_summed: The keys of the tensors whose rules need no guard, as they are only added up.
    """

    __slots__ = (
        "_entries",
        "_masked_sources",
        "_needs_mask",
        "_rules",
        "infinities",
        "only_summed",
    )

    def __init__(
        self,
        keys: set[OptionalKey],
        entries: Sequence[Entry],
        masked_sources: Iterable[OptionalKey],
        rules: Mapping[Op, Any],
        start: int = 0,
        losses: Iterable[OptionalKey] = (),
    ) -> None:
        super().__init__(keys)
        self._entries = entries
        self._masked_sources = masked_sources
        self._rules = rules
        self._needs_mask: set[OptionalKey] | None = None
        visited = entries[start:] if start else entries
        self.infinities = find_infinities(visited, self)
        self.only_summed = find_only_summed(visited, losses, self.infinities)

    def evidence(self, x: Tensor) -> InfinityEvidence:
        """Return how strong the reason is to expect an infinity in a tensor of the tape."""
        # A `remat` around this pass may have given a key to a constant that was noted by its `id`.
        return self.infinities.get(x._key) or self.infinities.get(id(x), InfinityEvidence.NONE)

    @property
    def needs_mask(self) -> set[OptionalKey]:
        """The keys of the tensors whose cotangent could go on to meet an infinite derivative."""
        if self._needs_mask is None:  # cached by hand, since `cached_property` takes a lock
            self._needs_mask = find_needs_mask(
                self._entries, self, self._masked_sources, self._rules
            )
        return self._needs_mask


def find_needs_mask(
    entries: Sequence[Entry],
    live: set[OptionalKey],
    masked_sources: Iterable[OptionalKey],
    rules: Mapping[Op, Any],
) -> set[OptionalKey]:
    """Return the keys of the live tensors whose cotangents must keep their masks.

    The arguments are those of `LiveKeys`.
    """
    keys = set(masked_sources)
    for op, inputs, attrs, outputs, _ in entries:
        traits = TRAITS[op]
        is_linear = op.elementwise and (op.linear or op.transparent)
        factors = inputs[_FACTORS[op.name]] if op.name in _FACTORS else ()
        is_scaling = any(map(_is_ordinary_number, factors))
        if is_linear or is_scaling or traits.moves or traits.chooses:
            # Its derivative is finite, so it needs a mask only to pass that on to an input.
            if not keys or keys.isdisjoint([x._key for x in inputs]):
                continue
        elif op in OUTPUTS_NEEDING_MASKS and all(map(_has_known_sizes, attrs.values())):
            wanted = [x._key in live and (WITH_MASK if x._key in keys else True) for x in inputs]
            outputs = tuple(itertools.compress(outputs, OUTPUTS_NEEDING_MASKS[op](wanted, **attrs)))
        elif op in rules and not rules[op].uses_masks:
            # An op with no rule is not skipped, since its definition may use a mask.
            continue
        for y in outputs:
            keys.add(y._key)
    return keys & live


def _has_known_sizes(attribute: object) -> bool:
    """Return `False` only if an op's attribute is a program that still has unknown sizes."""
    return type(attribute) is not Program or attribute.settled


def _is_ordinary_number(x: Tensor) -> bool:
    """Return whether `x` is a traced scalar constant that is finite, nonzero, and on no tape."""
    if x._key is not None or x.spec.shape != () or not isinstance(x._data, Placeholder):
        return False
    number = x._data.known
    return number is not None and bool(np.isfinite(number) and number != 0)
