"""A Llama-style language model with SmolLM2's published weights: chat, or teach it an answer."""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import unified_api as ua
from unified_api import nn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IGNORED = -100


class Attention(nn.Module):
    def __init__(self, config, rng):
        width, self.base = config["hidden_size"], config["rope_theta"]
        self.depth, self.heads = (
            width // config["num_attention_heads"],
            config["num_key_value_heads"],
        )
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            nn.Linear(width, size, bias=False, rng=rng)
            for size in (width, self.heads * self.depth, self.heads * self.depth, width)
        )

    def __call__(self, x, positions, cache):
        def heads(layer):
            return ua.swapaxes(layer(x).reshape(*x.shape[:-1], -1, self.depth), -2, -3)

        query, key = (
            nn.rotary_embedding(heads(f), positions, base=self.base)
            for f in (self.q_proj, self.k_proj)
        )
        value = heads(self.v_proj)
        if cache:  # two variables, with a slot for each position
            for variable, new in zip(cache, (key, value)):
                variable.assign(variable.at[positions].set(ua.swapaxes(new, 0, 1)))
            key, value = (ua.swapaxes(variable, 0, 1) for variable in cache)
        seen = positions[:, None] >= ua.arange(key.shape[-2])
        mixed = nn.attention(query, key, value, seen, enable_gqa=True)
        return self.o_proj(ua.swapaxes(mixed, -2, -3).reshape(x.shape))


class Feedforward(nn.Module):
    def __init__(self, width, hidden, rng):
        self.gate_proj, self.up_proj = (
            nn.Linear(width, hidden, bias=False, rng=rng) for _ in range(2)
        )
        self.down_proj = nn.Linear(hidden, width, bias=False, rng=rng)

    def __call__(self, x):
        return self.down_proj(nn.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, config, rng):
        width, eps = config["hidden_size"], config["rms_norm_eps"]
        self.input_layernorm, self.self_attn = nn.RMSNorm(width, eps), Attention(config, rng)
        self.post_attention_layernorm = nn.RMSNorm(width, eps)
        self.mlp = Feedforward(width, config["intermediate_size"], rng)

    def __call__(self, x, positions, cache):
        x = x + self.self_attn(self.input_layernorm(x), positions, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Module):
    """Its last layer is its embedding, transposed."""

    def __init__(self, config, rng):
        self.embed_tokens = nn.Embedding(config["vocab_size"], config["hidden_size"], rng=rng)
        self.layers = [Block(config, rng) for _ in range(config["num_hidden_layers"])]
        self.norm = nn.RMSNorm(config["hidden_size"], config["rms_norm_eps"])

    def features(self, tokens, start=0, caches=None):
        x, positions = self.embed_tokens(tokens), start + ua.arange(tokens.shape[-1])
        for layer, cache in zip(self.layers, caches or [None] * len(self.layers)):
            x = layer(x, positions, cache)
        return self.norm(x)

    def __call__(self, tokens):
        return self.features(tokens) @ self.embed_tokens.weight.T


def generate(net, prompt, count):
    """Yields the likeliest tokens. There is one trace for the prompt, and one for all the rest."""
    attention = net.layers[0].self_attn
    empty = ua.zeros((len(prompt) + count, attention.heads, attention.depth), dtype=ua.float32)
    caches = [(ua.Variable(empty), ua.Variable(empty)) for _ in net.layers]

    @ua.function(dynamic=["start"])
    def advance(tokens, start):
        return ua.argmax(net.embed_tokens.weight @ net.features(tokens, start, caches)[-1])[None]

    tokens, start = np.asarray(prompt), 0
    for position in range(len(prompt), len(prompt) + count):
        tokens, start = advance(tokens, start), position
        yield tokens.item()


def loss(net, tokens, labels):
    logits = net(tokens[..., :-1])
    return nn.sparse_softmax_cross_entropy(
        logits, labels[..., 1:], ignore_index=IGNORED, reduction="mean"
    )


def teach(net, prompt, answer, steps, lr=3e-4):
    """Fine-tune the last four layers to give an answer. Yields the loss before each step."""
    net.freeze()
    for layer in net.layers[-4:]:
        layer.unfreeze()
    optimizer = ua.optim.AdamW(net, lr, max_grad_norm=1.0)
    tokens, labels = np.array(prompt + answer), np.array([IGNORED] * len(prompt) + answer)

    @ua.function
    def step():
        value, gradients = ua.value_and_grad(loss)(net, tokens, labels)
        optimizer.step(gradients)
        return value

    for _ in range(steps):
        yield step().item()


def pretrained():
    settings, weights, vocabulary = (
        hf_hub_download(MODEL, name)
        for name in ("config.json", "model.safetensors", "tokenizer.json")
    )
    net = Llama(json.loads(Path(settings).read_text()), ua.random.Generator(0))
    ua.load_state(weights, like=net, rename=lambda key: key.removeprefix("model."), convert=True)
    return net, Tokenizer.from_file(vocabulary).compile()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question")
    parser.add_argument("--teach", metavar="ANSWER", help="first fine-tune it to answer so")
    parser.add_argument("--steps", type=int, default=15, help="of fine-tuning")
    parser.add_argument("--count", type=int, default=60, help="the most tokens to generate")
    parser.add_argument("--mode", choices=ua.modes(), default="native-traced")
    options = parser.parse_args(arguments)
    if min(options.steps, options.count) < 1:
        parser.error("--steps and --count must be at least 1")
    with ua.Mode(options.mode):
        net, tokenizer = pretrained()
        chat = f"<|im_start|>user\n{options.question}<|im_end|>\n<|im_start|>assistant\n"
        prompt, end = tokenizer.encode(chat).ids, tokenizer.encode("<|im_end|>").ids
        if options.teach:
            losses = list(
                teach(net, prompt, tokenizer.encode(options.teach).ids + end, options.steps)
            )
            print(f"The answer's loss went from {losses[0]:.3f} to {losses[-1]:.3f}.")
        stream = tokenizer.decode_stream()
        for token in generate(net, prompt, options.count):
            if [token] == end:
                break
            print(stream.step(token) or "", end="", flush=True)  # a character may span tokens
    print()


if __name__ == "__main__":
    main()
