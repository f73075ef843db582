"""Tests the ResNet-18 and SmolLM2 examples. The slow suite uses their published weights."""

import json
from pathlib import Path

import numpy as np
import pytest

import unified_api as ua
from examples import llama, resnet

EXPECTED = json.loads(Path(__file__).with_name("pretrained.json").read_text())
TINY = {
    **{"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 30},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "rope_theta": 100, "rms_norm_eps": 1e-5},
}


@pytest.mark.redundant_in("jax-eager")
def test_decoding_from_a_cache_gives_what_was_taught(ua_mode):
    net, prompt, answer = llama.Llama(TINY, ua.random.Generator(0)), [3, 1, 4], [15, 9, 2, 6]
    embedding = np.asarray(net.embed_tokens.weight)
    losses = list(llama.teach(net, prompt, answer, 40, lr=0.02))
    assert losses[-1] < losses[0] / 50 and (np.asarray(net.embed_tokens.weight) == embedding).all()
    generated = list(llama.generate(net, prompt, 8))
    assert generated[:4] == answer
    assert generated == ua.argmax(net(np.array(prompt + generated[:-1])), -1)[2:].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("ua_mode", ["numpy-eager", "jax-traced", "native-traced"], indirect=True)
def test_resnet18_matches_timm(ua_mode):
    logits = ua_mode.run(resnet.pretrained(ua.random.Generator(0)), resnet.photograph())
    np.testing.assert_allclose(logits[0, ::25], EXPECTED["resnet18"], rtol=0, atol=1e-3)


@pytest.mark.slow
def test_resnet18_learns_digits():
    with ua.Mode("native-traced"):
        assert resnet.fine_tune(resnet.pretrained(rng := ua.random.Generator(0)), rng, 60) > 0.9


@pytest.mark.slow
def test_smollm2_matches_transformers():
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    expected = EXPECTED["smollm2"]
    with ua.Mode("native-traced"):
        try:
            net, tokenizer = llama.pretrained()
        except (HfHubHTTPError, LocalEntryNotFoundError):
            pytest.skip("SmolLM2 cannot be downloaded")
        tokens = tokenizer.encode(expected["text"]).ids
        assert tokens == expected["tokens"]
        logits = ua.function(net)(np.array(tokens))
        np.testing.assert_allclose(logits[::4, ::4096], expected["logits"], rtol=0, atol=1e-3)
        assert list(llama.generate(net, tokens, len(expected["greedy"]))) == expected["greedy"]
