"""A graph as a `torch.nn.Module`, whose derivatives are still ours."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, final

import torch
from torch.utils.module_tracker import ModuleTracker

from unified_api.backends.torch.arrays import TorchArray, dtype_of, plain
from unified_api.core import ImmediateContext, Tensor, TensorSpec, get_backend, make_spec
from unified_api.core.static import spread
from unified_api.core.types import R
from unified_api.errors import DTypeError, TraceError
from unified_api.export.flat_graph import FlatGraph, flat_graph, purely
from unified_api.tracing.graph import Graph, Parameter
from unified_api.tracing.training_mode import has_training_branch

_tracker = ModuleTracker()  # never entered: it only says whether a backward pass is running


@final
class GraphModule(torch.nn.Module):  # type: ignore[misc]
    """See `ua.export.to_torch`."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph, self._names = graph, [f"variable_{i}" for i in range(len(graph.variables))]
        for name, variable in zip(self._names, graph.variables):
            value = _as_torch(variable.value).clone(memory_format=torch.contiguous_format)
            if variable.trainable and variable.spec.inexact:
                self.register_parameter(name, torch.nn.Parameter(value))
            else:
                self.register_buffer(name, value)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        # `torch.compile` is to call the graph, and not to trace our interpreter.
        run = torch.compiler.disable(self._run) if torch.compiler.is_compiling() else self._run
        return run(args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        graph, state = self._graph, self._state()
        if not self.training and (graph._writes or has_training_branch(graph._captures)):
            raise TraceError(
                f"eval() cannot switch off what graph {graph.name!r} does in training: it draws "
                "random numbers or assigns variables, as dropout and batch statistics do, or one "
                "of its layers read `self.training`. Call "
                "assign_variables() here and eval() on the ua model, then trace and export that. "
                "If the graph is meant to run as it is, call train() on this module."
            )
        if graph._writes and _tracker.is_bw:
            raise TraceError(
                f"graph {graph.name!r} draws random numbers or assigns variables, so it cannot run "
                "again in a backward pass. Use ua.remat in the model in place of checkpoint."
            )
        inputs = list(map(self._checked, graph.parameters, graph._match(args, kwargs)))
        # Autograd must find those that it keeps unchanged.
        inputs += [x.clone() if i in graph._written else x for i, x in enumerate(state)]
        wanted = tuple([x.requires_grad and torch.is_grad_enabled() for x in inputs])
        flat = _isolated(self._specialized, tuple(map(_spec, inputs)), wanted)
        outputs, count = _Call.apply(flat, *inputs), len(graph.outputs)
        for index, value in zip(graph._written, outputs[count:]):
            state[index].detach().copy_(value.detach())
        return graph._results.fill([y.clone() for y in outputs[:count]])  # for the caller to keep

    def assign_variables(self) -> None:
        """Give the graph's variables the values that the module has now."""
        for variable, x in zip(self._graph.variables, self._state()):
            variable.assign(Tensor(TorchArray(plain(x).clone()), variable.spec))

    def _state(self) -> list[torch.Tensor]:
        state = [getattr(self, name) for name in self._names]
        for name, x, variable in zip(self._names, state, self._graph.variables):
            if dtype_of(x) != variable.dtype:
                raise DTypeError(
                    f"graph {self._graph.name!r} was traced with {name} as {variable.dtype}, but "
                    f"the module's is now {x.dtype}; trace it again in that dtype"
                )
        return state

    def _checked(self, parameter: Parameter, value: Any) -> torch.Tensor:
        if not isinstance(value, torch.Tensor):
            return _as_torch(self._graph._checked(parameter, value)).clone()
        self._graph._checked(parameter, Tensor(None, _spec(value)))
        return value

    @functools.cached_property
    def _specialized(self) -> Any:
        return functools.lru_cache(maxsize=128)(functools.partial(_specialize, self._graph))

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in super().__getstate__().items() if name != "_specialized"}

    def extra_repr(self) -> str:
        return repr(self._graph.name)


def _specialize(graph: Graph, specs: Sequence[TensorSpec], wanted: tuple[bool, ...]) -> FlatGraph:
    """From the arguments and the state to the results, what is assigned, and the residuals."""
    count = len(graph.parameters)

    def run(*inputs: Tensor) -> list[Tensor]:
        outputs, state = purely(graph, graph._program, inputs[:count], inputs[count:])
        return [*outputs, *(state[index] for index in graph._written)]

    flat = flat_graph(run, specs)
    return flat.saving(wanted) if any(wanted) else flat


@final
class _Call(torch.autograd.Function):  # type: ignore[misc]
    """Runs a flat graph. Each of its rules runs another, so there is no highest order."""

    @staticmethod
    def forward(flat: FlatGraph, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        tensors = [Tensor(TorchArray(plain(x)), _spec(x)) for x in inputs]
        # These may be inputs, constants or each other, so whoever hands them on copies them.
        return tuple([_as_torch(y).detach() for y in _isolated(flat.graph._run, tensors)])

    @staticmethod
    def setup_context(context: Any, inputs: Any, outputs: Sequence[torch.Tensor]) -> None:
        context.flat, *tensors = inputs
        context.save_for_backward(*tensors, *outputs)
        context.save_for_forward(*tensors)
        context.set_materialize_grads(False)

    @staticmethod
    def backward(context: Any, *cotangents: torch.Tensor | None) -> tuple[Any, ...]:
        wanted, given = context.needs_input_grad[1:], tuple([g is not None for g in cotangents])
        pullback = _isolated(context.flat.pullback, wanted, given, True)
        # PyTorch's complex cotangents are the conjugates of ours.
        seeds = [g.conj() for g in cotangents if g is not None]
        found = _Call.apply(pullback, *context.saved_tensors, *seeds)
        return None, *spread([g.conj().clone() for g in found], wanted)

    @staticmethod
    def jvp(context: Any, _: None, *tangents: torch.Tensor | None) -> tuple[Any, ...]:
        flat, given = context.flat, tuple([t is not None for t in tangents])
        inputs = (*context.saved_tensors[: len(given)], *compress(tangents, given))
        found = _Call.apply(_isolated(flat.pushforward, given), *inputs)
        return tuple(spread([t.clone() for t in found], [y.inexact for y in flat.graph.outputs]))

    @staticmethod
    def vmap(info: Any, axes: Any, flat: FlatGraph, *inputs: torch.Tensor) -> tuple[Any, Any]:
        outputs = _Call.apply(_isolated(flat.mapped, axes[1:], info.batch_size), *inputs)
        return outputs, (0,) * len(outputs)


def _spec(x: torch.Tensor) -> TensorSpec:
    return make_spec(tuple(x.shape), dtype_of(x))


def _as_torch(x: Tensor) -> torch.Tensor:
    return get_backend("torch").accept(x._data).tensor


def _isolated(function: Callable[..., R], *args: Any) -> R:
    """Call it on PyTorch's backend and under no tape or trace, as autograd's own thread would."""

    def run() -> R:
        with ImmediateContext("torch"):
            return function(*args)

    return contextvars.Context().run(run)
