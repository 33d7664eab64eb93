"""The review page's JSON API. No request names a file, so no other file can be reached."""

import hashlib
import os
from pathlib import Path
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from pycasp import Turn
from pycasp.io import checked_turn
from pycasp_apps.common import web
from pycasp_apps.common.clock import with_clock
from pycasp_apps.review.document import ConflictError, Document
from pycasp_apps.review.playback import Playback
from pycasp_apps.transcripts.transcript import Transcript, phrases

STATUSES: dict[type[Exception], int] = {ConflictError: 409}


def routes(
    recording: Path, document: Document, playback: Playback, transcript: Transcript | None
) -> list[Route]:
    # A page that was left open must not save into another recording's file, at the same address.
    paths = b"\0".join(os.fsencode(path.resolve()) for path in (recording, document.path))
    key = hashlib.sha256(paths).hexdigest()[:32]

    def about(request: Request) -> Response:
        version, turns, is_annotated = document.read()
        names = {"recording": recording.name, "file": document.path.name}
        facts = {"key": key, "seconds": playback.seconds, "hasTranscript": transcript is not None}
        return web.json_response(
            names | facts | {"version": version, "turns": turns, "isAnnotated": is_annotated}
        )

    async def edits(request: Request) -> tuple[Any, list[Turn]]:
        try:
            given = await request.json()
            if given["key"] != key:
                raise ValueError("Another recording is being reviewed at this address now.")
            return given, [checked_turn(*turn) for turn in given["turns"]]
        except (TypeError, KeyError, OverflowError):
            raise ValueError("Send {key, version, turns: [[start, end, speaker], ...]}.") from None

    async def save(request: Request) -> Response:
        given, turns = await edits(request)
        digests = (str(given.get(name)) for name in ("version", "written"))
        version, written, path, backup = await run_in_threadpool(document.save, turns, *digests)
        names = {"file": path.name, "backup": backup and backup.name}
        return web.json_response(names | {"version": version, "written": written})

    async def save_copy(request: Request) -> Response:
        _, turns = await edits(request)
        return web.json_response(
            {"file": (await run_in_threadpool(document.save_copy, turns)).name}
        )

    async def words(request: Request) -> Response:
        turns = with_clock((await edits(request))[1], playback.clock)
        found = await run_in_threadpool(phrases, transcript, turns) if transcript else []
        return web.json_response(found)

    def sound(request: Request) -> Response:
        return FileResponse(playback.path, headers=web.HEADERS, media_type="audio/wav")

    def peaks(request: Request) -> Response:
        return Response(playback.peaks, 200, web.HEADERS, "application/octet-stream")

    return [
        *web.page(Path(__file__).parent / "page"),
        Route("/api/turns", about),
        Route("/api/turns", save, methods=["PUT"]),
        Route("/api/copy", save_copy, methods=["POST"]),
        Route("/api/transcript", words, methods=["POST"]),
        Route("/api/sound", sound),
        Route("/api/peaks", peaks),
    ]
