"""Tests that docs/ops.md lists every op, and no op that does not exist."""

import re
from pathlib import Path

import numpy as np
import pytest

import unified_api as ua
from tests.ops.table import is_op_function
from unified_api.gradients.table import NO_GRADIENT

PAGE = (Path(__file__).parents[2] / "docs" / "ops.md").read_text(encoding="utf-8")


def table_rows(section):
    """Return the cells of each row of every table under a second-level heading."""
    text = PAGE.split(f"\n## {section}\n")[1].split("\n## ")[0]
    return [line.split("|")[1:] for line in text.splitlines() if line.startswith("|")]


def listed(is_family):
    """Return the names in the table of names, in the rows whose family `is_family` accepts."""
    rows = [cells for family, *cells in table_rows("Names") if is_family(family.strip(" `"))]
    return {name for cells in rows for name in re.findall(r"`(\w+)`", " ".join(cells))}


def is_op(value):
    is_constant_or_dtype = value is None or isinstance(value, float | np.dtype)
    return is_constant_or_dtype or is_op_function(value)


def test_the_names_in_ua():
    ops = {name for name in ua.__all__ if is_op(getattr(ua, name))}
    assert listed(lambda family: not family.startswith("ua.")) == ops


@pytest.mark.parametrize("module", ["nn", "linalg", "fft", "special"])
def test_the_names_in_a_module(module):
    functions = {name for name in getattr(ua, module).__all__ if name.islower()}
    assert listed(lambda family: family == f"ua.{module}") == functions


def test_the_ops_without_a_gradient():
    names = {op.name for op in NO_GRADIENT}
    assert names <= set(re.findall(r"`(\w+)`", " ".join(row[0] for row in table_rows("Gradients"))))
