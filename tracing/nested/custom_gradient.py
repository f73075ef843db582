"""`custom_gradient`, which replaces the gradient of a function that is written in our ops.

The user's function, its *body*, returns a result and a closure, the *backward*. The body runs as
ordinary code, so the tensors that the backward closes over stay differentiable, which higher
derivatives need. Its results then pass through one `custom_gradient` node. That op is transparent:
it returns its first inputs unchanged, and matters only to gradients. Its rule, in
`gradients/rules/custom.py`, calls the backward in place of differentiating the body.

When a graph is replayed, the closure still holds the tensors of the original trace. So the backward
is traced to a graph of its own, which then runs on the replayed node's inputs.
"""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import (
    Any,
    Concatenate,
    Generic,
    NamedTuple,
    ParamSpec,
    Self,
    TypeAlias,
    final,
    overload,
)

import numpy as np

from unified_api.core import Attrs, ImmediateContext, Layer, Op, Program, TensorSpec, current
from unified_api.core.source import Location
from unified_api.core.static import SLOT, cell_contents, split
from unified_api.core.tensor import Cell, Placeholder, Tensor, Tensors
from unified_api.core.trees import flatten, leaves, leaves_like, map_leaves
from unified_api.core.types import P, R, Tree
from unified_api.errors import ArgumentTypeError, GradientError
from unified_api.ops.inference import demand
from unified_api.ops.markers import stop_gradient_op
from unified_api.ops.tensor.conversion import as_results, to_tensor
from unified_api.ops.variable import Variable
from unified_api.tracing.callables import Wrapper, name_of
from unified_api.tracing.graph import Graph
from unified_api.tracing.guards.purity import purity_checked
from unified_api.tracing.tracing_context import trace

Q = ParamSpec("Q")
Body: TypeAlias = Callable[P, tuple[R, Callable[[Any], Tree]]]

# A backward may call its own function, whose backward does so again, without end. A file or a
# pickle keeps that chain only up to this order of derivative.
MAX_BACKWARD_ORDER = 4
TOO_DEEP_REASON = "backwards that call one another are saved up to order {}"

# How deeply the code that is now being traced is nested in backwards.
_backward_depth: ContextVar[int] = ContextVar("backward_depth", default=0)


@final
class CustomGradient(Wrapper, Generic[P, R]):
    """The function that `custom_gradient` returns. It returns only the result of its body."""

    def __init__(self, body: Body[P, R], surrogate: bool) -> None:
        if not callable(body):
            raise ArgumentTypeError(f"custom_gradient needs something to call, got {body!r}")
        super().__init__(body)
        self.body = body
        self.name = name_of(body)
        self.surrogate = surrogate
        code = getattr(body, "__code__", None)
        self.location = None if code is None else Location(code.co_filename, code.co_firstlineno)

    def _options(self) -> tuple[bool]:
        return (self.surrogate,)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        # Read the variables now. The backward may close over them, and they may be assigned before
        # it runs.
        args = map_leaves(lambda x: x.value if isinstance(x, Variable) else x, as_results(args))
        with _TensorUsage() as usage:
            returned = self.body(*args, **kwargs)
        is_pair = isinstance(returned, tuple) and len(returned) == 2
        if not is_pair or not callable(returned[1]):
            raise ArgumentTypeError(
                f"{self.name}: a custom_gradient function must return (result, backward)"
            )
        result, closure = returned
        result = as_results(result)
        if isinstance(current(), ImmediateContext):  # No tape or trace can ask for a gradient.
            return result

        backward = CustomBackward(self, args, kwargs, result, closure)
        results = _tensors_in(result)
        arguments = _tensors_in(args)
        own_tensors = {*usage.made, *arguments}
        captured = [x for x in dict.fromkeys([*usage.used, *results]) if x not in own_tensors]
        inputs = [*results, *arguments, *captured]
        if current().tracing:  # The graph must keep every tensor that the backward might use.
            listed = set(inputs)
            reachable = [*usage.made, *usage.others, *_closed_over(closure, set())]
            inputs += [x for x in dict.fromkeys(reachable) if x not in listed]
        backward.inputs = tuple(inputs)
        outputs = custom_gradient_op.apply(
            *inputs,
            backward=backward,
            results=len(results),
            arguments=len(arguments),
            captured=len(captured),
        )
        return backward.results.fill(outputs)  # type: ignore[no-any-return]

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: CustomGradient[Concatenate[Any, Q], R], instance: object, owner: type | None = None
    ) -> CustomGradient[Q, R]: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        return CustomGradient(types.MethodType(self.body, instance), self.surrogate)


