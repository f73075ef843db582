"""Tests `Sequential` against PyTorch's, and the methods of `Module` that have PyTorch's names."""

import collections
import copy

import numpy as np
import pytest
import torch

import unified_api as ua
from unified_api import nn
from unified_api.errors import ArgumentError, ArgumentTypeError


class Digit(nn.Module):
    """Appends its digit to a number, so that a result shows which layers ran, and in what order."""

    def __init__(self, digit):
        self.digit = ua.Variable(float(digit))

    def __call__(self, x):
        return 10 * x + self.digit


class TorchDigit(torch.nn.Module):
    def __init__(self, digit):
        super().__init__()
        self.digit = digit

    def forward(self, x):
        return 10 * x + self.digit


@pytest.mark.parametrize(
    "edit",
    [
        "net.head = Digit(4)",
        "net.head = Digit(4); net.head = Digit(5); net.append(Digit(6))",
        "net.head = Digit(4); net[-1] = Digit(5); net[0] = Digit(6)",
        "net.head = Digit(4); net = net[1:]; net.head = Digit(5)",
        "net.head = Digit(4); del net.head; net.head = 7",
        "net.add_module('head', Digit(4)); net.add_module('1', Digit(5))",
        "net.extend([Digit(4), Digit(5)]).insert(1, Digit(6)).insert(-1, Digit(7))",
        "del net[0]; net.append(Digit(4))",
        "del net[:2]; net.note = 'text'",
        "net = Sequential(OrderedDict(b=Digit(1), a=Digit(2))); net.b = Digit(3)",
    ],
)
def test_edits_mean_what_they_do_in_pytorch(edit, ua_mode):
    def edited(sequential, digit):
        names = {"Sequential": sequential, "Digit": digit, "OrderedDict": collections.OrderedDict}
        names["net"] = sequential(*map(digit, (1, 2, 3)))
        exec(edit, names)
        return names["net"]

    net, theirs = edited(nn.Sequential, Digit), edited(torch.nn.Sequential, TorchDigit)
    assert len(net) == len(theirs) == len(net.parameters())
    for each in (net, copy.deepcopy(net)):
        assert ua_mode.run(lambda net, x: net(x), each, np.float64(0)) == theirs(0)


def test_a_new_layer_reaches_a_trace_and_is_trained(ua_mode):
    net = nn.Sequential(Digit(1))
    run = ua.function(lambda: ua.value_and_grad(lambda net: net(0.0))(net))
    assert run()[0] == 1
    net.head = Digit(2)
    value, gradients = run()
    assert (value, gradients[0].digit, gradients.head.digit) == (12, 10, 1)


def test_a_function_is_a_layer_only_if_it_is_added_as_one():
    net = nn.Sequential(Digit(1))
    with pytest.raises(ArgumentTypeError, match="add_module"):
        net.flip = ua.negative
    net.add_module("flip", ua.negative)
    assert net(0.0) == -1
    net.flip = lambda x: 2 * x
    assert net(0.0) == 2
    with pytest.raises(ArgumentTypeError, match="must be a layer"):
        net.flip = None
    with pytest.raises(ArgumentError, match="cannot be the name"):
        net.add_module("train", Digit(1))


def test_subclasses():
    class Named(nn.Sequential):
        def __init__(self):
            self.first, self.second, self.finish = Digit(1), Digit(2), ua.negative

        def __call__(self, x):
            return self.finish(super().__call__(x))

    class Residual(nn.Sequential):
        def __call__(self, x):
            return self.shortcut(x) + super().__call__(x)

    assert Named()(0.0) == -12
    with pytest.raises(ArgumentTypeError, match="would be its last layer"):
        Residual(Digit(1)).shortcut = Digit(2)


def test_a_module_that_is_assigned_before_the_layers_are_given_is_refused():
    class Residual(nn.Sequential):
        def __init__(self):
            self.shortcut = Digit(2)
            super().__init__(Digit(1))

    with pytest.raises(ArgumentTypeError, match="'shortcut' was assigned before"):
        Residual()


def test_a_forward_that_would_never_run_is_refused():
    masked = type("Masked", (nn.Linear,), {"forward": lambda self, x: 0 * x})
    with pytest.raises(ua.errors.ArgumentTypeError, match="Masked needs a method `__call__`"):
        masked(1, 1, rng=ua.random.Generator(0))(ua.ones(1, ua.float32))
    both = {"forward": lambda self, x: 2 * x, "__call__": lambda self, x: self.forward(x)}
    assert type("Doubled", (nn.Flatten,), both)()(3) == 6


def test_train_takes_only_a_truth_value():
    with pytest.raises(ArgumentTypeError, match="True or False"):
        Digit(1).train("eval")
