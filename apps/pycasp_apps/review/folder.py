"""Reviewing a folder: the list of its recordings, the search, and a page for each recording."""

import hashlib
import os
import threading
from collections.abc import Callable
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Mount, Route

from pycasp.io import looks_like_turns, read_text
from pycasp_apps.common import web
from pycasp_apps.common.files import inputs_in
from pycasp_apps.common.results import Results
from pycasp_apps.common.turns import transcripts_beside, turns_beside
from pycasp_apps.review import server
from pycasp_apps.review.session import Session
from pycasp_apps.transcripts import search

_SOUNDS_KEPT = 3  # Copies of the latest recordings' sound.
_MAX_HITS = 500


class Folder:
    """The files in `results` mirror those in `recordings`. `work` is for temporary files."""

    def __init__(
        self, recordings: Path, results: Path, work: Path, tell: Callable[[str], object]
    ) -> None:
        self._name, self._results, self._work, self._tell = recordings, results, work, tell
        files = inputs_in(os.fspath(recordings), in_hdfs_too=False)
        # An address names a recording by a digest, so that no request can name any other file.
        self._files = {hashlib.sha256(os.fsencode(x.relative)).hexdigest()[:16]: x for x in files}
        self._sessions, self._lock = dict[str, Session](), threading.Lock()

    def routes(self) -> list[BaseRoute]:
        return [
            *web.page(server.PAGE, home="folder.html"),
            Route("/api/recordings", self._list),
            Route("/api/search", self._search),
            Mount("/{id}", routes=server.routes(self._session, in_folder=True)),
        ]

    def _session(self, request: Request) -> Session:
        if (file := self._files.get(id := request.path_params["id"])) is None:
            raise ValueError("There is no such recording in this folder. Go back to the list.")
        with self._lock:
            place = self._results / file.relative
            session = self._sessions.pop(id, None) or Session(
                [file.path], place, self._work / id, self._tell
            )
            self._sessions[id] = session  # The latest comes last.
            for old in [*self._sessions.values()][:-_SOUNDS_KEPT]:
                old.release()
            return session

    def _list(self, request: Request) -> Response:
        results = Results(force=False)
        rows = [
            {
                "id": id,
                "name": file.relative.as_posix(),
                "state": _state(self._results / file.relative, results),
            }
            for id, file in self._files.items()
        ]
        return web.json_response({"name": self._name.resolve().name, "recordings": rows})

    def _search(self, request: Request) -> Response:
        words, speaker = (request.query_params.get(key, "") for key in ("words", "speaker"))
        ids = {(self._results / x.relative).with_suffix(""): id for id, x in self._files.items()}
        hits = [
            hit._asdict() | {"file": self._files[id].relative.as_posix(), "id": id}
            for hit in search(self._results, words, speaker=speaker.strip() or None)
            if (id := ids.get(hit.file.with_suffix("")))
        ]
        return web.json_response({"count": len(hits), "hits": hits[:_MAX_HITS]})


def _state(place: Path, results: Results) -> str:
    try:
        turns = turns_beside(place)[:1]
        words = [x for x in transcripts_beside(place) if not looks_like_turns(read_text(x))][:1]
    except (ValueError, OSError):
        return "Unreadable"
    if any(map(results.was_changed, turns + words)):
        return "Corrected"
    return "Transcribed" if words else "Diarized" if turns else "Not begun"
