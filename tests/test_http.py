"""The official clients of OpenAI and Anthropic, against real daemons."""

import base64
import contextlib
import io
import json
import shutil
import socket
import ssl
import subprocess
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import jsonschema
import openai
import psutil
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoTokenizer

from tensorherd import Client, ConfigError, InvalidRequest, LocalCluster, Overloaded, PermissionDenied
from tensorherd.coordinator.authority import Authority
from tensorherd.coordinator.http.bodies import MAX_BODY_BYTES, MAX_VALUES
from tests.support.command import succeeds
from tests.support.models import SMOL, greedy, hub_folder, random_prompts, reference_model
from tests.support.processes import shard_processes
from tests.support.scripted import save_scripted
from tests.support.vision import photograph, save_llava
from tests.support.waiting import shards, usage, wait_for

ASK = [{"role": "user", "content": "What is the capital of France?"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Lima", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("weather", "clock")]
ENDLESS = {"model": "llama", "prompt": [5], "max_tokens": 4000, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def admin(cluster, share):
    save_scripted(share / "scripted")
    with Client(cluster.token) as client:
        models = [client.deploy(SMOL, name="smol", stages=1), client.deploy("share:scripted", stages=1)]
        models.append(client.deploy("share:llama", stages=2, max_batch=4, max_queue=0, speculation=False))
        yield client
        for model in models:
            model.undeploy()


@pytest.fixture(scope="module")
def url(cluster, admin):
    return cluster.url


def connect(url, token, **options):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=token, max_retries=0, **options)


@pytest.fixture
def api(cluster, url):
    with connect(url, cluster.token) as client:
        yield client


@pytest.fixture
def claude(cluster, url):
    with anthropic.Anthropic(base_url=url, api_key=cluster.token, max_retries=0) as client:
        yield client


def fetch(url, token="", body=None, context=None):
    request = urllib.request.Request(url, body, {"Authorization": f"Bearer {token}"} if token else {})
    try:
        with urllib.request.urlopen(request, context=context) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def test_chat_says_what_transformers_says_whole_streamed_and_through_anthropics_api(api, claude):
    tokenizer = AutoTokenizer.from_pretrained(folder := hub_folder(SMOL))
    prompt = tokenizer.apply_chat_template(ASK, add_generation_prompt=True, return_dict=False)
    tokens, logprobs = greedy(folder, prompt, 6)
    text, asked = tokenizer.decode(tokens), {"model": "smol", "messages": ASK, "max_tokens": 6}
    whole = api.chat.completions.create(**asked, logprobs=True, top_logprobs=3)
    [choice], scores = whole.choices, whole.choices[0].logprobs.content
    assert (choice.message.content, choice.finish_reason, whole.usage.total_tokens) == (text, "length", len(prompt) + 6)
    assert [each.logprob for each in scores] == pytest.approx(logprobs, abs=1e-3)
    assert b"".join(bytes(each.top_logprobs[0].bytes) for each in scores).decode() == text
    parts = [{"role": "user", "content": [{"type": "text", "text": ASK[0]["content"]}]}]
    *chunks, last = api.chat.completions.create(
        **asked | {"messages": parts}, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == text
    assert (last.usage.completion_tokens, last.usage.prompt_tokens_details.cached_tokens) == (6, 32)
    with claude.messages.stream(**asked, stop_sequences=[" France"]) as stream:
        message = stream.get_final_message()
    assert (message.content[0].text, message.stop_sequence) == (text.partition(" France")[0], " France")
    message = claude.messages.create(
        **asked | {"messages": [*ASK, {"role": "assistant", "content": "The capital"}], "max_tokens": 4}
    )
    assert (f"The capital{message.content[0].text}", message.stop_reason) == (text, "max_tokens")
    assert claude.messages.count_tokens(model="smol", messages=ASK).input_tokens == len(prompt)
    assert (
        [each.id for each in api.models.list()]
        == [each.id for each in claude.models.list()]
        == ["llama", "scripted", "smol"]
    )


def test_echo_scores_each_prompt_as_transformers_does(api, share):
    prompts = random_prompts([1, 40, 130])
    for most in (0, 2):
        made = api.completions.create(
            model="llama", prompt=prompts, echo=True, logprobs=2, max_tokens=most, extra_body={"ignore_eos": True}
        )
        for prompt, choice in zip(prompts, made.choices, strict=True):
            tokens = prompt + greedy(share / "llama", prompt, most)[0]
            scores = (
                reference_model(str(share / "llama"))(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1).detach()
            )
            expected = scores.gather(1, torch.tensor(tokens[1:], dtype=torch.int64)[:, None])[:, 0].tolist()
            assert choice.logprobs.token_logprobs == [None, *(pytest.approx(each, abs=1e-3) for each in expected)]
            assert [max(each.values()) for each in choice.logprobs.top_logprobs[1:]] == pytest.approx(
                scores.amax(1).tolist(), abs=1e-3
            )
    [choice] = api.completions.create(
        model="smol", prompt="Ünï 😀, 1, 2, 3,", echo=True, logprobs=0, stop=", 5"
    ).choices
    assert (choice.text, choice.finish_reason) == ("Ünï 😀, 1, 2, 3, 4", "stop")
    assert choice.logprobs.text_offset[choice.logprobs.tokens.index("2")] == choice.text.index("2")


def test_seeds_repeat_choices_differ_and_a_bias_tells(api):
    asked = {
        "model": "llama",
        "prompt": [[5], [6]],
        "n": 2,
        "seed": 7,
        "temperature": 1,
        "logprobs": 0,
        "max_tokens": 8,
    }
    first, again = ([each.logprobs.tokens for each in api.completions.create(**asked).choices] for _ in range(2))
    assert first == again and len(set(map(tuple, first))) == 4
    assert api.completions.create(**asked, logit_bias={"9": 100}).choices[3].logprobs.tokens == ["token_id:9"] * 8


def test_a_schema_is_enforced_on_a_model_that_would_write_prose(api, claude):
    properties = {"city": {"type": "string", "maxLength": 12}, "rank": {"$ref": "#/$defs/rank"}}
    schema = CITY | {
        "properties": properties,
        "required": [*properties],
        "$defs": {"rank": {"type": "integer", "minimum": 3, "maximum": 9}},
    }
    shape = {"type": "json_schema", "json_schema": {"name": "city", "schema": schema, "strict": True}}
    for choice in api.chat.completions.create(
        model="smol", messages=ASK, response_format=shape, n=3, temperature=1.5, seed=1
    ).choices:
        jsonschema.validate(json.loads(choice.message.content), schema)
    shaped = {"format": {"type": "json_schema", "schema": CITY}}
    thought, answer = claude.messages.create(
        model="scripted", messages=ASK, max_tokens=99, output_config=shaped
    ).content
    assert thought.thinking == "Hmm."
    jsonschema.validate(json.loads(answer.text), CITY)


def test_tool_calls_and_reasoning_come_apart_and_go_back_as_history(api, claude):
    asked = {"model": "scripted", "messages": ASK, "tools": TOOLS}
    [choice] = api.chat.completions.create(**asked).choices
    message, [call] = choice.message, choice.message.tool_calls
    assert (message.reasoning_content, message.content, choice.finish_reason) == ("Hmm.", "Looking", "tool_calls")
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})
    deltas = [
        each.choices[0].delta for each in api.chat.completions.create(**asked, stream=True, reasoning_effort="none")
    ]
    assert [each.tool_calls[0].function.arguments for each in deltas if each.tool_calls] == [call.function.arguments]
    assert not any(getattr(each, "reasoning_content", "") for each in deltas)
    assert api.chat.completions.create(**asked, stop=[".", "king"]).choices[0].message.content == "Loo"
    shape = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    assert json.loads(
        api.chat.completions.create(**asked, response_format=shape, logit_bias={"39428": 9}).choices[0].message.content
    )
    history = [*ASK, message, {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
    assert api.chat.completions.create(**asked | {"messages": history}).choices[0].message.content == "It rains"

    asked |= {"tools": [{"name": "weather", "input_schema": CITY}], "max_tokens": 50}
    with claude.messages.stream(**asked, thinking={"type": "enabled", "budget_tokens": 1}) as stream:
        thought, text, use = (message := stream.get_final_message()).content
    assert (thought.thinking, text.text, use.input, message.stop_reason) == (
        "Hmm",
        "Looking",
        {"city": "Oslo"},
        "tool_use",
    )
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": use.id, "content": "Rain"}]}
    history = [*ASK, {"role": "assistant", "content": message.content}, result]
    assert claude.messages.create(**asked | {"messages": history}).content[0].text == "It rains"


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"tool_choice": {"type": "function", "function": {"name": "clock"}}}, "clock"),
        ({"tool_choice": "required", "parallel_tool_calls": False, "tools": TOOLS[:1]}, "weather"),
        (
            {
                "tools": [{"type": "function", "function": TOOLS[1]["function"] | {"strict": True}}],
                "parallel_tool_calls": False,
            },
            "clock",
        ),
    ],
)
def test_a_forced_or_strict_call_meets_its_schema(api, options, name):
    # Once it is off its script, it needs a push towards its end.
    asked = {"model": "scripted", "messages": ASK, "tools": TOOLS, "max_tokens": 99, "logit_bias": {"2": 1}} | options
    [call] = api.chat.completions.create(**asked).choices[0].message.tool_calls
    assert call.function.name == name
    jsonschema.validate(json.loads(call.function.arguments), CITY)


