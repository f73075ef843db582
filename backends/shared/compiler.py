"""The compiler for libraries that run one op at a time, namely NumPy and PyTorch.

Each node of a program becomes a `KernelCall`, and the calls are then linked into one Python
function. Branches and loops become Python's own, around their compiled bodies. A subclass supplies
the library's kernels, and decides how to reuse memory.
"""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence

from unified_api.backends.shared.passes.broadcasts import delay_broadcasts
from unified_api.backends.shared.passes.in_place import UPDATE_OPS, find_in_place_updates
from unified_api.backends.shared.passes.liveness import KernelCall
from unified_api.backends.shared.passes.updates import merge_scatters
from unified_api.core import Array, Attrs, Kernel, Node, Op, Program, TensorSpec, dtypes
from unified_api.core.backend import as_op_kernel
from unified_api.core.lowering import definition_of, lower

CONTROL_FLOW_OPS = ("cond", "while_loop", "scan")
_VIEW_OPS = frozenset({"broadcast_to", "permute_dims", "reshape", "slice", "unstack"})


class PythonCompiler(ABC):
    """Compiles a lowered program to a Python function that calls one kernel after another."""

    @abstractmethod
    def supports(self, op: Op) -> bool:
        """Return whether an op may have a kernel here, so that lowering should not expand it."""

    @abstractmethod
    def library_kernel(self, op: Op, specs: Sequence[TensorSpec], attrs: Attrs) -> Kernel | None:
        """Return the kernel of an op that is not control flow, or `None` to run its definition.

        The kernel of a check does not raise. It returns whether the check failed, and the integer
        to pass to `op.error`. The kernel of one of the `UPDATE_OPS` takes a keyword, `copy`, and
        overwrites its first input if that is `None`.
        """

    @abstractmethod
    def empty(self, spec: TensorSpec) -> Array:
        """Return a new array whose elements are not initialized."""

    @abstractmethod
    def copy(self, array: Array) -> Array:
        """Return a contiguous copy of an array."""

    @abstractmethod
    def link(self, program: Program, calls: Sequence[KernelCall]) -> Kernel:
        """Return the function that makes the calls, from the program's inputs to its outputs."""

    @abstractmethod
    def is_ufunc(self, kernel: Kernel) -> bool:
        """Return whether a kernel is elementwise and takes `out`, which may be an input too."""

    def select_kernel(self, op: Op, specs: Sequence[TensorSpec], attrs: Attrs) -> Kernel:
        """Return the kernel for any op with these input specs, as `Backend.kernel` does."""
        if op.name == "cond":
            return self._compile_cond(**attrs)
        if op.name == "while_loop":
            return self._compile_while_loop(**attrs)
        if op.name == "scan":
            return self._compile_scan(**attrs)
        kernel = self.library_kernel(op, specs, attrs)
        if kernel is None:
            definition = lower(definition_of(op, specs, attrs), self.supports)
            return as_op_kernel(op, self.compile(definition))
        if op.error:
            return _raising_on_failure(kernel, functools.partial(op.error, **attrs))
        return kernel

    def compile(self, program: Program) -> Kernel:
        """Return a function from the program's input arrays to a list of its output arrays."""
        program = delay_broadcasts(program)
        return self.link(program, self.kernel_calls(program))

    def kernel_calls(self, program: Program) -> list[KernelCall]:
        """Return the calls that run a program, in order. By default there is one call per node."""
        return list(map(self.call_maker(program.specs), program.nodes))

    def call_maker(self, all_specs: Sequence[TensorSpec]) -> Callable[[Node], KernelCall]:
        """Return a function that makes a node's call. Nodes that are alike share one kernel."""
        kernels: dict[Hashable, Kernel] = {}

        def make_call(node: Node) -> KernelCall:
            op, inputs, attrs, outputs, location = node
            specs = [all_specs[value] for value in inputs]
            key = (op, *specs, *attrs.items())
            kernel = kernels.get(key)
            if kernel is None:
                kernel = kernels[key] = self.select_kernel(op, specs, attrs)
            is_ufunc = self.is_ufunc(kernel)
            return KernelCall(
                name=op.name,
                kernel=kernel,
                inputs=inputs,
                outputs=outputs,
                multiple=op.multiple,
                location=location,
                takes_out=is_ufunc or hasattr(kernel, "takes_out"),
                is_ufunc=is_ufunc,
                returns_views=op.name in _VIEW_OPS,
                may_keep_inputs=node.observable and not op.error,
            )

        return make_call

    def _compile_cond(self, if_true: Program, if_false: Program) -> Kernel:
        run_true, run_false = self.compile(if_true), self.compile(if_false)
        return lambda pred, *operands: run_true(*operands) if pred else run_false(*operands)

    def _compile_while_loop(self, body: Program, carries: int, max_steps: int | None) -> Kernel:
        """Compile a loop whose inputs are `carries` carries, and then values that never change."""
        step, initial_carry = self._compile_loop_body(body, carries)

        def run(*inputs: Array) -> Sequence[Array]:
            carry: Sequence[Array] = initial_carry(*inputs[:carries])
            invariants = inputs[carries:]
            for _ in itertools.count() if max_steps is None else range(max_steps):
                if not carry[0]:  # the first carry is the loop's condition
                    break
                carry = step(*carry, *invariants)
            return carry

        return run

    def _compile_scan(
        self, body: Program, carries: int, scanned: int, length: int, reverse: bool
    ) -> Kernel:
        """Compile a scan, which returns the final carries followed by the stacked outputs.

        Its inputs are `carries` carries, `scanned` arrays to go through row by row, and then values
        that never change.
        """
        step, initial_carry = self._compile_loop_body(body, carries)
        stacked_specs = [y.with_shape((length, *y.dims)) for y in body.output_specs[carries:]]
        order = range(length)[::-1] if reverse else range(length)

        def run(*inputs: Array) -> Sequence[Array]:
            carry = initial_carry(*inputs[:carries])
            xs = inputs[carries : carries + scanned]
            invariants = inputs[carries + scanned :]
            ys = list(map(self.empty, stacked_specs))
            for i in order:
                outputs = step(*carry, *[x[i] for x in xs], *invariants)
                carry = outputs[:carries]
                for y, row in zip(ys, outputs[carries:]):
                    y[i] = row
            return (*carry, *ys)

        return run

    def _compile_loop_body(self, body: Program, carries: int) -> tuple[Kernel, Kernel]:
        """Return a loop's step, and a function that prepares the carries for the first step.

        The step updates large carries in place where it can. The second function copies those
        carries, since their first values belong to the caller.
        """
        if carries:
            body = merge_scatters(body)
        body = delay_broadcasts(body)
        calls = self.kernel_calls(body)
        overwritten = set()
        for index, (old, new) in enumerate(zip(body.inputs[:carries], body.outputs)):
            spec = body.specs[old]
            # A small array is cheap to copy, and a half-precision scatter works on a wider copy.
            if not spec.large or spec.dtype in dtypes.HALF:
                continue
            updates = find_in_place_updates(calls, old, new, body.outputs)
            if updates:
                overwritten.add(index)
                versions = {old, *(update.outputs[0] for update in updates)}
                calls = [
                    call if versions.isdisjoint(call.inputs) else self._on_mutable_carry(call)
                    for call in calls
                ]

        def initial_carry(*carry: Array) -> list[Array]:
            return [self.copy(x) if i in overwritten else x for i, x in enumerate(carry)]

        return self.link(body, calls), initial_carry

    def _on_mutable_carry(self, call: KernelCall) -> KernelCall:
        """Make an update of the carry work in place, and make a read of it return a copy."""
        if call.name in UPDATE_OPS:
            overwrite = functools.partial(call.kernel, copy=None)
            return call._replace(kernel=overwrite, returns_views=True)
        return call._replace(kernel=lambda *arrays: self.copy(call.kernel(*arrays)))


def _raising_on_failure(check: Kernel, make_error: Callable[[int], Exception]) -> Kernel:
    """Turn a check's kernel, which returns a flag and an integer, into a kernel that raises."""

    def run(*arrays: Array) -> tuple[()]:
        failed, detail = check(*arrays)
        if failed:
            raise make_error(int(detail))
        return ()

    return run
