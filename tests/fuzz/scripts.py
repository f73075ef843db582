"""Writes random training scripts. Each line is written twice: for this library, and for PyTorch.

A script builds a network with a body and two heads, `left` and `right`, and an optimizer. It then
takes steps, and between them changes the network or the optimizer, or saves and resumes them.
`beside_torch.py` defines the names that the lines use, and runs the scripts.
"""

import dataclasses
import random
from typing import NamedTuple

LAYERS = ("Linear", "Linear", "BatchNorm1d", "LayerNorm", "Tanh", "Centre")
HEADS = ("left", "right")
SCHEDULES = (
    "cosine(0.1, 6, 0.01)",
    "warmup(0.1, 3)",
    "warmup(cosine(0.1, 4), 2)",
    "warmup(lambda step: 0.1 / 3 ** (20 * step), 2)",
    "lambda step: 0.1 / (1 + step)",
    "lambda step: 0.1 * 0.5 ** (step // 2)",
    "lambda step: 0.01 + 0.1 / 2 ** (32 * step)",
    "lambda step: 0.1 * 2 ** -(step // 2)",
    "lambda step: 0.1 * 0.3 ** ((step >= 1) + (step >= 3))",
    "lambda step: {1: 0.2, 4: 0.0}.get(step, 0.1) / (1 + step)",
    "lambda step: 0.1 if step < 3 else 0.02",
)
# The values to try for each optimizer's options. Adam's `eps` is large, since otherwise it would
# take a full step along a gradient that is only rounding error.
OPTIONS = {
    "SGD": {"momentum": (0.5, 0.9), "dampening": (0.0, 0.3), "weight_decay": (0.0, 0.2)},
    "Adam": {"betas": ((0.5, 0.6), (0.0, 0.9)), "eps": (1e-2,), "weight_decay": (0.0, 0.2)},
    "AdamW": {"betas": ((0.5, 0.6),), "eps": (1e-2,), "weight_decay": (0.0, 0.5)},
}
# What is compiled: the whole step, with the model in its "closure" or among its "arguments"; only
# the "gradient"; only the "update"; or "both" of those, as two functions.
STYLES = ("closure", "arguments", "gradient", "update", "both")


class Line(NamedTuple):
    """One statement, as it is written for us and for PyTorch."""

    ours: str
    theirs: str
    builds: bool = True  # whether a process that resumes from a checkpoint runs it again


@dataclasses.dataclass
class Script:
    seed: int
    lines: list[Line]

    def __str__(self):
        return "\n".join(line.ours for line in self.lines)


def generate(seed):
    return Script(seed, _Writer(random.Random(seed)).write())


