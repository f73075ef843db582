"""Finds the custom ops that a model uses, so that each of their kernels and rules gets checked.

A custom op's `torch=` kernel runs only in PyTorch's modes, and its `jvp` rule only in forward mode.
Neither is tested by default. So `check_parity` and `check_op` add PyTorch's modes if an op has such
a kernel, and `check_op` adds forward mode if an op has such a rule.
"""

import importlib.util
import os
from collections.abc import Sequence
from typing import Any, final

from unified_api.core import Attrs, Layer, Op, Program, Tensors
from unified_api.tracing.function.modes import Mode


@final
class CustomOpCollector(Layer):
    """Collects the custom ops that run inside its `with` block, even in branches and loops.

    It is a context layer: it sees each op, and passes the op on unchanged to its parent context.
    """

    def __init__(self) -> None:
        self._custom_ops: list[Any] = []
        self._custom_gradients: list[Any] = []

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        self._collect(op, attrs)
        return self.parent.execute(op, inputs, attrs)

    def call(self, program: Program, inputs: Tensors) -> Tensors:
        self._collect_from_program(program)
        return self.parent.call(program, inputs)

    def extra_modes(self) -> Sequence[Mode]:
        """Return PyTorch's modes if a custom op has a `torch=` kernel and PyTorch is installed.

        No mode is added if the user has selected the modes to test.
        """
        has_selected_modes = bool(os.environ.get("UNIFIED_API_MODES", "").strip())
        if has_selected_modes or not any(op.torch for op in self._custom_ops):
            return ()
        if importlib.util.find_spec("torch") is None:
            return ()
        return Mode("torch-eager"), Mode("torch-traced")

    def needs_forward_check(self) -> bool:
        """Return whether a custom op has a `jvp`, and forward mode can run through the model."""
        if self._custom_gradients:
            return False
        can_run_forward = all(op.jvp or op.backward for op in self._custom_ops)
        return can_run_forward and any(op.jvp for op in self._custom_ops)

    def _collect(self, op: Op, attrs: Attrs) -> None:
        """Record the op if it is a custom op or gradient, and search its branches or loop body."""
        if op.name == "custom_op":
            self._custom_ops.append(attrs["op"])
        elif op.name == "custom_gradient":
            self._custom_gradients.append(attrs["backward"])
        for value in attrs.values():
            if type(value) is Program:
                self._collect_from_program(value)

    def _collect_from_program(self, program: Program) -> None:
        for node in program.nodes:
            self._collect(node.op, node.attrs)
