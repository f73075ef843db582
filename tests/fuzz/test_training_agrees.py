"""Tests random training scripts against PyTorch, and that this fuzzer finds planted faults."""

import pytest

import unified_api as ua
from tests.fuzz.batches import batches
from tests.fuzz.beside_torch import Verdict, compare
from tests.fuzz.scripts import generate
from unified_api.modules.optimizers import base, matching

NUMPY = [mode for mode in ua.modes() if str(mode).startswith("numpy")]
OTHERS = [mode for mode in ua.modes() if mode not in NUMPY]


def differences(seeds, mode):
    for seed in seeds:
        verdict, difference = compare(script := generate(seed), mode)
        if verdict is Verdict.DIFFERENT:
            yield f"seed {seed}: {difference}\n{script}"


@pytest.mark.parametrize("mode", NUMPY, ids=str)
@batches(range(100), size=10)
def test_training_is_as_pytorchs(seeds, mode):
    assert not list(differences(seeds, mode))


@pytest.mark.slow
@pytest.mark.parametrize("mode", OTHERS, ids=str)
def test_training_on_other_backends(mode):
    assert not list(differences(range(5), mode))


def test_decay_of_an_idle_layer_is_found(monkeypatch):
    monkeypatch.setattr(base, "IdleGradient", None)
    monkeypatch.setattr(base, "record_step", lambda variable, gradient: False)
    assert ", and not " in next(differences(range(50), ua.modes()[0]))


def test_the_gradient_of_another_layer_is_found(monkeypatch):
    places = matching._paths_in
    monkeypatch.setattr(matching, "_paths_in", lambda *args: places(*args)[::-1])
    assert any(differences(range(50), ua.modes()[0]))
