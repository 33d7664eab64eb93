import functools
import itertools

import numpy as np
import pytest
from scipy.signal import butter, fftconvolve, resample_poly, sosfilt

import pycasp
from pycasp import GMM, PyCASPWarning, Turn
from pycasp.specializers.gmm import agglomerative
from pycasp_apps.diarization import Errors, der, diarize
from pycasp_apps.speech import hmm
from speech_support import RATE, dialogue, labelled, opening, speakers_of, voices

decoded = functools.cache(pycasp.load_audio)  # Decoding Opus takes longer than diarizing it.
by_each_method = pytest.mark.parametrize(
    "method", ["hmm", "thesis", pytest.param("neural", marks=pytest.mark.models)], indirect=True
)


@pytest.mark.large
@by_each_method
def test_the_demo_s_three_voices_are_found_on_every_back_end(backend, conversation, method):
    samples, reference = opening(conversation, 4)
    turns = diarize(samples, rate=RATE, method=method)
    assert speakers_of(turns) == ["speaker_1", "speaker_2", "speaker_3"]
    assert der(reference, turns).rate < 0.01
    assert all(a.end <= b.start for a, b in itertools.pairwise(turns))
    assert min(turn.end - turn.start for turn in turns) > 4  # The shortest lasts 5.2 s.


@pytest.mark.parametrize(
    ("pattern", "method", "most_der", "fewest_right"),
    [
        ("diarization/assembled_*", "hmm", 0.025, 7),
        ("diarization/ami_*", "hmm", 0.37, 0),
        ("diarization/assembled_*", "thesis", 0.12, 0),
        pytest.param("diarization/assembled_*", "neural", 0.02, 7, marks=pytest.mark.models),
        pytest.param("diarization/ami_*", "neural", 0.25, 0, marks=pytest.mark.models),
        pytest.param("real/*", "neural", 0.09, 5, marks=pytest.mark.models),
    ],
    indirect=["method"],
)
def test_real_recordings_meet_the_targets(data, pattern, method, most_der, fewest_right):
    files = sorted(data.glob(f"speech/{pattern}.opus"))
    assert len(files) == (5 if pattern == "real/*" else 8)
    total, n_right = Errors(), 0
    for file, reference, regions in labelled(files):
        turns = diarize(decoded(file), rate=RATE, method=method)
        total += der(reference, turns, regions=regions)
        n_right += len(speakers_of(turns)) == len(speakers_of(reference))
    assert total.rate <= most_der
    assert n_right >= fewest_right


@pytest.mark.parametrize("fault", ["noise", "reverberation", "telephone"])
def test_spoilt_sound_gives_the_same_speakers(conversation, fault, method):
    samples, reference = opening(conversation, 6)
    noise = np.random.default_rng(0).standard_normal(len(samples))
    spoilt = {
        "noise": samples + noise * samples.std() * 10 ** (-15 / 20),
        "reverberation": samples
        + fftconvolve(samples, noise[:8000] * np.logspace(-1.5, -4.5, 8000))[: len(samples)],
        "telephone": sosfilt(butter(6, [300, 3400], "bandpass", fs=RATE, output="sos"), samples),
    }[fault]
    turns = diarize(spoilt, rate=RATE, method=method)
    assert len(speakers_of(turns)) == 3
    assert der(reference, turns).rate < 0.02


def test_short_turns_without_pauses_are_placed_closely(conversation, method):
    samples, reference = dialogue(conversation, ["john", "cori"], turn_seconds=1.3, pause=0)
    errors = der(reference, diarize(samples, rate=RATE, method=method), collar=0.1)
    assert errors.confusion / errors.speech < 0.05


@pytest.mark.parametrize("noise", [0, 0.1])
def test_a_replay_brings_no_new_speakers(conversation, noise):
    samples, once = opening(conversation, 6)
    samples = np.tile(samples[:-77], 4)  # So that no two copies have the same frames.
    samples += np.random.default_rng(0).normal(0, noise * samples.std(), len(samples))
    length = len(samples) / 4 / RATE
    reference = [Turn(a + k * length, b + k * length, who) for k in range(4) for a, b, who in once]
    turns = diarize(samples, rate=RATE, method="hmm")
    assert len(speakers_of(turns)) == 3
    assert der(reference, turns).rate < 0.01


@pytest.mark.parametrize("fault", ["hiss", "hum", "clipping"])
def test_a_fault_from_half_way_makes_no_new_speakers(data, method, fault):
    ((file, reference, _),) = labelled([data / f"../cases/diarization/{fault}_from_half_way.opus"])
    turns = diarize(file, method=method)
    assert len(speakers_of(turns)) == 3
    assert der(reference, turns).rate < 0.05


