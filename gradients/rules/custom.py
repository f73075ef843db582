"""Gradients that users supply. Theirs are conjugates of the engine's cotangents."""

from collections.abc import Sequence
from typing import Any, NoReturn

from unified_api.core import Template, Tensor, Tensors
from unified_api.errors import GradientError, ShapeError
from unified_api.gradients.table import define_joint, no_gradient
from unified_api.ops.creation import zeros_like
from unified_api.ops.elementwise import conj
from unified_api.tracing.nested.custom_gradient import Backward
from unified_api.tracing.nested.custom_op import CustomOp, custom_vjp_op

Optionals = Sequence[Tensor | None]


def _for_user(gs: Optionals, ys: Tensors) -> list[Tensor]:
    return [zeros_like(y) if g is None else conj(g) for g, y in zip(gs, ys)]


@define_joint("custom_op")
def _custom_op(
    gs: Optionals, ys: Tensors, xs: Tensors, wanted: Sequence[bool], op: CustomOp, options: Template
) -> Optionals:
    if op.vjp is None:
        raise no_gradient(f"custom op {op.name!r}", "pass `vjp` to ua.custom_op")
    inputs = (*_for_user(gs, ys), *xs, *(ys if op._wants_outputs else ()))
    attrs = {"op": op, "options": options, "results": len(ys), "wanted": tuple(wanted)}
    found = iter(custom_vjp_op.apply(*inputs, **attrs))
    return [conj(next(found)) if want else None for want in wanted]


@define_joint("custom_vjp")
def _custom_vjp(*_: Any, op: CustomOp, **__: Any) -> NoReturn:
    raise no_gradient(
        f"the vjp of custom op {op.name!r}",
        "it is opaque NumPy code; for higher orders and jvp, write it with ua.custom_gradient",
    )


@define_joint("custom_gradient")
def _custom_gradient(
    gs: Optionals, ys: Tensors, xs: Tensors, wanted: Sequence[bool], backward: Backward, **n: int
) -> Optionals:
    results, end = len(ys), len(ys) + n["arguments"]
    if any(wanted[end : end + n["captured"]]):
        raise GradientError(
            f"custom_gradient {backward!r} uses a watched tensor or variable that it captured, and "
            "its backward gives no gradient for that; pass it as a positional argument, or use it "
            "through ua.stop_gradient"
        )
    gradients: list[Tensor | None] = [None] * results
    for x, want, g in zip(xs[results:end], wanted[results:end], backward(_for_user(gs, ys), xs)):
        if want and g is not None and g.shape != x.shape and not _was_broadcast(x, g, ys):
            raise ShapeError(
                f"custom_gradient {backward!r}: the backward returned a gradient of shape "
                f"{g.shape} for an argument of shape {x.shape}"
            )
        gradients.append(conj(g) if want and g is not None else None)
    return gradients


def _was_broadcast(x: Tensor, gradient: Tensor, ys: Tensors) -> bool:
    sizes = zip(x.shape[::-1], gradient.shape[::-1])
    fits = x.ndim <= gradient.ndim and all(m in (1, n) for m, n in sizes)
    return fits and any(gradient.shape == y.shape for y in ys)
