"""Finding the line of the user's code that an op came from."""

import dis
import functools
import sys
import traceback
import warnings
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import NamedTuple

from unified_api.errors import Error


class Location(NamedTuple):
    """A line of user code. `backward_of` names the op on it whose gradient is being taken."""

    file: str
    line: int
    backward_of: str | None = None

    def __str__(self) -> str:
        line = f"{self.file}:{self.line}"
        return f"{line} (in the gradient of {self.backward_of})" if self.backward_of else line


# Set while ops run on behalf of an earlier line: in a replay or a backward pass.
origin: ContextVar[Location | None] = ContextVar("origin", default=None)


def user_line() -> Location:
    """The line to blame for the op that is running now."""
    location = origin.get()
    if location is not None:
        return location
    frame = user_frame()
    return Location(frame.f_code.co_filename, frame.f_lineno)


def user_frame() -> FrameType:
    """The innermost frame that is not ours."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("unified_api."):
        frame = frame.f_back
    return frame


def running_instructions(frame: FrameType) -> tuple[dis.Instruction, dis.Instruction]:
    """The instruction that a frame is running, and the next."""
    return _instructions_at(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=1024)
def _instructions_at(code: CodeType, offset: int) -> tuple[dis.Instruction, dis.Instruction]:
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    running = [x for x in instructions if x.offset <= offset][-1]
    return running, next((x for x in instructions if x.offset > offset), running)


def blame(error: BaseException, location: Location | None) -> None:
    """Add to an error from a graph the line that made the node. The innermost node wins."""
    if location is None or hasattr(error, "_location"):
        return
    error._location = location  # type: ignore[attr-defined]
    if isinstance(error, Error):
        error.args = (f"{error}\n  at {location}",)
    else:
        error.add_note(f"in the op made at {location}")


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the line of the user's code that is running."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    warnings.warn(message, category, stacklevel=frames.index(user_frame()) + 1)
