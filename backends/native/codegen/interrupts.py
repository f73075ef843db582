"""Lets Ctrl-C stop a routine, a function of machine code, in the middle of a long loop.

An emitter calls `spend(f, cycles)` in each loop that may run for long. That subtracts from a
countdown, which LLVM keeps in a register. Whenever the countdown runs out, the routine *polls*: it
calls a function that says whether the call of the program is interrupted, and if so the routine
returns at once. Nothing that an interrupted routine has written is used.

A routine finds the polling function in the *call state*, a few words on the driver's stack. The
word before a routine's operands points to them. Only the polling function knows of Python, so code
that runs without Python needs just a polling function that returns false.

A call starts with the GIL held, and releases it at its first poll. So a short call never has to win
the GIL back from another thread, and a long call blocks no other thread, whatever was estimated.
"""

import time
from collections.abc import Callable

from unified_api.backends.native.codegen.builder import (
    BOOL,
    INT,
    POINTER,
    VOID,
    WORD,
    FunctionBuilder,
    IRValue,
    ValueOrNumber,
)
from unified_api.backends.native.ir.target import WORD_BYTES

# A poll mostly just reads the clock, so it can come this often, every few dozen microseconds. Then
# an estimate of cycles that is a thousand times too low still meets Ctrl-C in time.
_CYCLES_PER_POLL = 1 << 17
# Running the signal handlers needs the GIL, for which a busy Python thread makes us wait 5 ms.
_NANOSECONDS_PER_CHECK = 100_000_000

# The indices of the call state's words.
_POLL = 0  # the address of the polling function
_INTERRUPTED = 1  # not 0 once a signal handler has raised an exception
_IS_ALLOWED = 2  # 0 while the current step must not be interrupted
_MAIN_THREAD = 3  # the identifier of the only thread on which Python runs signal handlers
_NEXT_CHECK = 4  # when to run the handlers next, or 0 before the first poll
_THREAD_STATE = 5  # what CPython needs to give the GIL back, or 0 while the call holds the GIL
_STATE_WORDS = 6


def spend(f: FunctionBuilder, cycles: ValueOrNumber) -> None:
    """Count some cycles of work, and return from the function if the call is interrupted.

    `f` is a routine, or a helper that `call_interruptible` calls. `cycles` is a rough estimate, and
    may be a word that is computed at run time.
    """
    with f.when(_runs_out(f, cycles), is_rare=True):
        _countdown(f).store(f.constant(WORD, _CYCLES_PER_POLL))
        f.return_if(poll(f.parameters[0]))


def call_interruptible(
    f: FunctionBuilder, name: str, body: Callable[..., None], *arguments: IRValue
) -> None:
    """Like `f.call_outlined`, for a helper that calls `spend` and has no result.

    The helper goes on with its caller's countdown. If the helper is interrupted, `f` returns too.
    """

    def helper(operands: IRValue, callers_countdown: IRValue, *parameters: IRValue) -> None:
        countdown = _countdown(operands.f)
        countdown.store(callers_countdown.load(WORD))
        body(*parameters)
        callers_countdown.store(countdown.load(WORD))

    f.call_outlined(name, helper, f.parameters[0], _countdown(f), *arguments)
    f.return_if(is_interrupted(f.parameters[0]))


def _countdown(f: FunctionBuilder) -> IRValue:
    """Return a pointer to the cycles that are left until the function polls."""
    return f.local_variable("countdown", f.constant(WORD, _CYCLES_PER_POLL))


def _runs_out(f: FunctionBuilder, cycles: ValueOrNumber) -> IRValue:
    """Subtract from the countdown, and return whether it has run out."""
    if not isinstance(cycles, IRValue):
        cycles = min(max(cycles, 1), _CYCLES_PER_POLL + 1)  # a huge estimate would wrap around
    left = _countdown(f).load(WORD) - cycles
    _countdown(f).store(left)
    return left < 0


# The rest serves the driver and the thread pool, which may not just return when interrupted.
# `operands` is always the array that the driver passes to routines.


