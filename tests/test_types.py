"""Tests that the public API has precise types, so that mypy tells right calls from wrong ones."""

import inspect
import os
import re
import subprocess
import sys
import types
import typing
from pathlib import Path

import pytest

import unified_api as ua

ROOT = Path(__file__).parent.parent
MODULES = [name for name in ua.__all__ if inspect.ismodule(getattr(ua, name))]

PROGRAM = """
from typing import Any, assert_type

import numpy as np

import unified_api as ua
from unified_api import Tensor

x, v = ua.asarray([[1.0, 2], [3, 4]], dtype=ua.float32), ua.Variable(np.ones(2), "float32")


def loss(w: Tensor, scale: float = 1.0) -> Tensor:
    return ua.sum(w * w) * scale


def tree_loss(params: dict[str, Tensor], y: Tensor) -> Tensor:
    return ua.mean(params["w"] - y)


def logged_loss(w: Tensor, scale: float = 1.0) -> tuple[Tensor, str]:
    return loss(w, scale), "log"


def logged_tree_loss(params: dict[str, Tensor]) -> tuple[Tensor, int]:
    return ua.sum(params["w"]), len(params)


@ua.function(dynamic=["rate"])
def step(w: Tensor, rate: float) -> tuple[Tensor, Tensor]:
    return w - rate * ua.grad(loss)(w), loss(w)


class Model:
    @ua.function
    def predict(self, inputs: Tensor) -> Tensor:
        return inputs @ v

    @ua.custom_gradient
    def rounded(self, inputs: Tensor) -> tuple[Tensor, Any]:
        return ua.round(inputs), lambda g: g


@ua.custom_gradient
def clipped(w: Tensor, *, limit: float) -> tuple[Tensor, Any]:
    return w, lambda g: ua.clip(g, -limit, limit)


def scalar_like(spec: ua.TensorSpec) -> ua.TensorSpec:
    return ua.TensorSpec((), spec.dtype)


def accumulate(total: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
    return total + row, total


assert_type(x.shape, tuple[int, ...])
assert_type(x.ndim + x.size + x.nbytes + len(x), int)
assert_type(x == v, Tensor)
assert_type(2 ** -x.T @ np.ones(2) > [1, 2.5], Tensor)
assert_type(x[x > 0][1:, ..., None][:, [0, 0]], Tensor)
assert_type(x.at[0, 1:].set(1.0).at[[0, 0]].add(v), Tensor)
assert_type(x.astype(np.float64).reshape(-1, 1).sum(0).mean(keepdims=True), Tensor)
assert_type(ua.stack([x, np.ones((2, 2)), [[1, x[0, 0]], (v[0], np.float32(2))]]), Tensor)
assert_type(ua.reshape(x, (ua.shape(x)[0], -1)), Tensor)
assert_type(ua.zeros(ua.broadcast_shapes(x.shape, (1,)), float, device=x.device), Tensor)
assert_type(ua.pad(x, ((0, 1), (2, 0))), Tensor)
assert_type(ua.random.Generator(0).normal(x.spec.shape, std=v), Tensor)
assert_type(ua.function(loss)(x, scale=2.0), Tensor)
assert_type(step(x, 0.1), tuple[Tensor, Tensor])
assert_type(step.trace(ua.TensorSpec((None,), ua.float32), 0.1), ua.Graph)
assert_type(Model().predict(x), Tensor)
assert_type(Model().predict.trace_count, int)
assert_type(clipped(x, limit=1.0), Tensor)
assert_type(Model().rounded(x), Tensor)
assert_type(ua.custom_op(np.sin)(x), Tensor)
assert_type(ua.custom_op(np.sum, infer=scalar_like)(x), Tensor)
fraction, whole = ua.custom_op(np.modf, infer=lambda s: (s, s))(x)
assert_type(ua.grad(loss)(np.ones(2), scale=2.0), Tensor)
assert_type(ua.grad(ua.grad(ua.sin))(1.0), Tensor)
assert_type(ua.value_and_grad(ua.function(loss))(x), tuple[Tensor, Tensor])
assert_type(ua.value_and_grad(tree_loss)({"w": x}, x)[0], Tensor)
assert_type(ua.jacobian(ua.sin)(x), Tensor)
assert_type(ua.hessian(loss)(x), Tensor)
assert_type(ua.hessian(loss, argnums=0, method="reverse")(np.ones(2), scale=2.0), Tensor)
assert_type(ua.jacobian(loss, 0)(np.ones(2), 2.0), Tensor)
assert_type(ua.grad(loss, argnums=0, has_aux=False)(np.ones(2)), Tensor)
assert_type(ua.grad(logged_loss, has_aux=True)(np.ones(2), scale=2.0), tuple[Tensor, str])
assert_type(ua.grad(logged_tree_loss, has_aux=True)({"w": x})[1], int)
assert_type(ua.value_and_grad(logged_loss, has_aux=True)(x), tuple[tuple[Tensor, str], Tensor])
assert_type(ua.value_and_grad(logged_tree_loss, has_aux=True)({"w": x})[0], tuple[Tensor, int])
ua.grad(tree_loss, argnums=(0, 1))({"w": x}, x)[0]["w"]
ua.grad(logged_loss, 0, x.ndim > 0)(x)[1]
ua.grad(lambda p: (ua.sum(p["w"]), 1), has_aux=True)({"w": x})[0]["w"]
ua.value_and_grad(lambda p: (ua.sum(p["w"]), 1), has_aux=True)({"w": x})[1]["w"]
ua.jacobian(tree_loss)({"w": x}, x)["w"]
ua.hessian(tree_loss)({"w": x}, x)["w"]["w"]
assert_type(ua.vjp(loss, x)[0], Tensor)
assert_type(ua.jvp(loss, (x,), (x,)), tuple[Tensor, Tensor])
assert_type(ua.jacobian(ua.sin, method="forward")(x), Tensor)
assert_type(ua.vmap(loss, in_axes=(0, None))(x, 2.0), Tensor)
assert_type(ua.remat(loss)(x, scale=2.0), Tensor)
assert_type(ua.fixed_point(ua.cos, 1.0), Tensor)
assert_type(ua.top_k(ua.special.gammaln(x), 1), tuple[Tensor, Tensor])
assert_type(ua.cond(x.sum() > 0, ua.sqrt, ua.negative, x), Tensor)
assert_type(ua.while_loop(lambda s: s < 9, ua.exp, 0.0), Tensor)
assert_type(ua.scan(accumulate, np.zeros(2), x), tuple[Tensor, Tensor])
assert_type(ua.run(loss, np.ones(2), mode="numpy-traced"), Tensor)
assert_type(ua.testing.check_parity(loss, np.ones(2)), Tensor)
assert_type(ua.stop_gradient(v), Tensor)
ua.grad(lambda pair: ua.sum(pair[0] * pair[1]))((x, x))[1]
ua.value_and_grad(lambda p: ua.sum(p["w"]))({"w": x})[1]["w"]
ua.function(lambda a, b: a + b)(x, 1).shape

step(x, "fast")  # wrong
step(x)  # wrong
ua.function(loss)(x, scael=2.0)  # wrong
Model().predict(x, x)  # wrong
clipped(x)  # wrong
Model().rounded(x, x)  # wrong
ua.custom_op(np.sin)(x).shpae  # wrong
ua.vmap(loss)(x, scael=2.0)  # wrong
ua.jacobian(loss, method="backward")  # wrong
ua.grad(loss)(x, "twice")  # wrong
ua.grad(tree_loss)(x, x)  # wrong
ua.value_and_grad(loss)(x).shape  # wrong
ua.grad(loss)()  # wrong
ua.grad(tree_loss, argnums=1)({"w": x})  # wrong
ua.grad(logged_loss, has_aux=True)(x, scael=2.0)  # wrong
ua.grad(logged_loss, has_aux=True)(x).shape  # wrong
ua.grad(logged_tree_loss, has_aux=True)({"w": x})[1].upper()  # wrong
ua.value_and_grad(loss)(x, scael=2.0)  # wrong
ua.value_and_grad(tree_loss)({"w": x})  # wrong
ua.value_and_grad(logged_loss, has_aux=True)(x)[0].shape  # wrong
ua.jacobian(loss)(x, "twice")  # wrong
ua.jacobian(tree_loss, argnums=1)(x, x)  # wrong
ua.hessian(loss)(x, scael=2.0)  # wrong
ua.hessian(tree_loss)({"w": x})  # wrong
ua.remat(loss)(x, "twice")  # wrong
ua.remat(loss)(x).shpae  # wrong
ua.sin("x")  # wrong
ua.add(x, None)  # wrong
ua.asarray([["a"]])  # wrong
x + "a"  # wrong
ua.sum(x, axis=1.0)  # wrong
ua.zeros((2, 1.5))  # wrong
x.astype(32)  # wrong
x.shpae  # wrong
x.shape + 1  # wrong
x.at[0].sett(1.0)  # wrong
ua.fft.fft(x, norm="orthogonal")  # wrong
"""


