"""Tests what the PyTorch backend shares with the user's own code: memory, devices and settings."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import unified_api as ua
from unified_api.backends.torch.precision import in_full_precision
from unified_api.testing import assert_close

both = pytest.mark.parametrize("ua_mode", ["torch-eager", "torch-traced"], indirect=True)


def test_tensors_cross_without_a_copy():
    x = torch.arange(4.0)
    with ua.ImmediateContext("torch"):
        assert torch.from_dlpack(ua.asarray(x), copy=False).data_ptr() == x.data_ptr()
        y = ua.exp(x)
    assert torch.from_dlpack(y, copy=False).data_ptr() == np.asarray(y).ctypes.data


@both
def test_no_result_follows_a_later_change(ua_mode):
    x = torch.arange(4.0)
    results = ua_mode.run(lambda x: (x, x[1:], x.reshape(2, 2).T[0]), x)
    pullback, w = ua.vjp(ua.square, x)[1], ua.Variable(x)
    x.zero_()
    assert_close(results, ([0, 1, 2, 3], [1, 2, 3], [0, 2]))
    assert_close([pullback(torch.ones(4))[0], w], [[0, 2, 4, 6], [0, 1, 2, 3]])


@both
def test_a_tensor_that_requires_grad_is_refused(ua_mode):
    ua_mode.run(ua.sin, torch.ones(1))
    with pytest.raises(ua.errors.GradientError, match="to_torch"):
        ua_mode.run(ua.sin, torch.ones(1, requires_grad=True))


@both
@pytest.mark.parametrize("setting", [lambda: torch.autocast("cpu"), torch.inference_mode])
def test_the_users_settings_change_nothing(ua_mode, setting):
    x = np.random.default_rng(0).normal(size=(3, 3)).astype(np.float32)
    model = ua.grad(lambda x: ua.sum(ua.scan(lambda c, _: (c @ x, c), x, length=2)[1]))
    with setting():
        found = ua_mode.run(model, x)
    assert_close(found, ua.run(model, x, mode="numpy-eager"), check_dtype=True)


@both
def test_products_and_convolutions_keep_full_precision(ua_mode):
    seen, settings = {}, torch.backends.mkldnn

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, f, types, args=(), kwargs=None):
            if f.__name__.startswith(("mm", "conv")):
                setting = settings.matmul if f.__name__ == "mm" else settings.conv
                seen.setdefault(f.__name__, set()).add(setting.fp32_precision)
            return f(*args, **kwargs or {})

    def loss(w):
        h = ua.nn.conv2d(w, w)[:, 0, 0]
        return ua.sum(ua.scan(lambda c, _: (c @ h, None), h, length=2)[0])

    settings.matmul.fp32_precision = settings.conv.fp32_precision = "bf16"
    try:
        with Spy():
            ua_mode.run(ua.grad(loss), np.ones((2, 2, 2, 2), np.float32))
        assert settings.matmul.fp32_precision == settings.conv.fp32_precision == "bf16"
    finally:
        settings.matmul.fp32_precision = settings.conv.fp32_precision = "none"
    assert len(seen) == 3 and all(found == {"ieee"} for found in seen.values())


def test_cudnns_default_is_overridden_and_put_back():
    convolution = torch.backends.cudnn.conv
    read = lambda: convolution.fp32_precision
    assert in_full_precision(read, "conv2d_input", "cuda:0")() == "ieee"
    assert read() == "tf32" and torch.backends.cudnn.allow_tf32


@both
def test_users_code_in_a_loop_may_use_autograd(ua_mode):
    def cosine(x):
        with torch.enable_grad():
            return torch.autograd.grad(x.requires_grad_().sin().sum(), x)[0]

    op = ua.custom_op(lambda x: 1 / 0, backward=lambda g, x: -g * ua.sin(x), torch=cosine)
    loop = lambda f, g: lambda x: ua.scan(lambda c, _: (f(g(c)), None), x, length=3)[0]
    found = ua_mode.run(ua.hessian(loop(op, ua.from_torch(torch.tanh))), np.float64(0.5))
    assert_close(found, ua.hessian(loop(ua.cos, ua.tanh))(np.float64(0.5)))


@pytest.mark.parametrize("wrap", [lambda f: f, ua.function])
def test_another_device(wrap):
    """The device that any machine has holds no values, so nothing may go by way of the host."""

    def loss(w, x):
        images = ua.nn.max_pool(ua.nn.relu(ua.nn.conv2d(x, w, 1, "SAME")), 2)
        step = lambda c, row: (ua.tanh(c + row), ua.nn.softmax(row))
        return ua.mean(ua.scan(step, images[0], images)[0] * np.float32([1, 2, 3]))

    w, x = np.ones((3, 3, 1, 3), np.float32), np.ones((2, 4, 4, 1), np.float32)
    with ua.ImmediateContext("torch", device="meta"):
        named = wrap(ua.grad(loss))(w, x)
    with ua.ImmediateContext("torch"):
        followed = wrap(ua.grad(loss))(torch.tensor(w, device="meta"), x)
    assert [(y.device.type, y.shape) for y in (named, followed)] == [("meta", w.shape)] * 2
    with pytest.raises(ua.errors.BackendError, match="nowhere"):
        ua.ImmediateContext("torch", device="nowhere")


def test_it_is_imported_only_on_request():
    code = "import sys, unified_api as ua; ua.modes(); ua.function(ua.grad(ua.sin))(1.0); "
    code += "ua.export.to_torch, ua.from_torch; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
