"""`Op` and `AbstractContext`: the one interface through which everything in the library runs.

An op only describes an operation. Calling it sends it to the *current context*, which decides what
happens: an immediate context runs a kernel, a tracing context adds a node to a graph, and a tape
records the op and passes it on. Each thread and each asyncio task has its own current context.
"""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self, TypeVar, final

import numpy as np

from unified_api.core.attributes import Attrs, check_attributes
from unified_api.core.dtypes import DType
from unified_api.core.scalars import scalar_array
from unified_api.core.spec import TensorSpec, make_spec
from unified_api.core.tensor import Cell, Placeholder, Tensor, Tensors
from unified_api.errors import ArgumentError, Error, ShapeError

T = TypeVar("T")
OPS: dict[str, Op] = {}  # every op, by its name
USERS_OPS: set[Op] = set()  # the ops that were declared outside this library


@final
@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Op:
    """An operation on tensors: a name, a type rule, and some facts that transforms rely on.

    Kernels, gradient rules and saved graphs find an op by its name. An op takes tensors, and
    hashable attributes as keywords. The public function around it deals with type promotion, Python
    numbers and negative axes, so that the op sees its arguments in one form only.

    Args:
        name: A name that no other op has.
        infer: The type rule. `infer(*specs, **attrs)` returns the spec of the output. It must raise
            for anything that a kernel could not run, because nothing after it checks again.
        attrs: The type of each attribute, by name: a class, a `Literal`, or a tuple or a union of
            those.
        definition: The op written in other ops, as `definition(*inputs, **attrs)`. It serves each
            backend that has no kernel for the op, and each transform that has no rule.
        multiple: Whether `infer`, the definition and the kernel return a tuple, of any length.
        elementwise: Whether each element of the output depends only on the matching elements of
            the broadcast inputs.
        linear: Whether the floating-point and complex outputs are linear, over the real numbers,
            in all such inputs together.
        bilinear: Whether the op is linear in each of its two inputs while the other is fixed.
        transparent: Whether the outputs are just the first inputs. Such an op matters only to
            gradients, and has no kernel.
        effect: Whether the op has a side effect, so that it runs exactly once per call, in order.
        host: NumPy code that is the kernel on every backend. It may raise, and returns a tuple.
        error: For a check, which is an op with no outputs: `error(integer, **attrs)` returns the
            exception to raise when the check fails.
        rebuild: For an op that holds a program, or that needs a size which a trace may not know:
            what `Program.replay` calls in place of the op, as shapes may be better known by then.
        trim: For dropping unused outputs. `trim(used, **attrs)` takes a flag for each output, and
            returns the indices of the outputs to keep, and the new attributes.

    Raises:
        ArgumentError: There is already an op with this name.

    Example:
        >>> cube = ua.Op("example_cube", lambda x: x, definition=lambda x: x * x * x)
        >>> ua.grad(cube)(ua.asarray(2.0))
        Tensor(12., dtype=float64)
    """

    name: str
    infer: Callable[..., TensorSpec | Sequence[TensorSpec]]
    _: KW_ONLY
    attrs: Attrs = field(default_factory=dict)
    definition: Callable[..., Tensor | Sequence[Tensor]] | None = None
    multiple: bool = False
    elementwise: bool = False
    linear: bool = False
    bilinear: bool = False
    transparent: bool = False
    effect: bool = False
    host: Callable[..., Sequence[np.ndarray]] | None = None
    error: Callable[..., Exception] | None = None
    rebuild: Callable[..., Sequence[Tensor]] | None = None
    trim: Callable[..., tuple[Sequence[int], Attrs]] | None = None

    def __post_init__(self) -> None:
        if OPS.setdefault(self.name, self) is not self:
            raise ArgumentError(f"there is already an op named {self.name!r}")
        declarer = sys._getframe(2).f_globals  # the frame between is the generated `__init__`
        if not declarer.get("__name__", "").startswith("unified_api."):
            USERS_OPS.add(self)

    def __call__(self, *inputs: Tensor, **attrs: object) -> Tensor:
        """Run an op with one output in the current context."""
        return current().execute(self, inputs, attrs)[0]

    def apply(self, *inputs: Tensor, **attrs: object) -> Tensors:
        """Run the op in the current context, however many outputs it has.

        Args:
            inputs: The input tensors.
            attrs: The op's attributes.

        Returns:
            A tuple of the outputs.
        """
        return current().execute(self, inputs, attrs)

    def output_specs(self, specs: Sequence[TensorSpec], attrs: Attrs) -> tuple[TensorSpec, ...]:
        """Check the op's arguments, and return the specs of its outputs.

        Args:
            specs: The specs of the inputs.
            attrs: The op's attributes, by name.

        Returns:
            A tuple with a spec for each output.

        Raises:
            Error: The attributes are not the declared ones, or `infer` refuses the arguments. The
                message starts with the op's name.
        """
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
    """Return the op that a pickle names."""
    return OPS[name]


