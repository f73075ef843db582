"""Puts off forward mode over a very long tape until the graph is compiled.

Code that is written scalar by scalar records thousands of ops, and applying their JVPs takes longer
than all the rest of a trace. So the tape becomes the program of one `deferred_tangent` op, which
lowering expands. A process that finds the compiled graph in the cache on disk never expands it.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from unified_api.core import Node, Op, Program, Tensor, Tensors, TensorSpec, current, leaves
from unified_api.gradients.analysis.infinities import has_infinity
from unified_api.gradients.cotangents import Cotangents
from unified_api.gradients.engine.forward import deferred_tangent_op
from unified_api.gradients.entries import Entry
from unified_api.gradients.table import NO_GRADIENT, RULES
from unified_api.ops.markers import reassign
from unified_api.tracing.batching.batcher import Batcher, rule
from unified_api.tracing.builder import Builder, TracedValue

_MIN_ENTRIES = 2000  # the JVPs of fewer ops take under a fifth of a second


def deferred_jvp(
    entries: Sequence[Entry], sources: Sequence[Any], targets: Sequence[Tensor]
) -> Callable[[Cotangents], list[Tensor]] | None:
    """Return a function from the sources' tangents to the targets', if the tape can be put off.

    Every size must be known. The function's argument may leave out the last sources.
    """
    builder = current()
    # A transform or an enclosing trace would only expand the op again.
    is_outermost = (
        isinstance(builder, Builder) and builder._outside and not builder._outside.tracing
    )
    if len(entries) < _MIN_ENTRIES or not is_outermost:
        return None
    if not all(isinstance(x, Tensor) for x in sources):
        return None
    if not all(map(_always_has_jvp, {op for op, *_ in entries})):
        return None
    program, operands = _as_program(entries, [x._tensor() for x in sources], targets)
    # Forward mode guards against an infinity that it can see, and it cannot see into an operand.
    if any(has_infinity(x, fetch=True) for x in operands):
        return None

    def jvp(seeds: Cotangents) -> list[Tensor]:
        counts = [len(leaves(seed)) for seed in seeds] + [0] * (len(operands) - len(seeds))
        attrs = {"program": program, "counts": tuple(counts)}
        tangents_and_masks = deferred_tangent_op.apply(*operands, *leaves(seeds), **attrs)
        return list(tangents_and_masks[::2])

    return jvp


def _always_has_jvp(op: Op) -> bool:
    """Return whether the op's JVP needs none of the user's code, and has no error to report."""
    has_rule = op in RULES and op not in NO_GRADIENT and op is not reassign
    return has_rule and (op.linear or not op.multiple)


def _as_program(
    entries: Sequence[Entry], sources: Sequence[Tensor], targets: Sequence[Tensor]
) -> tuple[Program, list[Tensor]]:
    """Return a tape as a program that gives the targets, and the tensors to pass to that program.

    Those tensors are the sources, and then the tensors that do not depend on a source.
    """
    specs: list[TensorSpec] = [x.spec for x in sources]
    inputs = dict(enumerate(sources))
    constants: dict[int, np.ndarray] = {}
    dependent: dict[Hashable, int] = {x._key: value for value, x in inputs.items()}
    independent: dict[Hashable, int] = {}

    def value_of(x: Tensor) -> int:
        if x._key in dependent:
            return dependent[x._key]
        data = x._data
        is_traced = type(data) is TracedValue
        identity = data if is_traced else x
        if identity not in independent:
            independent[identity] = len(specs)
            if is_traced and data.known is not None:
                constants[len(specs)] = data.known
            else:
                inputs[len(specs)] = x
            specs.append(x.spec)
        return independent[identity]

    nodes = []
    for op, xs, attrs, ys, location in entries:
        operands = tuple(map(value_of, xs))
        results = tuple(range(len(specs), len(specs) + len(ys)))
        for y, value in zip(ys, results):
            specs.append(y.spec)
            if y._key:
                dependent[y._key] = value
        nodes.append(Node(op, operands, attrs, results, location))
    outputs = tuple(map(value_of, targets))
    program = Program(tuple(specs), tuple(inputs), constants, tuple(nodes), outputs)
    return program, list(inputs.values())


@rule("deferred_tangent")
def _stay_deferred(batcher: Batcher, op: Op, *inputs: Tensor, **attrs: Any) -> Tensors:
    return batcher._defer(op, inputs, attrs)
