"""The outputs of f as a short vector of real *components*, each with its own measured derivative.

Derivatives are measured for each component, and only then weighted and summed. So one set of calls
of f serves every cotangent, and each component gets the step size that suits it.

If the outputs are small, each of their real numbers is a component. Otherwise they are *pooled*:
a component is a weighted sum over a block of consecutive numbers, so that the memory that is kept
for each call of f does not grow with the outputs.
"""

from collections.abc import Sequence

import numpy as np

from unified_api.gradients.checker.engines.precision import (
    Array,
    Precision,
    as_reals,
    from_reals,
    power_of_two,
    precision_of,
    typical_size,
)
from unified_api.gradients.checker.measure.directions import signed_weights
from unified_api.gradients.checker.measure.leaves import locate_real_number

_MAX_COMPONENTS = 1024  # outputs with more real numbers than this are pooled, to bound memory
# If components differ in magnitude by more than this factor, the errors of the small ones would
# go unseen in a plain sum.
_MAX_BALANCED_RATIO = 64
# A pooled number that is more than this many times the typical one is scaled down, because its
# rounding error would drown the rest of its block.
_OUTLIER_RATIO = 4
_POOLING_WEIGHTS = np.array([0.5, 1, 2, -0.5, -1, -2], np.float32)  # products with these are exact


class OutputComponents:
    """The linear map from the real numbers of f's outputs to the components.

    Args:
        outputs: The outputs of f at the point that is checked.
        random: Draws the weights within the pooled blocks. If None, every weight is 1.
        max_components: Outputs that have more real numbers than this are pooled.

    Attributes:
        count: The number of components.
        owners: For each component, the index of the output that it comes from.
    """

    def __init__(
        self,
        outputs: Sequence[Array],
        random: np.random.Generator | None,
        max_components: int = _MAX_COMPONENTS,
    ) -> None:
        self._outputs = outputs
        sizes = [as_reals(output).size for output in outputs]
        # Where each output, and each component's block, starts in `concatenated_reals(outputs)`.
        self._output_starts = np.cumsum([0, *sizes])
        self._block_starts = np.arange(sum(sizes))
        self._pooling_weights: Array | None = None
        if sum(sizes) > max_components:
            blocks_per_output = max(max_components // len(outputs), 1)
            block_starts = [
                start + np.arange(0, size, size // blocks_per_output + 1)
                for start, size in zip(self._output_starts, sizes)
            ]
            self._block_starts = np.concatenate(block_starts)
            self._pooling_weights = np.concatenate([_pooling_weights(y, random) for y in outputs])
        self.count = self._block_starts.size
        self.owners = np.searchsorted(self._output_starts, self._block_starts, side="right") - 1

    @property
    def is_pooled(self) -> bool:
        return self._pooling_weights is not None

    def pool(self, reals: Array) -> Array:
        """Return the components, given all the real numbers of the outputs."""
        if self._pooling_weights is None:
            return reals
        return np.add.reduceat(reals * self._pooling_weights, self._block_starts)

    def norms(self, reals: Array) -> Array:
        """Return, for each component, the norm of the terms that `pool` would sum."""
        if self._pooling_weights is None:
            return np.abs(reals)
        return np.hypot.reduceat(np.abs(reals * self._pooling_weights), self._block_starts)

    def cotangents(self, weights: Array, outputs: Sequence[Array]) -> list[Array]:
        """Return the cotangents of `outputs` that give each component its entry of `weights`."""
        if self._pooling_weights is not None:
            block_lengths = np.diff(self._block_starts, append=self._output_starts[-1])
            weights = np.repeat(weights, block_lengths) * self._pooling_weights
        pieces = zip(self._output_starts, self._output_starts[1:], outputs)
        return [from_reals(weights[start:stop].copy(), like) for start, stop, like in pieces]

    def random_weights(self, random: np.random.Generator) -> Array:
        """Return a random weight for each component, which the outputs' dtypes hold exactly."""
        if self.is_pooled:  # few bits, so that products with the pooling weights are exact
            return signed_weights(random, self.count).astype(np.float64)
        return self.round_to_output_dtypes(_full_precision_weights(self.count, random))

    def round_to_output_dtypes(self, weights: Array) -> Array:
        """Round each component's weight to the dtype of its output, in place, and return them."""
        for owner, output in enumerate(self._outputs):
            owned = self.owners == owner
            weights[owned] = weights[owned].astype(output.real.dtype)
        return weights

    def locate(self, component: int) -> tuple[int, tuple[int, ...], str]:
        """Return where a component starts, as `(output number, index in that output, part)`.

        The part is "real" or "imaginary" for a complex output, and "" for a real one.
        """
        owner = int(self.owners[component])
        offset = int(self._block_starts[component] - self._output_starts[owner])
        index, part = locate_real_number(offset, self._outputs[owner])
        return owner, index, part


def balancing_weights(magnitudes: Array, precision: Precision) -> Array | None:
    """Return weights under which components of these magnitudes count about equally.

    No weight is below the machine epsilon of `precision`. Returns None if the magnitudes are
    similar enough to need no weights.
    """
    magnitudes = np.where(magnitudes > 0, magnitudes, typical_size(magnitudes))
    if magnitudes.max() <= _MAX_BALANCED_RATIO * magnitudes.min():
        return None
    return np.maximum(power_of_two(magnitudes.min() / magnitudes), precision.eps)


def random_like(arrays: Sequence[Array], random: np.random.Generator) -> list[Array]:
    """Return random arrays of these shapes and dtypes, with entries of magnitude about 1."""
    return [from_reals(_full_precision_weights(as_reals(x).size, random), x) for x in arrays]


def concatenated_reals(outputs: Sequence[Array]) -> Array:
    """Return all the real numbers of `outputs` as one float64 vector."""
    if len(outputs) == 1:
        return as_reals(outputs[0]).astype(np.float64, copy=False)
    return np.concatenate([as_reals(output).astype(np.float64) for output in outputs])


def rounding_scale(output: Array) -> Array:
    """Return, for each real number of `output`, the value that its rounding error is relative to.

    That is the number itself. But both parts of a complex number are only as accurate as its
    modulus.
    """
    return np.repeat(np.abs(output), 2) if output.dtype.kind == "c" else output


def _full_precision_weights(size: int, random: np.random.Generator) -> Array:
    """Return random weights of either sign and of magnitude about 1, with every bit in use."""
    weights: Array = signed_weights(random, size) * random.uniform(0.6, 1.4, size)
    return weights


def _pooling_weights(output: Array, random: np.random.Generator | None) -> Array:
    """Return the weight that each real number of `output` has within its block."""
    magnitudes = np.abs(concatenated_reals([rounding_scale(output)]))
    if random is None:
        return np.ones(magnitudes.size, np.float32)
    strongest_damping = precision_of(output.dtype).eps ** 0.5
    damping = np.clip(_OUTLIER_RATIO * typical_size(magnitudes) / magnitudes, strongest_damping, 1)
    undamped = random.choice(_POOLING_WEIGHTS, magnitudes.size)
    weights: Array = undamped * power_of_two(damping).astype(np.float32)
    return weights
