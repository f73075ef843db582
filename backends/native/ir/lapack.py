"""Finds the functions of LAPACK and BLAS, through the pointers that SciPy exports for Cython."""

import ctypes
import functools
import importlib

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class LapackAddress(int):
    """The address of a function in this process. Another process must look `name` up again."""

    name: str


@functools.cache
def lapack_address(name: str) -> LapackAddress:
    """Return the address of a function such as "dgemm" or "zheevd". This imports SciPy."""
    modules = [importlib.import_module(f"scipy.linalg.cython_{x}") for x in ("lapack", "blas")]
    capsule = next(x.__pyx_capi__[name] for x in modules if name in x.__pyx_capi__)
    address = LapackAddress(_capsule_pointer(capsule, _capsule_name(capsule)))
    address.name = name
    return address
