"""The interface of pyannote.audio 4's `SpeakerDiarization`, over `diarize`."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pyannote.core import Annotation, Segment

from pycasp import PyCASPWarning, Turn
from pycasp.io import Diarization, is_path_or_file
from pycasp_apps.diarization import Models, diarize, load_models
from pycasp_apps.diarization.statistics import one_at_a_time

# pyannote's names for our steps, by which programs such as WhisperX scale their progress bars.
_STEPS = {
    "reading": "segmentation",
    "embedding the voices": "embeddings",
    "placing the changes": "discrete_diarization",
}
_TOTAL = 1000


@dataclass
class DiarizeOutput:
    """The result of `Pipeline`."""

    speaker_diarization: Annotation
    exclusive_speaker_diarization: Annotation
    """The same without overlap: where two people talk, the one who began later has the time."""
    speaker_embeddings: NDArray[np.float32] | None = None
    """A row for each label, in the order of `speaker_diarization.labels()`."""

    def serialize(self) -> dict[str, Any]:
        """Both sets of turns, as lists of dictionaries that suit JSON."""
        return {
            "diarization": _rows(self.speaker_diarization),
            "exclusive_diarization": _rows(self.exclusive_speaker_diarization),
        }


class Pipeline:
    """Call it on a recording, as you would pyannote.audio's speaker diarization pipeline."""

    def __init__(self, models: Models | None = None) -> None:
        self._models = models or load_models(required=True)

    @classmethod
    def from_pretrained(
        cls, checkpoint: object = "pyannote/speaker-diarization", *_: object, **__: object
    ) -> "Pipeline":
        """PyCASP's own models stand in for any of pyannote's, so no token is needed or used."""
        if "diarization" not in str(checkpoint).lower() and not Path(str(checkpoint)).exists():
            raise ValueError(
                f"{checkpoint} is not a speaker diarization pipeline, which is all that PyCASP "
                "stands in for. For speech detection, use pycasp_apps.speech.detect."
            )
        return cls()

    def to(self, device: object) -> "Pipeline":
        """Return the pipeline as it is. PyCASP's configuration chooses where it runs."""
        return self

    def __call__(self, file: Any, preload: bool = False, **options: Any) -> Any:
        """The `DiarizeOutput` of one recording, or for a list, an iterator of (file, output)."""
        if isinstance(file, list):
            return self._each(list(map(_validated, file)), options)
        return self.apply(file, **options)

    def apply(
        self,
        file: Any,
        num_speakers: int | None = None,
        min_speakers: int | None = None,
        max_speakers: int | None = None,
        hook: Callable[..., object] | None = None,
        **unknown: object,
    ) -> DiarizeOutput:
        """Diarize a path, a file object, `{"audio": ...}` or `{"waveform", "sample_rate"}`."""
        if unknown:
            message = f"Ignoring the arguments that PyCASP does not have: {', '.join(unknown)}."
            warnings.warn(message, PyCASPWarning, stacklevel=3)
        file = _validated(file)

        def progress(step: str, done: float) -> None:
            assert hook is not None
            hook(
                _STEPS.get(step, step), None, file=file, total=_TOTAL, completed=int(done * _TOTAL)
            )

        bounds = {"min_speakers": min_speakers, "max_speakers": max_speakers}
        options: dict[str, Any] = {"speakers": num_speakers} if num_speakers else bounds
        turns = diarize(
            **_source(file), **options, models=self._models, progress=bool(hook) and progress
        )
        return _output(turns, file["uri"])

    def _each(self, files: list[dict[str, Any]], options: Mapping[str, Any]) -> Iterator[Any]:
        return ((file, self.apply(file, **options)) for file in files)


def _validated(file: Any) -> dict[str, Any]:
    """The file as a dictionary with a `uri`."""
    if is_path_or_file(file):
        file = {"audio": file}
    if not isinstance(file, Mapping) or not ("waveform" in file or "audio" in file):
        raise ValueError(
            'Give a path, a file object, {"audio": path} or {"waveform": samples, "sample_rate": '
            f"hertz}}, not {type(file).__name__}."
        )
    if "waveform" in file:
        if file.get("sample_rate") is None:
            raise ValueError('A "waveform" needs its "sample_rate". Add it to the dictionary.')
        return {"uri": "waveform", **file}
    is_path = isinstance(file["audio"], str | os.PathLike)
    return {"uri": Path(file["audio"]).stem if is_path else "stream", **file}


def _source(file: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `diarize` that name the sound. pyannote counts channels from 0."""
    channel = file.get("channel")
    channels = channel + 1 if isinstance(channel, int) else "mix" if channel else "auto"
    if "waveform" not in file:
        return {"source": file["audio"], "channels": channels}
    samples = file["waveform"]
    if hasattr(samples, "detach"):  # A tensor, which may lie on a GPU.
        samples = samples.detach().cpu().numpy()
    return {"source": samples, "rate": file["sample_rate"], "channels": channels}


def _output(turns: Diarization, uri: str) -> DiarizeOutput:
    speakers = dict.fromkeys(turn.speaker for turn in turns)
    turns = turns.renamed({speaker: f"SPEAKER_{k:02}" for k, speaker in enumerate(speakers)})
    everything = _annotation(turns, uri)
    size = max(map(len, turns.embeddings.values()), default=0)
    embeddings = np.zeros((len(speakers), size), np.float32)
    for row, label in zip(embeddings, everything.labels(), strict=True):
        row[:] = turns.embeddings.get(str(label), 0)  # One who never speaks alone has none.
    return DiarizeOutput(everything, _annotation(one_at_a_time(turns), uri), embeddings)


def _annotation(turns: Iterable[Turn], uri: str) -> Annotation:
    records = ((Segment(start, end), k, name) for k, (start, end, name) in enumerate(turns))
    return Annotation.from_records(records, uri=uri)


def _rows(annotation: Annotation) -> list[dict[str, Any]]:
    tracks: Iterable[Any] = annotation.itertracks(yield_label=True)
    return [Turn(round(x.start, 3), round(x.end, 3), name)._asdict() for x, _, name in tracks]
