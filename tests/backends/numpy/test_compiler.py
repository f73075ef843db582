"""Tests the NumPy compiler's buffers and blocks, which apply only to large arrays."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import unified_api as ua
from unified_api.backends.numpy import blocks
from unified_api.testing import assert_close

SIDE = 131  # a square of this side is just large

UNARY = [
    ua.tanh,
    ua.real,
    ua.nn.relu,
    ua.nn.softmax,
    lambda x: x.T,
    lambda x: x[::-1],
    lambda x: x**1,
    lambda x: x.reshape(-1).reshape(x.shape),
    lambda x: x.astype(ua.float32).astype(x.dtype).astype(x.dtype),
    lambda x: x - ua.mean(x, 0),
    lambda x: ua.broadcast_to(ua.sum(x, 1, keepdims=True) / SIDE, x.shape),
    lambda x: ua.stack(ua.unstack(x)[::-1]),
    lambda x: ua.cond(x[0, 0] > 0, lambda: x, lambda: ua.sin(x) * 2),
    lambda x: ua.scan(lambda c, _: (ua.sin(c) + x, None), x, length=2)[0],
]
BINARY = [
    ua.add,
    ua.multiply,
    lambda a, b: a @ b / SIDE,
    lambda a, b: a - b[:1],
    lambda a, b: ua.where(a > 0.1, b, 0),
    lambda a, b: ua.where(b > 0.1, a, b),
]


def random_model(seed):
    def model(*inputs):
        rng, values = np.random.default_rng(seed), list(inputs)
        pick = lambda items: items[rng.integers(len(items))]
        for _ in range(14):
            recent = values[-4:]
            unary = rng.random() < 0.5
            values.append(
                pick(UNARY)(pick(recent)) if unary else pick(BINARY)(pick(recent), pick(values))
            )
        return ua.mean(values[-1] * values[-2]), [pick(values), pick(values)]

    return ua.value_and_grad(model, (0, 1), has_aux=True)


@pytest.mark.parametrize("blocked", [False, True])
@pytest.mark.parametrize("seed", range(40))
def test_compiled_equals_eager(seed, blocked, monkeypatch):
    if blocked:
        monkeypatch.setattr(blocks, "_MIN_ARRAY_BYTES", 1)
        monkeypatch.setattr(blocks, "_MIN_TEMPORARIES", seed % 2)
        monkeypatch.setattr(blocks, "_BLOCK_BYTES", 70_000)
    inputs = np.random.default_rng(seed).normal(size=(2, 2, SIDE, SIDE))
    inputs.flags.writeable = False
    model = random_model(seed)
    results = list(map(ua.function(model), *inputs))  # the second call must not change the first
    assert_close(results, [ua.run(model, *pair) for pair in zip(*inputs)], rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize(
    ("ops", "megabytes", "is_blocked"), [(1, 4, False), (4, 4, False), (5, 4, True), (1, 16, True)]
)
def test_only_a_long_chain_or_a_huge_array_runs_in_blocks(ops, megabytes, is_blocked):
    def chain(x):
        for _ in range(ops):
            x = x + 1
        return x

    x = np.zeros(megabytes << 17)
    with mock.patch.object(blocks, "blocked_call", wraps=blocks.blocked_call) as blocked:
        assert np.all(np.asarray(ua.function(chain, backend="numpy")(x)) == ops)
    assert blocked.called == is_blocked


def test_threads_and_reentry_have_their_own_buffers(monkeypatch):
    monkeypatch.setattr(blocks, "_MIN_TEMPORARIES", 0)
    inner = ua.function(lambda x: ua.sin(x) * 2 + 1)
    kept = []
    reenter = ua.custom_op(lambda x: kept.append((x, x.copy())) or np.asarray(inner(x)))
    outer = ua.function(lambda x: (ua.cos(x) + 1) * 3 + reenter(x * x + 1))
    inputs = [np.full(300_000, float(i)) for i in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(outer, inputs))
    assert_close(results, [(np.cos(x) + 1) * 3 + np.sin(x * x + 1) * 2 + 1 for x in inputs])
    assert all(np.array_equal(*pair) for pair in kept)


def test_a_warm_call_allocates_only_its_results():
    x = np.ones(1_000_000)
    f = ua.function(lambda x: ua.exp(x / ua.sum(ua.sin(x) * x + 1)) - x)
    f(x)
    tracemalloc.start()
    f(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.2 * x.nbytes
