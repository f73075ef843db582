"""What `x.shape` and its kin show a user for a size that a trace does not know.

A spec holds `None` there. To Python, `None` would mean an open end in `w[:n]` and a default in
`eye(3, n)`, and would simply differ from 5. So users get an object that raises in such places.
"""

import sys
from typing import Any, NoReturn, final

from unified_api.core import Operand, Tensor, current
from unified_api.core.spec import Unknown
from unified_api.errors import ShapeError
from unified_api.ops import reductions
from unified_api.ops.markers import require
from unified_api.ops.shapes import shape

_USES = """index int float bool hash len iter getitem contains array neg pos abs round lt le gt ge
    add radd sub rsub mul rmul truediv rtruediv floordiv rfloordiv mod rmod divmod rdivmod
    pow rpow"""


@final
class UnknownSize(Unknown):
    """A tensor's attribute, or one entry of its shape. It equals `None`, and is no number."""

    __array_ufunc__ = None

    def __init__(self, x: Operand, attribute: str, axis: int | None = None) -> None:
        self._x, self._attribute, self._axis = x, attribute, axis

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        name = f"x.{self._attribute}" + ("" if self._axis is None else f"[{self._axis}]")
        raise ShapeError(
            f"{name} is not known in this trace, where x is {self._x.spec}. Write ua.shape(x)[i] "
            "for a size that ops can take, or state it with ua.ensure_shape. To ask whether a "
            "size is unknown, write `size == None`, and not `size is None`."
        )

    def __eq__(self, other: object) -> bool:
        """Two unknown sizes are taken to be equal, and the call raises unless they are."""
        if other is None:
            return True
        if isinstance(other, str):
            return False
        if not isinstance(other, UnknownSize) or not (self._is_a_count and other._is_a_count):
            self._refuse()
        if current().tracing:
            message = "two sizes that were unknown when they were compared as equal do differ"
            require(self._traced() == other._traced(), ShapeError, message)
        return True

    @property
    def _is_a_count(self) -> bool:
        return self._axis is not None or self._attribute == "size"

    def _traced(self) -> Tensor:
        sizes = shape(self._x)
        return reductions.prod(sizes) if self._axis is None else sizes[self._axis]

    def __repr__(self) -> str:
        return "None"


for _use in _USES.split():
    setattr(UnknownSize, f"__{_use}__", UnknownSize._refuse)


def _shown(x: Operand, attribute: str, value: Any) -> Any:
    """The attribute as its reader sees it. Our own ops reason about specs, so they get `None`."""
    reader = sys._getframe(2).f_globals.get("__name__", "")
    if reader.startswith("unified_api."):
        return value
    if value is None:
        return UnknownSize(x, attribute)
    sizes = enumerate(value)
    return tuple([UnknownSize(x, attribute, axis) if n is None else n for axis, n in sizes])


def shape_of(x: Operand) -> Any:
    """A tuple of sizes. In a trace, one that is unknown equals `None`, and raises if it is used."""
    spec = x.spec
    return spec.shape if spec.static else _shown(x, "shape", spec.shape)


def ndim_of(x: Operand) -> Any:
    """The number of axes. It may be unknown, as a size may."""
    ndim = x.spec.ndim
    return _shown(x, "ndim", None) if ndim is None else ndim


def size_of(x: Operand) -> Any:
    """The number of elements. It is unknown if any size is."""
    size = x.spec.size
    return _shown(x, "size", None) if size is None else size


def nbytes_of(x: Operand) -> Any:
    """The bytes that the elements take. They are unknown if any size is."""
    size = x.spec.size
    return _shown(x, "nbytes", None) if size is None else size * x.spec.dtype.itemsize
