"""`function`: trace once for each signature, then run the compiled graph."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import threading
import time
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, Concatenate, Generic, ParamSpec, Self, final, overload

from unified_api.core import (
    Backend,
    ImmediateContext,
    Placeholder,
    Program,
    Tensor,
    Tensors,
    current,
    leaves,
    with_own_memory,
)
from unified_api.core.backend import check_backend
from unified_api.core.context import run_under
from unified_api.core.immediate import is_on
from unified_api.core.source import warn
from unified_api.core.static import SLOT, split
from unified_api.core.types import P, R, Tree
from unified_api.errors import (
    ArgumentTypeError,
    MismatchError,
    RetracingWarning,
    TraceError,
    TraceWarning,
)
from unified_api.ops.tensor.conversion import as_results
from unified_api.tracing.arguments import Arguments
from unified_api.tracing.builder import Value
from unified_api.tracing.callables import Wrapper, name_of, positional_names
from unified_api.tracing.debug.compare import first_difference
from unified_api.tracing.debug.sandbox import Sandbox
from unified_api.tracing.function.array_costs import ArrayCosts
from unified_api.tracing.function.cache import Cache, Entry
from unified_api.tracing.function.signature import Call, Dynamic, Flattener, explain, flatten_call
from unified_api.tracing.graph import Graph, TracingContext, trace
from unified_api.tracing.guards.copies import call_on_copies
from unified_api.tracing.guards.lookups import Guards
from unified_api.tracing.guards.monitor import Doubt, TraceMonitor, is_watched, unwatched
from unified_api.tracing.guards.packages import adopt

Q = ParamSpec("Q")
Names = Iterable[str | int] | str | int  # of parameters, or their positions

_TRACES_BEFORE_WARNING = 10
_OR_FREEZE = "If the values at the trace are what you mean, pass freeze=True to ua.function."

# Read at every call. `os.environ.get` raises and catches an exception for a name that is not set,
# which costs a tenth of a small compiled step, so look in the dict behind it.
_environment: Any = getattr(os.environ, "_data", os.environ)
_encode: Any = str if _environment is os.environ else os.environ.encodekey
_VERIFY, _OFF = _encode("UNIFIED_API_VERIFY"), (None, _encode(""), _encode("0"))

_run_eagerly: ContextVar[bool] = ContextVar("_run_eagerly", default=False)
_functions: weakref.WeakSet[Function[..., Any]] = weakref.WeakSet()


@final
class Function(Wrapper, Generic[P, R]):
    """What `function` returns. `trace_count` says how many times the Python body was traced."""

    def __init__(
        self,
        body: Callable[P, R],
        backend: str | Backend | None,
        dynamic: Names,
        freeze: bool = False,
    ) -> None:
        if not callable(body):
            raise ArgumentTypeError(f"function needs something to call, got {body!r}")
        check_backend(backend)
        super().__init__(body)
        self.trace_count = 0
        self._body, self._name, self._backend = body, name_of(body), backend
        self._freeze = bool(freeze)
        self._has_warned = False  # that it runs eagerly
        self._dynamic = Dynamic(body, dynamic) if dynamic or dynamic == 0 else None
        self._cache = Cache()
        self._array_costs = ArrayCosts(self._name)
        self._flatten = Flattener()
        self._last: dict[str, Any] = {}
        self._lock = threading.Lock()
        _functions.add(self)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if self._backend is None or is_on(self._backend):
            return self._call(args, kwargs)
        return run_under(current().on_backend(self._context), self._call, args, kwargs)

    def _options(self) -> tuple[Any, ...]:
        return self._backend, self._dynamic.wanted if self._dynamic else (), self._freeze

    @functools.cached_property
    def _context(self) -> ImmediateContext:
        return ImmediateContext(self._backend)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> R:
        if _run_eagerly.get():
            return call_eagerly(self._body, args, kwargs)
        marked = self._dynamic.mark(args, kwargs) if self._dynamic else (args, kwargs)
        call = self._flatten(*marked)
        check_began = self._array_costs.is_wanted and time.perf_counter()
        found = self._find(call, args, kwargs)
        if not isinstance(found, Entry):
            return self._call_anew(call, args, kwargs, found)
        graph = found.graph
        if found.was_observed and is_watched():
            return call_eagerly(self._body, args, kwargs)
        if _environment.get(_VERIFY) not in _OFF and not current().tracing:
            return self._verified(graph, call, args, kwargs)
        if check_began and not current().tracing:
            return self._array_costs.timed(check_began, lambda: graph._run(call.tensors))  # type: ignore[no-any-return]
        return graph._run(call.tensors)  # type: ignore[no-any-return]

    def _find(
        self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Entry | Doubt | str | None:
        """The entry that holds now. Or else why there is none to be had, or what has changed."""
        signature, changed = self._cache.signatures.get(call.key), None
        if signature is None:
            return None
        for entry in signature.entries:
            if not entry.graph._fits(call.tensors):
                continue
            if (slot := entry.guards.broken(args, kwargs)) is None:
                return entry
            changed = changed or slot
        return signature.doubt or changed

    def _call_anew(
        self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any], why: Doubt | str | None
    ) -> R:
        """A call for which no graph is kept."""
        if isinstance(why, Doubt):
            self._warn_once(why)
            return call_eagerly(self._body, args, kwargs)
        graph, doubt = self._trace(call, args, kwargs, why)
        if doubt is None:
            if _environment.get(_VERIFY) not in _OFF and not current().tracing:
                return self._verified(graph, call, args, kwargs)
            return graph._run(call.tensors)  # type: ignore[no-any-return]
        # The graph is right for this call alone, so it is not worth compiling.
        result: R = graph._run(call.tensors, call=_op_by_op)
        if not doubt.may_pass:
            self._warn_once(doubt)
        return result

    def _warn_once(self, doubt: Doubt) -> None:
        has_warned, self._has_warned = self._has_warned, True
        if not has_warned and not current().tracing:  # a trace around it speaks for both
            message = f"{self._name!r} {doubt.reason}, so it runs eagerly, which is slow."
            warn(f"{message} {doubt.fix} {_OR_FREEZE}", TraceWarning)

    def trace(self, /, *args: Tree, **kwargs: Tree) -> Graph:
        """The graph for these arguments, each a `TensorSpec` or an example value.

        Raises:
            TraceError: If no one graph stands for the function, as when it reads the clock.
        """
        marked = self._dynamic.mark(args, kwargs) if self._dynamic else (args, kwargs)
        call = flatten_call(marked, specs=True)
        with eagerly(False):
            graph = self._lasting_graph(call, args, kwargs)
        for x in graph._captures:
            if isinstance(x._data, Value) and x._data.trace.finished:
                raise x._data.misplaced()
        return dataclasses.replace(graph, _arguments=call.template) if call.identified else graph

    def _lasting_graph(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Graph:
        """A graph that stands for this call and for those after it."""
        found = self._find(call, args, kwargs)
        if isinstance(found, Entry):
            return found.graph
        first, first_doubt = self._trace(call, args, kwargs, None)
        graph, doubt = first, first_doubt
        while doubt and doubt.may_pass:
            graph, doubt = self._trace(call, args, kwargs, None)
        if doubt:
            raise TraceError(
                f"{self._name!r} {doubt.reason}, so no graph can stand for it. {doubt.fix} "
                f"{_OR_FREEZE}"
            )
        if first_doubt and _writes_of(first) != _writes_of(graph):
            raise TraceError(
                f"{self._name!r} {first_doubt.reason} in its first call, which also assigns "
                "variables that later calls do not. Call it once before you trace it."
            )
        return graph

    def _trace(
        self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any], changed: str | None
    ) -> tuple[Graph, Doubt | None]:
        """A new graph, which is kept unless there is a doubt. `changed` is what broke the last."""
        names = positional_names(self._body)
        labels = call.labels(names)

        def body(*parameters: Tensor) -> Any:
            return call_on_copies(self._body, *call.rebuild(parameters))

        def record() -> Graph:
            TracingContext._entered += 1
            template = None if call.identified else call.template
            graph = trace(body, call.specs, self._name, call.tensor_labels(labels), template)
            return dataclasses.replace(graph, _names=tuple(names))

        verdict: Guards | Doubt
        if self._freeze:
            with unwatched():
                graph, verdict, was_observed = record(), Guards(()), False
        else:
            adopt(self._body)
            watch = TraceMonitor(self._body, args, kwargs, call.static)
            graph, verdict, was_observed = watch.run(record), watch.verdict(), watch.was_observed
        doubt, is_kept = None, isinstance(verdict, Guards) and not _closes_over_a_trace(graph)
        with self._lock:
            if isinstance(verdict, Doubt):
                doubt = self._cache.doubt(call, verdict)
            elif is_kept:
                graph = self._cache.keep(call, Entry(graph, verdict, was_observed)).graph
                self._array_costs.consider(verdict.arrays)
            self.trace_count += 1
            count, last, self._last = self.trace_count, self._last, call.describe(labels)
        if is_kept and count == _TRACES_BEFORE_WARNING:
            reason = explain(last, self._last, changed)
            warn(f"{self._name!r} has been traced {count} times: {reason}", RetracingWarning)
        return graph, doubt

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
                "The body has side effects, or reads what guards cannot see. "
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
        self._function, self._instance, self._freeze = function, instance, function._freeze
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
    body: Callable[P, R],
    /,
    backend: str | Backend | None = None,
    dynamic: Names = (),
    *,
    freeze: bool = False,
) -> Function[P, R]: ...
@overload
def function(
    *, backend: str | Backend | None = None, dynamic: Names = (), freeze: bool = False
) -> Callable[[Callable[P, R]], Function[P, R]]: ...
def function(
    body: Callable[P, R] | None = None,
    /,
    backend: str | Backend | None = None,
    dynamic: Names = (),
    *,
    freeze: bool = False,
) -> Any:
    """Compile a Python function. It is traced once for each signature; also a decorator.

    Arrays and tensors among the arguments, at any depth of a tree, are traced by shape and dtype.
    Other leaves are static, so a new value traces anew. So does a change to any Python state that
    the body reads. A body that no graph can stand for, such as one that reads the clock or counts
    its calls, runs eagerly after one `TraceWarning`.

    Args:
        body: The function.
        backend: Where it runs. By default, that is the current backend at each call.
        dynamic: The names or positions of the arguments whose Python numbers are traced.
        freeze: Keep the values that the body read when it was traced, and check none of them.

    >>> step = ua.function(lambda x, rate: x - rate * x, dynamic=["rate"])
    >>> [step(np.float32(8), rate).item() for rate in (0.5, 0.25)], step.trace_count
    ([4.0, 6.0], 1)
    """
    if body is None:
        return lambda body: Function(body, backend, dynamic, freeze)
    return Function(body, backend, dynamic, freeze)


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
    arguments = Arguments(args, kwargs)
    arguments.convert([*range(len(args)), *kwargs])
    result: R = as_results(arguments.pass_to(body))
    return result


def _op_by_op(program: Program, inputs: Tensors) -> Tensors:
    return tuple(map(with_own_memory, program.replay(inputs)))


def _closes_over_a_trace(graph: Graph) -> bool:
    """Whether it uses values of an outer trace, and so means nothing once that trace ends."""
    hidden = [*graph._captures, *(variable._value for variable in graph._reads)]
    return any(isinstance(x._data, Placeholder) for x in hidden)


def _writes_of(graph: Graph) -> set[int]:
    return set(map(id, graph._writes))


def clear_caches() -> None:
    """Make every `function` forget its graphs, and that it ever had any."""
    for each in list(_functions):
        each._cache.signatures.clear()
        each._has_warned = False
        each.trace_count = 0
