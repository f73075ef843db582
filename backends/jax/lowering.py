"""Runs a program under a JAX trace, including its control flow and its host code.

`prepare` lowers a program for JAX, once. `evaluate` then applies each node's kernel to JAX's
tracers. The backend and `export.to_jax` both use this pair.

*Host code* is Python that the compiled program calls back, such as a custom op's NumPy kernel.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax

from unified_api.backends.jax.callbacks import call_host
from unified_api.backends.jax.defenses import defensively
from unified_api.backends.jax.kernels import kernel, registry
from unified_api.backends.jax.options import barrier_in_loop, is_defensive, opaque
from unified_api.backends.shared.passes.rewinds import with_cleared_rings
from unified_api.backends.shared.passes.status import Failures
from unified_api.backends.shared.passes.strided import strided_key
from unified_api.backends.shared.passes.updates import prepare_updates
from unified_api.core import Array, Attrs, Kernel, Node, Op, Program, TensorSpec, dtypes
from unified_api.core.lowering import lower
from unified_api.ops.indexing.declarations import UPDATE_OPS, scatter_set_op
from unified_api.ops.indexing.reads import is_small_read
from unified_api.ops.repeated_indices import are_distinct, index_pattern
from unified_api.tracing.nested.custom_op import check_results, custom_op_op
from unified_api.tracing.nested.rewinding import rewind_op


def has_jax_kernel(op: Op, attrs: Attrs) -> bool:
    """Return whether this is a custom op whose author gave it a kernel in `jax.numpy`."""
    return op is custom_op_op and attrs["op"].jax is not None


def supports(op: Op) -> bool:
    """Return whether `prepare` can take an op, so that lowering should not expand it."""
    return op is rewind_op or registry.supports(op)


def prepare(program: Program) -> tuple[Program, Failures | None]:
    """Return the program in the form that `evaluate` takes, and the decoder of its errors, if any.

    XLA cannot raise. So a program that can fail, or has an effect, gets an extra last output, its
    *status*, which says which node failed. The caller must pass the status to `failures.check`,
    which raises that node's error.
    """
    program = with_cleared_rings(lower(program, supports), registry.supports)
    if not program.observable:
        return program, None
    failures = Failures(program, has_jax_kernel)
    return lower(failures.program, registry.supports), failures


def evaluate(
    program: Program,
    *inputs: Array,
    passed_constants: Mapping[int, Array] = {},
    is_nested: bool = False,
) -> list[Array]:
    """Return the outputs of a prepared program, under a JAX trace.

    `passed_constants` has tracers for the constants that should not be compiled into the code.
    `is_nested` says that the program is a branch or a loop's body, where a copy may be repeated.
    """
    values = {}
    for value, array in program.constants.items():
        constant = passed_constants[value] if value in passed_constants else jnp.asarray(array)
        values[value] = opaque(constant)
    values.update(zip(program.inputs, inputs))
    barriers = _reads_before_updates(program) if is_nested else {}
    for position, node in enumerate(program.nodes):
        if position in barriers:
            tied = barriers[position]
            values.update(zip(tied, barrier_in_loop([values[x] for x in tied])))
        arrays = [values[x] for x in node.inputs]
        if node.op.host:
            outputs = _evaluate_host_op(node, arrays, [program.specs[y] for y in node.outputs])
        elif is_nested and node.op.name == "second_run":
            outputs = list(barrier_in_loop(arrays))
        else:
            specs = [program.specs[x] for x in node.inputs]
            run: Any = _indexing_kernel(program, node) or registry.find(node.op, specs, node.attrs)
            outputs = run(*arrays) if node.op.multiple else [run(*arrays)]
        values.update(zip(node.outputs, map(opaque, outputs)))
    return [values[y] for y in program.outputs]


def _reads_before_updates(program: Program) -> dict[int, list[int]]:
    """Return the values to put behind one barrier before a node, by that node's position.

    They are the arrays that the node may overwrite, and the values that were computed from small
    parts of those arrays and are still needed. XLA would otherwise fuse a read into its later
    users, and then copy the whole array in order to keep the old entries.
    """
    last_use = {x: i for i, node in enumerate(program.nodes) for x in node.inputs}
    last_use.update(dict.fromkeys(program.outputs, len(program.nodes)))
    read_arrays: dict[int, set[int]] = {}  # the arrays whose parts each live value comes from
    barriers = {}
    for position, node in enumerate(program.nodes):
        if node.op in UPDATE_OPS or node.programs:
            candidates = node.inputs if node.programs else node.inputs[:1]
            overwritten = {x for x in candidates if last_use[x] == position}
            readers = [y for y, arrays in read_arrays.items() if arrays & overwritten]
            if readers:
                read = overwritten & set().union(*[read_arrays[y] for y in readers])
                barriers[position] = [*sorted(read), *readers]
        arrays = set().union(*[read_arrays.get(x, ()) for x in node.inputs])
        if is_small_read(program, node):
            arrays.add(node.inputs[0])
        arrays = {x for x in arrays if last_use[x] > position}
        if arrays:
            read_arrays.update({y: arrays for y in node.outputs if y in last_use})
        for x in node.inputs:
            if last_use[x] == position:
                read_arrays.pop(x, None)
    return barriers


def _indexing_kernel(program: Program, node: Node) -> Kernel | None:
    """Return a quicker kernel for a gather or a scatter whose indices are partly known."""
    key = strided_key(program, node)
    if key and key.array_axis is not None:
        return None  # XLA might copy all that the slices select, before it gathers
    if key and node.op.name == "gather":
        shape = program.specs[node.outputs[0]].dims
        return lambda x, *indices: x.at[key.filled(indices)].get(mode="clip").reshape(shape)
    if key:
        method = "set" if node.op is scatter_set_op else "add"
        if method == "add" and program.specs[node.inputs[0]].dtype is dtypes.bool:
            method = "max"  # which is "or", as in the general kernel

        def update(x: Array, part: Array, *indices: Array) -> Array:
            return getattr(x.at[key.filled(indices)], method)(part.reshape(key.part_shape))

        return update
    if node.op is not scatter_set_op:
        return None
    array, _, *index_values = node.inputs
    patterns = [index_pattern(program, value) for value in index_values]
    index_shape = jnp.broadcast_shapes(*[program.specs[value].dims for value in index_values])
    spec = program.specs[array]
    if not spec.size or not index_shape:
        return None
    if are_distinct(patterns, spec.dims[: len(patterns)], index_shape):
        return lambda x, updates, *indices: x.at[indices].set(updates)
    return None


def _evaluate_host_op(
    node: Node, arrays: Sequence[Array], output_specs: Sequence[TensorSpec]
) -> list[Array]:
    """Trace a custom op's `jax` kernel if it has one, and otherwise call back to the host code."""
    if not has_jax_kernel(node.op, node.attrs):
        return call_host(node, arrays, output_specs)
    custom_op = node.attrs["op"]

    def run_kernel(*arrays: Array) -> list[Array]:
        returned = custom_op.jax(*arrays, **node.attrs["options"].fill())
        return [jnp.asarray(y) for y in (returned if isinstance(returned, tuple) else [returned])]

    run = defensively(run_kernel) if is_defensive() else run_kernel
    results = run(*arrays)
    check_results(custom_op, "`jax` kernel", results, output_specs)
    return results


