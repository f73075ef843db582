"""Checks that a user's derivative rule, or a traced backward step, is linear in its cotangents.

Transposing a rule is right only if the rule is linear, and a user's rule need not be: it may clip
its cotangent, for example. So each tensor that the rule computes is given a *degree*, which says
whether it is constant, linear or nonlinear in the rule's inputs. Where the degrees cannot settle
the matter, the rule is also tested numerically.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias, final

from unified_api.core import Attrs, Layer, Op, Program, Tensor, Tensors, current
from unified_api.core.lowering import definition_of
from unified_api.errors import GradientError
from unified_api.gradients.cotangents import Cotangents, unmasked
from unified_api.gradients.engine.transposition import LinearMap
from unified_api.ops import reductions
from unified_api.ops.creation import full_like
from unified_api.ops.elementwise import abs, equal, isnan
from unified_api.ops.markers import require, stop_gradient, stop_gradient_op
from unified_api.ops.tensor.conversion import to_tensor
from unified_api.ops.tensor.dtype_info import finfo
from unified_api.tracing.nested.rewinding import rewinding_program

# The degrees. A sum has the greatest degree of its terms, and a product the sum of their degrees.
# So `_LINEAR` allows for an added constant.
_CONSTANT, _LINEAR, _NONLINEAR = range(3)

# Picks the ops whose results count as nonlinear whenever an input is not constant.
_Distrusts: TypeAlias = Callable[[Op], bool]

# The position of the one input in which each of these ops is linear.
_LINEAR_INPUT = {
    "divide": 0,
    "divide_no_nan": 0,
    "tanh_backward": 0,
    "solve": 1,
    "solve_triangular": 1,
    "lstsq": 1,
    "expm_derivative": 1,
}

# The numerical test scales a rule's inputs by this. It is large and negative, to expose clipping
# and `abs`, and it is a power of 2, to add no rounding error.
_TEST_SCALE = -64
_TEST_TOLERANCE = 1e-3  # relative, and loose because a rule may run an iterative solver


def checked_linear(rule: LinearMap, message: str) -> LinearMap:
    """Wrap a user's rule so that it raises `GradientError(message)` unless it is linear.

    The wrapper must be called on zeros, as `apply_transpose` does.
    """

    def checked(zeros: Sequence[Tensor]) -> Cotangents:
        with _DegreeTracker(zeros) as tracker:
            results = rule(zeros)
        for y in [unmasked(y) for y in results if y is not None]:
            if tracker.degrees.get(y) == _NONLINEAR:
                raise GradientError(message)
            y = stop_gradient_op(y)
            require(equal(y, 0) | isnan(y), GradientError, message)  # no constant may be added
        may_have_branched = tracker.unread and not current().tracing
        if tracker.ran_host_code or may_have_branched:
            require(_scales_in_proportion(rule, zeros), GradientError, message)
        return results

    return checked


def is_affine(program: Program, varying: Sequence[bool]) -> bool:
    """Return whether a program is certainly affine in the inputs that `varying` marks.

    `varying` may be shorter than the inputs, in which case the later inputs are constant.
    """
    degrees = [_LINEAR if varies else _CONSTANT for varies in varying]
    return _NONLINEAR not in _program_degrees(program, degrees, _is_users_code)


def looks_affine(program: Program, varying: Sequence[bool]) -> bool:
    """Like `is_affine`, but count users' opaque code as linear and `stop_gradient` as nonlinear."""
    degrees = [_LINEAR if varies else _CONSTANT for varies in varying]
    return _NONLINEAR not in _program_degrees(program, degrees, _cuts_gradient)


def _is_users_code(op: Op) -> bool:
    return bool(op.host) or op.name in ("custom_gradient", "custom_vjp")


def _cuts_gradient(op: Op) -> bool:
    return op is stop_gradient_op


def _scales_in_proportion(rule: LinearMap, likes: Sequence[Tensor]) -> Tensor:
    """Return whether scaling a rule's inputs scales its results alike, as tried at one point.

    The rule takes tensors with the specs of `likes`.
    """
    holds = to_tensor(True)
    at_one = rule([full_like(x, 1) for x in likes])
    at_scale = rule([full_like(x, _TEST_SCALE) for x in likes])
    for y, scaled in zip(at_one, at_scale):
        if y is not None and scaled is not None:
            expected, actual = stop_gradient((unmasked(y) * _TEST_SCALE, unmasked(scaled)))
            allowed = abs(expected) * _TEST_TOLERANCE + finfo(expected.dtype).smallest_normal
            holds &= ~reductions.any(abs(actual - expected) > allowed)
    return holds


