"""One run of `pycasp diarize`: what each recording reads and writes, and the loop over them."""

import contextlib
import functools
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pycasp import Turn, experimental, fingerprint, format_rttm
from pycasp.io import (
    TURN_ENDINGS,
    content_digest,
    format_turns,
    json_array,
    json_rows,
    speaker_ids,
    stamps,
)
from pycasp_apps.cli.batch import Input, finish, mirrored, names_a_result, picture, start_batch
from pycasp_apps.cli.common import (
    emit,
    open_verifier,
    tell,
    warn,
)
from pycasp_apps.cli.companions import SpeechFile, TranscriptFinder
from pycasp_apps.cli.results import Results, check_places, is_earlier_list, write_failures
from pycasp_apps.common.files import recording_ids
from pycasp_apps.common.turns import turns_beside
from pycasp_apps.diarization import diarize
from pycasp_apps.diarization.diarizer import keeping_samples, prepare_map
from pycasp_apps.speech.frames import RATE
from pycasp_apps.transcripts import Transcript
from pycasp_apps.transcripts.transcript import file_format

if TYPE_CHECKING:
    from pycasp_apps.verification.verifier import Verifier


class Request(NamedTuple):
    source: Path | str
    transcript: Path | None
    speech: list[tuple[float, float]] | None
    others: tuple[Path, ...]
    """The recording's other microphones."""


def diarize_file(
    request: Request,
    *,
    verifier: "Verifier | None",
    false_accept: float,
    format: str | None,
    **options: Any,
) -> tuple[list[Turn], str | None]:
    """The turns, and the text of any transcript with their speakers. Nothing is written.

    `options` are those of `diarize`.
    """
    path, transcript, speech, others = request
    source: Any = [path, *others] if others else path
    words = None if transcript is None else Transcript(transcript)  # Its faults are told first.
    with keeping_samples() if verifier else contextlib.nullcontext(b"") as kept:
        turns = diarize(source, speech=speech, **options)
    if verifier is not None:
        sound, rate = (np.frombuffer(kept, np.float32), RATE) if kept else (source, None)
        turns = verifier.name_turns(sound, turns, rate, false_accept)
    return turns, None if words is None else words.label(turns, format=format)


