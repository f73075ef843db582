"""`function`: trace a Python function once for each signature, and then run the compiled graph.

A signature is the structure of the arguments, the shapes and dtypes of the tensors among them, and
the values of the other leaves. A graph is cached under its signature together with guards, which
check that the Python state that the body read is unchanged. If no guards could make the graph safe
to reuse, as when the body reads the clock, the trace is *uncacheable*, and later calls with that
signature run eagerly.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
import time
import types
import weakref
from collections.abc import Callable, Iterator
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
from unified_api.tracing.builder import TracedValue
from unified_api.tracing.callables import Wrapper, name_of, positional_names
from unified_api.tracing.debug.compare import first_difference
from unified_api.tracing.debug.sandbox import Sandbox
from unified_api.tracing.function.array_costs import ArrayCheckTimer
from unified_api.tracing.function.cache import GraphCache, GuardedGraph, Shortcut
from unified_api.tracing.function.dynamic import DynamicArguments, NamesOrPositions
from unified_api.tracing.function.retracing import CallDescription, describe_call, explain_retrace
from unified_api.tracing.function.settings import VERIFY_KEY, VERIFY_OFF, environment, run_eagerly
from unified_api.tracing.function.shortcuts import NO_MATCH, CallOptions, write_shortcut
from unified_api.tracing.function.signature import CallFlattener, FlatCall, flatten_call
from unified_api.tracing.graph import Graph
from unified_api.tracing.guards.checks import Guards
from unified_api.tracing.guards.copies import call_on_copies
from unified_api.tracing.guards.monitor import TraceMonitor, Uncacheable, is_monitored, unmonitored
from unified_api.tracing.guards.packages import treat_as_users
from unified_api.tracing.tracing_context import TracingContext, trace

Q = ParamSpec("Q")

_TRACES_BEFORE_WARNING = 10  # a few shapes and a train/eval flag stay below this
_OR_FREEZE = "If the values at the trace are what you mean, pass freeze=True to ua.function."

_all_functions: weakref.WeakSet[Function[..., Any]] = weakref.WeakSet()


@final
class Function(Wrapper, Generic[P, R]):
    """A compiled function, as `ua.function` returns it. See `ua.function` for the parameters.

    Attributes:
        trace_count: How many times the Python body has been traced.
    """

    def __init__(
        self,
        body: Callable[P, R],
        backend: str | Backend | None,
        dynamic: NamesOrPositions,
        freeze: bool = False,
    ) -> None:
        if not callable(body):
            raise ArgumentTypeError(f"function needs something to call, got {body!r}")
        check_backend(backend)
        super().__init__(body)
        self.trace_count = 0
        self._body = body
        self._name = name_of(body)
        self._backend = backend
        self._freeze = bool(freeze)
        has_dynamic = bool(dynamic) or dynamic == 0  # 0 is the first position
        self._dynamic = DynamicArguments(body, dynamic) if has_dynamic else None
        self._flatten = CallFlattener()
        self._cache = GraphCache()
        self._shortcuts = self._cache.recent_shortcuts
        self._lock = threading.Lock()  # held to add to the cache, and not while tracing
        self._timer = ArrayCheckTimer(self._name)
        self._has_warned_of_eager = False
        self._last_traced: CallDescription = {}
        _all_functions.add(self)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        for shortcut in self._shortcuts:
            result: R = shortcut(args, kwargs)
            if result is not NO_MATCH:
                return result
        if self._backend is None or is_on(self._backend):
            return self._call(args, kwargs)
        return run_under(current().on_backend(self._context), self._call, args, kwargs)

    def _options(self) -> tuple[Any, ...]:
        dynamic = self._dynamic.requested if self._dynamic else ()
        return self._backend, dynamic, self._freeze

    @functools.cached_property
    def _context(self) -> ImmediateContext:
        return ImmediateContext(self._backend)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> R:
        """Find or trace a graph, and run it. This is the path for calls with no shortcut."""
        if run_eagerly.get():
            return call_eagerly(self._body, args, kwargs)
        converted = self._dynamic.convert(args, kwargs) if self._dynamic else (args, kwargs)
        call = self._flatten(*converted)
        check_began = time.perf_counter() if self._timer.is_active else None
        cached = self._cache.find(call, args, kwargs)

        if cached is not None:
            if cached.was_observed and is_monitored():  # the enclosing trace must see the body run
                return call_eagerly(self._body, args, kwargs)
            graph = cached.graph
            if check_began is None:
                self._offer_shortcut(call, cached)
        else:
            problem = self._cache.why_eager(call)
            if problem:
                self._warn_of_eager(problem)
                return call_eagerly(self._body, args, kwargs)
            graph, problem = self._trace(call, args, kwargs)
            if problem:
                return self._run_once(graph, call, problem)
            check_began = None  # the trace's time is no part of the guards'

        if environment.get(VERIFY_KEY) not in VERIFY_OFF and not current().tracing:
            self._verify(graph, call, args, kwargs)
        elif check_began is not None and not current().tracing:
            run_graph: Callable[[], R] = functools.partial(graph._run, call.tensors)
            return self._timer.time_call(check_began, run_graph)
        return graph._run(call.tensors)  # type: ignore[no-any-return]

    def _offer_shortcut(self, call: FlatCall, cached: GuardedGraph) -> None:
        """Let later calls like this one take a shortcut, once there have been enough of them."""
        context = current()
        if type(context) is ImmediateContext:
            self._cache.count_call(call, cached, context.backend, self._write_shortcut)

    def _write_shortcut(self, call: FlatCall, cached: GuardedGraph) -> Shortcut | None:
        context = None if self._backend is None else self._context
        return write_shortcut(cached, call, CallOptions(self._backend, context, self._dynamic))

    def _run_once(self, graph: Graph, call: FlatCall, problem: Uncacheable) -> R:
        """Run a graph that is right for this call alone, and so is not worth compiling."""
        result: R = graph._run(call.tensors, call=_run_op_by_op)
        if not problem.is_temporary:
            self._warn_of_eager(problem)
        return result

    def _warn_of_eager(self, problem: Uncacheable) -> None:
        """Warn, the first time, that the function runs eagerly."""
        if self._has_warned_of_eager:
            return
        self._has_warned_of_eager = True
        if not current().tracing:  # otherwise the enclosing function gives the warning
            message = f"{self._name!r} {problem.reason}, so it runs eagerly, which is slow."
            warn(f"{message} {problem.advice} {_OR_FREEZE}", TraceWarning)

    def trace(self, /, *args: Tree, **kwargs: Tree) -> Graph:
        """Return the graph for these arguments, without running it.

        Args:
            args: The positional arguments. A tensor may be given as an example value, or as a
                `TensorSpec`, in which `None` stands for a size that may vary.
            kwargs: The keyword arguments, in the same way.

        Returns:
            The graph, which can be called, saved and exported. It has no guards, so it keeps the
            Python values that the body read.

        Raises:
            TraceError: No one graph can stand for the function, as when it reads the clock.
        """
        converted = self._dynamic.convert(args, kwargs) if self._dynamic else (args, kwargs)
        call = flatten_call(converted, as_examples=True)
        with eagerly(False):
            graph = self._reusable_graph(call, args, kwargs)
        for x in graph._captures:
            if isinstance(x._data, TracedValue) and x._data.trace.finished:
                raise x._data.misplaced()
        if call.objects_keyed_by_id:  # the cached graph leaves them out, so as not to keep them
            return dataclasses.replace(graph, _arguments=call.template)
        return graph

    def _reusable_graph(
        self, call: FlatCall, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Graph:
        """Return a graph that is right for this call and for later calls, or raise."""
        cached = self._cache.find(call, args, kwargs)
        if cached is not None:
            return cached.graph
        first_graph, first_problem = self._trace(call, args, kwargs)
        graph, problem = first_graph, first_problem
        while problem and problem.is_temporary:  # the body may have been initializing itself
            graph, problem = self._trace(call, args, kwargs)
        if problem:
            raise TraceError(
                f"{self._name!r} {problem.reason}, so no graph can stand for it. {problem.advice} "
                f"{_OR_FREEZE}"
            )
        if first_problem and _assigned_variable_ids(first_graph) != _assigned_variable_ids(graph):
            raise TraceError(
                f"{self._name!r} {first_problem.reason} in its first call, which also assigns "
                "variables that later calls do not. Call it once before you trace it."
            )
        return graph

    def _trace(
        self, call: FlatCall, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Graph, Uncacheable | None]:
        """Trace the body and update the cache. Return the graph, and any reason not to cache it."""
        names = positional_names(self._body)
        labels = call.labels(names)
        changed_state = self._cache.last_change(call)
        record = functools.partial(self._record, call, names, labels)

        verdict: Guards | Uncacheable
        if self._freeze:
            with unmonitored():
                graph = record()
            verdict = Guards(())
            was_observed = False
        else:
            treat_as_users(self._body)
            monitor = TraceMonitor(self._body, args, kwargs, call.static_leaves)
            graph = monitor.run(record)
            verdict = monitor.verdict()
            was_observed = monitor.was_observed

        problem = None
        is_cached = False
        with self._lock:
            if isinstance(verdict, Uncacheable):
                problem = self._cache.add_uncacheable(call, verdict)
            elif not _closes_over_a_trace(graph):
                graph = self._cache.add(call, GuardedGraph(graph, verdict, was_observed))
                self._timer.activate_if_large(verdict.array_sizes)
                is_cached = True
            self.trace_count += 1
            count = self.trace_count
            previous = self._last_traced
            self._last_traced = latest = describe_call(call, labels)
        if is_cached and count == _TRACES_BEFORE_WARNING:
            reason = explain_retrace(previous, latest, changed_state)
            warn(f"{self._name!r} has been traced {count} times: {reason}", RetracingWarning)
        return graph, problem

    def _record(self, call: FlatCall, names: list[str], labels: list[str]) -> Graph:
        """Run the body on traced tensors, and return its graph.

        `names` are the names of the body's positional parameters. `labels` has a name for each leaf
        of the arguments, such as `params['w']`.
        """

        def flat_body(*parameters: Tensor) -> Any:
            return call_on_copies(self._body, *call.traced_arguments(parameters))

        TracingContext._entered += 1
        # A template holds the static arguments, and the cache must not keep alive an argument that
        # it knows only by its id.
        template = None if call.objects_keyed_by_id else call.template
        graph = trace(flat_body, call.specs, self._name, call.tensor_labels(labels), template)
        return dataclasses.replace(graph, _names=tuple(names))

    def _verify(
        self, graph: Graph, call: FlatCall, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        """Check that the graph and the eager body agree. Neither run changes any variable."""
        with Sandbox() as reference, eagerly(True):
            expected = call_eagerly(self._body, args, kwargs)
        with Sandbox() as trial:
            result = graph._run(call.tensors)
        difference = first_difference(result, expected) or trial.difference(reference)
        if difference:
            raise MismatchError(
                f"the graph of {self._name!r} and its Python body disagree. {difference}\n"
                "The body has side effects, or reads what guards cannot see. "
                "Pass that as an argument, or keep it in a ua.Variable or ua.random.Generator."
            )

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
    """A `function` that is a method of an instance, which it passes as its first argument."""

    def __init__(self, function: Function[..., R], instance: object) -> None:
        self._function = function
        self._instance = instance
        # The guards of a function that calls this one read these two attributes.
        self._freeze = function._freeze
        self.__wrapped__ = types.MethodType(function._body, instance)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(self._instance, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _BoundFunction, (self._function, self._instance)

    def trace(self, /, *args: Tree, **kwargs: Tree) -> Graph:
        """Return the method's graph, which is called as the method is: without `self`."""
        graph = self._function.trace(self._instance, *args, **kwargs)
        template = graph._arguments
        (instance, *others), keywords = template.structure.unflatten(template.leaves)
        if any(x is SLOT for x in leaves(instance)):
            return graph  # `self` is a tree whose tensors are parameters, so it must be passed
        arguments = split((tuple(others), keywords)).template
        return dataclasses.replace(graph, _arguments=arguments, _names=graph._names[1:])

    @property
    def trace_count(self) -> int:
        return self._function.trace_count