class _Writer:
    """Writes one script, and keeps track of the network and optimizer that its lines have built."""

    def __init__(self, rng):
        self.rng = rng
        self.lines = []
        self.body = ["Linear", *rng.choices(LAYERS, k=rng.randint(1, 2))]  # the kinds of its layers
        self.style = rng.choice(STYLES)
        self.is_tied = False  # whether two layers share a weight
        self.kind = None  # the name of the optimizer's class
        self.given = None  # the form in which the optimizer was given its parameters
        self.groups = 1  # how many parameter groups the optimizer has

    def emit(self, ours, theirs=None, builds=True):
        """Add a line. PyTorch's version is the same as ours unless it is given."""
        self.lines.append(Line(ours, ours if theirs is None else theirs, builds))

    def layer(self, kind="Linear"):
        """Return an expression for a new layer."""
        return f"layer({kind!r}, {self.rng.randrange(1000)})"

    def write(self):
        """Return the lines of the whole script."""
        rng = self.rng
        body = ", ".join(map(self.layer, self.body))
        self.emit(f"net = Net(Sequential({body}), {self.layer()}, {self.layer()})")
        if rng.random() < 0.3:
            self.is_tied = True
            self.emit(f"net.right.weight = net.{rng.choice(['left', 'body[0]'])}.weight")
        if rng.random() < 0.2:
            self.freeze()
        self.emit(f"style, engine = {self.style!r}, {rng.choice(['grad', 'grad', 'tape'])!r}")
        self.make_optimizer()
        changes = [self.freeze, self.switch_training, self.set_rate, self.set_option, self.replace]
        for _ in range(rng.randint(3, 7)):
            self.step()
            if rng.random() < 0.6:
                rng.choice([*changes, self.resume, self.resume])()
        self.step()
        return self.lines

    def rate(self):
        """Return an expression for a learning rate or a schedule."""
        if self.rng.random() < 0.4:
            return self.rng.choice(SCHEDULES)
        return f"rate({self.rng.choice([0.0, 0.02, 0.05, 0.1, 0.2])})"

    def options(self, chance):
        """Return values for some of the optimizer's options, each included with this chance."""
        chosen = [item for item in OPTIONS[self.kind].items() if self.rng.random() < chance]
        return {name: self.rng.choice(values) for name, values in chosen}

    def has(self, word):
        """Return whether any line so far contains the word."""
        return any(word in line.ours for line in self.lines)

    def group(self, params):
        """Return an expression for a parameter group."""
        entries = {"params": params, **self.options(0.3)}
        # A process that resumed from a checkpoint has another default rate.
        if self.rng.random() < 0.7 or self.has("checkpoint"):
            entries["lr"] = self.rate()
        return "{" + ", ".join(f"{name!r}: {value}" for name, value in entries.items()) + "}"

    def make_optimizer(self):
        rng = self.rng
        self.kind = rng.choice([*OPTIONS, "AdamW"])
        self.given = rng.choice(["net", "net", "named", "list", "slice", "modules", "shares"])
        if self.given == "modules" and self.is_tied:
            self.given = "shares"
        if self.given == "slice" and not set(self.body[1:]) - {"Tanh", "Centre"}:
            self.given = "net"
        parts = {
            "modules": ["module(net.body)", "module(net.left)", "module(net.right)"],
            "shares": [f"weights(net)[{start}::2]" for start in (0, 1)],
        }.get(self.given, [])
        rng.shuffle(parts)
        self.groups = len(parts) or 1
        params = {
            "net": "module(net)",
            "named": "net.parameters()",
            "list": "weights(net)[::-1]",
            "slice": "module(net.body[1:])",
        }.get(self.given, f"[{', '.join(map(self.group, parts))}]")

        options = {"lr": self.rate(), **self.options(0.6)}
        if self.kind != "SGD":
            options |= {"eps": 1e-2, "amsgrad": rng.random() < 0.3}
        if rng.random() < 0.3:
            options["max_grad_norm"] = rng.choice([0.05, 1.0])
        text = ", ".join(f"{name}={value}" for name, value in options.items())
        line = f"optimizer = make({self.kind!r}, {params}, {text})"
        self.emit(line, line.replace("net.parameters()", "trainable(net)"))

    def step(self):
        rng = self.rng
        heads = rng.choice([("left",), ("left",), ("right",), HEADS])
        way = rng.choice(["plain"] * 4 + ["zero", "scaled", "summed", "branch"])
        self.emit(f"step({heads}, {way!r}, batch({rng.randrange(1000)}))", builds=False)

    def freeze(self):
        """Freeze or unfreeze a head or a single parameter."""
        # The first bias stays trainable, since `grad` refuses a model that is frozen throughout.
        part = self.rng.choice(["net.left", "net.right", "net.left.bias", "net.body[0].weight"])
        is_on = self.rng.random() < 0.4
        if part in ("net.left", "net.right"):
            ours = ".unfreeze()" if is_on else ".freeze()"
        else:
            ours = f".trainable = {is_on}"
        self.emit(part + ours, f"{part}.requires_grad_({is_on})")

    def switch_training(self):
        """Call `train` or `eval` on part of the network."""
        part = self.rng.choice(["net", "net", "net.body", "net.body[1:]"])
        self.emit(f"{part}.{self.rng.choice(['eval', 'eval', 'train'])}()")

    def set_rate(self):
        rate = self.rate()
        line = f"optimizer.param_groups[{self.rng.randrange(self.groups)}]['lr'] = {rate}"
        is_direct = self.groups == 1 and self.rng.random() < 0.5
        self.emit(f"optimizer.lr = {rate}" if is_direct else line, line)

    def set_option(self):
        name = "weight_decay" if self.kind == "SGD" else self.rng.choice([*OPTIONS[self.kind]])
        value = self.rng.choice(OPTIONS[self.kind][name])
        self.emit(f"optimizer.param_groups[{self.rng.randrange(self.groups)}][{name!r}] = {value}")

    def replace(self):
        """Replace a head or add a layer, and train it or check that the old optimizer refuses."""
        rng = self.rng
        part = rng.choice(["net.left", f"net.body.extra{len(self.body)}"])
        if part != "net.left":
            self.body.append("Linear")
        self.emit(f"{part} = {self.layer()}")
        # A copy of an optimizer does not hold the model, so it cannot see what has been removed.
        is_watched = self.given == "net" and not self.has("copy")
        if is_watched and not self.is_tied and rng.random() < 0.5:
            self.emit(f"optimizer.add_param_group({self.group(f'module({part})')})")
            self.groups += 1
            return
        if is_watched:
            self.emit("net.eval()")  # so that the step which is refused changes no buffer
            self.emit("refused(lambda: step(('left',), 'plain', batch(0)))", "", builds=False)
        self.make_optimizer()

    def resume(self):
        """Replace our network and optimizer by restored copies. PyTorch just goes on."""
        ways = ["checkpoint"] * 3 + ["deepcopy"]
        if not self.has("lambda"):
            ways.append("pickled_copy")
        way = "checkpoint" if self.has("add_param_group") else self.rng.choice(ways)
        self.emit(f"resume({way!r})", "", builds=False)
