"""Runs the rule under test, a backward or a forward-mode rule, to get the derivatives it claims.

A `Subject` is the function f under test, with its rules. A *leaf* is one of its input arrays.
"""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from unified_api.gradients.checker.engines.interface import (
    BrokenContract,
    NotDifferentiable,
    WrongGradientCount,
)
from unified_api.gradients.checker.engines.precision import (
    Array,
    coarsest,
    is_checkable_dtype,
    precision_of,
    unchanged,
)
from unified_api.gradients.checker.engines.subject_under_test import Subject
from unified_api.gradients.checker.measure.directions import Direction, coordinate_directions
from unified_api.gradients.checker.measure.leaves import CheckedLeaf
from unified_api.gradients.checker.measure.outputs import OutputComponents, concatenated_reals

RULE_RAISES = "taking the gradient raises"  # how a finding begins if the rule raised an error


class CheckedPullback:
    """The backward of the function `subject` at the inputs `arrays`, with a check on every call.

    It raises `BrokenContract` if the backward raises, overwrites a cotangent, or returns a
    gradient of the wrong shape or dtype.

    Attributes:
        outputs: What f returned while it was being differentiated.
    """

    def __init__(
        self, subject: Subject, arrays: Sequence[Array], leaves: Sequence[CheckedLeaf]
    ) -> None:
        self._subject = subject
        self._arrays = arrays
        self._leaves = leaves
        with _translating_errors(subject):
            self.outputs, self._pullback = subject.linearize(arrays)

    def __call__(self, cotangents: Sequence[Array], *, keep_layout: bool = False) -> list[Array]:
        """Return a vector of partial derivatives for each checked input.

        The backward gets contiguous copies of `cotangents`, or with `keep_layout` the originals.
        """
        passed: Sequence[Array]
        before: Sequence[Array]
        if keep_layout:
            passed = cotangents
            before = [each.copy() for each in cotangents]
        else:
            passed = [np.array(each, order="C") for each in cotangents]
            before = cotangents
        with _translating_errors(self._subject):
            gradients = self._pullback(passed)
        if not all(map(unchanged, before, passed)):
            raise BrokenContract("the backward overwrites its cotangent, which others may share")
        pairs = list(zip(self._leaves, gradients))
        for leaf, gradient in pairs:
            if gradient is not None:
                self._check_shape_and_dtype(gradient, self._arrays[leaf.position], leaf.name)
        return [leaf.partial_derivatives(gradient) for leaf, gradient in pairs]

    def _check_shape_and_dtype(self, gradient: Array, source: Array, name: str) -> None:
        if gradient.shape != source.shape:
            problem = f"the gradient has shape {gradient.shape}, but the input has {source.shape}"
            raise BrokenContract(problem, name)
        if not self._has_fitting_dtype(gradient, source):
            problem = f"the gradient has dtype {gradient.dtype}, but the input has {source.dtype}"
            raise BrokenContract(problem, name)

    def _has_fitting_dtype(self, gradient: Array, source: Array) -> bool:
        if not is_checkable_dtype(gradient.dtype):
            return gradient.dtype.kind in "iub" and not gradient.any()  # integer zeros do no harm
        if gradient.dtype.kind == "c" and source.dtype.kind != "c":
            return False
        return precision_of(gradient.dtype).eps <= coarsest([*self._arrays, *self.outputs]).eps


