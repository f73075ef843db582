"""Descriptions of the routines that steps call."""

import enum
from typing import NamedTuple, TypeAlias

from unified_api.backends.native.ir.inlined_loops import InlinedLoop
from unified_api.backends.native.ir.loop_nests import Loops, Tile

# The most right sides that `Builtin.ELIMINATE` has room for. With more, LAPACK is faster.
MAX_RIGHT_SIDES = 64


class Builtin(enum.StrEnum):
    ELIMINATE = enum.auto()
    CHOLESKY = enum.auto()
    COPY = enum.auto()
    SET_WORD = enum.auto()
    JUMP_UNLESS = enum.auto()
    ADVANCE_LOOP = enum.auto()
    BIND_ARRAYS = enum.auto()
    DRIVER = enum.auto()
    WORKER = enum.auto()


class TiledMatmul(NamedTuple):
    tile: Tile
    packers: tuple[str, ...]


Routine: TypeAlias = Loops | InlinedLoop | TiledMatmul | Builtin
