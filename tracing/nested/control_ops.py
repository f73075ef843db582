"""The ops `cond`, `while_loop` and `scan`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from unified_api.core import Attrs, Op, Program, Tensor, Tensors, TensorSpec, dtypes
from unified_api.core.program import check_inputs
from unified_api.core.spec import common_shape, shapes_agree
from unified_api.errors import DTypeError, ShapeError
from unified_api.ops.inference import demand
from unified_api.tracing.builder import specialize

_FLAG = TensorSpec((), dtypes.bool)


def _infer_cond(
    pred: TensorSpec, *operands: TensorSpec, if_true: Program, if_false: Program
) -> list[TensorSpec]:
    demand(pred is _FLAG, f"the predicate must be one bool, got {pred}")
    check_inputs(if_true, operands)
    check_inputs(if_false, operands)
    check_flat("both branches must give the same", if_true.output_specs, if_false.output_specs)
    pairs = zip(if_true.output_specs, if_false.output_specs)
    return [a.with_shape(common_shape([a.shape, b.shape])) for a, b in pairs]


def _rebuild_cond(pred: Tensor, *operands: Tensor, **branches: Program) -> Tensors:
    branches = {name: specialize(branch, (), operands) for name, branch in branches.items()}
    return cond_op.apply(pred, *operands, **branches)


def _infer_while(
    *specs: TensorSpec, body: Program, carries: int, max_steps: int | None
) -> Sequence[TensorSpec]:
    fits = 0 < carries <= len(specs) and specs[0] is _FLAG and (max_steps or 0) >= 0
    demand(fits, "its first carry must be one bool, and max_steps not negative")
    check_inputs(body, specs)
    check_flat("the state must come back as it went in", specs[:carries], body.output_specs)
    return specs[:carries]


def _rebuild_while(*inputs: Tensor, body: Program, carries: int, max_steps: int | None) -> Tensors:
    body = specialize(body, [x.spec for x in inputs[:carries]], inputs[carries:])
    return while_op.apply(*inputs, body=body, carries=carries, max_steps=max_steps)


def _infer_scan(
    *specs: TensorSpec, body: Program, carries: int, scanned: int, length: int | None, reverse: bool
) -> list[TensorSpec]:
    end, ys = carries + scanned, body.output_specs[carries:]
    demand(0 <= carries <= end <= len(specs), f"it has no {carries} carries and {scanned} xs")
    unknown = not all(x.static for x in specs[carries:end])
    demand(unknown if length is None else length >= 0, f"its length cannot be {length}")
    for x in specs[carries:end]:
        if x.shape is not None and not shapes_agree(x.shape[:1], (length,)):
            raise ShapeError(f"every tensor in xs must have length {length}, got shape {x.shape}")
    check_inputs(body, [*specs[:carries], *map(element, specs[carries:end]), *specs[end:]])
    rule = "the carry must come back as it went in"
    check_flat(rule, specs[:carries], body.output_specs[:carries])
    stacked = [y if y.shape is None else y.with_shape((length, *y.shape)) for y in ys]
    return [*specs[:carries], *stacked]


def _rebuild_scan(
    *inputs: Tensor, body: Program, carries: int, scanned: int, length: int | None, reverse: bool
) -> Tensors:
    specs, xs = [x.spec for x in inputs], slice(carries, carries + scanned)
    lengths = [length, *(x.shape[0] for x in specs[xs] if x.shape)]
    length = next((n for n in lengths if n is not None), None)
    body = specialize(body, [*specs[:carries], *map(element, specs[xs])], inputs[xs.stop :])
    attrs = {"carries": carries, "scanned": scanned, "length": length, "reverse": reverse}
    return scan_op.apply(*inputs, body=body, **attrs)


def _trim_scan(used: Sequence[bool], body: Program, **attrs: Any) -> tuple[list[int], Attrs]:
    kept = [i for i, use in enumerate(used) if use or i < attrs["carries"]]
    return kept, {"body": replace(body, outputs=tuple(body.outputs[i] for i in kept)), **attrs}


def _control(name: str, infer: Any, rebuild: Any, trim: Any = None, **attrs: Any) -> Op:
    return Op(name, infer, attrs=attrs, multiple=True, rebuild=rebuild, trim=trim)


_LOOP, _LIMIT = {"body": Program, "carries": int}, int | None
# Inputs: the predicate, then the operands of either branch.
cond_op = _control("cond", _infer_cond, _rebuild_cond, if_true=Program, if_false=Program)
# Inputs: the carries, the first of which says whether to go on, then operands that stay fixed.
# The body takes all of them and gives the next carries.
while_op = _control("while_loop", _infer_while, _rebuild_while, **_LOOP, max_steps=_LIMIT)
# Inputs: the carries, the scanned tensors, then operands that stay fixed. The body gives the next
# carries, then the tensors to stack.
_SCAN = {**_LOOP, "scanned": int, "length": _LIMIT, "reverse": bool}
scan_op = _control("scan", _infer_scan, _rebuild_scan, _trim_scan, **_SCAN)


def check_flat(rule: str, expected: Sequence[TensorSpec], actual: Sequence[TensorSpec]) -> None:
    demand(len(expected) == len(actual), f"{rule}: got {len(expected)} and then {len(actual)}")
    for a, b in zip(expected, actual):
        if a.dtype is not b.dtype:
            raise DTypeError(f"{rule}: got {a.dtype} and then {b.dtype}; convert one with astype")
        if not shapes_agree(a.shape, b.shape):
            raise ShapeError(f"{rule}: got shape {a.shape} and then {b.shape}")


def element(spec: TensorSpec) -> TensorSpec:
    """The spec of one entry along the first axis."""
    return spec if spec.shape is None else spec.with_shape(spec.shape[1:])
