"""Shortcuts: generated functions that make a repeated call of a `function` in a microsecond or two.

The general path of a call flattens the arguments, builds a key, and looks up a graph. A *shortcut*
is Python code that is written for one graph and one backend. It tests that the general path would
have chosen them, runs the graph's guards, and calls the compiled kernel:

    def generated(args, kwargs):
        context = current()
        if type(context) is not ImmediateContext or ...: return NO_MATCH
        if len(args) != 1: return NO_MATCH
        node0, = args
        ...  # test the type, shape and dtype of `node0`, and call its array `array1`
        if first_failure(args, kwargs) is not None: return NO_MATCH
        output2, = kernel(array1)
        ...  # wrap `output2` in a tensor, and return it

A shortcut never decides anything new. At any difference it returns `NO_MATCH`, having changed
nothing, and the call takes the general path. As in the guards, the user's values reach the code as
global objects, and never as text.
"""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, final

import numpy as np

from unified_api.core import (
    Cell,
    ImmediateContext,
    Tensor,
    TensorSpec,
    WeakScalar,
    current,
    dtypes,
    jax_traces,
)
from unified_api.core.backend import compiled
from unified_api.core.context import run_under
from unified_api.core.jax_traces import jax_trace
from unified_api.core.memory import all_unaliased
from unified_api.core.other_threads import open_followers
from unified_api.core.static import SLOT
from unified_api.core.trees import Structure, flatten, registry, structure_key
from unified_api.tracing.function import settings
from unified_api.tracing.function.cache import GuardedGraph, Shortcut
from unified_api.tracing.function.dynamic import DynamicArguments
from unified_api.tracing.function.signature import FlatCall, array_as_tensor, key_of_static_leaf
from unified_api.tracing.graph import calls_back
from unified_api.tracing.guards.lookups import define_function
from unified_api.tracing.guards.monitor import is_monitored

NO_MATCH = object()

# With more leaves, compiling the shortcut would be a noticeable pause.
_MAX_LEAVES = 256
# Only flattening can match a registered class, and a shortcut that then fails has wasted that time.
_MAX_FLATTENED_NODES = 32
# Up to this many arrays, a chain of `is` finds an object among them sooner than a set of ids does.
_MAX_IDENTITY_TESTS = 4
# Copying a variable of up to this size is quicker than lending its array to the kernel.
_MAX_COPIED_BYTES = 1 << 14
_MAX_DISPLAY_DEPTH = 50  # Python's parser limits the nesting of brackets
_NUMBER_TYPES = {dtype: cls for cls, dtype in dtypes.DEFAULTS.items()}


class CallOptions(NamedTuple):
    """What a shortcut needs to know of its `function`.

    Attributes:
        backend: The `backend` argument, as the user gave it.
        context: The context of that backend, or `None` if the function runs on the current backend.
        dynamic: The arguments whose Python numbers are traced, if there are any.
    """

    backend: object
    context: ImmediateContext | None
    dynamic: DynamicArguments | None


def write_shortcut(cached: GuardedGraph, call: FlatCall, options: CallOptions) -> Shortcut | None:
    """Return a shortcut for calls like this one, or `None` if they must take the general path.

    The call must have found `cached`, and the immediate context that it runs in must be current.
    """
    if len(call.leaves) > _MAX_LEAVES:
        return None
    try:
        return _ShortcutWriter(cached, call, options).finish()
    except _NoShortcut:
        return None


class _NoShortcut(Exception):
    """The arguments hold something that a shortcut cannot test quickly."""


class _Argument(NamedTuple):
    """The names of the local variables for one traced argument."""

    given: str  # a tensor or, if the kernel is called directly, perhaps a NumPy array or a number
    array: str  # its array, which is set only if the kernel is called directly


