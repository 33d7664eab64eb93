"""pycasp verify"""

import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pycasp.io import format_json
from pycasp_apps.cli.batch import (
    files_from_option,
    find_inputs,
    finish,
    runner_options,
    start_batch,
)
from pycasp_apps.cli.common import (
    Group,
    emit,
    false_accept_option,
    force_option,
    is_given,
    json_option,
    open_verifier,
    tabbed,
    tell,
    warn,
)
from pycasp_apps.common import extras
from pycasp_apps.common.batch import Batch
from pycasp_apps.common.files import media_files
from pycasp_apps.common.results import Results, check_places
from pycasp_apps.common.turns import turns_of

if TYPE_CHECKING:
    from pycasp_apps.verification.evaluation import Trial
    from pycasp_apps.verification.verifier import Score, Verifier


FEW_VOICES = 20

_method_option = click.option(
    "--method",
    type=click.Choice(["auto", "neural", "thesis"]),
    help="neural is the most accurate, and downloads 28 MB once. thesis needs no download. "
    "auto uses neural if it can run. The default is the method that the store was made "
    "with, or auto for a new store.",
)


@click.group(cls=Group)
def verify() -> None:
    """Enrol people's voices, and recognise them in recordings.

    Make a speaker store with `init`, add people to it with `enroll`, and then `test` or `identify`
    recordings. The exit status is 0 whether a recording is accepted or rejected.
    """


@verify.command()
@click.argument("store", type=Path)
@click.argument("paths", metavar="PATH...", nargs=-1, type=Path)
@files_from_option
@_method_option
def init(store: Path, paths: tuple[Path, ...], files_from: str | None, method: str | None) -> None:
    """Make a new speaker store from unlabelled recordings.

    STORE is the file to make. The recordings show how strangers sound, so they should hold many
    people, and should sound like the audio that you will test. They may be long, and may include
    the people whom you will enrol.
    """
    from pycasp_apps.verification import gallery
    from pycasp_apps.verification.background import Background, voices_in
    from pycasp_apps.verification.pieces import seconds_in
    from pycasp_apps.verification.store import FORMAT

    FORMAT.check_vacant(store)
    files = [file.path for file in find_inputs(paths, files_from)]
    network = gallery.network_for(method or "auto")
    batch = start_batch(len(files), runner="inline")
    found = batch.map(
        voices_in, files, in_order=True, rate=None, models=gallery.models_for(network)
    )
    background = Background.train([voices for _, voices in found])
    gallery.create(store, background, method or "auto", network)

    n_voices, minutes = len(background.voices), sum(map(seconds_in, background.voices)) / 60
    tell(
        f"Made the speaker store {store} from {minutes:.1f} minutes of speech, by about "
        f"{n_voices} voices. False-accept rates under 1 in {n_voices} are extrapolated from them."
    )
    if n_voices < FEW_VOICES:
        warn(
            f"With under {FEW_VOICES} voices, the false-accept rate is only a rough guide, so "
            "thresholds are cautious. With recordings of other people, fewer would be missed."
        )
    finish(batch)


