"""The implementation of `to_torch`.

The module runs its graph on our PyTorch backend, inside one `torch.autograd.Function`. Autograd
therefore sees a single op, whose derivatives are graphs that our own transforms derive. All of
these run as *flat graphs*, which take a list of tensors and return a list of tensors.
"""

import contextvars
import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, final

import torch
from torch.utils.module_tracker import ModuleTracker

from unified_api.backends.torch.arrays import TorchArray, detached_and_resolved, dtype_of
from unified_api.core import ImmediateContext, Tensor, TensorSpec, get_backend, make_spec
from unified_api.core.static import spread
from unified_api.core.types import R
from unified_api.errors import DTypeError, TraceError
from unified_api.export.flat_graph import FlatGraph, run_with_state, trace_flat
from unified_api.tracing.graph import Graph, Parameter
from unified_api.tracing.training_mode import has_training_branch

_tracker = ModuleTracker()  # never entered: it only says whether a backward pass is running


@final
class GraphModule(torch.nn.Module):  # type: ignore[misc]
    """What `ua.export.to_torch` returns. Its "state" is its copies of the graph's variables."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph = graph
        self._names = [f"variable_{i}" for i in range(len(graph.variables))]
        for name, variable in zip(self._names, graph.variables):
            value = _as_torch(variable.value).clone(memory_format=torch.contiguous_format)
            if variable.trainable and variable.spec.inexact:
                self.register_parameter(name, torch.nn.Parameter(value))
            else:
                self.register_buffer(name, value)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        # `torch.compile` should call the graph as it is, and not trace our interpreter.
        run = torch.compiler.disable(self._run) if torch.compiler.is_compiling() else self._run
        return run(args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        graph = self._graph
        state = self._state()
        self._check_may_run()
        inputs = list(map(self._as_input, graph.parameters, graph._match_arguments(args, kwargs)))
        # State that is about to be assigned is copied, since autograd may keep it for a gradient.
        inputs += [x.clone() if i in graph._write_indices else x for i, x in enumerate(state)]
        wanted = tuple([x.requires_grad and torch.is_grad_enabled() for x in inputs])
        flat = _in_fresh_context(self._specialized, tuple(map(_spec, inputs)), wanted)
        outputs = _GraphCall.apply(flat, *inputs)
        result_count = len(graph.outputs)
        for index, value in zip(graph._write_indices, outputs[result_count:]):
            state[index].detach().copy_(value.detach())
        return graph._results.fill([y.clone() for y in outputs[:result_count]])

    def _check_may_run(self) -> None:
        """Raise if the graph would give a wrong result in PyTorch's present state.

        A graph that was traced for training cannot honour `eval()`. A graph that draws or assigns
        cannot be repeated in a backward pass, as `torch.utils.checkpoint` would repeat it.
        """
        graph = self._graph
        if not self.training and (graph._writes or has_training_branch(graph._captures)):
            raise TraceError(
                f"eval() cannot switch off what graph {graph.name!r} does in training: it draws "
                "random numbers or assigns variables, as dropout and batch statistics do, or one "
                "of its layers read `self.training`. Call assign_variables() here and eval() on "
                "the ua model, then trace and export that. If the graph is meant to run as it is, "
                "call train() on this module."
            )
        if graph._writes and _tracker.is_bw:
            raise TraceError(
                f"graph {graph.name!r} draws random numbers or assigns variables, so it cannot run "
                "again in a backward pass. Use ua.remat in the model in place of checkpoint."
            )

    def assign_variables(self) -> None:
        """Assign the module's current parameters and buffers to the graph's variables."""
        for variable, x in zip(self._graph.variables, self._state()):
            variable.assign(Tensor(TorchArray(detached_and_resolved(x).clone()), variable.spec))

    def _state(self) -> list[torch.Tensor]:
        """Return the state, after checking that no call such as `float()` changed its dtypes."""
        state = [getattr(self, name) for name in self._names]
        for name, x, variable in zip(self._names, state, self._graph.variables):
            if dtype_of(x) != variable.dtype:
                raise DTypeError(
                    f"graph {self._graph.name!r} was traced with {name} as {variable.dtype}, but "
                    f"the module's is now {x.dtype}; trace it again in that dtype"
                )
        return state

    def _as_input(self, parameter: Parameter, value: Any) -> torch.Tensor:
        """Check an argument against its parameter, and return it as a PyTorch tensor."""
        if not isinstance(value, torch.Tensor):
            return _as_torch(self._graph._checked_argument(parameter, value)).clone()
        self._graph._checked_argument(parameter, Tensor(None, _spec(value)))
        return value

    @functools.cached_property
    def _specialized(self) -> Any:
        """A cached `_specialize` for this module's graph. Pickles and copies leave it out."""
        return functools.lru_cache(maxsize=128)(functools.partial(_specialize, self._graph))

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in super().__getstate__().items() if name != "_specialized"}

    def extra_repr(self) -> str:
        return repr(self._graph.name)


