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


def in_full_precision(kernel: Kernel, op_name: str, device: Any) -> Kernel:
    """The kernel of a product or a convolution, which no setting of PyTorch's then rounds."""
    on_cuda, backends = torch.device(device).type == "cuda", torch.backends
    settings = [backends.cuda.matmul if on_cuda else backends.mkldnn.matmul]

    def held(*tensors: torch.Tensor) -> Any:
        with _held(settings):
            return kernel(*tensors)

    def product(*tensors: torch.Tensor) -> Any:
        return kernel(*tensors) if _products_are_exact() else held(*tensors)

    def convolution(*tensors: torch.Tensor) -> Any:  # which may be done as a product
        is_exact = settings[1].fp32_precision in _FULL and _products_are_exact()
        return kernel(*tensors) if is_exact else held(*tensors)

    if op_name.startswith("conv2d"):
        settings.append(backends.cudnn.conv if on_cuda else backends.mkldnn.conv)
        return convolution
    return product if op_name == "matmul" else kernel


def _products_are_exact() -> bool:
    """By the older setting, which is five times as quick to read."""
    try:
        return torch.get_float32_matmul_precision() == "highest" and not _users
    except RuntimeError:  # a newer setting contradicts it
        return False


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
