"""Loading what other libraries wrote."""

import json
import tracemalloc

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import unified_api as ua
from unified_api.errors import FileFormatError


def model():
    rng = ua.random.Generator(0)
    net = ua.nn.Sequential(
        ua.nn.Embedding(5, 2, rng=rng), ua.nn.Dropout(rng=rng), ua.nn.Linear(2, 5, rng=rng)
    )
    net[2].weight, net.table = net[0].weight, np.ones(3)
    return net


WEIGHTS = {"2.weight": torch.arange(10.0).reshape(5, 2), "2.bias": torch.ones(5)}


def sharded(folder, names=("a.safetensors", "b.safetensors")):
    for name, (key, x) in zip(("a.safetensors", "b.safetensors"), WEIGHTS.items()):
        save_file({key: x}, folder / name, {"format": "pt"})
    index = {"metadata": {}, "weight_map": dict(zip(WEIGHTS, names))}
    (path := folder / "model.safetensors.index.json").write_text(json.dumps(index), "utf-8-sig")
    return path


def is_loaded(net):
    return (net[0].weight.tolist(), net[2].bias.tolist()) == tuple(
        x.tolist() for x in WEIGHTS.values()
    )


def test_a_file_needs_no_generator_no_table_and_a_tied_weight_once(tmp_path):
    save_file(WEIGHTS, tmp_path / "w")
    ua.load_state(tmp_path / "w", like=(net := model()))
    assert is_loaded(net)
    like = ua.tree.map(np.zeros_like, {"2": {"weight": WEIGHTS["2.weight"].numpy()}})
    assert ua.load_state(tmp_path / "w", like, strict=False)["2"]["weight"][4, 1] == 9


def test_shards_as_a_hubs_cache_links_them(tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    index = sharded(tmp_path)
    for file in (*tmp_path.glob("*.safetensors"), index):
        (snapshot / file.name).symlink_to(file)
    ua.load_state(str(snapshot / index.name), like=(net := model()))
    assert is_loaded(net)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        *(
            (x, "outside its folder")
            for x in ("../b.safetensors", "/b.safetensors", "x\\..\\..\\b", "C:b")
        ),
        ("c.safetensors", "'c.safetensors' is missing"),
        ("a.safetensors", "lacks '2.bias'"),
        ("model.safetensors.index.json", "of its shard"),
        (3, "must be of type str"),
    ],
)
def test_a_bad_index(name, message, tmp_path):
    with pytest.raises(FileFormatError, match=message):
        ua.load_state(sharded(tmp_path, ("a.safetensors", name)), like=model())


def test_renaming_and_converting_are_explicit(tmp_path):
    stored = {f"model.{key}": x.bfloat16() for key, x in WEIGHTS.items()}
    save_file(stored | {"scale": torch.ones(2).to(torch.float8_e4m3fn)}, path := tmp_path / "w")
    rename = lambda key: key.removeprefix("model.") if "." in key else None
    with pytest.raises(FileFormatError, match=r"bfloat16 in the file but float32 .*convert=True"):
        ua.load_state(path, like=model(), rename=rename)
    for how in (rename, {key: rename(key) for key in (*stored, "scale")}):
        ua.load_state(path, like=(net := model()), rename=how, convert=True)
        assert is_loaded(net) and net[0].weight.dtype == ua.float32
    with pytest.raises(FileFormatError, match="of both"):
        ua.load_state(path, like=model(), rename=lambda key: "2.bias")


def test_a_mismatch_lists_everything_and_assigns_nothing(tmp_path):
    save_file({"a": torch.ones(2), "b": torch.ones(3), "x": torch.ones(1)}, tmp_path / "w")
    like = {name: ua.Variable(np.zeros(2, np.float32)) for name in "abc"}
    with pytest.raises(FileFormatError, match=r"missing 'c'.* its 'x'.*'b' has shape \(3,\)"):
        ua.load_state(tmp_path / "w", like)
    save_file({"a": torch.ones(2), "b": torch.ones(2), "c": torch.zeros(2)}, tmp_path / "w")
    with pytest.raises(FileFormatError, match="one variable"):
        ua.load_state(tmp_path / "w", like | {"c": like["b"]})
    assert like["a"].tolist() == [0, 0]


def test_other_files_say_what_they_are(tmp_path):
    torch.save(WEIGHTS, tmp_path / "model.pt")
    (tmp_path / "lfs").write_text("version https://git-lfs.github.com/spec/v1\n")
    for name, message in (("model.pt", "torch.save"), ("lfs", "LFS pointer"), ("", "a folder")):
        with pytest.raises((FileFormatError, IsADirectoryError), match=message):
            ua.load_state(tmp_path / name, like=model())


def test_one_tensor_is_held_at_a_time(tmp_path):
    save_file({str(i): torch.ones(250_000).half() for i in range(20)}, tmp_path / "w")
    tracemalloc.start()
    like = [ua.Variable(np.zeros(250_000, np.float32)) for _ in range(20)]
    ua.load_state(tmp_path / "w", like, convert=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 24e6 and like[-1][0] == 1


def test_an_array_outside_a_module_is_missed(tmp_path):
    save_file({"a": torch.ones(2)}, tmp_path / "w")
    with pytest.raises(FileFormatError, match="missing 'b'"):
        ua.load_state(tmp_path / "w", {"a": ua.Variable(np.zeros(2, np.float32)), "b": np.zeros(2)})
