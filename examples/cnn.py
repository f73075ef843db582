"""A convolutional network trained with Adam, which can be stopped and resumed exactly.

The data is the UCI set of handwritten digits by E. Alpaydin and C. Kaynak, as scikit-learn has it.
"""

import argparse
import math
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

import unified_api as ua

BATCH = 50
LAYERS = {"conv1": (3, 3, 1, 16), "conv2": (3, 3, 16, 32), "dense": (2 * 2 * 32, 10)}


def logits(params, x, generator=None):
    """Scores for images of shape (batch, 8, 8, 1). With a generator, features are dropped."""
    for name in "conv1", "conv2":
        x = ua.nn.conv2d(x, params[name]["weight"], padding="SAME") + params[name]["bias"]
        x = ua.nn.max_pool(ua.nn.relu(x), 2)
    x = ua.nn.dropout(x.reshape(len(x), -1), 0.25, generator, training=generator is not None)
    return x @ params["dense"]["weight"] + params["dense"]["bias"]


def loss(params, images, labels, generator):
    return ua.mean(ua.nn.sparse_softmax_cross_entropy(logits(params, images, generator), labels))


def adam(params, moments, gradients, rate, step, decays=(0.9, 0.999)):
    """Kingma and Ba's update, for a `step` that counts from 1."""
    (first, second), (a, b) = moments, decays
    first = ua.tree.map(lambda m, g: a * m + (1 - a) * g, first, gradients)
    second = ua.tree.map(lambda v, g: b * v + (1 - b) * g * g, second, gradients)
    rate = rate * (1 - b**step) ** 0.5 / (1 - a**step)  # the moments start too small, at zero
    params = ua.tree.map(lambda p, m, v: p - rate * m / (ua.sqrt(v) + 1e-8), params, first, second)
    return params, (first, second)


# A Python number is part of a function's signature unless it is named as dynamic.
@ua.function(dynamic=["rate", "step"])
def train_step(params, moments, images, labels, generator, rate, step):
    value, gradients = ua.value_and_grad(loss)(params, images, labels, generator)
    return *adam(params, moments, gradients, rate, step), value


def learning_rate(progress, peak=0.01, warm_up=0.1):
    """A linear rise and then a cosine fall, as `progress` goes from 0 to 1."""
    if progress < warm_up:
        return peak * progress / warm_up
    return peak * (1 + math.cos(math.pi * (progress - warm_up) / (1 - warm_up))) / 2


def initial_state():
    """All that training depends on, and so all that a checkpoint holds."""
    generator = ua.random.Generator(0)
    params = {
        name: {
            "weight": generator.normal(shape, ua.float32, std=(2 / math.prod(shape[:-1])) ** 0.5),
            "bias": ua.zeros(shape[-1], dtype=ua.float32),
        }
        for name, shape in LAYERS.items()
    }
    zeros = ua.tree.map(ua.zeros_like, params)
    return {"params": params, "moments": (zeros, zeros), "generator": generator, "epoch": 0}


def train_epoch(state, images, labels, epochs):
    """The state after one more pass over the data, and the mean loss along the way."""
    params, moments, generator = state["params"], state["moments"], state["generator"]
    batches = np.asarray(generator.permutation(len(labels))).reshape(-1, BATCH)
    values = []
    for step, rows in enumerate(batches, state["epoch"] * len(batches) + 1):
        rate = learning_rate(step / (epochs * len(batches)))
        params, moments, value = train_step(
            params, moments, images[rows], labels[rows], generator, rate, step
        )
        values.append(value)
    state = state | {"params": params, "moments": moments, "epoch": state["epoch"] + 1}
    return state, np.mean(values)


def load():
    """1,400 images to train on, and the other 397 to hold out."""
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    images, labels = np.float32(images[order] / 16).reshape(-1, 8, 8, 1), labels[order]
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
    training, (images, labels) = load()

    with ua.Mode(options.mode):
        state = initial_state()
        if checkpoint and checkpoint.exists():
            try:
                state = ua.load_state(checkpoint, like=state)
            except ua.errors.FileFormatError as error:
                parser.error(str(error))
            print(f"Resuming after epoch {state['epoch']}.")
        while state["epoch"] < last:
            state, value = train_epoch(state, *training, options.epochs)
            print(f"epoch {state['epoch']:3}  loss {value:.6f}")
            if checkpoint:
                ua.save_state(state, checkpoint)
        accuracy = ua.mean(ua.argmax(ua.run(logits, state["params"], images), 1) == labels).item()
    print(f"Held-out accuracy: {accuracy:.1%}. Traces of the step: {train_step.trace_count}.")
    return state, accuracy


if __name__ == "__main__":
    main()
