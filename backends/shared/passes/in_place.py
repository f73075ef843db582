"""Lets updates overwrite the arrays that they change, through branches and nested loops.

An update such as `x.at[i].set(v)` normally copies the whole array. It can write in place if the
array is *owned*, which means that it is writable and that no caller sees it, and if nothing needs
the old values afterwards. A new array is owned, and so is the result of an update in place. A
branch or a loop that is given an owned array may overwrite it in turn, and a loop copies each other
carry that its body overwrites, once.

A read may return a view. If such a view is still needed after an update, the read must copy it.
"""

import collections
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias, final

from unified_api.backends.shared.passes.broadcasts import delay_broadcasts
from unified_api.backends.shared.passes.updates import prepare_updates
from unified_api.core import Node, Program, TensorSpec, dtypes
from unified_api.ops.indexing.declarations import UPDATE_OPS

# The attribute that marks a node which may overwrite some inputs. It holds their positions.
DONATED = "donated"
_LOOP_OPS = ("scan", "while_loop")

# The positions of the program's inputs whose memory an owned value may be. A new array has none.
_Origins: TypeAlias = frozenset[int]
_NEW: _Origins = frozenset()


class InPlacePlan(NamedTuple):
    """How a program reuses memory.

    Attributes:
        program: The program to compile, in which some nodes have the attribute `DONATED`.
        copied: The values that must be copied when they are computed, as they may be views.
        overwritten: The positions of the inputs that the program may overwrite.
        origins: For each output, its origins if it is owned, and otherwise `None`.
    """

    program: Program
    copied: frozenset[int]
    overwritten: frozenset[int]
    origins: Sequence[_Origins | None]


def plan_in_place(program: Program, owned: frozenset[int] = frozenset()) -> InPlacePlan:
    """Return the plan of a program, given the positions of the inputs that it owns."""
    if not owned and not _has_update(program):
        origins = [None] * len(program.outputs)
        return InPlacePlan(delay_broadcasts(program), frozenset(), frozenset(), origins)
    make = lambda: _Planner(delay_broadcasts(program), owned).plan()
    return program.derive((InPlacePlan, owned), make)


def plan_loop(body: Program, carries: int) -> InPlacePlan:
    """Return the plan of a loop's body, in which a carry is owned if each step returns it owned.

    The plan's `overwritten` has every carry whose first value some step may overwrite.
    """
    body = prepare_updates(body)
    owned = frozenset(i for i in range(carries) if _is_worth_owning(body.input_specs[i]))
    while True:
        plan = plan_in_place(body, owned)
        returned = frozenset(i for i in owned if plan.origins[i] is not None)
        if returned == owned:
            break
        owned = returned
    overwritten = plan.overwritten
    for _ in owned:  # an array may pass from carry to carry, as when two buffers are swapped
        overwritten = overwritten.union(*[plan.origins[i] or _NEW for i in overwritten])
    origins = [plan.origins[i] if i in owned else None for i in range(carries)]
    return plan._replace(overwritten=overwritten, origins=origins)


def _is_worth_owning(spec: TensorSpec) -> bool:
    # A small array is cheap to copy, and a half-precision scatter works on a wider copy.
    return spec.large and spec.dtype not in dtypes.HALF


def _has_update(program: Program) -> bool:
    """Return whether the program, at any depth, updates an array that is worth owning."""

    def updates_at_any_depth(node: Node) -> bool:
        if node.op in UPDATE_OPS:
            return _is_worth_owning(program.specs[node.outputs[0]])
        return node.op.multiple and any(map(_has_update, node.programs))

    return program.derive(_has_update, lambda: any(map(updates_at_any_depth, program.nodes)))


def _allocates(node: Node) -> bool:
    """Return whether the node's result is a new array in every library, and never a view."""
    op = node.op
    combines_arrays = len(node.inputs) > 1 and (op.elementwise or op.name == "concat")
    return op in UPDATE_OPS or op.bilinear or op.name == "unslice" or combines_arrays


def _viewed_inputs(node: Node) -> Sequence[Collection[int]]:
    """Return, for each output of a node, the positions of the inputs that it may be a view of."""
    if _allocates(node):
        return [()] * len(node.outputs)
    if node.op.name in ("gather", "save_slot"):  # neither keeps its other inputs
        return [(0,)]
    if node.op.name == "cond":
        by_branch = zip(*map(_viewed_by_outputs, node.programs))
        return [{i + 1 for i in if_true | if_false} for if_true, if_false in by_branch]
    if node.op.name not in _LOOP_OPS:
        return [range(len(node.inputs))] * len(node.outputs)
    carries = node.attrs["carries"]
    in_one_step = _viewed_by_outputs(node.attrs["body"])
    viewed = [{i} for i in range(carries)]
    for positions in viewed:  # a view may pass from carry to carry
        pending = list(positions)
        while pending:
            found = in_one_step[pending.pop()] - positions
            positions.update(found)
            pending += [i for i in found if i < carries]
    stacks = [set[int]()] * (len(node.outputs) - carries)
    return [*viewed, *stacks]


def _viewed_by_outputs(program: Program) -> list[frozenset[int]]:
    """Return what `_viewed_inputs` does, but for a whole program."""

    def find() -> list[frozenset[int]]:
        viewed = {x: frozenset({i}) for i, x in enumerate(program.inputs)}
        for node in program.nodes:
            for y, positions in zip(node.outputs, _viewed_inputs(node)):
                viewed[y] = _NEW.union(*[viewed.get(node.inputs[i], _NEW) for i in positions])
        return [viewed.get(y, _NEW) for y in program.outputs]

    return program.derive(_viewed_by_outputs, find)


