"""The server behind the music page: a JSON API, and songs and covers converted for browsers."""

import contextlib
import functools
import hashlib
import ipaddress
import os
import re
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import av
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from pycasp.io import FileStamp, atomic_write, file_stamp, open_container, stream_audio
from pycasp_apps.common import audio_files, web
from pycasp_apps.common.audio_files import AudioStream
from pycasp_apps.music import library, reading, store
from pycasp_apps.music.library import NotFoundError, Query, Recommender
from pycasp_apps.music.store import SongRow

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
    """Serve until interrupted. `announce` is given the address, and whether it is only local."""
    recommender = Recommender(library, stays_open=True)
    recommender.load()
    with (
        web.listen(host, port) as listener,
        tempfile.TemporaryDirectory(prefix="pycasp-") as folder,
    ):
        routes = _routes(recommender, _Converter(Path(folder)))
        web.serve(listener, host, routes, {NotFoundError: 404}, announce)


def _routes(recommender: Recommender, converter: "_Converter") -> list[Route]:
    def about(request: Request) -> Response:
        with recommender.transaction() as database:
            (count,) = database.execute("SELECT count(*) FROM songs").fetchone()
            facts = {"name": recommender.path.name, "songs": count, "kind": store.kind(database)}
            return web.json_response(facts | {"revision": str(file_stamp(recommender.path))})

    def songs(request: Request) -> Response:
        text, limit = request.query_params.get("q", ""), _count(request, "limit") or 100
        offset = _whole("offset", request.query_params.get("offset", "0"))
        with recommender.transaction() as database:
            found, total = library.list_songs(database, text, offset=offset, limit=limit)
        response = web.json_response(list(map(_described, found)))
        response.headers["X-Total-Count"] = str(total)
        return response

    def song(request: Request) -> Response:
        with recommender.transaction() as database:
            found = library.song_by_id(database, request.path_params["song"])
        return web.json_response(_described(found))

    def queue(request: Request) -> Response:
        with recommender.transaction() as database:
            asked = [store.song(database, number) for number in _numbers(request)]
            found = list(filter(None, asked))
            files = dict(
                zip((song.id for song in found), store.files(database, found), strict=True)
            )
        return web.json_response(
            [s and _described(s) | {"has_file": _is_readable(files[s.id])} for s in asked]
        )

    def recommend(request: Request) -> Response:
        given = request.query_params
        query = Query(
            artists=given.getlist("artist"),
            titles=given.getlist("title"),
            albums=given.getlist("album"),
            songs=_numbers(request),
            top=_count(request, "top") or Query.top,
            max_per_artist=_count(request, "max_per_artist"),
            other_artists=_flag(request, "other_artists"),
        )
        with recommender.transaction() as database:
            found = recommender.recommend(database, query)
        scored = [_described(song) | {"score": round(score, 4)} for song, score in found]
        return web.json_response(scored)

    def file(request: Request) -> Path:
        with recommender.transaction() as database:
            song = library.song_by_id(database, request.path_params["song"])
            if store.kind(database) != "audio":
                raise NotFoundError("The Million Song Dataset has no sound to play.")
            (path,) = store.files(database, [song])
        if not _is_readable(path):
            raise NotFoundError("The song's file has gone. Index the collection again.")
        return path

    def sound(path: Path) -> Response:
        media_type = _MEDIA_TYPES.get(path.suffix.lower(), "application/octet-stream")
        return FileResponse(path, media_type=media_type, headers=web.HEADERS)

    def audio(request: Request) -> Response:
        return sound(file(request))

    def flac(request: Request) -> Response:
        return sound(converter.flac(file(request)))

    def playable(request: Request) -> Response:
        path = file(request)
        return sound(path if _suits_browsers(path, file_stamp(path)) else converter.flac(path))

    def picture_of(request: Request) -> Response:
        path = file(request)
        picture = _cover(path, file_stamp(path), path.parent.stat().st_mtime_ns)
        return Response(picture, 200 if picture else 204, web.HEADERS, "image/jpeg")

    def playlist(request: Request) -> Response:
        numbers = _numbers(request)
        with recommender.transaction() as database:
            songs = [song for number in numbers if (song := store.song(database, number))]
            files = store.files(database, songs)
        if numbers and not songs:
            raise NotFoundError("None of these songs is in the library.")
        # Another machine cannot open this one's paths.
        is_here = request.client is None or ipaddress.ip_address(request.client.host).is_loopback
        entries = []
        for path, song in zip(files, songs, strict=True):
            place = path if is_here else str(request.url_for("audio", song=song.id))
            entries.append(library.Entry(place, *song.tags[:2], song.outline.seconds))
        headers = web.HEADERS | {"Content-Disposition": 'attachment; filename="playlist.m3u8"'}
        return Response(library.m3u(entries), 200, headers, "audio/x-mpegurl")

    return [
        *web.page(Path(__file__).parent / "page"),
        Route("/api/library", about),
        Route("/api/recommend", recommend),
        Route("/api/songs", songs),
        Route("/api/songs/{song:int}", song),
        Route("/api/queue", queue),
        Route("/api/playlist", playlist),
        Route("/api/songs/{song:int}/audio", audio),
        Route("/api/songs/{song:int}/flac", flac),
        Route("/api/songs/{song:int}/playable", playable),
        Route("/api/songs/{song:int}/cover", picture_of),
    ]


