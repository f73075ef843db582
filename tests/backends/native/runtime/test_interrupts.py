"""Tests that signal handlers run inside long routines, and that their exceptions stop the call."""

import contextlib
import signal

import numpy as np
import pytest

import unified_api as ua
from unified_api.backends.native.codegen import interrupts, jit
from unified_api.backends.native.codegen.builder import WORD
from unified_api.backends.native.ir.steps import CallStep
from unified_api.backends.native.runtime import compiling, executable


@contextlib.contextmanager
def alarm(handler):
    """Call a handler once this process has computed for a moment."""
    previous = signal.signal(signal.SIGVTALRM, lambda *_: handler())
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def give_up():
    raise TimeoutError("from the handler")


def spin(word):
    """Emit a loop that ends when a word becomes 0."""
    f = word.f
    end = f.new_label()
    with f.endless_loop():
        interrupts.spend(f, 1)
        f.jump_if(f.emit(WORD, f"load atomic i64, {word} monotonic, align 8").equals(0), end)
    f.start_block(end)


def spin_in_helper(f):
    interrupts.call_interruptible(f, "spin", spin, *f.operands(1))
    f.operands(1)[0].store(f.constant(WORD, 7))  # an interrupted call must not get here


def spin_in_last_task(f):
    """Leave the calling thread with nothing to do but wait, if there is a worker."""
    with f.when(f.task.equals(0)), f.loop(0, 1000):
        f.call("sched_yield", WORD._replace(bits=32))
    with f.when(f.task.equals(2)):
        spin(*f.operands(1))


def spinning_program(monkeypatch, emit, tasks):
    """Return a program whose one step runs `emit`'s routine on the program's input."""
    emit_routine = jit.emit_routine
    schedule_program = compiling.schedule_program

    def schedule(*arguments):
        scheduled = schedule_program(*arguments)
        buffer = scheduled.arrays[0].buffer
        step = CallStep([buffer], [buffer], routine=emit, operands=[(buffer, 0)], tasks=tasks)
        return scheduled._replace(steps=[step])

    monkeypatch.setattr(compiling, "schedule_program", schedule)
    monkeypatch.setattr(jit, "emit_routine", lambda f, x: x(f) if x is emit else emit_routine(f, x))
    program = executable.Executable(ua.function(lambda x: x).trace(np.ones(1, int))._program, {})
    monkeypatch.undo()
    return program


@pytest.mark.parametrize(("emit", "tasks"), [(spin_in_helper, 1), (spin_in_last_task, 3)])
def test_an_exception_from_a_handler_stops_every_thread(emit, tasks, monkeypatch):
    program = spinning_program(monkeypatch, emit, tasks)
    word = np.ones(1, int)
    with pytest.raises(TimeoutError, match="from the handler"), alarm(give_up):
        program(word)
    assert word == 1
    program(word * 0)


def test_a_handler_may_call_compiled_code_and_let_the_routine_go_on(monkeypatch):
    square = ua.function(lambda x: x @ x, backend="native")
    x = np.ones((200, 200))
    square(x)
    program = spinning_program(monkeypatch, spin_in_last_task, tasks=3)
    word = np.ones(1, int)
    with alarm(lambda: word.fill(np.abs(np.asarray(square(x)) - 200).max())):
        program(word)
    assert word == 0


@pytest.mark.parametrize(
    "long_work",
    [lambda x: ua.linalg.matrix_power(x, 2**60 - 1), lambda x: ua.sum(ua.sin(x[..., None] + x))],
)
def test_an_early_assignment_leaves_the_rest_of_a_call_interruptible(long_work):
    count = ua.Variable(np.zeros(3))

    @ua.function(backend="native")
    def step(x):
        count.assign_add(1.0)
        return long_work(x * count[0])

    x = np.zeros((1000, 1000))
    graph = step.trace(x)
    graph._in_place_kernel(graph._program, ua.ImmediateContext("native").backend)  # compiles it
    with pytest.raises(TimeoutError), alarm(give_up):
        step(x)
    assert count.value.tolist() == [0, 0, 0]
