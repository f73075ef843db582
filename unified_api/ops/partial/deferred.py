"""Deferred calls, which let a function that is written for static shapes run on partial shapes.

When a `@deferrable` function needs a size that the trace does not know, the whole call becomes one
node of the graph. That node calls the function again once the sizes are known. Until then, its
results have the dtypes that a *trial* at made-up sizes shows, and the shapes that the function's
rule in `size_rules.py` can prove. The docstring of this package walks through an example.

The functions here hold a call in three parts. `inputs` are the tensors among its arguments.
`arguments` is a template of `(args, kwargs)`, with a slot for each input. `weak` says for each
input whether it is a traced Python number, which takes the dtype of the tensors beside it.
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

# The deferrable functions and their size rules, both by the function's name.
DEFERRABLE: dict[str, Callable[..., Any]] = {}
SIZE_RULES: dict[str, Callable[..., Shape | list[Shape]]] = {}

# What trials put in place of an unknown rank or size, in order. If every trial fails, the user sees
# the error of the first, so the first values are the most ordinary.
_TRIAL_RANKS = (2, 1, 3, 4, 0, 5, 6)
_SMALL_TRIAL_SIZES = (2, 1, 3, 0)
_LARGE_TRIAL_SIZE = 5040  # every number up to 10 divides it, which suits `reshape` and `split`
_MAX_MIXED_TRIALS = 1000  # the mixtures grow exponentially with the number of unknown sizes


def deferrable(function: Callable[P, R]) -> Callable[P, R]:
    """Let a function use `spec.dims`, `spec.rank` and `int(size)` in a trace with partial shapes.

    The function must be pure, since it may run several times for one call. Saved graphs refer to it
    by name, so its name and its parameters must never change.
    """
    name = function.__name__

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            result = function(*args, **kwargs)
        except UnknownShapeError:
            pass  # defer outside the handler, so that a trial's error is not chained to this error
        else:
            # A function with nothing to do may return its input, which could be a user's array.
            return as_results(result)
        deferred: R = _defer(name, args, kwargs)
        return deferred

    if DEFERRABLE.setdefault(name, call) is not call:
        raise ValueError(f"there is already a deferrable function named {name!r}")
    return call


def is_pending_size(x: Tensor) -> bool:
    """Return whether `x` is a size or a shape that will be known once the graph is specialized."""
    data = x._data
    is_pending = isinstance(data, Placeholder) and data.from_shapes and data.known is None
    return is_pending and x.dtype in dtypes.INTEGRAL and x.ndim in (0, 1)


def has_unknown_sizes(op: Op, inputs: Tensors, attrs: Attrs) -> bool:
    """Return whether this use of an op depends on a size that the trace does not know."""
    if not all(x.spec.static for x in inputs):
        return True
    if op.rebuild is None:
        return False
    # An op with a `rebuild` either waits for an unknown size, as a deferred call does, or holds
    # programs, as control flow does. A program is `settled` if it has no unknown size.
    programs = [value for value in attrs.values() if type(value) is Program]
    return not programs or not all(program.settled for program in programs)


def _defer(name: str, args: Any, kwargs: Any) -> Any:
    """Record a call of the function `name` as one node, and return its tree of results."""
    call = map_leaves(lambda x: to_tensor(x) if isinstance(x, np.ndarray) else x, (args, kwargs))
    arguments, operands = split(call, Operand)
    weak = tuple(type(x) is WeakScalar for x in operands)
    inputs = [to_tensor(x) for x in operands]
    result_template, trial_results = _run_trials(name, arguments, weak, inputs)
    shapes = _proved_shapes(name, _rebuild_call(arguments, weak, inputs), trial_results)
    specs = tuple(y.spec.with_shape(shape) for y, shape in zip(trial_results, shapes, strict=True))
    outputs = deferred_op.apply(*inputs, function=name, arguments=arguments, weak=weak, specs=specs)
    return result_template.fill(outputs)


def _rebuild_call(arguments: Template, weak: Sequence[bool], inputs: Sequence[Tensor]) -> Any:
    """Return the `(args, kwargs)` of a deferred call, with these inputs as its tensors."""
    return arguments.fill([WeakScalar(x) if is_weak else x for x, is_weak in zip(inputs, weak)])


def _proved_shapes(name: str, call: tuple[Any, Any], trial_results: list[Tensor]) -> list[Shape]:
    """Return the shape of each result, by the function's size rule.

    Even the ranks are unknown if there is no rule, or if the rule needs a rank that is unknown.
    """
    shapes: Shape | list[Shape] = None
    rule = SIZE_RULES.get(name)
    if rule is not None:
        args, kwargs = call
        bound = inspect.signature(DEFERRABLE[name]).bind(*args, **kwargs)
        bound.apply_defaults()
        first_argument = next(iter(bound.arguments.values()))
        available = {**bound.arguments, "first": first_argument, "trial": trial_results}
        wanted = [available[parameter] for parameter in inspect.signature(rule).parameters]
        with contextlib.suppress(UnknownShapeError), _SpecsOnlyContext():
            shapes = rule(*wanted)
    return shapes if isinstance(shapes, list) else [shapes] * len(trial_results)


def _infer_deferred(
    *inputs: TensorSpec, function: str, arguments: Template, weak: Sequence[bool], specs: Any
) -> Any:
    """Return the recorded specs, after checking the call, which may come from a damaged file."""
    demand(function in DEFERRABLE, f"{function!r:.60} is unknown; a newer unified-api may have it")
    demand(len(inputs) == len(weak) == arguments.slots, "its arguments do not fit its inputs")
    args, kwargs = arguments.fill(inputs)
    inspect.signature(DEFERRABLE[function]).bind(*args, **kwargs)
    return specs


def _call_again(
    *inputs: Tensor, function: str, arguments: Template, weak: Sequence[bool], specs: Any
) -> list[Tensor]:
    """Replay a deferred node by calling its function, which defers again if a size is unknown."""
    args, kwargs = _rebuild_call(arguments, weak, inputs)
    outputs = split(DEFERRABLE[function](*args, **kwargs), Tensor).taken
    actual = [y.spec for y in outputs]
    # Release 0.1.0 took the shapes from trials alone, so its saved graphs can have wrong specs.
    if len(actual) != len(specs) or not all(map(TensorSpec.is_compatible, actual, specs)):
        raise ShapeError(
            f"{function}: at these sizes the result is {list(map(str, actual))}, but the trace "
            f"assumed {list(map(str, specs))}; trace it again"
        )
    # Later nodes may rely on every size that the recorded specs have.
    return [
        y if refines(y.spec, spec) else ensure_shape(y, spec.shape)
        for y, spec in zip(outputs, specs)
    ]


# A deferred call. Its inputs are the tensors among the call's arguments.
deferred_op = Op(
    "deferred",
    _infer_deferred,
    attrs={
        "function": str,  # a key of `DEFERRABLE`
        "arguments": Template,  # `(args, kwargs)`, with a slot for each input
        "weak": tuple[bool, ...],  # whether each input promotes as a Python number does
        "specs": tuple[TensorSpec, ...],  # the specs of the outputs
    },
    multiple=True,
    rebuild=_call_again,
)


@final
class _SpecsOnlyContext(AbstractContext):
    """A context that infers the specs of each op's outputs, and computes and records nothing."""

    tracing = True

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        specs = op.output_specs([x.spec for x in inputs], attrs)
        return tuple(Tensor(None, spec) for spec in specs)