@overload
def function(
    body: Callable[P, R],
    /,
    backend: str | Backend | None = None,
    dynamic: NamesOrPositions = (),
    *,
    freeze: bool = False,
) -> Function[P, R]: ...
@overload
def function(
    *, backend: str | Backend | None = None, dynamic: NamesOrPositions = (), freeze: bool = False
) -> Callable[[Callable[P, R]], Function[P, R]]: ...
def function(
    body: Callable[P, R] | None = None,
    /,
    backend: str | Backend | None = None,
    dynamic: NamesOrPositions = (),
    *,
    freeze: bool = False,
) -> Any:
    """Compile a Python function, which is traced once for each signature. Also a decorator.

    Arrays and tensors among the arguments, at any depth of a tree, are traced by shape and dtype.
    Other leaves are static, so a new value causes a new trace. Unlike with `jax.jit`, so does a
    change to any Python state that the body reads, such as a global or an attribute.

    The body's Python runs only while it is traced, so a `print` in it happens once. A body that no
    graph can stand for, such as one that reads the clock or counts its calls, runs eagerly after
    one `TraceWarning`.

    Args:
        body: The function. Leave it out to get a decorator with the other options.
        backend: The backend to run on, or its name. By default, the current backend at each call.
        dynamic: The names or positions of the arguments whose Python numbers are traced, so that a
            new value causes no new trace.
        freeze: Whether to keep the Python values that the body read when it was traced, and check
            none of them at later calls.

    Returns:
        A function that takes the same arguments, and returns tensors in place of arrays. Its
        `trace(*args, **kwargs)` returns a `Graph`, and its `trace_count` counts the traces so far.

    Raises:
        ArgumentTypeError: `body` is not callable.
        ArgumentError: `dynamic` names a parameter that `body` does not have.
        BackendError: There is no backend with that name.

    Example:
        >>> step = ua.function(lambda x, rate: x - rate * x, dynamic=["rate"])
        >>> [step(np.float32(8), rate).item() for rate in (0.5, 0.25)], step.trace_count
        ([4.0, 6.0], 1)
    """
    if body is None:
        return lambda body: Function(body, backend, dynamic, freeze)
    return Function(body, backend, dynamic, freeze)


