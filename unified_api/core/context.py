"""Where ops run: the interface, the immediate implementation, and the current context."""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Self, TypeAlias, final

import numpy as np

from unified_api.core.backend import Backend, get_backend
from unified_api.core.dtypes import HALF, DType
from unified_api.core.spec import make_spec
from unified_api.core.tensor import Tensor
from unified_api.errors import ArgumentError

if TYPE_CHECKING:
    from unified_api.core.op import Attrs, Op
    from unified_api.core.program import Program
    from unified_api.ops.variable import Variable

Tensors: TypeAlias = tuple[Tensor, ...]

_CACHE_SIZE = 1 << 14


class AbstractContext(ABC):
    """Gives ops their meaning. Entering one with `with` makes it current in this thread or task."""

    tracing = False
    """Whether ops end up in a graph, so that values are not available."""
    locates = False
    """Whether it asks which line of user code each op came from."""

    @abstractmethod
    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        """Run one op. Every output is a new tensor."""

    def constant(self, array: np.ndarray) -> Tensor:
        """A tensor with these values."""
        return Tensor(array.view(), make_spec(array.shape, array.dtype))

    def scalar(self, value: complex, dtype: DType) -> Tensor:
        """A Python number as an operand. The tensor may be shared, so users must not get it."""
        return self.constant(scalar_array(value, dtype))

    def call(self, program: Program, inputs: Tensors) -> Tensors:
        """Run a whole program."""
        return program.replay(inputs)

    def read(self, variable: Variable) -> Tensor:
        """The variable's value now."""
        return Tensor(variable._value._data, variable.spec)

    def write(self, variable: Variable, value: Tensor) -> None:
        """Give the variable a new value."""
        data = value._data
        if type(data) is np.ndarray and isinstance(data.base, np.ndarray):
            data = data.copy()  # a view may be of memory that the user goes on to change
        variable._value = Tensor(data, value.spec)

    def declare(self, variable: Variable, value: Tensor) -> None:
        """Give a new variable its first value."""
        self.write(variable, value)

    def is_recording(self, tensor: Tensor) -> bool:
        """Whether a tape is following the tensor."""
        return False

    def on_backend(self, immediate: ImmediateContext) -> AbstractContext:
        """This context with its ops sent to another backend. Tapes and traces carry on."""
        return self

    @property
    def root(self) -> AbstractContext:
        """The context at the bottom of any layers."""
        return self

    def __enter__(self) -> Self:
        push(self)
        return self

    def __exit__(self, *exception: object) -> None:
        outer, rest = _outer.get()
        _current.set(outer)
        _outer.set(rest)


@final
class ImmediateContext(AbstractContext):
    """Runs each op at once on a backend: by default `$UNIFIED_API_BACKEND`, or else NumPy.

    >>> with ua.ImmediateContext("jax"):
    ...     ua.asarray([1.0, 2.0]) * 2
    Tensor([2., 4.], dtype=float64)
    """

    _backend: Backend | None = None

    def __init__(self, backend: str | Backend | None = None, *, device: Any = None) -> None:
        self._bind(get_backend(backend, device))

    def _bind(self, backend: Backend) -> Backend:
        self._backend = backend
        self._native = backend.array_types
        self._plans = backend.plans
        return backend

    @property
    def backend(self) -> Backend:
        """The backend that runs the ops."""
        return self._backend or self._bind(get_backend())

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        # Unrolled for up to three inputs: on small arrays this is most of an op's time.
        count = len(inputs)
        if count == 2:
            a, b = inputs
            key = (op, a.spec, b.spec, *attrs.values()) if attrs else (op, a.spec, b.spec)
            plan = self._plans.get(key)
            if plan and type(a._data) in self._native and type(b._data) in self._native:
                return (Tensor(plan[0](a._data, b._data), plan[1]),)
        elif count == 1:
            a = inputs[0]
            plan = self._plans.get((op, a.spec, *attrs.values()) if attrs else (op, a.spec))
            if plan and type(a._data) in self._native:
                return (Tensor(plan[0](a._data), plan[1]),)
        elif count == 3 and not attrs:
            a, b, c = inputs
            plan = self._plans.get((op, a.spec, b.spec, c.spec))
            if plan and self._native.issuperset((type(a._data), type(b._data), type(c._data))):
                return (Tensor(plan[0](a._data, b._data, c._data), plan[1]),)
        return self._execute(op, inputs, attrs)

    def _execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        backend = self.backend
        specs = [x.spec for x in inputs]
        if op.transparent:
            if not attrs:
                _remember(self._plans, (op, *specs), (lambda first, *_: first, specs[0]))
            count = len(op.output_specs(specs, attrs)) if op.multiple else 1
            return tuple([Tensor(x._data, x.spec) for x in inputs[:count]])
        arrays = self._arrays(inputs)
        # The fast path above assumes one output, so other ops are filed where it does not look.
        key = (op.name if op.multiple else op, *specs, *attrs.values())
        plan: Any = self._plans.get(key)
        if plan is None:
            inferred = op.output_specs(specs, attrs)
            plan = backend.kernel(op, specs, attrs), inferred if op.multiple else inferred[0]
            _remember(self._plans, key, plan)
        result = plan[0](*arrays)
        return tuple(map(Tensor, result, plan[1])) if op.multiple else (Tensor(result, plan[1]),)

    def _arrays(self, inputs: Sequence[Tensor]) -> list[Any]:
        native, accept = self._native, self.backend.accept
        return [x._data if type(x._data) in native else accept(x._data) for x in inputs]

    def constant(self, array: np.ndarray) -> Tensor:
        return Tensor(self.backend.place(array.view()), make_spec(array.shape, array.dtype))

    def scalar(self, value: complex, dtype: DType) -> Tensor:
        scalars, key = self.backend.scalars, scalar_key(value, dtype)
        tensor: Tensor | None = scalars.get(key)
        if tensor is None:
            tensor = self.constant(scalar_array(value, dtype))
            _remember(scalars, key, tensor)
        return tensor

    def call(self, program: Program, inputs: Tensors) -> Tensors:
        kernel = program.compiled(self.backend)
        return tuple(map(Tensor, kernel(*self._arrays(inputs)), program.output_specs))

    def on_backend(self, immediate: ImmediateContext) -> AbstractContext:
        return immediate

    def __enter__(self) -> Self:
        push(current().on_backend(self))
        return self

    def __repr__(self) -> str:
        return f"ImmediateContext({self.backend.name!r})"


