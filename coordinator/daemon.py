"""Starts a coordinator."""

import asyncio
import contextlib
import logging

from tensorherd.coordinator.access import Access
from tensorherd.coordinator.controller import Controller
from tensorherd.coordinator.deployments import Deployments
from tensorherd.coordinator.directory import keep_directory
from tensorherd.coordinator.doctor import Doctor
from tensorherd.coordinator.etcd import EtcdStorage
from tensorherd.coordinator.events import Events
from tensorherd.coordinator.gate import Gate
from tensorherd.coordinator.http.server import Http
from tensorherd.coordinator.leader import Leader
from tensorherd.coordinator.ledger import Ledger
from tensorherd.coordinator.logins import hand_out_tokens
from tensorherd.coordinator.membership import Membership
from tensorherd.coordinator.metrics import Metrics
from tensorherd.coordinator.models import Models
from tensorherd.coordinator.recall import keep_recalling
from tensorherd.coordinator.router import Router
from tensorherd.coordinator.services import ClusterService, InferenceService
from tensorherd.coordinator.storage import Deposed, SqliteStorage, Storage
from tensorherd.coordinator.training.groups import GroupService
from tensorherd.coordinator.training.jobs import JobService
from tensorherd.coordinator.training.servers import ServerService
from tensorherd.coordinator.weights import CatalogService
from tensorherd.coordinator.workers import Workers
from tensorherd.daemon import notify, run_daemon
from tensorherd.errors import ConfigError, Unavailable
from tensorherd.settings import COORDINATOR_PORT, CoordinatorSettings
from tensorherd.tasks import run_together
from tensorherd.tokens import MAX_ADDRESSES
from tensorherd.units import Address
from tensorherd.v1.catalog_pb2_grpc import add_CatalogServicer_to_server
from tensorherd.v1.cluster_pb2_grpc import add_ClusterServicer_to_server
from tensorherd.v1.group_pb2_grpc import add_GroupsServicer_to_server
from tensorherd.v1.inference_pb2_grpc import add_InferenceServicer_to_server
from tensorherd.v1.job_pb2_grpc import add_JobsServicer_to_server
from tensorherd.v1.node_pb2_grpc import add_MembershipServicer_to_server
from tensorherd.v1.parameters_pb2_grpc import add_ServersServicer_to_server
from tensorherd.wire.addresses import own_addresses
from tensorherd.wire.server import Server, check_free
from tensorherd.wire.status import COORDINATORS_KEY

log = logging.getLogger(__name__)

REGISTRY_SECONDS = 0.5
SERVICES = ("Cluster", "Inference", "Catalog", "Membership", "Groups", "Jobs", "Servers")


def run_coordinator(settings: CoordinatorSettings) -> None:
    run_daemon(settings, settings.dir, lambda: _serve(settings))


def open_storage(settings: CoordinatorSettings) -> Storage:
    """A flag that was added or forgotten must not start a new, empty cluster in the place of one that exists."""
    database, key = settings.dir / "state.db", settings.dir / "cluster.key"
    if settings.etcd and database.exists():
        raise ConfigError(f"{settings.dir} keeps a cluster in SQLite; move it to etcd with `backup` and `restore`")
    if not settings.etcd and key.exists():
        raise ConfigError(f"{settings.dir} belongs to a cluster in etcd; give --etcd, or another --dir")
    return EtcdStorage(settings) if settings.etcd else SqliteStorage(database)


async def _serve(settings: CoordinatorSettings) -> None:
    """Only the leader listens for gRPC, so whoever dials all the coordinators finds it."""
    asked = COORDINATOR_PORT if settings.listen.port is None else settings.listen.port
    port = check_free(settings.listen.host, range(asked, asked + 1))
    addresses = _addresses(settings, port)
    async with contextlib.AsyncExitStack() as stack:
        http = Http(
            settings, [each.host for each in (*addresses, *(own_addresses(settings.http) if settings.http else ()))]
        )
        if settings.http:
            await stack.enter_async_context(http.listening(settings.http))
            log.info("HTTP is on %s", http.url)
        stack.push_async_callback((storage := open_storage(settings)).close)
        while True:
            if settings.etcd:
                log.info("standing by until etcd makes this coordinator the leader")
                notify("READY=1")
            await storage.campaign(_addresses(settings, port))
            try:
                await run_together(storage.hold(), _lead(settings, storage, port, http))
            except Unavailable as error:
                if not settings.etcd:
                    raise
                log.warning("%s", error)
                await asyncio.sleep(0 if isinstance(error, Deposed) else settings.reconnect_interval)