@verify.command()
@click.argument("store", type=Path)
@click.argument("name")
@click.argument("paths", metavar="FILE...", nargs=-1, type=Path)
@files_from_option
@click.option(
    "--turns",
    "--rttm",
    "turns_file",
    metavar="FILE",
    type=Path,
    help="Enrol only the speaker's own turns, as this file gives them. It may be in any "
    "format that `pycasp convert` reads.",
)
@click.option(
    "--label", metavar="LABEL", help="The speaker's label in the file of turns, if it is not NAME."
)
@click.option(
    "--force",
    is_flag=True,
    help="Add a clip even if it seems to be of someone else, or of two people.",
)
@_method_option
def enroll(
    store: Path,
    name: str,
    paths: tuple[Path, ...],
    files_from: str | None,
    turns_file: Path | None,
    label: str | None,
    force: bool,
    method: str | None,
) -> None:
    """Enrol a person, or add to their speech.

    About 30 seconds of speech is enough. If any file cannot be used, nothing is added. With
    --turns, you can leave out NAME to enrol everyone who has a name in the file of turns.

    \b
      pycasp verify enroll voices "Ann Lee" ann-1.wav ann-2.wav
      pycasp verify enroll voices episode.mp3 --turns corrected.rttm
    """
    from pycasp_apps.verification import Speakers

    is_everyone = turns_file is not None and not (paths or files_from or label)
    if is_everyone and not Path(name).exists():
        raise click.UsageError(f"There is no recording {name}. If that is a NAME, add its FILE.")
    files = [path for path, *_ in find_inputs([name] if is_everyone else paths, files_from)]
    if label is not None and turns_file is None:
        raise click.UsageError("--label picks a speaker in a file of turns, so give --turns too.")
    if turns_file is not None and len(files) > 1:
        raise click.UsageError("--turns goes with one recording. Enrol from each in its turn.")
    speakers = Speakers(store, method=method)
    turns = None if turns_file is None else turns_of(files[0], turns_file)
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
        _method_option,
        json_option,
        click.option(
            "--threshold",
            type=float,
            help="Accept scores above this fixed value, instead of using --false-accept.",
        ),
        false_accept_option,
        files_from_option,
        click.argument("paths", metavar="FILE...", nargs=-1, type=Path),
    ):
        command = option(command)
    return command


@verify.command()
@click.argument("store", type=Path)
@click.argument("name")
@_decision_options
def test(store: Path, name: str, **options: Any) -> None:
    """Check whether recordings are of one named person.

    It prints accept or reject, the score and the threshold, separated by tabs. For several files or
    a folder, each line ends with the path.
    """
    _decide(store, name, **options)


@verify.command()
@click.argument("store", type=Path)
@_decision_options
def identify(store: Path, **options: Any) -> None:
    """Find which enrolled person speaks in each recording.

    It prints the name (or the word nobody), the best score and the threshold, separated by tabs.
    For several files or a folder, each line ends with the path.
    """
    _decide(store, None, **options)


@verify.command("list", runs_kernels=False)
@click.argument("store", type=Path)
@click.argument("name", required=False)
def list_speakers(store: Path, name: str | None) -> None:
    """Print who is enrolled, with their seconds of speech.

    With a NAME, it prints the id, the seconds and the source of each of that person's clips.
    """
    from pycasp_apps.verification import Speakers

    speakers = Speakers(store)
    if name is None:
        rows = [[person, f"{seconds:.1f}"] for person, seconds in speakers.enrolled().items()]
    else:
        rows = [[c.id, f"{c.seconds:.1f}", c.source or ""] for c in speakers.clips(name)]
    emit(tabbed(rows))


@verify.command()
@click.argument("store", type=Path)
@click.argument("name")
@click.option(
    "--clip", metavar="ID|FILE", help="Forget only this clip, as `list STORE NAME` shows it."
)
def remove(store: Path, name: str, clip: str | None) -> None:
    """Forget a person, or one of their clips."""
    from pycasp_apps.verification import Speakers

    Speakers(store).remove(name, clip=clip)


