"""Checkpoints that `torch.save` wrote. They are opened with `weights_only`, so nothing in them is executed."""

import io
import itertools
import pickle
import re
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import torch

from tensorherd.errors import BadData, NeedsUpload, TensorherdError
from tensorherd.weights.checkpoint import MAX_FILE_BYTES, Header, Origin
from tensorherd.weights.source import TensorInfo
from tensorherd.wire.tensors import dtype_name

MAX_INFLATION = 32
_DESCRIPTOR_BYTES = (0, 16, 24)
"""What may stand between a zip record's data and the next record."""


class _File(io.RawIOBase):
    def __init__(self, origin: Origin, name: str) -> None:
        self._origin, self._name, self._size, self._at = origin, name, origin.size(name), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max((0, self._at, self._size)[whence] + offset, 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        stop = min(self._at + len(buffer), self._size)
        data = self._origin.read(self._name, self._at, stop) if stop > self._at else b""
        memoryview(buffer).cast("B")[: len(data)] = data
        self._at += len(data)
        return len(data)


def _is_zipped(origin: Origin, file: str) -> bool:
    return bytes(origin.read(file, 0, 2)) == b"PK"


def _archive(origin: Origin, file: str) -> zipfile.ZipFile:
    """torch writes its records plainly, but takes deflated ones too, and inflates them all at once."""
    archive = zipfile.ZipFile(io.BufferedReader(_File(origin, file)))
    if sum(each.file_size for each in archive.infolist()) > max(MAX_INFLATION * origin.size(file), MAX_FILE_BYTES):
        raise BadData(f"{origin.label}: {file} inflates to over {MAX_INFLATION} times its size; save it uncompressed")
    return archive


def load(origin: Origin, file: str, device: str = "cpu") -> Mapping[str, torch.Tensor]:
    what = f"{origin.label}: {file}"
    try:
        if _is_zipped(origin, file):
            _archive(origin, file).close()
        loaded = torch.load(io.BufferedReader(_File(origin, file)), map_location=device, weights_only=True)
    except TensorherdError:
        raise
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and (code := re.search(r"GLOBAL (\S+)", str(error))):
            raise BadData(f"{what} holds code ({code[1]}), which is never run; save its tensors alone") from None
        raise BadData(f"{what} is truncated, or is not a file of tensors ({type(error).__name__})") from None
    if not isinstance(loaded, Mapping):
        raise BadData(f"{what} holds a {type(loaded).__name__}, not a state dict")
    if strays := [name for name, each in loaded.items() if not (isinstance(name, str) and torch.is_tensor(each))]:
        raise BadData(f"{what} is not a plain state dict: its {strays[0]!r} is not a tensor")
    return loaded


def check_sums(origin: Origin, file: str) -> None:
    """torch itself never checks them. It can be told not to write them, which leaves them 0."""
    if _is_zipped(origin, file):
        try:
            with _archive(origin, file) as archive:
                if any(record.CRC for record in archive.infolist()) and (record := archive.testzip()):
                    raise BadData(f"{origin.label}: {file} is damaged in {record}")
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError):
            raise BadData(f"{origin.label}: {file} is truncated, or is not a file of tensors") from None


def header(origin: Origin, file: str) -> Header:
    """Where each tensor's bytes lie. Raises `NeedsUpload` for a file in which they do not lie plainly."""
    awkward = NeedsUpload(f"{origin.label}: {file} cannot be read by ranges; publish it from a path")
    if not _is_zipped(origin, file):
        raise awkward
    tensors = load(origin, file, "meta")
    with _archive(origin, file) as archive:
        records = sorted(archive.infolist(), key=lambda record: record.header_offset)
        if any(each.filename.endswith("/byteorder") and archive.read(each) != b"little" for each in records):
            raise awkward
        # torch works offsets out as if it had written the archive, so each is checked against the directory.
        ends = [*(record.header_offset for record in records[1:]), archive.start_dir]
    plain = {
        (end - gap - record.file_size, record.file_size)
        for (record, end), gap in itertools.product(zip(records, ends, strict=True), _DESCRIPTOR_BYTES)
        if record.compress_type == zipfile.ZIP_STORED
    }
    found = {}
    for name, tensor in tensors.items():
        if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg() or not tensor.is_contiguous():
            raise awkward
        storage: Any = tensor.untyped_storage()
        start, inside = getattr(storage, "_checkpoint_offset", None), int(tensor.storage_offset()) * tensor.itemsize
        if tensor.numel() and ((start, storage.nbytes()) not in plain or inside + tensor.nbytes > storage.nbytes()):
            raise awkward
        found[name] = (TensorInfo(dtype_name(tensor.dtype), tuple(tensor.shape)), (start or 0) + inside)
    return found
