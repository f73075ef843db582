"""Times training and decoding on the native backend beside PyTorch eager, from the same weights."""

import argparse
import itertools
import statistics
import time

import numpy as np
import torch
import torch.nn.functional as layers

import unified_api as ua
from benchmarks.steady import PAUSE, print_table, timed
from examples import llama, resnet

SMALL = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "vocab_size": 2048}
SMALL |= {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rope_theta": 1e4,
    "rms_norm_eps": 1e-5,
}
# The shape of SmolLM2-135M.
LARGE = SMALL | {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
LARGE |= {"vocab_size": 49152, "num_attention_heads": 9, "num_key_value_heads": 3}
RNG = np.random.default_rng(0)


def torch_resnet(w, x):
    def unit(x, conv, norm, stride):
        weight = w[f"{conv}.weight"]
        x = layers.conv2d(x, weight, None, stride, weight.shape[-1] // 2)
        names = ("running_mean", "running_var", "weight", "bias")
        return layers.batch_norm(x, *[w[f"{norm}.{name}"] for name in names], training=True)

    x = layers.max_pool2d(unit(x, "conv1", "bn1", 2).relu_(), 3, 2, 1)
    for stage, block in itertools.product(range(1, 5), range(2)):
        name, stride = f"layer{stage}.{block}.", 2 if stage > 1 and not block else 1
        y = unit(
            unit(x, name + "conv1", name + "bn1", stride).relu_(), name + "conv2", name + "bn2", 1
        )
        x = unit(x, name + "downsample.0", name + "downsample.1", 2) if stride > 1 else x
        x = (x + y).relu_()
    return layers.linear(x.mean((2, 3)), w["fc.weight"], w["fc.bias"])


def torch_llama(config, w, tokens, start=0, caches=None):
    depth, end = config["hidden_size"] // config["num_attention_heads"], start + tokens.shape[-1]
    angles = torch.arange(start, end)[:, None] * config["rope_theta"] ** (
        -torch.arange(0, depth, 2) / depth
    )
    cos, sin = angles.cos().repeat(1, 2), angles.sin().repeat(1, 2)
    turn = lambda x: x * cos + torch.cat([-x[..., depth // 2 :], x[..., : depth // 2]], -1) * sin
    norm = lambda x, name: layers.rms_norm(x, x.shape[-1:], w[f"{name}.weight"], 1e-5)
    linear = lambda x, name: layers.linear(x, w[f"{name}.weight"])
    x = layers.embedding(tokens, w["embed_tokens.weight"])
    for index in range(config["num_hidden_layers"]):
        h = norm(x, (name := f"layers.{index}.") + "input_layernorm")
        q, k, v = (
            linear(h, f"{name}self_attn.{each}_proj").unflatten(-1, (-1, depth)).transpose(1, 2)
            for each in "qkv"
        )
        q, k = turn(q), turn(k)
        if caches is not None:
            caches[index, 0, :, :, start:end], caches[index, 1, :, :, start:end] = k, v
            k, v = caches[index, :, :, :, :end]
        h = layers.scaled_dot_product_attention(q, k, v, is_causal=not start, enable_gqa=True)
        x = x + linear(h.transpose(1, 2).flatten(2), name + "self_attn.o_proj")
        h = norm(x, name + "post_attention_layernorm")
        h = layers.silu(linear(h, name + "mlp.gate_proj")) * linear(h, name + "mlp.up_proj")
        x = x + linear(h, name + "mlp.down_proj")
    return linear(norm(x if caches is None else x[:, -1], "norm"), "embed_tokens")


def to_torch(net):
    copies = {name: torch.tensor(np.asarray(x)) for name, x in net.variables().items()}
    return {name: x.requires_grad_(name in net.parameters()) for name, x in copies.items()}


def training(net, twin, x, y):
    """A step of AdamW in each library, which gives the loss."""
    optimizer, w = ua.optim.AdamW(net, 1e-4), to_torch(net)
    reference = torch.optim.AdamW([each for each in w.values() if each.requires_grad], 1e-4)

    @ua.function(backend="native")
    def ours(x, y):
        loss = lambda net: ua.nn.sparse_softmax_cross_entropy(net(x), y, reduction="mean")
        value, gradients = ua.value_and_grad(loss)(net)
        optimizer.step(gradients)
        return value

    def theirs():
        reference.zero_grad()
        loss = layers.cross_entropy(
            twin(w, torch.from_numpy(x)).flatten(0, -2), torch.from_numpy(y).flatten()
        )
        loss.backward()
        reference.step()
        return loss.item()

    return lambda: ours(x, y).item(), theirs


def resnet18():
    """16 images of 224 by 224."""
    x = RNG.standard_normal((16, 3, 224, 224), np.float32)
    return training(
        resnet.ResNet18(ua.random.Generator(0)), torch_resnet, x, RNG.integers(1000, size=16)
    )


def transformer():
    """Four layers of width 256, on 8 sequences of 128 tokens."""
    net, twin = llama.Llama(SMALL, ua.random.Generator(0)), lambda *xs: torch_llama(SMALL, *xs)
    net.embed_tokens.weight.assign(net.embed_tokens.weight * 0.02)
    return training(net, twin, *RNG.integers(2048, size=(2, 8, 128)))


def decoding(room=512):
    """One token, with a cache of 512."""
    net, prompt = llama.Llama(LARGE, ua.random.Generator(0)), RNG.integers(2048, size=32)
    net.embed_tokens.weight.assign(net.embed_tokens.weight * 0.02)
    w, caches = to_torch(net), torch.zeros(30, 2, 1, 3, room, 64)

    @torch.inference_mode()
    def generate():
        tokens, start = torch.from_numpy(prompt)[None], 0
        while True:
            scores = torch_llama(LARGE, w, tokens, start, caches)
            tokens, start = scores.argmax(-1)[None], start + tokens.shape[1]
            yield tokens.item()

    return llama.generate(net, prompt, room - len(prompt)).__next__, generate().__next__


CASES = {"resnet18": (resnet18, 1.1), "transformer": (transformer, 1.1), "decoding": (decoding, 1)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--rounds", type=int, default=7)
    options, rows = parser.parse_args(), {}
    for name in options.only:
        with ua.ImmediateContext("native"):
            steps, medians = CASES[name][0](), ([], [])
            start = time.perf_counter()
            first, compiling = steps[0](), time.perf_counter() - start
            np.testing.assert_allclose([first, steps[0]()], [steps[1](), steps[1]()], rtol=1e-3)
            for _, (step, found) in itertools.product(range(options.rounds), zip(steps, medians)):
                time.sleep(PAUSE)
                found.append(statistics.median(timed(step)))
        ours, theirs = map(statistics.median, medians)
        missed = " **missed**" * (ours / theirs > CASES[name][1])
        rows[name] = {"native, ms": f"{ours * 1e3:.3g}", "PyTorch, ms": f"{theirs * 1e3:.3g}"}
        rows[name] |= {"ratio": f"{ours / theirs:.2f}{missed}", "first call, s": f"{compiling:.1f}"}
    print_table("step", list(rows[name]), rows)


if __name__ == "__main__":
    main()
