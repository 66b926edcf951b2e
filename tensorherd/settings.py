"""The daemons' settings: flags over variables over a YAML file over defaults."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from tensorherd.errors import ConfigError
from tensorherd.fields import (
    CommaSeparated,
    Declared,
    DeviceName,
    Duration,
    Endpoint,
    Lowercase,
    Name,
    Pairs,
    Size,
    Text,
    from_text,
    pairs,
)
from tensorherd.files import expanded
from tensorherd.units import Address
from tensorherd.yamlfile import read_mapping

COORDINATOR_PORT = 7450
WORKER_PORT = 7451
HTTP_PORT = 7480
MEMBER_PORTS = range(7500, 7756)
EVERY_DEVICE = "*"


def state_home(kind: str) -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "tensorherd" / kind


def _by_device(value: Any) -> Any:
    return pairs(value) if isinstance(value, dict | list) or "=" in str(value) else {EVERY_DEVICE: value}


Role = Literal["serve", "store", "jobs", "parameters"]
Folder = Annotated[Path, AfterValidator(lambda path: expanded(path).absolute())]


class DaemonSettings(Declared):
    connect_timeout: Duration = Field(5, description="How long a peer may take to accept a connection.")
    keepalive: Duration = Field(10, description="How long a connection to a worker may leave a ping unanswered.")
    reconnect_interval: Duration = Field(0.5, description="The wait before a lost connection is tried again.")
    stop_timeout: Duration = Field(2, description="How long calls under way may take once the daemon is told to stop.")
    log_level: Annotated[Literal["debug", "info", "warning", "error"], Lowercase] = Field(
        "info", description="debug, info, warning or error."
    )
    exit_with_stdin: bool = Field(False, description="Stop when standard input closes, as when a parent process dies.")

    @classmethod
    def variables(cls, environment: Mapping[str, str]) -> dict[str, Any]:
        return {key: value for key in cls.model_fields if (value := environment.get(f"TENSORHERD_{key.upper()}"))}

    @classmethod
    def load(cls, flags: Mapping[str, Any], config: Path | None, environment: Mapping[str, str]) -> Self:
        config = config or (Path(name) if (name := environment.get("TENSORHERD_CONFIG")) else None)
        values, origins = read_mapping(config) if config else ({}, {})
        origins.pop("", None)  # A clash between two settings need not come from the file.
        given = [(key, value, f"TENSORHERD_{key.upper()}") for key, value in cls.variables(environment).items()]
        for key, value, origin in given + [(key, value, "--" + key.replace("_", "-")) for key, value in flags.items()]:
            values[key] = value
            origins = {path: where for path, where in origins.items() if not path.startswith(f"{key}.")} | {key: origin}
        return cls.parse(values, origins, ConfigError)


class CoordinatorSettings(DaemonSettings):
    dir: Folder = Field(
        default_factory=lambda: state_home("coordinator"),
        description="Where the state is kept. By default, `~/.local/state/tensorherd/coordinator`.",
    )
    listen: Endpoint = Field(Address("0.0.0.0", COORDINATOR_PORT), description="For gRPC. Port 0 picks a free one.")
    advertise: Annotated[list[Endpoint], CommaSeparated] = Field(
        default_factory=list, max_length=8, description="Hosts that tokens carry. By default, this host's addresses."
    )
    http: Annotated[Endpoint | None, from_text(lambda text: None if text.strip().lower() == "off" else text)] = Field(
        Address("127.0.0.1", HTTP_PORT), description="For the APIs, the dashboard, metrics and probes, or `off`."
    )
    http_tls: Annotated[Literal["auto", "on", "off"], Lowercase] = Field(
        "auto", description="`auto` is plain on loopback, and TLS elsewhere. `off` is for behind a proxy or a VPN."
    )
    http_certificate: Folder | None = Field(
        None, description="For HTTPS, in PEM. By default, one from the cluster's CA."
    )
    http_key: Folder | None = Field(None, description="Its key, unless that is in the same file.")
    ca_certificate: Folder | None = Field(
        None, description="A CA of your own, then its issuers, in PEM. By default, one is made on the first start."
    )
    ca_key: Folder | None = Field(None, description="Its key, unless that is in the same file. Needed only once.")
    http_keepalive: Duration = Field(10, description="The silence after which a response is sent something to skip.")
    login: bool = Field(True, description="Log this user in as admin.")
    heartbeat_interval: Duration = Field(1, description="How often workers report.")
    failure_timeout: Duration = Field(5, description="The silence after which a worker has failed.")
    grace_period: Duration = Field(15, description="After a start, the extra time that workers have to come back.")
    offline_timeout: Duration = Field(1, description="How long a worker whose stream broke has to come back.")
    host_wait: Duration = Field(
        120, description="The longest wait for a lost host when replacing it would take a long download."
    )
    outage_timeout: Duration = Field(300, description="How long nothing moves after most workers vanish together.")
    settle_time: Duration = Field(
        15, description="How long a worker is up before shards move to it by choice. Each recent loss doubles it."
    )
    shun_time: Duration = Field(600, description="How long a broken link or host is avoided. Each relapse doubles it.")
    scale_out_command: str | None = Field(
        None, description="Run, without a shell, when a `scale-out` deployment finds no standby worker."
    )
    scale_out_interval: Duration = Field(300, description="How long that may take, and the wait before it runs again.")
    etcd: Annotated[list[Annotated[str, Field(pattern=r"^https?://[^/@\s]+/?$")]], CommaSeparated] = Field(
        default_factory=list, description="URLs of an etcd for the state, shared by several coordinators."
    )
    etcd_prefix: Text = Field("/tensorherd/", min_length=1, description="Of this cluster's keys in etcd.")
    etcd_ca: Folder | None = Field(None, description="The CA of etcd's certificates. By default, the system's.")
    etcd_certificate: Folder | None = Field(None, description="A client certificate for etcd.")
    etcd_key: Folder | None = Field(None, description="Its key, unless that is in the same file.")
    cluster_key: Folder | None = Field(
        None, description="The file with the key that encrypts the state in etcd. By default, `cluster.key` in `dir`."
    )
    leader_ttl: Duration = Field(4, description="The lease of the leader in etcd, in whole seconds.")
    profile_timeout: Duration = Field(300, description="How long a worker may take to find and prove a model.")
    replan_interval: Duration = Field(
        2, description="How often a replica that lost a host, and fits nowhere, is tried."
    )
    join_ttl: Duration = Field(86400, description="How long a join token lasts.")
    certificate_ttl: Duration = Field(7 * 86400, description="How long a certificate lasts. It is renewed halfway.")

    @property
    def http_is_tls(self) -> bool:
        needed = self.http_certificate is not None or (self.http is not None and not self.http.is_loopback)
        return self.http is not None and (needed if self.http_tls == "auto" else self.http_tls == "on")

    @model_validator(mode="after")
    def _certificate_is_used(self) -> Self:
        if (self.http_key and not self.http_certificate) or (self.http_certificate and not self.http_is_tls):
            raise ValueError("http_key needs http_certificate, and that needs http with TLS")
        if self.ca_key and not self.ca_certificate:
            raise ValueError("ca_key needs ca_certificate")
        return self

    @model_validator(mode="after")
    def _silence_outlasts_heartbeats(self) -> Self:
        if self.failure_timeout < 2 * self.heartbeat_interval:
            raise ValueError("failure_timeout must be at least twice heartbeat_interval")
        if not self.etcd and (self.etcd_ca or self.etcd_certificate or self.etcd_key or self.cluster_key):
            raise ValueError("etcd_ca, etcd_certificate, etcd_key and cluster_key need etcd")
        if self.scale_out_command is not None and not shlex.split(self.scale_out_command):
            raise ValueError("scale_out_command is empty")
        return self


class WorkerSettings(DaemonSettings):
    join: str | None = Field(None, repr=False, description="A join token, or a file with one. Needed only once.")
    rejoin: bool = Field(True, description="Use that token even after `node remove`. The systemd units do not.")
    dir: Folder = Field(
        default_factory=lambda: state_home("worker"),
        description="Where the identity and the chunks are kept. By default, `~/.local/state/tensorherd/worker`.",
    )
    name: Name | None = Field(None, description="Unique in the cluster, and fixed on joining. By default, the host's.")
    listen: Endpoint = Field(
        Address("0.0.0.0"), description="Without a port, the first free one from 7451. Port 0 picks any free ones."
    )
    coordinator: Annotated[list[Endpoint], CommaSeparated] = Field(
        default_factory=list, max_length=8, description="Where else to look for it, besides the token's addresses."
    )
    ports: int = Field(24, ge=2, le=1000, description="The length of the port range: one for the agent and each shard.")
    advertise: Annotated[list[Endpoint], CommaSeparated] = Field(
        default_factory=list,
        max_length=8,
        description="Hosts that peers dial; the coordinator dials the first. By default, this host's addresses.",
    )
    device: Annotated[list[DeviceName], CommaSeparated] = Field(
        default_factory=list, description="cpu, cuda:N or mps. By default, every GPU, or the CPU if there is none."
    )
    memory: Annotated[dict[Literal["*"] | DeviceName, Size], BeforeValidator(_by_device)] = Field(
        default_factory=dict,
        description="The budget on each device, as `2GiB` or `cpu=8GiB,cuda:0=20GiB`. By default, all that it has.",
    )
    threads: int | None = Field(None, ge=1, le=1024, description="For CPU arithmetic. By default, one for each core.")
    zone: Text = Field("", description="Where the host stands, such as a rack or a room.")
    label: Annotated[dict[Name, Text], Pairs] = Field(
        default_factory=dict, max_length=64, description="KEY=VALUE, which a deployment can ask for."
    )
    share: Folder | None = Field(None, description="A directory whose folders can be deployed as `share:NAME`.")
    role: Annotated[list[Annotated[Role, Lowercase]], CommaSeparated] = Field(
        default_factory=lambda: list(get_args(Role)[:2]),
        min_length=1,
        description="serve, store, jobs (which runs operators' code here) and parameters. By default, the first two.",
    )
    job_user: Text | None = Field(
        None, description="Run jobs as this user. The worker must be root, or able to change user."
    )
    job_dir: Folder | None = Field(None, description="For jobs' files and logs. By default, `jobs` in `dir`.")
    disk: Size | None = Field(
        None, description="The budget for copies and the cache, in `dir`. By default, half of the free space."
    )
    eviction: Annotated[Literal["lru", "lfu", "fifo", "age"], Lowercase] = Field(
        "lru", description="What leaves a full cache first: lru, lfu or fifo. `age` is lru, with `cache_age` too."
    )
    cache_age: Duration | None = Field(
        None, description="Under `age`, a cached chunk that is unused for this long is dropped. By default, a week."
    )
    peer_selection: Annotated[Literal["nearest", "round-robin"], Lowercase] = Field(
        "nearest", description="Among a chunk's holders: `nearest` and least loaded, or `round-robin`."
    )
    chunk_timeout: Duration = Field(120, description="How long a peer that is alive may take over one chunk.")
    repair_delay: Duration = Field(10, description="After the members change, the wait before copies are rebuilt.")
    collect_delay: Duration = Field(20, description="How long the chunks of a dropped version stay.")
    resume_window: Duration = Field(600, description="How long the chunks of an interrupted write stay.")
    audit_interval: Duration = Field(60, description="How often the copies are counted, and 64 of them verified.")
    probe_interval: Duration = Field(
        120, description="How often each link, and the share of the CPU, is measured again."
    )
    hub_timeout: Duration = Field(30, description="How long the Hub may stay silent.")
    standby: bool = Field(False, description="Run shards only for `scale-out` deployments that have lost a host.")
    coordinator_timeout: Duration = Field(5, description="How long the coordinator may leave a ping unanswered.")
    stall_timeout: Duration = Field(
        5, description="A shard is restarted when it holds a step this long, beyond its speed's due, with no progress."
    )
    drain_timeout: Duration = Field(60, description="After SIGTERM, how long shards may take to move or finish.")
    restart_delay: Duration = Field(
        1, description="The wait before a shard that has failed twice starts again. It doubles up to 64x."
    )

    @property
    def port_range(self) -> range:
        """The agent and each shard take the first of these that is free."""
        first = WORKER_PORT if self.listen.port is None else self.listen.port
        return range(first, min(first + self.ports, 65536)) if first else range(1)

    @model_validator(mode="after")
    def _advertises_a_host(self) -> Self:
        if any(each.port is not None or each.is_wildcard for each in self.advertise):
            raise ValueError("advertise takes hosts and no port, since each shard has a port of its own")
        return self

    @property
    def computes(self) -> bool:
        return {*self.role} != {"store"}

    @model_validator(mode="after")
    def _jobs_can_run(self) -> Self:
        if (self.job_user or self.job_dir) and "jobs" not in self.role:
            raise ValueError("job_user and job_dir need the role jobs")
        if self.job_user and not self.job_dir:
            raise ValueError("job_user needs a job_dir, since that user must not be let into the worker's own")
        return self

    @model_validator(mode="after")
    def _ages_under_age(self) -> Self:
        if self.cache_age and self.eviction != "age":
            raise ValueError("cache_age needs eviction: age")
        return self