class Layer(AbstractContext):
    """A context that wraps the one that was current when it was entered, and passes all on."""

    parent: AbstractContext

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        return self.parent.execute(op, inputs, attrs)

    def constant(self, array: np.ndarray) -> Tensor:
        return self.parent.constant(array)

    def scalar(self, value: complex, dtype: DType) -> Tensor:
        return self.parent.scalar(value, dtype)

    def read(self, variable: Variable) -> Tensor:
        return self.parent.read(variable)

    def write(self, variable: Variable, value: Tensor) -> None:
        self.parent.write(variable, value)

    def declare(self, variable: Variable, value: Tensor) -> None:
        self.parent.declare(variable, value)

    def is_recording(self, tensor: Tensor) -> bool:
        return self.parent.is_recording(tensor)

    def on_backend(self, immediate: ImmediateContext) -> AbstractContext:
        twin = copy.copy(self)  # shallow, so a layer keeps its state in containers
        twin.parent = self.parent.on_backend(immediate)
        return twin

    @property
    def root(self) -> AbstractContext:
        return self.parent.root

    def __enter__(self) -> Self:
        self.parent = parent = current()
        self.tracing = parent.tracing
        self.locates = parent.locates or type(self).locates
        push(self)
        return self


def is_on(backend: object) -> bool:
    """Whether the backend of that name is current. Entering it anew would lose its device."""
    root = _current.get().root
    return type(root) is ImmediateContext and getattr(root._backend, "name", "") == backend


def push(context: AbstractContext) -> None:
    """Make a context current until the next `__exit__`."""
    _outer.set((_current.get(), _outer.get()))
    _current.set(context)


def scalar_key(value: complex, dtype: DType) -> Hashable:
    """Tells apart the numbers that `==` confuses: zeros of either sign."""
    if type(value) is complex:
        return repr(value), dtype
    return (value, dtype) if value else (value, dtype, math.copysign(1.0, value.real))


def scalar_array(value: complex, dtype: DType) -> np.ndarray:
    """A number as a 0-d array. One that is too large for a float becomes infinite, silently."""
    try:
        with np.errstate(over="ignore"):
            return np.array(float(value.real) if dtype in HALF else value, dtype)
    except OverflowError:
        raise misfit(value, dtype) from None


def misfit(number: complex, dtype: DType) -> Exception:
    """The error for a Python integer that is out of range."""
    return ArgumentError(f"{number} does not fit in {dtype}; use a wider dtype")


def _remember(cache: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(cache) >= _CACHE_SIZE:
        cache.clear()
    cache[key] = value


# The default context picks its backend at its first op, so that importing loads none.
_default = object.__new__(ImmediateContext)
_default._native, _default._plans = frozenset(), {}

_current: ContextVar[AbstractContext] = ContextVar("context", default=_default)
_outer: ContextVar[Any] = ContextVar("outer_contexts", default=None)

current = _current.get
