"""Objects of every kind that a user may pickle, each with a way to use it.

Released pickles name the classes and functions here, so they keep their names and attributes.
"""

import collections
import dataclasses
import tempfile
from pathlib import Path

import numpy as np

import unified_api as ua

X = np.array([0.5, -1.5, 2.0])
Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Box:
    content: object


def _cubed(x, power=3):
    return x**power


def _cubed_vjp(g, x, power=3):
    return (power * g * x ** (power - 1),)


def _doubled_slope(x):
    """Return `exp(x)` and a backward that doubles its gradient, so that losing it would show."""
    y = ua.exp(x)
    return y, lambda g: 2 * g * y


def jax_sine(x):
    import jax.numpy as jnp

    return jnp.sin(x)


def torch_sine(x):
    return x.sin()


def loss(x, rate=1.0):
    return ua.sum(ua.sin(x) * x) * rate


def loops(x):
    total = ua.scan(lambda c, e: (ua.sin(c + e), c), ua.sum(x), x)[0]
    grown = ua.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] * total), (0, x), 5)[1]
    return ua.cond(total > 0, lambda: grown, lambda: -grown)


def capped_loop(x):
    """Run a loop whose condition still holds at `max_steps`."""
    return ua.while_loop(lambda s: ua.sum(s * s) < 1e9, lambda s: s * 2, x, 3)


def custom(x):
    return ua.custom_op(_cubed, vjp=_cubed_vjp)(x, power=2) + ua.custom_gradient(_doubled_slope)(x)


def indexed(x):
    y = ua.concat([x[::-1][..., None], x[:, None]], axis=1).at[1:, 0].add(x[0])
    return ua.reshape(ua.sort(y, axis=0), (-1,))[np.array([0, 2])]


def implicit(x):
    return ua.fixed_point(lambda y: ua.cos(y + x) / 2, ua.zeros_like(x))


def checked(x):
    with ua.debug.check_numerics():
        return ua.log(x * x)


def records(x):
    return {"pair": Pair(x * 2, [x + 1]), "box": Box(x * x)}


def assigns(x):
    v = ua.Variable(np.float64(2))
    v.assign(v * ua.sum(x))
    return x * v


class Holder:
    """A plain object with state, and with methods that are compiled and differentiated."""

    def __init__(self):
        self.weight = ua.Variable(np.float64(2))
        self.rng = ua.random.Generator(1)
        self.compiled = ua.function(self.noisy)
        self.bound = self.decorated

    def noisy(self, x):
        return x * self.weight + self.rng.normal((3,), dtype=ua.float64)

    @ua.function
    def decorated(self, x):
        return x * self.weight


def _traced(f, shape=(3,)):
    return ua.function(f).trace(ua.TensorSpec(shape, ua.float64))


def _loaded(graph):
    """Return the graph after saving and loading it."""
    with tempfile.TemporaryDirectory() as folder:
        ua.save(graph, Path(folder, "graph"))
        return ua.load(Path(folder, "graph"))


def _call(f):
    return f(X)


def _call_and_differentiate(f):
    total = lambda x: sum(ua.sum(ua.sin(y)) for y in ua.tree.leaves(f(x)))
    return f(X), ua.grad(total)(X)


def _call_on_torch(module):
    import torch

    return module(torch.from_numpy(X.copy())).detach().numpy()


def _fields(record):
    return record["pair"].low, record["pair"].high, record["box"].content


def _read_report(report):
    """Check that a report can be shown, and return its number of findings."""
    assert report.verdict.name in str(report) and report._repr_html_()
    return np.array(len(report.findings))


def _raised(call):
    """Return the error that the call raises."""
    try:
        call()
    except ua.errors.Error as error:
        return error


def _wrong_op(x):
    return ua.custom_op(_cubed, vjp=lambda g, x: (g * x,))(x)


def _trained_torch_module():
    import torch

    torch.manual_seed(0)
    return ua.from_torch(torch.nn.Linear(3, 2).double())


def _gradient_of_a_partly_frozen_model():
    return ua.grad(lambda net: ua.sum(net(X)))(_partly_frozen_model())


def _partly_frozen_model():
    net = ua.nn.Linear(3, 2, rng=ua.random.Generator(0), dtype=ua.float64)
    net.bias.trainable = False
    return net


def _descend(gradient):
    return ua.tree.leaves(ua.tree.map(lambda p, g: p - g, _partly_frozen_model(), gradient))


def _holder_calls(holder):
    return holder.compiled(X), holder.compiled(X), holder.bound(X)


def cases():
    """Return `(make, use)` by name. `make()` builds an object, and `use(object)` returns arrays."""
    functions = {
        "function": lambda: ua.function(loss),
        "function with options": lambda: ua.function(loss, "numpy", dynamic="rate"),
        "grad": lambda: ua.grad(loss),
        "value_and_grad": lambda: ua.value_and_grad(loss),
        "jacobian": lambda: ua.jacobian(ua.sin),
        "hessian": lambda: ua.hessian(loss),
        "vmap": lambda: ua.vmap(loss),
        "remat": lambda: ua.remat(loss),
        "custom_op": lambda: ua.custom_op(_cubed, vjp=_cubed_vjp),
        "custom_gradient": lambda: ua.custom_gradient(_doubled_slope),
        "from_torch": lambda: ua.from_torch(torch_sine),
        "from_jax": lambda: ua.from_jax(jax_sine),
        "from_torch of a module": _trained_torch_module,
        "graph of a method": lambda: _traced(Holder().noisy),
        "graph of a gradient at any size": lambda: _traced(ua.grad(loss), (None,)),
        "graph of remat": lambda: _traced(ua.remat(loops)),
        "graph of vmap": lambda: _traced(ua.vmap(lambda e: loops(e[None]))),
        "graph of a jacobian": lambda: _traced(ua.jacobian(ua.custom_gradient(_doubled_slope))),
        "graph of from_torch": lambda: _traced(ua.from_torch(torch_sine)),
        "loaded graph": lambda: _loaded(_traced(ua.custom_gradient(_doubled_slope))),
    }
    for f in (loops, capped_loop, custom, indexed, implicit, checked, assigns):
        functions[f"graph of {f.__name__}"] = lambda f=f: _traced(f)
        functions[f"graph of {f.__name__} at any size"] = lambda f=f: _traced(f, (None,))
    report = lambda f: lambda: ua.gradient_report(f, X)
    return {name: (make, _call_and_differentiate) for name, make in functions.items()} | {
        "graph of records": (lambda: _traced(records), lambda g: _fields(g(X))),
        "loaded graph of records": (lambda: _loaded(_traced(records)), lambda g: _fields(g(X))),
        "loaded records": (lambda: _loaded(_traced(records))(X), _fields),
        "gradient of a model": (_gradient_of_a_partly_frozen_model, _descend),
        "holder": (Holder, _holder_calls),
        "to_torch": (lambda: ua.export.to_torch(_traced(Holder().decorated)), _call_on_torch),
        "schedule": (lambda: ua.optim.warmup(ua.optim.cosine(0.1, 9), 2), lambda f: f(4)),
        "method of a tensor": (lambda: ua.asarray(X).sum, lambda method: method()),
        "method of a variable": (lambda: ua.Variable(X).assign_add, lambda method: method(X)),
        "passed report": (report(loss), _read_report),
        "failed report": (report(_wrong_op), _read_report),
        "error with a report": (
            lambda: _raised(lambda: ua.check_gradients(_wrong_op, X)),
            lambda error: _read_report(error.report),
        ),
    }
