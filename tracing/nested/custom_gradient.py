"""`custom_gradient`: a function in our ops, with a backward of the user's own.

The body runs as any code does, so what the backward closes over stays differentiable. One
transparent node then takes over the gradient of its results.
"""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Generic, NamedTuple, TypeAlias, final, overload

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

Body: TypeAlias = Callable[P, tuple[R, Callable[[Any], Tree]]]

# A backward may call its own function, whose backward does so again, without end.
MAX_BACKWARD_ORDER = 4
TOO_DEEP_REASON = "backwards that call one another are saved up to order {}"
_order: ContextVar[int] = ContextVar("order", default=0)


@final
class CustomGradient(Wrapper, Generic[P, R]):
    """What `custom_gradient` returns."""

    def __init__(self, body: Body[P, R], surrogate: bool) -> None:
        if not callable(body):
            raise ArgumentTypeError(f"custom_gradient needs something to call, got {body!r}")
        super().__init__(body)
        self.body, self.name, self.surrogate = body, name_of(body), surrogate
        code = getattr(body, "__code__", None)
        self.location = code and Location(code.co_filename, code.co_firstlineno)

    def _options(self) -> tuple[bool]:
        return (self.surrogate,)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        # The backward may close over these, and runs after the caller has gone on.
        args = map_leaves(lambda x: x.value if isinstance(x, Variable) else x, as_results(args))
        with _Observer() as seen:
            returned = self.body(*args, **kwargs)
        if not (isinstance(returned, tuple) and len(returned) == 2 and callable(returned[1])):
            raise ArgumentTypeError(
                f"{self.name}: a custom_gradient function must return (result, backward)"
            )
        result = as_results(returned[0])
        if isinstance(current(), ImmediateContext):
            return result
        call = CustomBackward(self, args, kwargs, result, returned[1])
        results, arguments = _tensors(result), _tensors(args)
        inside = {*seen.made, *arguments}
        captured = [x for x in dict.fromkeys([*seen.used, *results]) if x not in inside]
        inputs = [*results, *arguments, *captured]
        if current().tracing:  # the graph must keep all that the backward might ask for
            listed = set(inputs)
            reachable = [*seen.made, *seen.stopped, *_closed_over(returned[1], set())]
            inputs += [x for x in dict.fromkeys(reachable) if x not in listed]
        call.inputs = tuple(inputs)
        counts = {"results": len(results), "arguments": len(arguments), "captured": len(captured)}
        return call.results.fill(custom_gradient_op.apply(*inputs, backward=call, **counts))  # type: ignore[no-any-return]

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        return CustomGradient(types.MethodType(self.body, instance), self.surrogate)


@overload
def custom_gradient(body: Body[P, R], /, *, surrogate: bool = False) -> CustomGradient[P, R]: ...
@overload
def custom_gradient(*, surrogate: bool = False) -> Callable[[Body[P, R]], CustomGradient[P, R]]: ...
def custom_gradient(body: Body[P, R] | None = None, /, *, surrogate: bool = False) -> Any:
    """Decorate a function that returns `(result, backward)`.

    `backward(g)` returns a gradient, or `None`, for each positional argument; for one argument it
    may return it bare. `surrogate` tells the checker that it is not meant to be the true gradient.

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
    """The backward of one call of a `custom_gradient` function."""

    inputs: Tensors  # of the node, as they were when the closure was made

    def __init__(
        self, function: CustomGradient[..., Any], args: Any, kwargs: Any, result: Any, closure: Any
    ) -> None:
        self.function, self.kwargs, self._closure = function, kwargs, closure
        self.arguments = split(args, Tensor).template
        self.results, results = split(result, Tensor)
        self._specs, self._order = [y.spec for y in results], _order.get()

    def __call__(self, cotangents: Sequence[Tensor], inputs: Tensors) -> list[Tensor | None]:
        """A gradient for each tensor among the arguments."""
        if all(now is then for now, then in zip(inputs, self.inputs)):
            return self._gradients(self._closure, cotangents)
        # The node has been replayed, so the closure's own tensors are out of date.
        return _run_graph(self, cotangents, inputs)

    @functools.cached_property
    def graph(self) -> Graph:
        """The closure, traced on first need, since it may call the function itself."""
        token = _order.set(self._order + 1)
        try:
            return trace(self._run_watched, self._specs, f"backward of {self.function.name}")
        finally:
            _order.reset(token)

    def saved(self) -> SavedBackward:
        """What a file or a copy can keep of it, with no Python code."""
        function = SavedFunction(self.function.name, self.function.surrogate)
        try:
            graph, sources = self.graph, self.sources
        except Exception as error:  # the graph in memory cannot be differentiated here either
            return SavedBackward(function, f"tracing it raised {type(error).__name__}: {error}")
        if any(not isinstance(x, int) and isinstance(x._data, Placeholder) for x in sources):
            return SavedBackward(function, "it uses a traced tensor that it did not close over")
        return SavedBackward(function, dataclasses.replace(graph, _captures=()), sources)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._order == MAX_BACKWARD_ORDER:
            function = SavedFunction(self.function.name, self.function.surrogate)
            return SavedBackward, (function, TOO_DEEP_REASON.format(self._order))
        saved = self.saved()
        return SavedBackward, (saved.function, saved._graph, saved.sources)

    @functools.cached_property
    def sources(self) -> Sequence[Tensor | int]:
        """What `graph` captured: each a position among the node's inputs, or another tensor."""
        positions = {x: position for position, x in enumerate(self.inputs)}
        return [positions.get(x, x) for x in self.graph._captures]

    def _run_watched(self, *cotangents: Tensor) -> list[Tensor | None]:
        return self._gradients(purity_checked(self._closure), cotangents)

    def _gradients(
        self, closure: Callable[[Any], Any], cotangents: Sequence[Tensor]
    ) -> list[Tensor | None]:
        name, positions = self.function.name, self.arguments.structure.children()
        returned = closure(self.results.fill(cotangents))
        bare = not isinstance(returned, tuple | list) or [flatten(returned)[1]] == positions
        gradients = (returned,) if bare else returned
        if len(gradients) != len(positions):
            raise GradientError(
                f"{name}: the backward returned {len(gradients)} gradients for {len(positions)} "
                "arguments; return a tuple with one for each, and None for those that have none"
            )
        flat: list[Any] = []
        for index, (structure, gradient) in enumerate(zip(positions, gradients)):
            what = f"{name}: the gradient of argument {index}"
            missing = [None] * structure.num_leaves
            flat += missing if gradient is None else leaves_like(structure, gradient, what)
        found = [g for g, leaf in zip(flat, self.arguments.leaves) if leaf is SLOT]
        return [None if g is None else to_tensor(g) for g in found]

    def __repr__(self) -> str:
        return repr(self.function.name)