@final
class _ShortcutWriter:
    """Writes the source of one shortcut, and collects the global objects that it names."""

    def __init__(self, cached: GuardedGraph, call: FlatCall, options: CallOptions) -> None:
        context: Any = current()
        self._backend = context.backend
        self._cached = cached
        self._graph = graph = cached.graph
        self._options = options
        self._lines: list[str] = []
        self._globals = dict(_HELPERS)
        self._numbers = itertools.count()
        self._key_parts = iter(call.key[1:])
        self._leaves = iter(call.leaves)
        self._arguments: list[_Argument] = []

        # `Graph._run` is needed for unknown sizes, aliases, a user's code and large variables.
        program = graph._program
        self._has_aliases = bool(graph._assumptions and graph._assumptions.watched)
        self._calls_kernel = program.settled and not self._has_aliases and not calls_back(program)
        self._in_place_kernel = None
        if self._calls_kernel and graph._writes:
            self._in_place_kernel = graph._in_place_kernel(program, self._backend)
        if self._in_place_kernel and any(map(_is_worth_lending, graph._writes)):
            self._calls_kernel = False
        self._passes_ndarrays = self._calls_kernel and np.ndarray in self._backend.array_types

        self._match_context()
        self._match_arguments(call.structure)

    def finish(self) -> Shortcut:
        """Write the guards and the call, and return the compiled shortcut."""
        tensors = _tuple_of([x.given for x in self._arguments])
        if self._has_aliases:
            self._leave_if(f"not {self._name(self._graph._has_same_aliases)}({tensors})")
        first_failure = self._name(self._cached.guards.first_failure)
        self._leave_if(f"{first_failure}(args, kwargs) is not None")
        if self._calls_kernel:
            self._return_results(self._assign_variables(self._call_kernel()))
        else:
            run = self._name(self._graph._run)
            self._add(
                f"if context._backend is {self._name(self._backend)}: return {run}({tensors})",
                f"return run_under({self._name(self._options.context)}, {run}, {tensors})",
            )
        source = "\n  ".join(["def generated(args, kwargs):", *self._lines])
        return define_function(source, self._globals)

    # Writing

    def _add(self, *lines: str) -> None:
        self._lines += lines

    def _leave_if(self, *conditions: str, indent: str = "") -> None:
        """Write a line that gives up if any of the conditions is true."""
        self._add(f"{indent}if {' or '.join(conditions)}: return NO_MATCH")

    def _variable(self, kind: str) -> str:
        return f"{kind}{next(self._numbers)}"

    def _name(self, value: object) -> str:
        """Return the name of a new global that holds the value."""
        name = self._variable("value")
        self._globals[name] = value
        return name

    def _unpack(self, expression: str, count: int, kind: str = "node") -> list[str]:
        """Write a line that unpacks `count` values, and return the variables that hold them."""
        variables = [self._variable(kind) for _ in range(count)]
        self._add(f"{_tuple_of(variables)} = {expression}")
        return variables

    # Matching the call

    def _match_context(self) -> None:
        """Test that no transform or setting affects the call, and that it runs on this backend."""
        self._add("context = current()", "is_borrowed = False")
        self._leave_if("type(context) is not ImmediateContext", "open_followers", "runs_eagerly()")
        self._leave_if("get_variable(VERIFY_KEY) not in VERIFY_OFF")
        if self._cached.was_observed:
            self._leave_if("is_monitored()")
        if self._calls_kernel and self._graph._reads:
            self._leave_if("jax_trace() is not None")
        if self._calls_kernel and self._graph._writes:
            self._leave_if("jax_traces.compiled_values")
        is_elsewhere = f"context._backend is not {self._name(self._backend)}"
        requested, own_context, _ = self._options
        if own_context and own_context.backend is self._backend:
            # The function switches to its own backend, unless one of the same name is current.
            is_elsewhere += f" and getattr(context._backend, 'name', '') == {self._name(requested)}"
        self._leave_if(is_elsewhere)

    def _match_arguments(self, structure: Structure) -> None:
        positional, keywords = structure.children()
        self._leave_if(f"len(args) != {positional.num_children}")
        names = tuple(keywords.entries())
        self._leave_if(f"tuple(kwargs) != {self._name(names)}" if names else "kwargs")
        variables = self._unpack("args", positional.num_children)
        if names:
            variables += self._unpack("kwargs.values()", len(names))
        keys = [*positional.entries(), *names]
        children = [*positional.children(), *keywords.children()]
        dynamic = self._options.dynamic
        for variable, key, child in zip(variables, keys, children, strict=True):
            self._match(variable, child, is_dynamic=bool(dynamic and dynamic.includes(key)))

    def _match(self, node: str, structure: Structure, is_dynamic: bool) -> None:
        """Test that the variable `node` holds a tree of this structure, with the call's leaves."""
        if structure.is_leaf():
            self._match_leaf(node, is_dynamic)
            return
        cls = structure.type
        count = structure.num_children
        if cls is type(None):
            self._leave_if(f"{node} is not None")
            return
        if _is_plain_dict(structure):
            keys = self._name(tuple(structure.entries()))
            self._leave_if(f"type({node}) is not dict", f"tuple({node}) != {keys}")
            children = self._unpack(f"{node}.values()", count)
        elif cls in (tuple, list) or _is_named_tuple(cls):
            name = self._name(cls)
            self._leave_if(f"type({node}) is not {name}", f"len({node}) != {count}")
            if cls not in (tuple, list):
                self._leave_if(f"{name} in containers")
                node = f"tuple.__iter__({node})"  # the class may have its own way to iterate
            children = self._unpack(node, count)
        else:
            self._match_by_flattening(node, structure, is_dynamic)
            return
        for child, child_structure in zip(children, structure.children()):
            self._match(child, child_structure, is_dynamic)

    def _match_by_flattening(self, node: str, structure: Structure, is_dynamic: bool) -> None:
        # The general path rebuilds a dynamic argument, and a user's class may change as it does.
        if is_dynamic or structure.num_nodes > _MAX_FLATTENED_NODES:
            raise _NoShortcut
        self._leave_if(f"type({node}) is not {self._name(structure.type)}")
        self._add(f"leaves, structure = flatten({node})")
        self._leave_if_other_key("structure_key(structure)", structure_key(structure))
        for leaf in self._unpack("leaves", structure.num_leaves):
            self._match_leaf(leaf, is_dynamic)

    def _leave_if_other_key(self, expression: str, key: Hashable) -> None:
        # A set compares hashes too, as the cache does, and so notices a key that was changed.
        self._leave_if(f"{expression} not in {self._name({key})}")

    def _match_leaf(self, node: str, is_dynamic: bool) -> None:
        leaf = next(self._leaves)
        key_part = next(self._key_parts)
        if not isinstance(leaf, Tensor):
            self._match_static(node, leaf, key_part)
        elif isinstance(key_part, TensorSpec):
            self._match_tensor(node, key_part)
        elif is_dynamic and type(leaf) is WeakScalar:
            self._match_number(node, leaf.spec)
        else:
            raise _NoShortcut

    def _match_static(self, node: str, leaf: Any, key_part: Hashable) -> None:
        cls = self._name(type(leaf))
        self._leave_if(f"type({node}) is not {cls}")
        # `==` confuses the two zeros, and never holds for NaN.
        is_ordinary_float = type(leaf) is float and abs(leaf) > 0
        if type(leaf) in (bool, int, str) or is_ordinary_float:
            self._leave_if(f"{node} != {self._name(leaf)}")
        else:
            self._leave_if(f"{cls} in containers")
            self._leave_if_other_key(f"key_of_static_leaf({node})", key_part)

    def _match_number(self, node: str, spec: TensorSpec) -> None:
        """Test for a Python number that is traced, and convert it."""
        cls = _NUMBER_TYPES[spec.dtype]
        self._leave_if(f"type({node}) is not {self._name(cls)}")
        if cls is int:
            limits = np.iinfo(spec.dtype)
            self._leave_if(f"not {limits.min} <= {node} <= {limits.max}")
        array = self._variable("array")
        self._add(f"{array} = {self._name(spec.dtype.type)}({node})")
        if not self._calls_kernel:
            self._add(f"{node} = Tensor({array}, {self._name(spec)})")
        self._arguments.append(_Argument(node, array))

    def _match_tensor(self, node: str, spec: TensorSpec) -> None:
        """Test for a tensor or an array with this spec. NumPy's arrays need no tensor at all."""
        array = self._variable("array")
        indent = ""
        if self._passes_ndarrays:
            indent = "  "
            dtype = self._name(spec.dtype)
            self._add(f"if type({node}) is ndarray:")
            other_dtype = f"{node}.dtype is not {dtype} and {node}.dtype != {dtype}"
            self._leave_if(other_dtype, f"{node}.shape != {spec.shape}", indent=indent)
            self._add(f"  {array} = {node}", "  is_borrowed = True")
            if spec.shape == ():
                self._add(f"elif type({node}) is {self._name(spec.dtype.type)}: {array} = {node}")
            self._add("else:")
        self._add(f"{indent}if type({node}) is not Tensor: {node} = as_tensor({node})")
        self._leave_if(f"{node} is None", f"{node}.spec is not {self._name(spec)}", indent=indent)
        if self._calls_kernel:
            self._take_array(node, array, indent)
        self._arguments.append(_Argument(node, array))

    def _take_array(self, tensor: str, array: str, indent: str = "") -> None:
        self._add(
            f"{indent}{array} = {tensor}._data",
            f"{indent}if {tensor}._borrowed: is_borrowed = True",
        )

    # Calling the kernel

    def _call_kernel(self) -> list[str]:
        """Write what `ImmediateContext.call` does, and return the names of the outputs."""
        graph, backend = self._graph, self._backend
        inputs = list(self._arguments)
        for capture in graph._captures:
            inputs.append(_Argument(self._name(capture), self._variable("array")))
            self._take_array(*inputs[-1])
        arrays = [x.array for x in inputs]
        for variable in graph._reads:
            arrays.append(self._variable("array"))
            self._add(f"{arrays[-1]} = {self._name(variable)}._value._data")
        own_types = self._name(backend.array_types)
        accept = self._name(backend.accept)
        self._add(*[f"if type({x}) not in {own_types}: {x} = {accept}({x})" for x in arrays])

        kernel = self._in_place_kernel
        if kernel:  # it overwrites copies, since a tensor may share a variable's array
            overwritten = [arrays[len(inputs) + index] for index in graph._write_indices]
            self._add(*[f"{x} = copy({x}, order='C')" for x in overwritten])
        else:
            kernel = backend._quickened(compiled(graph._program, backend))
        call = f"{self._name(kernel)}({', '.join(arrays)})"
        outputs = self._unpack(call, len(graph._program.outputs), "output")
        if outputs:
            given = _tuple_of([x.given for x in inputs])
            results = _tuple_of(outputs)
            may_alias = self._may_alias(outputs) if self._passes_ndarrays else "True"
            self._add(f"if is_borrowed and ({may_alias}):")
            self._add(f"  {results} = unaliased({results}, {given})")
        return outputs

    def _may_alias(self, outputs: Sequence[str]) -> str:
        """Return an expression that is true if an output is a view, or is itself an argument."""
        tests = [f"{y}.base is not None" for y in outputs]
        given = [x.given for x in self._arguments]
        if len(given) <= _MAX_IDENTITY_TESTS:
            tests += [f"{y} is {x}" for y in outputs for x in given]
        else:
            output_ids, given_ids = (f"map(id, {_tuple_of(x)})" for x in (outputs, given))
            tests.append(f"not set({output_ids}).isdisjoint({given_ids})")
        return " or ".join(tests)

    def _assign_variables(self, outputs: Sequence[str]) -> list[str]:
        """Wrap each output in a tensor, assign the new values, and return the results' tensors."""
        graph = self._graph
        tensors = [self._variable("tensor") for _ in outputs]
        for tensor, output, spec in zip(tensors, outputs, graph._program.output_specs):
            self._add(
                f"{tensor} = new(Tensor)",  # a third quicker than `Tensor(...)`
                f"{tensor}._data = {output}",
                f"{tensor}.spec = {self._name(spec)}",
                f"{tensor}._borrowed = {tensor}._finite = False",
                f"{tensor}._key = None",
            )
        # No call comes between the assignments, so Ctrl-C cannot either.
        result_count = len(graph.outputs)
        for variable, tensor in zip(graph._writes, tensors[result_count:]):
            self._add(f"{self._name(variable)}._value = {tensor}")
        return tensors[:result_count]

    def _return_results(self, tensors: Sequence[str]) -> None:
        """Write the line that returns the tree of results, which holds these tensors."""
        graph = self._graph
        if graph._idle or not _is_plain_tree(graph._results.structure):
            self._add(f"return {self._name(graph._result_tree)}({_tuple_of(tensors)})")
            return
        unused = iter(tensors)
        leaves = [next(unused) if x is SLOT else self._name(x) for x in graph._results.leaves]
        self._add(f"return {self._display(graph._results.structure, iter(leaves))}")

    def _display(self, structure: Structure, leaves: Iterator[str]) -> str:
        """Return the expression that builds a plain tree, whose leaves are these expressions."""
        if structure.is_leaf():
            return next(leaves)
        items = [self._display(child, leaves) for child in structure.children()]
        if structure.type is dict:
            pairs = [f"{self._name(key)}: {item}" for key, item in zip(structure.entries(), items)]
            return f"{{{', '.join(pairs)}}}"
        if structure.type is list:
            return f"[{', '.join(items)}]"
        return _tuple_of(items) if structure.type is tuple else "None"


