"""Times training and decoding on the native backend beside PyTorch eager, from the same weights."""

import argparse
import contextlib
import functools
import itertools
import os
import time

import numpy as np
import torch
from torch.nn import functional

import unified_api as ua
from benchmarks import fresh
from benchmarks.steady import median_times, print_table
from examples import llama, resnet

SMALL_LLAMA = {
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
    "vocab_size": 2048,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rope_theta": 1e4,
    "rms_norm_eps": 1e-5,
}
LARGE_LLAMA = SMALL_LLAMA | {  # the sizes of SmolLM2-135M
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "vocab_size": 49152,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
RNG = np.random.default_rng(0)


def torch_resnet(weights, x):
    """Run the ResNet-18 of examples/resnet.py in PyTorch, from its weights by name."""

    def conv_and_norm(x, conv, norm, stride):
        weight = weights[f"{conv}.weight"]
        x = functional.conv2d(x, weight, stride=stride, padding=weight.shape[-1] // 2)
        names = ("running_mean", "running_var", "weight", "bias")
        norm_weights = [weights[f"{norm}.{name}"] for name in names]
        return functional.batch_norm(x, *norm_weights, training=True)

    x = conv_and_norm(x, "conv1", "bn1", stride=2).relu_()
    x = functional.max_pool2d(x, 3, stride=2, padding=1)
    for stage, block in itertools.product(range(1, 5), range(2)):
        prefix = f"layer{stage}.{block}."
        stride = 2 if stage > 1 and block == 0 else 1
        y = conv_and_norm(x, prefix + "conv1", prefix + "bn1", stride).relu_()
        y = conv_and_norm(y, prefix + "conv2", prefix + "bn2", stride=1)
        if stride > 1:
            x = conv_and_norm(x, prefix + "downsample.0", prefix + "downsample.1", stride)
        x = (x + y).relu_()
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


def torch_llama(config, weights, tokens, start=0, caches=None):
    """Run the model of examples/llama.py in PyTorch, on tokens that begin at position `start`.

    With `caches` of keys and values, only the scores after the last token are returned.
    """
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    half = head_dim // 2
    end = start + tokens.shape[-1]
    frequencies = config["rope_theta"] ** (-torch.arange(0, head_dim, 2) / head_dim)
    angles = torch.arange(start, end)[:, None] * frequencies
    cos = angles.cos().repeat(1, 2)
    sin = angles.sin().repeat(1, 2)

    def rotate(x):
        return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin

    def norm(x, name):
        return functional.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], 1e-5)

    def linear(x, name):
        return functional.linear(x, weights[f"{name}.weight"])

    def split_heads(x):
        return x.unflatten(-1, (-1, head_dim)).transpose(1, 2)

    x = functional.embedding(tokens, weights["embed_tokens.weight"])
    for index in range(config["num_hidden_layers"]):
        prefix = f"layers.{index}."
        h = norm(x, prefix + "input_layernorm")
        q, k, v = (split_heads(linear(h, f"{prefix}self_attn.{each}_proj")) for each in "qkv")
        q, k = rotate(q), rotate(k)
        if caches is not None:
            caches[index, 0, :, :, start:end] = k
            caches[index, 1, :, :, start:end] = v
            k, v = caches[index, :, :, :, :end]
        h = functional.scaled_dot_product_attention(q, k, v, is_causal=start == 0, enable_gqa=True)
        x = x + linear(h.transpose(1, 2).flatten(2), prefix + "self_attn.o_proj")
        h = norm(x, prefix + "post_attention_layernorm")
        h = functional.silu(linear(h, prefix + "mlp.gate_proj")) * linear(h, prefix + "mlp.up_proj")
        x = x + linear(h, prefix + "mlp.down_proj")
    if caches is not None:
        x = x[:, -1]
    return linear(norm(x, "norm"), "embed_tokens")


def torch_weights(net):
    """Return copies of a module's variables as PyTorch tensors, by name."""
    copies = {name: torch.tensor(np.asarray(x)) for name, x in net.variables().items()}
    return {name: x.requires_grad_(name in net.parameters()) for name, x in copies.items()}


