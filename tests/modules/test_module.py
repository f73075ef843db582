"""Tests modules under every transform, and which changes to a module reach a traced step."""

import copy
import dataclasses
import pickle
from unittest import mock

import numpy as np
import pytest

import unified_api as ua
from unified_api.testing import assert_close

X = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)


class Settings:
    gain = 1.0


class Net(ua.nn.Module):
    def __init__(self, seed=0):
        rng = ua.random.Generator(seed)
        self.layers = [ua.nn.Linear(3, 3, rng=rng), ua.tanh, ua.nn.BatchNorm1d(3)]
        self.extra = {"drop": ua.nn.Dropout(0.25, rng=rng), "shift": 0.5}
        self.head = ua.nn.Linear(3, 3, rng=rng)
        self.head.weight = self.layers[0].weight
        self.settings, self.eps = Settings(), 0.1

    def __call__(self, x):
        for layer in self.layers:
            x = layer(x)
        return (
            self.head(self.extra["drop"](x)) * self.settings.gain + self.extra["shift"] + self.eps
        )


def loss(net, x=X):
    return ua.mean(net(x) ** 2)


def values(net):
    return {name: np.asarray(x) for name, x in net.variables().items()}


def test_parameters_are_the_trainable_ones_and_shared_ones_come_once():
    net = Net()
    names = ["layers.0.weight", "layers.0.bias", "layers.2.weight", "layers.2.bias", "head.bias"]
    assert [*net.parameters()] == names
    net.layers[2].freeze()
    assert [*net.parameters()] == [*names[:2], names[4]]
    assert [*net.unfreeze().parameters()] == names and "layers.2.running_var" in net.variables()


def test_the_repr_counts_parameters():
    net = Net().eval()
    net.head.freeze()
    first, *rest = repr(net).splitlines()
    assert first.startswith("Net(training=False, ") and first.endswith("# 21 parameters, 12 frozen")
    assert [line.split(":")[0] for line in rest] == [
        "  layers.0",
        "  layers.2",
        "  extra.drop",
        "  head",
    ]


def test_gradients_have_the_modules_form_and_none_for_what_is_not_trained():
    net = Net().eval()
    net.head.bias.trainable = False
    gradients = ua.grad(loss)(net)
    assert (gradients.eps, gradients.layers[1], gradients.extra["shift"]) == (0.1, ua.tanh, 0.5)
    assert gradients.head.bias is gradients.layers[2].running_mean is None
    assert_close(gradients.head.weight, gradients.layers[0].weight)
    assert gradients.parameters().keys() == {*net.parameters(), "head.weight"}
    moved = ua.tree.map(lambda p, g: p - 0.1 * g, net, gradients)
    assert moved.head.bias is net.head.bias and loss(moved) < loss(net)
    assert ua.tree.leaves(ua.tree.map(lambda x: 1, net)) == [1] * len(ua.tree.leaves(net))
    with pytest.raises(ValueError, match="no variable of argument 0 is trainable"):
        ua.grad(loss)(net.freeze())


def test_the_checker_takes_a_module_and_leaves_it_as_it_was():
    net = Net()
    net.head.bias.trainable = False
    before = values(net)
    ua.check_gradients(loss, net, X)
    np.testing.assert_equal(values(net), before)


def test_vmap_and_remat(ua_mode):
    net = Net().eval()
    each = ua_mode.run(ua.vmap(ua.grad(loss), (None, 0)), net, X[:, None])
    assert_close(ua.tree.map(lambda g: g.mean(0), each), ua_mode.run(ua.grad(loss), net))
    again = ua_mode.run(ua.grad(lambda net: loss(ua.remat(net))), net)
    assert_close(again, ua_mode.run(ua.grad(loss), net))
    layers = [ua.nn.Linear(3, 2, rng=ua.random.Generator(seed)) for seed in range(4)]
    ensemble = ua.tree.map(lambda *xs: ua.stack(xs), *layers)
    assert_close(ua_mode.run(ua.vmap(lambda f: f(X)), ensemble), ua.stack([f(X) for f in layers]))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_keeps_ties_freezing_and_its_optimizer(clone):
    net = Net()
    net.head.bias.trainable = False
    optimizer = ua.optim.Adam(net, ua.optim.warmup(ua.optim.cosine(0.1, 9), 2))
    twin, twins = clone((net, optimizer))
    assert twin.head.weight is twin.layers[0].weight is not net.head.weight
    assert [*twin.parameters()] == [*net.parameters()]
    for each, its in ((net, optimizer), (twin, twins)):
        its.step(ua.grad(loss)(each))
    np.testing.assert_equal(values(twin), values(net))


