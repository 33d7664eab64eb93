"""pycasp diarize: its options, and which of them go together."""

from pathlib import Path
from typing import Any

import click

from pycasp.io import FOR_ONE_RECORDING
from pycasp_apps.cli.batch import (
    check_plot,
    file_or_folder,
    files_from_option,
    find_inputs,
    names_a_result,
    runner_options,
)
from pycasp_apps.cli.common import Command, false_accept_option, force_option, is_given
from pycasp_apps.cli.turns import FORMATS, TRANSCRIPT_FORMATS, format_for

_COUNT: dict[str, Any] = {"metavar": "N", "type": click.IntRange(min=1)}
_LIVE_OPTIONS = "files live rate format speakers max_speakers method known false_accept"


def _channels(context: click.Context, option: click.Parameter, value: str) -> str | int:
    if value.isdecimal() and int(value) >= 1:
        return int(value)
    if value.lower() not in ("auto", "mix", "separate"):
        raise click.BadParameter("give auto, mix, separate or a channel's number, from 1.")
    return value.lower()


@click.command(cls=Command)
@click.argument("files", metavar="FILE...", nargs=-1)
@files_from_option
@click.option(
    "-o",
    "--output",
    metavar="DIR|FILE",
    type=file_or_folder,
    help="Write DIR/<name>.<format> for each recording, or FILE for a single one.",
)
@click.option("--speakers", **_COUNT, help="How many people speak, if known.")
@click.option("--min-speakers", **_COUNT, help="At least this many speak.")
@click.option("--max-speakers", **_COUNT, help="At most this many speak.")
@click.option("--known", metavar="STORE", type=Path, help="Name the speakers enrolled in STORE.")
@false_accept_option
@click.option(
    "--transcript",
    metavar="FILE|DIR",
    type=Path,
    help="Add the speakers to Whisper's SRT, VTT or JSON. A folder's are matched by name.",
)
@click.option(
    "--format",
    type=click.Choice(FORMATS, case_sensitive=False),
    help="The default is rttm, or a transcript's own. srt, vtt and txt are for --transcript.",
)
@click.option(
    "--plot",
    metavar="FILE.png|DIR",
    type=Path,
    help="Also draw a timeline, or DIR/<name>.png for each file.",
)
@click.option(
    "--speech",
    metavar="FILE",
    type=Path,
    help="Take the speech from a UEM file or any file of turns, instead of detecting it.",
)
@click.option(
    "--method",
    type=click.Choice(["auto", "neural", "hmm", "thesis"]),
    help="neural is the most accurate, finds overlap, and downloads 34 MB once. hmm is the "
    "fastest. auto (default) is neural if that can run.",
)
@click.option(
    "--channels",
    metavar="auto|mix|separate|N",
    default="auto",
    callback=_channels,
    help="auto (default) notices channels or tracks that hold different people. N takes only that "
    "channel, from 1.",
)
@click.option("--track", **_COUNT, help="Take only this sound track, from 1.")
@click.option("--together", is_flag=True, help="The files are one recording's microphones.")
@click.option("--live", is_flag=True, help="Print turns as sound arrives on standard input.")
@click.option(
    "--rate",
    metavar="HZ",
    type=click.IntRange(1000, 768_000),
    help="With --live: the rate of raw 16-bit mono input. A stream's own header overrules it.",
)
@runner_options
@click.option(
    "--resume", is_flag=True, help="Skip the files whose results in -o's folder are up to date."
)
@force_option
@click.option(
    "--failures",
    "failure_list",
    metavar="LIST",
    type=Path,
    help="List the files that fail here. --runner and --resume use DIR/failures.list.",
)
def diarize(
    files: tuple[str, ...],
    files_from: str | None,
    output: Path | None,
    known: Path | None,
    false_accept: float,
    transcript: Path | None,
    format: str | None,
    plot: Path | None,
    speech: Path | None,
    failure_list: Path | None,
    resume: bool,
    force: bool,
    together: bool,
    live: bool,
    rate: int | None,
    **options: Any,
) -> None:
    """Print who spoke when in audio, video or feature files, or in folders of them.

    \b
      pycasp diarize meeting.opus
      pycasp diarize talk.mp3 --transcript talk.json --format txt
      pycasp diarize recordings -o results
      pycasp diarize --together host.wav guest.wav
      arecord -f S16_LE -r 16000 | pycasp diarize --live -
    """
    _check_counts(options["speakers"], options["min_speakers"], options["max_speakers"])
    is_one_file = output is not None and names_a_result(output)
    if output is not None and is_one_file:
        format = format or format_for(output, transcript)
    _check_format(format, transcript)
    running = {name: options.pop(name) for name in ("runner", "workers", "timeout")}
    if known is None and is_given("false_accept"):
        raise click.UsageError("--false-accept is for naming speakers. Add --known STORE.")
    if live:
        _check_live(files)
        from pycasp_apps.cli import diarize_live

        most, method = options["speakers"] or options["max_speakers"], options["method"]
        naming = {"known": known, "false_accept": false_accept}
        diarize_live.run(rate, format or "rttm", max_speakers=most, method=method, **naming)
        return
    if rate is not None:
        raise click.UsageError("--rate is for raw samples with --live. A file gives its own.")
    if resume and output is None:
        raise click.UsageError("--resume looks for results in a folder. Add -o DIR.")
    inputs = find_inputs(files, files_from, in_hdfs_too=True)
    inputs, others = (inputs[:1], inputs[1:]) if together else (inputs, [])
    if others and any(file.uri for file in [*inputs, *others]):
        raise click.UsageError("--together needs files on a disk, and not in HDFS.")
    if is_one_file and len(inputs) > 1:
        raise click.UsageError(
            f"{len(inputs)} recordings cannot share the file {output}. Give -o a folder, or leave "
            "it out and redirect standard output."
        )
    if (transcript or format in FOR_ONE_RECORDING) and output is None and len(inputs) > 1:
        several = "transcripts" if transcript else f"{format} files"
        raise click.UsageError(f"Several {several} cannot share standard output. Add -o DIR.")
    if plot is not None:
        check_plot(plot, len(inputs))

    from pycasp_apps.cli.diarize_run import Run
    from pycasp_apps.cli.results import FAILURE_LIST

    run = Run(
        inputs,
        others=tuple(file.path for file in others),
        output=output,
        format=format,
        plot=plot,
        speech=speech,
        transcript=transcript,
        known=known,
        false_accept=false_accept,
        options=options,
        force=force,
    )
    if failure_list is None and output and not is_one_file and (running["runner"] or resume):
        failure_list = output / FAILURE_LIST
    files_left = run.unfinished() if resume else inputs
    run.claim(files_left, None if files_from is None else Path(files_from), failure_list)
    run.execute(files_left, failure_list, **running)


