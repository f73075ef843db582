"""Running one program in every mode, and telling a disagreement from amplified rounding."""

import enum
import functools
import math
import types
import zlib

import ml_dtypes
import numpy as np

import unified_api as ua
from tests.fuzz import transforms
from unified_api.core import Layer, Tensor
from unified_api.tracing.debug.compare import first_difference

_EAGER = ua.Mode("numpy-eager").run
_NOISY_RUNS = 24
_NOISE_ULPS = 3
_RUN = 32  # XLA adds so many terms one after another, where NumPy adds pairwise


class Verdict(enum.StrEnum):
    SAME = "same values"
    SAME_ERROR = "same error"
    ROUNDING = "as far apart as rounding puts them"
    DIFFERENT = "different"


def compare(program):
    """The verdict on a program, and what differed.

    Besides the modes, this tries a graph that was traced without the first size of any argument,
    and the program with each transform replaced by what it means.
    """
    expected = outcome(program, _EAGER)
    runners = {mode: mode.run for mode in ua.modes() if mode != "numpy-eager"}
    if not isinstance(expected, Exception):  # at unknown sizes, errors come in another order
        runners["unknown sizes"] = _at_unknown_sizes
        runners["loops"] = functools.partial(_with, transforms.LOOPS)
        runners["reverse mode"] = _in_reverse
    verdict = Verdict.SAME_ERROR if isinstance(expected, Exception) else Verdict.SAME
    for name, run in runners.items():
        actual = outcome(program, run)
        if run is _in_reverse and not isinstance(actual, Exception):
            # Going the other way, zero meets infinity at other places.
            pairs = zip(actual, expected)
            actual = [np.where(np.isfinite(a) & np.isfinite(b), a, b) for a, b in pairs]
        if found := difference(actual, expected):
            if not within_noise(program, actual, expected) and not (
                run is _in_reverse and within_noise(program, expected, actual, run)
            ):
                return Verdict.DIFFERENT, f"{name}: {found}"
            verdict = Verdict.ROUNDING
    return verdict, ""


def outcome(program, run):
    try:
        results = run(program.function, *program.arguments())
    except Exception as error:
        return error
    arrays = [np.asarray(y) for y in results]
    for y, array in zip(results, arrays):
        if (y.shape, y.dtype) != (array.shape, array.dtype):
            return AssertionError(f"{y.spec} holds {array.shape} of {array.dtype}")
    return arrays


def _at_unknown_sizes(function, *arguments):
    def loosen(x):
        is_array = isinstance(x, np.ndarray) and x.ndim
        return ua.TensorSpec((None, *x.shape[1:]), x.dtype) if is_array else x

    with ua.ImmediateContext("numpy"):
        return ua.function(function).trace(*map(loosen, arguments))(*arguments)


def _with(names, function, *arguments):
    replaced = types.FunctionType(function.__code__, function.__globals__ | names)
    return _EAGER(replaced, *arguments)


_in_reverse = functools.partial(_with, transforms.REVERSE)


def difference(actual, expected):
    if type(actual) is not type(expected):
        shown = [repr(x) if isinstance(x, Exception) else "values" for x in (actual, expected)]
        return f"got {shown[0]}, expected {shown[1]}"
    if isinstance(expected, Exception):
        return None if isinstance(expected, ua.errors.Error) else f"all raise {expected!r}"
    return first_difference(actual, expected)


def within_noise(program, actual, expected, reference=_EAGER):
    """Whether a few ulps on each op's result move the reference about as far as `actual` is.

    Cancellation, a near tie and a float32 step on the way to a float64 result all do that.
    """
    runs = []
    for seed in range(_NOISY_RUNS):
        with _Noise(seed):
            runs.append(outcome(program, reference))
    if isinstance(actual, Exception) or isinstance(expected, Exception):
        return any(difference(actual, run) is None for run in runs)
    runs = [run for run in runs if not isinstance(run, Exception)]
    for a, b, *noisy in zip(actual, expected, *runs):
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return False
        if first_difference(a, b):
            spread = np.max([_distance(x, b) for x in (b, *noisy)], axis=0)
            if first_difference(np.where(_distance(a, b) <= 4 * spread, b, a), b):
                return False
    return True


def _distance(a, b):
    with np.errstate(all="ignore"):
        a, b = a.astype(np.complex128), b.astype(np.complex128)
        same = (a == b) | (np.isnan(a) & np.isnan(b))
        return np.where(same, 0, np.nan_to_num(abs(a - b), nan=np.inf, posinf=np.inf))


