"""Guard zones for native code: arrays beside pages that no one may touch, and gaps in the arena."""

import contextlib
import ctypes
import math
import mmap
import types
from unittest import mock

import numpy as np

from unified_api.backends.native.runtime import executable, step_table
from unified_api.backends.native.schedule import memory_planning

_POISON = 0xFF  # which is NaN, and -1
_GAP = 128
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def fenced(shape, dtype, at_end, shift=0):
    """A poisoned array that starts, or ends, `shift` bytes from a page whose use is a crash."""
    size, page = math.prod(shape) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    inner = size + shift + -(size + shift) % page
    pages = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    pages[page : page + inner] = _POISON
    for start in (0, page + inner):
        assert _protect(pages.ctypes.data + start, page, 0) == 0
    return np.ndarray(shape, dtype, pages, page + (inner - size - shift if at_end else shift))


def disguised(x, choose):
    """The same values beside a guard page, as they may come from users: strided or unaligned."""
    how = choose.choice(["plain", "plain", "unaligned", "transposed", "spaced", "reversed"])
    shape = {"transposed": x.shape[::-1], "spaced": (*x.shape, 2)}.get(how, x.shape)
    y = fenced(shape, x.dtype, choose.random() < 0.6, how == "unaligned")
    if how == "reversed" and x.ndim:
        y = y[::-1]
    y = y.T if how == "transposed" else y[..., 1] if how == "spaced" else y
    y[...] = x
    y.flags.writeable = False
    return y


@contextlib.contextmanager
def guarded(choose):
    """Fence the results and arenas of what is compiled inside.

    Half of the time no temporaries overlap either, and the gaps between them are checked.
    """
    at_end, spaced, gaps, arenas = choose.random() < 0.6, choose.random() < 0.5, {}, []

    def lay_out(steps, given, start):
        offsets, end = memory_planning.lay_out(steps, given, start)
        if spaced:
            end, ends = start + _GAP, [start]
            for buffer in offsets:
                offsets[buffer] = end
                ends.append(end + buffer.size)
                end += buffer.size + -buffer.size % 64 + _GAP
            end += 64 * len(gaps) + -end % 4096  # so that its size says whose an arena is
            gaps[end] = ends
        return offsets, end

    def new_arena(size):
        arenas.append(arena := fenced((size,), np.uint8, at_end))
        arena[:8] = 0
        return arena, arena.ctypes.data

    class NoArenas(executable._Arenas):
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
