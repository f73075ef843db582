"""Records what a release promises: run `python -m tests.released.record FOLDER` on that release.

The folder gets the release's public names and signatures, and the graphs, checkpoints and pickles
that it writes, with their results. A folder is written once, and `test_releases.py` checks every
later version against it.
"""

import functools
import inspect
import io
import json
import pickle
import re
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np

import unified_api as ua
from tests.ops.table import all_rows
from tests.ops.table.row import normal
from tests.released import models, objects

MODULES = "debug errors export fft linalg nn optim random special testing tree"
cube = ua.custom_op(lambda x: x**3, vjp=lambda g, x: (3 * g * x**2,), name="cube")


def public_values():
    """Return everything in a facade's `__all__`, by its dotted name below `ua`."""
    modules = {"": ua} | {f"{name}.": getattr(ua, name) for name in MODULES.split()}
    return {prefix + name: getattr(m, name) for prefix, m in modules.items() for name in m.__all__}


def public_surface():
    """Return the parameters of each public name and member, or None if it has no signature."""
    surface = {}
    for name, value in public_values().items():
        surface[name] = _parameters(value)
        if inspect.isclass(value) and value.__module__.startswith("unified_api"):
            surface |= _members(name, value)
    made = {"function()": ua.function(abs), "custom_op()": cube, "at[]": ua.ones(1).at[0]}
    for label, value in made.items():
        surface |= _members(label, type(value))
    return surface


def manual_names():
    """Return the dotted names that the manual shows, some of which are in no `__all__`."""
    root = Path(__file__).parents[2]
    text = "".join(page.read_text() for page in [root / "README.md", *root.glob("docs/*.md")])
    shown = re.findall(r"\b(?:ua|unified_api)((?:\.[A-Za-z_]\w*)+)", text)
    for module, names in re.findall(r"from unified_api([\w.]*) import ([\w, ]+)", text):
        shown += [f"{module}.{name}" for name in names.split(", ")]
    return sorted({name[1:] for name in shown if exists(name[1:])})


def exists(name):
    """Return whether a dotted name resolves below `ua`."""
    try:
        functools.reduce(getattr, name.split("."), ua)
    except AttributeError:  # the manual also shows what other libraries' users might try
        return False
    return True


def _members(label, cls):
    """Return the parameters of each public member that our own classes give to `cls`."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("unified_api")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    is_special_method = lambda name: name.endswith("__") and _is_method(cls, name)
    public = [name for name in sorted(names) if not name.startswith("_") or is_special_method(name)]
    return {f"{label}.{name}": _parameters(getattr(cls, name, None)) for name in public}


def _is_method(cls, name):
    """Return whether a special name is a method that users rely on, such as an operator."""
    plumbing = "init new post_init reduce repr setattr delattr getstate setstate hash eq replace"
    return inspect.isfunction(getattr(cls, name, None)) and name[2:-2] not in plumbing.split()


def _parameters(value):
    """Return the name, kind and default of each parameter, or None if there is no signature."""
    try:
        found = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return None
    return [
        [p.name, p.kind.name, None if p.default is p.empty else _text(p.default)] for p in found
    ]


def _text(default):
    """Return a default's `repr`, without the address that changes from run to run."""
    return repr(default).partition(" at 0x")[0]


def pickled_values():
    """Return one plain value of each kind that a user may pickle."""
    return {
        "tensor": ua.asarray([[1.5, 2.5]], dtype=ua.bfloat16),
        "spec": ua.TensorSpec((None, 3), ua.float32),
        "variable": ua.Variable([1, 2]),
        "generator": ua.random.Generator(5),
        "op": ua.function(ua.tanh).trace(np.float64(0)).nodes[0].op,
        "mode": ua.Mode("jax-traced"),
        "error": ua.errors.ShapeError("text"),
        "axis error": _caught(lambda: ua.sum(ua.ones(1), 3)),
        "results": [
            ua.linalg.eigh(np.eye(2)),
            ua.linalg.qr(np.eye(2)),
            ua.linalg.svd(np.eye(2)),
            ua.linalg.slogdet(np.eye(2)),
            ua.unique_all(np.ones(2)),
            ua.unique_counts(np.ones(2)),
            ua.unique_inverse(np.ones(2)),
        ],
        "infos": [ua.finfo(ua.float32), ua.iinfo(ua.int8)],
        "report": ua.gradient_report(lambda x: x * ua.stop_gradient(x), np.ones(2)),
        "functions": [f for f in public_values().values() if _can_pickle(f)],
    }


