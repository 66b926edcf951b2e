"""Inputs that would take gigabytes or minutes, or overflow a stack, if they were believed.

`python -m tests.support.bombs GROUP` runs each in a process of its own under a cap on memory, and prints what it cost.
"""

import functools
import io
import json
import os
import re
import resource
import signal
import sys
import time
import zipfile
from pathlib import Path

from google.protobuf.struct_pb2 import Struct

from tensorherd.client.applying import read_declaration
from tensorherd.coordinator.http import bodies
from tensorherd.coordinator.http.openai_requests import Chatting, Embedding
from tensorherd.errors import TensorherdError
from tensorherd.specs import DeploymentSpec
from tensorherd.store.chunks import CHUNK_BYTES, Chunk
from tensorherd.store.manifest import Manifest
from tensorherd.tokens import Token
from tensorherd.v1.inference_pb2 import Chat, GenerateRequest
from tensorherd.v1.link_pb2 import Tensor
from tensorherd.weights import pickles
from tensorherd.weights.checkpoint import INDEX, SINGLE, Checkpoint, Layout
from tensorherd.wire.channels import MAX_MESSAGE_BYTES
from tensorherd.wire.codecs import compress
from tensorherd.wire.outline import parse_large
from tensorherd.wire.tensors import decode
from tests.support.parsers import WEIGHTS, Files, checkpoint, saved

CAP_BYTES = 15 * 2**26
"""Of new address space: less than the 1 GiB that a frame may declare."""
MANY = bodies.MAX_VALUES - 20


def declaration(text):
    with saved(text.encode()) as path:
        read_declaration(path)


def struct(**values):
    (message := Struct()).update({"model": "a/b", **values})
    return Struct.FromString(message.SerializeToString())


def frame(codec, held, declared, **others):
    return Tensor(dtype="uint8", shape=[declared], codec=codec, data=compress(codec, bytes(held), 1)[1], **others)


def overstated(codec):
    """Its zstd frame states 1 GiB too, and has one block."""
    data = bytes.fromhex("28b52ffd8058") + (2**30).to_bytes(4, "little") + bytes.fromhex("03001000")
    return Tensor(
        dtype="uint8", shape=[2**30], codec=codec, data=bytes([len(data), 0, 0, 0]) * (codec != "zstd") + data
    )


def read_chunk(coding, size, payload):
    base = Chunk.of(bytes(CHUNK_BYTES), "uint8")
    Chunk(bytes(base.packed[:44]) + bytes([coding, 1]) + size.to_bytes(4, "little") + payload).raw(base)


def large(data):
    parse_large(GenerateRequest, data, MAX_MESSAGE_BYTES)


def ids(count):
    return GenerateRequest(token_ids={"ids": [1] * count}).SerializeToString()


def image(size):
    return GenerateRequest(chat={"messages": [{"parts": [{"image": bytes(size)}]}]}).SerializeToString()


def zipped():
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/data.pkl", bytes(1000))
        archive.infolist()[0].file_size = 2**31 - 1
    return Files({"a.bin": data.getvalue()})


def headed(header):
    return {SINGLE: len(header).to_bytes(8, "little") + header}


