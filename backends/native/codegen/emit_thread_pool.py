"""Emits the thread pool's code: the workers' loop, and the driver's way of sharing out a step.

The driver is the main loop of a running program, and a task is one call of a routine on a share of
a step's work. The pool's state is an array of words, which `pool` points to. One driver at a time
owns the pool. It publishes a routine and a range of tasks, and every thread claims tasks from that
range by compare-and-swap. An idle worker spins for a while, and then sleeps on a lock of its own.
"""

from unified_api.backends.native.codegen import interrupts
from unified_api.backends.native.codegen.builder import (
    BOOL,
    INT,
    POINTER,
    VOID,
    WORD,
    FunctionBuilder,
    IRValue,
)
from unified_api.backends.native.ir.target import WORD_BYTES

# The indices of the state's words. The first two change at every task, so each has a cache line.
_TASK_RANGE = 0  # the unclaimed tasks: the first in the low half, and the end in the high half
_UNFINISHED = 8  # how many of the offered tasks are not done yet
_OWNER = 16  # 0 if the pool is free, and else the address of the owning driver's operands
_ROUTINE = 17
_OPERANDS = 18
WORKER_COUNT = 19
_STARTED_WORKERS = 20  # each worker takes its number from this counter
# From here on each worker has two words: whether it is asleep, and the lock that it sleeps on.
FIRST_WORKER = 24
WORDS_PER_WORKER = 2
LOCK = 1

_HALF_BITS = 32
_LOW_HALF = (1 << _HALF_BITS) - 1
# How often an idle worker yields its core before it sleeps. Waking a sleeping thread is slow, and
# the next step with tasks usually comes soon.
_SPINS = 1 << 12


def offer_tasks(
    f: FunctionBuilder, pool: IRValue, routine: IRValue, operands: IRValue, tasks: IRValue
) -> None:
    """Offer all the tasks but the first to the workers, unless another call owns the pool."""
    caller = operands.to_word()
    with f.when(_compare_and_swap(pool.word(_OWNER), f.constant(WORD, 0), caller)):
        pool.word(_ROUTINE).store(routine)
        pool.word(_OPERANDS).store(operands)
        pool.word(_UNFINISHED).store(tasks - 1)
        _atomic_update("xchg", pool.word(_TASK_RANGE), (tasks << _HALF_BITS) | 1)
        wanted_workers = pool.word(WORKER_COUNT).load(WORD).at_most(tasks - 1)
        with f.when(wanted_workers > 0), f.loop(0, wanted_workers) as loop:
            sleep_flag = _worker_words(pool, loop.index)
            with f.when(_atomic_load(sleep_flag).equals(1)):
                _atomic_update("xchg", sleep_flag, f.constant(WORD, 0))
                f.call("PyThread_release_lock", VOID, sleep_flag.word(LOCK).load(POINTER))


def finish_tasks(
    f: FunctionBuilder,
    pool: IRValue,
    routine: IRValue,
    operands: IRValue,
    tasks: IRValue,
    task_cycles: IRValue,
) -> None:
    """Help with the offered tasks, wait until all are done, and release the pool.

    If another call owned the pool, so that nothing was offered, run the tasks on this thread.
    """
    zero = f.constant(WORD, 0)
    caller = operands.to_word()
    owns_pool = _atomic_load(pool.word(_OWNER)).equals(caller)
    with f.when(~owns_pool), f.loop(1, tasks) as loop:
        with f.when(~interrupts.is_interrupted(operands)):
            f.call(routine.to_pointer(), WORD, operands, loop.index, zero)
        interrupts.spend_and_stay(operands, task_cycles)
    with f.when(owns_pool):
        _run_tasks(f, pool, thread=zero, task_cycles=task_cycles)
        waiting = f.new_label()
        f.start_block(waiting)
        with f.when(_atomic_load(pool.word(_UNFINISHED)) > 0):
            f.call("sched_yield", INT)
            interrupts.poll(operands)  # only this thread can tell the workers of Ctrl-C
            always = zero.equals(0)
            f.jump_if(always, waiting)
        _atomic_update("xchg", pool.word(_OWNER), zero)


