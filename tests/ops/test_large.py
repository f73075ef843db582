"""Tests every row of the table of ops at sizes where XLA picks other kernels, with NaN and
infinity.

All the samples of a row make one graph, and all plantings have the same shapes, so XLA compiles
once for each test.

The main rows are the typical rows and the chains. In float32 they are quick, and they are all that
jax-eager runs, since jax-traced calls the same kernels. In jax-traced every row runs in float32,
and only the main rows also run in float64.
"""

import numpy as np
import pytest

import unified_api as ua
from tests.ops.table import TYPICAL, all_rows
from tests.ops.table.row import BLOCK, DEEP, LONG, WIDE, Draw, Row


def chain(name, formula, large):
    """Ops that XLA fuses or rewrites together. `formula` takes `ua` or `np` first."""
    return Row(name, lambda *xs: formula(ua, *xs), lambda *xs: formula(np, *xs), [], large=large)


def factors(draw):
    axes = {DEEP[1:]: 3, DEEP: (0, 4), BLOCK: 1, WIDE: -1, LONG: None}
    return [(draw(*shape), draw(*shape), axis) for shape, axis in axes.items()]


def matrices(draw):
    narrow, square = (draw(3, 3), draw(20_000, 3), 0), (draw(*WIDE), draw(*WIDE), -1)
    return [narrow, square, (draw(*DEEP), draw(8, 8), 3)]


def points(draw):
    return [(draw(*LONG),), (draw(*DEEP),)]


CHAINS = [
    chain("sum_of_products", lambda xp, x, y, axis: xp.sum(x * y, axis=axis), factors),
    chain("max_of_products", lambda xp, x, y, axis: xp.max(x * y, axis=axis), factors),
    chain("sum_of_matmul", lambda xp, a, b, axis: xp.sum((a @ b.mT) ** 2, axis=axis), matrices),
    chain("min_of_matmul", lambda xp, a, b, axis: xp.min(a @ b.mT, axis=axis), matrices),
    chain("log_of_power", lambda xp, x: xp.log(x**x), points),
    chain("log_of_exp", lambda xp, x: xp.log(xp.exp(1024 * xp.floor(x))), points),
]
ROWS = [*all_rows(), *CHAINS]
MAIN_ROWS = TYPICAL | {row.name for row in CHAINS}


def marks_for(row, dtype):
    if row.name in MAIN_ROWS and dtype == "float32":
        return []
    if row.name in MAIN_ROWS or dtype == "float32":
        return [pytest.mark.slow, pytest.mark.redundant_in("jax-eager")]
    return [pytest.mark.slow, pytest.mark.redundant_in("jax-eager", "jax-traced")]


def each(rows):
    """Parametrize a test over the rows in both precisions."""
    cases = [
        pytest.param(row, dtype, marks=marks_for(row, dtype), id=f"{row.name}-{dtype}")
        for row in rows
        for dtype in ("float32", "float64")
    ]
    return pytest.mark.parametrize(("row", "dtype"), cases)


def assert_same(actual, expected):
    """Close, where a complex number that is not finite may have any such parts."""

    def nan_if_not_finite(y):
        y = np.asarray(y)
        return np.where(np.isfinite(y), y, np.nan) if y.dtype.kind == "c" else y

    actual, expected = (ua.tree.map(nan_if_not_finite, side) for side in (actual, expected))
    ua.testing.assert_close(actual, expected, check_dtype=True)


@each(ROWS)
def test_values(row, dtype, ua_mode):
    model = ua.function(lambda samples: [row.function(*sample) for sample in samples])
    actual, expected = {}, {}
    for planting in row.plantings:
        samples = row.large(Draw(dtype, planting))
        actual[planting] = model(samples)
        with np.errstate(all="ignore"):
            expected[planting] = [row.reference(*sample) for sample in samples]
    assert_same(actual, expected)


@pytest.mark.parametrize("ua_mode", [m for m in ua.modes() if m != "numpy-eager"], indirect=True)
@each([row for row in ROWS if row.differentiable])
def test_gradients_are_those_of_numpy_eager(row, dtype, ua_mode):
    def gradients(samples, cotangents):
        pullbacks = [ua.vjp(row.function, *sample)[1] for sample in samples]
        return [ua.tree.leaves(pull(cotangent)) for pull, cotangent in zip(pullbacks, cotangents)]

    reference, draw = ua.Mode("numpy-eager"), Draw(dtype, seed=1)
    results = [reference.run(row.function, *sample) for sample in row.large(Draw(dtype))]
    cotangents = ua.tree.map(lambda y: draw(*y.shape).astype(y.dtype), results)
    model, actual, expected = ua.function(gradients), {}, {}
    for planting in row.plantings:
        samples = row.large(Draw(dtype, planting))
        actual[planting] = model(samples, cotangents)
        expected[planting] = reference.run(gradients, samples, cotangents)
    assert any(expected["finite"])
    assert_same(actual, expected)


def test_every_row_has_a_sample_past_16384_elements():
    def size(row):
        samples = row.large(Draw("float32"))
        results = [ua.run(row.function, *sample, mode="numpy-eager") for sample in samples]
        leaves = ua.tree.leaves([samples, results])
        return max(x.size for x in leaves if isinstance(x, np.ndarray | ua.Tensor))

    assert [row.name for row in ROWS if not row.large or size(row) <= 16_384] == []
