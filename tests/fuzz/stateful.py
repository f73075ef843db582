"""Writes seeded Python programs that test the guards of `ua.function`.

Each program has some nested objects and containers, a model that reads from them by every route
that Python has, and a list of statements that change them between calls. The traced model must
follow each change as the eager model does. The programs use nothing that the first release lacked.
"""

import dataclasses
import itertools
import random
import textwrap

PRELUDE = """\
import collections, contextlib, copy, dataclasses, functools, operator, types
import numpy as np
import unified_api as ua
"""
NAMES = ["a", "b", "s", "step", "w"]  # few, so that they collide
LEAVES = ["number", "number", "flag", "buffer", "buffer", "tensor", "variable"]
OBJECTS = ["object", "object", "slots", "dataclass", "namespace"]
MAPPINGS = ["dict", "dict", "collections.OrderedDict", "collections.UserDict"]
SEQUENCES = ["list", "list", "tuple", "collections.deque"]


@dataclasses.dataclass
class StateForm:
    """The form of some state: a leaf, or an object or container with `parts` by key.

    `cls` is the name of the class that the program defines for it, if any.
    """

    kind: str
    parts: dict = dataclasses.field(default_factory=dict)
    cls: str = ""


@dataclasses.dataclass
class Program:
    """A generated program.

    Attributes:
        source: Defines the state, the `ua.function` named `compiled`, and `call(x)`, which runs it.
        changes: Statements that change the state, to run between calls.
        has_side_effects: Whether the model changes state that it reads, and so cannot be cached.
    """

    source: str
    changes: list[str]
    has_side_effects: bool

    def __str__(self):
        return "\n# then, with calls in between:\n".join([self.source, "\n".join(self.changes)])


def generate(seed):
    return _Writer(random.Random(seed)).program()


