"""Tests loading weights that other libraries wrote."""

import json
import tracemalloc

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import unified_api as ua
from unified_api.errors import FileFormatError
from unified_api.testing import assert_close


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


def as_numpy(state):
    return {key: x.numpy() for key, x in state.items()}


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
        ("model.safetensors.index.json", "its shard .* cannot be read"),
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
    with pytest.raises(FileFormatError, match="to both"):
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


def test_a_tied_table_is_restored_in_both_places(tmp_path):
    save_file(WEIGHTS | {"table": torch.zeros(3).double()}, tmp_path / "w")
    net = model()
    net[2].table = net.table
    ua.load_state(tmp_path / "w", like=net)
    assert net.table.tolist() == net[2].table.tolist() == [0, 0, 0]


@pytest.mark.parametrize("save", [save_file, lambda x, path: ua.save_state(as_numpy(x), path)])
def test_batch_norm_needs_no_count_of_batches(save, tmp_path):
    theirs, x = torch.nn.Sequential(torch.nn.BatchNorm1d(2)), torch.arange(6.0).reshape(3, 2)
    theirs(x)
    state = {key: x for key, x in theirs.state_dict().items() if "num_batches" not in key}
    save(state, tmp_path / "w")
    ua.load_state(tmp_path / "w", like=(net := ua.nn.Sequential(ua.nn.BatchNorm1d(2))))
    assert_close(net.eval()(x.numpy()), theirs.eval()(x).detach().numpy())
    del state["0.running_var"]
    save(state, tmp_path / "w")
    with pytest.raises(FileFormatError, match=r"missing '0\.running_var'$"):
        ua.load_state(tmp_path / "w", like=net)


@pytest.mark.parametrize("name", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"])
def test_every_float8_converts_as_in_pytorch(name, tmp_path):
    codes = torch.arange(256, dtype=torch.uint8).reshape(128, 2)
    every = codes.view(getattr(torch, f"float8_{name}"))
    stored = {"a": torch.ones(3), "b": every[5, 1].clone(), "c": every, "d": every[:0].clone()}
    save_file(stored, tmp_path / "w")
    like = {key: ua.Variable(np.zeros(x.shape, np.float32)) for key, x in stored.items()}
    with pytest.raises(FileFormatError, match=f"float8_{name} in the file .*convert=True"):
        ua.load_state(tmp_path / "w", like)
    ua.load_state(tmp_path / "w", like, convert=True)
    for key, x in stored.items():
        np.testing.assert_array_equal(np.asarray(like[key]), x.float().numpy())


def test_the_scale_of_a_float8_weight_is_not_passed_over(tmp_path):
    stored = {"weight": torch.ones(2).to(torch.float8_e4m3fn), "weight_scale": torch.tensor(0.5)}
    save_file(stored, tmp_path / "w")
    like = {"weight": ua.zeros(2)}
    with pytest.raises(FileFormatError, match="multiplied by 'weight_scale'"):
        ua.load_state(tmp_path / "w", like, strict=False, convert=True)
    loaded = ua.load_state(tmp_path / "w", like | {"weight_scale": ua.zeros(())}, convert=True)
    assert (loaded["weight"] * loaded["weight_scale"]).tolist() == [0.5, 0.5]


@pytest.mark.parametrize("make", [ua.Variable, ua.asarray, np.asarray])
@pytest.mark.parametrize(
    ("value", "source", "dtype"),
    [
        (1e5, torch.bfloat16, ua.float16),
        (-1e39, torch.float64, ua.float32),
        (3.4e38, torch.float32, ua.bfloat16),
        (2.0**16, torch.float8_e8m0fnu, ua.float16),
    ],
)
def test_converting_refuses_to_overflow(value, source, dtype, make, tmp_path):
    large = torch.tensor([1, value], dtype=torch.float64).to(source)
    save_file({"a": torch.ones(2).double(), "b": large}, tmp_path / "w")
    like = {"a": ua.Variable(np.zeros(2)), "b": make(np.zeros(2, dtype))}
    with pytest.raises(FileFormatError, match=f"'b' holds .* overflows {np.dtype(dtype)}"):
        ua.load_state(tmp_path / "w", like, convert=True)
    assert like["a"].tolist() == [0, 0]


def test_converting_rounds_and_keeps_infinities(tmp_path):
    ua.save_state(np.array([-np.inf, np.nan, 65519, 1e-10]), tmp_path / "w")
    loaded = ua.load_state(tmp_path / "w", np.zeros(4, np.float16), convert=True)
    np.testing.assert_array_equal(loaded, [-np.inf, np.nan, 65504, 0])
