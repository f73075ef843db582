"""A PyTorch model with a mistake in one backward. It trains anyway, and the checker finds it."""

import torch
from torch import nn


class FusedGain(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain)
        return x * gain

    @staticmethod
    def backward(ctx, g):
        x, gain = ctx.saved_tensors
        return g * gain, (g * x).mean(0)  # the mistake: this should be a sum


class Gain(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return FusedGain.apply(x, self.gain)


torch.manual_seed(0)
model = nn.Sequential()
model.hidden, model.scale = nn.Linear(4, 6), Gain(6)
model.activation, model.head = nn.Tanh(), nn.Linear(6, 2)
batch = torch.randn(8, 4)

if __name__ == "__main__":
    import unified_api as ua

    print(ua.gradient_report(model, batch, engine="torch"))
