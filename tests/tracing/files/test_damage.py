"""Tests files that are interrupted, truncated, altered, foreign, too new or too large."""

import copy
import json
import linecache
import os
import pickle
import random

import numpy as np
import pytest
import safetensors.numpy

import unified_api as ua
from tests.tracing.files.models import build_graph, build_state, cube
from tests.tracing.files.rewriting import read, rewrite, write
from unified_api.errors import FileFormatError

X = np.array([[0.1, 0.2], [0.3, -0.4]])
KINDS = {
    "graph": (lambda path: ua.save(build_graph(), path), lambda path: ua.load(path, [cube])),
    "state": (
        lambda path: ua.save_state(build_state(1), path),
        lambda path: ua.load_state(path, build_state(0)),
    ),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.safetensors"


@pytest.fixture(params=KINDS)
def kind(request, path):
    save, load = KINDS[request.param]
    save(path)
    return save, load


@pytest.mark.parametrize("stage", ["writing", "renaming"])
def test_an_interrupted_save_leaves_the_old_file(kind, path, stage, monkeypatch):
    def interrupt(first, second, *_):
        if stage == "writing":
            with open(second, "wb") as file:
                file.write(b"half")
        raise KeyboardInterrupt

    before = path.read_bytes()
    target = (safetensors.numpy, "save_file") if stage == "writing" else (os, "replace")
    monkeypatch.setattr(*target, interrupt)
    with pytest.raises(KeyboardInterrupt):
        kind[0](path)
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)


def test_saving_keeps_permissions(path):
    ua.save_state(1, path)
    path.chmod(0o640)
    ua.save_state(2, path)
    assert (ua.load_state(path, 0), path.stat().st_mode & 0o777) == (2, 0o640)


@pytest.mark.parametrize("link_to", ["symlink_to", "hardlink_to"])
def test_saving_to_a_link_leaves_the_shared_file_alone(link_to, kind, tmp_path):
    save, load = kind
    (blob := tmp_path / "blob").write_bytes(b"shared")
    (snapshot := tmp_path / "snapshot").mkdir()
    (latest := tmp_path / "latest").symlink_to(snapshot)
    getattr(snapshot / "model", link_to)(blob)
    save(latest / "model")
    load(snapshot / "model")
    assert blob.read_bytes() == b"shared" and latest.is_symlink()


def test_bad_paths(kind, path):
    save, load = kind
    for action, target in [(load, path.with_name("absent")), (save, path.parent / "no" / "file")]:
        with pytest.raises(FileNotFoundError):
            action(target)
    with pytest.raises(ValueError, match="not a regular file"):
        save(path.parent)


def test_foreign_files(kind, path):
    plain = safetensors.numpy.save({"x": X})
    for content in [b"", b"{}", b"\xff" * 64, pickle.dumps(X), b"PK\3\4" + bytes(99), plain]:
        path.write_bytes(content)
        cause = "safetensors file" + "|no place for its 'x'" * (content is plain)
        with pytest.raises(FileFormatError, match=rf"file\.safetensors.*({cause})"):
            kind[1](path)


def test_the_other_kind(path):
    ua.save_state({}, path)
    with pytest.raises(FileFormatError, match=r"use ua\.load_state"):
        ua.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": "2"}, "version 2 is newer than 1"),
        ({"version": "1.0"}, "not a valid version"),
        ({"document": "[" * 10**6}, "nested past the limit of 200"),
        ({"document": '["\\\\",' + "[" * 999}, "nested past the limit of 200"),
        ({"document": "1" * 10**6}, "JSON is damaged"),
        ({"complex128": '["absent"]'}, "listed as complex128"),
    ],
)
def test_metadata(kind, path, change, message):
    fields, arrays = read(path)
    write(path, fields | change, arrays)
    with pytest.raises(FileFormatError, match=message):
        kind[1](path)


def test_the_checksum_is_of_content_and_not_layout(kind, path):
    fields, arrays = read(path)
    write(path, fields, dict(reversed(arrays.items())), sign=False)
    kind[1](path)
    write(path, fields, {name: x.reshape(-1) for name, x in arrays.items()}, sign=False)
    with pytest.raises(FileFormatError, match="checksum"):
        kind[1](path)


def test_fuzzed_bytes(kind, path):
    original, rng = path.read_bytes(), random.Random(0)
    for _ in range(600):
        data, at = bytearray(original), rng.randrange(len(original))
        match rng.randrange(4):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + rng.randint(1, 8)]
            case 2:
                data[at:at] = rng.randbytes(rng.randint(1, 8))
            case 3:
                data[at] ^= 1 << rng.randrange(8)
        path.write_bytes(data)
        with pytest.raises(FileFormatError):
            kind[1](path)


def places(tree):
    """Each container in some JSON, with each of its keys."""
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from places(tree[key])


def mutated(document, rng):
    document = copy.deepcopy(document)
    everywhere = list(places(document))
    (holder, key), (other, other_key) = rng.choices(everywhere, k=2)
    odd = [None, True, -1, 2**70, 0.5, "", "exp", "__class__", [], {}, ["tensor"], ["tuple"]]
    match rng.randrange(4):
        case 0:
            del holder[key]
        case 1:
            holder[key] = copy.deepcopy(other[other_key])
        case 2 if type(holder[key]) is int:
            holder[key] += rng.choice([-1, 1])
        case _:
            holder[key] = rng.choice(odd)
    return json.dumps(document)


