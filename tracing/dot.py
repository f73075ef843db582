"""Drawing a program in Graphviz's DOT language, and rendering that text as a picture.

Each input, constant, op and output is a box, and each use of a value is an edge. A branch or a
loop's body is drawn inside a dashed frame of its own, which DOT calls a cluster.
"""

import itertools
from collections.abc import Iterator, Sequence

from unified_api.core import Program
from unified_api.core.program import attribute_text

# These keep a box small enough to read.
_MAX_LABEL_WIDTH = 80
_MAX_SHOWN_ELEMENTS = 4
_MAX_SHOWN_OUTPUTS = 8

_MAX_RENDERED_LINES = 1500  # Graphviz is slow on more, and no one could read the picture
_RENDER_TIMEOUT_SECONDS = 10

_INPUT_STYLE = 'style="rounded,filled", fillcolor="#dbe9f6"'
_OUTPUT_STYLE = 'style="rounded,filled", fillcolor="#dff0d8"'
_CONSTANT_STYLE = 'color="#bbbbbb", fontcolor="#555555"'
_OP_STYLE = 'style=filled, fillcolor="white"'


def dot_text(name: str, program: Program, inputs: Sequence[str], outputs: Sequence[str]) -> str:
    """Return a program in DOT, with the title `name` and with labels for its inputs and outputs."""
    identifiers = (f"n{i}" for i in itertools.count())
    lines = [
        f"graph [label={_quoted(name)}, labelloc=t, fontname=Helvetica, compound=true]",
        'node [shape=box, fontname="Helvetica", fontsize=10, height=0.3]',
        'edge [arrowsize=0.6, labeldistance=2, fontname="Helvetica", fontsize=8]',
        *_statements(program, inputs, outputs, identifiers),
    ]
    return "\n".join(["digraph {", *(f"  {line}" for line in lines), "}", ""])


def render_svg(text: str) -> str | None:
    """Return DOT text as SVG, or `None` if Graphviz is absent or the graph is too large for it."""
    import subprocess  # slow to import

    if text.count("\n") > _MAX_RENDERED_LINES:
        return None
    try:
        svg = subprocess.check_output(
            ["dot", "-Tsvg"],
            input=text.encode(),
            stderr=subprocess.PIPE,
            timeout=_RENDER_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return svg.decode()


def _statements(
    program: Program, inputs: Sequence[str], outputs: Sequence[str], identifiers: Iterator[str]
) -> Iterator[str]:
    """Yield the lines of DOT that draw a program, whose inputs and outputs have these labels.

    Each box takes its name from `identifiers`. A user's text appears only inside quoted labels.
    """
    # For each value, the box that computes it and, if that box has several outputs, its position.
    sources: dict[int, tuple[str, int | None]] = {}

    def box(name: str, style: str, operands: Sequence[int], *lines: object) -> Iterator[str]:
        """Yield a box that shows these lines, and an edge to it from each operand."""
        yield f"{name} [label={_quoted(*map(str, lines))}, {style}]"
        for position, value in enumerate(operands):
            source, output_position = sources[value]
            labels = []
            if output_position is not None:
                labels.append(f"taillabel={output_position}")
            if len(operands) > 1:
                labels.append(f"headlabel={position}")
            edge = f"{source} -> {name}"
            yield f"{edge} [{', '.join(labels)}]" if labels else edge

    for value, label in zip(program.inputs, inputs):
        name = next(identifiers)
        sources[value] = (name, None)
        yield from box(name, _INPUT_STYLE, (), label, program.specs[value])
    for value, array in program.constants.items():
        name = next(identifiers)
        sources[value] = (name, None)
        shown = array.tolist() if array.size <= _MAX_SHOWN_ELEMENTS else "constant"
        yield from box(name, _CONSTANT_STYLE, (), shown, program.specs[value])
    for node in program.nodes:
        name = next(identifiers)
        bodies = {key: x for key, x in node.attrs.items() if type(x) is Program}
        attrs = [f"{key}={attribute_text(x)}" for key, x in node.attrs.items() if key not in bodies]
        specs = [program.specs[value] for value in node.outputs[:_MAX_SHOWN_OUTPUTS]]
        yield from box(name, _OP_STYLE, node.inputs, node.op.name, *attrs, *specs)
        for position, value in enumerate(node.outputs):
            sources[value] = (name, position if len(node.outputs) > 1 else None)
        for label, body in bodies.items():
            yield from _cluster(name, label, body, identifiers)
    for value, label in zip(program.outputs, outputs):
        yield from box(next(identifiers), _OUTPUT_STYLE, [value], label)


def _cluster(owner: str, label: str, body: Program, identifiers: Iterator[str]) -> Iterator[str]:
    """Yield a frame that holds a nested program, and a dashed line to it from the box `owner`."""
    anchor = next(identifiers)  # an edge must end at a node, so the frame gets an invisible one
    yield f"subgraph cluster_{anchor} {{"
    yield f'  graph [label={_quoted(label)}, fontsize=10, style="rounded,dashed"]'
    yield f"  {anchor} [shape=point, style=invis]"
    inputs = [f"input {i}" for i in range(len(body.inputs))]
    outputs = [f"output {i}" for i in range(len(body.outputs))]
    for line in _statements(body, inputs, outputs, identifiers):
        yield f"  {line}"
    yield "}"
    yield f"{owner} -> {anchor} [style=dashed, arrowhead=none, lhead=cluster_{anchor}]"


def _quoted(*lines: str) -> str:
    """Return a DOT string that shows these lines literally, whatever characters they hold."""
    shown = []
    for line in lines:
        if len(line) > _MAX_LABEL_WIDTH:
            line = f"{line[: _MAX_LABEL_WIDTH - 3]}..."
        # An unprintable character is shown as Python's escape sequence for it.
        line = "".join(x if x.isprintable() else ascii(x).strip("'") for x in line)
        shown.append(line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;"))
    return '"' + "\\n".join(shown) + '"'