def _caught(call):
    """Return the error that the call raises."""
    try:
        call()
    except ua.errors.Error as error:
        return error


def _can_pickle(value):
    try:
        return callable(value) and bool(pickle.dumps(value))
    except (pickle.PicklingError, AttributeError):
        return False


@ua.custom_gradient
def _doubled_slope(x):
    """Return `exp(x)`, with a gradient that is doubled, so that a lost custom gradient shows."""
    y = ua.exp(x)
    return y, lambda g: 2 * g * y


def _draws(x):
    rng = ua.random.Generator(3)
    shape = ua.shape(x)
    return [
        *(rng.uniform(shape), rng.normal(shape), rng.integers(9, shape=shape)),
        *(rng.bernoulli(0.5, shape), rng.categorical(x), rng.permutation(x)),
        ua.nn.dropout(x, 0.5, rng),
    ]


def _from_sizes(x):
    """Use each op whose result depends on a size that may be unknown."""
    n = ua.shape(x)[0]
    ranges = ua.arange(n), ua.linspace(0, 1, n), ua.fft.fftfreq(n), ua.fft.rfftfreq(n)
    return [*ranges, ua.eye(n), ua.ensure_shape(x, (3, None))]


def _nested_loops(x):
    def step(carry, row):
        inner = ua.scan(lambda c, e: (ua.sin(c * e), c), carry, row, reverse=True)
        return ua.cond(inner[0] > 0, lambda: inner[0] * row[0], lambda: carry), inner[1]

    return ua.scan(step, x[0, 0], x)


def _while_loop(x, max_steps):
    return ua.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] * x), (0, x), max_steps)[1]


def _stateful(x):
    """Use a variable and each op that has a side effect."""
    v = ua.Variable(np.float64(2))
    v.assign(ua.stop_gradient(v * ua.sum(x)))
    ua.debug.print("v", v)
    ua.debug.dump(tempfile.gettempdir() + "/unified_api_dump", v=v)
    with ua.debug.check_numerics():
        return ua.stop_gradient(x) * x * v


def _dynamic_number(n):
    return ua.function(lambda n: ua.ones(2, ua.int8) + n, dynamic="n").trace(0)(n)


def _derivatives(x):
    return ua.grad(lambda a: a * x[0, 0])(2.0), ua.jacobian(ua.sin)(x)


def _more_draws(x):
    rng, a = ua.random.Generator(3), ua.exp(x)
    return [
        *(rng.gamma(a), rng.beta(a, 2.0), rng.standard_t(a + 2)),
        *(rng.dirichlet(a), rng.truncated_normal(-a, a)),
    ]


def _short_causal(x):
    """Use causal attention with fewer queries than keys."""
    return ua.nn.attention(x[None, None, :2], x[None, None], x[None, None], causal="first")


def _fixed_point(x):
    x = ua.ensure_shape(x, (None, 2))
    return ua.fixed_point(lambda y: ua.cos(y + x) / 2, ua.zeros_like(x))


def cases():
    """Yield `(name, function, arrays, is differentiable)` for each function that is saved."""
    for row in all_rows():
        leaves = ua.tree.leaves(row.samples[0])

        def flat(*arrays, row=row):
            rest = iter(arrays)
            fill = lambda leaf: next(rest) if isinstance(leaf, np.ndarray) else leaf
            return row.function(*ua.tree.map(fill, row.samples[0]))

        yield row.name, flat, [x for x in leaves if isinstance(x, np.ndarray)], row.differentiable
    x = [normal(3, 2)]
    yield "draws", _draws, x, True
    yield "from sizes", _from_sizes, x, True
    yield "nested loops", _nested_loops, x, True
    yield "bounded loop", lambda x: _while_loop(x, 5), x, True
    yield "unbounded loop", lambda x: _while_loop(x, None), x, True
    yield "more draws", _more_draws, x, True
    yield "short causal", _short_causal, x, True
    yield "fixed point", _fixed_point, x, True
    yield "remat", ua.remat(_nested_loops), x, True
    yield "mapped", ua.vmap(lambda row: _while_loop(row, 5) * _nested_loops(row[None])[0]), x, True
    yield "forward", lambda x: ua.jvp(_nested_loops, [x], [x]), x, True
    yield "custom op", cube, x, True
    yield "custom gradient", _doubled_slope, x, True
    yield "state and effects", _stateful, x, True
    yield "dynamic number", _dynamic_number, [np.array(100)], False
    yield "traced seed", lambda seed: ua.random.Generator(seed).normal(5), [np.array(7)], False
    yield "jacobian", _derivatives, x, True
    yield "complex", lambda z: ua.conj(z) * ua.imag(z), [normal(2, dtype=complex)], True


