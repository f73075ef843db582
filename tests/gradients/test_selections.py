"""Tests that an entry which a selection left out adds 0 to a gradient, even if its derivative is
infinite.

A cotangent that merely happens to be zero does not hide an infinite derivative.
"""

import numpy as np
import pytest

import unified_api as ua
from unified_api.gradients.analysis.traits import TRAITS
from unified_api.gradients.table import RULES

X, LAST = np.array([0.0, 1.0, 4.0]), [0, 0, 0.25]
compiled = ua.function


def scanned(step, xs):
    return ua.scan(lambda carry, x: (carry, step(x)), None, xs)[1]


SELECTIONS = {
    "index": (lambda x: ua.log(x)[-1], LAST),
    "slice": (lambda x: ua.sum(ua.log(x)[1:]), [0, 1, 0.25]),
    "two reads": (lambda x: (y := ua.log(x))[1] + y[2], [0, 1, 0.25]),
    "gather": (lambda x: ua.sum(ua.log(x)[np.array([2, 2])]) / 2, LAST),
    "unstack": (lambda x: ua.unstack(ua.log(x))[2], LAST),
    "max": (lambda x: ua.max(ua.log(x)), LAST),
    "min": (lambda x: -ua.min(-ua.log(x)), LAST),
    "maximum": (lambda x: ua.sum(ua.maximum(ua.log(x), 1.0)), LAST),
    "clip": (lambda x: ua.sum(ua.clip(ua.log(x), 1.0, 9.0)), LAST),
    "relu": (lambda x: ua.sum(ua.nn.relu(ua.log(x) - 1)), LAST),
    "set": (lambda x: ua.sum(ua.log(x).at[:2].set(0.0)), LAST),
    "scatter": (lambda x: ua.sum(ua.log(x).at[np.array([0, 1])].set(0.0)), LAST),
    "overwritten": (lambda x: ua.zeros(1).at[np.zeros(3, int)].set(ua.log(x))[0], LAST),
    "shapes": (lambda x: ua.tile(ua.log(x)[:, None], (1, 2)).T.reshape(-1)[5], LAST),
    "concat": (lambda x: ua.concat([ua.log(x), ua.sqrt(x)])[2], LAST),
    "sum": (lambda x: ua.sum(ua.log(x)[:, None] * ua.ones(2), 1)[2] / 2, LAST),
    "running sum": (lambda x: ua.cumulative_sum(ua.log(x)[::-1])[0], LAST),
    "sort": (lambda x: ua.sort(ua.log(x))[-1], LAST),
    "where": (lambda x: ua.sum(ua.where(x[::-1] > 2, ua.log(x)[::-1], 0)), LAST),
    "before": (lambda x: ua.sum(ua.sqrt(ua.maximum(x - 3, 0))) / 2, LAST),
    "padded": (lambda x: ua.sum(ua.sqrt(ua.pad(x[2:], 1))), LAST),
    "floor": (lambda x: ua.sum(ua.sqrt(ua.floor(x / 8 + 0.1))) + x[2] / 4, LAST),
    "norm": (lambda x: ua.maximum(ua.sqrt(ua.sum(x[:1] * x[:1])), 1e-10), [0, 0, 0]),
    "after a call": (lambda x: compiled(ua.log)(x)[-1], LAST),
    "in a call": (lambda x: compiled(lambda y: y[-1])(ua.log(x)), LAST),
    "in a branch": (lambda x: ua.cond(x[1] > 0, lambda y: y[2], ua.sum, ua.log(x)), LAST),
    "after a scan": (lambda x: scanned(ua.log, x)[-1], LAST),
    "in a scan": (lambda x: scanned(lambda row: row[2], ua.log(x)[None])[0], LAST),
    "around a scan": (lambda x: scanned(ua.negative, -ua.log(x))[-1], LAST),
    "carried": (lambda x: ua.scan(lambda c, _: (c + 1, None), ua.log(x), length=2)[0][2], LAST),
    "remat": (lambda x: ua.remat(ua.log)(x)[-1], LAST),
    "mapped": (lambda x: ua.vmap(ua.log)(x)[-1], LAST),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_what_is_left_out_adds_nothing(ua_mode, name):
    f, expected = SELECTIONS[name]
    both = ua_mode.run(lambda x: (ua.grad(f)(x), ua.jacobian(f, method="forward")(x)), X)
    assert [each.tolist() for each in both] == [expected] * 2


@pytest.mark.parametrize("normalize", [ua.nn.softmax, ua.nn.log_softmax])
def test_a_row_that_is_masked_whole(ua_mode, normalize):
    x = np.array([[0.0, 1.0], [-np.inf, -np.inf]])
    found = np.asarray(ua_mode.run(ua.grad(lambda x: normalize(x)[0, 0]), x))
    np.testing.assert_allclose(found, [ua.grad(lambda x: normalize(x)[0])(x[0]), [0, 0]])


def test_many_small_reads_of_a_large_tensor():
    def f(x):
        y = ua.log(x)
        return ua.sum(y[1:4]) + sum(y[i] for i in range(4, 12))

    found = np.asarray(ua.grad(f)(np.arange(50_000.0)))
    np.testing.assert_allclose(found, [0, *(1 / np.arange(1, 12)), *[0] * 49_988])


def test_second_derivatives(ua_mode):
    for method in ("forward", "reverse"):
        found = ua_mode.run(ua.hessian(lambda x: ua.log(x)[-1] + x[0], method=method), X)
        assert found.tolist() == np.diag([0, 0, -1 / 16]).tolist()


@pytest.mark.parametrize(
    "f",
    [
        lambda x: ua.sum(ua.sqrt(x) ** 2),
        lambda x: ua.sum(ua.sqrt(x) * X),
        lambda x: ua.sqrt(x)[0] * 0,
    ],
)
def test_a_zero_that_is_a_value_hides_no_infinity(ua_mode, f):
    assert np.isnan(ua_mode.run(ua.grad(f), X)[0].item())


@pytest.mark.parametrize("method", ["forward", "reverse"])
def test_a_graph_with_unknown_sizes_keeps_the_masks(method):
    jacobian = ua.jacobian(lambda x: ua.sqrt(ua.where(x < 5, x, 0))[::-1], method=method)
    graph = ua.function(jacobian).trace(ua.TensorSpec((None,), ua.float64))
    expected = np.diag([np.inf, 0.25, 0])[::-1]
    np.testing.assert_array_equal(graph(np.array([0.0, 4, 9])), expected)


def test_every_linear_op_says_whether_it_only_moves_entries():
    """An op that moves entries and does not say so would drop the mask of a selection."""
    linear = [op for op in RULES if op.linear and not op.elementwise]
    dropping = {op.name for op in linear if not (TRAITS[op].moves or TRAITS[op].chooses)}
    assert dropping == {"fft", "ifft", "rfft", "irfft", "fold", "patches"}
