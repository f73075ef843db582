"""Tests the values, errors and gradients of every row of the table of ops, at its small samples."""

import re

import numpy as np
import pytest

import unified_api as ua
from tests.ops.table import TYPICAL, all_rows

ROWS = all_rows()
DIFFERENTIABLE = [row for row in ROWS if row.differentiable]

# The coarsest pass, in double and in single precision. Most are within twice what the checker
# allows for the rounding of a backward, which is 1e-8 and 2.4e-5.
RESOLUTION, SINGLE_RESOLUTION = 1e-6, 1e-4
# A gradient of zero has no relative resolution, so its absolute error is bounded instead. These are
# the samples that have one, apart from those with an empty argument or result.
ABSOLUTE_ERROR = 1e-6
STAIRS = ("ceil", "floor", "floor_divide", "round", "trunc")
IS_FLAT = {
    **dict.fromkeys([*STAIRS, "pow 0"], lambda *sample: True),
    **dict.fromkeys(["sign", "imag"], lambda x: np.isrealobj(x)),
    **dict.fromkeys(["var", "std"], lambda x, *options: x.size == 1),
    "vector_norm": lambda x, axis, keepdims, order: order == 0,  # which counts
    "trace": lambda x, offset=0: offset >= x.shape[-1],  # a diagonal with no entries
    "sinc": lambda x: not x.any(),  # at its peak
}


def each(rows, *marks):
    """Parametrize a test over the rows, and put the marks on every row that is not `TYPICAL`."""
    cases = [
        pytest.param(row, marks=() if row.name in TYPICAL else marks, id=row.name) for row in rows
    ]
    return pytest.mark.parametrize("row", cases)


def arrays_in(tree):
    return [x for x in ua.tree.leaves(tree) if isinstance(x, np.ndarray)]


def has_floats(sample):
    return any(x.dtype.kind in "fcV" for x in arrays_in(sample))


def samples_with_floats(row):
    return list(filter(has_floats, row.samples))


def check_gradients(row, samples, mode, **options):
    """Check that the checker passes the row at each sample, and at a fine enough resolution."""
    for sample in samples:
        report = ua.check_gradients(row.function, *sample, mode=mode, **(options | row.options))
        check_resolution(row, sample, report)


def is_flat(row, sample):
    if any(x.size == 0 for x in arrays_in([sample, row.reference(*sample)])):
        return True
    return row.name in IS_FLAT and IS_FLAT[row.name](*sample)


def check_resolution(row, sample, report):
    if report.resolution == np.inf:
        assert is_flat(row, sample), report
    else:
        is_single = any(x.real.dtype == np.float32 for x in arrays_in(sample))
        assert report.resolution <= (SINGLE_RESOLUTION if is_single else RESOLUTION), report
    for error in re.findall(r"was checked to ±(\S+)", "\n".join(report.notes)):
        assert float(error) <= ABSOLUTE_ERROR, report


@pytest.mark.slow_in("jax-eager")
@each(ROWS, pytest.mark.slow_in("jax-traced"))
def test_values(row, ua_mode):
    # All samples make one graph, so XLA compiles once.
    samples = [*row.samples, *row.edges]
    results = ua_mode.run(lambda samples: [row.function(*s) for s in samples], samples)
    for sample, result in zip(samples, results, strict=True):
        with np.errstate(all="ignore"):
            expected = row.reference(*sample)
        ua.testing.assert_close(result, expected, check_dtype=True)
        for y in ua.tree.leaves(result):  # the spec comes from `infer`, the array from the kernel
            assert (y.shape, y.dtype) == (np.asarray(y).shape, np.asarray(y).dtype)


@each([row for row in ROWS if row.bad])
def test_bad_input(row, ua_mode):
    for error, *arguments in row.bad:
        with pytest.raises(error) as caught:
            ua_mode.run(row.function, *arguments)
        assert isinstance(caught.value, ua.errors.Error)


@pytest.mark.parametrize("ua_mode", [m for m in ua.modes() if not m.traced], indirect=True)
@each(DIFFERENTIABLE)
def test_first_derivatives(row, ua_mode):
    check_gradients(row, samples_with_floats(row)[:1], ua_mode)


# The rules are the same code on every backend, and a backend's traced mode runs the same kernels.
# On JAX, test_large.py has the first derivatives of every row.
@pytest.mark.redundant_in("jax-eager", "torch-eager")
@pytest.mark.slow_in("numpy-eager")
@each(DIFFERENTIABLE, pytest.mark.slow, pytest.mark.redundant_in("jax-traced"))
def test_second_derivatives_and_probes(row, ua_mode):
    check_gradients(row, samples_with_floats(row)[:1], ua_mode, order=2, probe=True)


@pytest.mark.slow
@each([row for row in DIFFERENTIABLE if len(samples_with_floats(row)) > 1])
def test_gradients_at_the_other_samples(row):
    # One rule serves every mode, so only the mode that compiles nothing needs every sample.
    check_gradients(row, samples_with_floats(row)[1:], "numpy-eager", order=2, probe=True)


def test_the_typical_rows_exist():
    assert TYPICAL - {row.name for row in ROWS} == set()


@each(ROWS)
def test_unknown_sizes(row):
    """A graph traced without the first size of any argument gives the same results."""

    def loosen(x):
        is_array = isinstance(x, np.ndarray) and x.ndim
        return ua.TensorSpec((None, *x.shape[1:]), x.dtype) if is_array else x

    sample = row.samples[0]
    graph = ua.function(row.function).trace(*ua.tree.map(loosen, sample))
    ua.testing.assert_close(graph(*sample), ua.run(row.function, *sample), check_dtype=True)
