"""Compiling a program to straight-line Python that calls NumPy.

The source holds only names that are made here. Kernels, constants and attributes reach it as
objects, so no text of a user's, or from a file, is ever run as code.
"""

import functools
import itertools
import linecache
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from unified_api.backends.numpy import blocks
from unified_api.backends.numpy.buffers import Plan
from unified_api.backends.numpy.kernels import registry
from unified_api.core import Array, Attrs, Kernel, Node, Op, Program, TensorSpec, dtypes
from unified_api.core.backend import of_op
from unified_api.core.lowering import definition_of, lower
from unified_api.core.source import blame
from unified_api.tracing.passes.broadcasts import delay_broadcasts
from unified_api.tracing.passes.fusion import fuse
from unified_api.tracing.passes.liveness import Step, last_uses
from unified_api.tracing.passes.updates import UPDATES, in_place, merge_scatters

_VIEWS = frozenset({"broadcast_to", "permute_dims", "reshape", "slice", "unstack"})
_file_numbers = itertools.count()


def compile_program(program: Program) -> Kernel:
    """A function from input arrays to a list of output arrays."""
    return compile_step(program, 0)[0]


def compile_step(program: Program, carries: int) -> tuple[Kernel, list[int]]:
    """The same for a loop's body, and which of its carries it overwrites with their next values."""
    program = delay_broadcasts(merge_scatters(program) if carries else program)
    step = _step_maker(program.specs)
    parts = fuse(program, lambda node: blocks.rows_of(node, program.specs))
    steps = [step(x) if isinstance(x, Node) else blocks.blocked(x, _compile_block) for x in parts]
    overwritten = []
    for carry, (first, last) in enumerate(zip(program.inputs[:carries], program.outputs)):
        spec = program.specs[first]
        if (
            spec.large
            and spec.dtype not in dtypes.HALF
            and (found := in_place(steps, first, last, program.outputs))
        ):
            overwritten.append(carry)
            values = {first, *(steps[index].outputs[0] for index in found)}
            steps = [_on_carry(x) if values.intersection(x.inputs) else x for x in steps]
    return _generate(program, steps, ()), overwritten


def _on_carry(step: Step) -> Step:
    if step.name in UPDATES:
        return step._replace(kernel=functools.partial(step.kernel, copy=None), views=True)
    return step._replace(kernel=lambda *arrays: step.kernel(*arrays).copy())


def _compile_block(program: Program) -> Kernel:
    """A function of the input arrays and then arrays to write the outputs into."""
    return _generate(program, list(map(_step_maker(program.specs), program.nodes)), program.outputs)


def select(op: Op, specs: Sequence[TensorSpec], attrs: Attrs) -> Kernel:
    """The kernel for one signature of an op."""
    if (host := op.host) is not None:
        return lambda *arrays: host(*map(np.asarray, arrays), **attrs)
    kernel = registry.find(op, specs, attrs)
    if kernel is None:
        return of_op(op, compile_program(lower(definition_of(op, specs, attrs), registry.supports)))
    if op.error is not None:
        return _raising(kernel, functools.partial(op.error, **attrs))
    if not op.multiple and any(spec.dtype in dtypes.HALF for spec in specs):
        # Much of NumPy and SciPy has no half-precision loop, and answers in a wider dtype.
        dtype = op.output_specs(specs, attrs)[0].dtype
        return lambda *arrays: kernel(*arrays).astype(dtype, copy=False)
    return kernel


def _raising(check: Kernel, error: Callable[[int], Exception]) -> Kernel:
    def run(*arrays: Array) -> tuple[()]:
        failed, detail = check(*arrays)
        if failed:
            raise error(int(detail))
        return ()

    return run


def _step_maker(all_specs: Sequence[TensorSpec]) -> Callable[[Node], Step]:
    """Makes the steps of nodes, choosing a kernel once for each signature."""
    kernels: dict[Hashable, Kernel] = {}

    def step(node: Node) -> Step:
        op, inputs, attrs, outputs, location = node
        specs = [all_specs[value] for value in inputs]
        key = (op, *specs, *attrs.items())
        kernel = kernels.get(key) or kernels.setdefault(key, select(op, specs, attrs))
        is_ufunc = isinstance(kernel, np.ufunc) and kernel.signature is None
        fills, keeps = is_ufunc or hasattr(kernel, "fills"), node.observable and not op.error
        memory = fills, op.name in _VIEWS, keeps, is_ufunc
        return Step(op.name, kernel, inputs, outputs, op.multiple, location, *memory)

    return step


def _generate(program: Program, steps: Sequence[Step], given: Sequence[int]) -> Kernel:
    constants, specs = program.constants, program.specs
    namespace: dict[str, Any] = {f"c{value}": array for value, array in constants.items()}
    kernels: dict[Kernel, str] = {}
    plan = Plan(steps, specs, program.outputs)
    outs = {value: f"buffers[{index}]" for value, index in plan.buffers.items()}
    outs |= {value: f"v{value}" for value in given}

    def names(values: Iterable[int]) -> str:
        return ", ".join([f"c{value}" if value in constants else f"v{value}" for value in values])

    # Large arrays that are not planned are let go at their last use.
    kept = {*program.inputs, *program.outputs, *constants, *outs}
    dead: dict[int, list[int]] = {}
    for value, index in last_uses(steps).items():
        if specs[value].large and value not in kept:
            dead.setdefault(index, []).append(value)

    parameters = filter(None, ["buffers" if plan.buffers else "", names((*program.inputs, *given))])
    lines = [f"def program({', '.join(parameters)}):"]
    for index, (name, kernel, inputs, outputs, multiple, _, fills, *_) in enumerate(plan.steps):
        if kernel not in kernels:
            kernels[kernel] = f"{name if name.isidentifier() else 'op'}_{len(kernels)}"
            namespace[kernels[kernel]] = kernel
        targets, arguments = names(outputs), names(inputs)
        if not outs.keys().isdisjoint(outputs):
            out = ", ".join(outs.get(y, "None") for y in outputs)
            if fills:
                arguments += f", out=[{out}]" if multiple else f", out={out}"
            else:
                targets += "[...]"
        line = f"    {f'[{targets}]' if multiple else targets} = {kernels[kernel]}({arguments})"
        lines.append(f"{line}; del {names(dead[index])}" if index in dead else line)
    lines.append(f"    return [{names(program.outputs)}]")
    function = _define(lines, namespace, steps)
    return plan.bind(function) if plan.buffers else function


def _define(lines: list[str], namespace: dict[str, Any], steps: Sequence[Step]) -> Kernel:
    """Run the source. Tracebacks show it, and errors name the user's line for each of its lines."""
    file = f"<unified_api program {next(_file_numbers)}>"
    source = "\n".join(lines) + "\n"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    exec(compile(source, file, "exec"), namespace)
    function = namespace.pop("program")
    weakref.finalize(function, linecache.cache.pop, file, None)
    locations = dict(enumerate([step.location for step in steps], start=2))

    def run(*arrays: Any) -> Any:
        try:
            return function(*arrays)
        except Exception as error:
            frame = error.__traceback__ and error.__traceback__.tb_next
            blame(error, locations.get(frame.tb_lineno) if frame else None)
            raise

    return run
