"""Recognizing `np.random.RandomState(seed)`, which asks for entropy and then throws it away."""

import dis
import inspect
import numbers
import types

_IDLE = ("PRECALL", "PUSH_NULL", "KW_NAMES", "EXTENDED_ARG")


def is_seeding(frame: types.FrameType) -> bool:
    """Whether the frame is calling `RandomState` with an integer, given as a constant or a name."""
    instructions = dis.get_instructions(frame.f_code)
    run = [x for x in instructions if x.offset <= frame.f_lasti and x.opname not in _IDLE]
    call = run.pop()
    if call.opname != "CALL" or call.arg != 1:
        return False
    attributes: list[str] = []
    while run[-1].opname == "LOAD_ATTR":
        attributes.insert(0, run.pop().argval)
    callee, root = run[-2:]
    if not (callee.opname.startswith("LOAD_") and callee.argval == "RandomState"):
        return False
    seed = _loaded_by(root, frame)
    for name in attributes:
        seed = inspect.getattr_static(seed, name, None)
    return isinstance(seed, numbers.Integral)


def _loaded_by(instruction: dis.Instruction, frame: types.FrameType) -> object:
    """What the instruction loads, or `None` if that is not known."""
    if instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
        return instruction.argval
    if instruction.opname == "LOAD_GLOBAL":
        return frame.f_globals.get(instruction.argval)
    if instruction.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
        return frame.f_locals.get(instruction.argval)
    return None