def _run_trials(
    name: str, arguments: Template, weak: Sequence[bool], inputs: Sequence[Tensor]
) -> Split:
    """Return the function's results, as a template and its tensors, at the first sizes it accepts.

    If it accepts none of the sizes that are tried, the call is taken to be wrong at every size, and
    the first trial's error is raised.
    """
    function = inspect.unwrap(DEFERRABLE[name])
    failures = []
    for fit_shapes, rank, pattern in _trial_settings(arguments, inputs):
        sizes = itertools.cycle(pattern)
        try:
            with _SpecsOnlyContext():
                stand_ins = [_stand_in(x, rank, sizes) for x in inputs]
                if fit_shapes:
                    first = stand_ins[0]
                    stand_ins = [_fit_shape(x, y, first) for x, y in zip(inputs, stand_ins)]
                args, kwargs = _rebuild_call(arguments, weak, stand_ins)
                return split(function(*args, **kwargs), Tensor)
        except Error as error:
            failures.append(error)
    first_error = failures[0]
    listed = ", ".join(str(x.spec) for x in inputs)
    first_error.args = (f"{first_error} (with trial sizes for {listed})",)
    raise first_error


def _trial_settings(
    arguments: Template, inputs: Sequence[Tensor]
) -> Iterator[tuple[bool, int, tuple[int, ...]]]:
    """Return the settings of each trial, in the order in which to try them.

    The settings are whether to apply `_fit_shape`, the rank that replaces every unknown rank, and
    the sizes that replace the unknown sizes in turn.
    """
    # An unknown size often has to equal a known size, or to reach an integer argument such as a
    # count, or to exceed an integer argument such as an index.
    known_sizes = [n for x in inputs for n in x.shape or () if n is not None]
    magnitudes = [abs(leaf) for leaf in arguments.leaves if type(leaf) is int]
    argument_sizes = [size for n in magnitudes for size in (n, n + 1)]
    candidates = [*_SMALL_TRIAL_SIZES, *known_sizes, *argument_sizes, _LARGE_TRIAL_SIZE]
    patterns: list[tuple[int, ...]] = [(size,) for size in dict.fromkeys(candidates)]

    ranks: Sequence[int]
    if any(map(_has_unknown_rank, inputs)):
        ranks = _TRIAL_RANKS
    else:
        ranks = [0]  # unused, since every rank is known
        # The unknown sizes may have to differ from each other, so try mixtures too.
        unknown_count = sum((x.shape or ()).count(None) for x in inputs)
        mixtures = itertools.product({*known_sizes, 1}, repeat=max(unknown_count, 1))
        patterns += itertools.islice(mixtures, _MAX_MIXED_TRIALS)
    fit_shapes = [False, True] if any(map(is_pending_size, inputs)) else [False]
    return itertools.product(fit_shapes, ranks, patterns)


