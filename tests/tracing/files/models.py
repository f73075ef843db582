"""Builds a graph and a checkpoint that use many features. version_1/ holds them as files."""

from typing import NamedTuple

import numpy as np

import unified_api as ua

cube = ua.custom_op(lambda x, k: k * x**3, vjp=lambda g, x, k: (3 * k * g * x**2,), name="cube")


@ua.custom_gradient(surrogate=True)
def pass_through_exp(x):
    """Return `exp(x)`, with the gradient of the identity."""
    return ua.exp(x), lambda g: g


class Result(NamedTuple):
    loss: object
    extras: dict


def build_graph():
    """Return a graph with an unknown size, a variable, control flow and custom gradients."""
    weights, calls = ua.asarray([[1.0, 2.0], [3.0, 4.0]]), ua.Variable(10)
    with ua.TracingContext("model") as context:
        x = context.add_parameter(ua.TensorSpec((None, 2), ua.float64), "x", {"unit": "m"})
        calls.assign_add(1)
        columns = ua.mean(x @ weights, axis=0)
        total, _ = ua.scan(lambda total, row: (total * 0.5 + row, None), ua.zeros(2), x)
        chosen = ua.cond(ua.sum(x) > 0, lambda: total, lambda: -total)
        loss = ua.sum(cube(columns, k=2) + chosen + pass_through_exp(total))
        power = ua.while_loop(lambda n: n < calls, lambda n: n * 2, 1)
    return context.finalize(Result(loss, {"power": power, "none": None, "tag": "v1"}))


def build_state(seed=0):
    """Return a tree with each kind of leaf that a checkpoint can hold."""
    return {
        "layers": [{"w": ua.Variable(np.float32([[1, 2], [3, 4]]) * seed)}],
        "half": np.array([0.5, seed], ua.bfloat16),
        "wave": ua.asarray([1 + 2j * seed]),
        "rng": ua.random.Generator(seed),
        "step": 3 * seed,
        "rate": 0.1 * seed,
        "note": f"run {seed}",
    }
