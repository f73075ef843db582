"""`save`, which writes a graph to a file as named arrays and a *document* of JSON about them.

`reader.py` reads such a file. A *backward* is the gradient function that a user gave to
`custom_gradient`, and is saved as a graph of its own. A graph's *captures* are the tensors that its
function closed over.
"""

from collections.abc import Hashable
from pathlib import PurePath
from typing import Any, TypeVar, final

import numpy as np

from unified_api.core import Location, Program, TensorSpec
from unified_api.core.static import SLOT
from unified_api.errors import ArgumentError, ArgumentTypeError, FileFormatError
from unified_api.ops.random.generator import Stream
from unified_api.ops.variable import Variable
from unified_api.tracing.debug.effects import dump_op
from unified_api.tracing.files import container
from unified_api.tracing.files.container import Path
from unified_api.tracing.files.values import MAX_NESTING, ValueWriter, checked_outputs, encode_spec
from unified_api.tracing.graph import Graph
from unified_api.tracing.nested.custom_gradient import (
    MAX_BACKWARD_ORDER,
    TOO_DEEP_REASON,
    CustomBackward,
    SavedBackward,
)
from unified_api.tracing.nested.custom_op import CustomOp

K = TypeVar("K", bound=Hashable)

# A backward may call a `custom_gradient` function, whose backward must be saved too, and so on
# without end. `MAX_BACKWARD_ORDER` limits that nesting for each function. A backward may define
# a new function each time, so this limits the nesting of all functions together.
_MAX_NESTED_BACKWARDS = 2 * MAX_BACKWARD_ORDER


def save(graph: Graph, path: Path) -> None:
    """Write a graph, with the values that its variables have now, to one safetensors file.

    `load` reads the file without the Python code that was traced. The backward of a
    `custom_gradient` is saved as a graph. A custom op or a bridged function is saved only by name,
    so `load` must be given it.

    Args:
        graph: The graph, such as `function(f).trace(...)` returns.
        path: The file to write. A file that is already there is replaced only once the new one is
            whole. A link is replaced and not followed.

    Raises:
        ArgumentTypeError: If `graph` is not a `Graph`, or if it has a static argument or an
            attribute that is not plain data, such as a function.
        ArgumentError: If two different custom ops have the same name, the graph is nested too
            deeply or is too large for the format, or `path` is not a regular file.
        ShapeError: If a tensor has more than `2**48` elements.
        OSError: If the file cannot be written.

    Example:
        >>> import tempfile
        >>> graph = ua.function(lambda x: 2 * x).trace(ua.TensorSpec((None,), ua.float32))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     ua.save(graph, f"{folder}/double.safetensors")
        ...     loaded = ua.load(f"{folder}/double.safetensors")
        >>> loaded([1.0, 2.0])
        Tensor([2., 4.], dtype=float32)
    """
    if not isinstance(graph, Graph):
        raise ArgumentTypeError(
            f"save needs a ua.Graph, got a {type(graph).__name__}; get one from "
            "ua.function(f).trace(...), or use ua.save_state for a tree of tensors"
        )
    writer = _GraphWriter()
    try:
        document = writer.document(graph)
    except RecursionError:
        raise ArgumentError("save: the graph's arguments are nested too deeply") from None
    container.write(path, "graph", document, writer.arrays)


