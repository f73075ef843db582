"""Adds to a finding what is particular to matrices.

An input matrix may only need to be declared symmetric. And where the rule under test is a `jac` or
a `hess`, the finding should give a row and a column of that matrix.
"""

import contextlib
import dataclasses

import numpy as np

from unified_api.gradients.checker.engines.precision import Array, as_reals, widen
from unified_api.gradients.checker.engines.scipy import MatrixEngine
from unified_api.gradients.checker.engines.subject_under_test import Input, Subject
from unified_api.gradients.checker.judge.point import CheckOptions, Point
from unified_api.gradients.checker.judge.procedure import Procedure
from unified_api.gradients.checker.measure.derivatives import sweep
from unified_api.gradients.checker.measure.directions import coordinate_directions
from unified_api.gradients.checker.measure.local_function import LocalFunction
from unified_api.gradients.checker.measure.outputs import OutputComponents, concatenated_reals
from unified_api.gradients.checker.report import Finding

_SYMMETRY_HINT = (
    "the gradient is right so long as {} stays symmetric, as when f reads one triangle. If that "
    "is intended, pass constraints='symmetric' for that argument"
)


def with_symmetry_hint(finding: Finding, subject: Subject, options: CheckOptions) -> Finding:
    """Suggest `constraints` if the gradient is right so long as its matrix stays symmetric."""
    names = [each.name for each in subject.inputs]
    is_plain_mismatch = finding.claimed is not None and not finding.probe and finding.order == 1
    if finding.argument not in names or not is_plain_mismatch:
        return finding
    position = names.index(finding.argument)
    source = subject.inputs[position]
    shape = source.value.shape
    if source.constraint or len(shape) < 2 or shape[-1] != shape[-2]:
        return finding
    subject = subject.checking_only([position])
    inputs = list(subject.inputs)
    procedure = Procedure(dataclasses.replace(options, order=1, probe=False, forward=False))
    for matrix in _symmetric_forms(source.value):
        inputs[position] = Input(source.name, matrix, constraint="symmetric")
        constrained = dataclasses.replace(subject, inputs=inputs, forward=finding.forward)
        with contextlib.suppress(Exception):  # f may refuse that matrix
            outputs = concatenated_reals(subject.evaluate(subject.arrays))
            symmetric_outputs = concatenated_reals(constrained.evaluate(constrained.arrays))
            if not np.allclose(symmetric_outputs, outputs, atol=0):
                continue  # f reads the other triangle, or both
            procedure.run(constrained)
            if procedure.outcome.faults or procedure.outcome.undecided:
                break
            return dataclasses.replace(finding, diagnosis=_SYMMETRY_HINT.format(source.name))
    return finding


def _symmetric_forms(matrices: Array) -> list[Array]:
    """Return the Hermitian matrices that have the same lower triangle, and the same upper one."""
    wide = widen(matrices)
    diagonal = wide.real * np.eye(wide.shape[-1])
    halves = np.tril(wide, -1), np.triu(wide, 1)
    return [(x + diagonal + np.swapaxes(x, -1, -2).conj()).astype(matrices.dtype) for x in halves]


def with_row_and_column(finding: Finding, subject: Subject, options: CheckOptions) -> Finding:
    """Narrow a finding on a `jac` or a `hess`, which names a wrong column, to its worst entry."""
    assert isinstance(subject.engine, MatrixEngine)
    outputs = subject.evaluate(subject.arrays)
    (output,) = outputs
    if finding.index is None or finding.probe or not output.ndim or finding.claimed is None:
        return finding
    random = np.random.default_rng(options.seed)
    point = Point(subject, subject.arrays, outputs, random, options)
    leaf = point.leaves[0]
    if leaf.size != as_reals(leaf.array).size:  # only half of a symmetric matrix is moved
        return finding
    column = int(np.ravel_multi_index(finding.index, leaf.array.shape)) if finding.index else 0
    entry = column
    if leaf.is_complex:
        entry = 2 * column + 1 if finding.part == "imaginary" else 2 * column
    (direction,) = coordinate_directions(leaf, [entry])

    # Measure that column again, with a derivative for every real number of the output.
    components = OutputComponents(outputs, None, max_components=2 * output.size)
    pooled_f = point.accurate_f
    f = LocalFunction(pooled_f.evaluate, pooled_f.arrays, pooled_f.outputs, components)
    estimates = sweep(f, [direction], random, point.target_error).trend
    (measured,) = estimates.value
    (error,) = estimates.error
    (kink,) = estimates.kink
    _, tangents = subject.push_forward(subject.arrays, direction.tangents(subject.arrays, 1))
    claimed = concatenated_reals(tangents)

    gaps = np.abs(claimed - measured) - error - kink
    worst = int(np.where(np.isfinite(claimed), gaps, np.inf).argmax())
    _, output_index, _ = components.locate(worst)
    row = int(np.ravel_multi_index(output_index, output.shape))
    wrong_columns = finding.problem.replace("entries", "columns")
    return dataclasses.replace(
        finding,
        index=(row, column),
        problem=f"{subject.engine.name} is wrong in row {row}, column {column}; {wrong_columns}",
        claimed=float(claimed[worst]),
        measured=float(measured[worst]),
        error=float(error[worst]),
        kink=float(kink[worst]),
        cotangent="",
    )
