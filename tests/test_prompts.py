import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import AutoTokenizer

from tensorherd import InvalidRequest
from tensorherd.client.requests import generate_request
from tensorherd.worker.engine.chat.transcript import Stops, Transcript
from tensorherd.worker.engine.requests.prompts import Prompts
from tests.support.models import SMOL, hub_folder


@functools.cache
def tokenizer():
    return AutoTokenizer.from_pretrained(hub_folder(SMOL))


def pieces(tokens, decode, context=(), stops=()):
    transcript, ends, written = Transcript(decode, context), Stops(stops), []
    for count, token in enumerate(tokens, 1):
        written.append(ends.add(transcript.add(token, last=count == len(tokens)), last=count == len(tokens)))
        if ends.stopped:
            break
    return written


@given(st.text(st.sampled_from("ab é🦙日本\n"), min_size=1, max_size=30))
def test_a_character_split_over_tokens_arrives_whole(text):
    written = pieces(tokenizer().encode(text), tokenizer().decode)
    assert "".join(written) == text
    assert not any("\ufffd" in piece for piece in written)


@given(st.lists(st.integers(0, 400), min_size=1, max_size=20))
def test_any_tokens_read_as_the_tokenizer_decodes_them(tokens):
    decode = functools.partial(tokenizer().decode, skip_special_tokens=True)
    assert "".join(pieces(tokens, decode)) == decode(tokens)


@given(
    st.text("ab c", min_size=1, max_size=30), st.lists(st.text("ab c", min_size=1, max_size=4), min_size=1, max_size=3)
)
def test_text_ends_before_the_first_stop_string(text, stops):
    tokens = tokenizer().encode(text)
    prefixes = [tokenizer().decode(tokens[: count + 1]) for count in range(len(tokens))]
    seen = next((prefix for prefix in prefixes if any(stop in prefix for stop in stops)), text)
    end = min((seen.index(stop) for stop in stops if stop in seen), default=len(text))
    assert "".join(pieces(tokens, tokenizer().decode, stops=stops)) == text[:end]


def test_sentencepiece_keeps_its_spaces_and_its_byte_runs():
    vocabulary = ["▁Hello", "▁world", *(f"<0x{byte:02X}>" for byte in "é🦙".encode())]
    llama = Tokenizer(models.BPE({token: at for at, token in enumerate(vocabulary)}, []))
    llama.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    assert "".join(pieces([1, 2, 3, 4, 5, 6, 7, 1], llama.decode, context=[0])) == " worldé🦙 world"
    assert "".join(pieces([2, 3, 1], llama.decode, context=[4, 5, 6, 7, 2, 3])) == "é world"


def begun(prompt, generation_config=None, **options):
    return Prompts(tokenizer(), generation_config or {}, 49152, 64).begin(generate_request("m", prompt, options))


def test_defaults_come_from_the_generation_config():
    config = {"do_sample": True, "temperature": 0.5, "top_p": 0.75, "max_new_tokens": 9, "eos_token_id": [5, 6]}
    generation = begun("Hi", config, top_p=0.25)
    assert (generation.sampling.temperature, generation.sampling.top_p, generation.sampling.max_tokens) == (
        0.5,
        0.25,
        9,
    )
    assert generation.end_tokens == {5, 6, tokenizer().eos_token_id}
    assert [begun("Hi", **options).sampling.temperature for options in ({}, {"top_k": 3}, {"seed": 1})] == [0, 1, 1]


def test_a_chat_is_tokenised_as_transformers_does():
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "{{ 7 * 7 }}"}]
    assert begun(messages).tokens == tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([1.5], {}, "list of token ids"),
        (None, {}, "list of token ids"),
        ([2**70], {}, "out of range"),
        ("\ud800", {}, "Unicode"),
        ([{"role": "user"}], {}, "role"),
        ("x" * 5_000_000, {}, "too long"),
        ("x" * 50_000, {}, "too long: 50000 characters"),
        ("Hi", {"temprature": 1}, "did you mean 'temperature'"),
        ("Hi", {"max_tokens": "many"}, "max_tokens cannot be 'many'"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_what_is_not_a_request_is_refused(prompt, options, message):
    with pytest.raises(InvalidRequest, match=message):
        begun(prompt, **options)
