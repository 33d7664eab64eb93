"""The `pycasp` command. A subcommand imports what it needs when it runs, so --help is quick."""

import atexit
import gc
import os

import click

import pycasp
from pycasp_apps.cli.common import configuration_options
from pycasp_apps.cli.denoise import denoise
from pycasp_apps.cli.diarize import diarize
from pycasp_apps.cli.events import events
from pycasp_apps.cli.machine import cache, info, models, tune
from pycasp_apps.cli.music import music
from pycasp_apps.cli.review import review
from pycasp_apps.cli.turns import convert, cut, der, stats
from pycasp_apps.cli.verify import verify


@click.group(
    "pycasp",
    commands=[
        *(diarize, review, convert, stats, cut, der),
        *(verify, music, events, denoise, models, info, tune, cache),
    ],
    params=configuration_options(),
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(pycasp.__version__, prog_name="pycasp")
def main() -> None:
    """Audio analysis on kernels compiled for your machine."""
    # Once NumPy is imported, its BLAS's idle threads would spin on the cores that kernels need.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    atexit.register(gc.freeze)  # Python's last collection would be a tenth of a short run.