def _specialize(graph: Graph, specs: Sequence[TensorSpec], wanted: tuple[bool, ...]) -> FlatGraph:
    """Return the flat graph for inputs of these specs. `wanted` flags those that need a gradient.

    It takes the arguments and then the state. It returns the results, then the values that are
    assigned, and then any residuals for the gradient.
    """
    parameter_count = len(graph.parameters)

    def run(*inputs: Tensor) -> list[Tensor]:
        arguments, state = inputs[:parameter_count], inputs[parameter_count:]
        outputs, next_state = run_with_state(graph, graph._program, arguments, state)
        return [*outputs, *(next_state[index] for index in graph._write_indices)]

    flat = trace_flat(run, specs)
    return flat.with_residuals(wanted) if any(wanted) else flat


@final
class _GraphCall(torch.autograd.Function):  # type: ignore[misc]
    """Runs a flat graph under autograd.

    Each derivative is computed by another `_GraphCall`, so derivatives of any order work.

    The outputs may share memory with inputs, constants or each other, so whoever hands them to the
    user or to autograd copies them.
    """

    @staticmethod
    def forward(flat: FlatGraph, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        tensors = [Tensor(TorchArray(detached_and_resolved(x)), _spec(x)) for x in inputs]
        outputs = _in_fresh_context(flat.graph._run, tensors)
        return tuple([_as_torch(y).detach() for y in outputs])

    @staticmethod
    def setup_context(context: Any, inputs: Any, outputs: Sequence[torch.Tensor]) -> None:
        context.flat, *tensors = inputs
        context.save_for_backward(*tensors, *outputs)
        context.save_for_forward(*tensors)
        context.set_materialize_grads(False)

    @staticmethod
    def backward(context: Any, *cotangents: torch.Tensor | None) -> tuple[Any, ...]:
        wanted = context.needs_input_grad[1:]  # the first input is the graph
        given = tuple([g is not None for g in cotangents])
        pullback = _in_fresh_context(context.flat.pullback, wanted, given, takes_outputs=True)
        # PyTorch's complex cotangents are the conjugates of ours.
        conjugates = [g.conj() for g in cotangents if g is not None]
        gradients = _GraphCall.apply(pullback, *context.saved_tensors, *conjugates)
        return None, *spread([g.conj().clone() for g in gradients], wanted)

    @staticmethod
    def jvp(context: Any, _: None, *tangents: torch.Tensor | None) -> tuple[Any, ...]:
        given = tuple([t is not None for t in tangents])
        pushforward = _in_fresh_context(context.flat.pushforward, given)
        inputs = context.saved_tensors[: len(given)]
        found = _GraphCall.apply(pushforward, *inputs, *compress(tangents, given))
        is_inexact = [y.inexact for y in context.flat.graph.outputs]
        return tuple(spread([t.clone() for t in found], is_inexact))

    @staticmethod
    def vmap(info: Any, axes: Any, flat: FlatGraph, *inputs: torch.Tensor) -> tuple[Any, Any]:
        input_axes = axes[1:]  # the first input is the graph
        batched = _in_fresh_context(flat.batched, input_axes, info.batch_size)
        outputs = _GraphCall.apply(batched, *inputs)
        return outputs, (0,) * len(outputs)


def _spec(x: torch.Tensor) -> TensorSpec:
    return make_spec(tuple(x.shape), dtype_of(x))


def _as_torch(x: Tensor) -> torch.Tensor:
    return get_backend("torch").accept(x._data).tensor


def _in_fresh_context(function: Callable[..., R], *args: Any, **kwargs: Any) -> R:
    """Call a function on PyTorch's backend, outside any tape or trace of ours that is open.

    Autograd may run a rule on its own thread, where no tape or trace is open. Starting every call
    from an empty context makes the behaviour the same on any thread.
    """

    def run() -> R:
        with ImmediateContext("torch"):
            return function(*args, **kwargs)

    return contextvars.Context().run(run)
