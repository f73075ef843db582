"""`Batcher`, the context layer under `vmap`, and the table of its rules.

Each tensor that a `Batcher` owns is *mapped*: it has the spec of one example, and wraps a *batch*,
which holds all the examples along its first axis. Any other tensor is *shared* by the examples.
"""

from __future__ import annotations

import copy
import enum
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NoReturn, Self, TypeAlias, TypeVar, final

from unified_api.core import (
    OPS,
    Attrs,
    Cell,
    Layer,
    Op,
    Program,
    Tensor,
    Tensors,
    TensorSpec,
    dtypes,
    user_line,
)
from unified_api.core.context import run_isolated, run_under
from unified_api.core.layer import Transform
from unified_api.core.program import call_op, check_inputs, single_node
from unified_api.core.spec import MAX_RANK, equal_shape
from unified_api.core.tensor import Successor
from unified_api.core.types import R
from unified_api.errors import TracedValueError, TraceError
from unified_api.ops import reductions
from unified_api.ops.creation import arange, zeros_like
from unified_api.ops.elementwise import where
from unified_api.ops.inference import demand
from unified_api.ops.manipulation import broadcast_to, reshape, stack
from unified_api.ops.markers import identity, reassign, stop_gradient_op
from unified_api.ops.partial.deferred import has_unknown_sizes
from unified_api.ops.random.generator import NEXT_DRAW, Stream
from unified_api.ops.random.philox import random_columns
from unified_api.ops.shapes import shape, shape_op
from unified_api.ops.tensor.conversion import cast
from unified_api.tracing.nested.control import scan
from unified_api.tracing.nested.control_ops import element

BatchingRule: TypeAlias = Callable[..., Sequence[Tensor] | None]
F = TypeVar("F", bound=BatchingRule)

RULES: dict[Op, BatchingRule] = {}


def rule(*names: str) -> Callable[[F], F]:
    """Return a decorator that registers a batching rule for the ops with these names.

    The rule is called as `rule(batcher, op, *inputs, **attrs)` if at least one input is mapped. It
    runs under the batcher's parent context, so it must unwrap the inputs and compute on batches. It
    returns the outputs as one example sees them, or `None` for a case that it does not handle.
    """

    def register(function: F) -> F:
        RULES.update({OPS[name]: function for name in names})
        return function

    return register


class Divergence(enum.Enum):
    """How a batcher runs a loop or a branch in which the examples go different ways."""

    DEFERRED = enum.auto()
    """A loop becomes a `mapped_loop` op, which leaves the method to the backend."""
    STAND_INS = enum.auto()
    """All examples take every step, and an inactive example borrows an active example's values."""
    MASKED = enum.auto()
    """As `STAND_INS`, but only ops that could fail borrow. The result cannot be differentiated."""


