"""`function`: trace once for each signature, then run the compiled graph."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, Self, final, overload

from unified_api.core import Backend, ImmediateContext, Placeholder, Tensor, current, leaves
from unified_api.core.backend import check_backend
from unified_api.core.immediate import is_on
from unified_api.core.static import SLOT, split
from unified_api.core.types import P, R, Tree
from unified_api.errors import ArgumentTypeError, MismatchError, RetracingWarning
from unified_api.ops.conversion import arrays_to_tensors
from unified_api.tracing.builder import Value
from unified_api.tracing.debug.compare import first_difference
from unified_api.tracing.debug.sandbox import Sandbox
from unified_api.tracing.function.guards import Guard, find_guards, first_broken, settled
from unified_api.tracing.function.signature import Call, Dynamic, Flattener, explain, flatten_call
from unified_api.tracing.graph import Graph, TracingContext, trace

Q = ParamSpec("Q")
Names = Iterable[str | int] | str | int  # of parameters, or their positions

CACHE_SIZE = 128
_VARIANTS = 4  # graphs kept for one signature, so that toggling a flag does not retrace
_TRACES_BEFORE_WARNING = 10

# Read at every call. `os.environ.get` raises and catches an exception for a name that is not set,
# which costs a tenth of a small compiled step, so look in the dict behind it.
_environment: Any = getattr(os.environ, "_data", os.environ)
_encode: Any = str if _environment is os.environ else os.environ.encodekey
_VERIFY, _OFF = _encode("UNIFIED_API_VERIFY"), (None, _encode(""), _encode("0"))

_run_eagerly: ContextVar[bool] = ContextVar("_run_eagerly", default=False)
_outer_guards: ContextVar[list[Guard] | None] = ContextVar("outer_guards", default=None)
_functions: weakref.WeakSet[Function[..., Any]] = weakref.WeakSet()


class _Entry(NamedTuple):
    graph: Graph
    guards: tuple[Guard, ...]


@final
class Function(Generic[P, R]):
    """What `function` returns. `trace_count` says how many times the Python body was traced."""

    def __init__(self, body: Callable[P, R], backend: str | Backend | None, dynamic: Names) -> None:
        if not callable(body):
            raise ArgumentTypeError(f"function needs something to call, got {body!r}")
        check_backend(backend)
        functools.update_wrapper(self, body, updated=())
        self.trace_count = 0
        self._body = body
        self._name: str = getattr(body, "__name__", type(body).__name__)
        self._backend = backend
        self._dynamic = Dynamic(body, dynamic) if dynamic or dynamic == 0 else None
        self._cache: dict[Hashable, tuple[_Entry, ...]] = {}
        self._flatten = Flattener()
        self._last: dict[str, Any] = {}
        self._lock = threading.Lock()
        _functions.add(self)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if self._backend is None or is_on(self._backend):
            return self._call(args, kwargs)
        with self._context:
            return self._call(args, kwargs)

    @functools.cached_property
    def _context(self) -> ImmediateContext:
        return ImmediateContext(self._backend)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> R:
        if _run_eagerly.get():
            return call_eagerly(self._body, args, kwargs)
        marked = self._dynamic.mark(args, kwargs) if self._dynamic else (args, kwargs)
        call = self._flatten(*marked)
        graph = self._graph(call, args, kwargs)
        if _environment.get(_VERIFY) not in _OFF and not current().tracing:
            return self._verified(graph, call, args, kwargs)
        return graph._run(call.tensors)  # type: ignore[no-any-return]

    def trace(self, /, *args: Tree, **kwargs: Tree) -> Graph:
        """The graph for these arguments, each a `TensorSpec` or an example value."""
        marked = self._dynamic.mark(args, kwargs) if self._dynamic else (args, kwargs)
        with eagerly(False):
            graph = self._graph(flatten_call(marked, specs=True), args, kwargs)
        for x in graph._captures:
            if isinstance(x._data, Value) and x._data.trace.finished:
                raise x._data.misplaced()
        return graph

    def _graph(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Graph:
        broken = None
        for entry in self._cache.get(call.key, ()):
            if (guard := first_broken(entry.guards)) is None:
                break
            broken = broken or guard
        else:
            entry = self._trace(call, args, kwargs, broken)
        if entry.guards and (outer := _outer_guards.get()) is not None:
            outer += entry.guards  # this graph is being copied into another function's
        return entry.graph

    def _trace(
        self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any], broken: Guard | None
    ) -> _Entry:
        def body(*parameters: Tensor) -> Any:
            traced_args, traced_kwargs = call.rebuild(parameters)
            return self._body(*traced_args, **traced_kwargs)

        labels = call.labels(self._body)
        before, inner = find_guards(self._body, args, kwargs), list[Guard]()
        TracingContext._entered += 1
        token = _outer_guards.set(inner)
        try:
            graph = trace(body, call.specs, self._name, call.tensor_labels(labels), call.template)
        finally:
            _outer_guards.reset(token)
        # A graph that closes over values of an outer trace means nothing once that trace ends.
        hidden = [*graph._captures, *(variable._value for variable in graph._reads)]
        reusable = not any(isinstance(x._data, Placeholder) for x in hidden)
        guards = settled(before, find_guards(self._body, args, kwargs)) if reusable else []
        entry = _Entry(graph, (*guards, *inner))
        signature = call.describe(labels)
        with self._lock:
            if reusable:
                self._cache[call.key] = (entry, *self._cache.pop(call.key, ())[: _VARIANTS - 1])
                if len(self._cache) > CACHE_SIZE:
                    del self._cache[next(iter(self._cache))]
            self.trace_count += 1
            last, self._last = self._last, signature
            warn = reusable and self.trace_count == _TRACES_BEFORE_WARNING
        if warn:
            reason = explain(last, signature, broken and broken.label)
            message = f"{self._name!r} has been traced {self.trace_count} times: {reason}"
            warnings.warn(message, RetracingWarning, stacklevel=5)
        return entry

    def _verified(
        self, graph: Graph, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> R:
        """Run the body eagerly too, from the same state, and raise if the graph disagrees."""
        with Sandbox() as reference, eagerly(True):
            expected = call_eagerly(self._body, args, kwargs)
        with Sandbox() as trial:
            result = graph._run(call.tensors)
        if difference := first_difference(result, expected) or trial.difference(reference):
            raise MismatchError(
                f"the graph of {self._name!r} and its Python body disagree. {difference}\n"
                "The body reads something that has changed since it was traced, such as an array "
                "changed in place, Python's own random numbers, or a global deep in a helper. "
                "Pass that as an argument, or keep it in a ua.Variable or ua.random.Generator."
            )
        return graph._run(call.tensors)  # type: ignore[no-any-return]

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: Function[Concatenate[Any, Q], R], instance: object, owner: type | None = None
    ) -> _BoundFunction[Q, R]: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else _BoundFunction(self, instance)

    def __repr__(self) -> str:
        return f"<ua.function {self._name}>"


@final
class _BoundFunction(Generic[P, R]):
    """A `function` as a method. `self` is static, so each instance has its own graphs."""

    def __init__(self, function: Function[..., R], instance: object) -> None:
        self._function, self._instance = function, instance

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(self._instance, *args, **kwargs)

    @property
    def __wrapped__(self) -> types.MethodType:
        return types.MethodType(self._function._body, self._instance)

    def trace(self, /, *args: Tree, **kwargs: Tree) -> Graph:
        graph = self._function.trace(self._instance, *args, **kwargs)
        # The graph is called as the method is, so without `self`.
        (instance, *rest), named = graph._arguments.structure.unflatten(graph._arguments.leaves)
        if any(x is SLOT for x in leaves(instance)):  # a dataclass, whose tensors are parameters
            return graph
        return dataclasses.replace(graph, _arguments=split((tuple(rest), named)).template)

    @property
    def trace_count(self) -> int:
        return self._function.trace_count


@overload
def function(
    body: Callable[P, R], /, backend: str | Backend | None = None, dynamic: Names = ()
) -> Function[P, R]: ...
@overload
def function(
    *, backend: str | Backend | None = None, dynamic: Names = ()
) -> Callable[[Callable[P, R]], Function[P, R]]: ...
def function(
    body: Callable[P, R] | None = None, /, backend: str | Backend | None = None, dynamic: Names = ()
) -> Any:
    """Compile a Python function. It is traced once for each signature; also a decorator.

    Arrays and tensors among the arguments, at any depth of a tree, are traced by shape and dtype.
    Other leaves are static, so a new value traces anew, except for the Python numbers in the
    arguments that `dynamic` names. `backend` defaults to the current one at each call.

    >>> step = ua.function(lambda x, rate: x - rate * x, dynamic=["rate"])
    >>> [step(np.float32(8), rate).item() for rate in (0.5, 0.25)], step.trace_count
    ([4.0, 6.0], 1)
    """
    if body is None:
        return lambda body: Function(body, backend, dynamic)
    return Function(body, backend, dynamic)


def eager() -> contextlib.AbstractContextManager[None]:
    """Inside this block every `function` runs as plain Python, so a debugger can step into it."""
    return eagerly(True)


@contextlib.contextmanager
def eagerly(value: bool) -> Iterator[None]:
    token = _run_eagerly.set(value)
    try:
        yield
    finally:
        _run_eagerly.reset(token)


def call_eagerly(body: Callable[..., R], args: tuple[Any, ...], kwargs: dict[str, Any]) -> R:
    """Call the body as its graph would be called: arrays go in, and come out, as tensors."""
    args, kwargs = arrays_to_tensors((args, kwargs))
    return arrays_to_tensors(body(*args, **kwargs))


def clear_caches() -> None:
    """Make every `function` forget its graphs, and that it ever had any."""
    for each in list(_functions):
        each._cache.clear()
        each.trace_count = 0
