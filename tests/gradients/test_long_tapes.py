"""Tests the Jacobians whose JVPs are put off until the graph is compiled."""

import numpy as np
import pytest

import unified_api as ua
from unified_api.gradients import jacobians
from unified_api.gradients.engine import long_tapes
from unified_api.testing import assert_close

X = np.linspace(0, 1, 33)
SCALES = ua.asarray(np.linspace(1, 2, 4))


@pytest.fixture(autouse=True)
def every_tape_is_long(monkeypatch):
    monkeypatch.setattr(long_tapes, "_MIN_ENTRIES", 1)


def f(x, k):
    terms = [SCALES[i] * k * x[i] ** 2 * x[-i] for i in range(4)]
    return {"terms": ua.stack([*terms, ua.sqrt(x[0])]), "same": x, "unrelated": k}


def is_deferred(graph):
    return "deferred_tangent" in repr(graph)


@pytest.mark.parametrize("chunk_bytes", [1 << 24, 20 * X.nbytes])
def test_the_jacobian_is_the_same(ua_mode, chunk_bytes, monkeypatch, tmp_path):
    monkeypatch.setattr(jacobians, "_CHUNK_BYTES", chunk_bytes)
    jacobian, k = ua.jacobian(f), np.float64(3)
    graph = ua.function(jacobian).trace(X, k)
    assert is_deferred(graph) == (chunk_bytes > X.size * X.nbytes)  # a loop over chunks expands it
    ua.save(graph, tmp_path / "graph")
    assert_close(ua_mode.run(graph, X, k), jacobian(X, k))
    with ua.ImmediateContext(ua_mode.backend):
        assert_close(ua.load(tmp_path / "graph")(X, k), jacobian(X, k))


def test_the_graph_can_be_differentiated_and_mapped():
    jacobian = ua.jacobian(lambda x, k: f(x, k)["terms"][:4], method="forward")
    compiled = ua.function(jacobian)
    for transform, k in [
        (lambda g: ua.grad(lambda *args: ua.sum(g(*args) ** 2), (0, 1)), np.float64(3)),
        (lambda g: ua.vmap(g, (None, 0)), np.array([2.0, 3.0])),
    ]:
        assert_close(transform(compiled)(X + 1, k), transform(jacobian)(X + 1, k))
    assert is_deferred(compiled.trace(X, np.float64(3)))


def test_an_infinite_tensor_from_outside_is_still_guarded():
    steepness = ua.asarray(np.inf)
    jacobian = ua.jacobian(lambda x: ua.tanh(steepness * x))
    assert_close(ua.function(jacobian)(X + 1), np.zeros((33, 33)))
