"""The facts about this machine that a schedule depends on."""

import functools

import llvmlite.binding as llvm

from unified_api.backends.numpy.blocks import allowed_threads

WORD_BYTES = 8  # the size of a pointer, and of each integer in the tables that routines read
MAX_OPERANDS = 1024  # the driver gathers a routine's operands in an array this long on its stack
# An inlined loop keeps a buffer of up to this size on the stack, from where it goes to registers.
MAX_REGISTER_BYTES = 128
# The most tasks that a loop nest or a factorization is split into, for threads to share. It also
# limits the threads, since any more would be idle.
MAX_TASKS = 32
# The least work that is worth a task. Handing less work to another core takes longer than doing it.
MIN_TASK_CYCLES = 16_000


@functools.cache
def vector_bytes() -> int:
    """Return the width of this processor's vector registers, in bytes."""
    features = llvm.get_host_cpu_features()
    if features.get("avx512bw"):
        return 64
    return 32 if features.get("avx") else 16


@functools.cache
def converts_float16() -> bool:
    """Return whether this processor has instructions that convert between float16 and float32."""
    features = llvm.get_host_cpu_features()
    return bool(features.get("f16c") or features.get("fp-armv8"))


@functools.cache
def thread_count() -> int:
    """Return the most threads that may run a step, counting the calling thread.

    The number is fixed at the first compile, since programs set memory aside for each thread.
    """
    return min(allowed_threads(), MAX_TASKS)


def task_count(items: int, cycles: int, limit: int = MAX_TASKS) -> int:
    """Return how many tasks should share some indivisible items, which take `cycles` in all."""
    if thread_count() == 1:
        return 1
    return max(1, min(items, cycles // MIN_TASK_CYCLES, limit))


def threads_for(tasks: int) -> int:
    """Return how many threads may run a step of this many tasks, and so need scratch memory."""
    return thread_count() if tasks > 1 else 1
