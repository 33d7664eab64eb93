"""Serving one local page and its JSON API, on Starlette and uvicorn."""

import contextlib
import ipaddress
import json
import secrets
import socket
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Receive, Scope, Send

# Whatever a name or a file holds, the only script that runs is the page's own.
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # The address may hold a secret.
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # Tomorrow, the same address may serve something else.
}
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_NO_SECRET = (
    "This address is incomplete or out of date. Open the whole address that pycasp printed when it "
    "last started. Any unsaved edits will be there."
)


def listen(host: str, port: int, advice: str = "--host or --port") -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise OSError(
            f"Cannot listen on {host}, port {port}: {cause}. Choose another {advice}."
        ) from error
    # Without this, a reply's body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(
    listener: socket.socket,
    host: str,
    routes: Sequence[BaseRoute],
    statuses: Mapping[type[Exception], int],
    announce: Callable[[str, bool], object],
    *,
    is_private: bool = False,
) -> None:
    """Until interrupted. `announce` is given the address, and whether only this machine has it.

    An error of a kind in `statuses` is answered as `{error}`. So are ValueError and OSError.
    A private page lies, with all its routes, under a secret path that is new each time. A cookie
    would not do, since a browser sends it to every port of the host, whoever listens there.
    """
    address, port = listener.getsockname()[:2]
    is_local = ipaddress.ip_address(address).is_loopback
    name = f"[{address}]" if ":" in address else address
    # Otherwise a web site could get in, by pointing its own name at this machine.
    hosts = [name, host, "localhost"] if is_local else ["*"]
    errors: dict[Any, int] = {ValueError: 400, OSError: 503, **statuses}
    root = f"/{secrets.token_hex(16)}" * is_private
    app = Starlette(
        routes=routes,
        middleware=[
            Middleware(TrustedHostMiddleware, allowed_hosts=hosts),
            Middleware(_Gate, root),
        ],
        exception_handlers={kind: _error(status) for kind, status in errors.items()},
    )
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1)
    announce(f"http://{name}:{port}{root}/", is_local)
    with contextlib.suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])


def page(folder: Path, home: str = "index.html") -> list[Route]:
    """For the files of a folder, with `home` at the root."""

    def route(file: Path) -> Route:
        def content(request: Request) -> Response:
            return Response(file.read_bytes(), 200, HEADERS, _MEDIA_TYPES[file.suffix])

        return Route("/" + file.name.removesuffix(home), content)

    return [route(file) for file in folder.iterdir() if file.suffix in _MEDIA_TYPES]


def json_response(content: object, status: int = 200) -> Response:
    """In ASCII, which can spell a file's name even if that is not Unicode."""
    return Response(json.dumps(content), status, HEADERS, "application/json")


def _error(status: int) -> Callable[[Request, Exception], Response]:
    return lambda request, error: json_response({"error": str(error)}, status)


class _Gate:
    """Refuses what lies outside the root, and whatever a browser asks for another site.

    Another site may only link to the page.
    """

    def __init__(self, app: ASGIApp, root: str) -> None:
        self._app, self._root = app, root

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["type"] == "lifespan" else self._refusal(scope)
        await (refusal or self._app)({**scope, "root_path": self._root}, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        headers, length = Headers(scope=scope), len(self._root)
        given, rest = scope["path"][:length], scope["path"][length:]
        if not secrets.compare_digest(given.encode(errors="replace"), self._root.encode()):
            if "text/html" in headers.get("accept", ""):
                head = '<!doctype html><meta name="viewport" content="width=device-width">'
                return Response(f"{head}<p>{_NO_SECRET}", 403, HEADERS, "text/html")
            return json_response({"error": _NO_SECRET}, 403)
        if scope.get("method") != "GET" or rest not in ("", "/"):
            origin = headers.get("origin")
            is_foreign = origin is not None and origin.partition("://")[2] != headers.get("host")
            if is_foreign or headers.get("sec-fetch-site") in ("cross-site", "same-site"):
                return json_response({"error": "Requests from other sites are refused."}, 403)
        return None
