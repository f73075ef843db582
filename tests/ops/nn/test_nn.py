"""Tests the functions of `ua.nn` at their edge cases. The table of ops has the ordinary cases."""

import copy
import inspect
import pickle

import numpy as np
import pytest
from scipy import signal, special

import unified_api as ua
from tests.ops.table.row import normal
from unified_api.testing import assert_close

nn, inf = ua.nn, np.inf


def slope(f):
    return ua.grad(lambda *args: ua.sum(f(*args)))


def tanh_gelu(x):
    return nn.gelu(x, approximate=True)


@pytest.mark.parametrize("dtype", [np.float64, np.float16])
def test_activations_in_their_tails_and_at_zero(ua_mode, dtype):
    ramp, step = [0, 0, 0, 1000, inf], [0, 0, 0.5, 1, 1]
    expected = {
        nn.relu: (ramp, [0, 0, 0, 1, 1]),
        nn.sigmoid: (step, [0, 0, 0.25, 0, 0]),
        nn.softplus: ([0, 0, np.log(2), 1000, inf], step),
        nn.log_sigmoid: ([-inf, -1000, -np.log(2), 0, 0], step[::-1]),
        nn.silu: (ramp, step),
        nn.gelu: (ramp, step),
        tanh_gelu: (ramp, step),
    }
    x = np.array([-inf, -1000, 0, 1000, inf], dtype)
    found = ua_mode.run(lambda x: [(f(x), slope(f)(x)) for f in expected], x)
    wanted = [tuple(np.array(y, dtype) for y in pair) for pair in expected.values()]
    assert_close(found, wanted, atol=0, check_dtype=True)


def test_second_derivatives_at_zero(ua_mode):
    functions = [nn.softplus, nn.log_sigmoid, nn.silu, nn.gelu, tanh_gelu]
    found = ua_mode.run(lambda x: [slope(slope(f))(x) for f in functions], np.array(0.0))
    assert_close(found, [0.25, -0.25, 0.5, (2 / np.pi) ** 0.5, (2 / np.pi) ** 0.5])


def test_tiny_slopes_and_losses_are_not_lost(ua_mode):
    def model(x, logits):
        loss = lambda logits: nn.sparse_softmax_cross_entropy(logits, 0)
        binary = lambda x: nn.sigmoid_cross_entropy(x, 1.0)
        first = lambda logits: nn.softmax(logits)[0]
        scalars = [slope(nn.sigmoid)(x), slope(nn.log_sigmoid)(x), binary(x), -slope(binary)(x)]
        return [*scalars, loss(logits)], slope(first)(logits), -slope(loss)(logits), nn.gelu(-x / 4)

    tiny = np.exp(-80.0)
    found = ua_mode.run(model, np.array(80.0), np.array([80.0, 0.0]))
    pair = np.array([tiny, -tiny])
    assert_close(found, ([tiny] * 5, pair, pair, -20 * special.ndtr(-20)), atol=0)


def test_a_logit_of_minus_infinity_is_an_impossible_class(ua_mode):
    losses = [
        lambda x: nn.sparse_softmax_cross_entropy(x, 0),
        lambda x: nn.softmax_cross_entropy(x, np.array([1.0, 0, 0])),
        lambda x: -ua.log(nn.softmax(x)[0]),
    ]
    found = ua_mode.run(lambda x: [ua.value_and_grad(f)(x) for f in losses], np.array([5, -inf, 5]))
    assert_close(found, [(np.log(2), np.array([-0.5, 0, 0.5]))] * 3)


def test_infinite_binary_logits(ua_mode):
    x, labels = np.array([inf, -inf, inf, -1000]), np.array([1.0, 0, 0, 1])
    f = nn.sigmoid_cross_entropy
    loss, gradient = ua_mode.run(lambda *args: (f(*args), slope(f)(*args)), x, labels)
    assert_close(loss, [0, 0, inf, 1000])
    assert_close(gradient, [0, 0, 1, -1])


@pytest.mark.parametrize("hide", ["mask", "bias"])
def test_a_query_that_sees_nothing_gives_zeros(ua_mode, hide):
    seen = np.array([[False, True], [False, True]])
    options = {hide: seen if hide == "mask" else np.where(seen, 0, -inf), "causal": True}

    def model(*qkv):
        y, pullback = ua.vjp(lambda *qkv: nn.attention(*qkv, **options), *qkv)
        return y, pullback(ua.ones_like(y))

    v, zeros = np.array([[2.0], [3.0]]), np.zeros((2, 2))
    found = ua_mode.run(model, normal(2, 2), normal(2, 2, seed=1), v)
    assert_close(found, (np.array([[0], [3.0]]), (zeros, zeros, np.array([[0], [1.0]]))))