def _described(song: SongRow) -> dict[str, Any]:
    place = {"id": song.id, "path": os.fsdecode(song.path)}
    names = song.tags._asdict() | {"artists": song.tags.artists} | song.details._asdict()
    return place | names | {"seconds": round(song.outline.seconds, 2)}


def _is_readable(path: Path) -> bool:
    return os.access(path, os.R_OK) and path.is_file()


def _numbers(request: Request) -> list[int]:
    return [_whole("song", value) for value in request.query_params.getlist("song")]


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


# Converting songs and covers.

_SONGS_KEPT, _COVERS_KEPT = 8, 512
_MONO_RATE = 44100
_BROWSER_DECODERS = re.compile("aac|flac|mp3(float)?|(lib)?(opus|vorbis)|pcm_(s16|s24|f32)le")
_COVER_PIXELS, _MAX_PIXELS = 256, 50_000_000


@functools.lru_cache(_SONGS_KEPT)
def _suits_browsers(song: Path, stamp: FileStamp | None) -> bool:
    """If a browser cannot decode a video's sound, it plays in silence and reports no error."""
    with (
        song.open("rb", buffering=0) as file,
        contextlib.suppress(av.FFmpegError),
        open_container(file) as container,
    ):
        if (stream := container.streams.best("audio")) and stream.codec_context:
            return bool(_BROWSER_DECODERS.fullmatch(stream.codec_context.name))
    return False


class _Converter:
    """Keeps the latest few songs in a folder as FLAC, whole, so that a player can seek in them."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._kept: dict[Path, None] = {}  # The last is the one that was used last.

    def flac(self, song: Path) -> Path:
        name = hashlib.sha256(ascii((song, file_stamp(song))).encode()).hexdigest()
        path = self._folder / f"{name}.flac"
        with self._lock:
            if path not in self._kept:
                try:
                    _write(path, audio_files.read(song))
                except ValueError:  # Its rate or its channels change, or are beyond FLAC.
                    _write(path, AudioStream(_MONO_RATE, 1, None, stream_audio(song, _MONO_RATE)))
            self._kept.pop(path, None)
            self._kept[path] = None
            for old in list(self._kept)[:-_SONGS_KEPT]:
                del self._kept[old]
                old.unlink(missing_ok=True)
        return path


def _write(path: Path, sound: AudioStream) -> None:
    with atomic_write(path) as file, audio_files.writing(file, path, sound) as write:
        for block in sound.blocks:
            write(block)


@functools.lru_cache(_COVERS_KEPT)
def _cover(song: Path, *stamps: FileStamp | int | None) -> bytes | None:
    """A small JPEG. It is made afresh, so nothing of the file's own reaches the browser."""
    if not (picture := reading.cover(song)):
        return None
    decoder = av.VideoCodecContext.create("png" if picture.startswith(b"\x89PNG") else "mjpeg", "r")
    decoder.options = {"max_pixels": str(_MAX_PIXELS)}
    try:
        frame, *_ = decoder.decode(av.Packet(picture)) + decoder.decode(None)
    except ValueError:  # The picture is damaged, or has no frame.
        return None
    encoder = av.VideoCodecContext.create("mjpeg", "w")
    scale = min(_COVER_PIXELS / max(frame.width, frame.height), 1)
    encoder.width, encoder.height = (max(round(n * scale), 1) for n in (frame.width, frame.height))
    encoder.pix_fmt, encoder.qmax = "yuvj420p", 4
    return b"".join(map(bytes, encoder.encode(frame) + encoder.encode(None)))
