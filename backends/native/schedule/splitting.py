"""Splits a store into parts that fuse or vectorize better than the whole.

There are two ways. A piecewise array is cut where its pieces meet, so that no part needs masks.
And an array of many tiny vectors, as `vmap` makes, is *unrolled*: each entry of the vectors is
stored on its own. Those stores all have the shape of the batch, so they share a loop nest with each
other and with the batch's scalars, and pass their values on in registers. In a hot loop, a single
tiny vector is unrolled too, so that it does not pass to and from a vector register.
"""

import itertools
import math
from collections.abc import Collection, Iterator

from unified_api.backends.native.ir.lazy_arrays import Expr, LazyArray
from unified_api.backends.native.ir.pieces import Piece, pieces_of
from unified_api.core import Ints
from unified_api.ops.indexing.subscripts import Window

# A piece is *large* if both it and the rest have at least this share of the array, and this many
# elements. Any other piece is an edge, or lacks only edges, which a loop nest handles with masks.
_MIN_PIECE_SHARE = 1 / 8
_MIN_PIECE_ELEMENTS = 128
_MAX_SPLIT_DEPTH = 3  # bounds the number of parts

_MAX_TINY_AXIS = 4  # a longer axis fills a vector, or nearly so
_MAX_UNROLLED_ENTRIES = 18
_MAX_UNROLLED_NODES = 480  # in the expressions of all the entries together
_MIN_BATCH = 8  # the fewest elements in each unrolled store, for its vectors to run along


def large_piece(x: LazyArray, axes: Collection[int] | None = None) -> Piece | None:
    """Return the piece along one of the axes that is nearest to half of `x`, if it is large."""
    if not x.expr.has_pieces:
        return None

    def share(piece: Piece) -> float:
        """Return the share of `x` in the piece or outside it, whichever is smaller."""
        inside = (piece.stop - piece.start) / x.shape[piece.axis]
        return min(inside, 1 - inside)

    pieces = [piece for piece in pieces_of(x.expr, x.shape) if axes is None or piece.axis in axes]
    best = max(pieces, key=share, default=None)
    is_large = best and share(best) >= max(_MIN_PIECE_SHARE, _MIN_PIECE_ELEMENTS / x.size)
    return best if is_large else None


def split_into_pieces(
    target: LazyArray, value: LazyArray, axes: Collection[int], depth: int = 0
) -> Iterator[tuple[LazyArray, LazyArray]]:
    """Yield matching parts of a store's target and value, which are cut only along `axes`."""
    piece = None
    if depth < _MAX_SPLIT_DEPTH:
        piece = _joined_piece(value, axes) or large_piece(value, axes)
    if not piece:
        yield target, value
        return
    cuts = sorted({0, piece.start, piece.stop, value.shape[piece.axis]})
    for start, stop in itertools.pairwise(cuts):
        target_part = target.narrowed(piece.axis, start, stop - start)
        part = value.narrowed(piece.axis, start, stop - start)
        yield from split_into_pieces(target_part, part, axes, depth + 1)


def _joined_piece(x: LazyArray, axes: Collection[int]) -> Piece | None:
    """Return a piece along the first axis, if the array only joins others along that axis."""
    if x.expr.op != "piecewise" or 0 not in axes or not _only_moves(x.expr):
        return None
    condition, *_ = x.expr.arguments
    pieces = pieces_of(condition, x.shape) if condition.op == "in_range" else []
    return next((piece for piece in pieces if piece.axis == 0), None)


def _only_moves(expr: Expr) -> bool:
    """Return whether every piece of an expression is a view or a literal."""
    if expr.op == "piecewise":
        _, if_true, if_false = expr.arguments
        return _only_moves(if_true) and _only_moves(if_false)
    return not expr.arguments


def tiny_axes(x: LazyArray, is_in_hot_loop: bool) -> Ints:
    """Return the axes that could be unrolled, for an array that has no axis of size 1."""
    if not x.shape or x.shape[-1] > _MAX_TINY_AXIS:
        return ()
    axes = tuple([axis for axis, n in enumerate(x.shape) if n <= _MAX_TINY_AXIS])
    entries = math.prod([x.shape[axis] for axis in axes])
    has_batch = x.size >= entries * _MIN_BATCH
    has_vector_rows = len(x.shape) > 1 and x.shape[-1] == _MAX_TINY_AXIS
    suits_scalars = is_in_hot_loop and x.size == entries and not has_vector_rows
    if entries > _MAX_UNROLLED_ENTRIES or not (has_batch or suits_scalars):
        return ()
    return axes if x.expr.has_pieces or entries * x.expr.node_count <= _MAX_UNROLLED_NODES else ()


def vectorizes_badly(x: LazyArray, axes: Ints) -> bool:
    """Return whether one loop nest over all of `x` would have its vectors cut short by `axes`."""
    if x.expr.has_pieces and any(piece.axis in axes for piece in pieces_of(x.expr, x.shape)):
        return True
    n = x.shape[-1]
    if len(axes) == len(x.shape):
        return all(size.bit_count() > 1 for size in x.shape)  # no axis is a whole vector
    merges = all(node.strides[-2] == n * node.strides[-1] for node in x.expr.loads())
    return n < _MAX_TINY_AXIS and not merges


def single_entries(shape: Ints, axes: Ints) -> Iterator[Window]:
    """Yield a window for each index on the `axes`, which takes all of the other axes."""
    choices = [range(n) if axis in axes else [(0, n, 1)] for axis, n in enumerate(shape)]
    return itertools.product(*choices)
