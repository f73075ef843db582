"""Tests optimizers' parameter groups, unused variables, saved rates and clipping.

It also tests how an optimizer matches gradients to its variables.
"""

import copy
import gc
import pickle
import weakref
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import unified_api as ua
from tests.released import models
from unified_api import nn, optim
from unified_api.errors import ArgumentError, Error
from unified_api.testing import assert_close

X = np.random.default_rng(0).normal(size=(4, 2))


def linear(seed):
    return nn.Linear(2, 2, rng=ua.random.Generator(seed), dtype=ua.float64)


def stack():
    return nn.Sequential(*map(linear, range(3)))


def loss(net):
    return ua.mean(net(X) ** 2)


def values(tree):
    return ua.tree.map(lambda x: np.array(to_tensor(x)), tree)


def to_tensor(x):
    return x.value if isinstance(x, ua.Variable) else x


# Groups


@pytest.mark.parametrize(
    "gradients",
    [
        lambda a, b: ua.grad(lambda p: p[0] + 2 * p[1])([a, b]),
        lambda a, b: ua.grad(lambda p: p[1] + 2 * p[0])([b, a]),
        lambda a, b: ua.grad(lambda p: p["a"] + 2 * p["b"])({"b": b, "a": a}),
        lambda a, b: ua.grad(lambda b, a: a + 2 * b, (0, 1))(b, a),
        lambda a, b: [1.0, 2.0],
        lambda a, b: [{"params": [1.0]}, {"params": [2.0]}],
    ],
)
def test_each_group_has_its_rate(gradients, ua_mode):
    a, b = ua.Variable(1.0), ua.Variable(1.0)
    optimizer = optim.SGD([{"params": [a], "lr": 0.5}, {"params": [b], "lr": 0.01}])
    ua.function(lambda: optimizer.step(gradients(a, b)))()
    assert_close([a.item(), b.item()], [0.5, 0.98])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("Adam", {"betas": (0.5, 0.6), "amsgrad": True, "eps": 0.1}),
        ("AdamW", {"weight_decay": 0.5, "lr": 0.3}),
    ],
)
def test_groups_are_pytorchs(name, options, ua_mode):
    def groups(a, b, c):
        first = {"params": iter([c]), "name": "last", **options}
        return [first, {"params": []}, {"params": a}], {"params": [b], "lr": 0.02}

    ours = [ua.Variable(row) for row in X[:3]]
    theirs = [torch.tensor(row, requires_grad=True) for row in X[:3]]
    optimizers = []
    for library, variables in ((optim, ours), (torch.optim, theirs)):
        first, later = groups(*variables)
        optimizers.append(getattr(library, name)(first, lr=0.1))
        optimizers[-1].add_param_group(later)
    cost = lambda p: (p[0] ** 2 * p[1] + p[2] ** 4).sum()
    step = ua.function(lambda: optimizers[0].step(ua.grad(cost)(ours)))
    for _ in range(4):
        step()
        optimizers[1].zero_grad()
        cost(theirs).backward()
        optimizers[1].step()
        for group in (*optimizers[0].param_groups, *optimizers[1].param_groups):
            group["lr"] *= 0.5
    assert_close(values(ours), [x.detach().numpy() for x in theirs])
    assert step.trace_count == ua_mode.traced
    for found, expected in zip(*[each.param_groups for each in optimizers], strict=True):
        assert len(found["params"]) == len(expected["params"])
        assert all(found[key] == expected[key] for key in found if key != "params")


def test_a_step_may_read_a_groups_rate_and_traces_once():
    w = ua.Variable(0.0)
    optimizer = optim.SGD([{"params": w, "lr": lambda step: 1 / (1 + step)}])
    step = ua.function(lambda: (optimizer.param_groups[0]["lr"], optimizer.step([1.0]))[0])
    assert [step().item() for _ in range(4)] == [1, 1 / 2, 1 / 3, 1 / 4]
    assert step.trace_count == 1


def test_an_option_of_the_optimizer_is_set_for_all_groups_unless_one_has_its_own():
    a, b = ua.Variable(1.0), ua.Variable(1.0)
    optimizer = optim.SGD([{"params": a, "weight_decay": 0.0}, {"params": b}])
    optimizer.lr, optimizer.dampening = 0.5, 0.25
    assert [(x["lr"], x["dampening"]) for x in optimizer.param_groups] == [(0.5, 0.25)] * 2
    with pytest.raises(ArgumentError, match="param_groups"):
        optimizer.weight_decay = 0.1