CHANGES = {
    "eval": lambda net, optimizer: net.eval(),
    "eval of a part": lambda net, optimizer: net.layers[2].eval(),
    "freeze": lambda net, optimizer: net.layers[2].freeze(),
    "one variable": lambda net, optimizer: setattr(net.head.bias, "trainable", False),
    "lr": lambda net, optimizer: setattr(optimizer, "lr", 0.3),
    "a schedule": lambda net, optimizer: setattr(optimizer, "lr", lambda step: 0.1 / (1 + step)),
    "decay": lambda net, optimizer: setattr(optimizer, "weight_decay", 0.9),
    "p": lambda net, optimizer: setattr(net.extra["drop"], "p", 0.5),
    "eps": lambda net, optimizer: setattr(net.layers[2], "eps", 0.5),
    "a function": lambda net, optimizer: net.layers.__setitem__(1, ua.sin),
    "a plain object": lambda net, optimizer: setattr(net.settings, "gain", 3.0),
}


@pytest.mark.parametrize("closes_over", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_reaches_a_traced_step(change, closes_over):
    def train(wrap):
        net = Net()
        optimizer = ua.optim.AdamW(net, 0.05)
        if closes_over:
            step = wrap(lambda *_: optimizer.step(ua.grad(loss)(net)))
        else:
            step = wrap(lambda net, optimizer: optimizer.step(ua.grad(loss)(net)))
        for index in range(6):
            if index == 2:
                CHANGES[change](net, optimizer)
            if index == 4:
                net.train().unfreeze()
            step(*[] if closes_over else [net, optimizer])
        return values(net), step

    (found, step), (expected, _) = train(ua.function), train(lambda f: f)
    assert_close(found, expected)
    assert step.trace_count == 1 if change == "lr" else 2 <= step.trace_count <= 3


@pytest.mark.parametrize("dtype", [ua.float32, ua.bfloat16])
def test_training_resumes_bit_for_bit_with_no_new_trace(dtype, ua_mode, tmp_path):
    rng = ua.random.Generator(0)
    parts = ua.nn.Linear(3, 4, rng=rng, dtype=dtype), ua.nn.BatchNorm1d(4, dtype=dtype)
    net = ua.nn.Sequential(*parts, ua.nn.Dropout(rng=rng))
    optimizer = ua.optim.AdamW(net, ua.optim.cosine(0.1, 5), max_grad_norm=1.0)
    step = ua.function(lambda x: optimizer.step(ua.grad(loss)(net, x)))
    run = lambda: [[step(X.astype(float)) for _ in range(2)], values(net)][1]
    run()
    ua.save_state((net, optimizer), path := tmp_path / "state")
    expected = run()
    ua.load_state(path, like=(net, optimizer))
    np.testing.assert_equal(run(), expected)
    assert step.trace_count == ua_mode.traced and {x.dtype for x in net.parameters().values()} == {
        dtype
    }


def test_a_tied_weight_is_updated_and_clipped_once():
    w = ua.Variable([3.0, 4.0])
    tree = {"a": w, "b": w}
    gradients = ua.grad(lambda t: t["a"] @ t["b"])(tree)
    ua.optim.SGD(tree, 1.0, max_grad_norm=5.0).step(gradients)
    assert_close(w.value, np.zeros(2), atol=1e-5)


@pytest.mark.parametrize("warms_up", [False, True])
@pytest.mark.parametrize(
    "schedule",
    [lambda step: {1: 0.5, 2: 0.5}.get(step, 1), lambda step: 0.5 if step // 2 in {1} else 1],
)
def test_a_schedule_may_look_its_step_up(schedule, warms_up, ua_mode):
    w = ua.Variable(0.0)
    optimizer = ua.optim.SGD(w, ua.optim.warmup(schedule, 0) if warms_up else schedule)
    step = ua.function(lambda: optimizer.step(-1.0))
    for _ in range(5):
        step()
    assert w.item() == 4


def test_modules_as_dataclasses_and_with_slots():
    @dataclasses.dataclass(frozen=True, slots=True)
    class Scale(ua.nn.Module):
        weight: ua.Variable
        power: float = 2.0

    gradients = ua.function(ua.grad(lambda m: m.weight**m.power))(Scale(ua.Variable(3.0)).eval())
    assert (gradients.weight.item(), gradients.power, gradients.training) == (6, 2, False)


def test_a_mixin_gets_the_arguments_of_its_new():
    class Named:
        def __new__(cls, name):
            made = super().__new__(cls)
            made.name = name
            return made

    class Block(ua.nn.Module, Named):
        pass

    assert Block("first").name == "first"


def test_training_may_be_patched():
    net = Net()
    with mock.patch.object(net, "training", False):
        assert not net.training
    assert net.training


def test_layers_take_a_batch_of_unknown_size():
    rng, nn = ua.random.Generator(0), ua.nn
    attend, recur = (
        nn.MultiheadAttention(4, 2, batch_first=True, rng=rng),
        nn.GRU(4, 4, batch_first=True, rng=rng),
    )
    images = (
        nn.Conv2d(2, 4, 3, rng=rng),
        nn.BatchNorm2d(4),
        nn.GroupNorm(2, 4),
        nn.MaxPool2d(2),
        nn.ConvTranspose2d(4, 2, 2, 2, rng=rng),
    )
    net = nn.Sequential(
        *images,
        nn.Flatten(1, 2),
        lambda x: recur(attend(x, x, x)[0])[0],
        nn.Flatten(),
        nn.Linear(32, 2, rng=rng),
    )
    graph = ua.function(lambda x: net(x)).trace(ua.TensorSpec((None, 2, 6, 6), ua.float32))
    x = rng.normal((5, 2, 6, 6), ua.float32)
    assert_close(graph(x), net(x))


@pytest.mark.parametrize("unknown", [(3, 5), (3,), (5,), (4,), (3, 4, 5)])
def test_attention_takes_masks_of_unknown_size(unknown):
    rng = ua.random.Generator(0)
    attend = ua.nn.MultiheadAttention(6, 2, rng=rng)
    memory = rng.normal((4, 3, 6))
    run = lambda x, padding, bias: attend(
        x, memory, memory, padding, attn_mask=bias, is_causal="first"
    )
    inputs = rng.normal((5, 3, 6)), rng.bernoulli(0.3, (3, 4)), rng.normal((5, 4))
    specs = [ua.TensorSpec([None if n in unknown else n for n in x.shape], x.dtype) for x in inputs]
    assert_close(ua.function(run).trace(*specs)(*inputs), run(*inputs))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1, "nesterov": False}),
        ("Adam", {"betas": (0.5, 0.6), "eps": 1e-3, "weight_decay": 0.1, "max_grad_norm": 1.0}),
    ],
)
def test_options_may_be_numpy_scalars(name, options):
    def train(given):
        rng, nn = ua.random.Generator(0), ua.nn
        net = nn.Sequential(
            nn.GRU(3, 2, bias=given(True), bidirectional=given(True), rng=rng),
            lambda pair: pair[0],
            nn.Dropout(given(0.25), rng=rng),
            nn.BatchNorm1d(4, given(0.01), given(0.5), track_running_stats=given(True)),
            nn.LayerNorm(4, given(0.01)),
            nn.RMSNorm(4, given(0.01)),
            nn.AvgPool1d(2, ceil_mode=given(True), count_include_pad=given(True)),
            nn.Flatten(given(0)),
        )
        optimizer = getattr(ua.optim, name)(net, given(0.1), **ua.tree.map(given, options))
        ua.function(lambda net, optimizer: optimizer.step(ua.grad(loss)(net)))(net, optimizer)
        return values(net), ua.tree.paths((net, optimizer))

    np.testing.assert_equal(train(lambda x: np.asarray(x)[()]), train(lambda x: x))


