"""A name means one thing: no two classes of the library share theirs."""

import ast
import collections
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_each_class_name_is_defined_once():
    files = collections.defaultdict(set)
    for folder in ("unified_api", "tracing", "gradients", "backends"):
        for path in (ROOT / folder).rglob("*.py"):
            for node in ast.parse(path.read_text()).body:
                if isinstance(node, ast.ClassDef):
                    files[node.name].add(str(path.resolve().relative_to(ROOT.resolve())))
    assert files["Tensor"] == {"unified_api/core/tensor.py"}
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}
