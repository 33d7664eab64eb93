"""pycasp verify evaluate"""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from pycasp_apps.cli import outputs
from pycasp_apps.cli.batch import finish, start_batch
from pycasp_apps.cli.common import Command

if TYPE_CHECKING:
    from pycasp_apps.common.batch import Batch

PICTURES = (".png", ".svg", ".pdf")

false_accept_option = click.option(
    "--false-accept",
    metavar="RATE",
    type=click.FloatRange(0, 0.5, min_open=True),
    default=0.01,
    show_default=True,
    help="The share of strangers that may be accepted.",
)


@click.command(cls=Command)
@click.option("--background", metavar="LIST", type=Path, required=True, help="Lines of: path.")
@click.option("--enroll", metavar="LIST", type=Path, required=True, help="Lines of: speaker path.")
@click.option(
    "--trials",
    metavar="LIST",
    type=Path,
    required=True,
    help="Lines of: speaker path target|nontarget.",
)
@click.option("--scores", metavar="OUT", type=Path, help="Write: speaker path score, by trial.")
@click.option("--plot", metavar="FILE.png", type=Path, help="Draw the DET curve.")
@false_accept_option
@outputs.force_option
def evaluate(
    background: Path,
    enroll: Path,
    trials: Path,
    scores: Path | None,
    plot: Path | None,
    false_accept: float,
    force: bool,
) -> None:
    """Measure EER and minDCF on a list of trials.

    Paths are relative to their list. No store is kept.
    """
    _check_plot(plot)
    import numpy as np

    from pycasp_apps.cli.results import Results, check_places
    from pycasp_apps.verification import detection, lists
    from pycasp_apps.verification.voiceprint import threshold

    bar = threshold(false_accept)
    recordings, enrolments = lists.read_background(background), lists.read_enrolments(enroll)
    listed = lists.read_trials(trials, enrolments)
    tests = list(dict.fromkeys(trial.path for trial in listed))
    written = {name: path for name, path in [("--scores", scores), ("--plot", plot)] if path}
    clips = [path for paths in enrolments.values() for path in paths]
    check_places(written.items(), [background, enroll, trials, *recordings, *clips, *tests])
    (results := Results(force=force)).claim(list(written.values()))
    batch = start_batch(len(tests), runner="inline", workers=1)
    by_file = _score(recordings, enrolments, tests, batch)

    # A file that cannot be scored is rejected, as it would be in use.
    lowest = min((min(row.values()) for row in by_file.values()), default=0) - 1
    values = np.array([by_file.get(t.path, {}).get(t.speaker, lowest) for t in listed])
    is_target = np.array([trial.is_target for trial in listed])
    tradeoff = detection.Tradeoff.of(values, is_target)
    counts = f"{is_target.sum()} target and {(~is_target).sum()} nontarget trials"
    click.echo(
        f"{'EER':<14}{tradeoff.equal_error_rate:7.2%}  of {counts}\n"
        f"{'minDCF':<14}{tradeoff.least_cost:7.4f}  normalised, with Cmiss {detection.MISS_COST}, "
        f"Cfa {detection.FALSE_ACCEPT_COST} and Ptarget {detection.TARGET_PRIOR}\n"
        f"{'false accepts':<14}{np.mean(values[~is_target] > bar):7.2%}  at the threshold "
        f"{bar:.2f}, which is set for {false_accept * 100:g}%\n"
        f"{'misses':<14}{np.mean(values[is_target] <= bar):7.2%}  at that threshold"
    )
    if scores is not None:
        with results.writing(scores) as file:
            for trial, value in zip(listed, values, strict=True):
                file.write(f"{trial.speaker} {trial.written} {value:.6f}\n".encode())
    if plot is not None:
        from pycasp_apps.verification.det_plot import plot_det

        with results.writing(plot) as file:
            plot_det(file, plot.suffix[1:].lower(), tradeoff, f"{trials.name}: {counts}")
    finish(batch)


def _check_plot(plot: Path | None) -> None:
    if plot is not None and plot.suffix.lower() not in PICTURES:
        raise click.BadParameter(
            f"{plot} must end in {' or '.join(PICTURES)}.", param_hint="--plot"
        )
    if plot is not None:
        outputs.require_matplotlib()


def _score(
    background: Sequence[Path],
    enrolments: Mapping[str, Sequence[Path]],
    tests: Sequence[Path],
    batch: "Batch",
) -> dict[Path, dict[str, float]]:
    """Every speaker's score for each test file that can be used."""
    from pycasp_apps.common.files import media_files
    from pycasp_apps.verification import Speakers

    with tempfile.TemporaryDirectory() as folder:
        speakers = Speakers.create(Path(folder, "store"), *background)
        for name, paths in enrolments.items():
            speakers.enroll(name, *media_files(paths))
        return {tests[k]: scores for k, scores in batch.map(speakers.scores, tests)}
