"""Protobuf messages between an agent and its child."""

import asyncio
import socket
from typing import Self, TypeVar

from google.protobuf.message import Message

M = TypeVar("M", bound=Message)


class Pipe:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def over(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=end))

    def send(self, message: Message) -> None:
        data = message.SerializeToString()
        self._writer.write(len(data).to_bytes(4) + data)

    async def receive(self, kind: type[M]) -> M | None:
        """None once the other process has gone."""
        try:
            size = int.from_bytes(await self._reader.readexactly(4))
            return kind.FromString(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None

    def close(self) -> None:
        self._writer.close()
