"""Recognizing `np.random.RandomState(seed)`, which asks for entropy and then throws it away.

A trace that asks the system for entropy is not cached. But `RandomState` always seeds itself from
the system first, and only then applies the seed that it was given. Its constructor is compiled, so
a profiler sees the request for entropy and never the seed. The only place where the seed shows is
the calling frame, whose last few instructions are read here.

Only a seed that is a constant, a variable or an attribute of a variable is recognized. Any other
counts as no seed, which makes the function run eagerly and is still right.
"""

import dis
import inspect
import numbers
import types

_CALL_PREPARATION = ("PRECALL", "PUSH_NULL", "KW_NAMES", "EXTENDED_ARG")


def is_seeding(frame: types.FrameType) -> bool:
    """Return whether the frame is now calling `RandomState` with an integer seed."""
    so_far = [
        instruction
        for instruction in dis.get_instructions(frame.f_code)
        if instruction.offset <= frame.f_lasti and instruction.opname not in _CALL_PREPARATION
    ]
    # Match, from the end: load RandomState, load a value, load its attributes, call.
    call = so_far.pop()
    if call.opname != "CALL" or call.arg != 1:
        return False
    attributes: list[str] = []
    while so_far[-1].opname == "LOAD_ATTR":
        attributes.insert(0, so_far.pop().argval)
    load_callee, load_value = so_far[-2:]
    if not (load_callee.opname.startswith("LOAD_") and load_callee.argval == "RandomState"):
        return False
    seed = _loaded_by(load_value, frame)
    for name in attributes:
        seed = inspect.getattr_static(seed, name, None)
    return isinstance(seed, numbers.Integral)


def _loaded_by(instruction: dis.Instruction, frame: types.FrameType) -> object:
    """Return the value that the instruction loads, or `None` if that is not known."""
    if instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
        return instruction.argval
    if instruction.opname == "LOAD_GLOBAL":
        return frame.f_globals.get(instruction.argval)
    if instruction.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
        return frame.f_locals.get(instruction.argval)
    return None
