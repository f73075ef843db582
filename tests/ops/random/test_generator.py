"""Tests the random generator: published vectors, distributions, and one stream in every mode."""

import collections
import copy
import ctypes
import platform

import numpy as np
import pytest
from scipy import stats

import unified_api as ua
from tests.ops.test_definitions import on_primitives
from unified_api.core import OPS
from unified_api.ops.random.generator import Generator
from unified_api.ops.random.philox import philox, random_bits_op
from unified_api.testing import assert_close

N = 20_000


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [  # the known answers that come with the authors' Random123 library
        ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([2**32 - 1] * 4, [2**32 - 1] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xA4093822, 0x299F31D0],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_published_vectors(counter, key, expected):
    assert list(philox(np.uint64(counter), np.uint64(key))) == expected


def test_the_op_counts_blocks(ua_mode):
    key = np.uint64([2**63 + 5, 2**32 + 7])
    bits = ua_mode.run(lambda key: random_bits_op(key, shape=(2, 3), dtype=ua.uint32), key)
    blocks = [philox(np.uint64([i, 0, 7, 1]), np.uint64([5, 2**31])) for i in range(2)]
    assert bits.tolist() == np.ravel(blocks)[:6].reshape(2, 3).tolist()


@pytest.mark.parametrize("dtype", [ua.uint32, ua.uint64])
@pytest.mark.parametrize("size", [0, 5, 70_003])
def test_each_kernel_gives_the_bits_of_the_definition(size, dtype, ua_mode):
    draw = lambda key: random_bits_op(key, shape=(size,), dtype=dtype)
    key = np.uint64([2**64 - 3, 2**40 + 1])
    assert_close(ua_mode.run(draw, key), on_primitives(draw, key), check_dtype=True)


def test_the_quick_cosine_is_the_ordinary_one(ua_mode):
    """With glibc they are equal. Another C library may round its last bit the other way."""
    both = lambda turns: (OPS["cos_of_turns"](turns), ua.cos(2 * np.pi * turns))
    turns = np.arange(2**18, dtype=np.float32) / 2**18
    found, expected = ua_mode.run(both, turns)
    if ua_mode.backend == "jax":  # whose own is the C library's in some releases only
        cosf = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)(("cosf", ctypes.CDLL(None)))
        expected = np.float32([cosf(angle) for angle in 2 * np.pi * turns])
    np.testing.assert_array_max_ulp(found, expected, int(platform.libc_ver()[0] != "glibc"))


def draws(generator):
    exact = [
        generator.uniform(3),
        generator.uniform(3, ua.float32),
        generator.uniform(3, ua.bfloat16),
        generator.integers(-5, 2**62, 3),
        generator.bernoulli(0.3, 3),
        generator.categorical(np.zeros((3, 5), np.float32)),
        generator.permutation(3),
        ua.nn.dropout(ua.ones(3), 0.5, generator),
    ]
    return exact, generator.normal(3)


def test_one_stream_in_every_mode_and_fresh_at_each_call(ua_mode):
    generator, reference, model = Generator(7), Generator(7), ua.function(draws)
    results = [model(generator), model(generator)]
    for exact, normal in results:
        with ua.ImmediateContext("numpy"):
            expected = draws(reference)
        assert_close(exact, expected[0], rtol=0, check_dtype=True)
        assert_close(normal, expected[1], rtol=1e-14)
    assert not np.any(np.asarray(results[0][1] == results[1][1]))


def test_the_stream_never_changes():
    assert Generator(0).uniform().item() == (0xE169C58D_6627E8D5 >> 11) / 2**53


@pytest.mark.parametrize("dtype", [ua.float64, ua.float32, ua.float16])
def test_continuous_distributions(dtype):
    generator = Generator(1)
    u, z = generator.uniform(N, dtype), generator.normal(N, dtype, mean=3, std=2)
    shifted = np.asarray(generator.uniform(N, dtype, low=-2, high=6), float)
    assert u.dtype == z.dtype == dtype
    u, z = np.asarray(u, float), np.asarray(z, float)
    assert u.min() >= 0 and u.max() < 1
    assert stats.kstest(u, "uniform").pvalue > 0.001
    assert stats.kstest(shifted, "uniform", (-2, 8)).pvalue > 0.001
    assert stats.kstest(z, stats.norm(3, 2).cdf).pvalue > 0.001
    assert abs(np.corrcoef(u, shifted)[0, 1]) < 4 / N**0.5


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (-3, 4, ua.int64),
        (0, 256, ua.uint8),
        (-128, 128, ua.int8),
        (0, 3 * 2**62, ua.uint64),  # where a remainder would favour the lowest third twofold
        (-(2**63), 2**63, ua.int64),
    ],
)
def test_integers_scale_a_128_bit_fraction(low, high, dtype):
    found = Generator(2).integers(low, high, 500, dtype)
    upper, lower = random_bits_op(ua.asarray(np.uint64([2, 0])), shape=(2, 500), dtype=ua.uint64)
    fractions = [(a << 64) + b for a, b in zip(upper.tolist(), lower.tolist())]
    assert found.dtype == dtype
    assert found.tolist() == [low + (x * (high - low) >> 128) for x in fractions]


