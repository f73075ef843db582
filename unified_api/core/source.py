"""Finding the line of the user's code that an op came from, for errors and warnings."""

import dis
import functools
import sys
import time
import traceback
import warnings
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import NamedTuple

from unified_api.errors import Error

# About when this process began to read the library's own source files.
IMPORT_TIME_NS = time.time_ns()


class Location(NamedTuple):
    """A line of the user's code. In a backward pass, `backward_of` names the op on that line."""

    file: str
    line: int
    backward_of: str | None = None

    def __str__(self) -> str:
        line = f"{self.file}:{self.line}"
        return f"{line} (in the gradient of {self.backward_of})" if self.backward_of else line


# While a graph is replayed or a backward pass runs: the line that the ops first came from.
origin: ContextVar[Location | None] = ContextVar("origin", default=None)


def user_line() -> Location:
    """Return the line of the user's code that the running op came from."""
    location = origin.get()
    if location is not None:
        return location
    frame = user_frame()
    return Location(frame.f_code.co_filename, frame.f_lineno)


def user_frame() -> FrameType:
    """Return the innermost frame of the stack whose code is not in this library."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("unified_api."):
        frame = frame.f_back
    return frame


def running_instructions(frame: FrameType) -> tuple[dis.Instruction, dis.Instruction]:
    """Return the bytecode instruction that a frame is running, and the instruction after it."""
    return _instructions_at(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=1024)
def _instructions_at(code: CodeType, offset: int) -> tuple[dis.Instruction, dis.Instruction]:
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    running = [x for x in instructions if x.offset <= offset][-1]
    return running, next((x for x in instructions if x.offset > offset), running)


def blame(error: BaseException, location: Location | None) -> None:
    """Add to an error the line of the user's code that its op came from, unless it has a line."""
    if location is None or hasattr(error, "_location"):
        return
    error._location = location  # type: ignore[attr-defined]
    if isinstance(error, Error):
        error.args = (f"{error}\n  at {location}",)
    else:
        error.add_note(f"in the op made at {location}")


def warn(message: str, category: type[Warning]) -> None:
    """Give a warning that points at the running line of the user's code."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    warnings.warn(message, category, stacklevel=frames.index(user_frame()) + 1)
