"""Writes a model as a folder that `from_pretrained` opens."""

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from tensorherd.errors import AlreadyExists, InvalidRequest
from tensorherd.weights.checkpoint import SINGLE
from tensorherd.weights.source import Source, read_parts
from tensorherd.wire.dtypes import DTYPES


def write_folder(source: Source, names: Sequence[str], folder: Path, on_bytes: Callable[[int], None]) -> None:
    """The weights appear last, and whole. safetensors cannot tie tensors, so a tied one is written under each name."""
    # The widest first, so that each tensor is aligned.
    names, header, offset = sorted(names, key=lambda name: -DTYPES[source.tensors[name].dtype].size), {}, 0
    for name in names:
        info = source.tensors[name]
        if (kind := DTYPES[info.dtype].safetensors) is None:
            raise InvalidRequest(f"safetensors cannot hold {name}, which is {info.dtype}")
        header[name] = {"dtype": kind, "shape": info.shape, "data_offsets": [offset, offset + info.size]}
        offset += info.size
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    text += b" " * (-len(text) % 8)
    partial = folder / f".partial-{secrets.token_hex(4)}"
    try:
        if taken := [name for name in (SINGLE, *source.files) if os.path.lexists(folder / name)]:
            raise AlreadyExists(f"{folder / taken[0]} is there already; choose another folder")
        partial.mkdir(parents=True)
        for name in source.files:
            (partial / name).parent.mkdir(exist_ok=True)
            (partial / name).write_bytes(source.read_file(name))
        with (partial / SINGLE).open("wb") as file, contextlib.closing(read_parts(source, names)) as parts:
            file.write(len(text).to_bytes(8, "little") + text)
            for part in parts:
                file.write(part)
                on_bytes(len(part))
            file.flush()
            os.fsync(file.fileno())
        for name in (*source.files, SINGLE):
            (folder / name).parent.mkdir(exist_ok=True)
            (partial / name).rename(folder / name)
    except OSError as error:
        raise InvalidRequest(f"cannot write to {folder}: {error.strerror}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
