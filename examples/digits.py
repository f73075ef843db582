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


def logits(params, images, activation=swish):
    hidden = activation(ua.nn.bias_add(images @ params["w1"], params["b1"]))
    return ua.nn.bias_add(hidden @ params["w2"], params["b2"])


def loss(params, images, labels, activation=swish):
    return ua.mean(ua.nn.sparse_softmax_cross_entropy(logits(params, images, activation), labels))


def step(params, velocity, images, labels):
    gradients = ua.grad(loss)(params, images, labels)
    velocity = ua.tree.map(lambda v, g: 0.9 * v + g, velocity, gradients)
    return ua.tree.map(lambda p, v: p - 0.05 * v, params, velocity), velocity


def initial_params(hidden=64):
    rng = np.random.default_rng(0)
    params = {
        "w1": rng.normal(0, 64**-0.5, (64, hidden)),
        "b1": np.zeros(hidden),
        "w2": rng.normal(0, hidden**-0.5, (hidden, 10)),
        "b2": np.zeros(10),
    }
    return ua.tree.map(np.float32, params)


def load():
    """1,400 images to train on, and the other 397 to hold out."""
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    images, labels = np.float32(images[order] / 8 - 0.6), labels[order]
    return (images[:1400], labels[:1400]), (images[1400:], labels[1400:])


def train(mode, images, labels, steps, batch=100):
    """The trained parameters, and the median seconds per step."""
    run = ua.function(step)  # which an eager mode runs as plain Python
    with mode:
        params = ua.tree.map(ua.asarray, initial_params())
        velocity, times = ua.tree.map(ua.zeros_like, params), []
        for i in trange(steps, desc=f"{mode:12}", leave=False):
            rows = slice(first := i * batch % len(labels), first + batch)
            start = time.perf_counter()
            params, velocity = run(params, velocity, images[rows], labels[rows])
            np.asarray(params["w1"])  # waits for JAX
            times.append(time.perf_counter() - start)
    return params, np.median(times)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    steps = parser.parse_args(arguments).steps
    if steps < 1:
        parser.error("--steps must be at least 1")
    training, (images, labels) = load()

    sample = initial_params(), training[0][:16], training[1][:16]
    print("The model's gradients:\n")
    print(ua.check_gradients(loss, *sample, argnums=0))
    print("\nThe same with a mistake in the custom op's backward:\n")
    print(ua.gradient_report(loss, *sample, argnums=0, kwargs={"activation": wrong_swish}))

    print(f"\n{'mode':14}{'training loss':>14}{'held-out accuracy':>19}{'ms per step':>13}")
    trained, accuracies = [], []
    for mode in ua.modes():
        params, seconds = train(mode, *training, steps)
        accuracy = ua.mean(ua.argmax(logits(params, images), 1) == labels).item()
        print(f"{mode:14}{loss(params, *training):14.6f}{accuracy:19.1%}{seconds * 1e3:13.2f}")
        trained.append(params)
        accuracies.append(accuracy)
    for params in trained[1:]:
        ua.testing.assert_close(params, trained[0], atol=1e-4)
    print("\nThe modes agree: every trained weight is the same to 1e-4.")
    return accuracies


if __name__ == "__main__":
    main()
