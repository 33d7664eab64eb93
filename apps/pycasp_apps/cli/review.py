"""pycasp review"""

import contextlib
import signal
import sys
import tempfile
import threading
import webbrowser
from pathlib import Path
from typing import TYPE_CHECKING

import click

from pycasp.io import format_turns, looks_like_turns, read_text, rttm_id, turn_format_for_path
from pycasp_apps.cli.common import TERMINATING_SIGNALS, Command, tell
from pycasp_apps.common import extras
from pycasp_apps.common.files import Input
from pycasp_apps.common.results import Results, check_places, encoded
from pycasp_apps.common.turns import TranscriptFinder, turns_beside

if TYPE_CHECKING:
    from pycasp_apps.transcripts import Transcript

HOST = "127.0.0.1"
USUAL_PORT = 8001  # A browser keeps unsaved edits by port, so a restart should find the same.


@click.command(cls=Command)
@click.argument("recording", type=Path)
@click.argument("turns", required=False, type=Path)
@click.option(
    "--transcript",
    metavar="FILE",
    type=Path,
    help="Show the words of this transcript, in Whisper's SRT, VTT or JSON.",
)
@click.option(
    "--together",
    "others",
    metavar="FILE",
    type=Path,
    multiple=True,
    help="Add another microphone of the same recording. You can repeat this option.",
)
@click.option(
    "--port",
    metavar="N",
    type=click.IntRange(0, 65535),
    help=f"Serve the page on this port. The default is {USUAL_PORT}, or any free port if "
    "that one is taken.",
)
@click.option(
    "--no-browser", is_flag=True, help="Print the page's address without opening a browser."
)
def review(
    recording: Path,
    turns: Path | None,
    transcript: Path | None,
    others: tuple[Path, ...],
    port: int | None,
    no_browser: bool,
) -> None:
    """Listen to the turns in a browser, correct them and name speakers.

    By default, TURNS and the transcript are the files beside the recording that have the same name.
    If there is no file of turns yet, the recording is diarized first.
    """
    for module in ("starlette", "uvicorn"):
        extras.require(module, "Reviewing")
    from pycasp_apps.common import web
    from pycasp_apps.review import server
    from pycasp_apps.review.document import Document

    files = [recording, *others]
    for file in files:
        file.stat()
    path = turns or next(iter(turns_beside(recording)), recording.with_suffix(".rttm"))
    words = _transcript(recording, transcript)
    check_places([(recording, path)], [*files, *filter(None, [transcript])])
    with contextlib.ExitStack() as stack:
        try:
            listener = web.listen(HOST, USUAL_PORT if port is None else port, "--port")
        except OSError:
            if port is not None:
                raise
            listener = web.listen(HOST, 0)
        stack.enter_context(listener)
        if not path.exists():
            _diarize(files, path)
        document = Document(path, recording)
        for copy in document.newer_copies():
            tell(f"{copy} holds later edits. To go on with those, name it after the recording.")
        for number in TERMINATING_SIGNALS:  # So that the copy of the sound is removed.
            signal.signal(number, lambda *_: sys.exit())
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="pycasp-review-"))
        routes = server.routes(recording, document, server.Playback.of(files, Path(folder)), words)

        def announce(address: str, _: bool) -> None:
            tell(f"Reviewing {path} at {address} until Ctrl-C.")
            if sys.stderr.isatty() and not no_browser:
                _open_in_browser(address, stack)

        web.serve(listener, HOST, routes, server.STATUSES, announce, is_private=True)


def _transcript(recording: Path, given: Path | None) -> "Transcript | None":
    from pycasp_apps.transcripts import Transcript

    if given is not None:
        return Transcript(given)
    file = Input(recording, Path(recording.name))
    for path in TranscriptFinder(recording.parent, [file], Results(force=False)).matches(file):
        with contextlib.suppress(ValueError):  # It may be turns, or some other JSON.
            if not looks_like_turns(read_text(path)):
                transcript = Transcript(path)
                tell(f"Showing the transcript {path}.")
                return transcript
    return None


def _diarize(files: list[Path], path: Path) -> None:
    from pycasp_apps.diarization import diarize

    format, results = turn_format_for_path(path), Results(force=False)
    results.claim([path], {path: files[0]})
    tell(f"There is no {path} yet, so diarizing {files[0]} first.")
    with results.writing(path) as file:  # Opened first, in case the folder is read-only.
        turns = {rttm_id(files[0].stem): diarize(files, progress=sys.stderr.isatty())}
        file.write(
            encoded(format_turns(turns, format, dict.fromkeys(turns, files[0]), path.parent))
        )


def _open_in_browser(address: str, stack: contextlib.ExitStack) -> None:
    """Through a private file that leads to the page, since anyone can read a command line.

    A browser that runs in the terminal is not opened, because the page cannot work there.
    """
    with contextlib.suppress(webbrowser.Error, OSError):
        browser = webbrowser.get()
        if getattr(browser, "name", "") in ("www-browser", "links", "elinks", "lynx", "w3m"):
            return
        # A browser that is installed as a snap, as on Ubuntu, sees no files outside the home.
        place = Path.home() if (Path.home() / "snap").is_dir() else None
        folder = stack.enter_context(tempfile.TemporaryDirectory("", "pycasp-review-", place))
        (link := Path(folder, "open.html")).write_text(
            f'<!doctype html><meta http-equiv="refresh" content="0; url={address}">'
            f'<title>PyCASP review</title><a href="{address}">Open the review</a>'
        )
        threading.Thread(target=browser.open, args=[link.as_uri()], daemon=True).start()
