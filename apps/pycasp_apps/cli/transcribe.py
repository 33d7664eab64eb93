"""pycasp transcribe and search: from recordings to transcripts, and finding passages in those."""

import ctypes
import json
import platform
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from pycasp import Turn
from pycasp.io import format_json, format_turns, printable, read_text
from pycasp_apps.cli import diarize as diarize_command
from pycasp_apps.cli.batch import file_or_folder, find_inputs, finish, names_a_result, start_batch
from pycasp_apps.cli.common import Command, emit, is_given, open_verifier, tell, warn
from pycasp_apps.cli.turns import TRANSCRIPT_FORMATS, clock, ending_of, format_for
from pycasp_apps.common import extras
from pycasp_apps.common.batch import Batch
from pycasp_apps.common.files import Input, is_kaldi_segments
from pycasp_apps.common.results import EXPORT, FAILURE_LIST, Build, Results, Rule, check_places
from pycasp_apps.common.turns import turns_beside, turns_of

if TYPE_CHECKING:
    from pycasp_apps.transcripts import Transcript

_M_MMAP_THRESHOLD = -3  # From malloc.h.
_SHARED = (
    "files_from speakers min_speakers max_speakers known false_accept link channels track together "
    "runner workers timeout force failure_list"
)


@click.command(cls=Command)
@click.argument("files", metavar="FILE...", nargs=-1)
@click.option(
    "-o",
    "--output",
    metavar="DIR|FILE",
    type=file_or_folder,
    help="Write DIR/<name>.<format> for each recording, with its words in <name>.json and its "
    "turns in <name>.rttm for `pycasp review`. Or write only FILE. Without this option the "
    "transcript is printed.",
)
@click.option(
    "--format",
    type=click.Choice(TRANSCRIPT_FORMATS, case_sensitive=False),
    help="The output format. By default it is txt, or the extension of -o FILE.",
)
@click.option(
    "--language", metavar="CODE", help="The language, such as en or de. By default it is detected."
)
@click.option(
    "--model",
    metavar="NAME|FOLDER",
    help="A Whisper model on the Hugging Face hub, or a folder that holds one. The default is "
    "openai/whisper-small, which downloads 967 MB once.",
)
@click.option(
    "--vocabulary",
    metavar="FILE",
    type=Path,
    help="A text file of names and terms, one on each line, to be spelt as they are there.",
)
@click.option("--resume", is_flag=True, expose_value=False, help="This is always done with -o DIR.")
def transcribe(
    files: tuple[str, ...],
    files_from: str | None,
    output: Path | None,
    format: str | None,
    vocabulary: Path | None,
    known: Path | None,
    link: bool,
    together: bool,
    failure_list: Path | None,
    force: bool,
    **options: Any,
) -> None:
    """Write down who said what in recordings.

    Each FILE is an audio or video file, or a folder of them. With -o DIR, running the command again
    skips what is finished, keeps your corrections, and writes them in the format that you ask for.

    \b
      pycasp transcribe interview.mp3
      pycasp transcribe interviews -o transcripts --format docx
    """
    diarize_command.check_counts(
        options["speakers"], options["min_speakers"], options["max_speakers"]
    )
    is_one_file = output is not None and names_a_result(output)
    if output is not None and is_one_file:
        format = format_for(output, output, format)
    folder, format = None if is_one_file else output, format or "txt"
    if known is None and is_given("false_accept"):
        raise click.UsageError("--false-accept is for naming speakers. Add --known STORE.")
    if link and folder is None:
        raise click.UsageError("--link keeps its voices in a folder of results. Add -o DIR.")
    if format == "docx" and output is None:
        raise click.UsageError("A Word file cannot be printed. Add -o DIR or -o FILE.docx.")
    inputs = find_inputs(files, files_from)
    if any(is_kaldi_segments(Path(file.named)) for file in inputs):
        raise click.UsageError("Whole recordings are transcribed. Give wav.scp, and not segments.")
    inputs, others = (inputs[:1], inputs[1:]) if together else (inputs, [])
    if len(inputs) > 1 and folder is None:
        raise click.UsageError(f"{len(inputs)} transcripts cannot share one output. Add -o DIR.")
    extras.require("faster_whisper", "Transcribing")
    terms = read_text(vocabulary).splitlines() if vocabulary else []
    options["vocabulary"] = [term for term in map(str.strip, terms) if term]
    where = {name: options.pop(name) for name in ("runner", "workers", "timeout")}
    batch, results = start_batch(len(inputs), **where), Results(force=force)

    run = _Run(inputs, tuple(x.path for x in others), output, format, known, options, results)
    if link:
        assert folder is not None
        run.use_turns(
            batch,
            diarize_command.link(inputs, others, folder, known, options, batch, where["workers"]),
        )
    if failure_list is None and folder is not None and len(inputs) > 1:
        failure_list = folder / FAILURE_LIST
    run.execute(
        batch, files_from, failure_list, sys.stderr.isatty() and (where["workers"] or 1) == 1
    )
    finish(batch)