@kernel
def cond(pred: Array, *operands: Array, if_true: Program, if_false: Program) -> Any:
    branches = [partial(evaluate, branch, is_nested=True) for branch in (if_true, if_false)]
    return lax.cond(pred, *branches, *operands)


@kernel
def while_loop(*inputs: Array, body: Program, carries: int, max_steps: int | None) -> Any:
    """Trace a loop whose inputs are `carries` carries, and then the values that never change."""
    body = prepare_updates(body)
    invariants = inputs[carries:]

    def should_continue(state: Any) -> Array:
        (condition, *_), steps = state  # the first carry is the loop's condition
        return condition if max_steps is None else condition & (steps < max_steps)

    def step(state: Any) -> Any:
        carry, steps = state
        return evaluate(body, *carry, *invariants, is_nested=True), steps + 1

    carry, _ = lax.while_loop(should_continue, step, (list(inputs[:carries]), 0))
    return carry


@kernel
def scan(
    *inputs: Array, body: Program, carries: int, scanned: int, length: int, reverse: bool
) -> list[Array]:
    """Trace a scan, and return the final carries followed by the stacked outputs.

    The inputs are `carries` carries, `scanned` arrays to go through row by row, and then the values
    that never change.
    """
    body = prepare_updates(body)
    xs = inputs[carries : carries + scanned]
    invariants = inputs[carries + scanned :]

    def step(carry: list[Array], rows: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        outputs = evaluate(body, *carry, *rows, *invariants, is_nested=True)
        return outputs[:carries], outputs[carries:]

    carry, ys = lax.scan(step, list(inputs[:carries]), xs, length, reverse)
    return [*carry, *ys]
