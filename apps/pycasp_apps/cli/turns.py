"""pycasp convert, stats, cut and der: what is done with files of turns."""

import contextlib
import difflib
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import pycasp
from pycasp.io import (
    TURN_SUFFIXES,
    TurnsByRecording,
    format_csv,
    format_json,
    format_turns,
    turn_format_for_path,
)
from pycasp_apps.cli.batch import finish, names_a_file, only_a_folder, start_batch
from pycasp_apps.cli.common import Command, aligned, emit, force_option, tell, warn
from pycasp_apps.common.files import Input
from pycasp_apps.common.results import Results, check_places
from pycasp_apps.common.turns import (
    FoundTurns,
    TranscriptFinder,
    find_turns,
    id_of,
    is_anonymous,
    is_linked,
    linked_folder,
    place_of,
    turns_of,
    with_clock,
)

if TYPE_CHECKING:
    from pycasp_apps.diarization import Errors

TRANSCRIPT_FORMATS = ("txt", "docx", "srt", "vtt", "json", "csv", "eaf", "textgrid")
FORMATS = list(dict.fromkeys([*TURN_SUFFIXES, *TRANSCRIPT_FORMATS]))


@click.command(cls=Command, runs_kernels=False)
@click.argument("source", metavar="INPUT", type=Path)
@click.argument("destination", metavar="OUTPUT", type=Path)
@click.option(
    "--format",
    type=click.Choice(FORMATS, case_sensitive=False),
    help="The output format. By default, the extension of OUTPUT sets it. srt, vtt, txt and "
    "docx need --transcript.",
)
@click.option(
    "--rename",
    metavar="OLD=NEW",
    multiple=True,
    help="Rename a speaker. You can repeat this option. Speakers who get the same name are merged.",
)
@click.option(
    "--transcript",
    metavar="FILE|DIR",
    type=Path,
    help="Write this transcript with the speakers added, instead of the turns. Given a "
    "folder, each recording takes the transcript with the same name.",
)
@click.option(
    "--recording",
    metavar="FILE",
    type=Path,
    help="The recording that the turns belong to. Name it to pick its turns from a file that "
    "holds several recordings, to link it in an ELAN file, or to align a transcript "
    "with a video whose sound starts late.",
)
@force_option
def convert(
    source: Path,
    destination: Path,
    format: str | None,
    rename: tuple[str, ...],
    transcript: Path | None,
    recording: Path | None,
    force: bool,
) -> None:
    """Convert turns to another format, or rename speakers.

    The formats are RTTM, JSON, CSV, Audacity labels, Praat TextGrid and ELAN. INPUT is a file of
    turns or a folder of them. OUTPUT is a file, a folder that gets a file for each recording, or -
    for standard output.

    \b
      pycasp convert talk.rttm talk.TextGrid --rename speaker_1="Ann Lee"
      pycasp convert talk.rttm named.srt --transcript talk.json
      pycasp convert corrected named --transcript transcripts --format txt
    """
    is_printed = str(destination) == "-"
    is_file = (
        is_printed or names_a_file(destination) or (destination.exists() ^ destination.is_dir())
    )
    format = format_for(destination if is_file else Path(), transcript, format)
    found, results = find_turns([source]), Results(force=force)
    recordings = {name: each.turns for name, each in found.items()}
    if recording is not None:
        id = id_of(recording, recordings, source)
        recordings = {id: recordings.get(id, [])}
    recordings = _renamed(recordings, rename)
    if transcript is not None and is_file and len(recordings) > 1:
        raise click.UsageError(
            "Several transcripts cannot share one file. Give a folder as OUTPUT, or pick one "
            "recording with --recording."
        )

    groups = [recordings] if is_file else [{name: own} for name, own in recordings.items()]
    sources = [
        found.get(next(iter(some), ""), FoundTurns(source, Path(source.name), "", []))
        for some in groups
    ]
    inputs = [
        Input(recording, Path(recording.name)) if recording else x.as_input() for x in sources
    ]
    finder = transcript and TranscriptFinder(transcript, inputs, results)

    # In a folder of transcripts, one that fails does not stop the others.
    batch, texts, origins = start_batch(1), list[tuple[object, Path, str | bytes]](), {}
    read = [source, recording, *(each.file for each in found.values())]
    for some, each, file in zip(groups, sources, inputs, strict=True):
        with batch.attempt(each.file) if finder and not is_file else contextlib.nullcontext():
            if finder:
                from pycasp_apps.transcripts.transcript import Transcript, measure

                read += finder.matches(file)
                words, turns = Transcript(finder.best(file)), next(iter(some.values()), [])
                path = (
                    destination
                    if is_file
                    else file.mirrored(destination, ending_of(format or words.format))
                )
                text: str | bytes
                if format == "docx":
                    timed = with_clock(turns, measure(recording)[0] if recording else None)
                    text = words.export(
                        format, timed, recording=recording or file.path.with_suffix("")
                    )
                else:
                    text = words.label(turns, format=format, recording=recording)
            else:
                path = (
                    destination if is_file else destination / _file_name(next(iter(some)), format)
                )
                media = dict.fromkeys(some, recording) if recording else {}
                text = format_turns(
                    some, format or "rttm", media, None if is_printed else path.parent
                )
            texts.append((next(iter(some), source), path, text))
            origins[path] = recording or results.origin_of_turns(
                each.file if len(some) == 1 else source
            )
    if is_printed:
        emit(texts[0][2])
        return
    check_places([each[:2] for each in texts], filter(None, read))
    results.claim(list(origins), origins)
    for _, path, text in texts:
        results.write(path, text)
    finish(batch)


