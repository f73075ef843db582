"""`Batcher`: the layer under `vmap`. Each of its tensors wraps a batch, examples first."""

from __future__ import annotations

import copy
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
from unified_api.core.context import contained, run_under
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

Rule: TypeAlias = Callable[..., Sequence[Tensor] | None]
F = TypeVar("F", bound=Rule)

RULES: dict[Op, Rule] = {}


def rule(*names: str) -> Callable[[F], F]:
    """Give ops a `rule(batcher, op, *inputs, **attrs)`, which runs under the batcher's parent.

    It gives the outputs as one example sees them, or `None` for a case that it has no way for.
    """

    def register(function: F) -> F:
        RULES.update({OPS[name]: function for name in names})
        return function

    return register


@final
class Batcher(Transform):
    """Runs each op once for `size` examples. One with no rule is expanded, or else looped over."""

    # These last for one `run`.
    _local: set[Cell]  # the variables that were made in it
    _values: dict[Cell, Tensor]  # of those that differ between examples
    _keys: dict[Cell, Tensor]  # the state that each outer generator had

    def __init__(self, size: int | Tensor) -> None:
        self.size: Any = size  # a tensor, if a trace does not know it yet
        self._original = self  # type: ignore[assignment]

    def run(self, function: Callable[..., R], *args: Any) -> R:
        """`function(*args)` under this layer, over whichever context is current now."""
        twin = copy.copy(self)
        twin._local, twin._values, twin._keys = set(), {}, {}

        def inside() -> R:
            with twin:
                return function(*args)

        result = contained(inside)
        for stream, key in twin._keys.items():  # the examples' seeds were one draw, if any was used
            drew = reductions.any(self.batch(twin._values[stream])[..., 1] > 0)
            twin.parent.write(stream, where(drew, key + NEXT_DRAW, key))
        for state in (twin._local, twin._values, twin._keys):
            state.clear()
        return result

    def __enter__(self) -> Self:
        return Layer.__enter__(self)

    def example(self, batch: Tensor) -> Tensor:
        return self.own(element(batch.spec), batch)

    def examples(self, batches: Sequence[Tensor], mapped: Sequence[bool] | None = None) -> Tensors:
        """An example of each batch, or of just those that are `mapped`."""
        pairs = zip(batches, [True] * len(batches) if mapped is None else mapped, strict=True)
        return tuple([self.example(x) if is_mapped else x for x, is_mapped in pairs])

    def bare(self, x: Tensor) -> Tensor:
        """The batch of a mapped tensor. Any other stays as it is."""
        return x._data.parts[0] if self.owns(x) else x

    def batch(self, x: Tensor) -> Tensor:
        """The batch of any tensor. One that is not mapped is repeated."""
        if self.owns(x):
            return self.bare(x)
        if type(self.size) is int and x.spec.static:
            return broadcast_to(x, (self.size, *x.shape))
        return self.bare(self._postponed(identity, (x,), {})[0])

    def aligned(self, x: Tensor, rank: int) -> Tensor:
        """`bare(x)`, ready to broadcast with others whose examples have this rank."""
        if not self.owns(x) or x.ndim == rank:
            return self.bare(x)
        return reshape(self.bare(x), (self.size, *[1] * (rank - x.ndim), *x.shape))

    def apply(self, op: Op, inputs: Tensors, attrs: Attrs) -> Sequence[Tensor] | None:
        if type(self.size) is not int or (self.tracing and has_unknown_sizes(op, inputs, attrs)):
            if op is shape_op:
                return [shape(self.bare(inputs[0]))[1 : MAX_RANK + 1]]
            return None if op is call_op else self._postponed(op, inputs, attrs)
        if op in RULES:
            outputs = RULES[op](self, op, *inputs, **attrs)
        elif op.elementwise:
            rank = max([x.ndim for x in inputs])
            return self.examples(op.apply(*[self.aligned(x, rank) for x in inputs], **attrs))
        else:
            outputs = None
        return self.loop(op, inputs, attrs) if outputs is None and not op.definition else outputs

    def loop(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        """The op, run for one example after another."""

        def step(_: None, rows: list[Tensor | None]) -> tuple[None, Tensors]:
            return None, op.apply(*[x if r is None else r for x, r in zip(inputs, rows)], **attrs)

        batches = [self.bare(x) if self.owns(x) else None for x in inputs]
        return self.examples(scan(step, None, batches)[1])

    def _postponed(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        program = single_node(op, [x.spec for x in inputs], attrs)
        mapped = tuple(map(self.owns, inputs))
        operands = arange(self.size), *map(self.bare, inputs)
        return self.examples(mapped_op.apply(*operands, program=program, mapped=mapped))

    def read(self, variable: Cell) -> Tensor:
        if type(variable) is Stream and variable not in self._local and variable not in self._keys:
            self._keys[variable] = key = self.parent.read(variable)
            number = self.example(run_under(self.parent, arange, self.size))
            self._values[variable] = run_under(self, _own_stream, key, number)
        if variable in self._values:
            return run_under(self, identity, self._values[variable])
        return self.parent.read(variable)

    def write(self, variable: Cell, value: Tensor) -> None:
        if variable in self._keys:
            self._values[variable] = value
        elif not self.owns(value) and variable not in self._values:
            self.parent.write(variable, value)
        elif variable in self._local:
            self._hold(variable, value)
        else:
            raise TraceError(
                f"vmap: a variable is assigned (at {user_line()}), but whether or what differs "
                "between examples. Return the value, and assign outside, such as its mean."
            )

    def declare(self, variable: Cell, value: Tensor) -> None:
        self._local.add(variable)
        (self._hold if self.owns(value) else self.parent.declare)(variable, value)

    def _hold(self, variable: Cell, value: Tensor) -> None:
        if type(value) is not Successor:
            (old,) = self.execute(stop_gradient_op, (value,), {})
            (value,) = self.execute(reassign, (value, old), {})
        self._values[variable] = variable._value = value

    def is_recording(self, tensor: Tensor) -> bool:
        return self.parent.is_recording(self.bare(tensor))

    def _refuse(self, wanted: str) -> NoReturn:
        raise TracedValueError(
            f"{wanted} needs one value, but vmap has one for each example (at {user_line()}). "
            "Branch with ua.cond or ua.where, loop with ua.while_loop, look with ua.debug.print, "
            "wrap NumPy code in ua.custom_op, and return what is needed outside."
        )


def _own_stream(key: Tensor, number: Tensor) -> Tensor:
    """The state of one example's generator, whose seed is its part of a draw."""
    seed = random_columns(cast(number, dtypes.uint64), key, dtypes.uint64)[0]
    return stack([seed, zeros_like(seed)])


def _infer(
    numbers: TensorSpec, *specs: TensorSpec, program: Program, mapped: Sequence[bool]
) -> list[TensorSpec]:
    demand(len(specs) == len(mapped) and numbers.ndim == 1, "its flags do not fit its inputs")
    check_inputs(program, [element(x) if is_mapped else x for x, is_mapped in zip(specs, mapped)])
    sizes = [x.shape[:1] for x, is_mapped in zip(specs, mapped) if is_mapped and x.shape]
    size = equal_shape(numbers.shape, *sizes) or ()
    return [y if y.shape is None else y.with_shape(size + y.shape) for y in program.output_specs]


def _expand(numbers: Tensor, *inputs: Tensor, program: Program, mapped: Sequence[bool]) -> Tensors:
    sizes = {x.shape[0] for x in compress(inputs, mapped) if x.shape} | {*numbers.shape}
    demand(len(sizes - {None}) <= 1, f"vmap: the mapped axes must have one size, got {sizes}")
    batcher = Batcher(size_of(numbers))
    outputs = batcher.run(program.replay, batcher.examples(inputs, mapped))
    return tuple(map(batcher.batch, outputs))


def size_of(batch: Tensor) -> int | Tensor:
    return shape(batch)[0] if not batch.shape or batch.shape[0] is None else batch.shape[0]


# An op on a batch, which is mapped once the sizes are known. The first input numbers the examples.
_ATTRS = {"program": Program, "mapped": tuple[bool, ...]}
mapped_op = Op("mapped", _infer, attrs=_ATTRS, definition=_expand, multiple=True, rebuild=_expand)
