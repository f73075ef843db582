"""Runs a script from scripts.py here and in PyTorch, and compares the models after every line.

PyTorch's run is never interrupted, so it is also the oracle for saving and resuming.

A training step has `heads`, the names of the heads whose errors are in its loss, and a `way`:

- "plain" takes the gradient of that loss, and "zero" multiplies the loss by 0 first.
- "scaled" halves the gradient, and "summed" adds the left head's gradient to it.
- "branch" lets the data choose one head.
"""

import copy
import enum
import math
import pickle
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch

import unified_api as ua

WIDTH = 3


class Verdict(enum.StrEnum):
    SAME = "same values"
    DIFFERENT = "different"


def compare(script, mode=None):
    """Return the verdict, and what differed. By default, the seed chooses the mode."""
    modes = ua.modes()
    mode = mode or modes[script.seed % len(modes)]
    theirs = Theirs()
    expected = [theirs.run(line) for line in script.lines]
    with mode, warnings.catch_warnings():
        warnings.simplefilter("ignore", ua.errors.RetracingWarning)
        difference = _difference(script, expected)
    if difference:
        return Verdict.DIFFERENT, f"in {mode}, {difference}"
    return Verdict.SAME, ""


def _difference(script, expected):
    """Run our lines, and describe the first state that differs from PyTorch's, or return ""."""
    ours = Ours()
    for number, (line, wanted) in enumerate(zip(script.lines, expected), 1):
        where = f"line {number}, `{line.ours}`"
        try:
            found = ours.run(line)
        except Exception as error:
            return f"{where}, raised {error!r}"
        if found.keys() != wanted.keys():
            return f"after {where}, the names are {[*found]}, and not {[*wanted]}"
        for name, value in found.items():
            if not np.allclose(value, wanted[name], rtol=1e-7, atol=1e-9, equal_nan=True):
                return f"after {where}, {name} is {value}, and not {wanted[name]}"
    return ""


class Process:
    """The namespace of a running script. Its names are this object's public attributes."""

    def __init__(self):
        self.names = {name: getattr(self, name) for name in dir(self) if not name.startswith("_")}

    def batch(self, seed):
        return np.random.default_rng(seed).normal(size=(5, WIDTH))

    def first_values(self, parameters, seed):
        """Pair each parameter with a seeded value, which is the same in both libraries."""
        rng = np.random.default_rng(seed)
        return [(x, rng.uniform(-1, 1, x.shape)) for x in parameters]

    def rate(self, value):
        return value


class Centre(ua.nn.Module):
    """A layer that subtracts a running mean, which it keeps in a buffer."""

    def __init__(self):
        self.mean = ua.nn.Buffer(np.zeros(WIDTH))

    def __call__(self, x):
        if self.training:
            self.mean.assign(ua.stop_gradient(0.5 * self.mean + 0.5 * x.mean(0)))
        return x - self.mean


class Net(ua.nn.Module):
    """A shared body, and two heads that read its output."""

    def __init__(self, body, left, right):
        self.body, self.left, self.right = body, left, right


def _loss(net, heads, way, x):
    hidden = net.body(x)
    error = lambda head: ua.mean((getattr(net, head)(hidden) - x) ** 2)
    if way == "branch":
        return ua.cond(x[0, 0] > 0, lambda: error("left"), lambda: error("right"))
    return sum(map(error, heads)) * (0 if way == "zero" else 1)


def _add_gradients(a, b):
    """Add two gradients, either of which may be None."""
    if a is None:
        return b
    return a if b is None else a + b


def _gradient(net, engine, heads, way, x):
    """Return the gradient of one step. `engine` is "grad" or "tape"."""
    if way == "summed":
        both = [_gradient(net, engine, each, "plain", x) for each in (("left",), heads)]
        return ua.tree.map(_add_gradients, *both, is_leaf=lambda g: g is None)
    if engine == "grad":
        gradients = ua.grad(_loss)(net, heads, way, x)
    else:
        with ua.GradientTape() as tape:
            value = _loss(net, heads, way, x)
        gradients = tape.gradient(value, net)
    return ua.tree.map(lambda g: ua.multiply(g, 0.5), gradients) if way == "scaled" else gradients


def _whole_step(net, optimizer, *arguments):
    optimizer.step(_gradient(net, *arguments))


def _compiled_step(net, optimizer, style):
    """Return a training step that is compiled in one of the `STYLES` of scripts.py."""
    if style == "closure":
        return ua.function(lambda *arguments: _whole_step(net, optimizer, *arguments))
    if style == "arguments":
        compiled = ua.function(_whole_step)
        return lambda *arguments: compiled(net, optimizer, *arguments)
    gradient = _gradient if style == "update" else ua.function(_gradient)
    update = optimizer.step if style == "gradient" else ua.function(optimizer.step)
    return lambda *arguments: update(gradient(net, *arguments))


