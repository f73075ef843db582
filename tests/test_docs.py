"""Every Python block in the manual runs, and every example in a docstring gives what it shows."""

import doctest
import importlib
import pkgutil
import re
import sys
import tomllib
import types
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import unified_api as ua
from unified_api.core import OPS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = list(pkgutil.walk_packages(ua.__path__, "unified_api."))


def blocks(page):
    """The page's Python, with each line where it is on the page."""
    text = page.read_text()
    for match in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        yield "\n" * text.count("\n", 0, match.start(1)) + match[1]


@pytest.mark.parametrize("page", [p for p in PAGES if any(blocks(p))], ids=lambda p: p.name)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    with mock.patch.dict(OPS):  # a page may declare an op
        for block in blocks(page):
            exec(compile(block, str(page), "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_docstring_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [info.name for info in MODULES if "torch" not in info.name]
    results = [
        doctest.testmod(importlib.import_module(name), extraglobs={"ua": ua, "np": np})
        for name in names
    ]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


def test_every_package_is_built():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {"unified_api", *(info.name for info in MODULES if info.ispkg)}


def test_the_reference_has_every_public_name():
    text = "".join((ROOT / "docs" / page).read_text() for page in ("api.md", "ops.md"))
    modules = [ua, ua.debug, ua.errors, ua.export, ua.random, ua.testing, ua.tree]
    names = [name for module in modules for name in module.__all__]
    assert [name for name in names if not re.search(rf"\b{name}\b", text)] == []
