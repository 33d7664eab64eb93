"""What the review page is served: a playable copy of the recording, and a JSON API for its turns.

No request names a file, so no other file can be reached.
"""

import contextlib
import hashlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from pycasp import Turn
from pycasp.io import MediaClock, checked_turn, sound_tracks, watch_media_clock
from pycasp_apps.common import web
from pycasp_apps.common.turns import with_clock
from pycasp_apps.review.document import ConflictError, Document
from pycasp_apps.speech import microphones
from pycasp_apps.speech.frames import RATE, Samples, sample_blocks, stretches
from pycasp_apps.transcripts.transcript import Transcript, phrases

STATUSES: dict[type[Exception], int] = {ConflictError: 409}

_PEAKS_PER_SECOND = 50
_MAX_SAMPLES = (1 << 31) - 1024  # What the header of a WAV file can count.


class Playback(NamedTuple):
    """A copy of a recording that any browser can play and seek in, and its waveform."""

    path: Path
    seconds: float
    peaks: bytes
    """The waveform's heights, from 0 to 255."""
    clock: MediaClock

    @classmethod
    def of(cls, files: list[Path], folder: Path) -> "Playback":
        """Write a mono WAV file in `folder`, with all microphones mixed, at the turns' times."""
        progress, hop = sys.stderr.isatty(), RATE // _PEAKS_PER_SECOND
        found = None
        if len(files) > 1 or len(sound_tracks(files[0])) > 1:
            found = microphones.separate(files, progress=progress)
        with watch_media_clock() as clock:
            source: Path | Samples = files[0]
            if found or len(files) > 1:
                chosen = microphones.chosen(files, None, None)
                signals = found.samples if found else microphones.read(files, chosen)
                source = microphones.mean(signals)
            blocks = sample_blocks(source, None if source is files[0] else RATE, progress)
            path, peaks = folder / "sound.wav", [np.zeros(0, np.float32)]
            with _writing(path) as sound:
                for block in stretches(blocks, 1000 * hop, 1000 * hop):
                    if sound.frames + len(block) > _MAX_SAMPLES:
                        raise ValueError(f"{files[0]} is too long to review. Split it at 37 hours.")
                    sound.write(block.clip(-1, 1))
                    peaks.append(np.maximum.reduceat(abs(block), range(0, len(block), hop)))
                seconds = sound.frames / RATE
        if not seconds:
            raise ValueError(f"{files[0]} holds no sound.")
        heights = np.concatenate(peaks)
        heights = (heights / max(float(np.quantile(heights, 0.995)), 1e-4)).clip(0, 1)
        clock = found.clock if found else clock
        return cls(path, seconds, np.uint8(255 * heights).tobytes(), clock)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[soundfile.SoundFile]:
    try:
        with soundfile.SoundFile(path, "w", RATE, 1, "PCM_16") as sound:
            yield sound
    except (soundfile.LibsndfileError, AssertionError) as error:  # It asserts that all was written.
        raise OSError(
            f"Cannot write a copy of the sound in {path.parent.parent}. It takes 115 MB for each "
            "hour. Make room there, or set TMPDIR to another folder."
        ) from error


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
        content = {"version": version, "turns": turns, "isAnnotated": is_annotated}
        return web.json_response(names | facts | content)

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
        path = await run_in_threadpool(document.save_copy, turns)
        return web.json_response({"file": path.name})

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