def attend_one_by_one(q, k, v, seen):
    """Each query by itself, among just the keys that it sees."""
    k, v = (np.repeat(x, len(q) // len(k), 0) for x in (k, v))
    seen = np.broadcast_to(seen, (*q.shape[:2], k.shape[1]))
    y = np.zeros((*q.shape[:2], v.shape[2]))
    for head, i in np.argwhere(seen.any(-1)):
        keys = seen[head, i]
        shares = special.softmax(k[head, keys] @ q[head, i] / q.shape[2] ** 0.5)
        y[head, i] = shares @ v[head, keys]
    return y


@pytest.mark.parametrize("hide", ["mask", "bias"])
@pytest.mark.parametrize("queries", [1, 2])
def test_hidden_keys_and_values_do_not_matter(ua_mode, queries, hide):
    seen = np.array([True, False, True, False, False])
    options = {hide: seen if hide == "mask" else np.where(seen, 0, -inf), "enable_gqa": True}

    @ua.function
    def run(*qkv):
        f = lambda *qkv: nn.attention(*qkv, **options)
        y, pullback = ua.vjp(f, *qkv)
        return y, pullback(y), ua.jvp(f, qkv, qkv)[1]

    q, k, v = normal(4, queries, 2), normal(2, 5, 2, seed=1), normal(2, 5, 3, seed=2)
    padding = np.array([[0], [np.nan], [0], [-inf], [1.7e308]])
    found = run(q, k + padding, v - padding)
    assert_close(found[0], attend_one_by_one(q, k, v, seen))
    assert_close(found, run(q, k, v), rtol=0, atol=0)


def test_later_positions_do_not_matter(ua_mode):
    @ua.function
    def run(qkv, cotangent):
        y, pullback = ua.vjp(lambda qkv: nn.attention(*qkv, causal=True), qkv)
        return y, pullback(cotangent)[0]

    qkv, is_early = normal(3, 4, 2), np.arange(4)[:, None] < 2
    y, slopes = run(qkv, normal(4, 2) * is_early)
    found = run(np.where(is_early, qkv, [np.nan, inf]), normal(4, 2) * is_early)
    assert_close(found, (np.where(is_early, y, np.nan), slopes))
    qkv[1, 3, 0] = np.nan  # a key that only the last query sees, whose result now counts
    queries_slope = np.asarray(run(qkv, np.ones((4, 2)))[1][0])
    assert np.isnan(queries_slope).any(1).tolist() == [False, False, False, True]


@pytest.mark.parametrize("shape", [(4, 3, 5), (3, 5), (4, 1, 5)])
def test_a_query_gets_the_infinities_that_it_sees(ua_mode, shape):
    q, k, v = normal(4, shape[-2], 2), normal(2, 5, 2, seed=1), normal(2, 5, 3, seed=2)
    k[0, 4, 1], v[0, 1], v[1, 2, 0], v[1, 3, :2] = np.nan, [np.nan, 1, inf], inf, -inf
    seen = np.random.default_rng(3).random(shape) < 0.5
    with np.errstate(invalid="ignore"):
        expected = attend_one_by_one(q, k, v, seen)
    assert np.isnan(expected).any() and np.isinf(expected).any() and np.isfinite(expected).any()
    assert_close(ua_mode.run(nn.attention, q, k, v, seen, enable_gqa=True), expected)


def test_causal_attention_at_unknown_sizes():
    x, spec = normal(5, 2), ua.TensorSpec((None, 2), ua.float64)
    f = ua.function(lambda q, kv, causal: nn.attention(q, kv, kv, causal=causal))
    whole = attend_one_by_one(x[None], x[None], x[None], np.tri(5, dtype=bool))[0]
    for causal, part in (("last", slice(4, 5)), ("first", slice(2)), (True, slice(5))):
        assert_close(f.trace(spec, spec, causal)(x[part], x, causal), whole[part])
    with pytest.raises(ua.errors.ShapeError, match='causal="last"'):
        f.trace(spec, spec, True)(x[4:], x, True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nn.layer_norm(x, x.shape[-1:]), "normalized_shape"),
        (lambda x: nn.layer_norm(x, [3], np.ones(3)), "normalized_shape"),
        (lambda x: nn.gelu(x, "exact"), "approximate must be"),
        (lambda x: nn.softmax_cross_entropy(x[0], 2), "index of a class"),
        (lambda x: ua.vmap(nn.softmax_cross_entropy)(x, np.array([2, 1])), "index of a class"),
    ],
)
def test_pytorchs_arguments_get_no_other_meaning(call, message):
    with pytest.raises(ua.errors.Error, match=message):
        call(normal(2, 3))