def random_llama(config):
    """Return an untrained model, with its embedding at the scale that training starts from."""
    net = llama.Llama(config, ua.random.Generator(0))
    net.embed_tokens.weight.assign(net.embed_tokens.weight * 0.02)
    return net


def training_steps(net, torch_net, x, y):
    """Return our step of AdamW and PyTorch's. Each returns the loss as a number."""
    optimizer = ua.optim.AdamW(net, 1e-4)
    weights = torch_weights(net)
    trainable = [weight for weight in weights.values() if weight.requires_grad]
    torch_optimizer = torch.optim.AdamW(trainable, 1e-4)

    @ua.function(backend="native")
    def ours(x, y):
        loss = lambda net: ua.nn.sparse_softmax_cross_entropy(net(x), y, reduction="mean")
        value, gradients = ua.value_and_grad(loss)(net)
        optimizer.step(gradients)
        return value

    def theirs():
        torch_optimizer.zero_grad()
        logits = torch_net(weights, torch.from_numpy(x))
        loss = functional.cross_entropy(logits.flatten(0, -2), torch.from_numpy(y).flatten())
        loss.backward()
        torch_optimizer.step()
        return loss.item()

    return lambda: ours(x, y).item(), theirs


def resnet18():
    """Return the training steps of ResNet-18, on 16 images of 224 by 224."""
    images = RNG.standard_normal((16, 3, 224, 224), np.float32)
    labels = RNG.integers(1000, size=16)
    return training_steps(resnet.ResNet18(ua.random.Generator(0)), torch_resnet, images, labels)


def transformer():
    """Return the training steps of four layers of width 256, on 8 sequences of 128 tokens."""
    tokens, labels = RNG.integers(2048, size=(2, 8, 128))
    torch_net = functools.partial(torch_llama, SMALL_LLAMA)
    return training_steps(random_llama(SMALL_LLAMA), torch_net, tokens, labels)


def decoding(cache_length=512):
    """Return our step and PyTorch's, each of which generates and returns one token."""
    net = random_llama(LARGE_LLAMA)
    prompt = RNG.integers(2048, size=32)
    weights = torch_weights(net)
    # The axes are: layer, key or value, batch, head, position, feature.
    caches = torch.zeros(30, 2, 1, 3, cache_length, 64)

    @torch.inference_mode()
    def generate():
        tokens = torch.from_numpy(prompt)[None]
        start = 0
        while True:
            scores = torch_llama(LARGE_LLAMA, weights, tokens, start, caches)
            start += tokens.shape[1]
            tokens = scores.argmax(-1)[None]
            yield tokens.item()

    return llama.generate(net, prompt, cache_length - len(prompt)).__next__, generate().__next__


# Each case has a function that builds the two steps, and a target for our time over PyTorch's.
CASES = {"resnet18": (resnet18, 1.1), "transformer": (transformer, 1.1), "decoding": (decoding, 1)}


def measure(build, target, rounds):
    """Return a case's row of the table, after checking that the first two steps agree."""
    with ua.ImmediateContext("native"):
        ours, theirs = build()
        start = time.perf_counter()
        first_result = ours()
        first_call = time.perf_counter() - start
        np.testing.assert_allclose([first_result, ours()], [theirs(), theirs()], rtol=1e-3)
        no_context = contextlib.nullcontext()
        times = median_times({"native": (ours, no_context), "torch": (theirs, no_context)}, rounds)
    ratio = times["native"] / times["torch"]
    missed = " **missed**" if ratio > target else ""
    return {
        "native, ms": f"{times['native'] * 1e3:.3g}",
        "PyTorch, ms": f"{times['torch'] * 1e3:.3g}",
        "ratio": f"{ratio:.2f}{missed}",
        "first call, s": f"{first_call:.1f}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    os.environ.update(fresh.NO_CACHE)
    rows = {name: measure(*CASES[name], options.rounds) for name in options.only}
    print_table("step", list(rows[options.only[0]]), rows)


if __name__ == "__main__":
    main()
