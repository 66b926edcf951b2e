"""Every kind of model, through real daemons and against transformers."""

import base64
import io
import shutil
import subprocess
import wave
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from scipy.signal import resample_poly
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Pooling

from tensorherd import Client, InvalidRequest
from tests.support.architectures import save_tiny
from tests.support.command import succeeds
from tests.support.models import assert_says_what_transformers_says, hub_folder, random_prompts, reference_model
from tests.support.processes import shard_processes
from tests.support.vision import photograph, save_llava
from tests.support.waiting import shards, wait_for

FAMILIES = """mistral mixtral qwen3 qwen3_5_text gemma4_text phi3 deepseek_v3 glm4_moe olmo2 granite cohere2 falcon gpt2
    gpt_neox lfm2 nemotron_h mamba2 llama4_text bloom jamba"""
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A cat sat.", "", "Die Brücke über den Fluss wurde 1911 gebaut, und steht noch heute.", "word " * 400, "Hi"]


def close(found, expected, tolerance=1e-4):
    torch.testing.assert_close(
        found, expected.detach(), rtol=0, atol=tolerance * max(float(expected.detach().abs().max()), 1)
    )


def in_two(client, name, **options):
    model = client.deploy(name, stages=2, goal="throughput", **options)
    assert len({shard.node for shard in shards(model)}) == 2
    return model


@pytest.mark.parametrize("kind", FAMILIES.split())
def test_popular_families_say_what_transformers_says(client, share, kind):
    save_tiny(kind, folder := share / f"tiny-{kind}")
    model, prompts = in_two(client, f"share:{folder.name}", step_tokens=8), random_prompts([1, 7, 30])
    assert_says_what_transformers_says(model, folder, prompts, cached=False)
    close(model.forward(input_ids=[prompts[2]])["logits"], reference_model(folder)(torch.tensor([prompts[2]])).logits)
    notes = client.plan(f"share:{folder.name}").notes
    assert any("one sequence at a time" in note for note in notes) == (kind in ("llama4_text", "bloom", "jamba"))


@pytest.fixture(scope="module")
def sentences():
    return SentenceTransformer(hub_folder(MINILM, "1_Pooling/*"), device="cpu")


@pytest.fixture(scope="module")
def embedder(cluster):
    with Client(cluster.token) as client:
        yield (model := in_two(client, MINILM, replicas=2))
        model.undeploy()


def test_embeddings_are_those_of_sentence_transformers_and_a_large_batch_uses_every_replica(embedder, sentences):
    texts = [*TEXTS, *(f"The number {at} is {'very ' * (at % 9)}odd." for at in range(300))]
    close(embedder.embed(texts), sentences.encode(texts, convert_to_tensor=True))
    assert all(replica.requests for replica in embedder.client.status().deployment(embedder.name).replicas)
    inputs = sentences.tokenizer(TEXTS, padding=True, truncation=True, max_length=256, return_tensors="pt")
    found, expected = embedder.forward(**inputs), sentences[0].auto_model(**inputs)
    for name in ("last_hidden_state", "pooler_output"):
        close(found[name], expected[name])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"input_id": [[5]]}, "no input named 'input_id'; did you mean 'input_ids'"),
        ({"attention_mask": [[1]]}, "needs the input input_ids"),
        ({"input_ids": [5, 6]}, r"has the shape \[2\]; it needs 2 dimensions"),
        ({"input_ids": [[0.5]]}, "must be whole numbers, not float32"),
        ({"input_ids": [[5, 6]], "attention_mask": [[1]]}, r"attention_mask is \[1, 1\]"),
        ({"input_ids": [[5] * 600]}, "600 tokens, where the context holds 512"),
        ({"input_ids": [[5], [6, 7]]}, "not a tensor"),
        ({"input_ids": [[5, 6, 40000]]}, "40000 is out of range"),
        ({"input_ids": [[5, -1, 7]]}, "-1 is out of range"),
    ],
)
def test_a_wrong_input_is_named_and_disturbs_no_other_request(embedder, sentences, inputs, message):
    good = torch.tensor([[101, 2054, 102]])
    with ThreadPoolExecutor(12) as pool:
        calls = [pool.submit(embedder.forward, **({"input_ids": good} if at % 4 else inputs)) for at in range(12)]
    for at, call in enumerate(calls):
        if at % 4:
            close(call.result()["last_hidden_state"], sentences[0].auto_model(good).last_hidden_state)
        else:
            with pytest.raises(InvalidRequest, match=message):
                call.result()


