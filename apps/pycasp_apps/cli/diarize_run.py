"""One run of `pycasp diarize`: what each recording reads and writes, and the loop over them."""

import contextlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pycasp
from pycasp import Outcome, Turn, format_rttm
from pycasp_apps.cli import failures, outputs
from pycasp_apps.cli.batch import Batch, Input, map_options
from pycasp_apps.cli.common import tell, warn
from pycasp_apps.cli.companions import SpeechFile, TranscriptFinder
from pycasp_apps.cli.ids import recording_ids, speaker_ids
from pycasp_apps.cli.job import Request, diarize_file
from pycasp_apps.transcripts.transcript import file_format


class Run:
    """Takes the command's options. What the recordings share is read, and may fail, at once."""

    def __init__(
        self,
        inputs: Sequence[Input],
        *,
        output: Path | None,
        format: str | None,
        plot: Path | None,
        speech: Path | None,
        transcript: Path | None,
        known: Path | None,
    ) -> None:
        self._ids = dict(zip(inputs, recording_ids([file.path for file in inputs]), strict=True))
        self._output, self._format, self._plot, self._known = output, format, plot, known
        self._speech = None if speech is None else SpeechFile(speech, len(inputs))
        self._transcripts = None if transcript is None else TranscriptFinder(transcript, inputs)
        self._enrolled = [] if known is None else _enrolled(known)
        self._read = [path for path in (speech, known) if path is not None]
        self._failure_list: Path | None = None
        self._rows: list[dict[str, Any]] = []  # JSON for standard output, which is one array.

    def prepare(self, files_from: Path | None, failure_list: Path | None) -> None:
        """Refuse results that would overwrite an input or each other, and make their folders."""
        read, written = [*self._read, *filter(None, [files_from])], []
        for file in self._ids:
            matches = self._transcripts.matches(file) if self._transcripts else []
            read += [file.path, *matches]
            destinations = [self._picture(file)]
            if matches or not self._transcripts:
                with contextlib.suppress(OSError):  # An unreadable transcript fails in its turn.
                    destinations.append(self._destination(file, matches[0] if matches else None))
            written += [(file.path, path) for path in destinations if path is not None]
        if failure_list is not None and not failures.is_ours(failure_list):
            written.append((Path("the failures"), failure_list))
        outputs.prepare(written, read)
        self._failure_list = failure_list

    def execute(
        self,
        options: dict[str, Any],
        *,
        runner: str | None,
        workers: int | None,
        timeout: float | None,
        resume: bool,
    ) -> None:
        """Diarize each recording with these options of `diarize`, and write its results."""
        batch = Batch()
        requests = self._requests(batch, resume)
        files = list(requests)
        outcomes = pycasp.map_outcomes(
            diarize_file,
            requests.values(),
            runner=runner,
            options=map_options(len(files), workers, timeout),
            known=self._known,
            format=self._format,
            progress=sys.stderr.isatty() and (workers or 1) == 1,
            **options,
        )
        with contextlib.closing(outcomes):
            for outcome in outcomes if self._output else _in_order(outcomes):
                file = files[outcome.index]
                if isinstance(outcome.error, pycasp.PyCASPError) and runner in (None, "inline"):
                    raise outcome.error  # The fault is the machine's, so the rest would fail too.
                if batch.accept(file.source, outcome):
                    with batch.attempt(file.source):
                        turns, text = outcome.value
                        destination = self._destination(file, outcome.item.transcript)
                        self._write(file, turns, text, destination)
        if self._format == "json" and not (self._output or self._transcripts):
            outputs.emit(outputs.json_array(self._rows), None)
        if self._failure_list is not None:
            failures.write(self._failure_list, list(self._ids), batch.failures)
        batch.finish()

    def _requests(self, batch: Batch, resume: bool) -> dict[Input, Request]:
        requests, n_skipped = {}, 0
        for file, recording in self._ids.items():
            with batch.attempt(file.source):
                transcript = self._transcripts.best(file) if self._transcripts else None
                speech = self._speech.regions(recording, file.path) if self._speech else None
                results = self._destination(file, transcript), self._picture(file)
                if resume and outputs.are_current(results, [file.path, transcript]):
                    n_skipped += 1
                else:
                    requests[file] = Request(file.source, transcript, speech)
        if n_skipped:
            tell(f"Skipping {n_skipped} of {len(self._ids)} files, which are finished.")
        return requests

    def _write(
        self, file: Input, turns: list[Turn], transcript: str | None, destination: Path | None
    ) -> None:
        if not turns:
            warn(f"Found no speech in {file.source}.")
        recording = self._ids[file]
        if transcript is not None:
            outputs.emit(transcript, destination)
        elif self._format != "json":
            # With everyone enrolled, so that a name becomes the same word in every recording.
            ids = speaker_ids([*self._enrolled, *(turn.speaker for turn in turns)])
            renamed = [turn._replace(speaker=ids[turn.speaker]) for turn in turns]
            outputs.emit(format_rttm({recording: renamed}), destination)
        elif destination is None:
            self._rows += _rows(file.source, recording, turns)
        else:
            outputs.emit(outputs.json_array(_rows(file.source, recording, turns)), destination)
        if picture := self._picture(file):
            from pycasp_apps.diarization.plot import save_timeline

            save_timeline(turns, picture, title=file.path.name)

    def _destination(self, file: Input, transcript: Path | None) -> Path | None:
        if self._output is None:
            return None
        format = self._format or (file_format(transcript) if transcript else "rttm")
        return outputs.mirrored(file, self._output, format)

    def _picture(self, file: Input) -> Path | None:
        if self._plot is None or outputs.names_a_file(self._plot):
            return self._plot
        return outputs.mirrored(file, self._plot, "png")


def _in_order(outcomes: Iterable[Outcome]) -> Iterator[Outcome]:
    early, wanted = {}, 0
    for outcome in outcomes:
        early[outcome.index] = outcome
        while wanted in early:
            yield early.pop(wanted)
            wanted += 1


def _enrolled(store: Path) -> list[str]:
    from pycasp_apps.verification import Speakers

    if names := list(Speakers(store).enrolled()):
        return names
    raise ValueError(f"Nobody is enrolled in {store}. Use `pycasp verify enroll`, or omit --known.")


def _rows(path: Path | str, recording: str, turns: Sequence[Turn]) -> list[dict[str, Any]]:
    return [
        {
            "path": str(path),
            "id": recording,
            "start": round(start, 3),
            "end": round(end, 3),
            "speaker": speaker,
        }
        for start, end, speaker in turns
    ]
