"""A graph as a pure JAX function, whose gradients are still ours, and as StableHLO."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero
from jax.extend.mlir import ir
from jax.interpreters import mlir

from unified_api.backends.jax.lowering import evaluate, has_native_kernel, prepare
from unified_api.backends.jax.options import exact_jit, with_defaults
from unified_api.core import Array, ImmediateContext, Node, Operand, Program, Tensor, dtypes
from unified_api.core.lowering import lower
from unified_api.core.spec import TensorSpec, make_spec
from unified_api.errors import ArgumentError, BackendError, ShapeError
from unified_api.gradients.cotangents import unmasked
from unified_api.gradients.linearize import linearize
from unified_api.ops.conversion import cast, is_array
from unified_api.tracing.builder import specialize
from unified_api.tracing.graph import Graph, Parameter, trace
from unified_api.tracing.nested.custom_op import custom_vjp_op

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")  # any of which the caller may go on to export for


def as_function(graph: Graph, stateful: bool) -> Callable[..., Any]:
    """See `ua.export.to_jax`."""
    flat, variables = _flat_function("to_jax", graph, stateful), _state_parameters(graph, stateful)

    def call(state: Sequence[Any], /, *args: Any, **kwargs: Any) -> Any:
        if len(state) != len(variables):
            raise ArgumentError(
                f"graph {graph.name!r}: the state needs an array for each of its "
                f"{len(variables)} variables, got {len(state)}"
            )
        given = zip((*variables, *graph.parameters), (*state, *graph._match(args, kwargs)))
        outputs = flat(*[_as_array(graph, parameter, x) for parameter, x in given])
        result = graph._results.fill(outputs[: len(graph.outputs)])
        return (result, tuple(outputs[len(graph.outputs) :])) if stateful else result

    return call if stateful else lambda *args, **kwargs: call((), *args, **kwargs)


def as_stablehlo(
    graph: Graph, args: tuple[Any, ...], kwargs: dict[str, Any], stateful: bool
) -> str:
    """See `ua.export.to_stablehlo`."""
    specs = list(graph.inputs)
    if args or kwargs:
        given = zip(graph.parameters, graph._match(args, kwargs))
        specs = [_spec_of(graph, parameter, value) for parameter, value in given]
    for parameter, spec in zip(graph.parameters, specs):
        if not spec.static:
            raise ShapeError(
                f"to_stablehlo: parameter {parameter.name!r} is {spec}, but every size is needed; "
                "pass the graph's arguments too, as specs or examples"
            )
    for node in _callbacks(lower(graph._program.without_effects, lambda op: True)):
        name = repr(node.attrs.get("op", node.op.name))
        what, fix = (
            f"custom op {name}",
            "give it a kernel in jax.numpy, with custom_op(..., jax=...)",
        )
        if node.op is custom_vjp_op:
            what, fix = (
                f"vjp of the {what}",
                "write it in ua's ops, as custom_op(..., backward=...)",
            )
        raise BackendError(
            f"to_stablehlo: the {what} is Python code, which StableHLO cannot hold; {fix}"
        )
    specs = [*(parameter.spec for parameter in _state_parameters(graph, stateful)), *specs]
    function = jax.jit(_flat_function("to_stablehlo", graph, stateful), keep_unused=True)
    with jax.enable_x64(True):
        # Not `lower`, which in newer JAX turns large constants into extra arguments.
        shapes = [jax.ShapeDtypeStruct(x.dims, x.dtype) for x in specs]
        text = jax.export.export(function)(*shapes).mlir_module()
    with mlir.make_ir_context():  # without its locations, which are paths on this machine
        return str(ir.Module.parse(text).operation.get_asm(enable_debug_info=False))


def _flat_function(name: str, graph: Graph, stateful: bool) -> Callable[..., list[Array]]:
    """From the state and the parameters to the results and the next state."""
    if graph._writes and not stateful:
        raise ArgumentError(
            f"{name}: graph {graph.name!r} assigns a variable or draws random numbers, which a "
            "pure function cannot; pass stateful=True to make that state an argument and a result"
        )
    frozen = [] if stateful else [variable.value for variable in graph.variables]
    count = len(graph.variables) if stateful else 0
    declared = [*(variable.spec for variable in graph.variables[:count]), *graph.inputs]

    def run(*given: Tensor) -> list[Tensor]:
        # The casts are inside, so that JAX sees only the dtypes that its caller has enabled.
        inputs = [cast(x, spec.dtype) for x, spec in zip(given, declared)]
        operands = [*inputs[count:], *graph._captures, *inputs[:count], *frozen]
        program = specialize(graph._program.without_effects, [x.spec for x in operands])
        outputs = program.replay(operands)
        state = dict(zip(graph.variables, inputs[:count]))
        state.update(zip(graph._writes, outputs[len(graph.outputs) :]))
        outputs = (*outputs[: len(graph.outputs)], *state.values())
        return [cast(y, jax.dtypes.canonicalize_dtype(y.dtype)) for y in outputs]

    @functools.lru_cache(maxsize=128)
    def specialized(specs: tuple[TensorSpec, ...], x64: bool) -> _Differentiable:
        return _Differentiable(trace(run, specs), x64)

    def main(*arrays: Array) -> list[Array]:
        x64 = jax.dtypes.canonicalize_dtype(np.float64) == np.float64
        wide = any(spec.dtype in (dtypes.int64, dtypes.uint64) for spec in declared[:count])
        if wide and not x64:
            raise BackendError(
                f"graph {graph.name!r} has 64-bit integer state, such as a Generator's, which JAX "
                "would truncate; call it inside `with jax.enable_x64(True):`"
            )
        return specialized(tuple(make_spec(x.shape, x.dtype) for x in arrays), x64).call(*arrays)

    return main


@final
class _Differentiable:
    """A flat graph as `call`, a JAX function whose backward is another one of these."""

    def __init__(self, graph: Graph, x64: bool) -> None:
        self._graph, self._x64 = graph, x64
        self._program, self._failures = prepare(graph._program.without_effects)
        self._backward_for = functools.cache(self._trace_backward)
        ahead = not any(_callbacks(self._program))
        run = with_defaults(self._evaluate)
        self._jitted = exact_jit(run if x64 else _sealed(run, ahead))
        self.call: jax.custom_vjp[list[Array]] = jax.custom_vjp(self._run)
        self.call.defvjp(self._forward, self._backward, symbolic_zeros=True)

    def _run(self, *arrays: Array) -> list[Array]:
        hidden = [*self._graph._captures, *(variable._value for variable in self._graph.variables)]
        with jax.enable_x64(True):
            outputs: list[Array] = self._jitted(*arrays, *[x._data for x in hidden])
        return outputs

    def _evaluate(self, *arrays: Array) -> list[Array]:
        outputs = evaluate(self._program, *arrays)
        if self._failures is None:
            return outputs
        failed = outputs.pop()[0] != 0
        return [jnp.where(failed, np.nan, y) if y.dtype in dtypes.INEXACT else y for y in outputs]

    def _forward(self, *primals: Any) -> tuple[list[Array], Any]:
        arrays = [primal.value for primal in primals]
        # Only the structure of a residual stays static, so that is what says which are wanted.
        return self.call(*arrays), (arrays, [() if x.perturbed else None for x in primals])

    def _backward(self, residuals: Any, cotangents: Sequence[Array]) -> tuple[Array | None, ...]:
        arrays, marks = residuals
        wanted = tuple(m is not None and x.inexact for m, x in zip(marks, self._graph.inputs))
        pairs = enumerate(zip(cotangents, self._graph.outputs))
        given = {i: g for i, (g, y) in pairs if y.inexact and not isinstance(g, SymbolicZero)}
        backward = self._backward_for(wanted, tuple(given))
        return tuple(backward._graph._results.fill(backward.call(*arrays, *given.values())))

    def _trace_backward(
        self, wanted: tuple[bool, ...], given: tuple[int, ...]
    ) -> "_Differentiable":
        graph = self._graph

        def backward(*tensors: Tensor) -> list[Tensor | None]:
            # JAX's complex cotangents are the engine's, so none is conjugated.
            seeds: Mapping[int, Tensor] = dict(zip(given, tensors[len(wanted) :]))
            cotangents = [seeds.get(index) for index in range(len(graph.outputs))]
            hidden = [*graph._captures, *(variable.value for variable in graph.variables)]
            flags, inputs = (*wanted, *[False] * len(hidden)), [*tensors[: len(wanted)], *hidden]
            found = linearize(graph._program, flags).pull_back(cotangents, flags, inputs)
            return [None if g is None else unmasked(g) for g in found[: len(wanted)]]

        specs = [*graph.inputs, *(graph.outputs[index] for index in given)]
        return _Differentiable(trace(backward, specs), self._x64)


def _sealed(function: Callable[..., list[Array]], ahead: bool) -> Callable[..., list[Array]]:
    """A function that keeps its 64-bit types under a caller who has not enabled them.

    JAX batches and lowers a jitted function after it has returned, outside any `enable_x64`. So
    this one brings its own batching rule and, with `ahead`, is StableHLO by then.
    """

    @custom_vmap
    def call(*arrays: Array) -> Any:
        if not ahead:
            return function(*arrays)
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
        return jax.export.export(jax.jit(function), platforms=_PLATFORMS)(*shapes).call(*arrays)

    @call.def_vmap
    def batch(size: int, batched: Sequence[bool], *arrays: Array) -> Any:
        mapped = jax.vmap(function, tuple(0 if b else None for b in batched), axis_size=size)
        with jax.enable_x64(True):
            outputs = _sealed(mapped, ahead)(*arrays)
        return outputs, [True] * len(outputs)

    return call


def _state_parameters(graph: Graph, stateful: bool) -> list[Parameter]:
    variables = graph.variables if stateful else ()
    return [Parameter(f"state[{i}]", variable.spec, {}) for i, variable in enumerate(variables)]


def _as_array(graph: Graph, parameter: Parameter, value: Any) -> Array:
    """An argument as JAX's array. Without x64, the narrow dtype stands for the wide one."""
    dtype = parameter.spec.dtype
    allowed = jax.dtypes.canonicalize_dtype(dtype)
    if isinstance(value, Operand) or not is_array(value):
        with ImmediateContext("numpy"):  # JAX's backend would keep a tracer for a Python number
            value = graph._checked(parameter, value)._data
    weak = getattr(jax.typeof(value), "weak_type", False)
    if weak and dtypes.promote_types(dtype, dtypes.as_dtype(value.dtype)).kind == dtype.kind:
        value = value.astype(allowed)  # it was a Python number until `jax.jit` traced it
    found = dtype if value.dtype == allowed else value.dtype
    graph._checked(parameter, Tensor(None, TensorSpec(value.shape, found)))
    return jnp.asarray(value, allowed)


def _spec_of(graph: Graph, parameter: Parameter, value: Any) -> TensorSpec:
    if type(value) is TensorSpec and not value.static:
        return value
    x = Tensor(None, value) if type(value) is TensorSpec else value
    return graph._checked(parameter, x).spec


def _callbacks(program: Program) -> Iterator[Node]:
    """The nodes that would call back into Python."""
    for node in program.nodes:
        if node.op.host and not has_native_kernel(node.op, node.attrs):
            yield node
        for nested in node.programs:
            yield from _callbacks(nested)
