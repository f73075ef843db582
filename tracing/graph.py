"""`Graph`: a program, together with what ties it to Python, and the code that calls it.

A program is a pure function from a flat list of tensors to another. A graph adds the trees of the
arguments and results, the *captures* (the tensors that the traced function closed over), and the
variables that it reads and assigns. `tracing_context.py` makes graphs, and `files/` stores them.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, final

import numpy as np

from unified_api._migration.graphs import stop_gradients_at_assignments
from unified_api.core import (
    Backend,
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
from unified_api.core.equality import static_key
from unified_api.core.jax_traces import involves_jax
from unified_api.core.lowering import lower
from unified_api.core.overwriting import call_overwriting
from unified_api.core.static import SLOT, Template
from unified_api.core.tensor import Successor
from unified_api.core.trees import leaf, leaves_like
from unified_api.errors import ArgumentError, DTypeError, ShapeError
from unified_api.ops.markers import reassign, stop_gradient_op
from unified_api.ops.shapes import ensure_shape
from unified_api.ops.tensor.casting import asarray
from unified_api.ops.tensor.conversion import promote, scalar_type, to_tensor
from unified_api.ops.tensor.idle_gradient import marked_idle
from unified_api.ops.variable import Variable
from unified_api.tracing.assumptions import Assumptions
from unified_api.tracing.builder import specialize
from unified_api.tracing.dot import dot_text, render_svg
from unified_api.tracing.records import with_stand_ins


class Parameter(NamedTuple):
    """One tensor input of a graph.

    Attributes:
        name: What the input is called in error messages and pictures.
        spec: The input's shape and dtype.
        attrs: The user's own notes, which the graph keeps and does not read.
    """

    name: str
    spec: TensorSpec
    attrs: Mapping[str, Any]


@leaf
@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """An immutable, typed computation, which is called like the function that it was traced from.

    Do not construct a graph yourself. Get it from `function(f).trace(...)`, from
    `TracingContext.finalize`, or from `load`.

    A call runs on the current backend, and is compiled once for each set of shapes. It can be
    differentiated, mapped, or made part of another trace. Each argument may be passed by position
    or by name. A call raises `ShapeError` or `DTypeError` if a tensor does not fit its parameter,
    `ArgumentTypeError` if the arguments have another structure than the traced ones, and
    `ArgumentError` if an argument that was static has another value.

    Attributes:
        name: The name of the traced function, or of the `TracingContext`.
        parameters: A `(name, spec, attrs)` named tuple for each tensor among the arguments.

    Example:
        >>> graph = ua.function(lambda x: x * 2 + 1).trace(ua.TensorSpec((None,), ua.float32))
        >>> graph
        graph '<lambda>':
          %0 = parameter 'x' : tensor<?xf32>
          %1 = constant 2.0 : tensor<f32>
          %2 = constant 1.0 : tensor<f32>
          %3 = multiply(%0, %1) : tensor<?xf32>
          %4 = add(%3, %2) : tensor<?xf32>
          return %4
        >>> graph([1.0, 2.0])
        Tensor([3., 5.], dtype=float32)
    """

    # Pickles pass these fields by position, so keep their order.
    name: str
    parameters: tuple[Parameter, ...]
    # The program takes the parameters, then the captures, then the values of `_reads`.
    # It returns the results, then new values for `_writes`.
    _program: Program
    # The trees `(args, kwargs)` and of the results, each with a slot in place of every tensor.
    _arguments: Template
    _results: Template
    _captures: tuple[Tensor, ...]
    # The variables that the graph uses, and those among them that it assigns.
    _reads: tuple[Variable, ...]
    _writes: tuple[Variable, ...]
    # The names of the function's positional parameters, if they are known.
    _names: tuple[str, ...] = ()
    # The positions of the results that are gradients of variables which a loss may not have used.
    _idle: tuple[int, ...] = ()
    # Only an old file or pickle leaves this false, and its program is then upgraded.
    _assignments_refuse_gradients: bool = False
    # These are about tensors of this process, so they are neither saved nor pickled.
    _assumptions: Assumptions | None = None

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
        """The variables that the graph reads or assigns, in order of first use.

        A random generator appears as the variable that holds its state.
        """
        return self._reads

    def __call__(self, /, *args: Tree, **kwargs: Tree) -> Any:
        values = self._match_arguments(args, kwargs)
        return self._run(list(map(self._checked_argument, self.parameters, values)))

    def _match_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Return the value that a call passes for each parameter, and check its static values."""
        structure = self._arguments.structure
        call = self._arrange_as_traced(args, kwargs)
        try:
            given = structure.flatten_up_to(call)
        except ValueError:
            what = f"graph {self.name!r}: the (positional, keyword) arguments"
            # A loaded graph may have stand-ins where the caller passes its own classes.
            example = structure.unflatten(self._arguments.leaves)
            given = leaves_like(structure, with_stand_ins(call, like=example), what)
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

    def _arrange_as_traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """Return `(args, kwargs)` with each argument positional or named as it was in the trace.

        A call that cannot be so arranged is returned unchanged, and then fails to match.
        """
        count = self._positional_count
        if len(args) == count:
            return args, kwargs
        _, keywords = self._arguments.structure.children()
        names = self._positional_names()

        if len(args) < count:  # some keywords must become positional
            missing = names[len(args) : count]
            if len(names) < count or not set(missing) <= kwargs.keys():
                return args, kwargs
            other_keywords = {name: x for name, x in kwargs.items() if name not in missing}
            return (*args, *map(kwargs.get, missing)), other_keywords

        # The extra positional arguments must become keywords.
        extra = args[count:]
        unfilled = [name for name in keywords.entries() if name not in (*names, *kwargs)]
        named = dict(zip([*names[count:], *unfilled], extra))
        if len(named) < len(extra) or named.keys() & kwargs.keys():
            return args, kwargs
        return args[:count], kwargs | named

    @functools.cached_property
    def _positional_count(self) -> int:
        positional, _ = self._arguments.structure.children()
        return int(positional.num_children)

    def _positional_names(self) -> tuple[str, ...]:
        """Return the names by which positional arguments may be passed, with "" where unknown."""
        if self._names:
            return self._names
        # The graph was built with `add_parameter`, or saved by version 0.1.0. An argument that is
        # a single tensor has the name of its parameter.
        args, _ = self._arguments.fill([parameter.name for parameter in self.parameters])
        return tuple([x if type(x) is str else "" for x in args])

    def _checked_argument(self, parameter: Parameter, value: Any) -> Tensor:
        """Return the value as a tensor, after checking that it fits the parameter's spec."""
        name, spec, _ = parameter
        # These two cases are the usual ones, and the general checks take longer than a small call.
        if type(value) is Tensor and value.spec is spec and spec.static:
            return value
        is_exact_array = type(value) is np.ndarray and value.dtype is spec.dtype
        if is_exact_array and value.shape == spec.shape and type(current()) is ImmediateContext:
            return Tensor(value.view(), spec, borrowed=True)
        where = f"graph {self.name!r}: parameter {name!r}"
        # Python numbers have no dtype of their own, so they take the parameter's.
        if scalar_type(value):
            (x,) = promote(where, spec.dtype, value)
        elif isinstance(value, list | tuple) and spec.inexact:
            x = asarray(value, dtype=spec.dtype)
        else:
            x = to_tensor(value)
        if x.dtype is not spec.dtype:
            raise DTypeError(f"{where} is {spec.dtype}, got {x.dtype}; convert it with astype")
        if not shapes_agree(x.shape, spec.shape):
            raise ShapeError(
                f"{where} has shape {spec.shape}, got {x.shape}; "
                "trace with None for a size that may vary"
            )
        return x if x.spec.static else ensure_shape(x, spec.shape)

    def _run(
        self,
        arguments: Sequence[Tensor],
        captures: Sequence[Tensor] | None = None,
        call: Callable[[Program, Tensors], Tensors] | None = None,
    ) -> Any:
        """Run the graph and return its tree of results. Variables change only if all succeeds.

        Every call of a compiled function comes here, so each step is skipped unless it is needed.

        Args:
            arguments: A tensor for each parameter, already checked.
            captures: Tensors to use in place of the graph's own captures.
            call: What runs the program, in place of the current context.
        """
        context = current()
        program = self._program
        inputs = (*arguments, *(self._captures if captures is None else captures))
        if self._assumptions is not None and captures is None:
            self._assumptions.check(self.name, inputs)
        if not (program.settled or context.tracing):
            program = specialize(program, [x.spec for x in (*inputs, *self._reads)])

        if self._writes:
            if type(context) is not ImmediateContext:
                # A gradient must not reach what was assigned to these variables before this call.
                for variable in self._replaced_variables:
                    context.write(variable, stop_gradient_op(context.read(variable)))
            elif call is None:
                backend = context.backend
                kernel = self._in_place_kernel(program, backend)
                if kernel is not None:
                    written = self._write_indices
                    arrays = call_overwriting(kernel, backend, inputs, self._reads, written)
                    return self._result_tree(list(map(Tensor, arrays, program.output_specs)))

        if self._reads:
            inputs += tuple(map(context.read, self._reads))
        outputs = (call or context.call)(program, inputs)
        if self._writes:
            result_count = len(outputs) - len(self._writes)
            for variable, value in zip(self._writes, outputs[result_count:]):
                context.write(variable, Successor(value))
            outputs = outputs[:result_count]
        return self._result_tree(outputs)

    def _result_tree(self, outputs: Sequence[Tensor]) -> Any:
        """Return the tree of results, marking each gradient of a possibly unused variable."""
        return self._results.fill(marked_idle(outputs, self._idle) if self._idle else outputs)

    def _has_same_aliases(self, arguments: Sequence[Tensor]) -> bool:
        """Return whether each tensor that a tape watches is at the same inputs as when traced."""
        assumptions = self._assumptions
        return assumptions is None or assumptions.has_same_aliases((*arguments, *self._captures))

    def _in_place_kernel(self, program: Program, backend: Backend) -> Kernel | None:
        """Return a kernel that overwrites the variables' memory, if that is possible and safe."""
        # A tape or a trace that is open in any thread could still need the old values.
        if other_threads.open_followers or not self._overwrites or involves_jax(self._writes):
            return None
        overwrites = self._overwrites

        def make() -> list[Kernel | None]:
            kernel = backend._overwriting(lower(program, backend.supports), overwrites)
            return [kernel and backend._quickened(kernel)]  # `derive` cannot cache a bare `None`

        (kernel,) = program.derive((backend, self._write_indices), make)
        return kernel

    @functools.cached_property
    def _write_indices(self) -> tuple[int, ...]:
        """The index in `_reads` of each variable in `_writes`."""
        indices = {variable: index for index, variable in enumerate(self._reads)}
        return tuple([indices[variable] for variable in self._writes])

    @functools.cached_property
    def _overwrites(self) -> dict[int, int]:
        """For each output that is a variable's new value, the input whose memory it may take.

        Both are given by position. A graph with a custom op overwrites nothing. The variables are
        locked during the call, and the user's kernel could wait for a thread that reads them.
        """
        if calls_back(self._program):
            return {}
        first_variable = len(self._program.inputs) - len(self._reads)
        new_values = enumerate(self._write_indices, start=len(self.outputs))
        return {output: first_variable + index for output, index in new_values}

    @functools.cached_property
    def _replaced_variables(self) -> list[Variable]:
        """The float and complex variables that the graph assigns without using their old values."""
        used = set(self._program.outputs)
        for node in self._program.nodes:
            # The second input of `reassign` is the old value, which only directs the gradient.
            used.update(node.inputs[:1] if node.op is reassign else node.inputs)
        old_values = dict(zip(reversed(self._reads), reversed(self._program.inputs)))
        return [x for x in self._writes if x.spec.inexact and old_values[x] not in used]

    def _dot(self) -> str:
        """Return the graph in Graphviz's DOT language."""
        variables = {variable: f"variable {i}" for i, variable in enumerate(self._reads)}
        inputs = [str(parameter.name) for parameter in self.parameters]
        inputs += ["capture"] * len(self._captures)
        inputs += variables.values()
        outputs = [f"result {i}" for i in range(len(self.outputs))]
        outputs += [f"assign {variables[variable]}" for variable in self._writes]
        return dot_text(str(self.name), self._program, inputs, outputs)

    def __reduce__(self) -> tuple[Any, ...]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        del fields["_assumptions"]
        # A read-only view of a dict cannot be pickled.
        fields["parameters"] = tuple([x._replace(attrs=dict(x.attrs)) for x in self.parameters])
        return Graph, tuple(fields.values())

    def __repr__(self) -> str:
        labels = [f"parameter {parameter.name!r}" for parameter in self.parameters]
        labels += ["capture"] * len(self._captures) + ["variable"] * len(self._reads)
        return "\n  ".join([f"graph {self.name!r}:", *self._program.lines(labels)])

    def _repr_svg_(self) -> str | None:
        """Return the picture that a notebook shows, if Graphviz is installed."""
        return render_svg(self._dot())


def calls_back(program: Program) -> bool:
    """Return whether the program has a custom op at any depth, and so runs a user's Python code."""
    for node in program.nodes:
        is_custom_op = node.op.host and not node.op.effect
        if is_custom_op or any(map(calls_back, node.programs)):
            return True
    return False
