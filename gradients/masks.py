"""Which ops carry masks or infinities, and which tensors have any use for a guard."""

from collections.abc import Container, Iterable, Sequence
from functools import cached_property
from typing import TypeAlias, final

from unified_api.core import Op, Program, tensor
from unified_api.gradients.segments import Entry
from unified_api.ops.elementwise import may_be_infinite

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
_STEEP |= {"unchecked_eig", "unchecked_eigh", "unchecked_svd"}
# Ops with no slope but 0 or 1.
_CHOICES = frozenset({"max", "min", "maximum", "minimum", "relu", "second_run"})
# Ops that pass on an infinite input, as on the way from a bound to the function that saturates.
KEEP_INFINITY = MOVES | _CHOICES | {
    *("add", "subtract", "multiply", "divide", "negative", "positive", "abs", "where", "astype"),
    *("square", "sqrt", "pow", "integer_pow", "fractional_pow", "log", "log1p", "identity"),
}  # fmt: skip
_ADD_UP = frozenset({"sum", "matmul"})
# The inputs that these ops may bring back from infinity, as `1 / x` does.
_INVERTED = {"divide": [1], "pow": [0, 1], "integer_pow": [0], "fractional_pow": [0]}
_POWERS = frozenset({"square", *_INVERTED})


@final
class Live(set[Key]):
    """The keys of the tensors that need a cotangent."""

    def __init__(
        self,
        keys: set[Key],
        entries: Sequence[Entry],
        steep: Iterable[Key],
        ruled: Container[Op],
        start: int = 0,
        losses: Iterable[Key] = (),
    ) -> None:
        super().__init__(keys)
        self._entries = entries
        self._sources = steep
        self._ruled = ruled
        self.unbounded, has_guards = _unbounded(entries[start:], self)
        self.summed = _summed(entries[start:], losses) if has_guards else ()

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


def _unbounded(entries: Sequence[Entry], live: set[Key]) -> tuple[set[Key], bool]:
    """The tensors that an infinite constant could reach, and whether any op could need a guard.

    A quotient or a power always could, and a product only with one of those tensors.
    """
    unbounded: set[Key] = set()
    has_guards = False
    for op, inputs, _, outputs, _ in entries:
        if (name := op.name) in KEEP_INFINITY:
            has_guards = has_guards or name in _POWERS
            for x in inputs:  # unrolled, since this runs for most ops of a model
                key = x._key
                if key in unbounded or (key not in live and may_be_infinite(x)):
                    has_guards = has_guards or name == "multiply"
                    for y in outputs:
                        unbounded.add(y._key)
                    break
    return unbounded, has_guards


def _summed(entries: Sequence[Entry], losses: Iterable[Key]) -> set[Key]:
    """The tensors whose infinities would only be added up, as in a loss. They need no guard."""
    summed = set(losses)
    exposed: set[Key] = set()
    for op, inputs, _, outputs, _ in reversed(entries):
        name, found = op.name, exposed
        if name in _ADD_UP:
            found = summed
        elif name in KEEP_INFINITY and not op.multiple:
            key = outputs[0]._key
            found = summed if key in summed and key not in exposed else exposed
        for x in inputs:
            found.add(x._key)
        for index in _INVERTED.get(name, ()):
            exposed.add(inputs[index]._key)
    return summed - exposed
