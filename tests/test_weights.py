"""`client.weights` and the `weights` commands, on a cluster that comes to no harm."""

import asyncio
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tensorherd import (
    AlreadyExists,
    AsyncClient,
    BadData,
    Client,
    DoesNotFit,
    InUse,
    InvalidRequest,
    NotFound,
    PermissionDenied,
    UnsupportedModel,
)
from tensorherd.client.lease import leased
from tensorherd.store.tally import Tally
from tensorherd.v1.catalog_pb2 import LeaseRequest
from tensorherd.v1.store_pb2 import GetRequest
from tests.support.command import fails, run, succeeds
from tests.support.models import GPT2, SMOL, greedy, hub_folder, tiny_model
from tests.support.waiting import shards, wait_for
from tests.support.weights import bits, copies_held, counted, random_weights, size_of, stepped

PROMPT = [5, 6, 7]


@pytest.fixture
def uncached(cluster):
    """A client that has nothing but the cluster."""
    with Client(cluster.token, disk=0) as connected:
        yield connected


def says_what_transformers_says(model, folder):
    return model.generate(PROMPT, max_tokens=5, ignore_eos=True).token_ids == greedy(folder, PROMPT, 5)[0]


def test_odd_tensors_come_back_as_they_went_in(client, uncached, tmp_path):
    base = torch.randn(700, 900)
    tensors = {
        "base": base,
        "tied": base,
        "transposed": base.T,
        "strided": base[1::2, 3::5],
        "expanded": torch.randn(1, 3).expand(4, 3),
        "empty": torch.zeros(0, 3),
        "scalar": torch.tensor(2.5, dtype=torch.float64),
        "fp8": torch.randn(33).to(torch.float8_e4m3fn),
        "mask": torch.rand(9) > 0.5,
        "trained": torch.nn.Parameter(torch.tensor([torch.nan, -0.0])),
        "../名前": torch.arange(5),
    }
    assert client.weights.publish("odd", tensors) == 1
    loaded = uncached.weights.load("herd:odd")
    assert bits(loaded) == bits(tensors)
    assert loaded["tied"] is loaded["base"]
    assert bits(load_file(uncached.weights.pull("herd:odd", tmp_path) / "model.safetensors")) == bits(tensors)


def test_names_and_slices_fetch_only_their_chunks(client, uncached):
    client.weights.publish("parts", weights := random_weights(24))
    described = uncached.weights.info("herd:parts@1")
    assert (described.tensors["w1"].shape, described.size) == (weights["w1"].shape, size_of(weights))
    assert uncached.weights.stats().client["peer_bytes"] == 0
    loaded = uncached.weights.load("herd:parts", slices={"w1": (slice(1000, 1100), slice(3, None, 2))})
    assert bits(loaded) == bits({"w1": weights["w1"][1000:1100, 3::2]})
    assert uncached.weights.stats().client["peer_bytes"] == 4 * 2**20
    assert bits(uncached.weights.load("herd:parts", names=["w2"])) == bits({"w2": weights["w2"]})
    assert uncached.weights.stats().client["peer_bytes"] == 4 * 2**20 + weights["w2"].nbytes


def test_a_step_costs_the_publisher_and_every_receiver_a_difference(cluster, client, tmp_path, monkeypatch):
    client.weights.publish("tuned", old := random_weights(12, seed=7), keep=1)
    client.weights.prefetch("herd:tuned")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    reader = Client(cluster.token)
    reader.weights.load("herd:tuned")
    before = [counted(client, "wire_bytes"), *(each.weights.stats().client["wire_bytes"] for each in (client, reader))]
    assert client.weights.publish("tuned", new := stepped(old)) == 2
    client.weights.prefetch("herd:tuned")
    assert bits(reader.weights.load("herd:tuned")) == bits(new)
    costs = [cost - before[0][name] for name, cost in counted(client, "wire_bytes").items()]
    costs += [
        each.weights.stats().client["wire_bytes"] - cost
        for each, cost in zip((client, reader), before[1:], strict=True)
    ]
    assert 0 < min(costs) <= max(costs) <= 0.04 * size_of(new)


