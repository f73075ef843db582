"""Rewrites each `mapped_loop` as a `scan` over small chunks of its examples.

A `mapped_loop` is a loop under `vmap` whose examples take different numbers of steps. In *lock
step*, a batch takes a step for as long as any of its examples goes on, so one slow example holds up
all the others. Here only the examples of a chunk run in lock step, one in each vector lane, as in
ISPC. A chunk is small enough to stay in registers, and threads can share the chunks.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple, final

from unified_api.backends.native.ir.rounding import round_up
from unified_api.backends.native.ir.target import WORD_BYTES, vector_bytes
from unified_api.core import Attrs, Node, Op, Program, Tensor, Tensors, TensorSpec
from unified_api.core.lowering import Rewriter, lower
from unified_api.core.program import map_programs, nodes_at_any_depth
from unified_api.ops.creation import arange, zeros
from unified_api.ops.elementwise import minimum
from unified_api.ops.indexing.declarations import UPDATE_OPS, gather_op
from unified_api.ops.manipulation import reshape
from unified_api.tracing.batching.batcher import Divergence
from unified_api.tracing.batching.mapped_loops import example_count, in_lock_step, mapped_loop_op
from unified_api.tracing.nested.control_ops import scan_op

# A step mostly waits for its own results, so several independent vectors run in the time of one.
_VECTORS_PER_CHUNK = 4
# The most elements that a value of a chunk should have. Larger examples need fewer in a chunk, or
# fill the vectors by themselves, and then run alone.
_CHUNK_ELEMENTS = 512
# In lock step, each step copies an example's whole array to update a part of it. So an example that
# updates an array of more elements than this runs alone.
_LARGE_UPDATED_ARRAY = 32
# A product with a shared matrix of this many elements is worth a tiled routine, which needs about
# `_PRODUCT_CHUNK` rows to run at full speed.
_LARGE_MATRIX = 256
_PRODUCT_CHUNK = 32


def split_into_chunks(program: Program) -> Program:
    """Return the program with every `mapped_loop`, at any depth, replaced by plain loops."""
    if not any(node.op is mapped_loop_op for node in nodes_at_any_depth(program)):
        return program
    # The chunks are never differentiated, so they need none of the ops that only steer gradients.
    return _ChunkRewriter().rewrite(lower(program, lambda op: True))


@final
class _ChunkRewriter(Rewriter):
    """Records a `scan` over chunks in place of each `mapped_loop`."""

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        if op is not mapped_loop_op:
            return super().execute(op, inputs, map_programs(split_into_chunks, attrs))
        return _run_in_chunks(inputs, **attrs)


def _run_in_chunks(inputs: Tensors, program: Program, mapped: Sequence[bool]) -> Tensors:
    """Record the work of a `mapped_loop`, and return its outputs."""
    examples = example_count([x.spec for x in inputs], mapped)
    if not examples:
        return tuple(zeros((0, *spec.dims), spec.dtype) for spec in program.output_specs)
    chunk = _chunk_size(program, mapped, examples)
    chunks = -(-examples // chunk)
    padded = chunks * chunk
    body = program if chunk == 1 else in_lock_step(program, chunk, mapped, Divergence.MASKED)
    if chunks == 1 and chunk > 1:
        return body.replay(inputs)

    def in_chunks(x: Tensor) -> Tensor:
        if padded > examples:  # Copies of the last example cause no error or delay of their own.
            x = gather_op(x, minimum(arange(padded), examples - 1))
        return x if chunk == 1 else reshape(x, (chunks, chunk, *x.shape[1:]))

    # A scan takes its scanned inputs before the inputs that every step shares.
    order = sorted(range(len(inputs)), key=lambda i: not mapped[i])
    batches = scan_op.apply(
        *[in_chunks(inputs[i]) if mapped[i] else inputs[i] for i in order],
        body=replace(body, inputs=tuple(body.inputs[i] for i in order)),
        carries=0,
        scanned=sum(mapped),
        length=chunks,
        reverse=False,
    )
    pairs = zip(batches, program.output_specs)
    return tuple(reshape(y, (padded, *spec.dims))[:examples] for y, spec in pairs)


def _chunk_size(program: Program, mapped: Sequence[bool], examples: int) -> int:
    """Return how many examples should run in lock step. The result is at most `examples`."""
    nodes = list(_per_example_nodes(program, mapped))
    results = [y for node in nodes for y in node.results]
    updated = [y for node in nodes if node.op in UPDATE_OPS for y in node.results]
    calls_python = any(node.op.host for node in nodes)  # which takes one example at a time anyway
    if calls_python or _most_elements(updated) > _LARGE_UPDATED_ARRAY:
        return 1
    element_bytes = max([y.dtype.itemsize for y in results if y.inexact], default=WORD_BYTES)
    lanes = vector_bytes() // element_bytes
    example_size = _most_elements(results)
    factors = [x for node in nodes if node.op.name == "matmul" for x in node.shared]
    if _most_elements(factors) >= max(_LARGE_MATRIX, example_size + 1):
        widest = _PRODUCT_CHUNK
    else:
        vectors = min(_CHUNK_ELEMENTS // (example_size * lanes), _VECTORS_PER_CHUNK)
        widest = vectors * lanes
    if not widest:
        return 1
    # Even out the chunks, so that the last is not mostly padding.
    chunks = -(-examples // widest)
    return min(round_up(-(-examples // chunks), lanes), examples)


def _most_elements(specs: Sequence[TensorSpec]) -> int:
    """Return the size of the largest spec, and at least 1."""
    return max([1, *(x.size or 0 for x in specs)])


class _PerExampleNode(NamedTuple):
    """A node whose results differ between examples, with the specs of its shared inputs."""

    op: Op
    shared: list[TensorSpec]
    results: list[TensorSpec]


def _per_example_nodes(program: Program, mapped: Sequence[bool]) -> Iterator[_PerExampleNode]:
    """Yield the nodes, at any depth, that may depend on the inputs which `mapped` marks."""
    varying = set(compress(program.inputs, mapped))
    for node in program.nodes:
        flags = [x in varying for x in node.inputs]
        if not any(flags):
            continue
        varying.update(node.outputs)
        shared = [program.specs[x] for x, flag in zip(node.inputs, flags) if not flag]
        yield _PerExampleNode(node.op, shared, [program.specs[y] for y in node.outputs])
        flags[: _carry_count(node)] = [True] * _carry_count(node)
        for nested in node.programs:  # each takes the last of the node's inputs
            yield from _per_example_nodes(nested, flags[len(flags) - len(nested.inputs) :])


def _carry_count(node: Node) -> int:
    """Return how many of a node's first inputs change from one step of a loop to the next."""
    if node.op.name == "rewind":
        return sum(len(program.outputs) for program in node.programs)
    return int(node.attrs.get("carries", 0))
