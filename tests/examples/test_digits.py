"""Tests that examples/digits.py, the demo, trains an accurate classifier in every mode."""

import pytest

from examples import digits


@pytest.mark.slow
def test_the_demo(capsys):
    assert min(digits.main([])) >= 0.95
    output = capsys.readouterr().out
    assert "PASS" in output and "FAIL" in output and "`wrong_swish`" in output
