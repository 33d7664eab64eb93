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
from pycasp_apps.speech import clustering
from pycasp_apps.speech.clustering import Pieces, cluster
from pycasp_apps.speech.detector import voice_activity
from pycasp_apps.speech.frames import log_spectra, mask_of, stretches
from pycasp_apps.speech.methods import Options, overlapping_turns
from pycasp_apps.speech.neural import Analysis, analyse, cluster_sample
from pycasp_apps.speech.segmentation import Chunk, Segmentation, place_windows
from speech_support import RATE, labelled, speakers_of, voices
from support import encode, invoke
from verification_support import store_with_john

with_models = pytest.mark.usefixtures("networks")


def embedded(who, *, noise=0.8, channel=0.0, clear=200):
    """Pieces of these speakers in turn. `channel` is how much of one more direction each has."""
    rng, who = np.random.default_rng(0), np.asarray(who)
    directions = rng.normal(size=(who.max() + 2, 192))
    rows = (
        directions[who] + np.c_[channel] * directions[-1] + noise * rng.normal(size=(len(who), 192))
    )
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    ones = np.ones(len(who), int)
    return Pieces(rows.astype(np.float32), ones * 1.0, 200 * np.arange(len(who)), ones * clear)


def same_partition(a, b):
    return len(set(zip(a, b, strict=True))) == len(set(a)) == len(set(b))


@pytest.mark.parametrize(("noise", "channel"), [(0.5, 0), (1.3, 0), (0.8, 1.1)])
def test_one_threshold_serves_a_studio_a_meeting_and_a_shared_telephone(noise, channel):
    """The cosines within and between voices are 0.8 and 0, 0.37 and 0, and 0.77 and 0.42."""
    who = np.arange(90) % 3
    assert same_partition(cluster(embedded(who, noise=noise, channel=channel), 1, 99)[0], who)


def test_clustering_in_groups_finds_the_same_speakers(monkeypatch):
    monkeypatch.setattr(clustering, "_PIECES_AT_ONCE", 50)
    who = np.random.default_rng(0).permutation(400) % 40
    assert same_partition(cluster(embedded(who), 1, 99)[0], who)


@pytest.mark.parametrize(("clear", "n_speakers"), [(200, 3), (0, 2)])
def test_a_brief_sound_is_a_speaker_only_if_it_is_clearly_speech(clear, n_speakers):
    who = np.insert(np.arange(60) % 2, 9, [2, 2])
    assert cluster(embedded(who, clear=clear), 1, 99)[0].max() + 1 == n_speakers


@pytest.mark.parametrize(("clear", "n_speakers"), [(200, 3), (100, 2)])
def test_a_voice_between_two_others_is_their_mixture_unless_it_is_clear(clear, n_speakers):
    first, second, own = np.eye(192)[:3]
    centres = np.array([first, second, 0.6 * (first + second) + 0.53 * own])
    who = np.resize([0, 1, 0, 1, 2], 100)
    rows = centres[who] + np.random.default_rng(0).normal(0, 0.05, (100, 192))
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    pieces = embedded(who, clear=clear)._replace(embeddings=rows.astype(np.float32))
    assert cluster(pieces, 1, 99)[0].max() + 1 == n_speakers


def test_a_stated_count_takes_the_least_from_the_rest():
    who = np.insert(np.arange(60) % 2, 9, [2, 2])
    pieces, is_host = embedded(who, channel=1.1), who < 2
    assert same_partition(cluster(pieces, 2, 2)[0][is_host], who[is_host])
    assert sorted(np.bincount(cluster(pieces, 4, 4)[0])) == [1, 2, 29, 30]
    alike = embedded(who[is_host], noise=0.8, channel=2)
    assert (
        cluster(alike, 1, 99)[0].max(),
        same_partition(cluster(alike, 2, 2)[0], who[is_host]),
    ) == (0, True)


@pytest.mark.parametrize(
    ("before", "after", "channel"),
    [([0, 1], [0, 1], 1.3), ([0], [0], 1.0), ([0, 1], [2, 3], 1.3), ([0, 1], [0, 2], 0)],
)
def test_a_change_of_channel_is_told_from_a_change_of_people(before, after, channel):
    who = np.append(np.resize(before, 40), np.resize(after, 40))
    pieces = embedded(who, channel=np.repeat([0, channel], 40))
    assert same_partition(cluster(pieces, 1, 99)[0], who)


def sampled(who, lengths, **options):
    """Each piece's speaker, and the numbers of the pieces that were embedded, for these turns."""
    known, heard = embedded(who, **options), []

    def embed(pieces):
        heard.extend(numbers := [piece[0] // 200 for piece in pieces])
        return known.embeddings[numbers]

    frames = np.arange(200 * len(who)).reshape(-1, 200)
    turns = map(list, np.split(frames, np.cumsum(lengths)[:-1]))
    found = cluster_sample(turns, embed, np.ones(frames.size, bool), 1, 99)
    assert_array_equal(found.pieces, frames)
    assert len(set(heard)) == len(heard)
    return found.speakers, heard


def test_one_piece_of_each_turn_is_enough_for_clear_voices_and_finds_a_guest():
    lengths = np.insert(np.resize([5, 7, 3], 120), 50, 1)
    who = np.insert(np.arange(120) % 3, 50, 3).repeat(lengths)
    speakers, heard = sampled(who, lengths, noise=0.5)
    assert same_partition(speakers, who)
    assert len(heard) == len(lengths)


def test_a_short_recording_is_embedded_whole_and_a_long_turn_here_and_there():
    assert len(sampled(np.zeros(50, int), [50])[1]) == 50
    assert np.diff(sorted(sampled(np.zeros(800, int), [800], noise=0.5)[1])).max() == 8


def test_more_is_heard_of_two_voices_that_are_alike():
    lengths, turns = [8] * 70, np.append(np.arange(64) % 4, [4, 5] * 3)
    who, is_alike = turns.repeat(8), turns.repeat(8) >= 4
    speakers, heard = sampled(who, lengths, noise=0.5, channel=1.5 * is_alike)
    assert same_partition(speakers, who)
    assert (is_alike[heard].sum(), (~is_alike[heard]).sum()) == (48, 64)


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
    assert_allclose(segmentation.activities(labels, 2)[is_sure], truth[is_sure])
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
    masks = [mask_of(each, 600) for each in frames]
    assert overlapping_turns(masks, Options()) == [
        Turn(0.01, 2.01, "speaker_1"),
        Turn(0.91, 1.61, "speaker_2"),
        Turn(2.52, 4.01, "speaker_1"),
    ]
    assert len(overlapping_turns(masks, Options(speech=[(0, 6)]))) == 5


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
    assert (tmp_path / "a.png").stat().st_size > 1000


@pytest.mark.models
@with_models
def test_the_segmentation_network_alone_beats_hmm(data):
    files = sorted(data.glob("speech/diarization/ami_*.opus"))
    alone = Models(load_models().segmentation, None)
    rates = []
    for options in ({"models": alone}, {"method": "hmm"}):
        errors = (
            der(turns, diarize(f, **options), regions=uem) for f, turns, uem in labelled(files)
        )
        rates.append(sum(errors, Errors()).rate)
    assert rates[0] < rates[1] - 0.03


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
