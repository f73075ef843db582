"""Hashes a program, and lets a cache entry refer to the program's parts without holding them.

An executable uses the program's constants, which are the user's data. Its steps that run in Python
also use the attributes and source lines of nodes, which may be any objects. None of these is
written to disk. A process that asks for the entry has an equal program, so the entry only says
where in that program each part is.

A *reference* is such a description, made of lists, strings and numbers so that JSON can hold it.
"""

import functools
import hashlib
import json
from collections.abc import Hashable
from typing import Any, final

import numpy as np

from unified_api.backends.native.ir.constants import without_repeats
from unified_api.core import OPS, Attrs, DType, Node, Program, TensorSpec, dtypes
from unified_api.core.context import USERS_OPS
from unified_api.core.source import Location

DTYPES_BY_NAME: dict[str, DType] = {dtype.name: dtype for dtype in dtypes.ALL}

_MAX_STACKED_SCALARS = 1 << 18  # a larger array is not the stack of scalars that packing makes


class NotCacheable(Exception):
    """A program or its executable depends on something that no entry can or may describe."""


@final
class ProgramIndex:
    """Numbers the parts of a program and of its nested programs, in a fixed order.

    Attributes:
        digest: A hash of all in the program that compiling it can depend on.

    Raises:
        NotCacheable: If compiling the program may run a user's code, which no hash would cover.
    """

    def __init__(self, program: Program) -> None:
        self._nodes: list[Node] = []
        self._constants: list[np.ndarray] = []
        self._locations: dict[Location | None, int] = {}
        self._objects: dict[Hashable, int] = {}  # the attributes that are not plain data
        self._digests: dict[Program, str] = {}
        self.digest = self._program_digest(program)

    def _program_digest(self, program: Program) -> str:
        if program in self._digests:
            return self._digests[program]
        locations = self._locations
        nodes: list[Any] = []
        for node in program.nodes:
            op, inputs, attrs, outputs, location = node
            if op in USERS_OPS:
                raise NotCacheable
            line = locations.setdefault(location, len(locations))
            described = self._describe_attrs(node) if attrs else None
            nodes.append((op.name, inputs, outputs, line, described))
        self._nodes += program.nodes
        self._constants += program.constants.values()
        specs = {spec: number for number, spec in enumerate(dict.fromkeys(program.specs))}
        description = [
            [(spec.dtype.name, spec.dims) for spec in specs],
            [specs[spec] for spec in program.specs],
            program.inputs,
            program.outputs,
            [(value, _array_digest(array)) for value, array in program.constants.items()],
            nodes,
        ]
        text = json.dumps(description, check_circular=False, default=int)  # for NumPy's integers
        self._digests[program] = hashlib.sha256(text.encode()).hexdigest()
        return self._digests[program]

    def _describe_attrs(self, node: Node) -> list[Any]:
        """Return a node's attributes as JSON's data, in which unequal attributes are unequal."""
        op = node.op
        # The compiler drops such an op or leaves it to Python. All that matters about an object
        # among its attributes is which other objects it equals.
        may_hold_objects = not op.definition and (op.transparent or op.host or op.error)

        def describe(x: Any) -> Any:
            if x is None or type(x) in (int, bool, str):
                return x
            if type(x) is tuple:
                return list(map(describe, x))
            if type(x) is Program:
                return {"program": self._program_digest(x)}
            if isinstance(x, tuple):
                return {type(x).__qualname__: list(map(describe, x))}
            if type(x) in (float, TensorSpec) or isinstance(x, np.dtype):
                return {type(x).__name__: str(x)}
            if may_hold_objects:
                return {"object": self._objects.setdefault(x, len(self._objects))}
            raise NotCacheable

        return [(name, describe(value)) for name, value in node.attrs.items()]

    # Constants

    def refer_to_constant(self, array: np.ndarray) -> list[Any] | None:
        """Return a reference to an array that came from the constants of a lowered program.

        The result is `None` for an array that the compiler made up, which an entry may hold.

        Raises:
            NotCacheable: If the array may have been computed from the user's arrays.
        """
        reference = self._constants_by_digest.get(_array_digest(array))
        if reference:
            return reference
        if array.dtype in dtypes.FLOATING and array.size <= _MAX_STACKED_SCALARS:
            numbers = {bits: i for i, bits in enumerate(_bits(self._scalars(array.dtype)))}
            positions = list(map(numbers.get, _bits(array)))
            if None not in positions:
                return ["scalars", array.dtype.name, positions]
        if self._has_data and _is_data(array):
            raise NotCacheable
        return None

    def constant(self, reference: list[Any]) -> np.ndarray:
        """Return the array, in row-major order, for a result of `refer_to_constant`."""
        match reference:
            case ["scalars", dtype, numbers]:
                scalars: np.ndarray = self._scalars(DTYPES_BY_NAME[dtype])[numbers]
                return scalars
            case _:
                part, number = reference
                return without_repeats(_parts(self._constants[number])[part])

    @functools.cached_property
    def _constants_by_digest(self) -> dict[str, list[Any]]:
        return {
            _array_digest(without_repeats(part)): [name, number]
            for number, array in enumerate(self._constants)
            if array.size > 1
            for name, part in _parts(array).items()
        }

    @functools.cached_property
    def _has_data(self) -> bool:
        return any(map(_is_data, self._constants))

    def _scalars(self, dtype: DType) -> np.ndarray:
        """Return the numbers of one dtype that the program has as constants with no axes."""
        own = [x for x in self._constants if not x.ndim and x.dtype == dtype]
        return np.array(own, dtype)

    # Nodes

    def refer_to_node(self, node: Node) -> list[Any]:
        """Return a reference to the op, attributes and source line of a lowered program's node.

        Raises:
            NotCacheable: If the compiler has made an attribute that is not plain data.
        """
        if node.location not in self._locations and node.location is not None:
            raise NotCacheable
        line = self._locations.get(node.location)
        attrs: int | dict[str, Any] | None
        attrs = self._node_numbers.get((node.op, *node.attrs.items()))
        if attrs is None:
            attrs = {name: _encode(value) for name, value in node.attrs.items()}
        return [node.op.name, attrs, line]

    def node(self, reference: list[Any]) -> Node:
        """Return a node with no inputs or outputs, for a result of `refer_to_node`."""
        name, encoded, line = reference
        if name not in OPS:  # its module has not been imported
            raise NotCacheable
        attrs: Attrs
        if type(encoded) is int:
            attrs = self._nodes[encoded].attrs
        else:
            attrs = {name: _decode(value) for name, value in encoded.items()}
        return Node(OPS[name], (), attrs, (), None if line is None else self._lines[line])

    @functools.cached_property
    def _node_numbers(self) -> dict[Hashable, int]:
        nodes = enumerate(self._nodes)
        return {(node.op, *node.attrs.items()): number for number, node in nodes if node.attrs}

    @functools.cached_property
    def _lines(self) -> list[Location | None]:
        return list(self._locations)


