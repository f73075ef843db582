"""Checking that a rule or a program is linear."""

from collections.abc import Callable, Sequence
from typing import TypeAlias, final

from unified_api.core import Attrs, Layer, Op, Program, Tensor, Tensors, current
from unified_api.core.lowering import definition_of
from unified_api.errors import GradientError
from unified_api.gradients.cotangents import Cotangents, unmasked
from unified_api.gradients.engine.transposition import Linear
from unified_api.ops import reductions
from unified_api.ops.creation import full_like
from unified_api.ops.elementwise import abs, equal, isnan
from unified_api.ops.markers import require, stop_gradient, stop_gradient_op
from unified_api.ops.tensor.conversion import to_tensor
from unified_api.ops.tensor.dtype_info import finfo
from unified_api.tracing.nested.rewinding import rewinding_program

Breaks: TypeAlias = Callable[[Op], bool]  # picks the ops that count as curved, whatever they give

# How a tensor depends on what a rule is given. Anything but in proportion is `_CURVED`.
_CONSTANT, _LINEAR, _CURVED = range(3)
# The one input in which an op is linear, if its flags do not say.
_LINEAR_IN = {"divide": 0, "divide_no_nan": 0, "tanh_backward": 0, "solve": 1}
_LINEAR_IN |= dict.fromkeys(["solve_triangular", "lstsq", "expm_derivative"], 1)
_FACTOR = -64  # by which a rule's input is scaled, to see whether its results follow
_SOLVER_NOISE = 1e-3  # the relative error with which they may


def proved_linear(rule: Linear, problem: str) -> Linear:
    """A user's rule, for `transposed`, which raises `problem` unless it is linear."""

    def checked(zeros: Sequence[Tensor]) -> Cotangents:
        with _Degrees(zeros) as degrees:
            results = rule(zeros)
        for y in [unmasked(y) for y in results if y is not None]:
            if degrees.of.get(y) == _CURVED:
                raise GradientError(problem)
            y = stop_gradient_op(y)
            require(equal(y, 0) | isnan(y), GradientError, problem)
        if degrees.opaque or (degrees.unread and not current().tracing):
            require(_scales(rule, zeros), GradientError, problem)
        return results

    return checked


def is_affine(program: Program, varying: Sequence[bool]) -> bool:
    """Whether the program is proved affine in those of its leading inputs that are `varying`."""
    given = [_LINEAR if varies else _CONSTANT for varies in varying]
    return _CURVED not in _of_program(program, given, _is_users_code)


def looks_affine(program: Program, varying: Sequence[bool]) -> bool:
    """Like `is_affine`, but take a user's custom op for linear if only that is in doubt."""
    given = [_LINEAR if varies else _CONSTANT for varies in varying]
    return _CURVED not in _of_program(program, given, _cuts_gradient)


def _is_users_code(op: Op) -> bool:
    return bool(op.host) or op.name in ("custom_gradient", "custom_vjp")


def _cuts_gradient(op: Op) -> bool:
    return op is stop_gradient_op


def _scales(rule: Linear, likes: Sequence[Tensor]) -> Tensor:
    """Whether its results change in proportion, tried at one point."""
    holds = to_tensor(True)
    for y, scaled in zip(*[rule([full_like(x, n) for x in likes]) for n in (1, _FACTOR)]):
        if y is not None and scaled is not None:
            y, scaled = stop_gradient((unmasked(y) * _FACTOR, unmasked(scaled)))
            allowed = abs(y) * _SOLVER_NOISE + finfo(y.dtype).smallest_normal
            holds &= ~reductions.any(abs(scaled - y) > allowed)
    return holds


@final
class _Degrees(Layer):
    """Follows the ops. It cannot follow host code, or Python that reads a value and branches."""

    def __init__(self, sources: Sequence[Tensor]) -> None:
        self.of = dict.fromkeys(sources, _LINEAR)
        self.opaque = False  # whether host code has been given a tensor that varies
        self.unread: set[Tensor] = set()  # the curved tensors that no op has read

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        outputs = self.parent.execute(op, inputs, attrs)
        given = [self.of.get(x, _CONSTANT) for x in inputs]
        self.of.update(zip(outputs, _of_op(op, given, inputs, attrs, outputs, _cuts_gradient)))
        self.opaque |= bool(op.host and outputs and any(given))
        self.unread.difference_update(inputs)
        self.unread.update([y for y in outputs if self.of[y] == _CURVED])
        return outputs


def _of_op(
    op: Op, given: list[int], xs: Tensors, attrs: Attrs, ys: Tensors, breaks: Breaks
) -> list[int]:
    varying = [i for i, degree in enumerate(given) if degree]
    if not varying or not ys:
        return [_CONSTANT] * len(ys)
    if breaks(op):
        return [_CURVED] * len(ys)
    if op.name == "rewind":
        return _of_program(rewinding_program(**attrs), given, breaks)
    if op.name == "fixed_point":  # whose search depends on everything, but is no part of the map
        given = [_LINEAR] * len(ys) + given[len(ys) :]
    if programs := [x for x in attrs.values() if type(x) is Program]:
        return _of_control(programs, given, attrs.get("carries", 0), breaks)
    if (op.transparent and op.multiple) or op.name == "undefined_curvature":
        return given[: len(ys)]
    if op.name == "chain_product":  # a plain product of its first two inputs, if they are finite
        return [min(given[0] + given[1], _CURVED)]
    if (
        op.linear
        or op.host
        or (op.bilinear and len(varying) == 1)
        or op.name == "second_run"
        or varying == [_LINEAR_IN.get(op.name)]
        or op.transparent
    ):
        degree = max(given)
    elif op.definition and all(x.spec.static for x in xs):
        return _of_program(definition_of(op, [x.spec for x in xs], attrs), given, breaks)
    else:
        degree = _CURVED
    return [degree if y.spec.inexact or op.name == "solve" else _CURVED for y in ys]


def _of_control(
    programs: Sequence[Program], given: list[int], carries: int, breaks: Breaks
) -> list[int]:
    flags = len(given) - len(programs[0].inputs)
    while True:
        each = [_of_program(program, given[flags:], breaks) for program in programs]
        found = [max(column) for column in zip(*each)]
        grown = list(map(max, given[:carries], found))
        if grown == given[:carries]:
            break
        given = grown + given[carries:]
    # The first carry of a `while_loop` is its condition.
    has_condition = carries > 0 and not programs[0].input_specs[0].inexact
    steered = any(given[:flags]) or (has_condition and given[0])
    return [_CURVED] * len(found) if steered else grown + found[carries:]


def _of_program(program: Program, given: Sequence[int], breaks: Breaks) -> list[int]:
    def blanks(values: Sequence[int]) -> Tensors:
        return tuple(Tensor(None, program.specs[value]) for value in values)

    def follow() -> list[int]:
        degrees = dict(zip(program.inputs, given))
        for op, inputs, attrs, outputs, _ in program.nodes:
            of_inputs = [degrees.get(value, _CONSTANT) for value in inputs]
            found = _of_op(op, of_inputs, blanks(inputs), attrs, blanks(outputs), breaks)
            degrees.update(zip(outputs, found))
        return [degrees.get(value, _CONSTANT) for value in program.outputs]

    return program.derive((breaks, *given), follow)
