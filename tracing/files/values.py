"""Encoding the Python values in a graph as JSON: its static arguments, results and attributes.

`None`, bools, integers and strings stand for themselves. Anything else is a list that starts with a
tag, such as `["tuple", 1, 2]`. An array is stored beside the document, which gives only its name.
The checks that `save` and `load` both make, of a spec and of a node, are here too.
"""

import collections
import keyword
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from unified_api._migration.graphs import has_tensor_in_static_field
from unified_api.core import Attrs, Op, TensorSpec, dtypes, leaves
from unified_api.core.spec import MAX_RANK
from unified_api.core.static import SLOT, Template, split
from unified_api.errors import ArgumentTypeError, FileFormatError, ShapeError
from unified_api.ops.tensor.conversion import is_array, to_tensor
from unified_api.tracing import records
from unified_api.tracing.files.container import Arrays, expect

MAX_ELEMENTS = 2**48  # of one tensor: more than any memory holds, and far from overflowing int64
MAX_NESTING = 32  # of programs within programs, which are read and run by recursion
_MAX_SHOWN_INPUTS = 8  # of a node, in an error message

# Each table gives the class or the dtype for its name in a file.
_DTYPES = {dtype.name: dtype for dtype in dtypes.ALL}
_COLLECTIONS = {cls.__name__: cls for cls in (tuple, list, set, frozenset)}
_DICTS = {"dict": dict, "OrderedDict": collections.OrderedDict}
_RANGES: dict[str, Any] = {"slice": slice, "range": range}
# The classes that users pass as a dtype, such as `float` and `np.float32`.
_TYPES = {cls.__name__: cls for cls in dtypes.DEFAULTS}
_TYPES |= {f"numpy.{name}": dtype.type for name, dtype in _DTYPES.items()}
_TYPE_NAMES = {cls: name for name, cls in _TYPES.items()}


class ValueWriter:
    """Encodes values as JSON, and collects the arrays among them, by name, in `arrays`."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        # For each array's `id`, its name, and the array itself so that the id is not reused.
        self._names: dict[int, tuple[str, Any]] = {}

    def array(self, x: Any) -> str:
        """Store a tensor or an array, only once however often it is used, and return its name."""
        data = x if isinstance(x, np.ndarray | np.generic) else to_tensor(x)._data
        name, _ = self._names.setdefault(id(data), (f"constant.{len(self._names)}", data))
        self.arrays[name] = np.asarray(data, dtypes.as_dtype(x.dtype))
        return name

    def value(self, x: Any) -> Any:
        """Return `x` as data that `json.dumps` can write."""
        cls = type(x)
        if x is None or cls in (bool, int, str):
            return x
        if cls is float or cls is complex:
            return [cls.__name__, repr(x)]  # JSON has no infinity
        if cls in _COLLECTIONS.values():
            return [cls.__name__, *map(self.value, x)]
        if cls in (dict, collections.OrderedDict, collections.defaultdict):
            tag = "OrderedDict" if cls is collections.OrderedDict else "dict"
            keys_and_values = [part for item in x.items() for part in item]
            return [tag, *map(self.value, keys_and_values)]
        fields = records.fields_of(cls)
        if fields is not None and _are_safe_fields(fields):
            tag = "namedtuple" if isinstance(x, tuple) else "dataclass"
            return [tag, cls.__name__, fields, *[self.value(getattr(x, name)) for name in fields]]
        if cls is Template:
            return ["template", self.value(x.structure.unflatten(x.leaves))]
        if x is SLOT:
            return ["tensor"]
        if x is ...:
            return ["ellipsis"]
        if cls in _RANGES.values():
            return [cls.__name__, *map(self.value, (x.start, x.stop, x.step))]
        if cls is bytes:
            return ["bytes", x.hex()]
        if isinstance(x, TensorSpec):
            return ["spec", *encode_spec(x)]
        if isinstance(x, np.dtype):
            return ["dtype", dtypes.as_dtype(x).name]
        if isinstance(x, type) and x in _TYPE_NAMES:
            return ["type", _TYPE_NAMES[x]]
        if is_array(x):
            return ["scalar" if isinstance(x, np.generic) else "array", self.array(x)]
        raise ArgumentTypeError(
            f"save: the graph's arguments, results or attributes hold a {cls.__name__}, and a file "
            "holds only plain data; let the traced function close over it, and trace again"
        )


class ValueReader:
    """Decodes what `ValueWriter` encoded.

    A named tuple or a dataclass becomes the class in `classes` that has its name and fields. If
    there is none, it becomes a stand-in from `records.py`.
    """

    def __init__(self, arrays: Arrays, classes: Iterable[type]) -> None:
        self._arrays = arrays
        self._classes = {(cls.__name__, records.fields_of(cls)): cls for cls in classes}

    def array(self, name: Any) -> np.ndarray:
        """Return the file's array with this name, made read-only."""
        if expect(name, str, "the name of an array") not in self._arrays:
            raise FileFormatError(f"the array {name!r:.60} is missing")
        self._arrays[name].flags.writeable = False
        return self._arrays[name]

    def value(self, data: Any) -> Any:
        """Return the value that a part of the document encodes."""
        match data:
            case None | bool() | int() | str():
                return data
            case ["float", str(text)]:
                return float(text)
            case ["complex", str(text)]:
                return complex(text)
            case [str(tag), *items] if tag in _COLLECTIONS:
                return _COLLECTIONS[tag](map(self.value, items))
            case [str(tag), *items] if tag in _DICTS:
                keys = map(self.value, items[::2])
                values = map(self.value, items[1::2])
                return _DICTS[tag](zip(keys, values, strict=True))
            case ["namedtuple" | "dataclass" as tag, str(name), list(fields), *items]:
                if _are_safe_fields(fields) and len(fields) == len(items):
                    values_by_field = dict(zip(fields, map(self.value, items)))
                    return self._record(name, values_by_field, is_tuple=tag == "namedtuple")
            case ["template", tree]:
                return split(self.value(tree)).template
            case ["tensor"]:
                return SLOT
            case ["ellipsis"]:
                return ...
            case [str(tag), start, stop, step] if tag in _RANGES:
                return _RANGES[tag](*map(self.value, (start, stop, step)))
            case ["bytes", str(text)]:
                return bytes.fromhex(text)
            case ["spec", *spec]:
                return decode_spec(spec)
            case ["dtype", str(name)] if name in _DTYPES:
                return _DTYPES[name]
            case ["type", str(name)] if name in _TYPES:
                return _TYPES[name]
            case ["array", name]:
                return self.array(name)
            case ["scalar", name]:
                return self.array(name)[()]
        raise FileFormatError(f"{data!r:.60} is not a valid value")

    def _record(self, name: str, values: dict[str, Any], is_tuple: bool) -> Any:
        """Return a named tuple or a dataclass with this class name, and these values by field."""
        fields = tuple(values)
        cls = self._classes.get((name, fields))
        if cls is None or has_tensor_in_static_field(cls, values):
            cls = records.stand_in(name, fields, is_tuple)
        return records.build(cls, values.values())


