"""Tests the static fields, registered classes, paths and `is_leaf` of trees."""

import dataclasses

import numpy as np
import pytest

import unified_api as ua


class Options:
    gain = 1.0


def layer_class(**metadata):
    @dataclasses.dataclass
    class Layer:
        w: object
        eps: object = dataclasses.field(default=0.5, metadata=metadata)

    return Layer


Layer, OldLayer = layer_class(static=True), layer_class()


def test_a_static_field_is_no_leaf_but_a_trace_follows_it():
    gradients = ua.grad(lambda p: p.w * p.eps)(Layer(2.0))
    assert (gradients.w.item(), gradients.eps, ua.tree.paths(gradients)) == (0.5, 0.5, ["w"])
    f = ua.function(lambda p: p.w * p.eps)
    assert [f(Layer(np.int8(3), eps)).dtype for eps in (1, 1.0, 1)] == [
        ua.int8,
        ua.float64,
        ua.int8,
    ]
    g, options = ua.function(lambda p: p.w * p.eps.gain), Options()
    assert g(Layer(np.ones(()), options)) == 1
    options.gain = 2.0
    assert g(Layer(np.ones(()), options)) == 2


@pytest.mark.parametrize("eps", [0.25, np.float64(0.25)])
def test_files_from_when_that_field_was_a_leaf(eps, tmp_path):
    old, new = OldLayer(np.ones(2), eps), Layer(np.ones(2), eps)
    ua.save_state(old, tmp_path / "state")
    assert ua.load_state(tmp_path / "state", like=Layer(np.zeros(2))).eps == 0.25
    ua.save(ua.function(lambda p: p.w * p.eps).trace(old), tmp_path / "graph")
    assert ua.load(tmp_path / "graph", types=[Layer])(new).tolist() == [0.25, 0.25]


def test_a_registered_class_as_an_argument_and_in_a_closure():
    class Box:
        __slots__ = ("items", "power")

        def __init__(self, items, power):
            self.items, self.power = items, power

    assert len(ua.tree.leaves([Box({}, 1)])) == 1
    ua.tree.register(Box, lambda x: ((x.items,), x.power), lambda power, xs: Box(*xs, power))
    box = Box({"a": ua.asarray(3.0)}, 2)
    slope = ua.grad(lambda box: box.items["a"] ** box.power)
    given, closed = ua.function(slope), ua.function(lambda: slope(box))
    for box.power, expected in ((2, 6), (2, 6), (3, 27)):
        assert given(box).items["a"] == closed().items["a"] == expected
    assert (given.trace_count, ua.tree.paths(box)) == (2, ["0.a"])


def test_is_leaf():
    tree, is_pair = {"a": (1, 2), "b": [None, (3, 4)]}, lambda x: type(x) is tuple
    assert ua.tree.map(sum, tree, is_leaf=is_pair) == {"a": 3, "b": [None, 7]}
    assert ua.tree.paths(tree, is_leaf=is_pair) == ["a", "b.1"]
    assert ua.tree.leaves(tree, is_leaf=lambda x: x is None) == [1, 2, None, 3, 4]


def test_map_gives_none_to_a_function_that_takes_it_and_hides_no_other_error():
    assert ua.tree.map(lambda a, b: b is None, [1, 2], [None, 3]) == [True, False]
    for update in (
        lambda p, g: p - g,
        lambda p, g: p - 2 * g,
        lambda p, g: p - ua.abs(g),
        lambda p, g: p - g.sum(),
    ):
        assert ua.tree.map(update, [ua.ones(())], [None]) == [1]
    with pytest.raises(TypeError):
        ua.tree.map(lambda a, b: a + "", [1], [None])


@pytest.mark.parametrize("static", [False, True])
def test_a_dataclass_that_stores_its_own_method(static, ua_mode):
    @dataclasses.dataclass
    class Scale:
        w: object
        f: object = dataclasses.field(init=False, metadata={"static": static})

        def __post_init__(self):
            self.f = self.times

        def times(self, x):
            return x * self.w

    scale = Scale(ua.asarray(3.0))
    assert ua.tree.map(lambda x: x if callable(x) else 2 * x, scale).f(5) == 30
    assert ua_mode.run(lambda scale: ua.grad(lambda s: s.f(5.0))(scale).w, scale) == 5