RNG = ua.random.Generator(0)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: ua.nn.Linear(3, 2, rng=0), "ua.random.Generator"),
        (lambda: ua.nn.Linear(4, 2, rng=RNG)(X), r"Linear: .* \(\.\.\., 4\), got \(6, 3\)"),
        (lambda: ua.nn.Conv2d(3, 2, 3, rng=RNG)(np.ones((1, 8, 8, 3))), "3, height, width"),
        (lambda: ua.nn.Conv2d(3, 2, 3, groups=2, rng=RNG), "2 groups"),
        (lambda: ua.nn.Embedding(3, 2, rng=RNG)(np.array([-1])), "Embedding"),
        (lambda: ua.nn.BatchNorm1d(3)(X[:1]), r"eval\(\)"),
        (lambda: ua.nn.LayerNorm(1)(X), r"\(\.\.\., 1\)"),
        (lambda: ua.nn.GRU(3, 2, rng=RNG)(X, np.ones(2)), r"state must have shape \(1, 2\)"),
        (lambda: ua.nn.Sequential([ua.tanh]), "argument 0"),
        (lambda: ua.optim.SGD({"w": ua.ones(2)}), "ua.Variable"),
        (lambda: ua.optim.SGD(Net(), -1), "lr"),
        (lambda: ua.optim.SGD(Net(), np.float32(-1)), "lr must be at least 0"),
        (lambda: ua.optim.SGD(Net(), "1e-3"), "lr must be a number"),
        (lambda: ua.optim.Adam(Net(), 0.1, 0.9), "betas are two numbers"),
        (lambda: ua.nn.LayerNorm(3, "1e-5"), "eps must be a number"),
        (lambda: ua.nn.Embedding(3, 2, 0.5, rng=RNG), "padding_idx must be an integer"),
        (lambda: ua.optim.SGD(Net()).step([ua.ones(2)]), "no gradient for 'layers.0.weight'"),
        (lambda: ua.optim.SGD(ua.Variable(X)).step(X[0]), "its gradient"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ua.errors.Error, match=message):
        mistake()


