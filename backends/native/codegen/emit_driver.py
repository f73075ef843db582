"""The driver, which runs a table of steps, and the threads that share a step's tasks.

A step is a row of words: its routine, its number of tasks, where to go if the routine returns
true, its cost, its number of operands, and a register and an offset for each of those.
"""

from unified_api.backends.native.codegen.builder import (
    BYTE,
    INT,
    POINTER,
    VOID,
    WORD,
    Function,
    Value,
)

HEADER = 5  # words before a step's operands
MOST_OPERANDS = 1024
_FUEL = 1 << 26  # cycles after which Python gets to see to its signals
_SPINS = 1 << 12  # times that an idle thread yields its core before it sleeps

# The words of a team. The first two change at every task, so each has a cache line to itself.
TASKS, UNFINISHED, BUSY, ROUTINE, OPERANDS, WORKERS, STARTED = 0, 8, 16, 17, 18, 19, 20
SLEEPERS = 24  # for each worker, whether it sleeps and the lock on which it does


def bind(f: Function) -> Value:
    """`bind(arrays, registers)` puts the address of each array of a tuple in a register from 1 on.

    It returns whether they are all contiguous.
    """
    arrays, registers, view = f.parameters[0], _pointer(f.parameters[1]), f.reserve(128)
    count, end = f.call("PyTuple_Size", WORD, arrays), f.label()
    with f.loop(0, count) as loop:
        array = f.call("PyTuple_GetItem", POINTER, arrays, loop.index)
        failed = f.call("PyObject_GetBuffer", INT, array, view, f.constant(INT, 0)) < 0
        f.jump_if(failed, end)
        registers.at(loop.index * 8 + 8).store(view.load(WORD))
        f.call("PyBuffer_Release", VOID, view)
    f.enter(end)
    with f.when(failed):
        f.call("PyErr_Clear", VOID)
    return ~failed


def drive(f: Function) -> Value:
    """`drive(registers, step, team)` runs until a step is Python's, and returns that step."""
    registers, first, team = f.parameters
    operands, reached, end = f.reserve(8 * MOST_OPERANDS), f.reserve(8), f.label()
    with f.loop(0, 1, 0, first, f.constant(WORD, _FUEL)) as steps:
        address, fuel = steps.carried
        step = _pointer(address)
        reached.store(address)
        routine, tasks, target, cost, count = (step.at(8 * i).load(WORD) for i in range(HEADER))
        f.jump_if(routine.equals(0) | (fuel < 0), end)
        with f.loop(0, count) as loop:
            operand = step.at(loop.index * 16 + 8 * HEADER)
            base = registers.at(operand.load(WORD) * 8).load(WORD)
            operands.at(loop.index * 8).store(base + operand.at(8).load(WORD))
        with f.when(tasks > 1):
            _share(f, _pointer(team), routine, operands, tasks)
        zero = f.constant(WORD, 0)  # the first task is always this thread's
        jumps = f.call(_pointer(routine), WORD, operands, zero, zero)
        with f.when(tasks > 1):
            _join(f, _pointer(team), routine, operands, tasks)
        following = jumps.equals(0).select(address + count * 16 + 8 * HEADER, target)
        steps.carried = [following, fuel - cost]
    f.enter(end)
    return reached.load(WORD)


def _share(f: Function, team: Value, routine: Value, operands: Value, tasks: Value) -> None:
    """Offer all tasks but the first, unless another call has the team."""
    owner = operands.convert("ptrtoint", WORD)
    with f.when(_exchange(_word(team, BUSY), f.constant(WORD, 0), owner)):
        _word(team, ROUTINE).store(routine)
        _word(team, OPERANDS).store(operands)
        _word(team, UNFINISHED).store(tasks - 1)
        _atomic("xchg", _word(team, TASKS), tasks << 32 | 1)
        workers = _word(team, WORKERS).load(WORD).at_most(tasks - 1)
        with f.when(workers > 0), f.loop(0, workers) as loop:
            sleeper = _word(team, SLEEPERS).at(loop.index * 16)
            with f.when(_read(sleeper).equals(1)):
                _atomic("xchg", sleeper, f.constant(WORD, 0))
                f.call("PyThread_release_lock", VOID, sleeper.at(8).load(POINTER))