def ending_of(format: str) -> str:
    """Of the files in a format of turns or transcripts, without the dot."""
    return TURN_SUFFIXES.get(format, format).removeprefix(".")


def _file_name(id: str, format: str | None) -> str:
    from pycasp_apps.diarization.cutting import file_name

    return f"{file_name(id)}{TURN_SUFFIXES[format or 'rttm']}"


def format_for(output: Path, transcript: Path | None, given: str | None = None) -> str | None:
    """The format that is given, or else the ending's. None is RTTM, or a transcript's own."""
    if transcript is not None:
        format = given or output.suffix.lower().removeprefix(".") or None
        if format not in (*TRANSCRIPT_FORMATS, None):
            raise click.UsageError(
                f"A transcript can be {', '.join(TRANSCRIPT_FORMATS)}, but not {format}."
            )
        return format
    if (given or output.suffix.lower()[1:]) in ("srt", "vtt", "docx") or given == "txt":
        raise click.UsageError("Subtitles and text need words. Add --transcript FILE.")
    try:
        return given or (turn_format_for_path(output) if output.suffix else None)
    except ValueError as error:
        raise click.UsageError(str(error)) from None


def _renamed(recordings: TurnsByRecording, pairs: Sequence[str]) -> TurnsByRecording:
    """All at once, so that two names can be swapped. A name may itself hold =."""
    from pycasp_apps.diarization.statistics import merged

    present = {turn.speaker for turns in recordings.values() for turn in turns}
    names: dict[str, str] = {}
    for pair in pairs:
        splits = [(pair[:k].strip(), pair[k + 1 :].strip()) for k, c in enumerate(pair) if c == "="]
        if not splits or not splits[-1][1]:
            raise click.UsageError(f"--rename takes OLD=NEW, not {pair!r}.")
        old, new = next((split for split in splits if split[0] in present), splits[0])
        if old not in present:
            likeliest = difflib.get_close_matches(old, present, n=8, cutoff=0)
            raise click.UsageError(
                f"No speaker is called {old!r}. There are: {', '.join(likeliest)}."
            )
        if names.setdefault(old, new) != new:
            raise click.UsageError(f"--rename gives {old!r} two names. Keep one.")
    result = {}
    for id, turns in recordings.items():
        renamed = [turn._replace(speaker=names.get(turn.speaker, turn.speaker)) for turn in turns]
        is_fewer = len({t.speaker for t in renamed}) < len({t.speaker for t in turns})
        result[id] = merged(renamed) if is_fewer else renamed
    return result


def _recordings(paths: Sequence[Path]) -> TurnsByRecording:
    return {name: each.turns for name, each in find_turns(paths).items()}