class SavedFunction(NamedTuple):
    """What a file knows of a `custom_gradient` function."""

    name: str
    surrogate: bool


@final
class SavedBackward:
    """A `CustomBackward` from a file: its graph, or the reason why the file lacks one."""

    def __init__(
        self, function: SavedFunction, graph: Graph | str, sources: Sequence[Tensor | int] = ()
    ) -> None:
        self.function, self._graph, self.sources = function, graph, sources
        self.kept = isinstance(graph, Graph)

    def __call__(self, cotangents: Sequence[Tensor], inputs: Tensors) -> list[Tensor | None]:
        return _run_graph(self, cotangents, inputs)

    @property
    def graph(self) -> Graph:
        if isinstance(self._graph, str):
            raise GradientError(
                f"the file does not hold this backward of custom_gradient {self!r}: {self._graph}. "
                "Differentiate the Python function instead."
            )
        return self._graph

    def __repr__(self) -> str:
        return repr(self.function.name)


def _infer(
    *specs: TensorSpec, backward: object, results: int, arguments: int, captured: int
) -> Sequence[TensorSpec]:
    counts = results, arguments, captured
    demand(min(counts) >= 0 and sum(counts) <= len(specs), f"it has no {counts} inputs")
    if isinstance(backward, SavedBackward) and backward.kept:
        graph, positions = backward.graph, [x for x in backward.sources if isinstance(x, int)]
        demand(all(0 <= i < len(specs) for i in positions), f"it has no inputs {positions}")
        sources = [specs[x] if isinstance(x, int) else x.spec for x in backward.sources]
        given, taken = [*specs[:results], *sources], graph._program.input_specs
        counted = len(graph.inputs), graph._results.structure.num_children
        fits = counted == (results, arguments) and all(map(TensorSpec.is_compatible, given, taken))
        demand(fits, "its backward does not fit its inputs")
    return specs[:results]


# Inputs: the body's results, its arguments, the other tensors that it used, and then those that
# only the backward may need. The attributes count the first three groups.
_ATTRS = {
    "backward": CustomBackward | SavedBackward,
    "results": int,
    "arguments": int,
    "captured": int,
}
custom_gradient_op = Op("custom_gradient", _infer, attrs=_ATTRS, multiple=True, transparent=True)


def _run_graph(
    backward: CustomBackward | SavedBackward, cotangents: Sequence[Tensor], inputs: Tensors
) -> list[Tensor | None]:
    captures = [inputs[x] if isinstance(x, int) else x for x in backward.sources]
    gradients: list[Tensor | None] = backward.graph._run(cotangents, captures)
    return gradients


@final
class _Observer(Layer):
    """Notes which tensors a body uses and which it makes."""

    def __init__(self) -> None:
        self.used: list[Tensor] = []
        self.stopped: list[Tensor] = []
        self.made: list[Tensor] = []

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        (self.stopped if op is stop_gradient_op else self.used).extend(inputs)
        return self._note(self.parent.execute(op, inputs, attrs))

    def call(self, program: Program, inputs: Tensors) -> Tensors:
        self.used.extend(inputs)
        given = set(inputs)
        outputs = self.parent.call(program, inputs)
        self._note(tuple(y for y in outputs if y not in given))
        return outputs

    def constant(self, array: np.ndarray) -> Tensor:
        return self._note((self.parent.constant(array),))[0]

    def read(self, variable: Cell) -> Tensor:
        self.stopped.append(self.parent.read(variable))
        return self.stopped[-1]

    def _note(self, outputs: Tensors) -> Tensors:
        self.made.extend(outputs)
        return outputs


def _tensors(tree: Any) -> list[Tensor]:
    return [to_tensor(x) for x in leaves(tree) if isinstance(x, Tensor)]


def _closed_over(value: Any, seen: set[int]) -> Iterator[Tensor]:
    """The tensors that a function can reach through its closure and its defaults."""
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