def test_a_tree_with_the_key_params_is_no_group():
    tree = [{"params": ua.Variable(1.0), "scale": ua.Variable(1.0)}]
    optim.SGD(tree, 0.5).step([{"params": 1.0, "scale": 2.0}])
    assert values(tree) == [{"params": 0.5, "scale": 0.0}]


V, W = ua.Variable(1.0), ua.Variable(1.0)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ([{"params": [V], "learning_rate": 0.1}], "no option 'learning_rate'"),
        ([{"params": [V], "maximize": True}], "no option 'maximize'"),
        ([{"params": [V], "betas": (0.1, 0.2)}], "no option 'betas'"),
        ([{"params": [V], "lr": -1}], "at least 0"),
        ([{"params": [V], "nesterov": True}], "needs momentum"),
        ([{"params": [V]}, {"params": [W, V]}], "more than one parameter group"),
        ([{"params": [V]}, {"params": {W}}], "a set"),
        ([{"params": [V]}, {"params": [ua.ones(2)]}], "ua.Variable"),
        ([{"params": [V], "lr": 0.1}, W], "holds nothing else"),
        ({"params": [V], "lr": 0.1}, "go in a list"),
    ],
)
def test_mistakes_in_groups_are_named(params, message):
    with pytest.raises(Error, match=message):
        optim.SGD(params)


def test_an_option_that_needs_missing_state_changes_nothing():
    w = ua.Variable(1.0)
    optimizer = optim.Adam(w)
    optimizer.param_groups[0]["amsgrad"] = True
    with pytest.raises(ArgumentError, match="no amsgrad"):
        optimizer.step(1.0)
    assert w.item() == 1 and optimizer.state["value"]["step"].item() == 0


# Saved rates


def quarter(step):
    return 0.25 / (1 + step)


@pytest.mark.parametrize(
    ("saved", "built", "expected"),
    [(quarter, 0.5, 0.5), (0.5, quarter, 0.125), (0.5, 2.0, 0.5), (0.0, 2.0, 0.0)],
)
@pytest.mark.parametrize("in_group", [False, True])
def test_a_saved_number_is_restored_and_a_schedule_is_not(
    saved, built, expected, in_group, ua_mode, tmp_path
):
    def start(lr):
        v, w = ua.Variable(0.0), ua.Variable(0.0)
        groups = [{"params": v, "lr": 1.0}, {"params": w}]
        optimizer = optim.SGD(groups if in_group else [v, w], lr)
        return w, optimizer, ua.function(lambda: optimizer.step([0.0, -1.0]))

    _, optimizer, step = start(saved)
    step()
    ua.save_state(optimizer, path := tmp_path / "optimizer")
    w, optimizer, step = start(built)
    ua.load_state(path, like=optimizer)
    step()
    assert w.item() == expected


def test_a_schedule_that_replaced_a_number_saves_no_rate(tmp_path):
    optimizer, other = optim.SGD(V, 9.0), optim.SGD(V, 1.0)
    optimizer.lr, other.lr = quarter, 0.5
    ua.save_state(optimizer, path := tmp_path / "optimizer")
    assert ua.load_state(path, like=other).lr == other.lr == 0.5


def test_a_released_checkpoint_under_a_schedule_has_no_rate_either(tmp_path):
    with zipfile.ZipFile(Path(models.__file__).with_name("0.2.0") / "training.zip") as archive:
        path = archive.extract("adamw by a schedule/checkpoint.safetensors", tmp_path)
    net = models.Text(ua.random.Generator(0))
    ua.load_state(path, like={"net": net, "optimizer": (optimizer := optim.AdamW(net, 0.5))})
    assert optimizer.steps > 0 and optimizer.lr == 0.5


def test_a_checkpoint_with_a_single_rate_gives_it_to_every_group(tmp_path):
    # These are the keys that release 0.2.0 writes for such an optimizer.
    moments = {"params": {"step": np.array(3), "momentum_buffer": np.array(2.0)}}
    saved = {"steps": np.array(3), "_rate": np.array(0.25), "state": [moments, moments]}
    ua.save_state({"optimizer": saved}, path := tmp_path / "optimizer")
    v, w = ua.Variable(0.0), ua.Variable(0.0)
    optimizer = optim.SGD([{"params": v}, {"params": w, "lr": 9.0}], momentum=0.5)
    ua.load_state(path, like={"optimizer": optimizer})
    optimizer.step([1.0, 3.0])
    assert (v.item(), w.item()) == (-0.5, -1.0)


