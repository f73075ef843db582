"""One point at which a gradient is checked, and all that the checks at that point share.

They share the function f, the cotangents, and the derivatives that the rule under test claims.
The outputs of f are seen as a short vector of real *components*, so a cotangent is a vector of
weights for the components.
"""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from unified_api.gradients.checker.engines.interface import BrokenContract, NotDifferentiable
from unified_api.gradients.checker.engines.precision import Array, largest, widen
from unified_api.gradients.checker.engines.subject_under_test import Subject
from unified_api.gradients.checker.judge.claimed import Claim
from unified_api.gradients.checker.measure.leaves import CheckedLeaf
from unified_api.gradients.checker.measure.local_function import LocalFunction, in_double_precision
from unified_api.gradients.checker.measure.outputs import OutputComponents, balancing_weights
from unified_api.gradients.checker.measure.perturbations import random_factors, tie_breaking_factors

# Sizes, in real numbers, that bound the cost of a check. A leaf is one input array, and the other
# sizes count all the checked inputs together.
SMALL_LEAF = 128  # up to this size, each entry of a leaf is moved alone, if the inputs are small
_SMALL_INPUT = 512  # up to this size, the inputs are small
_CHEAP_INPUT = 4096  # up to this size, further backward passes cost little beside the calls of f
_LARGE_INPUT = 2**20  # up to this size, the gradients for a few more cotangents fit in memory
COSTLY_INPUT = 2**22  # beyond this size, one call takes a good part of a second
_MAX_ISOLATED_OUTPUTS = 32  # at most this many outputs or components each get their own cotangent

# An error can cancel by chance under one random cotangent, so there are always at least two.
_RANDOM_COTANGENTS = [f"{nth} random cotangent" for nth in ("a", "another", "a third", "a fourth")]
_MIN_RANDOM_COTANGENTS = 2

# Measuring to much below the allowance for a backward's own rounding would gain little.
_TARGET_ERROR_RATIO = 4  # the target error, as a multiple of that allowance
_MIN_TARGET_ERROR = 2e-8  # twice the smallest such allowance

GROSS_ERROR = 1e-3  # the relative error that the checks for crude mistakes look for


@dataclasses.dataclass(frozen=True)
class CheckOptions:
    """The options of `gradient_report` that steer the judging, under the same names."""

    seed: int = 0
    order: int = 1
    probe: bool = False
    upcast: bool = True
    tolerance: float = 0.0
    forward: bool = False


