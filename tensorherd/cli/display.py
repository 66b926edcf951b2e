"""Text for a terminal."""

import json
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tensorherd.client.blocking import Client
    from tensorherd.tokens import Token


def connect() -> "Client":
    from tensorherd.client.blocking import Client

    return Client(disk=os.environ.get("TENSORHERD_CLIENT_DISK") or None)


def save_login(token: "Token") -> None:
    from tensorherd.tokens import log_in

    if kept := log_in(token):
        print(f"Your login to another cluster was moved to {kept}.")


def printable(text: str) -> str:
    """Names and model output must not drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [headings, *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def layers_cell(layers: Sequence[int], note: str) -> str:
    return f"{layers[0]}-{layers[1] - 1}{f' ({note})' * bool(note)}"


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2), flush=True)
