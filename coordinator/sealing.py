"""Encrypts what goes to etcd, so that whoever can read or write etcd gains neither the CA's key nor a token."""

import os
import re
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from tensorherd.errors import ConfigError
from tensorherd.files import read_text, write_private

_PREFIX, _FORMAT, _NONCE_BYTES = "thk1_", b"\1", 12


class Seal:
    """AES-256-GCM, with each value bound to its key."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            found = re.fullmatch(_PREFIX + "([0-9a-f]{64})", read_text(path, 1024).strip().lower())
        except FileNotFoundError:
            raise ConfigError(
                f"this etcd already holds a cluster; copy cluster.key from one of its coordinators to {path}"
            ) from None
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot read {path}: {getattr(error, 'strerror', 'it is not text')}") from None
        if not found:
            raise ConfigError(f"{path} is not a cluster key, which is one line that starts with {_PREFIX}")
        self._cipher = AESGCM(bytes.fromhex(found[1]))

    @staticmethod
    def create(path: Path) -> None:
        try:
            write_private(path, f"{_PREFIX}{os.urandom(32).hex()}\n".encode())
        except OSError as error:
            raise ConfigError(f"cannot write {path}: {error.strerror}") from None

    def close(self, key: str, value: bytes) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return _FORMAT + nonce + self._cipher.encrypt(nonce, value, key.encode())

    def open(self, key: str, sealed: bytes) -> bytes:
        if not sealed.startswith(_FORMAT):
            raise ConfigError(f"etcd's {key} has an unknown format; upgrade tensorherd to read it")
        try:
            return self._cipher.decrypt(sealed[1 : 1 + _NONCE_BYTES], sealed[1 + _NONCE_BYTES :], key.encode())
        except (InvalidTag, ValueError):
            raise ConfigError(
                f"{self._path} does not open etcd's {key}; copy cluster.key from one of that cluster's coordinators"
            ) from None
