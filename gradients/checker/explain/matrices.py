"""What more can be said of a wrong slope in a matrix."""

import contextlib
import dataclasses

import numpy as np

from unified_api.gradients.checker.engines.precision import Array, widen
from unified_api.gradients.checker.engines.scipy import MatrixEngine
from unified_api.gradients.checker.engines.subject import Input, Subject
from unified_api.gradients.checker.judge.point import Options, Point
from unified_api.gradients.checker.judge.procedure import Procedure
from unified_api.gradients.checker.measure import derivatives as ladder
from unified_api.gradients.checker.measure.directions import coordinates
from unified_api.gradients.checker.measure.local_function import Surface
from unified_api.gradients.checker.measure.outputs import Channels, numbers
from unified_api.gradients.checker.report import Finding

_HINT = (
    "it is right so long as {} stays symmetric, as when f reads one triangle. If that is meant, "
    "pass constraints='symmetric' for it"
)


def with_a_hint(finding: Finding, subject: Subject, options: Options) -> Finding:
    """Points to `constraints` if the gradient is right so long as a matrix stays symmetric."""
    position = next((n for n, x in enumerate(subject.inputs) if x.name == finding.argument), None)
    if position is None or finding.claimed is None or finding.probe or finding.order > 1:
        return finding
    source = subject.inputs[position]
    shape = source.value.shape
    if source.constraint or len(shape) < 2 or shape[-1] != shape[-2]:
        return finding
    subject = subject.only([position])
    inputs = list(subject.inputs)
    procedure = Procedure(dataclasses.replace(options, order=1, probe=False, forward=False))
    for matrix in _symmetric_forms(source.value):
        inputs[position] = Input(source.name, matrix, constraint="symmetric")
        held = dataclasses.replace(subject, inputs=inputs, forward=finding.forward)
        with contextlib.suppress(Exception):  # f may refuse that matrix
            outputs = numbers(subject.evaluate(subject.arrays))
            if np.allclose(numbers(held.evaluate(held.arrays)), outputs, atol=0):
                procedure.run(held)
                if procedure.outcome.faults or procedure.outcome.doubts:
                    break
                return dataclasses.replace(finding, diagnosis=_HINT.format(source.name))
    return finding


def _symmetric_forms(matrices: Array) -> list[Array]:
    """From the lower triangle, and from the upper."""
    wide = widen(matrices)
    diagonal = wide.real * np.eye(wide.shape[-1])
    halves = np.tril(wide, -1), np.triu(wide, 1)
    return [(x + diagonal + np.swapaxes(x, -1, -2).conj()).astype(matrices.dtype) for x in halves]


def with_its_row(finding: Finding, subject: Subject, options: Options) -> Finding:
    """A wrong column of a `jac` or a `hess`, as its worst entry."""
    assert isinstance(subject.engine, MatrixEngine)
    outputs = subject.evaluate(subject.arrays)
    if finding.index is None or finding.probe or not outputs[0].ndim or finding.claimed is None:
        return finding
    random = np.random.default_rng(options.seed)
    point = Point(subject, subject.arrays, outputs, random, options)
    leaf = point.leaves[0]
    channels = Channels(outputs, None, most=2 * outputs[0].size)
    column = int(np.ravel_multi_index(finding.index, leaf.array.shape)) if finding.index else 0
    entry = 2 * column + (finding.part == "imaginary") if leaf.is_complex else column
    if leaf.size != leaf.array.size * (1 + leaf.is_complex):  # half of a symmetric matrix
        return finding
    (line,) = coordinates(leaf, [entry])
    wide = point.surface
    surface = Surface(wide.evaluate, wide.arrays, wide.outputs, channels)
    slopes = ladder.climb(surface, [line], random, point.goal).trend
    claimed = numbers(subject.push_forward(subject.arrays, line.tangents(subject.arrays, 1))[1])
    gaps = np.abs(claimed - slopes.value[0]) - slopes.error[0] - slopes.kink[0]
    worst = int(np.where(np.isfinite(claimed), gaps, np.inf).argmax())
    _, index, _ = channels.locate(worst)
    row = int(np.ravel_multi_index(index, outputs[0].shape))
    value, error, kink = (float(x[0, worst]) for x in (slopes.value, slopes.error, slopes.kink))
    return dataclasses.replace(
        finding,
        index=(row, column),
        problem=f"{subject.engine.name} is wrong in row {row}, column {column}; "
        + finding.problem.replace("entries", "columns"),
        claimed=float(claimed[worst]),
        measured=value,
        error=error,
        kink=kink,
        cotangent="",
    )