class Point:
    """The function `subject` at the inputs `arrays`, where it returns `outputs`.

    Attributes:
        random: The generator that the whole check shares.
        is_probe: Whether the checker chose these inputs, as special ones such as zeros or ties.
            Only gross errors count there.
        negligible_error: An absolute error in a derivative that does not count.
        leaves: The inputs that are checked.
        size: How many real numbers they have in all.
        is_costly: Whether they are so large that optional calls are left out.
        is_small: For each leaf, whether it is small enough for each entry to be moved alone.
        components: Reduces the outputs to a short vector of reals.
        f: The function around this point, in its own dtype.
        precision: The lowest precision in which f computes.
        target_error: The relative error of a measured derivative that is small enough.
    """

    def __init__(
        self,
        subject: Subject,
        arrays: Sequence[Array],
        outputs: Sequence[Array],
        random: np.random.Generator,
        options: CheckOptions,
        is_probe: bool = False,
    ) -> None:
        self.subject = subject
        self.arrays = arrays
        self.outputs = outputs
        self.random = random
        self.options = options
        self.is_probe = is_probe
        self.negligible_error = 0.0
        self.leaves = [
            CheckedLeaf(subject.inputs[position], arrays[position], position, slot)
            for slot, position in enumerate(subject.checked)
        ]
        self.size = sum(leaf.size for leaf in self.leaves)
        self.is_costly = self.size > COSTLY_INPUT
        self.is_small = [x.size <= SMALL_LEAF and self.size <= _SMALL_INPUT for x in self.leaves]
        self.components = OutputComponents(outputs, random)
        inner = subject.inner_precision(arrays)
        self.f = LocalFunction(subject.evaluate, arrays, outputs, self.components, inner)
        self.precision = self.f.precision
        floor = GROSS_ERROR if is_probe else _MIN_TARGET_ERROR
        self.target_error = max(floor, _TARGET_ERROR_RATIO * self.precision.rounding)

    @functools.cached_property
    def accurate_f(self) -> LocalFunction:
        """The function whose derivatives are measured: the reference, f in float64, or `f`."""
        if reference := self.subject.reference:
            arrays = list(map(widen, self.arrays))
            return LocalFunction(reference, arrays, reference(arrays), self.components)
        if self.options.upcast:
            return in_double_precision(self.subject, self.f, self.random) or self.f
        return self.f

    @functools.cached_property
    def cotangents(self) -> dict[str, Array]:
        """The cotangents, by their description in a report. Those with no zero weight come first.

        The description is empty for the cotangent of all ones.
        """
        components = self.components
        if components.count == 1:
            return {"": np.ones(1)}
        is_cheap = self.size <= _CHEAP_INPUT and not self.is_probe
        has_whole_jacobian = is_cheap and components.count <= _MAX_ISOLATED_OUTPUTS
        cotangents = {} if components.is_pooled else {"": np.ones(components.count)}

        random_names = _RANDOM_COTANGENTS
        if has_whole_jacobian or not is_cheap:
            random_names = random_names[:_MIN_RANDOM_COTANGENTS]
        for name in random_names:
            cotangents[name] = components.random_weights(self.random)

        if balancing_weights(self.f.magnitudes, self.precision) is not None:
            cotangents["a cotangent that favours small outputs"] = self.balanced_random_weights()

        output_names = self.subject.output_names
        has_few_outputs = 1 < len(output_names) <= _MAX_ISOLATED_OUTPUTS
        if has_whole_jacobian:
            for component, weights in enumerate(np.eye(components.count)):
                cotangents[self._describe_alone(component)] = weights
        elif has_few_outputs and self.size <= _LARGE_INPUT and not self.is_probe:
            for owner, name in enumerate(output_names):
                weights = components.random_weights(self.random) * (components.owners == owner)
                cotangents[f"a random cotangent for {name} alone"] = weights
        return cotangents

    @functools.cached_property
    def weights(self) -> Array:
        """The cotangents as a matrix, with the axes (cotangent, output component)."""
        return np.stack(list(self.cotangents.values()))

    @functools.cached_property
    def is_dense_cotangent(self) -> Array:
        """For each cotangent, whether it has no zero weight."""
        return np.asarray(self.weights.all(axis=1))

    def norm_over_outputs(self, values: Array, margin: float = 1) -> Array:
        """Reduce derivatives that have a row for each cotangent to their norm over the outputs.

        The norm is exact if each output component has a cotangent to itself. Otherwise it is
        estimated from the random cotangents, and multiplied by `margin`.
        """
        is_one_hot = np.count_nonzero(self.weights, axis=1) == 1
        if is_one_hot.sum() >= self.components.count:
            return np.asarray(np.hypot.reduce(np.abs(values[is_one_hot])))
        is_random = [name in _RANDOM_COTANGENTS for name in self.cotangents]
        return np.asarray(margin * np.abs(values[is_random]).max(axis=0))

    def balanced_random_weights(self) -> Array:
        """Return a random cotangent under which every component counts, however small it is."""
        balancing = balancing_weights(self.f.magnitudes, self.precision)
        weights = self.components.random_weights(self.random)
        if balancing is None:
            return weights
        return self.components.round_to_output_dtypes(weights * balancing)

    @functools.cached_property
    def claim(self) -> Claim:
        """The derivatives that the rule under test gives here, in its own dtype."""
        return Claim(
            self.subject, self.arrays, self.leaves, self.is_small, self.components, self.weights
        )

    @functools.cached_property
    def wide_claim(self) -> Claim | None:
        """The derivatives that the rule gives in float64, or None unless f was widened to that."""
        is_widened = self.accurate_f is not self.f and not self.subject.reference
        return self.claim_at(self.accurate_f.arrays, wide=True) if is_widened else None

    @property
    def accurate_claim(self) -> Claim:
        """`wide_claim` if there is one, and otherwise `claim`."""
        return self.wide_claim or self.claim

    def claim_at(self, arrays: Sequence[Array], wide: bool, factor: float = 1.0) -> Claim | None:
        """Return what the rule gives at other inputs, or None if it fails there.

        `wide` runs it in float64, and `factor` rescales its cotangents.
        """
        subject = dataclasses.replace(self.subject, wide=wide)
        try:
            return Claim(
                subject, arrays, self.leaves, self.is_small, self.components, self.weights, factor
            )
        except (BrokenContract, NotDifferentiable):
            return None

    @functools.cached_property
    def largest_derivative(self) -> float:
        """The norm of the largest finite column of the claimed Jacobian, over all leaves."""
        return max(largest(self.norm_over_outputs(x)) for x in self.accurate_claim.gradients)

    @functools.cached_property
    def has_ties(self) -> bool:
        """Whether the inputs are small and two entries tie in magnitude, so f may have a kink."""
        if self.size > _SMALL_INPUT:
            return False
        values = np.concatenate([leaf.values.astype(np.float64) for leaf in self.leaves])
        return len(set(np.abs(values).tolist())) < values.size

    def perturbation_factors(self, *, in_order: bool = False) -> list[Array]:
        """Return random factors by which to move every input number, so that no tie remains.

        With `in_order`, ties are broken by position, as argmax and a stable sort break them.
        """
        if self.has_ties:
            return tie_breaking_factors(self.leaves, self.random, in_order=in_order)
        return random_factors(self.leaves, self.random)

    def _describe_alone(self, component: int) -> str:
        """Return the description of the cotangent that selects one component."""
        owner, index, part = self.components.locate(component)
        name = self.subject.output_names[owner] + (str(list(index)) if index else "")
        return f"the {part} part of {name} alone" if part else f"{name} alone"
