"""Recognizes and overrides the dtypes that a PyTorch function names itself.

Finite differences are far more accurate in float64. If the function calls `x.float()` or passes a
`dtype=`, float64 inputs are not enough to get there.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

# Each method that casts to a narrow dtype, and the wide dtype that replaces it.
_NARROWING_METHODS = (
    (torch.Tensor.float, torch.float64),
    (torch.Tensor.half, torch.float64),
    (torch.Tensor.bfloat16, torch.float64),
    (torch.Tensor.cfloat, torch.complex128),
    (torch.Tensor.chalf, torch.complex128),
)
_WIDER_DTYPES = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}


def names_a_dtype(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Return whether a call of a PyTorch function is a narrowing cast, or is passed a dtype."""
    if any(function == method for method, _ in _NARROWING_METHODS):
        return True
    return any(type(x) is torch.dtype for x in (*args, *kwargs.values()))


class WideningMode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Replaces each narrow float or complex dtype in PyTorch's calls by float64 or complex128."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for method, wide_dtype in _NARROWING_METHODS:
            if function == method:
                return args[0].to(wide_dtype)
        if function is not torch.Tensor.view:  # which would reinterpret the bits as the wider type
            args = [_WIDER_DTYPES.get(x, x) if type(x) is torch.dtype else x for x in args]
            if kwargs.get("dtype") in _WIDER_DTYPES:
                kwargs = kwargs | {"dtype": _WIDER_DTYPES[kwargs["dtype"]]}
        return function(*args, **kwargs)