def test_an_overhanging_window_divides_by_the_pixels_it_holds(ua_mode):
    f = lambda x: nn.avg_pool(x, (1, 2), padding="SAME")
    y, dx = ua_mode.run(lambda x: (f(x), slope(f)(x)), np.array([1.0, 3, 5]).reshape(1, 1, 3, 1))
    assert_close(y[0, 0, :, 0], [2, 5])
    assert_close(dx[0, 0, :, 0], [0.5, 0.5, 1])


@pytest.mark.parametrize("value", [0.0, -1.0, -inf])
def test_max_pool_shares_ties_among_pixels_and_not_padding(ua_mode, value):
    f = lambda x: nn.max_pool(x, 2, padding="SAME")
    y, dx = ua_mode.run(lambda x: (f(x), slope(f)(x)), np.full((1, 3, 3, 1), value))
    assert_close(y, np.full((1, 2, 2, 1), value))
    assert_close(dx[0, :, :, 0], np.outer([0.5, 0.5, 1], [0.5, 0.5, 1]))


def test_max_pool_of_integers_and_nan(ua_mode):
    f = lambda x: nn.max_pool(x, [1, 1, 2, 1], padding="SAME")[0, 0, :, 0]
    x = np.array([-3, -2, -128], np.int8).reshape(1, 1, 3, 1)
    found = ua_mode.run(lambda *xs: list(map(f, xs)), x, np.where(x == -2, np.nan, x))
    assert_close(found, [np.array([-2, -128], np.int8), np.array([np.nan, -128])], check_dtype=True)


def test_half_precision_counts_do_not_overflow():
    x = np.full((1, 256, 257, 1), 2, np.float16)  # more pixels than the largest float16
    for pool in (nn.avg_pool, nn.max_pool):
        y, pullback = ua.vjp(lambda x, pool=pool: pool(x, (256, 257)), x)
        assert_close(y, x[:, :1, :1], check_dtype=True)
        assert_close(pullback(y * 512)[0], np.full(x.shape, 1024 / x.size, x.dtype))
    assert_close(nn.log_softmax(x.ravel()), np.full(x.size, -np.log(x.size), x.dtype))
    assert_close(nn.layer_norm(np.array([300, -300], np.float16)), np.array([1, -1], np.float16))


def test_a_batch_that_is_convolved_in_several_chunks():
    x, filters, g = normal(5, 40, 40, 4), normal(3, 3, 4, 1), normal(5, 38, 38, 1)
    y, pullback = ua.vjp(nn.conv2d, x, filters)
    assert_close(y, signal.correlate(x, filters[None, ..., 0], "valid"))
    dx, dfilters = pullback(g)
    assert_close(dx, signal.convolve(g, filters[None, ..., 0]))
    assert_close(dfilters[None, ..., 0], signal.correlate(x, g, "valid"))


@pytest.mark.parametrize("padding", ["VALID", "SAME", ((3, 0), (1, 4))])
def test_transposed_convolutions_agree_between_backends(padding):
    def model(x, filters):
        loss = lambda *args: ua.sum(nn.conv2d(*args, (3, 2), padding, dilations=(1, 2)) ** 2)
        return ua.grad(loss, (0, 1))(x, filters)

    args = normal(2, 7, 8, 2), normal(2, 3, 2, 3)
    assert_close(ua.run(model, *args, mode="jax-traced"), ua.run(model, *args, mode="numpy-eager"))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_padding_is_zeros_even_against_nan(ua_mode, dtype):
    images, corner = np.ones((1, 2, 2, 1), dtype), np.ones((3, 3, 1, 1), dtype)
    corner[0, 0] = np.nan
    model = lambda x, filters: ua.nn.conv2d(x, filters, 1, "SAME")
    assert np.isnan(ua_mode.run(model, images, corner)).all()
    gradient = ua.grad(lambda filters, weights: ua.sum(model(images, filters) * weights))
    assert np.isnan(ua_mode.run(gradient, np.ones_like(corner), corner[None, :2, :2, 0])).all()


@pytest.mark.parametrize("facade", [ua, nn, ua.fft, ua.linalg, ua.optim, ua.special, ua.tree])
def test_a_model_that_holds_any_public_function_can_be_copied(facade):
    functions = [f for name in facade.__all__ if inspect.isfunction(f := getattr(facade, name))]
    net = nn.Sequential(*functions)
    assert list(pickle.loads(pickle.dumps(net))) == list(copy.deepcopy(net)) == functions != []
