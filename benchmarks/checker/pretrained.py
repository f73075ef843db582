"""Checks a pretrained model in which one layer has a wrong backward.

This needs the `transformers` package, and downloads the weights.
"""

import math

import torch

from unified_api.gradients.checker import gradient_report

# For each model, the path of the activation that gets the mistake. It is in layer 3, the middle.
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": "encoder.layer.3.intermediate.intermediate_act_fn",
    "distilbert/distilgpt2": "h.3.mlp.act",
}


class FusedGelu(torch.autograd.Function):
    """GELU, with one term of its backward multiplied by `factor`. Only a factor of 1 is right."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x)
        ctx.factor = factor
        return torch.nn.functional.gelu(x)

    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        density = torch.exp(-x * x / 2) / math.sqrt(2 * math.pi)
        return g * (torch.special.ndtr(x) + ctx.factor * x * density), None


class Activation(torch.nn.Module):
    """`FusedGelu` as a module."""

    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return FusedGelu.apply(x, self.factor)


def report(name: str, factor: float):
    """Check a model with `FusedGelu` in every layer, and with `factor` in one of the layers."""
    from transformers import AutoModel, AutoTokenizer

    model = AutoModel.from_pretrained(name, use_kernels=False)
    faulty = MODELS[name]
    for layer in range(model.config.num_hidden_layers):
        path = faulty.replace("3", str(layer))
        model.set_submodule(path, Activation(factor if path == faulty else 1))
    tokenizer = AutoTokenizer.from_pretrained(name)
    batch = tokenizer("One layer of this model is wrong.", return_tensors="pt")
    return gradient_report(lambda: model(**batch).last_hidden_state, engine="torch")
