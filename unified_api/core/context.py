"""The one interface: an `Op`, and the context that gives it a meaning."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar, copy_context
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self, TypeVar, final

import numpy as np

from unified_api.core.attributes import Attrs, check_attributes
from unified_api.core.dtypes import HALF, DType
from unified_api.core.spec import TensorSpec, make_spec
from unified_api.core.tensor import Cell, Placeholder, Tensor, Tensors
from unified_api.errors import ArgumentError, Error, ShapeError

T = TypeVar("T")
OPS: dict[str, Op] = {}


@final
@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Op:
    """A name and a type rule, `infer(*specs, **attrs)`, which gives the specs of the outputs.

    `infer` refuses whatever a kernel could not run, so nothing after it checks again. Kernels,
    gradient rules and saved graphs find an op by its name. Its attributes are hashable, and
    canonical: the public function has dealt with promotion, scalars and negative axes.
    """

    name: str
    infer: Callable[..., TensorSpec | Sequence[TensorSpec]]
    _: KW_ONLY
    attrs: Attrs = field(default_factory=dict)
    """The type of each attribute, by name: a class, a `Literal`, or a tuple or union of those."""
    definition: Callable[..., Tensor | Sequence[Tensor]] | None = None
    """The op written in other ops, for whatever has no kernel or rule of its own for it."""
    multiple: bool = False
    """`infer`, the definition and the kernel return a tuple, of any length."""
    elementwise: bool = False
    """Each output element depends on just the matching elements of the broadcast inputs."""
    linear: bool = False
    """Its inexact outputs are linear, over the reals, in all its inexact inputs together."""
    bilinear: bool = False
    """It is linear in each of its two inputs while the other is held."""
    transparent: bool = False
    """The outputs are the first inputs. The op matters to gradients only, and has no kernel."""
    effect: bool = False
    """It acts on the world, so it runs exactly once per call, in order."""
    host: Callable[..., Sequence[np.ndarray]] | None = None
    """NumPy code that is its kernel on every backend. It may raise, and returns a tuple."""
    error: Callable[..., Exception] | None = None
    """Makes the op a check, with no outputs. If it fails, `error(integer, **attrs)` is raised."""
    rebuild: Callable[..., Sequence[Tensor]] | None = None
    """Called for a replayed node in place of `execute`, as the shapes may be better known now."""
    trim: Callable[..., tuple[Sequence[int], Attrs]] | None = None
    """From whether each output is used, and the attributes: which to keep, and new attributes."""

    def __post_init__(self) -> None:
        if OPS.setdefault(self.name, self) is not self:
            raise ArgumentError(f"there is already an op named {self.name!r}")

    def __call__(self, *inputs: Tensor, **attrs: object) -> Tensor:
        """Run an op with one output in the current context."""
        return current().execute(self, inputs, attrs)[0]

    def apply(self, *inputs: Tensor, **attrs: object) -> Tensors:
        """Run an op with any number of outputs in the current context."""
        return current().execute(self, inputs, attrs)

    def output_specs(self, specs: Sequence[TensorSpec], attrs: Attrs) -> tuple[TensorSpec, ...]:
        """The result of `infer` as a tuple, with the op's name put before any error."""
        try:
            if attrs or self.attrs:
                check_attributes(self.attrs, attrs)
            inferred: Any = self.infer(*specs, **attrs)
        except Error as error:
            error.args = (f"{self.name}: {error}",)
            raise
        return tuple(inferred) if self.multiple else (inferred,)

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, (self.name,)

    def __repr__(self) -> str:
        return f"Op({self.name!r})"


def _find(name: str) -> Op:
    return OPS[name]


def define(name: str, definition: Callable[..., Tensor | Sequence[Tensor]]) -> None:
    """Give an op its definition, which may use ops that were declared after it."""
    object.__setattr__(OPS[name], "definition", definition)


