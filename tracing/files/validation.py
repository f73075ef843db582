"""Whether a node from a file is one that a trace could have made.

`infer` trusts an op's public function to hand it canonical input. A file has no such function in
front of it, so what `infer` takes for granted is checked here.
"""

import functools
import inspect
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from unified_api import errors
from unified_api.core import dtypes
from unified_api.core.op import Attrs, Op
from unified_api.core.program import Program
from unified_api.core.spec import TensorSpec, broadcast_shape, make_spec
from unified_api.core.static import SLOT, Template
from unified_api.errors import FileFormatError
from unified_api.ops.convolution import Slides
from unified_api.ops.deferred import DEFERRABLE
from unified_api.ops.fourier import OPPOSITE
from unified_api.ops.indexing import Window, gather_op, slice_op
from unified_api.tracing.nested.custom_gradient import Backward, SavedBackward
from unified_api.tracing.nested.custom_op import CustomOp

Rule: TypeAlias = Callable[..., bool]

MAX_NESTING = 32

_OBJECTS = (np.dtype, TensorSpec, Template, Program, CustomOp, Backward, SavedBackward)
_FLAG = make_spec((), dtypes.bool)
_RULES: dict[str, Rule] = {}


def checked_outputs(
    op: Op, specs: Sequence[TensorSpec], attrs: Attrs, count: int
) -> tuple[TensorSpec, ...]:
    """The specs of a node's `count` outputs, once its inputs and attributes have passed."""
    rule = _RULES.get(op.name)
    try:
        for name, value in attrs.items():
            hints = (_hints(op.infer).get(name, Any), _hints(rule).get(name, Any))
            if not (_is_attribute(value) and all(_conforms(value, hint) for hint in hints)):
                raise FileFormatError(f"its attribute {name!r:.60} cannot be {value!r:.60}")
        # The length of an `unstack` is checked first, as its `infer` would make a tuple that long.
        if (rule and not rule(*specs, **attrs)) or (
            op.name == "unstack" and specs[0].dims[0] != count
        ):
            raise FileFormatError(f"its inputs and attributes {list(attrs)} do not fit together")
        outputs = op.output_specs(specs, attrs)
        if len(outputs) != count:
            raise FileFormatError(f"it has {len(outputs)} outputs and not {count}")
    except Exception as error:
        inputs = ", ".join(map(str, specs[:8]))
        raise FileFormatError(f"the node {op.name}({inputs}) is invalid: {error!s:.300}") from None
    return outputs


def in_order(op: Op, attrs: dict[str, Any]) -> dict[str, Any]:
    """The attributes in the order that they are declared in: caches know them by position."""
    declared = [*_hints(_RULES.get(op.name)), *_hints(op.infer)]
    return {name: attrs[name] for name in declared if name in attrs} | attrs


def slots(template: Template) -> int:
    return sum(leaf is SLOT for leaf in template.leaves)


@functools.cache
def _hints(function: Callable[..., Any] | None) -> dict[str, Any]:
    if function is None:
        return {}
    parameters = inspect.signature(function).parameters.values()
    return {p.name: Any if p.annotation is p.empty else p.annotation for p in parameters}


def _is_attribute(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_attribute, value))
    if type(value) is int:
        return -(2**63) <= value < 2**64
    return value is None or type(value) in (bool, str) or isinstance(value, _OBJECTS)


def _conforms(value: Any, hint: Any) -> bool:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is types.UnionType or origin is typing.Union:
        return any(_conforms(value, part) for part in parts)
    if origin is tuple or origin is Sequence:
        if type(value) is tuple and (origin is Sequence or parts[-1] is ...):
            parts = parts[:1] * len(value)
        return (
            type(value) is tuple and len(value) == len(parts) and all(map(_conforms, value, parts))
        )
    if hint is int:
        return type(value) is int
    cls = origin or hint
    return cls is Any or not isinstance(cls, type) or isinstance(value, cls)


