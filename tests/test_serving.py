"""Real daemons against transformers."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoTokenizer

from tensorherd import Client
from tests.support.cases import mostly_long
from tests.support.models import GPT2, SMOL, assert_says_what_transformers_says, greedy, hub_folder, random_prompts
from tests.support.waiting import shards, usage, wait_for

LENGTHS = [1, 2, 3, 5, 8, 15, 16, 17, 23, 31, 33, 47, 64, 90, 130, 300]
STORY = (
    "The lighthouse keeper climbed the stairs each evening, counted the ships, and wrote their names in a book. "
    "In 1911 a storm took the lamp; she rowed 3 miles for oil, and came back before dark. "
)


@pytest.mark.parametrize(("name", "stages"), mostly_long(itertools.product([SMOL, GPT2], [1, 2, 3]), (SMOL, 3)))
def test_a_real_model_says_what_transformers_says_alone_and_among_sixteen(client, name, stages):
    model = client.deploy(name, stages=stages)
    assert len({shard.node for shard in shards(model)}) == stages
    story = AutoTokenizer.from_pretrained(hub_folder(name)).encode(STORY * 9)
    prompts = [story[at : at + length] for at, length in enumerate(LENGTHS)]
    assert_says_what_transformers_says(model, hub_folder(name), prompts)


KINDS = ["gemma3_text", "qwen3_moe", "qwen3_next"]


@pytest.mark.parametrize(
    ("kind", "stages"), mostly_long(itertools.product(KINDS, [1, 2, 3]), *zip(KINDS, [1, 2, 3], strict=True))
)
def test_windows_experts_and_recurrence_do_too(client, share, kind, stages):
    model = client.deploy(f"share:{kind}", stages=stages)
    assert_says_what_transformers_says(model, share / kind, random_prompts(LENGTHS))


@pytest.mark.parametrize("kind", ["llama", "qwen3_next"])
def test_preemption_changes_no_answer(client, share, kind):
    model = client.deploy(f"share:{kind}", stages=2, max_context=64, kv_tokens=112, step_tokens=24)
    prompts = random_prompts([9, 14, 20, 30, 11, 5])
    assert_says_what_transformers_says(model, share / kind, prompts, [30] * 6)
    options = {"max_tokens": 30, "temperature": 1, "seed": 3, "frequency_penalty": 0.5, "ignore_eos": True}
    alone = [model.generate(prompt, **options) for prompt in prompts]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda prompt: model.generate(prompt, **options), prompts)) == alone
    wait_for(lambda: usage(model).preemptions > 0)


@pytest.mark.parametrize(("codec", "compresses"), [("planes", True), ("gzip", True), ("none", False)])
def test_the_codec_changes_the_bytes_on_the_link_and_not_the_answer(client, share, codec, compresses):
    model = client.deploy("share:llama", stages=2, compression=codec, compression_min_size=0, prefix_cache=False)
    assert_says_what_transformers_says(model, share / "llama", random_prompts([200]))
    traffic = wait_for(lambda: (each := shards(model)[0].traffic).raw_bytes >= 2 * 200 * 72 * 4 and each)
    assert (traffic.wire_bytes < traffic.raw_bytes) == compresses


def test_replicas_share_the_requests(client):
    model = client.deploy("share:llama", replicas=3)
    streams = [model.stream([5], ignore_eos=True) for _ in range(3)]
    assert len({next(stream).token_ids[0] for stream in streams}) == 1
    replicas = wait_for(
        lambda: (all_ := client.status().deployment("llama").replicas) and all(r.usage.running for r in all_) and all_
    )
    assert len({replica.shards[0].node for replica in replicas}) == 3


def test_a_second_turn_and_a_repetitive_answer_are_the_same_with_less_work(client, cluster, share):
    model, [prompt] = client.deploy("share:gemma3_text", stages=2), random_prompts([70])
    plain = client.deploy("share:gemma3_text", name="plain", stages=1, prefix_cache=False, speculation=False)
    first = model.generate(prompt, max_tokens=150, temperature=0, ignore_eos=True)
    assert (first.token_ids, first.cached_tokens) == (greedy(share / "gemma3_text", prompt, 150)[0], 0)
    for options in ({"temperature": 0}, {"seed": 3, "top_k": 2, "frequency_penalty": -0.5}):
        options |= {"max_tokens": 60, "ignore_eos": True, "logprobs": True}
        found, expected = (each.generate([*prompt, *first.token_ids, 9], **options) for each in (model, plain))
        assert (found.token_ids, found.logprobs) == (expected.token_ids, expected.logprobs)
        assert (found.cached_tokens, expected.cached_tokens) == (208, 0)
    wait_for(lambda: usage(model).accepted_tokens > 20)
    assert not usage(plain).guessed_tokens
    with Client(client.create_token("another-caller", "infer")) as other:
        assert other.model(model.name).generate(prompt, max_tokens=1).cached_tokens == 0


def test_a_prompt_goes_to_the_replica_that_has_its_beginning_and_new_weights_forget_it(client):
    model, prompts = client.deploy("share:llama", replicas=2), random_prompts([200, 201, 202])
    for cached in (0, 192):
        assert [model.generate(each, max_tokens=1).cached_tokens for each in prompts] == [cached] * 3
    model.update(model="share:qwen2")
    assert model.generate(prompts[0], max_tokens=1).cached_tokens == 0


@pytest.mark.parametrize(
    ("activations", "size", "error"), [("bf16", 0.5, 0.02), ("int8", (72 + 2 * 3) / (72 * 4) + 0.001, 0.05)]
)
def test_rounded_activations_are_smaller_and_close(client, share, activations, size, error):
    model, [prompt] = client.deploy("share:llama", stages=2, activations=activations), random_prompts([200])
    [found] = model.generate(prompt, max_tokens=1, temperature=0, logprobs=True).logprobs
    assert 0 < abs(found - greedy(share / "llama", prompt, 1)[1][0]) < error
    traffic = wait_for(lambda: (each := shards(model)[0].traffic).raw_bytes >= 200 * 72 * 4 and each)
    assert traffic.wire_bytes <= size * traffic.raw_bytes
