"""The HTTP port: probes for load balancers and supervisors."""

import contextlib
import errno
from collections.abc import AsyncIterator, Callable

from aiohttp import web

from tensorherd.errors import ConfigError
from tensorherd.settings import HTTP_PORT
from tensorherd.units import Address


@contextlib.asynccontextmanager
async def serving_http(address: Address, leads: Callable[[], bool]) -> AsyncIterator[int]:
    """Yields the port. A coordinator that stands by is healthy, and not ready."""

    async def health(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readiness(_: web.Request) -> web.Response:
        return web.Response(text="ok\n") if leads() else web.Response(text="standing by\n", status=503)

    application = web.Application()
    application.add_routes([web.get("/healthz", health), web.get("/readyz", readiness)])
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    try:
        port = HTTP_PORT if address.port is None else address.port
        try:
            await web.TCPSite(runner, address.host, port).start()
        except OSError as error:
            cause = "the port is in use" if error.errno == errno.EADDRINUSE else error.strerror
            raise ConfigError(
                f"cannot listen on {Address(address.host, port)}: {cause}; choose another --http, or off"
            ) from None
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()
