"""Chat with a Llama-style language model, or first fine-tune it to give a chosen answer.

The weights are SmolLM2's. The modules' attributes have the names of those published weights, so
that `load_state` can match them.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import unified_api as ua
from unified_api import nn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IGNORED = -100  # the label of a token that adds nothing to the loss


class Attention(nn.Module):
    """Causal self-attention with rotary positions. Several query heads share a key and a value."""

    def __init__(self, config, rng):
        width = config["hidden_size"]
        self.rotary_base = config["rope_theta"]
        self.head_dim = width // config["num_attention_heads"]
        self.key_heads = config["num_key_value_heads"]
        key_width = self.key_heads * self.head_dim
        self.q_proj = nn.Linear(width, width, bias=False, rng=rng)
        self.k_proj = nn.Linear(width, key_width, bias=False, rng=rng)
        self.v_proj = nn.Linear(width, key_width, bias=False, rng=rng)
        self.o_proj = nn.Linear(width, width, bias=False, rng=rng)

    def split_heads(self, x):
        """Turn the shape (..., time, width) into (..., head, time, feature)."""
        return ua.swapaxes(x.reshape(*x.shape[:-1], -1, self.head_dim), -2, -3)

    def __call__(self, x, positions, cache):
        """Attend to the past. `cache` is None, or two variables of keys and values by position."""
        query = self.split_heads(self.q_proj(x))
        query = nn.rotary_embedding(query, positions, base=self.rotary_base)
        key = self.split_heads(self.k_proj(x))
        key = nn.rotary_embedding(key, positions, base=self.rotary_base)
        value = self.split_heads(self.v_proj(x))
        if cache is not None:
            for variable, new in zip(cache, (key, value)):
                variable.assign(variable.at[positions].set(ua.swapaxes(new, 0, 1)))
            key, value = (ua.swapaxes(variable, 0, 1) for variable in cache)
        causal_mask = positions[:, None] >= ua.arange(key.shape[-2])
        attended = nn.attention(query, key, value, causal_mask, enable_gqa=True)
        return self.o_proj(ua.swapaxes(attended, -2, -3).reshape(x.shape))


class Feedforward(nn.Module):
    """A gated feedforward network, known as SwiGLU."""

    def __init__(self, width, hidden, rng):
        self.gate_proj = nn.Linear(width, hidden, bias=False, rng=rng)
        self.up_proj = nn.Linear(width, hidden, bias=False, rng=rng)
        self.down_proj = nn.Linear(hidden, width, bias=False, rng=rng)

    def __call__(self, x):
        return self.down_proj(nn.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    """A transformer block: attention, and then a feedforward network."""

    def __init__(self, config, rng):
        width = config["hidden_size"]
        eps = config["rms_norm_eps"]
        self.input_layernorm = nn.RMSNorm(width, eps)
        self.self_attn = Attention(config, rng)
        self.post_attention_layernorm = nn.RMSNorm(width, eps)
        self.mlp = Feedforward(width, config["intermediate_size"], rng)

    def __call__(self, x, positions, cache):
        x = x + self.self_attn(self.input_layernorm(x), positions, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Module):
    """The language model. It scores each possible next token with its own embedding table."""

    def __init__(self, config, rng):
        self.embed_tokens = nn.Embedding(config["vocab_size"], config["hidden_size"], rng=rng)
        self.layers = [Block(config, rng) for _ in range(config["num_hidden_layers"])]
        self.norm = nn.RMSNorm(config["hidden_size"], config["rms_norm_eps"])

    def features(self, tokens, start=0, caches=None):
        """Return the last block's normalized output, for tokens that begin at position `start`."""
        if caches is None:
            caches = [None] * len(self.layers)
        x = self.embed_tokens(tokens)
        positions = start + ua.arange(tokens.shape[-1])
        for layer, cache in zip(self.layers, caches):
            x = layer(x, positions, cache)
        return self.norm(x)

    def __call__(self, tokens):
        return self.features(tokens) @ self.embed_tokens.weight.T


def generate(net, prompt, count):
    """Yield `count` tokens, each of which is the likeliest to follow the text so far."""
    length = len(prompt) + count
    attention = net.layers[0].self_attn
    empty = ua.zeros((length, attention.key_heads, attention.head_dim), dtype=ua.float32)
    caches = [(ua.Variable(empty), ua.Variable(empty)) for _ in net.layers]

    # `start` is dynamic, so a new position needs no new trace. There is one trace for the prompt,
    # and one for all the single tokens that follow.
    @ua.function(dynamic=["start"])
    def advance(tokens, start):
        scores = net.embed_tokens.weight @ net.features(tokens, start, caches)[-1]
        return ua.argmax(scores)[None]

    tokens = np.asarray(prompt)
    start = 0
    for position in range(len(prompt), length):
        tokens = advance(tokens, start)
        start = position
        yield tokens.item()


def loss(net, tokens, labels):
    """Return the mean cross-entropy of predicting each label from the tokens before it."""
    logits = net(tokens[..., :-1])
    return nn.sparse_softmax_cross_entropy(
        logits, labels[..., 1:], ignore_index=IGNORED, reduction="mean"
    )


def teach(net, prompt, answer, steps, lr=3e-4):
    """Fine-tune the last four blocks to give an answer, and yield the loss before each step."""
    net.freeze()
    for layer in net.layers[-4:]:
        layer.unfreeze()
    optimizer = ua.optim.AdamW(net, lr, max_grad_norm=1.0)
    tokens = np.array(prompt + answer)
    labels = np.array([IGNORED] * len(prompt) + answer)

    @ua.function
    def step():
        value, gradients = ua.value_and_grad(loss)(net, tokens, labels)
        optimizer.step(gradients)
        return value

    for _ in range(steps):
        yield step().item()


def pretrained():
    """Return the published model and its tokenizer, which are downloaded the first time."""
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    net = Llama(config, ua.random.Generator(0))
    weights = hf_hub_download(MODEL, "model.safetensors")
    ua.load_state(weights, like=net, rename=lambda key: key.removeprefix("model."), convert=True)
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    return net, tokenizer.compile()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question")
    parser.add_argument("--teach", metavar="ANSWER", help="first fine-tune it to give this answer")
    parser.add_argument("--steps", type=int, default=15, help="how many steps to fine-tune for")
    parser.add_argument("--count", type=int, default=60, help="the most tokens to generate")
    parser.add_argument("--mode", choices=ua.modes(), default="native-traced")
    options = parser.parse_args(arguments)
    if min(options.steps, options.count) < 1:
        parser.error("--steps and --count must be at least 1")
    with ua.Mode(options.mode):
        net, tokenizer = pretrained()
        chat = f"<|im_start|>user\n{options.question}<|im_end|>\n<|im_start|>assistant\n"
        prompt = tokenizer.encode(chat).ids
        end_of_turn = tokenizer.encode("<|im_end|>").ids
        if options.teach:
            answer = tokenizer.encode(options.teach).ids + end_of_turn
            losses = list(teach(net, prompt, answer, options.steps))
            print(f"The answer's loss went from {losses[0]:.3f} to {losses[-1]:.3f}.")
        stream = tokenizer.decode_stream()
        for token in generate(net, prompt, options.count):
            if [token] == end_of_turn:
                break
            print(stream.step(token) or "", end="", flush=True)  # a character may span tokens
    print()


if __name__ == "__main__":
    main()
