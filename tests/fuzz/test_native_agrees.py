"""Tests native code against NumPy on random programs, and that this fuzzer finds planted faults."""

import pytest

from tests.fuzz import native
from tests.fuzz.batches import batches
from tests.fuzz.comparison import Verdict
from unified_api.backends.native.schedule import blocks
from unified_api.backends.native.schedule.fusion import FusionGroup


def differences(seeds):
    for seed in seeds:
        verdict, difference = native.compare(program := native.generate(seed))
        if verdict is Verdict.DIFFERENT:
            yield f"seed {seed}: {difference}\n{program.source}"


@batches(range(1000), size=25)
def test_random_programs(seeds):
    assert not list(differences(seeds))


@pytest.mark.slow
def test_a_buffer_that_is_reused_too_soon_is_found(monkeypatch):
    monkeypatch.setattr(FusionGroup, "may_overwrite", lambda *_: True)
    assert any(differences(range(1, 2000, 2)))


def test_a_store_past_the_end_of_a_temporary_is_found(monkeypatch):
    new = blocks.StepBlock.allocate

    def short(self, shape, dtype):
        array = new(self, shape, dtype)
        array.buffer.size -= array.buffer.size % 64 > 8
        return array

    monkeypatch.setattr(blocks.StepBlock, "allocate", short)
    with pytest.raises(AssertionError, match="overflowed"):
        list(differences(range(1, 200, 2)))