def test_keep_bounds_the_versions_but_spares_one_in_use(client, tmp_path):
    def numbers():
        return [int(each.version) for each in client.weights.list() if each.name == "herd:kept"]

    (first := tiny_model("llama", seed=1)).save_pretrained(tmp_path)
    client.weights.publish("kept", first, keep=2)
    model = client.deploy("herd:kept")
    for seed in (2, 3, 4):
        client.weights.publish("kept", tiny_model("llama", seed=seed).state_dict(), base="herd:kept@1")
    assert numbers() == [1, 3, 4]
    assert says_what_transformers_says(model, tmp_path)
    with pytest.raises(InUse, match="deployment kept"):
        client.weights.remove("herd:kept")
    with pytest.raises(NotFound, match="no version 2; it has 1, 3, 4"):
        client.weights.load("herd:kept@2")
    model.undeploy()
    wait_for(lambda: numbers() == [3, 4])
    client.weights.remove("herd:kept")
    assert client.weights.publish("kept", random_weights(1)) == 5
    assert [each.keep for each in client.weights.list() if each.name == "herd:kept"] == [0]


@pytest.mark.parametrize(("ack", "at_once"), [("one", 1), ("quorum", 2), ("all", 3)])
def test_a_write_returns_with_the_copies_asked_for_and_the_rest_follow(client, ack, at_once):
    client.weights.publish(ack, random_weights(seed=10 + at_once), copies=3, ack=ack)
    assert copies_held(client, ack) >= at_once
    wait_for(lambda: copies_held(client, ack) == 3)


def test_two_publishers_of_one_name_make_two_whole_versions(cluster, uncached):
    both = [random_weights(seed=20), random_weights(seed=21)]
    with ThreadPoolExecutor() as pool:
        numbers = list(pool.map(lambda weights: Client(cluster.token).weights.publish("race", weights), both))
    assert sorted(numbers) == [1, 2]
    assert [bits(uncached.weights.load(f"herd:race@{number}")) for number in numbers] == list(map(bits, both))


def test_a_model_brings_its_tokenizer_and_a_pull_opens_in_transformers(client, tmp_path):
    original = tiny_model("llama", vocab_size=49152, tie_word_embeddings=True)
    original.save_pretrained(tmp_path / "saved")
    AutoTokenizer.from_pretrained(hub_folder(SMOL)).save_pretrained(tmp_path / "saved")
    client.weights.publish("whole", AutoModelForCausalLM.from_pretrained(tmp_path / "saved"))
    model = client.deploy("herd:whole")
    assert says_what_transformers_says(model, tmp_path / "saved")
    assert model.chat([{"role": "user", "content": "Hi"}], max_tokens=2).token_ids
    assert shards(model)[0].progress.total_bytes == 4 * original.num_parameters()
    pulled = client.weights.pull("herd:whole", tmp_path / "pulled")
    assert bits(AutoModelForCausalLM.from_pretrained(pulled).state_dict()) == bits(original.state_dict())
    assert AutoTokenizer.from_pretrained(pulled).chat_template
    with pytest.raises(AlreadyExists):
        client.weights.pull("herd:whole", pulled)


@pytest.mark.parametrize("form", ["indexed", "pickled", "old pickle", "shared pickle"])
def test_a_checkpoint_deploys_in_each_format(client, share, tmp_path, form):
    original, folder = tiny_model("llama"), share / "pickled" if form == "shared pickle" else tmp_path
    if form == "indexed":
        original.save_pretrained(folder, max_shard_size="200KB")
    else:
        original.config.save_pretrained(folder)
        torch.save(
            original.state_dict(), folder / "pytorch_model.bin", _use_new_zipfile_serialization="old" not in form
        )
    named = "share:pickled" if form == "shared pickle" else folder
    assert says_what_transformers_says(client.deploy(named, name="formed"), share / "llama")
    before = client.weights.list()
    client.deploy(named, name="formed")
    assert [(each.name, each.version) for each in client.weights.list()] == [(b.name, b.version) for b in before]


