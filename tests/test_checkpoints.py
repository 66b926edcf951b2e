import contextlib
import json
import shutil
import zipfile

import pytest
import torch
from huggingface_hub import constants
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from tensorherd import BadData, InvalidRequest, NotFound, TensorherdError, Unavailable, UnsupportedModel
from tensorherd.client.sources import open_path
from tensorherd.weights import pickles
from tensorherd.weights.checkpoint import INDEX, SINGLE, Checkpoint, Layout
from tensorherd.weights.folder import Folder, shared_folder
from tensorherd.weights.hub import HubRepository
from tensorherd.weights.source import read_tensors
from tensorherd.wire.tensors import to_bytes
from tests.support.hub import Hub
from tests.support.models import tiny_model


@pytest.fixture
def folder(share, tmp_path):
    return shutil.copytree(share / "llama", tmp_path / "m")


@pytest.fixture
def local_hub(hub, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    return hub


def opened(folder):
    return Checkpoint(Layout(Folder(folder, "m")), pickles.header)


def test_the_hub_is_read_by_range_at_a_revision_with_the_token(local_hub, tmp_path, share, monkeypatch):
    tiny_model("llama", seed=5).save_pretrained(tmp_path, max_shard_size="200KB")
    local_hub.add("org/m", share / "llama")
    commit, local_hub.token = local_hub.add("org/m", tmp_path, "refs/pr/1"), "hf_secret"
    monkeypatch.setenv("HF_TOKEN", "hf_other")
    with pytest.raises(NotFound, match="HF_TOKEN"):
        HubRepository("org/m@refs/pr/1", 5)
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    repository = HubRepository("org/m@refs/pr/1", 5)
    checkpoint, name = Checkpoint(Layout(repository)), "model.layers.1.mlp.up_proj.weight"
    local_hub.served, local_hub.failures = 0, 2
    [data] = read_tensors(checkpoint, [name])
    file = json.loads((tmp_path / INDEX).read_text())["weight_map"][name]
    assert data == to_bytes(load_file(tmp_path / file)[name])
    assert (repository.commit, local_hub.served) == (commit, len(data))


def test_an_unknown_model_a_bad_name_and_a_dead_hub_are_told_apart(local_hub):
    with pytest.raises(NotFound, match="org/none is not on the Hub"):
        HubRepository("org/none", 5)
    with pytest.raises(InvalidRequest):
        HubRepository("../../api/whoami", 5)
    local_hub.failures = 99
    with pytest.raises(Unavailable, match="503"):
        HubRepository("org/m", 5)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-10], "truncated"),
        (lambda data: data[:100], "truncated"),
        (lambda _: b"", "truncated"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (lambda data: data.replace(b'"F32"', b'"F16"', 1), "impossible size"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(folder, damage, message):
    (folder / SINGLE).write_bytes(damage((folder / SINGLE).read_bytes()))
    with pytest.raises(BadData, match=message):
        opened(folder)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.recursive(
        st.integers(-1, 9) | st.sampled_from(["F32", None]),
        lambda inner: (
            st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["dtype", "shape", "data_offsets"]), inner)
        ),
    )
)
def test_any_header_is_read_or_refused(tmp_path, entry):
    header = json.dumps({"t": entry}).encode()
    (tmp_path / SINGLE).write_bytes(len(header).to_bytes(8, "little") + header + bytes(16))
    try:
        assert opened(tmp_path).tensors["t"].size <= 16
    except TensorherdError as error:
        assert isinstance(error, BadData)


@pytest.mark.parametrize("file", ["absent.safetensors", "../m/other.safetensors"])
def test_an_index_must_name_files_in_its_folder(folder, file):
    (folder / SINGLE).rename(folder / "other.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": {"lm_head.weight": file}}))
    with pytest.raises(BadData, match="not among its files"):
        opened(folder)


def test_gguf_is_refused_by_name(tmp_path):
    (tmp_path / "model.Q4.gguf").write_bytes(b"GGUF")
    with pytest.raises(UnsupportedModel, match="GGUF"):
        opened(tmp_path)


def test_a_file_that_changes_under_a_reader_is_noticed(folder):
    checkpoint = opened(folder)
    before = Folder(folder, "m").identity
    tiny_model("llama", seed=1).save_pretrained(folder)
    with pytest.raises(BadData, match="changed"):
        checkpoint.read("lm_head.weight", 0, 4)
    assert Folder(folder, "m").identity != before


@pytest.mark.parametrize("name", ["..", "../etc", "/etc", "llama/../..", "", "a\0b"])
def test_a_shared_name_cannot_leave_its_directory(share, name):
    with pytest.raises(InvalidRequest, match="inside the --share directory"):
        shared_folder(share, f"share:{name}")


@pytest.mark.parametrize("name", ["org/m", "org/m@dev", "org/m@c1", "models--org--m", "models--org--m/snapshots/c1"])
def test_a_shared_directory_may_be_a_hub_cache(folder, tmp_path, name):
    repository = tmp_path / "cache/models--org--m"
    for commit in ("c0", "c1"):
        (repository / "snapshots" / commit).mkdir(parents=True)
    for file in folder.iterdir():
        (repository / "snapshots/c1" / file.name).symlink_to(file)
    (repository / "refs").mkdir()
    for branch in ("main", "dev"):
        (repository / "refs" / branch).write_text("c1")
    assert shared_folder(tmp_path / "cache", f"share:{name}").identity == Folder(folder, "m").identity
    with pytest.raises(NotFound, match="no revision 'c2'"):
        shared_folder(tmp_path / "cache", "share:org/m@c2")


def test_a_pickled_checkpoint_is_read_by_ranges_with_its_ties(tmp_path):
    base = torch.randn(6, 4)
    tensors = {"a": base, "tied": base, "view": base[2:], "half": torch.randn(3).bfloat16(), "none": torch.zeros(0)}
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    checkpoint = opened(tmp_path)
    assert list(read_tensors(checkpoint, list(tensors))) == list(map(to_bytes, tensors.values()))
    assert {name: info.alias for name, info in checkpoint.tensors.items() if info.alias} == {"tied": "a"}


def test_a_pickle_that_was_zipped_again_is_not_read_at_the_offsets_that_torch_assumes(tmp_path):
    tensors = {name: torch.randn(50) for name in "abc"}
    torch.save(tensors, tmp_path / "saved")
    with zipfile.ZipFile(tmp_path / "saved") as old, zipfile.ZipFile(tmp_path / "pytorch_model.bin", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert list(read_tensors(open_path(tmp_path), list(tensors))) == list(map(to_bytes, tensors.values()))


def test_the_hubs_storage_is_asked_directly_and_never_shown_the_token(local_hub, share, monkeypatch):
    with contextlib.closing(Hub()) as storage:
        monkeypatch.setenv("HF_TOKEN", "hf_secret")
        local_hub.add("org/m", share / "llama")
        storage.revisions, local_hub.storage = local_hub.revisions, storage.url
        checkpoint = Checkpoint(Layout(HubRepository("org/m", 5)))
        asked = len(local_hub.tokens_seen)
        assert list(read_tensors(checkpoint, list(checkpoint.tensors)))
        assert (len(local_hub.tokens_seen), set(storage.tokens_seen)) == (asked, {None})
