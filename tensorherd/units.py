"""Sizes, durations and addresses, as people type and read them."""

import ipaddress
import re
from typing import NamedTuple

_NUMBER = r"(\d{1,18}(?:\.\d{1,18})?)\s*"
_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_SECONDS = {
    unit: seconds
    for seconds, units in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
    }.items()
    for unit in units.split()
}


def parse_size(text: str) -> int:
    """Bytes. `GB` is decimal; `GiB` and a bare `G` are binary, as in systemd and Docker."""
    match = re.fullmatch(_NUMBER + r"(?:([kmgt])(i?b?)|b?)", text.strip().lower())
    if not match:
        raise ValueError(f"{text[:80]!r} is not a size such as 2GiB, 2 GB or 512m")
    number, prefix, suffix = match.groups("")
    base: int = 1000 if suffix == "b" else 1024
    return round(float(number) * int(base ** _POWERS[prefix]))


def parse_duration(text: str) -> float:
    """Seconds, which is also what a bare number means."""
    plain = text.strip().lower()
    if re.fullmatch(_NUMBER, plain):
        return float(plain)
    sound = re.fullmatch(rf"(?:{_NUMBER}[a-z]+\s*){{1,16}}", plain)
    parts = re.findall(_NUMBER + r"([a-z]+)", plain) if sound else []
    if not parts or any(unit not in _SECONDS for _, unit in parts):
        raise ValueError(f"{text[:80]!r} is not a duration such as 500ms, 30s or 1h30m")
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def parse_rate(text: str) -> float:
    """Bytes a second. Bits are written as `Mbit/s`, `Mbps` or `Mb/s`."""
    if match := re.fullmatch(_NUMBER + r"([kKmMgGtT]?)(?:[bB]its?(?:/s)?|bps|b/s)", text.strip()):
        return float(match[1]) * int(1000 ** _POWERS[match[2].lower()]) / 8
    try:
        return parse_size(text.strip().lower().removesuffix("/s"))
    except ValueError:
        raise ValueError(f"{text[:80]!r} is not a rate such as 1 Gbit/s or 20 GB/s") from None


def parse_flops(text: str) -> float:
    if match := re.fullmatch(_NUMBER + r"(e\+?\d{1,2})?([kmgt]?) ?(?:flops?(?:/s)?)?", text.strip().lower()):
        return float(match[1] + (match[2] or "")) * int(1000 ** _POWERS[match[3]])
    raise ValueError(f"{text[:80]!r} is not a speed such as 90 GFLOP/s or 35 TFLOPS")


def format_rate(bytes_a_second: float) -> str:
    megabits = bytes_a_second * 8 / 1e6
    return f"{megabits / 1000:.1f} Gbit/s" if megabits >= 1000 else f"{megabits:.{int(megabits < 10)}f} Mbit/s"


def format_size(size: float) -> str:
    for unit, scale in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:.{0 if size >= 100 * scale else 1 if size >= 10 * scale else 2}f} {unit}"
    return f"{size:.0f} B"


class Address(NamedTuple):
    """A host, and a port unless it was left out."""

    host: str
    port: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Read `HOST`, `HOST:PORT`, `[IPV6]:PORT`, or `:PORT` for every interface."""
        text = text.strip()
        if text.count(":") > 1 and "[" not in text:
            text = f"[{text}]"
        match = re.fullmatch(
            r"(?:\[(?=[^\]]*[:.])([0-9a-fA-F:.]{2,45})\]|([\w.-]{0,253}))(?::(\d{1,5}))?", text, re.ASCII
        )
        if not text or not match or int(match[3] or 0) > 65535 or (not match[3] and text.isdigit()):
            raise ValueError(f"{text[:80]!r} is not an address such as 10.0.0.5:7450")
        return cls(match[1] or match[2] or "0.0.0.0", int(match[3]) if match[3] else None)

    @property
    def is_wildcard(self) -> bool:
        return self.host in ("0.0.0.0", "::")

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port is None else f"{host}:{self.port}"
