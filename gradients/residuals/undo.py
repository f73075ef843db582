"""Logs the entries of an array that a program overwrites, and restores the array from that log.

This works for an output that comes from an input by a *chain* of updates. Each link of the chain is
a scatter, a `set_slice`, or a `cond`, a `scan` or a `remat` whose programs have such chains too.
Before each update the program reads the entries that the update will change, and it returns them as
further outputs, its *log*. `undo` writes them back, from the last update to the first.

`undo` needs the updates' indices too. It computes them again if they come from scanned rows and
fixed operands by integer arithmetic. Whatever else they come from is added to the log.

The functions take a program, the position of the array among its outputs, and its number of
carries, which is 0 for a branch.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from unified_api.core import Node, Program, Tensor, current
from unified_api.core.attributes import NO_ATTRS
from unified_api.core.program import producers
from unified_api.gradients.residuals.extension import extended_node, with_nodes, with_outputs
from unified_api.ops.indexing.declarations import (
    UPDATE_OPS,
    gather_op,
    scatter_set_op,
    set_slice_op,
    slice_op,
)
from unified_api.tracing.nested.control_ops import cond_op, scan_op
from unified_api.tracing.nested.remat import remat_op
from unified_api.tracing.nested.subgraphs import traced_cond, traced_scan


class _Link(NamedTuple):
    """One node of a chain, and the position of the array among the node's outputs."""

    node: Node
    output: int

    @property
    def carries(self) -> int:
        """The number of carries of the node's programs."""
        count: int = self.node.attrs.get("carries", 0)
        return count

    @property
    def operands(self) -> tuple[int, ...]:
        """The values that the node passes to its programs, which leaves out a predicate."""
        return self.node.inputs[1:] if self.node.op is cond_op else self.node.inputs


class _Chain(NamedTuple):
    """The updates that turn an input of a program into an output, and what undoing them needs.

    Attributes:
        source: The position of that input.
        links: The updates, from the last to the first.
        arithmetic: The nodes that compute the updates' indices and predicates again, in order.
        inputs: The positions of the inputs from which the indices and predicates come.
        logged: The other values from which they come.
    """

    source: int
    links: list[_Link]
    arithmetic: list[Node]
    inputs: list[int]
    logged: list[int]


def has_chain(body: Program, carry: int, carries: int) -> bool:
    """Return whether a loop's body changes a carry by nothing but updates."""
    chain = _chain(body, carry, carries)
    return chain is not None and chain.source == carry


def updated_input(node: Node, output: int) -> int | None:
    """Return the input that a node changes into an output by nothing but updates, if any."""
    traced_back = _trace_back(_Link(node, output))
    if traced_back is None:
        return None
    array, _ = traced_back
    return array


def _chain(program: Program, output: int, carries: int) -> _Chain | None:
    """Return the chain that ends at an output, if that output has one."""
    # `derive` cannot cache `None`, so the chain is wrapped in a list.
    make = lambda: [_find_chain(program, output, carries)]
    (chain,) = program.derive((_Chain, output, carries), make)
    return chain


def _known_chain(program: Program, output: int, carries: int) -> _Chain:
    """Return the chain of an output that is known to have one."""
    chain = _chain(program, output, carries)
    assert chain is not None
    return chain


def _find_chain(program: Program, output: int, carries: int) -> _Chain | None:
    """Walk back from an output through its updates, and then through their index arithmetic."""
    nodes = producers(program)
    links = []
    needed: set[int] = set()
    array = program.outputs[output]
    while array in nodes:
        link = _Link(nodes[array], nodes[array].outputs.index(array))
        traced_back = _trace_back(link)
        if traced_back is None:
            return None
        array, index_values = traced_back
        links.append(link)
        needed.update(index_values)
    if array not in program.inputs:
        return None

    arithmetic = []
    for node in reversed(program.nodes):
        if not needed.isdisjoint(node.outputs) and _is_index_arithmetic(program, node):
            arithmetic.append(node)
            needed.difference_update(node.outputs)
            needed.update(node.inputs)
    inputs = [i for i, x in enumerate(program.inputs) if i >= carries and x in needed]
    return _Chain(
        source=program.inputs.index(array),
        links=links,
        arithmetic=arithmetic[::-1],
        inputs=inputs,
        logged=sorted(needed.difference(program.inputs[carries:], program.constants)),
    )


def _trace_back(link: _Link) -> tuple[int, Sequence[int]] | None:
    """Return the array that a link changes, and the values that say where it changes the array.

    The result is `None` if the link's node does not merely update an array.
    """
    node = link.node
    if node.op in UPDATE_OPS:
        array, _, *indices = node.inputs
        return array, indices
    if node.op is scan_op:
        is_carry = link.output < link.carries
        if not is_carry or not has_chain(node.attrs["body"], link.output, link.carries):
            return None
    elif node.op not in (cond_op, remat_op):
        return None
    found = [_chain(program, link.output, link.carries) for program in node.programs]
    chains = [chain for chain in found if chain is not None]
    if len(chains) < len(found) or len({chain.source for chain in chains}) > 1:
        return None
    predicates = node.inputs[:1] if node.op is cond_op else ()
    index_values = [link.operands[i] for chain in chains for i in chain.inputs]
    return link.operands[chains[0].source], [*predicates, *index_values]


def _is_index_arithmetic(program: Program, node: Node) -> bool:
    """Return whether a node is cheap arithmetic on integers and booleans."""
    is_cheap = node.op.elementwise or node.op.name in ("reshape", "broadcast_to")
    return is_cheap and not any(program.specs[x].inexact for x in node.inputs)


