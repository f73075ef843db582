"""Watches one run of a PyTorch function f: the tensors that it uses, its dtypes and its custom ops.

A `TorchFunctionMode` sees every call of a PyTorch op, including the custom ops that are registered
through `torch.library`. It does not see `torch.autograd.Function.apply`, for which PyTorch has no
hook. Those calls are found through Python's profiling hook, which reports every call and return.
"""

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

from unified_api.core import trees
from unified_api.gradients.checker.engines.precision import DOUBLE, Precision, result_precision
from unified_api.gradients.checker.engines.torch.caller_state import CallerState
from unified_api.gradients.checker.engines.torch.casts import names_a_dtype
from unified_api.gradients.checker.engines.torch.tensors import (
    detached_copy,
    numpy_dtype,
    with_class_of,
)
from unified_api.tracing.callables import observing_calls

_GRADIENT_FUNCTIONS = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)
_NON_USER_PACKAGES = frozenset({"torch", "unified_api", *sys.stdlib_module_names})
_BUILT_IN_NAMESPACES = ("aten", "prims", "profiler")  # the namespaces of PyTorch's own ops


class ObservedOpCall(NamedTuple):
    """One call of a custom op: an `autograd.Function`, or an op from `torch.library`.

    Attributes:
        name: The name of the op.
        location: The file and line of its definition, if they are known.
        function: Calls the op, under the same autocast setting as in this call.
        args: Copies of its arguments, which require grad if the originals did.
        kwargs: Copies of its keyword arguments.
        output_nodes: The autograd nodes of its results.
        module: The innermost `torch.nn.Module` that was running, if any.
    """

    name: str
    location: str | None
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output_nodes: list[Any]
    module: Any


@dataclasses.dataclass
class _RunningFunction:
    """A call of an `autograd.Function` that has not returned yet.

    `apply` is written in C, so its arguments and results are read from the frame of `forward`.
    """

    function_class: Any
    forward_frame: types.FrameType | None = None
    inputs: list[Any] = dataclasses.field(default_factory=list)
    outputs: list[Any] = dataclasses.field(default_factory=list)
    call: ObservedOpCall | None = None

    def replace_returned_input(self, tensor: Any, view: Any) -> None:
        """Follow `apply`, which returns a view in place of an input that `forward` returned."""
        if any(tensor is each for each in self.inputs):
            self.outputs = [view if output is tensor else output for output in self.outputs]


