"""Finds the packs of a program: the sets of alike ops that can run as one op on rows.

A pack's *members* are single ops, or *chains* such as `a + b - c + d`, whose partial results have
no other use. A member's *level* is one more than the highest level among its operands. So the
members of a level are independent of each other, and a chain takes one level however long it is.

A *source* is an array whose rows are values of the program. It is a pack's result, or an array that
the program reads row by row. A value that no source holds is *loose*, and must be stacked before a
pack can use it.
"""

import collections
import enum
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias, final

from unified_api.backends.native.passes.packing.rows import MAX_ROW_SIZE, row_of
from unified_api.core import OPS, Ints, Node, Program, dtypes
from unified_api.ops.indexing.declarations import slice_op

# A pack stands for at least this many ops, since its loop takes as long to compile as they do.
_MIN_PACK_SIZE = 16
# This many members get a pack of their own if all take their operands from the same sources. The
# operands of such a pack are seldom copied, and often need no gather.
_MIN_UNIFORM_PACK_SIZE = 32
# The most terms of chains that are added as whole vectors. Longer chains become a scatter.
MAX_UNROLLED_TERMS = 8
# Packs that feed each other must remove this many ops for each op that they add. Otherwise moving
# values in and out of them would cost more time in each call than fusing the ops saves.
_MIN_GAIN = 3
_OPS_PER_PACK = 8  # what a pack with its gathers counts as, for `_MIN_GAIN`

# The ops that can be packed, besides the elementwise ops.
_PACKABLE = {
    *("reshape", "broadcast_to", "permute_dims", "slice", "unslice", "set_slice"),
    *("stack", "concat", "sum", "prod", "max", "min", "any", "all", "matmul"),
}
# For each op that can extend a chain: the op that stands for the chain, and the chain's dtypes.
_REAL_DTYPES = (dtypes.float32, dtypes.float64)
_CHAIN_OPS = {
    "add": ("add", _REAL_DTYPES),
    "subtract": ("add", _REAL_DTYPES),
    "multiply": ("multiply", _REAL_DTYPES),
    "logical_or": ("logical_or", (dtypes.bool,)),
}
_CONSTANT_LEVEL = -1  # inputs are at level 0


class PackKind(enum.Enum):
    OPS = enum.auto()  # members that apply one op with the same attributes
    CHAINS = enum.auto()  # chains of one op, of any lengths
    JOIN = enum.auto()  # a single `stack` or `concat` of many rows, which is just a gather


@final
@dataclass(eq=False, slots=True)
class PackMember:
    """One op, or one chain, that a pack may compute."""

    nodes: list[Node]  # the last gives the result
    operands: list[int]
    # For a chain, the name of its op, and whether each operand is subtracted.
    chain_op: str = ""
    negated: list[bool] = field(default_factory=list)

    @property
    def result(self) -> int:
        return self.nodes[-1].outputs[0]


@final
@dataclass(eq=False)
class Pack:
    """Members that run as one op. The result has a row for each member."""

    kind: PackKind
    members: list[PackMember]

    @property
    def node_count(self) -> int:
        """How many ops the pack stands for. Joining one row counts as an op."""
        if self.kind is PackKind.JOIN:
            return len(self.members[0].operands)
        return sum([len(member.nodes) for member in self.members])


class RowsOf(NamedTuple):
    """The source that is a value of the program, with its rows along these axes."""

    value: int
    axes: Ints


Source: TypeAlias = Pack | RowsOf


class PackingPlan(NamedTuple):
    """The packs to make of a program."""

    program: Program
    packs: list[Pack]  # each comes after the packs that it reads
    places: dict[int, tuple[Source, int]]  # the source and the row of each value that is not loose
    levels: dict[int, int]  # of each value


def plan_packs(program: Program) -> PackingPlan:
    """Return the packs that are worth making."""
    program = replace(program, nodes=tuple(_with_unstacks_as_slices(program.nodes)))
    places = _rows_that_are_read(program)
    members = _find_members(program, places)
    levels, by_level = _assign_levels(program, members, places)
    plan = PackingPlan(program, [], places, levels)
    for level in sorted(by_level):
        for pack in _packs_of_level(plan, by_level[level]):
            plan.packs.append(pack)
            if pack.kind is not PackKind.JOIN:
                places.update({x.result: (pack, row) for row, x in enumerate(pack.members)})
    return plan._replace(packs=_worthwhile_packs(plan))