def test_an_encoder_says_that_it_does_not_generate_and_a_batch_outlives_a_crash(cluster, embedder, sentences):
    with pytest.raises(InvalidRequest, match="does not generate"):
        embedder.chat([{"role": "user", "content": "Hi"}])
    texts = [f"Sentence {at} of a long batch, which is still under way when a stage dies." for at in range(600)]
    before = sum(each.requests for each in embedder.client.status().deployment(embedder.name).replicas)
    with ThreadPoolExecutor() as pool:
        vectors = pool.submit(embedder.embed, texts)
        wait_for(lambda: sum(r.requests for r in embedder.client.status().deployment(embedder.name).replicas) > before)
        for process in shard_processes(cluster.workers[shards(embedder)[1].node]):
            process.kill()
        assert not vectors.done()
    close(vectors.result(), sentences.encode(texts, convert_to_tensor=True))


@pytest.mark.long
@pytest.mark.parametrize("mode", ["cls", "max", "lasttoken", "weightedmean"])
def test_embed_follows_the_models_own_pooling_and_projection(client, sentences, tmp_path, mode):
    own = SentenceTransformer(modules=[sentences[0], Pooling(384, mode), Dense(384, 20)], device="cpu")
    own.save(str(tmp_path))
    close(client.deploy(tmp_path, name="own").embed(TEXTS), own.encode(TEXTS, convert_to_tensor=True))


@pytest.mark.long
def test_bert_fills_in_a_mask(client):
    folder = hub_folder(name := "google-bert/bert-base-uncased")
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(
        ["Paris is the [MASK] of France.", "Hi"], padding=True, return_tensors="pt"
    )
    found = in_two(client, name).forward(**inputs)
    close(found["logits"], transformers.AutoModelForMaskedLM.from_pretrained(folder)(**inputs).logits)
    close(found["last_hidden_state"], transformers.AutoModel.from_pretrained(folder)(**inputs).last_hidden_state)


@pytest.mark.long
def test_vit_classifies_photographs_in_a_batch_that_is_larger_than_a_message(client):
    folder = hub_folder(name := "google/vit-base-patch16-224")
    inputs = transformers.AutoImageProcessor.from_pretrained(folder)(
        [photograph(), photograph("flower.jpg")] * 4, return_tensors="pt"
    )
    model = in_two(client, name)
    close(
        model.forward(**inputs)["logits"],
        transformers.AutoModelForImageClassification.from_pretrained(folder)(**inputs).logits,
    )
    with pytest.raises(InvalidRequest, match="channel"):
        model.forward(pixel_values=inputs["pixel_values"][:, :2])