def test_a_guest_who_speaks_for_four_seconds_is_found(data, method):
    turns = diarize(data / "../cases/diarization/guest.opus", method=method)
    (guest,) = {turn.speaker for turn in turns if turn.start < 70 < turn.end}
    assert len(speakers_of(turns)) == 3
    assert sum(b - a for a, b, who in turns if who == guest) == pytest.approx(4, abs=0.7)


def test_a_hundred_voices_come_out_as_about_a_hundred(data, method):
    """Each reads for 12 s on average, in two turns, and a few for only a second or two."""
    folder = data / "speech/verification/librispeech"
    clips = [
        pycasp.load_audio(folder / name) for name in (folder / "background.txt").read_text().split()
    ]
    halves = [(half, str(n)) for n, clip in enumerate(clips) for half in np.array_split(clip, 2)]
    halves = [halves[n] for n in np.random.default_rng(0).permutation(len(halves))]
    ends = np.cumsum([len(half) for half, _ in halves]) / RATE
    reference = [Turn(t - len(x) / RATE, t, who) for t, (x, who) in zip(ends, halves, strict=True)]
    turns = diarize(np.concatenate([half for half, _ in halves]), rate=RATE, method=method)
    errors = der(reference, turns)
    assert len(speakers_of(turns)) == pytest.approx(100, abs=10)
    assert errors.confusion / errors.speech < {"neural": 0.05, "hmm": 0.2}[method]


def test_back_ends_agree_to_one_percent_on_real_speech(data, monkeypatch):
    samples = pycasp.load_audio(data / "speech/diarization/assembled_4spk.opus")
    compiled = diarize(samples, rate=RATE, method="hmm")
    monkeypatch.setenv("PYCASP_BACKEND", "numpy")
    assert der(compiled, diarize(samples, rate=RATE, method="hmm"), collar=0).rate <= 0.01


@pytest.mark.parametrize("rate", [8000, 44100])
def test_another_rate_gives_the_same_turns(conversation, rate, method):
    samples, reference = opening(conversation, 3)
    turns = diarize(resample_poly(samples, rate, RATE), rate=rate, method=method)
    assert der(reference, turns).rate < 0.02


def test_loudness_and_sample_type_make_no_difference(conversation, method):
    samples, reference = opening(conversation, 3)
    for form in (samples / 30, (samples * 30000).astype(np.int16), samples + 0.2):
        assert der(reference, diarize(form, rate=RATE, method=method)).rate < 0.01


def test_a_long_passage_that_is_40_db_quieter_is_kept(data, method):
    ((file, reference, _),) = labelled([data / "speech/real/gap_meeting.opus"])
    quiet = pycasp.load_audio(file)[: 60 * RATE]
    loud = pycasp.load_audio(data / "speech/real/call_b.opus")
    joined = np.concatenate([quiet, loud * (100 * quiet.std() / loud.std())])
    alone, together = (
        der(reference, diarize(x, rate=RATE, method=method), regions=[(0, 60)]).missed
        for x in (quiet, joined)
    )
    assert together < alone + 2


def test_long_silences_leave_the_times_true(conversation):
    samples, reference = opening(conversation, 3)
    silence = np.zeros(600 * RATE, np.float32)
    shifted = [Turn(start + 600, end + 600, speaker) for start, end, speaker in reference]
    turns = diarize(np.concatenate([silence, samples, silence]), rate=RATE, method="hmm")
    assert der(shifted, turns).rate < 0.01


@pytest.mark.parametrize("names", [["john"], ["ljspeech", "cori"]])
def test_one_voice_gives_one_speaker_and_two_give_two(conversation, names, method):
    turns = diarize(voices(conversation, *names), rate=RATE, method=method)
    assert len(speakers_of(turns)) == len(names)


@by_each_method
@pytest.mark.parametrize("speakers", [1, 2, 3, 20])
def test_a_stated_count_is_obeyed(conversation, speakers, method):
    turns = diarize(opening(conversation, 3)[0], rate=RATE, speakers=speakers, method=method)
    assert len(speakers_of(turns)) == speakers


@by_each_method
@pytest.mark.parametrize(("least", "most", "expected"), [(None, 2, 2), (2, 8, 3), (5, None, 5)])
def test_bounds_hold_and_leave_the_count_free_between_them(
    conversation, method, least, most, expected
):
    samples, _ = opening(conversation, 3)
    turns = diarize(samples, rate=RATE, min_speakers=least, max_speakers=most, method=method)
    assert len(speakers_of(turns)) == expected


