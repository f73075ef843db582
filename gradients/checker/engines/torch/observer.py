"""One run of f under watch: what it uses, in which dtypes, and which custom ops it calls."""

import contextlib
import dataclasses
import functools
import inspect
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from unified_api.core import trees as structure
from unified_api.gradients.checker.engines.precision import DOUBLE, Precision, passed_on
from unified_api.gradients.checker.engines.torch.caller_state import State
from unified_api.gradients.checker.engines.torch.tensors import dtype_of, of_its_class, twin
from unified_api.tracing.callables import observing_calls

_COMPLEX_CASTS = (torch.Tensor.cfloat, torch.Tensor.chalf)
_CASTS = (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16, *_COMPLEX_CASTS)
_WIDER = {
    **dict.fromkeys([torch.float32, torch.float16, torch.bfloat16], torch.float64),
    torch.complex64: torch.complex128,
}
_BACKWARDS = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)
_NOT_USERS = frozenset({"torch", "unified_api", *sys.stdlib_module_names})  # packages
_BUILT_IN = ("aten", "prims", "profiler")  # the namespaces of PyTorch's own ops


class CustomCall(NamedTuple):
    name: str
    location: str | None
    op: Callable[..., Any]
    args: tuple[Any, ...]  # copies, which require grad if the originals did
    kwargs: dict[str, Any]
    nodes: list[Any]  # of its results
    module: Any  # the innermost one that is running, if any


@dataclasses.dataclass
class _Applying:
    """A call of a Function. `apply` is written in C, so its values are read from `forward`."""

    function: Any
    forward: types.FrameType | None = None
    inputs: list[Any] = dataclasses.field(default_factory=list)
    outputs: list[Any] = dataclasses.field(default_factory=list)
    call: CustomCall | None = None

    def hand_back(self, x: Any, view: Any) -> None:
        """`apply` returns a view in place of an input that `forward` returned."""
        if any(x is each for each in self.inputs):
            self.outputs = [view if y is x else y for y in self.outputs]


