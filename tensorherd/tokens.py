"""The one line of text that is all a worker or a client needs."""

import base64
import binascii
import hashlib
import os
import re
import secrets
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from tensorherd.errors import Unauthenticated
from tensorherd.files import expanded, read_text, write_private
from tensorherd.units import Address

PREFIX = "th1_"
MAX_LENGTH, MAX_ADDRESSES = 8192, 20
MAX_FILE_BYTES = 4 * MAX_LENGTH
_PIN_BYTES, _SECRET_BYTES, _CHECK_BYTES = 32, 24, 4
_RUN = r"[\w-]{40}"
"""Enough of a token to hold its secret, and more than most names in a path."""


@dataclass(frozen=True)
class Token:
    """`th1_`, then in URL-safe base64: the pin, the secret, the addresses, and a CRC that catches a bad paste."""

    addresses: tuple[Address, ...]
    pin: bytes
    """The SHA-256 of the CA's certificate."""
    secret: bytes = field(default_factory=lambda: secrets.token_bytes(_SECRET_BYTES), repr=False)

    @property
    def digest(self) -> str:
        """What the coordinator keeps in place of the secret."""
        return hashlib.sha256(self.secret).hexdigest()

    def also_at(self, addresses: Iterable[Address]) -> "Token":
        """With more addresses, by default on the same port. If there are too many, the oldest go."""
        fresh = [Address(each.host, each.port or self.addresses[0].port) for each in addresses]
        if {*fresh} <= {*self.addresses}:
            return self
        return replace(self, addresses=tuple(dict.fromkeys((*fresh, *self.addresses)))[:MAX_ADDRESSES])

    def encode(self) -> str:
        body = self.pin + self.secret + ",".join(map(str, self.addresses)).encode()
        checked = body + zlib.crc32(body).to_bytes(_CHECK_BYTES)
        return PREFIX + base64.urlsafe_b64encode(checked).decode().rstrip("=")

    @classmethod
    def parse(cls, text: str) -> "Token":
        text = text.strip()
        if len(text) > MAX_LENGTH or not re.fullmatch(PREFIX + r"[\w-]+", text, re.ASCII):
            raise Unauthenticated(f"that is not a tensorherd token, which is one line that starts with {PREFIX}")
        try:
            checked = base64.urlsafe_b64decode(text.removeprefix(PREFIX) + "==")
            body, check = checked[:-_CHECK_BYTES], checked[-_CHECK_BYTES:]
            hosts = body[_PIN_BYTES + _SECRET_BYTES :].decode().split(",")
            token = cls(tuple(map(Address.parse, hosts)), body[:_PIN_BYTES], body[_PIN_BYTES:][:_SECRET_BYTES])
            whole = zlib.crc32(body) == int.from_bytes(check) and token.encode() == text
            if whole and all(address.port for address in token.addresses):
                return token
        except (binascii.Error, ValueError):
            pass
        raise Unauthenticated("the token is damaged or cut short; copy it again, whole")

    @classmethod
    def given(cls, token_or_file: str | os.PathLike[str]) -> "Token":
        """A token as a user gave it: the text itself, or the path of a file with it."""
        text = str(os.fspath(token_or_file) if isinstance(token_or_file, os.PathLike) else token_or_file).strip()
        if text.startswith(PREFIX):
            return cls.parse(text)
        try:
            lines = read_text(expanded(text), MAX_FILE_BYTES).splitlines()
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            # Any other text may be a mangled secret, so it is not repeated.
            if text and (os.path.lexists(text) or (re.search(r"[./]", text) and not re.search(_RUN, text))):
                raise Unauthenticated(redacted(f"cannot read the token file {text[:300]}: {cause}")) from None
            raise Unauthenticated(f"that is neither a token, which starts with {PREFIX}, nor a file with one") from None
        written = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
        if not written:
            raise Unauthenticated(f"the token file {text} is empty")
        if len(written) > 1:
            raise Unauthenticated(f"{text}, line {written[1][0]}: a token file holds one token, on one line")
        try:
            return cls.parse(written[0][1])
        except Unauthenticated as error:
            raise Unauthenticated(f"{text}, line {written[0][0]}: {error}") from None

    @classmethod
    def find(cls, given: str | os.PathLike[str] | None) -> "Token":
        """The token that a client uses: the one given, `TENSORHERD_TOKEN`, or the one saved by `tensorherd login`."""
        if given is None:
            given = os.environ.get("TENSORHERD_TOKEN") or None
        if given is None and not login_path().exists():
            raise Unauthenticated("no token: run `tensorherd login TOKEN`, or set TENSORHERD_TOKEN")
        return cls.given(login_path() if given is None else given)

    def save(self, path: Path) -> None:
        write_private(path, f"{self.encode()}\n".encode())


def redacted(message: str) -> str:
    """For a message that quotes what a user wrote, where a token may have been pasted by mistake."""
    return re.sub(PREFIX + r"[\w-]{8,}", PREFIX + "...", message, flags=re.IGNORECASE)


def login_path() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "tensorherd" / "token"


def log_in(token: Token) -> Path | None:
    """Save `token` as this user's. A login to another cluster may be its only copy, so it is set aside and returned."""
    path, kept = login_path(), None
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        previous = Token.given(path)
    except Unauthenticated:
        previous = token
    if previous.pin != token.pin:
        previous.save(kept := path.with_name(f"token.{previous.pin.hex()[:8]}"))
    token.save(path)
    return kept
