"""A group's key-value store. It lives in the coordinator's state, and each change is made once."""

import itertools
import secrets
import threading
import time
from collections.abc import Iterable
from typing import Any

from tensorherd.client.connection import Connection
from tensorherd.errors import InvalidRequest, Unavailable
from tensorherd.v1.group_pb2 import KeyReply, KeyRequest

Value = bytes | str


class Keys:
    """Values are bytes. Text is stored as UTF-8, and a number that `add` keeps as its digits."""

    def __init__(self, connection: Connection, group: str, generation: int, timeout: float) -> None:
        self._connection, self.timeout = connection, timeout
        self._where: dict[str, Any] = {"group": group, "generation": generation}
        self._caller, self._numbers, self._changing = secrets.token_hex(6), itertools.count(1), threading.Lock()

    def get(self, key: str, timeout: float | None = None) -> bytes:
        """It waits for the key."""
        deadline = time.monotonic() + (seconds := self.timeout if timeout is None else timeout)
        while True:
            if (reply := self._use(KeyRequest.GET, key, seconds=max(deadline - time.monotonic(), 1e-6))).HasField(
                "value"
            ):
                return reply.value
            if time.monotonic() >= deadline:
                raise Unavailable(f"the key {key[:200]!r} was not set within {seconds:g} s")

    def wait(self, keys: str | Iterable[str], timeout: float | None = None) -> None:
        deadline = time.monotonic() + (self.timeout if timeout is None else timeout)
        for key in [keys] if isinstance(keys, str) else keys:
            self.get(key, round(max(deadline - time.monotonic(), 0), 3))

    def set(self, key: str, value: Value) -> None:
        self._change(KeyRequest.SET, key, value=as_bytes(value))

    def add(self, key: str, amount: int = 1) -> int:
        return int(self._change(KeyRequest.ADD, key, amount=amount).value)

    def compare_and_set(self, key: str, expected: Value | None, value: Value) -> bool:
        """Set it if it is `expected`, where None is absent, and say whether it was."""
        old = None if expected is None else as_bytes(expected)
        return self._change(KeyRequest.COMPARE_AND_SET, key, expected=old, value=as_bytes(value)).changed

    def delete(self, key: str) -> bool:
        return self._change(KeyRequest.DELETE, key).changed

    def __contains__(self, key: str) -> bool:
        return self._use(KeyRequest.GET, key).HasField("value")

    def __len__(self) -> int:
        return self._use(KeyRequest.COUNT, "").number

    def _change(self, operation: Any, key: str, **values: Any) -> KeyReply:
        with self._changing:
            return self._use(operation, key, caller=self._caller, number=next(self._numbers), **values)

    def _use(self, operation: Any, key: str, **values: Any) -> KeyReply:
        try:
            request = KeyRequest(operation=operation, key=key, **(self._where | values))
        except (TypeError, ValueError):
            raise InvalidRequest("a key is text, a value is bytes or text, and an amount is a whole number") from None
        reply: KeyReply = self._connection.call("Use", request, long=True)
        return reply


def as_bytes(value: Value) -> bytes:
    return value.encode() if isinstance(value, str) else value