class _Writer:
    """Writes one program. A list of `steps` has a `(form, key)` for each level down to a leaf."""

    def __init__(self, rng):
        self.rng = rng
        self.pick = rng.choice
        self.numbers = itertools.count()
        self.classes = {}  # the kind and the lines of each class, by name
        self.helpers = []  # the lines of the helper functions
        self.changes = []
        self.reads = []  # for each leaf that the model reads: root's name, root, steps and leaf

    def name(self, stem):
        """Return a new identifier."""
        return f"{stem}{next(self.numbers)}"

    def draw_form(self, depth):
        """Return a random form of state with at most this many levels, and define its classes."""
        if depth == 0 or (depth < 3 and self.rng.random() < 0.4):
            return StateForm(self.pick(LEAVES))
        kind = self.pick(OBJECTS + MAPPINGS + SEQUENCES)
        count = self.rng.randint(1, 3)
        keys = range(count) if kind in SEQUENCES else self.rng.sample(NAMES, count)
        form = StateForm(kind, {key: self.draw_form(depth - 1) for key in keys})
        if kind in ("object", "slots", "dataclass"):
            form.cls = self.name("C")
            fields = [f"{key}: object" for key in keys]
            init = [f"def __init__(self, {', '.join(keys)}):", *(f" self.{k} = {k}" for k in keys)]
            slots = [f"__slots__ = {tuple(keys)}"] if kind == "slots" else []
            self.classes[form.cls] = (kind, fields if kind == "dataclass" else slots + init)
        return form

    def make(self, form):
        """Return an expression for a new value of that form."""
        number = self.rng.randint(1, 99) / 8
        if not form.parts:
            return {
                "number": f"{number}",
                "flag": f"{number > 6}",
                "buffer": f"np.array([{number}, 1.0])",
                "tensor": f"ua.asarray([{number}, 2.0])",
                "variable": f"ua.Variable([{number}, 3.0])",
            }[form.kind]
        if form.kind in SEQUENCES:
            return f"{form.kind}([{', '.join(map(self.make, form.parts.values()))}])"
        maker = form.cls or ("types.SimpleNamespace" if form.kind == "namespace" else form.kind)
        return f"{maker}({', '.join(f'{k}={self.make(x)}' for k, x in form.parts.items())})"

    def path(self, form):
        """Return random steps from the form down to a leaf, and that leaf."""
        steps = []
        while form.parts:
            key = self.pick(list(form.parts))
            steps.append((form, key))
            form = form.parts[key]
        return steps, form

    def reach(self, value, steps, lines):
        """Return an expression for the end of the steps. Add any statements it needs to `lines`."""
        if not steps:
            return value
        (form, key), *rest = steps
        roll = self.rng.random()
        if roll < 0.2:
            return self.by_helper(value, steps)
        if roll < 0.35 and form.cls:
            return self.by_member(value, steps)
        if roll < 0.55:
            value = self.by_alias(value, lines)
        return self.reach(self.take(value, form, key, lines), rest, lines)

    def take(self, o, form, key, lines):
        """Return one of the many ways to take a part from the expression `o`."""
        if self.rng.random() < 0.6:
            return plainly(o, form, key)
        name = self.name("key")
        lines.append(f"{name} = {key!r}" + self.pick(["", " * 1"]))  # the product is no constant
        if form.kind in SEQUENCES:
            spellings = [f"{o}[{name}]", f"list({o})[{key}]", f"[e for e in {o}][{key}]"]
            return self.pick([*spellings, f"{o}[{key} - len({o})]", f"dict(enumerate({o}))[{key}]"])
        if form.kind in MAPPINGS:
            spellings = [f"{o}[{name}]", f"{o}.get({key!r})", f"{o}.get({name}, 0)"]
            return self.pick([*spellings, f"{{**{o}}}[{key!r}]", f"dict({o}.items())[{key!r}]"])
        spellings = [f"getattr({o}, {key!r})", f"getattr({o}, {name})", f"copy.copy({o}).{key}"]
        spellings += [f"operator.attrgetter({key!r})({o})", f"getattr({o}, f'{{{name}}}', None)"]
        if form.kind != "slots":
            spellings.append(f"vars({o})[{key!r}]")
        return self.pick(spellings)

    def by_alias(self, value, lines):
        """Add statements that bind a new variable to the value, and return its name."""
        name, other = self.name("c"), self.name("d")
        lines += self.pick(
            [
                [f"{name} = {value}"],
                [f"{other}, {name} = 0, {value}"],
                [f"{name} = None", f"{name} = {value}"],
                [f"for {name} in [{value}]: pass"],
                [f"{name} = {value} if len('a') else None"],
                [f"{name} = [] or {value}"],
                [f"({name} := {value})"],
                [f"{other} = lambda: {value}", f"{name} = {other}()"],
                [f"with contextlib.nullcontext({value}) as {name}: pass"],
                [f"try: {name} = {value}", "except KeyError: raise"],
                [f"{other} = {{}}", f"{other}[0] = {value}", f"{name} = {other}[0]"],
                [f"{other} = Holder({value})", f"{name} = {other}.{self.pick(['a', 'inner'])}"],
                [f"{other} = Pair(0, {value})", f"{name} = {other}.b"],
                [f"{name} = functools.partial(print, {value}).args[0]"],
                [f"{other} = types.SimpleNamespace(s={value})", f"{name} = {other}.s"],
            ]
        )
        return name

    def function(self, header, start, steps, ending="return"):
        """Return the lines of a function that follows the steps from the expression `start`."""
        lines = []
        lines.append(f"{ending} {self.reach(start, steps, lines)}")
        return [header, *(f"    {line}" for line in lines)]

    def by_helper(self, value, steps):
        """Define a function that follows the steps, and return a call of it."""
        f = self.name("helper")
        parameters, start, call, above = self.pick(
            [
                ("o", "o", f"{f}({value})", ""),
                ("n=1, *, o=None", "o", f"{f}(o={value})", ""),
                ("*args", "args[0]", f"{f}({value})", ""),
                ("**named", "named['o']", f"{f}(**{{'o': {value}}})", ""),
                ("o, n", "o", f"functools.partial({f}, {value})(1)", ""),
                ("o", "o", f"list(map({f}, [{value}]))[0]", ""),
                ("o", "o", f"{f}({value})", "@wrapped"),
                ("o", "o", f"{f}({value})", "@functools.singledispatch"),
                ("o", "o", f"next({f}({value}))", "# yields"),
            ]
        )
        ending = "yield" if "yields" in above else "return"
        definition = [above, *self.function(f"def {f}({parameters}):", start, steps, ending)]
        self.helpers += definition
        return call

    def by_member(self, value, steps):
        """Define a method or a property that follows the steps, and return a use of it."""
        name = self.name("member")
        owner, _ = steps[0]
        _, members = self.classes[owner.cls]
        above, use = self.pick([("", f"{name}()"), ("@property", name)])
        if self.rng.random() < 0.2:
            above, use = "@staticmethod", f"{name}({value})"
        members += [above, *self.function(f"def {name}(self):", "self", steps)]
        return f"{value}.{use}"

    def term(self, roots, lines):
        """Add statements that mix one more piece of state into `y`.

        Each root has its name inside the model, its name outside the model, and its form.
        """
        inside, outside, form = self.pick(roots)
        steps, leaf = self.path(form)
        self.reads.append((outside, form, steps, leaf))
        holder, _ = steps[-1]
        roll = self.rng.random()
        at = outside + "".join(plainly("", *step) for step in steps[:-1])
        if roll < 0.08 and holder.kind in ("object", "namespace", "dict", "list"):
            # Read something that is absent for now, and that a later change adds.
            o = self.reach(inside, steps[:-1], lines)
            read, change = {
                "dict": (f"{o}.get('extra', 1)", f"{at}['extra'] = 5"),
                "list": (f"len({o})", f"{at}.append(0)"),
            }.get(holder.kind, (f"getattr({o}, 'extra', 1)", f"{at}.extra = 5"))
            if holder.cls and roll < 0.03:
                change = f"{holder.cls}.extra = 7"
            self.changes.append(change)
            lines.append(f"y = y * {read}")
            return
        inner = []
        value = self.reach(inside, steps, inner)
        if leaf.kind == "flag":
            value = f"(2.0 if {value} else 3.0)"
        elif leaf.kind == "buffer" and roll < 0.4:
            value = f"(np.asarray({value}).sum() if type({value}) is np.ndarray else {value}.sum())"
        if roll < 0.6:
            lines.extend([*inner, f"y = y * 0.5 + {value}"])
            return
        f = self.name("inner")
        lines += [f"def {f}(z):", *(f"    {line}" for line in [*inner, f"return z * {value}"])]
        uses = [
            f"ua.cond(x[0] > 0, {f}, ua.negative, y)",
            f"ua.scan(lambda c, _: ({f}(c) / 8, None), y, length=2)[0]",
            f"ua.grad(lambda z: ua.sum({f}(z) * z))(y)",
            f"ua.function({f})(y)",
        ]
        lines.append(f"y = {self.pick(uses)}")

    def side_effect(self, lines):
        """Add statements that make the model uncacheable."""
        lines += self.pick(
            [
                ["memory.count += 1", "y = y * memory.count"],
                ["memory.total = memory.total + y", "y = memory.total"],
                ["memory.log.append(1)", "y = y * len(memory.log)"],
                ["memory.array[0] += 1", "y = y * memory.array"],
                ["y = y * memory.rng.normal()"],
                ["memory.flip = not memory.flip", "y = y * (1 + memory.flip)"],
            ]
        )

    def harmless_effect(self, lines):
        """Add statements that set a lazy default, fill a cache or write to a log."""
        lines += self.pick(
            [
                ["y = y * (memory.lazy or 9)", "memory.lazy = memory.lazy or 2"],
                ["y = y * memory.cache.setdefault(x.shape, len(memory.cache) + 1)"],
                ["memory.log.append(1)"],
            ]
        )
        self.changes.append("memory.lazy = None")

    def change(self, roots):
        """Return a statement that changes some state, usually state that the model reads."""
        _, outside, form = self.pick(roots)
        steps, leaf = self.path(form)
        if self.rng.random() < 0.8:
            outside, form, steps, leaf = self.pick(self.reads)
        places = [
            outside + "".join(plainly("", *s) for s in steps[:n]) for n in range(len(steps) + 1)
        ]
        if leaf.kind in ("buffer", "variable") and self.rng.random() < 0.6:
            number = self.rng.randint(1, 99)
            action = f"[0] = {number}" if leaf.kind == "buffer" else f".assign([{number}.0, 1.0])"
            return places[-1] + action
        depths = [0] + [n + 1 for n, (holder, _) in enumerate(steps) if holder.kind != "tuple"]
        depth = self.pick([depths[-1], *depths])
        path_forms = [form, *(holder.parts[key] for holder, key in steps)]
        return f"{places[depth]} = {self.make(path_forms[depth])}"

    def program(self):
        root_forms = [self.draw_form(3) for _ in range(3)]
        first = self.pick(["argument", "self.held", "default", "cell"])
        roots = [(first, "owner.held" if first == "self.held" else "g0", root_forms[0])]
        roots += [
            ("g1", "g1", root_forms[1]),
            ("g2", "g2", root_forms[2]),
            ("shared[0]", "shared[0]", root_forms[1]),
        ]
        lines = ["y = x"]
        has_side_effects = self.rng.random() < 0.1
        for _ in range(self.rng.randint(1, 4)):
            self.term(roots, lines)
        if has_side_effects:
            self.side_effect(lines)
        elif self.rng.random() < 0.15:
            self.harmless_effect(lines)
        lines.append(
            self.pick(["return y", "return y, ua.reshape(x, (2, 1))", "return {'y': y, 'x': x}"])
        )
        self.changes += [self.change(roots) for _ in range(5)]
        self.rng.shuffle(self.changes)
        classes = []
        for name, (kind, body) in self.classes.items():
            decorator = "@dataclasses.dataclass\n" if kind == "dataclass" else ""
            classes.append(f"{decorator}class {name}:\n{indented(body)}")
        values = [f"g{i} = {self.make(form)}" for i, form in enumerate(root_forms)]
        entry = ENTRIES[first].replace("BODY", indented(lines, 2))
        parts = [PRELUDE, *classes, SUPPORT, *self.helpers, *values, "shared = [g1]", entry]
        return Program("\n".join(filter(None, parts)), self.changes, has_side_effects)


