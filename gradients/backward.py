"""The table of gradient rules, and the backward pass that applies them. It knows no op."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from unified_api.core.context import Tensors, current
from unified_api.core.op import OPS, Attrs, Op
from unified_api.core.source import Location, origin
from unified_api.errors import GradientError
from unified_api.gradients.cotangents import Cotangent, Masked, accumulate, fit, keep_mask, unmasked
from unified_api.ops.elementwise import add

Key: TypeAlias = int | None
Entry: TypeAlias = tuple[Op, Tensors, Attrs, Tensors, Location | None]
Rule: TypeAlias = Callable[..., Any]
R = TypeVar("R", bound=Rule)


class JointRule(NamedTuple):
    rule: Rule
    masks: bool


RULES: dict[Op, tuple[Rule | None, ...]] = {}
JOINT_RULES: dict[Op, JointRule] = {}
NO_GRADIENT: dict[Op, str] = {}


def define(name: str, *rules: Rule | None) -> None:
    """Give an op one rule per input, `rule(g, y, *inputs, **attrs)`, where `y` is its output.

    An input whose rule is `None` or missing gets no gradient. The engine un-broadcasts the result.
    """
    RULES[OPS[name]] = rules


def define_joint(name: str, *, masks: bool = False) -> Callable[[R], R]:
    """Give an op one `rule(gs, ys, xs, wanted, **attrs)` that returns a gradient per input.

    This is for ops with many inputs or outputs. An output that nothing used has `None` in `gs`, and
    the rule may give `None` for any input. With `masks`, cotangents in and out may be `Masked`.
    """

    def register(rule: R) -> R:
        JOINT_RULES[OPS[name]] = JointRule(rule, masks)
        return rule

    return register


def define_no_gradient(name: str, reason: str) -> None:
    """Say why an op with inexact outputs has no gradient."""
    NO_GRADIENT[OPS[name]] = reason


def backpropagate(
    entries: list[Entry],
    cotangents: dict[Key, Cotangent],
    live: set[Key],
    sources: set[Key],
    start: int,
) -> None:
    """Consume `entries[start:]` from the last, leaving the cotangents of `sources` in `cotangents`.

    Only tensors in `live` get one. Each value is released as soon as it has been used.
    """
    locates = current().locates
    token = origin.set(origin.get())
    gradient: Any
    try:
        for _ in range(len(entries) - start):
            op, inputs, attrs, outputs, location = entries.pop()
            if locates and location is not None:
                origin.set(Location(location.file, location.line, op.name))
            rules = RULES.get(op)
            if rules is None:
                _apply_joint_rule(op, inputs, attrs, outputs, cotangents, live, sources)
                continue
            y = outputs[0]
            g = cotangents.get(y._key) if y._key in sources else cotangents.pop(y._key, None)
            if g is None:
                continue
            for x, rule in zip(inputs, rules):
                if x._key not in live or rule is None:
                    continue
                if type(g) is not Masked:
                    gradient = rule(g, y, *inputs, **attrs) if attrs else rule(g, y, *inputs)
                else:
                    gradient = rule(g.value, y, *inputs, **attrs)
                    gradient = keep_mask(g, gradient) if op.elementwise else gradient
                if gradient.spec is not x.spec:
                    gradient = fit(gradient, x.spec)
                earlier = cotangents.get(x._key)
                if earlier is not None:
                    plain = earlier.spec is not None and gradient.spec is not None
                    gradient = add(earlier, gradient) if plain else accumulate(earlier, gradient)
                cotangents[x._key] = gradient
            g = gradient = earlier = None
    finally:
        origin.reset(token)


def _apply_joint_rule(
    op: Op,
    inputs: Tensors,
    attrs: Attrs,
    outputs: Tensors,
    cotangents: dict[Key, Cotangent],
    live: set[Key],
    sources: set[Key],
) -> None:
    gs = [
        cotangents.get(y._key) if y._key in sources else cotangents.pop(y._key, None)
        for y in outputs
    ]
    wanted = [x._key in live for x in inputs]
    if all(g is None for g in gs) or not any(wanted):
        return
    if op not in JOINT_RULES:
        raise no_gradient(op.name, NO_GRADIENT.get(op, "none is defined"))
    rule, masks = JOINT_RULES[op]
    gs = gs if masks else [None if g is None else unmasked(g) for g in gs]
    for x, want, gradient in zip(inputs, wanted, rule(gs, outputs, inputs, wanted, **attrs)):
        if want and gradient is not None:
            add_cotangent(cotangents, x._key, fit(gradient, x.spec))


def add_cotangent(cotangents: dict[Key, Cotangent], key: Key, cotangent: Cotangent) -> None:
    earlier = cotangents.get(key)
    cotangents[key] = cotangent if earlier is None else accumulate(earlier, cotangent)


def descendants(entries: Sequence[Entry], sources: set[Key]) -> set[Key]:
    """The sources, and the inexact tensors that were computed from them."""
    live = set(sources)
    for _, inputs, _, outputs, _ in entries:
        for x in inputs:
            if x._key in live:
                live.update([y._key for y in outputs if y.spec.inexact])
                break
    return live


def no_gradient(name: str, reason: str) -> GradientError:
    """The error for a gradient that has to pass through an op that has none."""
    location = origin.get()
    place = f" (at {location.file}:{location.line})" if location else ""
    return GradientError(
        f"{name}{place} has no gradient: {reason}. If none should flow there, pass its input "
        "through ua.stop_gradient."
    )
