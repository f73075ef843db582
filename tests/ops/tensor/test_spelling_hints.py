"""Tests that another library's name for something raises an error that gives our name."""

import operator
import re

import pytest

import unified_api as ua
from unified_api.ops.tensor.spelling_hints import FUNCTIONS, METHODS

PLANNED = r"vmap|remat|fixed_point|special\.\w+|linalg\.(expm|solve_triangular|cho_solve)"


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("jit", "ua.function"),
        ("cumsum", "ua.cumulative_sum"),
        ("softmax", "ua.nn.softmax"),
        ("linalg.norm", "ua.linalg.vector_norm"),
        ("linalg.einsum", "ua.einsum"),
        ("nn.logsumexp", "ua.logsumexp"),
        ("fft.fft2", "ua.fft.fftn"),
        ("random.normal", "ua.random.Generator"),
    ],
)
def test_a_function(theirs, ours):
    with pytest.raises(AttributeError, match=f"; use {ours}"):
        operator.attrgetter(theirs)(ua)


def test_an_import():
    with pytest.raises(ImportError, match=r"use ua\.function"):
        from unified_api import jit  # noqa: F401


def test_an_unknown_name_gets_the_usual_error():
    with pytest.raises(AttributeError, match=r"^module 'unified_api\.nn' has no attribute 'zig'$"):
        ua.nn.zig  # noqa: B018


@pytest.mark.parametrize("x", [ua.ones(2), ua.Variable(1.0)])
def test_a_method(x):
    with pytest.raises(AttributeError, match=r"'detach'; use ua\.stop_gradient"):
        x.detach()
    assert not hasattr(x, "numpy") and "numpy" not in dir(x) and "max" in dir(x)


def test_what_is_suggested_exists_and_what_it_replaces_does_not():
    for ours in (*FUNCTIONS.values(), *METHODS.values()):
        for root, path in re.findall(r"\b(ua|x)\.([\w.]+)", ours):
            if not re.fullmatch(PLANNED, path):
                operator.attrgetter(path)(ua if root == "ua" else ua.ones(2))
    assert not [name for names in FUNCTIONS for name in names.split() if hasattr(ua, name)]
    assert not [name for names in METHODS for name in names.split() if hasattr(ua.ones(2), name)]
