"""Tests that code written scalar by scalar is packed into few ops, and keeps its results."""

import numpy as np
import pytest

import unified_api as ua
from unified_api import errors
from unified_api.backends.native.passes import packing
from unified_api.backends.native.passes.packing import planning
from unified_api.backends.native.schedule.scheduler import for_scheduler, supports
from unified_api.testing import assert_close

SPECIES = 40
RNG = np.random.default_rng(0)
REACTIONS = RNG.integers(SPECIES, size=(130, 3)).tolist()
AMOUNTS, RATES = RNG.random(SPECIES), RNG.random(len(REACTIONS))


@pytest.fixture(autouse=True)
def pack_small_programs(monkeypatch):
    monkeypatch.setattr(packing, "MIN_PACKED_NODES", 100)


@pytest.fixture
def pack_whatever_the_gain(monkeypatch):
    monkeypatch.setattr(packing, "MIN_PACKED_NODES", 1)
    monkeypatch.setattr(planning, "_MIN_GAIN", 0)


def by_lists(y, k):
    change = [0.0] * SPECIES
    for j, (a, b, c) in enumerate(REACTIONS):
        rate = k[j] * y[a] * y[b]
        change[a] -= rate
        change[c] = rate + change[c]
    return ua.stack([ua.asarray(x, dtype=y.dtype) for x in change])


def by_updates(y, k):
    change = ua.zeros_like(y)
    for (a, b, c), constant in zip(REACTIONS, RATES.tolist()):
        rate = constant * y[a] * y[b]
        change = change.at[a].add(-rate).at[c].set(change[c] + rate)
    return change


def by_small_vectors(y, k):
    points = y.reshape(-1, 2)
    energy = 0.0
    for i in range(len(points)):
        for j in range(i):
            dx, dy = points[i] - points[j]
            energy += k[0] / ua.sqrt(ua.sum(ua.stack([dx, dy]) ** 2))
    return energy


def squared(f):
    return lambda y, k: ua.sum(f(y, k) ** 2)


def packed_and_results(f, *args):
    """Return the packed program of `f`, and what that program gives on NumPy."""
    graph = ua.function(f).trace(*args)
    program = packing.pack(for_scheduler(graph._program), supports)
    results = ua.ImmediateContext("numpy").call(program, tuple(map(ua.asarray, args)))
    return program, results


CASES = {
    "plain": by_lists,
    "updates": by_updates,
    "vectors": by_small_vectors,
    "forward": ua.jacobian(by_lists, method="forward"),
    "forward updates": ua.jacobian(by_updates, method="forward"),
    "reverse": ua.jacobian(by_lists, method="reverse"),
    "grad": ua.grad(squared(by_lists)),
    "hessian": pytest.param(ua.hessian(squared(by_lists)), marks=pytest.mark.slow),
}


@pytest.mark.parametrize("f", CASES.values(), ids=CASES)
def test_few_ops_are_left(f):
    program, (result,) = packed_and_results(f, AMOUNTS, RATES)
    unpacked = ua.function(f).trace(AMOUNTS, RATES)
    assert len(program.nodes) * 4 < len(unpacked.nodes)
    assert_close(result, unpacked(AMOUNTS, RATES))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_native_code_adds_each_sum_in_its_written_order(dtype):
    y = (AMOUNTS * 10.0 ** np.linspace(-4, 4, SPECIES)).astype(dtype)
    k = RATES.astype(dtype)
    assert ua.function(by_lists, backend="native")(y, k).tolist() == by_lists(y, k).tolist()


def test_the_native_backend_packs():
    graph = ua.function(by_lists).trace(AMOUNTS, RATES)
    assert "scatter add" in str(ua.debug.fusion_report(graph))


def test_the_body_of_a_loop_is_packed():
    def simulate(y, k):
        return ua.scan(lambda y, _: (y + 0.01 * by_lists(y, k), None), y, length=3)[0]

    program, (result,) = packed_and_results(simulate, AMOUNTS, RATES)
    (body,) = [body for node in program.nodes for body in node.programs]
    assert len(body.nodes) < 60
    assert_close(result, simulate(AMOUNTS, RATES))


def test_no_pack_moves_a_custom_op_ahead_of_a_check(pack_whatever_the_gain):
    fail = ua.custom_op(lambda x: 1 // 0, infer=lambda x: x)

    def f(y, k, index):
        before = ua.stack([ua.sin(ua.cos(y[i])) for i in range(20)])
        checked = k[index + ua.argmax(before)]
        after = ua.stack([ua.sin(x) for x in fail(y)][:20])  # as deep in the graph as `before`
        return checked * after

    with pytest.raises(errors.IndexingError):
        packed_and_results(f, AMOUNTS, RATES, np.int64(1000))


def test_ops_on_separate_arrays_stay_apart():
    update = lambda *xs: [x * 0.9 + 1 for x in xs]
    program, _ = packed_and_results(update, *np.ones((100, 8)))
    assert len(program.nodes) == 200


def random_program(seed):
    """Return a function of two vectors that applies random ops to their elements, in rounds."""

    def f(y, k):
        rng = np.random.default_rng(seed)
        values = [*y, *k[:20], ua.asarray(0.5)]
        table = ua.reshape(k[:36], (6, 6))
        for _ in range(3):
            picks = rng.integers(len(values), size=(int(rng.integers(20, 120)), 3))
            kinds = rng.choice(9, size=3)
            for a, b, c in ([values[i] for i in row] for row in picks):
                i, j = rng.integers(6, size=2).tolist()
                match rng.choice(kinds):
                    case 0:
                        values.append(a * b * c)
                    case 1:
                        values.append(-a - b + -c)
                    case 2:
                        values.append(ua.where(a > b, ua.sin(c), a * 0.25))
                    case 3:
                        values[-1] = c + values[-1] - a
                    case 4:
                        table = table.at[i, j].add(a)
                    case 5:
                        table = table.at[j, i].set(ua.tanh(table[i, j] * b))
                    case 6:
                        values.append(ua.sum(table[:, j] * a))
                    case 7:
                        values.append(ua.stack([a, b]) @ ua.stack([c, a]))
                    case 8:
                        values[i] = values[i] * ua.cos(a)
            if rng.random() < 0.3:
                values.append(ua.cond(values[-1] > 0, ua.sin, ua.cos, values[-2]))
        return ua.concat([x[None] for x in values[::2]]) * values[-1] + ua.sum(table)

    return f


@pytest.mark.sampled(9)
@pytest.mark.parametrize("seed", range(9))
def test_random_programs(seed, pack_whatever_the_gain):
    f = random_program(seed)
    f = [f, ua.grad(squared(f)), ua.jacobian(f)][seed % 3]
    program, (result,) = packed_and_results(f, AMOUNTS, RATES)
    assert "gather" in [node.op.name for node in program.nodes]
    assert_close(result, ua.function(f).trace(AMOUNTS, RATES)(AMOUNTS, RATES))
