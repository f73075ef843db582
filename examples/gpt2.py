"""GPT-2, written once: generate text in any mode, or check the gradient of every parameter."""

import argparse
import json
import math
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import unified_api as ua
from unified_api import nn


def gelu(x):
    return nn.gelu(x, approximate=True)


@ua.custom_gradient
def wrong_gelu(x):
    """GELU with a slip in its backward: the slope of x**3 lacks the factor 3."""

    def backward(g):
        c = math.sqrt(2 / math.pi)
        t = ua.tanh(c * (x + 0.044715 * x**3))
        return g * ((1 + t) + x * (1 - t**2) * c * (1 + 0.044715 * x**2)) / 2

    return gelu(x), backward


# The model. Tokens have shape (..., time), and the weights keep the names that OpenAI gave them.


class Dense(nn.Module):
    """OpenAI's weights are the transposes of a `Linear`'s."""

    def __init__(self, inputs, outputs):
        self.weight = ua.Variable(ua.zeros((inputs, outputs), dtype=ua.float32))
        self.bias = ua.Variable(ua.zeros(outputs, dtype=ua.float32))

    def __call__(self, x):
        return x @ self.weight + self.bias


class Block(nn.Module):
    def __init__(self, width, hidden, heads, eps):
        self.ln_1, self.ln_2 = nn.LayerNorm(width, eps), nn.LayerNorm(width, eps)
        self.attn = {"c_attn": Dense(width, 3 * width), "c_proj": Dense(width, width)}
        self.mlp = {"c_fc": Dense(width, hidden), "c_proj": Dense(hidden, width)}
        self.heads, self.activation = heads, gelu

    def __call__(self, x, positions, memory):
        """A `memory` is a variable with a key and a value for each position."""
        heads = self.attn["c_attn"](self.ln_1(x)).reshape(*x.shape[:-1], 3 * self.heads, -1)
        query, pairs = heads[..., : self.heads, :], heads[..., self.heads :, :]
        if memory is not None:
            memory.assign(pairs := memory.at[positions].set(pairs))
        key, value = ua.split(ua.swapaxes(pairs, -2, -3), 2, axis=-3)
        seen = positions[:, None] >= ua.arange(key.shape[-2])
        mixed = nn.attention(ua.swapaxes(query, -2, -3), key, value, seen)
        x = x + self.attn["c_proj"](ua.swapaxes(mixed, -2, -3).reshape(x.shape))
        return x + self.mlp["c_proj"](self.activation(self.mlp["c_fc"](self.ln_2(x))))


class GPT2(nn.Module):
    def __init__(self, config, rng):
        width, eps = config["n_embd"], config["layer_norm_epsilon"]
        self.wte = nn.Embedding(config["vocab_size"], width, rng=rng)
        self.wpe = nn.Embedding(config["n_positions"], width, rng=rng)
        sizes = width, config.get("n_inner") or 4 * width, config["n_head"], eps
        self.h, self.ln_f = (
            [Block(*sizes) for _ in range(config["n_layer"])],
            nn.LayerNorm(width, eps),
        )

    def features(self, tokens, start=0, memories=None):
        positions = start + ua.arange(tokens.shape[-1])
        x = self.wte(tokens) + self.wpe(positions)
        for block, memory in zip(self.h, memories or [None] * len(self.h)):
            x = block(x, positions, memory)
        return self.ln_f(x)

    def __call__(self, tokens):
        return self.features(tokens) @ self.wte.weight.T


def loss(net, tokens):
    """How surprising each token is, on average, after those before it."""
    return ua.mean(nn.sparse_softmax_cross_entropy(net(tokens[..., :-1]), tokens[..., 1:]))


@ua.function(dynamic=["start"])
def advance(net, tokens, start, memories, temperature, generator):
    """Reads tokens, and chooses the next. It is traced for the prompt, and once for the rest."""
    scores = net.wte.weight @ net.features(tokens, start, memories)[-1]
    return (generator.categorical(scores / temperature) if temperature else ua.argmax(scores))[None]


