"""A convolutional network trained with Adam, which can be stopped and resumed exactly.

The data is the UCI set of handwritten digits by E. Alpaydin and C. Kaynak, as scikit-learn has it.
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

import unified_api as ua
from unified_api import nn

BATCH, BATCHES = 50, 28  # in an epoch


def network(rng):
    """Scores for images of shape (batch, 1, 8, 8)."""
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding="same", rng=rng), nn.relu, nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding="same", rng=rng), nn.relu, nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.25, rng=rng), nn.Linear(32 * 2 * 2, 10, rng=rng)),
    )


def loss(net, images, labels):
    return nn.sparse_softmax_cross_entropy(net(images), labels, reduction="mean")


@ua.function
def train_step(net, optimizer, images, labels):
    value, gradients = ua.value_and_grad(loss)(net, images, labels)
    optimizer.step(gradients)
    return value


def initial_state(epochs):
    """All that training depends on, and so all that a checkpoint holds."""
    net = network(rng := ua.random.Generator(0))
    rise = epochs * BATCHES // 10
    schedule = ua.optim.warmup(ua.optim.cosine(0.02, epochs * BATCHES - rise), rise)
    return net, ua.optim.Adam(net, schedule), rng


def load():
    """1,400 images to train on, and the other 397 to hold out."""
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    images, labels = np.float32(images[order] / 16).reshape(-1, 1, 8, 8), labels[order]
    return (images[:1400], labels[:1400]), (images[1400:], labels[1400:])


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", choices=ua.modes(), default="numpy-traced")
    parser.add_argument("--epochs", type=int, default=10, help="the length of the schedule")
    parser.add_argument(
        "--checkpoint", type=Path, help="a file to write after each epoch, and to resume from"
    )
    parser.add_argument("--stop-after", type=int, metavar="EPOCH", help="stop early, to resume")
    options = parser.parse_args(arguments)
    checkpoint = options.checkpoint
    last = options.epochs if options.stop_after is None else options.stop_after
    if not 1 <= last <= options.epochs:
        parser.error("--epochs must be at least 1, and --stop-after from 1 to --epochs")
    if checkpoint and (checkpoint.is_dir() or not checkpoint.parent.is_dir()):
        parser.error(f"--checkpoint must name a file in a folder that exists, got {checkpoint}")
    (images, labels), held_out = load()

    with ua.Mode(options.mode):
        net, optimizer, rng = state = initial_state(options.epochs)
        if checkpoint and checkpoint.exists():
            try:
                ua.load_state(checkpoint, like=state)
            except ua.errors.FileFormatError as error:
                parser.error(str(error))
            print(f"Resuming after epoch {optimizer.steps.item() // BATCHES}.")
        for epoch in range(optimizer.steps.item() // BATCHES, last):
            batches = np.asarray(rng.permutation(len(labels))).reshape(BATCHES, BATCH)
            values = [train_step(net, optimizer, images[rows], labels[rows]) for rows in batches]
            print(f"epoch {epoch + 1:3}  loss {np.mean(values):.6f}")
            if checkpoint:
                ua.save_state(state, checkpoint)
        accuracy = ua.mean(ua.argmax(ua.run(net.eval(), held_out[0]), 1) == held_out[1]).item()
    print(f"Held-out accuracy: {accuracy:.1%}. Traces of the step: {train_step.trace_count}.")
    return state, accuracy


if __name__ == "__main__":
    main()
