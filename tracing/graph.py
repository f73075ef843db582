"""`Graph`, a program with what ties it to Python."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, final

from unified_api._migration.graphs import stop_gradients_at_assignments
from unified_api.core import (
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
from unified_api.core.context import AbstractContext
from unified_api.core.equality import static_key
from unified_api.core.jax_traces import involves_jax
from unified_api.core.lowering import lower
from unified_api.core.overwriting import call_overwriting
from unified_api.core.static import SLOT, Template
from unified_api.core.tensor import Successor
from unified_api.core.trees import leaf, leaves_like
from unified_api.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError
from unified_api.ops.markers import reassign, stop_gradient_op
from unified_api.ops.shapes import ensure_shape
from unified_api.ops.tensor.casting import asarray
from unified_api.ops.tensor.conversion import promote, scalar_type, to_tensor
from unified_api.ops.tensor.idle_gradient import marked_idle
from unified_api.ops.variable import Variable
from unified_api.tracing.assumptions import Assumptions
from unified_api.tracing.builder import specialize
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
        return self._run(
            list(map(self._checked_argument, self.parameters, self._match_arguments(args, kwargs)))
        )

    def _match_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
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

    def _checked_argument(self, parameter: Parameter, value: Any) -> Tensor:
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
            arrays = call_overwriting(
                kernel, context.backend, inputs, self._reads, self._write_indices
            )  # type: ignore[attr-defined]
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

    def _has_same_aliases(self, arguments: Sequence[Tensor]) -> bool:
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
        return program.derive((backend, self._write_indices), make)[0]

    @functools.cached_property
    def _write_indices(self) -> tuple[int, ...]:
        places = {variable: index for index, variable in enumerate(self._reads)}
        return tuple([places[variable] for variable in self._writes])

    @functools.cached_property
    def _overwrites(self) -> dict[int, int]:
        """The input that each last output replaces. A user's kernel could wait for one's reader."""
        if calls_back(self._program):
            return {}
        first = len(self._program.inputs) - len(self._reads)
        return {y: first + x for y, x in enumerate(self._write_indices, len(self.outputs))}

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
