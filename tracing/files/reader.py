"""`load`, which makes a graph from the arrays and the JSON *document* in a file that `save` wrote.

Nothing in the document is trusted. Each part is checked as it is read, and each node must pass its
op's own type check, so a graph that loads is as consistent as one that was traced.
"""

import contextvars
import os
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeVar, final

import numpy as np

from unified_api._migration.graphs import upgrade_document
from unified_api.core import OPS, ImmediateContext, Node, Program, Tensor, TensorSpec, make_spec
from unified_api.core.immediate import current_backend
from unified_api.core.source import Location
from unified_api.core.spec import refines
from unified_api.core.static import SLOT, Template, split
from unified_api.errors import ArgumentTypeError, FileFormatError
from unified_api.ops.random.generator import Stream
from unified_api.ops.tensor.conversion import to_tensor
from unified_api.ops.variable import Variable
from unified_api.tracing import records
from unified_api.tracing.debug.effects import dump_op
from unified_api.tracing.files import container
from unified_api.tracing.files.container import Arrays, Path, expect
from unified_api.tracing.files.values import MAX_NESTING, ValueReader, checked_outputs, decode_spec
from unified_api.tracing.graph import Graph, Parameter
from unified_api.tracing.nested.custom_gradient import CustomGradient, SavedBackward, SavedFunction
from unified_api.tracing.nested.custom_op import Code, CustomOp

T = TypeVar("T")


def load(
    path: Path,
    ops: Iterable[Code] | Mapping[str, Code] = (),
    *,
    types: Iterable[type] = (),
    dump_to: Path | None = None,
) -> Graph:
    """Read a graph that `save` wrote. Nothing that the file names is imported or run as code.

    Args:
        path: The file to read.
        ops: The custom ops and bridged functions that the graph uses, since a file holds only their
            names. Pass a list of them, or a dict from each name in the file to its op.
        types: The named tuple classes and dataclasses to use in the graph's arguments and results.
            A class is matched by its name and fields. Where none matches, the graph accepts any
            class with the same fields, and returns a stand-in with those fields.
        dump_to: The folder that the graph's calls of `debug.dump` write to. A graph with such a
            call needs this, because a file may not choose where to write.

    Returns:
        The graph. Its `variables` are new ones, which hold the saved values.

    Raises:
        FileFormatError: If the file is damaged, is not a graph, comes from a newer release, or
            needs an op or a `dump_to` that was not given.
        ArgumentTypeError: If `ops` or `types` holds anything else, or two ops have the same name.
        OSError: If the file cannot be read.
    """
    custom_ops = _custom_ops_by_name(ops)
    classes = list(types)
    for cls in classes:
        if not isinstance(cls, type) or records.fields_of(cls) is None:
            raise ArgumentTypeError(
                f"load: `types` must hold named tuple classes or dataclasses, got {cls!r}"
            )
    folder = None if dump_to is None else os.fspath(dump_to)
    backend = current_backend()

    def read() -> Graph:
        with container.reading(path, "graph") as (document, arrays), ImmediateContext(backend):
            try:
                return _GraphReader(document, arrays, custom_ops, classes, folder).graph()
            except FileFormatError:
                raise
            except (ValueError, TypeError, OverflowError, RecursionError) as error:
                raise FileFormatError(f"it holds a malformed value: {error!s:.200}") from None

    # In a fresh context, so that the graph's variables do not belong to a trace around this call.
    return contextvars.Context().run(read)


def _custom_ops_by_name(ops: Any) -> dict[str, CustomOp]:
    """Return the `ops` argument of `load` as a dict. It may be one op, an iterable or a mapping."""
    if callable(ops):
        ops = [ops]
    named = ops.items() if isinstance(ops, Mapping) else [(None, x) for x in ops]
    found: dict[str, CustomOp] = {}
    for name, given in named:
        op = getattr(given, "_op", given)  # a function from `from_jax` or `from_torch` holds its op
        if isinstance(op, CustomGradient):
            continue  # it is not needed, since the file holds its backward as a graph
        if not isinstance(op, CustomOp):
            raise ArgumentTypeError(f"load: `ops` must hold what ua.custom_op returns, got {op!r}")
        name = op.name if name is None else name
        if found.setdefault(name, op) is not op:
            raise ArgumentTypeError(f"load: two of `ops` are named {name!r}; pass only one")
    return found


