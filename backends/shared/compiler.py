"""Compiling for a library that runs one op at a time. Control flow is Python's own."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence

from unified_api.backends.shared.passes.broadcasts import delay_broadcasts
from unified_api.backends.shared.passes.liveness import KernelCall
from unified_api.backends.shared.passes.updates import UPDATES, in_place, merge_scatters
from unified_api.core import Array, Attrs, Kernel, Node, Op, Program, TensorSpec, dtypes
from unified_api.core.backend import as_op_kernel
from unified_api.core.lowering import definition_of, lower

CONTROL = ("cond", "while_loop", "scan")  # which every compiler runs as Python
_VIEWS = frozenset({"broadcast_to", "permute_dims", "reshape", "slice", "unstack"})


class Compiler(ABC):
    """Makes a step of each node, and one function of the steps."""

    @abstractmethod
    def supports(self, op: Op) -> bool: ...

    @abstractmethod
    def find(self, op: Op, specs: Sequence[TensorSpec], attrs: Attrs) -> Kernel | None:
        """The library's kernel for an op that holds no program. A composite may have none.

        That of a check says whether it failed, and gives the integer for its error. That of one of
        the `UPDATES` overwrites its first input if it is passed `copy=None`.
        """

    @abstractmethod
    def empty(self, spec: TensorSpec) -> Array: ...

    @abstractmethod
    def copy(self, array: Array) -> Array: ...

    @abstractmethod
    def link(self, program: Program, steps: Sequence[KernelCall]) -> Kernel:
        """The function that runs the steps."""

    def is_ufunc(self, kernel: Kernel) -> bool:
        """Whether it is elementwise and takes `out`, which may be one of its inputs."""
        return False

    def select(self, op: Op, specs: Sequence[TensorSpec], attrs: Attrs) -> Kernel:
        """The kernel for one signature of an op."""
        if op.name in CONTROL:
            kernel: Kernel | None = getattr(self, f"_{op.name}")(**attrs)
        else:
            kernel = self.find(op, specs, attrs)
        if kernel is None:
            return as_op_kernel(
                op, self.compile(lower(definition_of(op, specs, attrs), self.supports))
            )
        return _raising(kernel, functools.partial(op.error, **attrs)) if op.error else kernel

    def compile(self, program: Program) -> Kernel:
        """A function from input arrays to a list of output arrays."""
        program = delay_broadcasts(program)
        return self.link(program, self.steps(program))

    def steps(self, program: Program) -> list[KernelCall]:
        return list(map(self.step_maker(program.specs), program.nodes))

    def step_maker(self, all_specs: Sequence[TensorSpec]) -> Callable[[Node], KernelCall]:
        """Makes the steps of nodes, choosing a kernel once for each signature."""
        kernels: dict[Hashable, Kernel] = {}

        def step(node: Node) -> KernelCall:
            op, inputs, attrs, outputs, location = node
            specs = [all_specs[value] for value in inputs]
            key = (op, *specs, *attrs.items())
            kernel = kernels.get(key) or kernels.setdefault(key, self.select(op, specs, attrs))
            is_ufunc = self.is_ufunc(kernel)
            fills, keeps = is_ufunc or hasattr(kernel, "fills"), node.observable and not op.error
            memory = fills, op.name in _VIEWS, keeps, is_ufunc
            return KernelCall(op.name, kernel, inputs, outputs, op.multiple, location, *memory)

        return step

    def _cond(self, if_true: Program, if_false: Program) -> Kernel:
        first, second = self.compile(if_true), self.compile(if_false)
        return lambda pred, *operands: (first if pred else second)(*operands)

    def _while_loop(self, body: Program, carries: int, max_steps: int | None) -> Kernel:
        step, own = self._body(body, carries)

        def run(*inputs: Array) -> Sequence[Array]:
            carry, fixed = own(*inputs[:carries]), inputs[carries:]
            for _ in itertools.count() if max_steps is None else range(max_steps):
                if not carry[0]:
                    break
                carry = step(*carry, *fixed)
            return carry  # type: ignore[no-any-return]

        return run

    def _scan(
        self, body: Program, carries: int, scanned: int, length: int, reverse: bool
    ) -> Kernel:
        (step, own), end = self._body(body, carries), carries + scanned
        stacks = [y.with_shape((length, *y.dims)) for y in body.output_specs[carries:]]

        def run(*inputs: Array) -> Sequence[Array]:
            carry, xs, fixed = own(*inputs[:carries]), inputs[carries:end], inputs[end:]
            ys = list(map(self.empty, stacks))
            for i in range(length)[:: -1 if reverse else 1]:
                outputs = step(*carry, *[x[i] for x in xs], *fixed)
                carry = outputs[:carries]
                for y, row in zip(ys, outputs[carries:]):
                    y[i] = row
            return (*carry, *ys)

        return run

    def _body(self, body: Program, carries: int) -> tuple[Kernel, Kernel]:
        """A loop's step, and what copies the carries that it overwrites with their next values."""
        body = delay_broadcasts(merge_scatters(body) if carries else body)
        steps, overwritten = self.steps(body), set()
        for index, (first, last) in enumerate(zip(body.inputs[:carries], body.outputs)):
            spec = body.specs[first]
            is_worth_it = spec.large and spec.dtype not in dtypes.HALF
            if is_worth_it and (found := in_place(steps, first, last, body.outputs)):
                overwritten.add(index)
                values = {first, *(steps[i].outputs[0] for i in found)}
                steps = [self._on_carry(x) if values.intersection(x.inputs) else x for x in steps]

        def own(*carry: Array) -> list[Array]:
            return [self.copy(x) if i in overwritten else x for i, x in enumerate(carry)]

        return self.link(body, steps), own

    def _on_carry(self, step: KernelCall) -> KernelCall:
        if step.name in UPDATES:
            return step._replace(kernel=functools.partial(step.kernel, copy=None), views=True)
        return step._replace(kernel=lambda *arrays: self.copy(step.kernel(*arrays)))


def _raising(check: Kernel, error: Callable[[int], Exception]) -> Kernel:
    def run(*arrays: Array) -> tuple[()]:
        failed, detail = check(*arrays)
        if failed:
            raise error(int(detail))
        return ()

    return run
