"""What the review page is served: a playable copy of the recording, and a JSON API for its turns
and words.

No request names a file, so no other file can be reached.
"""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import BaseRoute, Route

from pycasp import PyCASPError, Turn
from pycasp.io import checked_turn, format_turns, rttm_id
from pycasp_apps.common import web
from pycasp_apps.common.results import encoded
from pycasp_apps.common.turns import with_clock
from pycasp_apps.review.document import ConflictError
from pycasp_apps.review.session import Session
from pycasp_apps.review.words import ids_of

STATUSES: dict[type[Exception], int] = {ConflictError: 409, PyCASPError: 400}
PAGE = Path(__file__).parent / "page"


class Edits(NamedTuple):
    """What the page sends."""

    turns: list[Turn]
    words: dict[str, str]
    given: dict[str, Any]


def routes(session_of: Callable[[Request], Session], *, in_folder: bool = False) -> list[BaseRoute]:
    def getting(path: str, answer: Callable[[Session], Response]) -> Route:
        return Route(path, lambda request: answer(session_of(request)))

    def taking(path: str, method: str, answer: Callable[[Session, Edits], Response]) -> Route:
        async def respond(request: Request) -> Response:
            given, session = await request.json(), await run_in_threadpool(session_of, request)
            return await run_in_threadpool(answer, session, _edits(session, given))

        return Route(path, respond, methods=[method])

    return [
        *web.page(PAGE),
        getting("/api/turns", lambda session: _about(session, in_folder)),
        getting("/api/words", _words),
        getting("/api/offers", lambda session: web.json_response(session.offers())),
        getting("/api/sound", _sound),
        getting("/api/peaks", lambda session: _bytes(session.playback().peaks)),
        taking("/api/turns", "PUT", _save),
        taking("/api/copy", "POST", _save_copy),
        taking("/api/transcript", "POST", _speakers),
        taking("/api/export", "POST", _export),
    ]


def _key(session: Session) -> str:
    """A page that was left open must not save into another recording, at the same address."""
    paths = (os.fsencode(path.resolve()) for path in (session.recording, session.document.path))
    return hashlib.sha256(b"\0".join(paths)).hexdigest()[:32]


def _edits(session: Session, given: Any) -> Edits:
    try:
        if given["key"] != _key(session):
            raise ValueError("Another recording is being reviewed at this address now.")
        turns = with_clock([checked_turn(*x) for x in given["turns"]], session.playback().clock)
        return Edits(turns, {id: "" + text for id, text in given.get("words", {}).items()}, given)
    except (TypeError, KeyError, OverflowError, AttributeError):
        raise ValueError("Send {key, version, turns: [[start, end, speaker], ...]}.") from None


def _about(session: Session, in_folder: bool) -> Response:
    version, turns, is_annotated = session.document.read()
    facts = {
        "recording": session.recording.name,
        "file": session.document.path.name,
        "key": _key(session),
        "seconds": session.playback().seconds,
        "hasTranscript": session.words is not None,
        "inFolder": in_folder,
        "version": version,
        "turns": turns,
        "isAnnotated": is_annotated,
        "confidences": session.confidences(),
    }
    return web.json_response(facts)


def _words(session: Session) -> Response:
    """Each word's id, start, end, text and probability."""
    if session.words is None:
        return web.json_response([])
    session.words.refresh()
    transcript, turns = session.words.transcript, session.document.read().turns
    words = transcript.words(with_clock(turns, session.playback().clock))
    rows = zip(ids_of(transcript), words, transcript.probabilities(), strict=True)
    return web.json_response([(id, *word[:3], probability) for id, word, probability in rows])


def _speakers(session: Session, edits: Edits) -> Response:
    words = session.words.transcript.words(edits.turns) if session.words else []
    return web.json_response([word.speaker for word in words])


def _save(session: Session, edits: Edits) -> Response:
    digests = (str(edits.given.get(name)) for name in ("version", "written"))
    version, written, path, backup = session.document.save(edits.turns, *digests)
    answer = {
        "file": path.name,
        "backup": backup and backup.name,
        "version": version,
        "written": written,
    }
    try:
        words = session.words and session.words.save(edits.words, edits.turns)
    except (ValueError, OSError) as error:  # The page must still learn the turns' new version.
        return web.json_response(answer | {"wordsError": str(error)})
    return web.json_response(answer | {"wordsFile": words and words.name})


def _save_copy(session: Session, edits: Edits) -> Response:
    return web.json_response({"file": session.document.save_copy(edits.turns).name})


def _export(session: Session, edits: Edits) -> Response:
    format, recording = str(edits.given.get("format")), session.recording
    if session.words is None or format == "rttm":
        id = rttm_id(recording.stem)
        return _bytes(encoded(format_turns({id: edits.turns}, format, {id: recording})))
    return _bytes(
        session.words.corrected(edits.words).export(format, edits.turns, recording=recording)
    )


def _sound(session: Session) -> Response:
    return FileResponse(session.playback().path, headers=web.HEADERS, media_type="audio/wav")


def _bytes(content: bytes) -> Response:
    return Response(content, 200, web.HEADERS, "application/octet-stream")