def new_operands(f: FunctionBuilder, count: int, main_thread: IRValue) -> IRValue:
    """Return room on the stack for `count` operands, with a new call state attached."""
    state = f.alloca(WORD_BYTES * _STATE_WORDS)
    state.word(_POLL).store(f.outline("poll", BOOL, [POINTER], _check_signals))
    state.word(_MAIN_THREAD).store(main_thread)
    for index in (_INTERRUPTED, _NEXT_CHECK, _THREAD_STATE):
        state.word(index).store(f.constant(WORD, 0))
    link = f.alloca(WORD_BYTES * (1 + count))
    link.store(state)
    return link.word(1)


def allow_if(operands: IRValue, word: IRValue) -> None:
    """Allow the next step to be interrupted if `word` is not 0, and otherwise forbid it."""
    _state(operands).word(_IS_ALLOWED).store(word)


def spend_and_stay(operands: IRValue, cycles: IRValue) -> None:
    """Like `spend`, but never return. The caller must test `is_interrupted`."""
    f = operands.f
    with f.when(_runs_out(f, cycles), is_rare=True):
        _countdown(f).store(f.constant(WORD, _CYCLES_PER_POLL))
        poll(operands)


def poll(operands: IRValue) -> IRValue:
    """Run the signal handlers if they are due, and return whether the call is interrupted."""
    state = _state(operands)
    return operands.f.call(state.word(_POLL).load(POINTER), BOOL, state)


def is_interrupted(operands: IRValue) -> IRValue:
    return _interrupted_flag(_state(operands))


def release_gil(operands: IRValue) -> None:
    """Release the GIL if the call still holds it. This must happen before any worker can poll."""
    _release_gil(_state(operands))


def restore_gil(operands: IRValue) -> None:
    """Take the GIL back if the call has released it."""
    f = operands.f
    thread_state = _state(operands).word(_THREAD_STATE).load(POINTER)
    with f.when(thread_state.to_word().differs(0)):
        f.call("PyEval_RestoreThread", VOID, thread_state)


def _release_gil(state: IRValue) -> None:
    thread_state = state.word(_THREAD_STATE)
    with state.f.when(thread_state.load(WORD).equals(0)):
        thread_state.store(state.f.call("PyEval_SaveThread", POINTER))


def _state(operands: IRValue) -> IRValue:
    return operands.word(-1).load(POINTER)


def _interrupted_flag(state: IRValue) -> IRValue:
    pointer = state.word(_INTERRUPTED)
    return state.f.emit(WORD, f"load atomic i64, {pointer} monotonic, align 8").differs(0)


def _check_signals(state: IRValue) -> IRValue:
    """Emit the polling function. An exception that a handler raises stays set on its thread."""
    f = state.f
    _release_gil(state)
    thread = f.call("PyThread_get_thread_ident", WORD)
    is_main_thread = thread.equals(state.word(_MAIN_THREAD).load(WORD))
    is_allowed = state.word(_IS_ALLOWED).load(WORD).differs(0)
    with f.when(is_main_thread & is_allowed & ~_interrupted_flag(state)):
        next_check = state.word(_NEXT_CHECK)
        due = next_check.load(WORD)
        with f.when(_nanoseconds(f) >= due):
            with f.when(due.differs(0)):  # the first poll only starts the clock
                gil = f.call("PyGILState_Ensure", INT)
                has_raised = (f.call("PyErr_CheckSignals", INT) < 0).cast(WORD)
                f.call("PyGILState_Release", VOID, gil)
                flag = state.word(_INTERRUPTED)
                f.emit(VOID, f"store atomic {has_raised}, {flag} monotonic, align 8")
            next_check.store(_nanoseconds(f) + _NANOSECONDS_PER_CHECK)
    return _interrupted_flag(state)


def _nanoseconds(f: FunctionBuilder) -> IRValue:
    """Read the monotonic clock."""
    timespec = f.alloca(2 * WORD_BYTES)
    f.call("clock_gettime", INT, f.constant(INT, time.CLOCK_MONOTONIC), timespec)
    return timespec.load(WORD) * 1_000_000_000 + timespec.word(1).load(WORD)
