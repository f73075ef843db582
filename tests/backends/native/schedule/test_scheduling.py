"""What is fused, what is left to NumPy, and how accurate sums are."""

import math

import numpy as np
import pytest

import unified_api as ua
from unified_api.backends.native.codegen import jit
from unified_api.backends.native.runtime.executable import Executable
from unified_api.core.lowering import lower
from unified_api.testing import assert_close

RNG = np.random.default_rng(0)


def report(f, *arrays, **options):
    return ua.debug.fusion_report(ua.function(f).trace(*arrays), **options).splitlines()


def executable(f, *arrays):
    return Executable(lower(ua.function(f).trace(*arrays)._program, lambda op: True), {})


def test_a_loss_and_its_gradient_are_one_pass():
    loss = ua.value_and_grad(lambda w, x: ua.sum(ua.log1p(ua.exp(w * x))))
    assert report(loss, np.ones(500), np.ones(500))[0] == "kernels: 1 native, 0 on NumPy"


def test_the_report_names_what_numpy_runs_and_where():
    lines = report(lambda x: ua.sort(x * 2) + 1, np.ones(9), loops=True)
    assert lines[0] == "kernels: 2 native, 1 on NumPy"
    assert any(x.startswith(f"NumPy: sort(tensor<9xf64>) at {__file__}:") for x in lines)
    assert any("for i0 < 9" in x for x in lines)


def test_the_report_refuses_what_it_cannot_describe():
    with pytest.raises(TypeError, match="needs a graph"):
        ua.debug.fusion_report(ua.function(ua.exp))
    with pytest.raises(ua.errors.ShapeError, match="every size"):
        report(ua.exp, ua.TensorSpec((None,), ua.float32))


def test_pairwise_differences_are_never_stored():
    energy = lambda x: ua.sum(1 / (1 + ua.sum((x[:, None] - x) ** 2, axis=-1)))
    assert executable(energy, np.ones((3000, 3)))._table.arena_bytes < 1 << 20


def test_code_does_not_grow_with_a_loop_or_with_equal_steps():
    def routines(f, *arrays):
        jit._compiled.clear()
        kept = executable(f, *arrays)
        return len(jit._compiled), len(kept._table._array)

    def unrolled(w, xs):
        for x in xs:
            w = ua.tanh(w @ w + x)
        return w

    looped = lambda w, xs: ua.scan(lambda w, x: (ua.tanh(w @ w + x), None), w, xs)[0]
    short, long = ([np.ones((20, 20)), np.ones(n)] for n in (40, 400))
    assert routines(looped, *short) == routines(looped, *long)
    assert routines(unrolled, *short)[0] == routines(unrolled, *long)[0]