@final
class _GraphWriter(ValueWriter):
    """Encodes one graph. Beyond plain values, it can encode programs, custom ops and backwards."""

    def __init__(self) -> None:
        super().__init__()
        # The tables that programs refer to, each with the index of every entry.
        self._specs: dict[TensorSpec, int] = {}
        self._locations: dict[Location | None, int] = {}
        self._variables: dict[Variable, int] = {}
        self._custom_ops: dict[str, CustomOp] = {}
        # What encloses the part that is being written.
        self._enclosing_backwards: list[str] = []  # by the names of their functions
        self._depth = 0  # the number of enclosing programs

    def document(self, graph: Graph) -> dict[str, Any]:
        """Return the graph's document, and collect the arrays that it names in `self.arrays`."""
        document = {
            "name": str(graph.name),
            "parameters": [[str(p.name), self.value(dict(p.attrs))] for p in graph.parameters],
            "arguments": self.value(graph._arguments),
            "names": list(graph._names),
            "results": self.value(graph._results),
            "idle": list(graph._idle),
            **self._closure(graph, [self.array(x) for x in graph._captures]),
        }
        # The tables are complete only now.
        for variable, index in self._variables.items():
            self.arrays[f"variable.{index}"] = np.asarray(variable.value._data)
        return document | {
            "variables": len(self._variables),
            "generators": [i for x, i in self._variables.items() if type(x) is Stream],
            "assignments_refuse_gradients": True,
            "custom_ops": list(self._custom_ops),
            "specs": list(map(encode_spec, self._specs)),
            "locations": list(map(_encode_location, self._locations)),
        }

    def value(self, x: Any) -> Any:
        """Return `x`, such as an op's attribute, as data that `json.dumps` can write."""
        if type(x) is Program:
            return ["program", self._program(x)]
        if isinstance(x, CustomOp):
            namesake = self._custom_ops.setdefault(x.name, x)
            if namesake.meaning != x.meaning:
                raise ArgumentError(
                    f"save: two different custom ops are named {x.name!r}, and a file knows them "
                    "only by name; give each its own, with custom_op(..., name=...)"
                )
            return ["custom_op", x.name]
        if isinstance(x, CustomBackward | SavedBackward):
            return ["backward", x.function.name, bool(x.function.surrogate), self._backward(x)]
        return super().value(x)

    def _closure(self, graph: Graph, captures: list[Any]) -> dict[str, Any]:
        """Encode the program of a graph or a backward, with its variables and encoded captures."""
        return {
            "captures": captures,
            "reads": [_index_in(self._variables, variable) for variable in graph._reads],
            "writes": [self._variables[variable] for variable in graph._writes],
            "program": self._program(graph._program),
        }

    def _program(self, program: Program) -> dict[str, Any]:
        """Encode a program. Its specs and source locations become indices into the tables."""
        if self._depth == MAX_NESTING:
            raise ArgumentError(f"save: subgraphs are nested past the limit of {MAX_NESTING}")
        self._depth += 1
        # A file numbers the values in the order in which they are defined, with no gaps.
        defined = [*program.inputs, *program.constants]
        defined += [value for node in program.nodes for value in node.outputs]
        numbers = {value: number for number, value in enumerate(defined)}

        def spec_indices(values: tuple[int, ...]) -> list[int]:
            return [_index_in(self._specs, program.specs[value]) for value in values]

        nodes = []
        for op, inputs, attrs, outputs, location in program.nodes:
            try:  # it is better to fail now than to write a file that `load` refuses
                checked_outputs(op, [program.specs[x] for x in inputs], attrs, len(outputs))
            except FileFormatError as error:
                raise ArgumentError(f"save: {error} (at {location})") from None
            encoded_attrs = {name: self.value(x) for name, x in attrs.items()}
            if op is dump_op:
                del encoded_attrs["folder"]  # whoever loads the file chooses the folder
            operands = [numbers[value] for value in inputs]
            location_index = _index_in(self._locations, location)
            nodes.append([op.name, operands, encoded_attrs, spec_indices(outputs), location_index])
        self._depth -= 1
        return {
            "inputs": spec_indices(program.inputs),
            "constants": list(map(self.array, program.constants.values())),
            "nodes": nodes,
            "outputs": [numbers[value] for value in program.outputs],
        }

    def _backward(self, backward: CustomBackward | SavedBackward) -> dict[str, Any] | str:
        """Encode the backward of a `custom_gradient`, or return why it cannot be saved."""
        name = backward.function.name
        enclosing = self._enclosing_backwards
        if enclosing.count(name) == MAX_BACKWARD_ORDER or len(enclosing) == _MAX_NESTED_BACKWARDS:
            return TOO_DEEP_REASON.format(len(enclosing))
        saved = backward.saved() if isinstance(backward, CustomBackward) else backward
        graph = saved._graph
        if isinstance(graph, str):  # the reason why the backward has no graph
            return graph
        # A capture is a position among the inputs of the `custom_gradient` node, or else a tensor.
        captures = [x if type(x) is int else self.array(x) for x in saved.sources]
        enclosing.append(name)
        closure = self._closure(graph, captures)
        enclosing.pop()
        gradients = graph._results.fill([SLOT] * len(graph.outputs))
        return {"gradients": [x is SLOT for x in gradients], **closure}


def _index_in(table: dict[K, int], key: K) -> int:
    """Return the index of `key` in a table, to which it is added if it is new."""
    return table.setdefault(key, len(table))


def _encode_location(location: Location | None) -> list[Any] | None:
    if location is None:
        return None
    file, line, backward_of = location
    # The source file's folders are left out, since they say more about the author than the graph.
    return [PurePath(file).name, line, backward_of]
