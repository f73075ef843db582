"""Makes a stray memory access by native code show, with guard pages and with gaps in the arena.

A guard page is a page of memory that crashes the process when it is touched. The arena is the block
of memory that holds a compiled program's temporaries.
"""

import contextlib
import ctypes
import math
import mmap
import types
from unittest import mock

import numpy as np

from unified_api.backends.native.runtime import executable, step_table
from unified_api.backends.native.schedule import memory_planning

_POISON = 0xFF  # fills unused memory; such bytes read as NaN in a float and -1 in an integer
_GAP = 128  # bytes between two temporaries
_NO_ACCESS = 0  # PROT_NONE
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def fenced(shape, dtype, at_end, shift=0):
    """Return a poisoned array between two guard pages.

    It lies `shift` bytes from the second page if `at_end`, and otherwise from the first.
    """
    page = mmap.PAGESIZE
    size = math.prod(shape) * np.dtype(dtype).itemsize
    inner = _round_up(size + shift, page)
    pages = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    pages[page : page + inner] = _POISON
    for start in (0, page + inner):
        assert _protect(pages.ctypes.data + start, page, _NO_ACCESS) == 0
    offset = inner - size - shift if at_end else shift
    return np.ndarray(shape, dtype, pages, page + offset)


def _round_up(size, multiple):
    return size + -size % multiple


def in_random_layout(x, choose):
    """Return a read-only copy of `x` beside a guard page. It may be strided or unaligned."""
    layout = choose.choice(["plain", "plain", "unaligned", "transposed", "spaced", "reversed"])
    shape = {"transposed": x.shape[::-1], "spaced": (*x.shape, 2)}.get(layout, x.shape)
    shift = 1 if layout == "unaligned" else 0
    y = fenced(shape, x.dtype, at_end=choose.random() < 0.6, shift=shift)
    if layout == "reversed" and x.ndim:
        y = y[::-1]
    elif layout == "transposed":
        y = y.T
    elif layout == "spaced":
        y = y[..., 1]
    y[...] = x
    y.flags.writeable = False
    return y


@contextlib.contextmanager
def guarded(choose):
    """Put guard pages around the results and arenas of the native code that runs in this block.

    Half of the time, the temporaries are also kept apart, and the gaps are checked at the end.
    """
    at_end = choose.random() < 0.6
    spaced = choose.random() < 0.5
    gaps = {}  # where the gaps of an arena start, by the arena's size
    arenas = []

    def lay_out(steps, given, start):
        offsets, end = memory_planning.lay_out(steps, given, start)
        if spaced:
            end = start + _GAP
            gap_starts = [start]
            for buffer in offsets:
                offsets[buffer] = end
                gap_starts.append(end + buffer.size)
                end += _round_up(buffer.size, 64) + _GAP
            end = _round_up(end, 4096) + 64 * len(gaps)  # gives each program its own size of arena
            gaps[end] = gap_starts
        return offsets, end

    def new_arena(size):
        arena = fenced((size,), np.uint8, at_end)
        arenas.append(arena)
        arena[:8] = 0
        return arena, arena.ctypes.data

    class NoArenas(executable._Arenas):
        """A pool that keeps no arena, so that every call gets a new one."""

        def append(self, arena):
            pass

    numpy = types.SimpleNamespace(**vars(np) | {"empty": lambda *spec: fenced(*spec, at_end)})
    patches = {"np": numpy, "_new_arena": new_arena, "_Arenas": NoArenas, "_arenas": {}}
    with (
        mock.patch.multiple(executable, **patches),
        mock.patch.object(step_table, "lay_out", lay_out),
    ):
        yield
    for arena in arenas:
        for start in gaps.get(len(arena), ()):
            assert (arena[start : start + _GAP] == _POISON).all(), "a temporary has overflowed"
