"""pycasp diarize: its options, a run over files, and a live run over standard input."""

import contextlib
import functools
import shlex
import signal
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

import pycasp
from pycasp import Turn
from pycasp.io import (
    SINGLE_RECORDING_FORMATS,
    Diarization,
    format_json,
    format_turns,
    rttm_id,
    rttm_ids,
    turns_as_dicts,
)
from pycasp_apps.cli.batch import (
    check_plot,
    default_workers,
    file_or_folder,
    files_from_option,
    find_inputs,
    finish,
    names_a_result,
    picture,
    runner_options,
    start_batch,
)
from pycasp_apps.cli.common import (
    TERMINATING_SIGNALS,
    Command,
    emit,
    false_accept_option,
    force_option,
    is_given,
    open_verifier,
    tell,
    warn,
)
from pycasp_apps.cli.turns import FORMATS, TRANSCRIPT_FORMATS, ending_of, format_for
from pycasp_apps.common.batch import Batch, explain
from pycasp_apps.common.files import Input, is_kaldi_segments, recording_ids
from pycasp_apps.common.results import FAILURE_LIST, Build, Results, Rule
from pycasp_apps.common.turns import SpeechFile, TranscriptFinder, turns_beside, with_clock

if TYPE_CHECKING:
    from pycasp_apps.diarization.series import Series

