"""The neural method's own steps, and then the whole of it on the pretrained networks."""

import itertools
import json

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose, assert_array_equal

import pycasp
from onnx_support import segmenter
from pycasp import Turn
from pycasp_apps.diarization import Errors, Models, der, diarize, load_models
from pycasp_apps.speech.detector import voice_activity
from pycasp_apps.speech.frames import log_spectra, mask_of, stretches
from pycasp_apps.speech.methods import Options, Person, overlapping_turns
from pycasp_apps.speech.neural import Analysis, analyse
from pycasp_apps.speech.segmentation import Chunk, Segmentation, place_windows
from speech_support import RATE, labelled, speakers_of, voices
from support import encode, invoke
from verification_support import store_with_john

with_models = pytest.mark.usefixtures("networks")


@pytest.mark.parametrize("block", [137, 1000, 9000])
def test_windows_overlap_and_skip_silence_however_the_stream_is_cut(block):
    frames = np.arange(6000)
    wanted = (frames < 2400) | (frames >= 4800)
    samples = frames.repeat(160).astype(np.float32)
    parts = (slice(n, n + block) for n in range(0, len(frames), block))
    blocks = (Chunk(samples[p.start * 160 : p.stop * 160], wanted[p]) for p in parts)
    found = [(offset, each[0], len(each) // 160) for offset, each in place_windows(blocks)]
    assert found == [(n, n, min(6000 - n, 1000)) for n in (0, 700, 1400, 4800, 5500)]


def test_one_pass_in_stretches_gives_the_features_of_the_whole(conversation, tmp_path):
    samples = np.pad(conversation[0], (40 * RATE, 77))
    models = Models(pycasp.Network(segmenter(tmp_path / "a.onnx")), None)
    audio = analyse(samples, RATE, Options(models=models))
    spectra = log_spectra(samples, RATE).astype(np.float16)
    assert_array_equal(audio.spectra, spectra)
    whole = Analysis.of_frames(spectra, audio.banks, voice_activity(spectra), audio.segmentation)
    assert_array_equal([audio.speech, audio.clear], [whole.speech, whole.clear])
    assert 3800 < audio.segmentation.offsets[0] < 4100
    assert_array_equal(audio.segmentation.counts()[:3800].mean(axis=0), [1, 0, 0])


def test_local_speakers_are_renamed_window_by_window():
    """Speaker 0 has the first 8.5 s and speaker 1 the last 9 s, under other local names in each."""
    seconds = (np.arange(589) * 270 + 495) / RATE + np.c_[[0, 7]]
    classes = np.where(seconds < 8, [[1], [3]], np.where(seconds < 8.5, [[4], [5]], [[2], [1]]))
    whole = Segmentation(np.eye(7, dtype=np.float32)[classes], np.array([0, 700]), 0, 1700)
    segmentation, frames = whole.section(slice(100, 1600)), np.arange(100, 1600)
    is_sure = (abs(frames - 800) > 3) & (abs(frames - 850) > 3)
    truth = np.column_stack([frames < 850, frames >= 800])
    assert_allclose(segmentation.counts()[is_sure], np.eye(3)[truth.sum(axis=1)][is_sure])
    labels = np.where(truth.all(axis=1), -1, truth.argmax(axis=1))
    assert_allclose(segmentation.activities(labels, 2)[is_sure], truth[is_sure], atol=0.05)
    solo = np.flatnonzero(segmentation.counts()[:, 1] > 0.5)
    assert frames[solo[1:][segmentation.changes(solo)[1:].argmax()]] == pytest.approx(850, abs=3)
    # Live diarization takes the sections of a section, which count from its start.
    assert_allclose(segmentation.section(slice(600, 900)).counts(), whole.counts()[700:1000])


@pytest.mark.parametrize("n_samples", [0, 1, 10, 11, 17, 18, 100])
@pytest.mark.parametrize("block", [1, 7, 1000])
def test_windows_cover_a_stream_however_it_is_cut(n_samples, block):
    samples = np.arange(n_samples, dtype=np.float32)
    found = stretches((samples[n : n + block] for n in range(0, n_samples, block)), 10, 7)
    expected = [
        samples[n : n + 10].tolist() for n in range(0, n_samples, 7) if not n or n + 3 < n_samples
    ]
    assert [window.tolist() for window in found] == expected


def test_turns_may_overlap_and_each_speaker_s_short_pauses_are_bridged():
    frames = np.array([[0, 100], [150, 200], [251, 400], [500, 509]]), np.array([[90, 160]])
    masks = [Person(mask_of(each, 600)) for each in frames]
    assert overlapping_turns(masks, Options()) == [
        Turn(0.01, 2.01, "speaker_1"),
        Turn(0.91, 1.61, "speaker_2"),
        Turn(2.52, 4.01, "speaker_1"),
    ]
    assert len(overlapping_turns(masks, Options(speech=[(0, 6)]))) == 5


def test_confidences_follow_their_turns_and_leave_out_pauses():
    talk = np.float32([[0.9] * 50 + [0] * 30 + [0.7] * 50, [0] * 60 + [0.4] * 70])
    turns = overlapping_turns(map(Person, talk), Options())
    assert turns.confidences == [0.8, 0.4]
    turns.reverse()
    turns.append(Turn(5, 6, "speaker_1"))
    assert_array_equal(
        turns.renamed({"speaker_1": "A", "speaker_2": "B"}).confidences, [0.4, 0.8, np.nan]
    )
    rows = json.loads(pycasp.io.format_turns({"a": turns}, "json"))
    assert [row.get("confidence") for row in rows] == [0.4, 0.8, None]


@pytest.fixture(scope="module")
def interrupted(conversation):
    """Two voices, the second of which begins 2 s before the first ends."""
    first, second = (voices(conversation, name)[: 14 * RATE] for name in ("john", "cori"))
    return np.pad(first, (0, 12 * RATE)) + np.pad(second, (12 * RATE, 0))


def seconds_of_overlap(turns):
    pairs = itertools.combinations(turns, 2)
    return sum(max(min(a.end, b.end) - max(a.start, b.start), 0) for a, b in pairs)


@pytest.mark.models
@with_models
def test_overlap_reaches_every_output(interrupted, tmp_path, tmp_path_factory):
    soundfile.write(tmp_path / "a.wav", interrupted, RATE)
    turns = diarize(tmp_path / "a.wav")
    assert (len(speakers_of(turns)), seconds_of_overlap(turns)) == (2, pytest.approx(2, abs=0.7))
    assert invoke("diarize", tmp_path / "a.wav").stdout == pycasp.format_rttm({"a": turns})

    options = "--known", store_with_john(tmp_path_factory), "--plot", tmp_path / "a.png"
    rows = json.loads(invoke("diarize", tmp_path / "a.wav", "--format", "json", *options).stdout)
    names = {"speaker_1": "John", "speaker_2": "unknown_1"}
    found = [(row["start"], row["end"], row["speaker"]) for row in rows]
    assert found == [(start, end, names[speaker]) for start, end, speaker in turns]
    assert [row["confidence"] for row in rows] == turns.confidences
    assert (tmp_path / "a.png").stat().st_size > 1000


@pytest.mark.models
@with_models
@pytest.mark.parametrize(
    ("name", "options", "most"),
    [
        ("angry", {}, 0.04),
        ("whisper", {}, 0.04),
        ("questions", {}, 0.04),
        ("stated_count", {"speakers": 3}, 0.04),
        ("echo_in_mix", {}, 0.08),
    ],
)
def test_moods_guests_and_echoes_do_not_change_the_count(data, name, options, most):
    ((file, reference, _),) = labelled([data.parent / f"cases/voices/{name}.opus"])
    turns = diarize(file, **options)
    assert len(speakers_of(turns)) == len(speakers_of(reference))
    assert der(reference, turns).rate < most


@pytest.mark.models
@with_models
def test_a_clean_turn_is_sure_and_a_needless_speaker_is_not(conversation):
    samples = conversation[0][: 60 * RATE]
    turns = diarize(samples, rate=RATE)
    assert min(turns.confidences) > 0.9
    split = diarize(samples, rate=RATE, speakers=len(speakers_of(turns)) + 2)
    assert min(split.confidences) < 0.6
    assert diarize(samples, rate=RATE, method="hmm").confidences == []


@pytest.mark.models
@with_models
def test_the_segmentation_network_alone_beats_hmm(data):
    files = sorted(data.glob("speech/real/*.opus"))
    alone = Models(load_models().segmentation, None)
    rates = []
    for options in ({"models": alone}, {"method": "hmm"}):
        errors = (
            der(turns, diarize(f, **options), regions=uem) for f, turns, uem in labelled(files)
        )
        rates.append(sum(errors, Errors()).rate)
    assert rates[0] < 0.15 < rates[1]


@pytest.mark.models
@with_models
@pytest.mark.parametrize("name", ["ami_es2004a", "call_c", "gap_meeting"])
def test_the_count_survives_trimming_and_encoding(data, tmp_path, name):
    ((file, reference, _),) = labelled([data / f"speech/real/{name}.opus"])
    samples = pycasp.load_audio(file)
    copies = [samples[int(seconds * RATE) :] for seconds in (0.1, 0.25, 0.4)]
    copies.append(pycasp.load_audio(encode(tmp_path / "a.mp3", samples, RATE, "mp3")))
    counts = [len(speakers_of(diarize(copy, rate=RATE))) for copy in copies]
    assert_array_equal(counts, len(speakers_of(reference)))


@pytest.mark.models
@with_models
def test_what_only_the_segmentation_network_takes_for_speech_is_not(data):
    kinds = ("chainsaw", "crying_baby", "rooster")
    clips = [
        pycasp.load_audio(f)
        for kind in kinds
        for f in sorted(data.glob(f"events/{kind}/*.opus"))[:4]
    ]
    assert len(clips) == 12
    assert diarize(np.concatenate(clips), rate=RATE) == []