def _tuple_of(expressions: Sequence[str]) -> str:
    return f"({''.join([f'{x}, ' for x in expressions])})"


def _is_worth_lending(variable: Cell) -> bool:
    """Return whether a kernel should overwrite the variable's own array, and not a copy."""
    return math.prod(variable.spec.dims) * variable.spec.dtype.itemsize > _MAX_COPIED_BYTES


def _is_plain_dict(structure: Structure) -> bool:
    return structure.type is dict and all(type(key) is str for key in structure.entries())


def _is_named_tuple(cls: Any) -> bool:
    return issubclass(cls, tuple) and not registry.is_registered(cls)


def _is_plain_tree(structure: Structure, depth: int = 0) -> bool:
    """Return whether a tree is a shallow nest of tuples, lists, dicts and `None`."""
    checks_back_references = type(structure) is not Structure
    if checks_back_references or depth > _MAX_DISPLAY_DEPTH:
        return False
    if structure.is_leaf():
        return True
    is_plain = structure.type in (tuple, list, dict, type(None))
    return is_plain and all(_is_plain_tree(x, depth + 1) for x in structure.children())


def _as_tensor(node: Any) -> Tensor | None:
    """Return an array of any library as a tensor, and `None` for any other part of a tree."""
    is_other = isinstance(node, Tensor) or type(node) in registry.containers
    return None if is_other else array_as_tensor(node)


