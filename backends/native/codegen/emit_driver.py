"""Emits the driver, which runs a table of steps, and the small routines for copies and jumps.

The driver is the main loop of a compiled program. Each row of its table is a call of a routine,
which is a function of machine code. A row starts with a header of five 64-bit words:

0. The address of the routine to call, or 0 to return to Python.
1. The number of tasks. The routine is called once for each, perhaps on several threads.
2. The address of the row to jump to if the routine returns true.
3. The estimated cycles of each task, or 0 if Ctrl-C must not interrupt the row.
4. The number of operands.

Two words follow for each operand: the number of a register, and an offset to add to that register's
value. The registers are an array of words that belongs to the call.
"""

from unified_api.backends.native.codegen import interrupts
from unified_api.backends.native.codegen.builder import (
    BYTE,
    INT,
    POINTER,
    VOID,
    WORD,
    FunctionBuilder,
    IRValue,
)
from unified_api.backends.native.codegen.emit_thread_pool import finish_tasks, offer_tasks
from unified_api.backends.native.ir.target import WORD_BYTES

HEADER_WORDS = 5
JUMP_WORD = 2
OPERAND_WORDS = 2
MAX_OPERANDS = 1024  # the driver gathers a row's operands in an array of this size on its stack

# The indices of the words that all the calls in a process share.
MAIN_THREAD = 0  # the identifier of Python's main thread
POOL = 1  # the address of the thread pool, or 0 until the pool is started
PROCESS_WORDS = 2

_HEADER_BYTES = HEADER_WORDS * WORD_BYTES
_OPERAND_BYTES = OPERAND_WORDS * WORD_BYTES
_PY_BUFFER_BYTES = 128  # room for CPython's `Py_buffer`, whose first word is the data's address
_PYBUF_SIMPLE = 0  # CPython's request for a buffer that fails unless the data is contiguous


def bind_arrays(f: FunctionBuilder) -> IRValue:
    """Emit `bind_arrays(arrays, registers)`, which must be called with the GIL held.

    It writes the address of each array of a Python tuple to the registers, from register 1 on. It
    returns false if an array is not contiguous.
    """
    arrays = f.parameters[0]
    registers = f.parameters[1].to_pointer()
    py_buffer = f.alloca(_PY_BUFFER_BYTES)
    count = f.call("PyTuple_Size", WORD, arrays)
    end = f.new_label()
    with f.loop(0, count) as loop:
        array = f.call("PyTuple_GetItem", POINTER, arrays, loop.index)
        status = f.call("PyObject_GetBuffer", INT, array, py_buffer, f.constant(INT, _PYBUF_SIMPLE))
        failed = status < 0
        f.jump_if(failed, end)
        registers.offset(loop.index * WORD_BYTES + WORD_BYTES).store(py_buffer.load(WORD))
        f.call("PyBuffer_Release", VOID, py_buffer)
    f.start_block(end)
    with f.when(failed):
        f.call("PyErr_Clear", VOID)
    return ~failed


def driver(f: FunctionBuilder) -> IRValue:
    """Emit `driver(registers, first_row, process)`, which must be called with the GIL held.

    It runs rows, without the GIL, until one has no routine, and returns the address of that row. It
    returns sooner, with an exception set, if a signal handler raises.
    """
    registers, first_row, process_address = f.parameters
    process = process_address.to_pointer()
    pool = process.word(POOL).load(POINTER)
    operands = interrupts.new_operands(f, MAX_OPERANDS, process.word(MAIN_THREAD).load(WORD))
    last_row = f.alloca(WORD_BYTES)
    end = f.new_label()
    thread_state = f.call("PyEval_SaveThread", POINTER)
    with f.endless_loop([first_row]) as rows:
        (address,) = rows.carried
        row = address.to_pointer()
        last_row.store(address)
        header = [row.word(i).load(WORD) for i in range(HEADER_WORDS)]
        routine, tasks, jump_address, cycles, operand_count = header
        f.jump_if(routine.equals(0) | interrupts.is_interrupted(operands), end)
        with f.loop(0, operand_count) as loop:
            encoded = row.offset(loop.index * _OPERAND_BYTES + _HEADER_BYTES)
            base = registers.word(encoded.load(WORD)).load(WORD)
            operands.word(loop.index).store(base + encoded.word(1).load(WORD))
        interrupts.allow_if(operands, cycles)
        with f.when(tasks > 1):
            offer_tasks(f, pool, routine, operands, tasks)
        task = thread = f.constant(WORD, 0)  # the calling thread always runs the first task
        result = f.call(routine.to_pointer(), WORD, operands, task, thread)
        interrupts.spend_and_stay(operands, cycles)
        with f.when(tasks > 1):
            finish_tasks(f, pool, routine, operands, tasks, cycles)
        falls_through = result.equals(0)
        next_address = address + operand_count * _OPERAND_BYTES + _HEADER_BYTES
        rows.carried = [falls_through.select(next_address, jump_address)]
    f.start_block(end)
    f.call("PyEval_RestoreThread", VOID, thread_state)
    return last_row.load(WORD)


def copy(f: FunctionBuilder) -> None:
    """Emit a routine that copies bytes. Its operands are the target, the source and the size."""
    target, source, size = f.operands(3)
    f.call("memmove", POINTER, target, source, size.to_word())


def set_word(f: FunctionBuilder) -> None:
    """Emit a routine that stores its second operand at the address that is its first."""
    target, value = f.operands(2)
    target.store(value)


def jump_unless(f: FunctionBuilder) -> IRValue:
    """Emit a routine that returns true, and so jumps, if its operand points to a false boolean."""
    (flag,) = f.operands(1)
    return flag.load(BYTE).equals(0)


def advance_loop(f: FunctionBuilder) -> IRValue:
    """Emit a routine that ends an iteration, by adding an increment to each register of a loop.

    Its operands are the registers, the increments, and their size in bytes. The first register
    counts down to 0, and is returned, so the routine jumps while iterations remain.
    """
    registers, increments, size = f.operands(3)
    with f.loop(0, size.to_word(), WORD_BYTES) as loop:
        register = registers.offset(loop.index)
        register.store(register.load(WORD) + increments.offset(loop.index).load(WORD))
    return registers.load(WORD)
