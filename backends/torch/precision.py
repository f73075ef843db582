"""Keeps full precision in float32 products and convolutions, which PyTorch may round to TF32.

TF32 keeps only 10 bits of the mantissa, and cuDNN uses it by default. PyTorch has no option for a
single call, only process-wide settings. So a setting is overridden while any of our kernels needs
full precision, and restored when the last of them returns.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from unified_api.core import Kernel

_FULL_PRECISIONS = ("ieee", "none")  # the values of `fp32_precision` that round nothing
_lock = threading.Lock()
_running_calls: dict[Any, int] = {}  # for each setting, how many of our kernels rely on it now
_user_values: dict[Any, str] = {}  # for each overridden setting, the value to restore


def in_full_precision(kernel: Kernel, op_name: str, device: Any) -> Kernel:
    """Wrap the kernel of a matrix product or a convolution so that no setting makes it round.

    The kernel of any other op is returned as it is.
    """
    on_cuda = torch.device(device).type == "cuda"
    product_setting = torch.backends.cuda.matmul if on_cuda else torch.backends.mkldnn.matmul
    convolution_setting = torch.backends.cudnn.conv if on_cuda else torch.backends.mkldnn.conv

    def product(*tensors: torch.Tensor) -> Any:
        if _products_are_exact():
            return kernel(*tensors)
        with _overriding([product_setting]):
            return kernel(*tensors)

    def convolution(*tensors: torch.Tensor) -> Any:
        # PyTorch may do a convolution as a matrix product, so both settings count.
        if convolution_setting.fp32_precision in _FULL_PRECISIONS and _products_are_exact():
            return kernel(*tensors)
        with _overriding([product_setting, convolution_setting]):
            return kernel(*tensors)

    if op_name.startswith("conv2d"):
        return convolution
    return product if op_name == "matmul" else kernel


def _products_are_exact() -> bool:
    """Return whether products are exact by the user's settings, and not just by our override."""
    try:  # this older setting is five times as quick to read as `fp32_precision`
        return torch.get_float32_matmul_precision() == "highest" and not _running_calls
    except RuntimeError:  # a newer setting contradicts it
        return False


@contextlib.contextmanager
def _overriding(settings: Sequence[Any]) -> Iterator[None]:
    """Keep the settings at full precision within a block, which several threads may be in."""
    with _lock:
        for setting in settings:
            _running_calls[setting] = _running_calls.get(setting, 0) + 1
            precision = setting.fp32_precision
            if precision not in _FULL_PRECISIONS:
                _user_values[setting] = precision
                setting.fp32_precision = "ieee"
    try:
        yield
    finally:
        with _lock:
            for setting in settings:
                _running_calls[setting] -= 1
                if not _running_calls[setting]:
                    _restore(setting)
                    del _running_calls[setting]


def _restore(setting: Any) -> None:
    """Give a setting back the value that the user had, if it was overridden."""
    precision = _user_values.pop(setting, None)
    if precision is not None:
        # The value may have been inherited from a wider setting, and "none" inherits it again.
        setting.fp32_precision = "none"
        if setting.fp32_precision != precision:
            setting.fp32_precision = precision
