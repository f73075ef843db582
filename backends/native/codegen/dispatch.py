"""Finds the emitter for each description in `ir/routines.py`."""

from collections.abc import Callable

from unified_api.backends.native.codegen import emit_driver, emit_factorization
from unified_api.backends.native.codegen.builder import Function, Value
from unified_api.backends.native.codegen.emit_inlined_loop import sequence
from unified_api.backends.native.codegen.emit_loop_nest import nest
from unified_api.backends.native.codegen.emit_matmul import product
from unified_api.backends.native.ir.inlined_loops import InlinedLoop
from unified_api.backends.native.ir.loop_nests import Loops
from unified_api.backends.native.ir.routines import Builtin, Routine, TiledMatmul

_BUILTINS: dict[Builtin, Callable[[Function], Value | None]] = {
    Builtin.ELIMINATE: emit_factorization.eliminate,
    Builtin.CHOLESKY: emit_factorization.cholesky,
    Builtin.COPY: emit_driver.copy,
    Builtin.SET_WORD: emit_driver.put,
    Builtin.JUMP_UNLESS: emit_driver.unless,
    Builtin.ADVANCE_LOOP: emit_driver.advance,
    Builtin.BIND_ARRAYS: emit_driver.bind,
    Builtin.DRIVER: emit_driver.drive,
    Builtin.WORKER: emit_driver.work,
}


def emit_routine(f: Function, routine: Routine) -> Value | None:
    """Write a routine's body into `f`, and return the value that the routine returns, if any."""
    match routine:
        case Loops():
            nest(f, routine)
        case TiledMatmul():
            product(f, *routine)
        case InlinedLoop():
            return sequence(f, *routine)
        case Builtin():
            return _BUILTINS[routine](f)
    return None