@final
class Batcher(Transform):
    """A transform that runs each op once for a whole batch.

    An op with no rule is replaced by its definition. If it has no definition either, it runs for
    one example after another.

    Args:
        size: The number of examples. It is a tensor if a trace does not know that number yet.
        divergence: How to run the loops and branches whose predicates are mapped.
    """

    # Each call of `run` has its own copy of this state.
    _local_variables: set[Cell]  # the variables that were created during the call
    _mapped_values: dict[Cell, Tensor]  # the value of each variable that differs between examples
    _outer_keys: dict[Cell, Tensor]  # the first state of each outer random generator that was read

    def __init__(self, size: int | Tensor, divergence: Divergence = Divergence.DEFERRED) -> None:
        self.size: Any = size
        self.divergence = divergence
        self._original = self  # type: ignore[assignment]

    def run(self, function: Callable[..., R], *args: Any) -> R:
        """Return `function(*args)`, run under this transform on top of the current context.

        A rule may call this too, to compute on mapped tensors as the user's function would.
        """
        layer = copy.copy(self)
        layer._local_variables = set()
        layer._mapped_values = {}
        layer._outer_keys = {}

        def run_under_layer() -> R:
            with layer:
                return function(*args)

        result = run_isolated(run_under_layer)
        # Seeding the examples' generators counts as one draw of the outer generator, if any example
        # drew.
        for stream, key in layer._outer_keys.items():
            draw_counts = self.batch(layer._mapped_values[stream])[..., 1]  # of (seed, count) pairs
            layer.parent.write(stream, where(reductions.any(draw_counts > 0), key + NEXT_DRAW, key))
        for state in (layer._local_variables, layer._mapped_values, layer._outer_keys):
            state.clear()
        return result

    def __enter__(self) -> Self:
        # Skip `Transform.__enter__`, so that the copy from `run` owns the original's tensors.
        return Layer.__enter__(self)

    def example(self, batch: Tensor) -> Tensor:
        """Return the mapped tensor that wraps a batch."""
        return self.own(element(batch.spec), batch)

    def examples(self, batches: Sequence[Tensor], mapped: Sequence[bool] | None = None) -> Tensors:
        """Wrap each batch as a mapped tensor. An input stays shared if its flag is false."""
        if mapped is None:
            return tuple([self.example(x) for x in batches])
        pairs = zip(batches, mapped, strict=True)
        return tuple([self.example(x) if is_mapped else x for x, is_mapped in pairs])

    def unwrap(self, x: Tensor) -> Tensor:
        """Return the batch of a mapped tensor. A shared tensor is returned as it is."""
        return x._data.parts[0] if self.owns(x) else x

    def batch(self, x: Tensor) -> Tensor:
        """Return the batch of any tensor. A shared tensor is repeated for each example."""
        if self.owns(x):
            return self.unwrap(x)
        if type(self.size) is int and x.spec.static:
            return broadcast_to(x, (self.size, *x.shape))
        (repeated,) = self._defer(identity, (x,), {})
        return self.unwrap(repeated)

    def aligned(self, x: Tensor, rank: int) -> Tensor:
        """Unwrap `x` so that it broadcasts with batches whose examples have this rank.

        A batch gets axes of size 1 after its first. A shared tensor needs none, since broadcasting
        lines up the last axes.
        """
        if not self.owns(x) or x.ndim == rank:
            return self.unwrap(x)
        return reshape(self.unwrap(x), (self.size, *[1] * (rank - x.ndim), *x.shape))

    def apply(self, op: Op, inputs: Tensors, attrs: Attrs) -> Sequence[Tensor] | None:
        if type(self.size) is not int or (self.tracing and has_unknown_sizes(op, inputs, attrs)):
            return self._apply_at_unknown_sizes(op, inputs, attrs)
        if op in RULES:
            outputs = RULES[op](self, op, *inputs, **attrs)
            if outputs is not None:
                return outputs
        elif op.elementwise:
            rank = max([x.ndim for x in inputs])
            return self.examples(op.apply(*[self.aligned(x, rank) for x in inputs], **attrs))
        if op.definition:
            return None  # This asks for the definition's ops.
        return self._loop_over_examples(op, inputs, attrs)

    def _apply_at_unknown_sizes(
        self, op: Op, inputs: Tensors, attrs: Attrs
    ) -> Sequence[Tensor] | None:
        """Handle an op in a trace that does not know every size, which the rules would need."""
        if op is shape_op:
            return [shape(self.unwrap(inputs[0]))[1 : MAX_RANK + 1]]
        if op is call_op:
            return None  # Its definition replays the program, whose ops come here one by one.
        return self._defer(op, inputs, attrs)

    def _loop_over_examples(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        """Run the op for one example after another, in a `scan`."""

        def step(_: None, rows: list[Tensor | None]) -> tuple[None, Tensors]:
            operands = [x if row is None else row for x, row in zip(inputs, rows)]
            return None, op.apply(*operands, **attrs)

        batches = [self.unwrap(x) if self.owns(x) else None for x in inputs]
        _, outputs = scan(step, None, batches)
        return self.examples(outputs)

    def _defer(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        """Record the op in a `mapped` node, which applies its rule once the sizes are known."""
        program = single_node(op, [x.spec for x in inputs], attrs)
        mapped = tuple(map(self.owns, inputs))
        operands = arange(self.size), *map(self.unwrap, inputs)
        return self.examples(mapped_op.apply(*operands, program=program, mapped=mapped))

    def read(self, variable: Cell) -> Tensor:
        # A `Stream` is the variable that holds a random generator's seed and its count of draws.
        is_outer_stream = type(variable) is Stream and variable not in self._local_variables
        if is_outer_stream and variable not in self._outer_keys:
            self._split_stream(variable)
        if variable in self._mapped_values:
            return run_under(self, identity, self._mapped_values[variable])
        return self.parent.read(variable)

    def _split_stream(self, stream: Cell) -> None:
        """Give each example its own state of a random generator, so that their draws differ."""
        key = self.parent.read(stream)
        self._outer_keys[stream] = key
        index = self.example(run_under(self.parent, arange, self.size))
        self._mapped_values[stream] = run_under(self, _generator_state_of_example, key, index)

    def write(self, variable: Cell, value: Tensor) -> None:
        if variable in self._outer_keys:
            self._mapped_values[variable] = value
        elif not self.owns(value) and variable not in self._mapped_values:
            self.parent.write(variable, value)
        elif variable in self._local_variables:
            self._write_mapped(variable, value)
        else:
            raise TraceError(
                f"vmap: an assignment to a variable (at {user_line()}) differs between examples, "
                "in its value or in whether it happens. Return the value from the mapped function, "
                "and assign a summary of it, such as its mean, outside."
            )

    def declare(self, variable: Cell, value: Tensor) -> None:
        self._local_variables.add(variable)
        if self.owns(value):
            self._write_mapped(variable, value)
        else:
            self.parent.declare(variable, value)

    def _write_mapped(self, variable: Cell, value: Tensor) -> None:
        """Give a local variable a mapped value, which the parent context could not hold."""
        if type(value) is not Successor:
            # Mark the assignment, so that a gradient that would have to pass through it raises.
            (old,) = self.execute(stop_gradient_op, (value,), {})
            (value,) = self.execute(reassign, (value, old), {})
        self._mapped_values[variable] = value
        variable._value = value  # If the variable outlives the `vmap`, using this value raises.

    def is_recording(self, tensor: Tensor) -> bool:
        return self.parent.is_recording(self.unwrap(tensor))

    def _refuse(self, wanted: str) -> NoReturn:
        raise TracedValueError(
            f"{wanted} needs one value, but vmap has one for each example (at {user_line()}). "
            "Branch with ua.cond or ua.where, loop with ua.while_loop, look with ua.debug.print, "
            "wrap NumPy code in ua.custom_op, and return what is needed outside."
        )


def _generator_state_of_example(key: Tensor, index: Tensor) -> Tensor:
    """Return the state of one example's random generator: a seed, and a count of 0 draws.

    The seed is entry `index` of what the outer generator would draw from its state `key`.
    """
    seed = random_columns(cast(index, dtypes.uint64), key, dtypes.uint64)[0]
    return stack([seed, zeros_like(seed)])


def size_of(batch: Tensor) -> int | Tensor:
    """Return the number of examples in a batch, as a tensor if a trace does not know it yet."""
    if not batch.shape or batch.shape[0] is None:
        return shape(batch)[0]
    return batch.shape[0]


def _infer_mapped(
    indices: TensorSpec, *specs: TensorSpec, program: Program, mapped: Sequence[bool]
) -> list[TensorSpec]:
    demand(len(specs) == len(mapped) and indices.ndim == 1, "its flags do not fit its inputs")
    check_inputs(program, [element(x) if is_mapped else x for x, is_mapped in zip(specs, mapped)])
    batch_axes = [x.shape[:1] for x in compress(specs, mapped) if x.shape]
    batch_axis = equal_shape(indices.shape, *batch_axes) or ()
    outputs = program.output_specs
    return [y if y.shape is None else y.with_shape(batch_axis + y.shape) for y in outputs]


def _expand_mapped(
    indices: Tensor, *inputs: Tensor, program: Program, mapped: Sequence[bool]
) -> Tensors:
    """Run the `mapped` op, by replaying its program under a new `Batcher`."""
    sizes = {x.shape[0] for x in compress(inputs, mapped) if x.shape} | {*indices.shape}
    demand(len(sizes - {None}) <= 1, f"vmap: the mapped axes must have one size, got {sizes}")
    batcher = Batcher(size_of(indices))
    outputs = batcher.run(program.replay, batcher.examples(inputs, mapped))
    return tuple(map(batcher.batch, outputs))


# Applies `program` to each example, in a graph whose sizes are not all known. Each replay tries the
# batching rules again. Inputs: `arange(size)`, which carries the number of examples, and then the
# program's inputs, of which `mapped` says which are batches. Every output is a batch.
mapped_op = Op(
    "mapped",
    _infer_mapped,
    attrs={"program": Program, "mapped": tuple[bool, ...]},
    definition=_expand_mapped,
    multiple=True,
    rebuild=_expand_mapped,
)
