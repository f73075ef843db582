"""The ops `cond`, `while_loop` and `scan`, which hold their branches and bodies as programs.

These ops appear only in graphs, where `subgraphs.py` records them. They are pure: whatever a branch
or a body uses is one of the op's inputs. A loop's *carries* are the values that each step hands to
the next, and its *fixed operands* are the values that every step only reads.

Each op has a `rebuild` function, which runs whenever a graph is replayed. The inputs' shapes may be
better known by then, so it specializes the op's programs to those shapes.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from unified_api.core import Attrs, Op, Program, Tensor, Tensors, TensorSpec, dtypes
from unified_api.core.program import check_inputs
from unified_api.core.spec import common_shape, shapes_agree
from unified_api.errors import DTypeError, ShapeError
from unified_api.ops.inference import demand
from unified_api.tracing.builder import specialize

_ONE_BOOL = TensorSpec((), dtypes.bool)


def element(spec: TensorSpec) -> TensorSpec:
    """Return the spec of `x[i]` for a tensor `x` with this spec."""
    return spec if spec.shape is None else spec.with_shape(spec.shape[1:])


def stacked(spec: TensorSpec, count: int | None) -> TensorSpec:
    """Return the spec of a stack of `count` tensors with this spec."""
    return spec if spec.shape is None else spec.with_shape((count, *spec.shape))


def check_flat(rule: str, expected: Sequence[TensorSpec], actual: Sequence[TensorSpec]) -> None:
    """Check that two lists of specs agree in dtypes and shapes. `rule` starts the error's text."""
    demand(
        len(expected) == len(actual), f"{rule}: got {len(expected)} and then {len(actual)} tensors"
    )
    for a, b in zip(expected, actual):
        if a.dtype is not b.dtype:
            raise DTypeError(f"{rule}: got {a.dtype} and then {b.dtype}; convert one with astype")
        if not shapes_agree(a.shape, b.shape):
            raise ShapeError(f"{rule}: got shape {a.shape} and then {b.shape}")


def _infer_cond(
    pred: TensorSpec, *operands: TensorSpec, if_true: Program, if_false: Program
) -> list[TensorSpec]:
    demand(pred is _ONE_BOOL, f"the predicate must be one bool, got {pred}")
    check_inputs(if_true, operands)
    check_inputs(if_false, operands)
    check_flat("both branches must give the same", if_true.output_specs, if_false.output_specs)
    pairs = zip(if_true.output_specs, if_false.output_specs)
    return [a.with_shape(common_shape([a.shape, b.shape])) for a, b in pairs]


def _rebuild_cond(pred: Tensor, *operands: Tensor, **branches: Program) -> Tensors:
    branches = {name: specialize(branch, (), operands) for name, branch in branches.items()}
    return cond_op.apply(pred, *operands, **branches)


# Inputs: the predicate, then the operands. Each branch takes all the operands.
cond_op = Op(
    "cond",
    _infer_cond,
    attrs={"if_true": Program, "if_false": Program},
    multiple=True,
    rebuild=_rebuild_cond,
)


def _infer_while(
    *specs: TensorSpec, body: Program, carries: int, max_steps: int | None
) -> Sequence[TensorSpec]:
    demand(0 < carries <= len(specs), f"it cannot have {carries} carries among {len(specs)} inputs")
    demand(specs[0] is _ONE_BOOL, f"its first carry must be one bool, got {specs[0]}")
    demand(max_steps is None or max_steps >= 0, f"max_steps cannot be negative, got {max_steps}")
    check_inputs(body, specs)
    check_flat("the state must come back as it went in", specs[:carries], body.output_specs)
    return specs[:carries]


def _rebuild_while(*inputs: Tensor, body: Program, carries: int, max_steps: int | None) -> Tensors:
    body = specialize(body, [x.spec for x in inputs[:carries]], inputs[carries:])
    return while_op.apply(*inputs, body=body, carries=carries, max_steps=max_steps)


# Inputs: the carries, then the fixed operands. The body takes all the inputs, and returns the next
# carries. The first carry is a flag that says whether to take another step. The op stops after
# `max_steps` steps without raising; `ua.while_loop` adds the check that the flag is then false.
while_op = Op(
    "while_loop",
    _infer_while,
    attrs={"body": Program, "carries": int, "max_steps": int | None},
    multiple=True,
    rebuild=_rebuild_while,
)


def _infer_scan(
    *specs: TensorSpec, body: Program, carries: int, scanned: int, length: int | None, reverse: bool
) -> list[TensorSpec]:
    xs_end = carries + scanned
    demand(
        0 <= carries <= xs_end <= len(specs),
        f"it cannot have {carries} carries and {scanned} xs among {len(specs)} inputs",
    )
    carry, xs, fixed = specs[:carries], specs[carries:xs_end], specs[xs_end:]
    if length is None:
        demand(not all(x.static for x in xs), "its length cannot be None if every size is known")
    else:
        demand(length >= 0, f"its length cannot be {length}")
    for x in xs:
        if x.shape is not None and not shapes_agree(x.shape[:1], (length,)):
            raise ShapeError(f"every tensor in xs must have length {length}, got shape {x.shape}")
    check_inputs(body, [*carry, *map(element, xs), *fixed])
    check_flat("the carry must come back as it went in", carry, body.output_specs[:carries])
    return [*carry, *(stacked(y, length) for y in body.output_specs[carries:])]


def _rebuild_scan(
    *inputs: Tensor, body: Program, carries: int, scanned: int, length: int | None, reverse: bool
) -> Tensors:
    xs_end = carries + scanned
    carry_specs = [x.spec for x in inputs[:carries]]
    xs_specs = [x.spec for x in inputs[carries:xs_end]]
    if length is None:
        lengths = [x.shape[0] for x in xs_specs if x.shape]
        length = next((n for n in lengths if n is not None), None)
    body = specialize(body, [*carry_specs, *map(element, xs_specs)], inputs[xs_end:])
    return scan_op.apply(
        *inputs, body=body, carries=carries, scanned=scanned, length=length, reverse=reverse
    )


def _trim_scan(used: Sequence[bool], body: Program, **attrs: Any) -> tuple[list[int], Attrs]:
    """Drop the stacked outputs that nothing uses. The carries stay, since later steps read them."""
    kept = [i for i, is_used in enumerate(used) if is_used or i < attrs["carries"]]
    trimmed_body = replace(body, outputs=tuple(body.outputs[i] for i in kept))
    return kept, {"body": trimmed_body, **attrs}


# Inputs: the carries, the `scanned` tensors `xs`, then the fixed operands. The body takes the same
# inputs, but one element of each of `xs`. It returns the next carries, then the tensors to stack.
# `length` is the number of steps, or `None` while the length of `xs` is unknown.
scan_op = Op(
    "scan",
    _infer_scan,
    attrs={"body": Program, "carries": int, "scanned": int, "length": int | None, "reverse": bool},
    multiple=True,
    rebuild=_rebuild_scan,
    trim=_trim_scan,
)
