"""Tests what the native backend fuses, and how much memory and code a program needs."""

import numpy as np

import unified_api as ua
from unified_api.backends.native.codegen import jit
from unified_api.backends.native.runtime.executable import Executable
from unified_api.core.lowering import lower
from unified_api.ops.random.quantiles import gamma_quantile_slope_op


def executable(f, *arrays):
    return Executable(lower(ua.function(f).trace(*arrays)._program, lambda op: True), {})


def test_a_loss_and_its_gradient_are_one_pass():
    loss = ua.value_and_grad(lambda w, x: ua.sum(ua.log1p(ua.exp(w * x))))
    graph = ua.function(loss).trace(np.ones(500), np.ones(500))
    assert ua.debug.fusion_report(graph).startswith("kernels: 1 native, 0 on NumPy\n")


def test_pairwise_differences_are_never_stored():
    energy = lambda x: ua.sum(1 / (1 + ua.sum((x[:, None] - x) ** 2, axis=-1)))
    assert executable(energy, np.ones((3000, 3)))._table.arena_bytes < 1 << 20


def test_the_gamma_quantiles_derivative_stores_no_quadrature_nodes():
    a = np.ones(1 << 17)
    graph = ua.function(gamma_quantile_slope_op).trace(a, a)
    assert "0 on NumPy" in ua.debug.fusion_report(graph)
    assert executable(gamma_quantile_slope_op, a, a)._table.arena_bytes < 20 * a.nbytes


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


def test_a_large_result_overwrites_an_input_that_dies():
    def softmax_sums(x):
        weights = ua.exp(ua.sin(x) / ua.max(ua.sin(x)))
        return ua.sum(weights / ua.sum(weights, axis=0), axis=1)

    x = np.random.default_rng(0).random((301, 333))
    assert executable(softmax_sums, x)._table.arena_bytes < 1.5 * x.nbytes
    found = ua.function(softmax_sums, backend="native")(x)
    ua.testing.assert_close(found, softmax_sums(x))


def test_a_nest_that_stores_hundreds_of_lanes_one_by_one():
    def f(m, xp=ua):
        triples = [(m[k] & m[k + 1], m[k] | m[k + 2], m[k] ^ m[k + 3]) for k in range(17)]
        return [xp.stack(triple, axis=-1) for triple in triples]

    masks = np.random.default_rng(0).random((20, 1089)) > 0.5
    np.testing.assert_array_equal(ua.function(f, backend="native")(masks), f(masks, np))
