"""One place at which a gradient is checked: f there, the cotangents, and what is claimed."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from unified_api.gradients.checker.engines.precision import Array, largest, widen
from unified_api.gradients.checker.engines.subject import BrokenContract, NotDifferentiable, Subject
from unified_api.gradients.checker.judge.claimed import Claim
from unified_api.gradients.checker.measure import directions as lines
from unified_api.gradients.checker.measure.local_function import Surface, widened
from unified_api.gradients.checker.measure.outputs import Channels

# Sizes, in real numbers, that bound the cost of a check.
SMALL_LEAF, SMALL_INPUT = 128, 512  # up to these, every entry is moved alone
_CHEAP_INPUT = 4096  # up to this, a backward costs little beside the calls of f
_LARGE_INPUT = 2**20  # up to this, the gradients for a few more cotangents fit in memory
COSTLY_INPUT = 2**22  # from this, a call takes a good part of a second
_MOST_ALONE = 32  # outputs that each get a cotangent to themselves
_RANDOM = [f"{nth} random cotangent" for nth in ("a", "another", "a third", "a fourth")]

_FINEST_GOAL = 2e-8  # twice the least allowance for rounding: a sharper slope would gain little
GROSS_ERROR = 1e-3


@dataclasses.dataclass(frozen=True)
class Options:
    seed: int = 0
    order: int = 1
    probe: bool = False
    upcast: bool = True
    tolerance: float = 0.0
    forward: bool = False


class Point:
    """A subject at `arrays`, where it returns `outputs`."""

    def __init__(
        self,
        subject: Subject,
        arrays: Sequence[Array],
        outputs: Sequence[Array],
        random: np.random.Generator,
        options: Options,
        is_probe: bool = False,
    ) -> None:
        """At a probe, which the caller did not choose, only gross errors count."""
        self.subject, self.arrays, self.outputs, self.random = subject, arrays, outputs, random
        self.options, self.is_probe = options, is_probe
        self.negligible = 0.0  # an absolute error that does not count
        self.leaves = [
            lines.Leaf(subject.inputs[position], arrays[position], position, slot)
            for slot, position in enumerate(subject.checked)
        ]
        self.size = sum(leaf.size for leaf in self.leaves)
        self.is_costly = self.size > COSTLY_INPUT
        self.small = [x.size <= SMALL_LEAF and self.size <= SMALL_INPUT for x in self.leaves]
        self.channels = Channels(outputs, random)
        inner = subject.inner_precision(arrays)
        self.native = Surface(subject.evaluate, arrays, outputs, self.channels, inner)
        self.precision = self.native.precision
        # The relative error of a slope at which measuring stops.
        self.goal = max(_FINEST_GOAL, 4 * self.precision.rounding, GROSS_ERROR * is_probe)

    @functools.cached_property
    def surface(self) -> Surface:
        """Where the true slopes are measured."""
        if reference := self.subject.reference:
            arrays = list(map(widen, self.arrays))
            return Surface(reference, arrays, reference(arrays), self.channels)
        wide = self.options.upcast and widened(self.subject, self.native, self.random)
        return wide or self.native

    @functools.cached_property
    def cotangents(self) -> dict[str, Array]:
        """Weights for the channels, by description. Those that weigh all channels come first."""
        channels, names = self.channels, self.subject.output_names
        count = channels.count
        draw = functools.partial(channels.random_weights, self.random)
        if count == 1:
            return {"": np.ones(1)}
        is_cheap = self.size <= _CHEAP_INPUT and not self.is_probe
        by_number = is_cheap and count <= _MOST_ALONE
        found = {} if channels.pooled else {"": np.ones(count)}
        # An error can cancel under one or two by chance.
        found |= {name: draw() for name in _RANDOM[: 4 if is_cheap and not by_number else 2]}
        if channels.evening(self.native.sizes, self.precision) is not None:
            found["a cotangent that favours small outputs"] = self.telling_weights()
        if by_number:
            found |= {self._describe(n): weights for n, weights in enumerate(np.eye(count))}
        elif 1 < len(names) <= _MOST_ALONE and self.size <= _LARGE_INPUT and not self.is_probe:
            for owner, name in enumerate(names):
                found[f"a random cotangent for {name} alone"] = draw() * (channels.owners == owner)
        return found

    @functools.cached_property
    def weights(self) -> Array:
        return np.stack(list(self.cotangents.values()))

    def over_outputs(self, values: Array, luck: float = 1) -> Array:
        """From a row for each cotangent to the norm over outputs, or `luck` times an estimate."""
        alone = np.count_nonzero(self.weights, axis=1) == 1
        if alone.sum() >= self.channels.count:  # the whole Jacobian is at hand
            return np.asarray(np.hypot.reduce(np.abs(values[alone])))
        drawn = values[[name in _RANDOM for name in self.cotangents]]
        return np.asarray(luck * np.abs(drawn).max(axis=0))

    def telling_weights(self) -> Array:
        """Random weights under which every channel counts, however small its value."""
        evening = self.channels.evening(self.native.sizes, self.precision)
        weights = self.channels.random_weights(self.random)
        return weights if evening is None else self.channels.rounded(weights * evening)

    @functools.cached_property
    def claim(self) -> Claim:
        return Claim(
            self.subject, self.arrays, self.leaves, self.small, self.channels, self.weights
        )

    @functools.cached_property
    def wide_claim(self) -> Claim | None:
        """That of the same backward in double precision, if it runs so and f is measured so."""
        is_wide = self.surface is not self.native and not self.subject.reference
        return self.claim_at(self.surface.arrays, wide=True) if is_wide else None

    def claim_at(self, arrays: Sequence[Array], wide: bool, factor: float = 1.0) -> Claim | None:
        """None if the backward fails there."""
        subject = dataclasses.replace(self.subject, wide=wide)
        try:
            return Claim(
                subject, arrays, self.leaves, self.small, self.channels, self.weights, factor
            )
        except (BrokenContract, NotDifferentiable):
            return None

    @functools.cached_property
    def steepest(self) -> float:
        """The norm of the largest finite column of the claimed Jacobian."""
        return max(largest(self.over_outputs(x)) for x in (self.wide_claim or self.claim).gradients)

    @functools.cached_property
    def has_ties(self) -> bool:
        """Whether two numbers of a small input are of one size, so that f may have a kink here."""
        if self.size > SMALL_INPUT:
            return False
        values = np.concatenate([leaf.values.astype(np.float64) for leaf in self.leaves])
        return len(set(np.abs(values).tolist())) < values.size

    def signs(self, *, in_order: bool = False) -> list[Array]:
        """A way to move every number, which breaks any ties."""
        if self.has_ties:
            return lines.tie_breaking_signs(self.leaves, self.random, in_order=in_order)
        return lines.random_signs(self.leaves, self.random)

    def _describe(self, channel: int) -> str:
        owner, index, part = self.channels.locate(channel)
        name = self.subject.output_names[owner] + (str(list(index)) if index else "")
        return f"the {part} part of {name} alone" if part else f"{name} alone"
