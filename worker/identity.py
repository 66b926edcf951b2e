"""A worker's key, certificate and token, in `identity.json`."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from tensorherd.errors import ConfigError
from tensorherd.files import write_private
from tensorherd.wire.certificates import Credentials, key_id, proven_key, signing_request


class Identity(BaseModel):
    """The key is saved before joining, so that a join which is cut short can be repeated."""

    format: Literal[1] = 1
    name: str
    key: bytes = Field(repr=False)
    token: str = Field("", repr=False)
    authority: bytes = b""
    certificate: bytes = b""

    @property
    def id(self) -> str:
        return key_id(proven_key(signing_request(self.key)))


class IdentityFile:
    """The agent writes it. Its shards read it for each connection, and so follow its renewals."""

    def __init__(self, directory: Path) -> None:
        self.path, self.removed = directory / "identity.json", directory / "identity.removed"

    def read(self) -> Identity:
        try:
            return Identity.model_validate_json(self.path.read_bytes())
        except OSError as error:
            raise ConfigError(f"cannot read {self.path}: {error.strerror}") from None
        except ValidationError:
            raise ConfigError(f"{self.path} is damaged, or was written by a newer tensorherd") from None

    def write(self, identity: Identity) -> None:
        write_private(self.path, identity.model_dump_json(indent=1).encode())

    def credentials(self) -> Credentials:
        identity = self.read()
        return Credentials(identity.authority, identity.key, identity.certificate)