def _check_live(files: tuple[str, ...]) -> None:
    if files not in ((), ("-",)):
        raise click.UsageError(
            "--live reads standard input. Give - as the file, and pipe sound in."
        )
    for option in click.get_current_context().command.params:
        if (
            option.expose_value
            and option.name not in _LIVE_OPTIONS.split()
            and is_given(str(option.name))
        ):
            raise click.UsageError(f"{option.opts[-1]} cannot be used with --live.")


def _check_counts(exact: int | None, min_speakers: int | None, max_speakers: int | None) -> None:
    if exact and (min_speakers or max_speakers):
        raise click.UsageError(
            "--speakers gives the exact number, so leave out --min-speakers and --max-speakers."
        )
    if min_speakers and max_speakers and min_speakers > max_speakers:
        raise click.UsageError(
            f"--min-speakers, {min_speakers}, is more than --max-speakers, {max_speakers}."
        )


def _check_format(format: str | None, transcript: Path | None) -> None:
    if transcript is None and format in ("srt", "vtt", "txt"):
        raise click.UsageError(
            f"--format {format} needs words, and PyCASP does not recognize them. Transcribe with "
            "Whisper, and add --transcript FILE."
        )
    if transcript is not None and format not in (*TRANSCRIPT_FORMATS, None):
        raise click.UsageError(
            f"{'RTTM' if format == 'rttm' else format} cannot hold a transcript. Leave out "
            "--transcript, or choose another --format."
        )
