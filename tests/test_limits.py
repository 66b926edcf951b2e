"""Input that is too large, too deep or not what it declares is refused quickly, in little memory."""

import json
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import grpc
import pytest

from tensorherd import BadData, Client, InvalidRequest, LocalCluster
from tensorherd.coordinator.http import bodies, openai_requests
from tensorherd.jsontext import MAX_DEPTH, parse_value
from tensorherd.store.manifest import MAX_ENTRY_BYTES, ChunkedSource, Manifest, to_chunks
from tensorherd.tokens import Token
from tensorherd.units import parse_size
from tensorherd.v1 import store_pb2
from tensorherd.wire.channels import MAX_MESSAGE_BYTES, contact
from tests.support.command import succeeds
from tests.support.parsers import MANIFESTS

ROOT = Path(__file__).parent.parent


def test_each_figure_in_the_table_is_that_of_the_code():
    table = (ROOT / "docs/limits.md").read_text().split("\n\n")[2].splitlines()[2:]
    stated = {row[4].strip(" `"): row[3] for row in (line.split("|") for line in table)}
    assert len(stated) == len(table) > 40
    figures = {name: parse_size(text.replace(",", "").removesuffix("s ")) for name, text in stated.items()}
    assert figures == {name: pkgutil.resolve_name(f"tensorherd.{name}") for name in stated}


@pytest.mark.parametrize("group", ["formats", pytest.param("models", marks=pytest.mark.long)])
def test_a_bomb_costs_little_time_and_memory(group):
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.bombs", group], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    tried = list(map(json.loads, done.stdout.splitlines()))
    assert len(tried) > 25
    assert [each for each in tried if not re.search(each["expected"], each["outcome"])] == []
    assert [each for each in tried if each["seconds"] > 4 or each["bytes"] > 200 * 2**20] == []


def test_bodies_and_other_json_nest_equally_deep():
    def body(depth):
        return b'{"model": "m", "input": "a", "user": %s0%s}' % (b"[" * (depth - 1), b"]" * (depth - 1))

    assert bodies.parse(body(MAX_DEPTH), openai_requests.Embedding).user == parse_value(body(MAX_DEPTH), "it")["user"]
    with pytest.raises(InvalidRequest, match="recursion"):
        bodies.parse(body(MAX_DEPTH + 1), openai_requests.Embedding)
    with pytest.raises(BadData, match="nested"):
        parse_value(body(MAX_DEPTH + 1), "it")


def test_half_an_emoji_is_replaced_and_all_else_stays():
    body = rb'{"model": "m", "input": "\ud83d \ude00 \ud83d\ud83d\uDE00 \\ud83d \\\ud83d\\"}'
    assert bodies.parse(body, openai_requests.Embedding).input == "\ufffd \ufffd \ufffd\U0001f600 \\ud83d \\\ufffd\\"


def test_a_manifest_that_could_not_be_read_is_not_written():
    with pytest.raises(BadData, match="each described in"):
        to_chunks(store_pb2.Manifest(tensors=[{"name": "a" * MAX_ENTRY_BYTES, "dtype": "uint8", "shape": [0]}]))


def test_a_chunk_of_another_size_than_its_manifest_gives_is_refused():
    with pytest.raises(BadData, match="not of the size"):
        ChunkedSource(Manifest(MANIFESTS[:1]), lambda _: (b"{}  ", False)).read_file("config.json")


def test_the_coordinator_refuses_an_oversized_message_and_goes_on(cluster, client):
    reached = contact(Token.parse(cluster.token), 5)
    with grpc.secure_channel(*reached.dial(10)) as channel, pytest.raises(grpc.RpcError) as raised:
        channel.unary_unary("/tensorherd.v1.Cluster/Plan")(bytes(MAX_MESSAGE_BYTES + 1), metadata=reached.metadata)
    assert raised.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert client.status().nodes


@pytest.mark.long
def test_names_that_look_like_other_things_stay_from_a_file_to_the_status(share, tmp_path):
    (file := tmp_path / "f.yaml").write_text(
        "deployments:\n"
        "  - {name: 1.10, model: share:llama, nodes: null, zones: [no], labels: {007: ~}}\n"
        "jobs:\n"
        "  - {name: 1e3, on: [null], command: [echo, 007]}\n",
        encoding="utf-16",
        newline="\r\n",
    )
    with LocalCluster([{"name": "null", "zone": "no", "label": {"007": "~", "a": "🦙"}}], share=share) as local:
        succeeds("apply", "-f", file, token=local.token)
        status, shown = Client(local.token).status().to_dict(), succeeds("status", token=local.token)
    [node], [deployment], [job] = status["nodes"], status["deployments"], status["jobs"]
    assert (node["name"], node["zone"], node["labels"]) == ("null", "no", {"007": "~", "a": "🦙"})
    assert (deployment["name"], deployment["spec"]["nodes"], job["name"]) == ("1.10", ["null"], "1e3")
    assert {"null", "1.10"} <= set(shown.split())
