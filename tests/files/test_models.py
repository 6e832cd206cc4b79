"""Filling models in place, from one file or from shards."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file, save_model

import memferry as mf
from memferry.files.catalogs import open_catalog
from memferry.files.places import Place

EXAMPLE = Path(__file__).parents[2] / "examples" / "load_model.py"


def tied_model(place, seed):
    torch.manual_seed(seed)
    layers = {
        "embed": torch.nn.Embedding(9, 4),
        "conv": torch.nn.Conv2d(3, 5, 2),
        "head": torch.nn.Linear(4, 9),
    }
    model = torch.nn.ModuleDict(layers).to(place, memory_format=torch.channels_last)
    model.head.weight = model.embed.weight
    return model


def assert_equal(state, expected):
    torch.testing.assert_close(dict(state), dict(expected), rtol=0, atol=0, check_device=False)


def shard(folder, state, index_name="model.safetensors.index.json"):
    weight_map = {name: f"part-{n % 2}-of-2.safetensors" for n, name in enumerate(state)}
    for file in set(weight_map.values()):
        part = {name: state[name].contiguous().clone() for name in state if weight_map[name] == file}
        save_file(part, folder / file)
    (folder / index_name).write_text(json.dumps({"metadata": {"total_size": 7}, "weight_map": weight_map}))


@pytest.mark.parametrize("writer", ["memferry", "safetensors"])
def test_a_tied_model_is_filled_in_place(device, place, path, writer):
    saved, model = tied_model(place, 0), tied_model(place, 1)
    if writer == "memferry":
        mf.save(path, saved.state_dict())
        assert_equal(load_file(path), saved.state_dict())
    else:
        save_model(saved, str(path))
        assert len(mf.inspect(path).names) < len(saved.state_dict())
    state = model.state_dict()
    assert mf.load(path, out=state) is state
    assert_equal(model.state_dict(), saved.state_dict())
    assert model.head.weight is model.embed.weight
    assert model.conv.weight.is_contiguous(memory_format=torch.channels_last)


def test_a_mismatch_is_listed_and_nothing_is_written(device, place, path):
    mf.save(path, {name: torch.ones(2) for name in ("fine", "long", "half", "extra", "more")})
    out = {
        name: torch.zeros(3 if name == "long" else 2, device=place)
        for name in ("fine", "long", "half", "lost")
    }
    out["half"] = out["half"].half()
    causes = (
        "missing from the file: 'lost'; unexpected in the file: 'extra', 'more'; not fitting: 'long'.*'half'"
    )
    with pytest.raises(ValueError, match=causes):
        mf.load(path, out=out)
    assert not any(tensor.any() for tensor in out.values())
    mf.load(path, out=out, names=["fine"])
    assert [bool(tensor.all()) for tensor in out.values()] == [True, False, False, False]


def test_autograd_learns_of_the_change(device, place, path):
    weight = torch.ones(2, device=place, requires_grad=True)
    mf.save(path, {"weight": weight})
    loss = (weight * weight).sum()
    mf.load(path, out=weight)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_a_module_is_no_target(cpu, path):
    mf.save(path, {})
    with pytest.raises(TypeError, match="state_dict"):
        mf.load(path, out=tied_model("cpu", 0))


@pytest.mark.parametrize("index_name", ["model.safetensors.index.json", "Other.SAFETENSORS.index.json"])
def test_a_sharded_folder(device, place, tmp_path, index_name):
    state, model = tied_model("cpu", 0).state_dict(), tied_model(place, 1)
    shard(tmp_path, state, index_name)
    assert_equal(mf.load(tmp_path, framework="torch"), state)
    mf.load(tmp_path / index_name, out=model.state_dict())
    assert_equal(model.state_dict(), state)
    assert (mf.inspect(tmp_path).names, mf.inspect(tmp_path).metadata) == (list(state), {"total_size": 7})
    (tmp_path / "part-1-of-2.safetensors").unlink()
    assert list(mf.load(tmp_path, names=["embed.weight"])) == ["embed.weight"]
    with pytest.raises(FileNotFoundError, match="part-1-of-2"):
        mf.load(tmp_path)


def test_shards_may_be_links_as_in_the_hub_cache(cpu, tmp_path):
    shard(tmp_path, {"a": torch.ones(1), "b": torch.ones(2)})
    files, snapshot = list(tmp_path.iterdir()), tmp_path / "snapshot"
    snapshot.mkdir()
    for file in files:
        (snapshot / file.name).symlink_to(file)
    assert list(mf.load(snapshot)) == ["a", "b"]


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        ('{"weight_map": {"a": "../outside.safetensors"}}', "not within its folder"),
        ('{"weight_map": {"a": "sub/../../outside.safetensors"}}', "not within its folder"),
        ('{"weight_map": {"a": "OUTSIDE"}}', "not within its folder"),
        ('{"weight_map": {"a": "a\\u0000"}}', "not within its folder"),
        ('{"weight_map": {"z": "part-0-of-2.safetensors"}}', "lacks tensor 'z'"),
        ('{"weight_map": {"a": 1}}', "no weight_map"),
        ("[", "not valid JSON"),
    ],
)
def test_a_bad_index_is_named(cpu, tmp_path, index, cause):
    folder, outside = tmp_path / "model", tmp_path / "outside.safetensors"
    folder.mkdir()
    shard(folder, {"a": torch.ones(1)})
    save_file({"a": torch.ones(1)}, outside)
    (folder / "model.safetensors.index.json").write_text(index.replace("OUTSIDE", str(outside)))
    with pytest.raises(mf.FormatError, match=cause) as caught:
        mf.load(folder)
    assert "index.json" in str(caught.value)


def test_a_shard_is_opened_once_however_it_is_spelt(cpu, tmp_path):
    name = "part\N{IDEOGRAPHIC SPACE}1.safetensors"
    save_file({key: torch.ones(1) for key in "abc"}, tmp_path / name)
    spellings = {"a": name, "b": f"./{name}", "c": f".//{name}"}
    (index := tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": spellings}))
    assert list(mf.load(index)) == ["a", "b", "c"]
    assert len(open_catalog(Place.of(index, None)).files) == 1


def test_a_folder_with_no_index_must_have_one_whole_file(cpu, tmp_path):
    with pytest.raises(mf.FormatError, match=r"no \.safetensors file"):
        mf.load(tmp_path)
    mf.save(tmp_path / "model-00001-of-00002.safetensors", {"a": torch.ones(1)})
    with pytest.raises(mf.FormatError, match="no one index"):
        mf.load(tmp_path)
    (tmp_path / "model-00001-of-00002.safetensors").rename(tmp_path / "adapter.safetensors")
    assert list(mf.load(tmp_path)) == ["a"]
    mf.save(tmp_path / "second.safetensors", {})
    with pytest.raises(mf.FormatError, match=r"adapter\.safetensors, second"):
        mf.load(tmp_path)


def test_the_example_gets_the_outputs_of_transformers(monkeypatch):
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "100")  # the Hub's client overflows on a huge one
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.get_hf_file_metadata(
            hub.hf_hub_url("sentence-transformers/all-MiniLM-L6-v2", "config.json"), timeout=100
        )
    except Exception as error:  # its class depends on the HTTP library that the Hub's client has
        pytest.skip(f"the Hugging Face Hub cannot be reached: {error}")
    finished = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True)
    assert "exactly those of from_pretrained" in finished.stdout, finished.stderr
