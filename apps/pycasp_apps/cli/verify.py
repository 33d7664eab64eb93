"""pycasp verify"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from pycasp.io import json_array
from pycasp_apps.cli.batch import (
    files_from_option,
    find_inputs,
    finish,
    runner_options,
    start_batch,
)
from pycasp_apps.cli.common import (
    Command,
    configuration_options,
    emit,
    false_accept_option,
    is_given,
    json_option,
    method_option,
    open_verifier,
    tabbed,
    tell,
    warn,
)
from pycasp_apps.cli.verify_trials import calibrate, evaluate

FEW_VOICES = 20


@click.group(commands=[calibrate, evaluate], params=configuration_options())
def verify() -> None:
    """Enrol people's voices, and recognise them.

    Make a STORE with init, add people with enroll, and then test or identify recordings. The exit
    status is 0 whether they are accepted or rejected.
    """


@verify.command(cls=Command)
@click.argument("store", type=Path)
@click.argument("paths", metavar="PATH...", nargs=-1, type=Path)
@files_from_option
@method_option
def init(store: Path, paths: tuple[Path, ...], files_from: str | None, method: str | None) -> None:
    """Make a new store from unlabelled recordings.

    They should be of many people, and at best sound like the audio that you will test. They may be
    long, and may hold the people whom you will enrol.
    """
    from pycasp_apps.verification import gallery
    from pycasp_apps.verification.background import Background, voices_in
    from pycasp_apps.verification.pieces import seconds_in
    from pycasp_apps.verification.store import FORMAT

    FORMAT.check_vacant(store)
    files = [file.path for file in find_inputs(paths, files_from)]
    network = gallery.network_for(method or "auto")
    batch = start_batch(len(files), runner="inline")
    found = batch.map(voices_in, files, in_order=True, rate=None)
    background = Background.train([voice for _, voices in found for voice in voices])
    gallery.create(store, background, method or "auto", network)

    n_voices, minutes = len(background.voices), sum(map(seconds_in, background.voices)) / 60
    tell(
        f"Made {store} from {minutes:.1f} minutes of speech, in about {n_voices} voices. "
        f"False-accept rates under 1 in {n_voices} are extrapolated from them."
    )
    if n_voices < FEW_VOICES:
        warn(
            f"With under {FEW_VOICES} voices, the false-accept rate is only a rough guide, so "
            "thresholds are cautious. With recordings of other people, fewer would be missed."
        )
    finish(batch)


@verify.command(cls=Command)
@click.argument("store", type=Path)
@click.argument("name")
@click.argument("paths", metavar="FILE...", nargs=-1, type=Path)
@files_from_option
@click.option(
    "--rttm",
    "--turns",
    metavar="FILE",
    type=Path,
    help="Take only each speaker's turns in this file, which may be in any format of `convert`.",
)
@click.option("--label", metavar="LABEL", help="NAME's label there, if it is not NAME.")
@click.option("--force", is_flag=True, help="Add clips that seem to be of someone else, or of two.")
@method_option
def enroll(
    store: Path,
    name: str,
    paths: tuple[Path, ...],
    files_from: str | None,
    rttm: Path | None,
    label: str | None,
    force: bool,
    method: str | None,
) -> None:
    """Enrol a person, or add to their speech.

    About 30 s is good. If any file cannot be used, nothing is added. With --rttm, leave out NAME to
    enrol everyone who has a name there.

    \b
      pycasp verify enroll voices "Ann Lee" ann-1.wav ann-2.wav
      pycasp verify enroll voices episode.mp3 --rttm corrected.rttm
    """
    from pycasp_apps.common.turns import turns_of
    from pycasp_apps.verification import Speakers

    is_everyone = rttm is not None and not (paths or files_from or label)
    if is_everyone and not Path(name).exists():
        raise click.UsageError(f"There is no recording {name}. If that is a NAME, add its FILE.")
    files = [path for path, *_ in find_inputs([name] if is_everyone else paths, files_from)]
    if label is not None and rttm is None:
        raise click.UsageError("--label picks a speaker in an RTTM file, so give --rttm too.")
    if rttm is not None and len(files) > 1:
        raise click.UsageError("--rttm goes with one recording. Enrol from each in its turn.")
    speakers = Speakers(store, method=method)
    turns = None if rttm is None else turns_of(files[0], rttm)
    before = speakers.enrolled()
    if is_everyone:
        speakers.enroll_all(files[0], turns or [], force=force)
    else:
        speakers.enroll(name, *files, turns=turns, label=label, force=force)
    after = speakers.enrolled()
    for person, seconds in after.items():
        if added := seconds - before.get(person, 0):
            tell(f"Added {added:.1f} s of speech to {person}, who now has {seconds:.1f} s.")
    if after == before:
        tell("Added nothing, since all of that speech is enrolled already.")


def _decision_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        runner_options,
        method_option,
        json_option,
        click.option(
            "--threshold", type=float, help="Accept scores above this, whatever the channel."
        ),
        false_accept_option,
        files_from_option,
        click.argument("paths", metavar="FILE...", nargs=-1, type=Path),
    ):
        command = option(command)
    return command


@verify.command(cls=Command)
@click.argument("store", type=Path)
@click.argument("name")
@_decision_options
def test(store: Path, name: str, **options: Any) -> None:
    """Say whether recordings are of one person.

    Prints accept or reject, the score and the threshold, with tabs between. For several files or a
    folder, the path follows.
    """
    _decide(store, name, **options)


@verify.command(cls=Command)
@click.argument("store", type=Path)
@_decision_options
def identify(store: Path, **options: Any) -> None:
    """Say whom recordings are of.

    Prints a name or nobody, the best score and the threshold, with tabs between. For several files
    or a folder, the path follows.
    """
    _decide(store, None, **options)


@verify.command("list", cls=Command)
@click.argument("store", type=Path)
@click.argument("name", required=False)
def list_speakers(store: Path, name: str | None) -> None:
    """Print each name, and its seconds of speech.

    With a NAME, print the id, the seconds and the source of each of that person's clips.
    """
    from pycasp_apps.verification import Speakers

    speakers = Speakers(store)
    if name is None:
        rows = [[person, f"{seconds:.1f}"] for person, seconds in speakers.enrolled().items()]
    else:
        rows = [[c.id, f"{c.seconds:.1f}", c.source or ""] for c in speakers.clips(name)]
    emit(tabbed(rows))


@verify.command(cls=Command)
@click.argument("store", type=Path)
@click.argument("name")
@click.option("--clip", metavar="ID|FILE", help="Forget only this, as `list STORE NAME` shows it.")
def remove(store: Path, name: str, clip: str | None) -> None:
    """Forget a person, or one of their clips."""
    from pycasp_apps.verification import Speakers

    Speakers(store).remove(name, clip=clip)


@verify.command(cls=Command)
@click.argument("store", type=Path)
@method_option
def update(store: Path, method: str | None) -> None:
    """Keep the voiceprints that a store lacks.

    They are lacking in a store from an earlier release, and for another method or model. Every
    command then works them out again, which takes about a second for each person.
    """
    from pycasp_apps.verification import Speakers

    (speakers := Speakers(store, method=method)).update()
    tell(f"{store} has everyone's voiceprint for the {speakers.method} method.")


def _decide(
    store: Path,
    name: str | None,
    paths: tuple[Path, ...],
    files_from: str | None,
    false_accept: float,
    threshold: float | None,
    as_json: bool,
    method: str | None,
    **running: Any,
) -> None:
    if threshold is not None and is_given("false_accept"):
        raise click.UsageError("--threshold takes the place of --false-accept. Give only one.")
    if threshold is not None and not math.isfinite(threshold):
        raise click.BadParameter("It must be a finite number.", param_hint="--threshold")
    files = [file.path for file in find_inputs(paths, files_from)]
    is_one_file = len(paths) == 1 and files == list(paths) and files_from is None

    from pycasp_apps.verification.verifier import NOBODY, among

    verifier, rows = open_verifier(store, method), []
    claim = {} if name is None else {"name": among(name, verifier.voiceprints)}
    batch = start_batch(len(files), **running)
    for k, (speaker, score, bar) in batch.map(
        verifier.decide,
        files,
        in_order=True,
        false_accept=false_accept,
        threshold=threshold,
        **claim,
    ):
        if as_json:
            found = {"accepted": speaker is not None, "speaker": speaker}
            rows.append({"path": str(files[k]), **found, "score": score, "threshold": bar})
        else:
            answer = ("accept" if speaker else "reject") if claim else speaker or NOBODY
            cells = [answer, f"{score:.2f}", f"{bar:.2f}", files[k]]
            emit(tabbed([cells[:3] if is_one_file else cells]))
    if as_json:
        emit(json_array(rows))
    finish(batch)