class TorchObserver(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Records what f does inside the block `with observer.watching()`.

    Args:
        arguments: The tree of f's arguments.
        state: If given, each tensor, module and generator that f uses is saved in it before use.
        record_calls: Whether to fill `calls`, which costs a copy of each custom op's arguments.

    Attributes:
        precisions: For each tensor seen, the lowest precision on the way to it from a tensor that
            requires grad, or None if it depends on no such tensor.
        external: The tensors that f used, and that are neither arguments nor results of its ops.
        non_differentiable: The tensors that have no gradient by design: the results that an op
            marks so, and whatever is computed from only such results.
        calls: The calls of custom ops.
        missed_calls: Whether some call of a custom op could not be recorded.
        padding_rows: `(table, row)` for each embedding lookup that has a `padding_idx`.
        names_dtypes: Whether f casts, or passes a dtype to any op.
        takes_gradients: Whether f calls autograd itself.
    """

    def __init__(self, arguments: Any, state: CallerState | None, record_calls: bool) -> None:
        # The keys are weak, so that the observer keeps none of f's temporaries alive.
        self.precisions = WeakIdKeyDictionary()
        self.external = WeakIdKeyDictionary()  # used as a set
        self.non_differentiable = WeakIdKeyDictionary()  # used as a set
        self.calls: list[ObservedOpCall] = []
        self.missed_calls = False
        self.padding_rows: list[tuple[Any, int]] = []
        self.names_dtypes = False
        self.takes_gradients = False
        self._state = state
        self._record_calls = record_calls
        self._is_paused = False
        self._running_functions: list[_RunningFunction] = []  # the innermost is last
        # While a `torch.library` op runs, the locations of the user's functions that it calls.
        self._kernel_locations: list[str] | None = None
        for tensor in _tensors_in(arguments):
            self.precisions[tensor] = _initial_precision(tensor)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Install the hooks for the duration of the block."""
        state = self._state
        with contextlib.ExitStack() as stack:
            if state:
                register_hook = torch.nn.modules.module.register_module_forward_pre_hook
                save = lambda module, _: self._unobserved(state.save_module, module)
                stack.enter_context(register_hook(save))
            if "torch._dynamo" in sys.modules:  # a compiled function would hide its ops
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            with self, observing_calls(self._on_profile_event):
                yield

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_paused:
            return function(*args, **kwargs)
        inputs = self._note_inputs((args, kwargs))
        self.names_dtypes |= names_a_dtype(function, args, kwargs)
        self.takes_gradients |= function in _GRADIENT_FUNCTIONS
        if function is torch.nn.functional.embedding and kwargs.get("padding_idx") is not None:
            _, table, *_ = args
            self.padding_rows.append((table, kwargs["padding_idx"] % len(table)))

        call = None
        name = _library_op_name(function) if self._record_calls else None
        if name:
            call = self._describe_call(name, None, function, args, kwargs)
            self._kernel_locations = []
        try:
            result = function(*args, **kwargs)
        finally:
            kernel_locations = self._kernel_locations
            self._kernel_locations = None
        if call and kernel_locations:
            call = call._replace(location=kernel_locations[0])

        if function is torch.Tensor.view_as and self._running_functions:
            self._running_functions[-1].replace_returned_input(args[0], result)
        outputs = _tensors_in(args[0] if function is torch.Tensor.__setitem__ else result)
        self._note_outputs(inputs, outputs, is_differentiated=any(y.requires_grad for y in outputs))
        self._record(call, outputs)
        return result

    def _on_profile_event(self, frame: types.FrameType, event: str, value: Any) -> None:
        """Follow the calls of `autograd.Function`s, and locate the kernel of a library op.

        `value` is the function in an event about a C function, and the result in a "return".
        """
        running = self._running_functions[-1] if self._running_functions else None
        code = frame.f_code
        if self._kernel_locations is not None:
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if event == "call" and package not in _NON_USER_PACKAGES:
                self._kernel_locations.append(f"{code.co_filename}:{code.co_firstlineno}")
        elif event == "c_call":
            if _is_function_apply(value):
                self._running_functions.append(_RunningFunction(value.__self__))
        elif event in ("c_return", "c_exception"):
            if _is_function_apply(value):
                self._unobserved(self._leave_apply, self._running_functions.pop())
        elif running and running.forward_frame is None:
            if code is getattr(running.function_class.forward, "__code__", None):
                self._unobserved(self._enter_forward, frame)
        elif running and running.forward_frame is frame:  # `forward` returns
            self._unobserved(lambda result: running.outputs.extend(_tensors_in(result)), value)

    def _enter_forward(self, frame: types.FrameType) -> None:
        """Note the arguments of the innermost running `Function`, whose `forward` starts now."""
        running = self._running_functions[-1]
        running.forward_frame = frame
        function_class = running.function_class
        args = _arguments_of_apply(function_class, frame)
        running.inputs = self._note_inputs(args)
        if self._record_calls:
            name = function_class.__name__
            location = _source_location(function_class)
            running.call = self._describe_call(name, location, function_class.apply, args, {})

    def _leave_apply(self, running: _RunningFunction) -> None:
        """Note the results of a `Function` whose `apply` has returned or raised."""
        is_differentiated = torch.is_grad_enabled() and any(x.requires_grad for x in running.inputs)
        self._note_outputs(running.inputs, running.outputs, is_differentiated)
        if is_differentiated:
            self._record(running.call, running.outputs)
        if running.forward_frame is None:
            self.missed_calls = True

    def _note_inputs(self, arguments: Any) -> list[Any]:
        """Return the tensors among an op's arguments. Save whatever f uses for the first time."""
        inputs = _tensors_in(arguments)
        for tensor in inputs:
            if tensor in self.precisions:
                continue
            self.external[tensor] = True
            self.precisions[tensor] = _initial_precision(tensor)
            if self._state:
                with contextlib.suppress(RuntimeError):  # `torch.func` forbids access to the data
                    self._state.save_tensor(tensor)
        if self._state:
            for leaf in trees.leaves(arguments):
                if isinstance(leaf, torch.Generator):
                    self._state.save_generator(leaf)
        return inputs

    def _note_outputs(
        self, inputs: Sequence[Any], outputs: Sequence[Any], is_differentiated: bool
    ) -> None:
        """Work out the precision of an op's outputs, and which of them are non-differentiable.

        If autograd differentiates the op, an output that has no gradient lacks it by design, as a
        layer norm's statistics do. The result of `detach` is not excused, and fails the check.
        """
        varying = [x for x in inputs if self.precisions[x]]
        input_precisions = [self.precisions[x] for x in varying]
        inherits_mark = bool(varying) and all(x in self.non_differentiable for x in varying)
        for output in outputs:
            earlier = self.precisions.get(output)  # set already if the op works in place
            self.precisions[output] = _precision_of([*input_precisions, earlier], output)
            if (is_differentiated or inherits_mark) and not output.requires_grad:
                self.non_differentiable[output] = True
            else:
                self.non_differentiable.pop(output, None)

    def _describe_call(
        self, name: str, location: str | None, function: Any, args: Any, kwargs: Any
    ) -> ObservedOpCall | None:
        """Describe a call that is about to start, or return None if its tensors can't be copied."""
        device = next((x.device.type for x in _tensors_in(args)), "cpu")
        if torch.is_autocast_enabled(device):
            with_autocast = torch.autocast(device, torch.get_autocast_dtype(device))
            function = with_autocast(functools.partial(function))
        try:
            args, kwargs = trees.map_leaves(_copy_if_tensor, (tuple(args), kwargs))
        except RuntimeError:  # `torch.func` forbids access to the data
            self.missed_calls = True
            return None
        return ObservedOpCall(
            name, location, function, args, kwargs, output_nodes=[], module=_running_module()
        )

    def _record(self, call: ObservedOpCall | None, outputs: Sequence[Any]) -> None:
        """Add a call that has ended to `calls`."""
        if call:
            self.calls.append(call._replace(output_nodes=[y.grad_fn for y in outputs]))

    def _unobserved(self, task: Callable[[Any], None], argument: Any) -> None:
        """Run `task(argument)` without recording its ops as f's ops."""
        was_paused = self._is_paused
        self._is_paused = True
        try:
            task(argument)
        finally:
            self._is_paused = was_paused


def _tensors_in(tree: Any) -> list[Any]:
    """Return the tensors in a tree, without the wrappers that `torch.func` puts around them."""
    found = (x for x in trees.leaves(tree) if isinstance(x, torch.Tensor))
    return list(map(torch.func.debug_unwrap, found))


def _copy_if_tensor(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    return with_class_of(detached_copy(leaf), leaf).requires_grad_(leaf.requires_grad)


def _initial_precision(tensor: Any) -> Precision | None:
    """Return the precision of a tensor that f did not compute, or None if it is a constant."""
    return _precision_of([DOUBLE if tensor.requires_grad else None], tensor)


def _precision_of(input_precisions: Sequence[Precision | None], output: Any) -> Precision | None:
    dtype = output.dtype.to_real() if output.is_complex() else output.dtype
    return result_precision(input_precisions, numpy_dtype(dtype))


def _running_module() -> Any:
    """Return the innermost module that has a method on the call stack, or None."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    return next((owner for owner in owners if isinstance(owner, torch.nn.Module)), None)


def _is_function_apply(builtin: Any) -> bool:
    """Return whether a C function is the `apply` of an `autograd.Function`."""
    owner = getattr(builtin, "__self__", None)
    is_function_class = isinstance(owner, type) and issubclass(owner, torch.autograd.Function)
    return is_function_class and builtin.__name__ == "apply"


def _arguments_of_apply(function_class: Any, forward_frame: types.FrameType) -> list[Any]:
    """Recover the arguments of a `Function`'s `apply` from the frame of its `forward`."""
    parameters = inspect.getargvalues(forward_frame)
    positional_names = parameters.args[: forward_frame.f_code.co_argcount]
    args = [parameters.locals[name] for name in positional_names]
    if parameters.varargs:
        args += parameters.locals[parameters.varargs]
    if inspect.ismethod(function_class.forward):  # a classmethod, which takes the class first
        args = args[1:]
    if args and isinstance(args[0], torch.autograd.function.FunctionCtx):
        ctx, *args = args
        args = args[: len(ctx.needs_input_grad)]  # any further ones are defaults of `forward`
    return args


def _library_op_name(function: Any) -> str | None:
    """Return `namespace::name` for a custom op from `torch.library`, and None for anything else."""
    root, _, namespace = str(getattr(function, "__module__", "")).rpartition(".")
    if root not in ("torch.ops", "torch._ops") or namespace in _BUILT_IN_NAMESPACES:
        return None
    name_without_overload = function.__name__.partition(".")[0]
    return f"{namespace}::{name_without_overload}"


def _source_location(function_class: Any) -> str:
    """Return the file and line of a `Function`, or of its `forward` if the source is missing."""
    forward = function_class.forward
    code = getattr(inspect.unwrap(forward), "__code__", forward.__code__)
    try:
        _, line = inspect.getsourcelines(function_class)
        return f"{inspect.getsourcefile(function_class)}:{line}"
    except (OSError, TypeError):
        return f"{code.co_filename}:{code.co_firstlineno}"