@click.command(cls=Command, runs_kernels=False)
@click.argument("paths", metavar="TURNS...", nargs=-1, required=True, type=Path)
@click.option(
    "--format",
    type=click.Choice(["txt", "csv", "json"], case_sensitive=False),
    default="txt",
    help="Print a table (txt, the default), CSV or JSON.",
)
@click.option(
    "--total",
    is_flag=True,
    help="Add up each named or linked speaker's time over all the recordings.",
)
def stats(paths: tuple[Path, ...], format: str, total: bool) -> None:
    """Print how much each speaker talked.

    TURNS are files of turns, or folders of them. A speaker's overlap is the time during which
    someone else speaks too. An interruption is a turn that begins while another person speaks, and
    goes on after that person stops.
    """
    from pycasp_apps.diarization.statistics import Talk, talk_by_speaker

    found = find_turns(paths)
    talks = [
        (id, speaker, talk)
        for id, each in found.items()
        for speaker, talk in talk_by_speaker(each.turns).items()
    ]
    everyone = defaultdict[str, float](float)
    for id, _, talk in talks:
        everyone["all" if total else id] += talk.seconds
    if total:
        # Each recording has a speaker_1 of its own, and each linked folder a person_1.
        folders = {id: _linked_folder(found[id].file) for id, name, _ in talks if is_linked(name)}
        if len({*folders.values()}) == 1:
            folders = dict.fromkeys(folders, "all")
        summed: dict[tuple[str, str], Talk] = {}
        for id, speaker, talk in talks:
            place = folders[id] if is_linked(speaker) else id if is_anonymous(speaker) else "all"
            key = place, speaker
            summed[key] = summed[key].plus(talk) if key in summed else talk
        talks = [(*key, summed[key]) for key in sorted(summed, key=lambda key: key[0] != "all")]
    columns = ["id", "speaker", "seconds", "share", *Talk._fields[1:]]
    rows: list[list[Any]] = []
    for id, speaker, talk in talks:
        seconds, *others = (round(value, 3) for value in talk)
        share = talk.seconds / everyone["all" if total else id]
        rows.append([id, speaker, seconds, round(share, 4), *others])
    if format == "json":
        emit(format_json([dict(zip(columns, row, strict=True)) for row in rows]))
    elif format == "csv":
        emit(format_csv([columns, *rows]))
    else:
        header = ["Recording", "Speaker", "Time", *map(str.capitalize, columns[3:])]
        shown = [
            [id, name, clock(time), f"{share:.1%}", n, clock(longest), clock(overlap), *counts]
            for id, name, time, share, n, longest, overlap, *counts in rows
        ]
        emit(aligned([header, *shown], numbers=range(2, len(header))))


def _linked_folder(file: Path) -> str:
    """The folder whose recordings were linked with this one. By default, that is its own."""
    return os.path.relpath(linked_folder(file) or file.resolve().parent)


def clock(seconds: float) -> str:
    minutes, tenths = divmod(round(seconds * 10), 600)
    hours = f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else minutes
    return f"{hours}:{tenths / 10:04.1f}"


@click.command(cls=Command, runs_kernels=False)
@click.argument("recording", type=Path)
@click.argument("turns_file", metavar="TURNS", type=Path)
@click.option(
    "-o",
    "--output",
    metavar="DIR",
    type=only_a_folder,
    required=True,
    help="Write the audio files in this folder.",
)
@click.option(
    "--by",
    type=click.Choice(["speaker", "turn"]),
    default="speaker",
    show_default=True,
    help="Write one file for each speaker, or one for each turn.",
)
@click.option("--skip-overlap", is_flag=True, help="Leave out the times when two people speak.")
@click.option(
    "--format",
    type=click.Choice(["wav", "flac", "mp3", "ogg"], case_sensitive=False),
    default="wav",
    show_default=True,
    help="The format of the audio files.",
)
@click.option(
    "--track",
    metavar="N",
    type=click.IntRange(min=1),
    help="Cut this audio track of a video, counting from 1.",
)
@force_option
def cut(
    recording: Path,
    turns_file: Path,
    output: Path,
    by: str,
    skip_overlap: bool,
    format: str,
    track: int | None,
    force: bool,
) -> None:
    """Cut a recording into one audio file for each speaker or turn.

    TURNS is the recording's file of turns. The audio keeps the recording's sample rate.

    \b
      pycasp cut talk.mp3 talk.rttm -o voices
    """
    from pycasp_apps.common import audio_files
    from pycasp_apps.diarization import cutting, statistics

    everyone = statistics.merged(turns_of(recording, turns_file))
    turns = statistics.without_overlap(everyone) if skip_overlap else everyone
    if not turns:
        raise ValueError(f"{turns_file} has no turns to cut{' without overlap' * skip_overlap}.")
    for speaker in {turn.speaker for turn in everyone} - {turn.speaker for turn in turns}:
        warn(f"{speaker} never speaks alone, and gets no file.")
    clips = cutting.clips_of(recording, turns, by)
    paths = {name: output / f"{name}.{format}" for name in clips}
    recording.stat()
    check_places(paths.items(), [recording, turns_file])
    written = dict.fromkeys(paths.values(), recording)
    (results := Results(force=force)).claim(list(written), written)
    of_turns = f"cut:{pycasp.fingerprint(everyone)}:"
    recipe = f"{of_turns}{by}:{format}"

    tracks = {} if track else cutting.tracks_of(recording, everyone)
    n_written, late = 0, list[pycasp.Turn]()
    for number in set(tracks.values()) or [track]:
        sound = audio_files.read(recording, number)

        @contextlib.contextmanager
        def writer(name: str, like: Any = sound) -> Iterator[Callable[[Any], None]]:
            path = paths[name]
            with (
                results.writing(path, recipe) as file,
                audio_files.writing(file, path, like) as add,
            ):
                yield add

        own = {k: c for k, c in clips.items() if tracks.get(c[0].speaker, track) == number}
        count, beyond = cutting.cut(sound, own, writer)
        n_written, late = n_written + count, late + beyond
    tell(f"Wrote {n_written} file{'s' * (n_written != 1)} in {output}.")
    if late:
        raise ValueError(
            f"{recording} ends before {len(late)} of the turns do, from the one at "
            f"{clock(min(late).start)} on. Check that {turns_file} belongs to it."
        )

    stale = [
        path
        for path, made in results.earlier(output, recording, cutting.file_name(recording.stem))
        if path not in written
        and made.startswith("cut:")
        and (made == recipe or not made.startswith(of_turns))
    ]
    for path in stale:
        results.remove(path)
    if stale:
        tell(f"Removed {len(stale)} that had been cut from other turns of this recording.")