def _unaliased(outputs: Sequence[Any], given: Sequence[Any]) -> Sequence[Any]:
    """Like `all_unaliased`, for inputs among which are a user's own arrays and numbers."""
    arrays = {id(x): x for x in given if type(x) is np.ndarray}
    inputs = [x for x in given if isinstance(x, Tensor)]
    inputs += [Tensor(x, _UNUSED_SPEC, borrowed=True) for x in arrays.values()]
    # `all_unaliased` takes an array that is not a view for a new one.
    return all_unaliased([y.view() if id(y) in arrays else y for y in outputs], tuple(inputs))


_UNUSED_SPEC = TensorSpec(None, bool)
_HELPERS: dict[str, Any] = {
    "__name__": __name__,  # so that warnings and the guards' observer know the code as ours
    "ImmediateContext": ImmediateContext,
    "NO_MATCH": NO_MATCH,
    "Tensor": Tensor,
    "VERIFY_KEY": settings.VERIFY_KEY,
    "VERIFY_OFF": settings.VERIFY_OFF,
    "as_tensor": _as_tensor,
    "containers": registry.containers,
    "copy": np.array,
    "current": current,
    "flatten": flatten,
    "get_variable": settings.environment.get,
    "is_monitored": is_monitored,
    "jax_trace": jax_trace,
    "jax_traces": jax_traces,
    "key_of_static_leaf": key_of_static_leaf,
    "ndarray": np.ndarray,
    "new": object.__new__,
    "open_followers": open_followers,
    "run_under": run_under,
    "runs_eagerly": settings.run_eagerly.get,
    "structure_key": structure_key,
    "unaliased": _unaliased,
}
