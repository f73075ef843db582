"""What an engine claims of the slopes at some inputs, from its reverse or its forward rules."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from unified_api.gradients.checker.engines.precision import (
    Array,
    coarsest,
    is_inexact,
    precision_of,
    unchanged,
)
from unified_api.gradients.checker.engines.subject import (
    BrokenContract,
    NotDifferentiable,
    Subject,
    WrongGradientCount,
)
from unified_api.gradients.checker.measure.directions import Leaf, Line, coordinates
from unified_api.gradients.checker.measure.outputs import Channels, numbers

RAISES = "taking the gradient raises"  # how the finding for an error in a rule begins


class Backward:
    """The claimed pullback at `arrays`. It holds every call to the shapes and dtypes it owes."""

    def __init__(self, subject: Subject, arrays: Sequence[Array], leaves: Sequence[Leaf]) -> None:
        self._subject, self._arrays, self._leaves = subject, arrays, leaves
        with _explaining(subject):
            self.outputs, self._pullback = subject.linearize(arrays)

    def __call__(self, cotangents: Sequence[Array], *, as_they_are: bool = False) -> list[Array]:
        """One vector of slopes for each leaf."""
        given = cotangents if as_they_are else [np.array(each, order="C") for each in cotangents]
        kept = [each.copy() for each in cotangents] if as_they_are else cotangents
        with _explaining(self._subject):
            gradients = self._pullback(given)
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
        else:
            unfit = gradient.dtype.kind == "c" and source.dtype.kind != "c"
            unfit |= precision_of(gradient.dtype).eps > coarsest([*self._arrays, *self.outputs]).eps
        if unfit:
            problem = f"the gradient has dtype {gradient.dtype}, but the input has {source.dtype}"
            raise BrokenContract(problem, name)


class Claim:
    """`gradients` has a matrix for each leaf, with a row for each row of `weights`.

    The rule is given `factor` times each cotangent or tangent, and its result is scaled back. A
    forward rule gives no gradient of a leaf that is not `small`, only slopes along lines.
    `outputs` are the values that the rule computed on the way, once it has run.
    """

    def __init__(
        self,
        subject: Subject,
        arrays: Sequence[Array],
        leaves: Sequence[Leaf],
        small: Sequence[bool],
        channels: Channels,
        weights: Array,
        factor: float = 1.0,
    ) -> None:
        self._subject, self._arrays, self._factor = subject, arrays, factor
        self._channels, self._weights = channels, weights
        self.outputs: list[Array] = []
        self._whole = [is_small or not subject.forward for is_small in small]
        if subject.forward:
            self.gradients = [np.zeros((len(weights), leaf.size)) for leaf in leaves]
            for leaf in filter(self.has, leaves):
                for line in coordinates(leaf, range(leaf.size)):
                    self.gradients[leaf.slot][:, line.entry] = weights @ self._pushed(line)
        else:
            backward = Backward(subject, arrays, leaves)
            self.outputs = backward.outputs
            rows = [backward(channels.cotangents(factor * w, backward.outputs)) for w in weights]
            self.gradients = [np.stack(each) if rows[1:] else each[0][None] for each in zip(*rows)]

    def has(self, leaf: Leaf) -> bool:
        return self._whole[leaf.slot]

    def along(self, lines: Sequence[Line]) -> tuple[Array, Array]:
        """The slopes, by cotangent and line, and the size of the terms that each is a sum of."""
        slopes, terms = project(lines, self.gradients)
        for number, line in enumerate(lines):
            if not all(self.has(move.leaf) for move in line.moves):
                slopes[:, number] = self._weights @ self._pushed(line)
        return slopes / self._factor, terms / self._factor

    def _pushed(self, line: Line) -> Array:
        with _explaining(self._subject):
            tangents = line.tangents(self._arrays, self._factor)
            self.outputs, found = self._subject.push_forward(self._arrays, tangents)
            return self._channels.gather(numbers(found))


def project(lines: Sequence[Line], gradients: Sequence[Array]) -> tuple[Array, Array]:
    slopes, terms = np.array([line.project(gradients) for line in lines]).transpose(1, 2, 0)
    return slopes, terms


@contextlib.contextmanager
def _explaining(subject: Subject) -> Iterator[None]:
    """An error in a rule is a finding, unless it says that there is no rule."""
    try:
        yield
    except (BrokenContract, NotDifferentiable, WrongGradientCount):
        raise
    except Exception as error:
        text = f"{type(error).__name__}: {error}"
        if subject.order > 1:
            raise NotDifferentiable(text) from error
        raise BrokenContract(f"{RAISES} {text}") from error
