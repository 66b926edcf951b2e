"""Listens, and lets a request reach its handler only with the scope that its route needs."""

import asyncio
import contextlib
import errno
import logging
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from aiohttp import web

from tensorherd.coordinator.access import GRANTS
from tensorherd.coordinator.http import anthropic, openai, watching
from tensorherd.coordinator.http.bodies import Bodies
from tensorherd.coordinator.http.exchange import Exchange
from tensorherd.coordinator.http.tls import Tls
from tensorherd.coordinator.leader import Leader
from tensorherd.errors import ConfigError, NotFound, PermissionDenied, TensorherdError, Unauthenticated, Unavailable
from tensorherd.settings import HTTP_PORT, CoordinatorSettings
from tensorherd.tokens import Token
from tensorherd.units import Address

log = logging.getLogger(__name__)
_silent = logging.Logger("aiohttp", logging.CRITICAL + 1)
"""aiohttp quotes a request that it cannot parse, and that may hold a token."""

Handler = Callable[[Exchange], Awaitable[web.StreamResponse]]
ROUTES: Sequence[tuple[str, str, str, Handler]] = (
    ("GET", "/v1/models", "infer", openai.models),
    ("GET", "/v1/models/{name}", "infer", openai.model),
    ("POST", "/v1/completions", "infer", openai.completions),
    ("POST", "/v1/chat/completions", "infer", openai.chat),
    ("POST", "/v1/embeddings", "infer", openai.embeddings),
    ("POST", "/v1/messages", "infer", anthropic.messages),
    ("POST", "/v1/messages/count_tokens", "infer", anthropic.count_tokens),
    ("GET", "/metrics", "monitor", watching.metrics),
    ("GET", "/api/status", "monitor", watching.status),
)
_CROSS_ORIGIN = {"Access-Control-Allow-Origin": "*", "Access-Control-Expose-Headers": "x-request-id"}
"""Any page may call, since a browser adds no token by itself."""


class Http:
    """A coordinator that stands by has no `leader`. It is healthy, and not ready."""

    def __init__(self, settings: CoordinatorSettings, hosts: Sequence[str]) -> None:
        self._settings, self._hosts, self._bodies = settings, hosts, Bodies()
        self._tls = Tls(settings, hosts) if settings.http_is_tls else None
        self._leader: Leader | None = None
        self._tasks: set[asyncio.Task[object]] = set()
        self.url = ""

    def application(self) -> web.Application:
        application = web.Application()
        application.add_routes([web.get("/healthz", _healthy), web.get("/readyz", self._ready), *watching.pages()])
        application.add_routes(
            web.route(verb, path, self._guarded(scope, handler)) for verb, path, scope, handler in ROUTES
        )
        application.add_routes(
            [web.options("/v1/{_:.*}", _preflight), web.route("*", "/{_:.*}", self._guarded("", _missing))]
        )
        application.on_response_prepare.append(_mark)
        return application

    @contextlib.asynccontextmanager
    async def listening(self, address: Address) -> AsyncIterator[None]:
        quick = {
            "handler_cancellation": True,
            "shutdown_timeout": 0.5,
            "keepalive_timeout": 75,
            "auto_decompress": False,
        }
        await (runner := web.AppRunner(self.application(), access_log=None, logger=_silent, **quick)).setup()  # type: ignore[arg-type]
        try:
            port = await _bind(runner, address, self._tls.context if self._tls else None)
            host = self._hosts[0] if address.is_wildcard else address.host
            self.url = f"http{'s' * bool(self._tls)}://{Address(host, port)}"
            yield
        finally:
            await runner.cleanup()

    async def lead(self, leader: Leader) -> None:
        """Serve until cancelled. Calls that are under way then lose their connections, so that callers try again."""
        try:
            self._leader = leader
            await (self._tls.keep_fresh(leader.ledger.authority) if self._tls else asyncio.Event().wait())
        finally:
            self._leader = None
            for task in self._tasks:
                task.cancel()

    async def _ready(self, _: web.Request) -> web.Response:
        return web.Response(text="ok\n") if self._leader else web.Response(text="standing by\n", status=503)

    def _guarded(self, scope: str, handler: Handler) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
        async def handle(request: web.Request) -> web.StreamResponse:
            task, describe = asyncio.current_task(), anthropic.error if "/messages" in request.path else openai.error
            assert task
            self._tasks.add(task)
            try:
                if not self._leader:
                    raise Unavailable("this coordinator stands by; call the one that leads")
                info = self._leader.access.identify(digest := _presented(request).digest)
                if scope and scope not in GRANTS[info.scope]:
                    raise PermissionDenied(f"this needs a token of scope {scope}; {info.name} has {info.scope}")
                with Exchange(request, self._leader, digest, self._bodies, describe) as exchange:
                    return await handler(exchange)
            except ConnectionError:
                return web.Response(status=499)
            except Exception as error:
                if not isinstance(error, TensorherdError):
                    log.exception("%s failed", handler.__name__)
                    error = TensorherdError(f"internal error ({type(error).__name__}); see the coordinator's log")
                status, body = describe(error)
                return web.json_response(body, status=status, headers={"Retry-After": "1"} if error.retryable else {})
            finally:
                self._tasks.discard(task)

        return handle


async def _bind(runner: web.AppRunner, address: Address, tls: ssl.SSLContext | None) -> int:
    port = HTTP_PORT if address.port is None else address.port
    try:
        await web.TCPSite(runner, address.host, port, ssl_context=tls, backlog=1024).start()
    except OSError as error:
        cause = "the port is in use" if error.errno == errno.EADDRINUSE else error.strerror
        raise ConfigError(
            f"cannot listen on {Address(address.host, port)}: {cause}; choose another --http, or off"
        ) from None
    return int(runner.addresses[0][1])


def _presented(request: web.Request) -> Token:
    scheme, _, text = request.headers.get("Authorization", "").partition(" ")
    if not (text := text if scheme.lower() == "bearer" else request.headers.get("x-api-key", "")):
        raise Unauthenticated(
            "this needs a token as the API key; make one with `tensorherd token create NAME --scope infer`"
        )
    return Token.parse(text)


async def _mark(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update({"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"})
    if request.path.startswith("/v1/"):
        response.headers.update(_CROSS_ORIGIN)
    if visit := request.get(Exchange.VISIT):
        response.headers.update(dict.fromkeys(("x-request-id", "request-id"), visit.id))


async def _healthy(_: web.Request) -> web.Response:
    return web.Response(text="ok\n")


async def _preflight(request: web.Request) -> web.Response:
    asked = request.headers.get("Access-Control-Request-Headers", "authorization")
    return web.Response(status=204, headers={"Access-Control-Allow-Headers": asked if asked.isascii() else ""})


async def _missing(_: Exchange) -> web.StreamResponse:
    raise NotFound(f"there is no such route; there are {', '.join(f'{verb} {path}' for verb, path, *_ in ROUTES)}")
