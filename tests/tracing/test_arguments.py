"""Tests that a change to an argument under a transform reaches the caller, or raises."""

import dataclasses

import numpy as np
import pytest

import unified_api as ua
from unified_api.errors import TraceError
from unified_api.testing import assert_close

X = np.array([1.0, 2.0])

TRANSFORMS = {
    "grad": lambda f, tree: ua.grad(f)(tree, X),
    "grad of another argument": lambda f, tree: ua.grad(f, 1)(tree, X),
    "grad with a keyword": lambda f, tree: ua.grad(lambda x, tree: f(tree, x))(X, tree=tree),
    "vjp": lambda f, tree: ua.vjp(f, tree, X),
    "jvp": lambda f, tree: ua.jvp(f, (tree, X), (ua.tree.map(lambda _: None, tree), X)),
    "hessian": lambda f, tree: ua.hessian(f, 1)(tree, X),
    "vmap": lambda f, tree: ua.vmap(f, (None, 0))(tree, X),
    "remat": lambda f, tree: ua.grad(ua.remat(f), 1)(tree, X),
}
each_transform = pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
each_weight = pytest.mark.parametrize("kind", [ua.Variable, ua.asarray, np.asarray])


class Counting(ua.nn.Module):
    def __init__(self, kind):
        self.w, self.calls, self.log, self.seen = kind(3.0), 0, [], {"calls": 0}

    def __call__(self, x):
        self.calls += 1
        self.seen["calls"] += 1
        self.log.append(self.calls)
        return ua.sum(x * self.w) * self.calls


@each_transform
@each_weight
def test_a_module_counts_its_calls(transform, kind):
    net = Counting(kind)
    w, log, seen = net.w, net.log, net.seen
    for _ in range(3):
        transform(lambda tree, x: tree["nets"][0](x), {"nets": [net]})
    assert (net.calls, log, seen) == (3, [1, 2, 3], {"calls": 3}) and net.w is w


@each_weight
def test_the_gradient_matches_the_module_as_the_call_left_it(kind):
    class Remembering(Counting):
        def __call__(self, x):
            self.last = x * 2
            return super().__call__(x)

    net = Remembering(kind)
    for calls in (1, 2, 3):
        gradient = ua.grad(Remembering.__call__)(net, X * calls)
        assert_close([gradient.w, net.last], [3 * calls**2, 2 * calls * X])
        assert_close(ua.tree.map(lambda w, g: w - g, net, gradient).w, 3 - 3 * calls**2)


def test_an_optimizer_trains_a_module_that_counts():
    net = Counting(ua.Variable)
    optimizer = ua.optim.SGD(net, lr=0.1)
    for _ in range(2):
        optimizer.step(ua.grad(lambda net: net(X))(net))
    assert_close(net.w, 3 - 0.3 - 0.6)


def test_a_module_of_variables_is_not_copied():
    net = Counting(ua.Variable)
    assert ua.vjp(lambda given, x: given is net, net, X)[0] is True


@each_transform
def test_a_list_without_arrays_is_not_copied(transform):
    log = []
    transform(lambda log, x: log.append("called") or ua.sum(x), log)
    assert log == ["called"]


@dataclasses.dataclass
class State:
    w: object
    steps: int = 0


@each_transform
@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: [X], lambda tree: tree.append(1)),
        (lambda: {"w": X}, lambda tree: tree.update(w=tree["w"] * 2)),
        (lambda: State(X), lambda tree: setattr(tree, "steps", 1)),
        (lambda: [Counting(np.asarray)] * 2, lambda tree: [net(1.0) for net in tree]),
        (lambda: Counting(np.asarray), lambda net: setattr(net, "f", net.__call__)),
    ],
    ids=["list", "dict", "dataclass", "tied module", "bound to the copy"],
)
def test_any_other_change_to_a_copy_raises(transform, make, change):
    with pytest.raises(TraceError, match="in its own copy of that argument"):
        transform(lambda tree, x: [change(tree), ua.sum(x)][1], make())


def test_a_change_to_both_the_copy_and_the_original_raises():
    net = Counting(ua.asarray)
    with pytest.raises(TraceError, match="changes `copy` in its own copy"):
        ua.grad(lambda copy: copy(X) + net(X))(net)


def test_a_changed_copy_may_be_returned():
    def f(state):
        state.steps += 1
        return ua.sum(state.w), state

    given = State(X)
    assert (ua.grad(f, has_aux=True)(given)[1].steps, given.steps) == (1, 0)


def test_a_class_that_computes_as_it_is_rebuilt():
    class Converted:
        def __init__(self, values):
            self.values = values * 1

    ua.tree.register(Converted, lambda x: ([x.values], None), lambda _, xs: Converted(*xs))
    assert_close(ua.grad(lambda x: ua.sum(x.values**2))(Converted(X)).values, 2 * X)
    assert_close(ua.jvp(lambda x: x.values**2, (Converted(X),), (Converted(X),))[1], 2 * X * X)