# Idle variables


class TwoHeads(nn.Module):
    def __init__(self):
        self.body, self.first, self.second = map(linear, range(3))

    def __call__(self, x, use_second=False):
        return (self.second if use_second else self.first)(self.body(x))


def by_tape(net):
    with ua.GradientTape() as tape:
        value = loss(net)
    return tape.gradient(value, net)


def summed_in_a_scan(net):
    add = lambda total, _: (ua.tree.map(ua.add, total, ua.grad(loss)(net)), None)
    return ua.scan(add, ua.tree.map(ua.zeros_like, net), np.zeros(2))[0]


GRADIENTS = {
    "grad": ua.grad(loss),
    "tape": by_tape,
    "vjp": lambda net: ua.vjp(loss, net)[1](1.0)[0],
    "a compiled loss": ua.grad(ua.function(loss)),
    "remat": ua.grad(ua.remat(loss)),
    "clipped": lambda net: ua.tree.map(lambda g: ua.clip(g, -1, 1), ua.grad(loss)(net)),
    "by name": lambda net: {k: 2 * g for k, g in ua.grad(loss)(net).parameters().items()},
    "scan": summed_in_a_scan,
}


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("way", GRADIENTS)
def test_a_head_that_the_loss_does_not_use_stays(way, is_split, ua_mode):
    net = TwoHeads()
    optimizer, before = optim.AdamW(net, 0.1, weight_decay=0.5), values(net.parameters())
    gradient, update = ua.function(GRADIENTS[way]), ua.function(optimizer.step)
    step = lambda: update(gradient(net))
    step = step if is_split else ua.function(step)
    for _ in range(3):
        step()
    for name, x in values(net.parameters()).items():
        is_idle = name.startswith("second")
        assert np.array_equal(x, before[name]) == is_idle
        assert optimizer.state[name]["step"].item() == (0 if is_idle else 3)


def test_the_gradient_of_an_idle_variable_is_still_zeros(ua_mode):
    used, idle = ua.Variable(3.0), ua.Variable([1.0, 2.0])
    f = lambda p: p[0] ** 2
    assert_close(ua_mode.run(ua.grad(f), [used, idle]), [6.0, np.zeros(2)])
    assert_close(ua_mode.run(ua.hessian(f), [used, idle])[1][1], np.zeros((2, 2)))
    zeros = ua.grad(f)([used, idle])[1]
    assert_close(ua_mode.run(ua.grad(lambda g: ua.sum(ua.exp(g))), zeros), np.ones(2))
    assert_close(ua_mode.run(ua.vmap(lambda x: (x, zeros)), X)[1], np.zeros((4, 2)))


@pytest.mark.parametrize("choose", ["in Python", "by cond"])
@pytest.mark.parametrize("style", ["whole", "gradient", "both"])
def test_heads_that_take_turns_are_trained_as_in_pytorch(style, choose, ua_mode):
    def cost(p, task, weight):
        branches = [lambda x=x: weight * (x**2).sum() for x in p]
        if choose == "by cond" and not torch.is_tensor(p[0]):
            return ua.cond(task == 0, *branches)
        return branches[task]()

    ours = [ua.Variable(row) for row in X[:2]]
    theirs = [torch.tensor(row, requires_grad=True) for row in X[:2]]
    optimizer, reference = optim.AdamW(ours, 0.1), torch.optim.AdamW(theirs, 0.1)
    gradient = lambda *args: [g / 2 for g in ua.grad(cost)(ours, *args)]
    gradient = gradient if style == "whole" else ua.function(gradient)
    update = ua.function(optimizer.step) if style == "both" else optimizer.step
    step = lambda *args: update(gradient(*args))
    step = ua.function(step) if style == "whole" else step
    # A gradient that is truly zero counts as a step, but a graph does not return its branches.
    zero = 0.5 if choose == "by cond" and style != "whole" else 0.0
    for task, weight in [(0, 1.0), (1, 1.0), (0, zero), (0, 1.0), (1, zero), (1, 1.0)]:
        step(np.int64(task) if choose == "by cond" else task, np.float64(weight))
        reference.zero_grad()
        (cost(theirs, task, weight) / 2).backward()
        reference.step()
        assert_close(values(ours), [x.detach().numpy() for x in theirs])


