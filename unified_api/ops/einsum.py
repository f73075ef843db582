"""`einsum` and `tensordot`, as a series of matrix products."""

import functools
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from unified_api.core import Axes, Data, Size, Tensor
from unified_api.errors import ArgumentError, ArgumentTypeError, ShapeError
from unified_api.ops.manipulation import permute_op, reshape
from unified_api.ops.partial.deferred import deferrable
from unified_api.ops.products import diagonal, matmul_op
from unified_api.ops.reductions import sum_op, widened
from unified_api.ops.shapes import as_axes, as_int
from unified_api.ops.tensor.conversion import cast, numbers

# An axis is labelled by a letter or, under an ellipsis, by its place counted from the right.
Label: TypeAlias = str | int
Labels: TypeAlias = tuple[Label, ...]

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    tensor: Tensor
    labels: Labels


@deferrable
def einsum(subscripts: str, /, *operands: Data, optimize: bool | str = True) -> Tensor:
    """A sum of products, written with a letter for each axis, as in NumPy.

    Without `->`, the result has the letters that occur once, in alphabetical order. A letter that
    is repeated within an operand takes its diagonal, `...` stands for any other axes, and a size of
    1 broadcasts. The order of the products is always chosen to keep them small, so `optimize` has
    no effect.

    >>> ua.einsum("...ij,j->...i", np.ones((4, 2, 3)), np.ones(3)).shape
    (4, 2)
    """
    if not isinstance(subscripts, str) or not operands:
        raise ArgumentTypeError('einsum: it takes a string, such as "ij,jk->ik", and then operands')
    tensors = numbers("einsum", *operands)
    inputs, output, sizes = parse_subscripts(subscripts, tuple([x.spec.dims for x in tensors]))
    terms = [_distinct(widened(x), labels, sizes) for x, labels in zip(tensors, inputs)]

    def needed(*without: int) -> set[Label]:
        return set(output).union(*[t.labels for i, t in enumerate(terms) if i not in without])

    def cost(pair: tuple[int, int]) -> tuple[bool, int, int]:
        """Outer products go last. Before them, what frees the most memory, then the least work."""
        a, b = (set(terms[i].labels) for i in pair)
        groups = a, b, (a | b) & needed(*pair), a | b
        size_a, size_b, result, work = (math.prod(map(sizes.__getitem__, x)) for x in groups)
        return not a & b, result - size_a - size_b, work

    terms = [_summed(term, needed(i)) for i, term in enumerate(terms)]
    while len(terms) > 1:
        i, j = min(itertools.combinations(range(len(terms)), 2), key=cost) if terms[2:] else (0, 1)
        terms[i] = _contract(terms[i], terms[j], needed(i, j), sizes)
        del terms[j]
    return cast(_arranged(terms[0], output), tensors[0].dtype)


@deferrable
def tensordot(x1: Data, x2: Data, /, axes: Size | Sequence[Axes] = 2) -> Tensor:
    """The sum of products over the last `axes` axes of `x1` and the first `axes` of `x2`.

    `axes` may instead be two sequences, which pair axes of `x1` with axes of `x2`.
    """
    a, b = numbers("tensordot", x1, x2)
    rank_a, rank_b = a.spec.rank, b.spec.rank
    if not isinstance(axes, list | tuple):
        count = as_int("tensordot", "axes", axes)
        if not 0 <= count <= min(rank_a, rank_b):
            raise ShapeError(f"tensordot: shapes {a.shape} and {b.shape} cannot share {count} axes")
        axes = range(rank_a - count, rank_a), range(count)
    if len(axes) != 2:
        raise ArgumentError(f"tensordot: axes must be an integer or two sequences, got {axes}")
    left, right = as_axes("tensordot", axes[0], rank_a), as_axes("tensordot", axes[1], rank_b)
    if [a.spec.dims[i] for i in left] != [b.spec.dims[i] for i in right]:
        raise ShapeError(
            f"tensordot: axes {left} of shape {a.shape} and axes {right} of shape {b.shape} must "
            "have the same sizes"
        )
    labels = tuple(left[right.index(i)] if i in right else rank_a + i for i in range(rank_b))
    sizes: dict[Label, int] = dict(enumerate(a.spec.dims + b.spec.dims))
    return _contract(_Term(a, tuple(range(rank_a))), _Term(b, labels), set(), sizes).tensor


