"""Gradients that users supply. Theirs are conjugates of the engine's cotangents."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NoReturn

from unified_api.core import Op, Template, Tensor, Tensors
from unified_api.core.static import spread
from unified_api.errors import GradientError, ShapeError
from unified_api.gradients.cotangents import (
    Cotangents,
    either,
    filled,
    fit,
    flag_of,
    flagged,
    unmasked,
)
from unified_api.gradients.engine.forward import PUSHES, by_transposing
from unified_api.gradients.engine.linearity import proved_linear
from unified_api.gradients.engine.transposition import transposed
from unified_api.gradients.table import define_joint, no_gradient
from unified_api.ops.creation import zeros_like
from unified_api.ops.elementwise import conj
from unified_api.ops.tensor.conversion import to_tensor
from unified_api.tracing.guards.purity import purity_checked
from unified_api.tracing.nested.custom_gradient import CustomBackward, custom_gradient_op
from unified_api.tracing.nested.custom_op import (
    CustomOp,
    JointOp,
    custom_op_op,
    custom_vjp_op,
    wants_outputs,
)

Optionals = Sequence[Tensor | None]


def _for_user(gs: Optionals, ys: Tensors) -> list[Tensor]:
    return [zeros_like(y) if g is None else conj(g) for g, y in zip(gs, ys)]


@define_joint("custom_op")
def _custom_op(
    gs: Optionals, ys: Tensors, xs: Tensors, wanted: Sequence[bool], op: CustomOp, options: Template
) -> Cotangents:
    if isinstance(op, JointOp):
        return op.pull_back(gs, ys, xs, tuple(wanted), **options.fill())
    if op.backward:
        gradients = _run_rule(op, "backward", _for_user(gs, ys), ys, xs, options)
        return [None if g is None else conj(g) for g in gradients]
    if op.jvp and not op.vjp:
        return _transposed_jvp(gs, ys, xs, wanted, op, options)
    if op.vjp is None:
        raise no_gradient(f"custom op {op.name!r}", "pass `backward` or `vjp` to ua.custom_op")
    inputs = (*_for_user(gs, ys), *xs, *(ys if op._wants_outputs else ()))
    attrs = {"op": op, "options": options, "results": len(ys), "wanted": tuple(wanted)}
    return spread(map(conj, custom_vjp_op.apply(*inputs, **attrs)), wanted)


@define_joint("custom_vjp")
def _custom_vjp(*_: Any, op: CustomOp, **__: Any) -> NoReturn:
    raise no_gradient(
        f"the vjp of custom op {op.name!r}",
        "it is opaque NumPy code; for higher orders and jvp, write it in ua's ops, as `backward` "
        "or with ua.custom_gradient",
    )


def _run_rule(
    op: CustomOp, role: str, given: Sequence[Tensor], ys: Tensors, xs: Tensors, options: Template
) -> Optionals:
    """What a rule in our ops gives: a gradient for each input, or a tangent for each result."""
    rule, attrs = getattr(op, role), options.fill()
    _, several = op._specs([x.spec for x in xs], options)
    if wants_outputs(rule):
        attrs["outputs"] = ys if several else ys[0]
    found = purity_checked(rule)(
        tuple(given) if several or role == "jvp" else given[0], *xs, **attrs
    )
    found = found if isinstance(found, tuple | list) else (found,)
    owners, noun = (ys, "result") if role == "jvp" else (xs, "argument")
    if len(found) != len(owners):
        raise GradientError(
            f"{op.name}: `{role}` returned {len(found)} values for {len(owners)} {noun}s; return a "
            "tuple with one for each, and None for those that have none"
        )
    tensors = [
        None if g is None or not x.spec.inexact else to_tensor(g) for g, x in zip(found, owners)
    ]
    for index, (g, x) in enumerate(zip(tensors, owners)):
        if g is not None and g.shape != x.shape and (op.infer or g.shape != ys[0].shape):
            raise ShapeError(
                f"{op.name}: `{role}` returned shape {g.shape} for {noun} {index}, which has shape "
                f"{x.shape}"
            )
    return tensors


def _by_jvp(
    ts: Cotangents, ys: Tensors, xs: Tensors, op: CustomOp, options: Template
) -> Cotangents:
    found = _run_rule(op, "jvp", list(map(filled, ts, xs)), ys, xs, options)
    flag = either([flag_of(t) for t in ts if t is not None])
    return [t if t is None else flagged(unmasked(fit(t, y.spec)), flag) for t, y in zip(found, ys)]


def _transposed_jvp(
    gs: Optionals, ys: Tensors, xs: Tensors, wanted: Sequence[bool], op: CustomOp, options: Template
) -> Cotangents:
    problem = f"custom op {op.name!r} has no gradient, as its `jvp` is not linear in the tangents"
    linear = proved_linear(lambda ts: _by_jvp(spread(ts, wanted), ys, xs, op, options), problem)
    return spread(transposed(linear, list(compress(xs, wanted)), gs), wanted)


def _by_backward(
    op: Op, name: str, ts: Cotangents, ys: Tensors, xs: Tensors, /, **attrs: Any
) -> Cotangents:
    problem = (
        f"{name} has no forward derivative, as its backward is not linear in the cotangent; use "
        "ua.grad, ua.vjp or jacobian(method='reverse')"
    )
    return by_transposing(op, ts, ys, xs, attrs, lambda rule: proved_linear(rule, problem))


def _push_custom_op(ts: Cotangents, ys: Tensors, xs: Tensors, /, **attrs: Any) -> Cotangents:
    if isinstance(attrs["op"], JointOp):  # whose rule is known to be linear
        return by_transposing(custom_op_op, ts, ys, xs, attrs)
    if attrs["op"].jvp:
        return _by_jvp(ts, ys, xs, **attrs)
    return _by_backward(custom_op_op, f"custom op {attrs['op']!r}", ts, ys, xs, **attrs)


PUSHES[custom_op_op] = _push_custom_op
PUSHES[custom_gradient_op] = lambda *given, **attrs: _by_backward(
    custom_gradient_op, f"custom_gradient {attrs['backward']!r}", *given, **attrs
)


@define_joint("custom_gradient")
def _custom_gradient(
    gs: Optionals,
    ys: Tensors,
    xs: Tensors,
    wanted: Sequence[bool],
    backward: CustomBackward,
    **n: int,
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