def cost_of_task(p, task, x):
    return (p[task] ** 2 * x).sum()


def mean_by_vmap(p, task):
    per_example = ua.vmap(lambda x: ua.grad(cost_of_task)(p, task, x))(X)
    return ua.tree.map(lambda g: g.mean(0), per_example)


def mean_by_carry(p, task):
    def add(total, x):
        return ua.tree.map(lambda a, g: a + g / 4, total, ua.grad(cost_of_task)(p, task, x)), None

    return ua.scan(add, ua.tree.map(ua.zeros_like, p), X)[0]


def mean_of_stacked(p, task):
    _, stacked = ua.scan(lambda _, x: (None, ua.grad(cost_of_task)(p, task, x)), None, X)
    return ua.tree.map(lambda g: ua.mean(g, 0), stacked)


def mean_by_other_ops(p, task):
    per_example = [ua.grad(cost_of_task)(p, task, x) for x in X]
    return [ua.stack(column).mean(0) for column in zip(*per_example)]


def check_turns_beside_pytorch(make_step):
    ours = [ua.Variable(row) for row in X[:2]]
    theirs = [torch.tensor(row, requires_grad=True) for row in X[:2]]
    step, reference = make_step(ours, optim.AdamW(ours, 0.1)), torch.optim.AdamW(theirs, 0.1)
    for task in (0, 1, 1, 0, 0, 1):
        step(task)
        reference.zero_grad()
        cost_of_task(theirs, task, torch.tensor(X.mean(0))).backward()
        reference.step()
        assert_close(values(ours), [x.detach().numpy() for x in theirs])


@pytest.mark.parametrize("mean", [mean_by_vmap, mean_by_carry, mean_of_stacked, mean_by_other_ops])
@pytest.mark.parametrize("compiled", ["whole", "gradient"])
def test_a_head_stays_on_its_idle_steps_however_gradients_are_averaged(mean, compiled, ua_mode):
    def make_step(p, optimizer):
        if compiled == "whole":
            return ua.function(lambda task: optimizer.step(mean(p, task)))
        return lambda task: optimizer.step(gradient(p, task))

    gradient = ua.function(mean)
    check_turns_beside_pytorch(make_step)


@pytest.mark.parametrize("mean", [mean_by_vmap, mean_by_carry, mean_of_stacked])
def test_the_mark_reaches_an_update_that_is_compiled_apart(mean, ua_mode):
    def make_step(p, optimizer):
        gradient, update = ua.function(mean), ua.function(optimizer.step)
        return lambda task: update(gradient(p, task))

    check_turns_beside_pytorch(make_step)


def test_a_head_stays_on_its_idle_steps_if_gradients_pass_through_numpy(ua_mode):
    def make_step(p, optimizer):
        return lambda task: optimizer.step([np.array(g) for g in gradient(p, task, X.mean(0))])

    gradient = ua.function(ua.grad(cost_of_task))
    check_turns_beside_pytorch(make_step)


def test_true_zeros_that_pass_through_numpy_count_as_a_step():
    p = [ua.Variable(1.0), ua.Variable(1.0)]
    optimizer = optim.AdamW(p, 0.5, weight_decay=1.0)
    for task in (0, 1):
        optimizer.step([np.array(g) for g in ua.grad(cost_of_task)(p, task, 0.0)])
    assert values(p) == [0.5, 0.5]


def test_what_is_added_to_an_idle_gradient_is_applied(ua_mode):
    p = [ua.Variable(1.0), ua.Variable(1.0)]
    optimizer = optim.SGD(p, 0.5)
    gradients = lambda: ua.tree.map(lambda g, x: g + x, ua.grad(lambda p: p[0])(p), p)
    ua.function(lambda: optimizer.step(gradients()))()
    assert values(p) == [0.0, 0.5]


def test_a_variable_that_where_leaves_out_still_decays(ua_mode):
    w = ua.Variable(1.0)
    optimizer = optim.AdamW(w, 0.5, weight_decay=1.0)
    ua.function(lambda x: optimizer.step(ua.grad(lambda w: ua.where(x > 0, w, x))(w)))(X[0, 1])
    assert w.item() == 0.5


