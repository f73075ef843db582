"""`function`: trace once for each signature, then run the compiled graph."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, Self, final, overload

from unified_api.core import Backend, ImmediateContext, Placeholder, Tensor, current, leaves
from unified_api.core.backend import check_backend
from unified_api.core.context import run_under
from unified_api.core.immediate import is_on
from unified_api.core.source import warn
from unified_api.core.static import SLOT, split
from unified_api.core.types import P, R, Tree
from unified_api.errors import ArgumentTypeError, MismatchError, RetracingWarning
from unified_api.ops.conversion import arrays_to_tensors, as_results
from unified_api.tracing.builder import Value
from unified_api.tracing.callables import Wrapper, name_of, positional_names
from unified_api.tracing.debug.compare import first_difference
from unified_api.tracing.debug.sandbox import Sandbox
from unified_api.tracing.function.signature import Call, Dynamic, Flattener, explain, flatten_call
from unified_api.tracing.graph import Graph, TracingContext, trace
from unified_api.tracing.guards.libraries import adopt
from unified_api.tracing.guards.slots import Guards
from unified_api.tracing.guards.watch import Watch, call_on_copies, collecting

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
_functions: weakref.WeakSet[Function[..., Any]] = weakref.WeakSet()


class _Entry(NamedTuple):
    graph: Graph
    guards: Guards
    anchors: list[Any]  # to the objects whose ids are in its key


@final
class Function(Wrapper, Generic[P, R]):
    """What `function` returns. `trace_count` says how many times the Python body was traced."""

    def __init__(
        self,
        body: Callable[P, R],
        backend: str | Backend | None,
        dynamic: Names,
        watch: bool = True,
    ) -> None:
        if not callable(body):
            raise ArgumentTypeError(f"function needs something to call, got {body!r}")
        check_backend(backend)
        super().__init__(body)
        self.trace_count = 0
        self._body, self._name, self._backend, self._watch = body, name_of(body), backend, watch
        self._warned: set[str] = set()
        self._dynamic = Dynamic(body, dynamic) if dynamic or dynamic == 0 else None
        self._cache: dict[Hashable, tuple[_Entry, ...]] = {}
        self._flatten = Flattener()
        self._last: dict[str, Any] = {}
        self._lock = threading.Lock()
        _functions.add(self)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if self._backend is None or is_on(self._backend):
            return self._call(args, kwargs)
        return run_under(current().on_backend(self._context), self._call, args, kwargs)

    def _options(self) -> tuple[Any, ...]:
        return self._backend, self._dynamic.wanted if self._dynamic else ()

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
        call = flatten_call(marked, specs=True)
        with eagerly(False):
            graph = self._graph(call, args, kwargs)
        for x in graph._captures:
            if isinstance(x._data, Value) and x._data.trace.finished:
                raise x._data.misplaced()
        return dataclasses.replace(graph, _arguments=call.template) if call.identified else graph

    def _graph(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Graph:
        broken = None
        for graph, guards, _ in self._cache.get(call.key, ()):
            if (slot := guards.broken(args, kwargs)) is None:
                return graph
            broken = broken or slot
        names = positional_names(self._body)
        labels = call.labels(names)
        graph, found = collecting(lambda: self._trace(call, labels, args, kwargs), self._warned)
        graph, signature = dataclasses.replace(graph, _names=tuple(names)), call.describe(labels)
        with self._lock:
            graph = self._keep(call, graph, found) if isinstance(found, Guards) else graph
            self.trace_count += 1
            last, self._last = self._last, signature
            often = found is not None and self.trace_count == _TRACES_BEFORE_WARNING
        if often:
            reason = explain(last, signature, found if isinstance(found, str) else broken)
            warn(
                f"{self._name!r} has been traced {self.trace_count} times: {reason}",
                RetracingWarning,
            )
        return graph

    def _trace(
        self, call: Call, labels: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Graph, Guards | str | None]:
        """A graph, and its guards if it can be used again, or else any slot that is to blame."""

        def body(*parameters: Tensor) -> Any:
            return call_on_copies(self._body, *call.rebuild(parameters))

        def record() -> Graph:
            TracingContext._entered += 1
            template = None if call.identified else call.template
            return trace(body, call.specs, self._name, call.tensor_labels(labels), template)

        if self._watch:
            adopt(self._body)
            watch = Watch(self._body, args, kwargs, call.static)
            graph, found = watch.run(record), watch.guards()
        else:
            graph, found = record(), Guards(())
        # A graph that closes over values of an outer trace means nothing once that trace ends.
        hidden = [*graph._captures, *(variable._value for variable in graph._reads)]
        return graph, None if any(isinstance(x._data, Placeholder) for x in hidden) else found

    def _keep(self, call: Call, graph: Graph, guards: Guards) -> Graph:
        cache, key, earlier = self._cache, call.key, self._cache.pop(call.key, ())
        for entry in earlier:
            if entry.graph._program.is_same(graph._program):  # which may have been compiled
                graph = dataclasses.replace(graph, _program=entry.graph._program)
                break
        forget = lambda _: cache.pop(key, None)
        anchors = [
            weakref.ref(x, forget) if type(x).__weakrefoffset__ else x for x in call.identified
        ]
        cache[key] = (_Entry(graph, guards, anchors), *earlier[: _VARIANTS - 1])
        for oldest in list(cache)[:-CACHE_SIZE]:
            cache.pop(oldest, None)
        return graph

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
                "The body has side effects, or reads what guards cannot see, such as the clock. "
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
        self.__wrapped__ = types.MethodType(function._body, instance)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(self._instance, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _BoundFunction, (self._function, self._instance)

    def trace(self, /, *args: Tree, **kwargs: Tree) -> Graph:
        graph = self._function.trace(self._instance, *args, **kwargs)
        # The graph is called as the method is, so without `self`.
        (instance, *rest), named = graph._arguments.structure.unflatten(graph._arguments.leaves)
        if any(x is SLOT for x in leaves(instance)):  # a dataclass, whose tensors are parameters
            return graph
        arguments = split((tuple(rest), named)).template
        return dataclasses.replace(graph, _arguments=arguments, _names=graph._names[1:])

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
    given = args, kwargs
    converted = arrays_to_tensors(given)
    return as_results(
        body(*args, **kwargs) if converted is given else call_on_copies(body, *converted)
    )


def clear_caches() -> None:
    """Make every `function` forget its graphs, and that it ever had any."""
    for each in list(_functions):
        each._cache.clear()
        each._warned.clear()
        each.trace_count = 0