def gradient_of(f):
    """Return the gradient function of a scalar that depends on every floating-point result."""

    def total(*arrays):
        results = [ua.asarray(y) for y in ua.tree.leaves(f(*arrays))]
        inexact = [ua.astype(ua.real(y), ua.float64) for y in results if y.dtype.kind in "fcV"]
        return sum((ua.sum(ua.sin(y + i)) for i, y in enumerate(inexact)), ua.zeros(()))

    return lambda *arrays: ua.tree.leaves(ua.vjp(total, *arrays)[1](1.0))


def _graphs(f, arrays, differentiable):
    """Yield `(label, function, arguments or specs)` for each way in which a case is traced."""
    loosened = {
        "static": arrays,
        "sizes": [ua.TensorSpec((None, *x.shape[1:])[: x.ndim], x.dtype) for x in arrays],
        "ranks": [ua.TensorSpec(None, x.dtype) for x in arrays],
    }
    plain = lambda *xs: ua.tree.leaves(f(*xs))
    yield from ((label, plain, specs) for label, specs in loosened.items())
    if differentiable:
        yield "gradient", gradient_of(plain), arrays
        yield "gradient at sizes", gradient_of(plain), loosened["sizes"]
        yield "second gradient", gradient_of(gradient_of(plain)), arrays


def record_graphs(archive, scratch):
    """Write each case's inputs, and each of its graphs with the graph's results and gradient."""
    for name, f, arrays, differentiable in cases():
        stored = {f"input {i}": x for i, x in enumerate(arrays)}
        for label, function, specs in _graphs(f, arrays, differentiable):
            try:
                ua.save(ua.function(function).trace(*specs), scratch)
                graph = ua.load(scratch, [cube], dump_to=scratch.parent)
                results = {"result": graph(*arrays)}
                if differentiable and label in ("static", "sizes"):
                    results["gradient"] = gradient_of(graph)(*arrays)
            except ua.errors.Error:  # some functions need a known rank, or have no second gradient
                continue
            archive.write(scratch, f"{name}/{label}.safetensors")
            for kind, tensors in results.items():
                stored |= {f"{label}: {kind} {i}": np.asarray(y) for i, y in enumerate(tensors)}
        buffer = io.BytesIO()
        np.savez(buffer, **stored)
        archive.writestr(f"{name}/arrays.npz", buffer.getvalue())


def record_training(archive, scratch):
    """Write each run as a checkpoint and a pickle after three steps, and its next three losses."""
    for name in models.RUNS:
        run = models.start(name, seed=0)
        models.train(run)
        ua.save_state(run, scratch)
        archive.write(scratch, f"{name}/checkpoint.safetensors")
        archive.writestr(f"{name}/run.pickle", pickle.dumps(run))
        archive.writestr(f"{name}/losses.json", json.dumps(models.train(run)))


def record_objects(archive, scratch):
    """Write each object that this release can pickle, and the results of using it."""
    for name, (make, use) in objects.cases().items():
        try:
            pickled = pickle.dumps(make())
            results = ua.tree.leaves(use(pickle.loads(pickled)))
        except (AttributeError, TypeError, pickle.PicklingError):
            continue
        buffer = io.BytesIO()
        np.savez(buffer, *map(np.asarray, results))
        archive.writestr(f"{name}/object.pickle", pickled)
        archive.writestr(f"{name}/results.npz", buffer.getvalue())


def main(folder):
    folder.mkdir()
    lines = [f"{json.dumps(k)}: {json.dumps(v)}" for k, v in public_surface().items()]
    (folder / "api.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    (folder / "values.pickle").write_bytes(pickle.dumps(pickled_values()))
    (folder / "manual.txt").write_text("\n".join(manual_names()) + "\n")
    archives = {
        "graphs.zip": record_graphs,
        "objects.zip": record_objects,
        "training.zip": record_training,
    }
    for file, record in archives.items():
        with (
            zipfile.ZipFile(folder / file, "w", zipfile.ZIP_DEFLATED) as archive,
            tempfile.TemporaryDirectory() as scratch,
        ):
            record(archive, Path(scratch, "file"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
