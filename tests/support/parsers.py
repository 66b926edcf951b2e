"""Each parser as a function of bytes, with sound inputs to start from. It reads them, or refuses with its own error."""

import base64
import contextlib
import json
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from google.protobuf.message import DecodeError

from tensorherd.client.applying import read_declaration
from tensorherd.client.planning import read_description
from tensorherd.coordinator.http import anthropic_requests, bodies, openai_requests
from tensorherd.cuts import Cut
from tensorherd.errors import TensorherdError
from tensorherd.settings import CoordinatorSettings, WorkerSettings
from tensorherd.store.chunks import Chunk
from tensorherd.store.manifest import Manifest, to_chunks
from tensorherd.tokens import PREFIX, Token
from tensorherd.units import Address, parse_duration, parse_flops, parse_rate, parse_size
from tensorherd.v1 import store_pb2
from tensorherd.v1.link_pb2 import Tensor
from tensorherd.weights.checkpoint import INDEX, SINGLE, Checkpoint, Layout
from tensorherd.wire.compression import Compression
from tensorherd.wire.outline import fields
from tensorherd.wire.tensors import decode, encode, to_bytes

ROOT = Path(__file__).parents[2]
VALUES = (torch.arange(240.0) % 7).reshape(6, 40)
BASE = Chunk.of(to_bytes(VALUES), "float32")
WEIGHTS = safetensors.torch.save({"a": VALUES[0, :3].clone(), "b": torch.zeros(0, 2, dtype=torch.int8)}, {"k": "v"})


@dataclass(frozen=True)
class Parser:
    read: Callable[[bytes], None]
    seeds: list[bytes]
    refusals: tuple[type[Exception], ...] = (TensorherdError,)

    def __call__(self, data):
        with contextlib.suppress(*self.refusals):
            self.read(data)


@dataclass(frozen=True)
class Files:
    """An `Origin` in memory."""

    contents: dict[str, bytes]
    label = "model"

    @property
    def names(self):
        return frozenset(self.contents)

    def size(self, name):
        return len(self.contents[name])

    def read(self, name, start, stop):
        return self.contents[name][start:stop]


@contextlib.contextmanager
def saved(data):
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        yield Path(file.name)


def token_file(data):
    with saved(data) as path:
        assert Token.parse((token := Token.given(path)).encode()) == token


def token_body(body):
    """With its CRC, which no mutation would get past."""
    text = PREFIX + base64.urlsafe_b64encode(body + zlib.crc32(body).to_bytes(4)).decode().rstrip("=")
    assert Token.parse(text).encode() == text


def frame(data):
    message = Tensor.FromString(data)
    tensor = decode(message)
    assert (list(tensor.shape), str(tensor.dtype)) == (message.shape, f"torch.{message.rounded_from or message.dtype}")


def chunk(data):
    read = Chunk(data)
    read.against(BASE) if not read.is_difference else BASE.against(read.whole(read.raw(BASE)))
    assert len(read.raw(BASE)) == read.size


def manifest(data):
    read = Manifest([data])
    assert len(read.partitions) == read.count
    for name, info in read.tensors.items():
        for number in read.numbers(read.place(name))[-1:]:
            assert (read.locate(number)[1].stop, len(read.key(number))) == (info.size, 32)
    assert sum(read.runs(read.tensors)[1::2]) >= sum(read.runs(read.tensors)[::2])


def outline(data):
    """protobuf is the reference."""
    found = [bytes(content) for number, content in fields(memoryview(data)) if number == 2 and len(content)]
    entries = [store_pb2.Entry.FromString(each) for each in found]
    assert [each for each in store_pb2.Manifest.FromString(data).tensors if each.name] == [
        each for each in entries if each.name
    ]


def checkpoint(files):
    opened = Checkpoint(Layout(Files(files)))
    assert all(len(opened.read(name, 0, info.size)) == info.size for name, info in opened.tensors.items())


def cut(data):
    given = data.decode()
    read = Cut.parse(json.loads(given) if given[:1] in "[{" else given)
    assert Cut.parse(str(read)) == read


def units(data):
    text = data.decode(errors="surrogateescape")
    for parse in (parse_size, parse_duration, parse_rate, parse_flops):
        with contextlib.suppress(ValueError):
            assert 0 <= parse(text) < float("inf")
    try:
        address = Address.parse(text)
    except ValueError:
        return
    assert Address.parse(str(address)) == address


def settings(data):
    with saved(data) as path:
        (WorkerSettings if b"7451" in data else CoordinatorSettings).load({}, path, {})


def specs(data):
    with saved(data) as path:
        read = [[read_description(path)]] if b"hosts" in data else read_declaration(path)
    for spec in (each for listed in read for each in listed):
        assert type(spec).from_struct(spec.to_struct()) == spec