# Whose gradient is whose

PARTS = {
    "a slice": (lambda net: net[1:], (1, 2)),
    "a slice's parameters": (lambda net: net[1:].parameters(), (1, 2)),
    "a list": (lambda net: [net[2], net[0]], (0, 2)),
    "a layer": (lambda net: net[1], (1,)),
    "a generator": (lambda net: (x for x in net[2].parameters().values()), (2,)),
    "groups": (lambda net: [{"params": net[2]}, {"params": net[1].parameters()}], (1, 2)),
}


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("part", PARTS)
def test_a_part_of_a_model_gets_its_own_gradients(part, is_split, ua_mode):
    pick, trained = PARTS[part]
    net = stack()
    optimizer, before = optim.SGD(pick(net), 1.0), values(net)
    slopes = ua.grad(loss)(before)
    gradient = ua.function(lambda: ua.tree.map(lambda g: g / 2, ua.grad(loss)(net)))
    step = lambda: ua.function(optimizer.step)(gradient())
    (step if is_split else ua.function(lambda: optimizer.step(gradient())))()
    for index, layer in enumerate(net):
        moved = before[index].weight - slopes[index].weight / 2 * (index in trained)
        assert_close(layer.weight.value, moved)


def test_gradients_of_a_copy_are_matched_by_path_unless_positions_are_left_over():
    net = stack()
    net[0].freeze()
    gradients = ua.grad(loss)(values(net))
    expected = net[2].bias - gradients[2].bias
    optim.SGD(net.parameters(), 1.0).step(gradients)
    assert_close(net[2].bias.value, expected)
    with pytest.raises(ArgumentError, match="too many"):
        optim.SGD(net[1:]).step(gradients)


def test_two_orders_are_told_apart_or_refused():
    a, b = ua.Variable(0.0), ua.Variable(0.0)
    optimizer = optim.SGD([b, a], 1.0)
    of_a, of_b = ua.grad(lambda p: p[0] + 2 * p[1])([a, b])
    optimizer.step([of_a, of_b])
    optimizer.step([of_b, of_a])
    assert values([a, b]) == [-2, -4]
    with pytest.raises(ArgumentError, match="more than one order"):
        optimizer.step([of_a * 1, of_b * 1])


def swap(net):
    net[0], net[1] = net[1], net[0]


CHANGES = {
    "replaced": lambda net: net.__setitem__(2, linear(9)),
    "a new weight": lambda net: setattr(net[2], "bias", ua.Variable(X[0])),
    "added": lambda net: net.append(linear(9)),
    "swapped": swap,
}


