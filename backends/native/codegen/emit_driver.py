"""Emits the driver, which runs a table of steps, and the small routines for copies and jumps.

The driver is the main loop of a compiled program. Each row of its table is a call of a routine,
which is a function of machine code. A row starts with a header of six 64-bit words:

0. The address of the routine to call, or 0 to return to Python.
1. The number of tasks. The routine is called once for each, perhaps on several threads.
2. The address of the row to jump to if the routine returns true.
3. The estimated cycles of each task.
4. Whether Ctrl-C may interrupt the row.
5. The number of operands.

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
from unified_api.backends.native.ir.target import MAX_OPERANDS, WORD_BYTES

HEADER_WORDS = 6
JUMP_WORD = 2
OPERAND_WORDS = 2

NOT_CONTIGUOUS = 0  # what the driver returns in place of a row if it cannot use an array

# The indices of the words that all the calls in a process share.
MAIN_THREAD = 0  # the identifier of Python's main thread
POOL = 1  # the address of the thread pool, or 0 until the pool is started
PROCESS_WORDS = 2

_HEADER_BYTES = HEADER_WORDS * WORD_BYTES
_OPERAND_BYTES = OPERAND_WORDS * WORD_BYTES
_PY_BUFFER_BYTES = 128  # room for CPython's `Py_buffer`, whose first word is the data's address
_PYBUF_SIMPLE = 0  # CPython's request for a buffer that fails unless the data is contiguous


def driver(f: FunctionBuilder) -> IRValue:
    """Emit `driver(arrays, first_row)`, as a built-in function of Python.

    `arrays` is a tuple that starts with the arena, whose first words are the registers. The driver
    puts the address of each array in a register, from register 1 on. It then runs rows until one
    has no routine, and returns the address of that row, unless a signal handler raises first. The
    function's `self` is a tuple that starts with the address of the process's words.
    """
    self, argument_array, _ = f.parameters
    arrays, first_row = [argument_array.to_pointer().word(i).load(POINTER) for i in range(2)]
    process = _as_address(f.call("PyTuple_GetItem", POINTER, self, f.constant(WORD, 0)))
    last_row = f.local_variable("last_row", f.constant(WORD, NOT_CONTIGUOUS))
    end = f.new_label()
    registers = _bind_arrays(arrays, failure_label=end)
    operands = interrupts.new_operands(f, MAX_OPERANDS, process.word(MAIN_THREAD).load(WORD))
    pool = process.word(POOL).load(POINTER)
    last_row.store(_run_rows(_as_address(first_row), registers, operands, pool))
    interrupts.restore_gil(operands)
    f.return_if(interrupts.is_interrupted(operands))  # a null pointer raises the pending exception
    f.start_block(end)
    return f.call("PyLong_FromVoidPtr", POINTER, last_row.load(POINTER)).to_word()


def _as_address(python_int: IRValue) -> IRValue:
    return python_int.f.call("PyLong_AsVoidPtr", POINTER, python_int)


def _bind_arrays(arrays: IRValue, failure_label: str) -> IRValue:
    """Fill and return the registers, or jump to the label if an array is not contiguous."""
    f = arrays.f
    py_buffer = f.alloca(_PY_BUFFER_BYTES)
    no_registers = f.constant(WORD, 0).to_pointer()
    with f.loop(0, f.call("PyTuple_Size", WORD, arrays), carried=[no_registers]) as loop:
        array = f.call("PyTuple_GetItem", POINTER, arrays, loop.index)
        status = f.call("PyObject_GetBuffer", INT, array, py_buffer, f.constant(INT, _PYBUF_SIMPLE))
        with f.when(status < 0, is_rare=True):
            f.call("PyErr_Clear", VOID)
        f.jump_if(status < 0, failure_label)
        address = py_buffer.load(POINTER)
        f.call("PyBuffer_Release", VOID, py_buffer)
        registers = loop.index.equals(0).select(address, loop.carried[0])
        registers.word(loop.index + 1).store(address)
        loop.carried = [registers]
    registers.store(f.constant(WORD, 0))
    return registers


def _run_rows(first_row: IRValue, registers: IRValue, operands: IRValue, pool: IRValue) -> IRValue:
    """Run rows until one has no routine or the call is interrupted, and return that row."""
    f = first_row.f
    end = f.new_label()
    with f.endless_loop([first_row]) as rows:
        (row,) = rows.carried
        header = [row.word(i).load(WORD) for i in range(HEADER_WORDS)]
        routine, tasks, jump_address, cycles, is_interruptible, operand_count = header
        f.jump_if(routine.equals(0), end)
        # The cycles count in advance, so that a long row runs without the GIL.
        interrupts.allow_if(operands, is_interruptible)
        interrupts.spend_and_stay(operands, cycles)
        f.jump_if(interrupts.is_interrupted(operands), end)
        with f.loop(0, operand_count) as loop:
            encoded = row.offset(loop.index * _OPERAND_BYTES + _HEADER_BYTES)
            base = registers.word(encoded.load(WORD)).load(WORD)
            operands.word(loop.index).store(base + encoded.word(1).load(WORD))
        with f.when(tasks > 1):
            interrupts.release_gil(operands)
            offer_tasks(f, pool, routine, operands, tasks)
        task = thread = f.constant(WORD, 0)  # the calling thread always runs the first task
        result = f.call(routine.to_pointer(), WORD, operands, task, thread)
        with f.when(tasks > 1):
            finish_tasks(f, pool, routine, operands, tasks, cycles)
        falls_through = result.equals(0)
        next_row = row.offset(operand_count * _OPERAND_BYTES + _HEADER_BYTES)
        rows.carried = [falls_through.select(next_row, jump_address.to_pointer())]
    f.start_block(end)
    return row


def copy(f: FunctionBuilder) -> None:
    """Emit a routine that copies bytes. Its operands are the target, the source and the size."""
    target, source, size = f.operands(3)
    f.call("memmove", POINTER, target, source, size.to_word())


def set_word(f: FunctionBuilder) -> None:
    """Emit a routine that stores its second operand at the address that is its first."""
    target, value = f.operands(2)
    target.store(value)


def swap_words(f: FunctionBuilder) -> None:
    """Emit a routine that exchanges the word that its operand points to with the word after it."""
    (first,) = f.operands(1)
    second = first.word(1)
    a, b = first.load(WORD), second.load(WORD)
    first.store(b)
    second.store(a)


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
