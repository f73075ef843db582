"""Tests that the modes agree on some random programs. `python -m tests.fuzz` runs thousands."""

import dataclasses

import numpy as np
import pytest

from tests.fuzz.batches import batches
from tests.fuzz.comparison import Verdict, compare
from tests.fuzz.programs import generate
from unified_api.core import OPS, backend


def check(seeds):
    for seed in seeds:
        program = generate(seed)
        verdict, difference = compare(program)
        assert verdict is not Verdict.DIFFERENT, f"seed {seed}: {difference}\n{program}"


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(48))
def test_every_mode(seed):
    check([seed])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(48, 144))
def test_the_traced_modes(seed, monkeypatch):
    """These leave out jax-eager, which would compile each op of each program by itself."""
    monkeypatch.setenv("UNIFIED_API_MODES", "traced")
    check([seed])


@batches(range(240, 640), size=40)
def test_more_programs_where_nothing_waits_for_xla(seeds, monkeypatch):
    monkeypatch.setenv("UNIFIED_API_MODES", "numpy")
    check(seeds)


@batches(range(500), size=20)
def test_on_pytorch(seeds, monkeypatch):
    monkeypatch.setenv("UNIFIED_API_MODES", "torch")
    check(seeds)


def test_the_seeds_of_every_mode_have_large_deep_and_infinite_inputs():
    inputs = [x for seed in range(48) for x in generate(seed).arrays.values()]
    large = [x for x in inputs if x.size > 16_384]
    assert any(4096 < x.size < 16_384 for x in inputs)
    assert any(x.ndim == 8 for x in large)
    assert any(np.isnan(x).any() for x in large)
    assert any(np.isinf(x).any() for x in large)


def test_a_planted_fault_is_found(monkeypatch):
    lower = backend.lower

    def faulty(program, supports):
        swap = {OPS["maximum"]: OPS["minimum"], OPS["subtract"]: OPS["add"]}
        nodes = [node._replace(op=swap.get(node.op, node.op)) for node in program.nodes]
        return lower(dataclasses.replace(program, nodes=tuple(nodes)), supports)

    monkeypatch.setenv("UNIFIED_API_MODES", "numpy")
    monkeypatch.setattr(backend, "lower", faulty)
    with pytest.raises(AssertionError, match="numpy-traced: result"):
        check(range(100))


def test_a_seed_gives_one_program():
    assert str(generate(5)) == str(generate(5)) != str(generate(6))
