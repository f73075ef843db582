"""Tests that programs and files from each release keep working. `record.py` wrote the files."""

import collections
import inspect
import io
import json
import pickle
import pkgutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

import unified_api as ua
from tests.released import models, objects
from tests.released.record import (
    MODULES,
    cube,
    exists,
    gradient_of,
    pickled_values,
    public_surface,
    public_values,
)
from unified_api.core import OPS
from unified_api.testing import assert_close

FOLDER = Path(__file__).parent
NAMES = json.loads((FOLDER.parent / "tracing/files/version_1/names.json").read_text())


def releases_with(file):
    return sorted(path.parent.name for path in FOLDER.glob(f"*/{file}"))


def cases_in(archive_name):
    """The files of each case in every release's archive, by a name such as "0.1.0 add"."""
    cases = collections.defaultdict(dict)
    for release in releases_with(archive_name):
        with zipfile.ZipFile(FOLDER / release / archive_name) as archive:
            for path in archive.namelist():
                case, _, file = path.rpartition("/")
                cases[f"{release} {case}"][file] = archive.read(path)
    return cases


GRAPHS = cases_in("graphs.zip")
OBJECTS = cases_in("objects.zip")
RUNS = cases_in("training.zip")


def test_every_release_is_recorded():
    assert releases_with("graphs.zip") == releases_with("objects.zip") == ["0.1.0", "0.2.0"]
    assert releases_with("training.zip") == releases_with("manual.txt") == ["0.2.0"]


def still_accepts(old, new):
    """Whether every call that fitted the old parameters means the same with the new ones."""
    by_name = {name: (kind, default) for name, kind, default in new}
    for position, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            fits = any(other == kind for _, other, _ in new)
        elif kind == "KEYWORD_ONLY":
            fits = name in by_name and "KEYWORD" in by_name[name][0]
            fits = fits and default in (None, by_name[name][1])
        else:
            now, now_kind, now_default = new[position] if position < len(new) else (None, "", None)
            fits = "POSITIONAL" in now_kind and default in (None, now_default)
            fits = fits and (
                kind == "POSITIONAL_ONLY" or name == "self" or (now, now_kind) == (name, kind)
            )
        if not fits:
            return False
    required = lambda parameters: sum(d is None and k[:3] != "VAR" for _, k, d in parameters)
    return required(new) <= required(old)


@pytest.mark.parametrize("release", releases_with("api.json"))
def test_every_name_and_parameter_is_still_there(release):
    released, now = json.loads((FOLDER / release / "api.json").read_text()), public_surface()
    assert [name for name in released if name not in now] == []
    changed = [n for n, old in released.items() if old and not still_accepts(old, now[n] or [])]
    # An enum's signature is Python's own, and the record is from 3.11.
    assert set(changed) <= ({"Verdict"} if sys.version_info >= (3, 12) else set())
    assert ua.Verdict("pass") is ua.Verdict.PASS


@pytest.mark.parametrize("release", releases_with("manual.txt"))
def test_every_name_in_the_manual_is_still_there(release):
    names = (FOLDER / release / "manual.txt").read_text().split()
    assert [name for name in names if not exists(name)] == []


@pytest.mark.parametrize(
    "new",
    [
        [["y", "POSITIONAL_OR_KEYWORD", "1"]],
        [["x", "POSITIONAL_OR_KEYWORD", "2"]],
        [["x", "POSITIONAL_ONLY", "1"]],
        [["x", "POSITIONAL_OR_KEYWORD", "1"], ["y", "KEYWORD_ONLY", None]],
        [],
    ],
)
def test_a_break_would_be_seen(new):
    assert not still_accepts([["x", "POSITIONAL_OR_KEYWORD", "1"]], new)


@pytest.mark.parametrize("release", releases_with("values.pickle"))
def test_pickles(release):
    found = pickle.loads((FOLDER / release / "values.pickle").read_bytes())
    expected = pickled_values()
    for key in ("spec", "op"):
        assert found[key] is expected[key]
    assert set(found["functions"]) <= set(expected["functions"])
    for key in ("tensor", "variable", "mode", "results", "infos"):
        assert_close(found[key], expected[key], check_dtype=True)
        assert repr(found[key]) == repr(expected[key])
    for key in ("error", "axis error"):
        assert (type(found[key]), found[key].args) == (type(expected[key]), expected[key].args)
    assert_close(found["generator"].normal(3), expected["generator"].normal(3), rtol=0)
    assert found["report"].verdict is ua.Verdict.FAIL and "FAIL" in str(found["report"])