def _array_digest(array: np.ndarray) -> str:
    """Return a hash of an array's dtype, shape, values and broadcast axes."""
    distinct = without_repeats(array)
    digest = hashlib.sha256(f"{array.dtype.name}{array.shape}{distinct.shape}".encode())
    digest.update(distinct.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _bits(array: np.ndarray) -> list[int]:
    """Return each element's bits, which tell apart the two zeros and make a NaN equal itself."""
    bits: list[int] = array.reshape(-1).view(f"u{array.itemsize}").tolist()
    return bits


def _parts(array: np.ndarray) -> dict[str, np.ndarray]:
    """Return the arrays that native code may read for a constant, by name."""
    if array.dtype in dtypes.COMPLEX:
        return {"whole": array, "real": array.real, "imag": array.imag}
    return {"whole": array}


def _is_data(array: np.ndarray) -> bool:
    """Return whether a constant is more than one number repeated, a range or an identity."""
    if array.ndim == 2 and np.array_equal(array, np.eye(*array.shape, dtype=bool)):
        return False
    values = without_repeats(array).reshape(-1)
    if array.dtype in dtypes.INTEGRAL:
        return bool(np.diff(values, 2).any())
    return bool((values != values[:1]).any())


def _encode(x: Any) -> Any:
    """Return an attribute that the compiler has made as JSON's data."""
    if x is None or type(x) in (int, bool, str):
        return x
    if type(x) is tuple:
        return list(map(_encode, x))
    if isinstance(x, np.dtype):
        return {"dtype": x.name}
    # A lowered check holds the function that makes the original check's error.
    for op in list(OPS.values()):
        if op.error is x:
            return {"error of": op.name}
    raise NotCacheable


def _decode(x: Any) -> Any:
    match x:
        case list():
            return tuple(map(_decode, x))
        case {"dtype": name}:
            return DTYPES_BY_NAME[name]
        case {"error of": name} if name in OPS:
            return OPS[name].error
        case dict():
            raise NotCacheable
    return x
