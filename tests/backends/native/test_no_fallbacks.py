"""Tests that no op of the library, in any dtype, leaves native code to run on NumPy."""

import contextlib

import numpy as np
import pytest

import unified_api as ua
from tests.ops.table import all_rows

ROWS = all_rows()
QUICK = [ua.bfloat16, ua.complex128]
OTHERS = [ua.bool, ua.int8, ua.int64, ua.uint8, ua.uint64, ua.float16, ua.float32, ua.complex64]
DTYPES = [
    *(pytest.param(dtype, id=str(dtype)) for dtype in QUICK),
    *(pytest.param(dtype, id=str(dtype), marks=pytest.mark.slow) for dtype in OTHERS),
]


def fallbacks(graph):
    lines = map(str.strip, ua.debug.fusion_report(graph).splitlines())
    return {line.split(" at ")[0] for line in lines if line.startswith("NumPy:")}


def graphs_in_dtype(f, sample, dtype):
    """Return the graph of `f` for floats of this dtype in a list, which is empty if `f` refuses."""

    def convert(x):
        is_float = isinstance(x, np.ndarray) and x.dtype.kind in "fc"
        return ua.TensorSpec(x.shape, dtype) if is_float else x

    with contextlib.suppress(ua.errors.DTypeError):
        return [ua.function(f, freeze=True).trace(*ua.tree.map(convert, sample))]
    return []


def with_gradient(f):
    def both(*args):
        y, pullback = ua.vjp(f, *args)
        return y, pullback(y)

    return both


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_table_of_ops(dtype):
    graphs = [x for row in ROWS for x in graphs_in_dtype(row.function, row.samples[0], dtype)]
    assert len(graphs) > len(ROWS) / 3
    assert {line for graph in graphs for line in fallbacks(graph)} == set()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [ua.float16, ua.complex64], ids=str)
def test_the_gradients_of_the_table(dtype):
    cases = [(with_gradient(row.function), row.samples[0]) for row in ROWS if row.differentiable]
    graphs = [x for f, sample in cases for x in graphs_in_dtype(f, sample, dtype)]
    assert {line for graph in graphs for line in fallbacks(graph)} == set()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [ua.float16, ua.float64], ids=str)
def test_random_draws_and_their_gradients(dtype):
    rng = ua.random.Generator(0)

    def draws(p):
        floats = [draw(shape=p.shape, dtype=dtype) for draw in (rng.uniform, rng.normal)]
        floats += [rng.truncated_normal(-p, p)]
        floats += [rng.gamma(p), rng.beta(p, p), rng.dirichlet(p), rng.standard_t(p)]
        floats += [rng.permutation(p), ua.nn.dropout(p, 0.5, rng)]
        integers = rng.integers(0, 9, p.shape), rng.bernoulli(p), rng.categorical(p)
        return sum(floats).sum() + sum(integers).sum()

    graph = ua.function(ua.value_and_grad(draws)).trace(ua.TensorSpec((70_000,), dtype))
    assert fallbacks(graph) == set()


def test_the_users_numpy_code_does_fall_back():
    graph = ua.function(ua.custom_op(np.cbrt, infer=lambda x: x)).trace(np.ones(2))
    assert len(fallbacks(graph)) == 1
