"""Tests native code against NumPy on random programs, and that this fuzzer finds planted faults."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fuzz import native, thresholds
from tests.fuzz.batches import batches
from tests.fuzz.comparison import Verdict
from unified_api.backends.native.ir.steps import CopyStep
from unified_api.backends.native.schedule import buffer_reuse
from unified_api.backends.native.schedule.fusion import FusionGroup

ROOT = Path(__file__).parents[2]


def differences(seeds):
    for seed in seeds:
        verdict, difference = native.compare(program := native.generate(seed))
        if verdict is Verdict.DIFFERENT:
            yield f"seed {seed}: {difference}\n{program.source}"


def seeds_of(family):
    return [seed for seed in range(2000) if native.family_of(seed) == family]


def run_with_fault(plant, *options):
    """Run the fuzzer's command after the statements `plant`, and return what it prints."""
    script = f"{plant}\nfrom tests.fuzz.__main__ import main\nraise SystemExit(main())"
    command = [sys.executable, "-c", script, "--native", *options]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert run.returncode == 1, run.stdout + run.stderr
    return run.stdout


@batches(range(1000), size=20)
def test_random_programs(seeds):
    assert not list(differences(seeds))


def test_the_quick_seeds_reach_every_family():
    assert set(map(native.family_of, range(20))) == set(native.FAMILIES)


def test_every_threshold_that_the_fuzzer_moves_exists():
    names = [name for group in thresholds.GROUPS for name in group]
    assert not [name for name in names if not thresholds.holders(name)]


@pytest.mark.slow
def test_a_stencil_that_overwrites_its_input_is_found(monkeypatch):
    monkeypatch.setattr(FusionGroup, "may_overwrite", lambda *_: True)
    assert any(differences(seeds_of("shifts")))


@pytest.mark.slow
def test_an_update_of_an_array_that_is_still_in_use_is_found(monkeypatch):
    def never_copy(steps, block):
        for step in steps:
            if isinstance(step, CopyStep):
                buffer_reuse.try_alias(step.source, step.target, block)

    monkeypatch.setattr(buffer_reuse, "coalesce_copies", never_copy)
    assert any(differences(seeds_of("updates")))


SHORT_TEMPORARIES = """
from unified_api.backends.native.runtime import step_table

def lay_out(*arguments, lay_out=step_table.lay_out):
    offsets, end = lay_out(*arguments)
    for buffer in offsets:
        buffer.size -= 1
    return offsets, end

step_table.lay_out = lay_out
"""


@pytest.mark.slow
def test_a_store_past_a_temporary_is_found_and_the_run_goes_on():
    output = run_with_fault(SHORT_TEMPORARIES, "--count", "46")
    assert re.search(r"seed \d+: the process ended with SIG(SEGV|BUS)\ndef program", output)
    assert re.search(r"seed \d+: there was a write outside an array", output)
    assert "46 programs" in output


# The values stay right, but the lanes that are masked out are read too.
UNMASKED_LOADS = """
from unified_api.backends.native.codegen.builder import IRValue

def load_if(pointer, mask, type, load_if=IRValue.load_if):
    pointer.f.lines.append(f"load volatile i8, {pointer}")
    return load_if(pointer, mask, type)

IRValue.load_if = load_if
"""


@pytest.mark.slow
def test_a_read_outside_an_array_is_found():
    output = run_with_fault(UNMASKED_LOADS, "--families", "shifts", "--count", "400")
    assert re.search(r"the process ended with SIG(SEGV|BUS)", output)


HANG = """
import time
from tests.fuzz import native

def compare(program, compare=native.compare):
    time.sleep(100 if program.seed == 3 else 0)
    return compare(program)

native.compare = compare
"""


@pytest.mark.slow
def test_a_hang_is_found_and_the_run_goes_on():
    output = run_with_fault(HANG, "--seeds", "3", "0", "--time-limit", "3")
    assert "seed 3: there was no result" in output
    assert "2 programs" in output
