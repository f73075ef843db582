"""Python values as JSON. `None`, bools, integers and strings stand for themselves, and anything
else is a list that starts with a tag, such as `["tuple", 1, 2]`.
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

MAX_ELEMENTS = 2**48
MAX_NESTING = 32

_DTYPES = {dtype.name: dtype for dtype in dtypes.ALL}
_COLLECTIONS = {cls.__name__: cls for cls in (tuple, list, set, frozenset)}
_DICTS = {"dict": dict, "OrderedDict": collections.OrderedDict}
_RANGES: dict[str, Any] = {"slice": slice, "range": range}
# Classes that users pass as a dtype.
_TYPES = {cls.__name__: cls for cls in dtypes.DEFAULTS}
_TYPES |= {f"numpy.{name}": dtype.type for name, dtype in _DTYPES.items()}
_TYPE_NAMES = {cls: name for name, cls in _TYPES.items()}


class ValueWriter:
    """Encodes values, and collects the arrays among them."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._names: dict[int, tuple[str, Any]] = {}

    def array(self, x: Any) -> str:
        """The name under which a tensor or an array is stored, once however often it is used."""
        data = x if isinstance(x, np.ndarray | np.generic) else to_tensor(x)._data
        name, _ = self._names.setdefault(id(data), (f"constant.{len(self._names)}", data))
        self.arrays[name] = np.asarray(data, dtypes.as_dtype(x.dtype))
        return name

    def value(self, x: Any) -> Any:
        cls = type(x)
        if x is None or cls in (bool, int, str):
            return x
        if cls is float or cls is complex:
            return [cls.__name__, repr(x)]  # JSON has no infinity
        if cls in _COLLECTIONS.values():
            return [cls.__name__, *map(self.value, x)]
        if cls in (dict, collections.OrderedDict, collections.defaultdict):
            tag = "OrderedDict" if cls is collections.OrderedDict else "dict"
            return [tag, *map(self.value, [part for item in x.items() for part in item])]
        if (fields := records.fields_of(cls)) is not None and _are_fields(fields):
            tag = "namedtuple" if isinstance(x, tuple) else "dataclass"
            return [tag, cls.__name__, fields, *map(self.value, [getattr(x, f) for f in fields])]
        if cls is Template:
            return ["template", self.value(x.structure.unflatten(x.leaves))]
        if x is SLOT or x is ...:
            return ["tensor" if x is SLOT else "ellipsis"]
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
    """Decodes values. Named tuples and dataclasses become one of `classes`, or else stand-ins."""

    def __init__(self, arrays: Arrays, classes: Iterable[type]) -> None:
        self._arrays = arrays
        self._classes = {(cls.__name__, records.fields_of(cls)): cls for cls in classes}

    def array(self, name: Any) -> np.ndarray:
        if expect(name, str, "the name of an array") not in self._arrays:
            raise FileFormatError(f"the array {name!r:.60} is missing")
        self._arrays[name].flags.writeable = False
        return self._arrays[name]

    def value(self, data: Any) -> Any:
        match data:
            case None | bool() | int() | str():
                return data
            case ["float" | "complex" as tag, str(text)]:
                return float(text) if tag == "float" else complex(text)
            case [str(tag), *items] if tag in _COLLECTIONS:
                return _COLLECTIONS[tag](map(self.value, items))
            case [str(tag), *items] if tag in _DICTS:
                keys, values = map(self.value, items[::2]), map(self.value, items[1::2])
                return _DICTS[tag](zip(keys, values, strict=True))
            case ["namedtuple" | "dataclass" as tag, str(name), list(fields), *items] if (
                _are_fields(fields) and len(fields) == len(items)
            ):
                key = (name, tuple(fields))
                cls = self._classes.get(key)
                held = dict(zip(fields, map(self.value, items)))
                if cls is None or has_tensor_in_static_field(cls, held):
                    cls = records.stand_in(*key, tag == "namedtuple")
                return records.build(cls, held.values())
            case ["template", tree]:
                return split(self.value(tree)).template
            case ["tensor" | "ellipsis" as tag]:
                return SLOT if tag == "tensor" else ...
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
            case ["array" | "scalar" as tag, name]:
                return self.array(name) if tag == "array" else self.array(name)[()]
        raise FileFormatError(f"{data!r:.60} is no value")


def checked_outputs(
    op: Op, specs: Sequence[TensorSpec], attrs: Attrs, count: int
) -> tuple[TensorSpec, ...]:
    """The specs of the `count` outputs of a node in a file. `infer` is what checks it."""
    try:
        if not all(-(2**63) <= n < 2**64 for n in leaves([*attrs.values()]) if type(n) is int):
            raise FileFormatError("an integer among its attributes has over 64 bits")
        hash(tuple(attrs.values()))
        # An `unstack` is counted first, as its `infer` would make a tuple as long as the axis.
        if op.name == "unstack" and specs[0].dims[0] != count:
            raise FileFormatError(f"it has {specs[0].dims[0]} outputs and not {count}")
        if len(outputs := op.output_specs(specs, attrs)) != count:
            raise FileFormatError(f"it has {len(outputs)} outputs and not {count}")
    except Exception as error:
        inputs = ", ".join(map(str, specs[:8]))
        raise FileFormatError(f"the node {op.name}({inputs}) is invalid: {error!s:.300}") from None
    return outputs


def encode_spec(spec: TensorSpec) -> list[Any]:
    if _too_large(spec.shape or ()):
        raise ShapeError(f"save: {spec} is over the limit of {MAX_ELEMENTS} elements")
    return [spec.dtype.name, spec.shape]


def decode_spec(data: Any) -> TensorSpec:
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
    raise FileFormatError(f"{data!r:.60} is no dtype and shape")


def _too_large(shape: Iterable[int | None]) -> bool:
    return math.prod([n or 1 for n in shape]) > MAX_ELEMENTS


def _are_fields(names: Any) -> bool:
    """Whether they can be attributes without changing how an object works."""
    reserved = ("_fields", "_make", "_asdict", "_replace")
    return all(
        type(name) is str
        and name.isidentifier()
        and not (keyword.iskeyword(name) or name.startswith("__") or name in reserved)
        for name in names
    ) and len(set(names)) == len(names)