def static_graph():
    @ua.custom_gradient
    def double(x):
        return 2 * x, lambda g: g * x

    def loss(x):
        rows = ua.concat([x[::-1], x.T @ x])[np.array([3, 0])].at[0].set(1.0)
        _, ys = ua.scan(lambda c, row: (ua.where(row > 0, c * row, c), c), x[0], rows)
        return ua.sum(ua.max(double(ys), axis=0))

    return ua.function(lambda x: (loss(x), ua.grad(loss)(x))).trace(X)


@pytest.mark.slow
@pytest.mark.parametrize("build", [build_graph, static_graph])
def test_fuzzed_graphs_with_a_right_checksum(build, path):
    """Each is refused, or is a graph that saves again and that gives what it declares."""
    ua.save(build(), path)
    (fields, arrays), rng, refused = read(path), random.Random(0), 0
    document = json.loads(fields["document"])
    for _ in range(400):
        write(path, fields | {"document": mutated(document, rng)}, arrays)
        try:
            graph = ua.load(path, [cube])
        except FileFormatError:
            refused += 1
            continue
        ua.save(graph, path)
        if build is static_graph:  # the other has a loop, which a mutation may make endless
            x = X.copy()
            try:
                results = ua.tree.leaves(graph(x))
            except ua.errors.Error:
                continue
            arrays_given = [np.asarray(y) for y in results if isinstance(y, ua.Tensor)]
            assert tuple(ua.TensorSpec(y.shape, y.dtype) for y in arrays_given) == graph.outputs
            assert (x == X).all()
    assert refused > 280


def test_fuzzed_checkpoints_with_a_right_checksum(path):
    ua.save_state(build_state(1), path)
    (fields, arrays), rng, refused = read(path), random.Random(0), 0
    for _ in range(100):
        write(path, fields | {"document": mutated(json.loads(fields["document"]), rng)}, arrays)
        try:
            ua.load_state(path, build_state(0))
        except FileFormatError:
            refused += 1
    assert refused > 50


def node(document, name):
    return next(node for node in document["program"]["nodes"] if node[0] == name)


def nest(document):
    program = document["program"]
    for _ in range(32):
        inner = ["cond", [0], {"if_true": ["program", program]}, [], 0]
        program = {"inputs": [0], "constants": [], "nodes": [inner], "outputs": []}
    document["program"] = program


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: node(d, "matmul").__setitem__(0, "system"), "unknown op 'system'"),
        (lambda d: node(d, "multiply")[1].append(0), "inputs=2"),
        (lambda d: node(d, "multiply")[2].update(where=False), "declares no attributes"),
        (lambda d: node(d, "matmul")[2].update(flip_a=1), "'flip_a' cannot be 1"),
        (lambda d: node(d, "matmul")[1].__setitem__(0, 999), "value 999, which is not defined"),
        (lambda d: node(d, "slice")[2].update(window=["tuple", 5]), "do not fit"),
        (lambda d: d["specs"].append(["float32", [1] * 65]), "rank 65 is over the limit of 64"),
        (lambda d: d["specs"].append(["float32", [2**30] * 2]), "over the limit"),
        (lambda d: d["specs"].append(["object", []]), "not a valid dtype"),
        (lambda d: d.update(variables=10**15), "'variable.0' is missing"),
        (lambda d: d.update(results=["dataclass", "A", ["__class__"], 1]), "not a valid value"),
        (nest, "nested past the limit of 32"),
    ],
)
def test_the_cause_is_named(change, message, path):
    ua.save(static_graph(), path)
    rewrite(path, change)
    with pytest.raises(FileFormatError, match=message):
        ua.load(path)


@pytest.mark.parametrize("document", ["[]", "null", "1"])
def test_a_document_that_is_no_object(document, kind, path):
    fields, arrays = read(path)
    write(path, fields | {"document": document}, arrays)
    with pytest.raises(FileFormatError, match="must be of type dict"):
        kind[1](path)


def test_a_window_cannot_slide_outside_its_image(path):
    ua.save(ua.function(ua.nn.conv2d).trace(np.ones((1, 3, 3, 1)), np.ones((1, 1, 1, 1))), path)
    rewrite(path, lambda d: node(d, "conv2d")[2]["slides"][1].__setitem__(3, -1))
    with pytest.raises(FileFormatError, match="conv2d"):
        ua.load(path)


def test_reordered_attributes_mean_the_same(path):
    gradient = ua.grad(lambda x: ua.sum((x @ x) * X))
    ua.save(ua.function(gradient).trace(X), path)
    fields, arrays = read(path)
    backwards = json.loads(fields["document"], object_pairs_hook=lambda pairs: dict(pairs[::-1]))
    write(path, fields | {"document": json.dumps(backwards)}, arrays)
    ua.testing.assert_close(ua.load(path)(X), gradient(X))


def test_no_text_reaches_generated_source(path, ua_mode):
    text = "payload'\"\n)(#"
    op = ua.custom_op(lambda x, **_: x, name=text)
    with ua.TracingContext(text) as context:
        y = op(
            context.add_parameter(ua.TensorSpec((), ua.float64), text, {text: text}), **{text: text}
        )
    ua.save(context.finalize({text: y}), path)
    rewrite(path, lambda d: d.update(locations=[[text, 1, text]] * len(d["locations"])))
    graph = ua.load(path, [op])
    assert graph(2.0)[text].item() == 2
    sources = [entry[2] for name, entry in linecache.cache.items() if name.startswith("<unified")]
    assert sources or ua_mode.backend != "numpy"
    assert "payload" not in str(sources)