transcribe.params[5:5] = [x for x in diarize_command.diarize.params if x.name in _SHARED.split()]


class Request(NamedTuple):
    """What `transcribe_file` needs of one recording."""

    source: Path
    others: tuple[Path, ...]
    turns: list[Turn] | None


def transcribe_file(request: Request, **options: Any) -> tuple[str, list[Turn]]:
    """The transcript as JSON, and its turns. `options` are those of `transcribe`."""
    from pycasp_apps import transcripts

    if platform.libc_ver()[0] == "glibc":  # Or it would keep 400 MB that the decoder has freed.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 4 << 20)
    source: Any = [request.source, *request.others] if request.others else request.source
    transcript = transcripts.transcribe(source, turns=request.turns, **options)
    return transcript.export("json").decode(), list(transcript.turns or [])


class _Run:
    """In a folder, the JSON holds a recording's words, and every other format is made from that."""

    def __init__(
        self,
        inputs: Sequence[Input],
        others: tuple[Path, ...],
        output: Path | None,
        format: str,
        known: Path | None,
        options: dict[str, Any],
        results: Results,
    ) -> None:
        from pycasp_apps.transcripts import models

        self._inputs, self._others, self._output, self._format = inputs, others, output, format
        self._folder = None if output is None or names_a_result(output) else output
        self._options = options | {"model": models.chosen(options["model"])}
        self._verifier = None if known is None else open_verifier(known, None)
        self._results, self._linked = results, dict[Input, list[Turn]]()
        rules: dict[Input, Rule | None] = {
            file: Rule([*filter(None, [self._words(file)])], [file.path, *others], None)
            for file in inputs
        }
        # Recognition is slow, so a new release of PyCASP does not make a transcript out of date.
        self._build = Build(results, rules, [known] if known else [], lambda: self._options, tell)

    def use_turns(self, batch: Batch, turns: dict[Input, list[Turn]]) -> None:
        self._linked = turns
        self._inputs = [file for file in self._inputs if file.source not in batch.failures]

    def execute(
        self, batch: Batch, files_from: str | None, failure_list: Path | None, progress: bool
    ) -> None:
        from pycasp_apps.transcripts import Transcript, models

        kept = dict.fromkeys(filter(self._has_words, self._inputs))
        left = [file for file in self._inputs if file not in kept]
        self._build.claim(
            left, self._others, Path(files_from) if files_from else None, failure_list
        )
        self._claim_the_rest(left)
        if kept:
            tell(
                f"Using the words that are there for {len(kept)} of {len(self._inputs)} recordings."
            )
        for file in kept:
            with batch.attempt(file.source):
                self._write(file, Transcript(self._words(file) or ""), is_new=False)

        requests = {}
        for file in left:
            with batch.attempt(file.source):
                requests[file] = Request(file.path, self._others, self._given_turns(file))
        if left := list(requests):
            from pycasp_apps.diarization.diarizer import prepare_map
            from pycasp_apps.transcripts.recognition import recogniser

            folder = models.ready(self._options["model"])
            if self._options["language"]:
                recogniser(folder).checked_language(self._options["language"])
            are_given = all(each.turns is not None for each in requests.values())
            networks = {} if are_given else prepare_map([file.path for file in left], {})
            keywords = {**self._options, **networks, "known": self._verifier, "progress": progress}
            sources = [file.source for file in left]
            for k, (text, turns) in batch.map(
                transcribe_file, sources, requests.values(), **keywords
            ):
                with batch.attempt(sources[k]):
                    if not (document := json.loads(text))["segments"]:
                        warn(f"Found no speech in {sources[k]}.")
                    if requests[left[k]].turns is None and (path := self._turns(left[k])):
                        rttm = format_turns({left[k].relative.stem: turns}, "rttm")
                        self._results.write(path, rttm, self._build.recipe(left[k]))
                    self._write(left[k], Transcript(document), is_new=True)
        if failure_list is not None:
            self._build.list_failures(failure_list, batch.failures)

    def _claim_the_rest(self, left: Sequence[Input]) -> None:
        """Besides the JSON. A transcript that has been corrected is left as it is."""
        paths = {self._destination(file): file.path for file in self._inputs}
        if self._folder is not None:
            paths = {
                k: x
                for k, x in paths.items()
                if k and self._format != "json" and not self._results.must_keep(k)
            }
        paths |= {
            self._turns(x): x.path
            for x in left
            if not (x in self._linked or self._corrected_turns(x))
        }
        wanted = {path: source for path, source in paths.items() if path is not None}
        check_places(((x, path) for path, x in wanted.items()), [x.path for x in self._inputs])
        self._results.claim(list(wanted), wanted)

    def _write(self, file: Input, transcript: "Transcript", *, is_new: bool) -> None:
        turns, words = None if is_new else self._latest_turns(file), self._words(file)
        if words is not None and (is_new or (turns and self._results.is_ours(words))):
            self._results.write(words, transcript.export("json", turns), self._build.recipe(file))
        destination = self._destination(file)
        if (
            destination is not None
            and self._folder is not None
            and self._results.must_keep(destination)
        ):
            tell(f"Keeping {destination}, which has been changed since it was written.")
        elif destination is None:
            emit(transcript.export(self._format, turns, recording=file.path))
        elif destination != words:
            self._results.write(
                destination, transcript.export(self._format, turns, recording=file.path), EXPORT
            )

    def _has_words(self, file: Input) -> bool:
        if (path := self._words(file)) is None or self._results.is_forced:
            return False
        return self._results.must_keep(path) or self._results.are_finished(
            [path], lambda: self._build.recipe(file), tell
        )

    def _corrected_turns(self, file: Input) -> Path | None:
        """The turns beside the result or else the recording, if someone made or changed them."""
        places = filter(None, [self._turns(file), file.path])
        found = (path for place in places for path in turns_beside(place)[:1])
        return next((path for path in found if not self._results.has_recipe(path)), None)

    def _given_turns(self, file: Input) -> list[Turn] | None:
        if path := self._corrected_turns(file):
            tell(f"Using the turns in {path}.")
            return turns_of(file.relative, path)
        return self._linked.get(file)

    def _latest_turns(self, file: Input) -> list[Turn] | None:
        own = turns_beside(self._turns(file) or file.path)
        path = self._corrected_turns(file) or next(iter(own), None)
        return None if path is None else turns_of(file.relative, path)

    def _words(self, file: Input) -> Path | None:
        return self._folder and file.mirrored(self._folder, "json")

    def _turns(self, file: Input) -> Path | None:
        return self._folder and file.mirrored(self._folder, "rttm")

    def _destination(self, file: Input) -> Path | None:
        return (
            file.mirrored(self._folder, ending_of(self._format)) if self._folder else self._output
        )


@click.command(cls=Command, runs_kernels=False)
@click.argument("folder", type=Path)
@click.argument("words", nargs=-1, required=True)
@click.option("--speaker", metavar="NAME", help="Find only what this person said.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with times in seconds.")
def search(folder: Path, words: tuple[str, ...], speaker: str | None, as_json: bool) -> None:
    """Find passages in a folder of transcripts.

    A passage must have all the WORDS. Case and accents are ignored. Words in one pair of quotes
    must come together, and a word that ends in * may go on.

    \b
      pycasp search transcripts budget
      pycasp search transcripts "next year" 'repair*' --speaker Ann
    """
    from pycasp_apps import transcripts

    terms = (f'"{each}"' if " " in each and '"' not in each else each for each in words)
    found = transcripts.search(folder, " ".join(terms), speaker=speaker)
    if as_json:
        emit(format_json([each._asdict() | {"file": str(each.file)} for each in found]))
    else:
        for file, start, _, name, text in found:
            emit(printable(f"{file} [{clock(start)}] {name or ''}{': ' * bool(name)}{text}") + "\n")
    if not found:
        tell("Nothing was found.")
