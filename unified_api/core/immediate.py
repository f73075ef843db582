"""`ImmediateContext`: the context that runs each op at once, on a backend.

The first time that it meets an op with certain input specs and attributes, it checks them with the
op's `infer`, and asks the backend for a kernel. It caches the kernel with the output's spec, so the
same op then costs one dictionary lookup. A trace calls `infer` too, so both raise the same errors.

A tensor is *borrowed* if it shares memory with a user's array, so a result that is a view of it
is copied (memory.py). `open_followers` holds the tapes and traces that are open in any thread.
Each is told of the ops that run outside it (other_threads.py).
"""

import cmath
from collections.abc import Hashable, Sequence
from typing import Any, Self, final

import numpy as np

from unified_api.core import jax_traces
from unified_api.core.attributes import Attrs
from unified_api.core.backend import Backend, Kernel, compiled, get_backend, kernel_for
from unified_api.core.context import AbstractContext, Op, current, default, push
from unified_api.core.dtypes import DType
from unified_api.core.jax_traces import jax_trace
from unified_api.core.memory import all_unaliased, unaliased
from unified_api.core.other_threads import enclosing, open_followers, outside_followers
from unified_api.core.program import Program
from unified_api.core.scalars import scalar_array, scalar_key
from unified_api.core.spec import make_spec
from unified_api.core.tensor import Cell, Placeholder, Tensor, Tensors
from unified_api.core.types import Device

_CACHE_SIZE = 1 << 14  # a cache is emptied at this size, so that new shapes cannot fill memory

_new = object.__new__  # with the slots set by hand, this is a third quicker than `Tensor(...)`