def test_new_pickles_name_only_facades():
    for name, value in public_values().items():
        if inspect.isclass(value) or inspect.isfunction(value):
            module = value.__module__.removeprefix("unified_api").lstrip(".")
            assert module in ("", *MODULES.split()), name
            assert pickle.loads(pickle.dumps(value)) is value


def test_old_names_stay_out_of_the_facades():
    assert not hasattr(ua.random, "np") and not hasattr(ua.random, "Stream")
    assert not hasattr(ua, "tensor") and not hasattr(ua.ops, "solving")
    assert [name for name in dir(ua.random) if name[0].isalpha()] == ["Generator"]


def test_no_stand_in_hides_a_module():
    for info in pkgutil.walk_packages(ua.__path__, "unified_api."):
        assert info.name not in sys.modules or sys.modules[info.name].__spec__, info.name


@pytest.mark.parametrize("case", OBJECTS)
def test_a_pickled_object_works_as_it_did(case):
    _, use = objects.cases()[case.partition(" ")[2]]
    expected = list(np.load(io.BytesIO(OBJECTS[case]["results.npz"])).values())
    opened = pickle.loads(OBJECTS[case]["object.pickle"])
    pickled_again = pickle.loads(pickle.dumps(opened))
    for x in (opened, pickled_again):
        assert_close(ua.tree.leaves(use(x)), expected)


@pytest.mark.parametrize("case", RUNS)
@pytest.mark.parametrize("stored_as", ["checkpoint", "pickle"])
def test_training_goes_on_as_it_did(case, stored_as, tmp_path):
    files = RUNS[case]
    if stored_as == "pickle":
        run = pickle.loads(files["run.pickle"])
    else:
        (path := tmp_path / "run.safetensors").write_bytes(files["checkpoint.safetensors"])
        run = models.start(case.partition(" ")[2], seed=1)
        ua.load_state(path, like=run)
    losses = np.float32(models.train(run))
    assert_close(losses, np.float32(json.loads(files["losses.json"])))


def graphs(case, folder):
    for file, content in GRAPHS[case].items():
        if file.endswith(".safetensors"):
            (path := folder / file).write_bytes(content)
            yield file.removesuffix(".safetensors"), path


def on_each_backend(case):
    """Older releases differ only before a backend sees them, so NumPy serves for those."""
    if case.startswith(releases_with("graphs.zip")[-1]):
        return [(case, "numpy"), pytest.param(case, "jax", marks=pytest.mark.slow)]
    return [pytest.param(case, "numpy", marks=pytest.mark.slow)]


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("case", "backend"), [p for case in GRAPHS for p in on_each_backend(case)])
def test_saved_graphs(case, backend, tmp_path):
    arrays = np.load(io.BytesIO(GRAPHS[case]["arrays.npz"]))
    stored = lambda prefix: [arrays[key] for key in arrays if key.rpartition(" ")[0] == prefix]
    with ua.ImmediateContext(backend):
        for label, path in graphs(case, tmp_path):
            if backend == "jax" and label not in ("static", "gradient"):
                continue  # the others differ only in what happens before a backend sees them
            graph = ua.load(path, [cube], dump_to=tmp_path)
            assert_close(graph(*stored("input")), stored(f"{label}: result"), check_dtype=True)
            if backend == "numpy" and (expected := stored(f"{label}: gradient")):
                assert_close(gradient_of(graph)(*stored("input")), expected, check_dtype=True)


def test_those_graphs_hold_every_name_that_a_file_can(tmp_path):
    text = ""
    for case in GRAPHS:
        for _, path in graphs(case, tmp_path):
            with safe_open(path, "np") as file:
                text += file.metadata()["unified_api.document"]
    never_saved = ["call", "moved", "unbounded_loop"]  # they stood only on immediate tapes
    assert [name for name in NAMES["ops"] if f'["{name}",[' not in text] == never_saved
    assert [name for name in NAMES["deferred"] if f'"function":"{name}"' not in text] == []


