"""What one backward pass knows about its tensors: which need a cotangent, a mask or a guard.

A tensor is *live* if it depends on a source, so that it needs a cotangent. Every rule is given the
`LiveKeys` of its backward pass, and does only the work that they call for.

Masks and guards both keep `0 * inf` from giving NaN. A *mask* marks the entries of a cotangent that
a selection such as `where` kept. A *guard* is a test in a rule for a cotangent of 0 beside an
infinite factor.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, final

from unified_api.core import Op, Tensor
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
            self._needs_mask = self._find_needs_mask()
        return self._needs_mask

    def _find_needs_mask(self) -> set[OptionalKey]:
        """Return the keys of the live tensors whose cotangents must keep their masks."""
        keys = set(self._masked_sources)
        for op, inputs, _, outputs, _ in self._entries:
            traits = TRAITS[op]
            is_linear = op.elementwise and (op.linear or op.transparent)
            if is_linear or traits.moves or traits.chooses:
                # Its derivative is finite, so it needs a mask only to pass that on to an input.
                if not keys or keys.isdisjoint([x._key for x in inputs]):
                    continue
            elif op in self._rules and not self._rules[op].uses_masks:
                # An op with no rule is not skipped, since its definition may use a mask.
                continue
            for y in outputs:
                keys.add(y._key)
        return keys & self
