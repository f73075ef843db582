"""Wraps machine code as a built-in function, which is far quicker to call than a ctypes one."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

# CPython's `PyMethodDef`: a name, a C function, flags and a docstring. A ctypes structure would not
# do, since the garbage collector may free its memory before the function that reads it.
_METHOD_DEFINITION = np.dtype("P,P,i,P", align=True)
_METH_FASTCALL = 0x80  # the flag for the C signature `(self, arguments, count)`

_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


def builtin_function(address: int, *bound: object) -> Callable[..., Any]:
    """Return a function that runs the machine code at an address.

    The code's `self` is a tuple that starts with the `bound` objects, which must include whatever
    keeps that code alive.
    """
    name = np.array(b"native_code\0")
    definition = np.array((name.ctypes.data, address, _METH_FASTCALL, 0), _METHOD_DEFINITION)
    self = (*bound, definition, name)
    function: Callable[..., Any] = _new_function(definition.ctypes.data, self, None)
    return function