def _read_before(update: Node) -> Node:
    """Return a node, as yet without outputs, that reads the entries that an update changes."""
    array, _, *indices = update.inputs
    if update.op is set_slice_op:
        return Node(slice_op, (array,), update.attrs, outputs=(), location=update.location)
    return Node(gather_op, (array, *indices), NO_ATTRS, outputs=(), location=update.location)


def _read_key(read: Node) -> Hashable:
    """Return a key that is equal for two reads of the same entries of the same array."""
    return read.inputs, read.attrs.get("window")


def _reads(program: Program) -> dict[Hashable, int]:
    """Return the result of each gather and slice of a program, by its `_read_key`."""
    reads = (node for node in program.nodes if node.op in (gather_op, slice_op))
    return program.derive(_reads, lambda: {_read_key(node): node.outputs[0] for node in reads})


def with_log(program: Program, output: int, carries: int) -> Program:
    """Return the program extended to return the log of an output that has a chain."""
    links = {link.node.outputs: link for link in _known_chain(program, output, carries).links}
    specs = list(program.specs)
    nodes = []
    for node in program.nodes:
        link = links.get(node.outputs)
        if link and node.op in UPDATE_OPS:
            read = _read_before(node)
            if _read_key(read) not in _reads(program):
                nodes.append(read._replace(outputs=(len(specs),)))
                specs.append(specs[node.inputs[1]])
        elif link:
            held = {name: x for name, x in node.attrs.items() if type(x) is Program}
            logging = {name: with_log(x, link.output, link.carries) for name, x in held.items()}
            node = extended_node(node, logging, specs)
        nodes.append(node)
    program = with_nodes(program, nodes, specs)
    return with_outputs(program, log_values(program, output, carries), start=carries)


def log_values(program: Program, output: int, carries: int) -> list[int]:
    """Return the values that make up the log of a program from `with_log`."""
    chain = _known_chain(program, output, carries)
    values = list(chain.logged)
    for link in chain.links:
        if link.node.op in UPDATE_OPS:
            values.append(_reads(program)[_read_key(_read_before(link.node))])
        else:
            values += [link.node.outputs[i] for i in _nested_log_positions(link)]
    return list(dict.fromkeys(values))


def _log_positions(program: Program, output: int, carries: int) -> list[int]:
    """Return the positions of a program's log among its outputs."""
    return [program.outputs.index(x, carries) for x in log_values(program, output, carries)]


def _nested_log_positions(link: _Link) -> list[int]:
    """Return the positions of the logs of a link's programs among its node's outputs."""
    programs = link.node.programs
    return sorted({i for x in programs for i in _log_positions(x, link.output, link.carries)})


def undo(
    program: Program,
    output: int,
    carries: int,
    array: Tensor,
    inputs: Mapping[int, Tensor | None],
    outputs: Mapping[int, Tensor | None],
) -> Tensor:
    """Return the array that a program from `with_log` was given, from the array that it returned.

    `inputs` and `outputs` hold that run's tensors by position. Only the inputs that are not carries
    and the outputs that make up the log are read.
    """
    chain = _known_chain(program, output, carries)
    given = [(program.inputs[i], inputs[i]) for i in chain.inputs]
    given += [(program.outputs[i], outputs[i]) for i in _log_positions(program, output, carries)]
    known = {value: x for value, x in given if x is not None}

    def tensor(value: int) -> Tensor:
        return known[value] if value in known else current().constant(program.constants[value])

    for op, sources, attrs, (result,), _ in chain.arithmetic:
        known[result] = op(*map(tensor, sources), **attrs)
    for link in chain.links:
        node = link.node
        if node.op in UPDATE_OPS:
            old_part = known[_reads(program)[_read_key(_read_before(node))]]
            restore = set_slice_op if node.op is set_slice_op else scatter_set_op
            _, _, *indices = node.inputs
            array = restore(array, old_part, *map(tensor, indices), **node.attrs)
        else:
            array = _undo_nested(link, array, tensor)
    return array


def _undo_nested(link: _Link, array: Tensor, tensor: Callable[[int], Tensor]) -> Tensor:
    """Undo a link that holds programs. `tensor` gives the values of the enclosing program."""
    node, output, carries = link.node, link.output, link.carries
    chains = [_known_chain(program, output, carries) for program in node.programs]
    if not any(chain.links for chain in chains):
        return array
    inputs = {i: tensor(link.operands[i]) for chain in chains for i in chain.inputs}
    log = {i: tensor(node.outputs[i]) for i in _nested_log_positions(link)}
    if node.op is remat_op:
        return undo(node.attrs["program"], output, carries, array, inputs, log)
    if node.op is cond_op:
        restored: Tensor = traced_cond(
            tensor(node.inputs[0]),
            lambda: undo(node.attrs["if_true"], output, carries, array, inputs, log),
            lambda: undo(node.attrs["if_false"], output, carries, array, inputs, log),
        )
        return restored

    scanned = {i: x for i, x in inputs.items() if i < carries + node.attrs["scanned"]}

    def step(state: Sequence[Tensor], rows: Sequence[Tensor]) -> tuple[list[Tensor], None]:
        step_inputs = inputs | dict(zip(scanned, rows))
        step_log = dict(zip(log, rows[len(scanned) :]))
        return [undo(node.attrs["body"], output, carries, state[0], step_inputs, step_log)], None

    sequences = [*scanned.values(), *log.values()]
    length, reverse = node.attrs["length"], not node.attrs["reverse"]
    last_state, _ = traced_scan(step, [array], sequences, length, reverse)
    return last_state[0]
