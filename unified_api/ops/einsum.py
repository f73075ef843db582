"""`einsum` and `tensordot`, computed as a series of matrix products.

Each axis gets a label, such as its letter in the subscripts, and a tensor with its labels is a
term. `einsum` first takes diagonals, and sums the axes that only one term has and the output lacks.
It then contracts two terms at a time, greedily choosing the cheapest pair, until one is left. To
contract is to multiply two terms and sum over shared labels, which is one batched `matmul`.
"""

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

# The axes that an ellipsis stands for are labelled ..., -2, -1, so that they line up from the
# right, as in broadcasting. `tensordot` numbers its axes from 0.
Label: TypeAlias = str | int
Labels: TypeAlias = tuple[Label, ...]

_SUBSCRIPT = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    """An operand or an intermediate product, with a label for each of its axes."""

    tensor: Tensor
    labels: Labels


@deferrable
def einsum(subscripts: str, /, *operands: Data, optimize: bool | str = True) -> Tensor:
    """Return a sum of products that is written with a letter for each axis, as in NumPy.

    Axes with the same letter are multiplied together, and a size of 1 broadcasts. A letter that is
    repeated within one operand takes a diagonal. The letters that the result lacks are summed over.
    So is `...` if the result lacks it, which NumPy refuses.

    Args:
        subscripts: The letters of each operand, separated by commas, then `->` and the letters of
            the result, as in "ij,jk->ik". `...` stands for any other axes. Without `->`, the result
            has those axes, and then the letters that occur once, sorted with capitals first.
        *operands: The tensors. NumPy's other form, with lists of axis numbers, is not supported.
        optimize: Has no effect. The order of the products is always chosen to keep them small.

    Returns:
        A tensor of the operands' common dtype, with an axis for each letter of the result.

    Raises:
        ArgumentError: If the subscripts are malformed, or are for another number of operands.
        ShapeError: If an operand does not have one letter per axis, or a letter has two sizes.
        DTypeError: If all the operands are boolean.

    Example:
        >>> ua.einsum("ii->", [[1, 2], [3, 4]])
        Tensor(5, dtype=int64)
        >>> ua.einsum("...ij,j->...i", np.ones((4, 2, 3)), np.ones(3)).shape
        (4, 2)
    """
    if not isinstance(subscripts, str) or not operands:
        raise ArgumentTypeError('einsum: pass a string such as "ij,jk->ik", then the operands')
    tensors = numbers("einsum", *operands)
    inputs, output, sizes = parse_subscripts(subscripts, tuple([x.spec.dims for x in tensors]))
    terms = [_make_term(widened(x), labels, sizes) for x, labels in zip(tensors, inputs)]

    def needed(*without: int) -> set[Label]:
        """Return the labels of the output, and of every term but those at these positions."""
        others = [term.labels for i, term in enumerate(terms) if i not in without]
        return set(output).union(*others)

    def elements(labels: set[Label]) -> int:
        return math.prod([sizes[label] for label in labels])

    def cost(pair: tuple[int, int]) -> tuple[bool, int, int]:
        """Return the key by which the cheapest pair of terms to contract sorts first.

        Outer products come last. Otherwise the growth in memory decides, and then the work.
        """
        a, b = (set(terms[i].labels) for i in pair)
        is_outer_product = a.isdisjoint(b)
        growth = elements((a | b) & needed(*pair)) - elements(a) - elements(b)
        work = elements(a | b)
        return is_outer_product, growth, work

    terms = [_sum_unneeded(term, needed(i)) for i, term in enumerate(terms)]
    while len(terms) > 1:
        pairs = list(itertools.combinations(range(len(terms)), 2))
        i, j = pairs[0] if len(pairs) == 1 else min(pairs, key=cost)
        terms[i] = _contract(terms[i], terms[j], needed(i, j), sizes)
        del terms[j]
    return cast(_in_order(terms[0], output), tensors[0].dtype)