_COUNT: dict[str, Any] = {"metavar": "N", "type": click.IntRange(min=1)}
_LIVE_OPTIONS = "files live rate format speakers max_speakers method known false_accept"
_LIVE_FORMATS = ("rttm", "json", "csv", "audacity")
_LIVE_ID = "live"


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
    help="Write the result to DIR/<name>.<format> for each recording, or to FILE for a "
    "single recording. Without this option it is printed.",
)
@click.option("--speakers", **_COUNT, help="The number of people who speak, if you know it.")
@click.option("--min-speakers", **_COUNT, help="Find at least this many speakers.")
@click.option("--max-speakers", **_COUNT, help="Find at most this many speakers.")
@click.option(
    "--known",
    metavar="STORE",
    type=Path,
    help="Name the speakers who are enrolled in STORE. See `pycasp verify`.",
)
@false_accept_option
@click.option(
    "--link",
    is_flag=True,
    help="Give each person the same label in all the recordings. With -o DIR, their voices are "
    "kept there, and a name that you type in one result spreads to the others at the next run.",
)
@click.option(
    "--embeddings",
    is_flag=True,
    help="Also write a vector for each speaker's voice, in <name>.npz beside the result.",
)
@click.option(
    "--transcript",
    metavar="FILE|DIR",
    type=Path,
    help="Add the speakers to a transcript in Whisper's SRT, VTT or JSON. Given a folder, "
    "each recording takes the transcript with the same name.",
)
@click.option(
    "--format",
    type=click.Choice(FORMATS, case_sensitive=False),
    help="The output format. By default, the extension of -o FILE sets it. Otherwise it is rttm, "
    "or with --transcript the transcript's own format. srt, vtt, txt and docx need --transcript.",
)
@click.option(
    "--plot",
    metavar="FILE.png|DIR",
    type=Path,
    help="Also draw a timeline of the speakers, in FILE.png or in DIR/<name>.png for each "
    "recording.",
)
@click.option(
    "--speech",
    metavar="FILE",
    type=Path,
    help="Read the regions of speech from a UEM file or any file of turns, instead of "
    "detecting them.",
)
@click.option(
    "--method",
    type=click.Choice(["auto", "neural", "hmm", "thesis"]),
    help="neural is the most accurate and finds overlapping speech, but downloads 34 MB "
    "once. hmm is much faster, and thesis is the method of Gonina (2013). auto "
    "(default) uses neural if it can run, and otherwise hmm.",
)
@click.option(
    "--channels",
    metavar="auto|mix|separate|N",
    default="auto",
    callback=_channels,
    help="auto (default) treats channels or tracks as separate microphones if they hold "
    "different people. separate always does, and mix never does. A number takes only that "
    "channel, counting from 1.",
)
@click.option("--track", **_COUNT, help="Take only this audio track of a video, counting from 1.")
@click.option(
    "--together", is_flag=True, help="Treat the files as separate microphones of one recording."
)
@click.option(
    "--live", is_flag=True, help="Read sound from standard input, and print turns as it arrives."
)
@click.option(
    "--rate",
    metavar="HZ",
    type=click.IntRange(1000, 768_000),
    help="With --live, the sample rate of raw 16-bit mono input. A stream that has a header "
    "gives its own rate.",
)
@runner_options
@click.option(
    "--resume",
    is_flag=True,
    help="Skip the recordings whose results in the -o folder are up to date.",
)
@force_option
@click.option(
    "--failures",
    "failure_list",
    metavar="LIST",
    type=Path,
    help="Write the paths of the recordings that fail to LIST. With --runner or --resume, "
    "the default is DIR/failures.list.",
)
def diarize(
    files: tuple[str, ...],
    files_from: str | None,
    output: Path | None,
    known: Path | None,
    false_accept: float,
    link: bool,
    embeddings: bool,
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
    """Find who spoke when in recordings.

    Each FILE is an audio, video or feature file, or a folder of them. The result is a list of
    turns, each with a start, an end and a speaker.

    \b
      pycasp diarize meeting.opus
      pycasp diarize talk.mp3 --transcript talk.json --format txt
      pycasp diarize recordings -o results
      pycasp diarize episodes -o results --link
      pycasp diarize --together host.wav guest.wav
      arecord -f S16_LE -r 16000 | pycasp diarize --live -
    """
    check_counts(options["speakers"], options["min_speakers"], options["max_speakers"])
    is_one_file = output is not None and names_a_result(output)
    if output is not None and is_one_file:
        format = format or format_for(output, transcript)
    _check_format(format, transcript)
    running = {name: options.pop(name) for name in ("runner", "workers", "timeout")}
    if known is None and is_given("false_accept"):
        raise click.UsageError("--false-accept is for naming speakers. Add --known STORE.")
    if live:
        _check_live(files, format, options["method"])
        most, method = options["speakers"] or options["max_speakers"], options["method"]
        naming = {"known": known, "false_accept": false_accept}
        _run_live(rate, format or "rttm", max_speakers=most, method=method, **naming)
        return
    if rate is not None:
        raise click.UsageError("--rate is for raw samples with --live. A file gives its own.")
    if format == "docx" and output is None:
        raise click.UsageError("A Word file cannot be printed. Add -o DIR or -o FILE.docx.")
    if resume and output is None:
        raise click.UsageError("--resume looks for results in a folder. Add -o DIR.")
    if embeddings and output is None:
        raise click.UsageError("--embeddings writes a file beside each result. Add -o DIR.")
    if link and is_one_file:
        raise click.UsageError("--link keeps its voices in a folder of results. Give -o a folder.")
    inputs = find_inputs(files, files_from, in_hdfs_too=True)
    speech = speech or _kaldi_segments(inputs)
    inputs, others = (inputs[:1], inputs[1:]) if together else (inputs, [])
    if others and any(file.uri for file in [*inputs, *others]):
        raise click.UsageError("--together needs files on a disk, and not in HDFS.")
    if is_one_file and len(inputs) > 1:
        raise click.UsageError(
            f"{len(inputs)} recordings cannot share the file {output}. Give -o a folder, or leave "
            "it out and redirect standard output."
        )
    if (transcript or format in SINGLE_RECORDING_FORMATS) and output is None and len(inputs) > 1:
        several = "transcripts" if transcript else f"{format} files"
        raise click.UsageError(f"Several {several} cannot share standard output. Add -o DIR.")
    if plot is not None:
        check_plot(plot, len(inputs))

    run = (_LinkedRun if link else _Run)(
        inputs,
        others=tuple(file.path for file in others),
        output=output,
        format=format,
        plot=plot,
        embeddings=embeddings,
        speech=speech,
        transcript=transcript,
        known=known,
        false_accept=false_accept,
        options=options,
        force=force,
    )
    if failure_list is None and output and not is_one_file and (running["runner"] or resume):
        failure_list = output / FAILURE_LIST
    files_left = run.unfinished(resume)
    run.claim(files_left, None if files_from is None else Path(files_from), failure_list)
    run.execute(files_left, failure_list, **running)


def _kaldi_segments(inputs: Sequence[Input]) -> Path | None:
    """Kaldi's `segments`, if it named the recordings. It also says where their speech is."""
    named = {Path(file.named) for file in inputs}
    segments = next(filter(is_kaldi_segments, named), None)
    if segments and len(named) > 1:
        raise click.UsageError(f"{segments} has the speech of its own recordings. Give it alone.")
    return segments


def check_counts(exact: int | None, min_speakers: int | None, max_speakers: int | None) -> None:
    if exact and (min_speakers or max_speakers):
        raise click.UsageError(
            "--speakers gives the exact number, so leave out --min-speakers and --max-speakers."
        )
    if min_speakers and max_speakers and min_speakers > max_speakers:
        raise click.UsageError(
            f"--min-speakers, {min_speakers}, is more than --max-speakers, {max_speakers}."
        )


def _check_format(format: str | None, transcript: Path | None) -> None:
    if transcript is None and format in ("srt", "vtt", "txt", "docx"):
        raise click.UsageError(
            f"--format {format} needs words. Use `pycasp transcribe`, or add --transcript FILE."
        )
    if transcript is not None and format not in (*TRANSCRIPT_FORMATS, None):
        raise click.UsageError(
            f"{'RTTM' if format == 'rttm' else format} cannot hold a transcript. Leave out "
            "--transcript, or choose another --format."
        )


# A run over files.


class Request(NamedTuple):
    """What `diarize_file` needs of one recording."""

    source: Path | str
    transcript: Path | None
    speech: list[tuple[float, float]] | None
    others: tuple[Path, ...]
    """The recording's other microphones."""


def diarize_file(
    request: Request, *, format: str | None, keeps_voices: bool, **options: Any
) -> tuple[Diarization, bytes | None]:
    """The turns, and the text of any transcript with their speakers. Nothing is written.

    `options` are those of `diarize`. Voices are biometric, so they travel only if they are wanted.
    """
    from pycasp_apps import diarization

    path, transcript, speech, others = request
    source: Any = [path, *others] if others else path
    words = None
    if transcript is not None:  # A fault in it is found before the slow work.
        from pycasp_apps.transcripts import Transcript

        words = Transcript(transcript)
    turns = diarization.diarize(source, speech=speech, **options)
    if not keeps_voices:
        turns.voices, turns.embeddings = {}, {}
    return turns, None if words is None else words.export(format or words.format, turns)


_Result = tuple[Input, Diarization, bytes | None]
"""A recording, its turns, and any transcript with their speakers."""


class _Run:
    """What each recording reads and writes, and the loop over the recordings.

    It takes the command's options, of which `options` are those of `diarize`. The files that all
    the recordings share are read at once, so a fault in one of those stops the run before any work.
    """

    _links = False

    def __init__(
        self,
        inputs: Sequence[Input],
        *,
        others: tuple[Path, ...],
        output: Path | None,
        format: str | None = None,
        plot: Path | None = None,
        embeddings: bool = False,
        speech: Path | None = None,
        transcript: Path | None = None,
        known: Path | None,
        false_accept: float,
        options: dict[str, Any],
        force: bool,
    ) -> None:
        names = [
            file.path.with_name(file.relative.name) if file.id else file.path for file in inputs
        ]
        self._ids = dict(zip(inputs, recording_ids(names), strict=True))
        if len({file.id for file in inputs} - {None}) == len(inputs):
            self._ids = {file: str(file.id) for file in inputs}
        self._writes_embeddings = embeddings
        self._output, self._format, self._plot = output, format, plot
        self._speech = None if speech is None else SpeechFile(speech, len(inputs))
        self._options, self._results = options, Results(force=force)
        self._transcripts = transcript and TranscriptFinder(transcript, inputs, self._results)
        self._false_accept = false_accept
        self._others, self._read = others, [*others, *filter(None, [speech, known])]
        # For standard output, where JSON is one array and CSV one table.
        self._gathered: dict[Input, Diarization] = {}

        self._endings: dict[Input, str] = {}
        self._requests = {file: self._request(file) for file in inputs}
        rules = {file: self._rule(file) for file in inputs}
        self.build = Build(self._results, rules, [known] if known else [], self._method, tell)
        self._verifier = None if known is None else open_verifier(known, None)

    def unfinished(self, resume: bool) -> list[Input]:
        """The recordings to diarize. Any fault that all of them would meet is raised now."""
        if self._writes_embeddings or self._links:
            self._check_speaker_network()
        return self.build.unfinished() if resume else list(self._ids)

    def _check_speaker_network(self) -> None:
        option = "--link" if self._links else "--embeddings"
        if self._options["method"] in ("hmm", "thesis"):
            raise click.UsageError(f"{option} needs the neural method. Leave out --method.")
        self._options["method"] = "neural"

    def claim(
        self, files: Sequence[Input], files_from: Path | None, failure_list: Path | None
    ) -> None:
        """Refuse results that would lose anything, and make their folders."""
        read = [*self._read, *(Path(file.named) for file in self._ids if file.id)]
        if self._transcripts:
            read += [path for file in self._ids for path in self._transcripts.matches(file)]
        self.build.claim(files, read, files_from, failure_list)
        for file in files if self._transcripts else ():
            self._point_to_corrections(file)

    def _point_to_corrections(self, file: Input) -> None:
        """Diarizing again would not use turns that someone has made or corrected."""
        request, places = self._requests[file], [] if file.uri else [file.path]
        if not isinstance(request, Request):
            return
        if self._output and not names_a_result(self._output):
            places.append(file.mirrored(self._output, "rttm"))
        for path in (path for place in places for path in turns_beside(place)):
            if path != request.transcript and not self._results.is_ours(path):
                options = "--transcript", request.transcript, "--recording", file.source
                command = shlex.join(map(str, ["pycasp", "convert", path, "OUTPUT", *options]))
                warn(f"The turns in {path} are not used. To label with them, run: {command}")
                return

    def execute(self, files: Sequence[Input], failure_list: Path | None, **where: Any) -> None:
        """Diarize these recordings, and write their results."""
        if where["workers"] is None and len(files) > 1:
            from pycasp_apps.diarization.diarizer import workers_for

            wanted = workers_for([file.source for file in files])
            where["workers"] = default_workers(where["runner"], wanted)
        batch = start_batch(len(files), **where)
        for _ in self.written(batch, files, where["workers"]):
            pass
        if self._format in ("json", "csv") and not (self._output or self._transcripts):
            emit(self._formatted(self._gathered, batch.failures))
        if failure_list is not None:
            self.build.list_failures(failure_list, batch.failures)
        finish(batch)

    def written(
        self, batch: Batch, files: Sequence[Input], workers: int | None
    ) -> Iterator[_Result]:
        for file, turns, text in self._diarized(batch, files, workers):
            with batch.attempt(file.source):
                self._write(file, turns, text, self.build.recipe(file))
            yield file, turns, text

    def _diarized(
        self, batch: Batch, files: Sequence[Input], workers: int | None
    ) -> Iterator[_Result]:
        requests = {}
        for file in files:
            if isinstance(request := self._requests[file], Request):
                requests[file] = request
            else:
                batch.fail(file.source, request)
        files = list(requests)
        for k, (turns, text) in batch.map(
            diarize_file,
            [file.source for file in files],
            requests.values(),
            in_order=self._output is None,
            known=self._verifier,
            false_accept=self._false_accept,
            format=self._format,
            keeps_voices=self._links or self._writes_embeddings,
            progress=sys.stderr.isatty() and (workers or 1) == 1,
            **self._options,
            **(self._models if files else {}),
        ):
            if not turns:
                warn(f"Found no speech in {files[k].source}.")
            yield files[k], turns, text

    def _request(self, file: Input) -> Request | Exception:
        """A recording that lacks its transcript or its regions fails later, when its turn comes."""
        try:
            transcript = self._transcripts.best(file) if self._transcripts else None
            speech = self._speech.regions(self._ids[file], file.path) if self._speech else None
            if transcript and self._output and not self._format:
                from pycasp_apps.transcripts.transcript import file_format

                self._endings[file] = file_format(transcript)
        except (ValueError, OSError) as error:
            return error
        return Request(file.source, transcript, speech, self._others)

    def _rule(self, file: Input) -> Rule | None:
        if not isinstance(request := self._requests[file], Request):
            return None
        outputs = filter(
            None, [self._destination(file), picture(file, self._plot), self._vectors(file)]
        )
        sources = filter(None, [request.source, request.transcript, *request.others])
        shown = str(file.source) if self._format in ("json", "eaf") else file.path.name
        details = request.speech, self._ids[file], shown
        return Rule([*outputs], [*sources] if self._output else [], details)

    def _method(self) -> object:
        """What all the recordings' results depend on, besides the content of the speaker store."""
        naming = self._verifier and (self._verifier.method.model, self._false_accept)
        formats = self._format, pycasp.settings().encoding
        return diarize_file, self._options, self._models, formats, naming, self._links

    @functools.cached_property
    def _models(self) -> dict[str, Any]:
        """The keyword that gives the models, if any are needed, so that no node downloads them."""
        from pycasp_apps.diarization.diarizer import prepare_map

        return prepare_map([file.source for file in self._ids], self._options)

    def _write(
        self, file: Input, turns: Diarization, text: bytes | None, recipe: str | None
    ) -> None:
        if (destination := self._destination(file)) is not None:
            content = self._formatted({file: turns}) if text is None else text
            self._results.write(destination, content, recipe)
        elif text is None and self._format in ("json", "csv"):
            self._gathered[file] = turns
        else:
            emit(self._formatted({file: turns}) if text is None else text)
        if png_path := picture(file, self._plot):
            from pycasp_apps.diarization.plot import save_timeline

            with self._results.writing(png_path, recipe) as png:
                save_timeline(turns, png, title=file.path.name)
        if path := self._vectors(file):
            import numpy as np

            with self._results.writing(path, recipe) as archive:
                Path(archive.name).chmod(0o600)
                speakers, vectors = [*turns.embeddings], [*turns.embeddings.values()]
                np.savez(archive, speakers=np.array(speakers, str), embeddings=vectors)

    def _formatted(
        self,
        results: Mapping[Input, Diarization],
        failures: Mapping[Path | str, Exception] | None = None,
    ) -> str:
        """With `failures`, JSON also lists the recordings that have no turns."""
        if self._format == "json":
            rows = [
                row
                for file, own in results.items()
                for row in turns_as_dicts(self._ids[file], own, file.source)
            ]
            for file, id in self._ids.items() if failures is not None else ():
                if failures and (error := failures.get(file.source)):
                    rows.append(
                        {
                            "path": str(file.source),
                            "id": id,
                            "status": "failed",
                            "error": explain(error),
                        }
                    )
                elif not results.get(file):
                    rows.append({"path": str(file.source), "id": id, "status": "no speech"})
            return format_json(rows)
        recordings = {self._ids[file]: turns for file, turns in results.items()}
        if self._format not in (None, "rttm") or self._links:
            media, path = {self._ids[f]: f.source for f in results}, None
            if len(results) == 1:
                path = self._destination(*results)
            return format_turns(recordings, self._format or "rttm", media, path and path.parent)
        ((recording, turns),) = recordings.items()
        # With everyone enrolled, so that a name becomes the same word in every recording.
        enrolled = self._verifier.voiceprints if self._verifier else ()
        ids = rttm_ids([*enrolled, *(turn.speaker for turn in turns)])
        return pycasp.format_rttm({recording: [t._replace(speaker=ids[t.speaker]) for t in turns]})

    def _vectors(self, file: Input) -> Path | None:
        destination = self._destination(file) if self._writes_embeddings else None
        return destination and destination.with_suffix(".npz")

    def _destination(self, file: Input) -> Path | None:
        if self._output and names_a_result(self._output):
            return self._output
        ending = self._format or self._endings.get(file, "rttm")
        return self._output and file.mirrored(self._output, ending_of(ending))


class _LinkedRun(_Run):
    """A run that diarizes only what is new, and writes its results once everyone is labelled."""

    _links = True

    def unfinished(self, resume: bool) -> list[Input]:
        files = super().unfinished(resume=False)
        left = [
            file for file in files if not self._series.has(self._name(file), self._recipe(file))
        ]
        if n_kept := len(files) - len(left):
            tell(f"Using the voices that were kept for {n_kept} of {len(files)} recordings.")
        return left

    def claim(
        self, files: Sequence[Input], files_from: Path | None, failure_list: Path | None
    ) -> None:
        """Any result may get a new name in it, but a corrected one is never replaced."""
        files = [file for file in self._ids if not self._is_corrected(file)]
        super().claim(files, files_from, failure_list)

    def _diarized(
        self, batch: Batch, files: Sequence[Input], workers: int | None
    ) -> Iterator[_Result]:
        for file, turns, _ in super()._diarized(batch, files, workers):
            self._series.put(
                self._name(file), turns, self._recipe(file), self.build.content(file.source)
            )
        self._series.link(map(self._name, self._ids), self._results)
        for file, request in self._requests.items():
            if isinstance(request, Request) and file.source not in batch.failures:
                yield file, self._series.episodes[self._name(file)].turns, None

    def _write(
        self, file: Input, turns: Diarization, text: bytes | None, recipe: str | None
    ) -> None:
        recipe, request = recipe and pycasp.fingerprint(recipe, list(turns)), self._requests[file]
        outputs = self.build.outputs(file)
        if self._is_corrected(file) or (
            recipe and self._results.are_finished(outputs, lambda: recipe, tell)
        ):
            return
        if isinstance(request, Request) and request.transcript:
            from pycasp_apps.transcripts.transcript import Transcript, measure

            words, clock = (
                Transcript(request.transcript),
                None if file.uri else measure(file.path)[0],
            )
            text = words.export(self._format or words.format, with_clock(turns, clock))
        super()._write(file, turns, text, recipe)

    @functools.cached_property
    def _series(self) -> "Series":
        from pycasp_apps.diarization.series import Series
        from pycasp_apps.speech.clustering import shipped_model

        networks = self._models.get("models")
        return Series(
            self._output, pycasp.fingerprint(networks and networks.speaker, shipped_model())
        )

    def _name(self, file: Input) -> Path:
        """It is the same in every format, so that a change of format keeps the labels."""
        return file.mirrored(Path(), "rttm") if self._output else Path(self._ids[file])

    def _recipe(self, file: Input) -> str | None:
        return self.build.recipe(file) if isinstance(self._requests[file], Request) else None

    def _is_corrected(self, file: Input) -> bool:
        path = self._destination(file)
        return path is not None and self._results.must_keep(path)


def link(
    inputs: Sequence[Input],
    others: Sequence[Input],
    folder: Path,
    known: Path | None,
    options: Mapping[str, Any],
    batch: Batch,
    workers: int | None,
) -> dict[Input, list[Turn]]:
    """Do as `--link` does for another command with its options, and return the turns."""
    own = {
        name: options[name]
        for name in ("speakers", "min_speakers", "max_speakers", "channels", "track")
    }
    run = _LinkedRun(
        inputs,
        others=tuple(file.path for file in others),
        output=folder,
        known=known,
        false_accept=options["false_accept"],
        options=own | {"method": None},
        force=False,
    )
    run.claim(files := run.unfinished(resume=True), None, None)
    return {file: turns for file, turns, _ in run.written(batch, files, workers)}


# A live run.


def _check_live(files: tuple[str, ...], format: str | None, method: str | None) -> None:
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
    if format not in (*_LIVE_FORMATS, None):
        raise click.UsageError(f"--live prints a line at a time, as {', '.join(_LIVE_FORMATS)}.")
    if method == "thesis":
        raise click.UsageError("The thesis method cannot run live. Use neural or hmm.")
    if sys.stdin.isatty():
        raise click.UsageError("--live reads sound from standard input. Pipe some into it.")


def _run_live(raw_rate: int | None, format: str, **options: Any) -> None:
    """Until standard input ends or fails, or a signal comes. The last turns are always printed."""
    from pycasp.io import stream_live
    from pycasp_apps.diarization import Stream
    from pycasp_apps.speech.frames import RATE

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

    with contextlib.ExitStack() as handlers:
        for number in (signal.SIGINT, *TERMINATING_SIGNALS):
            if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:  # By nohup.
                handlers.callback(signal.signal, number, signal.signal(number, stop))
        try:
            for block in blocks:
                is_busy = True
                _print_live(stream.feed(block), format)
                is_busy = False
                if is_stopping:
                    break
        except KeyboardInterrupt:
            if is_busy:
                raise
        finally:
            if not is_busy:
                is_busy = True
                _print_live(stream.close(), format)


def _print_live(turns: Iterable[Turn], format: str) -> None:
    if format == "json":
        emit(format_json(turns_as_dicts(_LIVE_ID, turns, None), lines=True))
        return
    for turn in turns:
        if format == "rttm":
            emit(format_turns({_LIVE_ID: [turn._replace(speaker=rttm_id(turn.speaker))]}, format))
        else:
            emit(format_turns({_LIVE_ID: [turn]}, format).splitlines(keepends=True)[-1])
