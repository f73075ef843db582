"""`Graph`, a program with what ties it to Python, and `TracingContext`, which makes one."""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Self, final

from unified_api._migration.graphs import stop_gradients_at_assignments
from unified_api.core import (
    Cell,
    ImmediateContext,
    Kernel,
    Node,
    Program,
    Tensor,
    Tensors,
    TensorSpec,
    Tree,
    current,
    other_threads,
    shapes_agree,
)
from unified_api.core.context import AbstractContext, contained, run_under
from unified_api.core.equality import static_key
from unified_api.core.jax_traces import involves_jax
from unified_api.core.lowering import lower
from unified_api.core.overwriting import call_overwriting
from unified_api.core.static import SLOT, Template, split
from unified_api.core.tensor import Successor
from unified_api.core.trees import leaf, leaves_like
from unified_api.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError, TraceError
from unified_api.ops.markers import reassign, stop_gradient_op
from unified_api.ops.shapes import ensure_shape
from unified_api.ops.tensor.casting import asarray
from unified_api.ops.tensor.conversion import arrays_to_tensors, promote, scalar_type, to_tensor
from unified_api.ops.tensor.idle_gradient import idle_positions, marked_idle
from unified_api.ops.variable import Variable
from unified_api.tracing.assumptions import Assumptions, repeats_of
from unified_api.tracing.builder import Builder, simplify, specialize
from unified_api.tracing.dot import dot_text, picture
from unified_api.tracing.records import adapted


class Parameter(NamedTuple):
    """One input of a graph."""

    name: str
    spec: TensorSpec
    attrs: Mapping[str, Any]


