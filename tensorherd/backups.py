"""The file that holds a coordinator's whole state."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from tensorherd.errors import AlreadyExists, BadData, InvalidRequest, NotFound
from tensorherd.files import write_private
from tensorherd.v1.state_pb2 import Backup

_START = b"tensorherd backup 1\n"
MAX_BYTES = 2**30


def write_backup(path: Path, records: Mapping[str, bytes]) -> None:
    body = Backup(records=records).SerializeToString(deterministic=True)
    if os.path.lexists(path):
        raise AlreadyExists(f"{path} is there already; choose another name")
    try:
        write_private(path, _START + hashlib.sha256(body).digest() + body)
    except OSError as error:
        raise InvalidRequest(f"cannot write {path}: {error.strerror}") from None


def read_backup(path: Path) -> dict[str, bytes]:
    try:
        with path.open("rb") as file:
            if file.read(len(_START)) != _START:
                raise BadData(f"{path} is not a tensorherd backup, or is from a newer release")
            digest, body = file.read(32), file.read(MAX_BYTES)
    except OSError as error:
        raise NotFound(f"cannot read {path}: {error.strerror}") from None
    if hashlib.sha256(body).digest() != digest:
        raise BadData(f"{path} is damaged or cut short")
    return dict(Backup.FromString(body).records)