def define(name: str, definition: Callable[..., Tensor | Sequence[Tensor]]) -> None:
    """Give an op its definition, which may use ops that were declared after it."""
    object.__setattr__(OPS[name], "definition", definition)


def expand(op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
    """Run an op's definition in the current context, and check its outputs against `infer`."""
    assert op.definition is not None
    result: Any = op.definition(*inputs, **attrs)
    outputs: Tensors = tuple(result) if op.multiple else (result,)
    actual = [y.spec for y in outputs]
    expected = list(op.output_specs([x.spec for x in inputs], attrs))
    if len(actual) != len(expected) or not all(map(TensorSpec.is_compatible, actual, expected)):
        raise ShapeError(f"{op.name}: its definition gives {actual}, but `infer` says {expected}")
    return outputs


class AbstractContext(ABC):
    """The base of every context, which decides what it means to run an op.

    Entering a context with `with` makes it current in this thread or task. A subclass must write
    `execute`, and may override the other methods.

    Attributes:
        tracing: Whether ops end up in a graph, so that tensors have no values yet.
        locates: Whether the context asks which line of the user's code each op came from.
    """

    tracing = False
    locates = False

    @abstractmethod
    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        """Run one op.

        Args:
            op: The op.
            inputs: A tuple of its input tensors.
            attrs: Its attributes, by name.

        Returns:
            A tuple of the outputs, each of which is a new `Tensor` object.
        """

    def constant(self, array: np.ndarray) -> Tensor:
        """Return a tensor with the values of an array.

        Args:
            array: A NumPy array, which the caller must not change afterwards.
        """
        return Tensor(array.view(), make_spec(array.shape, array.dtype))

    def scalar(self, value: complex, dtype: DType) -> Tensor:
        """Return a Python number as an operand. The tensor may be cached, so users never get it.

        Args:
            value: The number.
            dtype: The dtype of the tensor.
        """
        return self.constant(scalar_array(value, dtype))

    def call(self, program: Any, inputs: Tensors) -> Tensors:
        """Run a whole program. By default its ops are sent to the current context one at a time.

        Args:
            program: A `Program`.
            inputs: A tuple with a tensor for each of the program's inputs.

        Returns:
            A tuple of the program's outputs.
        """
        outputs: Tensors = program.replay(inputs)
        return outputs

    def read(self, variable: Cell) -> Tensor:
        """Return the value that a variable has now.

        Args:
            variable: The variable.
        """
        return Tensor(variable._value._data, variable.spec)

    def write(self, variable: Cell, value: Tensor) -> None:
        """Give a variable a new value.

        Args:
            variable: The variable.
            value: A tensor with the variable's shape and dtype.
        """
        if isinstance(value._data, Placeholder):  # no op runs here, so nothing else would notice
            value._data.refuse("a Variable outside the trace")
        variable._value = Tensor(value._data, value.spec)

    def declare(self, variable: Cell, value: Tensor) -> None:
        """Give a variable that is being created its first value.

        Args:
            variable: The new variable.
            value: Its first value.
        """
        self.write(variable, value)

    def is_recording(self, tensor: Tensor) -> bool:
        """Return whether taking a tensor's values would cut a derivative that is being recorded.

        Args:
            tensor: The tensor whose values are wanted outside the ops, as by `float`.
        """
        return False

    def on_backend(self, immediate: AbstractContext) -> AbstractContext:
        """Return this context with its ops sent to another backend. Tapes and traces carry on.

        Args:
            immediate: The `ImmediateContext` of that backend.
        """
        return self

    @property
    def root(self) -> AbstractContext:
        """The context beneath all context layers: an immediate context, or a trace."""
        return self

    def __enter__(self) -> Self:
        push(self, self)
        return self

    def __exit__(self, *exception: object) -> None:
        self._leave(interrupted=KeyboardInterrupt in exception[:1])
        if ValueError in exception[:1]:
            _raise_what_numpy_hid(exception[1])

    def _leave(self, interrupted: bool) -> None:
        """End this context's `with` block, which a generator can make end out of order.

        After Ctrl-C, any inner block that failed to end is ended too.
        """
        blocks = _blocks.get()
        index = len(blocks) - 1
        while index >= 0 and blocks[index][0] is not self:
            index -= 1
        if index < 0:  # the block is in a generator that another thread or task has resumed
            return
        _, outer = blocks[index]
        inner_blocks = blocks[index + 1 :]
        if inner_blocks and not interrupted:
            # A generator's block is still open, so that block will restore the outer context.
            (inner, _), *innermost = inner_blocks
            _blocks.set((*blocks[:index], (inner, outer), *innermost))
        else:
            _current.set(outer)
            _blocks.set(blocks[:index])


def outside_of(entered: AbstractContext) -> AbstractContext:
    """Return the context that was current when `entered` was entered, or else the default."""
    return next((outer for each, outer in _blocks.get() if each is entered), default)


def _raise_what_numpy_hid(error: Any) -> None:
    """Raise our own error if `array[i] = tensor` failed with it, since NumPy hides the cause."""
    cause = error.__cause__
    if isinstance(cause, Error) and str(error).startswith("setting an array element"):
        raise cause.with_traceback(error.__traceback__) from None


def push(entered: AbstractContext, context: AbstractContext) -> None:
    """Make `context` current until the `with` block of `entered` ends.

    The two differ when an `ImmediateContext` is entered inside a tape, a transform or a trace.
    """
    _blocks.set((*_blocks.get(), (entered, _current.get())))
    _current.set(context)


class _Default(AbstractContext):
    """The temporary class of the default context, which immediate.py makes an `ImmediateContext`.

    That class cannot be imported here, since immediate.py imports this file.
    """

    execute: Any = None


default: AbstractContext = _Default()
_current: ContextVar[AbstractContext] = ContextVar("context", default=default)
# For each open `with` block: the context that was entered, and the one that was current before.
_blocks: ContextVar[tuple[tuple[AbstractContext, AbstractContext], ...]]
_blocks = ContextVar("blocks", default=())
current = _current.get


def run_under(context: AbstractContext, function: Callable[..., T], *args: object) -> T:
    """Return `function(*args)`, called with `context` current. It is not entered as by `with`."""
    outer = current()
    try:
        _current.set(context)
        return function(*args)
    finally:
        _current.set(outer)


def run_isolated(function: Callable[..., T], *args: object) -> T:
    """Return `function(*args)`, and leave none of its contexts current, even after Ctrl-C.

    Ctrl-C can strike before a `with` block has cleaned up, so the function runs in a copy of
    Python's context variables. What it set in any other `ContextVar` is then copied back.
    """
    inside = copy_context()
    result = inside.run(function, *args)
    for variable, value in inside.items():
        if variable.get(None) is not value and variable is not _current and variable is not _blocks:
            variable.set(value)
    return result