@overload
def custom_gradient(body: Body[P, R], /, *, surrogate: bool = False) -> CustomGradient[P, R]: ...
@overload
def custom_gradient(*, surrogate: bool = False) -> Callable[[Body[P, R]], CustomGradient[P, R]]: ...
def custom_gradient(body: Body[P, R] | None = None, /, *, surrogate: bool = False) -> Any:
    """Decorate a function that returns `(result, backward)`, so that `backward` is its gradient.

    `backward(g)` takes the gradient with respect to the result, as a tree like the result. It
    returns a tuple with a gradient, or `None`, for each positional argument. If there is only one
    argument, it may return that gradient without the tuple. Keyword arguments get no gradient.

    Both functions are written in this library's ops, so they run in every mode, and higher
    derivatives differentiate `backward`. Forward mode transposes `backward`, which must then be
    linear in `g`. To wrap NumPy code, use `custom_op`.

    Args:
        body: The function or method. Leave it out to pass options, as the example does.
        surrogate: Whether the gradient is meant to differ from the true one, as a straight-through
            estimator's does. The gradient checker then does not count that as a mistake.

    Returns:
        A function with the parameters of `body` that returns only `result`, or without `body` a
        decorator that makes such a function. Differentiating it raises `GradientError` if
        `backward` returns the wrong number of gradients, and `ShapeError` for a wrong shape. It
        also raises `GradientError` if `body` uses a tensor or variable that needs a gradient and is
        not among the positional arguments.

    Raises:
        ArgumentTypeError: If `body` is not callable, or when called does not return such a pair.

    Example:
        >>> @ua.custom_gradient(surrogate=True)
        ... def straight_through_sign(x):
        ...     return ua.sign(x), lambda g: g
        >>> ua.grad(straight_through_sign)(3.0)
        Tensor(1., dtype=float64)
    """
    if body is None:
        return lambda body: CustomGradient(body, surrogate)
    return CustomGradient(body, surrogate)


