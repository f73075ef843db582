"""Tests that a size which a graph claims holds at every call, and that provable sizes are known."""

import itertools

import numpy as np
import pytest

import unified_api as ua
from tests.ops.test_table import ROWS, each
from tests.released.record import cases, cube
from tests.released.test_releases import GRAPHS, graphs
from unified_api.core.spec import refines
from unified_api.ops.partial.deferred import DEFERRABLE, SIZE_RULES
from unified_api.testing import assert_close

SIZES = (0, 1, 2, 3, 4, 7, 12)


def is_array(x):
    return isinstance(x, np.ndarray) and x.ndim > 0


def with_size(sample, axes, size):
    """The sample with that size on these axes of its arrays; `None` gives specs."""
    numbers = itertools.count()

    def change(x):
        if not is_array(x):
            return x
        number = next(numbers)
        shape = [size if (number, axis) in axes else n for axis, n in enumerate(x.shape)]
        return ua.TensorSpec(shape, x.dtype) if size is None else np.resize(x, shape)

    return ua.tree.map(change, sample)


def choices(sample):
    """Each axis alone, those of each size together, and all."""
    arrays = [x for x in ua.tree.leaves(sample) if is_array(x) and x.dtype != bool]
    sizes = {
        (i, axis): n
        for i, x in enumerate(filter(is_array, ua.tree.leaves(sample)))
        for axis, n in enumerate(x.shape)
        if any(x is y for y in arrays)
    }
    alike = [tuple(at for at in sizes if sizes[at] == n) for n in set(sizes.values())]
    return dict.fromkeys([*zip(sizes), *alike, tuple(sizes)])


def static_specs(f, sample):
    return ua.function(f).trace(*sample).outputs


@pytest.mark.sampled(7)
@each(ROWS)
def test_a_claimed_size_holds_at_every_call(row):
    for sample in row.samples:
        for axes in choices(sample):
            try:
                claimed = static_specs(row.function, with_size(sample, axes, None))
            except ua.errors.Error as error:
                assert "depends on" in str(error) or "every size of" in str(error)
                continue
            for given in [sample, *(with_size(sample, axes, size) for size in SIZES)]:
                try:
                    true = static_specs(row.function, given)
                except ua.errors.Error:
                    continue
                assert len(true) == len(claimed) and all(map(refines, true, claimed)), (axes, true)


def test_every_deferrable_function_has_a_rule():
    only_without_a_rank = ["concat", "matrix_transpose", "moveaxis", "stack", "swapaxes"]
    assert sorted(DEFERRABLE.keys() ^ SIZE_RULES.keys()) == only_without_a_rank


FUNCTIONS = {name: function for name, function, _, _ in cases()}
# Version 0.2.0 also saved this loop with a bound that cut it short, which is an error now.
FUNCTIONS["capped loop"] = FUNCTIONS["bounded loop"]
# The graphs that releases saved with unknown sizes or ranks, such as ("0.1.0 add", "sizes").
SAVED_WITH_UNKNOWNS = [
    (case, label)
    for case, files in GRAPHS.items()
    for label in ("sizes", "ranks")
    if f"{label}.safetensors" in files
]


@pytest.mark.sampled(7)
@pytest.mark.parametrize(("case", "label"), SAVED_WITH_UNKNOWNS)
def test_a_size_that_a_release_knew_is_still_known(case, label, tmp_path):
    function = FUNCTIONS[case.partition(" ")[2]]
    old = ua.load(dict(graphs(case, tmp_path))[label], [cube], dump_to=tmp_path)
    new = ua.function(lambda *xs: ua.tree.leaves(function(*xs))).trace(*old.inputs)
    for new_spec, old_spec in zip(new.outputs, old.outputs, strict=True):
        assert refines(new_spec, old_spec), (new_spec, old_spec)


def test_each_release_saved_graphs_with_unknown_sizes_and_ranks():
    releases = {case.partition(" ")[0] for case in GRAPHS}
    saved = {(case.partition(" ")[0], label) for case, label in SAVED_WITH_UNKNOWNS}
    assert saved == set(itertools.product(releases, ["sizes", "ranks"]))


def rows(x):
    return ua.shape(x)[0]