def test_bernoulli():
    p = np.array([0, 0.2, 1])
    means = np.asarray(Generator(3).bernoulli(p, (N, 3))).mean(0)
    assert means[0] == 0 and abs(means[1] - 0.2) < 0.01 and means[2] == 1
    assert Generator(3).bernoulli(p).shape == (3,)


def test_categorical():
    logits = np.array([np.log(0.2), -np.inf, np.log(0.7), np.log(0.1)]) + 1000
    draws = Generator(3).categorical(np.tile(logits[:, None], N), axis=0)
    counts = np.bincount(draws)
    assert draws.shape == (N,) and counts[1] == 0
    assert stats.chisquare(counts[[0, 2, 3]], N * np.array([0.2, 0.7, 0.1])).pvalue > 0.001


def test_permutation():
    generator, x = Generator(4), np.arange(8).reshape(2, 4)
    counts = collections.Counter(tuple(generator.permutation(3).tolist()) for _ in range(600))
    assert len(counts) == 6 and stats.chisquare(list(counts.values())).pvalue > 0.001
    assert_close(Generator(4).permutation(x, axis=-1), x[:, Generator(4).permutation(4).tolist()])
    assert generator.permutation(0).shape == (0,)


def test_dropout():
    generator, x = Generator(5), np.ones(N, np.float32)
    assert_close(ua.nn.dropout(x, 0.25, generator, training=False), x, check_dtype=True)
    y = ua.nn.dropout(x, 0.25, generator)
    assert_close(y, ua.nn.dropout(x, 0.25, Generator(5)))
    assert y.dtype == ua.float32 and np.unique(y).tolist() == [0, np.float32(4 / 3)]
    assert abs(y.mean().item() - 1) < 0.02
    assert_close(ua.nn.dropout(x, 0, generator), x)
    assert_close(ua.nn.dropout(x * np.inf, 1, generator), x * 0)


def test_a_model_with_dropout_can_be_checked(ua_mode):
    generator = Generator(6)

    def model(x):
        return ua.nn.dropout(x * x, 0.5, generator)

    ua.check_gradients(model, np.array([1.0, 2.0, 3.0]), mode=ua_mode)
    assert_close(generator.uniform(3), Generator(6).uniform(3))


def test_traced_parameters_give_the_same_stream():
    def model(seed, n, p):
        g = Generator(seed)
        x = ua.ones(4, ua.float32)
        return g.integers(n, shape=4), g.bernoulli(p, 4), ua.nn.dropout(x, p, g), g.normal(std=p)

    traced = ua.function(model, dynamic=["seed", "n", "p"])
    assert_close(traced(3, 10, 0.3), model(3, 10, 0.3), check_dtype=True)
    for arguments in [(-1, 10, 0.3), (3, 0, 0.3), (3, 10, 1.5)]:
        for function in (model, traced):
            with pytest.raises(ua.errors.ArgumentError):
                function(*arguments)


@pytest.mark.parametrize("shape", [(None, 2), None])
def test_partial_shapes(shape):
    def model(x, g):
        size = ua.shape(x)
        noise = g.uniform(size) + g.normal(size) + g.integers(5, shape=size) + g.bernoulli(x / 9)
        return ua.nn.dropout(g.permutation(x), 0.5, g) + noise

    generator, reference = Generator(8), Generator(8)
    graph = ua.function(model).trace(ua.TensorSpec(shape, ua.float64), generator)
    for x in (np.arange(6.0).reshape(3, 2), np.ones((1, 2))):
        assert_close(graph(x, generator), model(ua.asarray(x), reference))


def test_a_copy_continues_the_stream_apart():
    generator = Generator(9)
    generator.uniform()
    twin = copy.deepcopy(generator)
    assert_close(generator.normal(3), twin.normal(3))


@pytest.mark.parametrize(
    ("error", "draw"),
    [
        (ValueError, lambda g: Generator(-1)),
        (TypeError, lambda g: Generator(0.5)),
        (ValueError, lambda g: g.uniform((2, -1))),
        (TypeError, lambda g: g.uniform(2, ua.int32)),
        (TypeError, lambda g: g.normal(2.5)),
        (ValueError, lambda g: g.normal(2, mean=np.ones(3))),
        (ValueError, lambda g: g.integers(3, 3)),
        (ValueError, lambda g: g.integers(300, dtype=ua.uint8)),
        (ValueError, lambda g: g.integers(np.array([1, 300]), dtype=ua.uint8)),
        (TypeError, lambda g: g.integers(2.5)),
        (ValueError, lambda g: g.bernoulli(np.array([0.5, np.nan]))),
        (ValueError, lambda g: g.categorical(np.array([0, np.nan]))),
        (ValueError, lambda g: g.categorical(np.full(2, -np.inf))),
        (ValueError, lambda g: g.categorical(np.ones((2, 0)))),
        (ValueError, lambda g: g.permutation(-1)),
        (ValueError, lambda g: ua.nn.dropout(np.ones(2), 1.5, g)),
        (TypeError, lambda g: ua.nn.dropout(np.ones(2), 0.5, np.random.default_rng(0))),
    ],
)
def test_bad_input_draws_nothing(error, draw):
    generator = Generator(0)
    for function in (draw, ua.function(draw)):
        with pytest.raises(error) as caught:
            function(generator)
        assert isinstance(caught.value, ua.errors.Error)
    assert_close(generator.uniform(), Generator(0).uniform())