class Ours(Process):
    """Runs a script with this library."""

    Net = Net
    Sequential = ua.nn.Sequential
    cosine = staticmethod(ua.optim.cosine)
    warmup = staticmethod(ua.optim.warmup)

    def __init__(self, is_resuming=False):
        # A resuming process starts from other weights and rates, which its checkpoint must replace.
        self._offset = 1 if is_resuming else 0
        self._built = []  # the lines that a resuming process runs again
        self._steps = {}  # the compiled step, keyed by the current optimizer
        super().__init__()

    def run(self, line):
        """Run a line, and return the network's weights and buffers by name."""
        exec(line.ours, self.names)
        if line.builds:
            self._built.append(line)
        net = self.names["net"]
        return dict(zip(ua.tree.paths(net), map(np.asarray, ua.tree.leaves(net))))

    def rate(self, value):
        return value + self._offset

    def layer(self, kind, seed):
        if kind in ("Tanh", "Centre"):
            return ua.tanh if kind == "Tanh" else Centre()
        options = {"out_features": WIDTH, "rng": ua.random.Generator(0)} if kind == "Linear" else {}
        layer = getattr(ua.nn, kind)(WIDTH, dtype=ua.float64, **options)
        for x, value in self.first_values(layer.parameters().values(), seed + self._offset):
            x.assign(value)
        return layer

    def module(self, module):
        """Return a module's parameters in the form that an optimizer takes."""
        return module

    def weights(self, net):
        """Return the parameters, whether frozen or not."""
        return [x for x in net.variables().values() if not isinstance(x, ua.nn.Buffer)]

    def make(self, kind, params, **options):
        """Return a new optimizer."""
        return getattr(ua.optim, kind)(params, **options)

    def step(self, heads, way, x):
        net, optimizer, style = (self.names[name] for name in ("net", "optimizer", "style"))
        if optimizer not in self._steps:
            self._steps = {optimizer: _compiled_step(net, optimizer, style)}
        self._steps[optimizer](self.names["engine"], heads, way, ua.asarray(x))

    def refused(self, step):
        """Check that a step raises because the optimizer does not know a new layer."""
        try:
            step()
        except ua.errors.ArgumentError as error:
            if "since the optimizer was made" in str(error):
                return
            raise
        raise AssertionError("the new layer is not trained, and nothing says so")

    def resume(self, way):
        """Replace the network and the optimizer by copies, which are made in this way."""
        run = {name: self.names[name] for name in ("net", "optimizer")}
        if way == "checkpoint":
            process = Ours(is_resuming=True)
            for line in self._built:
                process.run(line)
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "run.safetensors")
                ua.save_state(run, path)
                run = {name: process.names[name] for name in run}
                ua.load_state(path, like=run)
        elif way == "deepcopy":
            run = copy.deepcopy(run)
        else:
            run = pickle.loads(pickle.dumps(run))
        self.names |= run


class TorchCentre(torch.nn.Module):
    """`Centre` in PyTorch."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(WIDTH, dtype=torch.float64))

    def forward(self, x):
        if self.training:
            self.mean = 0.5 * self.mean + 0.5 * x.mean(0).detach()
        return x - self.mean


class TorchNet(torch.nn.Module):
    """`Net` in PyTorch."""

    def __init__(self, body, left, right):
        super().__init__()
        self.body, self.left, self.right = body, left, right


class Theirs(Process):
    """Runs a script with PyTorch. Each method does what its namesake in `Ours` does.

    A group's "lr" may be a schedule here too, which `step` evaluates with Python's numbers.
    """

    Net = TorchNet
    Sequential = torch.nn.Sequential

    def run(self, line):
        exec(line.theirs, self.names)
        return {name: x.numpy().copy() for name, x in self.names["net"].state_dict().items()}

    def cosine(self, lr, steps, final=0.0):
        share = lambda step: (1 + math.cos(math.pi * min(step / steps, 1))) / 2
        return lambda step: final + (lr - final) * share(step)

    def warmup(self, lr, steps):
        rate = lambda step: lr(max(step - steps, 0)) if callable(lr) else lr
        return lambda step: min((step + 1) / steps, 1) * rate(step)

    def layer(self, kind, seed):
        if kind in ("Tanh", "Centre"):
            return torch.nn.Tanh() if kind == "Tanh" else TorchCentre()
        sizes = (WIDTH, WIDTH) if kind == "Linear" else (WIDTH,)
        layer = getattr(torch.nn, kind)(*sizes, dtype=torch.float64)
        for x, value in self.first_values(layer.parameters(), seed):
            x.data = torch.from_numpy(value)
        return layer

    def module(self, module):
        return list(module.parameters())

    weights = module

    def trainable(self, net):
        return [x for x in net.parameters() if x.requires_grad]

    def make(self, kind, params, lr, max_grad_norm=None, **options):
        self._count = 0
        self._max_grad_norm = max_grad_norm
        # PyTorch refuses a schedule as `lr`, so infinity marks the groups that take the default.
        optimizer = getattr(torch.optim, kind)(params, lr=math.inf, **options)
        optimizer.defaults["lr"] = lr
        for group in optimizer.param_groups:
            if group["lr"] == math.inf:
                group["lr"] = lr
        return optimizer

    def step(self, heads, way, x):
        net = self.names["net"]
        optimizer = self.names["optimizer"]
        x = torch.from_numpy(x)
        if way == "branch":
            heads = ("left",) if x[0, 0] > 0 else ("right",)
        net.zero_grad()
        optimizer.zero_grad()  # for a layer that has been replaced
        for each in [("left",), heads] if way == "summed" else [heads]:
            hidden = net.body(x)
            loss = sum(((getattr(net, head)(hidden) - x) ** 2).mean() for head in each)
            (loss * {"zero": 0.0, "scaled": 0.5}.get(way, 1.0)).backward()

        groups = optimizer.param_groups
        if self._max_grad_norm is not None:
            trained = [x for group in groups for x in group["params"]]
            torch.nn.utils.clip_grad_norm_(trained, self._max_grad_norm)
        rates = [group["lr"] for group in groups]
        for group, lr in zip(groups, rates):
            group["lr"] = lr(self._count) if callable(lr) else lr
        optimizer.step()
        for group, lr in zip(groups, rates):
            group["lr"] = lr
        self._count += 1
