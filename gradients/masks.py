"""Which ops carry masks, and which tensors have any use for one."""

from collections.abc import Container, Iterable, Sequence
from functools import cached_property
from typing import TypeAlias, final

from unified_api.core import Op, Program, tensor
from unified_api.gradients.segments import Entry

Key: TypeAlias = tensor.Key | None

WITH_MASK = 2  # as a value of `wanted`

# Ops that only copy and add entries. Some leave entries of an input out.
SELECTIONS = frozenset({"slice", "gather", "set_slice", "scatter_set"})
MOVES = SELECTIONS | {
    *("reshape", "permute_dims", "broadcast_to", "concat", "stack", "unstack", "unslice"),
    *("scatter_add", "sum", "cumulative_sum", "sort"),
}
# Ops that treat each row along some axes by itself.
ALONG_AXES = frozenset({"max", "min", "prod", "softmax", "log_softmax"})
# Those, and the ops that may lack a derivative for some entries of their outputs.
_STEEP = ALONG_AXES | {"eig", "eigh", "eigvals", "eigvalsh", "svd", "svdvals"}
# Ops with no slope but 0 or 1.
_CHOICES = frozenset({"max", "min", "maximum", "minimum", "relu", "second_run"})


@final
class Live(set[Key]):
    """The keys of the tensors that need a cotangent."""

    def __init__(
        self, keys: set[Key], entries: Sequence[Entry], steep: Iterable[Key], ruled: Container[Op]
    ) -> None:
        super().__init__(keys)
        self._entries = entries
        self._sources = steep
        self._ruled = ruled

    @cached_property
    def steep(self) -> set[Key]:
        """Those from which a mask could reach a slope that is not finite. No other gets one."""
        steep = set(self._sources)
        for op, inputs, attrs, outputs, _ in self._entries:
            name = op.name
            is_linear = op.elementwise and (op.linear or op.transparent)
            if is_linear or name in MOVES or name in _CHOICES:
                if steep.isdisjoint([x._key for x in inputs]):
                    continue
            elif op in self._ruled and not (  # any other is its definition, which may be steep
                op.elementwise or name in _STEEP or Program in map(type, attrs.values())
            ):
                continue
            steep.update([y._key for y in outputs])
        return steep & self
