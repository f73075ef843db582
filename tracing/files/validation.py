"""Whether a node from a file is one that a trace could have made.

`infer` trusts an op's public function to hand it canonical input. A file has no such function in
front of it, so what `infer` takes for granted is checked here.
"""

import functools
import inspect
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unified_api import dtypes, errors
from unified_api.errors import FileFormatError
from unified_api.op import Attrs, Op
from unified_api.ops.deferred import DEFERRABLE
from unified_api.spec import TensorSpec, make_spec
from unified_api.static import SLOT, Template
from unified_api.tracing.custom_gradient import Backward, SavedBackward
from unified_api.tracing.custom_op import CustomOp
from unified_api.tracing.program import Program

MAX_NESTING = 32

_OBJECTS = (np.dtype, TensorSpec, Template, Program, CustomOp, Backward, SavedBackward)
_FLAG = make_spec((), dtypes.bool)
_RULES: dict[str, Callable[..., bool]] = {}


def checked_outputs(
    op: Op, specs: Sequence[TensorSpec], attrs: Attrs, count: int
) -> tuple[TensorSpec, ...]:
    """The specs of a node's `count` outputs, once its inputs and attributes have passed."""
    rule = _RULES.get(op.name, _same_dtype if op.elementwise else None)
    try:
        for name, value in attrs.items():
            hints = (_hints(op.infer).get(name, Any), _hints(rule).get(name, Any))
            if not (_is_attribute(value) and all(_conforms(value, hint) for hint in hints)):
                raise FileFormatError(f"its attribute {name!r:.60} cannot be {value!r:.60}")
        # `unstack` is asked first, as its `infer` would make a tuple of any length.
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
    """The attributes in the order of `infer`, since caches tell them apart by position."""
    return {name: attrs[name] for name in _hints(op.infer) if name in attrs} | attrs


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


def _rule(function: Callable[..., bool]) -> Callable[..., bool]:
    _RULES[function.__name__.strip("_")] = function
    return function


def _same_dtype(*specs: TensorSpec, **_: Any) -> bool:
    return len({spec.dtype for spec in specs}) == 1


def _agree(specs: Sequence[TensorSpec], others: Sequence[TensorSpec]) -> bool:
    return len(specs) == len(others) and all(map(TensorSpec.is_compatible, specs, others))


@_rule
def _where(condition: TensorSpec, x: TensorSpec, y: TensorSpec) -> bool:
    return condition.dtype is dtypes.bool and x.dtype is y.dtype


@_rule
def _require(ok: TensorSpec, error: str, message: str) -> bool:
    return error in errors.__all__ and issubclass(getattr(errors, error), errors.Error)


@_rule
def _cond(pred: TensorSpec, *operands: TensorSpec, if_true: Program, if_false: Program) -> bool:
    return (
        pred is _FLAG
        and operands == if_true.input_specs == if_false.input_specs
        and len(if_true.outputs) == len(if_false.outputs)
    )


@_rule
def _while_loop(*specs: TensorSpec, body: Program, carries: int, max_steps: int | None) -> bool:
    return (
        specs[0] is _FLAG
        and specs == body.input_specs
        and 0 < carries == len(body.outputs) <= len(specs)
        and (max_steps or 0) >= 0
    )


@_rule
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


@_rule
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


@_rule
def _deferred_gradient(*specs: TensorSpec, forward: Program, wanted: tuple[bool, ...]) -> bool:
    inputs, seeds = specs[: len(wanted)], specs[len(wanted) :]
    return _agree(inputs, forward.input_specs) and _agree(seeds, forward.output_specs[: len(seeds)])


@_rule
def _custom_op(*specs: TensorSpec, op: CustomOp, options: Template) -> bool:
    return type(options.fill()) is dict


@_rule
def _custom_vjp(
    *specs: TensorSpec, op: CustomOp, options: Template, results: int, wanted: tuple[bool, ...]
) -> bool:
    if op.vjp is None:
        raise FileFormatError(f"the custom op {op.name!r} was saved with a vjp, but now has none")
    expected = results * (1 + op._wants_outputs) + len(wanted)
    return type(options.fill()) is dict and results > 0 and len(specs) == expected


@_rule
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