@verify.command()
@click.argument("store", type=Path)
@_method_option
def update(store: Path, method: str | None) -> None:
    """Compute and save any missing voiceprints.

    Voiceprints are missing from a store that an earlier release made, or when you change the method
    or the model. Until they are saved, every command computes them again, which takes a second
    or two for each person.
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

    from pycasp_apps.common.turns import NOBODY
    from pycasp_apps.verification.verifier import enrolled_name

    verifier, rows = open_verifier(store, method), []
    claim = {} if name is None else {"name": enrolled_name(name, verifier.voiceprints)}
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
        emit(format_json(rows))
    finish(batch)


# The commands that take a list of trials.

PICTURES = (".png", ".svg", ".pdf")
_TRIALS_HELP = "A list of trials. Each line has a speaker, a path, and target or nontarget."


@verify.command()
@click.argument("store", type=Path, required=False)
@click.option(
    "--background",
    metavar="LIST",
    type=Path,
    help="A list of background recordings, with a path on each line.",
)
@click.option(
    "--enroll",
    metavar="LIST",
    type=Path,
    help="A list of recordings to enrol, with a speaker and a path on each line.",
)
@click.option("--trials", metavar="LIST", type=Path, required=True, help=_TRIALS_HELP)
@click.option(
    "--scores", metavar="OUT", type=Path, help="Write each trial's speaker, path and score to OUT."
)
@click.option(
    "--plot", metavar="FILE.png", type=Path, help="Draw the detection error trade-off (DET) curve."
)
@false_accept_option
@_method_option
@force_option
def evaluate(
    store: Path | None,
    background: Path | None,
    enroll: Path | None,
    trials: Path,
    scores: Path | None,
    plot: Path | None,
    false_accept: float,
    method: str | None,
    force: bool,
) -> None:
    """Measure the error rates on a list of trials.

    It prints the equal error rate (EER) and the minimum detection cost (minDCF). Give a STORE,
    which is not changed, or give --background and --enroll to make a temporary store. The paths in
    a list are relative to that list.
    """
    if (bool(background), bool(enroll)) != (store is None, store is None):
        raise click.UsageError("Give either a STORE, or both --background and --enroll.")
    _check_plot(plot)
    from pycasp_apps.verification import Speakers, evaluation

    recordings = evaluation.read_background(background) if background else []
    enrolments = evaluation.read_enrolments(enroll) if enroll else {}
    listed = evaluation.read_trials(trials, Speakers(store).enrolled() if store else enrolments)
    if len({trial.is_target for trial in listed}) < 2:
        raise ValueError(f"{trials} needs both target and nontarget trials, to give an error rate.")
    written = {name: path for name, path in [("--scores", scores), ("--plot", plot)] if path}
    read = [*filter(None, [store, background, enroll]), trials, *recordings]
    read += [path for paths in enrolments.values() for path in paths]
    check_places(written.items(), read + list({trial.path for trial in listed}))
    (results := Results(force=force)).claim(list(written.values()))

    with tempfile.TemporaryDirectory() as folder:
        store = store or _make_store(Path(folder, "store"), recordings, enrolments, method)
        verifier = open_verifier(store, method)
    found, batch = _score(verifier, listed)
    # A file that cannot be scored is rejected, as it would be in use.
    lowest = min((score.value for score in found if score), default=0) - 1
    values = [score.value if score else lowest for score in found]
    tradeoff = evaluation.Tradeoff.of(values, [trial.is_target for trial in listed])
    n_targets = sum(trial.is_target for trial in listed)
    counts = f"{n_targets} target and {len(listed) - n_targets} nontarget trials"
    click.echo(
        f"{'EER':<14}{tradeoff.equal_error_rate:7.2%}  of {counts}\n"
        f"{'minDCF':<14}{tradeoff.min_dcf:7.4f}  normalised, with Cmiss {evaluation.MISS_COST}, "
        f"Cfa {evaluation.FALSE_ACCEPT_COST} and Ptarget {evaluation.TARGET_PRIOR}"
    )
    _print_errors(verifier, listed, found, false_accept)
    if scores is not None:
        with results.writing(scores) as file:
            for trial, value in zip(listed, values, strict=True):
                file.write(f"{trial.speaker} {trial.written} {value:.6f}\n".encode())
    if plot is not None:
        from pycasp_apps.verification.evaluation import plot_det

        with results.writing(plot) as file:
            plot_det(file, plot.suffix[1:].lower(), tradeoff, f"{trials.name}: {counts}")
    finish(batch)


@verify.command()
@click.argument("store", type=Path)
@click.option("--trials", metavar="LIST", type=Path, help=_TRIALS_HELP)
@click.option("--reset", is_flag=True, help="Go back to the default thresholds.")
@false_accept_option
@_method_option
def calibrate(
    store: Path, trials: Path | None, reset: bool, false_accept: float, method: str | None
) -> None:
    """Set a store's thresholds from labelled trials.

    The trials should sound like the audio that you will test, and should include many strangers: a
    false-accept rate of 1% needs 100 nontarget trials. If any file cannot be used, nothing is
    changed.
    """
    if reset == (trials is not None):
        raise click.UsageError("Give either --trials LIST or --reset.")
    from pycasp_apps.verification import Speakers, evaluation
    from pycasp_apps.verification.gallery import Gallery
    from pycasp_apps.verification.verifier import Calibration

    gallery = Gallery(store, method)
    if trials is None:
        gallery.set_calibration(Calibration())
        return
    listed = evaluation.read_trials(trials, Speakers(store).enrolled())
    Calibration.rank(sum(not trial.is_target for trial in listed), false_accept)
    verifier = gallery.everyone()
    found, batch = _score(verifier, listed)
    if batch.failures:
        raise ValueError(f"{store} is not changed. Take those files out of {trials}, or mend them.")
    pairs = zip(listed, found, strict=True)
    verifier.calibration = Calibration.fit(
        [score for trial, score in pairs if score and not trial.is_target], false_accept
    )
    gallery.set_calibration(verifier.calibration)
    tell(f"Calibrated {store} for the {verifier.method.name} method. On these trials it now has:")
    _print_errors(verifier, listed, found, false_accept)


def _check_plot(plot: Path | None) -> None:
    if plot is not None and plot.suffix.lower() not in PICTURES:
        raise click.BadParameter(
            f"{plot} must end in {' or '.join(PICTURES)}.", param_hint="--plot"
        )
    if plot is not None:
        extras.require("matplotlib", "--plot")


def _make_store(
    path: Path,
    background: Sequence[Path],
    enrolments: Mapping[str, Sequence[Path]],
    method: str | None,
) -> Path:
    """The list of enrolments is taken on trust."""
    from tqdm import tqdm

    from pycasp_apps.verification import Speakers

    speakers = Speakers.create(path, *background, method=method or "auto")
    for name in tqdm(enrolments, "Enrolling", unit="speaker", leave=False, disable=None):
        speakers.enroll(name, *media_files(enrolments[name]), force=True)
    return path


def _score(verifier: "Verifier", trials: "Sequence[Trial]") -> "tuple[list[Score | None], Batch]":
    """The score of each trial whose file can be used."""
    files = list(dict.fromkeys(trial.path for trial in trials))
    batch = start_batch(len(files), runner="inline", workers=1)
    by_file = {files[k]: scores for k, scores in batch.map(verifier.score, files)}
    return [by_file.get(trial.path, {}).get(trial.speaker) for trial in trials], batch


def _print_errors(
    verifier: "Verifier",
    trials: "Sequence[Trial]",
    scores: "Sequence[Score | None]",
    false_accept: float,
) -> None:
    """Those that `test` would make."""
    accepted: dict[bool, list[bool]] = {False: [], True: []}
    bars = []
    for trial, score in zip(trials, scores, strict=True):
        if score:
            bars.append(verifier.threshold(score, false_accept))
        accepted[trial.is_target].append(score is not None and score.value > bars[-1])
    low, high = (f"{extreme(bars, default=0):.2f}" for extreme in (min, max))
    where = f"the threshold {low}" if low == high else f"thresholds of {low} to {high}"
    rate = sum(accepted[False]) / len(accepted[False])
    click.echo(f"{'false accepts':<14}{rate:7.2%}  at {where}, set for {false_accept * 100:g}%")
    if accepted[True]:
        missed = 1 - sum(accepted[True]) / len(accepted[True])
        click.echo(f"{'misses':<14}{missed:7.2%}  at {where}")
