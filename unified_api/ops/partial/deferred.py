"""Partial shapes for functions that are written for static ones.

When such a function meets an unknown size, the call itself becomes one node. That node runs the
function again when the graph is specialized, so nothing below ever sees a partial shape. Until then
its results have the shapes that `sizes.py` can prove.
"""

import contextlib
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, final

import numpy as np

from unified_api.core import (
    Attrs,
    Op,
    Operand,
    Program,
    Tensor,
    Tensors,
    TensorSpec,
    current,
    dtypes,
)
from unified_api.core.context import AbstractContext
from unified_api.core.spec import Shape, UnknownShapeError, refines
from unified_api.core.static import Split, Template, split
from unified_api.core.tensor import Placeholder, WeakScalar
from unified_api.core.trees import map_leaves
from unified_api.core.types import P, R
from unified_api.errors import Error, ShapeError
from unified_api.ops.inference import demand
from unified_api.ops.shapes import ensure_shape
from unified_api.ops.tensor.conversion import as_results, to_tensor

DEFERRABLE: dict[str, Callable[..., Any]] = {}
SIZE_RULES: dict[str, Callable[..., Shape | list[Shape]]] = {}

# What a trial puts for an unknown rank or size. The last size is large and has many divisors.
_TRIAL_RANKS = (2, 1, 3, 4, 0, 5, 6)
_TRIAL_SIZES = (2, 1, 3, 0, 5040)
_MIXED_TRIALS = 1000


def deferrable(function: Callable[P, R]) -> Callable[P, R]:
    """Let a pure function use `spec.dims`, `spec.rank` and `int(size)` under a partial trace.

    Saved graphs refer to it by name, so its name and its arguments must stay as they are.
    """
    name = function.__name__

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            result = function(*args, **kwargs)
        except UnknownShapeError:
            pass
        else:  # with nothing to do, many of them give back what they were given
            return as_results(result)
        deferred: R = _defer(name, (args, kwargs))
        return deferred

    if DEFERRABLE.setdefault(name, call) is not call:
        raise ValueError(f"there is already a deferrable function named {name!r}")
    return call


def _defer(name: str, call: tuple[Any, Any]) -> Any:
    call = map_leaves(lambda x: to_tensor(x) if isinstance(x, np.ndarray) else x, call)
    arguments, operands = split(call, Operand)
    weak = tuple(type(x) is WeakScalar for x in operands)
    inputs = [to_tensor(x) for x in operands]
    results, examples = _trial(name, arguments, weak, inputs)
    shapes = _proved_shapes(name, _filled(arguments, weak, inputs), examples)
    specs = tuple(y.spec.with_shape(shape) for y, shape in zip(examples, shapes, strict=True))
    attrs = {"function": name, "arguments": arguments, "weak": weak, "specs": specs}
    return results.fill(deferred_op.apply(*inputs, **attrs))


def _filled(arguments: Template, weak: Sequence[bool], inputs: Sequence[Tensor]) -> Any:
    return arguments.fill([WeakScalar(x) if w else x for x, w in zip(inputs, weak)])


def _proved_shapes(name: str, arguments: Any, examples: list[Tensor]) -> list[Shape]:
    """What the function's rule says. Without one, or without a rank that it needs, nothing."""
    shapes: Shape | list[Shape] = None
    if rule := SIZE_RULES.get(name):
        call = inspect.signature(DEFERRABLE[name]).bind(*arguments[0], **arguments[1])
        call.apply_defaults()
        given = {**call.arguments, "first": next(iter(call.arguments.values())), "trial": examples}
        with contextlib.suppress(UnknownShapeError), _SpecsOnly():
            shapes = rule(*[given[each] for each in inspect.signature(rule).parameters])
    return shapes if isinstance(shapes, list) else [shapes] * len(examples)


def _infer(
    *inputs: TensorSpec, function: str, arguments: Template, weak: Sequence[bool], specs: Any
) -> Any:
    demand(function in DEFERRABLE, f"{function!r:.60} is unknown; a newer unified-api may have it")
    demand(len(inputs) == len(weak) == arguments.slots, "its arguments do not fit its inputs")
    args, kwargs = arguments.fill(inputs)
    inspect.signature(DEFERRABLE[function]).bind(*args, **kwargs)
    return specs


