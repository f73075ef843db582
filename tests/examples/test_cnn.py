"""Tests that examples/cnn.py learns, resumes exactly and rejects bad arguments."""

import numpy as np
import pytest

import unified_api as ua
from examples import cnn


def same_bits(first, second):
    arrays = (
        [*state[0].variables().values(), *ua.tree.leaves(state[1])] for state in (first, second)
    )
    return all(np.array_equal(a, b) for a, b in zip(*arrays, strict=True))


@pytest.mark.parametrize("ua_mode", ["numpy-traced"], indirect=True)
def test_a_resumed_run_is_the_uninterrupted_one(ua_mode, tmp_path, capsys):
    arguments = ["--mode", ua_mode, "--epochs", "3"]
    whole, accuracy = cnn.main(arguments)
    assert accuracy > 0.85 and cnn.train_step.trace_count == 1

    arguments += ["--checkpoint", str(tmp_path / "cnn.safetensors")]
    stopped, _ = cnn.main([*arguments, "--stop-after", "1"])
    resumed, _ = cnn.main(arguments)
    assert "Resuming after epoch 1" in capsys.readouterr().out
    assert same_bits(resumed, whole) and not same_bits(stopped, whole)


@pytest.mark.slow
def test_every_mode_gives_the_same_gradient():
    net, (images, labels) = cnn.initial_state(1)[0], cnn.load()[0]
    ua.testing.check_parity(ua.grad(cnn.loss), net, images[:4], labels[:4])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--mode fast", "invalid choice"),
        ("--epochs 0", "at least 1"),
        ("--epochs 2 --stop-after 3", "from 1 to --epochs"),
        ("--checkpoint nowhere/file", "a folder that exists"),
        ("--checkpoint notes.txt", "notes.txt"),
    ],
)
def test_bad_arguments(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("not a checkpoint")
    with pytest.raises(SystemExit):
        cnn.main(arguments.split())
    assert message in capsys.readouterr().err
    assert (tmp_path / "notes.txt").read_text() == "not a checkpoint"