@deferrable
def tensordot(x1: Data, x2: Data, /, axes: Size | Sequence[Axes] = 2) -> Tensor:
    """Multiply two tensors, and sum over pairs of their axes.

    Args:
        x1: The first tensor.
        x2: The second tensor.
        axes: A number n, to pair the last n axes of `x1` with the first n of `x2`. Or two
            sequences of equal length: axes of `x1`, and the axes of `x2` to pair them with.

    Returns:
        A tensor of the operands' common dtype, with the other axes of `x1` and then of `x2`.

    Raises:
        ShapeError: If an axis is out of range or repeated, or paired axes differ in size.
        ArgumentError: If `axes` is a sequence whose length is not 2.
        DTypeError: If both operands are boolean.

    Example:
        >>> ua.tensordot(ua.ones((2, 3, 4)), ua.ones((3, 5)), axes=([1], [0])).shape
        (2, 4, 5)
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
    left = as_axes("tensordot", axes[0], rank_a)
    right = as_axes("tensordot", axes[1], rank_b)
    if [a.spec.dims[i] for i in left] != [b.spec.dims[i] for i in right]:
        raise ShapeError(
            f"tensordot: axes {left} of shape {a.shape} and axes {right} of shape {b.shape} must "
            "have the same sizes"
        )
    # The axes are numbered through `a` and then `b`, but a summed axis takes its partner's number.
    partners = dict(zip(right, left))
    term_a = _Term(a, tuple(range(rank_a)))
    term_b = _Term(b, tuple(partners.get(i, rank_a + i) for i in range(rank_b)))
    sizes: dict[Label, int] = dict(enumerate(a.spec.dims + b.spec.dims))
    return _contract(term_a, term_b, set(), sizes).tensor


@functools.lru_cache(1024)
def parse_subscripts(
    subscripts: str, shapes: tuple[tuple[int, ...], ...]
) -> tuple[list[Labels], Labels, Mapping[Label, int]]:
    """Return the labels of each operand, the labels of the result, and the size of each label."""
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    texts = left.split(",")
    if len(texts) != len(shapes):
        raise ArgumentError(
            f"einsum: {subscripts!r} needs {len(texts)} operands, got {len(shapes)}"
        )
    inputs = []
    sizes: dict[Label, int] = {}
    for text, shape in zip(texts, shapes):
        letters = text.replace("...", "")
        labels = _parse_labels(text, ellipsis_rank=len(shape) - len(letters))
        if len(labels) != len(shape):
            raise ShapeError(f"einsum: {text!r} must have a letter for each axis of shape {shape}")
        inputs.append(labels)
        for label, size in zip(labels, shape):
            known = sizes.get(label, 1)
            # A size of 1 broadcasts between operands, but not along a diagonal within one.
            fits_this_operand = size == shape[labels.index(label)]
            fits_the_others = size == known or 1 in (size, known)
            if not (fits_this_operand and fits_the_others):
                what = f"axis {label} of '...'" if isinstance(label, int) else repr(label)
                raise ShapeError(
                    f"einsum: {what} must have one size, but {subscripts!r} got shapes {shapes}"
                )
            sizes[label] = size if known == 1 else known
    if not arrow:
        single_letters = sorted(c for c in left if c.isalpha() and left.count(c) == 1)
        right = "..." + "".join(single_letters)
    ellipsis_labels = [label for label in sizes if isinstance(label, int)]
    output = _parse_labels(right, ellipsis_rank=len(ellipsis_labels))
    has_repeats = len(set(output)) < len(output)
    if has_repeats or any(label not in sizes for label in output):
        raise ArgumentError(
            f"einsum: each letter after '->' in {subscripts!r} must occur once, and in an operand"
        )
    return inputs, output, sizes


def _parse_labels(text: str, ellipsis_rank: int) -> Labels:
    """Return the labels of one subscript, in which any `...` stands for `ellipsis_rank` axes."""
    match = _SUBSCRIPT.fullmatch(text)
    if match is None:
        raise ArgumentError(f"einsum: {text!r} may hold only letters and one '...'")
    before, ellipsis, after = match.groups()
    middle = range(-ellipsis_rank, 0) if ellipsis else ()
    return (*before, *middle, *after)


def _make_term(x: Tensor, labels: Labels, sizes: Mapping[Label, int]) -> _Term:
    """Return an operand as a term in which each label occurs once, and has its full size.

    A repeated label becomes a diagonal. An axis of size 1 that would broadcast is dropped.
    """
    term = _Term(x, labels)
    for label in dict.fromkeys(labels):
        while term.labels.count(label) > 1:
            pair = [i for i, other in enumerate(term.labels) if other == label][:2]
            others = [i for i in range(len(term.labels)) if i not in pair]
            picked = diagonal(permute_op(term.tensor, axes=(*others, *pair)))
            term = _Term(picked, (*[term.labels[i] for i in others], label))
    kept = tuple([label for label, n in zip(term.labels, term.tensor.shape) if n == sizes[label]])
    return _Term(reshape(term.tensor, [sizes[label] for label in kept]), kept)


def _sum_unneeded(term: _Term, needed: set[Label]) -> _Term:
    """Return the term summed over each axis whose label is not in `needed`."""
    axes = tuple([i for i, label in enumerate(term.labels) if label not in needed])
    if not axes:
        return term
    kept = tuple([label for label in term.labels if label in needed])
    return _Term(sum_op(term.tensor, axes=axes, keepdims=False), kept)


def _contract(a: _Term, b: _Term, needed: set[Label], sizes: Mapping[Label, int]) -> _Term:
    """Return the product of two terms, summed over their shared labels that are not `needed`."""
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label in b.labels and label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]

    def matrices(term: _Term, first: list[Label], second: list[Label]) -> Tensor:
        """Return the term as a stack of matrices, with each group of labels merged to one axis."""
        groups = [*[[label] for label in batch], first, second]
        shape = [math.prod([sizes[label] for label in group]) for group in groups]
        return reshape(_in_order(term, itertools.chain(*groups)), shape)

    left = matrices(a, rows, inner)
    right = matrices(b, inner, columns)
    # With nothing to sum, `left` has one column and `right` has one row, so `*` can broadcast them.
    product = matmul_op(left, right, flip_a=False, flip_b=False) if inner else left * right
    labels = (*batch, *rows, *columns)
    return _Term(reshape(product, [sizes[label] for label in labels]), labels)


def _in_order(term: _Term, labels: Iterable[Label]) -> Tensor:
    """Return the term's tensor with its axes in the order of these labels."""
    axes = tuple(map(term.labels.index, labels))
    return term.tensor if list(axes) == sorted(axes) else permute_op(term.tensor, axes=axes)
