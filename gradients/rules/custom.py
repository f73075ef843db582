"""Applies the derivative rules that users supply, through `custom_op` and `custom_gradient`.

For reverse mode, a `custom_op` may have a `vjp` in NumPy or a `backward` in this library's ops. For
forward mode it may have a `jvp`. If only one mode has a rule, the other mode transposes that rule,
after checking that it is linear.

The backward pass holds a complex cotangent as the conjugate of the gradient that users see. So
cotangents are conjugated on their way into and out of a user's rule.

`xs` and `ys` are an op's inputs and outputs, `gs` are the outputs' cotangents, and `ts` are the
inputs' tangents. `wanted` says which inputs need a cotangent, and `options` holds the keyword
arguments of the user's call.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NoReturn

from unified_api.core import Attrs, Op, Template, Tensor, Tensors
from unified_api.core.static import spread
from unified_api.errors import GradientError, ShapeError
from unified_api.gradients.cotangents import (
    Cotangents,
    filled,
    flag_of,
    flag_of_sum,
    flagged,
    unbroadcast,
    unmasked,
)
from unified_api.gradients.engine.forward import JVP_RULES, jvp_by_transposition
from unified_api.gradients.engine.linearity import checked_linear
from unified_api.gradients.engine.transposition import apply_transpose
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

OptionalTensors = Sequence[Tensor | None]


def _as_user_gradients(gs: OptionalTensors, ys: Tensors) -> list[Tensor]:
    """Return cotangents as a user's rule takes them: conjugated, and zeros where absent."""
    return [zeros_like(y) if g is None else conj(g) for g, y in zip(gs, ys)]


@define_joint("custom_op")
def _custom_op(
    gs: OptionalTensors,
    ys: Tensors,
    xs: Tensors,
    wanted: Sequence[bool],
    op: CustomOp,
    options: Template,
) -> Cotangents:
    """The VJP of a custom op: its `backward`, or else its `vjp`, or else its `jvp` transposed."""
    if isinstance(op, JointOp):  # the library's own, such as a bridge to PyTorch
        return op.pull_back(gs, ys, xs, tuple(wanted), **options.fill())
    if op.backward:
        gradients = _call_user_rule(op, "backward", _as_user_gradients(gs, ys), ys, xs, options)
        return [None if g is None else conj(g) for g in gradients]
    if op.jvp and not op.vjp:
        return _transpose_user_jvp(gs, ys, xs, wanted, op, options)
    if op.vjp is None:
        raise no_gradient(f"custom op {op.name!r}", "pass `backward` or `vjp` to ua.custom_op")
    outputs = ys if op._wants_outputs else ()
    inputs = (*_as_user_gradients(gs, ys), *xs, *outputs)
    attrs = {"op": op, "options": options, "results": len(ys), "wanted": tuple(wanted)}
    return spread(map(conj, custom_vjp_op.apply(*inputs, **attrs)), wanted)


@define_joint("custom_vjp")
def _custom_vjp(*_: Any, op: CustomOp, **__: Any) -> NoReturn:
    """Refuse to differentiate the op that runs a user's NumPy `vjp`."""
    raise no_gradient(
        f"the vjp of custom op {op.name!r}",
        "it is opaque NumPy code; for higher orders and jvp, write it in ua's ops, as `backward` "
        "or with ua.custom_gradient",
    )


def _call_user_rule(
    op: CustomOp, role: str, seeds: Sequence[Tensor], ys: Tensors, xs: Tensors, options: Template
) -> OptionalTensors:
    """Call a custom op's "backward" or "jvp", as `role` says, and check what it returns.

    A backward takes the results' gradients as `seeds`, and gives a gradient for each input. A jvp
    takes the inputs' tangents, and gives a tangent for each result.
    """
    rule = getattr(op, role)
    keywords = options.fill()
    _, has_several_results = op._specs([x.spec for x in xs], options)
    if wants_outputs(rule):
        keywords["outputs"] = ys if has_several_results else ys[0]
    takes_tuple = has_several_results or role == "jvp"
    returned = purity_checked(rule)(tuple(seeds) if takes_tuple else seeds[0], *xs, **keywords)
    if not isinstance(returned, tuple | list):
        returned = (returned,)
    primals, noun = (ys, "result") if role == "jvp" else (xs, "argument")
    if len(returned) != len(primals):
        raise GradientError(
            f"{op.name}: `{role}` returned {len(returned)} values for {len(primals)} {noun}s; "
            "return a tuple with one for each, and None for those that have none"
        )
    tensors = [
        None if g is None or not x.spec.inexact else to_tensor(g) for g, x in zip(returned, primals)
    ]
    for index, (g, x) in enumerate(zip(tensors, primals)):
        if g is None or g.shape == x.shape:
            continue
        # An op without `infer` broadcasts its inputs, so a gradient may have the result's shape.
        if op.infer or g.shape != ys[0].shape:
            raise ShapeError(
                f"{op.name}: `{role}` returned shape {g.shape} for {noun} {index}, which has shape "
                f"{x.shape}"
            )
    return tensors