def _rule(*names: str) -> Callable[[Rule], Rule]:
    """Register `rule(*specs, **attrs)` for these ops. Its annotations are checked too."""

    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


@_rule("matmul", "stack", "reassign")
def _same_dtype(*specs: TensorSpec, **_: Any) -> bool:
    return len({spec.dtype for spec in specs}) == 1


def _agree(specs: Sequence[TensorSpec], others: Sequence[TensorSpec]) -> bool:
    return len(specs) == len(others) and all(map(TensorSpec.is_compatible, specs, others))


@_rule("where")
def _where(condition: TensorSpec, x: TensorSpec, y: TensorSpec) -> bool:
    return condition.dtype is dtypes.bool and x.dtype is y.dtype


@_rule("sum", "max", "min", "any", "all", "argmax", "argmin", "prod", "softmax", "log_softmax")
def _over_axes(x: TensorSpec, axes: tuple[int, ...], **_: Any) -> bool:
    return len(set(axes)) == len(axes) and all(0 <= axis < x.rank for axis in axes)


@_rule("concat", "sort", "argsort", "cumulative_sum", "cumulative_prod")
def _along_axis(*specs: TensorSpec, axis: int, **_: Any) -> bool:
    return _same_dtype(*specs) and 0 <= axis < specs[0].rank


@_rule("integer_pow")
def _integer_pow(x: TensorSpec, exponent: int) -> bool:
    return exponent >= 0 or x.inexact


@_rule("searchsorted")
def _searchsorted(table: TensorSpec, x: TensorSpec, side: str) -> bool:
    return table.ndim == 1 and _same_dtype(table, x) and side in ("left", "right")


@_rule("fft", "ifft", "rfft")
def _transform(x: TensorSpec, n: int, axis: int, norm: str) -> bool:
    return _along_axis(x, axis=axis) and x.dims[axis] == n and norm in OPPOSITE