def _join(f: Function, team: Value, routine: Value, operands: Value, tasks: Value) -> None:
    zero, owner = f.constant(WORD, 0), operands.convert("ptrtoint", WORD)
    shared = _read(_word(team, BUSY)).equals(owner)
    with f.when(~shared), f.loop(1, tasks) as loop:
        f.call(_pointer(routine), WORD, operands, loop.index, zero)
    with f.when(shared):
        _take_tasks(f, team, zero)
        f.enter(waiting := f.label())
        with f.when(_read(_word(team, UNFINISHED)) > 0):
            f.call("sched_yield", INT)
            f.jump_if(zero.equals(0), waiting)
        _atomic("xchg", _word(team, BUSY), zero)


def _take_tasks(f: Function, team: Value, thread: Value) -> None:
    """The caller takes from the front and workers from the back, so data stays on its core."""
    f.enter(again := f.label())
    left = _read(_word(team, TASKS))
    low, high, front = left & 0xFFFFFFFF, left >> 32, thread.equals(0)
    with f.when(low < high):
        rest = front.select(left + 1, left - (1 << 32))
        f.jump_if(~_exchange(_word(team, TASKS), left, rest), again)
        routine, operands = (_word(team, x).load(POINTER) for x in (ROUTINE, OPERANDS))
        f.call(routine, WORD, operands, front.select(low, high - 1), thread)
        f.jump_if(_atomic("sub", _word(team, UNFINISHED), f.constant(WORD, 1)) > 1, again)


def work(f: Function) -> None:
    """A worker's life. It never enters Python, so nothing waits for it when the process exits."""
    team, one = f.parameters[0], f.constant(WORD, 1)
    index = _atomic("add", _word(team, STARTED), one)
    sleeper = _word(team, SLEEPERS).at(index * 16)
    with f.loop(0, 1, 0):
        f.enter(awake := f.label())
        _take_tasks(f, team, index + 1)
        with f.loop(0, _SPINS):
            left = _read(_word(team, TASKS))
            f.jump_if((left & 0xFFFFFFFF) < left >> 32, awake)
            f.call("sched_yield", INT)
        _atomic("xchg", sleeper, one)  # tasks that it misses now are done by the others
        f.call("PyThread_acquire_lock", INT, sleeper.at(8).load(POINTER), f.constant(INT, 1))


def copy(f: Function) -> None:
    target, source, size = f.operands(3)
    f.call("memmove", POINTER, target, source, size.convert("ptrtoint", WORD))


def put(f: Function) -> None:
    register, value = f.operands(2)
    register.store(value)


def unless(f: Function) -> Value:
    return f.operands(1)[0].load(BYTE).equals(0)


def advance(f: Function) -> Value:
    """Add its step to each of some registers. The first counts a loop down to 0."""
    registers, steps, size = f.operands(3)
    with f.loop(0, size.convert("ptrtoint", WORD), 8) as loop:
        register = registers.at(loop.index)
        register.store(register.load(WORD) + steps.at(loop.index).load(WORD))
    return registers.load(WORD)


def _pointer(address: Value) -> Value:
    return address.convert("inttoptr", POINTER)


def _word(team: Value, index: int) -> Value:
    return team.at(8 * index)


def _read(place: Value) -> Value:
    return place.f.emit(WORD, f"load atomic i64, {place} acquire, align 8")


def _atomic(how: str, place: Value, value: Value) -> Value:
    return place.f.emit(WORD, f"atomicrmw {how} {place}, {value} seq_cst")


def _exchange(place: Value, old: Value, new: Value) -> Value:
    pair = place.f.emit(WORD, f"cmpxchg {place}, {old}, {new} seq_cst seq_cst")
    return place.f.emit(WORD.of_kind("b"), f"extractvalue {{i64, i1}} {pair.name}, 1")
