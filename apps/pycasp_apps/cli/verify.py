"""pycasp verify"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

import pycasp
from pycasp_apps.cli.batch import files_from_option, find_inputs, finish, start_batch
from pycasp_apps.cli.common import Command, configuration_options, tell, warn
from pycasp_apps.cli.verify_evaluate import evaluate, false_accept_option

if TYPE_CHECKING:
    from pycasp_apps.verification import Decision

FEW_VOICES = 20


@click.group(commands=[evaluate], params=configuration_options())
def verify() -> None:
    """Enrol people's voices, and recognise them.

    Make a STORE with init, add people with enroll, and then test or identify a recording. The exit
    status is 0 whether it is accepted or rejected.
    """


@verify.command(cls=Command)
@click.argument("store", type=Path)
@click.argument("paths", metavar="PATH...", nargs=-1, type=Path)
@files_from_option
def init(store: Path, paths: tuple[Path, ...], files_from: str | None) -> None:
    """Make a new store from unlabelled recordings.

    They should be of many people, and sound like the audio that you will test. They may be long,
    and may hold the people whom you will enrol.
    """
    from pycasp_apps.verification.background import Background, voices_in
    from pycasp_apps.verification.pieces import seconds_in
    from pycasp_apps.verification.store import FORMAT, create

    FORMAT.check_vacant(store)
    files = [file.path for file in find_inputs(paths, files_from)]
    batch = start_batch(len(files), runner="inline")
    found = batch.map(voices_in, files, in_order=True, rate=None)
    background = Background.train([voice for _, voices in found for voice in voices])
    create(store, background)

    n_voices, minutes = len(background.voices), sum(map(seconds_in, background.voices)) / 60
    tell(
        f"Made {store} from {minutes:.1f} minutes of speech, in about {n_voices} voices. "
        f"False-accept rates under 1 in {n_voices} are extrapolated from them."
    )
    if n_voices < FEW_VOICES:
        warn(
            f"With under {FEW_VOICES} voices, the false-accept rate is only a rough guide, and "
            "can be several times the one set. Recordings of other people would help."
        )
    finish(batch)


@verify.command(cls=Command)
@click.argument("store", type=Path)
@click.argument("name")
@click.argument("paths", metavar="FILE...", nargs=-1, type=Path)
@files_from_option
@click.option("--rttm", metavar="FILE", type=Path, help="Take only one speaker's turns in this.")
@click.option("--label", metavar="LABEL", help="That speaker's label there, if it is not NAME.")
def enroll(
    store: Path,
    name: str,
    paths: tuple[Path, ...],
    files_from: str | None,
    rttm: Path | None,
    label: str | None,
) -> None:
    """Enrol a person, or add to their speech.

    About 30 s is good. If any file cannot be used, nothing is added.
    """
    from pycasp_apps.verification import Speakers, names

    files = [path for path, *_ in find_inputs(paths, files_from)]
    if label is not None and rttm is None:
        raise click.UsageError("--label picks a speaker in an RTTM file, so give --rttm too.")
    if rttm is not None and len(files) > 1:
        raise click.UsageError("--rttm goes with one recording. Enrol from each in its turn.")
    speakers, name = Speakers(store), names.checked(name)
    turns = None if rttm is None else _turns_of(files[0], rttm)
    before = speakers.enrolled().get(name, 0)
    speakers.enroll(name, *files, turns=turns, label=label)
    after = speakers.enrolled().get(name, 0)
    tell(f"Added {after - before:.1f} s of speech to {name}, who now has {after:.1f} s.")


@verify.command(cls=Command)
@click.argument("store", type=Path)
@click.argument("name")
@click.argument("file", type=Path)
@false_accept_option
def test(store: Path, name: str, file: Path, false_accept: float) -> None:
    """Say whether a recording is of one person.

    Prints accept or reject, the score and the threshold, with tabs between.
    """
    from pycasp_apps.verification import Speakers

    decision = Speakers(store).test(name, file, false_accept=false_accept)
    _show("accept" if decision.accepted else "reject", decision)


@verify.command(cls=Command)
@click.argument("store", type=Path)
@click.argument("file", type=Path)
@false_accept_option
def identify(store: Path, file: Path, false_accept: float) -> None:
    """Say whom a recording is of.

    Prints a name or nobody, the best score and the threshold, with tabs between.
    """
    from pycasp_apps.verification import Speakers, names

    decision = Speakers(store).identify(file, false_accept=false_accept)
    _show(decision.speaker or names.NOBODY, decision)


@verify.command("list", cls=Command)
@click.argument("store", type=Path)
def list_speakers(store: Path) -> None:
    """Print each name, and its seconds of speech."""
    from pycasp_apps.verification import Speakers

    for name, seconds in Speakers(store).enrolled().items():
        click.echo(f"{name}\t{seconds:.1f}".encode())


@verify.command(cls=Command)
@click.argument("store", type=Path)
@click.argument("name")
def remove(store: Path, name: str) -> None:
    """Forget a person."""
    from pycasp_apps.verification import Speakers

    Speakers(store).remove(name)


def _show(answer: str, decision: "Decision") -> None:
    """As bytes, since a name is UTF-8 whatever the terminal's encoding."""
    click.echo(f"{answer}\t{decision.score:.2f}\t{decision.threshold:.2f}".encode())


def _turns_of(file: Path, rttm: Path) -> "list[pycasp.Turn]":
    recordings, recording = pycasp.read_rttm(rttm), "_".join(file.stem.split())
    if recording in recordings:
        return recordings[recording]
    if len(recordings) != 1:
        raise ValueError(f"{rttm} has no turns whose id, in column 2, is {recording}. Add them.")
    ((only, turns),) = recordings.items()
    warn(f"Taking {only} in {rttm} to be the recording {file}.")
    return turns
