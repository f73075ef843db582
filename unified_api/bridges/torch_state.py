"""Refusing a PyTorch function that changes state, since it runs more than once for each call."""

import contextlib
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple, TypeAlias, final

import torch

from unified_api.core import Template
from unified_api.errors import ArgumentError
from unified_api.tracing.callables import name_of

Result: TypeAlias = tuple[Template, list[torch.Tensor]]


@final
class Buffers:
    """The buffers of the modules that a function calls, or that it is a method of."""

    def __init__(self, f: Callable[..., Any], name: str) -> None:
        self._name = name
        owner = getattr(f, "__self__", None)
        self._modules = set(owner.modules()) if isinstance(owner, torch.nn.Module) else set()

    def call(self, run: Callable[[], Result], discover: bool = False) -> Result:
        """Call `run`, and undo and refuse any change to a buffer, unless it only fills a cache.

        With `discover`, the modules that `run` calls are watched from now on.
        """
        saved = self._snapshots()
        discovery = self._discovering(saved) if discover else contextlib.nullcontext()
        try:
            with discovery, _RunningStatistics(self._name):
                result = run()
        except BaseException:
            for snapshot in saved:
                if snapshot.has_changed() and snapshot.is_persistent():
                    snapshot.restore()
            raise
        changed = [x for x in saved if x.has_changed()]
        if not changed:
            return result
        if not any(x.is_persistent() for x in changed) and self._is_repeatable(run, result):
            return result
        for snapshot in changed:
            snapshot.restore()
        raise ArgumentError(
            f"from_torch: {self._name} updates {type(changed[0].module).__name__}."
            f"{changed[0].key}, but it must be pure. Call eval() on the module, or pass that state "
            "in and return it."
        )

    def _snapshots(self) -> list["_Snapshot"]:
        return [x for module in self._modules for x in _snapshots_of(module)]

    def _is_repeatable(self, run: Callable[[], Result], result: Result) -> bool:
        """Whether another run gives the same result and changes nothing, as with a filled cache."""
        before = self._snapshots()
        is_same = all(map(are_close, run()[1], result[1]))
        return is_same and not any(x.has_changed() for x in before)

    @contextlib.contextmanager
    def _discovering(self, saved: list["_Snapshot"]) -> Iterator[None]:
        """Watch each module that is called in the block, and add its buffers to `saved`."""
        thread = threading.get_ident()

        def watch(found: torch.nn.Module) -> None:
            if found not in self._modules:
                for module in set(found.modules()) - self._modules:
                    self._modules.add(module)
                    saved.extend(_snapshots_of(module))

        def before_call(called: torch.nn.Module, args: Any) -> None:
            if not torch.compiler.is_compiling() and threading.get_ident() == thread:
                watch(called)

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*when there are global hooks")
            hook = torch.nn.modules.module.register_module_forward_pre_hook(before_call)
            with hook, _ModuleFinder(watch):
                yield


@final
class _ModuleFinder(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Before each PyTorch op, reports the modules that are local variables of the running code.

    PyTorch's hooks see only `module(x)`. This also finds `module.forward(x)`, any other method,
    and a function that is given the module.
    """

    def __init__(self, report: Callable[[torch.nn.Module], None]) -> None:
        super().__init__()
        self._report = report

    def __torch_function__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling():
            for module in _modules_in_scope(sys._getframe(1)):
                self._report(module)
        return f(*args, **(kwargs or {}))


def _modules_in_scope(frame: FrameType | None) -> list[torch.nn.Module]:
    """Return the modules among the locals of a frame and its callers, up to the bridge's own."""
    found = []
    while frame is not None and frame.f_code is not Buffers.call.__code__:
        if frame.f_globals is not globals():
            found += [x for x in frame.f_locals.values() if issubclass(type(x), torch.nn.Module)]
        frame = frame.f_back
    # A module whose constructor has only just started has no tables of buffers and children yet.
    return [module for module in found if "_modules" in vars(module)]


class _Snapshot(NamedTuple):
    """A module's buffer, and a copy of the value that it had."""

    module: torch.nn.Module
    key: str
    buffer: torch.Tensor
    old: torch.Tensor

    def has_changed(self) -> bool:
        """A buffer that now has another shape, dtype or device is a cache, and does not count."""
        new, old = getattr(self.module, self.key, None), self.old
        if new is None or (new.shape, new.dtype, new.device) != (old.shape, old.dtype, old.device):
            return False
        return not (torch.equal(new, old) or ((new == old) | (new.isnan() & old.isnan())).all())

    def is_persistent(self) -> bool:
        return self.key in self.module.state_dict()

    def restore(self) -> None:
        setattr(self.module, self.key, self.buffer)
        self.buffer.detach().copy_(self.old)


def _snapshots_of(module: torch.nn.Module) -> list[_Snapshot]:
    return [
        _Snapshot(module, key, x, x.detach().clone())
        for key, x in module.named_buffers(recurse=False)
        if x.layout is torch.strided and not (x.is_meta or torch.nn.parameter.is_lazy(x))
    ]


def are_close(y: torch.Tensor, earlier: torch.Tensor) -> bool:
    """To half their digits, since a kernel need not sum in the same order each time."""
    if not (y.is_floating_point() or y.is_complex()):
        return bool(torch.equal(y.to(earlier.device), earlier))
    scale = float(earlier.detach().abs().nan_to_num(0, 0).max()) if y.numel() else 0
    noise = torch.finfo(y.dtype).eps ** 0.5
    return bool(torch.allclose(y.to(earlier.device), earlier, 0, noise * scale, equal_nan=True))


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