def _apply_user_jvp(
    ts: Cotangents, ys: Tensors, xs: Tensors, op: CustomOp, options: Template
) -> Cotangents:
    """Return the tangents of a custom op's results, by calling its own `jvp`.

    A branch that may not be taken leaves a *flag* on a tangent: a boolean scalar that is false if
    the tangent is unused. If every input's tangent has a flag, the results' tangents get one too.
    """
    tangents = _call_user_rule(op, "jvp", list(map(filled, ts, xs)), ys, xs, options)
    flag = flag_of_sum([flag_of(t) for t in ts if t is not None])
    return [
        None if t is None else flagged(unmasked(unbroadcast(t, y.spec)), flag)
        for t, y in zip(tangents, ys)
    ]


def _transpose_user_jvp(
    gs: OptionalTensors,
    ys: Tensors,
    xs: Tensors,
    wanted: Sequence[bool],
    op: CustomOp,
    options: Template,
) -> Cotangents:
    """Return the cotangents of a custom op's inputs, by transposing its `jvp`."""
    message = f"custom op {op.name!r} has no gradient, as its `jvp` is not linear in the tangents"
    jvp = lambda ts: _apply_user_jvp(spread(ts, wanted), ys, xs, op, options)
    cotangents = apply_transpose(checked_linear(jvp, message), list(compress(xs, wanted)), gs)
    return spread(cotangents, wanted)


def _transpose_user_backward(
    op: Op, name: str, ts: Cotangents, ys: Tensors, xs: Tensors, attrs: Attrs
) -> Cotangents:
    """Return the tangents of an op's results, by transposing the backward that a user gave it."""
    message = (
        f"{name} has no forward derivative, as its backward is not linear in the cotangent; use "
        "ua.grad, ua.vjp or jacobian(method='reverse')"
    )
    return jvp_by_transposition(op, ts, ys, xs, attrs, lambda vjp: checked_linear(vjp, message))


def _custom_op_jvp(ts: Cotangents, ys: Tensors, xs: Tensors, /, **attrs: Any) -> Cotangents:
    """The JVP of a custom op: its own `jvp`, or else its rule for reverse mode transposed."""
    custom = attrs["op"]
    if isinstance(custom, JointOp):  # its rule is known to be linear
        return jvp_by_transposition(custom_op_op, ts, ys, xs, attrs)
    if custom.jvp:
        return _apply_user_jvp(ts, ys, xs, **attrs)
    return _transpose_user_backward(custom_op_op, f"custom op {custom!r}", ts, ys, xs, attrs)


def _custom_gradient_jvp(ts: Cotangents, ys: Tensors, xs: Tensors, /, **attrs: Any) -> Cotangents:
    """The JVP of a `custom_gradient` function, which is its backward transposed."""
    name = f"custom_gradient {attrs['backward']!r}"
    return _transpose_user_backward(custom_gradient_op, name, ts, ys, xs, attrs)


JVP_RULES[custom_op_op] = _custom_op_jvp
JVP_RULES[custom_gradient_op] = _custom_gradient_jvp


@define_joint("custom_gradient")
def _custom_gradient(
    gs: OptionalTensors,
    ys: Tensors,
    xs: Tensors,
    wanted: Sequence[bool],
    backward: CustomBackward,
    results: int,
    arguments: int,
    captured: int,
) -> OptionalTensors:
    """Call the user's backward, and give its gradients to the function's arguments.

    The op's inputs start with three groups: the function's results, its arguments, and the tensors
    that it captured. `results`, `arguments` and `captured` are the sizes of those groups.
    """
    end = results + arguments
    if any(wanted[end : end + captured]):
        raise GradientError(
            f"custom_gradient {backward!r} uses a watched tensor or variable that it captured, and "
            "its backward gives no gradient for that; pass it as a positional argument, or use it "
            "through ua.stop_gradient"
        )
    gradients = backward(_as_user_gradients(gs, ys), xs)
    cotangents: list[Tensor | None] = [None] * results
    for x, is_wanted, g in zip(xs[results:end], wanted[results:end], gradients):
        if not is_wanted or g is None:
            cotangents.append(None)
            continue
        if g.shape != x.shape and not _was_broadcast(x, g, ys):
            raise ShapeError(
                f"custom_gradient {backward!r}: the backward returned a gradient of shape "
                f"{g.shape} for an argument of shape {x.shape}"
            )
        cotangents.append(conj(g))
    return cotangents


def _was_broadcast(x: Tensor, gradient: Tensor, ys: Tensors) -> bool:
    """Return whether the gradient has the shape of a result to which `x` can be broadcast."""
    sizes = zip(x.shape[::-1], gradient.shape[::-1])
    broadcasts = x.ndim <= gradient.ndim and all(m in (1, n) for m, n in sizes)
    return broadcasts and any(gradient.shape == y.shape for y in ys)
