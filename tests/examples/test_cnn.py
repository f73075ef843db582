import numpy as np
import pytest

import unified_api as ua
from examples import cnn


def same_bits(first, second):
    arrays = (ua.tree.leaves([state["params"], state["moments"]]) for state in (first, second))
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


def test_every_mode_gives_the_same_gradient():
    state, (images, labels) = cnn.initial_state(), cnn.load()[0]

    def gradient(params):
        return ua.grad(cnn.loss)(params, images[:4], labels[:4], state["generator"])

    ua.testing.check_parity(gradient, state["params"])


def test_adam_first_moves_each_weight_by_the_rate():
    zeros = np.zeros(2)
    moved, _ = cnn.adam(zeros, (zeros, zeros), np.array([3.0, -0.5]), rate=0.1, step=1)
    ua.testing.assert_close(moved, np.array([-0.1, 0.1]), atol=1e-6)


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