def public_functions():
    method = ua.function(abs).__get__(object())
    at = ua.zeros(1).at
    results = [ua.function(abs), method, ua.custom_op(abs), ua.custom_gradient(abs), at, at[0]]
    modules = [ua, *(getattr(ua, name) for name in MODULES)]
    found = [getattr(module, name) for module in modules for name in module.__all__]
    for cls in [*filter(inspect.isclass, found), *map(type, results)]:
        special = ("__init__", "__new__", "__call__", "__getitem__")
        names = [name for name in dir(cls) if not name.startswith("_") or name in special]
        found += [getattr(cls, name, None) for name in names]
    return {f for f in found if inspect.isfunction(f) and f.__module__.startswith("unified_api")}


def is_any(hint):
    union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return hint is typing.Any or (union and any(map(is_any, typing.get_args(hint))))


def test_few_public_parameters_are_any():
    hints = {
        f"{f.__module__}.{f.__qualname__}({name})": typing.get_type_hints(f).get(name, typing.Any)
        for f in public_functions()
        for name in inspect.signature(f).parameters
        if name not in ("self", "cls")
    }
    untyped = sorted(name for name, hint in hints.items() if is_any(hint))
    assert len(untyped) < len(hints) / 10, untyped


def test_the_annotations_of_public_classes_resolve():
    modules = [ua, *(getattr(ua, name) for name in MODULES)]
    found = [getattr(module, name) for module in modules for name in module.__all__]
    hints = {cls: typing.get_type_hints(cls) for cls in filter(inspect.isclass, found)}
    assert hints[ua.Node]["op"] is ua.Op


def test_the_right_calls_run():
    exec("\n".join(line for line in PROGRAM.splitlines() if not line.endswith("# wrong")), {})


@pytest.mark.slow
def test_mypy_reports_the_wrong_calls_and_no_others(tmp_path):
    pytest.importorskip("mypy")
    (program := tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", program]
    environment = os.environ | {"MYPYPATH": str(ROOT)}
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    reported = {int(line) for line in re.findall(r"program\.py:(\d+): error", run.stdout)}
    wrong = {i for i, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert reported == wrong, run.stdout + run.stderr