def body(data):
    kind = anthropic_requests.Messaging if b"input_schema" in data else openai_requests.Chatting
    read = bodies.parse(data, kind)
    with contextlib.suppress(ValueError, OverflowError):  # The exchange makes these a number that is out of range.
        read.one(0) if kind is openai_requests.Chatting else read.one()


TOKEN = Token((Address("a.example", 7450), Address("::1", 1)), bytes(range(32)), bytes(range(24)))
FRAMES = [
    encode(tensor, Compression(codec), 1, rounding).SerializeToString()
    for codec in ("none", "lz4", "zstd", "gzip", "planes")
    for tensor, rounding in ((VALUES, "exact"), (VALUES, "bf16"), (VALUES.half(), "int8"), (VALUES[:0, :1], "int8"))
]
CHUNKS = [BASE, Chunk.of(b"abc" * 50, "uint8"), Chunk.of(b"ab", "int16")]
CHUNKS.append(Chunk.of(to_bytes(VALUES.index_fill(1, torch.tensor(0), 0.1234)), "float32").against(BASE))
ENTRIES = {
    "tensors": [{"name": name, "dtype": "int16", "shape": [3, 2**19], "alias": "a" * (name == "b")} for name in "ab"],
    "files": [{"name": "config.json", "dtype": "uint8", "shape": [2]}],
}
MANIFESTS = [
    bytes(to_chunks(store_pb2.Manifest(**ENTRIES, **own))[0].raw()) for own in ({"keys": bytes(96)}, {"origin": "o"})
]
HEADER = WEIGHTS[8:-12]
SPECS = b"""deployments:
- {model: a/b, shards: [0-3@a+b, {layers: [4, 8], node: c, device: cuda}], min_memory: 1G, compression_level: 3}
- {model: a/c, towers: {vision: {nodes: a, labels: x=y}}, balancing: weighted, node_weights: {a: 2}, colocate: [b]}
jobs:
- {name: null, command: [a, "b"], nodes: "2:4", env: {A: b}, memory: 9 GB, workdir: ~/w}
"""
SETTINGS = [
    b"listen: '[::]:7451'\nmemory: {cpu: 1G}\ndevice: cuda\nshare: ~/m\nlabel: [a=b]\nrole: jobs\nadvertise: [a]",
    b"http: off\netcd: [http://a]\nscale_out_command: a 'b c'\ndir: ~root/d\njoin_ttl: 1h30m",
]
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}, "strict": True}}
CALL = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}
BODIES = [
    {"tools": [TOOL], "logit_bias": {"1": 2}, "messages": [{"role": "user", "content": "\U0001f999\\"}]},
    {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "data:;base64,AAAA"}]}], "seed": 1},
    {"tools": [{"name": "f", "input_schema": {}}], "messages": [{"role": "assistant", "content": [CALL]}]},
]
CUTS = [b"0-9", b"20-29@c/cuda:0+d", b"[0, 4.0]", b'{"layers": "1-2@a", "nodes": ["b"], "device": "cpu"}']
UNITS = [b"1.5 GiB", b"1h30m", b"200 Mbit/s", b"1.5e3 GFLOP/s", b"[::1]:7450", b"a.example:1"]
PARSERS = {
    "token-file": Parser(token_file, [f"{TOKEN.encode()}\r\n".encode(each) for each in ("utf-8", "utf-16")]),
    "token": Parser(token_body, [TOKEN.pin + TOKEN.secret + b"a.example:7450,[::1]:1"]),
    "frame": Parser(frame, FRAMES, (TensorherdError, DecodeError)),
    "chunk": Parser(chunk, [each.packed for each in CHUNKS]),
    "manifest": Parser(manifest, MANIFESTS),
    "outline": Parser(outline, MANIFESTS, (DecodeError,)),
    "safetensors": Parser(lambda data: checkpoint({SINGLE: data}), [WEIGHTS]),
    "header": Parser(lambda data: checkpoint({SINGLE: len(data).to_bytes(8, "little") + data + bytes(12)}), [HEADER]),
    "index": Parser(lambda data: checkpoint({INDEX: data, "1": WEIGHTS}), [b'{"weight_map": {"a": "1", "b": "1"}}']),
    "cut": Parser(cut, CUTS, (ValueError,)),
    "units": Parser(units, UNITS),
    "settings": Parser(settings, [*SETTINGS, (ROOT / "deploy/worker.yaml").read_bytes()]),
    "specs": Parser(specs, [SPECS, *(path.read_bytes() for path in sorted(ROOT.glob("examples/*.yaml")))]),
    "body": Parser(body, [json.dumps({"model": "m", "max_tokens": 1} | each).encode() for each in BODIES]),
}
"""Cuts and units are validators of fields, and so refuse with a ValueError."""
