"""Metrics, and the dashboard. Its files hold nothing of the cluster, so they need no token."""

from collections import deque
from collections.abc import Iterator
from pathlib import Path

from aiohttp import web
from prometheus_client import generate_latest

from tensorherd.coordinator.http.exchange import Exchange
from tensorherd.wire.messages import plain

SHOWN_EVENTS = 100
_KINDS = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "frame-ancestors 'none'; form-action 'none'"
)


def pages() -> Iterator[web.RouteDef]:
    for file in Path(__file__).with_name("dashboard").iterdir():

        async def page(
            _: web.Request, text: str = file.read_text("utf-8"), kind: str = _KINDS[file.suffix]
        ) -> web.Response:
            return web.Response(text=text, content_type=kind, headers={"Content-Security-Policy": _POLICY})

        yield web.get("/" + file.name.removesuffix("index.html"), page)


async def metrics(exchange: Exchange) -> web.StreamResponse:
    headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
    return web.Response(body=generate_latest(exchange.leader.metrics.registry), headers=headers)


async def status(exchange: Exchange) -> web.StreamResponse:
    events = deque([each async for each in exchange.leader.events.since(0, follow=False)], SHOWN_EVENTS)
    return web.json_response(plain(exchange.leader.metrics.status()) | {"events": list(map(plain, events))})