@pytest.mark.parametrize("closes_over", [False, True])
def test_freezing_one_of_many_plain_variables_reaches_a_trace(closes_over):
    variables = [ua.Variable(1.0) for _ in range(100)]
    given = ua.function(ua.grad(sum))
    closed = ua.function(lambda: ua.grad(sum)(variables))
    run = closed if closes_over else lambda: given(variables)
    assert run()[70] == 1
    variables[70].trainable = False
    assert run()[70] is None


def test_guarding_layers_does_not_wander_into_compiled_methods():
    class Model(ua.nn.Module):
        def __init__(self):
            self.layers = ua.nn.Sequential(ua.nn.GRU(3, 3, rng=RNG), lambda pair: pair[0])

        @ua.function
        def __call__(self, x):
            return self.layers(x)

    model = Model()
    expected = [model(X[:n]) for n in range(1, 7)][-1]
    assert_close((outer := ua.function(lambda: model(X)))(), expected)
    model(X[:1].astype(float)), outer()
    assert outer.trace_count == 1


def test_a_subclass_of_a_layer_is_followed():
    settings = Settings()

    class Norm(ua.nn.LayerNorm):
        bias = property(lambda self: settings.gain, lambda self, value: None)

        def __call__(self, x):
            return 2 * super().__call__(x)

    norm = Norm(3)
    traced = ua.function(lambda: norm(X))
    for holder, name in ((norm, "training"), (norm, "eps"), (settings, "gain")):
        setattr(holder, name, 4.0)
        assert_close(traced(), norm(X))


@pytest.mark.parametrize("container", [lambda x: [x], lambda x: {"first": x}])
def test_an_attribute_may_be_called_children(container):
    net = ua.nn.Module()
    net._children = container(ua.nn.Linear(2, 1, rng=ua.random.Generator(0)))
    assert len(net.parameters()) == len(pickle.loads(pickle.dumps(net)).parameters()) == 2