def eager() -> contextlib.AbstractContextManager[None]:
    """Make every `function` run as plain Python in a `with` block, so a debugger can step into it.

    Returns:
        A context manager. It affects only the thread or task that enters it.

    Example:
        >>> magnitude = ua.function(lambda x: x if x > 0 else -x)
        >>> with ua.eager():
        ...     magnitude(np.float64(-2)).item()
        2.0
    """
    return eagerly(True)


@contextlib.contextmanager
def eagerly(is_eager: bool) -> Iterator[None]:
    """Inside this block, make every `function` run as plain Python, or else as a graph."""
    token = run_eagerly.set(is_eager)
    try:
        yield
    finally:
        run_eagerly.reset(token)


def call_eagerly(body: Callable[..., R], args: tuple[Any, ...], kwargs: dict[str, Any]) -> R:
    """Call the body as its graph would be called: arrays go in, and come out, as tensors."""
    arguments = Arguments(args, kwargs)
    arguments.convert([*range(len(args)), *kwargs])
    result: R = as_results(arguments.pass_to(body))
    return result


def _run_op_by_op(program: Program, inputs: Tensors) -> Tensors:
    """Run a program without compiling it. No result shares memory with a user's array."""
    return tuple(map(with_own_memory, program.replay(inputs)))


def _closes_over_a_trace(graph: Graph) -> bool:
    """Return whether the graph uses values of an outer trace, and so cannot outlive that trace."""
    hidden_inputs = [*graph._captures, *(variable._value for variable in graph._reads)]
    return any(isinstance(x._data, Placeholder) for x in hidden_inputs)


def _assigned_variable_ids(graph: Graph) -> set[int]:
    return set(map(id, graph._writes))


def clear_caches() -> None:
    """Reset every `function`: drop its graphs, zero its `trace_count`, and let it warn again."""
    for each in list(_all_functions):
        each._cache.clear()
        each._has_warned_of_eager = False
        each.trace_count = 0
