"""Full precision for float32 products and convolutions, which PyTorch may round to TF32 or less.

cuDNN does so by default. PyTorch has no such option for one call, so its settings are changed while
any of ours runs, and then put back.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from unified_api.core import Kernel

_FULL = ("ieee", "none")
_lock = threading.Lock()
_users: dict[Any, int] = {}  # for each setting that is changed, how many calls are running
_saved: dict[Any, str] = {}


def settings_for(op_name: str, device: Any) -> list[Any]:
    """The objects whose `fp32_precision` governs an op on a device."""
    on_cuda, backends = torch.device(device).type == "cuda", torch.backends
    if op_name == "matmul":
        return [backends.cuda.matmul if on_cuda else backends.mkldnn.matmul]
    if op_name.startswith("conv2d"):  # which may be done as a product
        convolution = backends.cudnn.conv if on_cuda else backends.mkldnn.conv
        return [convolution, *settings_for("matmul", device)]
    return []


def in_full_precision(settings: Sequence[Any], kernel: Kernel) -> Kernel:
    """The kernel, with those settings at full precision while it runs."""

    def run(*tensors: torch.Tensor) -> Any:
        with _lock:
            is_full = not _users
            for setting in settings:
                is_full &= setting.fp32_precision in _FULL
        if is_full:
            return kernel(*tensors)
        with _held(settings):
            return kernel(*tensors)

    return run if settings else kernel


@contextlib.contextmanager
def _held(settings: Sequence[Any]) -> Iterator[None]:
    with _lock:
        for setting in settings:
            _users[setting] = _users.get(setting, 0) + 1
            if (precision := setting.fp32_precision) not in _FULL:
                _saved[setting], setting.fp32_precision = precision, "ieee"
    try:
        yield
    finally:
        with _lock:
            for setting in settings:
                _users[setting] -= 1
                if not _users[setting]:
                    _restore(setting)
                    del _users[setting]


def _restore(setting: Any) -> None:
    if (precision := _saved.pop(setting, None)) is not None:
        setting.fp32_precision = "none"  # in case it was inherited from a wider setting
        if setting.fp32_precision != precision:
            setting.fp32_precision = precision
