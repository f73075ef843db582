"""Refusing a PyTorch function that changes state, since it runs more than once for each call."""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any, final

import torch

from unified_api.errors import ArgumentError
from unified_api.tracing.callables import name_of


@final
class Buffers:
    """The buffers of the modules that a function calls."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._modules: set[torch.nn.Module] = set()

    @contextlib.contextmanager
    def unchanged(self, discover: bool = False) -> Iterator[None]:
        """Undo and refuse a change to them. With `discover`, look for modules in the block too."""
        thread = threading.get_ident()
        saved = [entry for module in self._modules for entry in _copies(module)]

        def add(called: torch.nn.Module, args: Any) -> None:
            if not torch.compiler.is_compiling() and threading.get_ident() == thread:
                for module in set(called.modules()) - self._modules:
                    self._modules.add(module)
                    saved.extend(_copies(module))

        with contextlib.ExitStack() as stack:
            if discover:
                stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", ".*when there are global hooks")
                stack.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(add))
            try:
                with _RunningStatistics(self._name):
                    yield
            finally:
                changed = [entry for entry in saved if _restored(*entry)]
        for module, key, *_ in changed:
            raise ArgumentError(
                f"from_torch: {self._name} updates {type(module).__name__}.{key}, but it must be "
                "pure. Call eval() on the module, or pass that state in and return it."
            )


def _copies(module: torch.nn.Module) -> list[tuple[Any, str, torch.Tensor, torch.Tensor]]:
    return [
        (module, key, x, x.detach().clone())
        for key, x in module.named_buffers(recurse=False)
        if x.layout is torch.strided and not (x.is_meta or torch.nn.parameter.is_lazy(x))
    ]


def _restored(module: torch.nn.Module, key: str, buffer: torch.Tensor, old: torch.Tensor) -> bool:
    """Whether the buffer had to be put back. One of another shape is a cache, and stays."""
    new = getattr(module, key, None)
    if new is None or (new.shape, new.dtype, new.device) != (old.shape, old.dtype, old.device):
        return False
    if torch.equal(new, old) or ((new == old) | (new.isnan() & old.isnan())).all():
        return False
    setattr(module, key, buffer)
    buffer.detach().copy_(old)
    return True


@final
class _RunningStatistics(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Stops a normalization before it updates them, which it would do more than once a step."""

    _FLAGS = {"batch_norm": "training", "instance_norm": "use_input_stats"}  # noqa: RUF012

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def __torch_function__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if flag := self._FLAGS.get(name_of(f)):
            mean = args[1] if len(args) > 1 else kwargs.get("running_mean")
            if kwargs.get(flag) and mean is not None:
                raise ArgumentError(
                    f"from_torch: {self._name} updates running statistics, but it must be pure. "
                    "Call eval() on the module, or use ua.nn's layer."
                )
        return f(*args, **kwargs)
