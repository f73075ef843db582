"""`load`: a document and arrays as a graph. Nothing in the document is trusted."""

import contextvars
import os
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeVar, final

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
_Ops = dict[str, CustomOp]


def load(
    path: Path,
    ops: Iterable[Code] | Mapping[str, Code] = (),
    *,
    types: Iterable[type] = (),
    dump_to: Path | None = None,
) -> Graph:
    """The graph that `save` wrote. Nothing that the file names is imported or run as code.

    `ops` are the custom ops and bridges that it names. Its named tuples and dataclasses become
    those of `types` with the same name and fields, or else stand-ins. `graph.variables` are new.
    A graph that calls `debug.dump` needs `dump_to`, as no file may choose where to write.
    """
    custom_ops, classes = _by_name(ops), list(types)
    for cls in classes:
        if not isinstance(cls, type) or records.fields_of(cls) is None:
            raise ArgumentTypeError(f"load: `types` are named tuples or dataclasses, got {cls!r}")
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

    return contextvars.Context().run(read)  # its variables must not belong to a trace around this


def _by_name(ops: Any) -> _Ops:
    ops = [ops] if callable(ops) else ops
    named = ops.items() if isinstance(ops, Mapping) else [(None, x) for x in ops]
    found: _Ops = {}
    for name, given in named:
        op = getattr(given, "_op", given)  # that of `from_jax` or `from_torch`
        if isinstance(op, CustomGradient):
            continue  # the file has its own
        if not isinstance(op, CustomOp):
            raise ArgumentTypeError(f"load: `ops` holds what ua.custom_op returns, got {op!r}")
        name = op.name if name is None else name
        if found.setdefault(name, op) is not op:
            raise ArgumentTypeError(f"load: two of `ops` are named {name!r}; pass only one")
    return found


