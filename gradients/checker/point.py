"""One place at which a gradient is checked: f there, the cotangents, and what is claimed."""

import functools
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from unified_api.gradients.checker import precision
from unified_api.gradients.checker.lines import Leaf, signed_weights
from unified_api.gradients.checker.precision import as_reals, coarsest, from_reals, is_inexact
from unified_api.gradients.checker.subject import (
    Array, BrokenContract, NotDifferentiable, Subject, WrongGradientCount, unchanged,
)  # fmt: skip
from unified_api.gradients.checker.surface import Channels, Surface, widened

SMALL_INPUT = 512

Gradients: TypeAlias = list[Array]
"""One vector of slopes for each leaf."""


class Backward:
    """The claimed pullback at `arrays`. It holds every call to the shapes and dtypes it owes."""

    def __init__(self, subject: Subject, arrays: Sequence[Array], leaves: Sequence[Leaf]) -> None:
        self._subject, self._arrays, self._leaves = subject, arrays, leaves
        try:
            self.outputs, self._pullback = subject.linearize(arrays)
        except Exception as error:
            raise self._explained(error) from error

    def __call__(self, cotangents: Sequence[Array], *, as_they_are: bool = False) -> Gradients:
        given = cotangents if as_they_are else [np.array(each, order="C") for each in cotangents]
        kept = [each.copy() for each in cotangents] if as_they_are else cotangents
        try:
            gradients = self._pullback(given)
        except Exception as error:
            raise self._explained(error) from error
        if not all(map(unchanged, kept, given)):
            raise BrokenContract("the backward overwrites its cotangent, which others may share")
        for leaf, gradient in zip(self._leaves, gradients):
            if gradient is not None:
                self._inspect(gradient, self._arrays[leaf.position], leaf.name)
        return [leaf.gradient(gradient) for leaf, gradient in zip(self._leaves, gradients)]

    def _inspect(self, gradient: Array, source: Array, name: str) -> None:
        if gradient.shape != source.shape:
            problem = f"the gradient has shape {gradient.shape}, but the input has {source.shape}"
            raise BrokenContract(problem, name)
        if not is_inexact(gradient.dtype):
            unfit = gradient.dtype.kind not in "iub" or bool(gradient.any())
        elif gradient.dtype.kind == "c" and source.dtype.kind != "c":
            unfit = True
        else:
            eps = precision.precision_of(gradient.dtype).eps
            unfit = eps > coarsest([*self._arrays, *self.outputs]).eps
        if unfit:
            problem = f"the gradient has dtype {gradient.dtype}, but the input has {source.dtype}"
            raise BrokenContract(problem, name)

    def _explained(self, error: Exception) -> Exception:
        if isinstance(error, BrokenContract):
            return BrokenContract(str(error), error.argument)
        if isinstance(error, NotDifferentiable | WrongGradientCount):
            return type(error)(str(error))
        text = f"{type(error).__name__}: {error}"
        if self._subject.order > 1:
            return NotDifferentiable(text)
        return BrokenContract(f"taking the gradient raises {text}")


