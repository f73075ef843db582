"""What a backward pass knows of its tensors: which need a cotangent, a mask or a guard."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias, final

from unified_api.core import Op, Tensor, tensor
from unified_api.gradients.analysis.infinities import (
    InfinityEvidence,
    only_added_up,
    reached_by_infinities,
)
from unified_api.gradients.analysis.traits import TRAITS
from unified_api.gradients.entries import Entry

Key: TypeAlias = tensor.Key | None

WITH_MASK = 2  # as a value of `wanted`


@final
class LiveKeys(set[Key]):
    """The keys of the tensors that need a cotangent."""

    __slots__ = ("_entries", "_rules", "_sources", "_steep", "reached", "summed")

    def __init__(
        self,
        keys: set[Key],
        entries: Sequence[Entry],
        steep: Iterable[Key],
        rules: Mapping[Op, Any],
        start: int = 0,
        losses: Iterable[Key] = (),
    ) -> None:
        super().__init__(keys)
        self._entries = entries
        self._sources = steep
        self._rules = rules
        self._steep: set[Key] | None = None
        own = entries[start:] if start else entries
        # Empty unless some constant may be infinite, which spares most rules any further question.
        self.reached = reached_by_infinities(own, self)
        self.summed = only_added_up(own, losses, self.reached)

    def evidence(self, x: Tensor) -> InfinityEvidence:
        """Return how strong the reason is to expect an infinity in a tensor of the tape."""
        # A constant may have got a key since it was looked at, from a `remat` around this pass.
        return self.reached.get(x._key) or self.reached.get(id(x), InfinityEvidence.NONE)

    @property
    def needs_mask(self) -> set[Key]:
        """The tensors whose gradient could meet an infinite derivative. Only these need a mask."""
        if self._steep is None:  # cached by hand, since `cached_property` takes a lock
            self._steep = self._find_steep()
        return self._steep

    def _find_steep(self) -> set[Key]:
        steep = set(self._sources)
        for op, inputs, _, outputs, _ in self._entries:
            traits = TRAITS[op]
            is_linear = op.elementwise and (op.linear or op.transparent)
            if is_linear or traits.moves or traits.chooses:
                if not steep or steep.isdisjoint([x._key for x in inputs]):
                    continue
            elif op in self._rules and not self._rules[op].uses_masks:
                continue  # whereas an op with no rule is its definition, which may use a mask
            for y in outputs:
                steep.add(y._key)
        return steep & self