def _expand(
    *inputs: Tensor, function: str, arguments: Template, weak: Sequence[bool], specs: Any
) -> list[Tensor]:
    args, kwargs = _filled(arguments, weak, inputs)
    outputs = split(DEFERRABLE[function](*args, **kwargs), Tensor).taken
    found = [y.spec for y in outputs]
    # The first release took these specs from trials alone, so its files can be wrong about them.
    if len(found) != len(specs) or not all(map(TensorSpec.is_compatible, found, specs)):
        raise ShapeError(
            f"{function}: at these sizes the result is {list(map(str, found))}, but the trace "
            f"assumed {list(map(str, specs))}; trace it again"
        )
    return [y if refines(y.spec, s) else ensure_shape(y, s.shape) for y, s in zip(outputs, specs)]


_CALL = {"function": str, "arguments": Template, "weak": tuple[bool, ...]}
_ATTRS = _CALL | {"specs": tuple[TensorSpec, ...]}
deferred_op = Op("deferred", _infer, attrs=_ATTRS, multiple=True, rebuild=_expand)


@final
class _SpecsOnly(AbstractContext):
    """Infers, and computes nothing."""

    tracing = True

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        return tuple(Tensor(None, s) for s in op.output_specs([x.spec for x in inputs], attrs))


def _trial(name: str, arguments: Template, weak: Sequence[bool], inputs: Sequence[Tensor]) -> Split:
    """The results at some sizes that the function accepts. They show its dtypes and its errors."""
    numbers = [abs(n) + more for n in arguments.leaves if type(n) is int for more in (0, 1)]
    hints = [n for x in inputs for n in x.shape or () if n is not None]
    sizes = list(dict.fromkeys([*_TRIAL_SIZES[:-1], *hints, *numbers, _TRIAL_SIZES[-1]]))
    unranked = any(x.ndim is None or (is_pending_size(x) and x.size is None) for x in inputs)
    unknowns = sum((x.shape or ()).count(None) for x in inputs)
    mixed = itertools.islice(itertools.product({*hints, 1}, repeat=unknowns or 1), _MIXED_TRIALS)
    patterns = [*zip(sizes), *(() if unranked else mixed)]
    failures = []
    ranks = _TRIAL_RANKS if unranked else [0]
    mimics = [False, True] if any(map(is_pending_size, inputs)) else [False]
    for mimic, rank, pattern in itertools.product(mimics, ranks, patterns):
        choices = itertools.cycle(pattern)
        try:
            with _SpecsOnly():
                stand_ins = [_stand_in(x, rank, choices) for x in inputs]
                if mimic:
                    stand_ins = [_as_shape_of(stand_ins[0], *x) for x in zip(inputs, stand_ins)]
                args, kwargs = _filled(arguments, weak, stand_ins)
                return split(inspect.unwrap(DEFERRABLE[name])(*args, **kwargs), Tensor)
        except Error as error:
            failures.append(error)
    listed = ", ".join(str(x.spec) for x in inputs)
    failures[0].args = (f"{failures[0]} (with trial sizes for {listed})",)
    raise failures[0]


def is_pending_size(x: Tensor) -> bool:
    """Whether it is a size or a shape that will be known once the graph is specialized."""
    data = x._data
    pending = isinstance(data, Placeholder) and data.from_shapes and data.known is None
    return pending and x.dtype in dtypes.INTEGRAL and (x.ndim == 0 or x.ndim == 1)


def has_unknown_sizes(op: Op, inputs: Tensors, attrs: Attrs) -> bool:
    """Whether the op has sizes that the trace does not know."""
    if not all(x.spec.static for x in inputs):
        return True
    if op.rebuild is None:
        return False
    programs = [x for x in attrs.values() if type(x) is Program]
    return not programs or not all(program.settled for program in programs)


def _as_shape_of(like: Tensor, x: Tensor, stand_in: Tensor) -> Tensor:
    """For a pending shape, one that `like` broadcasts or reshapes to. Others stay as they are."""
    if not (is_pending_size(x) and x.ndim and stand_in.size):
        return stand_in
    count = stand_in.spec.dims[0]
    sizes = [1] * count + list(like.spec.dims)
    first = len(sizes) - count + 1
    return current().constant(np.array([math.prod(sizes[:first]), *sizes[first:]], x.dtype))


def _stand_in(x: Tensor, rank: int, sizes: Iterator[int]) -> Tensor:
    if is_pending_size(x):
        values = np.array([next(sizes) for _ in range(rank if x.size is None else x.size)])
        return current().constant(values.astype(x.dtype).reshape((-1,) * x.ndim))
    shape = [None] * rank if x.shape is None else x.shape
    return Tensor(x._data, x.spec.with_shape([next(sizes) if n is None else n for n in shape]))
