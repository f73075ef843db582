"""Passes from program to program. None of them changes a value, an error or an effect."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from types import MappingProxyType
from typing import TYPE_CHECKING

from unified_api.core.op import Op
from unified_api.ops.markers import identity

if TYPE_CHECKING:
    from unified_api.core.program import Node, Program


def simplify(program: Program) -> Program:
    """Remove repeated and dead work. The result has the same gradients."""
    return _prune(_merge(program, lambda op: op is identity), lambda node, live: node)


def lower(program: Program) -> Program:
    """Also remove all that only gradients need. The result is for a backend alone."""
    if any(node.op.transparent for node in program.nodes):
        program = _merge(program, lambda op: op.transparent)
    return _prune(program, _lower_nested)


def _merge(program: Program, skip: Callable[[Op], bool]) -> Program:
    """Compute equal nodes once, and bypass the transparent ops that `skip` picks."""
    alias: dict[int, int] = {}
    seen: dict[Hashable, tuple[int, ...]] = {}
    nodes = []
    for node in program.nodes:
        op, inputs, attrs, outputs, _ = node
        if not alias.keys().isdisjoint(inputs):
            inputs = tuple([alias.get(value, value) for value in inputs])
            node = node._replace(inputs=inputs)
        if op.transparent and skip(op):
            alias.update(zip(outputs, inputs))
        elif op.multiple and (op.effect or any(p.observable for p in node.programs)):
            nodes.append(node)
        elif (key := (op, inputs, *attrs.values())) in seen:
            alias.update(zip(outputs, seen[key]))
        else:
            nodes.append(node)
            seen[key] = outputs
    outputs = tuple([alias.get(value, value) for value in program.outputs])
    return replace(program, nodes=tuple(nodes), outputs=outputs)


def _prune(program: Program, trim: Callable[[Node, set[int]], Node]) -> Program:
    """Drop what no output needs. A node on partial shapes stays, since it may yet be an error."""
    live, specs, partial = set(program.outputs), program.specs, not program.static
    nodes = []
    for node in reversed(program.nodes):
        if (
            not live.isdisjoint(node.outputs)
            or node.observable
            or (partial and (node.op.rebuild or not all(specs[x].static for x in node.inputs)))
        ):
            nodes.append(trim(node, live) if node.op.multiple else node)
            live.update(node.inputs)
    constants = {value: array for value, array in program.constants.items() if value in live}
    return replace(program, constants=MappingProxyType(constants), nodes=tuple(reversed(nodes)))


def _lower_nested(node: Node, live: set[int]) -> Node:
    attrs = dict(node.attrs)
    if node.op.name == "scan":
        # A scan stacks its carries for the backward pass. Most of them are never read.
        body = attrs["body"]
        kept = [i for i, y in enumerate(node.outputs) if i < attrs["carries"] or y in live]
        attrs["body"] = replace(body, outputs=tuple(body.outputs[i] for i in kept))
        node = node._replace(outputs=tuple(node.outputs[i] for i in kept))
    node = node._replace(attrs=attrs)
    nested = node.programs
    attrs.update({name: lower(x) for name, x in attrs.items() if any(x is p for p in nested)})
    return node
