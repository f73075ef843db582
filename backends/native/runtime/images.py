"""The *image* of a compiled program, which is plain data, and the table that is loaded from it.

An image holds no address of this process. Like an object file, it lists the words of its table that
must be given an address when it is loaded. So it can be stored on disk. `step_table.py` makes
images, and describes their registers.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias, final

import numpy as np

from unified_api.backends.native.codegen.libraries import CompiledRoutine
from unified_api.backends.native.ir.lapack import lapack_address
from unified_api.backends.native.ir.target import WORD_BYTES
from unified_api.core import DType, Ints, Node, TensorSpec

ZERO_REGISTER = 0
ARENA_REGISTER = 1

# The positions of some words in a table.
WordPositions: TypeAlias = list[int]


def constant_register(number: int) -> int:
    """Return the made-up register for an image's constant, or that constant's number again.

    The made-up registers are negative. Only a `PlacedView` keeps such a register.
    """
    return -1 - number


class PlacedView(NamedTuple):
    """An array that starts at a register's address plus an offset."""

    spec: TensorSpec
    strides: Ints
    register: int
    offset: int
    # The register of the NumPy array that owns the memory. It differs from `register` for a view
    # into a loop's current row.
    owner: int


class FallbackRow(NamedTuple):
    """A row at which the driver returns to Python, to have a node run there."""

    position: int
    next_position: int  # of the row that follows
    node: Node
    input_specs: Sequence[TensorSpec]
    inputs: list[PlacedView]
    outputs: list[PlacedView]


class ImageConstant(NamedTuple):
    """An array that steps read, and the words to which its address is added."""

    array: np.ndarray
    may_be_users: bool  # otherwise it is a table that the compiler made
    words: WordPositions


class ProgramImage(NamedTuple):
    """All that is needed to run a compiled program."""

    words: np.ndarray  # the table
    routines: list[tuple[CompiledRoutine, WordPositions]]
    constants: list[ImageConstant]
    jumps: WordPositions  # these hold offsets from the start of the table
    lapack_functions: dict[str, WordPositions]  # by the name of a function of LAPACK or BLAS
    last_row: int
    fallbacks: list[FallbackRow]
    driver: CompiledRoutine
    worker: CompiledRoutine | None  # what the pool's threads run, if any step has several tasks
    arena_bytes: int
    new_arrays: list[tuple[Ints, DType]]  # the shape and dtype of each array that a call allocates
    outputs: list[int]  # each output's index among the inputs and the new arrays


@final
class StepTable:
    """An image's table with its addresses filled in, and all that those addresses point to.

    Attributes:
        start: The address of the first row.
        end: The address of the last row, at which the driver returns for good.
        constants: The arrays that steps read.
        arena_bytes: The size of the arena that a call needs.
        worker: As in `ProgramImage`.
    """

    def __init__(self, image: ProgramImage) -> None:
        self._array = words = image.words.copy()
        self.start: int = words.ctypes.data
        self.end = self.address_of(image.last_row)
        words[image.jumps] += self.start
        for routine, positions in image.routines:
            words[positions] = routine.address
        for name, positions in image.lapack_functions.items():
            words[positions] = lapack_address(name)
        for constant in image.constants:
            words[constant.words] += constant.array.ctypes.data
        self._routines = [routine for routine, _ in image.routines]
        self.constants = [constant.array for constant in image.constants]
        self.arena_bytes = image.arena_bytes
        self.worker = image.worker

    def address_of(self, position: int) -> int:
        return self.start + WORD_BYTES * position
