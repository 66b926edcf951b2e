"""Real peaks against what the plan promised, on workers too small for the model."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorherd import DoesNotFit, LocalCluster
from tests.support.cases import mostly_long
from tests.support.models import SMOL, SMOL_360, assert_says_what_transformers_says, hub_folder, random_prompts
from tests.support.processes import shard_peak
from tests.support.waiting import shards, wait_for

BUDGET = 650 * 2**20


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(workers=2, memory=BUDGET) as local:
        yield local


@pytest.mark.long
def test_a_model_too_large_for_either_worker_runs_on_both_and_each_takes_only_its_shard(cluster, client):
    with pytest.raises(DoesNotFit):
        client.deploy(SMOL_360, stages=1, max_context=512)
    model = client.deploy(SMOL_360, max_context=512, tensor_parallel=1)
    assert_says_what_transformers_says(model, hub_folder(SMOL_360), random_prompts([50]))
    assert len(shards(model)) == 2
    for shard in shards(model):
        assert shard.progress.total_bytes <= shard.progress.fetched_bytes <= 1.1 * shard.progress.total_bytes
        assert shard.memory_bytes < 0.9 * BUDGET and shard_peak(cluster.workers[shard.node]) < BUDGET


@pytest.mark.long
def test_a_model_larger_than_all_its_memory_streams_from_disk(cluster, client):
    options = {"max_context": 512, "nodes": ["worker-1"], "loading": "streaming"}
    [planned] = client.plan(SMOL_360, **options).replicas[0].shards
    assert_says_what_transformers_says(client.deploy(SMOL_360, **options), hub_folder(SMOL_360), random_prompts([50]))
    assert planned.paged_bytes > 0 and planned.memory_bytes <= 0.9 * BUDGET
    assert shard_peak(cluster.workers["worker-1"]) < min(BUDGET, planned.memory_bytes + planned.process_bytes)


OPTIONS = [
    {"tensor_parallel": 2, "quantize": "int4"},
    {"stages": 1},
    {"stages": 2},
    {"dtype": "bfloat16", "max_context": 64},
]


@pytest.mark.parametrize(("options",), mostly_long(zip(OPTIONS), (OPTIONS[0],)), ids=str)
def test_at_full_context_and_a_full_batch_the_peak_is_within_the_plan(cluster, client, options):
    options = {"max_context": 256, "max_batch": 6, **options}
    context, options["kv_tokens"] = options["max_context"], 6 * options["max_context"] + 6 * 16
    [planned], model = client.plan(SMOL, **options).replicas, client.deploy(SMOL, **options)
    with ThreadPoolExecutor(6) as pool:
        outs = pool.map(lambda prompt: model.generate(prompt, ignore_eos=True), random_prompts([context - 12] * 6))
        assert [len(out.token_ids) for out in outs] == [12] * 6
    wait_for(lambda: all(shard.state == "ready" for shard in shards(model)))
    promised = sorted(shard.memory_bytes + shard.process_bytes for shard in planned.shards)
    for shard, most in zip(sorted(shards(model), key=lambda shard: shard.memory_bytes), promised, strict=True):
        assert shard_peak(cluster.workers[shard.node]) < most