@final
class CustomBackward:
    """The backward of one call of a `custom_gradient` function. It is an attribute of the node.

    Attributes:
        function: The function that was called.
        kwargs: The keyword arguments of the call.
        arguments: The tree of positional arguments, without its tensors.
        results: The tree of results, without its tensors.
        inputs: The inputs of the node when it was first made. The caller sets them.
    """

    inputs: Tensors

    def __init__(
        self, function: CustomGradient[..., Any], args: Any, kwargs: Any, result: Any, closure: Any
    ) -> None:
        self.function = function
        self.kwargs = kwargs
        self.arguments = split(args, Tensor).template
        self.results, result_tensors = split(result, Tensor)
        self._closure = closure
        self._result_specs = [y.spec for y in result_tensors]
        self._depth = _backward_depth.get()

    def __call__(self, cotangents: Sequence[Tensor], inputs: Tensors) -> list[Tensor | None]:
        """Return a gradient for each tensor among the arguments, given the node's `inputs`."""
        if all(now is original for now, original in zip(inputs, self.inputs)):
            return self._gradients(self._closure, cotangents)
        # The node has been replayed, so the tensors in the closure are out of date.
        return _run_graph(self, cotangents, inputs)

    @functools.cached_property
    def graph(self) -> Graph:
        """The traced closure. It is traced only on demand, as it may call its own function."""

        def run(*cotangents: Tensor) -> list[Tensor | None]:
            return self._gradients(purity_checked(self._closure), cotangents)

        token = _backward_depth.set(self._depth + 1)
        try:
            return trace(run, self._result_specs, f"backward of {self.function.name}")
        finally:
            _backward_depth.reset(token)

    @functools.cached_property
    def sources(self) -> Sequence[Tensor | int]:
        """Each tensor that `graph` captured, or its position if it is among the node's inputs."""
        positions = {x: position for position, x in enumerate(self.inputs)}
        return [positions.get(x, x) for x in self.graph._captures]

    def saved(self) -> SavedBackward:
        """Return the form that a file or a pickle can hold, which has no Python code."""
        function = SavedFunction(self.function.name, self.function.surrogate)
        try:
            graph = self.graph
            sources = self.sources
        except Exception as error:  # The outer graph can still be saved, without this gradient.
            return SavedBackward(function, f"tracing it raised {type(error).__name__}: {error}")
        if any(not isinstance(x, int) and isinstance(x._data, Placeholder) for x in sources):
            return SavedBackward(function, "it uses a traced tensor that it did not close over")
        return SavedBackward(function, dataclasses.replace(graph, _captures=()), sources)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._depth == MAX_BACKWARD_ORDER:
            function = SavedFunction(self.function.name, self.function.surrogate)
            return SavedBackward, (function, TOO_DEEP_REASON.format(self._depth))
        saved = self.saved()
        return SavedBackward, (saved.function, saved._graph, saved.sources)

    def _gradients(
        self, closure: Callable[[Any], Any], cotangents: Sequence[Tensor]
    ) -> list[Tensor | None]:
        """Call the closure, and flatten its gradients to one for each tensor argument."""
        name = self.function.name
        structures = self.arguments.structure.children()
        gradients = closure(self.results.fill(cotangents))
        # The gradient of an only argument may come without a tuple, even if it is a tuple itself.
        if not isinstance(gradients, tuple | list) or [flatten(gradients)[1]] == structures:
            gradients = (gradients,)
        if len(gradients) != len(structures):
            raise GradientError(
                f"{name}: the backward returned {len(gradients)} gradients for {len(structures)} "
                "arguments; return a tuple with one for each, and None for those that have none"
            )
        of_leaves: list[Any] = []
        for index, (structure, gradient) in enumerate(zip(structures, gradients)):
            if gradient is None:
                of_leaves += [None] * structure.num_leaves
            else:
                label = f"{name}: the gradient of argument {index}"
                of_leaves += leaves_like(structure, gradient, label)
        of_tensors = [g for g, leaf in zip(of_leaves, self.arguments.leaves) if leaf is SLOT]
        return [None if g is None else to_tensor(g) for g in of_tensors]

    def __repr__(self) -> str:
        return repr(self.function.name)


class SavedFunction(NamedTuple):
    """What a file knows of a `custom_gradient` function."""

    name: str
    surrogate: bool


@final
class SavedBackward:
    """A `CustomBackward` in the form that a file or a pickle holds.

    Args:
        function: The description of the `custom_gradient` function.
        graph: The traced backward, or the reason why it could not be saved.
        sources: Each tensor that the graph captures, or its position among the node's inputs.

    Attributes:
        kept: Whether there is a graph.
    """

    def __init__(
        self, function: SavedFunction, graph: Graph | str, sources: Sequence[Tensor | int] = ()
    ) -> None:
        self.function = function
        self._graph = graph
        self.sources = sources
        self.kept = isinstance(graph, Graph)

    def __call__(self, cotangents: Sequence[Tensor], inputs: Tensors) -> list[Tensor | None]:
        return _run_graph(self, cotangents, inputs)

    @property
    def graph(self) -> Graph:
        """The traced backward. This raises `GradientError` if it was not saved."""
        if isinstance(self._graph, str):
            raise GradientError(
                f"the file does not hold this backward of custom_gradient {self!r}: {self._graph}. "
                "Differentiate the Python function instead."
            )
        return self._graph

    def __repr__(self) -> str:
        return repr(self.function.name)