@leaf
@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """An immutable, typed computation. Call it like the function that it was traced from.

    >>> ua.function(lambda x: x * 2 + 1).trace(ua.TensorSpec((None,), ua.float32))
    graph '<lambda>':
      %0 = parameter 'x' : tensor<?xf32>
      %1 = constant 2.0 : tensor<f32>
      %2 = constant 1.0 : tensor<f32>
      %3 = multiply(%0, %1) : tensor<?xf32>
      %4 = add(%3, %2) : tensor<?xf32>
      return %4
    """

    name: str
    parameters: tuple[Parameter, ...]
    # The program takes the parameters, then the captures, then the values of the variables read.
    # It gives the results, then new values for the variables written, which are all read too.
    _program: Program
    _arguments: Template  # of (args, kwargs)
    _results: Template
    _captures: tuple[Tensor, ...]
    _reads: tuple[Variable, ...]
    _writes: tuple[Variable, ...]
    _names: tuple[str, ...] = ()  # of the function's positional parameters, if they are known
    _idle: tuple[int, ...] = ()  # the results that are idle gradients
    _assignments_refuse_gradients: bool = False  # only old files and pickles leave it false
    _assumptions: Assumptions | None = None  # about this process's tensors, so no copy has them

    def __post_init__(self) -> None:
        if not self._assignments_refuse_gradients:
            object.__setattr__(self, "_program", stop_gradients_at_assignments(self._program))
            object.__setattr__(self, "_assignments_refuse_gradients", True)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The specs of the parameters."""
        return tuple(parameter.spec for parameter in self.parameters)

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The specs of the tensors among the results."""
        specs = self._program.output_specs
        return specs[: len(specs) - len(self._writes)]

    @property
    def nodes(self) -> tuple[Node, ...]:
        """The ops, in the order in which they run."""
        return self._program.nodes

    @property
    def variables(self) -> tuple[Variable, ...]:
        """The variables that it reads or assigns, generators' included, in order of first use."""
        return self._reads

    def __call__(self, /, *args: Tree, **kwargs: Tree) -> Any:
        return self._run(list(map(self._checked, self.parameters, self._match(args, kwargs))))

    def _match(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """What was passed for each parameter."""
        structure = self._arguments.structure
        args, kwargs = self._as_traced(args, kwargs)
        what = f"graph {self.name!r}: the (positional, keyword) arguments"
        try:
            given = leaves_like(structure, (args, kwargs), what)
        except ArgumentTypeError:  # a loaded graph does not know the caller's own classes
            example = structure.unflatten(self._arguments.leaves)
            given = leaves_like(structure, adapted(example, (args, kwargs)), what)
        values = []
        for traced, value in zip(self._arguments.leaves, given):
            if traced is SLOT:
                values.append(value)
            elif static_key(traced) != static_key(value):
                raise ArgumentError(
                    f"graph {self.name!r} was traced with the static argument {traced!r} but got "
                    f"{value!r}; trace it again, or name that argument in `dynamic`"
                )
        return values

    def _as_traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """The arguments, each by position or by keyword as it was when the graph was traced."""
        positional, keywords = self._arguments.structure.children()
        count, traced = positional.num_children, keywords.entries()
        if len(args) == count:
            return args, kwargs
        names = self._names
        if not names:  # from `add_parameter`, or a file of the first release
            given = self._arguments.fill([parameter.name for parameter in self.parameters])[0]
            names = tuple([x if type(x) is str else "" for x in given])
        if len(args) < count:
            wanted = names[len(args) : count]
            if len(args) + len(wanted) < count or not set(wanted) <= kwargs.keys():
                return args, kwargs
            rest = {name: x for name, x in kwargs.items() if name not in wanted}
            return (*args, *map(kwargs.get, wanted)), rest
        following = [*names[count:], *(name for name in traced if name not in (*names, *kwargs))]
        moved = dict(zip(following, args[count:]))
        if len(moved) < len(args) - count or moved.keys() & kwargs.keys():
            return args, kwargs
        return args[:count], kwargs | moved

    def _checked(self, parameter: Parameter, value: Any) -> Tensor:
        name, spec, _ = parameter
        where = f"graph {self.name!r}: parameter {name!r}"
        if scalar_type(value):
            x = promote(where, spec.dtype, value)[0]
        elif isinstance(value, list | tuple) and spec.inexact:  # Python numbers, which are weak
            x = asarray(value, dtype=spec.dtype)
        else:
            x = to_tensor(value)
        if x.dtype is not spec.dtype:
            raise DTypeError(f"{where} is {spec.dtype}, got {x.dtype}; convert it with astype")
        if not shapes_agree(x.shape, spec.shape):
            raise ShapeError(
                f"{where} has shape {spec.shape}, got {x.shape}; trace with None for a free size"
            )
        return x if x.spec.static else ensure_shape(x, spec.shape)

    def _run(
        self,
        arguments: Sequence[Tensor],
        captures: Sequence[Tensor] | None = None,
        call: Callable[[Program, Tensors], Tensors] | None = None,
    ) -> Any:
        """Call it on checked, flat arguments. Variables change only once all has succeeded."""
        context, program = current(), self._program
        inputs = (*arguments, *(self._captures if captures is None else captures))
        if self._assumptions is not None and captures is None:
            self._assumptions.check(self.name, inputs)
        if not (program.settled or context.tracing):
            program = specialize(program, [x.spec for x in (*inputs, *self._reads)])
        if self._writes and not call and (kernel := self._in_place(program, context)):
            arrays = call_overwriting(kernel, context.backend, inputs, self._reads, self._written)  # type: ignore[attr-defined]
            return self._as_results(list(map(Tensor, arrays, program.output_specs)))
        if self._writes and type(context) is not ImmediateContext:
            for variable in self._replaced:  # no gradient can reach what was assigned before
                context.write(variable, stop_gradient_op(context.read(variable)))
        if self._reads:
            inputs += tuple(map(context.read, self._reads))
        outputs = (call or context.call)(program, inputs)
        if self._writes:
            count = len(outputs) - len(self._writes)
            for variable, value in zip(self._writes, outputs[count:]):
                context.write(variable, Successor(value))
            outputs = outputs[:count]
        return self._as_results(outputs)

    def _as_results(self, outputs: Sequence[Tensor]) -> Any:
        return self._results.fill(marked_idle(outputs, self._idle) if self._idle else outputs)

    def _fits(self, arguments: Sequence[Tensor]) -> bool:
        """Whether the tensors that its tapes watch are repeated as they were in the trace."""
        assumptions = self._assumptions
        return assumptions is None or assumptions.has_same_repeats((*arguments, *self._captures))

    def _in_place(self, program: Program, context: AbstractContext) -> Kernel | None:
        """Code that overwrites the variables, if the backend has that and no tape could notice."""
        if (
            type(context) is not ImmediateContext
            or other_threads.everywhere
            or not self._overwrites
        ):
            return None
        if involves_jax(self._writes):
            return None
        backend, overwrites = context.backend, self._overwrites
        make = lambda: [backend._overwriting(lower(program, backend.supports), overwrites)]
        return program.derive((backend, self._written), make)[0]

    @functools.cached_property
    def _written(self) -> tuple[int, ...]:
        places = {variable: index for index, variable in enumerate(self._reads)}
        return tuple([places[variable] for variable in self._writes])

    @functools.cached_property
    def _overwrites(self) -> dict[int, int]:
        """The input that each last output replaces. A user's kernel could wait for one's reader."""
        if calls_back(self._program):
            return {}
        first = len(self._program.inputs) - len(self._reads)
        return {y: first + x for y, x in enumerate(self._written, len(self.outputs))}

    @functools.cached_property
    def _replaced(self) -> list[Variable]:
        """The inexact variables that it assigns without using the values that they had."""
        used = set(self._program.outputs)
        for node in self._program.nodes:
            used.update(node.inputs[:1] if node.op is reassign else node.inputs)
        firsts = dict(zip(reversed(self._reads), reversed(self._program.inputs)))
        return [x for x in self._writes if x.spec.inexact and firsts[x] not in used]

    def _dot(self) -> str:
        variables = {variable: f"variable {i}" for i, variable in enumerate(self._reads)}
        inputs = [str(parameter.name) for parameter in self.parameters]
        inputs += [*["capture"] * len(self._captures), *variables.values()]
        outputs = [f"result {i}" for i in range(len(self.outputs))]
        outputs += [f"assign {variables[variable]}" for variable in self._writes]
        return dot_text(str(self.name), self._program, inputs, outputs)

    def __reduce__(self) -> tuple[Any, ...]:
        fields = [field.name for field in dataclasses.fields(self) if field.name != "_assumptions"]
        name, parameters, *rest = (getattr(self, field) for field in fields)
        return Graph, (name, tuple([x._replace(attrs=dict(x.attrs)) for x in parameters]), *rest)

    def __repr__(self) -> str:
        labels = [f"parameter {parameter.name!r}" for parameter in self.parameters]
        labels += ["capture"] * len(self._captures) + ["variable"] * len(self._reads)
        return "\n  ".join([f"graph {self.name!r}:", *self._program.lines(labels)])

    def _repr_svg_(self) -> str | None:
        """What a notebook shows, if Graphviz is installed."""
        return picture(self._dot())


def calls_back(program: Program) -> bool:
    """Whether it has a custom op, and so runs a user's code."""
    return any(
        (node.op.host and not node.op.effect) or any(map(calls_back, node.programs))
        for node in program.nodes
    )


@final
class TracingContext(Builder):
    """Records ops in place of running them. This is the builder under `function`.

    >>> with ua.TracingContext("double") as context:
    ...     x = context.add_parameter(ua.TensorSpec(None, ua.float32), name="x")
    ...     y = x + x
    >>> context.finalize(y)(2.0)
    Tensor(4., dtype=float32)
    """

    _nested = False
    _entered = 0  # how many traces users have asked for; a test in a traced mode must add to it

    def __init__(self, name: str = "graph") -> None:
        super().__init__(name)
        self._parameters: list[Parameter] = []

    def add_parameter(
        self, spec: TensorSpec, name: str | None = None, attrs: Mapping[str, object] | None = None
    ) -> Tensor:
        """A new input of the graph. `attrs` are notes that the graph keeps and does not read."""
        if not isinstance(spec, TensorSpec):
            raise ArgumentTypeError(f"add_parameter needs a ua.TensorSpec, got {spec!r}")
        name = f"x{len(self._parameters)}" if name is None else name
        self._parameters.append(Parameter(name, spec, MappingProxyType(dict(attrs or {}))))
        return self._input(spec)

    def finalize(self, *results: object) -> Graph:
        """The graph that gives these results: one tree of tensors, or several as a tuple."""
        return self._finalize(results[0] if len(results) == 1 else results or None)

    def _finalize(self, results: object, arguments: Template | None = None) -> Graph:
        with self:  # arrays among the results become its constants
            template, tensors = split(arrays_to_tensors(results), Tensor)
        program = simplify(self._program(list(map(to_tensor, tensors))))
        arguments = arguments or split(((SLOT,) * len(self._parameters), {})).template
        captures = tuple(tensor for tensor, _ in self._captures.values())
        reads: Any = tuple(self._first_values)
        writes: Any = tuple(self._writes)
        graph = Graph(
            name=self.name,
            parameters=tuple(self._parameters),
            _program=program,
            _arguments=arguments,
            _results=template,
            _captures=captures,
            _reads=reads,
            _writes=writes,
            _idle=idle_positions(tensors),
            _assignments_refuse_gradients=True,
            _assumptions=self._assumed(captures),
        )
        self._close()
        return graph

    def _assumed(self, captures: Tensors) -> Assumptions | None:
        positions = {x: index for index, x in enumerate(self._arguments)}
        watched = tuple([positions.get(x, x) for x in self._watched]) if positions else ()
        if not watched and not self._unrecorded:
            return None
        assert self._outside is not None
        inputs = (*self._arguments.values(), *captures)
        repeats = run_under(self._outside, repeats_of, watched, inputs)
        return Assumptions(watched, repeats, tuple(self._unrecorded))

    def __enter__(self) -> Self:
        TracingContext._entered += not self._nested
        return super().__enter__()


@final
class _OtherThreads:
    """Notes what they make of variables while a trace is open, which it would take for constant."""

    def __init__(self) -> None:
        self.stale: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def _missed_read(self, variable: Cell, value: Tensor) -> None:
        self.stale[id(value)] = value

    def _missed_op(self, inputs: Tensors, outputs: Tensors) -> None:
        if any(id(x) in self.stale for x in inputs):
            self.stale.update({id(y): y for y in outputs})

    def _missed_write(self, variable: Cell, value: Tensor) -> None:
        pass

    def _would_miss(self, x: Tensor) -> bool:
        return False


def trace(
    function: Callable[..., Any],
    specs: Sequence[TensorSpec] = (),
    name: str = "graph",
    names: Sequence[str] = (),
    arguments: Template | None = None,
) -> Graph:
    """The graph of a function of one tensor for each spec. It may close over outer traces."""
    context = TracingContext(name)
    context._nested = True

    def record() -> Graph:
        other_threads.join(threads := _OtherThreads())
        with context:
            parameters = map(context.add_parameter, specs, names or itertools.repeat(None))
            graph = context._finalize(function(*parameters), arguments)
        other_threads.leave(threads)
        if any(id(x) in threads.stale for x in graph._captures):
            raise TraceError(
                f"the trace of {name!r} uses what another thread computed from a variable, so it "
                "would keep the value that the variable has now. Read it in the traced thread."
            )
        return graph

    try:
        graph = contained(record)
    finally:
        context._close()
    context._refuse_kept_variables()
    return graph