@final
class _GraphReader(ValueReader):
    """Decodes one graph. Beyond plain values, it can decode programs, custom ops and backwards.

    A backward is the gradient function that a user gave to `custom_gradient`.
    """

    def __init__(
        self,
        document: Any,
        arrays: Arrays,
        custom_ops: dict[str, CustomOp],
        classes: list[type],
        dump_folder: str | None,
    ) -> None:
        super().__init__(arrays, classes)
        self._custom_ops = custom_ops
        self._dump_folder = dump_folder
        self._depth = 0  # how many programs enclose the part that is being read
        self._tensors: dict[str, Tensor] = {}  # by the name of the array

        variable_count = _field(document, "variables", int)
        values = [self.array(f"variable.{i}") for i in range(variable_count)]
        document = self._document = upgrade_document(document, variable_count)
        self._assignments_refuse_gradients = _field(document, "assignments_refuse_gradients", bool)

        needed = [expect(x, str, "an op's name") for x in _field(document, "custom_ops", list)]
        missing = [name for name in needed if name not in custom_ops]
        if missing:
            raise FileFormatError(
                f"it needs the custom ops {missing}, whose code no file holds; "
                "pass them as ua.load(path, ops=[...])"
            )

        # The tables that programs refer to by index.
        self._specs = list(map(decode_spec, _field(document, "specs", list)))
        self._locations = list(map(_decode_location, _field(document, "locations", list)))
        generators = _field(document, "generators", list)
        self._variables = [
            Stream(x) if _fits_a_generator(x) and index in generators else Variable(x)
            for index, x in enumerate(values)
        ]

    def graph(self) -> Graph:
        """Return the file's graph, after checking that its parts fit one another."""
        document = self._document
        captures = tuple(map(self._tensor, _field(document, "captures", list)))
        program, reads, writes = self._closure(document, captures)
        arguments = self._template(document, "arguments")
        results = self._template(document, "results")
        match arguments.structure.unflatten(arguments.leaves):
            case (tuple(), dict()):
                pass
            case _:
                raise FileFormatError("its arguments are not a pair of a tuple and a dict")
        parameters = _field(document, "parameters", list)
        input_count = len(program.inputs) - len(captures) - len(reads)
        if not len(parameters) == arguments.slots == input_count:
            raise FileFormatError("its parameters, arguments and inputs differ in number")
        if results.slots + len(writes) != len(program.outputs):
            raise FileFormatError("its results and outputs differ in number")
        names = [expect(x, str, "a parameter's name") for x in _field(document, "names", list)]
        return Graph(
            name=_field(document, "name", str),
            parameters=tuple(map(self._parameter, parameters, program.input_specs)),
            _program=program,
            _arguments=arguments,
            _results=results,
            _captures=captures,
            _reads=reads,
            _writes=writes,
            _names=tuple(names),
            _idle=_look_up(range(results.slots), _field(document, "idle", list), "result"),
            _assignments_refuse_gradients=self._assignments_refuse_gradients,
        )

    def value(self, data: Any) -> Any:
        match data:
            case ["program", program]:
                return self._program(program)
            case ["custom_op", str(name)] if name in self._custom_ops:
                return self._custom_ops[name]
            case ["backward", str(name), bool(surrogate), str(reason)]:  # why it was not saved
                return SavedBackward(SavedFunction(name, surrogate), reason)
            case ["backward", str(name), bool(surrogate), dict(closure)]:
                return self._backward(SavedFunction(name, surrogate), closure)
        return super().value(data)

    def _template(self, data: Any, key: str) -> Template:
        """Return the tree of arguments or results in `data[key]`, with a slot for each tensor."""
        return expect(self.value(_field(data, key, list)), Template, f"its {key}")

    def _tensor(self, name: Any) -> Tensor:
        """Return the array with this name as a tensor, which is the same tensor at every use."""
        array = self.array(name)
        if name not in self._tensors:
            self._tensors[name] = to_tensor(array)
        return self._tensors[name]

    def _parameter(self, data: Any, spec: TensorSpec) -> Parameter:
        match data:
            case [str(name), attrs]:
                attrs = expect(self.value(attrs), dict, "a parameter's attributes")
                return Parameter(name, spec, MappingProxyType(attrs))
        raise FileFormatError(f"{data!r:.60} is not a valid parameter")

    def _closure(
        self, data: Any, captures: Sequence[Tensor | int]
    ) -> tuple[Program, tuple[Variable, ...], tuple[Variable, ...]]:
        """Return the program of a graph or a backward, and the variables that it reads and writes.

        The program's last inputs must fit `captures` and then the variables that it reads. Its last
        outputs must fit the variables that it writes.
        """
        program = self._program(_field(data, "program", dict))
        reads = _look_up(self._variables, _field(data, "reads", list), "variable")
        writes = _look_up(self._variables, _field(data, "writes", list), "variable")
        if len({*reads, *writes}) != len(reads) or len(set(writes)) != len(writes):
            raise FileFormatError("a variable is listed twice, or is written but not read")
        inputs_fit = _ends_with_specs_of(program.input_specs, [*captures, *reads])
        if not inputs_fit or not _ends_with_specs_of(program.output_specs, writes):
            raise FileFormatError("a captured tensor or a variable does not fit its program")
        return program, reads, writes

    def _backward(self, function: SavedFunction, data: Any) -> SavedBackward:
        """Return the backward of a `custom_gradient`, a graph from cotangents to gradients."""
        # A capture is an array's name, or else a position among the inputs of the node.
        sources = [x if type(x) is int else self._tensor(x) for x in _field(data, "captures", list)]
        program, reads, writes = self._closure(data, sources)
        flags = [expect(x, bool, "a gradient's flag") for x in _field(data, "gradients", list)]
        if flags.count(True) + len(writes) != len(program.outputs):
            raise FileFormatError(
                f"the backward of {function.name!r} gives the wrong number of gradients"
            )
        cotangent_count = len(program.inputs) - len(sources) - len(reads)
        cotangent_specs = program.input_specs[:cotangent_count]
        args = (SLOT,) * cotangent_count
        gradients = [SLOT if has_gradient else None for has_gradient in flags]
        graph = Graph(
            name=f"backward of {function.name}",
            parameters=tuple(Parameter("cotangent", spec, {}) for spec in cotangent_specs),
            _program=program,
            _arguments=split((args, {})).template,
            _results=split(gradients).template,
            _captures=(),
            _reads=reads,
            _writes=writes,
            _assignments_refuse_gradients=self._assignments_refuse_gradients,
        )
        return SavedBackward(function, graph, sources)

    def _program(self, data: Any) -> Program:
        """Return the program that a part of the document encodes, after checking every node."""
        if self._depth == MAX_NESTING:
            raise FileFormatError(f"its subgraphs are nested past the limit of {MAX_NESTING}")
        self._depth += 1
        # Values are numbered as they are defined, so none can be used early or be defined twice.
        specs = list(_look_up(self._specs, _field(data, "inputs", list), "spec"))
        inputs = tuple(range(len(specs)))
        arrays = [self.array(name) for name in _field(data, "constants", list)]
        constants = dict(enumerate(arrays, start=len(specs)))
        specs += [make_spec(array.shape, array.dtype) for array in arrays]
        nodes = tuple([self._node(node, specs) for node in _field(data, "nodes", list)])
        outputs = _look_up(range(len(specs)), _field(data, "outputs", list), "value")
        self._depth -= 1
        return Program(tuple(specs), inputs, MappingProxyType(constants), nodes, outputs)

    def _node(self, data: Any, specs: list[TensorSpec]) -> Node:
        """Return a node, and append its outputs to `specs`, the specs of the values so far."""
        match data:
            case [str(name), list(inputs), dict(encoded_attrs), list(spec_indices), location_index]:
                pass
            case _:
                raise FileFormatError(f"{data!r:.60} is not a valid node")
        if name not in OPS:
            raise FileFormatError(
                f"it uses the unknown op {name!r:.60}; a newer unified-api may have it"
            )
        op = OPS[name]
        if op is dump_op:
            if self._dump_folder is None:
                raise FileFormatError(
                    "it calls ua.debug.dump, and a file may not choose where to write; "
                    "name a folder, with ua.load(path, dump_to=...)"
                )
            encoded_attrs = encoded_attrs | {"folder": self._dump_folder}
        attrs = {key: self.value(x) for key, x in encoded_attrs.items()}
        input_specs = _look_up(specs, inputs, "value")
        inferred = checked_outputs(op, input_specs, attrs, len(spec_indices))
        stated = _look_up(self._specs, spec_indices, "spec")
        if not all(map(refines, inferred, stated)):  # an earlier release may have inferred less
            raise FileFormatError(
                f"{name} gives {inferred!r:.200}, but the file says {stated!r:.200}"
            )
        outputs = tuple(range(len(specs), len(specs) + len(inferred)))
        specs += inferred
        (location,) = _look_up(self._locations, [location_index], "location")
        return Node(op, tuple(inputs), MappingProxyType(attrs), outputs, location)


