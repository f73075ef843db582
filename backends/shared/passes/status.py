"""Errors as values, for a compiler whose code cannot raise.

A status, the first failed node and a detail, is threaded through everything that can fail or has an
effect, and the caller raises once the program has run. Passing it to each call of host code also
keeps effects in order, and stops them after a failure.
"""

import itertools
from collections.abc import Callable
from typing import Any, final

import numpy as np

from unified_api.core import Array, Attrs, Op, Program, Tensor, Tensors, TensorSpec, dtypes
from unified_api.core.lowering import Rewriter
from unified_api.core.program import map_programs
from unified_api.core.source import Location, blame, origin
from unified_api.ops.creation import zeros
from unified_api.ops.elementwise import where
from unified_api.ops.markers import fail_op
from unified_api.ops.tensor.conversion import stack_op

# 0 or one more than the index of the node that failed, and a detail.
_STATUS = TensorSpec((2,), dtypes.int64)
_TICKET = TensorSpec((), dtypes.int64)


@final
class Failures:
    """Turns a program into one whose last output is its status, and a status back into an error.

    `is_inline(op, attrs)` says which ops with host code the compiler has code of its own for.
    """

    def __init__(self, program: Program, is_inline: Callable[[Op, Attrs], bool]) -> None:
        self.is_inline = is_inline
        self.sites: list[tuple[Op, Attrs, Location | None]] = []
        self.caught: dict[int, BaseException] = {}
        self.tickets = itertools.count(1)
        threader = _Threader(self)

        def run(*inputs: Tensor) -> Tensors:
            threader.status = zeros(_STATUS.dims, _STATUS.dtype)
            return (*program.replay(inputs), threader.status)

        self.program = threader.record(run, program.input_specs)

    def check(self, status: Array) -> None:
        """Wait for the program, and raise what its first failed node would have."""
        failed, detail = np.asarray(status).tolist()
        if failed:
            op, attrs, location = self.sites[failed - 1]
            error = op.error(detail, **attrs) if op.error else self.caught.pop(detail)
            blame(error, location)
            raise error


def _guarded(skip: Array, *arrays: Array, failures: Failures, site: int, specs: Any) -> list[Array]:
    """A node's host code, then 0, or the ticket to claim its exception with."""
    op, attrs, _ = failures.sites[site]
    ticket = 0
    assert op.host is not None
    try:
        if not skip:
            return [*op.host(*arrays, **attrs), np.asarray(0)]
    except BaseException as error:
        ticket = next(failures.tickets)
        failures.caught[ticket] = error
    return [*(np.zeros(spec.dims, spec.dtype) for spec in specs), np.asarray(ticket)]


def _guarded_op(name: str, effect: bool) -> Op:
    infer = lambda *_, specs, **__: (*specs, _TICKET)
    attrs = {"failures": Failures, "site": int, "specs": tuple[TensorSpec, ...]}
    return Op(name, infer, attrs=attrs, multiple=True, effect=effect, host=_guarded)


# Host code that never raises. The first input says whether to skip it.
_GUARDED = {False: _guarded_op("guarded", False), True: _guarded_op("guarded_effect", True)}


@final
class _Threader(Rewriter):
    status: Tensor

    def __init__(self, failures: Failures) -> None:
        super().__init__()
        self._failures = failures

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        if any(type(x) is Program and x.observable for x in attrs.values()):
            return self._control(op, inputs, attrs)
        if op is not fail_op and (not op.host or self._failures.is_inline(op, attrs)):
            return super().execute(op, inputs, attrs)
        site, outputs = len(self._failures.sites), list[Tensor]()
        self._failures.sites.append((op, attrs, origin.get()))
        if op is fail_op:  # which every check has been expanded to
            failed, detail = inputs
        else:
            specs = op.output_specs([x.spec for x in inputs], attrs)
            guard = {"failures": self._failures, "site": site, "specs": specs}
            skip = self.status[0] != 0
            *outputs, detail = super().execute(_GUARDED[op.effect], (skip, *inputs), guard)
            failed = detail != 0
        failure = stack_op(self.scalar(site + 1, dtypes.int64), detail)
        self.status = where((self.status[0] == 0) & failed, failure, self.status)
        return tuple(outputs)

    def _control(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        """The status becomes the first operand or carry, after any flag. A failure ends a loop."""
        loops = op.name == "while_loop"
        given = int(op.name != "scan")
        changed = {**map_programs(lambda body: self._nested(body, int(loops)), attrs)}
        if "carries" in attrs:
            changed["carries"] += 1
        flags = [inputs[0] & (self.status[0] == 0)] if loops else inputs[:given]
        outputs = list(super().execute(op, (*flags, self.status, *inputs[given:]), changed))
        self.status = outputs.pop(loops)
        return tuple(outputs)

    def _nested(self, body: Program, flags: int) -> Program:
        inner = _Threader(self._failures)

        def run(*inputs: Tensor) -> Tensors:
            inner.status = inputs[flags]
            outputs = body.replay(inputs[:flags] + inputs[flags + 1 :])
            going = [flag & (inner.status[0] == 0) for flag in outputs[:flags]]
            return (*going, inner.status, *outputs[flags:])

        return inner.record(run, (*body.input_specs[:flags], _STATUS, *body.input_specs[flags:]))
