"""Makes a stray memory access by native code show, with guard pages and with poisoned memory.

A guard page is a page of memory that crashes the process when it is touched. Each array gets pages
of its own, and touches the guard page at one of its ends. The rest of its pages hold *poison*, a
byte that spoils any result that reads it, and that must still be there after the run.

The arena is the block of memory that holds a compiled program's temporaries. In some runs each
temporary is taken out of the arena, and is guarded by itself.
"""

import contextlib
import ctypes
import math
import mmap
import types
from unittest import mock

import numpy as np

from unified_api.backends.native.runtime import executable, step_table

# As a float, the first byte reads as NaN and the second as a huge number, which a maximum or a
# comparison cannot pass over. As an integer, they read as -1 and as a huge number.
_POISONS = (0xFF, 0x7F)
# A larger array is poisoned only this far from each end. A loop's gradient may reserve far more
# memory than it touches, and filling it would be most of a run's time.
_MAX_POISONED_BYTES = 1 << 20
_NO_ACCESS = 0  # PROT_NONE
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class Zones:
    """Allocates the guarded arrays of one run, and checks them afterwards."""

    def __init__(self, choose):
        self._choose = choose
        self._poison = choose.choice(_POISONS)
        self._at_end = choose.random() < 0.6
        self._separates_temporaries = choose.random() < 0.6
        self._margins = []  # the poisoned bytes before and after each array
        self._read_only = []  # each input and constant, with the array that it was copied from

    def empty(self, shape, dtype, shift=0):
        """Return a poisoned array that lies `shift` bytes from a guard page."""
        page = mmap.PAGESIZE
        size = math.prod(shape) * np.dtype(dtype).itemsize
        inner = size + shift + -(size + shift) % page
        pages = np.frombuffer(mmap.mmap(-1, inner + 2 * page, mmap.MAP_PRIVATE), np.uint8)
        ends = min(inner, _MAX_POISONED_BYTES)
        pages[page : page + ends] = self._poison
        pages[page + inner - ends : page + inner] = self._poison
        for start in (0, page + inner):
            assert _protect(pages.ctypes.data + start, page, _NO_ACCESS) == 0
        offset = page + (inner - size - shift if self._at_end else shift)
        self._margins += [pages[page:offset], pages[offset + size : page + inner]]
        return np.ndarray(shape, dtype, pages, offset)

    def copy(self, x, layout="plain"):
        """Return a guarded copy of `x`, which nothing may change."""
        shape = {"transposed": x.shape[::-1], "spaced": (*x.shape, 2)}.get(layout, x.shape)
        y = self.empty(shape, x.dtype, shift=1 if layout == "unaligned" else 0)
        if layout == "reversed" and x.ndim:
            y = y[::-1]
        elif layout == "transposed":
            y = y.T
        elif layout == "spaced":
            y = y[..., 1]
        y[...] = x
        self._read_only.append((y, x))
        return y

    def inputs(self, arguments):
        """Return the arguments, with a guarded copy of each array in a random layout.

        A small strided input is copied before native code reads it, so most layouts are plain.
        """
        layouts = ["plain"]
        if self._choose.random() < 0.4:
            layouts += ["plain", "unaligned", "transposed", "spaced", "reversed"]
        copies = list(arguments)
        for index, x in enumerate(arguments):
            if type(x) is np.ndarray:
                copies[index] = self.copy(x, self._choose.choice(layouts))
                copies[index].flags.writeable = self._choose.random() < 0.5
        return copies

    @contextlib.contextmanager
    def guarding(self):
        """Guard the outputs, constants and temporaries of the code compiled in this block."""
        lay_out = step_table.lay_out

        def guarded_lay_out(steps, *arguments):
            used = [x for outer in steps for step in outer.walk() for x in step.reads]
            for buffer in dict.fromkeys(x.root() for x in used):
                if buffer.constant is not None:
                    buffer.constant = self.copy(buffer.constant)
            offsets, end = lay_out(steps, *arguments)
            if self._separates_temporaries:
                # The table takes a constant's address as it is, whatever the buffer's offset.
                for buffer in offsets:
                    buffer.constant = self.empty((buffer.size,), np.uint8)
            return offsets, end

        patches = {
            "np": types.SimpleNamespace(**vars(np) | {"empty": self.empty}),
            "idle_arenas": [_GuardedArena(self)],
        }
        with (
            mock.patch.multiple(executable, **patches),
            mock.patch.object(step_table, "lay_out", guarded_lay_out),
        ):
            yield

    def damage(self):
        """Describe a write to memory that should not have been written, or return None."""
        if any((margin != self._poison).any() for margin in self._margins):
            return "there was a write outside an array"
        if any(copy.tobytes() != original.tobytes() for copy, original in self._read_only):
            return "an input or a constant was changed"
        return None


class _GuardedArena:
    """Stands in for an arena, and gives each call new, poisoned memory of just the right size."""

    def __init__(self, zones):
        self._zones = zones
        self._size = 0

    @property
    def memory(self):
        return self._zones.empty((self._size,), np.uint8)

    def at_least(self, size):
        self._size = size
        return self.memory