def test_a_tokenizer_is_inherited_whole_or_not_at_all(client, share, tmp_path):
    own = shutil.copytree(share / "llama", tmp_path / "own")
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(f"{hub_folder(GPT2)}/{name}", own)
    client.weights.publish("own-words", own, base=hub_folder(SMOL))
    assert "tokenizer.json" not in client.weights.info("herd:own-words").files
    client.weights.publish("borrowed-words", share / "llama", base=hub_folder(SMOL))
    assert "tokenizer.json" in client.weights.info("herd:borrowed-words").files


def test_a_flipped_bit_in_a_pickle_is_found(client, tmp_path):
    torch.save(random_weights(1), file := tmp_path / "w.pt")
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    with pytest.raises(BadData, match="is damaged"):
        client.weights.publish("flipped", file)


def test_a_shared_file_that_changes_is_a_new_model_and_never_a_stale_one(client, share, uncached):
    folder = shutil.copytree(share / "llama", share / "changing")
    before, file = uncached.weights.load("share:changing"), folder / "model.safetensors"
    stamp, data = file.stat(), bytearray(file.read_bytes())
    data[-5000] ^= 1
    file.write_bytes(data)
    os.utime(file, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert bits(uncached.weights.load("share:changing")) == bits(load_file(file)) != bits(before)


def test_a_shared_file_that_changes_during_a_load_fails_it(share, uncached):
    (folder := share / "moving").mkdir()
    save_file(random_weights(96), folder / "model.safetensors")
    with pytest.raises(BadData, match="changed"):
        uncached.weights.load("share:moving", progress=lambda *_: (folder / "model.safetensors").touch())


def test_a_load_that_bypasses_the_cache_leaves_nothing_in_it(client, share):
    shutil.copytree(share / "llama", share / "bypassed")
    client.weights.info("share:bypassed")
    before = client.weights.stats().total
    assert says_what_transformers_says(client.deploy("share:bypassed", cache=False), share / "llama")
    size = size_of(client.weights.load("share:bypassed", cache=False))
    after = client.weights.stats().total
    assert after["origin_bytes"] - before["origin_bytes"] >= 2 * size
    assert after["disk_bytes"] - before["disk_bytes"] < size / 10


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def without_a_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, folder / "model.safetensors")


def replaced_by(name, write):
    def damage(folder):
        (folder / "model.safetensors").unlink()
        write(folder / name)

    return damage


