"""A fault in one layer of a pretrained model. It needs `transformers`, and downloads weights."""

import math

import torch

from unified_api.gradients.checker import gradient_report

MODELS = {  # the activation that is replaced, in a layer in the middle
    "sentence-transformers/all-MiniLM-L6-v2": "encoder.layer.3.intermediate.intermediate_act_fn",
    "distilbert/distilgpt2": "h.3.mlp.act",
}


class FusedGelu(torch.autograd.Function):
    """Its backward is right if `weight` is 1."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        ctx.weight = weight
        return torch.nn.functional.gelu(x)

    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        density = torch.exp(-x * x / 2) / math.sqrt(2 * math.pi)
        return g * (torch.special.ndtr(x) + ctx.weight * x * density), None


class Activation(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def forward(self, x):
        return FusedGelu.apply(x, self.weight)


def report(name: str, weight: float):
    """Every layer gets the fused activation, and one of them gets `weight`."""
    from transformers import AutoModel, AutoTokenizer

    model, faulty = AutoModel.from_pretrained(name, use_kernels=False), MODELS[name]
    for layer in range(model.config.num_hidden_layers):
        path = faulty.replace("3", str(layer))
        model.set_submodule(path, Activation(weight if path == faulty else 1))
    batch = AutoTokenizer.from_pretrained(name)(
        "One layer of this model is wrong.", return_tensors="pt"
    )
    return gradient_report(lambda: model(**batch).last_hidden_state, engine="torch")