@final
class _DegreeTracker(Layer):
    """Finds the degree of each tensor as a rule runs, and notes what it cannot see into.

    Attributes:
        degrees: The degree of each tensor that the rule has computed.
        ran_host_code: Whether opaque NumPy code has been given a tensor that is not constant.
        unread: The nonlinear tensors that no op has read. Python may have read such a tensor, as it
            does in `if norm > limit`, and branched on it.
    """

    def __init__(self, sources: Sequence[Tensor]) -> None:
        self.degrees = dict.fromkeys(sources, _LINEAR)
        self.ran_host_code = False
        self.unread: set[Tensor] = set()

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        outputs = self.parent.execute(op, inputs, attrs)
        input_degrees = [self.degrees.get(x, _CONSTANT) for x in inputs]
        output_degrees = _op_degrees(op, input_degrees, inputs, attrs, outputs, _cuts_gradient)
        self.degrees.update(zip(outputs, output_degrees))
        if op.host and outputs and _any_varies(input_degrees):
            self.ran_host_code = True
        self.unread.difference_update(inputs)
        self.unread.update([y for y in outputs if self.degrees[y] == _NONLINEAR])
        return outputs


def _any_varies(degrees: Sequence[int]) -> bool:
    return any(degree != _CONSTANT for degree in degrees)


def _op_degrees(
    op: Op, degrees: list[int], xs: Tensors, attrs: Attrs, ys: Tensors, distrusts: _Distrusts
) -> list[int]:
    """Return the degrees of an op's outputs `ys`, given the `degrees` of its inputs `xs`."""
    varying = [i for i, degree in enumerate(degrees) if degree != _CONSTANT]
    if not varying or not ys:
        return [_CONSTANT] * len(ys)
    if distrusts(op):
        return [_NONLINEAR] * len(ys)
    if op.name == "rewind":
        return _program_degrees(rewinding_program(**attrs), degrees, distrusts)
    if op.name == "fixed_point":
        # Its first inputs are the solution. The search for that is nonlinear, but the solution is
        # linear if the step is, so only the step's program is judged.
        degrees = [_LINEAR] * len(ys) + degrees[len(ys) :]
    programs = [x for x in attrs.values() if type(x) is Program]
    if programs:
        return _control_flow_degrees(programs, degrees, attrs.get("carries", 0), distrusts)
    if (op.transparent and op.multiple) or op.name == "undefined_curvature":
        return degrees[: len(ys)]  # the outputs are the first inputs
    if op.name == "chain_product":  # a plain product of its first two inputs, if they are finite
        return [min(degrees[0] + degrees[1], _NONLINEAR)]
    if _counts_as_linear(op, varying):
        degree = max(degrees)
    elif op.definition and all(x.spec.static for x in xs):
        definition = definition_of(op, [x.spec for x in xs], attrs)
        return _program_degrees(definition, degrees, distrusts)
    else:
        degree = _NONLINEAR
    # An integer or boolean result is not linear. But the boolean result of `solve` only says
    # whether the matrix is invertible, and does not depend on the right side.
    return [degree if y.spec.inexact or op.name == "solve" else _NONLINEAR for y in ys]


def _counts_as_linear(op: Op, varying: list[int]) -> bool:
    """Return whether an op is taken to be linear in the inputs at the positions `varying`."""
    if op.linear or op.transparent or op.name == "second_run":
        return True
    if op.host:  # callers either distrust host code or make their own allowance for it
        return True
    if op.bilinear and len(varying) == 1:
        return True
    return varying == [_LINEAR_INPUT.get(op.name)]


def _control_flow_degrees(
    programs: Sequence[Program], degrees: list[int], carries: int, distrusts: _Distrusts
) -> list[int]:
    """Return the degrees of the outputs of a call, a branch or a loop that holds these programs."""
    predicates = len(degrees) - len(programs[0].inputs)  # 1 for a `cond`, and otherwise 0
    while True:  # until the degrees of the carries stop growing
        by_program = [_program_degrees(x, degrees[predicates:], distrusts) for x in programs]
        output_degrees = [max(column) for column in zip(*by_program)]
        carry_degrees = list(map(max, degrees[:carries], output_degrees))
        if carry_degrees == degrees[:carries]:
            break
        degrees = carry_degrees + degrees[carries:]
    # The first carry of a `while_loop` is its condition.
    has_condition = carries > 0 and not programs[0].input_specs[0].inexact
    condition_varies = has_condition and degrees[0] != _CONSTANT
    if condition_varies or _any_varies(degrees[:predicates]):
        return [_NONLINEAR] * len(output_degrees)
    return carry_degrees + output_degrees[carries:]


def _program_degrees(
    program: Program, input_degrees: Sequence[int], distrusts: _Distrusts
) -> list[int]:
    """Return the degrees of a program's outputs. Inputs after the given ones are constant."""

    def stand_ins(values: Sequence[int]) -> Tensors:
        return tuple(Tensor(None, program.specs[value]) for value in values)

    def find() -> list[int]:
        degrees = dict(zip(program.inputs, input_degrees))
        for op, inputs, attrs, outputs, _ in program.nodes:
            before = [degrees.get(value, _CONSTANT) for value in inputs]
            after = _op_degrees(op, before, stand_ins(inputs), attrs, stand_ins(outputs), distrusts)
            degrees.update(zip(outputs, after))
        return [degrees.get(value, _CONSTANT) for value in program.outputs]

    return program.derive((distrusts, *input_degrees), find)