def _with_unstacks_as_slices(nodes: Sequence[Node]) -> Iterator[Node]:
    unstack_op = OPS["unstack"]
    for node in nodes:
        if node.op is unstack_op:
            for row, y in enumerate(node.outputs):
                yield Node(slice_op, node.inputs, {"window": (row,)}, (y,), node.location)
        else:
            yield node


def _rows_that_are_read(program: Program) -> dict[int, tuple[Source, int]]:
    """Return the place of each slice that picks a row from an array of which many rows are read."""
    reads = collections.defaultdict(list)
    for op, inputs, attrs, outputs, _ in program.nodes:
        if op is slice_op:
            row = row_of(attrs["window"], program.specs[inputs[0]].dims)
            if row:
                reads[RowsOf(inputs[0], row.axes)].append((outputs[0], row.number))
    return {
        value: (source, number)
        for source, rows in reads.items()
        if len(rows) >= _MIN_PACK_SIZE
        for value, number in rows
    }


def _find_members(program: Program, places: dict[int, tuple[Source, int]]) -> dict[int, PackMember]:
    """Return the ops and the chains that could be packed, by their results."""
    specs = program.specs
    uses = collections.Counter([x for node in program.nodes for x in node.inputs])
    uses.update(program.outputs)
    real_specs = [spec for spec in set(specs) if spec.dtype not in dtypes.COMPLEX]
    short = {spec for spec in real_specs if 0 < (spec.size or 0) <= MAX_ROW_SIZE}
    members: dict[int, PackMember] = {}
    negations: dict[int, int] = {}  # the operand of each `negative`, by its result

    def chain_ending_in(value: int, chain_op: str) -> PackMember | None:
        member = members.get(value) if uses[value] == 1 else None
        return member if member and member.chain_op == chain_op else None

    def add_link(node: Node, chain_op: str) -> PackMember:
        """Return the chain that ends with this node, which extends an earlier chain if it can."""
        total, term = node.inputs
        is_negated = node.op.name == "subtract"
        chain = chain_ending_in(total, chain_op)
        other = None if is_negated else chain_ending_in(term, chain_op)
        if other and (not chain or len(other.nodes) > len(chain.nodes)):
            chain, total, term = other, term, total
        if chain:
            del members[total]
        else:
            chain = PackMember([], [total], chain_op, [False])
        if chain_op == "add" and term in negations:
            term, is_negated = negations[term], not is_negated
        chain.nodes.append(node)
        chain.operands.append(term)
        chain.negated.append(is_negated)
        return chain

    for node in program.nodes:
        op, inputs, _, outputs, _ = node
        if op.multiple or not (op.elementwise or op.name in _PACKABLE) or outputs[0] in places:
            continue
        (result,) = outputs
        spec = specs[result]
        input_specs = {specs[x] for x in inputs}
        if not input_specs <= short or not (spec in short or _is_join(program, node)):
            continue
        chain_op, chain_dtypes = _CHAIN_OPS.get(op.name, ("", ()))
        if spec.dtype in chain_dtypes and input_specs == {spec}:
            members[result] = add_link(node, chain_op)
        else:
            members[result] = PackMember([node], list(inputs))
            if op.name == "negative":
                negations[result] = inputs[0]
    return members


def _is_join(program: Program, node: Node) -> bool:
    """Return whether a node stacks or concatenates many values of one spec."""
    has_many = node.op.name in ("stack", "concat") and len(node.inputs) >= _MIN_PACK_SIZE
    return has_many and len({program.specs[x] for x in node.inputs}) == 1


def _assign_levels(
    program: Program, members: dict[int, PackMember], places: dict[int, tuple[Source, int]]
) -> tuple[dict[int, int], dict[int, list[PackMember]]]:
    """Return the level of each value, and the members of each level.

    A pack makes the operands of its later members run early, which a loop, a branch or an op with
    effects must not do. Such a node gets a level above all earlier nodes, and below all later ones.
    """
    levels = dict.fromkeys(program.inputs, 0) | dict.fromkeys(program.constants, _CONSTANT_LEVEL)
    by_level = collections.defaultdict(list)
    floor = highest = 0
    for node in program.nodes:
        if not node.outputs:  # a check or a print, which no pack can need
            continue
        member = members.get(node.outputs[0])
        if node.op.multiple and (node.observable or node.programs):
            level = floor = highest + 1
        elif node.outputs[0] in places:
            level = max(levels[node.inputs[0]], 0)
        else:
            operands = member.operands if member else node.inputs
            level = max([floor, *map(levels.__getitem__, operands)]) + 1
        if member:
            by_level[level].append(member)
        for y in node.outputs:
            levels[y] = level
        if level > highest:
            highest = level
    return levels, by_level