def formats():
    """Each is what reads it, what makes it, and the outcome."""
    chat, embed = (functools.partial(bodies.parse, kind=kind) for kind in (Chatting, Embedding))
    laughs = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))
    bomb = functools.cache(lambda codec: frame(codec, 2**24, 100))
    chunk = lambda arguments: read_chunk(*arguments)  # noqa: E731
    return {
        "YAML without end": (read_declaration, lambda: Path("/dev/zero"), "larger than"),
        "YAML with aliases": (declaration, lambda: "a0: &a0 x\n" + laughs, "aliases"),
        "deep YAML": (declaration, lambda: "a: " + "[" * 200_000, "nest"),
        "wide YAML": (declaration, lambda: "? " + "k" * 2**17 + "\n: [" + "a," * 33_000 + "]", "values"),
        "a token file without end": (Token.given, lambda: "/dev/zero", "larger than"),
        "a wide Struct": (DeploymentSpec.from_struct, lambda: struct(nodes=[0] * 40_000), "values"),
        "commas in a Struct": (DeploymentSpec.from_struct, lambda: struct(labels="!=," * 10**6), "values"),
        "NaN in a Struct": (DeploymentSpec.from_struct, lambda: struct(stages=float("nan")), "not a number"),
        "a request of empty texts": (large, lambda: GenerateRequest(texts=[{}]).SerializeToString() * 2**24, "parts"),
        "a request of token ids": (large, lambda: ids(2**20) * 32, "numbers"),
        "a request with images": (large, lambda: ids(2**20) + image(2**24), "^read$"),
        "a long duration": (DeploymentSpec.from_struct, lambda: struct(retry_delay="1" * 2**22), "not a duration"),
        "a deep body": (chat, lambda: b"[" * 100_000, "recursion"),
        "a wide body": (chat, lambda: b"[" + b"[]," * 10**7, "commas"),
        "a body of wrong messages": (chat, lambda: b'{"messages": [' + b"0," * MANY + b"0]}", r"messages\[0\]"),
        "a body of wrong inputs": (embed, lambda: b'{"input": [' + b"null," * MANY + b"0]}", r"input\[0\]"),
        **{f"{c} that holds more": (decode, lambda c=c: bomb(c), "decoded") for c in ("lz4", "zstd", "gzip", "planes")},
        **{f"{c} that holds less": (decode, lambda c=c: overstated(c), "too short") for c in ("lz4", "zstd", "planes")},
        "gzip that holds less": (decode, lambda: frame("gzip", 1000, 2**30), "holds 1000 bytes"),
        "a frame of a terabyte": (decode, lambda: frame("zstd", 1000, 2**40), "the limit is"),
        "a frame that widens": (decode, lambda: frame("zstd", 1000, 2**30, rounded_from="float64"), "the limit is"),
        "a frame without scales": (decode, lambda: frame("zstd", 1000, 2**28, rounded_from="float32"), "scales"),
        "a rounded column": (
            decode,
            lambda: Tensor(
                dtype="int8",
                shape=[2**22, 1],
                codec="none",
                data=bytes(2**22),
                scales=bytes(2**23),
                rounded_from="float32",
            ),
            "^read$",
        ),
        "a chunk of 4 GiB": (chunk, lambda: (2, 2**32 - 1, b""), "header"),
        "a chunk that holds more": (chunk, lambda: (2, CHUNK_BYTES, overstated("zstd").data), "another size"),
        "a difference that holds more": (chunk, lambda: (3, CHUNK_BYTES, overstated("planes").data * 2), "another"),
        "a manifest of empty entries": (Manifest, lambda: [b"\x12\x00" * 2**20] * 16, "does not describe"),
        "a manifest with a long shape": (Manifest, lambda: [b"\x12\x80\x80\x80\x10", bytes(2**25)], "at most"),
        "a header of an exabyte": (checkpoint, lambda: {SINGLE: (2**60).to_bytes(8, "little")}, "truncated"),
        "a deep header": (checkpoint, lambda: headed(b"[" * 10**6), "nested"),
        "a wide header": (checkpoint, lambda: headed(b"[" + b"[]," * 10**7), "commas"),
        "a wide index": (checkpoint, lambda: {INDEX: b"[" + b"{}," * 10**7}, "commas"),
        "a zipped pickle": (lambda origin: pickles.load(origin, "a.bin"), zipped, "inflates"),
    }


def chain(length, link):
    defined = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)} | {f"d{length}": {"type": "string"}}
    return {"$defs": defined, "$ref": "#/$defs/d0"}


def nested(schema):
    return functools.reduce(lambda inner, _: {"type": "array", "items": inner}, range(100), schema)


