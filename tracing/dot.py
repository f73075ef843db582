"""Drawing a graph, in Graphviz's DOT language."""

import itertools
from collections.abc import Iterator, Sequence

from unified_api.core import Program
from unified_api.core.program import attribute_text

_LINE_LENGTH = 80
_PICTURE_LINES = 1500  # Graphviz is slow on more, and no one could read the picture
_PICTURE_SECONDS = 10

_INPUT = 'style="rounded,filled", fillcolor="#dbe9f6"'
_OUTPUT = 'style="rounded,filled", fillcolor="#dff0d8"'
_CONSTANT = 'color="#bbbbbb", fontcolor="#555555"'
_OP = 'style=filled, fillcolor="white"'


def dot_text(name: str, program: Program, inputs: Sequence[str], outputs: Sequence[str]) -> str:
    """A program in DOT, with its ends labelled. Each branch or loop body is a box of its own."""
    lines = [
        f"graph [label={_quoted(name)}, labelloc=t, fontname=Helvetica, compound=true]",
        'node [shape=box, fontname="Helvetica", fontsize=10, height=0.3]',
        'edge [arrowsize=0.6, labeldistance=2, fontname="Helvetica", fontsize=8]',
        *_statements(program, inputs, outputs, (f"n{i}" for i in itertools.count())),
    ]
    return "\n".join(["digraph {", *(f"  {line}" for line in lines), "}", ""])


def picture(text: str) -> str | None:
    """DOT text as SVG, or `None` if Graphviz is absent or the graph is too large for it."""
    import subprocess  # slow to import

    if text.count("\n") > _PICTURE_LINES:
        return None
    try:
        svg = subprocess.check_output(
            ["dot", "-Tsvg"], input=text.encode(), stderr=subprocess.PIPE, timeout=_PICTURE_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return svg.decode()


def _statements(
    program: Program, inputs: Sequence[str], outputs: Sequence[str], names: Iterator[str]
) -> Iterator[str]:
    """Only `names` are identifiers. All other text is inside quoted labels."""
    sources: dict[int, tuple[str, int | None]] = {}  # the box that gives a value, and which output

    def box(name: str, style: str, operands: Sequence[int], *lines: object) -> Iterator[str]:
        yield f"{name} [label={_quoted(*map(str, lines))}, {style}]"
        for position, value in enumerate(operands):
            source, output = sources[value]
            ends = [] if output is None else [f"taillabel={output}"]
            ends += [f"headlabel={position}"] if len(operands) > 1 else []
            yield f"{source} -> {name} [{', '.join(ends)}]" if ends else f"{source} -> {name}"

    for value, label in zip(program.inputs, inputs):
        sources[value] = (name := next(names), None)
        yield from box(name, _INPUT, (), label, program.specs[value])
    for value, array in program.constants.items():
        sources[value] = (name := next(names), None)
        shown = array.tolist() if array.size <= 4 else "constant"
        yield from box(name, _CONSTANT, (), shown, program.specs[value])
    for op, operands, attrs, results, _ in program.nodes:
        nested = {key: x for key, x in attrs.items() if type(x) is Program}
        notes = [f"{key}={attribute_text(x)}" for key, x in attrs.items() if key not in nested]
        specs = [program.specs[value] for value in results[:8]]
        yield from box(name := next(names), _OP, operands, op.name, *notes, *specs)
        sources |= {y: (name, i if len(results) > 1 else None) for i, y in enumerate(results)}
        for key, body in nested.items():
            anchor = next(names)
            yield f"subgraph cluster_{anchor} {{"
            yield f'  graph [label={_quoted(key)}, fontsize=10, style="rounded,dashed"]'
            yield f"  {anchor} [shape=point, style=invis]"
            given = [f"input {i}" for i in range(len(body.inputs))]
            taken = [f"output {i}" for i in range(len(body.outputs))]
            yield from (f"  {line}" for line in _statements(body, given, taken, names))
            yield "}"
            yield f"{name} -> {anchor} [style=dashed, arrowhead=none, lhead=cluster_{anchor}]"
    for value, label in zip(program.outputs, outputs):
        yield from box(next(names), _OUTPUT, [value], label)


def _quoted(*lines: str) -> str:
    """Lines of any text as a DOT string that shows just that text."""
    shown = []
    for line in lines:
        line = line if len(line) <= _LINE_LENGTH else f"{line[: _LINE_LENGTH - 3]}..."
        line = "".join(x if x.isprintable() else ascii(x)[1:-1] for x in line)
        shown.append(line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;"))
    return '"' + "\\n".join(shown) + '"'
