"""GPT-2, written once: generate text in any mode, or check the gradient of every parameter."""

import argparse
import functools
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import unified_api as ua


def gelu(x):
    return ua.nn.gelu(x, approximate=True)


@ua.custom_gradient
def wrong_gelu(x):
    """GELU with a slip in its backward: the slope of x**3 lacks the factor 3."""

    def backward(g):
        c = math.sqrt(2 / math.pi)
        t = ua.tanh(c * (x + 0.044715 * x**3))
        return g * ((1 + t) + x * (1 - t**2) * c * (1 + 0.044715 * x**2)) / 2

    return gelu(x), backward


class Config(NamedTuple):
    """What the shapes of the weights do not tell."""

    heads: int
    epsilon: float = 1e-5
    activation: Callable = gelu


# The model. Tokens have shape (..., time), and the weights keep the names that OpenAI gave them.


def linear(params, x):
    return x @ params["weight"] + params["bias"]


def norm(params, x, config):
    return ua.nn.layer_norm(x, params["weight"], params["bias"], epsilon=config.epsilon)


def attend(params, x, positions, memory, config):
    """Causal self-attention. A `memory` of keys and values has a slot for each position."""
    heads = linear(params["c_attn"], x).reshape(*x.shape[:-1], 3 * config.heads, -1)
    query, key, value = ua.split(ua.swapaxes(heads, -2, -3), 3, axis=-3)
    if memory is not None:
        key = memory[0].at[..., positions, :].set(key)
        value = memory[1].at[..., positions, :].set(value)
    mixed = ua.nn.attention(query, key, value, positions[:, None] >= ua.arange(key.shape[-2]))
    return linear(params["c_proj"], ua.swapaxes(mixed, -2, -3).reshape(x.shape)), (key, value)


def block(params, x, positions, memory, config):
    normed = norm(params["ln_1"], x, config)
    mixed, memory = attend(params["attn"], normed, positions, memory, config)
    x = x + mixed
    hidden = linear(params["mlp"]["c_fc"], norm(params["ln_2"], x, config))
    return x + linear(params["mlp"]["c_proj"], config.activation(hidden)), memory


def transformer(params, tokens, config, memories=None, start=0):
    """The features of tokens that begin at position `start`, and each block's memory."""
    positions = start + ua.arange(tokens.shape[-1])
    x = params["wte"]["weight"][tokens] + params["wpe"]["weight"][positions]
    updated = []
    for layer, memory in zip(params["h"], memories or [None] * len(params["h"])):
        x, memory = block(layer, x, positions, memory, config)
        updated.append(memory)
    return norm(params["ln_f"], x, config), updated


def logits(params, tokens, config):
    return transformer(params, tokens, config)[0] @ params["wte"]["weight"].T


def loss(params, tokens, config):
    """How surprising each token is, on average, after those before it."""
    predicted = logits(params, tokens[..., :-1], config)
    return ua.mean(ua.nn.sparse_softmax_cross_entropy(predicted, tokens[..., 1:]))


# Generation. The memories never change shape and `start` is dynamic, so there are two traces
# however long the text grows: one for the prompt, and one for every token after it.


@ua.function(dynamic=["start"])
def advance(params, tokens, config, memories, start, temperature, generator):
    """Reads the tokens into the memories, and chooses the next one."""
    features, memories = transformer(params, tokens, config, memories, start)
    scores = params["wte"]["weight"] @ features[-1]
    token = generator.categorical(scores / temperature) if temperature else ua.argmax(scores)
    return token[None], memories


def generate(params, prompt, config, count, temperature=0.0, generator=None):
    """Yields the `count` tokens that follow the prompt. Above temperature 0 they are random."""
    params = ua.tree.map(ua.asarray, params)  # to the device once, and not for each token
    embedding = params["wte"]["weight"]
    shape = config.heads, len(prompt) + count, embedding.shape[1] // config.heads
    empty = ua.zeros(shape, dtype=embedding.dtype)
    memories, tokens, start = [(empty, empty)] * len(params["h"]), prompt, 0
    for position in range(len(prompt), len(prompt) + count):
        tokens, memories = advance(params, tokens, config, memories, start, temperature, generator)
        start = position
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
    """The weights, config and tokenizer in a folder, or else under that name on the model hub."""
    settings, weights, vocabulary = (
        Path(source, name) if Path(source).is_dir() else Path(hf_hub_download(source, name))
        for name in FILES
    )
    settings = json.loads(settings.read_text())
    for key, value in ARCHITECTURE.items():
        if settings.get(key, value) != value:
            raise ValueError(f"its {key} is {settings[key]!r}, and this example needs {value!r}")
    params = {}
    for name, array in load_file(weights).items():
        *path, leaf = name.removeprefix("transformer.").split(".")
        if path[-1] not in ("attn", "lm_head"):  # a causal mask, and a copy of the embedding
            functools.reduce(lambda node, key: node.setdefault(key, {}), path, params)[leaf] = array
    params["h"] = [params["h"][str(layer)] for layer in range(settings["n_layer"])]
    config = Config(settings["n_head"], settings["layer_norm_epsilon"])
    return params, config, Tokenizer.from_file(str(vocabulary)).compile()


def generate_command(params, tokens, config, tokenizer, options):
    print(options.text, end="", flush=True)
    stream, end = tokenizer.decode_stream(), tokenizer.encode("<|endoftext|>").ids
    generator = ua.random.Generator(options.seed)
    for token in generate(params, tokens, config, options.count, options.temperature, generator):
        if [token] == end:
            break
        print(stream.step(token) or "", end="", flush=True)  # a character may span tokens
    print()


def check_command(params, tokens, config, options):
    count = sum(weight.size for weight in ua.tree.leaves(params))
    print(f"Checking the gradient of {count:,} parameters on {len(tokens)} tokens.", flush=True)
    if options.wrong_gelu:
        config = config._replace(activation=wrong_gelu)
    try:
        print(ua.check_gradients(loss, params, tokens, kwargs={"config": config}))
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
        params, config, tokenizer = load(options.model)
    except (OSError, ValueError, LookupError, SafetensorError) as error:
        parser.error(
            f"--model must be a GPT-2 on the hub, or a folder with {', '.join(FILES)}. "
            f"Loading {options.model!r} gave {type(error).__name__}: {error}"
        )
    tokens, room = np.array(tokenizer.encode(options.text).ids), len(params["wpe"]["weight"])
    least, added = (1, options.count) if generating else (2, 0)
    if len(tokens) < least:
        parser.error(f"the text has {len(tokens)} tokens, but needs at least {least}")
    if len(tokens) + added > room:
        parser.error(f"the model has room for {room} tokens, but this takes {len(tokens) + added}")

    with ua.Mode(options.mode):
        if generating:
            generate_command(params, tokens, config, tokenizer, options)
        else:
            check_command(params, tokens, config, options)


if __name__ == "__main__":
    main()
