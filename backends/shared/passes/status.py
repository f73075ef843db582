"""A pass that turns errors into a returned status, for a compiler whose code cannot raise.

The status is two integers. The first is 0, or the number of the first node that failed, counting
from 1. The second is a detail from which the error is made. The status is threaded through every
node that can fail or has an effect, and the caller raises once the program has run.

Host code, which is Python that the compiled program calls back, gets the status as an input too.
That keeps effects in order, and lets them be skipped after a failure. An exception from host code
is stored under a *ticket*, a unique integer that travels as the detail.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, final

import numpy as np

from unified_api.core import Array, Attrs, Op, Program, Tensor, Tensors, TensorSpec, dtypes
from unified_api.core.lowering import Rewriter
from unified_api.core.program import map_programs
from unified_api.core.source import Location, blame, origin
from unified_api.ops.creation import zeros
from unified_api.ops.elementwise import where
from unified_api.ops.markers import fail_op

_STATUS_SPEC = TensorSpec((2,), dtypes.int64)
_IS_SITE_NUMBER = np.array([True, False])  # for each entry of the status
_TICKET_SPEC = TensorSpec((), dtypes.int64)


class _FailureSite(NamedTuple):
    """A node that can fail: a check, or an op with host code."""

    op: Op
    attrs: Attrs
    location: Location | None


@final
class Failures:
    """Rewrites a program to return a status, and turns that status back into an error.

    Args:
        program: A lowered program.
        is_inline: Says, from an op and its attributes, whether the compiler has its own code for
            an op with host code. Such a node is left as it is.

    Attributes:
        program: The program with the status as an extra last output, which `check` takes.
        sites: The nodes that can fail, in the order of their numbers.
        caught: The exceptions of host code that are yet to be raised, by ticket.
    """

    def __init__(self, program: Program, is_inline: Callable[[Op, Attrs], bool]) -> None:
        self.is_inline = is_inline
        self.sites: list[_FailureSite] = []
        self.caught: dict[int, BaseException] = {}
        self.tickets = itertools.count(1)
        rewriter = _StatusRewriter(self)

        def run(*inputs: Tensor) -> Tensors:
            rewriter.status = zeros(_STATUS_SPEC.dims, _STATUS_SPEC.dtype)
            outputs = program.replay(inputs)
            return (*outputs, rewriter.status)

        self.program = rewriter.record(run, program.input_specs)

    def check(self, status: Array) -> None:
        """Wait for a status, and raise the error of the first node that failed, if any did."""
        site_number, detail = np.asarray(status).tolist()
        if site_number:
            op, attrs, location = self.sites[site_number - 1]
            error = op.error(detail, **attrs) if op.error else self.caught.pop(detail)
            blame(error, location)
            raise error


def _run_guarded(
    skip: Array, *arrays: Array, failures: Failures, site: int, specs: Any
) -> list[Array]:
    """Run the host code of `failures.sites[site]`, and return its outputs and then a ticket.

    The ticket is 0 unless the code raised. If it raised or was skipped, the outputs are zeros.
    """
    op, attrs, _ = failures.sites[site]
    assert op.host is not None
    ticket = 0
    try:
        if not skip:
            return [*op.host(*arrays, **attrs), np.asarray(0)]
    except BaseException as error:
        ticket = next(failures.tickets)
        failures.caught[ticket] = error
    return [*(np.zeros(spec.dims, spec.dtype) for spec in specs), np.asarray(ticket)]


def _declare_guarded_op(name: str, *, effect: bool) -> Op:
    """Declare an op that stands in for a node with host code, and never raises."""
    infer = lambda *_, specs, **__: (*specs, _TICKET_SPEC)
    attrs = {"failures": Failures, "site": int, "specs": tuple[TensorSpec, ...]}
    return Op(name, infer, attrs=attrs, multiple=True, effect=effect, host=_run_guarded)


_guarded_op = _declare_guarded_op("guarded", effect=False)
_guarded_effect_op = _declare_guarded_op("guarded_effect", effect=True)


def _is_ok(status: Tensor) -> Tensor:
    return status[0] == 0


@final
class _StatusRewriter(Rewriter):
    """Rewrites each node that can fail into ops that update `status`."""

    status: Tensor

    def __init__(self, failures: Failures) -> None:
        super().__init__()
        self._failures = failures

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        if any(type(x) is Program and x.observable for x in attrs.values()):
            return self._execute_control_flow(op, inputs, attrs)
        calls_host = op.host and not self._failures.is_inline(op, attrs)
        if op is not fail_op and not calls_host:  # lowering has expanded every check to `fail`
            return super().execute(op, inputs, attrs)

        site = len(self._failures.sites)
        self._failures.sites.append(_FailureSite(op, attrs, origin.get()))
        outputs: list[Tensor] = []
        if op is fail_op:
            failed, detail = inputs
        else:
            guarded_op = _guarded_effect_op if op.effect else _guarded_op
            specs = op.output_specs([x.spec for x in inputs], attrs)
            guarded_attrs = {"failures": self._failures, "site": site, "specs": specs}
            skip = self.status[0] != 0
            *outputs, detail = super().execute(guarded_op, (skip, *inputs), guarded_attrs)
            failed = detail != 0
        # A `where` fuses with the checks around it, whereas XLA runs each `stack` on its own.
        failure = where(self.constant(_IS_SITE_NUMBER), site + 1, detail)
        self.status = where(_is_ok(self.status) & failed, failure, self.status)
        return tuple(outputs)

    def _execute_control_flow(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        """Pass the status through a branch or a loop, as its first operand or carry.

        The predicate of a `cond` and the condition of a `while_loop` stay in front of the status.
        """
        is_while_loop = op.name == "while_loop"
        new_attrs = dict(map_programs(lambda body: self._rewrite_body(body, is_while_loop), attrs))
        if "carries" in attrs:
            new_attrs["carries"] += 1
        if op.name == "scan":
            self.status, *outputs = super().execute(op, (self.status, *inputs), new_attrs)
        elif is_while_loop:
            condition, *operands = inputs
            new_inputs = (condition & _is_ok(self.status), self.status, *operands)
            condition, self.status, *others = super().execute(op, new_inputs, new_attrs)
            outputs = [condition, *others]
        else:
            pred, *operands = inputs
            self.status, *outputs = super().execute(op, (pred, self.status, *operands), new_attrs)
        return tuple(outputs)

    def _rewrite_body(self, body: Program, is_while_loop: bool) -> Program:
        """Make a nested program take and return the status. A failure ends a `while_loop`."""
        inner = _StatusRewriter(self._failures)
        position = 1 if is_while_loop else 0  # of the status, which follows a loop's condition

        def run(*inputs: Tensor) -> Tensors:
            inner.status = inputs[position]
            outputs = body.replay(inputs[:position] + inputs[position + 1 :])
            conditions = [condition & _is_ok(inner.status) for condition in outputs[:position]]
            return (*conditions, inner.status, *outputs[position:])

        specs = body.input_specs
        return inner.record(run, (*specs[:position], _STATUS_SPEC, *specs[position:]))