@final
class ImmediateContext(AbstractContext):
    """A context that runs each op at once on a backend. The default context is one of these.

    Entering it inside a gradient tape or another transform changes only the backend, and the
    transform carries on.

    Args:
        backend: A `Backend`, or a name such as "numpy", "jax", "torch", "native" or "auto". By
            default it is the environment variable `UNIFIED_API_BACKEND`, or else "numpy".
        device: The device on which a named backend runs, such as "cpu" or "cuda:0".

    Raises:
        BackendError: The backend or the device is unknown, or the backend is not installed.

    Example:
        >>> with ua.ImmediateContext("jax"):
        ...     ua.asarray([1.0, 2.0]) * 2
        Tensor([2., 4.], dtype=float64)
    """

    # The default context picks its backend at its first op, so that importing loads none.
    _backend: Backend | None = None
    _array_types: frozenset[type] = frozenset()
    _kernels: dict[Hashable, tuple[Kernel, Any]] = {}  # noqa: RUF012

    def __init__(self, backend: str | Backend | None = None, *, device: Device = None) -> None:
        self._bind(get_backend(backend, device))

    def _bind(self, backend: Backend) -> Backend:
        """Make this context run on `backend`, and return that backend."""
        self._backend = backend
        self._array_types = backend.array_types
        self._kernels = backend.plans
        return backend

    @property
    def backend(self) -> Backend:
        """The backend that runs the ops."""
        return self._backend or self._bind(get_backend())

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        if open_followers and not open_followers <= enclosing():  # another thread has a tape open
            outputs = self._execute(op, inputs, attrs)
            if op.name != "stop_gradient":
                _report_op(inputs, outputs)
            return outputs
        # On small arrays this method is most of an op's time. So it repeats `_execute`, unrolled,
        # for a cached op with one output and up to three inputs that are already on the backend.
        count = len(inputs)
        y = _new(Tensor)
        own_types = self._array_types
        if count == 2:
            a, b = inputs
            cached = self._kernels.get(
                (op, a.spec, b.spec, *attrs.items()) if attrs else (op, a.spec, b.spec)
            )
            if not cached or type(a._data) not in own_types or type(b._data) not in own_types:
                return self._execute(op, inputs, attrs)
            kernel, y.spec = cached
            y._data = kernel(a._data, b._data)
            if a._borrowed or b._borrowed:
                y._data = unaliased(y._data, inputs)
        elif count == 1:
            (a,) = inputs
            cached = self._kernels.get((op, a.spec, *attrs.items()) if attrs else (op, a.spec))
            if not cached or type(a._data) not in own_types:
                return self._execute(op, inputs, attrs)
            kernel, y.spec = cached
            y._data = kernel(a._data)
            if a._borrowed:
                y._data = unaliased(y._data, inputs)
        elif count == 3 and not attrs:
            a, b, c = inputs
            cached = self._kernels.get((op, a.spec, b.spec, c.spec))
            if not cached or not own_types.issuperset(
                (type(a._data), type(b._data), type(c._data))
            ):
                return self._execute(op, inputs, attrs)
            kernel, y.spec = cached
            y._data = kernel(a._data, b._data, c._data)
            if a._borrowed or b._borrowed or c._borrowed:
                y._data = unaliased(y._data, inputs)
        else:
            return self._execute(op, inputs, attrs)
        y._borrowed = y._finite = False
        y._key = None
        return (y,)

    def _execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        """Run any op, and cache its kernel for `execute`."""
        backend = self.backend
        specs = [x.spec for x in inputs]
        if op.transparent:
            if not attrs and not op.multiple:  # `execute` assumes one output
                _remember(self._kernels, (op, *specs), (lambda first, *_: first, specs[0]))
            count = len(op.output_specs(specs, attrs)) if op.multiple else 1
            results = all_unaliased([x._data for x in inputs[:count]], inputs)
            return tuple(map(Tensor, results, specs))
        arrays = self._arrays(inputs)
        # `execute` assumes one output, so other ops are cached by name, where it does not look.
        key = (op.name if op.multiple else op, *specs, *attrs.items())
        cached: Any = self._kernels.get(key)
        if cached is None:
            inferred = op.output_specs(specs, attrs)
            cached = kernel_for(backend, op, specs, attrs), inferred if op.multiple else inferred[0]
            _remember(self._kernels, key, cached)
        kernel, output_spec = cached
        if op.multiple:
            return tuple(map(Tensor, all_unaliased(kernel(*arrays), inputs), output_spec))
        (result,) = all_unaliased([kernel(*arrays)], inputs)
        return (Tensor(result, output_spec),)

    def _arrays(self, inputs: Sequence[Tensor]) -> list[Any]:
        """Return the inputs' arrays, converting any that belongs to another backend."""
        own_types = self._array_types
        accept = self.backend.accept
        return [x._data if type(x._data) in own_types else accept(x._data) for x in inputs]

    def constant(self, array: np.ndarray) -> Tensor:
        return Tensor(self.backend.place(array.view()), make_spec(array.shape, array.dtype))

    def scalar(self, value: complex, dtype: DType) -> Tensor:
        scalars = self.backend.scalars
        key = scalar_key(value, dtype)
        tensor: Tensor | None = scalars.get(key)
        if tensor is None:
            array = scalar_array(value, dtype)
            tensor = self.constant(array)
            tensor._finite = cmath.isfinite(array.item())
            _remember(scalars, key, tensor)
        return tensor

    def call(self, program: Program, inputs: Tensors) -> Tensors:
        kernel = compiled(program, self.backend)
        results = all_unaliased(kernel(*self._arrays(inputs)), inputs)
        outputs = tuple(map(Tensor, results, program.output_specs))
        if open_followers:
            _report_op(inputs, outputs)
        return outputs

    def read(self, variable: Cell) -> Tensor:
        if jax_trace() is not None:
            jax_traces.note_read(variable)
        value = _new(Tensor)
        value._data = variable._value._data
        value.spec = variable.spec
        value._borrowed = value._finite = False
        value._key = None
        if open_followers:
            for follower in outside_followers():
                follower._missed_read(variable, value)
        return value

    def write(self, variable: Cell, value: Tensor) -> None:
        if type(value._data) not in self._array_types and isinstance(value._data, Placeholder):
            value._data.refuse("a Variable outside the trace")
        if open_followers:
            _report_write(variable, value)
        value = Tensor(value._data, value.spec)
        trace = jax_trace()
        if trace is None and not jax_traces.compiled_values:
            variable._value = value
        else:
            jax_traces.assign(variable, value, trace)

    def declare(self, variable: Cell, value: Tensor) -> None:
        super().write(variable, value)
        if open_followers:
            _report_write(variable, value)
        if (trace := jax_trace()) is not None:
            jax_traces.note_creation(variable, trace)

    def is_recording(self, tensor: Tensor) -> bool:
        if not open_followers:
            return False
        return any(follower._would_miss(tensor) for follower in outside_followers())

    def on_backend(self, immediate: AbstractContext) -> AbstractContext:
        return immediate

    def __enter__(self) -> Self:
        push(self, current().on_backend(self))
        return self

    def __repr__(self) -> str:
        return f"ImmediateContext({self.backend.name!r})"


default.__class__ = ImmediateContext  # context.py makes the object, but cannot import this class


def current_backend() -> Backend:
    """Return the backend that ops run on now. Under a trace, that is the default backend."""
    root = current().root
    return root.backend if isinstance(root, ImmediateContext) else get_backend()


def is_on(backend: object) -> bool:
    """Return whether a backend with this name is current, on whatever device."""
    root = current().root
    return type(root) is ImmediateContext and getattr(root._backend, "name", "") == backend


def _report_op(inputs: Tensors, outputs: Tensors) -> None:
    """Tell the tapes and traces of other threads about an op that they did not see."""
    for follower in outside_followers():
        follower._missed_op(inputs, outputs)


def _report_write(variable: Cell, value: Tensor) -> None:
    """Tell the tapes and traces of other threads about an assignment that they did not see."""
    for follower in outside_followers():
        follower._missed_write(variable, value)


def _remember(cache: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(cache) >= _CACHE_SIZE:
        cache.clear()
    cache[key] = value
