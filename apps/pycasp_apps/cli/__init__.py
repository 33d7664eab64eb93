"""The `pycasp` command. A subcommand imports what it needs when it runs, so --help is quick."""

import atexit
import gc
import os

import click

import pycasp
from pycasp_apps.cli import (
    denoise,
    diarize,
    events,
    machine,
    music,
    review,
    transcribe,
    turns,
    verify,
)
from pycasp_apps.cli.common import Group


@click.group(
    "pycasp",
    cls=Group,
    sections={
        "Who spoke when": [diarize.diarize, review.review, verify.verify],
        "Who said what": [transcribe.transcribe, transcribe.search],
        "Files of speaker turns": [turns.convert, turns.stats, turns.cut, turns.der],
        "Other sound": [events.events, music.music, denoise.denoise],
        "This machine": [machine.info, machine.models, machine.tune, machine.cache],
    },
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(pycasp.__version__, prog_name="pycasp")
def main() -> None:
    """Find out who spoke when in a recording, and what they said.

    PyCASP also recognises voices that you have enrolled, finds sounds in videos and recommends
    music. Your recordings stay on your own machines. To begin, try:

    \b
      pycasp diarize meeting.mp3
      pycasp transcribe meeting.mp3
      pycasp diarize --help
    """
    # Once NumPy is imported, its BLAS's idle threads would spin on the cores that kernels need.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    atexit.register(gc.freeze)  # Python's last collection would be a tenth of a short run.
