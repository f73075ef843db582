"""Tests examples/gpt2.py at a tiny size, and in the slow suite with distilgpt2's weights."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models

import unified_api as ua
from examples import gpt2

LETTERS, WIDTH, POSITIONS = "abcdefghijk", 8, 12
PROMPT = np.array([3, 1, 4])


def write_model(folder, layers):
    """A random GPT-2 whose tokens are letters, in the files that the hub has."""
    shapes = {"wte.weight": (len(LETTERS), WIDTH), "wpe.weight": (POSITIONS, WIDTH)}
    parts = {"ln_1": [1], "attn.c_attn": [1, 3], "attn.c_proj": [1, 1]}
    parts |= {"ln_2": [1], "mlp.c_fc": [1, 2], "mlp.c_proj": [2, 1]}
    parts = {f"h.{n}.{name}": widths for n in range(layers) for name, widths in parts.items()}
    for name, widths in (parts | {"ln_f": [1]}).items():
        shape = [WIDTH * width for width in widths]
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    shapes["h.0.attn.bias"] = (1, 1, POSITIONS, POSITIONS)
    rng = np.random.default_rng(2)
    weights = {
        f"transformer.{name}": np.float32(rng.normal(0, 0.1 if "bias" in name else 1, shape))
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")
    settings = {"n_layer": layers, "n_head": 2, "layer_norm_epsilon": 1e-5}
    settings |= {
        "n_embd": WIDTH,
        "n_inner": 2 * WIDTH,
        "n_positions": POSITIONS,
        "vocab_size": len(LETTERS),
    }
    (folder / "config.json").write_text(json.dumps(settings))
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(LETTERS)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)


@pytest.fixture
def folder(tmp_path):
    return write_model(tmp_path, layers=1)


def test_generation_from_memory_matches_reading_the_whole_text(ua_mode, tmp_path):
    net, _ = gpt2.load(write_model(tmp_path, layers=2))
    generated = list(gpt2.generate(net, PROMPT, 8))
    assert gpt2.advance.trace_count == (2 if ua_mode.traced else 0)

    text = np.array([*PROMPT, *generated])
    scores = ua.run(net, text[:-1], mode="numpy-eager")
    assert generated == np.argmax(scores, -1)[len(PROMPT) - 1 :].tolist()
    assert len(set(generated)) > 2


def test_a_batch_is_its_rows(folder):
    net, _ = gpt2.load(folder)
    rows = np.array([[3, 1, 4, 1], [5, 9, 2, 6]])
    each = [ua.run(net, row) for row in rows]
    ua.testing.assert_close(ua.run(net, rows), ua.stack(each))


def test_the_seed_decides_the_text(folder, capsys):
    for mode, seed in ("numpy-eager", "0"), ("numpy-traced", "0"), ("numpy-eager", "1"):
        options = "--count", "9", "--temperature", "2", "--mode", mode, "--seed", seed
        gpt2.main(["generate", "bad", "--model", folder, *options])
    eager, traced, reseeded = capsys.readouterr().out.split()
    assert eager == traced != reseeded
    assert eager.startswith("bad") and len(eager) == 12


@pytest.mark.slow
def test_the_check_passes_and_names_a_wrong_gelu(folder, capsys):
    gpt2.main(["check", "backache", "--model", folder])
    assert "PASS" in capsys.readouterr().out
    with pytest.raises(SystemExit, match=r"(?s)^FAIL.*`wrong_gelu`"):
        gpt2.main(["check", "backache", "--model", folder, "--wrong-gelu"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "a", "--mode", "fast"], "invalid choice"),
        (["generate", "a", "--count", "0"], "--count must"),
        (["generate", "a", "--temperature", "nan"], "--temperature must"),
        (["generate", "a", "--count", "12"], "room for 12 tokens, but this takes 13"),
        (["generate", ""], "at least 1"),
        (["check", "a"], "at least 2"),
    ],
)
def test_bad_arguments(arguments, message, folder, capsys):
    with pytest.raises(SystemExit):
        gpt2.main([*arguments, "--model", folder])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("content", [None, "{", "{}", '{"activation_function": "relu"}'])
@pytest.mark.parametrize("name", gpt2.FILES)
def test_a_missing_or_spoiled_file(name, content, folder, capsys):
    path = Path(folder, name)
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(SystemExit):
        gpt2.main(["generate", "a", "--count", "1", "--model", folder])
    assert "--model must be" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("ua_mode", ["numpy-eager", "jax-traced", "native-traced"], indirect=True)
def test_distilgpt2_matches_transformers(ua_mode):
    """$UNIFIED_API_GPT2 may name a folder that has the model's files, to save the download."""
    expected = json.loads(Path(__file__).with_name("distilgpt2.json").read_text())
    net, tokenizer = gpt2.load(os.environ.get("UNIFIED_API_GPT2", "distilbert/distilgpt2"))
    tokens = np.array(tokenizer.encode(expected["text"]).ids)
    assert tokens.tolist() == expected["tokens"]

    logits = np.asarray(ua_mode.run(net, tokens))
    sample = logits[np.ix_(expected["positions"], expected["columns"])]
    np.testing.assert_allclose(sample, expected["logits"], rtol=0, atol=1e-3)
    assert abs(ua_mode.run(gpt2.loss, net, tokens).item() - expected["loss"]) < 1e-4
    greedy = expected["greedy"]
    assert list(gpt2.generate(net, tokens, len(greedy))) == greedy
