"""Training runs that a release records halfway, and that later versions must be able to finish.

Released pickles name the classes and functions here, so they keep their names and attributes.
"""

import numpy as np

import unified_api as ua
from unified_api import nn, optim


class Images(nn.Module):
    """A model with convolutions, batch statistics, a generator, a tensor and a frozen layer."""

    def __init__(self, rng):
        self.stem = nn.Sequential(
            nn.Conv2d(1, 4, 3, padding=1, rng=rng),
            nn.BatchNorm2d(4),
            nn.gelu,
            nn.MaxPool2d(2),
            nn.ConvTranspose2d(4, 4, 2, rng=rng),
            nn.GroupNorm(2, 4),
            nn.AvgPool2d(2, stride=1),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
        )
        self.dropout = nn.Dropout(0.2, rng=rng)
        self.offset = ua.asarray([0.5, -0.5, 1.0], dtype=ua.float32)
        self.frozen = nn.Linear(4, 4, rng=rng).freeze()
        self.head = nn.Linear(4, 3, rng=rng)

    def __call__(self, tokens):
        images = ua.reshape(ua.astype(tokens, ua.float32), (-1, 1, 4, 4))
        return self.head(self.frozen(self.dropout(self.stem(images)))) + self.offset


class Text(nn.Module):
    """A model with recurrent layers, attention, and an embedding that is tied to its head."""

    def __init__(self, rng):
        self.embedding = nn.Embedding(3, 4, padding_idx=0, rng=rng)
        self.gru = nn.GRU(4, 2, batch_first=True, bidirectional=True, rng=rng)
        self.lstm = nn.LSTM(4, 4, num_layers=2, batch_first=True, rng=rng)
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True, rng=rng)
        self.norms = [nn.LayerNorm(4), nn.RMSNorm(4)]
        self.head = nn.Linear(4, 3, bias=False, rng=rng)
        self.head.weight = self.embedding.weight

    def __call__(self, tokens):
        x = self.lstm(self.gru(self.embedding(tokens))[0])[0]
        x = self.norms[0](x + self.attention(x, x, x)[0])
        return self.head(self.norms[1](x[:, -1]))


def halving(step):
    return 0.05 if step < 4 else 0.025


def only_matrices(name, variable):
    return variable.ndim > 1


# Each run has its model's class, and a function that makes the optimizer for a model.
RUNS = {
    "sgd": (Images, lambda net: optim.SGD(net, 0.05, momentum=0.9, weight_decay=0.01)),
    "sgd by a function": (Text, lambda net: optim.SGD(net.parameters(), halving)),
    "adam": (Text, lambda net: optim.Adam(net, 0.01, amsgrad=True, max_grad_norm=0.5)),
    "adamw by a schedule": (
        Text,
        lambda net: optim.AdamW(
            net, optim.warmup(optim.cosine(0.02, 8), 2), decay_mask=only_matrices
        ),
    ),
}


def start(name, seed):
    """Return the model and the optimizer of a run, before its first step."""
    model, make_optimizer = RUNS[name]
    net = model(ua.random.Generator(seed))
    return {"net": net, "optimizer": make_optimizer(net)}


def train(run, steps=3):
    """Take some more steps, and return the loss at each."""
    tokens = np.arange(96).reshape(6, 16) ** 2 // 7 % 3
    labels = np.arange(6) % 3

    def loss(net):
        return nn.sparse_softmax_cross_entropy(net(tokens), labels, reduction="mean")

    losses = []
    for _ in range(steps):
        value, gradients = ua.value_and_grad(loss)(run["net"])
        run["optimizer"].step(gradients)
        losses.append(value.item())
    return losses
