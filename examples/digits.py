"""One classifier with one custom op: check its gradients, then train it in every mode.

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


def swish_kernel(x):
    return x * expit(x)


def swish_vjp(g, x):
    gate = expit(x)
    return (g * gate * (1 + x * (1 - gate)),)


def forgetful_vjp(g, x):
    """Wrong on purpose: the product rule has a second term."""
    return (g * expit(x),)


swish = ua.custom_op(swish_kernel, vjp=swish_vjp, name="swish")
wrong_swish = ua.custom_op(swish_kernel, vjp=forgetful_vjp, name="wrong_swish")


def network(activation=swish):
    rng = ua.random.Generator(0)
    return nn.Sequential(nn.Linear(64, 64, rng=rng), activation, nn.Linear(64, 10, rng=rng))


def loss(net, images, labels):
    return nn.sparse_softmax_cross_entropy(net(images), labels, reduction="mean")


def load():
    """1,400 images to train on, and the other 397 to hold out."""
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    images, labels = np.float32(images[order] / 8 - 0.6), labels[order]
    return (images[:1400], labels[:1400]), (images[1400:], labels[1400:])


def train(mode, images, labels, steps, batch=100):
    """The trained network, and the median seconds per step."""
    with mode:
        optimizer, times = ua.optim.SGD(net := network(), lr=0.05, momentum=0.9), []
        # An eager mode runs this as plain Python.
        step = ua.function(lambda x, y: optimizer.step(ua.grad(loss)(net, x, y)))
        for i in trange(steps, desc=f"{mode:13}", leave=False, disable=None):
            rows = slice(first := i * batch % len(labels), first + batch)
            start = time.perf_counter()
            step(images[rows], labels[rows])
            np.asarray(net[0].bias)  # waits for JAX
            times.append(time.perf_counter() - start)
    return net, np.median(times)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    steps = parser.parse_args(arguments).steps
    if steps < 1:
        parser.error("--steps must be at least 1")
    training, (images, labels) = load()

    sample = training[0][:16], training[1][:16]
    print("The model's gradients:\n")
    print(ua.check_gradients(loss, network(), *sample, argnums=0))
    print("\nThe same with a mistake in the custom op's backward:\n")
    print(ua.gradient_report(loss, network(wrong_swish), *sample, argnums=0))

    print(f"\n{'mode':14}{'training loss':>14}{'held-out accuracy':>19}{'ms per step':>13}")
    trained, accuracies = [], []
    for mode in ua.modes():
        net, seconds = train(mode, *training, steps)
        accuracy = ua.mean(ua.argmax(net(images), 1) == labels).item()
        print(f"{mode:14}{loss(net, *training):14.6f}{accuracy:19.1%}{seconds * 1e3:13.2f}")
        trained.append(ua.tree.map(np.asarray, net.parameters()))
        accuracies.append(accuracy)
    for params in trained[1:]:
        ua.testing.assert_close(params, trained[0], atol=1e-4)
    print("\nThe modes agree: every trained weight is the same to 1e-4.")
    return accuracies


if __name__ == "__main__":
    main()
