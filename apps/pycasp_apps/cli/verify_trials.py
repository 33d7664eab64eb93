"""pycasp verify evaluate and calibrate, which take a list of trials."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from pycasp_apps.cli.batch import finish, start_batch
from pycasp_apps.cli.common import (
    Command,
    false_accept_option,
    force_option,
    method_option,
    open_verifier,
    tell,
)
from pycasp_apps.common import extras

if TYPE_CHECKING:
    from pycasp_apps.common.batch import Batch
    from pycasp_apps.verification.evaluation import Trial
    from pycasp_apps.verification.verifier import Score, Verifier

PICTURES = (".png", ".svg", ".pdf")
_TRIALS_HELP = "Lines of: speaker path target|nontarget."


@click.command(cls=Command)
@click.argument("store", type=Path, required=False)
@click.option("--background", metavar="LIST", type=Path, help="Lines of: path.")
@click.option("--enroll", metavar="LIST", type=Path, help="Lines of: speaker path.")
@click.option("--trials", metavar="LIST", type=Path, required=True, help=_TRIALS_HELP)
@click.option("--scores", metavar="OUT", type=Path, help="Write: speaker path score, by trial.")
@click.option("--plot", metavar="FILE.png", type=Path, help="Draw the DET curve.")
@false_accept_option
@method_option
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
    """Measure EER and minDCF on a list of trials.

    Give a STORE, which is not changed, or --background and --enroll to make one that is not kept.
    Paths are relative to their list.
    """
    if (bool(background), bool(enroll)) != (store is None, store is None):
        raise click.UsageError("Give either a STORE, or both --background and --enroll.")
    _check_plot(plot)
    from pycasp_apps.cli.results import Results, check_places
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
        from pycasp_apps.verification.plot import plot_det

        with results.writing(plot) as file:
            plot_det(file, plot.suffix[1:].lower(), tradeoff, f"{trials.name}: {counts}")
    finish(batch)


@click.command(cls=Command)
@click.argument("store", type=Path)
@click.option("--trials", metavar="LIST", type=Path, help=_TRIALS_HELP)
@click.option("--reset", is_flag=True, help="Go back to the default thresholds.")
@false_accept_option
@method_option
def calibrate(
    store: Path, trials: Path | None, reset: bool, false_accept: float, method: str | None
) -> None:
    """Set a store's thresholds from labelled trials.

    The trials should sound like the audio that you will test, and have many strangers. A rate of 1%
    needs 100 nontarget trials. If any file cannot be used, nothing is changed.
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

    from pycasp_apps.common.files import media_files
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
        click.echo(f"{'misses':<14}{1 - sum(accepted[True]) / len(accepted[True]):7.2%}  there")
