"""A quick slice of the random programs. `python -m tests.fuzz` runs thousands."""

import dataclasses

import pytest

from tests.fuzz.comparison import Verdict, compare
from tests.fuzz.programs import generate
from unified_api.core import OPS
from unified_api.tracing import passes


def check(seeds):
    for seed in seeds:
        program = generate(seed)
        verdict, difference = compare(program)
        assert verdict is not Verdict.DIFFERENT, f"seed {seed}: {difference}\n{program}"


@pytest.mark.parametrize("start", range(0, 30, 10))
def test_every_mode(start):
    check(range(start, start + 10))


def test_more_programs_where_nothing_waits_for_xla(monkeypatch):
    monkeypatch.setenv("UNIFIED_API_MODES", "numpy")
    check(range(30, 330))


def test_a_planted_fault_is_found(monkeypatch):
    lower = passes.lower

    def faulty(program):
        swap = {OPS["maximum"]: OPS["minimum"], OPS["subtract"]: OPS["add"]}
        nodes = [node._replace(op=swap.get(node.op, node.op)) for node in program.nodes]
        return lower(dataclasses.replace(program, nodes=tuple(nodes)))

    monkeypatch.setenv("UNIFIED_API_MODES", "numpy")
    monkeypatch.setattr(passes, "lower", faulty)
    with pytest.raises(AssertionError, match="numpy-traced: result"):
        check(range(100))


def test_a_seed_gives_one_program():
    assert str(generate(5)) == str(generate(5)) != str(generate(6))
