"""Tests each difference that docs/coming-from.md lists, by running both their code and ours."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import unified_api as ua
from unified_api.testing import assert_close

X = np.random.default_rng(0).normal(size=(2, 3, 4, 6)).astype(np.float32)
CLAMP_DERIVATIVE_AT_BOUND = 1 if torch.__version__ < "2.14" else 0


def test_jax_traces_a_python_number():
    seen = []
    for compile_ in (jax.jit, ua.function):
        compile_(lambda rate: seen.append(type(rate) is float))(0.5)
    assert seen[0] is False and seen[1] is True


def test_jax_clamps_or_drops_an_index():
    x = jnp.arange(3)
    assert x[7] == 2 and x.at[7].set(9).tolist() == [0, 1, 2]
    with pytest.raises(IndexError):
        ua.function(lambda x, i: x[i], backend="jax")(x, np.int64(7))


@pytest.mark.parametrize(
    ("write", "at", "theirs", "ours"),
    [
        (lambda xp: lambda z: xp.abs(z) ** 2, 1 + 0.75j, 2 - 1.5j, 2 + 1.5j),
        (lambda xp: xp.abs, 0.0, 1, 0),
        (lambda xp: lambda p: xp.where(p > 0, p * xp.log(p), 0), 0.0, np.nan, 0),
    ],
)
def test_jax_derivatives(write, at, theirs, ours):
    assert_close([jax.grad(write(jnp))(at), ua.grad(write(ua))(at)], [theirs, ours])


def test_jax_has_no_reverse_mode_for_a_while_loop():
    loop = lambda f: lambda x: f(lambda v: v < 5, lambda v: 2 * v, x)
    assert jax.jacfwd(loop(jax.lax.while_loop))(1.0) == 8
    with pytest.raises(ValueError, match="Reverse-mode"):
        jax.grad(loop(jax.lax.while_loop))(1.0)
    assert ua.function(ua.grad(loop(ua.while_loop)))(np.float64(1)) == 8


def test_jax_vmap():
    x, f = np.ones(2, np.float32), lambda x, y: y
    assert (jax.vmap(f)(x, y=x).shape, ua.vmap(f)(x, y=x).shape) == ((2,), (2, 2))
    theirs = jax.vmap(lambda _: jax.random.normal(jax.random.key(0)))(x)
    generator = ua.random.Generator(0)
    ours = ua.vmap(lambda _: generator.normal(()))(x)
    assert theirs[0] == theirs[1] and ours[0] != ours[1]


def test_jax_defaults_and_layouts():
    tree = {"b": 1, "a": 2}
    assert (jax.tree.leaves(tree), ua.tree.leaves(tree)) == ([2, 1], [1, 2])
    assert_close(jax.nn.gelu(X), ua.nn.gelu(X, approximate=True))
    assert_close(jax.nn.gelu(X, approximate=False), ua.nn.gelu(X))
    swapped = X.swapaxes(1, 2)
    assert_close(
        jax.nn.dot_product_attention(X, X, X).swapaxes(1, 2), ua.nn.attention(*[swapped] * 3)
    )


def test_pytorch_adds_in_place():
    for x, expected in [(torch.zeros(1), 1), (ua.zeros(1), 0)]:
        alias = x
        x += 1
        assert alias.item() == expected


@pytest.mark.slow
def test_pytorch_compiles_around_an_if():
    f, x, graphs = lambda x: x + 1 if x.sum() > 0 else x, np.ones(1), []
    torch.compile(f, backend=lambda graph, _: graphs.append(graph) or graph)(torch.tensor(x))
    assert len(graphs) == 2
    with pytest.raises(ua.errors.TracedValueError):
        ua.function(f)(x)


@pytest.mark.parametrize(
    ("theirs", "ours", "gradients"),
    [
        (lambda x: x.max(0).values, lambda x: x.max(0), ([1, 0], [0.5, 0.5])),
        (
            lambda x: x.clamp(0, 1)[0],
            lambda x: ua.clip(x, 0, 1)[0],
            ([CLAMP_DERIVATIVE_AT_BOUND, 0], [0.5, 0]),
        ),
        (
            lambda x: F.max_pool1d(x[None], 2).sum(),
            lambda x: ua.nn.MaxPool1d(2)(x[None]).sum(),
            ([1, 0], [0.5, 0.5]),
        ),
    ],
)
def test_pytorch_gradients_at_ties(theirs, ours, gradients):
    assert_close((torch.func.grad(theirs)(torch.ones(2)), ua.grad(ours)(np.ones(2))), gradients)


def test_pytorch_defaults_and_layouts():
    x, index, labels = torch.tensor(X), np.array([[1], [0]]), np.ones((2, 4, 6), np.int64)
    assert_close(x.var(), ua.var(X, correction=1))
    assert_close(x.std(correction=0), ua.std(X))
    assert (len(x.split(3, -1)), len(ua.split(X, 3, -1))) == (2, 3)
    assert_close(x.transpose(0, 1), ua.swapaxes(X, 0, 1))
    assert ua.transpose(X).shape == X.shape[::-1]
    assert_close(x[0, 0].gather(1, torch.tensor(index)), ua.take_along_axis(X[0, 0, :2], index, 1))
    with pytest.raises(ua.errors.Error, match="take_along_axis"):
        ua.take_along_axis(X[0, 0], index, 1)
    last, filters = np.moveaxis(X, 1, -1), X[:, :, :2, :2]
    images = ua.nn.conv2d(last, filters.transpose(2, 3, 1, 0))
    assert_close(F.conv2d(x, torch.tensor(filters)).movedim(1, -1), images)
    losses = ua.nn.sparse_softmax_cross_entropy(last, labels)
    assert_close(F.cross_entropy(x, torch.tensor(labels)), ua.mean(losses))
