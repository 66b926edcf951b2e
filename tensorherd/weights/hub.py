"""A model on the Hugging Face Hub, as `HF_ENDPOINT` and `HF_TOKEN` configure it."""

import contextlib
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import quote

from huggingface_hub import constants, get_session
from huggingface_hub.utils import build_hf_headers, validate_repo_id  # type: ignore[attr-defined]

from tensorherd.errors import BadData, InvalidRequest, NeedsUpload, NotFound, TensorherdError
from tensorherd.weights.checkpoint import MAX_FILE_BYTES, parse_json

ATTEMPTS = 4
T = TypeVar("T")


class HubRepository:
    """An `Origin` at the commit that `org/name[@revision]` stands for now."""

    def __init__(self, model: str, timeout: float) -> None:
        self.label, _, revision = model.partition("@")
        self._timeout = timeout
        self._sizes: dict[str, int] = {}
        self._signed: dict[str, str] = {}
        """Where the Hub last sent us for each file. It limits how often it may be asked, and its storage does not."""
        try:
            validate_repo_id(self.label)
        except ValueError:
            raise InvalidRequest(
                f"{model[:200]!r} is not a model: give org/name[@revision], share:NAME, herd:NAME or a path"
            ) from None
        if revision in (".", ".."):
            raise InvalidRequest(f"{revision!r} is not a revision")
        url = f"{constants.ENDPOINT}/api/models/{self.label}/revision/{quote(revision or 'main', safe='')}"
        page = f"the Hub's page for {model}"
        listing = parse_json(self._get(url, {}, model, lambda reply: _whole(reply, MAX_FILE_BYTES, page)), page)
        self.commit = str(listing.get("sha"))
        try:
            self.names = frozenset(str(entry["rfilename"]) for entry in listing.get("siblings", ()))
        except (KeyError, TypeError):
            raise BadData(f"{page} does not list its files") from None

    def size(self, name: str) -> int:
        if name not in self._sizes:
            self.read(name, 0, 1)
        return self._sizes[name]

    def read(self, name: str, start: int, stop: int) -> bytes:
        what = f"{self.label}'s {name}"

        def body(reply: Any) -> bytes:
            if reply.status_code == 416:
                self._sizes.setdefault(name, 0)
                return b""
            if match := re.fullmatch(rf"bytes {start}-\d+/(\d+)", reply.headers.get("content-range", "")):
                self._sizes[name] = int(match[1])
                if reply.history:
                    self._signed[name] = str(reply.url)
                return _whole(reply, stop - start, what)
            # A server may answer a range with the whole file. That is tolerable only for a file's start.
            if reply.status_code != 200 or start:
                raise BadData(f"the Hub does not serve byte ranges of {what}")
            if "content-length" not in reply.headers:
                whole = _whole(reply, MAX_FILE_BYTES, what)
                self._sizes[name] = len(whole)
                return whole[:stop]
            self._sizes[name] = int(reply.headers["content-length"])
            return bytes(next(reply.iter_bytes(stop), b""))

        headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        if signed := self._signed.get(name):
            with contextlib.suppress(NotFound):  # It expires.
                return self._get(signed, headers, what, body)
        url = f"{constants.ENDPOINT}/{self.label}/resolve/{self.commit}/{quote(name)}"
        return self._get(url, headers, what, body)

    def _get(self, url: str, headers: dict[str, str], what: str, body: Callable[[Any], T]) -> T:
        if url.startswith(f"{constants.ENDPOINT}/"):  # No other host is shown the token.
            headers = build_hf_headers() | headers
        for attempt in range(ATTEMPTS):
            time.sleep(0.25 * (2**attempt - 1))
            try:
                with get_session().stream(
                    "GET", url, headers=headers, timeout=self._timeout, follow_redirects=True
                ) as reply:
                    if reply.status_code in (401, 403, 404):
                        raise NotFound(
                            f"{what} is not on the Hub (HTTP {reply.status_code}). Check the name and revision; "
                            "a private or gated model needs HF_TOKEN in a worker's environment."
                        )
                    if reply.status_code < 300 or reply.status_code == 416:
                        return body(reply)
                    problem = f"HTTP {reply.status_code}"
            except TensorherdError:
                raise
            except Exception as error:  # The HTTP library differs between releases of huggingface_hub.
                problem = type(error).__name__
                if "Timeout" in problem or "Offline" in problem:
                    break
        raise NeedsUpload(f"cannot fetch {what} from the Hub ({problem})")


def _whole(reply: Any, most: int, what: str) -> bytes:
    parts, size = [], 0
    for part in reply.iter_bytes():
        if (size := size + len(part)) > most:
            raise BadData(f"the Hub sends more than {most} bytes for {what}")
        parts.append(part)
    return b"".join(parts)
