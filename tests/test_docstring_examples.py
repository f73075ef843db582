"""Tests that the examples in docstrings print what they show."""

import ast
import doctest
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import unified_api as ua
from unified_api.core import OPS

ROOT = Path(__file__).parent.parent
SOURCES = sorted(
    path
    for folder in ("unified_api", "tracing", "gradients", "backends")
    for path in (ROOT / folder).rglob("*.py")
    if ">>> " in path.read_text()
)


def examples_in(path):
    """Each string that has examples. `doctest.testmod` would skip what a facade has published."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and ">>> " in node.value:
            names = {"ua": ua, "np": np, "__name__": "__main__"}
            parser = doctest.DocTestParser()
            yield parser.get_doctest(node.value, names, path.stem, str(path), node.lineno - 1)


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: str(path.relative_to(ROOT)))
def test_examples(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(verbose=False)
    with mock.patch.dict(OPS):  # an example may declare an op
        for example in examples_in(path):
            runner.run(example)
    assert runner.tries > 0
    assert runner.failures == 0