def _run_tasks(
    f: FunctionBuilder, pool: IRValue, thread: IRValue, task_cycles: IRValue | None = None
) -> None:
    """Claim and run tasks until none are left. The tasks of an interrupted call are skipped.

    The calling thread, number 0, claims from the front, and workers claim from the back. So a core
    tends to get the same part of an array in each step, and finds that part in its cache. Only
    the calling thread gives `task_cycles`, and polls for Ctrl-C between its tasks.
    """
    again = f.new_label()
    f.start_block(again)
    task_range = _atomic_load(pool.word(_TASK_RANGE))
    first, end = _halves(task_range)
    from_front = thread.equals(0)
    with f.when(first < end):
        shrunk = from_front.select(task_range + 1, task_range - (1 << _HALF_BITS))
        f.jump_if(~_compare_and_swap(pool.word(_TASK_RANGE), task_range, shrunk), again)
        routine = pool.word(_ROUTINE).load(POINTER)
        operands = pool.word(_OPERANDS).load(POINTER)
        with f.when(~interrupts.is_interrupted(operands)):
            f.call(routine, WORD, operands, from_front.select(first, end - 1), thread)
        if task_cycles:
            interrupts.spend_and_stay(operands, task_cycles)
        unfinished_before = _atomic_update("sub", pool.word(_UNFINISHED), f.constant(WORD, 1))
        f.jump_if(unfinished_before > 1, again)


def worker(f: FunctionBuilder) -> None:
    """Emit `worker(pool)`, the endless loop of a worker thread.

    It never enters Python, so nothing waits for it when the process exits.
    """
    pool = f.parameters[0]
    one = f.constant(WORD, 1)
    index = _atomic_update("add", pool.word(_STARTED_WORKERS), one)
    sleep_flag = _worker_words(pool, index)
    with f.endless_loop():
        awake = f.new_label()
        f.start_block(awake)
        _run_tasks(f, pool, thread=index + 1)
        with f.loop(0, _SPINS):
            first, end = _halves(_atomic_load(pool.word(_TASK_RANGE)))
            f.jump_if(first < end, awake)
            f.call("sched_yield", INT)
        # It may miss tasks that are offered just now. That is safe, since other threads run them.
        _atomic_update("xchg", sleep_flag, one)
        lock = sleep_flag.word(LOCK).load(POINTER)
        blocking = f.constant(INT, 1)
        f.call("PyThread_acquire_lock", INT, lock, blocking)


def _worker_words(pool: IRValue, index: IRValue) -> IRValue:
    """Return a pointer to a worker's two words: whether it is asleep, and then its lock."""
    return pool.word(FIRST_WORKER).offset(index * (WORDS_PER_WORKER * WORD_BYTES))


def _halves(word: IRValue) -> tuple[IRValue, IRValue]:
    """Return the low half of a word, and then the high half."""
    return word & _LOW_HALF, word >> _HALF_BITS


def _atomic_load(pointer: IRValue) -> IRValue:
    return pointer.f.emit(WORD, f"load atomic i64, {pointer} acquire, align 8")


def _atomic_update(operation: str, pointer: IRValue, value: IRValue) -> IRValue:
    """Apply "add", "sub" or "xchg" (a store) to a word in memory, and return its old value."""
    return pointer.f.emit(WORD, f"atomicrmw {operation} {pointer}, {value} seq_cst")


def _compare_and_swap(pointer: IRValue, old: IRValue, new: IRValue) -> IRValue:
    """Replace a word in memory by `new` if it equals `old`, and return whether it did."""
    pair = pointer.f.emit(WORD, f"cmpxchg {pointer}, {old}, {new} seq_cst seq_cst")
    return pointer.f.emit(BOOL, f"extractvalue {{i64, i1}} {pair.name}, 1")