def _run_graph(
    backward: CustomBackward | SavedBackward, cotangents: Sequence[Tensor], inputs: Tensors
) -> list[Tensor | None]:
    """Run a backward's graph, with the node's present `inputs` for the tensors that it captured."""
    captures = [inputs[x] if isinstance(x, int) else x for x in backward.sources]
    gradients: list[Tensor | None] = backward.graph._run(cotangents, captures)
    return gradients


def _infer(
    *specs: TensorSpec, backward: object, results: int, arguments: int, captured: int
) -> Sequence[TensorSpec]:
    counts = results, arguments, captured
    demand(
        min(counts) >= 0 and sum(counts) <= len(specs),
        f"it cannot have groups of {counts} inputs among {len(specs)}",
    )
    if isinstance(backward, SavedBackward) and backward.kept:
        _check_saved_backward(backward, specs, results, arguments)
    return specs[:results]


def _check_saved_backward(
    backward: SavedBackward, specs: Sequence[TensorSpec], results: int, arguments: int
) -> None:
    """Check that a backward from a file, which may be damaged, fits the inputs of its node."""
    positions = [x for x in backward.sources if isinstance(x, int)]
    demand(
        all(0 <= position < len(specs) for position in positions),
        f"its backward uses the inputs {positions}, but it has only {len(specs)}",
    )
    graph = backward.graph
    captures = [specs[x] if isinstance(x, int) else x.spec for x in backward.sources]
    given = [*specs[:results], *captures]
    misfit = "its backward does not fit its inputs"
    demand(len(graph.inputs) == results, misfit)
    demand(graph._results.structure.num_children == arguments, misfit)
    demand(all(map(TensorSpec.is_compatible, given, graph._program.input_specs)), misfit)


# Inputs: the body's results, its arguments, the other tensors that it used, and then the tensors
# that only the backward may need. The integer attributes count the first three groups.
custom_gradient_op = Op(
    "custom_gradient",
    _infer,
    attrs={
        "backward": CustomBackward | SavedBackward,
        "results": int,
        "arguments": int,
        "captured": int,
    },
    multiple=True,
    transparent=True,
)


@final
class _TensorUsage(Layer):
    """A context layer that lists the tensors which a body uses and makes.

    Attributes:
        used: The inputs of its ops, through which a gradient could flow.
        made: The outputs of its ops, and its constants.
        others: The inputs of `stop_gradient`, and the values of the variables that it read.
    """

    def __init__(self) -> None:
        self.used: list[Tensor] = []
        self.made: list[Tensor] = []
        self.others: list[Tensor] = []

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        if op is stop_gradient_op:
            self.others.extend(inputs)
        else:
            self.used.extend(inputs)
        outputs = self.parent.execute(op, inputs, attrs)
        self.made.extend(outputs)
        return outputs

    def call(self, program: Program, inputs: Tensors) -> Tensors:
        self.used.extend(inputs)
        given = set(inputs)
        outputs = self.parent.call(program, inputs)
        self.made.extend(y for y in outputs if y not in given)
        return outputs

    def constant(self, array: np.ndarray) -> Tensor:
        tensor = self.parent.constant(array)
        self.made.append(tensor)
        return tensor

    def read(self, variable: Cell) -> Tensor:
        value = self.parent.read(variable)
        self.others.append(value)
        return value


def _tensors_in(tree: Any) -> list[Tensor]:
    return [to_tensor(x) for x in leaves(tree) if isinstance(x, Tensor)]


def _closed_over(value: Any, seen: set[int]) -> Iterator[Tensor]:
    """Yield the tensors in a tree, and those in its functions' closures and default arguments.

    `seen` holds the ids of the other leaves that have been searched, as closures can form cycles.
    """
    for leaf in leaves(value):
        if isinstance(leaf, Tensor):
            yield to_tensor(leaf)
        elif id(leaf) not in seen:
            seen.add(id(leaf))
            if isinstance(leaf, functools.partial):
                yield from _closed_over((leaf.func, leaf.args, leaf.keywords), seen)
            elif isinstance(leaf, types.FunctionType):
                cells = list(map(cell_contents, leaf.__closure__ or ()))
                yield from _closed_over((cells, leaf.__defaults__, leaf.__kwdefaults__), seen)