class InDouble(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Makes f's own casts to a narrow float go to float64."""

    def __torch_function__(self, f: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if f in _CASTS:
            return args[0].to(torch.complex128 if f in _COMPLEX_CASTS else torch.float64)
        if f is not torch.Tensor.view:  # which would read the bits as another type
            args = [_WIDER.get(x, x) if type(x) is torch.dtype else x for x in args]
            if kwargs and kwargs.get("dtype") in _WIDER:
                kwargs = kwargs | {"dtype": _WIDER[kwargs["dtype"]]}
        return f(*args, **kwargs or {})


class Spy(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """With a `state`, whatever f uses is put in it. With `keeps_calls`, custom ops are listed."""

    def __init__(self, given: Any, state: State | None, keeps_calls: bool) -> None:
        self.precisions = WeakIdKeyDictionary()
        for x in _tensors(given):
            self.precisions[x] = self._precision([DOUBLE if x.requires_grad else None], x)
        self.outside = WeakIdKeyDictionary()  # the tensors that no op was seen to make
        self.marked = WeakIdKeyDictionary()  # as having no gradient, or made from only such
        self.calls: list[CustomCall] = []
        self.padding: list[tuple[Any, int]] = []  # the table and the row, for each embedding
        self.casts = self.differentiates = self.missed_calls = False
        self._state, self._keeps_calls, self._busy = state, keeps_calls, False
        self._applying: list[_Applying] = []
        self._kernel: list[str] | None = None  # within a library op: where its Python begins

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if state := self._state:
                note = lambda module, _: self._quietly(state.hold_module, module)
                stack.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(note))
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            with self, observing_calls(self._observe):
                yield

    def __torch_function__(self, f: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._busy:
            return f(*args, **kwargs)
        inputs = self._meet((args, kwargs))
        self.casts |= f in _CASTS or any(type(x) is torch.dtype for x in (*args, *kwargs.values()))
        self.differentiates |= f in _BACKWARDS
        if f is torch.nn.functional.embedding and kwargs.get("padding_idx") is not None:
            self.padding.append((args[1], kwargs["padding_idx"] % len(args[1])))
        call = None
        if self._keeps_calls and (name := _library_name(f)):
            call = self._call(name, None, f, args, kwargs)
            self._kernel = []
        try:
            result = f(*args, **kwargs)
        finally:
            kernel, self._kernel = self._kernel, None
        if f is torch.Tensor.view_as and self._applying:
            self._applying[-1].hand_back(args[0], result)
        outputs = _tensors(args[0] if f is torch.Tensor.__setitem__ else result)
        # Statistics beside a result with a gradient have none by design, unlike a detached value.
        self._made(inputs, outputs, any(y.requires_grad for y in outputs))
        self._keep(call and call._replace(location=kernel[0] if kernel else None), outputs)
        return result

    def _observe(self, frame: types.FrameType, event: str, result: Any) -> None:
        """PyTorch has no hook for the call of a Function, but Python has one for every call."""
        applying = self._applying[-1] if self._applying else None
        if self._kernel is not None:
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if event == "call" and package not in _NOT_USERS:
                self._kernel.append(f"{frame.f_code.co_filename}:{frame.f_code.co_firstlineno}")
        elif event == "c_call":
            if _is_apply(result):
                self._applying.append(_Applying(result.__self__))
        elif event in ("c_return", "c_exception"):
            if _is_apply(result):
                self._quietly(self._leave_function, self._applying.pop())
        elif applying and applying.forward is None:
            if frame.f_code is getattr(applying.function.forward, "__code__", None):
                self._quietly(self._enter_function, frame)
        elif applying and applying.forward is frame:
            self._quietly(lambda found: applying.outputs.extend(_tensors(found)), result)

    def _enter_function(self, forward: types.FrameType) -> None:
        applying = self._applying[-1]
        applying.forward = forward
        function, given = applying.function, inspect.getargvalues(forward)
        args = [given.locals[name] for name in given.args[: forward.f_code.co_argcount]]
        args += given.locals[given.varargs] if given.varargs else ()
        if inspect.ismethod(function.forward):  # a classmethod
            args = args[1:]
        if args and isinstance(args[0], torch.autograd.function.FunctionCtx):
            args = args[1 : 1 + len(args[0].needs_input_grad)]  # with no defaults filled in
        applying.inputs = self._meet(args)
        if self._keeps_calls:
            name, location = function.__name__, _location(function)
            applying.call = self._call(name, location, function.apply, args, {})

    def _leave_function(self, applying: _Applying) -> None:
        records = torch.is_grad_enabled() and any(x.requires_grad for x in applying.inputs)
        self._made(applying.inputs, applying.outputs, records)
        self._keep(applying.call if records else None, applying.outputs)
        self.missed_calls |= applying.forward is None

    def _meet(self, arguments: Any) -> list[Any]:
        tensors = _tensors(arguments)
        for x in tensors:
            if x not in self.precisions:
                self.outside[x] = True
                self.precisions[x] = self._precision([DOUBLE if x.requires_grad else None], x)
                if self._state:
                    with contextlib.suppress(RuntimeError):  # `torch.func` guards its data
                        self._state.hold(x)
        if self._state:
            for x in structure.leaves(arguments):
                if isinstance(x, torch.Generator):
                    self._state.hold_generator(x)
        return tensors

    def _made(self, inputs: Sequence[Any], outputs: Sequence[Any], records: bool) -> None:
        moving = [x for x in inputs if self.precisions[x]]
        sources = [self.precisions[x] for x in moving]
        inherits = bool(moving) and all(x in self.marked for x in moving)
        for y in outputs:
            self.precisions[y] = self._precision([*sources, self.precisions.get(y)], y)
            if (records or inherits) and not y.requires_grad:
                self.marked[y] = True
            else:
                self.marked.pop(y, None)

    def _precision(self, sources: Sequence[Precision | None], y: Any) -> Precision | None:
        return passed_on(sources, dtype_of(y.dtype.to_real() if y.is_complex() else y.dtype))

    def _call(
        self, name: str, location: str | None, op: Any, args: Any, kwargs: Any
    ) -> CustomCall | None:
        def copy(x: Any) -> Any:
            if not isinstance(x, torch.Tensor):
                return x
            return of_its_class(twin(x), x).requires_grad_(x.requires_grad)

        device = next((x.device.type for x in _tensors(args)), "cpu")
        if torch.is_autocast_enabled(device):
            op = torch.autocast(device, torch.get_autocast_dtype(device))(functools.partial(op))
        try:
            args, kwargs = structure.map_leaves(copy, (tuple(args), kwargs))
        except RuntimeError:  # within `torch.func`
            self.missed_calls = True
            return None
        owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
        module = next((each for each in owners if isinstance(each, torch.nn.Module)), None)
        return CustomCall(name, location, op, args, kwargs, [], module)

    def _keep(self, call: CustomCall | None, outputs: Sequence[Any]) -> None:
        if call:
            self.calls.append(call._replace(nodes=[y.grad_fn for y in outputs]))

    def _quietly(self, task: Callable[[Any], None], argument: Any) -> None:
        """Our own uses of tensors are none of f's."""
        busy, self._busy = self._busy, True
        try:
            task(argument)
        finally:
            self._busy = busy


def _tensors(tree: Any) -> list[Any]:
    """Within `torch.func`, those that the transform has wrapped."""
    found = (x for x in structure.leaves(tree) if isinstance(x, torch.Tensor))
    return list(map(torch.func.debug_unwrap, found))


def _is_apply(builtin: Any) -> bool:
    owner = getattr(builtin, "__self__", None)
    is_function = isinstance(owner, type) and issubclass(owner, torch.autograd.Function)
    return is_function and builtin.__name__ == "apply"


def _library_name(f: Any) -> str | None:
    """`namespace::name`, if it is an op from `torch.library` and not PyTorch's own."""
    root, _, namespace = str(getattr(f, "__module__", "")).rpartition(".")
    is_custom = root in ("torch.ops", "torch._ops") and namespace not in _BUILT_IN
    return f"{namespace}::{f.__name__.partition('.')[0]}" if is_custom else None


def _location(function: Any) -> str:
    """Of the class, or of its `forward` if the source is not to be had."""
    code = getattr(inspect.unwrap(function.forward), "__code__", function.forward.__code__)
    try:
        return f"{inspect.getsourcefile(function)}:{inspect.getsourcelines(function)[1]}"
    except (OSError, TypeError):
        return f"{code.co_filename}:{code.co_firstlineno}"
