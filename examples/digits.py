"""Check the gradients of a classifier that has a custom op, and then train it in every mode.

The custom op is the swish activation, written in NumPy and SciPy with its own backward function.

The data is the UCI set of handwritten digits by E. Alpaydin and C. Kaynak, as scikit-learn has it.
"""

import argparse
import time

import numpy as np
from scipy.special import expit
from sklearn.datasets import load_digits
from tqdm import trange

import unified_api as ua
from unified_api import nn

TRAINING_IMAGES = 1400  # the other 397 are held out


def swish_kernel(x):
    return x * expit(x)


def swish_vjp(g, x):
    """Return the gradient of each input, given the gradient `g` of the output."""
    gate = expit(x)
    return (g * gate * (1 + x * (1 - gate)),)


def forgetful_vjp(g, x):
    """Return a gradient that is wrong on purpose: it lacks the product rule's second term."""
    return (g * expit(x),)


swish = ua.custom_op(swish_kernel, vjp=swish_vjp, name="swish")
wrong_swish = ua.custom_op(swish_kernel, vjp=forgetful_vjp, name="wrong_swish")


def network(activation=swish):
    """Return a classifier with one hidden layer. It starts from the same weights every time."""
    rng = ua.random.Generator(0)
    return nn.Sequential(nn.Linear(64, 64, rng=rng), activation, nn.Linear(64, 10, rng=rng))


def loss(net, images, labels):
    return nn.sparse_softmax_cross_entropy(net(images), labels, reduction="mean")


def load():
    """Return `(images, labels)` to train on, and `(images, labels)` to hold out."""
    pixels, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    images = np.float32(pixels / 8 - 0.6)  # centred near 0
    training, held_out = np.split(order, [TRAINING_IMAGES])
    return (images[training], labels[training]), (images[held_out], labels[held_out])


def train(mode, images, labels, steps, batch_size=100):
    """Train a new network in a mode. Return the network and the median seconds per step."""
    with mode:
        net = network()
        optimizer = ua.optim.SGD(net, lr=0.05, momentum=0.9)

        # A traced mode compiles this function, and an eager mode runs it as plain Python.
        @ua.function
        def step(x, y):
            optimizer.step(ua.grad(loss)(net, x, y))

        times = []
        for index in trange(steps, desc=f"{mode:13}", leave=False, disable=None):
            first = index * batch_size % len(labels)
            rows = slice(first, first + batch_size)
            start = time.perf_counter()
            step(images[rows], labels[rows])
            np.asarray(net[0].bias)  # JAX runs asynchronously, so wait for the update
            times.append(time.perf_counter() - start)
    return net, np.median(times)


def main(arguments=None):
    """Run the checks and the training, and return each mode's held-out accuracy."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    steps = parser.parse_args(arguments).steps
    if steps < 1:
        parser.error("--steps must be at least 1")
    (images, labels), (held_out_images, held_out_labels) = load()

    sample = (images[:16], labels[:16])
    print("The model's gradients:\n")
    print(ua.check_gradients(loss, network(), *sample, argnums=0))
    print("\nThe same with a mistake in the custom op's backward:\n")
    print(ua.gradient_report(loss, network(wrong_swish), *sample, argnums=0))

    print(f"\n{'mode':14}{'training loss':>14}{'held-out accuracy':>19}{'ms per step':>13}")
    trained = []
    accuracies = []
    for mode in ua.modes():
        net, seconds = train(mode, images, labels, steps)
        accuracy = ua.mean(ua.argmax(net(held_out_images), axis=1) == held_out_labels).item()
        print(f"{mode:14}{loss(net, images, labels):14.6f}{accuracy:19.1%}{seconds * 1e3:13.2f}")
        trained.append(ua.tree.map(np.asarray, net.parameters()))
        accuracies.append(accuracy)
    for params in trained[1:]:
        ua.testing.assert_close(params, trained[0], atol=1e-4)
    print("\nThe modes agree: every trained weight is the same to 1e-4.")
    return accuracies


if __name__ == "__main__":
    main()
