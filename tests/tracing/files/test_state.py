"""Tests saving and loading checkpoints with `save_state` and `load_state`."""

import dataclasses
import tracemalloc
from typing import NamedTuple

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import unified_api as ua
from tests.tracing.files.models import build_state
from unified_api.errors import FileFormatError
from unified_api.testing import assert_close


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


class Moments(NamedTuple):
    mean: object


@dataclasses.dataclass
class Layer:
    weight: object


def test_a_resumed_run_is_the_uninterrupted_one(path, ua_mode):
    def start(seed):
        return {"w": ua.Variable(np.ones(3)), "rng": ua.random.Generator(seed), "m": ua.zeros(3)}

    def train(state, steps):
        @ua.function
        def step(m):
            m = 0.9 * m + state["w"] * state["rng"].normal((3,))
            state["w"].assign_add(-0.1 * m)
            return m

        for _ in range(steps):
            state["m"] = step(state["m"])
        return np.asarray(state["w"]).tobytes()

    whole = start(1)
    train(whole, 2)
    ua.save_state(whole, path)
    assert train(ua.load_state(path, like=start(99)), 2) == train(whole, 2)


def test_it_is_plain_safetensors_keyed_by_path(path):
    weight = np.arange(6.0).reshape(2, 3).T
    ua.save_state({"layers": [Layer(weight)], "adam": Moments(ua.ones(2)), "step": 7}, path)
    expected = {"layers.0.weight": weight, "adam.mean": np.ones(2), "step": np.array(7)}
    assert_close(load_file(path), expected, check_dtype=True)


@pytest.mark.parametrize(
    "value",
    [True, -(2**63), 2**100, -0.0, float("inf"), 1j, "text", np.float32(2), np.complex128(1j)],
    ids=repr,
)
def test_a_number_comes_back_as_it_was(value, path):
    ua.save_state(value, path)
    assert repr(ua.load_state(path, like=type(value)())) == repr(value)


def test_leaves_keep_their_kind(path):
    array = np.float64([1 / 3, 2])
    with jax.enable_x64(True):
        on_jax = jax.numpy.asarray(array)
    ua.save_state([array] * 4 + [ua.asarray(0.5), 0.5], path)
    like = [array, ua.zeros(2), on_jax, ua.TensorSpec((None,), ua.float64), 0, 0]
    loaded = ua.load_state(path, like)
    kinds = [np.ndarray, ua.Tensor, type(on_jax), ua.Tensor, ua.Tensor, float]
    assert list(map(type, loaded)) == kinds
    assert_close(loaded, [array] * 4 + [0.5, 0.5], rtol=0, atol=0, check_dtype=True)


def test_paths_that_would_clash(path):
    tree = {"a.b": 1, "a": {"b": 2}, 0: 3, "0": 4, "__metadata__": 5}
    ua.save_state(tree, path)
    assert ua.load_state(path, like=dict(reversed(tree.items()))) == tree


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"epoch": 0}, "missing 'epoch'"),
        ({"wave": ua.zeros(2, ua.complex128)}, r"'wave' has shape \(1,\) in the file but \(2,\)"),
        ({"half": np.zeros(2)}, "'half' is bfloat16 in the file but float64"),
        ({"note": 1}, "'note' is 'run 1' in the file"),
        ({"rate": None}, "no place for its 'rate'; pass strict=False"),
    ],
)
def test_a_mismatch_is_named_and_nothing_is_restored(change, message, path):
    ua.save_state(build_state(1), path)
    like = build_state(0) | change
    with pytest.raises(FileFormatError, match=message):
        ua.load_state(path, like)
    assert not np.asarray(like["layers"][0]["w"]).any()
    assert_close(like["rng"].normal((2,)), ua.random.Generator(0).normal((2,)))


def test_loading_a_part(path):
    ua.save_state(build_state(1), path)
    assert ua.load_state(path, {"step": 0}, strict=False) == {"step": 3}


def test_tied_variables_must_have_one_value(path):
    tied = ua.Variable(0.0)
    ua.save_state([1.0, 1.0], path)
    assert ua.load_state(path, [tied, tied])[1] is tied
    ua.save_state([2.0, 3.0], path)
    with pytest.raises(FileFormatError, match="one variable"):
        ua.load_state(path, [tied, tied])
    assert tied.item() == 1


@pytest.mark.parametrize("tree", [{"rng": np.random.default_rng(0)}, {object(): 1.0}])
def test_state_is_never_left_out_silently(tree, path):
    with pytest.raises(ua.errors.ArgumentTypeError):
        ua.save_state(tree, path)


def test_a_file_that_does_not_fit_is_refused_from_its_header(path):
    ua.save_state({"w": np.zeros(2_000_000)}, path)
    tracemalloc.start()
    try:
        for like in ({"w": np.zeros(2)}, {"v": 0.0}):
            with pytest.raises(FileFormatError, match="`like`"):
                ua.load_state(path, like)
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


class Features(ua.nn.Module):
    """Random features, held in every way but as variables."""

    def __init__(self, seed):
        draw = np.random.default_rng(seed).normal
        self.tensor, self.array = ua.asarray(draw(size=2)), draw(size=2)
        self.mixed = [ua.tanh, {"size": 2, "pair": (draw(size=2), "unit")}]
        self.record, self.named = Layer(draw(size=2)), Moments(ua.asarray(draw(size=2)))

    def __call__(self, x):
        activation, table = self.mixed
        parts = self.tensor, self.array, table["pair"][0], self.record.weight, self.named.mean
        return activation(x * table["size"] * sum(parts))


def test_a_models_tensors_and_arrays_are_restored_in_place(path, ua_mode):
    def build(seed):
        return ua.nn.Sequential(Features(seed), ua.nn.Linear(2, 1, rng=ua.random.Generator(seed)))

    saved, net, x = build(0), build(1), np.array([0.1, -0.2])
    predict, features, array = ua.function(lambda x: net(x)), net[0], net[0].array
    predict(x)
    ua.save_state((saved, 3), path)
    copied, _ = ua.load_state(path, like=(net, 0))
    assert_close([predict(x), copied(x)], [saved(x)] * 2)
    assert net[0] is features and type(features.array) is np.ndarray
    assert_close(array, Features(1).array, rtol=0, atol=0)  # others may hold it


class Registered:
    def __init__(self, variable, table):
        self.variable, self.tables = variable, [table]


ua.tree.register(Registered, lambda x: ([x.variable, *x.tables], ()), lambda _, xs: Registered(*xs))


@pytest.mark.parametrize(
    "hold",
    [
        lambda first, table: {"first": first, "more": {"table": table}},
        lambda first, table: [first, (table,)],
        lambda first, table: Layer([first, table]),
        Registered,
    ],
)
def test_only_a_container_with_variables_is_restored_in_place(hold, path):
    ua.save_state(hold(np.ones(2), np.ones(2)), path)
    stateful, plain = hold(ua.Variable(np.zeros(2)), ua.zeros(2)), hold(np.zeros(2), ua.zeros(2))
    for like, value in ((stateful, 1), (plain, 0)):
        assert [x.tolist() for x in ua.tree.leaves(ua.load_state(path, like))] == [[1, 1]] * 2
        assert [x.tolist() for x in ua.tree.leaves(like)] == [[value] * 2] * 2