def test_embeddings_and_images_are_what_the_python_client_gets(api, claude, client, share):
    expected = client.model("smol").embed(texts := ["a b c", "Paris"])
    for form in ("float", openai.omit):  # By default the client asks for base64.
        made = api.embeddings.create(model="smol", input=texts, encoding_format=form)
        assert (
            torch.equal(torch.tensor([each.embedding for each in made.data]), expected) and made.usage.prompt_tokens > 3
        )
    save_llava(share / "seeing")
    photograph().resize((64, 48)).save(file := io.BytesIO(), "PNG")
    data, words = base64.b64encode(file.getvalue()).decode(), {"type": "text", "text": "Describe it."}
    messages = [
        {
            "role": "user",
            "content": [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}, words],
        }
    ]
    said, asked = (
        client.deploy("share:seeing", stages=1).chat(messages, max_tokens=5).text,
        {"model": "seeing", "max_tokens": 5},
    )
    assert api.chat.completions.create(**asked, messages=messages).choices[0].message.content == said
    messages[0]["content"][0] = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    assert claude.messages.create(**asked, messages=messages).content[0].text == said


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"audio": {"voice": "ash"}}, "audio: this server cannot honour it"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, r"messages\[0\].content\[0\]: "),
        ({"messages": [{"content": "Hi"}]}, r"messages\[0\].role: Field required"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "file:a"}}]}]},
            "fetches nothing",
        ),
        ({"messages": [{"role": "user", "content": "a " * 9000}]}, "too long"),
        ({"temperature": -1}, "temperature must be"),
        ({"max_tokens": 2**70}, "out of range"),
        ({"logit_bias": {"99999": 1}}, "token id 99999"),
        ({"tools": TOOLS}, "tools cannot be honoured"),
        ({"reasoning_effort": "high"}, "reasoning_effort cannot be honoured"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set chat_template"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {"type": "string"}}}}},
            "cannot be enforced",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name_even_in_a_stream(api, changes, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        api.chat.completions.create(model="smol", messages=ASK, stream=True, extra_body=changes)


def test_each_kind_of_error_has_its_status_and_shape(api, claude, admin, cluster, url):
    for library, call in (
        (openai, lambda key, model: api.with_options(api_key=key).chat.completions.create(model=model, messages=ASK)),
        (
            anthropic,
            lambda key, model: claude.with_options(api_key=key).messages.create(
                model=model, messages=ASK, max_tokens=1
            ),
        ),
    ):
        watcher = admin.create_token(f"watches-{library.__name__}", "monitor")
        for kind, key, model in (
            (library.AuthenticationError, "sk-wrong", "smol"),
            (library.PermissionDeniedError, watcher, "smol"),
            (library.NotFoundError, cluster.token, "smoll"),
            (library.BadRequestError, cluster.token, "llama"),
        ):
            with pytest.raises(kind) as raised:
                call(key, model)
            assert raised.value.body.get("error", raised.value.body)["type"].endswith("_error")
    with pytest.raises(openai.BadRequestError) as raised:
        api.completions.create(model="llama", prompt=[5] * 5000)
    assert raised.value.code == "context_length_exceeded"
    bodies = {b"{": 400, b"[]": 400, b"[" * 5000: 400, b'{"a": NaN}': 400, b"[" + b"0," * MAX_VALUES + b"0]": 413}
    bodies[b'\xef\xbb\xbf{"model": "llama",\r\n "prompt": [5], "max_tokens": 1, "stop": null}'] = 200
    bodies[rb'{"model": "smol", "prompt": "\ud83d \ud83d\ude00 \\ud83d", "max_tokens": 1}'] = 200
    assert [fetch(f"{url}/v1/completions", cluster.token, body)[0] for body in bodies] == list(bodies.values())
    with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as raw:
        headers = f"Host: a\r\nx-api-key: {cluster.token}\r\nContent-Length: {MAX_BODY_BYTES + 1}"
        raw.sendall(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{{".encode())
        assert b" 413 " in raw.recv(100)


def test_a_full_queue_is_refused_and_callers_that_hang_up_free_their_places(api, admin):
    streams = [api.completions.create(**ENDLESS, stream=True, logprobs=0) for _ in range(4)]
    with pytest.raises(openai.RateLimitError, match="queue"):
        api.completions.create(**ENDLESS)
    for stream in streams:
        stream.close()
    with pytest.raises(openai.APITimeoutError):
        wait_for(lambda: not usage(admin.model("llama")).running)
        api.with_options(timeout=0.3).completions.create(**ENDLESS)
    wait_for(lambda: not usage(admin.model("llama")).kv_pages_used, 3)


def test_a_token_is_held_to_its_models_and_requests_on_both_ports_and_counted(admin, cluster, url):
    key = succeeds(
        "token", "create", "few", "--scope=infer", "--model=llama", "--max-requests=1", token=cluster.token
    ).strip()
    with connect(url, key) as api, Client(key) as client:
        assert (
            [each.id for each in api.models.list()] == [each.name for each in client.status().deployments] == ["llama"]
        )
        with pytest.raises(openai.PermissionDeniedError, match="only llama"):
            api.embeddings.create(model="smol", input="a")
        with pytest.raises(PermissionDenied):
            type(model := client.model("llama"))(client, "smol").generate("a")
        api.completions.create(**ENDLESS | {"max_tokens": 3, "n": 2})
        model.generate([5, 6, 7], max_tokens=4, ignore_eos=True)
        [used] = (each.usage for each in admin.tokens() if each.name == "few")
        assert (used.requests, used.prompt_tokens, used.answer_tokens) == (2, 5, 10)
        stream = api.completions.create(**ENDLESS, stream=True, logprobs=0)
        with pytest.raises(Overloaded, match="1 requests under way"):
            model.generate([5])
        admin.revoke_token("few")
        with pytest.raises(openai.APIError, match="revoked"):
            list(stream)
    with pytest.raises(InvalidRequest, match="scope infer"):
        admin.create_token("wide", "operator", models=["llama"])


def test_promtool_accepts_the_metrics_and_the_rules_and_logs_follow_a_request_without_its_prompt(
    api, admin, cluster, url
):
    made = api.chat.completions.create(
        model="smol", messages=[{"role": "user", "content": "A secret plan"}], max_tokens=3
    )
    api.completions.create(**ENDLESS | {"max_tokens": 50})
    wait_for(lambda: shards(admin.model("llama"))[0].traffic.raw_bytes and admin.status().deployment("llama").limit)
    status, text = fetch(f"{url}/metrics", admin.create_token("prometheus", "monitor"))
    samples = {
        each.name: each for family in text_string_to_metric_families(text) for each in family.samples if each.value
    }
    moving = (
        "requests_total",
        "time_to_first_token_seconds_count",
        "time_between_tokens_seconds_sum",
        "link_wire_bytes_total",
    )
    assert status == 200 and {f"tensorherd_{name}" for name in (*moving, "store_used_bytes")} <= samples.keys()
    rules = Path(__file__).parents[1] / "deploy/alerts.yaml"
    assert all(
        name in text
        for name in rules.read_text().replace("(", " ").replace("{", " ").replace("[", " ").split()
        if name.startswith("tensorherd_")
    )
    assert "llama is limited by " in succeeds("status", token=cluster.token)
    logs = [each.log.read_text() for each in (cluster.coordinator, *cluster.workers.values())]
    assert sum(f"request={made._request_id} " in each for each in logs) == 2
    assert not any("secret plan" in each or cluster.token in each for each in logs)
    if not shutil.which("promtool"):
        pytest.skip("the rest needs promtool")
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
    subprocess.run(["promtool", "check", "rules", rules], check=True)


@pytest.mark.long
def test_streams_outlive_a_killed_worker_with_keep_alives_over_tls(share, tmp_path):
    save_scripted(share / "talker")
    settings = {"http_tls": "on", "http_keepalive": "600ms"}
    with (
        LocalCluster(2, share=share, coordinator=settings) as own,
        Client(own.token) as client,
        ThreadPoolExecutor() as pool,
    ):
        model, url = client.deploy("share:talker", stages=1, speculation=False), own.url
        (tmp_path / "ca.pem").write_text(succeeds("ca", token=own.token))
        context = ssl.create_default_context(cafile=tmp_path / "ca.pem")
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        api = connect(url, own.token, http_client=openai.DefaultHttpxClient(verify=context))
        claude = anthropic.Anthropic(
            base_url=url, api_key=own.token, http_client=anthropic.DefaultHttpxClient(verify=context)
        )
        asked = {"model": "talker", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 400}
        raw = {"model": "talker", "prompt": "x", "max_tokens": 400, "temperature": 1, "seed": 1, "ignore_eos": True}
        expected = model.generate("x", **{key: raw[key] for key in list(raw)[2:]}).text
        babbling = asked | {"messages": [*asked["messages"], {"role": "assistant", "content": "x"}]}
        frozen = shard_processes(victim := own.workers[shards(model)[0].node])
        with claude.messages.stream(**babbling) as theirs:
            stream = api.completions.create(model="talker", prompt="x", stream=True, extra_body=raw)
            texts = [next(stream).choices[0].text for _ in range(20)]
            for each in frozen:
                each.suspend()
            bodies = [json.dumps(raw | {"stream": each}).encode() for each in (True, False)]
            plain = [pool.submit(fetch, f"{url}/v1/completions", own.token, body, context) for body in bodies]
            time.sleep(1)  # Longer than the keep-alive, however quick the failover is.
            for each in (victim.process, *frozen):
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
            assert "".join(texts + [each.choices[0].text for each in stream]) == expected
            assert theirs.get_final_message().usage.output_tokens == 400
        events, whole = (each.result()[1] for each in plain)
        assert (
            ": keep-alive" in events and whole.startswith(" ") and json.loads(whole)["choices"][0]["text"] == expected
        )
        model.update(retry_deadline="10ms")
        own.workers[shards(model)[0].node].process.kill()
        with pytest.raises(openai.InternalServerError, match="not ready"):
            api.chat.completions.create(**asked)
        with pytest.raises(urllib.error.URLError, match="CERTIFICATE_VERIFY_FAILED"):
            fetch(f"{url}/healthz")


def test_an_operators_certificate_is_served_and_a_bad_one_is_named(tmp_path):
    site = Authority.create().credentials("site", 3600, ["127.0.0.1"])
    (file := tmp_path / "site.pem").write_bytes(site.certificate + site.key)
    with LocalCluster(0, coordinator={"http_certificate": file}) as own:
        context = ssl.create_default_context(cadata=site.authority.decode())
        assert [fetch(f"{own.url}/{path}", context=context)[0] for path in ("readyz", "v1/models")] == [200, 401]
    file.write_bytes(site.certificate)
    with pytest.raises(ConfigError, match="no certificate and its key"):
        LocalCluster(0, coordinator={"http_certificate": file})
