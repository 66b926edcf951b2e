"""What a caller can ask of a deployed model."""

import asyncio

import pytest
import torch
from transformers import AutoTokenizer

from tensorherd import AsyncClient, Client, InvalidRequest, LocalCluster, NotFound, Overloaded, TensorherdError
from tensorherd.client.blocking import Model
from tests.support.models import SMOL, greedy, hub_folder
from tests.support.waiting import usage, wait_for

HELLO = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def model(cluster):
    with Client(cluster.token) as client:
        yield client.deploy(SMOL, name="smol", stages=2, max_context=2048, max_batch=2, max_queue=1)
        client.undeploy("smol")


def test_chat_follows_the_template_and_ends_with_the_turn(model):
    tokenizer, out = AutoTokenizer.from_pretrained(hub_folder(SMOL)), model.chat(HELLO)
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert out.token_ids == greedy(hub_folder(SMOL), prompt, len(out.token_ids))[0]
    assert (out.finish_reason, out.token_ids[-1], out.prompt_tokens) == ("stop", tokenizer.eos_token_id, len(prompt))
    assert out.text == tokenizer.decode(out.token_ids[:-1])
    assert "Paris" in out.text


def test_a_stream_adds_up_to_the_answer_in_whole_characters(model):
    prompt, options = "🦙🦙🦙🦙🦙🦙🦙🦙", {"max_tokens": 12, "temperature": 0}
    pieces, whole = list(model.stream(prompt, **options)), model.generate(prompt, **options)
    assert "".join(piece.text for piece in pieces) == whole.text
    assert "🦙" in [piece.text for piece in pieces]
    assert [piece.finish_reason for piece in pieces] == [None] * 11 + ["length"]


def test_an_answer_ends_before_its_stop_string(model):
    whole = model.generate("1, 2, 3, 4,", max_tokens=20)
    stopped = model.generate("1, 2, 3, 4,", max_tokens=20, stop=["never", ", 7"])
    assert (stopped.text, stopped.finish_reason) == (whole.text.partition(", 7")[0], "stop")
    assert stopped.text == " 5, 6"


def test_a_seed_repeats_an_answer_and_no_seed_does_not(model):
    def sampled(**options):
        return model.generate("Once upon", max_tokens=16, temperature=1.2, ignore_eos=True, **options).token_ids

    assert sampled(seed=1) == sampled(seed=1) != sampled(seed=2)
    assert sampled() != sampled()
    assert sampled(top_k=1) == model.generate("Once upon", max_tokens=16).token_ids


def test_an_answer_ends_where_the_context_does(client):
    out = client.deploy("share:llama", max_context=40).generate([5] * 30, max_tokens=1000, ignore_eos=True)
    assert (len(out.token_ids), out.finish_reason, out.text) == (10, "length", "")
    with pytest.raises(InvalidRequest, match="no tokenizer"):
        client.model("llama").generate("text")


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([5] * 2048, {}, "too long: 2048 tokens, where the context holds 2048"),
        ([5, 49152], {}, "token id 49152 is out of range"),
        ([-1], {}, "token id -1 is out of range"),
        ("Hi", {"temperature": -1}, "temperature must be from 0"),
        ("Hi", {"temperature": float("nan")}, "temperature"),
        ("Hi", {"top_p": 1.5}, "top_p"),
        ("Hi", {"top_k": -2}, "top_k"),
        ("Hi", {"min_p": 2}, "min_p"),
        ("Hi", {"max_tokens": 0}, "max_tokens"),
        ("Hi", {"repetition_penalty": 0}, "repetition_penalty"),
        ("Hi", {"stop": ""}, "stop"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_request_is_refused_and_harms_nothing(model, prompt, options, message):
    with pytest.raises(InvalidRequest, match=message):
        model.generate(prompt, **options)
    assert len(model.generate("Hi", max_tokens=1).token_ids) == 1


def test_a_full_queue_refuses_and_callers_that_leave_free_their_pages(model, cluster):
    async def crowd():
        async with AsyncClient(cluster.token) as client:
            calls = [asyncio.create_task(client.model("smol").generate("Hi", ignore_eos=True)) for _ in range(4)]
            [refused], others = await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.to_thread(wait_for, lambda: (usage(model).running, usage(model).waiting) == (2, 1))
            for call in others:
                call.cancel()
            await asyncio.to_thread(wait_for, lambda: not usage(model).kv_pages_used and not usage(model).waiting, 3)
            return refused.exception()

    error = asyncio.run(crowd())
    assert isinstance(error, Overloaded)
    assert error.retryable


def test_dropping_a_stream_frees_its_pages(model):
    stream = model.stream("Hi", ignore_eos=True)
    next(stream)
    wait_for(lambda: usage(model).kv_pages_used)
    del stream
    wait_for(lambda: not usage(model).kv_pages_used, 3)


def test_the_async_client_does_what_the_blocking_one_does(model, cluster):
    async def calls():
        async with AsyncClient(cluster.token) as client:
            smol, tiny = await client.model("smol"), await client.deploy("share:llama", name="awaited")
            streamed = [piece.text async for piece in smol.stream(HELLO)]
            assert "".join(streamed) == (await smol.chat(HELLO)).text == model.chat(HELLO).text
            assert len((await tiny.generate([5], max_tokens=3, ignore_eos=True)).token_ids) == 3
            await tiny.undeploy()
            with pytest.raises(NotFound):
                await client.model("awaited")

    asyncio.run(calls())
    blocking, awaited = ({name for name in vars(each) if name[0] != "_"} for each in (Client, AsyncClient))
    assert blocking == awaited | {"group", "checkpoints", "parameters"}  # These are for a training loop.


@pytest.mark.parametrize(
    "mistake",
    [
        lambda client: client.undeploy("\udcff"),
        lambda client: client.undeploy(client),
        lambda client: client.model(None),
        lambda client: Model(client, "m").chat(None),
        lambda client: Model(client, "m").generate(torch.tensor(5)),
        lambda _: Client(b"th1_"),
        lambda _: Client(timeout=-1),
        lambda _: LocalCluster(workers="2"),
        lambda _: LocalCluster(dir="/dev/null/up"),
    ],
)
def test_an_argument_of_the_wrong_kind_is_a_tensorherd_error(client, mistake):
    with pytest.raises(TensorherdError):
        mistake(client)