class _Noise(Layer):
    """Rounds at random. Ops that only move values, and short ones such as 2.5, stay exact."""

    EXACT = frozenset(
        """abs broadcast_to concat conj flip gather imag max maximum min minimum negative
        permute_dims real relu reshape scatter slice stack unslice where""".split()  # noqa: SIM905
    )

    def __init__(self, seed):
        self.seed, self.numbers = seed, np.random.default_rng(seed)

    def execute(self, op, inputs, attrs):
        outputs = self.parent.execute(op, inputs, attrs)
        if op.multiple or op.transparent or op.name in self.EXACT or not outputs[0].spec.inexact:
            return outputs
        y = np.asarray(outputs[0]._data)
        if self.seed % 4 == 3:  # the same error for the same result, or no search would converge
            self.numbers = np.random.default_rng([self.seed, zlib.crc32(y.tobytes())])
        if op.name == "multiply" and y.dtype.kind == "c" and self.numbers.random() < 0.5:
            a, b = (np.asarray(x._data) for x in inputs)
            # XLA drops a factor of 1, which matters to a complex infinity.
            y = np.where(b == 1, a, np.where(a == 1, b, y))
        with np.errstate(all="ignore"):
            if op.name == "sum" and inputs[0].size > _RUN * y.size and self.numbers.random() < 0.5:
                y = _sum_in_runs(np.asarray(inputs[0]._data), attrs["axes"]).reshape(y.shape)
            if op.name == "prod" and self.numbers.random() < 0.5:
                y = self._factors_in_another_order(*inputs, attrs["axes"]).reshape(y.shape)
            if op.name == "matmul" and self.numbers.random() < 0.5:
                y = self._product_in_another_order(*inputs, **attrs).astype(y.dtype)
            ulps = self.numbers.uniform(-_NOISE_ULPS, _NOISE_ULPS, (2, *y.shape))
            ulps = ulps[0] + 1j * ulps[1] if y.dtype.kind == "c" else ulps[0]
            noisy = (y * (1 + ulps * float(ml_dtypes.finfo(y.dtype).eps))).astype(y.dtype)
            keep = _is_short(y) & all(_is_short(np.asarray(x._data)).all() for x in inputs)
        one_term = op.name == "sum" and inputs[0].size == y.size
        if (op.name == "add" or one_term) and self.numbers.random() < 0.5:
            # XLA drops `+ 0` and a sum of one term, and so keeps a negative zero.
            for x in inputs:
                term = np.reshape(x._data, y.shape if one_term else x.shape)
                y = np.where((y == 0) & (term == 0) & np.signbit(term.real), term, y)
                noisy = np.where(y == 0, y, noisy)
        return (Tensor(np.where(keep | ~np.isfinite(y), y, noisy), outputs[0].spec),)

    def _factors_in_another_order(self, x, axes):
        """The order decides whether a long product overflows on the way, or vanishes."""
        factors = np.moveaxis(np.asarray(x._data), axes, range(len(axes)))
        count = math.prod(factors.shape[: len(axes)])
        factors = factors.reshape(count, *factors.shape[len(axes) :])
        return np.asarray(self.numbers.permutation(factors).prod(0))

    def _product_in_another_order(self, a, b, flip_a, flip_b):
        a, b = np.asarray(a._data), np.asarray(b._data)
        a, b = a.mT if flip_a else a, b.mT if flip_b else b
        order = self.numbers.permutation(a.shape[-1])
        return a[..., order] @ b[..., order, :]


def _sum_in_runs(x, axes):
    """The same sum in another order: in windows that are `_RUN` long on each of its axes."""
    terms = np.moveaxis(x, axes, range(len(axes)))
    while max(terms.shape[: len(axes)]) > 1:
        sizes, rest = terms.shape[: len(axes)], terms.shape[len(axes) :]
        runs = [min(n, _RUN) for n in sizes]
        terms = np.pad(terms, [(0, -n % run) for n, run in zip(sizes, runs)] + [(0, 0)] * len(rest))
        terms = terms.reshape(
            *[m for n, run in zip(terms.shape, runs) for m in (n // run, run)], *rest
        )
        terms = np.moveaxis(terms, range(1, 2 * len(axes), 2), range(len(axes)))
        terms = np.cumsum(terms.reshape(-1, *terms.shape[len(axes) :]), 0)[-1]
    return terms


def _is_short(x):
    x = x.astype(np.complex128) * 16
    return (x == np.round(x)) & (abs(x) < 2**10)
