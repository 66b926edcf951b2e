"""A shard as a user writes it: `0-9`, `10-19@b`, `20-29@c/cuda:0`, or `0-14@a+b` for two tensor ranks."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tensorherd.fields import check_device, check_name

_FORMS = "0-9, 10-19@NODE, 20-29@NODE/cuda:0 or 0-14@NODE+NODE"


class Cut(NamedTuple):
    first: int
    end: int
    places: tuple[str, ...] = ()
    """`NODE` or `NODE/DEVICE` for each rank. Without them, the planner chooses."""

    @classmethod
    def parse(cls, given: Any) -> "Cut":
        """Text names the last layer. A pair or a range names the one after it, as `status --json` does."""
        if isinstance(given, Mapping):
            return cls._of_mapping(given)
        if isinstance(given, range):
            given = (given.start, given.stop)
        if isinstance(given, list | tuple) and len(given) == 2 and all(map(_is_number, given)):
            given = f"{int(given[0])}-{int(given[1]) - 1}"
        match = re.fullmatch(r"(\d{1,6})(?:-(-?\d{1,6}))?(?:@(.+))?", str(given).replace(" ", ""), re.ASCII)
        if not match:
            raise ValueError(f"{str(given)[:80]!r} is not a shard such as {_FORMS}")
        cut = cls(
            int(match[1]), int(match[2] or match[1]) + 1, tuple(map(_place, filter(None, (match[3] or "").split("+"))))
        )
        if cut.end <= cut.first:
            raise ValueError(f"the shard {cut} has no layer")
        return cut

    @classmethod
    def _of_mapping(cls, given: Mapping[Any, Any]) -> "Cut":
        keys = {str(key).lower(): value for key, value in given.items()}
        if len(keys) < len(given):
            raise ValueError("a key of a shard appears twice")
        keys = {key: value for key, value in keys.items() if value is not None}
        if (
            "layers" not in keys
            or keys.keys() - {"layers", "node", "nodes", "device"}
            or {"node", "nodes"} <= keys.keys()
        ):
            raise ValueError("a shard has the key `layers`, and may have `node` or `nodes`, and `device`")
        nodes = keys.get("nodes", keys.get("node", []))
        if "device" in keys and not nodes:
            raise ValueError("a shard's `device` needs its `node`")
        device = f"/{keys['device']}" if "device" in keys else ""
        places = tuple(_place(f"{node}{device}") for node in (nodes if isinstance(nodes, list | tuple) else [nodes]))
        cut = cls.parse(keys["layers"])
        return cut._replace(places=cut.places + places)

    @property
    def nodes(self) -> list[str]:
        return [place.partition("/")[0] for place in self.places]

    def __str__(self) -> str:
        return f"{self.first}-{self.end - 1}{'@' * bool(self.places)}{'+'.join(self.places)}"


def check_cuts(cuts: Sequence[Cut]) -> list[Cut]:
    """Return them in order, if they cover the layers from 0 on, each once."""
    ordered = sorted(cuts)
    for before, cut in zip([Cut(0, 0), *ordered], ordered, strict=False):
        if cut.first < before.end:
            raise ValueError(f"the shards {before} and {cut} overlap at layer {cut.first}")
        if cut.first > before.end:
            raise ValueError(f"the shards leave a gap: none has {layers_text(before.end, cut.first)}")
    return ordered


def layers_text(first: int, end: int) -> str:
    return f"layer {first}" if end == first + 1 else f"layers {first}-{end - 1}"


def _is_number(value: object) -> bool:
    """Numbers are floats once they have been in a Struct, and text in our YAML."""
    return bool(
        re.fullmatch(r"\d{1,6}", str(value).removesuffix(".0") if type(value) is float else str(value), re.ASCII)
    )


def _place(text: str) -> str:
    node, slash, device = text.partition("/")
    return check_name(node) + (f"/{check_device(device.lower())}" if slash else "")
