"""Adds random rounding errors to each op, to show how far rounding can move a program's results.

Besides adding a few ulps (units in the last place) to a result, it sometimes computes the result in
another valid way, as a compiler might.
"""

import math
import zlib

import ml_dtypes
import numpy as np

from unified_api.core import Layer, Tensor

_MAX_ULPS = 3
_WINDOW = 32  # XLA adds this many terms one after another, where NumPy adds pairwise
# Ops that only move or select values, and so never round.
_EXACT_OPS = frozenset(
    """abs broadcast_to concat conj flip gather imag max maximum min minimum negative
    permute_dims real relu reshape scatter slice stack unslice where""".split()  # noqa: SIM905
)


class RoundingNoise(Layer):
    """A context layer that perturbs the floating-point result of each op that runs inside it."""

    def __init__(self, seed):
        self.seed = seed
        self.numbers = np.random.default_rng(seed)

    def execute(self, op, inputs, attrs):
        outputs = self.parent.execute(op, inputs, attrs)
        if op.multiple or op.transparent or op.name in _EXACT_OPS or not outputs[0].spec.inexact:
            return outputs
        y = np.asarray(outputs[0]._data)
        xs = [np.asarray(x._data) for x in inputs]
        if self.seed % 4 == 3:
            # In some runs, equal results get equal errors, so that an iteration can converge.
            self.numbers = np.random.default_rng([self.seed, zlib.crc32(y.tobytes())])
        with np.errstate(all="ignore"):
            y = self._maybe_recomputed(op.name, xs, attrs, y)
            noisy = self._perturbed(y)
            is_exact = _has_few_bits(y) & all(_has_few_bits(x).all() for x in xs)

        is_sum_of_one_term = op.name == "sum" and xs[0].size == y.size
        if (op.name == "add" or is_sum_of_one_term) and self._toss():
            # XLA drops `+ 0` and a sum of one term, and so keeps a negative zero.
            for x in xs:
                term = x.reshape(y.shape) if is_sum_of_one_term else x
                y = np.where((y == 0) & (term == 0) & np.signbit(term.real), term, y)
                noisy = np.where(y == 0, y, noisy)
        return (Tensor(np.where(is_exact | ~np.isfinite(y), y, noisy), outputs[0].spec),)

    def _toss(self):
        return self.numbers.random() < 0.5

    def _maybe_recomputed(self, name, xs, attrs, y):
        """Return the op's result `y`, or half of the time the result as XLA might compute it."""
        if name == "multiply" and y.dtype.kind == "c" and self._toss():
            a, b = xs
            # XLA drops a factor of 1, which matters to a complex infinity.
            return np.where(b == 1, a, np.where(a == 1, b, y))
        if name == "sum" and xs[0].size > _WINDOW * y.size and self._toss():
            return _sum_in_windows(*xs, attrs["axes"]).reshape(y.shape)
        if name == "prod" and self._toss():
            return self._shuffled_prod(*xs, attrs["axes"]).reshape(y.shape)
        if name == "matmul" and self._toss():
            return self._shuffled_matmul(*xs, **attrs).astype(y.dtype)
        return y

    def _perturbed(self, y):
        """Return `y` with a random relative error of a few ulps in each entry."""
        real, imaginary = self.numbers.uniform(-_MAX_ULPS, _MAX_ULPS, (2, *y.shape))
        ulps = real + 1j * imaginary if y.dtype.kind == "c" else real
        return (y * (1 + ulps * float(ml_dtypes.finfo(y.dtype).eps))).astype(y.dtype)

    def _shuffled_prod(self, x, axes):
        """Multiply in a random order, which decides if a long product overflows or underflows."""
        factors = np.moveaxis(x, axes, range(len(axes)))
        count = math.prod(factors.shape[: len(axes)])
        factors = factors.reshape(count, *factors.shape[len(axes) :])
        return np.asarray(self.numbers.permutation(factors).prod(0))

    def _shuffled_matmul(self, a, b, flip_a, flip_b):
        """Multiply matrices, adding the terms of each entry in a random order."""
        a = a.mT if flip_a else a
        b = b.mT if flip_b else b
        order = self.numbers.permutation(a.shape[-1])
        return a[..., order] @ b[..., order, :]


def _sum_in_windows(x, axes):
    """Sum as XLA does: term by term within each window, and then likewise over the windows."""
    count = len(axes)
    terms = np.moveaxis(x, axes, range(count))
    while max(terms.shape[:count]) > 1:
        sizes = terms.shape[:count]
        kept = terms.shape[count:]
        windows = [min(n, _WINDOW) for n in sizes]
        padding = [(0, -n % window) for n, window in zip(sizes, windows)]
        terms = np.pad(terms, padding + [(0, 0)] * len(kept))
        # Each summed axis becomes two: which window, and the position in the window.
        split = [m for n, window in zip(terms.shape, windows) for m in (n // window, window)]
        terms = terms.reshape(*split, *kept)
        terms = np.moveaxis(terms, range(1, 2 * count, 2), range(count))
        terms = np.cumsum(terms.reshape(-1, *terms.shape[count:]), 0)[-1]
    return terms


def _has_few_bits(x):
    """Return which entries are small multiples of 1/16, like 2.5, on which arithmetic is exact."""
    x = x.astype(np.complex128) * 16
    return (x == np.round(x)) & (abs(x) < 2**10)
