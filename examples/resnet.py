"""Classify a photograph with a pretrained ResNet-18, or fine-tune the network on digits.

The weights are by Wightman, Touvron and Jégou, from the timm library. The photograph and the UCI
digits of E. Alpaydin and C. Kaynak are those that come with scikit-learn.
"""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from sklearn.datasets import load_digits, load_sample_image

import unified_api as ua
from unified_api import nn

# The statistics of ImageNet's red, green and blue channels.
MEAN = np.float32([0.485, 0.456, 0.406])
STD = np.float32([0.229, 0.224, 0.225])
TRAINING_IMAGES = 1400  # of the digits; the other 397 are held out


class Block(nn.Module):
    """Two convolutions, whose result is added to the block's input."""

    def __init__(self, inputs, outputs, stride, rng):
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False, rng=rng)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False, rng=rng)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()  # the identity
        if stride > 1:
            shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False, rng=rng)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(outputs))

    def __call__(self, x):
        y = nn.relu(self.bn1(self.conv1(x)))
        return nn.relu(self.bn2(self.conv2(y)) + self.downsample(x))


class ResNet18(nn.Module):
    """The network. Its attributes have the names of the published weights."""

    def __init__(self, rng, width=64):
        def stage(inputs, outputs):
            stride = outputs // inputs  # a stage that doubles the channels halves the image
            first = Block(inputs, outputs, stride, rng)
            return nn.Sequential(first, Block(outputs, outputs, 1, rng))

        self.conv1 = nn.Conv2d(3, width, 7, stride=2, padding=3, bias=False, rng=rng)
        self.bn1 = nn.BatchNorm2d(width)
        self.pool = nn.MaxPool2d(3, stride=2, padding=1)
        self.layer1 = stage(width, width)
        self.layer2 = stage(width, 2 * width)
        self.layer3 = stage(2 * width, 4 * width)
        self.layer4 = stage(4 * width, 8 * width)
        self.fc = nn.Linear(8 * width, 1000, rng=rng)

    def __call__(self, x):
        x = self.pool(nn.relu(self.bn1(self.conv1(x))))
        for stage in (self.layer1, self.layer2, self.layer3, self.layer4):
            x = stage(x)
        return self.fc(x.mean(axis=(2, 3)))


def pretrained(rng):
    """Return the network with its published weights, which are downloaded the first time."""
    path = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    return ua.load_state(path, like=ResNet18(rng)).eval()


def normalized(images):
    """Turn channels-last images with pixels from 0 to 1 into the network's input."""
    return np.moveaxis((np.float32(images) - MEAN) / STD, -1, 1)


def photograph():
    """Return a batch of one image: the middle 224 by 224 pixels of a photograph of a flower."""
    return normalized(load_sample_image("flower.jpg")[None, 101:325, 208:432] / 255)


def fine_tune(net, rng, steps, batch_size=32):
    """Train a new last layer and the last two stages on digits. Return the held-out accuracy."""
    pixels, labels = load_digits(return_X_y=True)
    enlarged = np.kron(pixels.reshape(-1, 8, 8) / 16, np.ones((8, 8)))  # to 64 by 64
    images = normalized(enlarged[..., None])
    training, held_out = np.split(np.asarray(rng.permutation(len(labels))), [TRAINING_IMAGES])

    net.freeze()
    net.fc = nn.Linear(net.fc.in_features, 10, rng=rng)
    net.layer3.unfreeze()
    net.layer4.unfreeze()
    schedule = ua.optim.warmup(ua.optim.cosine(2e-3, steps), steps // 10)
    # Weight decay leaves out the biases and the scales of the batch norms.
    optimizer = ua.optim.AdamW(net, schedule, decay_mask=lambda name, p: p.ndim > 1)

    def loss(net, x, y):
        return nn.sparse_softmax_cross_entropy(net(x), y, reduction="mean")

    @ua.function
    def step(x, y):
        value, gradients = ua.value_and_grad(loss)(net, x, y)
        optimizer.step(gradients)
        return value

    net.train()
    for index in range(1, steps + 1):
        rows = training[np.asarray(rng.integers(0, TRAINING_IMAGES, batch_size))]
        value = step(images[rows], labels[rows])
        if index % 10 == 0:
            print(f"step {index:4}  loss {value.item():.4f}")
    scores = ua.function(net.eval())(images[held_out])
    return ua.mean(ua.argmax(scores, axis=1) == labels[held_out]).item()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["classify", "fine-tune"])
    parser.add_argument("--mode", choices=ua.modes(), default="native-traced")
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    with ua.Mode(options.mode):
        rng = ua.random.Generator(0)
        net = pretrained(rng)
        if options.command == "fine-tune":
            print(f"Held-out accuracy: {fine_tune(net, rng, options.steps):.1%}")
            return
        scores = ua.function(net)(photograph())[0]
        probabilities, classes = ua.top_k(nn.softmax(scores), 3)
    for probability, index in zip(probabilities.tolist(), classes.tolist()):
        print(f"ImageNet class {index:3}  {probability:.1%}")


if __name__ == "__main__":
    main()