def _addresses(settings: CoordinatorSettings, port: int) -> list[Address]:
    """They may change while it runs, as under DHCP."""
    return [Address(each.host, each.port or port) for each in settings.advertise or own_addresses(settings.listen)]


async def _lead(settings: CoordinatorSettings, storage: Storage, port: int, http: Http) -> None:
    ledger = await Ledger.open(storage, settings)
    events, access = Events(ledger), Access(ledger, settings.join_ttl)
    workers = Workers(ledger.authority, settings)
    models, membership = Models(ledger, workers), Membership(ledger, access, settings)
    router, deployments = Router(ledger, events, workers.credentials), Deployments(ledger, events, models)
    metrics = Metrics(ledger.state)
    leader = Leader(ledger, access, gate := Gate(ledger, access, router, metrics), metrics, events)
    controller = Controller(ledger, events, models, membership, router, access)
    groups, jobs = GroupService(ledger, access), JobService(ledger, events, workers, controller.planning)
    server = Server(settings, access.guard, workers.credentials, mutual=False)
    cluster = ClusterService(leader, deployments, Doctor(ledger, access, workers), http.url)
    add_ClusterServicer_to_server(cluster, server.grpc)  # type: ignore[arg-type]
    add_InferenceServicer_to_server(InferenceService(gate, access), server.grpc)  # type: ignore[arg-type]
    add_CatalogServicer_to_server(CatalogService(ledger, access, models, settings), server.grpc)  # type: ignore[arg-type]
    add_GroupsServicer_to_server(groups, server.grpc)  # type: ignore[arg-type]
    add_JobsServicer_to_server(jobs, server.grpc)  # type: ignore[arg-type]
    add_ServersServicer_to_server(ServerService(ledger, access), server.grpc)  # type: ignore[arg-type]
    add_MembershipServicer_to_server(membership, server.grpc)  # type: ignore[arg-type]

    async def learn_coordinators() -> bool:
        known, listed = access.addresses, await storage.coordinators()
        access.addresses = list(dict.fromkeys([*_addresses(settings, port), *listed]))[:MAX_ADDRESSES]
        if listed:
            membership.name_coordinators(texts := list(map(str, access.addresses)))
            server.guarded.greeting = ((COORDINATORS_KEY, ",".join(texts)),)
        return access.addresses != known

    async def open_doors() -> None:
        server.listen(settings.listen.host, range(port, port + 1))
        await server.start(*(f"tensorherd.v1.{name}" for name in SERVICES))
        log.info("the coordinator listens on %s", Address(settings.listen.host, port))
        events.add("coordinator", f"the one at {access.addresses[0]} leads, in term {ledger.term}")
        await hand_out_tokens(access, settings, announce=True)
        notify("READY=1")
        while True:
            await asyncio.sleep(REGISTRY_SECONDS)
            with contextlib.suppress(Unavailable):
                if await learn_coordinators():
                    await hand_out_tokens(access, settings, announce=False)

    await learn_coordinators()  # The tokens of jobs carry them.
    try:
        # The controller goes first, so that no worker is ever sent the empty assignment of a coordinator not yet awake.
        await run_together(
            controller.run(),
            keep_directory(ledger, access, membership),
            keep_recalling(ledger, access, workers),
            events.keep_saving(),
            gate.keep_saving(),
            http.lead(leader),
            groups.run(),
            jobs.run(),
            open_doors(),
        )
    finally:
        await server.stop(at_once=True)  # Callers take their answers up again with whoever leads next.
        router.close()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(gate.save(), settings.stop_timeout)
        await ledger.close()