class Claim:
    """The derivatives that the rule under test gives at one point, for several cotangents.

    Args:
        subject: The function. Its `forward` attribute says which of its rules is under test.
        arrays: The inputs.
        leaves: The inputs that are checked.
        is_small: For each leaf, whether to run a forward-mode rule once for each of its entries.
            For other leaves, that rule is run only along the directions that are asked for.
        components: Reduces the outputs to a short vector of reals.
        weights: The cotangents, each as a row of weights for those components.
        factor: Each cotangent or tangent is multiplied by this, and `along` divides it out again.
            That changes nothing but the rounding errors.

    Attributes:
        gradients: For each leaf, a matrix with a row of partial derivatives for each cotangent.
            It is all zeros where `has_gradient` is false.
        outputs: The values of f that the rule computed on its way. Empty until the rule has run.
    """

    def __init__(
        self,
        subject: Subject,
        arrays: Sequence[Array],
        leaves: Sequence[CheckedLeaf],
        is_small: Sequence[bool],
        components: OutputComponents,
        weights: Array,
        factor: float = 1.0,
    ) -> None:
        self._subject = subject
        self._arrays = arrays
        self._is_small = is_small
        self._components = components
        self._weights = weights
        self._factor = factor
        self.outputs: list[Array] = []
        if subject.forward:
            self.gradients = [self._gradient_by_forward_mode(leaf) for leaf in leaves]
        else:
            self.gradients = self._gradients_by_reverse_mode(leaves)

    def has_gradient(self, leaf: CheckedLeaf) -> bool:
        """Return whether every partial derivative for `leaf` is known."""
        return self._is_small[leaf.slot] or not self._subject.forward

    def along(self, directions: Sequence[Direction]) -> tuple[Array, Array]:
        """Return the claimed directional derivatives, and the term norms that `project` defines."""
        derivatives, term_norms = project(directions, self.gradients)
        for index, direction in enumerate(directions):
            if not all(self.has_gradient(part.leaf) for part in direction.parts):
                derivatives[:, index] = self._weights @ self._jvp(direction)
        return derivatives / self._factor, term_norms / self._factor

    def _gradients_by_reverse_mode(self, leaves: Sequence[CheckedLeaf]) -> list[Array]:
        pullback = CheckedPullback(self._subject, self._arrays, leaves)
        self.outputs = pullback.outputs
        by_cotangent = [
            pullback(self._components.cotangents(self._factor * row, pullback.outputs))
            for row in self._weights
        ]
        if len(by_cotangent) == 1:  # stacking would copy a large model's gradients
            return [gradient[None] for gradient in by_cotangent[0]]
        return [np.stack(rows) for rows in zip(*by_cotangent)]

    def _gradient_by_forward_mode(self, leaf: CheckedLeaf) -> Array:
        gradient = np.zeros((len(self._weights), leaf.size))
        if self.has_gradient(leaf):
            for direction in coordinate_directions(leaf, range(leaf.size)):
                gradient[:, direction.entry] = self._weights @ self._jvp(direction)
        return gradient

    def _jvp(self, direction: Direction) -> Array:
        """Return the forward-mode derivative of each output component along `direction`."""
        with _translating_errors(self._subject):
            tangents = direction.tangents(self._arrays, self._factor)
            self.outputs, output_tangents = self._subject.push_forward(self._arrays, tangents)
            return self._components.pool(concatenated_reals(output_tangents))


def project(directions: Sequence[Direction], gradients: Sequence[Array]) -> tuple[Array, Array]:
    """Return the directional derivatives that `gradients` imply, and their term norms.

    Both have the axes (cotangent, direction). A derivative is a sum of products that may cancel,
    and its term norm is the norm of those products.
    """
    projections = np.array([direction.project(gradients) for direction in directions])
    derivatives, term_norms = projections.transpose(1, 2, 0)
    return derivatives, term_norms


@contextlib.contextmanager
def _translating_errors(subject: Subject) -> Iterator[None]:
    """Turn an error that the rule raises into `BrokenContract`, so that it becomes a finding.

    At second order it becomes `NotDifferentiable`, since a backward need not be differentiable.
    """
    try:
        yield
    except (BrokenContract, NotDifferentiable, WrongGradientCount):
        raise
    except Exception as error:
        text = f"{type(error).__name__}: {error}"
        if subject.order > 1:
            raise NotDifferentiable(text) from error
        raise BrokenContract(f"{RULE_RAISES} {text}") from error