@final
class _Planner:
    """Walks through a program, and tracks which values are owned and which may be their views."""

    def __init__(self, program: Program, owned_inputs: frozenset[int]) -> None:
        self._program = program
        self._owned = {program.inputs[i]: frozenset({i}) for i in owned_inputs}
        self._views: dict[int, list[int]] = collections.defaultdict(list)  # the direct ones
        self._kept: set[int] = set()  # the values that a user's code may hold on to
        self._copied: set[int] = set()
        self._overwritten: set[int] = set()
        self._last_use = {x: i for i, node in enumerate(program.nodes) for x in node.inputs}
        self._last_use.update(dict.fromkeys(program.outputs, len(program.nodes)))
        self._position = 0  # of the node that is being planned

    def plan(self) -> InPlacePlan:
        nodes = []
        for node in self._program.nodes:
            donated = self._plan_node(node)
            nodes.append(node._replace(attrs={**node.attrs, DONATED: donated}) if donated else node)
            self._position += 1
        outputs = self._program.outputs
        returned = self._donate(outputs, range(len(outputs)))
        return InPlacePlan(
            program=replace(self._program, nodes=tuple(nodes)),
            copied=frozenset(self._copied),
            overwritten=frozenset(self._overwritten),
            origins=[self._owned[y] if i in returned else None for i, y in enumerate(outputs)],
        )

    def _plan_node(self, node: Node) -> frozenset[int]:
        """Note what a node does with memory, and return the positions of its donated inputs."""
        donated: frozenset[int] = frozenset()
        if node.op in UPDATE_OPS:
            donated = self._donate(node.inputs, [0])
            self._overwrite(node, donated)
            self._own(node.outputs[0], self._origins(node, donated))
            return donated
        if _allocates(node):
            self._own(node.outputs[0], _NEW)
            return donated
        if node.op.name == "reshape" and self._donate(node.inputs, [0]):
            self._own(node.outputs[0], self._origins(node, [0]))
            return donated
        if node.op.name == "cond":
            donated = self._plan_cond(node)
        elif node.op.name in _LOOP_OPS:
            donated = self._plan_loop(node)
        for y, positions in zip(node.outputs, _viewed_inputs(node)):
            if y not in self._owned:
                for position in positions:
                    self._views[node.inputs[position]].append(y)
        if _runs_host_code(node):
            self._kept.update(node.inputs)
        return donated

    def _plan_cond(self, node: Node) -> frozenset[int]:
        donated = self._donate(node.inputs, range(1, len(node.inputs)))
        # The predicate comes first among the node's inputs, and is no input of the branches.
        plans = [plan_in_place(x, frozenset(i - 1 for i in donated)) for x in node.programs]
        self._overwrite(node, [i + 1 for plan in plans for i in plan.overwritten])
        for y, if_true, if_false in zip(node.outputs, *[plan.origins for plan in plans]):
            if if_true is not None and if_false is not None:
                self._own(y, self._origins(node, [i + 1 for i in if_true | if_false]))
        return donated

    def _plan_loop(self, node: Node) -> frozenset[int]:
        plan = plan_loop(node.attrs["body"], node.attrs["carries"])
        passed_through = {i for i, origins in enumerate(plan.origins) if origins == frozenset({i})}
        donated = self._donate(node.inputs, plan.overwritten | passed_through)
        overwritten = donated & plan.overwritten
        self._overwrite(node, overwritten)
        for i in plan.overwritten:
            self._own(node.outputs[i], self._origins(node, overwritten))
        for i in donated - overwritten:
            self._own(node.outputs[i], self._origins(node, [i]))
        return donated

    def _own(self, value: int, origins: _Origins) -> None:
        if _is_worth_owning(self._program.specs[value]):
            self._owned[value] = origins

    def _origins(self, node: Node, positions: Iterable[int]) -> _Origins:
        """Return all the origins of the node's inputs at some positions."""
        return _NEW.union(*[self._owned[node.inputs[i]] for i in positions])

    def _overwrite(self, node: Node, positions: Iterable[int]) -> None:
        self._overwritten |= self._origins(node, positions)

    def _donate(self, values: Sequence[int], positions: Iterable[int]) -> frozenset[int]:
        """Return the positions at which the present node may take over the memory of `values`.

        The views of those values that are still needed are marked to be copied.
        """
        specs = self._program.specs
        donated = []
        for position in positions:
            x = values[position]
            if x not in self._owned or self._last_use[x] > self._position or values.count(x) > 1:
                continue
            views = self._views_of(x)
            live = [view for view in views if self._last_use.get(view, -1) >= self._position]
            copied_size = sum([specs[view].size or 0 for view in live])
            if self._kept.isdisjoint([x, *views]) and copied_size < (specs[x].size or 0):
                self._copied.update(live)
                donated.append(position)
        return frozenset(donated)

    def _views_of(self, value: int) -> set[int]:
        """Return the values so far that may share memory with a value, directly or not."""
        found: set[int] = set()
        pending = [value]
        while pending:
            direct = set(self._views.get(pending.pop(), ())) - found - self._copied
            found |= direct
            pending += direct
        return found


def _runs_host_code(node: Node) -> bool:
    """Return whether the node, at any depth, runs a user's code."""
    if not node.observable:
        return False
    nested = (inner for program in node.programs for inner in program.nodes)
    return bool(node.op.host) or any(map(_runs_host_code, nested))