@final
class _GraphReader(ValueReader):
    def __init__(
        self, document: Any, arrays: Arrays, ops: _Ops, classes: list[type], dump_folder: str | None
    ) -> None:
        super().__init__(arrays, classes)
        count = _field(document, "variables", int)
        values = [self.array(f"variable.{i}") for i in range(count)]
        document = upgrade_document(document, count)
        self._document, self._custom_ops, self._depth = document, ops, 0
        self._dump_folder = dump_folder
        self._refuses = _field(document, "assignments_refuse_gradients", bool)
        names = [expect(x, str, "an op's name") for x in _field(document, "custom_ops", list)]
        if missing := [name for name in names if name not in ops]:
            raise FileFormatError(
                f"it needs the custom ops {missing}, whose code no file holds; "
                "pass them as ua.load(path, ops=[...])"
            )
        self._specs = list(map(decode_spec, _field(document, "specs", list)))
        self._locations = list(map(_location, _field(document, "locations", list)))
        listed = _field(document, "generators", list)
        fitting = [i for i, x in enumerate(values) if x.shape == (2,) and x.dtype == "uint64"]
        streams = [i for i in fitting if i in listed]
        self._variables = [(Stream if i in streams else Variable)(x) for i, x in enumerate(values)]
        self._tensors: dict[str, Tensor] = {}

    def graph(self) -> Graph:
        document = self._document
        captures = tuple(map(self._tensor, _field(document, "captures", list)))
        program, reads, writes = self._closure(document, captures)
        arguments, results = (self._template(document, key) for key in ("arguments", "results"))
        match arguments.structure.unflatten(arguments.leaves):
            case (tuple(), dict()):
                pass
            case _:
                raise FileFormatError("its arguments are no pair of a tuple and a dict")
        declared = _field(document, "parameters", list)
        given = len(program.inputs) - len(captures) - len(reads)
        if not len(declared) == arguments.slots == given:
            raise FileFormatError("its parameters, arguments and inputs differ in number")
        if results.slots + len(writes) != len(program.outputs):
            raise FileFormatError("its results and outputs differ in number")
        parameters = tuple(map(self._parameter, declared, program.input_specs))
        name = _field(document, "name", str)
        listed = _field(document, "names", list)
        names = tuple([expect(x, str, "a parameter's name") for x in listed])
        return Graph(
            name=name,
            parameters=parameters,
            _program=program,
            _arguments=arguments,
            _results=results,
            _captures=captures,
            _reads=reads,
            _writes=writes,
            _names=names,
            _idle=_pick(range(results.slots), _field(document, "idle", list), "result"),
            _assignments_refuse_gradients=self._refuses,
        )

    def value(self, data: Any) -> Any:
        match data:
            case ["program", program]:
                return self._program(program)
            case ["custom_op", str(name)] if name in self._custom_ops:
                return self._custom_ops[name]
            case ["backward", str(name), bool(surrogate), str(reason)]:
                return SavedBackward(SavedFunction(name, surrogate), reason)
            case ["backward", str(name), bool(surrogate), dict(closure)]:
                return self._backward(SavedFunction(name, surrogate), closure)
        return super().value(data)

    def _template(self, data: Any, key: str) -> Template:
        return expect(self.value(_field(data, key, list)), Template, f"its {key}")

    def _tensor(self, name: Any) -> Tensor:
        array = self.array(name)
        if name not in self._tensors:
            self._tensors[name] = to_tensor(array)
        return self._tensors[name]

    def _parameter(self, data: Any, spec: TensorSpec) -> Parameter:
        match data:
            case [str(name), attrs]:
                attrs = expect(self.value(attrs), dict, "a parameter's attributes")
                return Parameter(name, spec, MappingProxyType(attrs))
        raise FileFormatError(f"{data!r:.60} is no parameter")

    def _closure(
        self, data: Any, captures: Sequence[Tensor | int]
    ) -> tuple[Program, tuple[Variable, ...], tuple[Variable, ...]]:
        """A program whose last inputs are captures and variables, and what it reads and writes."""
        program = self._program(_field(data, "program", dict))
        reads = _pick(self._variables, _field(data, "reads", list), "variable")
        writes = _pick(self._variables, _field(data, "writes", list), "variable")
        if len({*reads, *writes}) != len(reads) or len(set(writes)) != len(writes):
            raise FileFormatError("a variable is listed twice, or is written but not read")
        for specs, sources in (
            (program.input_specs, [*captures, *reads]),
            (program.output_specs, writes),
        ):
            known = [(x, y) for x, y in zip(sources[::-1], specs[::-1]) if not isinstance(x, int)]
            if len(specs) < len(sources) or any(x.spec is not spec for x, spec in known):
                raise FileFormatError("a captured tensor or a variable does not fit its program")
        return program, reads, writes

    def _backward(self, function: SavedFunction, data: Any) -> SavedBackward:
        sources = [x if type(x) is int else self._tensor(x) for x in _field(data, "captures", list)]
        program, reads, writes = self._closure(data, sources)
        given = [expect(x, bool, "a gradient's flag") for x in _field(data, "gradients", list)]
        count = len(program.inputs) - len(sources) - len(reads)
        if sum(given) + len(writes) != len(program.outputs):
            raise FileFormatError(f"the backward of {function.name!r} gives the wrong number")
        parameters = tuple(Parameter("cotangent", x, {}) for x in program.input_specs[:count])
        trees: Any = ((SLOT,) * count, {}), [SLOT if flag else None for flag in given]
        arguments, results = (split(tree).template for tree in trees)
        graph = Graph(
            name=f"backward of {function.name}",
            parameters=parameters,
            _program=program,
            _arguments=arguments,
            _results=results,
            _captures=(),
            _reads=reads,
            _writes=writes,
            _assignments_refuse_gradients=self._refuses,
        )
        return SavedBackward(function, graph, sources)

    def _program(self, data: Any) -> Program:
        """Values are numbered as they are defined, so none can be used early or defined twice."""
        if self._depth == MAX_NESTING:
            raise FileFormatError(f"its subgraphs are nested past the limit of {MAX_NESTING}")
        self._depth += 1
        specs = list(_pick(self._specs, _field(data, "inputs", list), "spec"))
        inputs = tuple(range(len(specs)))
        constants = dict(enumerate(map(self.array, _field(data, "constants", list)), len(specs)))
        specs += [make_spec(array.shape, array.dtype) for array in constants.values()]
        nodes = tuple([self._node(node, specs) for node in _field(data, "nodes", list)])
        outputs = _pick(range(len(specs)), _field(data, "outputs", list), "value")
        self._depth -= 1
        return Program(tuple(specs), inputs, MappingProxyType(constants), nodes, outputs)

    def _node(self, data: Any, specs: list[TensorSpec]) -> Node:
        """A node, whose outputs are added to `specs`."""
        match data:
            case [str(name), list(inputs), dict(encoded), list(outputs), place]:
                if name not in OPS:
                    raise FileFormatError(
                        f"it uses the unknown op {name!r:.60}; a newer unified-api may have it"
                    )
            case _:
                raise FileFormatError(f"{data!r:.60} is no node")
        op, first = OPS[name], len(specs)
        if op is dump_op:
            if self._dump_folder is None:
                raise FileFormatError(
                    "it calls ua.debug.dump, and a file may not choose where to write; "
                    "name a folder, with ua.load(path, dump_to=...)"
                )
            encoded = encoded | {"folder": self._dump_folder}
        attrs = {key: self.value(x) for key, x in encoded.items()}
        found = checked_outputs(op, _pick(specs, inputs, "value"), attrs, len(outputs))
        stated = _pick(self._specs, outputs, "spec")
        if not all(map(refines, found, stated)):  # an earlier release may have inferred less
            raise FileFormatError(f"{name} gives {found!r:.200}, but the file says {stated!r:.200}")
        specs += found
        (location,) = _pick(self._locations, [place], "location")
        targets = tuple(range(first, len(specs)))
        return Node(op, tuple(inputs), MappingProxyType(attrs), targets, location)


def _field(data: Any, key: str, kind: type[T]) -> T:
    return expect(expect(data, dict, f"what holds {key!r}").get(key), kind, repr(key))


def _pick(table: Sequence[T], indices: list[Any], what: str) -> tuple[T, ...]:
    for index in indices:
        if type(index) is not int or not 0 <= index < len(table):
            raise FileFormatError(f"it refers to the {what} {index!r:.60}, which is not defined")
    return tuple([table[index] for index in indices])


def _location(data: Any) -> Location | None:
    match data:
        case None:
            return None
        case [str(file), int(line), str() | None as backward_of]:
            return Location(file, line, backward_of)
    raise FileFormatError(f"{data!r:.60} is no location")
