import re
from pathlib import Path

import unified_api as ua
from examples.torch_model import batch, model


def test_the_manual_shows_what_the_checker_says():
    report = str(ua.gradient_report(model, batch, engine="torch"))
    manual = (Path(__file__).parents[2] / "docs" / "checker.md").read_text()
    for line in report.splitlines():
        if line.split()[0] in ("FAIL", "at", "called", "looks"):
            assert re.sub(r"\(.*(?=examples.torch_model)", "(", line) in manual
    assert report.startswith("FAIL")
