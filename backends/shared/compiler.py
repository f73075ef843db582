"""The compiler for libraries that run one op at a time, namely NumPy and PyTorch.

Each node of a program becomes a `KernelCall`, and the calls are then linked into one Python
function. Branches and loops become Python's own, around their compiled bodies. A subclass supplies
the library's kernels, and decides how to reuse memory.
"""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence

from unified_api.backends.shared.passes.in_place import (
    DONATED,
    InPlacePlan,
    plan_in_place,
    plan_loop,
)
from unified_api.backends.shared.passes.liveness import KernelCall
from unified_api.backends.shared.passes.strided import StridedKey, strided_key
from unified_api.core import Array, Attrs, Kernel, Node, Op, Program, TensorSpec, dtypes
from unified_api.core.backend import as_op_kernel
from unified_api.core.lowering import definition_of, lower
from unified_api.ops.indexing.declarations import UPDATE_OPS

CONTROL_FLOW_OPS = ("cond", "while_loop", "scan")
_VIEW_OPS = frozenset({"broadcast_to", "permute_dims", "reshape", "slice", "unstack"})
# In these dtypes, every library's own slicing and `+=` do just what the scatter kernels do.
_STRIDED_DTYPES = frozenset(
    {dtypes.bool, dtypes.int32, dtypes.int64, dtypes.float32, dtypes.float64}
)
_NOTHING: frozenset[int] = frozenset()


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
        return self._link_plan(plan_in_place(program))

    def _link_plan(self, plan: InPlacePlan) -> Kernel:
        """Return the function that runs a program, and reuses memory as its plan says."""
        calls = [
            call if plan.copied.isdisjoint(call.outputs) else self._copying(call, plan.copied)
            for call in self.kernel_calls(plan.program)
        ]
        return self.link(plan.program, calls)

    def _copying(self, call: KernelCall, copied: frozenset[int]) -> KernelCall:
        """Return the call with a kernel that copies those of its outputs that are in `copied`."""
        if call.takes_out:  # it never returns a view
            return call
        kernel, copy = call.kernel, self.copy
        flags = [y in copied for y in call.outputs]

        def run_multiple(*arrays: Array) -> list[Array]:
            return [copy(y) if is_copied else y for y, is_copied in zip(kernel(*arrays), flags)]

        run = run_multiple if call.multiple else lambda *arrays: copy(kernel(*arrays))
        return call._replace(kernel=run)

    def kernel_calls(self, program: Program) -> list[KernelCall]:
        """Return the calls that run a program, in order. By default there is one call per node."""
        return list(map(self.call_maker(program), program.nodes))

    def call_maker(self, program: Program) -> Callable[[Node], KernelCall]:
        """Return a function that makes a node's call. Nodes that are alike share one kernel."""
        kernels: dict[Hashable, Kernel] = {}

        def make_call(node: Node) -> KernelCall:
            op, inputs, attrs, outputs, location = node
            specs = [program.specs[value] for value in inputs]
            overwrites = op in UPDATE_OPS and DONATED in attrs
            if overwrites:
                attrs = {name: x for name, x in attrs.items() if name != DONATED}
            strided = strided_key(program, node)
            if strided and specs[0].dtype in _STRIDED_DTYPES:
                kernel = self._strided_kernel(op, strided, program.specs[outputs[0]])
            else:
                key = (op, *specs, *attrs.items())
                if key not in kernels:
                    kernels[key] = self.select_kernel(op, specs, attrs)
                kernel = kernels[key]
            if overwrites:
                kernel = functools.partial(kernel, copy=None)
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
                returns_views=overwrites or op.name in _VIEW_OPS,
                may_keep_inputs=node.observable and not op.error,
            )

        return make_call

    def _strided_kernel(self, op: Op, key: StridedKey, output: TensorSpec) -> Kernel:
        """Return the kernel of a gather or a scatter that is plain slicing."""
        filled, part_shape, shape = key.filled, key.part_shape, output.dims

        def read(x: Array, *indices: Array) -> Array:
            return x[filled(indices)].reshape(shape)

        def write(x: Array, part: Array, *indices: Array, copy: bool | None = True) -> Array:
            result = self.copy(x) if copy else x
            if op.name == "scatter_add":
                result[filled(indices)] += part.reshape(part_shape)
            else:
                result[filled(indices)] = part.reshape(part_shape)
            return result

        return write if op in UPDATE_OPS else read

    def _compile_cond(
        self, if_true: Program, if_false: Program, donated: frozenset[int] = _NOTHING
    ) -> Kernel:
        """Compile a branch, which may overwrite its inputs at the `donated` positions."""
        owned = frozenset(i - 1 for i in donated)  # the branches do not take the predicate
        run_true, run_false = (
            self._link_plan(plan_in_place(x, owned)) for x in (if_true, if_false)
        )
        return lambda pred, *operands: run_true(*operands) if pred else run_false(*operands)

    def _compile_while_loop(
        self, body: Program, carries: int, max_steps: int | None, donated: frozenset[int] = _NOTHING
    ) -> Kernel:
        """Compile a loop whose inputs are `carries` carries, and then values that never change."""
        step, initial_carry = self._compile_loop_body(body, carries, donated)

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
        self,
        body: Program,
        carries: int,
        scanned: int,
        length: int,
        reverse: bool,
        donated: frozenset[int] = _NOTHING,
    ) -> Kernel:
        """Compile a scan, which returns the final carries followed by the stacked outputs.

        Its inputs are `carries` carries, `scanned` arrays to go through row by row, and then values
        that never change.
        """
        step, initial_carry = self._compile_loop_body(body, carries, donated)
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

    def _compile_loop_body(
        self, body: Program, carries: int, donated: frozenset[int]
    ) -> tuple[Kernel, Kernel]:
        """Return a loop's step, and a function that prepares the carries for the first step.

        The step updates large carries in place where it can. The second function copies those
        carries, except at the `donated` positions, since their first values belong to the caller.
        """
        plan = plan_loop(body, carries)
        copied = plan.overwritten - donated

        def initial_carry(*carry: Array) -> list[Array]:
            return [self.copy(x) if i in copied else x for i, x in enumerate(carry)]

        return self._link_plan(plan), initial_carry


def _raising_on_failure(check: Kernel, make_error: Callable[[int], Exception]) -> Kernel:
    """Turn a check's kernel, which returns a flag and an integer, into a kernel that raises."""

    def run(*arrays: Array) -> tuple[()]:
        failed, detail = check(*arrays)
        if failed:
            raise make_error(int(detail))
        return ()

    return run