def index_of(file):
    return replaced_by(
        "model.safetensors.index.json", lambda to: to.write_text(json.dumps({"weight_map": {"a": file}}))
    )


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (lambda folder: os.truncate(folder / "model.safetensors", 99999), BadData, "is truncated"),
        (replaced_by("pytorch_model.bin", lambda to: to.write_bytes(b"PK\3\4")), BadData, "is truncated"),
        (replaced_by("pytorch_model.bin", lambda to: to.write_text("version https://git-lfs")), BadData, "Git LFS"),
        (index_of("absent.safetensors"), BadData, "names 'absent.safetensors'"),
        (index_of("../other.safetensors"), BadData, "leaves its folder"),
        (without_a_tensor, BadData, "lacks the tensor model.norm.weight"),
        (
            replaced_by("pytorch_model.bin", lambda to: torch.save({"a": Payload()}, to)),
            BadData,
            r"holds code \(.*mkdir",
        ),
        (replaced_by("model.gguf", lambda to: to.write_bytes(b"GGUF")), UnsupportedModel, "GGUF"),
    ],
)
def test_a_bad_checkpoint_is_refused_with_the_cause_and_leaves_nothing(
    client, share, tmp_path, monkeypatch, damage, error, message
):
    monkeypatch.chdir(tmp_path)
    damage(folder := shutil.copytree(share / "llama", share / tmp_path.name))
    for named in (folder, f"share:{tmp_path.name}"):
        with pytest.raises(error, match=message):
            client.deploy(named, name="bad")
    assert "herd:deploy-bad" not in [each.name for each in client.weights.list()]
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda w: w.publish("../up", random_weights(1)), InvalidRequest, "not a name"),
        (lambda w: w.publish("x", {}), InvalidRequest, "no tensors"),
        (lambda w: w.publish("x", {"step": 3}), InvalidRequest, "step is a int"),
        (lambda w: w.publish("x", "./absent"), NotFound, "no file or folder"),
        (lambda w: w.publish("x", random_weights(1), copies=4), DoesNotFit, "needs 4 connected workers"),
        (lambda w: w.publish("x", random_weights(1), ack="most"), InvalidRequest, "ack"),
        (lambda w: w.load("herd:absent"), NotFound, "no set of weights"),
        (lambda w: w.load("herd:x@latest"), InvalidRequest, "not a version"),
        (lambda w: w.load("share:llama", ["lm_head.wieght"]), NotFound, "did you mean 'lm_head.weight'"),
        (lambda w: w.load("share:llama", slices={"lm_head.weight": 999}), InvalidRequest, "has the shape"),
        (lambda w: w.prefetch("share:llama", ["worker-9"]), NotFound, "no worker is named"),
        (lambda w: w.remove("absent"), NotFound, "holds no"),
    ],
)
def test_a_mistake_is_named(client, mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(client.weights)


def test_workers_serve_an_operator_until_its_token_is_revoked(client):
    with pytest.raises(PermissionDenied):
        Client(client.create_token("reads", "infer")).weights.load("share:llama")
    operator = Client(client.create_token("brief-operator", "operator"))
    with leased(operator.connection, LeaseRequest(read="share:llama"), None, Tally()) as (grant, host):
        request, peer = GetRequest(key=grant.version.model.manifest[0]), next(iter(host.peers.by_id.values()))
        wait_for(lambda: peer.call("Get", request).chunk)
        client.revoke_token("brief-operator")
        with pytest.raises(PermissionDenied):
            wait_for(lambda: not peer.call("Get", request))


def test_the_async_client_has_the_store_too(cluster):
    async def round_trip(weights):
        async with AsyncClient(cluster.token) as client:
            number = await client.weights.publish("awaited", weights, progress=lambda *both: shown.append(both))
            return await client.weights.load(f"herd:awaited@{number}")

    shown, weights = [], random_weights(seed=30)
    assert bits(asyncio.run(round_trip(weights))) == bits(weights)
    assert shown[-1] == (size_of(weights),) * 2


def test_the_commands(cluster, share, tmp_path):
    def weights(*arguments):
        return succeeds("weights", *arguments, token=cluster.token)

    published = run("weights", "publish", "typed", share / "qwen2", "--copies", 3, "--keep", 2, token=cluster.token)
    assert (published.stdout, "KiB" in published.stderr) == ("herd:typed@1\n", True)
    assert "worker-2" in run("weights", "prefetch", "herd:typed", "--node", "worker-2", token=cluster.token).stderr
    assert "herd:typed" in weights("list")
    assert next(each for each in json.loads(weights("list", "--json")) if each["name"] == "herd:typed")["copies"] == 3
    assert "[331, 72]" in weights("info", "herd:typed")
    weights("pull", "herd:typed@1", tmp_path / "out")
    assert bits(load_file(tmp_path / "out/model.safetensors")) == bits(load_file(share / "qwen2/model.safetensors"))
    assert "(total)" in weights("stats")
    total = json.loads(weights("stats", "--json"))["total"]
    assert 0 < total["hit_rate"] < 1 and total["success_rate"] and total["mean_load_seconds"] and total["saved_bytes"]
    assert weights("remove", "herd:typed") == "Removed herd:typed@1.\n"
    assert "no set of weights" in fails("weights", "pull", "herd:typed", tmp_path / "again", token=cluster.token)