def expand(op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
    """Run an op's definition in the current context."""
    assert op.definition is not None
    result: Any = op.definition(*inputs, **attrs)
    outputs: Tensors = tuple(result) if op.multiple else (result,)
    found, due = [y.spec for y in outputs], op.output_specs([x.spec for x in inputs], attrs)
    if len(found) != len(due) or not all(map(TensorSpec.is_compatible, found, due)):
        raise ShapeError(f"{op.name}: its definition gives {found}, but `infer` says {list(due)}")
    return outputs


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

    def call(self, program: Any, inputs: Tensors) -> Tensors:
        """Run a whole `Program`; unless a context knows better, op by op."""
        outputs: Tensors = program.replay(inputs)
        return outputs

    def read(self, variable: Cell) -> Tensor:
        """The variable's value now."""
        return Tensor(variable._value._data, variable.spec)

    def write(self, variable: Cell, value: Tensor) -> None:
        """Give the variable a new value."""
        if isinstance(value._data, Placeholder):  # no op runs here, so none would notice
            value._data.refuse("a Variable outside the trace")
        variable._value = Tensor(value._data, value.spec)

    def declare(self, variable: Cell, value: Tensor) -> None:
        """Give a new variable its first value."""
        self.write(variable, value)

    def is_recording(self, tensor: Tensor) -> bool:
        """Whether a tape is following the tensor."""
        return False

    def on_backend(self, immediate: AbstractContext) -> AbstractContext:
        """This context with its ops sent to another backend. Tapes and traces carry on."""
        return self

    @property
    def root(self) -> AbstractContext:
        """The context at the bottom of any layers."""
        return self

    def __enter__(self) -> Self:
        push(self, self)
        return self

    def __exit__(self, *exception: object) -> None:
        self._leave(KeyboardInterrupt in exception[:1])
        if ValueError in exception[:1]:
            _raise_what_numpy_hid(exception[1])

    def _leave(self, interrupted: bool) -> None:
        blocks = _blocks.get()
        index = len(blocks) - 1
        while index >= 0 and blocks[index][0] is not self:
            index -= 1
        if index < 0:  # a generator that was resumed elsewhere
            return
        outer, inner = blocks[index][1], blocks[index + 1 :]
        if inner and not interrupted:
            # A generator's block has overlapped this one, which now ends when that one does.
            _blocks.set((*blocks[:index], (inner[0][0], outer), *inner[1:]))
        else:
            _current.set(outer)
            _blocks.set(blocks[:index])


class _Ended:
    """Takes over the methods of a layer or a trace that has ended, and passes everything on.

    A thread or a task that inherited a context still has it as its current one afterwards, and
    nothing outside that thread can change this. A flag would slow every op, so `end` changes the
    class instead.
    """

    _live_class: type
    _below: Callable[[], AbstractContext]

    tracing = property(lambda self: self._below().tracing)
    locates = property(lambda self: self._below().locates)
    root = property(lambda self: self._below().root)

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        return self._below().execute(op, inputs, attrs)

    def constant(self, array: np.ndarray) -> Tensor:
        return self._below().constant(array)

    def scalar(self, value: complex, dtype: DType) -> Tensor:
        return self._below().scalar(value, dtype)

    def call(self, program: Any, inputs: Tensors) -> Tensors:
        return self._below().call(program, inputs)

    def read(self, variable: Cell) -> Tensor:
        return self._below().read(variable)

    def write(self, variable: Cell, value: Tensor) -> None:
        self._below().write(variable, value)

    def declare(self, variable: Cell, value: Tensor) -> None:
        self._below().declare(variable, value)

    def is_recording(self, tensor: Tensor) -> bool:
        return self._below().is_recording(tensor)

    def on_backend(self, immediate: AbstractContext) -> AbstractContext:
        return self._below().on_backend(immediate)


@functools.cache
def _ended_class(live: type) -> type:
    # The live class comes first, since `__class__` can change only between equal layouts.
    members = {name: x for name, x in vars(_Ended).items() if not name.startswith("__")}
    names = {"__module__": live.__module__, "__qualname__": live.__qualname__}
    return type(live.__name__, (live, _Ended), {**members, **names, "_live_class": live})


def end(context: Any) -> None:
    """From now on the context hands everything to `context._below()`."""
    if not isinstance(context, _Ended):
        live: type = type(context)
        context.__class__ = _ended_class(live)


def revive(context: Any) -> None:
    """Undo `end`, for a context that is entered again."""
    if isinstance(context, _Ended):
        context.__class__ = context._live_class


def current_and_open() -> AbstractContext:
    """The current context, without any that this thread has inherited and outlived."""
    context = current()
    while isinstance(context, _Ended):
        context = context._below()
    return context


def outside_of(entered: AbstractContext) -> AbstractContext:
    """What was current when this thread, or the one that it inherited from, entered a context."""
    return next((outer for each, outer in _blocks.get() if each is entered), default)


def _raise_what_numpy_hid(error: Any) -> None:
    """When `array[i] = tensor` fails in our `__float__`, NumPy blames a sequence instead."""
    cause = error.__cause__
    if isinstance(cause, Error) and str(error).startswith("setting an array element"):
        raise cause.with_traceback(error.__traceback__) from None


def push(entered: AbstractContext, context: AbstractContext) -> None:
    """Make a context current until `entered.__exit__`."""
    _blocks.set((*_blocks.get(), (entered, _current.get())))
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


class _Default(AbstractContext):
    """`immediate.py`, which is built on this module, turns it into an `ImmediateContext`."""

    execute: Any = None


default: AbstractContext = _Default()
_current: ContextVar[AbstractContext] = ContextVar("context", default=default)
# For each open `with` block, what was entered and what had been current.
_blocks: ContextVar[tuple[tuple[AbstractContext, AbstractContext], ...]]
_blocks = ContextVar("blocks", default=())
current = _current.get


def run_under(context: AbstractContext, function: Callable[..., T], *args: object) -> T:
    """`function(*args)`, with just that context current."""
    outer = current()
    try:
        _current.set(context)
        return function(*args)
    finally:
        _current.set(outer)


def contained(function: Callable[..., T], *args: object) -> T:
    """`function(*args)`, after which none of its contexts is current, wherever Ctrl-C stops it."""
    inside = copy_context()
    result = inside.run(function, *args)
    for variable, value in inside.items():  # the user's own context variables stay as they were set
        if variable.get(None) is not value and variable is not _current and variable is not _blocks:
            variable.set(value)
    return result