@pytest.mark.parametrize(("seconds", "speakers"), [(2.5, 2), (4, 4), (12, 12)])
def test_a_count_is_obeyed_even_where_there_is_one_voice(conversation, seconds, speakers, method):
    clip = voices(conversation, "john")[: int(seconds * RATE)]
    assert len(speakers_of(diarize(clip, rate=RATE, speakers=speakers, method=method))) == speakers


def test_given_speech_is_covered_exactly_and_nothing_else_is(conversation, method):
    samples, reference = conversation
    regions = [(0.0, 5.0), (5.2, 40.0), (30.0, 45.5), (100.0, 999.0)]
    turns = diarize(samples, rate=RATE, speech=regions, method=method)
    covered = [turn._replace(speaker="") for turn in turns]
    wanted = [Turn(0, 5, ""), Turn(5.2, 45.5, ""), Turn(100, len(samples) / RATE, "")]
    errors = der(wanted, covered, collar=0)
    assert errors.missed + errors.false_alarm < 0.06  # A frame at each edge.
    assert der(reference, turns).confusion < 0.5


@by_each_method
def test_given_speech_that_is_silent_or_empty_does_no_harm(method):
    silence = np.zeros(30 * RATE)
    assert diarize(silence, rate=RATE, speech=[(1, 20)], method=method) == [
        Turn(1, 20, "speaker_1")
    ]
    assert diarize(silence, rate=RATE, speech=[], method=method) == []


@pytest.mark.parametrize("name", ["hmm", "thesis"])
def test_features_with_fewer_values_than_a_model_has_gaussians_give_no_warning(name, tmp_path):
    codes = np.random.default_rng(0).integers(3, size=4000) + np.repeat([0, 3], 2000)
    np.save(path := tmp_path / "codes.npy", np.eye(19)[codes])
    turns = diarize(path, speech=[(0, 40)], speakers=2, method=name)
    assert [turn.end for turn in turns] == pytest.approx([20, 40], abs=1)


def test_too_little_speech_for_the_stated_count_is_a_warning(conversation, method):
    with pytest.warns(PyCASPWarning, match="too little to tell 9 speakers"):
        turns = diarize(conversation[0][: 3 * RATE], rate=RATE, speakers=9, method=method)
    assert 1 <= len(speakers_of(turns)) < 9


@pytest.mark.parametrize(("method", "module"), [("hmm", hmm), ("thesis", agglomerative)])
@pytest.mark.parametrize(("components", "dim"), [(2, 19), (8, 39)])
def test_the_model_s_sizes_can_be_chosen(
    conversation, monkeypatch, method, module, components, dim
):
    shapes = []
    monkeypatch.setattr(module, "GMM", lambda *a, **k: shapes.append(a) or GMM(*a, **k))
    options = {"components": components, "dim": dim, "clusters": 2, "speakers": 2, "method": method}
    assert len(speakers_of(diarize(opening(conversation, 2)[0], rate=RATE, **options))) == 2
    assert shapes.count((components, dim)) == 2


@pytest.mark.parametrize(("seconds", "n_speakers"), [(0, 0), (0.01, 0), (0.5, 1), (5, 1)])
def test_a_short_clip_has_at_most_one_speaker(conversation, seconds, n_speakers, method):
    clip = voices(conversation, "john")[: int(seconds * RATE)]
    assert len(speakers_of(diarize(clip, rate=RATE, method=method))) == n_speakers


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"source": np.zeros((RATE, 2, 1))}, "mono samples"),
        ({"source": np.full(RATE, np.nan), "rate": 8000}, "Sample 0 is NaN"),
        ({"source": None}, "must be a file"),
        ({"source": "a.wav"}, "rate goes with samples"),
        ({"rate": None}, "need their rate"),
        ({"speakers": 0}, "speakers must be"),
        ({"dim": 1.5}, "dim must be"),
        ({"dim": 40}, "at most 39"),
        ({"method": "ivector"}, "'hmm' or 'thesis'"),
        ({"method": "neural", "dim": 12}, "dim is for the hmm and thesis methods"),
        ({"models": "a.onnx"}, "models must be what load_models"),
        ({"speakers": 2, "max_speakers": 3}, "exact number"),
        ({"min_speakers": 3, "max_speakers": 2}, "more than max_speakers"),
        ({"speech": "talk.rttm"}, "read_rttm"),
        ({"speech": [(2, 1)]}, "start <= end"),
        ({"speech": [(0, np.nan)]}, "start <= end"),
        ({"speakers": 4, "clusters": 2}, "cannot give 4 speakers"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        diarize(**{"source": np.zeros(RATE), "rate": RATE, **arguments})