class Point:
    """A subject at `arrays`, where it returns `outputs`."""

    def __init__(
        self,
        subject: Subject,
        arrays: Sequence[Array],
        outputs: Sequence[Array],
        random: np.random.Generator,
        *,
        upcast: bool,
        most_alone: int,
    ) -> None:
        """Up to `most_alone` output numbers each get a cotangent to themselves."""
        self.subject, self.arrays, self.outputs, self.random = subject, arrays, outputs, random
        self.upcast, self._most_alone = upcast, most_alone
        # At a probe, which the caller did not choose, f gets the benefit of the doubt.
        self.is_probe = False
        self.negligible = 0.0  # an absolute error that does not count
        self.leaves = [
            Leaf(subject.inputs[position], arrays[position], position, slot)
            for slot, position in enumerate(subject.checked)
        ]
        self.size = sum(leaf.size for leaf in self.leaves)
        self.precision = coarsest([*arrays, *outputs])
        self.channels = Channels(outputs, random)
        self.native = Surface(subject, arrays, outputs, self.channels)
        self.backward = Backward(subject, arrays, self.leaves)

    @functools.cached_property
    def surface(self) -> Surface:
        """Where the reference slopes are measured."""
        return (self.upcast and widened(self.native, self.outputs, self.random)) or self.native

    @functools.cached_property
    def cotangents(self) -> dict[str, Array]:
        """Weights for the channels, by description. Those that weigh all channels come first."""
        count = self.channels.count
        found = {} if self.channels.pooled else {"": np.ones(count)}
        if count > 1:
            found["a random cotangent"] = self._random_weights()
            found["another random cotangent"] = self._random_weights()
            if self._evening is not None:
                found["a cotangent that favours small outputs"] = self.telling_weights()
        if 1 < count <= self._most_alone and self.size <= 4096:
            found |= {self._describe(n): weights for n, weights in enumerate(np.eye(count))}
        elif 1 < len(self.outputs) <= self._most_alone and self.size <= 2**20:
            for owner, name in enumerate(self.subject.output_names):
                alone = self._random_weights() * (self.channels.owners == owner)
                found[f"a random cotangent for {name} alone"] = alone
        return {name: self.channels.rounded(weights) for name, weights in found.items()}

    @functools.cached_property
    def weights(self) -> Array:
        return np.stack(list(self.cotangents.values()))

    @functools.cached_property
    def gradients(self) -> list[Gradients]:
        """What the backward claims for each cotangent."""
        return [self.backward(self.channels.cotangents(weights)) for weights in self.weights]

    @functools.cached_property
    def steepest(self) -> float:
        """The largest finite slope that is claimed under a cotangent that weighs everything."""
        sizes = (np.abs(each) for gradients in self.gradients[:2] for each in gradients)
        return max(float(size[np.isfinite(size)].max(initial=0)) for size in sizes)

    @functools.cached_property
    def has_ties(self) -> bool:
        """Whether two numbers of a small input are of one size, so that f may have a kink here."""
        if self.size > SMALL_INPUT:
            return False
        values = np.concatenate([leaf.values.astype(np.float64) for leaf in self.leaves])
        return len(set(np.abs(values).tolist())) < values.size

    def gradients_at(self, arrays: Sequence[Array]) -> list[Gradients] | None:
        """The same at other inputs, perhaps wider ones. None if the backward fails there."""
        try:
            backward = Backward(self.subject, arrays, self.leaves)
            return [
                backward([g.astype(y.dtype) for g, y in zip(seeds, backward.outputs)])
                for seeds in map(self.channels.cotangents, self.weights)
            ]
        except (BrokenContract, NotDifferentiable):
            return None

    def gradients_scaled(self, factor: float) -> list[Gradients]:
        """The claims for cotangents that are `factor` times as large."""
        return [self.backward(self.channels.cotangents(factor * each)) for each in self.weights]

    def displaced(self, distance: float, signs: Sequence[Array]) -> list[Array]:
        """The inputs, with each checked number moved by a fraction of its own size."""
        arrays = list(self.arrays)
        for leaf, sign in zip(self.leaves, signs):
            offsets = leaf.sizes()
            offsets *= sign
            offsets *= distance
            arrays[leaf.position] = leaf.moved(leaf.array, slice(None), offsets)
        return arrays

    def random_signs(self) -> list[Array]:
        """Factors of either sign, about one in size."""
        draws = (self.random.random(leaf.size, np.float32) - 0.5 for leaf in self.leaves)
        return [0.8 * draw + np.copysign(np.float32(0.6), draw) for draw in draws]

    def tie_breaking_signs(self, *, in_order: bool) -> list[Array]:
        """The same, but far enough apart for equal numbers that no two of them stay equal.

        With `in_order`, ties are broken by position, as argmax and a stable sort break them.
        """
        if not self.has_ties:
            return self.random_signs()
        values = np.concatenate([leaf.values.astype(np.float64) for leaf in self.leaves])
        signs = np.concatenate(self.random_signs())
        _, groups, counts = np.unique(np.abs(values), return_inverse=True, return_counts=True)
        for group in np.flatnonzero(counts > 1):
            members = np.flatnonzero(groups == group)
            ranks = np.arange(1, members.size + 1)
            shuffled = np.copysign(self.random.permutation(ranks), signs[members])
            signs[members] = ranks if in_order else shuffled
        return np.split(signs, np.cumsum([leaf.size for leaf in self.leaves])[:-1])

    def telling_weights(self) -> Array:
        """Random weights under which every channel counts, however small its value."""
        evening = 1 if self._evening is None else self._evening
        return self.channels.rounded(self._random_weights() * evening)

    @functools.cached_property
    def _evening(self) -> Array | None:
        sizes = self.native.sizes
        sizes = np.where(sizes > 0, sizes, precision.typical_size(sizes))
        if sizes.max() <= 64 * sizes.min():
            return None
        return np.maximum(precision.power_of_two(sizes.min() / sizes), self.precision.eps)

    def _random_weights(self) -> Array:
        weights = signed_weights(self.random, self.channels.count).astype(np.float64)
        if self.channels.pooled:  # its product with the weights within a run must be exact
            return weights
        return weights * self.random.uniform(0.6, 1.4, weights.size)

    def _describe(self, channel: int) -> str:
        owner, index, part = self.channels.locate(channel)
        name = self.subject.output_names[owner] + (str(list(index)) if index else "")
        return f"the {part} part of {name} alone" if part else f"{name} alone"


def random_like(arrays: Sequence[Array], random: np.random.Generator) -> list[Array]:
    """Cotangents for `arrays`: of both signs, and about one in size."""
    sizes = [as_reals(array).size for array in arrays]
    reals = [signed_weights(random, size) * random.uniform(0.6, 1.4, size) for size in sizes]
    return list(map(from_reals, reals, arrays))


def all_finite(arrays: Sequence[Array]) -> bool:
    return all(np.isfinite(array).all() for array in arrays)
