"""pycasp review"""

import contextlib
import signal
import sys
import tempfile
import threading
import webbrowser
from pathlib import Path

import click

from pycasp_apps.cli.common import TERMINATING_SIGNALS, Command, tell
from pycasp_apps.common import extras

HOST = "127.0.0.1"
USUAL_PORT = 8001  # A browser keeps unsaved edits by port, so a restart should find the same.


@click.command(cls=Command)
@click.argument("recording", metavar="RECORDING|FOLDER", type=Path)
@click.argument("turns", metavar="[TURNS|RESULTS]", required=False, type=Path)
@click.option(
    "--transcript",
    metavar="FILE",
    type=Path,
    help="Show and correct the words of this transcript, in Whisper's SRT, VTT or JSON.",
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
    """Listen in a browser, name the speakers, and correct turns and words.

    By default, TURNS and the transcript are the files beside the recording that have the same name.
    If there is no file of turns yet, the recording is diarized first. Given a FOLDER, the page
    lists its recordings. RESULTS is the folder that -o named, if the results are not beside them.

    \b
      pycasp review interview.mp3
      pycasp review interviews transcripts
    """
    for module in ("starlette", "uvicorn"):
        extras.require(module, "Reviewing")
    from pycasp_apps.common import web
    from pycasp_apps.review import server
    from pycasp_apps.review.folder import Folder
    from pycasp_apps.review.session import Session

    files, results = [recording, *others], turns if turns and turns.is_dir() else None
    for file in files:
        file.stat()
    if recording.is_dir() and (transcript or others or turns != results):
        raise click.UsageError("A folder of recordings takes only the folder of their results.")
    with contextlib.ExitStack() as stack:
        try:
            listener = web.listen(HOST, USUAL_PORT if port is None else port, "--port")
        except OSError:
            if port is not None:
                raise
            listener = web.listen(HOST, 0)
        stack.enter_context(listener)
        for number in TERMINATING_SIGNALS:  # So that the copy of the sound is removed.
            signal.signal(number, lambda *_: sys.exit())
        work = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pycasp-review-")))
        if recording.is_dir():
            path, routes = recording, Folder(recording, results or recording, work, tell).routes()
        else:
            place = results / recording.name if results else recording
            session = Session(files, place, work, tell, None if results else turns, transcript)
            session.playback()
            path, routes = session.document.path, server.routes(lambda request: session)

        def announce(address: str, _: bool) -> None:
            tell(f"Reviewing {path} at {address} until Ctrl-C.")
            if sys.stderr.isatty() and not no_browser:
                _open_in_browser(address, stack)

        web.serve(listener, HOST, routes, server.STATUSES, announce, is_private=True)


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
