"""Tests that the manual's code prints what is shown, its links work, and it lists every name."""

import doctest
import pkgutil
import re
import shlex
import subprocess
import sys
import tomllib
import types
from pathlib import Path
from unittest import mock

import pytest

import unified_api as ua
from unified_api.core import OPS

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("[bt]*/**/README.md")]
MODULES = list(pkgutil.walk_packages(ua.__path__, "unified_api."))
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)
COMMAND = re.compile(r"^```console\n\$ python (.*?)\n(.*?)^```", re.DOTALL | re.MULTILINE)
# These figures in a checker's report depend on rounding, and so vary with the processor.
ROUGH = re.compile(r"(?<=± )[\d.e+-]+|(?<=resolution )[\d.e+-]+|\d+(?= calls)")


def page_id(page):
    return str(page.relative_to(ROOT))


def shows(shown, printed):
    """Return whether the output matches the page, where `...` stands for any text.

    The figures that `ROUGH` finds may differ by a factor of 3.
    """
    masked = [ROUGH.sub("?", text) for text in (shown, printed)]
    pairs = zip(ROUGH.findall(shown), ROUGH.findall(printed))
    are_near = all(1 / 3 <= float(a) / float(b) <= 3 for a, b in pairs)
    return are_near and doctest.OutputChecker().check_output(*masked, doctest.ELLIPSIS)


@pytest.mark.parametrize(
    "printed", ["FAIL 1.5 ± 1e-09", "PASS 1.6 ± 1e-09", "PASS 1.5 ± 1e-08", ""]
)
def test_a_different_output_does_not_match(printed):
    assert not shows("PASS 1.5 ± 1e-09", printed)


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=page_id)
def test_code_prints_what_is_shown(page, tmp_path, monkeypatch, capsys):
    """The blocks run as they would if they were pasted, one after another, into `example.py`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("UNIFIED_API_MODES", raising=False)
    module, before = types.ModuleType("page"), ""
    del module.__spec__  # Python 3.15 warns of one that is None
    monkeypatch.setitem(sys.modules, "page", module)
    with mock.patch.dict(OPS):  # a page may declare an op
        for code, shown in BLOCK.findall(page.read_text()):
            exec(compile("\n" * before.count("\n") + code, "example.py", "exec"), vars(module))
            before += code
            printed = capsys.readouterr().out
            assert not shown or shows(shown, printed), printed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "shown"),
    [pytest.param(*x, id=x[0].split()[0]) for p in PAGES for x in COMMAND.findall(p.read_text())],
)
def test_commands_print_what_is_shown(command, shown):
    command = [sys.executable, *shlex.split(command, comments=True)]
    printed = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout
    assert shows(shown, printed.replace(f"{ROOT}/", "")), printed


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_no_output_is_shown_without_its_code(page):
    text = page.read_text()
    assert text.count("```text") == sum(bool(shown) for _, shown in BLOCK.findall(text))
    assert text.count("```console") == len(COMMAND.findall(text))


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]


def test_every_package_is_built():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {"unified_api", *(info.name for info in MODULES if info.ispkg)}


def names_in(markdown):
    """Return the dotted name that each code span starts with, without a leading `ua.`."""
    spans = re.findall(r"`([^`\n]+)`", re.sub(r"```.*?```", "", markdown, flags=re.DOTALL))
    matches = [re.fullmatch(r"(?:ua\.)?([\w.]+)(\(.*\))?", span) for span in spans]
    return {match[1] for match in matches if match}


def section(page, heading):
    return (ROOT / "docs" / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]


def table_rows(markdown):
    return [line.split("|")[1:-1] for line in markdown.splitlines() if line.startswith("|")]


def names_with_an_entry():
    """Return the names, such as `linalg.solve`, that the reference lists in their own place.

    A word in a sentence is no entry, and neither is the same name in another module.
    """
    names = set()
    for first_cell, *_ in table_rows((ROOT / "docs" / "api.md").read_text()):
        names |= names_in(first_cell)
    names |= {
        f"errors.{name.removeprefix('errors.')}" for name in names_in(section("api.md", "Errors"))
    }
    for family, *cells in table_rows(section("ops.md", "Names")):
        prefix = "".join(f"{module}." for module in names_in(family))  # empty for `ua` itself
        names |= {prefix + name for name in names_in(" ".join(cells))}
    for module, heading in ("nn", "Modules"), ("optim", "Optimizers"):
        listed = names_in(section("training.md", heading))
        names |= {f"{module}.{name.removeprefix(f'{module}.')}" for name in listed}
    return names


def public_names():
    """Return the names in the `__all__` of `ua` and of each module that it exports."""
    names = set()
    for name in ua.__all__:
        value = getattr(ua, name)
        if isinstance(value, types.ModuleType):
            names |= {f"{name}.{member}" for member in value.__all__}
        else:
            names.add(name)
    return names


def test_the_reference_has_every_public_name():
    assert {"sum", "e", "nn.Linear", "linalg.solve", "optim.Adam"} <= public_names()
    assert sorted(public_names() - names_with_an_entry()) == []