def _packs_of_level(plan: PackingPlan, members: list[PackMember]) -> Iterator[Pack]:
    """Yield the packs of one level. The members that are in none stay as they are."""
    specs = plan.program.specs
    alike: dict[Hashable, list[PackMember]] = collections.defaultdict(list)
    for member in members:
        node = member.nodes[-1]
        if member.chain_op:
            alike[member.chain_op, specs[member.result]].append(member)
        elif _is_join(plan.program, node):
            yield Pack(PackKind.JOIN, [member])
        else:
            alike[node.op, *[specs[x] for x in node.inputs], *node.attrs.items()].append(member)

    for group in alike.values():
        kind = PackKind.CHAINS if group[0].chain_op else PackKind.OPS
        mixed = []
        for uniform in _by_sources(plan, group):
            is_short = len(uniform[0].operands) <= MAX_UNROLLED_TERMS
            if len(uniform) >= _MIN_UNIFORM_PACK_SIZE and is_short:
                yield Pack(kind, _in_order_of_operands(plan, uniform))
            else:
                mixed += uniform
        pack = Pack(kind, mixed)
        if pack.node_count >= _MIN_PACK_SIZE:
            yield pack


def _by_sources(plan: PackingPlan, members: list[PackMember]) -> list[list[PackMember]]:
    """Group members by the source of each operand. For a loose operand, its level serves."""
    places, levels = plan.places, plan.levels
    groups = collections.defaultdict(list)
    for member in members:
        sources = [places[x][0] if x in places else levels[x] for x in member.operands]
        groups[*sources, *member.negated].append(member)
    return list(groups.values())


def _in_order_of_operands(plan: PackingPlan, members: list[PackMember]) -> list[PackMember]:
    """Order members like the rows of a pack that each reads once, so that the two packs fuse."""
    for position, operand in enumerate(members[0].operands):
        source, _ = plan.places.get(operand, (None, 0))
        if isinstance(source, Pack) and len(source.members) == len(members):
            by_row = {plan.places[x.operands[position]][1]: x for x in members}
            if len(by_row) == len(members):
                return [by_row[row] for row in range(len(members))]
    return members


def _worthwhile_packs(plan: PackingPlan) -> list[Pack]:
    """Return the packs that pay, judging together all that are connected by their operands."""
    program, places = plan.program, plan.places
    networks = {pack: [pack] for pack in plan.packs}  # connected packs share one list
    loose: dict[Pack, set[int]] = {}
    for pack in plan.packs:
        operands = {x for member in pack.members for x in member.operands}
        loose[pack] = operands - places.keys() - program.constants.keys()
        for source in {places[x][0] for x in operands - loose[pack] if x in places}:
            if isinstance(source, Pack) and networks[source] is not networks[pack]:
                smaller, larger = sorted([networks[source], networks[pack]], key=len)
                larger += smaller
                networks.update(dict.fromkeys(smaller, larger))

    used_outside = values_used_by(program, unpacked_nodes(program, plan.packs))
    worthwhile = set()
    for network in {id(x): x for x in networks.values()}.values():
        stacked = set().union(*[loose[pack] for pack in network])
        sliced = [x for pack in network for x in pack.members if x.result in used_outside]
        added = len(stacked) + len(sliced) + _OPS_PER_PACK * len(network)
        if sum([pack.node_count for pack in network]) >= _MIN_GAIN * added:
            worthwhile.update(network)
    return [pack for pack in plan.packs if pack in worthwhile]


def unpacked_nodes(program: Program, packs: Sequence[Pack]) -> list[Node]:
    """Return the program's nodes that are in none of the packs."""
    packed = {id(node) for pack in packs for member in pack.members for node in member.nodes}
    return [node for node in program.nodes if id(node) not in packed]


def values_used_by(program: Program, nodes: Sequence[Node]) -> set[int]:
    """Return the operands of the nodes, and the program's outputs."""
    return {*program.outputs, *[x for node in nodes for x in node.inputs]}
