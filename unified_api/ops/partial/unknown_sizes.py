"""What users get from `x.shape`, `x.size` and `x.spec.shape` for a size that a trace lacks.

A spec holds `None` for an unknown size. To Python, `None` would mean an open end in `w[:n]` and a
default in `eye(3, n)`, and it would simply differ from 5. So users get an `UnknownSize`, which
raises in such places. The library's own ops are written for `None` and read the same attributes,
so these attributes look at which module is reading them. A static shape never pays for that.
"""

import sys
from types import FrameType
from typing import Any, NoReturn, final

from unified_api.core import Operand, Tensor, TensorSpec, current
from unified_api.core.spec import PartialSpec, Unknown
from unified_api.errors import ShapeError
from unified_api.ops import reductions
from unified_api.ops.markers import require
from unified_api.ops.shapes import shape

_REFUSED_SPECIAL_METHODS = """
    index int float bool hash len iter getitem contains array neg pos abs round lt le gt ge
    add radd sub rsub mul rmul truediv rtruediv floordiv rfloordiv mod rmod divmod rdivmod pow rpow
"""


@final
class UnknownSize(Unknown):
    """Stands for an unknown size, rank or shape. It equals `None`, and raises if it is used.

    It stands for `getattr(source, attribute)` or, if `axis` is given, for `source.shape[axis]`.
    """

    __array_ufunc__ = None

    def __init__(
        self, source: Operand | TensorSpec, attribute: str, axis: int | None = None
    ) -> None:
        self._source = source
        self._attribute = attribute
        self._axis = axis

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        """Raise the error for using this size as a number, and name where the size came from."""
        if isinstance(self._source, TensorSpec):
            name, spec = f"x.spec.{self._attribute}", self._source
        else:
            name, spec = f"x.{self._attribute}", self._source.spec
        if self._axis is not None:
            name += f"[{self._axis}]"
        raise ShapeError(
            f"{name} is not known in this trace, where x is {spec}. Write ua.shape(x)[i] "
            "for a size that ops can take, or state it with ua.ensure_shape. To ask whether a "
            "size is unknown, write `size == None`, and not `size is None`."
        )

    def __eq__(self, other: object) -> bool:
        """Take two tensors' unknown sizes to be equal, and make the graph check that they are."""
        if other is None:
            return True
        if isinstance(other, str):
            return False
        if not (isinstance(other, UnknownSize) and self._is_computable and other._is_computable):
            self._refuse()
        if current().tracing:
            message = "two sizes that were unknown when they were compared as equal do differ"
            require(self._as_tensor() == other._as_tensor(), ShapeError, message)
        return True

    @property
    def _is_computable(self) -> bool:
        """Whether this is a tensor's `size` or an entry of its shape, which a graph can compute."""
        is_count = self._axis is not None or self._attribute == "size"
        return is_count and isinstance(self._source, Operand)

    def _as_tensor(self) -> Tensor:
        assert isinstance(self._source, Operand)
        sizes = shape(self._source)
        return reductions.prod(sizes) if self._axis is None else sizes[self._axis]

    def __repr__(self) -> str:
        return "None"


for _name in _REFUSED_SPECIAL_METHODS.split():
    setattr(UnknownSize, f"__{_name}__", UnknownSize._refuse)


def _with_unknown_sizes(source: Operand | TensorSpec, attribute: str, value: Any) -> Any:
    """Return the value of an attribute with an `UnknownSize` in place of each `None`."""
    if value is None:
        return UnknownSize(source, attribute)
    if not isinstance(value, tuple):
        return value
    sizes = enumerate(value)
    return tuple([UnknownSize(source, attribute, axis) if n is None else n for axis, n in sizes])


def _is_ours(frame: FrameType) -> bool:
    """Return whether the frame is running this library's code, and not the user's."""
    return bool(frame.f_globals.get("__name__", "").startswith("unified_api."))


def _for_reader(x: Operand, attribute: str, value: Any) -> Any:
    """Return the value of a tensor's attribute as the code that is reading it should see it."""
    reader = sys._getframe(2)  # past this function and the property
    return value if _is_ours(reader) else _with_unknown_sizes(x, attribute, value)


def shape_of(x: Operand) -> Any:
    """The size of each axis, as a tuple.

    In a trace, an unknown size equals `None`, and raises `ShapeError` if it is used as a number.
    `ua.shape(x)` gives the sizes as a tensor, which works for unknown sizes too.
    """
    spec = x.spec
    return spec.shape if spec.static else _for_reader(x, "shape", spec.shape)


def ndim_of(x: Operand) -> Any:
    """The number of axes. In a trace it may be unknown, as a size in `shape` may."""
    ndim = x.spec.ndim
    return _for_reader(x, "ndim", None) if ndim is None else ndim


def size_of(x: Operand) -> Any:
    """The number of elements, which is unknown if any size in `shape` is."""
    size = x.spec.size
    return _for_reader(x, "size", None) if size is None else size


def nbytes_of(x: Operand) -> Any:
    """The number of bytes that the elements take, which is unknown if any size in `shape` is."""
    size = x.spec.size
    return _for_reader(x, "nbytes", None) if size is None else size * x.spec.dtype.itemsize


def _reads_a_tensors_spec(frame: FrameType | None) -> bool:
    """Return whether the user's code in `frame`, or in one of its callers, mentions `.spec`.

    Such code probably took the spec from a tensor, and should see an `UnknownSize`. Code that is
    handed specs, such as a custom op's `infer`, should see `None`, as the library does.
    """
    while frame is not None and not _is_ours(frame):
        if "spec" in frame.f_code.co_names:
            return True
        frame = frame.f_back
    return False


def _spec_property(attribute: str) -> property:
    """Return a partial spec's property, which shows unknown sizes to a traced function."""
    read_slot = vars(TensorSpec)[attribute].__get__

    def get(spec: TensorSpec) -> Any:
        value = read_slot(spec)
        if _reads_a_tensors_spec(sys._getframe(1)) and current().tracing:
            return _with_unknown_sizes(spec, attribute, value)
        return value

    return property(get)


for _name in ("shape", "ndim", "size"):
    setattr(PartialSpec, _name, _spec_property(_name))