class Interpreter(ua.Backend):
    """A user's backend that has `kernel` and `compile`, and so receives the primitives."""

    name = "interpreter"
    array_types = frozenset({np.ndarray})

    def __init__(self, device=None):
        super().__init__(device)
        self.numpy, self.seen = ua.ImmediateContext("numpy").backend, set()

    def kernel(self, op, specs, attrs):
        self.seen.add(op.name)
        for program in attrs.values():
            if hasattr(program, "nodes"):
                self.compile(program)
        if op.name == "scan":
            return self.scan(**attrs)
        return self.numpy.kernel(op, specs, attrs)

    def scan(self, body, carries, scanned, length, reverse):
        step, end = self.compile(body), carries + scanned

        def run(*inputs):
            carry, rows = inputs[:carries], {}
            for i in range(length)[:: -1 if reverse else 1]:
                outputs = step(*carry, *[x[i] for x in inputs[carries:end]], *inputs[end:])
                carry, rows[i] = outputs[:carries], outputs[carries:]
            return [*carry, *map(np.stack, zip(*[rows[i] for i in range(length)]))]

        return run

    def compile(self, program):
        kernels = [
            self.kernel(op, [program.specs[x] for x in inputs], attrs)
            for op, inputs, attrs, _outputs, _location in program.nodes
        ]

        def run(*arrays):
            values = {**program.constants, **dict(zip(program.inputs, arrays))}
            for node, kernel in zip(program.nodes, kernels):
                result = kernel(*[values[x] for x in node.inputs])
                values.update(zip(node.outputs, result if node.op.multiple else [result]))
            return [values[y] for y in program.outputs]

        return run


@pytest.mark.parametrize("wrap", [lambda f: f, ua.function, lambda f: ua.function(ua.function(f))])
def test_a_users_backend(wrap):
    def model(x):
        step = lambda c, row: (ua.cond(row[0] > 0, lambda: ua.tanh(c * row), lambda: c), c)
        last, rows = ua.scan(step, x[0], ua.nn.softmax(x @ x.T) - 0.3)
        last = ua.while_loop(lambda s: ua.sum(s) < 9, lambda s: s + ua.nn.gelu(s) + 1, last, 4)
        return (
            ua.sum(cube(last)) + ua.linalg.slogdet(rows + ua.eye(3))[1] + ua.mean(x[x.shape[0] - 1])
        )

    x, backend = np.random.default_rng(0).normal(size=(3, 3)), Interpreter()
    with ua.ImmediateContext(backend):
        found = [ua.grad(wrap(model))(x), wrap(ua.grad(model))(x)]
    assert_close(found, [ua.grad(model)(x)] * 2)
    assert {"tanh", "exp", "slogdet", "fail"} <= backend.seen
    assert [name for name in backend.seen if OPS[name].definition] == []


@pytest.mark.parametrize("name", ["numpy", "jax"])
def test_a_subclass_of_one_of_ours_adds_a_kernel(name):
    class Hard(type(ua.ImmediateContext(name).backend)):
        def supports(self, op):
            return op.name == "sigmoid" or super().supports(op)

        def kernel(self, op, specs, attrs):
            if op.name == "sigmoid":
                return lambda x: np.asarray(x) / 6
            return super().kernel(op, specs, attrs)

    with ua.ImmediateContext(Hard()):
        assert_close([ua.nn.sigmoid(ua.asarray(3.0)), ua.nn.softplus(0.0)], [0.5, np.log(2)])
        assert_close(ua.function(ua.nn.softmax)(np.zeros(2)), [0.5, 0.5])


def test_a_users_context():
    class Counting(ua.AbstractContext):
        def __init__(self):
            self.names, self.inner = [], ua.ImmediateContext("numpy")

        def execute(self, op, inputs, attrs):
            self.names.append(op.name)
            return self.inner.execute(op, inputs, attrs)

    with Counting() as context:
        found = ua.grad(ua.function(lambda x: ua.sum(ua.sin(x) * 2)))(np.zeros(2))
    assert_close(found, [2, 2])
    assert {"sin", "cos", "multiply", "sum"} <= set(context.names) <= set(NAMES["ops"])


def test_a_users_op_on_their_backend():
    twice = ua.Op("released_twice", lambda x, *, times: x, attrs={"times": int})

    class Twice(Interpreter):
        def kernel(self, op, specs, attrs):
            return (
                (lambda x: attrs["times"] * x) if op is twice else super().kernel(op, specs, attrs)
            )

    try:
        with ua.ImmediateContext(Twice()):
            model = lambda x: twice(x, times=2) + 1
            assert_close([model(ua.ones(2)), ua.function(model)(ua.ones(2))], [[3, 3]] * 2)
    finally:
        del OPS[twice.name]