def _has_unknown_rank(x: Tensor) -> bool:
    """Return whether `x` has an unknown rank, or is `ua.shape` of a tensor of unknown rank."""
    return x.ndim is None or (is_pending_size(x) and x.size is None)


def _stand_in(x: Tensor, rank: int, sizes: Iterator[int]) -> Tensor:
    """Return `x` with a static shape for a trial. A pending size gets made-up values too."""
    if is_pending_size(x):
        count = rank if x.size is None else x.size
        values = np.array([next(sizes) for _ in range(count)]).astype(x.dtype)
        return current().constant(values if x.ndim == 1 else values.reshape(()))
    shape = [None] * rank if x.shape is None else x.shape
    return Tensor(x._data, x.spec.with_shape([next(sizes) if n is None else n for n in shape]))


def _fit_shape(x: Tensor, stand_in: Tensor, first: Tensor) -> Tensor:
    """Return `stand_in` or, if `x` is a traced shape, a shape with as many elements as `first`.

    `stand_in` replaces `x` in this trial, and `first` replaces the call's first input.

    In a call such as `reshape(first, ua.shape(y))`, made-up sizes would seldom give the right
    number of elements. So the shape becomes the shape of `first`, with leading 1s added or leading
    axes merged to give it the right length.
    """
    is_pending_shape = is_pending_size(x) and x.ndim == 1
    if not is_pending_shape or stand_in.size == 0:
        return stand_in
    (length,) = stand_in.spec.dims
    padded = [1] * length + list(first.spec.dims)
    merged_count = len(padded) - length + 1
    shape = [math.prod(padded[:merged_count]), *padded[merged_count:]]
    return current().constant(np.array(shape, x.dtype))
