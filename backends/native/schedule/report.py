"""Showing a user what the native backend makes of a graph."""

import collections
from collections.abc import Iterator, Sequence

from unified_api.backends.native.ir.loop_nests import Loops
from unified_api.backends.native.ir.steps import Branch, Call, Copy, Host, Loop, Step
from unified_api.core import Node


def describe(steps: Sequence[Step], loops: bool) -> str:
    every = [x for step in steps for x in step.walk()]
    kernels = sum(isinstance(x, Call) for x in every)
    hosts = sum(isinstance(x, Host) and not x.node.op.error for x in every)
    return "\n".join([f"kernels: {kernels} native, {hosts} on NumPy", *_lines(steps, loops)])


def _lines(steps: Sequence[Step], loops: bool) -> Iterator[str]:
    def inside(steps: Sequence[Step]) -> list[str]:
        return [f"  {line}" for line in _lines(steps, loops)]

    for step in steps:
        match step:
            case Call(routine=Loops() as nest):
                yield _summary(nest)
                yield from (f"  {line}" for line in nest.lines() if loops)
            case Call(label=label):
                yield label
            case Copy(source=source):
                yield f"copy of {source.size} bytes"
            case Branch(if_true=[Host(node=node)]) if node.op.error:
                yield f"check{_at(node)}"
            case Host(node=node, specs=specs):
                yield f"NumPy: {node.op.name}({', '.join(map(str, specs))}){_at(node)}"
            case Branch(if_true=if_true, if_false=if_false):
                yield from ("if:", *inside(if_true), "else:", *inside(if_false))
            case Loop(body=body, length=length, flag=flag):
                yield from ("while:" if flag else f"{length} times:", *inside(body))


def _summary(nest: Loops) -> str:
    kernel = nest.kernel
    names = [x.op for x in kernel.instructions if x.data is None]
    names += [
        f"{'reduce' if x.reduces else 'scatter'} {x.combine}" for x in kernel.stores if x.combine
    ]
    counts = [f"{name} ×{n}" if n > 1 else name for name, n in collections.Counter(names).items()]
    box = "x".join(map(str, kernel.dims)) or "scalars"
    return f"fused over {box}: {', '.join(counts) or 'move'}"


def _at(node: Node) -> str:
    return f" at {node.location}" if node.location else ""