def generate(net, prompt, count, temperature=0.0, generator=None):
    """Yields the `count` tokens that follow the prompt. Above temperature 0 they are random."""
    shape = len(prompt) + count, 2 * net.h[0].heads, net.wte.embedding_dim // net.h[0].heads
    memories = [ua.Variable(ua.zeros(shape, dtype=ua.float32)) for _ in net.h]
    tokens, start = prompt, 0
    for position in range(len(prompt), len(prompt) + count):
        tokens, start = advance(net, tokens, start, memories, temperature, generator), position
        yield tokens.item()


# The weights and the command line.

FILES = "config.json", "model.safetensors", "tokenizer.json"
ARCHITECTURE = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


def load(source):
    """The model and the tokenizer in a folder, or else under that name on the model hub."""
    settings, weights, vocabulary = (
        Path(source, name) if Path(source).is_dir() else Path(hf_hub_download(source, name))
        for name in FILES
    )
    settings = json.loads(settings.read_text())
    for key, value in ARCHITECTURE.items():
        if settings.get(key, value) != value:
            raise ValueError(f"its {key} is {settings[key]!r}, and this example needs {value!r}")
    net = GPT2(settings, ua.random.Generator(0))
    rename = lambda key: key.removeprefix("transformer.")
    ua.load_state(weights, like=net, rename=rename, convert=True, strict=False)  # it may have masks
    return net, Tokenizer.from_file(str(vocabulary)).compile()


def generate_command(net, tokens, tokenizer, options):
    print(options.text, end="", flush=True)
    stream, end = tokenizer.decode_stream(), tokenizer.encode("<|endoftext|>").ids
    generator = ua.random.Generator(options.seed)
    for token in generate(net, tokens, options.count, options.temperature, generator):
        if [token] == end:
            break
        print(stream.step(token) or "", end="", flush=True)  # a character may span tokens
    print()


def check_command(net, tokens, options):
    count = sum(weight.size for weight in net.parameters().values())
    print(f"Checking the gradient of {count:,} parameters on {len(tokens)} tokens.", flush=True)
    for block in net.h if options.wrong_gelu else ():
        block.activation = wrong_gelu
    try:
        print(ua.check_gradients(loss, net, tokens))
    except ua.errors.GradientCheckError as error:
        raise SystemExit(str(error)) from None


def command_line():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    generating = commands.add_parser("generate", help="continue the text")
    checking = commands.add_parser("check", help="check the gradient of the loss on the text")
    for each in generating, checking:
        each.add_argument("text", nargs="?", default="The derivative of a product is the sum of")
        each.add_argument("--mode", choices=ua.modes(), default="numpy-traced")
        each.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    generating.add_argument("--count", type=int, default=40, help="the most tokens to add")
    generating.add_argument("--temperature", type=float, default=0.9, help="0 takes the likeliest")
    generating.add_argument("--seed", type=int, default=0)
    checking.add_argument("--wrong-gelu", action="store_true", help="plant a wrong backward")
    return parser


def main(arguments=None):
    parser = command_line()
    options = parser.parse_args(arguments)
    generating = options.command == "generate"
    if generating and (options.count < 1 or not 0 <= options.seed < 2**64):
        parser.error("--count must be at least 1, and --seed from 0 to 2**64 - 1")
    if generating and not 0 <= options.temperature < math.inf:
        parser.error("--temperature must be finite and at least 0")
    try:
        net, tokenizer = load(options.model)
    except (OSError, ValueError, LookupError) as error:
        parser.error(
            f"--model must be a GPT-2 on the hub, or a folder with {', '.join(FILES)}. "
            f"Loading {options.model!r} gave {type(error).__name__}: {error}"
        )
    tokens, room = np.array(tokenizer.encode(options.text).ids), net.wpe.num_embeddings
    least, added = (1, options.count) if generating else (2, 0)
    if len(tokens) < least:
        parser.error(f"the text has {len(tokens)} tokens, but needs at least {least}")
    if len(tokens) + added > room:
        parser.error(f"the model has room for {room} tokens, but this takes {len(tokens) + added}")

    with ua.Mode(options.mode):
        if generating:
            generate_command(net, tokens, tokenizer, options)
        else:
            check_command(net, tokens, options)


if __name__ == "__main__":
    main()
