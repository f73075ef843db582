"""Train a convolutional network with Adam, and stop and resume the training exactly.

A checkpoint holds the network, the optimizer and the random generator, so a resumed run sees the
same batches and the same dropout as a run that never stopped.

The data is the UCI set of handwritten digits by E. Alpaydin and C. Kaynak, as scikit-learn has it.
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

import unified_api as ua
from unified_api import nn

TRAINING_IMAGES = 1400  # the other 397 are held out
BATCH_SIZE = 50
STEPS_PER_EPOCH = TRAINING_IMAGES // BATCH_SIZE


def network(rng):
    """Return a network that gives ten scores for each image of shape (1, 8, 8) in a batch."""
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding="same", rng=rng),
        nn.relu,
        nn.MaxPool2d(2),
        nn.Conv2d(16, 32, 3, padding="same", rng=rng),
        nn.relu,
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.25, rng=rng),
        nn.Linear(32 * 2 * 2, 10, rng=rng),
    )


def loss(net, images, labels):
    return nn.sparse_softmax_cross_entropy(net(images), labels, reduction="mean")


@ua.function
def train_step(net, optimizer, images, labels):
    """Update the network on one batch, and return the loss before the update."""
    value, gradients = ua.value_and_grad(loss)(net, images, labels)
    optimizer.step(gradients)
    return value


def initial_state(epochs):
    """Return the network, the optimizer and the generator, which are all that training changes."""
    rng = ua.random.Generator(0)
    net = network(rng)
    steps = epochs * STEPS_PER_EPOCH
    warmup_steps = steps // 10
    schedule = ua.optim.warmup(ua.optim.cosine(0.02, steps - warmup_steps), warmup_steps)
    return net, ua.optim.Adam(net, schedule), rng


def load():
    """Return `(images, labels)` to train on, and `(images, labels)` to hold out."""
    pixels, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    images = np.float32(pixels / 16).reshape(-1, 1, 8, 8)  # a pixel is from 0 to 16
    training, held_out = np.split(order, [TRAINING_IMAGES])
    return (images[training], labels[training]), (images[held_out], labels[held_out])


def main(arguments=None):
    """Train, and return the final state and the accuracy on the held-out images."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", choices=ua.modes(), default="numpy-traced")
    parser.add_argument("--epochs", type=int, default=10, help="how many epochs the whole run has")
    parser.add_argument(
        "--checkpoint", type=Path, help="a file to write after each epoch, and to resume from"
    )
    parser.add_argument("--stop-after", type=int, metavar="EPOCH", help="stop early, to resume")
    options = parser.parse_args(arguments)
    checkpoint = options.checkpoint
    last_epoch = options.epochs if options.stop_after is None else options.stop_after
    if not 1 <= last_epoch <= options.epochs:
        parser.error("--epochs must be at least 1, and --stop-after from 1 to --epochs")
    if checkpoint and (checkpoint.is_dir() or not checkpoint.parent.is_dir()):
        parser.error(f"--checkpoint must name a file in a folder that exists, got {checkpoint}")
    (images, labels), (held_out_images, held_out_labels) = load()

    with ua.Mode(options.mode):
        state = initial_state(options.epochs)
        net, optimizer, rng = state
        if checkpoint and checkpoint.exists():
            try:
                ua.load_state(checkpoint, like=state)
            except ua.errors.FileFormatError as error:
                parser.error(str(error))
            print(f"Resuming after epoch {optimizer.steps.item() // STEPS_PER_EPOCH}.")
        epochs_done = optimizer.steps.item() // STEPS_PER_EPOCH
        for epoch in range(epochs_done, last_epoch):
            batches = np.asarray(rng.permutation(len(labels))).reshape(-1, BATCH_SIZE)
            losses = [train_step(net, optimizer, images[rows], labels[rows]) for rows in batches]
            print(f"epoch {epoch + 1:3}  loss {np.mean(losses):.6f}")
            if checkpoint:
                ua.save_state(state, checkpoint)
        net.eval()  # turns dropout off
        scores = ua.run(net, held_out_images)
        accuracy = ua.mean(ua.argmax(scores, axis=1) == held_out_labels).item()
    print(f"Held-out accuracy: {accuracy:.1%}. Traces of the step: {train_step.trace_count}.")
    return state, accuracy


if __name__ == "__main__":
    main()