def _field(data: Any, key: str, kind: type[T]) -> T:
    """Return `data[key]`, after checking that `data` is a dict and the value has this type."""
    fields = expect(data, dict, f"the object that holds {key!r}")
    return expect(fields.get(key), kind, repr(key))


def _look_up(table: Sequence[T], indices: list[Any], what: str) -> tuple[T, ...]:
    """Return the table's entries at indices from a file. `what` names an entry, for the error."""
    for index in indices:
        if type(index) is not int or not 0 <= index < len(table):
            raise FileFormatError(f"it refers to the {what} {index!r:.60}, which is not defined")
    return tuple([table[index] for index in indices])


def _ends_with_specs_of(
    specs: Sequence[TensorSpec], sources: Sequence[Tensor | Variable | int]
) -> bool:
    """Return whether the last of `specs` are those of `sources`.

    An integer stands for an input of a `custom_gradient` node, which that op checks itself.
    """
    if len(specs) < len(sources):
        return False
    pairs = zip(reversed(sources), reversed(specs))
    return all(isinstance(source, int) or source.spec is spec for source, spec in pairs)


def _fits_a_generator(array: np.ndarray) -> bool:
    """Return whether the array could be a generator's state: a seed and a count of draws."""
    return array.shape == (2,) and array.dtype == np.uint64


def _decode_location(data: Any) -> Location | None:
    match data:
        case None:
            return None
        case [str(file), int(line), str() | None as backward_of]:
            return Location(file, line, backward_of)
    raise FileFormatError(f"{data!r:.60} is not a valid location")
