"""Tests that the callables which a module stores read the copy when the module is copied."""

import copy
import dataclasses
import functools
import logging
import types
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


class Owned:
    def __init__(self, owner):
        self.owner = owner


class Slotted:
    __slots__ = ("owner",)

    def __init__(self, owner):
        self.owner = owner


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


# A helper object around one of the module's own tensors.


class Wrapping(ua.nn.Module):
    def __init__(self, w, helper):
        self.w, self.helper = w, helper(w)

    def __call__(self, x):
        return x * self.helper.owner


class Finalized(Owned):
    def __del__(self):
        pass


@pytest.mark.parametrize("helper", [Owned, Slotted, lambda w: types.SimpleNamespace(owner=w)])
@pytest.mark.parametrize("kind", [ua.asarray, np.array])
def test_a_helper_around_a_tensor_goes_with_each_copy(helper, kind):
    net, apply = Wrapping(kind(3.0), helper), lambda net: net(X)
    assert_close([double(net)(X), net(X)], [30, 15])
    assert_close(ua.grad(apply)(net).w, 5)
    assert_close(ua.vmap(apply)(ua.tree.map(lambda w: ua.stack([w, -w]), net)), [15, -15])
    step = ua.function(lambda net: ua.tree.map(lambda w, g: w - 0.1 * g, net, ua.grad(apply)(net)))
    for _ in range(3):
        net = step(net)
    assert_close(net(X), 7.5)
    assert step.trace_count == 1


def test_a_module_with_such_a_helper_may_count_its_calls():
    def count_and_apply(net):
        net.calls += 1
        return net(X)

    net = Wrapping(ua.asarray(3.0), Owned)
    net.calls, helper = 0, net.helper
    assert_close(ua.grad(count_and_apply)(net).w, 5)
    assert net.calls == 1 and net.helper is helper


def test_a_helper_around_a_variable_is_shared_or_refused():
    net = Wrapping(ua.Variable(3.0), Owned)
    assert_close(ua.grad(lambda net: net(X))(net).w, 5)
    assert ua.tree.map(lambda w: w, net).helper is net.helper
    with refused():
        double(net)


def test_a_helper_around_a_tensor_that_cannot_be_copied_is_refused():
    parent = Scale(ua.asarray(3.0))
    parent.child = Wrapping(ua.asarray(1.0), lambda _: Owned(parent.w))
    for net in (Wrapping(ua.asarray(3.0), Finalized), parent):
        with refused():
            double(net)


# What cannot be made again for a copy.


class Helped(Scale):
    def __init__(self, w, helper):
        self.w, self.helper = w, helper(self)

    def __call__(self, x):
        return self.helper.owner.times(x)


def recursive(net):
    def f(x, depth=2):
        return f(x, depth - 1) if depth else net.times(x)

    return f


@dataclasses.dataclass
class Record:
    w: object
    times = Scale.times

    def __call__(self, x):
        return self.f(x)


@dataclasses.dataclass
class StaticRecord(Record):
    f: object = dataclasses.field(default=None, metadata={"static": True})


class Registered:
    times, __call__ = Scale.times, Record.__call__

    def __init__(self, w, f=None):
        self.w, self.f = w, f


ua.tree.register(Registered, lambda x: ([x.w], x.f), lambda f, xs: Registered(*xs, f))


def storing(cls, store):
    def make(w):
        instance = cls(w)
        instance.f = store(instance)
        return instance

    return make


def pair(w):
    first = Scale(w)
    return [first, Calling(first.times)]


def run(tree):
    return (tree[-1] if type(tree) is list else tree)(X)


