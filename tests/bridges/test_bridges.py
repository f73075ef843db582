"""Tests `from_jax` and `from_torch` against the same functions in their own libraries."""

import copy
import operator
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import unified_api as ua
from unified_api.testing import assert_close

X = np.random.default_rng(0).normal(size=(4, 3))
BRIDGES = [(ua.from_jax, jnp), (ua.from_torch, torch)]
both = pytest.mark.parametrize(("bridge", "xp"), BRIDGES, ids=["jax", "torch"])
MODES = dict.fromkeys([*ua.modes(), "torch-eager", "torch-traced"])
every_mode = pytest.mark.parametrize("ua_mode", MODES, indirect=True)


def over_trees(xp):
    def f(params, x, *, power):
        y = xp.tanh(x @ params["w"]) ** power + params["b"]
        return {"loss": xp.sum(y * y), "rest": (xp.argmax(y), None, "text")}

    return f


@pytest.mark.slow_in("numpy-traced", "torch-traced")
@both
@every_mode
def test_values_and_derivatives(bridge, xp, ua_mode):
    def everything(f, params, x):
        loss = lambda params: f(params, x, power=3)["loss"]
        hessian = ua.hessian(lambda w: loss(params | {"w": w}))(params["w"])
        forward = ua.jvp(loss, (params,), (params,))
        rows = ua.vmap(lambda row: f(params, row, power=2)["loss"])(x)
        return f(params, x, power=3), ua.grad(loss)(params), forward, hessian, rows

    params = {"w": X[0], "b": np.float64(0.5)}
    expected = ua.run(everything, over_trees(ua), params, X, mode="numpy-eager")
    actual = ua_mode.run(everything, bridge(over_trees(xp)), params, X)
    assert_close(actual, expected, check_dtype=True)


@pytest.mark.slow
@both
def test_complex_numbers_and_the_checker(bridge, xp):
    f = bridge(lambda z, x: xp.exp(z) * xp.conj(z) * x)
    ua.check_gradients(f, X[0] + 1j * X[1], X[2], order=2, forward=True)
    ua.check_gradients(f, np.float32(X[0]), np.float32(X[1]))


@both
@pytest.mark.parametrize("dtype", [ua.bfloat16, ua.float32, ua.float64], ids=str)
def test_dtypes_are_kept(bridge, xp, dtype):
    f, x = bridge(lambda x, rate: xp.sin(x) * rate), X.astype(dtype)
    assert f(x, 0.5).dtype == ua.function(f, dynamic=[1])(x, 0.5).dtype == dtype
    assert not jax.config.jax_enable_x64


@both
def test_an_unused_result_adds_nothing(bridge, xp):
    assert ua.grad(lambda x: bridge(lambda x: (2 * x, xp.sqrt(x)))(x)[0])(0.0) == 2


@both
def test_unknown_sizes_and_files(bridge, xp, tmp_path):
    f = bridge(lambda x: xp.cumsum(x.reshape(-1)[1:] ** 2, 0))
    graph = ua.function(ua.grad(lambda x: ua.sum(f(x)))).trace(ua.TensorSpec((None, 3), ua.float64))
    ua.save(graph, tmp_path / "graph")
    loaded = ua.load(tmp_path / "graph", ops=[f])
    for x in (X, X[:1]):
        weights = np.r_[0, x.size - 1 : 0 : -1].reshape(x.shape)
        assert_close([graph(x), loaded(x)], [2 * x * weights] * 2)


@both
def test_pickles(bridge, xp):
    assert_close(pickle.loads(pickle.dumps(bridge(operator.neg)))(X), -X)


@both
@pytest.mark.parametrize("backend", ["numpy", "jax"])
def test_a_changed_closure_is_seen(bridge, xp, backend):
    settings = {"scale": 2.0}
    f = bridge(lambda x: x * settings["scale"])
    traced = ua.function(ua.grad(f), backend=backend)
    for settings["scale"] in (2.0, 3.0):
        assert f(np.float64(1)) == traced(np.float64(1)) == settings["scale"]


