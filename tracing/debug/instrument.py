"""Following each op with more ops: in eager code, in a trace and in graphs traced earlier."""

from abc import abstractmethod
from collections.abc import Hashable
from typing import Self

from unified_api.core import Attrs, Layer, Op, Program, Tensor, Tensors
from unified_api.core.program import map_programs
from unified_api.tracing.builder import subprogram
from unified_api.tracing.nested.control_ops import cond_op, scan_op, while_op
from unified_api.tracing.nested.remat import remat_op
from unified_api.tracing.nested.rewinding import rewind_op

_CONTROL_FLOW = (cond_op, scan_op, while_op, remat_op, rewind_op)


class Instrument(Layer):
    """Shows `observe` every op that computes something, inside branches and loop bodies too.

    A program is rewritten and still compiled, so what is observed is what the backend computes.
    """

    locates = True

    @abstractmethod
    def observe(self, name: str, op: Op, inputs: Tensors, outputs: Tensors) -> None:
        """Called after each op. Ops of its own go to `self.parent`."""

    @abstractmethod
    def new_instance(self) -> Self:
        """A new layer that does the same."""

    @property
    def key(self) -> Hashable:
        """Equal for layers that can share their rewritten programs."""
        return type(self)

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        if op in _CONTROL_FLOW:
            return self.parent.execute(op, inputs, map_programs(self._rewritten, attrs))
        outputs = self.parent.execute(op, inputs, attrs)
        if not op.transparent:
            self.observe(_name(op, attrs), op, inputs, outputs)
        return outputs

    def call(self, program: Program, inputs: Tensors) -> Tensors:
        if self.tracing:
            return program.replay(inputs)
        return self.parent.call(self._rewritten(program), inputs)

    def _rewritten(self, program: Program) -> Program:
        return program.derive(self.key, lambda: self._rewrite(program))

    def _rewrite(self, program: Program) -> Program:
        def run(*inputs: Tensor) -> Tensors:
            with self.new_instance():
                return program.replay(inputs)

        return subprogram(run, program.input_specs)


def _name(op: Op, attrs: Attrs) -> str:
    """What the user calls it: a custom op and a deferred function have names of their own."""
    return str(getattr(attrs.get("op"), "name", None) or attrs.get("function", op.name))
