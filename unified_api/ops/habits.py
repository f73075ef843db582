"""Python and NumPy habits that would go wrong in silence, which only the caller's code reveals."""

import dis
import functools
import re
from types import CodeType, FrameType
from typing import Any

from unified_api.core.source import user_frame, warn
from unified_api.core.spec import UnknownShapeError
from unified_api.errors import TraceWarning


def check_key(key: Any) -> None:
    """Refuse a `None` that `x.shape` gave for an unknown size, as in `y[: x.shape[0]]`.

    It would mean the whole axis. A `None` that is meant is written where the key is.
    """
    parts = key if type(key) is tuple else (key,)
    ends = [(part.start, part.stop) if type(part) is slice else (part,) for part in parts]
    count = sum(x is None for each in ends for x in each)
    if not count:
        return
    frame = user_frame()
    written = _expression(frame.f_code, frame.f_lasti)
    count -= sum(map(_nones, written))
    if count <= 0 or (any(map(_nones, written)) and any(x.argrepr == "*" for x in written)):
        return
    message = (
        "index: the key has a None that may be a size which this trace does not know. "
        "For such a size write ua.shape(x)[i], not x.shape[i]."
    )
    sized, others = _sizes_in(frame)
    if sized and count > others:
        raise UnknownShapeError(message)
    if others and frame.f_back and _sizes_in(frame.f_back)[0]:  # it may have been passed one
        warn(message, TraceWarning)


def _sizes_in(frame: FrameType) -> tuple[bool, int]:
    """Whether the running expression may use an unknown size, and its other variables of `None`."""
    code = frame.f_code
    written = _expression(code, frame.f_lasti)
    loads = [x for x in written if re.match("LOAD_(FAST|DEREF)", x.opname)]
    loaded = [name for x in loads for name in _names(x)]
    empty = [name for name in loaded if frame.f_locals.get(name, 0) is None]
    sizes = [name for name in empty if name in _size_variables(code)]
    return bool(sizes) or any(map(_takes_a_size, written)), len(empty) - len(sizes)


@functools.lru_cache(maxsize=1024)
def _size_variables(code: CodeType) -> set[str]:
    """Those that are bound on a line that takes a size."""
    instructions = list(dis.get_instructions(code))
    lines = {_span(x)[0][0] for x in instructions if _takes_a_size(x)}
    stores = [x for x in instructions if x.opname.startswith("STORE") and _span(x)[0][0] in lines]
    return {name for x in stores for name in _names(x)}


def _takes_a_size(instruction: dis.Instruction) -> bool:
    return instruction.opname == "LOAD_ATTR" and instruction.argval in ("shape", "size")


def _names(instruction: dis.Instruction) -> tuple[str, ...]:
    return instruction.argval if type(instruction.argval) is tuple else (instruction.argval,)


def _nones(instruction: dis.Instruction) -> int:
    value = instruction.argval
    if (instruction.opname, value) == ("LOAD_GLOBAL", "slice"):  # which may leave out its start
        return 1
    if instruction.opname not in ("LOAD_CONST", "LOAD_COMMON_CONSTANT"):
        return int(instruction.opname.startswith("LOAD") and value == "newaxis")
    parts = value if type(value) is tuple else (value,)
    return sum((x.start, x.stop).count(None) if type(x) is slice else x is None for x in parts)


@functools.lru_cache(maxsize=1024)
def _from_here(code: CodeType, offset: int) -> list[dis.Instruction]:
    """The instruction that is running, and the next."""
    instructions = list(dis.get_instructions(code))
    index = max(i for i, x in enumerate(instructions) if x.offset <= offset)
    return instructions[index : index + 2]


@functools.lru_cache(maxsize=1024)
def _expression(code: CodeType, offset: int) -> list[dis.Instruction]:
    """The instructions of the expression that is running, as their places in the source show."""
    start, end = _span(_from_here(code, offset)[0])
    return [x for x in dis.get_instructions(code) if start <= _span(x)[0] and _span(x)[1] <= end]


def _span(instruction: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    first, last, left, right = (n or 0 for n in instruction.positions or (0, 0, 0, 0))
    return (first, left), (last, right)