def test_t5_generates_together_and_through_a_crash(cluster, client):
    folder = hub_folder(name := "google/flan-t5-small")
    tokenizer, reference = (
        transformers.AutoTokenizer.from_pretrained(folder),
        transformers.AutoModelForSeq2SeqLM.from_pretrained(folder),
    )
    model, prompts = (
        in_two(client, name),
        ["translate English to German: The old house is on the hill.", "What is a lamp?"],
    )
    expected = [
        reference.generate(**tokenizer(each, return_tensors="pt"), max_new_tokens=12)[0, 1:].tolist()
        for each in prompts
    ]
    with ThreadPoolExecutor() as pool:
        assert [
            out.token_ids for out in pool.map(lambda each: model.generate(each, max_tokens=12), prompts)
        ] == expected
    stream = model.stream(prompts[0], max_tokens=12)
    pieces = [next(stream)]
    max(shard_processes(cluster.workers[shards(model)[1].node]), key=lambda each: each.create_time()).kill()
    assert "".join(piece.text for piece in (*pieces, *stream)) == tokenizer.decode(
        expected[0], skip_special_tokens=True
    )
    inputs = {
        **tokenizer(prompts, padding=True, return_tensors="pt"),
        "decoder_input_ids": torch.tensor([[0, 5], [0, 9]]),
    }
    close(model.forward(**inputs)["logits"], reference(**inputs).logits)
    with pytest.raises(InvalidRequest, match="no chat template"):
        model.chat([{"role": "user", "content": "Hi"}])


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")
def test_whisper_transcribes_speech(client, tmp_path):
    subprocess.run(["espeak-ng", "-s", "140", "-w", tmp_path / "s.wav", "The weather is very good today."], check=True)
    with wave.open(str(tmp_path / "s.wav")) as file:
        sound = resample_poly(np.frombuffer(file.readframes(10**6), np.int16) / 2**15, 16000, file.getframerate())
    folder = hub_folder(name := "openai/whisper-tiny")
    processor, reference = (
        transformers.AutoProcessor.from_pretrained(folder),
        transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder),
    )
    features, model = processor(sound, sampling_rate=16000, return_tensors="pt").input_features, in_two(client, name)
    [expected] = processor.batch_decode(reference.generate(features), skip_special_tokens=True)
    assert (
        "good" in expected
        and model.generate(input_features=features).text == model.generate(audio=sound).text == expected
    )
    inputs = {"input_features": features, "decoder_input_ids": torch.tensor([[50258, 50259]])}
    close(model.forward(**inputs)["logits"], reference(**inputs).logits)


def test_a_vision_tower_and_its_decoder_sit_on_the_hosts_that_each_asks_for(cluster, client, share, tmp_path):
    reference, processor = save_llava(share / "llava")
    model = client.deploy(
        "share:llava", towers={"vision": {"nodes": ["worker-3"]}, "decoder": {"nodes": ["worker-1"]}}, step_tokens=8
    )
    assert [(shard.node, *shard.layers) for shard in shards(model)] == [("worker-3", 0, 3), ("worker-1", 3, 6)]

    def asking(*images):
        return [
            {
                "role": "user",
                "content": [*({"type": "image", "image": each} for each in images), {"type": "text", "text": "What?"}],
            }
        ]

    def expected(*images):
        inputs = processor.apply_chat_template(
            asking(*images), add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        return reference.generate(**inputs, max_new_tokens=6)[0, -6:].tolist()

    photograph().save(file := io.BytesIO(), "PNG")
    url, flower = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}", photograph("flower.jpg")
    with ThreadPoolExecutor() as pool:
        asked = ([url], [flower, file.getvalue()], [], [file.getvalue()[:999]], ["https://example.com/a.png"])
        *good, damaged, remote = (pool.submit(model.chat, asking(*images), max_tokens=6) for images in asked)
    assert [each.result().token_ids for each in good] == [
        expected(photograph()),
        expected(flower, photograph()),
        expected(),
    ]
    assert "image 1 is damaged" in str(damaged.exception()) and "an image is inline" in str(remote.exception())
    (tmp_path / "a.png").write_bytes(file.getvalue())
    said = succeeds("chat", "llava", "What?", "--image", tmp_path / "a.png", "--max-tokens", 6, token=cluster.token)
    assert said == f"{good[0].result().text}\n"
    assert "0-2 (vision)" in succeeds(
        "plan", "share:llava", "--cutter", "towers", "--tower", "vision:node=worker-2", token=cluster.token
    )
    with pytest.raises(InvalidRequest, match="takes no images"):
        client.deploy("share:llama").chat(asking(url))
