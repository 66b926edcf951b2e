"""Starts a coordinator."""

import asyncio
import contextlib
import ipaddress
import logging
import socket
import sys

import psutil

from tensorherd.coordinator.access import Access
from tensorherd.coordinator.controller import Controller
from tensorherd.coordinator.directory import keep_directory
from tensorherd.coordinator.ledger import Ledger
from tensorherd.coordinator.membership import Membership
from tensorherd.coordinator.models import Models
from tensorherd.coordinator.router import Router
from tensorherd.coordinator.services import ClusterService, InferenceService
from tensorherd.coordinator.storage import SqliteStorage
from tensorherd.coordinator.web import serving_http
from tensorherd.coordinator.weights import CatalogService
from tensorherd.coordinator.workers import Workers
from tensorherd.daemon import notify, run_daemon
from tensorherd.errors import Unauthenticated
from tensorherd.settings import COORDINATOR_PORT, CoordinatorSettings
from tensorherd.specs import Scope, TokenSpec
from tensorherd.tasks import run_together
from tensorherd.tokens import Token, log_in
from tensorherd.units import Address
from tensorherd.v1.catalog_pb2_grpc import add_CatalogServicer_to_server
from tensorherd.v1.cluster_pb2_grpc import add_ClusterServicer_to_server
from tensorherd.v1.inference_pb2_grpc import add_InferenceServicer_to_server
from tensorherd.v1.node_pb2_grpc import add_MembershipServicer_to_server
from tensorherd.wire.server import Server

log = logging.getLogger(__name__)

MAX_ADDRESSES = 4
_FILED: tuple[Scope, ...] = ("join", "admin")


def run_coordinator(settings: CoordinatorSettings) -> None:
    run_daemon(settings, settings.dir, lambda: _serve(settings))


async def _serve(settings: CoordinatorSettings) -> None:
    async with contextlib.AsyncExitStack() as stack:
        storage = stack.enter_context(contextlib.closing(SqliteStorage(settings.dir / "state.db")))
        ledger = await Ledger.open(storage, settings)
        access, workers = Access(ledger, settings.join_ttl), Workers(ledger.authority, settings)
        membership, router = Membership(ledger, access, settings), Router(ledger, settings, workers.credentials)
        models = Models(ledger, workers)
        controller = Controller(ledger, settings, models, membership, router)

        server = Server(settings, access.guard, workers.credentials, mutual=False)
        add_ClusterServicer_to_server(ClusterService(ledger, access), server.grpc)  # type: ignore[arg-type]
        add_InferenceServicer_to_server(InferenceService(router), server.grpc)  # type: ignore[arg-type]
        add_CatalogServicer_to_server(CatalogService(ledger, access, models, settings), server.grpc)  # type: ignore[arg-type]
        add_MembershipServicer_to_server(membership, server.grpc)  # type: ignore[arg-type]
        asked = COORDINATOR_PORT if settings.listen.port is None else settings.listen.port
        port = server.listen(settings.listen.host, range(asked, asked + 1))
        access.addresses = [
            Address(each.host, each.port or port) for each in settings.advertise or _own(settings.listen)
        ]

        async def open_doors() -> None:
            await server.start(*(f"tensorherd.v1.{name}" for name in ("Cluster", "Inference", "Catalog", "Membership")))
            stack.callback(router.close)
            stack.push_async_callback(server.stop)
            log.info("the coordinator listens on %s", Address(settings.listen.host, port))
            if settings.http:
                http_port = await stack.enter_async_context(serving_http(settings.http))
                log.info("HTTP is on %s", Address(settings.http.host, http_port))
            await _hand_out_tokens(access, ledger, settings)
            notify("READY=1")
            await asyncio.Event().wait()

        # The controller goes first, so that no worker is ever sent the empty assignment of a coordinator not yet awake.
        await run_together(controller.run(), keep_directory(ledger, access, membership), open_doors())


def _own(listen: Address) -> list[Address]:
    """This host's addresses, that of its default route first. Its name may not resolve for others."""
    if not listen.is_wildcard:
        return [Address(listen.host)]
    hosts = []
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect(("192.0.2.1", 9))  # Asks the routing table, and sends nothing.
        hosts.append(probe.getsockname()[0])
    states = psutil.net_if_stats()
    for name, addresses in psutil.net_if_addrs().items():
        if name in states and states[name].isup:
            hosts += [each.address for each in addresses if each.family == socket.AF_INET]
    outward = [host for host in dict.fromkeys(hosts) if not ipaddress.ip_address(host).is_loopback]
    return [Address(host) for host in outward[:MAX_ADDRESSES] or ["127.0.0.1"]]


async def _hand_out_tokens(access: Access, ledger: Ledger, settings: CoordinatorSettings) -> None:
    join, admin = [await _token_file(access, ledger, settings, scope) for scope in _FILED]
    # Anything but a terminal may be a log.
    shown = join.encode() if join and sys.stdout.isatty() else settings.dir / "join.token"
    if join:
        print(f"Join a worker with:\n\n    tensorherd worker --join {shown}\n", flush=True)
    else:
        print("To join a worker, make a token with `tensorherd token create NAME --scope join`.", flush=True)
    if settings.login and admin:
        try:
            if kept := log_in(admin):
                print(f"Your login to another cluster was moved to {kept}.", flush=True)
        except OSError as error:
            log.warning("cannot log this user in (%s); use `tensorherd login %s`", error, settings.dir / "admin.token")


async def _token_file(access: Access, ledger: Ledger, settings: CoordinatorSettings, scope: Scope) -> Token | None:
    """Make the token if its file is missing, as on the first start. One that was revoked or has expired stays so."""
    path = settings.dir / f"{scope}.token"
    try:
        saved = Token.given(path)
    except Unauthenticated:
        saved = None
    if saved is None or saved.pin != ledger.authority.pin:
        saved = await access.create(TokenSpec(name=scope, scope=scope), replace=True)
    token = Token(tuple(access.addresses), saved.pin, saved.secret)
    token.save(path)
    try:
        access.identify(token.digest)
    except Unauthenticated:
        return None
    return token
