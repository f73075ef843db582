"""`Graph`: a program, with what connects it to Python: trees, captured tensors and variables."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, final

from unified_api.core.context import current
from unified_api.core.program import Node, Program
from unified_api.core.spec import TensorSpec, shapes_agree
from unified_api.core.static import SLOT, Template, static_key
from unified_api.core.tensor import Tensor
from unified_api.core.trees import leaf, leaves_like
from unified_api.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError
from unified_api.ops.casting import asarray, promote
from unified_api.ops.conversion import scalar_type, to_tensor
from unified_api.ops.shapes import ensure_shape
from unified_api.ops.variable import Variable
from unified_api.tracing.dot import picture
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

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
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
        count = positional.num_children
        if len(args) > count:
            unnamed = [name for name in keywords.entries() if name not in kwargs]
            if len(args) - count == len(unnamed):
                return args[:count], {**kwargs, **dict(zip(unnamed, args[count:]))}
        elif len(args) < count:
            traced = self._arguments.fill([parameter.name for parameter in self.parameters])[0]
            names = [name for name in traced[len(args) :] if type(name) is str and name in kwargs]
            if len(args) + len(names) == count:
                rest = {name: x for name, x in kwargs.items() if name not in names}
                return (*args, *map(kwargs.get, names)), rest
        return args, kwargs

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

    def _run(self, arguments: Sequence[Tensor], captures: Sequence[Tensor] | None = None) -> Any:
        """Call it on checked, flat arguments. Variables change only once all has succeeded."""
        context, program = current(), self._program
        inputs = (*arguments, *(self._captures if captures is None else captures))
        if self._reads:
            inputs += tuple(map(context.read, self._reads))
        if not (program.static or context.tracing):
            program = specialize(program, [x.spec for x in inputs])
        outputs = context.call(program, inputs)
        if self._writes:
            count = len(outputs) - len(self._writes)
            for variable, value in zip(self._writes, outputs[count:]):
                context.write(variable, value)
            outputs = outputs[:count]
        return self._results.fill(outputs)

    def __repr__(self) -> str:
        labels = [f"parameter {parameter.name!r}" for parameter in self.parameters]
        labels += ["capture"] * len(self._captures) + ["variable"] * len(self._reads)
        return "\n  ".join([f"graph {self.name!r}:", *self._program.lines(labels)])

    def _repr_svg_(self) -> str | None:
        """What a notebook shows, if Graphviz is installed."""
        return picture(self)


def specialize(program: Program, specs: Sequence[TensorSpec]) -> Program:
    """The program for inputs whose shapes are better known."""
    from unified_api.tracing.builder import trace  # which makes graphs, so it imports this module

    key = tuple(specs)
    if key == program.input_specs:
        return program
    return program.derive(key, lambda: trace(lambda *xs: program.replay(xs), key)._program)