@pytest.mark.slow_in("numpy-eager", "torch-eager", "torch-traced")
@every_mode
def test_optax(ua_mode):
    schedule = optax.cosine_decay_schedule(0.1, 10)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
    first, x = {"b": np.float32(0), "w": np.float32(X[0])}, np.float32(X)

    def stepper(xp, grad, update, apply):
        def step(params, state):
            grads = grad(lambda p: xp.mean((x @ p["w"] + p["b"] - 1) ** 2))(params)
            updates, state = update(grads, state, params)
            return apply(params, updates), state

        return step

    bridged = map(ua.from_jax, (optimizer.update, optax.apply_updates))
    ours = ua.function(stepper(ua, ua.grad, *bridged))
    theirs = jax.jit(stepper(jnp, jax.grad, optimizer.update, optax.apply_updates))
    actual, expected = (first, ua.from_jax(optimizer.init)(first)), (first, optimizer.init(first))
    for _ in range(12):
        actual, expected = ours(*actual), theirs(*expected)
    assert_close(actual, expected, check_dtype=True)
    assert ours.trace_count == 2 * ua_mode.traced  # the first turns the schedule's int to a float


@pytest.mark.slow
def test_random_keys():
    def draw(key):
        key, now = jax.random.split(key)
        return key, jax.random.normal(now, (2,))

    step = ua.function(ua.from_jax(draw))
    ours, theirs = ua.from_jax(draw)(jax.random.key(0)), draw(jax.random.key(0))
    for _ in range(2):
        ours, theirs = step(ours[0]), draw(theirs[0])
        assert_close(ours[1], theirs[1])


@both
def test_one_of_our_tensors_is_not_returned_as_a_constant(bridge, xp):
    w = ua.Variable(1.0)
    with pytest.raises(TypeError, match="returned a ua tensor"):
        bridge(lambda x: (x, w * 2))(X)


@every_mode
def test_pytorchs_tensors_are_data_where_data_is_asked_for(ua_mode):
    x = torch.tensor(X)
    assert_close(ua_mode.run(ua.vmap(ua.multiply), X, x), X * X)
    assert_close(ua_mode.run(ua.grad(lambda xs: ua.sum(xs[0] * xs[1])), [x, 2 * X]), [2 * X, X])
    assert_close(ua_mode.run(ua.from_jax(jnp.sin), x), torch.sin(x))


def test_jax_runs_inline_and_with_its_own_rules():
    @jax.custom_vjp
    def straight(x):
        return jnp.round(x)

    straight.defvjp(lambda x: (straight(x), None), lambda _, g: (g,))
    f = ua.from_jax(lambda x: jax.scipy.special.gammaln(straight(x)))
    assert_close(ua.jvp(f, (2.2,), (1.0,))[1], 1 - np.euler_gamma)
    text = ua.export.to_stablehlo(ua.function(ua.grad(f)).trace(np.float32(0)))
    assert "callback" not in text


def test_classes_that_only_jax_knows_as_trees():
    @jax.tree_util.register_pytree_node_class
    class Pair:
        def __init__(self, *parts):
            self.parts = parts

        tree_flatten = lambda self: (self.parts, None)
        tree_unflatten = classmethod(lambda cls, _, parts: cls(*parts))

    f = ua.from_jax(lambda p: Pair(p.parts[0] * p.parts[1], p.parts[0]))
    assert ua.function(ua.grad(lambda x: f(Pair(x, x)).parts[0]))(np.float64(3)) == 6


