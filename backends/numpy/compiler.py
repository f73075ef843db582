"""Compiling a program to straight-line Python that calls NumPy.

The source holds only names that are made here. Kernels, constants and attributes reach it as
objects, so no text of a user's, or from a file, is ever run as code.
"""

import itertools
import linecache
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from unified_api.backends.numpy import blocks, control
from unified_api.backends.numpy.buffers import Plan
from unified_api.backends.numpy.steps import Step, StepMaker, delay_broadcasts
from unified_api.core.backend import Kernel
from unified_api.core.program import Program
from unified_api.core.source import blame

_file_numbers = itertools.count()


def compile_program(program: Program) -> Kernel:
    """A function from input arrays to a list of output arrays."""
    program = delay_broadcasts(program)
    return _generate(program, blocks.schedule(program, _compile_block), ())


def _compile_block(program: Program) -> Kernel:
    """A function of the input arrays and then arrays to write the outputs into."""
    return _generate(program, list(map(StepMaker(program.specs), program.nodes)), program.outputs)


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
    last_use = {x: i for i, step in enumerate(steps) for x in (*step.outputs, *step.inputs)}
    dead: dict[int, list[int]] = {}
    for value, index in last_use.items():
        if specs[value].large and value not in kept:
            dead.setdefault(index, []).append(value)

    parameters = filter(None, ["buffers" if plan.buffers else "", names((*program.inputs, *given))])
    lines = [f"def program({', '.join(parameters)}):"]
    for index, (name, kernel, inputs, outputs, multiple, _, fills, _, _) in enumerate(plan.steps):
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


control.register(compile_program)