REFERRING = {
    "helper": lambda w: Helped(w, Owned),
    "helper with slots": lambda w: Helped(w, Slotted),
    "helper with a proxy": lambda w: Helped(w, lambda net: Owned(weakref.proxy(net))),
    "namespace": lambda w: Helped(w, lambda net: types.SimpleNamespace(owner=net)),
    "helper of a layer": lambda w: Calling(Helped(w, Owned)),
    "recursion": storing(Record, recursive),
    "recursion in a module": lambda w: Net(w, recursive),
    "two modules": pair,
    "dataclass in a module": lambda w: Calling(storing(Record, STORES["lambda"])(w)),
    "dataclass's method in a module": lambda w: Calling(storing(Record, STORES["method"])(w)),
    **{
        f"{cls.__name__}, {name}": storing(cls, STORES[name])
        for cls in (Record, StaticRecord, Registered)
        for name in ("lambda", "partial of a method", "callable object")
    },
}
each_referring = pytest.mark.parametrize("make", REFERRING.values(), ids=REFERRING)
refused = functools.partial(pytest.raises, ua.errors.ArgumentError, match="still read the original")


def double(tree, **options):
    return ua.tree.map(lambda w: w if callable(w) else w * 2, tree, **options)


@each_referring
@pytest.mark.parametrize("kind", [ua.Variable, ua.asarray])
def test_a_copy_that_would_read_the_original_is_refused(make, kind):
    tree = make(kind(3.0))
    sharing = ua.tree.map(lambda w: w, tree)
    assert_close(run(sharing), 15)
    for each in (tree, sharing, {"inside": tree}):
        with refused():
            double(each)
    with refused():
        double(tree, is_leaf=lambda x: type(x) is tuple)


@each_referring
def test_transforms_refuse_such_a_copy(make):
    tree = make(ua.asarray([3.0]))
    for f in (ua.grad(lambda t: run(t).sum()), ua.vmap(run), ua.function(run)):
        with refused():
            f(tree)


def test_a_loop_refuses_such_a_state():
    net = Helped(ua.asarray(3.0), Owned)
    with refused():
        ua.function(lambda: ua.scan(lambda net, _: (double(net), run(net)), net, length=2))()


@each_referring
def test_with_variables_it_needs_no_new_leaves(make):
    tree = make(ua.Variable(3.0))
    weight = ua.tree.leaves(tree)[0]

    def step(tree):
        weight.assign_sub(0.1 * ua.tree.leaves(ua.grad(run)(tree))[0])

    compiled = ua.function(step)
    for f in (step, compiled, compiled):
        f(tree)
    assert_close(run(tree), 7.5)
    assert compiled.trace_count == 1
    assert_close(ua.vmap(lambda tree, x: run(tree) * x, (None, 0))(tree, np.ones(2)), [7.5, 7.5])
    with ua.GradientTape() as tape:
        y = run(tree)
    assert_close(ua.tree.leaves(tape.gradient(y, [weight]))[0], 5)


def test_every_kind_of_derivative_of_variables_has_the_form_of_the_module():
    net = Helped(ua.Variable(3.0), Owned)
    with ua.GradientTape() as tape:
        y = run(net)
    found = [tape.gradient(y, net), ua.jacobian(run)(net), ua.vjp(run, net)[1](ua.asarray(1.0))[0]]
    assert_close([x.w for x in found], [5, 5, 5])
    assert_close(ua.jvp(run, (net,), (found[0],))[1], 25)
    ua.optim.SGD(net, lr=0.1).step(double(found[0]))
    assert_close(run(net), 10)


def test_two_arguments_of_which_one_refers_to_the_other():
    first, second = pair(ua.asarray(3.0))
    with refused():
        ua.grad(lambda first, second: second(X), argnums=(0, 1))(first, second)
    assert_close(double([first.w, second])[1](X), 15)


def test_ordinary_static_attributes_are_shared():
    net = Scale(ua.asarray(3.0))
    net.config = types.SimpleNamespace(initial=ua.asarray(3.0), teacher=Scale(ua.asarray(1.0)))
    net.config.itself, net.logger, net.activation = net.config, logging.getLogger("net"), ua.nn.relu
    doubled = double(net)
    assert_close(doubled.times(X), 30)
    assert doubled.config is net.config


def test_an_object_beside_the_module_may_hold_it():
    net = Scale(ua.asarray(3.0))
    assert_close(ua.function(lambda trainer, net: net.times(X))(Owned(net), net), 15)
