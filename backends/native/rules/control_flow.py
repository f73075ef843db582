"""Branches, loops and checks. A loop keeps each carry in one buffer, which its body overwrites."""

from collections.abc import Sequence

from unified_api.backends.native.ir.lazy_arrays import Array, Buffer, Term, literal, whole
from unified_api.backends.native.ir.steps import MANY_STEPS, Branch, Loop
from unified_api.backends.native.rules.hoisting import unlooped
from unified_api.backends.native.schedule.blocks import touched
from unified_api.backends.native.schedule.scheduler import Scheduler, Site, moves
from unified_api.backends.shared.passes.updates import merge_scatters
from unified_api.core import Node, Program

_ENDLESS = 1 << 62


@moves
def cond(
    s: Scheduler, site: Site, flag: Array, *operands: Array, if_true: Program, if_false: Program
) -> list[Array]:
    inputs, flag = [s.settled(x) for x in operands], s.view(flag)
    results = [s.block.new(y.dims, y.dtype) for y in site.results]
    inner, branches = (Scheduler(s), Scheduler(s)), []
    for scheduler, program in zip(inner, (if_true, if_false)):
        for y, result in zip(scheduler.run(program, inputs), results):
            scheduler.block.deliver(y, result)
        branches.append(scheduler.block.finish())
    reads = touched([*branches[0], *branches[1]], [x.block for x in inner])
    s.block.append(Branch([flag.buffer, *reads], [y.buffer for y in results], flag, *branches))
    return results


@moves
def fail(s: Scheduler, site: Site, failed: Array, detail: Array, **_: object) -> list[Array]:
    inner, flag = Scheduler(s), s.block.stored(failed)  # its own, which a loop may leave for later
    inner.host(site, flag, s.block.stored(detail))
    steps = inner.block.finish()
    s.block.append(Branch(touched(steps, ()), (), flag, steps, []))
    return []


@moves
def while_loop(
    s: Scheduler, site: Site, *inputs: Array, body: Program, carries: int, max_steps: int | None
) -> Sequence[Array]:
    if max_steps == 0:
        return inputs[:carries]
    length = _ENDLESS if max_steps is None else min(max_steps, _ENDLESS)
    return _loop(s, body, inputs[:carries], (), inputs[carries:], [], length, tests=True)


@moves
def scan(
    s: Scheduler,
    site: Site,
    *inputs: Array,
    body: Program,
    carries: int,
    scanned: int,
    length: int,
    reverse: bool,
) -> Sequence[Array]:
    if not length:
        return [*inputs[:carries], *[literal(0, y.dtype, y.dims) for y in site.results[carries:]]]
    zeros = [i for i, x in enumerate(inputs) if x.term.bytes is not None and not any(x.term.bytes)]
    if program := unlooped(site.specs, zeros, body, carries, scanned, length, reverse):
        return s.run(program, inputs)
    end = carries + scanned
    window = ((length - 1, length, -1) if reverse else (0, length, 1),)
    xs = [s.settled(x).sliced(window) for x in inputs[carries:end]]
    ys = [s.block.new(y.dims, y.dtype) for y in site.results[carries:]]
    targets = [y.sliced(window) for y in ys]
    return [*_loop(s, body, inputs[:carries], xs, inputs[end:], targets, length), *ys]


def _row(x: Array) -> Array:
    """The first row, in a buffer that its loop moves on to the next."""
    if x.term.bytes is not None:
        return Array(x.shape[1:], x.term)
    buffer = Buffer(x.size // x.shape[0] * x.dtype.itemsize, rows=x)
    return Array(x.shape[1:], Term("load", x.dtype, (), buffer, 0, x.term.strides[1:]))


def _loop(
    s: Scheduler, body: Program, first: Sequence[Array], xs: Sequence[Array],
    fixed: Sequence[Array], ys: Sequence[Array], length: int, tests: bool = False,
) -> list[Array]:  # fmt: skip
    """The last carries. If it `tests`, the loop also ends once the first carry is false."""
    body = merge_scatters(body)
    inner = Scheduler(s, min(length, MANY_STEPS) if tests else length)
    values, nodes = _hoisted(s, body, fixed)
    inner.steady = {x.buffer for x in values.values() if x.is_view}
    carries = [s.block.copied(x) for x in first]
    rows, stacked = list(map(_row, xs)), list(map(_row, ys))
    values.update(zip(body.inputs, (*carries, *rows)))
    following = [whole(Buffer(x.buffer.size), x.shape, x.dtype) for x in carries]
    waiting = list(zip(body.outputs, (*following, *stacked), strict=True))

    # An old carry is stacked before the body, so that the new one may take its place.
    early = [pair for pair in waiting[len(carries) :] if pair[0] in body.inputs[: len(carries)]]
    for y, target in early:
        inner.block.deliver(values[y], target)
    inner.advance(body, nodes, values)
    for y, target in (pair for pair in waiting if pair not in early):
        inner.block.deliver(values[y], target)
    steps = inner.block.finish([(a.buffer, b.buffer) for a, b in zip(carries, following)])

    moving = {x.buffer: None for x in (*rows, *stacked) if x.is_view}
    reads = [x.rows.buffer if x in moving and x.rows else x for x in touched(steps, [inner.block])]
    reads += [x.buffer for x in xs if x.is_view]
    writes = [x.buffer for x in (*carries, *ys)]
    flag = carries[0] if tests else None
    s.block.append(Loop([*reads, *writes], writes, steps, length, flag, list(moving)))
    return carries


def _hoisted(
    s: Scheduler, body: Program, fixed: Sequence[Array]
) -> tuple[dict[int, Array], list[Node]]:
    """Compute before a loop what is the same at every step. Give that, and the other nodes."""
    values = s.start(body, zip(body.inputs[len(body.inputs) - len(fixed) :], fixed))
    known, steady, rest = set(values), list[Node](), list[Node]()
    for node in body.nodes:
        if hoists := not node.op.multiple and known.issuperset(node.inputs):
            known.update(node.outputs)
        (steady if hoists else rest).append(node)
    s.advance(body, steady, values)
    used = dict.fromkeys([*(x for node in rest for x in node.inputs), *body.outputs])
    return {value: s.settled(values[value]) for value in used if value in known}, rest
