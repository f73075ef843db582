"""Tests that need several devices. `test_devices.py` runs them in a process that has four."""

import contextlib

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import unified_api as ua
from unified_api.export import to_jax_array
from unified_api.testing import assert_close

X = np.linspace(-1, 1, 24, dtype=np.float32).reshape(8, 3)
W = np.float32([[1, 2], [3, -4], [0.5, 0]])


def loss(w, x):
    hidden = ua.tanh(x @ w)
    return ua.sum(hidden), hidden


def by_rows(kind):
    return NamedSharding(jax.make_mesh((4,), ("batch",), (kind,)), PartitionSpec("batch"))


@pytest.mark.parametrize(
    ("kind", "ambient"),
    [(AxisType.Auto, False), (AxisType.Explicit, False), (AxisType.Explicit, True)],
)
@pytest.mark.parametrize(
    "gradient",
    [
        ua.grad(loss, (0, 1), has_aux=True),
        ua.function(ua.grad(loss, (0, 1), has_aux=True)),
        ua.grad(ua.function(loss), (0, 1), has_aux=True),
    ],
    ids=["eager", "traced", "taped call"],
)
def test_shards_are_never_gathered(gradient, kind, ambient):
    sharding = by_rows(kind)
    x = jax.device_put(X, sharding)
    assert to_jax_array(ua.asarray(x)) is x
    mesh = jax.set_mesh(sharding.mesh) if ambient else contextlib.nullcontext()
    with ua.ImmediateContext("jax"), mesh:
        (dw, dx), hidden = gradient(ua.asarray(W), ua.asarray(x))
        unsharded = gradient(W, X)
    for y in map(to_jax_array, (dx, hidden)):
        assert y.sharding.mesh == sharding.mesh
        assert [len(shard.data) for shard in y.addressable_shards] == [2] * 4
    expected = ua.run(gradient, W, X, mode="numpy-eager")
    assert_close([((dw, dx), hidden), unsharded], [expected] * 2)


def test_a_checkpoint_goes_back_to_its_shards(tmp_path):
    sharding = by_rows(AxisType.Explicit)
    ua.save_state(jax.device_put(X, sharding), tmp_path / "x")
    variable = ua.Variable(jax.device_put(0 * X, sharding))
    ua.load_state(tmp_path / "x", like=variable)
    assert to_jax_array(variable).sharding == sharding
    assert_close(variable.value, X)


@pytest.mark.parametrize("device", ["cpu:1", jax.devices()[1]], ids=repr)
def test_a_backend_runs_on_its_device(device):
    elsewhere = jax.device_put(X, jax.devices()[2])
    with ua.ImmediateContext("jax", device=device):
        assert ua.asarray(elsewhere).device == jax.devices()[2]
        results = [
            ua.asarray(X),
            ua.asarray(elsewhere) + 1,
            ua.function(lambda: ua.ones(3))(),
            ua.function(lambda x: x)(X),
            ua.grad(ua.function(ua.sum))(elsewhere),
            ua.custom_op(np.sin)(elsewhere),
            ua.run(ua.exp, X, mode="jax-traced"),
            ua.function(ua.exp, backend="jax")(X),
        ]
    assert [y.device for y in results] == [jax.devices()[1]] * len(results)
