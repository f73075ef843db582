"""Generates a straight-line Python function from a program's kernel calls.

The function has one line for each call, such as `v3 = add_0(v1, c2, out=buffers[0])`, where `v3` is
value 3 of the program and `c2` is a constant. Kernels, constants and attributes reach the function
as objects, and never as text. So no string from a user or a file is ever run as code.
"""

import itertools
import linecache
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from unified_api.backends.shared.passes.liveness import KernelCall, last_uses
from unified_api.core import Array, Kernel, Program
from unified_api.core.source import blame

_file_numbers = itertools.count()


def generate_function(
    program: Program,
    calls: Sequence[KernelCall],
    constants: Mapping[int, Array],
    *,
    buffers: Mapping[int, int] = {},
    out_parameters: Sequence[int] = (),
    donors: Mapping[int, int] = {},
) -> Kernel:
    """Return a function from the program's input arrays to a list of its output arrays.

    Args:
        program: The program, whose inputs, outputs and specs are used.
        calls: The calls that compute it.
        constants: The array of each constant value, in the form that the kernels take.
        buffers: For values that are written into a list of existing arrays, the index into that
            list. If there are any, the function takes the list as its first argument.
        out_parameters: Values that are written into arrays that the caller passes after the inputs.
        donors: For values that overwrite an earlier value's array, that earlier value.
    """
    namespace: dict[str, Any] = {f"c{value}": array for value, array in constants.items()}
    kernel_names: dict[Kernel, str] = {}

    def names(values: Iterable[int]) -> str:
        return ", ".join([f"c{value}" if value in constants else f"v{value}" for value in values])

    # For each value that is written into an existing array, the expression for that array.
    destinations = {value: f"buffers[{index}]" for value, index in buffers.items()}
    destinations |= {value: f"v{value}" for value in out_parameters}
    destinations |= {value: f"v{donor}" for value, donor in donors.items()}
    held_elsewhere = {*program.inputs, *program.outputs, *constants, *buffers, *out_parameters}
    deletions = _large_values_by_last_use(program, calls, held_elsewhere)

    parameters = ["buffers"] if buffers else []
    parameters += [f"v{value}" for value in (*program.inputs, *out_parameters)]
    lines = [f"def program({', '.join(parameters)}):"]
    for index, call in enumerate(calls):
        if call.kernel not in kernel_names:
            prefix = call.name if call.name.isidentifier() else "op"
            kernel_names[call.kernel] = f"{prefix}_{len(kernel_names)}"
            namespace[kernel_names[call.kernel]] = call.kernel
        targets, arguments = names(call.outputs), names(call.inputs)
        if not destinations.keys().isdisjoint(call.outputs):
            if call.takes_out:
                out = ", ".join(destinations.get(y, "None") for y in call.outputs)
                arguments += f", out=[{out}]" if call.multiple else f", out={out}"
            else:  # only an out parameter can get here, and the result is copied into it
                targets += "[...]"
        if call.multiple:
            targets = f"[{targets}]"
        line = f"    {targets} = {kernel_names[call.kernel]}({arguments})"
        if index in deletions:
            line += f"; del {names(deletions[index])}"
        lines.append(line)
    lines.append(f"    return [{names(program.outputs)}]")
    return _define_function(lines, namespace, calls)


def _large_values_by_last_use(
    program: Program, calls: Sequence[KernelCall], excluded: Collection[int]
) -> dict[int, list[int]]:
    """Return, by the index of a call, the large values whose memory can be freed after it."""
    found: dict[int, list[int]] = {}
    for value, index in last_uses(calls).items():
        if program.specs[value].large and value not in excluded:
            found.setdefault(index, []).append(value)
    return found


def _define_function(
    lines: list[str], namespace: dict[str, Any], calls: Sequence[KernelCall]
) -> Kernel:
    """Return the function that the lines define.

    Tracebacks show its source, and an error also names the line of user code that made the op.
    """
    file = f"<unified_api program {next(_file_numbers)}>"
    source = "\n".join(lines) + "\n"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    exec(compile(source, file, "exec"), namespace)
    function = namespace.pop("program")
    weakref.finalize(function, linecache.cache.pop, file, None)
    # The `def` is on line 1, so the first call is on line 2.
    location_by_line = dict(enumerate([call.location for call in calls], start=2))

    def run(*arrays: Any) -> Any:
        try:
            return function(*arrays)
        except Exception as error:
            frame = error.__traceback__ and error.__traceback__.tb_next  # the generated frame
            blame(error, location_by_line.get(frame.tb_lineno) if frame else None)
            raise

    return run
