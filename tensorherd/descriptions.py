"""Hosts as a user describes them, to ask what a plan would be."""

from collections import Counter
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from tensorherd.fields import (
    CommaSeparated,
    Declared,
    DeviceName,
    Lowercase,
    Name,
    Pairs,
    Size,
    Text,
    from_text,
)
from tensorherd.specs import Spec
from tensorherd.units import parse_duration, parse_flops, parse_rate

MOST_HOSTS = 256
Rate = Annotated[float, from_text(parse_rate), Field(ge=1, le=1e18)]


class Network(Declared):
    """What it leaves out is as it would be without it."""

    latency: Annotated[float, from_text(parse_duration), Field(ge=0, le=3600)] | None = None
    bandwidth: Rate | None = None


class LinkDescription(Network):
    between: Annotated[list[Text], CommaSeparated] = Field(min_length=2, max_length=2)
    """Hosts or zones."""


class DeviceDescription(Declared):
    name: DeviceName = "cpu"
    memory: Size
    bandwidth: Rate
    flops: Annotated[float, from_text(parse_flops), Field(ge=1e3, le=1e21)]
    dtypes: Annotated[list[Annotated[Literal["float32", "bfloat16", "float16"], Lowercase]], CommaSeparated] = Field(
        default_factory=list
    )


class HostDescription(Declared):
    name: Name
    count: int = Field(1, ge=1, le=MOST_HOSTS)
    devices: list[DeviceDescription] = Field(min_length=1, max_length=16)
    zone: Text = ""
    labels: Annotated[dict[Name, Text], Pairs] = Field(default_factory=dict, max_length=64)
    network: Network = Field(default_factory=Network)
    disk: Size = 0
    disk_bandwidth: Rate = 5e8

    @property
    def names(self) -> list[str]:
        return [self.name] if self.count == 1 else [f"{self.name}-{at + 1}" for at in range(self.count)]

    @model_validator(mode="after")
    def _devices_differ(self) -> Self:
        _check_distinct([device.name for device in self.devices], "device")
        return self


class ClusterDescription(Spec):
    extend: bool = False
    hosts: list[HostDescription] = Field(default_factory=list, max_length=MOST_HOSTS)
    network: Network = Field(default_factory=Network)
    links: list[LinkDescription] = Field(default_factory=list, max_length=1024)

    @model_validator(mode="after")
    def _hosts_differ(self) -> Self:
        if sum(host.count for host in self.hosts) > MOST_HOSTS:
            raise ValueError(f"a description has at most {MOST_HOSTS} hosts")
        if not self.hosts and not self.extend:
            raise ValueError("a description needs `hosts`")
        _check_distinct([name for host in self.hosts for name in host.names], "host")
        return self


def _check_distinct(names: list[str], kind: str) -> None:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"the {kind} {twice[0]} is described twice")
