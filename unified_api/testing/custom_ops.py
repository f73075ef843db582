"""The custom ops that a model uses, since each kernel and rule of theirs needs a check."""

import importlib.util
import os
from collections.abc import Sequence
from typing import Any, final

from unified_api.core import Attrs, Layer, Op, Program, Tensors
from unified_api.tracing.function.modes import Mode


@final
class CustomOps(Layer):
    """Notes the custom ops that run under it, in branches and loop bodies too."""

    def __init__(self) -> None:
        self._ops: list[Any] = []
        self._custom_gradients: list[Any] = []

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        self._note(op, attrs)
        return self.parent.execute(op, inputs, attrs)

    def call(self, program: Program, inputs: Tensors) -> Tensors:
        self._note_all(program)
        return self.parent.call(program, inputs)

    def further_modes(self) -> Sequence[Mode]:
        """Those that are not tested by default, and for which one of the ops has a kernel."""
        is_selected = bool(os.environ.get("UNIFIED_API_MODES", "").strip())
        if is_selected or not any(op.torch for op in self._ops):
            return ()
        is_installed = importlib.util.find_spec("torch") is not None
        return (Mode("torch-eager"), Mode("torch-traced")) if is_installed else ()

    def has_forward_rule(self) -> bool:
        """Whether an op has a `jvp` of its own, and forward mode can get through the others."""
        can_run = not self._custom_gradients and all(op.jvp or op.backward for op in self._ops)
        return can_run and any(op.jvp for op in self._ops)

    def _note(self, op: Op, attrs: Attrs) -> None:
        if op.name == "custom_op":
            self._ops.append(attrs["op"])
        elif op.name == "custom_gradient":
            self._custom_gradients.append(attrs["backward"])
        for value in attrs.values():
            if type(value) is Program:
                self._note_all(value)

    def _note_all(self, program: Program) -> None:
        for node in program.nodes:
            self._note(node.op, node.attrs)
