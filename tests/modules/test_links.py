"""A copy of a module has stored callables that read the copy."""

import copy
import functools
import weakref

import numpy as np
import pytest

import unified_api as ua
from unified_api.modules import links
from unified_api.testing import assert_close


class Scale(ua.nn.Module):
    def __init__(self, w):
        self.w = w

    def times(self, x, factor=1.0):
        return x * self.w * factor


class Calling(ua.nn.Module):
    def __init__(self, f):
        self.f = f

    def __call__(self, x):
        return self.f(x)


class Helper:
    def __init__(self, owner):
        self.owner = owner

    def __call__(self, x):
        return self.owner.times(x)


class Net(Scale):
    def __init__(self, w, store):
        self.w, self.inner = w, [Scale(w * 1 if isinstance(w, ua.Tensor) else ua.Variable(w.value))]
        self.f = store(self)

    @ua.function
    def compiled(self, x):
        return self.times(x)

    def __call__(self, x):
        return self.f["f"][0](x) if type(self.f) is dict else self.f(x)


STORES = {
    "method": lambda net: net.times,
    "partial of a method": lambda net: functools.partial(net.times, factor=1.0),
    "partial over self": lambda net: functools.partial(Scale.times, net),
    "lambda": lambda net: lambda x: net.times(x),
    "default": lambda net: lambda x, net=net: net.times(x),
    "lambda over a weight": lambda net: (lambda w: lambda x: x * w)(net.w),
    "lambda over a list": lambda net: (lambda inner: lambda x: inner[0].times(x))(net.inner),
    "weak reference": lambda net: (lambda ref: lambda x: ref().times(x))(weakref.ref(net)),
    "in containers": lambda net: {"f": [net.times]},
    "remat": lambda net: ua.remat(net.times),
    "function": lambda net: ua.function(net.times, dynamic=["factor"]),
    "compiled method": lambda net: net.compiled,
    "callable object": Helper,
    "a layer's method": lambda net: net.inner[0].times,
    "held by a layer": lambda net: Calling(Calling(net.times)),
    "held by a sibling": lambda net: Calling(net.inner[0].times),
}
each_store = pytest.mark.parametrize("store", STORES.values(), ids=STORES)
X = np.float64(5)


@pytest.fixture(autouse=True)
def no_module_of_another_test():
    links.leading_outside.clear()


@each_store
@pytest.mark.parametrize("kind", [ua.Variable, ua.asarray])
def test_a_mapped_copy_reads_its_own_weights(store, kind):
    net = Net(kind(3.0), store)
    doubled = ua.tree.map(lambda w: w * 2, net)
    total = ua.tree.map(ua.add, net, doubled)
    assert_close([net(X), doubled(X), total(X)], [15, 30, 45])
    assert vars(total).keys() - {"training"} == vars(net).keys()


@each_store
def test_transforms_reach_the_weights(store):
    net, apply = Net(ua.asarray(3.0), store), lambda net: net(X)
    assert_close(sum(ua.tree.leaves(ua.grad(apply)(net))), 5)
    ensemble = ua.tree.map(lambda w: ua.stack([w, -w]), net)
    assert_close(ua.vmap(apply)(ensemble), [15, -15])
    step = lambda net, _: (ua.tree.map(lambda w: w + 1, net), net(X))
    assert_close(ua.scan(step, net, length=2)[1], [15, 20])


@each_store
def test_a_functional_training_loop_traces_once(store):
    @ua.function
    def step(net):
        return ua.tree.map(lambda w, g: w - 0.1 * g, net, ua.grad(lambda net: net(X))(net))

    net = Net(ua.asarray(3.0), store)
    for _ in range(3):
        net = step(net)
    assert_close(net(X), 7.5)
    assert step.trace_count == 1


@each_store
def test_an_optimizer_trains_it(store):
    net = Net(ua.Variable(3.0), store)
    optimizer = ua.optim.SGD(net, lr=0.1)
    step = ua.function(lambda net: optimizer.step(ua.grad(lambda net: net(X))(net)))
    for _ in range(3):
        step(net)
    assert_close(net(X), 7.5)
    assert step.trace_count == 1


def test_what_lies_outside_the_module_stays_shared():
    teacher, factor = Scale(ua.Variable(7.0)), 1.0
    net = Net(ua.Variable(3.0), lambda net: lambda x: net.times(x, factor) + teacher.times(x))
    doubled, factor = ua.tree.map(lambda w: w * 2, net), 10.0
    assert_close(doubled(X), 300 + 35)


def test_a_deep_copy_has_the_same_structure():
    net = Net(ua.Variable(3.0), STORES["method"])
    assert_close(ua.tree.map(ua.add, net, copy.deepcopy(net))(X), 30)


def test_a_gradient_that_lacks_the_weight():
    net = Net(ua.Variable(3.0, trainable=False), STORES["lambda over a weight"])
    gradient = ua.grad(lambda net: net(X) + net.inner[0].times(X))(net)
    with pytest.raises(ua.errors.ArgumentError, match="this copy of its module lacks"):
        gradient(X)
    assert_close(ua.tree.map(lambda w, g: w - g, net, gradient)(X), 15)
