"""The stand-in for pyannote.audio's pipeline, used as pyannote's own documentation shows."""

import io
import json

import numpy as np
import pytest
from pyannote.core import Annotation, Segment
from pyannote.metrics.diarization import DiarizationErrorRate

from pycasp import Turn
from pycasp_apps.diarization.statistics import one_at_a_time
from pycasp_apps.pyannote import Pipeline
from speech_support import RATE, opening, voices
from support import DEMO, python


@pytest.fixture
def pipeline(networks):
    name = "pyannote/speaker-diarization-community-1"
    return Pipeline.from_pretrained(name, token="unused").to("cuda")


class Tensor:
    """The part of a PyTorch tensor that matters here. It cannot be an array as it is."""

    def __init__(self, values):
        self.detach = self.cpu = lambda: self
        self.numpy = lambda: values


@pytest.mark.models
def test_pyannote_metrics_scores_the_output(pipeline, conversation):
    output, reference = pipeline(DEMO), Annotation()
    for start, end, name in conversation[1]:
        reference[Segment(start, end)] = name
    found = output.speaker_diarization
    assert (found.uri, found.labels()) == ("conversation", [f"SPEAKER_0{k}" for k in range(3)])
    whole = Segment(0, len(conversation[0]) / RATE)
    assert DiarizationErrorRate(collar=0.5)(reference, found, uem=whole) < 0.02
    assert output.speaker_embeddings.shape == (3, 192)
    assert json.loads(json.dumps(output.serialize()))["diarization"][0]["speaker"] == "SPEAKER_00"
    found.write_rttm(text := io.StringIO())
    assert text.getvalue().startswith("SPEAKER conversation 1 ")


@pytest.mark.models
def test_a_waveform_with_overlap_and_a_hook(pipeline, conversation):
    first, second = (voices(conversation, name)[: 14 * RATE] for name in ("john", "cori"))
    samples, calls = np.pad(first, (0, 12 * RATE)) + np.pad(second, (12 * RATE, 0)), []

    def hook(step_name, step_artifact, file=None, total=None, completed=None):
        calls.append((step_name, file["uri"], completed / total))

    output = pipeline({"waveform": Tensor(samples[None]), "sample_rate": RATE}, hook=hook)
    everything, exclusive = output.speaker_diarization, output.exclusive_speaker_diarization
    assert everything.get_overlap().duration() > 1
    assert exclusive.get_overlap().duration() == 0
    assert exclusive.get_timeline().support() == everything.get_timeline().support()
    finished = [step for step, uri, done in calls if (uri, done) == ("waveform", 1)]
    assert finished == ["segmentation", "embeddings", "discrete_diarization"]


@pytest.mark.models
def test_counts_channels_lists_and_silence(pipeline, conversation):
    samples = opening(conversation, 3)[0]
    file = {"waveform": np.array([0 * samples, samples]), "sample_rate": RATE}

    def count(file, **options):
        return len(pipeline(file, **options).speaker_diarization.labels())

    assert [
        count(file),
        count(file, max_speakers=2),
        count(file, num_speakers=1, min_speakers=2),
    ] == [3, 2, 1]
    ((given, silent),) = pipeline([file | {"channel": 0, "uri": "left"}])
    assert (given["uri"], len(silent.speaker_diarization), len(silent.speaker_embeddings)) == (
        "left",
        0,
        0,
    )
    with pytest.raises(ValueError, match='needs its "sample_rate"'):
        pipeline({"waveform": samples[None]})


def test_another_kind_of_pipeline_is_refused():
    with pytest.raises(ValueError, match="not a speaker diarization pipeline"):
        Pipeline.from_pretrained("pyannote/voice-activity-detection")


def test_whoever_breaks_in_has_the_overlap():
    turns = [Turn(0, 10, "a"), Turn(4, 5, "b"), Turn(9, 12, "b"), Turn(12, 13, "b")]
    assert one_at_a_time(turns) == [(0, 4, "a"), (4, 5, "b"), (5, 9, "a"), (9, 13, "b")]


def test_without_pyannote_core_the_error_says_what_to_install():
    result = python("-c", "import sys; sys.modules['pyannote'] = None; import pycasp_apps.pyannote")
    assert "needs pyannote.core" in result.stderr
    assert "[pyannote]" in result.stderr
