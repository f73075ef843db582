"""Partial shapes for functions that are written for static ones.

When such a function meets an unknown size, the call itself becomes one node. That node runs the
function again when the graph is specialized, so nothing below ever sees a partial shape.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar, final

import numpy as np

from unified_api.core import dtypes
from unified_api.core.context import AbstractContext, Tensors, current
from unified_api.core.op import Attrs, Op
from unified_api.core.spec import TensorSpec, UnknownShapeError, common_shape
from unified_api.core.static import Template, split
from unified_api.core.tensor import Operand, Placeholder, Tensor, WeakScalar
from unified_api.core.trees import map_leaves
from unified_api.errors import Error, ShapeError
from unified_api.ops.conversion import to_tensor

P = ParamSpec("P")
R = TypeVar("R")

DEFERRABLE: dict[str, Callable[..., Any]] = {}

# Sizes tried for an unknown one. The last is large and has many divisors.
_TRIAL_SIZES = (0, 1, 2, 3, 5040)
_TRIAL_RANKS = range(7)
_MOST_TIED = 6  # of the sizes that cannot vary alone, so many are tried in pairs


def deferrable(function: Callable[P, R]) -> Callable[P, R]:
    """Let a pure function use `spec.dims`, `spec.rank` and `int(size)` under a partial trace.

    Saved graphs refer to it by name, so its name and its arguments must stay as they are.
    """
    name = function.__name__
    if DEFERRABLE.setdefault(name, function) is not function:
        raise ValueError(f"there is already a deferrable function named {name!r}")

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except UnknownShapeError:
            pass
        result: R = _defer(name, (args, kwargs))
        return result

    return call


def _defer(name: str, call: tuple[Any, Any]) -> Any:
    call = map_leaves(lambda x: to_tensor(x) if isinstance(x, np.ndarray) else x, call)
    arguments, operands = split(call, Operand)
    weak = tuple(type(x) is WeakScalar for x in operands)
    inputs = [to_tensor(x) for x in operands]
    results, specs = _infer_by_trial(name, arguments, weak, inputs)
    return results.fill(
        deferred_op.apply(*inputs, function=name, arguments=arguments, weak=weak, specs=specs)
    )


def _run(name: str, arguments: Template, weak: Sequence[bool], inputs: Sequence[Tensor]) -> Any:
    args, kwargs = arguments.fill([WeakScalar(x) if w else x for x, w in zip(inputs, weak)])
    return DEFERRABLE[name](*args, **kwargs)


def _expand(
    *inputs: Tensor,
    function: str,
    arguments: Template,
    weak: tuple[bool, ...],
    specs: tuple[TensorSpec, ...],
) -> Sequence[Tensor]:
    try:
        outputs = split(_run(function, arguments, weak, inputs), Tensor).taken
    except UnknownShapeError:
        return deferred_op.apply(
            *inputs, function=function, arguments=arguments, weak=weak, specs=specs
        )
    if len(outputs) != len(specs) or not all(
        y.spec.is_compatible(s) for y, s in zip(outputs, specs)
    ):
        raise ShapeError(
            f"{function}: at these sizes the result is {[str(y.spec) for y in outputs]}, but the "
            f"trace assumed {list(map(str, specs))}; trace with these sizes fixed"
        )
    return outputs


deferred_op = Op("deferred", lambda *_, specs, **__: specs, multiple=True, rebuild=_expand)


@final
class _SpecsOnly(AbstractContext):
    """Infers, and computes nothing."""

    tracing = True

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        return tuple(Tensor(None, s) for s in op.output_specs([x.spec for x in inputs], attrs))


def _infer_by_trial(
    name: str, arguments: Template, weak: Sequence[bool], inputs: Sequence[Tensor]
) -> tuple[Template, tuple[TensorSpec, ...]]:
    """Try the function at several sizes, and keep what is true of all its results."""
    hints = [n for x in inputs for n in x.shape or () if n is not None]
    numbers = [abs(n) for n in arguments.leaves if type(n) is int]
    hints += [*numbers, *(n + 1 for n in numbers if n >= _TRIAL_SIZES[-1])]  # as in x[8000:]
    sizes = list(dict.fromkeys([*_TRIAL_SIZES, *hints]))
    unranked = any(x.ndim is None or (is_pending_size(x) and x.size is None) for x in inputs)
    results, failures = [], []

    def attempt(rank: int, choices: Iterator[int]) -> bool:
        try:
            with _SpecsOnly():
                trial = [_stand_in(x, rank, choices) for x in inputs]
                results.append(split(_run(name, arguments, weak, trial), Tensor))
        except Error as error:
            failures.append(error)
            return False
        return True

    for rank, size in itertools.product(_TRIAL_RANKS if unranked else [0], sizes):
        if attempt(rank, itertools.repeat(size)) and not unranked:
            # Unknown sizes need not be equal, so vary each one alone, or else with a partner.
            count = sum(x.size if is_pending_size(x) else x.shape.count(None) for x in inputs)
            alone = range(count if count > 1 else 0)
            tied = [i for i in alone if not attempt(rank, _larger_at((i,), size))]
            for pair in itertools.combinations(tied[:_MOST_TIED], 2):
                attempt(rank, _larger_at(pair, size))
    if not results:
        listed = ", ".join(str(x.spec) for x in inputs)
        failures[-1].args = (f"{failures[-1]} (with trial sizes for {listed})",)
        raise failures[-1]
    if len({result.template for result in results}) > 1:
        raise ShapeError(f"{name}: the number of results depends on a size; trace with it fixed")
    columns = zip(*[result.taken for result in results])
    specs = tuple(ys[0].spec.with_shape(common_shape([y.shape for y in ys])) for ys in columns)
    return results[0].template, specs


def is_pending_size(x: Tensor) -> bool:
    """Whether it is a size or a shape that will be known once the graph is specialized."""
    data = x._data
    pending = isinstance(data, Placeholder) and data.from_shapes and data.known is None
    return pending and x.dtype in dtypes.INTEGRAL and (x.ndim == 0 or x.ndim == 1)


def _stand_in(x: Tensor, rank: int, sizes: Iterator[int]) -> Tensor:
    if is_pending_size(x):
        values = np.array([next(sizes) for _ in range(rank if x.size is None else x.size)])
        return current().constant(values.astype(x.dtype).reshape((-1,) * x.ndim))
    shape = [None] * rank if x.shape is None else x.shape
    return Tensor(x._data, x.spec.with_shape([next(sizes) if n is None else n for n in shape]))


def _larger_at(positions: tuple[int, ...], size: int) -> Iterator[int]:
    return (size + (i in positions) for i in itertools.count())