def checked_outputs(
    op: Op, specs: Sequence[TensorSpec], attrs: Attrs, count: int
) -> tuple[TensorSpec, ...]:
    """Return the specs of a node's outputs, after checking that a file may hold the node.

    `specs` are those of the node's inputs, and `count` is how many outputs it claims to have. The
    op's own `infer` does most of the checking.
    """
    try:
        integers = [n for n in leaves([*attrs.values()]) if type(n) is int]
        if not all(-(2**63) <= n < 2**64 for n in integers):
            raise FileFormatError("an integer among its attributes has over 64 bits")
        hash(tuple(attrs.values()))  # attributes are used as keys, so this must not raise
        # An `unstack` is counted first, since its `infer` would make a tuple as long as the axis.
        if op.name == "unstack" and specs[0].dims[0] != count:
            raise FileFormatError(f"it has {specs[0].dims[0]} outputs and not {count}")
        outputs = op.output_specs(specs, attrs)
        if len(outputs) != count:
            raise FileFormatError(f"it has {len(outputs)} outputs and not {count}")
    except Exception as error:
        inputs = ", ".join(map(str, specs[:_MAX_SHOWN_INPUTS]))
        raise FileFormatError(f"the node {op.name}({inputs}) is invalid: {error!s:.300}") from None
    return outputs


def encode_spec(spec: TensorSpec) -> list[Any]:
    """Return a spec as `[dtype, shape]`."""
    if _too_large(spec.shape or ()):
        raise ShapeError(f"save: {spec} is over the limit of {MAX_ELEMENTS} elements")
    return [spec.dtype.name, spec.shape]


def decode_spec(data: Any) -> TensorSpec:
    """Return the spec for a file's `[dtype, shape]`."""
    match data:
        case [str(dtype), None] if dtype in _DTYPES:
            return TensorSpec(None, _DTYPES[dtype])
        case [str(dtype), list(shape)] if dtype in _DTYPES:
            if len(shape) > MAX_RANK:
                raise FileFormatError(f"rank {len(shape)} is over the limit of {MAX_RANK}")
            if all(n is None or (type(n) is int and n >= 0) for n in shape):
                if _too_large(shape):
                    raise FileFormatError(f"a shape is over the limit of {MAX_ELEMENTS} elements")
                return TensorSpec(shape, _DTYPES[dtype])
    raise FileFormatError(f"{data!r:.60} is not a valid dtype and shape")


def _too_large(shape: Iterable[int | None]) -> bool:
    """Return whether a shape is over the limit. A size of 0 or `None` counts as 1."""
    return math.prod([n or 1 for n in shape]) > MAX_ELEMENTS


def _are_safe_fields(names: Any) -> bool:
    """Return whether the names are distinct, and can be attributes without breaking a class."""
    return all(map(_is_safe_field, names)) and len(set(names)) == len(names)


def _is_safe_field(name: Any) -> bool:
    if type(name) is not str or not name.isidentifier() or keyword.iskeyword(name):
        return False
    return not name.startswith("__") and name not in ("_fields", "_make", "_asdict", "_replace")