@_rule("irfft")
def _irfft(x: TensorSpec, n: int, axis: int, norm: str) -> bool:
    return _transform(x, n // 2 + 1, axis, norm)


@_rule("slice")
def _slice(x: TensorSpec, window: Window) -> bool:
    parts = [(part, 1, 1) if isinstance(part, int) else part for part in window]
    return len(parts) <= x.rank and all(
        step
        and count >= 0
        and (not count or (0 <= start < n and 0 <= start + (count - 1) * step < n))
        for (start, count, step), n in zip(parts, x.dims)
    )


@_rule("set_slice")
def _set_slice(x: TensorSpec, part: TensorSpec, window: Window) -> bool:
    return _slice(x, window) and slice_op.infer(x, window) is part


@_rule("unslice")
def _unslice(part: TensorSpec, window: Window, shape: tuple[int, ...]) -> bool:
    return _set_slice(part.with_shape(shape), part, window)


@_rule("check_index")
def _check_index(index: TensorSpec, size: int, lowest: int, name: str) -> bool:
    return index.dtype in dtypes.INTEGRAL


@_rule("gather")
def _gather(x: TensorSpec, *indices: TensorSpec) -> bool:
    return len(indices) <= x.rank and all(index.dtype is dtypes.int64 for index in indices)


@_rule("scatter_add", "scatter_set")
def _scatter(x: TensorSpec, updates: TensorSpec, *indices: TensorSpec) -> bool:
    whole = gather_op.infer(x, *indices)
    fits = broadcast_shape(whole.shape, updates.shape) == whole.shape
    return _gather(x, *indices) and _same_dtype(x, updates) and fits


@_rule("conv2d", "conv2d_input", "conv2d_filters", "patches", "fold", "max_pool")
def _sliding(*specs: TensorSpec, slides: Slides, **_: Any) -> bool:
    # NumPy's kernels make strides of these, so a negative one would reach outside the array.
    return _same_dtype(*specs) and all(min(x[:3]) > 0 and min(x[3:]) >= 0 for x in slides)


@_rule("require")
def _require(ok: TensorSpec, error: str, message: str) -> bool:
    return error in errors.__all__ and issubclass(getattr(errors, error), errors.Error)


@_rule("print")
def _print(*specs: TensorSpec, text: Template) -> bool:
    return len(specs) == slots(text)


@_rule("dump")
def _dump(*specs: TensorSpec, folder: str, names: tuple[str, ...]) -> bool:
    return len(specs) == len(names)


@_rule("cond")
def _cond(pred: TensorSpec, *operands: TensorSpec, if_true: Program, if_false: Program) -> bool:
    return (
        pred is _FLAG
        and operands == if_true.input_specs == if_false.input_specs
        and len(if_true.outputs) == len(if_false.outputs)
    )


@_rule("while_loop")
def _while_loop(*specs: TensorSpec, body: Program, carries: int, max_steps: int | None) -> bool:
    return (
        specs[0] is _FLAG
        and specs == body.input_specs
        and 0 < carries == len(body.outputs) <= len(specs)
        and (max_steps or 0) >= 0
    )


@_rule("scan")
def _scan(
    *specs: TensorSpec, body: Program, carries: int, scanned: int, length: int | None, reverse: bool
) -> bool:
    end = carries + scanned
    elements = [x if x.shape is None else x.with_shape(x.shape[1:]) for x in specs[carries:end]]
    return (
        0 <= carries <= end <= len(specs)
        and (*specs[:carries], *elements, *specs[end:]) == body.input_specs
        and len(body.outputs) >= 2 * carries
        and body.outputs[len(body.outputs) - carries :] == body.inputs[:carries]
        and (not all(x.static for x in specs[carries:end]) if length is None else length >= 0)
    )


@_rule("deferred")
def _deferred(
    *inputs: TensorSpec,
    function: str,
    arguments: Template,
    weak: tuple[bool, ...],
    specs: tuple[TensorSpec, ...],
) -> bool:
    if function not in DEFERRABLE:
        raise FileFormatError(f"{function!r:.60} is unknown; a newer unified-api may have it")
    args, kwargs = arguments.fill(inputs)
    inspect.signature(DEFERRABLE[function]).bind(*args, **kwargs)
    return len(inputs) == len(weak) == slots(arguments)


@_rule("deferred_gradient")
def _deferred_gradient(*specs: TensorSpec, forward: Program, wanted: tuple[bool, ...]) -> bool:
    inputs, seeds = specs[: len(wanted)], specs[len(wanted) :]
    return _agree(inputs, forward.input_specs) and _agree(seeds, forward.output_specs[: len(seeds)])


@_rule("custom_op")
def _custom_op(*specs: TensorSpec, op: CustomOp, options: Template) -> bool:
    return type(options.fill()) is dict


@_rule("custom_vjp")
def _custom_vjp(
    *specs: TensorSpec, op: CustomOp, options: Template, results: int, wanted: tuple[bool, ...]
) -> bool:
    if op.vjp is None:
        raise FileFormatError(f"the custom op {op.name!r} was saved with a vjp, but now has none")
    expected = results * (1 + op._wants_outputs) + len(wanted)
    return type(options.fill()) is dict and results > 0 and len(specs) == expected


@_rule("custom_gradient")
def _custom_gradient(
    *specs: TensorSpec,
    backward: Backward | SavedBackward,
    results: int,
    arguments: int,
    captured: int,
) -> bool:
    if min(results, arguments, captured) < 0 or results + arguments + captured > len(specs):
        return False
    if isinstance(backward, Backward) or not backward.kept:
        return True
    graph, positions = backward.graph, [x for x in backward.sources if type(x) is int]
    sources = [specs[x] if isinstance(x, int) else x.spec for x in backward.sources]
    taken = graph._program.input_specs[: len(graph.inputs) + len(sources)]
    return (
        min(positions, default=0) >= 0
        and _agree([*specs[:results], *sources], taken)
        and graph._results.structure.num_children == arguments
    )
