"""Tests each row of the table of ops: `vmap` against a loop, and forward mode against reverse."""

import itertools

import numpy as np
import pytest

import unified_api as ua
from tests.ops.test_table import DIFFERENTIABLE, ROWS, each, has_floats
from unified_api.core.trees import flatten

SLOW_WHEN_TRACED = pytest.mark.slow_in("numpy-traced")


def taken_apart(row, sample, wanted):
    """The arrays of a sample that are `wanted`, and the row as a function of those."""
    found, structure = flatten(sample)
    places = [i for i, x in enumerate(found) if isinstance(x, np.ndarray) and wanted(x)]

    def function(*arrays):
        given = dict(zip(places, arrays))
        return row.function(*structure.unflatten([given.get(i, x) for i, x in enumerate(found)]))

    return [found[i] for i in places], function


def samples(row, mode):
    return row.samples if mode == "numpy-eager" else row.samples[:1]


def examples_of(x):
    """Three that differ, and stay in the domain of whatever took `x`."""
    if x.dtype.kind in "fcV":
        return [x, *((x * scale).astype(x.dtype) for scale in (0.97, 0.9))]
    return [x, np.flip(x).copy(), x]


def works_on(function, arrays):
    """Whether a traced call takes them. An array that sets a size cannot be traced, nor mapped."""
    try:
        ua.function(function, backend="numpy")(*arrays)
    except ua.errors.Error:
        return False
    return True


def has_arrays(row):
    return any(isinstance(x, np.ndarray) for x in ua.tree.leaves(row.samples))


@each(list(filter(has_arrays, ROWS)), SLOW_WHEN_TRACED)
def test_vmap_is_a_loop(row, ua_mode):
    for sample in samples(row, ua_mode):
        arrays, function = taken_apart(row, sample, lambda x: True)
        columns = list(map(examples_of, arrays))
        if not all(works_on(function, example) for example in zip(*columns)):
            columns = [[x] * 3 for x in arrays]
        choices = [[0] * len(arrays)] if arrays else []
        if len(arrays) > 1 and ua_mode == "numpy-eager":
            choices += itertools.islice(itertools.permutations([0] + [None] * len(arrays[1:])), 6)
        for axes in dict.fromkeys(map(tuple, choices)):
            given = [np.stack(c) if axis == 0 else c[0] for c, axis in zip(columns, axes)]
            loop = [[x[i, ...] if a == 0 else x for x, a in zip(given, axes)] for i in range(3)]
            results = [ua.run(function, *xs, mode=f"{ua_mode.backend}-eager") for xs in loop]
            expected = ua.tree.map(lambda *ys: np.stack(ys), *results)
            result = ua_mode.run(ua.vmap(function, axes), *given)
            ua.testing.assert_close(result, expected, check_dtype=True)


# Forward mode is the same code on every backend, and other tests run JAX's kernels for every row.
@each(DIFFERENTIABLE, SLOW_WHEN_TRACED, pytest.mark.redundant_in("jax-traced"))
def test_forward_is_the_transpose_of_reverse(row, ua_mode):
    rng = np.random.default_rng(0)

    def like(x):
        if x.dtype.kind not in "fcV":
            return None
        parts = rng.normal(size=(2, *x.shape))
        return np.asarray(parts[0] + 1j * parts[1] if x.dtype.kind == "c" else parts[0], x.dtype)

    def products(a, b):
        pairs = zip(ua.tree.leaves(a), ua.tree.leaves(b), strict=True)
        return [
            np.ravel(np.conj(np.asarray(x, complex)) * np.asarray(y, complex)) for x, y in pairs
        ]

    for sample in filter(has_floats, samples(row, ua_mode)):
        xs, function = taken_apart(row, sample, lambda x: x.dtype.kind in "fcV")
        ys = ua.run(function, *xs)
        ts, gs = list(map(like, xs)), ua.tree.map(like, ys)

        def both(xs, ts, gs, function=function):
            return ua.jvp(function, xs, ts), ua.vjp(function, *xs)[1](gs)

        (values, pushed), pulled = ua_mode.run(both, xs, ts, gs)
        ua.testing.assert_close(values, ys, check_dtype=True)
        forward, reverse = (
            np.concatenate([[0], *products(*p)]) for p in ((gs, pushed), (pulled, ts))
        )
        eps = max(float(ua.finfo(x.dtype).eps) for x in ua.tree.leaves((xs, gs)))
        scale = np.abs(forward).sum() + np.abs(reverse).sum()
        assert forward.sum().real == pytest.approx(reverse.sum().real, abs=16 * eps * scale)