@functools.lru_cache(1024)
def parse_subscripts(
    subscripts: str, shapes: tuple[tuple[int, ...], ...]
) -> tuple[list[Labels], Labels, Mapping[Label, int]]:
    """The labels of each operand, those of the result, and the size of each label."""
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    texts = left.split(",")
    if len(texts) != len(shapes):
        raise ArgumentError(
            f"einsum: {subscripts!r} needs {len(texts)} operands, got {len(shapes)}"
        )
    inputs, sizes = [], dict[Label, int]()
    for text, shape in zip(texts, shapes):
        labels = _labels(text, len(shape) - len(text.replace("...", "")))
        if len(labels) != len(shape):
            raise ShapeError(f"einsum: {text!r} must have a letter for each axis of shape {shape}")
        inputs.append(labels)
        for label, size in zip(labels, shape):
            known = sizes.get(label, 1)
            if size != shape[labels.index(label)] or (size != known and 1 not in (size, known)):
                what = f"axis {label} of '...'" if isinstance(label, int) else repr(label)
                raise ShapeError(
                    f"einsum: {what} must have one size, but {subscripts!r} got shapes {shapes}"
                )
            sizes[label] = size if known == 1 else known
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    output = _labels(right, sum(isinstance(label, int) for label in sizes))
    if len(set(output)) < len(output) or not sizes.keys() >= set(output):
        raise ArgumentError(
            f"einsum: each letter after '->' in {subscripts!r} must occur once, and in an operand"
        )
    return inputs, output, sizes


def _labels(text: str, hidden: int) -> Labels:
    match = _TERM.fullmatch(text)
    if match is None:
        raise ArgumentError(f"einsum: {text!r} may hold only letters and one '...'")
    before, ellipsis, after = match.groups()
    return (*before, *range(-hidden if ellipsis else 0, 0), *after)


def _distinct(x: Tensor, labels: Labels, sizes: Mapping[Label, int]) -> _Term:
    """The operand with diagonals for its repeated labels, and without the axes that broadcast."""
    term = _Term(x, labels)
    for label in dict.fromkeys(labels):
        while term.labels.count(label) > 1:
            pair = [i for i, other in enumerate(term.labels) if other == label][:2]
            axes = (*[i for i in range(len(term.labels)) if i not in pair], *pair)
            picked = diagonal(permute_op(term.tensor, axes=axes))
            term = _Term(picked, tuple([term.labels[i] for i in axes[:-1]]))
    kept = tuple([label for label, n in zip(term.labels, term.tensor.shape) if n == sizes[label]])
    return _Term(reshape(term.tensor, [sizes[label] for label in kept]), kept)


def _summed(term: _Term, needed: set[Label]) -> _Term:
    axes = tuple([i for i, label in enumerate(term.labels) if label not in needed])
    if not axes:
        return term
    kept = tuple([label for label in term.labels if label in needed])
    return _Term(sum_op(term.tensor, axes=axes, keepdims=False), kept)


def _contract(a: _Term, b: _Term, needed: set[Label], sizes: Mapping[Label, int]) -> _Term:
    """The product of two terms, summed over the labels that they share and nothing else needs."""
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label in b.labels and label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]

    def matrices(term: _Term, first: list[Label], second: list[Label]) -> Tensor:
        groups = [*[[label] for label in batch], first, second]
        shape = [math.prod([sizes[label] for label in group]) for group in groups]
        return reshape(_arranged(term, itertools.chain(*groups)), shape)

    left, right = matrices(a, rows, inner), matrices(b, inner, columns)
    product = matmul_op(left, right, flip_a=False, flip_b=False) if inner else left * right
    labels = (*batch, *rows, *columns)
    return _Term(reshape(product, [sizes[label] for label in labels]), labels)


def _arranged(term: _Term, labels: Iterable[Label]) -> Tensor:
    axes = tuple(map(term.labels.index, labels))
    return term.tensor if list(axes) == sorted(axes) else permute_op(term.tensor, axes=axes)
