"""Every row of the table of ops, in every mode."""

import numpy as np
import pytest

import unified_api as ua
from tests.ops.table import TYPICAL, all_rows

ROWS = all_rows()


def each(rows, slow_in=()):
    """In the modes of `slow_in`, `make test` has only the typical rows."""
    marks = lambda row: () if row.name in TYPICAL else pytest.mark.slow_in(*slow_in)
    cases = [pytest.param(row, marks=marks(row), id=row.name) for row in rows]
    return pytest.mark.parametrize("row", cases)


def has_floats(sample):
    return any(isinstance(x, np.ndarray) and x.dtype.kind in "fcV" for x in ua.tree.leaves(sample))


def check_gradients(row, mode, which):
    options = {"order": 2, "probe": True, **row.options}
    for sample in [sample for sample in row.samples if has_floats(sample)][which]:
        ua.check_gradients(row.function, *sample, mode=mode, **options)


@each(ROWS, slow_in=["jax-eager", "jax-traced"])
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


@each(
    [row for row in ROWS if row.differentiable],
    slow_in=["numpy-traced", "jax-traced", "native-traced"],
)
def test_gradients(row, ua_mode):
    check_gradients(row, ua_mode, slice(1))


@pytest.mark.slow
@each([row for row in ROWS if row.differentiable and sum(map(has_floats, row.samples)) > 1])
def test_gradients_at_the_other_samples(row):
    # One rule serves every mode, so only the mode that compiles nothing needs every sample.
    check_gradients(row, "numpy-eager", slice(1, None))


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
