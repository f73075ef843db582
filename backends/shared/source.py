"""Steps as straight-line Python.

The source holds only names that are made here. Kernels, constants and attributes reach it as
objects, so no text of a user's, or from a file, is ever run as code.
"""

import itertools
import linecache
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from unified_api.backends.shared.passes.liveness import KernelCall, last_uses
from unified_api.core import Array, Kernel, Program
from unified_api.core.source import blame

_file_numbers = itertools.count()


def generate(
    program: Program,
    steps: Sequence[KernelCall],
    constants: Mapping[int, Array],
    *,
    buffers: Mapping[int, int] = {},
    given: Sequence[int] = (),
    donors: Mapping[int, int] = {},
) -> Kernel:
    """A function from the program's inputs to a list of its outputs.

    Some values are written into arrays that exist. `buffers` has an index for each into a list,
    which is then the first argument. The arrays for those that are `given` are the last arguments.
    `donors` has, for others, an earlier value to overwrite.
    """
    namespace: dict[str, Any] = {f"c{value}": array for value, array in constants.items()}
    kernels: dict[Kernel, str] = {}
    outs = {value: f"buffers[{index}]" for value, index in buffers.items()}
    outs |= {value: f"v{value}" for value in given}

    def names(values: Iterable[int]) -> str:
        return ", ".join([f"c{value}" if value in constants else f"v{value}" for value in values])

    # Large arrays that are not planned are let go at their last use.
    kept = {*program.inputs, *program.outputs, *constants, *outs}
    dead: dict[int, list[int]] = {}
    for value, index in last_uses(steps).items():
        if program.specs[value].large and value not in kept:
            dead.setdefault(index, []).append(value)
    outs |= {value: f"v{donor}" for value, donor in donors.items()}

    parameters = filter(None, ["buffers" if buffers else "", names((*program.inputs, *given))])
    lines = [f"def program({', '.join(parameters)}):"]
    for index, (name, kernel, inputs, outputs, multiple, _, fills, *_) in enumerate(steps):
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
    return _define(lines, namespace, steps)


def _define(lines: list[str], namespace: dict[str, Any], steps: Sequence[KernelCall]) -> Kernel:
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
