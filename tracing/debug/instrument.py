"""`Instrument`, the base of the context layers that add ops of their own after every op.

`check_numerics` adds a check in this way, and `ua.testing` logs each result to find where two modes
differ. It works in eager code, in a trace, and in graphs that were traced earlier.
"""

from abc import abstractmethod
from collections.abc import Hashable
from typing import Self

from unified_api.core import Attrs, Layer, Op, Program, Tensor, Tensors
from unified_api.core.context import expand, run_under
from unified_api.core.program import map_programs
from unified_api.tracing.batching.mapped_loops import mapped_loop_op
from unified_api.tracing.builder import subprogram
from unified_api.tracing.nested.control_ops import cond_op, scan_op, while_op
from unified_api.tracing.nested.remat import remat_op
from unified_api.tracing.nested.rewinding import rewind_op

_CONTROL_FLOW = (cond_op, scan_op, while_op, remat_op, rewind_op)


class Instrument(Layer):
    """Calls `observe` after every op that computes something, inside branches and loops too.

    A program is rewritten to include the added ops, and is still compiled. So the observed values
    are those that the backend computes.
    """

    locates = True

    @abstractmethod
    def observe(self, name: str, op: Op, inputs: Tensors, outputs: Tensors) -> None:
        """React to an op that users know as `name`. Send any added ops to `self.parent`."""

    @abstractmethod
    def new_instance(self) -> Self:
        """Return a context layer that does the same, for use while a program is rewritten."""

    @property
    def key(self) -> Hashable:
        """The key under which rewritten programs are cached. Equal keys share those programs."""
        return type(self)

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        if op is mapped_loop_op:  # In lock step, the ops see whole batches, as they do eagerly.
            return run_under(self, expand, op, inputs, attrs)
        if op in _CONTROL_FLOW:
            return self.parent.execute(op, inputs, map_programs(self._rewritten, attrs))
        outputs = self.parent.execute(op, inputs, attrs)
        if not op.transparent:
            self.observe(_name_for_users(op, attrs), op, inputs, outputs)
        return outputs

    def call(self, program: Program, inputs: Tensors) -> Tensors:
        if self.tracing:
            return program.replay(inputs)
        return self.parent.call(self._rewritten(program), inputs)

    def _rewritten(self, program: Program) -> Program:
        """Return the program with the ops that `observe` adds."""

        def run(*inputs: Tensor) -> Tensors:
            with self.new_instance():
                return program.replay(inputs)

        return program.derive(self.key, lambda: subprogram(run, program.input_specs))


def _name_for_users(op: Op, attrs: Attrs) -> str:
    """Return the op's name, or that of the custom op or the deferred function that it runs."""
    custom_op_name = getattr(attrs.get("op"), "name", None)
    return str(custom_op_name or attrs.get("function", op.name))