@pytest.mark.parametrize("style", ["closure", "arguments", "split"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_model_that_has_changed_is_refused(change, style, ua_mode):
    net = stack()
    optimizer = optim.SGD(net)
    whole = ua.function(lambda net, optimizer: optimizer.step(ua.grad(loss)(net)))
    update = ua.function(optimizer.step)
    step = {
        "closure": ua.function(lambda: whole(net, optimizer)),
        "arguments": lambda: whole(net, optimizer),
        "split": lambda: update(ua.grad(loss)(net)),
    }[style]
    step()
    CHANGES[change](net)
    with pytest.raises(ArgumentError, match="since the optimizer was made"):
        step()


@pytest.mark.parametrize("pick", [nn.Module.parameters, lambda net: net[1:], lambda net: net[2]])
@pytest.mark.parametrize("has_stepped", [False, True])
def test_a_replaced_layer_is_found_from_the_gradients(pick, has_stepped, ua_mode):
    net = stack()
    optimizer = optim.SGD(pick(net))
    step = ua.function(lambda: optimizer.step(ua.grad(loss)(net)))
    if has_stepped:
        step()
    net[2] = linear(9)
    with pytest.raises(ArgumentError, match="make a new optimizer"):
        step()


class Blocks(nn.Module):
    def __init__(self):
        self.blocks = [linear(0), linear(1)]

    def __call__(self, x):
        return self.blocks[1](self.blocks[0](x))


LOOSE = {
    "parameters": lambda net: net.parameters(),
    "a list of variables": ua.tree.leaves,
    "a list of layers": lambda net: list(net.blocks),
    "one layer": lambda net: net.blocks[1],
    "one layer's variables": lambda net: [net.blocks[1].weight, net.blocks[1].bias],
}


@pytest.mark.parametrize("pick", LOOSE.values(), ids=LOOSE)
@pytest.mark.parametrize("picks_again", [False, True])
def test_a_replaced_layer_is_found_though_no_call_is_given_the_model(pick, picks_again, ua_mode):
    net = Blocks()
    optimizer = optim.SGD(params := pick(net))

    @ua.function
    def step():
        optimizer.step(ua.grad(lambda _: loss(net))(pick(net) if picks_again else params))

    step()
    net.blocks[1] = linear(9)
    with pytest.raises(ArgumentError, match="make a new optimizer"):
        step()


def test_another_model_may_replace_a_layer_that_it_shared():
    net = stack()
    other, optimizer = nn.Sequential(net[0]), optim.SGD(net.parameters(), 1.0)
    other[0] = linear(9)
    expected = net[0].bias - 1
    optimizer.step(ua.tree.map(ua.ones_like, net.parameters()))
    assert_close(net[0].bias.value, expected)


def test_a_module_around_the_model_causes_no_new_trace_and_is_not_kept_alive():
    net, trainer = stack(), nn.Module()
    trainer.net, trainer.unused = net, linear(9)
    optimizer = optim.SGD(net.parameters())
    step = ua.function(lambda: optimizer.step(ua.grad(loss)(net)))
    for trainer.epoch in range(3):
        step()
    assert step.trace_count == 1
    unused = weakref.ref(trainer.unused.weight)
    del trainer
    gc.collect()
    assert unused() is None


def test_a_new_layer_may_be_frozen_or_have_an_optimizer_of_its_own():
    net = stack()
    optimizer = optim.SGD(net)
    net.append(linear(8).freeze())
    net[0] = linear(9)
    other = optim.SGD(net[0], 1.0)
    gradients = ua.grad(loss)(net)
    expected = net[0].bias - gradients[0].bias, net[1].bias - 1e-3 * gradients[1].bias
    optimizer.step(gradients)
    other.step(gradients)
    assert_close((net[0].bias.value, net[1].bias.value), expected)


def test_a_head_may_be_replaced_and_added_again_and_again():
    net = stack()
    optimizer, heads = optim.AdamW(net), [net[2]]
    for seed in (8, 9):
        net[2] = linear(seed)
        heads.append(net[2])
        optimizer.add_param_group({"params": net[2]})
        before = values(heads)
        optimizer.step(ua.grad(loss)(net))
        assert_close(values(heads)[:-1], before[:-1])
        assert not np.array_equal(heads[-1].bias, before[-1].bias)


def test_models_that_share_a_layer_keep_their_own_gradients():
    body = linear(0)
    nets = [nn.Sequential(body, linear(seed)) for seed in (1, 2)]
    optimizers = [optim.SGD(net.parameters(), 1.0) for net in nets]
    gradients = [ua.function(ua.grad(loss))(net) for net in nets]
    for net, optimizer, gradient in zip(nets, optimizers, gradients):
        expected = net[1].bias - gradient[1].bias
        optimizer.step(gradient)
        assert_close(net[1].bias.value, expected)


def test_weights_may_be_tied_later_and_a_new_optimizer_takes_any_change():
    def check(optimizer):
        gradients = ua.tree.map(lambda g: g / 2, ua.grad(loss)(net))
        expected = ua.tree.map(ua.subtract, net, gradients)
        optimizer.step(gradients)
        assert_close(values(net), values(expected))

    net = stack()
    check(optimizer := optim.SGD(net, 1.0))
    net[0].weight = net[2].weight
    check(optimizer)
    swap(net)
    check(optim.SGD(net, 1.0))


def test_a_weight_that_became_a_tensor_is_refused():
    net = stack()
    optimizer = optim.SGD(net)
    net[0].weight = net[0].weight * 0.5
    with pytest.raises(ArgumentError, match="`assign`"):
        optimizer.step(ua.grad(loss)(net))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_an_optimizer_leaves_out_the_model(clone):
    net = stack().append(lambda x: x)
    twin = clone(optim.Adam([{"params": net[0]}, {"params": net[1:], "lr": 0.5}]))
    assert [group["lr"] for group in twin.param_groups] == [1e-3, 0.5]


def test_taking_gradients_keeps_no_variable_alive():
    kept, net = ua.Variable(1.0), stack()
    gradients = ua.grad(lambda p: p[0] * loss(p[1]))((kept, net))
    references = [weakref.ref(x) for x in ua.tree.leaves((net, gradients))]
    del net, gradients
    gc.collect()
    assert not any(x() is not None for x in references)


# Clipping, and devices


@pytest.mark.parametrize(
    ("dtype", "size", "bound"),
    [
        (ua.float32, 1e19, 1.0),
        (ua.float32, 8e37, 1e-10),
        (ua.float32, 1e-25, 1e-26),
        (ua.float32, 1e-8, 1e-8),
        (ua.float32, 1e-30, 1e-7),
        (ua.float32, 1e30, np.inf),
        (ua.float32, 0.0, 0.0),
        (ua.float64, 1e300, 1.0),
        (ua.float64, 1e-200, 1e-201),
        (ua.float16, 2.0**13, 1.25),
        (ua.bfloat16, 2.0**100, 1.25),
    ],
)
def test_clipping_at_any_magnitude(dtype, size, bound, ua_mode):
    p = [ua.Variable(np.zeros(count), dtype) for count in (1, 1, 0)]
    optimizer = optim.SGD(p, 1.0, max_grad_norm=bound)
    ua.function(optimizer.step)([np.asarray(np.array(g) * -size, dtype) for g in ([3], [4], [])])
    expected = np.array([0.6, 0.8]) * min(bound, 5 * size)
    np.testing.assert_allclose(np.concatenate(values(p)).astype(float), expected, rtol=1e-6)


def test_clipping_gradients_of_two_dtypes(ua_mode):
    p = [ua.Variable(0.0, ua.float32), ua.Variable(0.0, ua.float64)]
    ua.function(optim.SGD(p, 1.0, max_grad_norm=1.0).step)([np.float32(-1e38), np.float64(-1e50)])
    np.testing.assert_allclose(values(p), [1e-12, 1.0], rtol=1e-6)


def test_adam_takes_a_gradient_whose_square_overflows():
    w = ua.Variable(0.0, ua.float32)
    optim.Adam(w, 0.5).step(np.float32(3e19))
    assert_close(w.value, np.float32(-0.5))


class WithoutFloat64(ua.Backend):
    """NumPy, as a device that refuses what an Apple GPU would."""

    name, device = "narrow", "mps:0"
    numpy = ua.ImmediateContext("numpy").backend
    array_types = numpy.array_types

    def kernel(self, op, specs, attrs):
        assert ua.float64 not in [x.dtype for x in (*specs, *op.output_specs(specs, attrs))]
        return self.numpy.kernel(op, specs, attrs)

    def compile(self, program):
        assert ua.float64 not in [spec.dtype for spec in program.specs]
        return self.numpy.compile(program)


@pytest.mark.parametrize("wrap", [ua.function, lambda f: f])
@pytest.mark.parametrize("lr", [0.1, quarter, optim.warmup(optim.cosine(0.1, 5), 2)])
def test_a_device_needs_no_float64(lr, wrap):
    def train():
        w = ua.Variable(np.zeros(2, np.float32))
        optimizer = optim.AdamW(w, lr, max_grad_norm=1.0)
        step = wrap(optimizer.step)
        for gradient in X.astype(np.float32):
            step(gradient)
        return np.asarray(w)

    with ua.ImmediateContext(WithoutFloat64()):
        found = train()
    np.testing.assert_allclose(found, train(), rtol=2e-6)


def test_a_wrapper_may_let_go_of_a_model_that_has_an_idle_layer():
    rng = ua.random.Generator(0)
    net = ua.nn.Sequential(*(ua.nn.Linear(1, 1, rng=rng) for _ in range(2)))
    evaluator = ua.nn.Sequential(net)
    optimizer = ua.optim.SGD(net, lr=1.0)
    evaluator[0] = copy.deepcopy(net)
    before = net[0].bias.value
    optimizer.step(ua.grad(lambda net: net[0].bias.sum())(net))
    assert_close(net[0].bias.value, before - 1)


def test_a_new_optimizer_runs_no_code_of_an_unrelated_modules_containers():
    class LazyRows(list):
        def __iter__(self):
            raise OSError("the file is closed")

    unrelated = ua.nn.Module()
    unrelated.rows = LazyRows()
    weight = ua.Variable(3.0)
    ua.optim.SGD([weight], lr=1.0).step([ua.asarray(1.0)])
    assert weight.value == 2
