"""Tests graphs that are traced with some sizes unknown, and so serve inputs of many sizes."""

import numpy as np
import pytest

import unified_api as ua
from unified_api.testing import assert_close

RNG = np.random.default_rng(0)
W = RNG.normal(size=(4, 3))


def loss(w, x):
    h = ua.nn.softmax(x @ w)[..., :2] + x[..., :1]
    safe = ua.where(h > 0, ua.sqrt(h), 0)
    return ua.mean(ua.reshape(safe, (ua.shape(x)[0], -1))) / ua.shape(x)[0]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("backend", ["numpy", "jax"])
@pytest.mark.parametrize(
    ("spec", "shapes"), [((None, 4), [(1, 4), (5, 4)]), (None, [(2, 4), (2, 1, 4)])]
)
def test_one_trace_serves_every_size(backend, spec, shapes):
    first = ua.value_and_grad(loss, (0, 1))
    second = ua.grad(lambda w, x: ua.sum(first(w, x)[1][1] ** 2))
    both = lambda w, x: (first(w, x), second(w, x))
    graph = ua.function(both).trace(W, ua.TensorSpec(spec, ua.float64))
    plain = ua.function(loss).trace(W, ua.TensorSpec(spec, ua.float64))
    for shape in shapes:
        x = RNG.normal(size=shape)
        expected = both(W, x)
        with ua.ImmediateContext(backend):
            assert_close(graph(W, x), expected)
            assert_close(ua.value_and_grad(plain, (0, 1))(W, x), expected[0])


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        (lambda x: x[:3], (None, 4)),
        (lambda x: x[0], (4,)),
        (lambda x: ua.mean(x, 0), (4,)),
        (lambda x: ua.concat([x, x], 1), (None, 8)),
        (lambda x: ua.zeros_like(x), (None, 4)),
        (lambda x: ua.arange(ua.shape(x)[0]), (None,)),
        (lambda x: ua.ones((ua.shape(x)[0] * 2, 3)), (None, 3)),
        (lambda x: ua.reshape(x, (-1, 2)), (None, 2)),
        (lambda x: x.T @ x, (4, 4)),
        (lambda x: ua.jacobian(lambda y: ua.sum(y * y, 1))(x), (None, None, 4)),
    ],
)
def test_what_is_known_stays_known(body, shape):
    graph = ua.function(body).trace(ua.TensorSpec((None, 4), ua.float64))
    assert graph.outputs[0].shape == shape
    x = RNG.normal(size=(5, 4))
    assert_close(graph(x), ua.run(body, x))


def test_the_rest_is_checked_at_the_call():
    def model(x, y):
        ua.ensure_shape(x, (2, None))
        x + y
        return x

    graph = ua.function(model).trace(*[ua.TensorSpec(None, ua.float64)] * 2)
    assert graph(np.ones((2, 3)), np.ones(3)).shape == (2, 3)
    with pytest.raises(ValueError, match=r"(?s)ensure_shape.*test_partial_shapes"):
        graph(np.ones((3, 3)), np.ones(3))
    with pytest.raises(ValueError, match="broadcast"):
        graph(np.ones((2, 3)), np.ones(4))


def test_python_cannot_use_an_unknown_size():
    with pytest.raises(ValueError, match="known only when the graph is called"):
        ua.function(lambda x: range(ua.shape(x)[0])).trace(ua.TensorSpec((None,), ua.float32))
