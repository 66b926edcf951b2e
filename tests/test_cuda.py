"""Real daemons on one GPU, beside one on the CPU, against transformers and Gloo. No test here needs the Hub."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from tensorherd import LocalCluster
from tensorherd.collectives.distributed import DistributedGroup
from tensorherd.collectives.meeting import Meeting
from tensorherd.wire.compression import Compression
from tests.support.command import run
from tests.support.gpu import SEEING, needs_gpu
from tests.support.models import (
    TINY,
    VOCABULARY,
    assert_says_what_transformers_says,
    random_prompts,
    save_rounded,
    tiny_model,
)
from tests.support.ranks import assert_learns_as_under_gloo, run_ranks
from tests.support.trainers import loss_of, network, train
from tests.support.waiting import shards

pytestmark = [needs_gpu, pytest.mark.long]
GPU, PROMPTS = "cuda:0", random_prompts([1, 5, 17, 40, 130, 300])
MIXED = "0@gpu-1,1@cpu,2-3@gpu-2"


@pytest.fixture(scope="module")
def cluster(share):
    gpus = [{"name": name, "device": GPU, "launcher": SEEING} for name in ("gpu-1", "gpu-2")]
    with LocalCluster([*gpus, {"name": "cpu", "role": ["serve", "store"]}], share=share, threads=1) as local:
        yield local
        assert not [line for name in ("gpu-1", "gpu-2") for line in local.workers[name].log.open() if "slowly" in line]


@pytest.mark.parametrize("kind", TINY)
def test_stages_on_gpus_and_a_cpu_say_what_transformers_says(client, share, kind):
    model = client.deploy(f"share:{kind}", shards=MIXED)
    assert [shard.device for shard in shards(model)] == [GPU, "cpu", GPU]
    assert_says_what_transformers_says(model, share / kind, PROMPTS)


@pytest.mark.parametrize(("kind", "other", "transport"), [("qwen3_moe", "gpu-2", "link"), ("llama", "cpu", "gloo")])
def test_tensor_ranks_do_too(client, share, kind, other, transport):
    model = client.deploy(f"share:{kind}", shards=f"0-3@gpu-1+{other}", transport=transport)
    assert_says_what_transformers_says(model, share / kind, PROMPTS)


@pytest.mark.parametrize("bits", ["int8", "int4"])
def test_quantised_weights_do_too(client, tmp_path, bits):
    save_rounded(tmp_path, bits)
    assert_says_what_transformers_says(client.deploy("share:llama", quantize=bits, nodes=["gpu-1"]), tmp_path, PROMPTS)


def test_a_seed_gives_the_same_answer_on_a_gpu_as_on_a_cpu(client):
    asked = [{"top_p": 0.8}, {"top_k": 5}, {"min_p": 0.1}, {}, {"repetition_penalty": 1.2}, {"temperature": 0}]
    common = {"max_tokens": 20, "seed": 3, "temperature": 0.9, "ignore_eos": True}

    def answers(node):
        model = client.deploy("share:llama", name=node, nodes=[node])
        with ThreadPoolExecutor(len(asked)) as pool:
            return list(pool.map(lambda own: model.generate(PROMPTS[2] * 2, **common | own).token_ids, asked))

    assert answers("gpu-1") == answers("cpu")


def test_a_checkpoint_in_bfloat16_runs_in_it_on_the_gpu_and_is_close(client, share):
    (reference := tiny_model("qwen2").bfloat16()).save_pretrained(share / "narrow")
    [[planned]] = (each.shards for each in client.plan("share:narrow", require_device="cuda").replicas)
    assert planned.dtype == "bfloat16"
    model = client.deploy("share:narrow", require_device="cuda")
    out = model.generate(PROMPTS[3], max_tokens=12, temperature=0, ignore_eos=True, logprobs=True)
    expected = reference.float()(torch.tensor([PROMPTS[3] + out.token_ids])).logits[0, -13:-1].log_softmax(-1)
    assert out.logprobs == pytest.approx(expected[range(12), out.token_ids].tolist(), abs=0.15)


SIZES = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4}
TEXT = {"input_ids": torch.tensor(random_prompts([9, 9])), "attention_mask": torch.ones(2, 9, dtype=torch.int64)}
T5 = {"d_model": 48, "d_ff": 64, "d_kv": 12, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}


@pytest.mark.parametrize(
    ("name", "sizes", "inputs"),
    [
        ("BertForMaskedLM", SIZES | {"vocab_size": VOCABULARY}, TEXT),
        ("ViTForImageClassification", SIZES | {"image_size": 32}, {"pixel_values": torch.rand(3, 3, 32, 32)}),
        (
            "T5ForConditionalGeneration",
            T5 | {"vocab_size": VOCABULARY},
            TEXT | {"decoder_input_ids": TEXT["input_ids"]},
        ),
    ],
)
def test_models_that_are_not_flat_give_what_transformers_gives(client, share, name, sizes, inputs):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    (reference := kind(kind.config_class(**sizes)).eval()).save_pretrained(share / name)
    model = client.deploy(f"share:{name}", shards=MIXED)
    torch.testing.assert_close(model.forward(**inputs)["logits"], reference(**inputs).logits, rtol=0, atol=2e-3)


def test_ddp_and_fsdp_on_a_gpu_learn_what_they_learn_under_gloo(cluster):
    assert_learns_as_under_gloo(cluster.token, "cuda", SEEING)


def test_a_checkpoint_of_shards_on_a_gpu_is_restored_at_another_world_size(cluster, client):
    for size, steps in ((2, 3), (3, 6)):
        run_ranks(cluster.token, size, "resumed", "on-gpu", steps, "cuda", launcher=SEEING)
    found, expected = network(GPU), network()
    train(expected, torch.optim.Adam(expected.parameters(), 0.01), range(6))
    assert (
        client.checkpoints("on-gpu").restore({"model": found, "optimizer": torch.optim.Adam(found.parameters())}) == 6
    )
    torch.testing.assert_close(found.cpu().state_dict(), expected.state_dict(), rtol=1e-3, atol=1e-3)


def test_a_parameter_server_takes_gradients_from_a_gpu(client):
    model, expected = network(GPU), network()
    train(expected, torch.optim.SGD(expected.parameters(), 0.1), [0])
    (server := client.parameters("of-gpu", optimizer={"name": "sgd", "lr": 0.1})).init(model.state_dict())
    loss_of(model, 0).backward()
    server.push({name: each.grad for name, each in model.named_parameters()})
    torch.testing.assert_close(server.pull()[0], dict(expected.state_dict()))
    client.remove_parameters("of-gpu")


def test_a_job_has_a_gpu_only_if_it_asks_for_one(client, tmp_path):
    command = ["python", "-c", "import torch; print(torch.cuda.device_count())"]
    for gpus in (0, 1):
        assert (
            client.jobs.wait(job := client.jobs.submit(command, workdir=tmp_path, gpus=gpus), 90).state == "succeeded"
        )
        assert [line.text for line in client.jobs.logs(job)][-1] == str(gpus)


def test_doctor_finds_nothing_wrong_with_the_drivers(cluster):
    findings = json.loads(run("doctor", "--json", token=cluster.token).stdout)
    assert {each["level"] for each in findings if each["check"] == "drivers"} == {"ok"}


def test_nccl_meets_and_reduces_in_a_group_of_one():
    """It refuses two ranks on one GPU."""
    group = DistributedGroup(Meeting(1, 0, 1, lambda *_: None, math.inf), Compression("none"), "nccl", "127.0.0.1")
    group.all_reduce(tensor := torch.arange(6.0, device=GPU).view(2, 3))
    assert [each.tolist() for each in group.all_gather(tensor)] == [[[0, 1, 2], [3, 4, 5]]]
    group.close()
