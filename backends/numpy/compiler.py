"""Compiling a program to straight-line Python that calls NumPy.

The source holds only names that are made here. Kernels, constants and attributes reach it as
objects, so no text of a user's, or from a file, is ever run as code.
"""

import itertools
import linecache
import weakref
from collections.abc import Hashable
from typing import Any

from unified_api.backend import Kernel
from unified_api.backends.numpy import control
from unified_api.backends.numpy.kernels import select
from unified_api.source import Location, blame
from unified_api.tracing.program import Program

_file_numbers = itertools.count()


def compile_program(program: Program) -> Kernel:
    """A function from input arrays to a tuple of output arrays."""
    namespace: dict[str, Any] = {f"c{value}": array for value, array in program.constants.items()}
    kernels: dict[Hashable, str] = {}

    def names(values: Any) -> str:
        return ", ".join([f"c{v}" if v in program.constants else f"v{v}" for v in values])

    last_use = {v: i for i, node in enumerate(program.nodes) for v in (*node.outputs, *node.inputs)}
    kept = {*program.outputs, *program.constants, *program.inputs}
    lines = [f"def program({names(program.inputs)}):"]
    for index, (op, inputs, attrs, outputs, _) in enumerate(program.nodes):
        specs = [program.specs[value] for value in inputs]
        key = (op, *specs, *attrs.values())
        if key not in kernels:
            kernels[key] = f"{op.name if op.name.isidentifier() else 'op'}_{len(kernels)}"
            namespace[kernels[key]] = select(op, specs, attrs)
        targets = f"[{names(outputs)}]" if op.multiple else names(outputs)
        line = f"    {targets} = {kernels[key]}({names(inputs)})"
        dead = [v for v in {*inputs, *outputs} if last_use[v] == index and v not in kept]
        dead = [v for v in dead if program.specs[v].large]
        lines.append(f"{line}; del {names(dead)}" if dead else line)
    lines.append(f"    return [{names(program.outputs)}]")
    return _define(lines, namespace, [node.location for node in program.nodes])


def _define(
    lines: list[str], namespace: dict[str, Any], locations: list[Location | None]
) -> Kernel:
    """Run the source. Tracebacks show it, and errors name the user's line for each of its lines."""
    file = f"<unified_api program {next(_file_numbers)}>"
    source = "\n".join(lines) + "\n"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    exec(compile(source, file, "exec"), namespace)
    function = namespace.pop("program")
    weakref.finalize(function, linecache.cache.pop, file, None)

    def run(*arrays: Any) -> Any:
        try:
            return function(*arrays)
        except Exception as error:
            frame = error.__traceback__ and error.__traceback__.tb_next
            if frame and 0 <= frame.tb_lineno - 2 < len(locations):
                blame(error, locations[frame.tb_lineno - 2])
            raise

    return run


control.register(compile_program)