def test_remat_keeps_less():
    def loss(x, block):
        for _ in range(8):
            x = block(x)
        return ua.sum(x)

    def block(x):
        for _ in range(8):
            x = ua.sin(x / ua.max(x))
        return x

    size = lambda block: (
        executable(ua.grad(lambda x: loss(x, block)), np.ones(10**5))._table.arena_bytes
    )
    assert size(ua.remat(block)) < size(block) / 3


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((4_000_003,), 0),
        ((3, 700_001), 1),
        ((700_001, 3), 0),
        ((60_001, 64), 0),
        ((900, 2, 900), (0, 2)),
    ],
)
def test_long_sums_are_as_accurate_as_pairwise_ones(shape, axis, dtype):
    x = np.full(shape, 0.1, dtype)  # whose rounding errors all lean one way
    found = np.asarray(ua.function(lambda x: ua.sum(x, axis), backend="native")(x))
    exact = math.fsum([float(x.flat[0])] * (x.size // found.size))
    assert abs(found.astype(float) / exact - 1).max() <= 4 * np.finfo(dtype).eps


def test_a_long_sum_keeps_its_infinities():
    x = np.ones((4, 50_000))
    x[1, 77], x[2, 77], x[2, -1], x[3] = np.inf, np.inf, -np.inf, 1e308
    found = ua.function(lambda x: ua.sum(x, 1), backend="native")(x)
    np.testing.assert_array_equal(found, [50_000, np.inf, np.nan, np.inf])


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize(
    "product", [lambda x, w: x @ w, lambda x, w: (w @ x.T).T, lambda x, w: x @ w.T]
)
def test_products_that_leave_a_scan(product, batch, reverse):
    def loss(weights, xs):
        step = lambda h, x: (ua.tanh(product(x, weights[0]) + product(h, weights[1])), h)
        return ua.sum(ua.scan(step, xs[0], xs, reverse=reverse)[1] ** 2)

    arguments = list(RNG.normal(size=(2, 24, 24)) / 5), RNG.normal(size=(11, *batch, 24))
    step = ua.value_and_grad(loss, (0, 1))
    assert_close(ua.run(step, *arguments, mode="native-traced"), step(*arguments))


@pytest.mark.parametrize(
    ("dtype", "start", "term"),
    [(np.float16, -60000, 6122), (np.float32, -3e38, 3e37), (np.float16, 0, 2048 / 3)],
)
def test_a_scan_adds_its_products_to_the_carry_in_order(dtype, start, term):
    def total(rows, start):
        step = lambda carry, row: (carry + row.T @ ua.ones_like(row), None)
        return ua.scan(step, start if start.any() else ua.zeros_like(start), rows)[0]

    rows, expected = np.full((16, 1, 32), term, dtype), np.full((32, 32), start, dtype)
    found = ua.function(lambda rows, start=expected: total(rows, start), backend="native")(rows)
    for row in rows:
        expected = expected + row
    np.testing.assert_array_equal(found, expected)


def test_a_weights_gradient_is_one_product_after_the_loop():
    loss = lambda w, h: ua.sum(ua.scan(lambda h, _: (ua.tanh(h @ w), None), h, length=50)[0])
    assert "matmul 32x200x32" in report(ua.grad(loss), np.ones((32, 32)), np.ones((4, 32)))


@pytest.mark.parametrize("size", [1, 2, 5, 24, 25])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_small_matrices_against_lapack(size, dtype):
    a, b = RNG.normal(size=(2, 300, size, size)).astype(dtype)
    a, positive = (
        a + dtype(2 * size) * np.eye(size, dtype=dtype)[::-1],
        b @ b.mT + np.eye(size, dtype=dtype),
    )
    every = lambda xp, a, b, c: (xp.solve(a, b), tuple(xp.slogdet(a)), xp.cholesky(c))
    found = ua.run(lambda *xs: every(ua.linalg, *xs), a, b, positive, mode="native-traced")
    assert_close(found, every(np.linalg, a, b, positive))


@pytest.mark.slow_in("jax-eager", "jax-traced")
def test_a_matrix_that_holds_a_nan_has_no_finite_solution(ua_mode):
    stack = np.tile(np.eye(4) + 1, (16, 1, 1))
    stack.reshape(16, 16)[range(16), range(16)] = np.nan
    assert np.isnan(ua_mode.run(ua.linalg.inv, stack)).all()


def test_an_index_that_no_check_guards_stays_inside_its_array():
    from unified_api.ops.indexing.reads import gather_op, scatter_set_op

    f = lambda x, i: (gather_op(x, i), scatter_set_op(x, x, i))
    read, written = ua.run(f, np.arange(3.0), np.array([2**62, -(2**63), 0]), mode="native-traced")
    assert (read.tolist(), written.tolist()) == ([2, 2, 0], [2, 1, 1])


@pytest.mark.parametrize("steps", [5, 3_000_000])
def test_a_check_in_a_compiled_loop_raises_at_its_first_failure(steps):
    def walk(table, limit):
        step = lambda s: (s[0] + 1, s[1] + table[ua.maximum(s[0] - limit, 0) * 7])
        return ua.while_loop(lambda s: s[0] < steps, step, (0, 0.0))[1]

    run = ua.function(walk, backend="native")
    assert run(np.ones(3), np.int64(steps)) == steps
    with pytest.raises(IndexError, match=r"index 7 .*\n.*test_scheduling\.py"):
        run(np.ones(3), np.int64(steps - 4))


@pytest.mark.parametrize("dtype", [np.float32, ua.bfloat16])
def test_large_inputs_are_read_where_they_lie(dtype):
    table = RNG.integers(-3, 3, (900, 700)).astype(dtype)
    views = [table.T[:300, :300], table[:300, 5:305], np.broadcast_to(table[0, :300], (300, 300))]
    views += [
        table[::3, :600:2],
        table[:600:2, :300],
        table[299::-1, :300],
        table[:300, :300].copy(),
    ]
    f = ua.function(lambda x: (x, ua.sum(x, 0), ua.sort(x[1:, 2])), backend="native")
    for x in views * 2:  # more layouts than get code of their own
        assert_close(f(x), (x, x.astype(float).sum(0).astype(dtype), np.sort(x[1:, 2])))