class Run:
    """Takes the command's options, of which `options` are those of `diarize`.

    What the recordings share is read, and may fail, at once.
    """

    def __init__(
        self,
        inputs: Sequence[Input],
        *,
        others: tuple[Path, ...],
        output: Path | None,
        format: str | None,
        plot: Path | None,
        speech: Path | None,
        transcript: Path | None,
        known: Path | None,
        false_accept: float,
        options: dict[str, Any],
        force: bool,
    ) -> None:
        self._ids = dict(zip(inputs, recording_ids([file.path for file in inputs]), strict=True))
        self._output, self._format, self._plot, self._known = output, format, plot, known
        self._speech = None if speech is None else SpeechFile(speech, len(inputs))
        self._options, self._results = options, Results(force=force)
        self._transcripts = transcript and TranscriptFinder(transcript, inputs, self._results)
        self._false_accept = false_accept
        self._others, self._read = others, [*others, *filter(None, [speech, known])]
        # For standard output, where JSON is one array and CSV one table.
        self._gathered: dict[Input, list[Turn]] = {}

        self._endings: dict[Input, str] = {}
        self._requests = {file: self._request(file) for file in inputs}
        # Taken first, so that a result is never put down to a file's later content.
        read = [known, *others, *(file.source for file in inputs)]
        read += [each.transcript for each in self._requests.values() if isinstance(each, Request)]
        sources = list(filter(None, read)) if output else []
        self._stamps = dict(zip(sources, stamps(sources), strict=True))
        self._verifier = None if known is None else open_verifier(known, None)

    def unfinished(self) -> list[Input]:
        """Those whose results are missing, or were made from something else."""
        files = [
            file
            for file, request in self._requests.items()
            if not isinstance(request, Request)
            or not self._results.are_finished(
                self._paths(file), functools.partial(self._recipe, file)
            )
        ]
        if n_skipped := len(self._ids) - len(files):
            tell(f"Skipping {n_skipped} of {len(self._ids)} files, which are finished.")
        return files

    def claim(
        self, files: Sequence[Input], files_from: Path | None, failure_list: Path | None
    ) -> None:
        """Refuse results that would lose anything, and make their folders."""
        read = [*self._read, *(file.path for file in self._ids)]
        if self._transcripts:
            read += [path for file in self._ids for path in self._transcripts.matches(file)]
        if files_from and not is_earlier_list(self._results, files_from, failure_list):
            read.append(files_from)
        written = [(str(file.path), path) for file in self._ids for path in self._paths(file)]
        check_places(written + ([("the failures", failure_list)] if failure_list else []), read)
        wanted = {path: file.source for file in files for path in self._paths(file)}
        self._results.claim([*wanted, *filter(None, [failure_list])], wanted)
        for file in files if self._transcripts else ():
            self._point_to_corrections(file)

    def _point_to_corrections(self, file: Input) -> None:
        """Diarizing again would not use turns that someone has made or corrected."""
        request, places = self._requests[file], [] if file.uri else [file.path]
        if not isinstance(request, Request):
            return
        if self._output and not names_a_result(self._output):
            places.append(mirrored(file, self._output, "rttm"))
        for path in (path for place in places for path in turns_beside(place)):
            if path != request.transcript and not self._results.is_ours(path):
                options = "--transcript", request.transcript, "--recording", file.source
                command = shlex.join(map(str, ["pycasp", "convert", path, "OUTPUT", *options]))
                warn(f"The turns in {path} are not used. To label with them, run: {command}")
                return

    def execute(self, files: Sequence[Input], failure_list: Path | None, **where: Any) -> None:
        """Diarize these recordings, and write their results."""
        batch, requests = start_batch(len(files), **where), {}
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
            verifier=self._verifier,
            false_accept=self._false_accept,
            format=self._format,
            progress=sys.stderr.isatty() and (where["workers"] or 1) == 1,
            **self._options,
            **(self._models if files else {}),
        ):
            with batch.attempt(files[k].source):
                self._write(files[k], turns, text)
        if self._format in ("json", "csv") and not (self._output or self._transcripts):
            emit(self._formatted(self._gathered))
        if failure_list is not None:
            write_failures(self._results, failure_list, list(self._ids), batch.failures)
        finish(batch)

    def _request(self, file: Input) -> Request | Exception:
        """A recording that lacks a companion fails in its turn."""
        try:
            transcript = self._transcripts.best(file) if self._transcripts else None
            speech = self._speech.regions(self._ids[file], file.path) if self._speech else None
            if transcript and self._output and not self._format:
                self._endings[file] = file_format(transcript)
        except (ValueError, OSError) as error:
            return error
        return Request(file.source, transcript, speech, self._others)

    @functools.cached_property
    def _models(self) -> dict[str, Any]:
        """The keyword that gives them, if the method needs any. Nodes then need not get them."""
        return prepare_map([file.source for file in self._ids], self._options)

    @functools.cached_property
    def _method(self) -> str | None:
        """A digest of what all the recordings' results depend on, PyCASP's own code included."""
        known = self._known and content_digest(self._known, self._stamps[self._known])
        if self._known and not known:
            return None
        naming = self._verifier and (known, self._verifier.method.model, self._false_accept)
        formats = self._format, experimental.settings().encoding
        return fingerprint(diarize_file, self._options, self._models, formats, naming)

    def _recipe(self, file: Input) -> str | None:
        """A digest of all that a recording's results depend on, unless something is unknown."""
        request = self._requests[file]
        if not isinstance(request, Request) or not self._output:
            return None
        read = filter(None, [request.source, request.transcript, *request.others])
        parts = [self._method, *(content_digest(path, self._stamps[path]) for path in read)]
        shown = str(file.source) if self._format in ("json", "eaf") else file.path.name
        return fingerprint(parts, request.speech, self._ids[file], shown) if all(parts) else None

    def _write(self, file: Input, turns: list[Turn], text: str | None) -> None:
        if not turns:
            warn(f"Found no speech in {file.source}.")
        destination, recipe = self._destination(file), self._recipe(file)
        if destination is not None:
            text = self._formatted({file: turns}) if text is None else text
            self._results.write(destination, text, recipe)
        elif text is None and self._format in ("json", "csv"):
            self._gathered[file] = turns
        else:
            emit(self._formatted({file: turns}) if text is None else text)
        if png_path := self._picture(file):
            from pycasp_apps.diarization.plot import save_timeline

            with self._results.writing(png_path, recipe) as png:
                save_timeline(turns, png, title=file.path.name)

    def _formatted(self, results: dict[Input, list[Turn]]) -> str:
        if self._format == "json":
            parts = (json_rows(self._ids[file], own, file.source) for file, own in results.items())
            return json_array([row for rows in parts for row in rows])
        recordings = {self._ids[file]: turns for file, turns in results.items()}
        if self._format not in (None, "rttm"):
            media, path = {self._ids[f]: f.source for f in results}, None
            if len(results) == 1:
                path = self._destination(*results)
            return format_turns(recordings, self._format, media, path and path.parent)
        ((recording, turns),) = recordings.items()
        # With everyone enrolled, so that a name becomes the same word in every recording.
        enrolled = self._verifier.voiceprints if self._verifier else ()
        ids = speaker_ids([*enrolled, *(turn.speaker for turn in turns)])
        return format_rttm({recording: [t._replace(speaker=ids[t.speaker]) for t in turns]})

    def _paths(self, file: Input) -> list[Path]:
        """Those that the recording's results will have."""
        if not isinstance(self._requests[file], Request):
            return []
        return list(filter(None, [self._destination(file), self._picture(file)]))

    def _destination(self, file: Input) -> Path | None:
        if self._output and names_a_result(self._output):
            return self._output
        ending = self._format or self._endings.get(file, "rttm")
        ending = TURN_ENDINGS.get(ending, ending).removeprefix(".")
        return self._output and mirrored(file, self._output, ending)

    def _picture(self, file: Input) -> Path | None:
        return picture(file, self._plot)