def plainly(value, form, key):
    """Return the ordinary expression for a part: an attribute or a subscript."""
    return f"{value}.{key}" if form.kind in OBJECTS else f"{value}[{key!r}]"


def indented(lines, levels=1):
    return textwrap.indent("\n".join(filter(None, lines)), "    " * levels)


# Definitions that every program has.
SUPPORT = """
def wrapped(f):
    @functools.wraps(f)
    def wrapper(*args, **kwargs):
        return f(*args, **kwargs)
    return wrapper

class Holder:
    def __init__(self, value):
        self.a = value

    inner = property(lambda self: self.a)

Pair = collections.namedtuple("Pair", "a b")
memory = types.SimpleNamespace(
    count=0, total=0.0, log=[], array=np.ones(2), rng=np.random.default_rng(0),
    lazy=None, flip=False, cache={},
)
"""
# The ways in which the model reaches its first root. The model's lines replace BODY.
ENTRIES = {
    "argument": """
if True:
    @ua.function
    def compiled(argument, x):
BODY
call = lambda x: compiled(g0, x)
""",
    "self.held": """
class Owner:
    @ua.function
    def method(self, x):
BODY
owner = Owner()
owner.held, compiled = g0, Owner.method
call = lambda x: owner.method(x)
""",
    "default": """
if True:
    @ua.function
    def compiled(x, default=g0):
BODY
call = compiled
""",
    "cell": """
def make(cell):
    def model(x):
BODY
    return model
call = compiled = ua.function(make(g0))
""",
}
