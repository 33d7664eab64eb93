"""One page and its JSON API, on Starlette and uvicorn."""

import contextlib
import ipaddress
import json
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from pycasp_apps.music import lookup, store
from pycasp_apps.music.lookup import NotFoundError
from pycasp_apps.music.recommender import Query, Recommender
from pycasp_apps.music.store import Song

_MAX_RESULTS = 1000
_PAGE = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
# Whatever a tag or a song's file holds, the only script that runs is the page's own.
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_MEDIA_TYPES = {
    f".{ending}": f"audio/{kind}"
    for kind, endings in {
        "aac": "aac",
        "flac": "flac",
        "mp4": "m4a m4b mp4",
        "mpeg": "mp3",
        "ogg": "oga ogg opus",
        "wav": "wav",
        "webm": "weba webm",
    }.items()
    for ending in endings.split()
}


def serve(library: Path, host: str, port: int, announce: Callable[[str, bool], object]) -> None:
    """Until interrupted. `announce` is given the address, and whether only this machine has it."""
    recommender = Recommender(library)
    recommender.load()
    with _listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        is_local = ipaddress.ip_address(address).is_loopback
        name = f"[{address}]" if ":" in address else address
        # Otherwise a web site could read the library, by pointing its own name at this machine.
        app = application(recommender, [name, host, "localhost"] if is_local else ["*"])
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1)
        announce(f"http://{name}:{port}/", is_local)
        with contextlib.suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


def application(recommender: Recommender, hosts: list[str]) -> Starlette:
    def page(request: Request) -> Response:
        name, media_type = _PAGE[request.url.path]
        content = (Path(__file__).parent / "page" / name).read_bytes()
        return Response(content, media_type=media_type, headers=_HEADERS)

    def about(request: Request) -> Response:
        with recommender.transaction() as database:
            (count,) = database.execute("SELECT count(*) FROM songs").fetchone()
            kind = store.kind(database)
        return _json({"name": recommender.path.name, "songs": count, "kind": kind})

    def songs(request: Request) -> Response:
        text, limit = request.query_params.get("q", ""), _count(request, "limit") or 100
        with recommender.transaction() as database:
            return _json(list(map(_described, lookup.containing(database, text, limit))))

    def recommend(request: Request) -> Response:
        given = request.query_params
        query = Query(
            artists=given.getlist("artist"),
            titles=given.getlist("title"),
            songs=[_whole("song", value) for value in given.getlist("song")],
            top=_count(request, "top") or Query.top,
            max_per_artist=_count(request, "max_per_artist"),
            other_artists=_flag(request, "other_artists"),
        )
        found = recommender.recommend(query)
        return _json([_described(song) | {"score": round(score, 4)} for song, score in found])

    def audio(request: Request) -> Response:
        with recommender.transaction() as database:
            song = lookup.numbered(database, request.path_params["song"])
            if store.kind(database) != "audio":
                raise NotFoundError("The Million Song Dataset has no sound to play.")
        path = song.file
        if not (os.access(path, os.R_OK) and path.is_file()):
            raise NotFoundError("The song's file has gone. Index the collection again.")
        media_type = _MEDIA_TYPES.get(path.suffix.lower(), "application/octet-stream")
        return FileResponse(path, media_type=media_type, headers=_HEADERS)

    return Starlette(
        routes=[
            *(Route(path, page) for path in _PAGE),
            Route("/api/library", about),
            Route("/api/songs", songs),
            Route("/api/songs/{song:int}/audio", audio),
            Route("/api/recommend", recommend),
        ],
        middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=hosts)],
        exception_handlers={
            NotFoundError: _error(404),
            ValueError: _error(400),
            OSError: _error(503),
        },
    )


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise OSError(
            f"Cannot listen on {host}, port {port}: {cause}. Choose another --host or --port."
        ) from error
    # Without this, a reply's body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _described(song: Song) -> dict[str, Any]:
    place = {"id": song.id, "path": os.fsdecode(song.path)}
    return place | song.tags._asdict() | {"seconds": round(song.outline.seconds, 2)}


def _whole(name: str, value: str) -> int:
    if not value.isdecimal():
        raise ValueError(f"{name} must be a whole number, not {value!r}.")
    return int(value)


def _count(request: Request, name: str) -> int | None:
    if not (value := request.query_params.get(name)):
        return None
    if not 1 <= (count := _whole(name, value)) <= _MAX_RESULTS:
        raise ValueError(f"{name} must be from 1 to {_MAX_RESULTS}, not {count}.")
    return count


def _flag(request: Request, name: str) -> bool:
    value = request.query_params.get(name, "false").lower()
    if value not in ("true", "1", "false", "0"):
        raise ValueError(f"{name} must be true or false, not {value!r}.")
    return value in ("true", "1")


def _json(content: object, status: int = 200) -> Response:
    """In ASCII, which can spell a file's name even if that is not Unicode."""
    return Response(json.dumps(content), status, _HEADERS, "application/json")


def _error(status: int) -> Callable[[Request, Exception], Response]:
    return lambda request, error: _json({"error": str(error)}, status)
