"""Find the mistake in one backward function of a PyTorch model, which would train despite it."""

import torch
from torch import nn


class FusedGain(torch.autograd.Function):
    """Multiplies each column of `x` by its own gain, with a backward that is written by hand."""

    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain)
        return x * gain

    @staticmethod
    def backward(ctx, g):
        x, gain = ctx.saved_tensors
        return g * gain, (g * x).mean(0)  # the mistake: this should be a sum


class Gain(nn.Module):
    """A layer that learns the gains of `FusedGain`."""

    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return FusedGain.apply(x, self.gain)


torch.manual_seed(0)
model = nn.Sequential()
model.hidden = nn.Linear(4, 6)
model.scale = Gain(6)
model.activation = nn.Tanh()
model.head = nn.Linear(6, 2)
batch = torch.randn(8, 4)

if __name__ == "__main__":
    import unified_api as ua

    print(ua.gradient_report(model, batch, engine="torch"))
