"""Refusing a PyTorch function that changes a module's buffers, and undoing the change.

`from_torch` runs its function more than once for each call: to find its shapes, and again for each
gradient. An update of running statistics, say, would therefore be applied several times. So the
bridge learns which modules the function uses, copies their buffers before each run, and compares
them afterwards.

A buffer that is only a *cache* may change. A buffer counts as a cache if running the function again
gives the same result and changes no buffer. It must also be absent from the module's `state_dict`,
or have been given a new shape, dtype or device.
"""

import contextlib
import inspect
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Hashable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeAlias, final

import torch

from unified_api.core import Template
from unified_api.errors import ArgumentError
from unified_api.tracing.callables import name_of

# What a run gives: the tree of results without its tensors, and those tensors.
RunResult: TypeAlias = tuple[Template, list[torch.Tensor]]

# PyTorch's normalizations, each with the argument that makes it update its running statistics.
_UPDATE_FLAGS = {"batch_norm": "training", "instance_norm": "use_input_stats"}


@final
class BufferWatcher:
    """Watches the buffers of the modules that the function `f` uses. Errors call it `name`."""

    def __init__(self, f: Callable[..., Any], name: str) -> None:
        self._name = name
        owner = getattr(f, "__self__", None)
        self._modules = set(owner.modules()) if isinstance(owner, torch.nn.Module) else set()
        # The code whose local variables have been searched for modules, by id.
        self._searched: dict[int, CodeType] = {}

    def call(self, run: Callable[[], RunResult], is_first: bool = False) -> RunResult:
        """Return `run()`, but undo and refuse any change to a buffer that is not a cache.

        With `is_first`, this finds the modules in use through PyTorch's call hook, and among the
        local variables of every function that is running at each op. Later runs search only the
        functions that have not been searched yet, such as one that is called only in training.
        """
        saved = self._snapshots()

        def before_op(f: Any, args: Any, kwargs: Any, frame: FrameType) -> None:
            for module in self._modules_in_scope(frame, is_first):
                self._watch(module, saved)
            self._refuse_running_statistics(f, args, kwargs)

        hook = _on_module_call(lambda module: self._watch(module, saved))
        try:
            with hook if is_first else contextlib.nullcontext(), _BeforeEachOp(before_op):
                result = run()
        except BaseException:
            for snapshot in saved:
                if snapshot.has_changed() and snapshot.is_persistent():
                    snapshot.restore()
            raise
        changed = [snapshot for snapshot in saved if snapshot.has_changed()]
        if not changed:
            return result
        may_be_cache = all(x.is_reallocated() or not x.is_persistent() for x in changed)
        if may_be_cache and self._is_repeatable(run, result):
            return result
        for snapshot in changed:
            snapshot.restore()
        raise ArgumentError(
            f"from_torch: {self._name} updates {type(changed[0].module).__name__}."
            f"{changed[0].name}, but it must be pure. Call eval() on the module, or pass that "
            "state in and return it."
        )

    def _snapshots(self) -> list["_BufferSnapshot"]:
        return [snapshot for module in self._modules for snapshot in _snapshots_of(module)]

    def _watch(self, found: torch.nn.Module, saved: list["_BufferSnapshot"]) -> None:
        """Watch a module and its submodules from now on, and add their buffers to `saved`."""
        for module in set(found.modules()) - self._modules:
            self._modules.add(module)
            if snapshots := _snapshots_of(module):
                substitutes = _substitute_ids()
                saved.extend(x for x in snapshots if id(x.buffer) not in substitutes)

    def _modules_in_scope(self, frame: FrameType | None, is_first: bool) -> list[torch.nn.Module]:
        """Return the unwatched modules among the locals of a frame and its callers in this run.

        PyTorch's hooks see only `module(x)`. This also finds `module.forward(x)`, any other method,
        and a function that is given the module.
        """
        found: list[torch.nn.Module] = []
        while frame is not None and frame.f_code is not BufferWatcher.call.__code__:
            if is_first or id(frame.f_code) not in self._searched:
                self._searched[id(frame.f_code)] = frame.f_code
                found += filter(_is_initialized_module, frame.f_locals.values())
            frame = frame.f_back
        return [module for module in found if module not in self._modules]

    def _refuse_running_statistics(self, f: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Raise if the PyTorch op `f` is about to update running statistics.

        Snapshots alone could miss the update, since the statistics need not belong to a module.
        """
        flag = _UPDATE_FLAGS.get(name_of(f))
        if flag is None:
            return
        running_mean = args[1] if len(args) > 1 else kwargs.get("running_mean")
        if kwargs.get(flag) and running_mean is not None:
            raise ArgumentError(
                f"from_torch: {self._name} updates running statistics, but it must be pure. "
                "Call eval() on the module, or use ua.nn's layer."
            )

    def _is_repeatable(self, run: Callable[[], RunResult], result: RunResult) -> bool:
        """Return whether another run gives the same result and changes no buffer."""
        before = self._snapshots()
        _, outputs = result
        _, repeated = run()
        is_same = all(map(are_close, repeated, outputs))
        return is_same and not any(snapshot.has_changed() for snapshot in before)


def _is_initialized_module(value: object) -> bool:
    """Return whether the value is a module on which `Module.__init__` has run.

    An unhashable module, such as a dataclass, is left out, since PyTorch cannot list its buffers.
    """
    kind = type(value)
    is_module = issubclass(kind, torch.nn.Module) and issubclass(kind, Hashable)
    return is_module and "_modules" in vars(value)


def _substitute_ids() -> set[int]:
    """Return the ids of the tensors that the running `torch.func.functional_call`s were given.

    Each of these tensors replaces a module's own tensor until the call ends, and must not be
    watched. Otherwise the return of the original would look like an update, and undoing that update
    would overwrite the module's buffer.
    """
    ids: set[int] = set()
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is inspect.unwrap(torch.func.functional_call).__code__:
            given = frame.f_locals["parameter_and_buffer_dicts"]
            for tensors in [given] if isinstance(given, dict) else given:
                ids.update(map(id, tensors.values()))
    return ids


@contextlib.contextmanager
def _on_module_call(report: Callable[[torch.nn.Module], None]) -> Iterator[None]:
    """Report each module that this thread calls in the block, even if its code is compiled."""
    thread = threading.get_ident()

    def hook(module: torch.nn.Module, args: Any) -> None:
        if not torch.compiler.is_compiling() and threading.get_ident() == thread:
            report(module)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*when there are global hooks")
        with torch.nn.modules.module.register_module_forward_pre_hook(hook):
            yield


@final
class _BeforeEachOp(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Calls `callback(op, args, kwargs, calling_frame)` before each PyTorch op in its block."""

    def __init__(self, callback: Callable[[Any, Any, Any, FrameType], None]) -> None:
        super().__init__()
        self._callback = callback

    def __torch_function__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling():
            self._callback(f, args, kwargs, sys._getframe(1))
        return f(*args, **kwargs)


class _BufferSnapshot(NamedTuple):
    """A module's buffer, with its attribute's name and a copy of the value that it had."""

    module: torch.nn.Module
    name: str
    buffer: torch.Tensor
    old: torch.Tensor

    def is_reallocated(self) -> bool:
        """Return whether the buffer is gone, or has a new shape, dtype or device."""
        new = getattr(self.module, self.name, None)
        return new is None or _layout_of(new) != _layout_of(self.old)

    def has_changed(self) -> bool:
        """Return whether the buffer differs from the copy."""
        if self.is_reallocated():
            return True
        new = getattr(self.module, self.name)
        old = self.old
        if torch.equal(new, old):
            return False
        is_same = (new == old) | (new.isnan() & old.isnan())
        return not is_same.all()

    def is_persistent(self) -> bool:
        """Return whether the buffer is in the module's `state_dict`."""
        return self.name in self.module.state_dict()

    def restore(self) -> None:
        """Undo both a rebinding of the attribute and a write in place."""
        setattr(self.module, self.name, self.buffer)
        if _layout_of(self.buffer) == _layout_of(self.old):
            self.buffer.detach().copy_(self.old)
        else:  # it was resized in place
            self.buffer.data = self.old


def _layout_of(x: torch.Tensor) -> tuple[Any, ...]:
    return x.shape, x.dtype, x.device


def _snapshots_of(module: torch.nn.Module) -> list[_BufferSnapshot]:
    """Return snapshots of the module's own dense buffers, apart from those with no values yet."""
    return [
        _BufferSnapshot(module, name, x, x.detach().clone())
        for name, x in module.named_buffers(recurse=False)
        if x.layout is torch.strided and not (x.is_meta or torch.nn.parameter.is_lazy(x))
    ]


def are_close(y: torch.Tensor, earlier: torch.Tensor) -> bool:
    """Return whether two results agree to half their digits.

    Equality would be too strict, since a kernel need not sum in the same order each time.
    """
    y = y.to(earlier.device)
    if not (y.is_floating_point() or y.is_complex()):
        return bool(torch.equal(y, earlier))
    largest = float(earlier.detach().abs().nan_to_num(nan=0, posinf=0).max()) if y.numel() else 0
    tolerance = torch.finfo(y.dtype).eps ** 0.5 * largest
    return bool(torch.allclose(y, earlier, rtol=0, atol=tolerance, equal_nan=True))
