"""`save`: a graph as a document and arrays."""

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

_NESTED_BACKWARDS = 2 * MAX_BACKWARD_ORDER  # of any functions


def save(graph: Graph, path: Path) -> None:
    """Write a graph, with the values that its variables have now, to one safetensors file.

    The save is atomic. Custom gradients are kept; custom ops are stored by name, for `load`.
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
    def __init__(self) -> None:
        super().__init__()
        self._specs: dict[TensorSpec, int] = {}
        self._locations: dict[Location | None, int] = {}
        self._variables: dict[Variable, int] = {}
        self._custom_ops: dict[str, CustomOp] = {}
        self._open_backwards: list[str] = []
        self._depth = 0

    def document(self, graph: Graph) -> dict[str, Any]:
        document = {
            "name": str(graph.name),
            "parameters": [[str(p.name), self.value(dict(p.attrs))] for p in graph.parameters],
            "arguments": self.value(graph._arguments),
            "names": list(graph._names),
            "results": self.value(graph._results),
            "idle": list(graph._idle),
            **self._closure(graph, [self.array(x) for x in graph._captures]),
        }
        for variable, index in self._variables.items():
            self.arrays[f"variable.{index}"] = np.asarray(variable.value._data)
        return document | {
            "variables": len(self._variables),
            "generators": [i for x, i in self._variables.items() if type(x) is Stream],
            "assignments_refuse_gradients": True,
            "custom_ops": list(self._custom_ops),
            "specs": list(map(encode_spec, self._specs)),
            # Only the file's name, as its folders say more about the author than about the graph.
            "locations": [x and [PurePath(x.file).name, *x[1:]] for x in self._locations],
        }

    def value(self, x: Any) -> Any:
        if type(x) is Program:
            return ["program", self._program(x)]
        if isinstance(x, CustomOp):
            other = self._custom_ops.setdefault(x.name, x)
            if other.meaning != x.meaning:
                raise ArgumentError(
                    f"save: two different custom ops are named {x.name!r}, and a file knows them "
                    "only by name; give each its own, with custom_op(..., name=...)"
                )
            return ["custom_op", x.name]
        if isinstance(x, CustomBackward | SavedBackward):
            return ["backward", x.function.name, bool(x.function.surrogate), self._backward(x)]
        return super().value(x)

    def _closure(self, graph: Graph, captures: list[Any]) -> dict[str, Any]:
        return {
            "captures": captures,
            "reads": [_number(self._variables, variable) for variable in graph._reads],
            "writes": [self._variables[variable] for variable in graph._writes],
            "program": self._program(graph._program),
        }

    def _program(self, program: Program) -> dict[str, Any]:
        if self._depth == MAX_NESTING:
            raise ArgumentError(f"save: subgraphs are nested past the limit of {MAX_NESTING}")
        self._depth += 1
        defined = [*program.inputs, *program.constants]
        defined += [value for node in program.nodes for value in node.outputs]
        numbers = {value: number for number, value in enumerate(defined)}

        def specs(values: tuple[int, ...]) -> list[int]:
            return [_number(self._specs, program.specs[value]) for value in values]

        nodes = []
        for op, inputs, attrs, outputs, location in program.nodes:
            try:  # better to fail now than to write a file that `load` refuses
                checked_outputs(op, [program.specs[x] for x in inputs], attrs, len(outputs))
            except FileFormatError as error:
                raise ArgumentError(f"save: {error} (at {location})") from None
            encoded = {name: self.value(x) for name, x in attrs.items()}
            if op is dump_op:
                del encoded["folder"]  # whoever loads the file chooses it
            place = _number(self._locations, location)
            nodes.append([op.name, [numbers[x] for x in inputs], encoded, specs(outputs), place])
        self._depth -= 1
        return {
            "inputs": specs(program.inputs),
            "constants": list(map(self.array, program.constants.values())),
            "nodes": nodes,
            "outputs": [numbers[value] for value in program.outputs],
        }

    def _backward(self, backward: CustomBackward | SavedBackward) -> dict[str, Any] | str:
        """The backward's graph, or the reason why there is none."""
        name, outer = backward.function.name, self._open_backwards
        if outer.count(name) == MAX_BACKWARD_ORDER or len(outer) == _NESTED_BACKWARDS:
            return TOO_DEEP_REASON.format(len(outer))
        saved = backward.saved() if isinstance(backward, CustomBackward) else backward
        if isinstance(graph := saved._graph, str):
            return graph
        sources = saved.sources
        outer.append(name)
        closure = self._closure(graph, [x if type(x) is int else self.array(x) for x in sources])
        outer.pop()
        gradients = graph._results.fill([SLOT] * len(graph.outputs))
        return {"gradients": [x is SLOT for x in gradients], **closure}


def _number(table: dict[K, int], key: K) -> int:
    return table.setdefault(key, len(table))
