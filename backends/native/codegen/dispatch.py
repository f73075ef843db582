"""Finds the emitter for each description of a routine in `ir/routines.py`.

A *routine* is one function of machine code, which a step of a compiled program calls.
"""

from collections.abc import Callable

from unified_api.backends.native.codegen import emit_driver, emit_factorization, emit_thread_pool
from unified_api.backends.native.codegen.builder import FunctionBuilder, IRValue
from unified_api.backends.native.codegen.emit_fold import emit_fold
from unified_api.backends.native.codegen.emit_fourier import emit_fourier
from unified_api.backends.native.codegen.emit_inlined_loop import emit_inlined_loop
from unified_api.backends.native.codegen.emit_loop_nest import emit_loop_nest
from unified_api.backends.native.codegen.emit_matmul import emit_matmul
from unified_api.backends.native.codegen.emit_sorting import (
    emit_sort,
    emit_table_search,
    emit_top_k,
)
from unified_api.backends.native.codegen.emit_unrolled_factorization import (
    emit_unrolled_factorization,
)
from unified_api.backends.native.ir.factorizations import (
    BlockedFactorization,
    LapackCall,
    UnrolledFactorization,
)
from unified_api.backends.native.ir.inlined_loops import InlinedLoop
from unified_api.backends.native.ir.line_routines import Fold, FourierBatch, Sort, TableSearch, TopK
from unified_api.backends.native.ir.loop_nests import ScheduledNest
from unified_api.backends.native.ir.routines import Builtin, Routine, TiledMatmul

_BUILTINS: dict[Builtin, Callable[[FunctionBuilder], IRValue | None]] = {
    Builtin.COPY: emit_driver.copy,
    Builtin.SET_WORD: emit_driver.set_word,
    Builtin.SWAP_WORDS: emit_driver.swap_words,
    Builtin.JUMP_UNLESS: emit_driver.jump_unless,
    Builtin.ADVANCE_LOOP: emit_driver.advance_loop,
    Builtin.DRIVER: emit_driver.driver,
    Builtin.WORKER: emit_thread_pool.worker,
}


def emit_routine(f: FunctionBuilder, routine: Routine) -> IRValue | None:
    """Write a routine's body into `f`, and return the value that the routine returns, if any."""
    match routine:
        case ScheduledNest():
            emit_loop_nest(f, routine, f.operands(routine.nest.operand_count))
        case TiledMatmul():
            emit_matmul(f, routine)
        case Fold():
            emit_fold(f, routine)
        case Sort():
            emit_sort(f, routine)
        case TopK():
            emit_top_k(f, routine)
        case TableSearch():
            emit_table_search(f, routine)
        case FourierBatch():
            emit_fourier(f, routine)
        case BlockedFactorization():
            emit_factorization.emit_blocked_factorization(f, routine)
        case UnrolledFactorization():
            emit_unrolled_factorization(f, routine)
        case LapackCall():
            emit_factorization.emit_lapack_call(f, routine)
        case InlinedLoop():
            emit_inlined_loop(f, routine)
        case Builtin():
            return _BUILTINS[routine](f)
    return None
