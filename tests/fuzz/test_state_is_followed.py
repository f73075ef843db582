"""Tests that traced functions follow changes to Python state, and that planted faults are found."""

import pytest

from tests.fuzz.batches import batches
from tests.fuzz.histories import Verdict, compare
from tests.fuzz.stateful import generate
from unified_api.core import memory
from unified_api.tracing.guards.call_analysis import CallAnalysis


def check(seeds):
    for seed in seeds:
        program = generate(seed)
        verdict, difference = compare(program)
        assert verdict is not Verdict.DIFFERENT, f"seed {seed}: {difference}\n{program}"


@batches(range(500), size=50)
def test_traced_is_as_eager(seeds):
    check(seeds)


def test_a_missing_guard_is_found(monkeypatch):
    monkeypatch.setattr(CallAnalysis, "_follow_unrooted", lambda self, steps: None)
    with pytest.raises(AssertionError, match="after `"):
        check(range(100))


def test_a_missing_copy_is_found(monkeypatch):
    monkeypatch.setattr(memory, "_copied", lambda array: array)
    with pytest.raises(AssertionError, match="followed a change"):
        check(range(100))
