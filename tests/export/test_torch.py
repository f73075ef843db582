"""Tests the export of graphs with `to_torch`, using PyTorch's own checks."""

import copy
import io

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import unified_api as ua
from unified_api.export import to_torch
from unified_api.testing import assert_close

# PyTorch's forward mode loads code of its own that it has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script`")
ROWS = ua.TensorSpec((None, 3), ua.float64)
X = np.random.default_rng(0).normal(size=(5, 3))


def exported(f, *args):
    return to_torch(ua.function(f).trace(*args))


def leaf(x):
    return torch.tensor(x, requires_grad=True)


def looping(w):
    def model(x):
        step = lambda c, row: (ua.cond(c > 0, ua.sin, ua.cos, c) + ua.sum(row * w), c)
        return {"last": ua.scan(step, ua.mean(x), ua.tanh(x))[0], "same": x, "top": ua.argmax(x)}

    return model


@pytest.mark.parametrize("rows", [1, 4])
def test_to_second_order_at_any_batch_size(rows):
    w = ua.Variable([0.5, -1.0, 2.0])
    module = exported(looping(w), ROWS)
    assert_close(module(torch.tensor(X[:rows]))["last"].item(), looping(w)(X[:rows])["last"])
    call = lambda x, w: tuple(torch.func.functional_call(module, {"variable_0": w}, x).values())
    inputs = leaf(X[:rows]), leaf(w.value.tolist()).double()
    assert torch.autograd.gradcheck(call, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(call, inputs, check_fwd_over_rev=True)


def test_complex_numbers():
    z = X[0] + 1j * X[1]
    module = exported(lambda z: ua.exp(z) * ua.conj(z), z)
    assert torch.autograd.gradcheck(module, leaf(z), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(module, leaf(z))


def test_under_torch_func():
    write = lambda xp: lambda x: xp.sum(xp.sin(x) * x[0] ** 2)
    ours, theirs, func = exported(write(ua), X[0]), write(torch), torch.func
    transforms = [
        lambda f: func.vmap(func.grad(f)),
        lambda f: func.grad(lambda x: func.vmap(f, 1)(x.T).sum()),
        lambda f: lambda x: func.hessian(f)(x[0]),
    ]
    for transform in transforms:
        torch.testing.assert_close(*[transform(f)(torch.tensor(X)) for f in (ours, theirs)])


@ua.custom_gradient
def clipped(x):
    return x, lambda g: ua.minimum(g, 1.0)


@pytest.mark.parametrize(
    ("f", "at", "slope"),
    [
        (lambda x: 5 * clipped(x), 2.0, 1.0),
        (lambda x: x * ua.stop_gradient(x), 3.0, 3.0),
        (lambda p: ua.where(p > 0, p * ua.log(p), 0), 0.0, 0.0),
        (lambda x: (x, ua.sqrt(x)), 0.0, 1.0),
        (ua.custom_op(lambda x: x**3, vjp=lambda g, x: 3 * g * x**2), 2.0, 12.0),
    ],
)
def test_the_gradients_are_ours(f, at, slope):
    x = leaf(at)
    ua.tree.leaves(exported(f, np.float32(0))(x))[0].backward()
    assert x.grad == slope


def test_results_and_gradients_may_be_changed_in_place():
    a, b = ua.Variable(X[0]), ua.Variable(X[1])
    module = exported(lambda x: (ua.sum(a + b), ua.exp(x), ua.ones(2)), X[0])
    for count in (1, 2, 3):
        x = leaf(X[0])
        total, powers, ones = module(x)
        assert ones.add_(1).tolist() == [2, 2]
        (total + powers.mul_(2).sum()).backward()
        assert_close(x.grad, 2 * np.exp(X[0]))
        assert [p.grad.tolist() for p in module.parameters()] == [[count] * 3] * 2


def test_it_trains_as_the_same_layers_do_in_pytorch():
    rng, nn = ua.random.Generator(0), torch.nn
    layers = (
        ua.nn.Linear(3, 4, bias=False, rng=rng),
        ua.nn.BatchNorm1d(4),
        ua.nn.Linear(4, 1, rng=rng),
    )
    net = ua.nn.Sequential(*layers)
    twin = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Linear(4, 1))
    for name, variable in net.parameters().items():
        twin.get_parameter(name).data = torch.tensor(np.asarray(variable))
    module = exported(net, ROWS.with_dtype(ua.float32))
    for model in (module, twin):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for rows in (5, 3, 4, 5):
            x = torch.tensor(X[:rows]).float()
            optimizer.zero_grad(set_to_none=False)
            ((model(x) - x[:, :1]) ** 2).mean().backward()
            optimizer.step()
    assert float(layers[1].running_var.value[0]) == 1
    module.assign_variables()
    x = np.float32(X)
    assert_close(net.eval()(x), twin.eval()(torch.tensor(x)).detach())


def test_a_gradient_sees_the_draws_of_its_own_call():
    rng = ua.random.Generator(0)
    graph = ua.function(lambda x: x * rng.uniform((3,))).trace(X[0])
    module, x = to_torch(graph), leaf(np.ones(3))
    first, second = module(x), module(x)
    assert_close(torch.autograd.grad(first.sum(), x)[0], first.detach())
    assert_close([first.detach(), second.detach()], [graph(np.ones(3)), graph(np.ones(3))])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # at any break in its graph
def test_under_torch_compile():
    module, x = exported(lambda x: ua.sum(ua.sin(x)), ROWS), leaf(X)
    torch.compile(lambda x: 2 * module(x), backend="eager")(x).backward()
    assert_close(x.grad, 2 * np.cos(X))


def test_copies_and_checkpoints():
    w = ua.Variable(X[0])
    module, x = exported(lambda x: x @ w, ROWS), torch.tensor(X)
    module(x)
    torch.save(module, file := io.BytesIO())
    file.seek(0)
    for other in (copy.deepcopy(module), torch.load(file, weights_only=False)):
        other.load_state_dict({"variable_0": torch.ones(3)})
        with torch.inference_mode():
            assert_close([other(x), module(x)], [X.sum(1), X @ X[0]])


def test_errors_are_raised():
    w = ua.Variable(X[0])
    module = exported(lambda x, i: x[i] @ w, ROWS, np.int64(0))
    x = torch.tensor(X)
    with pytest.raises(IndexError, match="7"):
        module(x, 7)
    with pytest.raises(ua.errors.ShapeError, match="'x' has shape"):
        module(x.T, 0)
    with pytest.raises(ua.errors.DTypeError, match="'x' is float64"):
        module(x.float(), 0)
    with pytest.raises(ua.errors.DTypeError, match="variable_0"):
        module.float()(x, 0)


@pytest.mark.parametrize(
    "make", [lambda: ua.nn.Dropout(0.5, rng=ua.random.Generator(0)), lambda: ua.nn.BatchNorm1d(3)]
)
def test_eval_cannot_undo_a_trace_in_training(make):
    layer, x = make(), torch.tensor(X).float()
    parent = torch.nn.Sequential(exported(layer, ROWS.with_dtype(ua.float32)))
    before = copy.deepcopy(parent.state_dict())
    with pytest.raises(ua.errors.TraceError, match="dropout and batch statistics"):
        parent.eval()(x)
    torch.testing.assert_close(parent.state_dict(), before)
    assert_close(parent.train()(x).detach(), layer(x.numpy()))
    evaluating = exported(layer.eval(), ROWS.with_dtype(ua.float32)).eval()
    assert_close(evaluating(x).detach(), layer(x.numpy()))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_would_draw_anew_for_the_gradient(use_reentrant):
    rng, x = ua.random.Generator(0), leaf(X[0])
    run = lambda f: checkpoint(exported(f, X[0]), x, use_reentrant=use_reentrant).sum().backward()
    run(ua.sin)
    assert_close(x.grad, np.cos(X[0]))
    with pytest.raises(ua.errors.TraceError, match="remat"):
        run(lambda x: x * rng.uniform((3,)))


class DoubledInTraining(ua.nn.Module):
    def __call__(self, x):
        return 2 * x if self.training else x


@pytest.mark.parametrize(
    "wrap",
    [
        lambda layer: layer,
        lambda layer: ua.tree.map(lambda x: x, layer),
        lambda layer: ua.vmap(ua.function(layer)),
        lambda layer: lambda x: ua.scan(lambda c, row: (c, layer(row)), 0.0, x)[1],
    ],
)
def test_eval_cannot_undo_a_branch_on_training(wrap, tmp_path):
    layer, x = DoubledInTraining(), torch.tensor(X)
    model = wrap(layer)
    model(X)  # so that any inner function has its graph already
    graph = ua.function(model).trace(ROWS)
    ua.save(graph, tmp_path / "graph")
    for module in map(to_torch, (graph, ua.load(tmp_path / "graph"))):
        assert_close(module(x), 2 * X)
        with pytest.raises(ua.errors.TraceError, match=r"self\.training"):
            module.eval()(x)
    assert_close(exported(wrap(layer.eval()), ROWS).eval()(x), X)


def test_eval_is_allowed_if_training_changes_nothing():
    rng = ua.random.Generator(0)
    inner = ua.function(ua.nn.Sequential(ua.nn.Dropout(0.0, rng=rng), ua.nn.Flatten()))
    inner(X)
    assert_close(exported(lambda x: inner(x), X).eval()(torch.tensor(X)), X)
