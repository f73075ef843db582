"""The form in which native code holds a constant array, and whether it may be the user's data."""

import weakref

import numpy as np

from unified_api.core import Program

_compilers_tables: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()


def compilers_table(array: np.ndarray) -> np.ndarray:
    """Return an array that a pass has made, and note that it holds none of the user's data."""
    _compilers_tables[id(array)] = array
    return array


def compilers_program(program: Program) -> Program:
    """Return a program that was made from specs alone, and note that its constants are tables."""
    for array in program.constants.values():
        compilers_table(array)
    for node in program.nodes:
        for nested in node.programs:
            compilers_program(nested)
    return program


def may_be_users(array: np.ndarray) -> bool:
    """Return whether a program's constant may hold the user's data, which no disk may receive."""
    return id(array) not in _compilers_tables


def without_repeats(array: np.ndarray) -> np.ndarray:
    """Return an array in row-major order, with size 1 along each axis that NumPy has broadcast."""
    unbroadcast = tuple([slice(None if stride else 1) for stride in array.strides])
    return np.asarray(array[unbroadcast], order="C")