@click.command(cls=Command, runs_kernels=False)
@click.argument("reference", type=Path)
@click.argument("system", type=Path)
@click.option(
    "--collar",
    metavar="SECONDS",
    type=click.FloatRange(0, math.inf, max_open=True),
    default=0.25,
    show_default=True,
    help="Do not score this many seconds on each side of each boundary in the reference.",
)
@click.option(
    "--skip-overlap", is_flag=True, help="Do not score the times when reference turns overlap."
)
@click.option(
    "--uem", metavar="FILE|DIR", type=Path, help="Score only the regions in these UEM files."
)
@click.option(
    "--per-file",
    is_flag=True,
    help="Print a row for each recording, and add the Jaccard error rate.",
)
def der(
    reference: Path,
    system: Path,
    collar: float,
    skip_overlap: bool,
    uem: Path | None,
    per_file: bool,
) -> None:
    """Score turns against a reference, by diarization error rate.

    REFERENCE holds the true turns, and SYSTEM the turns to score. Each is a file or a folder. The
    command prints the diarization error rate (DER) and its three parts, as percentages of all the
    speech in the reference.
    """
    from pycasp_apps import diarization

    truth, guess, regions = _recordings([reference]), _recordings([system]), None
    if uem is not None:
        regions = dict[str, list[tuple[float, float]]]()
        for file in sorted(uem.rglob("*.[uU][eE][mM]")) if uem.is_dir() else [uem]:
            for id, own in pycasp.read_uem(file).items():
                place = place_of(id, file.relative_to(uem))
                regions.setdefault(place if place in truth else id, []).extend(own)
    if not any(truth.values()):
        raise ValueError(f"{reference} has no turns, so there is nothing to score against.")
    if guess and truth.keys().isdisjoint(guess):
        if len(truth) > 1 or len(guess) > 1:
            raise ValueError(
                f"{reference} and {system} have no recording in common: they begin with "
                f"{next(iter(truth))} and {next(iter(guess))}. Make the ids agree."
            )
        (true_id,), (guessed_id,) = truth, guess
        warn(f"Taking {guessed_id} in {system} to be the recording {true_id} in {reference}.")
        guess = {true_id: guess[guessed_id]}

    # A recording that the UEM lists and the reference does not is one in which nobody speaks.
    recordings = [*truth, *(id for id in guess if id not in truth and id in (regions or ()))]
    for id in guess:
        if id not in recordings:
            warn(f"{id} is not in {reference}, so it is not scored.")
    errors = {}
    for id in recordings:
        if regions is not None and id not in regions:
            raise ValueError(f"{uem} has no region for {id}. Add a line `{id} 1 START END`.")
        if id not in guess:
            warn(f"{id} is not in {system}, so all of its speech counts as missed.")
        errors[id] = diarization.der(
            truth.get(id, []),
            guess.get(id, []),
            collar=collar,
            skip_overlap=skip_overlap,
            regions=None if regions is None else regions[id],
        )
    if not (total := sum(errors.values(), diarization.Errors())).speech:
        raise ValueError(
            f"None of the speech in {reference} is left to score. Check --collar, --skip-overlap "
            "and --uem."
        )

    if per_file:
        header = ["Recording", "DER", "Missed", "False alarm", "Confusion", "JER"]
        each = [*errors.items(), ("Total", total)]
        emit(aligned([header, *([id, *_rates(e)] for id, e in each)], numbers=range(1, 6)))
    else:
        parts = zip(["DER", "missed", "false alarm", "confusion"], _rates(total), strict=False)
        emit("".join(f"{part:<12}{rate:>8}\n" for part, rate in parts))


def _rates(errors: "Errors") -> list[str]:
    seconds = errors.missed, errors.false_alarm, errors.confusion
    parts = [each / errors.speech if errors.speech else float(each > 0) for each in seconds]
    return [f"{rate:.2%}" for rate in (errors.rate, *parts, errors.jaccard)]
