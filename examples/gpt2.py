"""Generate text with GPT-2 in any mode, or check the gradient of every one of its parameters."""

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
    """Return GELU, with a mistake in its backward: the derivative of x**3 lacks the factor 3."""

    def backward(g):
        c = math.sqrt(2 / math.pi)
        t = ua.tanh(c * (x + 0.044715 * x**3))
        return g * ((1 + t) + x * (1 - t**2) * c * (1 + 0.044715 * x**2)) / 2

    return gelu(x), backward


# The model. Tokens have shape (..., time). The attributes have the names of the published weights,
# so that `load_state` can match them.


class Dense(nn.Module):
    """A linear layer whose weight is the transpose of `nn.Linear`'s, as in the published files."""

    def __init__(self, inputs, outputs):
        self.weight = ua.Variable(ua.zeros((inputs, outputs), dtype=ua.float32))
        self.bias = ua.Variable(ua.zeros(outputs, dtype=ua.float32))

    def __call__(self, x):
        return x @ self.weight + self.bias


class Block(nn.Module):
    """A transformer block: causal self-attention, and then a feedforward network."""

    def __init__(self, width, hidden, heads, eps):
        self.ln_1 = nn.LayerNorm(width, eps)
        self.ln_2 = nn.LayerNorm(width, eps)
        self.attn = {"c_attn": Dense(width, 3 * width), "c_proj": Dense(width, width)}
        self.mlp = {"c_fc": Dense(width, hidden), "c_proj": Dense(hidden, width)}
        self.heads = heads
        self.activation = gelu

    def __call__(self, x, positions, cache):
        """Return the new features. `cache` is None, or a variable of past keys and values."""
        # One projection gives the heads of the queries, then the keys, and then the values.
        heads = self.attn["c_attn"](self.ln_1(x)).reshape(*x.shape[:-1], 3 * self.heads, -1)
        query = heads[..., : self.heads, :]
        keys_and_values = heads[..., self.heads :, :]
        if cache is not None:
            keys_and_values = cache.at[positions].set(keys_and_values)
            cache.assign(keys_and_values)
        # Attention takes the shape (..., head, time, feature).
        key, value = ua.split(ua.swapaxes(keys_and_values, -2, -3), 2, axis=-3)
        causal_mask = positions[:, None] >= ua.arange(key.shape[-2])
        attended = nn.attention(ua.swapaxes(query, -2, -3), key, value, causal_mask)
        x = x + self.attn["c_proj"](ua.swapaxes(attended, -2, -3).reshape(x.shape))

        hidden = self.activation(self.mlp["c_fc"](self.ln_2(x)))
        return x + self.mlp["c_proj"](hidden)


class GPT2(nn.Module):
    """The language model. At each position, it gives a score to every possible next token."""

    def __init__(self, config, rng):
        width = config["n_embd"]
        hidden = config.get("n_inner") or 4 * width
        eps = config["layer_norm_epsilon"]
        self.wte = nn.Embedding(config["vocab_size"], width, rng=rng)  # for tokens
        self.wpe = nn.Embedding(config["n_positions"], width, rng=rng)  # for positions
        self.h = [Block(width, hidden, config["n_head"], eps) for _ in range(config["n_layer"])]
        self.ln_f = nn.LayerNorm(width, eps)

    def features(self, tokens, start=0, caches=None):
        """Return the last block's normalized output, for tokens that begin at position `start`."""
        if caches is None:
            caches = [None] * len(self.h)
        positions = start + ua.arange(tokens.shape[-1])
        x = self.wte(tokens) + self.wpe(positions)
        for block, cache in zip(self.h, caches):
            x = block(x, positions, cache)
        return self.ln_f(x)

    def __call__(self, tokens):
        return self.features(tokens) @ self.wte.weight.T


def loss(net, tokens):
    """Return the mean cross-entropy of predicting each token from the tokens before it."""
    return ua.mean(nn.sparse_softmax_cross_entropy(net(tokens[..., :-1]), tokens[..., 1:]))


@ua.function(dynamic=["start"])
def advance(net, tokens, start, caches, temperature, generator):
    """Add tokens to the caches, and return the next token as a tensor of shape (1,).

    `start` is dynamic, so a new position needs no new trace. There is one trace for the prompt, and
    one for all the single tokens that follow.
    """
    scores = net.wte.weight @ net.features(tokens, start, caches)[-1]
    if temperature == 0:
        return ua.argmax(scores)[None]
    return generator.categorical(scores / temperature)[None]


def generate(net, prompt, count, temperature=0.0, generator=None):
    """Yield the `count` tokens that follow the prompt. Above temperature 0 they are random."""
    length = len(prompt) + count
    heads = net.h[0].heads
    cache_shape = (length, 2 * heads, net.wte.embedding_dim // heads)
    caches = [ua.Variable(ua.zeros(cache_shape, dtype=ua.float32)) for _ in net.h]
    tokens = prompt
    start = 0
    for position in range(len(prompt), length):
        tokens = advance(net, tokens, start, caches, temperature, generator)
        start = position
        yield tokens.item()


# The weights and the command line.

FILES = "config.json", "model.safetensors", "tokenizer.json"
# The settings in config.json that the model above takes for granted.
ARCHITECTURE = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


def load(source):
    """Return the model and the tokenizer from a folder, or else from that name on the model hub."""
    if Path(source).is_dir():
        paths = [Path(source, name) for name in FILES]
    else:
        paths = [Path(hf_hub_download(source, name)) for name in FILES]
    config_path, weights_path, tokenizer_path = paths
    config = json.loads(config_path.read_text())
    for key, value in ARCHITECTURE.items():
        if config.get(key, value) != value:
            raise ValueError(f"its {key} is {config[key]!r}, and this example needs {value!r}")
    net = GPT2(config, ua.random.Generator(0))
    ua.load_state(
        weights_path,
        like=net,
        rename=lambda key: key.removeprefix("transformer."),
        convert=True,
        strict=False,  # the file may also hold attention masks, which this model computes
    )
    return net, Tokenizer.from_file(str(tokenizer_path)).compile()


def generate_command(net, tokens, tokenizer, options):
    """Print the text, and then its continuation as it is generated."""
    print(options.text, end="", flush=True)
    stream = tokenizer.decode_stream()
    end_of_text = tokenizer.encode("<|endoftext|>").ids
    generator = ua.random.Generator(options.seed)
    for token in generate(net, tokens, options.count, options.temperature, generator):
        if [token] == end_of_text:
            break
        print(stream.step(token) or "", end="", flush=True)  # a character may span tokens
    print()


def check_command(net, tokens, options):
    """Check the loss's gradient against finite differences, and exit with an error if it fails."""
    count = sum(weight.size for weight in net.parameters().values())
    print(f"Checking the gradient of {count:,} parameters on {len(tokens)} tokens.", flush=True)
    if options.wrong_gelu:
        for block in net.h:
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
    tokens = np.array(tokenizer.encode(options.text).ids)
    least = 1 if generating else 2  # the loss needs a token to read and a token to predict
    if len(tokens) < least:
        parser.error(f"the text has {len(tokens)} tokens, but needs at least {least}")
    room = net.wpe.num_embeddings
    needed = len(tokens) + options.count if generating else len(tokens)
    if needed > room:
        parser.error(f"the model has room for {room} tokens, but this takes {needed}")

    with ua.Mode(options.mode):
        if generating:
            generate_command(net, tokens, tokenizer, options)
        else:
            check_command(net, tokens, options)


if __name__ == "__main__":
    main()
