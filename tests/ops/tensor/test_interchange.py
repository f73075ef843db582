"""Tests tensors with other libraries: the array API's namespace, devices, DLPack and einops."""

import subprocess
import sys

import jax
import numpy as np
import pytest
import torch
from einops import array_api as einops
from einops import rearrange, reduce, repeat

import unified_api as ua
from unified_api.testing import assert_close


def test_the_namespace_of_a_tensor_is_ua():
    x = ua.zeros(1)
    assert x.__array_namespace__() is x.__array_namespace__(api_version="2023.12") is ua
    assert ua.__array_api_version__ == "2025.12"
    with pytest.raises(ValueError, match="api_version"):
        x.__array_namespace__(api_version="1999.12")


def test_inspection_describes_the_current_context(ua_mode):
    info = ua.__array_namespace_info__()
    assert ua.zeros(1).device == info.default_device()
    assert info.default_device() in info.devices()
    assert len(info.dtypes()) == 13
    assert set(info.dtypes(kind="real floating")) == {"float32", "float64"}
    assert ua_mode.run(info.capabilities)["data-dependent shapes"] is not ua_mode.traced


MAKERS = {
    "asarray": lambda **on: ua.asarray([1], **on),
    "astype": lambda **on: ua.astype(ua.ones(1), ua.int8, **on),
    "arange": lambda **on: ua.arange(2, **on),
    "empty": lambda **on: ua.empty(2, **on),
    "eye": lambda **on: ua.eye(2, **on),
    "from_dlpack": lambda **on: ua.from_dlpack(np.ones(1), **on),
    "linspace": lambda **on: ua.linspace(0, 1, 2, **on),
    "ones_like": lambda **on: ua.ones_like(np.ones(1), **on),
    "to_device": lambda device: ua.ones(1).to_device(device),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_device_arguments_place_the_result(make):
    device = jax.devices("cpu")[0]
    assert make(device="cpu").device == "cpu"
    assert make(device=device).device == device
    for unknown in ("abacus", "cpu:99", 3, ["cpu"]):
        with pytest.raises(ua.errors.BackendError, match="device"):
            make(device=unknown)


def test_device_arguments_in_every_mode(ua_mode):
    def model(x):
        return ua.sum(x.to_device("cpu") * ua.full(2, 3.0, device=x.device))

    assert ua_mode.run(ua.grad(model), np.ones(2)).tolist() == [3, 3]
    with pytest.raises(ua.errors.BackendError):
        ua_mode.run(lambda: ua.zeros(2, device="abacus"))


TWO_DEVICES = """
import jax
jax.config.update("jax_num_cpu_devices", 2)
import unified_api as ua

first, second = jax.devices("cpu")
with ua.ImmediateContext("jax"):
    x = ua.ones(2, device=first)
    y, pull = ua.vjp(lambda x: (x * x).to_device("cpu:1") * 3, x)
    (g,) = pull(ua.ones_like(y))
    assert (y.device, g.device, g.tolist()) == (second, first, [6, 6])
    assert ua.zeros_like(y).device == second
"""


def test_a_gradient_returns_to_the_device_of_its_tensor():
    subprocess.run([sys.executable, "-c", TWO_DEVICES], check=True)


@pytest.mark.parametrize("ua_mode", ["numpy-eager", "jax-eager"], indirect=True)
def test_dlpack_shares_host_memory_both_ways(ua_mode):
    array = np.arange(6.0).reshape(2, 3)[:, ::2]
    for tensor in (ua.from_dlpack(array), ua.asarray(array, copy=False)):
        exported = np.from_dlpack(tensor)
        assert np.shares_memory(exported, array) and not exported.flags.writeable
        assert_close(tensor + 1, array + 1)
    assert array.flags.writeable
    assert not np.shares_memory(np.from_dlpack(ua.from_dlpack(array, copy=True)), array)
    assert not np.shares_memory(np.from_dlpack(ua.from_dlpack(array), copy=True), array)


def test_asarray_refuses_only_a_real_move_without_a_copy():
    with ua.ImmediateContext("jax"):
        x = ua.ones(1)
        assert ua.asarray(x, device="cpu", copy=False).device == x.device
    with pytest.raises(ValueError, match="needs a copy"):
        ua.asarray(np.ones(1), device=x.device, copy=False)


def test_dlpack_shares_memory_with_jax():
    array = jax.numpy.arange(4.0)
    exported = jax.dlpack.from_dlpack(ua.from_dlpack(array))
    assert exported.unsafe_buffer_pointer() == array.unsafe_buffer_pointer()


def test_dlpack_shares_memory_with_torch_only_on_request():
    for dtype in (torch.float64, torch.bfloat16):
        original = torch.arange(3, dtype=dtype)
        tensor = ua.from_dlpack(original)
        assert torch.from_dlpack(tensor, copy=False).data_ptr() == original.data_ptr()
        assert torch.from_dlpack(tensor).data_ptr() != original.data_ptr()
    assert torch.from_dlpack(ua.flip(ua.arange(3))).tolist() == [2, 1, 0]
    with pytest.raises(ua.errors.ExchangeError, match="reversed"):
        torch.from_dlpack(ua.flip(ua.arange(20_000)), copy=False)


@pytest.mark.parametrize("ua_mode", ["numpy-eager", "jax-eager"], indirect=True)
def test_views_and_scalars_can_be_exported(ua_mode):
    x = ua.arange(4, dtype=ua.float32)
    for y in (ua.flip(x), ua.zeros_like(x), ua.sum(x), ua.astype(x, ua.bfloat16)):
        assert jax.dlpack.from_dlpack(y).tolist() == y.tolist()
    assert np.from_dlpack(x[::2]).tolist() == jax.dlpack.from_dlpack(x[::2]).tolist() == [0, 2]


def test_dlpack_does_not_cut_a_gradient_or_leave_a_trace(ua_mode):
    error = ua.errors.TracedValueError if ua_mode.traced else ua.errors.GradientError
    with pytest.raises(error, match="DLPack"):
        ua_mode.run(ua.grad(np.from_dlpack), np.ones(()))
    assert ua_mode.run(ua.grad(lambda x: 2 * ua.from_dlpack(x)), np.ones(())).item() == 2


def test_from_dlpack_needs_an_array():
    with pytest.raises(ua.errors.ArgumentTypeError, match="asarray"):
        ua.from_dlpack([1, 2])


def test_einops(ua_mode):
    def model(x, rearrange, reduce, repeat):
        patches = rearrange(x, "b (h p) w -> b h (p w)", p=2)
        pooled = [reduce(patches, "b h d -> b d", how) for how in ("max", "mean", "prod")]
        return repeat(rearrange(pooled, "k b d -> b (k d)"), "b d -> (b r) d", r=2)

    def ours(x):
        return model(x, einops.rearrange, einops.reduce, einops.repeat)

    x = np.random.default_rng(0).standard_normal((2, 4, 2))
    assert_close(ua_mode.run(ours, x), model(x, rearrange, reduce, repeat))
    ua.check_gradients(ours, x, mode=ua_mode)
