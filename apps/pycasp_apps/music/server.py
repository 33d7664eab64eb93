"""The music page's JSON API."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from pycasp_apps.common import web
from pycasp_apps.music import lookup, store
from pycasp_apps.music.lookup import NotFoundError
from pycasp_apps.music.recommender import Query, Recommender
from pycasp_apps.music.store import Song

_MAX_RESULTS = 1000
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
    with web.listen(host, port) as listener:
        web.serve(listener, host, routes(recommender), {NotFoundError: 404}, announce)


def routes(recommender: Recommender) -> list[Route]:
    def about(request: Request) -> Response:
        with recommender.transaction() as database:
            (count,) = database.execute("SELECT count(*) FROM songs").fetchone()
            kind = store.kind(database)
        return web.json_response({"name": recommender.path.name, "songs": count, "kind": kind})

    def songs(request: Request) -> Response:
        text, limit = request.query_params.get("q", ""), _count(request, "limit") or 100
        with recommender.transaction() as database:
            return web.json_response(
                list(map(_described, lookup.containing(database, text, limit)))
            )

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
        return web.json_response(
            [_described(song) | {"score": round(score, 4)} for song, score in found]
        )

    def audio(request: Request) -> Response:
        with recommender.transaction() as database:
            song = lookup.numbered(database, request.path_params["song"])
            if store.kind(database) != "audio":
                raise NotFoundError("The Million Song Dataset has no sound to play.")
        path = song.file
        if not (os.access(path, os.R_OK) and path.is_file()):
            raise NotFoundError("The song's file has gone. Index the collection again.")
        media_type = _MEDIA_TYPES.get(path.suffix.lower(), "application/octet-stream")
        return FileResponse(path, media_type=media_type, headers=web.HEADERS)

    return [
        *web.page(Path(__file__).parent / "page"),
        Route("/api/library", about),
        Route("/api/songs", songs),
        Route("/api/songs/{song:int}/audio", audio),
        Route("/api/recommend", recommend),
    ]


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
