"""`ImmediateContext`: each op runs at once, on a backend."""

import cmath
from collections.abc import Hashable, Sequence
from typing import Any, Self, final

import numpy as np

from unified_api.core import context, jax_traces
from unified_api.core.attributes import Attrs
from unified_api.core.backend import Backend, Kernel, compiled, get_backend, kernel_for
from unified_api.core.context import AbstractContext, Op, current, default, push, scalar_key
from unified_api.core.dtypes import DType
from unified_api.core.jax_traces import jax_trace
from unified_api.core.memory import all_unaliased, unaliased
from unified_api.core.other_threads import elsewhere, everywhere, here
from unified_api.core.program import Program
from unified_api.core.spec import make_spec
from unified_api.core.tensor import Cell, Placeholder, Tensor, Tensors
from unified_api.core.types import Device

_CACHE_SIZE = 1 << 14

_new = object.__new__  # a third quicker than `Tensor(...)`


@final
class ImmediateContext(AbstractContext):
    """Runs each op at once on a backend: by default `$UNIFIED_API_BACKEND`, or else NumPy.

    >>> with ua.ImmediateContext("jax"):
    ...     ua.asarray([1.0, 2.0]) * 2
    Tensor([2., 4.], dtype=float64)
    """

    # The default context picks its backend at its first op, so that importing loads none.
    _backend: Backend | None = None
    _native: frozenset[type] = frozenset()
    _plans: dict[Hashable, tuple[Kernel, Any]] = {}  # noqa: RUF012

    def __init__(self, backend: str | Backend | None = None, *, device: Device = None) -> None:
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
        if everywhere and not everywhere <= here():
            return _shown(inputs, self._execute(op, inputs, attrs), op.name != "stop_gradient")
        # Unrolled for up to three inputs: on small arrays this is most of an op's time.
        count, y = len(inputs), _new(Tensor)
        if count == 2:
            a, b = inputs
            plan = self._plans.get(
                (op, a.spec, b.spec, *attrs.items()) if attrs else (op, a.spec, b.spec)
            )
            if not plan or type(a._data) not in self._native or type(b._data) not in self._native:
                return self._execute(op, inputs, attrs)
            y._data = plan[0](a._data, b._data)
            if a._borrowed or b._borrowed:
                y._data = unaliased(y._data, inputs)
        elif count == 1:
            (a,) = inputs
            plan = self._plans.get((op, a.spec, *attrs.items()) if attrs else (op, a.spec))
            if not plan or type(a._data) not in self._native:
                return self._execute(op, inputs, attrs)
            y._data = plan[0](a._data)
            if a._borrowed:
                y._data = unaliased(y._data, inputs)
        elif count == 3 and not attrs:
            a, b, c = inputs
            plan = self._plans.get((op, a.spec, b.spec, c.spec))
            if not (
                plan and self._native.issuperset((type(a._data), type(b._data), type(c._data)))
            ):
                return self._execute(op, inputs, attrs)
            y._data = plan[0](a._data, b._data, c._data)
            if a._borrowed or b._borrowed or c._borrowed:
                y._data = unaliased(y._data, inputs)
        else:
            return self._execute(op, inputs, attrs)
        y.spec = plan[1]
        y._borrowed = y._finite = False
        y._key = None
        return (y,)

    def _execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        backend = self.backend
        specs = [x.spec for x in inputs]
        if op.transparent:
            if not attrs:
                _remember(self._plans, (op, *specs), (lambda first, *_: first, specs[0]))
            count = len(op.output_specs(specs, attrs)) if op.multiple else 1
            return tuple(
                map(Tensor, all_unaliased([x._data for x in inputs[:count]], inputs), specs)
            )
        arrays = self._arrays(inputs)
        # The fast path above assumes one output, so other ops are filed where it does not look.
        key = (op.name if op.multiple else op, *specs, *attrs.items())
        plan: Any = self._plans.get(key)
        if plan is None:
            inferred = op.output_specs(specs, attrs)
            plan = kernel_for(backend, op, specs, attrs), inferred if op.multiple else inferred[0]
            _remember(self._plans, key, plan)
        results = all_unaliased(plan[0](*arrays) if op.multiple else [plan[0](*arrays)], inputs)
        return tuple(map(Tensor, results, plan[1] if op.multiple else [plan[1]]))

    def _arrays(self, inputs: Sequence[Tensor]) -> list[Any]:
        native, accept = self._native, self.backend.accept
        return [x._data if type(x._data) in native else accept(x._data) for x in inputs]

    def constant(self, array: np.ndarray) -> Tensor:
        return Tensor(self.backend.place(array.view()), make_spec(array.shape, array.dtype))

    def scalar(self, value: complex, dtype: DType) -> Tensor:
        scalars, key = self.backend.scalars, scalar_key(value, dtype)
        tensor: Tensor | None = scalars.get(key)
        if tensor is None:
            array = context.scalar_array(value, dtype)
            tensor = self.constant(array)
            tensor._finite = cmath.isfinite(array.item())
            _remember(scalars, key, tensor)
        return tensor

    def call(self, program: Program, inputs: Tensors) -> Tensors:
        kernel = compiled(program, self.backend)
        results = all_unaliased(kernel(*self._arrays(inputs)), inputs)
        outputs = tuple(map(Tensor, results, program.output_specs))
        return _shown(inputs, outputs, True) if everywhere else outputs

    def read(self, variable: Cell) -> Tensor:
        if jax_trace() is not None:
            jax_traces.note_read(variable)
        value = _new(Tensor)
        value._data, value.spec = variable._value._data, variable.spec
        value._borrowed = value._finite = False
        value._key = None
        for follower in elsewhere() if everywhere else ():
            follower._missed_read(variable, value)
        return value

    def write(self, variable: Cell, value: Tensor) -> None:
        if type(value._data) not in self._native and isinstance(value._data, Placeholder):
            value._data.refuse("a Variable outside the trace")
        for follower in elsewhere() if everywhere else ():
            follower._missed_write(variable, value)
        value, trace = Tensor(value._data, value.spec), jax_trace()
        if trace is None and not jax_traces.compiled_values:
            variable._value = value
        else:
            jax_traces.assign(variable, value, trace)

    def declare(self, variable: Cell, value: Tensor) -> None:
        super().write(variable, value)
        for follower in elsewhere() if everywhere else ():
            follower._missed_write(variable, value)
        if (trace := jax_trace()) is not None:
            jax_traces.note_creation(variable, trace)

    def is_recording(self, tensor: Tensor) -> bool:
        return any(follower._would_miss(tensor) for follower in elsewhere())

    def on_backend(self, immediate: AbstractContext) -> AbstractContext:
        return immediate

    def __enter__(self) -> Self:
        push(self, current().on_backend(self))
        return self

    def __repr__(self) -> str:
        return f"ImmediateContext({self.backend.name!r})"


default.__class__ = ImmediateContext


def current_backend() -> Backend:
    """The backend that ops run on now; under a trace, the default one."""
    root = current().root
    return root.backend if isinstance(root, ImmediateContext) else get_backend()


def is_on(backend: object) -> bool:
    """Whether the backend of that name is current. Entering it anew would lose its device."""
    root = current().root
    return type(root) is ImmediateContext and getattr(root._backend, "name", "") == backend


def _shown(inputs: Tensors, outputs: Tensors, differentiable: bool) -> Tensors:
    for follower in elsewhere() if differentiable else ():
        follower._missed_op(inputs, outputs)
    return outputs


def _remember(cache: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(cache) >= _CACHE_SIZE:
        cache.clear()
    cache[key] = value