@pytest.mark.parametrize("mode", ["numpy-traced", "torch-traced"])
def test_pytorch_losses_and_modules(mode):
    layer, labels = torch.nn.Linear(3, 600_000 // 3).double(), np.array([0, 2, 1, 1])
    loss = lambda x, labels: torch.nn.functional.cross_entropy(layer(x.relu_()), labels)
    step = ua.function(ua.grad(ua.from_torch(loss)))
    for _ in range(2):
        x = torch.tensor(X, requires_grad=True)
        (expected,) = torch.autograd.grad(loss(x.clone(), torch.tensor(labels)), x)
        with ua.Mode(mode):
            assert_close(step(X, labels), expected)
        layer.weight.data *= 2
    assert (layer.weight.grad, step.trace_count) == (None, 1)


def test_pytorch_functions_that_check_their_arguments():
    def f(p, covariance):
        normal = torch.distributions.MultivariateNormal(p, covariance)
        return normal.entropy() + torch.distributions.Categorical(p).entropy().item()

    p, covariance = np.array([0.2, 0.8]), np.eye(2)
    expected = f(torch.tensor(p), torch.tensor(covariance))
    assert_close(ua.function(ua.from_torch(f))(p, covariance), expected)


@pytest.mark.parametrize("run", [lambda f: f, ua.function])
def test_impure_pytorch_is_refused_before_it_does_harm(run):
    state, norm = torch.get_rng_state(), torch.nn.BatchNorm1d(3).double()
    with pytest.raises(ValueError, match="random numbers"):
        run(ua.from_torch(torch.nn.Dropout()))(X)
    with pytest.raises(ValueError, match="running statistics"):
        run(ua.from_torch(norm))(X)
    assert torch.equal(state, torch.get_rng_state())
    assert not norm.running_mean.any()
    assert_close(run(ua.from_torch(norm.eval()))(X), X / np.sqrt(1 + norm.eps))


class Average(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, x):
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
        return x * 2


def test_buffers_may_be_passed_through_functional_call():
    norm = torch.nn.BatchNorm1d(3, affine=False, eps=1e-30).double().eval()
    f = ua.from_torch(lambda state, x: torch.func.functional_call(norm, state, (x,)))
    for mean in X[:2]:
        assert_close(f({"running_mean": mean}, X), X - mean)
    assert not norm.running_mean.any()


def test_a_bridged_function_may_use_an_unhashable_module():
    class Doubler(torch.nn.Module):
        __hash__ = None

        def forward(self, x):
            return 2 * x

    assert_close(ua.from_torch(lambda x: Doubler().forward(x))(X), 2 * X)


def test_a_method_of_a_pytorch_module_may_not_update_its_buffers():
    average = Average().double()
    with pytest.raises(ValueError, match=r"updates Average\.mean"):
        ua.from_torch(average.forward)(X)
    assert not average.mean.any()


class Scaled(torch.nn.Module):
    """Multiplies by a buffer that is not persistent, which each call sets to `update` of it."""

    def __init__(self, update, is_set_first):
        super().__init__()
        self.update, self.is_set_first = update, is_set_first
        self.register_buffer("scale", torch.zeros(3), persistent=False)

    def forward(self, x):
        old, self.scale = self.scale, self.update(self.scale)
        return x * (self.scale if self.is_set_first else old)


@pytest.mark.parametrize("run", [lambda f: f, ua.function])
def test_a_pytorch_module_may_fill_a_cache(run):
    f = ua.from_torch(Scaled(lambda _: torch.arange(3.0), is_set_first=True))
    assert_close(run(f)(X), X * np.arange(3))
    assert_close(run(ua.grad(lambda x: f(x).sum()))(X), np.ones_like(X) * np.arange(3))


@pytest.mark.parametrize("update", [lambda old: old + 1, torch.ones_like])
def test_state_that_is_not_persistent_is_no_cache(update):
    module = Scaled(update, is_set_first=False)
    with pytest.raises(ValueError, match=r"updates Scaled\.scale"):
        ua.from_torch(module)(X)
    assert not module.scale.any()


@pytest.mark.parametrize("persistent", [True, False])
def test_a_buffer_that_keeps_growing_is_no_cache(persistent):
    class Queue(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(0), persistent=persistent)

        def forward(self, x):
            self.seen = torch.cat([self.seen, x.detach().flatten().float()])
            return x * 2

    module = Queue()
    with pytest.raises(ValueError, match=r"updates Queue\.seen"):
        ua.from_torch(module)(X)
    assert module.seen.shape == (0,)


def test_a_table_that_is_made_longer_once_is_a_cache():
    class Positions(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", torch.zeros(0))

        def forward(self, x):
            if len(self.table) < x.shape[-1]:
                self.table = torch.arange(x.shape[-1], dtype=x.dtype)
            return x + self.table

    assert_close(ua.from_torch(Positions())(X), X + np.arange(3))


def spectral():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layer = torch.nn.utils.parametrizations.spectral_norm(torch.nn.Linear(3, 3))
        layer.parametrizations.weight.original.data.normal_()
    return layer


@pytest.mark.parametrize("mode", ["numpy-eager", "numpy-traced", "torch-eager"])
@pytest.mark.parametrize("make", [lambda: torch.nn.BatchNorm1d(3), Average, spectral])
def test_a_module_that_starts_to_train_later_is_refused_and_keeps_its_state(make, mode):
    module = make().double().eval()
    f = ua.from_torch(lambda x: module(x).sum())
    step, before = ua.function(ua.grad(f)), copy.deepcopy(module.state_dict())
    with ua.Mode(mode):
        first = step(X)
        module.train()
        with pytest.raises(ua.errors.ArgumentError, match=r"must be pure.*eval\(\)"):
            step(X)
        module.eval()
        assert_close(step(X), first)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_draws_that_a_graph_would_merge_are_refused():
    dropout, generator = torch.nn.Dropout().eval(), torch.Generator().manual_seed(0)
    later = ua.from_torch(dropout)
    own = ua.from_torch(lambda x: x + torch.rand(x.shape, generator=generator))
    later(X)
    dropout.train()
    for f in (later, own):
        with torch.random.fork_rng(), pytest.raises(ua.errors.ArgumentError, match="random"):
            torch.manual_seed(0)
            ua.function(lambda x, f=f: f(x) - f(x))(X)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_a_compiled_pytorch_module():
    layer = torch.nn.Linear(3, 1).double()
    f = ua.from_torch(torch.compile(layer, backend="eager"))
    assert_close(ua.grad(lambda x: f(x)[0])(X[0]), layer.weight[0].detach())


def test_pytorch_is_not_differentiated_at_other_values_than_it_ran_with():
    def total(x):
        terms = []
        for k in (1, 2):
            terms.append(ua.from_torch(lambda x: k * x)(x))  # noqa: B023
        return sum(terms)

    with pytest.raises(ua.errors.GradientError, match="another result"):
        ua.grad(total)(1.0)


def test_shapes_that_depend_on_values():
    positive = ua.from_torch(lambda x: x[x > 0])
    assert_close(positive(X), X[X > 0])
    with pytest.raises(ua.errors.ShapeError, match="must not depend on values"):
        positive(abs(X))


@pytest.mark.parametrize("decorate", [lambda f: f, torch.autograd.function.once_differentiable])
def test_a_backward_that_pytorch_cannot_follow(decorate):
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda context, x: 2 * x)
        backward = staticmethod(decorate(lambda context, g: 2 * g.detach()))

    f = ua.from_torch(lambda x: x + Twice.apply(x))
    assert ua.grad(f)(1.0) == 3
    with pytest.raises(ua.errors.GradientError, match="cannot differentiate a backward"):
        ua.jvp(f, (1.0,), (1.0,))


@every_mode
def test_one_model_with_a_custom_op_agrees_everywhere_and_trains_in_pytorch(ua_mode):
    softplus = ua.custom_op(
        lambda x: np.logaddexp(x, 0),
        backward=lambda g, x: (g * ua.nn.sigmoid(x),),
        torch=torch.nn.functional.softplus,
    )
    first = ua.nn.Linear(3, 8, rng=(rng := ua.random.Generator(0)), dtype=ua.float64)
    last = ua.nn.Linear(8, 1, rng=rng, dtype=ua.float64)
    net, y = ua.nn.Sequential(first, softplus, last), np.sin(X[:, :1])
    value, grads = ua_mode.run(ua.value_and_grad(lambda net: ua.mean((net(X) - y) ** 2)), net)

    weights = [
        torch.tensor(np.asarray(w), requires_grad=True) for w in ua.tree.leaves(net.parameters())
    ]
    hidden = torch.nn.functional.softplus(torch.tensor(X) @ weights[0].T + weights[1])
    expected = ((hidden @ weights[2].T + weights[3] - torch.tensor(y)) ** 2).mean()
    assert_close(value, expected)
    assert_close(list(grads.parameters().values()), list(torch.autograd.grad(expected, weights)))

    module = ua.export.to_torch(ua.function(net).trace(ua.TensorSpec((None, 3), ua.float64)))
    optimizer = torch.optim.Adam(module.parameters(), lr=0.03)
    for _ in range(200):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(module(torch.tensor(X)), torch.tensor(y)).backward()
        optimizer.step()
    module.assign_variables()
    assert ua.mean((net(X) - y) ** 2) < value / 1000


@pytest.mark.parametrize("backend", ["numpy", "jax", "torch"])
def test_values_from_any_backend_go_to_either_library(backend):
    with ua.ImmediateContext(backend):
        w, b = ua.Variable(ua.exp(np.float32(X[0]))), ua.sin(np.float32(X[1]))
    graph, x = ua.function(lambda x: x * w + b).trace(np.float32(X)), np.float32(X)
    expected = x * np.exp(x[0]) + np.sin(x[1])
    assert_close(ua.export.to_jax(graph)(x), expected)
    assert_close(ua.export.to_torch(graph)(torch.tensor(x)), expected)
    assert_close([ua.from_jax(jnp.log)(w), ua.from_torch(torch.log)(w)], [x[0], x[0]])


def in_the_users_jit(f, x):
    return jax.jit(ua.export.to_jax(ua.function(f).trace(x)))(x)


@jax.custom_jvp
def largest(x):
    return jnp.max(x)


largest.defjvp(lambda xs, ts: (largest(*xs), ts[0][0]))


@pytest.mark.parametrize(
    "f",
    [
        jnp.max,
        jax.jit(jnp.min),
        largest,
        jax.checkpoint(jnp.max),
        lambda x: jax.lax.cond(x[0] > 0, jnp.max, jnp.min, x),
        lambda x: jax.lax.scan(lambda c, row: (c + jnp.max(row), None), 0.0, x.reshape(2, -1))[0],
        lambda x: jax.lax.while_loop(lambda c: c == 0, lambda c: jnp.max(x + c), 0.0),
    ],
)
def test_a_bridged_reduction_keeps_nan_in_the_users_jit(f):
    x = np.ones(20_000, np.float32)
    x[7] = np.nan
    assert np.isnan(in_the_users_jit(ua.from_jax(f), x))


def test_a_custom_ops_jax_kernel_keeps_nan_in_the_users_jit():
    x = np.ones(20_000, np.float32)
    x[7] = np.nan
    op = ua.custom_op(np.max, infer=lambda x: x.with_shape(()), jax=jnp.max)
    assert np.isnan(in_the_users_jit(op, x))


@pytest.mark.slow
def test_bridged_updates_draws_and_gradients_in_the_users_jit():
    def shifted(x):  # xla 49176
        b = x + 1
        return b.at[1:].set(b[:-1])[None]

    def noisy(x):
        noise = jax.random.normal(jax.random.key(0), x.shape)
        return jnp.sum(jax.nn.softmax(x * noise) * np.arange(2, dtype=np.float32))

    x = np.arange(8, dtype=np.float32).reshape(4, 2)
    assert_close(in_the_users_jit(ua.from_jax(shifted), x), (x + 1)[None, [0, 0, 1, 2]])
    assert_close(in_the_users_jit(ua.grad(ua.from_jax(noisy)), x), jax.grad(noisy)(x))


def update_mean(module, x):
    if module.training:
        next(module.buffers()).add_(x.mean(0))
    return x


@pytest.mark.parametrize("call", [lambda module, x: module.forward(x), update_mean])
@pytest.mark.parametrize("make", [lambda: torch.nn.BatchNorm1d(3), Average])
@pytest.mark.parametrize("starts_in_training", [False, True])
def test_a_module_that_is_used_without_being_called_keeps_its_state(make, call, starts_in_training):
    module = make().double().eval()
    before, f = copy.deepcopy(module.state_dict()), ua.from_torch(lambda x: call(module, x))
    if not starts_in_training:
        assert_close(f(X), call(module, torch.tensor(X)).detach())
    module.train()
    with pytest.raises(ua.errors.ArgumentError, match="must be pure"):
        f(X)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_a_pytorch_module_that_is_made_in_the_function():
    f = ua.from_torch(lambda x: torch.nn.BatchNorm1d(3).double().eval()(x))
    assert_close(f(X), X / np.sqrt(1 + 1e-5))
