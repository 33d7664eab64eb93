"""pycasp diarize --live"""

import signal
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import click

from pycasp import Turn
from pycasp.io import format_turns, json_line, json_rows, one_word, stream_live
from pycasp_apps.cli.common import emit
from pycasp_apps.diarization import Stream
from pycasp_apps.speech.frames import RATE

FORMATS = ("rttm", "json", "csv", "audacity")
ID = "live"
STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")


def run(raw_rate: int | None, format: str, **options: Any) -> None:
    """Until standard input ends, fails or a signal comes. What was heard is printed even then."""
    if format not in FORMATS:
        raise click.UsageError(f"--live prints a line at a time, as {', '.join(FORMATS)}.")
    if sys.stdin.isatty():
        raise click.UsageError("--live reads sound from standard input. Pipe some into it.")
    blocks, stream = stream_live(sys.stdin.fileno(), RATE, raw_rate), Stream(**options)
    if format == "csv":
        emit(format_turns({}, "csv"))
    is_busy = is_stopping = False

    def stop(number: int, _: object) -> None:
        """A step that has begun is finished, so that its turns are not lost.

        Only a second Ctrl-C does not wait. `timeout`, for one, sends its SIGTERM twice.
        """
        nonlocal is_stopping
        was_stopping, is_stopping = is_stopping, True
        if number == signal.SIGINT if was_stopping else not is_busy:
            raise KeyboardInterrupt

    numbers = [getattr(signal, name) for name in STOP_SIGNALS if hasattr(signal, name)]
    with ExitStack() as handlers:
        for number in numbers:
            if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:  # By nohup.
                handlers.callback(signal.signal, number, signal.signal(number, stop))
        try:
            for block in blocks:
                is_busy = True
                _print(stream.feed(block), format)
                is_busy = False
                if is_stopping:
                    break
        except KeyboardInterrupt:
            if is_busy:
                raise
        finally:
            if not is_busy:
                is_busy = True
                _print(stream.close(), format)


def _print(turns: Iterable[Turn], format: str) -> None:
    for turn in turns:
        if format == "json":
            emit(json_line(*json_rows(ID, [turn], None)) + "\n")
        elif format == "rttm":
            emit(format_turns({ID: [turn._replace(speaker=one_word(turn.speaker))]}, format))
        else:
            emit(format_turns({ID: [turn]}, format).splitlines(keepends=True)[-1])
