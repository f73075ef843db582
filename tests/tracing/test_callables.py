"""Tests that compiled functions, derivatives and graphs can be copied, pickled and called."""

import collections
import copy
import pickle

import numpy as np
import pytest

import unified_api as ua
from unified_api.testing import assert_close

X = np.array([1.0, 2.0])
COPIES = [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
Pair = collections.namedtuple("Pair", "low high")


@ua.custom_gradient
def exp(x):
    return ua.exp(x), lambda g: g * exp(x)


def loss(x, rate=1.0):
    return ua.sum(ua.scan(lambda c, e: (c + exp(e) * rate, c), 0.0, x)[0])


@ua.function(dynamic="rate")
def decorated(x, rate=1.0):
    return loss(x, rate)


@pytest.mark.parametrize("copied", COPIES)
@pytest.mark.parametrize(
    "f",
    [decorated, ua.function(ua.grad(loss), "jax"), ua.hessian(decorated), ua.value_and_grad(loss)],
)
def test_a_function(copied, f):
    assert_close(f(X, 2.0), copied(f)(X, 2.0))
    assert copied(decorated) is decorated


class Model:
    def __init__(self):
        self.w, self.scale = ua.Variable(2.0), 1.0
        self.step, self.derivative = ua.function(self.loss), ua.grad(self.loss)
        self.bound, self.graph = self.method, self.method.trace(X)

    def loss(self, x):
        return ua.sum(self.w * self.scale * x)

    @ua.function
    def method(self, x):
        return self.loss(x)

    gradient = ua.grad(loss, 1)


@pytest.mark.parametrize("copied", COPIES)
def test_a_model_that_holds_them(copied):
    model = Model()
    calls = lambda m: [m.step(X), m.derivative(X)[0], m.bound(X), m.gradient(X)[0], m.graph(X)]
    calls(model)
    twin = copied(model)
    twin.w.assign(4.0)
    twin.scale = 10.0
    assert_close(calls(twin), [120, 40, 120, 40, 12])
    assert_close(calls(model), [6, 2, 6, 2, 6])


@pytest.mark.parametrize("copied", COPIES)
@pytest.mark.parametrize("shape", [(2,), (None,)])
def test_a_graph(copied, shape, tmp_path):
    function = ua.function(lambda x, name: Pair(loss(x[::-1]), name))
    graph = function.trace(ua.TensorSpec(shape, ua.float64), "a")
    graph(X, "a")
    ua.save(graph, tmp_path / "graph")
    for twin in (copied(graph), copied(ua.load(tmp_path / "graph"))):
        assert twin(X, "a").high == "a"
        assert_close(ua.hessian(lambda x, twin=twin: twin(x, "a").low)(X), np.diag(np.exp(X)))


def test_a_graph_binds_its_arguments_by_name(tmp_path):
    def model(a, scale=1, pair=None, *, bias=0.0):
        return (a - pair[0]) * scale + bias

    one = np.float64(1)
    assert ua.function(lambda a, b: a - b).trace(b=one, a=one)(10, 1) == 9
    by_name = ua.function(model).trace(pair=[one], scale=2, a=one)
    by_position = ua.function(model).trace(one, 2, [one])
    ua.save(by_name, tmp_path / "graph")
    for graph in (by_name, by_position, ua.load(tmp_path / "graph")):
        assert graph(10, 2, [1]) == graph(10, pair=[1], scale=2) == 18
    with pytest.raises(TypeError, match="structure"):
        ua.function(model).trace(one, pair=[one])(10, [1])
