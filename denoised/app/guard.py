"""Turn away foreign hosts, foreign origins and oversized bodies before any route sees them."""

import ipaddress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from denoised.app.problems import Problem, respond
from denoised.settings import Settings

MAX_BODY_BYTES = 64 * 2**10
MAX_UPLOAD_BYTES = 128 * 2**20


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower().rstrip(".") == "localhost"


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        if not self._settings.needs_keys and (fault := self._foreign(headers)):
            return await respond(403, fault)(scope, receive, send)
        limit = MAX_UPLOAD_BYTES if scope["path"].endswith("/v1/edit") else MAX_BODY_BYTES
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            if int(headers.get("content-length", 0)) <= limit:
                message = await receive()
                received += len(message.get("body", b""))
                if received <= limit:
                    return message
            raise Problem(413, f"the body is larger than {limit:,} bytes")

        await self._app(scope, receive_within_limit, send)

    def _foreign(self, headers: Headers) -> str | None:
        """Without keys, any web page could otherwise reach this server through its visitor's browser."""
        host, origin = headers.get("host", ""), headers.get("origin")
        if not is_loopback(host if host.endswith("]") else host.rsplit(":", 1)[0]):
            return f"Host {host!r} is refused: without DENOISED_API_KEYS, only localhost is served"
        if origin is not None and origin.lower() not in (
            f"http://{host.lower()}",
            *self._settings.cors_origins,
        ):
            return f"Origin {origin!r} is refused: it is not in DENOISED_CORS_ORIGINS"
        return None
