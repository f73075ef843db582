"""Tests that the files which the first release wrote still open. Never write those files again."""

import inspect
import json
from pathlib import Path

import numpy as np

import unified_api as ua
from tests.tracing.files.models import build_state, cube
from unified_api.core import OPS
from unified_api.ops.partial.deferred import DEFERRABLE
from unified_api.testing import assert_close

FOLDER = Path(__file__).with_name("version_1")


def test_graph(ua_mode):
    graph = ua.load(FOLDER / "graph.safetensors", ops=[cube])
    assert graph.parameters == (("x", ua.TensorSpec((None, 2), ua.float64), {"unit": "m"}),)
    x, weights = np.array([[0.5, -1.0], [0.25, 2.0]]), np.array([[1.0, 2.0], [3.0, 4.0]])
    columns, total = (x @ weights).mean(0), 0.5 * x[0] + x[1]

    def model(x):
        result = graph(x)
        return result.loss, result.extras

    (loss, extras), gradient = ua_mode.run(ua.value_and_grad(model, has_aux=True), x)
    assert_close(loss, np.sum(2 * columns**3 + total + np.exp(total)))
    # The exponential passes its gradient through, so `total` has a derivative of 2.
    assert_close(gradient, weights @ (3 * columns**2) + [[1.0], [2.0]])
    assert_close(extras, {"power": 16, "none": None, "tag": "v1"})
    assert graph.variables[0].item() == 11


def test_state():
    loaded, expected = ua.load_state(FOLDER / "state.safetensors", build_state(0)), build_state(1)
    for state in (loaded, expected):
        state["rng"] = state["rng"].normal((3,))
    assert_close(loaded, expected, rtol=0, atol=0, check_dtype=True)


def test_every_name_that_a_file_may_hold_still_exists():
    """Files name ops and deferred functions. Each may gain parameters at its end, and no more."""
    released = json.loads((FOLDER / "names.json").read_text())
    never_saved = {"unbounded_loop"}  # it stood only on immediate tapes
    assert set(released["ops"]) - never_saved <= set(OPS)
    for name, parameters in released["deferred"].items():
        now = list(inspect.signature(DEFERRABLE[name]).parameters)
        assert now[: len(parameters.split())] == parameters.split(), name
