"""Tests the cases of `unified_api._migration` that the recorded files do not reach.

Each test saves a graph, and then rewrites its document as an earlier release would have written it.
Two more cases are tested beside their features: a dataclass's static fields in
`core/test_trees.py`, and an optimizer's single learning rate in `modules/test_optimizers.py`.
"""

import numpy as np
import pytest

import unified_api as ua
from tests.tracing.files.rewriting import rewrite
from unified_api.testing import assert_close

SCALAR = ua.TensorSpec((), ua.float64)
VECTOR = ua.TensorSpec((None,), ua.float64)


@pytest.fixture
def reload(tmp_path):
    def reload(graph, change):
        ua.save(graph, path := tmp_path / "graph")
        rewrite(path, change)
        return ua.load(path)

    return reload


def without(field):
    return lambda document: document.pop(field)


def deferred_attributes(document):
    (node,) = [node for node in document["program"]["nodes"] if node[0] == "deferred"]
    return node[2]


def test_without_names_the_parameters_are_still_bound_by_name(reload):
    graph = ua.function(lambda a, b, c: a - b * c).trace(SCALAR, SCALAR, c=SCALAR)
    loaded = reload(graph, without("names"))
    assert loaded(10, 2, 3) == loaded(c=3, b=2, a=10) == 4


def test_an_unlisted_generator_is_known_by_its_state(reload):
    rng, offset = ua.random.Generator(1), ua.Variable(np.ones(2))
    graph = ua.function(lambda x: x + rng.normal((2,)) + offset).trace(SCALAR)
    loaded = reload(graph, without("generators"))
    rows = np.zeros(3)
    assert_close(ua.vmap(loaded)(rows), ua.vmap(graph)(rows))  # each row has draws of its own
    assert list(map(type, loaded.variables)) == list(map(type, graph.variables))


def test_a_variable_that_only_looks_like_a_generator_stays_a_variable(reload):
    counts = ua.Variable(np.zeros(2, np.uint64))
    loaded = reload(ua.function(lambda: counts + 1).trace(), lambda document: None)
    assert type(loaded.variables[0]) is ua.Variable


def test_an_old_assignment_stops_the_gradient(reload):
    v = ua.Variable(0.0)

    def model(x):
        ua.cond(x > 0, lambda: v.assign(x), lambda: None)
        return v * x

    loaded = reload(ua.function(model).trace(SCALAR), without("assignments_refuse_gradients"))
    assert ua.grad(loaded)(np.float64(3)) == 3


def test_a_saved_spec_may_be_less_exact_than_the_inferred_one(reload):
    def forget_the_shape(document):
        (node,) = document["program"]["nodes"]
        node[3] = [len(document["specs"])]
        document["specs"].append(["float64", None])

    loaded = reload(ua.function(ua.exp).trace(np.zeros(2)), forget_the_shape)
    assert loaded.outputs == (ua.TensorSpec((2,), ua.float64),)


def test_a_size_that_was_guessed_is_checked_at_the_call(reload):
    def guess_two(document):
        deferred_attributes(document)["specs"] = ["tuple", ["spec", "float64", [2]]]

    loaded = reload(ua.function(lambda x: x[:2]).trace(VECTOR), guess_two)
    assert loaded(np.ones(5)).shape == (2,)
    with pytest.raises(ua.errors.ShapeError, match="trace"):
        loaded(np.ones(1))


@pytest.mark.parametrize("how", ["multiply", "max", "min"])
def test_an_update_that_the_first_release_lacked_has_another_name(how, reload):
    def check(document):
        assert deferred_attributes(document)["function"] == "combine_at"

    reload(ua.function(lambda x: getattr(x.at[0], how)(2.0)).trace(VECTOR), check)