def models():
    from transformers import AutoTokenizer

    from tensorherd.worker.engine.metadata import read_config, read_tokenizer
    from tensorherd.worker.engine.model.examples import Examples
    from tensorherd.worker.engine.pooling import Pooling
    from tensorherd.worker.engine.requests.inputs import Inputs
    from tensorherd.worker.engine.requests.prompts import Prompts
    from tests.support.models import SMOL, hub_folder, tiny_model
    from tests.support.scripted import TEMPLATE

    prompts = Prompts(AutoTokenizer.from_pretrained(hub_folder(SMOL), chat_template=TEMPLATE), {}, 49152, 2**19)
    begin, chat = prompts.begin, functools.partial(bodies.parse, kind=Chatting)

    def schema(given):
        return lambda: GenerateRequest(text="Hi", json_schema=given if isinstance(given, str) else json.dumps(given))

    def tools(*texts, **options):
        return lambda: GenerateRequest(chat=Chat(messages=[{"role": "user", "content": "Hi"}], tools=texts, **options))

    def tool(parameters):
        return json.dumps({"function": {"name": "f", "parameters": parameters}})

    def files(name, text):
        return lambda: Checkpoint(Layout(Files({SINGLE: WEIGHTS, "vocab.txt": b"a", name: text.encode()})))

    def config(**values):
        return files("config.json", json.dumps({"model_type": "qwen2", **values}))

    inputs = Inputs(tiny_model("llama"), Examples(files("config.json", "{}")()), 64)
    pooling = functools.partial(Pooling, generates=False)
    begin(schema({})())
    names, long = [f"k{n}" for n in range(15_000)], chain(12_000, lambda ref: ref)
    return {
        "a body of unknown keys": (chat, lambda: json.dumps(dict.fromkeys(range(MANY), 0)).encode(), "model"),
        "a body of wrong biases": (
            chat,
            lambda: json.dumps({"model": "a", "logit_bias": dict.fromkeys(range(MANY), "x")}).encode(),
            "logit_bias",
        ),
        "a body of many messages": (chat, lambda: b'{"messages": [' + b'{"role": "a"},' * 200_000 + b"0]}", "parts"),
        "a body of backslashes": (chat, lambda: b'{"a": "\\ud83d' + b"\\\\" * 2**23 + b'"}', "model"),
        "a manifest of one field again and again": (Manifest, lambda: [b"\x08\x01" * 2**20] * 16, "at most"),
        "inputs that inflate": (inputs.read, lambda: {"input_ids": frame("zstd", 2**28, 2**28)}, "decode to"),
        "wide modules": (pooling, files("modules.json", "[" + "[]," * 10**7), "commas"),
        "a config of a billion layers": (read_config, config(num_hidden_layers=10**9), "num_hidden_layers"),
        "a tower of a billion layers": (read_config, config(vision_config={"depths": [10**9]}), "depths"),
        "a config of a billion labels": (read_config, config(num_labels=10**9), "num_labels"),
        "a deep config": (read_config, files("config.json", '{"a":' * 500 + "0" + "}" * 500), "nested"),
        "a wide config": (read_config, files("config.json", "[" + "[]," * 10**7), "commas"),
        "a wide tokenizer": (read_tokenizer, files("tokenizer.json", "[" + "[]," * 10**7), "commas"),
        "a deep tokenizer": (read_tokenizer, files("tokenizer.json", "[" * 10**6), "cannot be opened"),
        "a billion tokens": (read_tokenizer, files("tokenizer_config.json", '{"extra_ids": 1000000000}'), "extra_ids"),
        "a chain of references": (begin, schema(long), "^read$"),
        "references between deep schemas": (begin, schema(chain(160, nested)), "^read$"),
        "references that double": (begin, schema(chain(3000, lambda ref: {"allOf": [ref, ref]})), "^read$"),
        "a tool with such a chain": (begin, tools(tool(long), must_call=True), "^read$"),
        "a deep schema": (begin, schema('{"items":' * 10**5), "nested"),
        "a wide schema": (begin, schema({"enum": names * 3}), "commas"),
        "a long schema": (begin, schema({"const": "a" * 2**24}), "KiB"),
        "many properties": (begin, schema({"properties": dict.fromkeys(names, True)}), "`properties`"),
        "many required": (begin, schema({"required": names}), "`required`"),
        "many patterns": (begin, schema({"patternProperties": dict.fromkeys(names, True)}), "`patternProperties`"),
        "a long pattern": (begin, schema({"pattern": r"\pL" * 10**5}), "`pattern`"),
        "a large strict tool": (begin, tools(tool({"required": names}), must_call=True, strict=["f"]), "the tool f"),
        "a large tool": (begin, tools(tool({"required": names}), must_call=True), "^read$"),
        "wide tools": (begin, tools(*[tool({"enum": [[]] * 5000})] * 300), "commas"),
        "many tools": (begin, tools(*["{}"] * 10**5), "at most 512"),
        "a tool that is none": (begin, tools('{"function": []}'), "a tool is"),
        "deep options": (begin, tools(template_options="[" * 10**5), "nested"),
    }


def _bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _try(name, read, make, expected):
    given = make()
    resource.setrlimit(resource.RLIMIT_AS, (_bytes("VmSize") + CAP_BYTES,) * 2)
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts from here.
    signal.alarm(60)
    resident, start, outcome = _bytes("VmHWM"), time.process_time(), "read"
    try:
        read(given)
    except TensorherdError as error:
        outcome = str(error)
    cost = {"seconds": time.process_time() - start, "bytes": _bytes("VmHWM") - resident}
    print(json.dumps({"name": name, "outcome": outcome[:2000], "expected": expected, **cost}), flush=True)


if __name__ == "__main__":
    for name, case in {"formats": formats, "models": models}[sys.argv[1]]().items():
        if not (child := os.fork()):
            _try(name, *case)
            os._exit(0)
        if status := os.waitpid(child, 0)[1]:
            sys.exit(f"{name}: the process ended with the status {status}")