@pytest.mark.parametrize(
    ("body", "given", "expected", "example"),
    [
        (lambda x: ua.reshape(x, (-1, 28, 28)), (None,), (None, 28, 28), (1568,)),
        (lambda x: ua.reshape(x, (-1, 11)), (None, 13), (None, 11), (22, 13)),
        (lambda x: ua.reshape(x, (-1, 2)), None, (None, 2), (2, 3)),
        (lambda x: x[6000:6002], (None,), (None,), (6001,)),
        (lambda x: x[-9000::-9000], (None,), (None,), (20_000,)),
        (lambda x: x[: rows(x) // 10_000, 1:], (None, 3), (None, 2), (20_000, 3)),
        (lambda x: x[:, [0, 1], None], (None, 3), (None, 2, 1), (4, 3)),
        (lambda x: ua.split(x, 11)[0], (None, 2), (None, 2), (22, 2)),
        (lambda x: ua.split(x, np.array([1, 3]), 1)[1], (None, 4), (None, 2), (5, 4)),
        (lambda x: ua.pad(x, np.array([[1, 2], [0, 1]])), (None, 4), (None, 5), (5, 4)),
        (lambda x: ua.tile(x, np.array([2, 1])), (None, 4), (None, 4), (5, 4)),
        (lambda x: ua.pad(x, ((1,), (2,), (3,))), None, (None, None, None), (1, 2, 1)),
        (lambda x: ua.einsum("ij,kj", x, x), None, (None, None), (2, 3)),
        (lambda x: ua.tensordot(x, x.T, np.uint8(1)), (None, 4), (None, None), (2, 4)),
        (lambda x: ua.tensordot(x.T, x, np.array(1)), (None, 4), (4, 4), (2, 4)),
        (
            lambda x: ua.nn.max_pool(x, (rows(x), 2)),
            (None, 5, 6, 3),
            (None, None, 3, 3),
            (2, 5, 6, 3),
        ),
        (lambda x: ua.squeeze(x), (None, 1, 2), None, (1, 1, 2)),
        (lambda x: ua.concat([x, x, x[:, :1]], 1), (None, None), (None, None), (2, 3)),
        (lambda x: ua.concat([x, np.ones((1, 3))]), None, (None, 3), (2, 3)),
        (lambda x: ua.asarray([x, x]), (None, 3), (2, None, 3), (2, 3)),
        (lambda x: ua.mean(x, (0, 2), keepdims=True), (None, 3, None), (1, 3, 1), (2, 3, 4)),
        (lambda x: ua.sum(x), None, (), (2, 3)),
        (lambda x: ua.zeros((rows(x) // 9000, 3)), (None,), (None, 3), (18_000,)),
        (lambda x: ua.tile(np.ones((1, 4)), (rows(x), 2)), (None,), (None, 8), (3,)),
        (
            lambda x: ua.broadcast_to(x[:, :1], ua.shape(x)),
            (None, 5, 7),
            (None, None, 7),
            (2, 5, 7),
        ),
        (
            lambda x: ua.reshape(x, ua.shape(x[:, 0])),
            (None, 1, 11, 13),
            (None,) * 3,
            (2, 1, 11, 13),
        ),
        (lambda x: ua.diff(x, 6000), (None,), (None,), (5,)),
        (lambda x: ua.einsum("i,i,i->i", x, x, x), (None,), (None,), (5,)),
        (lambda x: ua.linalg.svdvals(x), (None, 3), (None,), (2, 3)),
        (lambda x: ua.fft.rfft(x, 8), (None, None), (None, 5), (2, 3)),
        (
            lambda x: ua.nn.max_pool(x, 1, 9000),
            (None, None, 1, 2),
            (None, None, 1, 2),
            (1, 9001, 1, 2),
        ),
        (
            lambda x: ua.reshape(x, ua.shape(np.ones((3, 2))) * np.array([-1, 3]) // 3),
            (None,),
            (None, 2),
            (6,),
        ),
    ],
)
def test_cases_that_trial_sizes_would_miss(body, given, expected, example):
    graph = ua.function(body).trace(ua.TensorSpec(given, ua.float64))
    assert graph.outputs[0].shape == expected
    x = np.random.default_rng(0).normal(size=example)
    assert_close(graph(x), ua.run(body, x))


@pytest.mark.parametrize("option", ["strides", "padding", "dilations", "output_padding"])
def test_an_option_of_a_transposed_convolution_may_be_a_size(option):
    def body(x):
        return ua.nn.conv_transpose2d(
            np.ones((1, 9, 9, 1)), np.ones((2, 2, 3, 1)), **{option: rows(x)}
        )

    graph = ua.function(body).trace(ua.TensorSpec((None,), ua.float64))
    assert graph.outputs[0].shape == (1, None, None, 3)
    assert_close(graph(np.ones(3)), body(np.ones(3)))


@pytest.mark.parametrize("body", [ua.unstack, lambda x: ua.split(ua.ones(12), rows(x))])
def test_the_number_of_results_is_never_guessed(body):
    with pytest.raises(ValueError, match="number of results depends on a size"):
        ua.function(body).trace(ua.TensorSpec((None, 2), ua.float64))
