"""Impostors are kept out, and true speakers let in, on a channel that the background lacks."""

import functools
import io

import numpy as np
import pytest
import soundfile
from scipy import signal

import pycasp
from pycasp import PyCASPWarning
from pycasp_apps.common.numerics import unit
from pycasp_apps.speech.embeddings import Utterance
from pycasp_apps.verification import Speakers, evaluation
from pycasp_apps.verification.background import levelled, simulate_channel, synthesise
from pycasp_apps.verification.gallery import Gallery
from pycasp_apps.verification.migrations import banks_from
from pycasp_apps.verification.pieces import CEPSTRAL, NETWORK, pieces_of
from pycasp_apps.verification.verifier import Verifier
from verification_support import JOHN, turn

RATE = 16000
load = functools.cache(pycasp.load_audio)


def telephone(samples):
    band = signal.butter(6, [300, 3400], "bandpass", fs=RATE // 2, output="sos")
    return signal.resample_poly(signal.sosfilt(band, signal.resample_poly(samples, 1, 2)), 2, 1)


def noise(samples):
    rumble = signal.lfilter([1], [1, -0.8], np.random.default_rng(0).standard_normal(len(samples)))
    return samples + rumble * samples.std() / rumble.std() / 4


def room(samples):
    response = np.random.default_rng(1).standard_normal(RATE // 2) * np.logspace(0, -3, RATE // 2)
    response[0] = np.linalg.norm(response)
    return signal.fftconvolve(samples, response / response[0])[: len(samples)]


def mp3(samples):
    file = io.BytesIO()
    soundfile.write(
        file, samples, RATE, format="MP3", bitrate_mode="CONSTANT", compression_level=0.9
    )
    file.seek(0)
    return pycasp.load_audio(file)


def opus(samples):
    file = io.BytesIO()
    soundfile.write(file, samples, RATE, "OPUS", format="OGG", compression_level=0.985)
    return pycasp.load_audio(file)


def overdriven(samples):
    return np.tanh(2 * samples / samples.std())


def outline(spectra):
    """Without the fine detail, which is random in noise and in echoes."""
    return signal.convolve2d(levelled(spectra), np.full((8, 8), 1 / 64), "valid")


@pytest.mark.parametrize("front_end", [NETWORK, CEPSTRAL], ids=["banks", "cepstra"])
def test_synthesised_samples_have_the_spectra_that_they_were_made_from(front_end):
    spectra = levelled(front_end.of_samples(turn(JOHN)))
    again = front_end.of_samples(synthesise(spectra, front_end))
    assert np.median(abs(again - spectra)) * 10 / np.log(10) < 1  # dB


@pytest.mark.parametrize("degrade", [telephone, noise, room])
def test_a_channel_is_recovered_from_its_spectra_alone(degrade):
    speech = turn(JOHN)[: 8 * RATE + 240]
    real, clean = (NETWORK.of_samples(np.float32(x)) for x in (degrade(speech), speech))
    (imitation,) = simulate_channel(speech[None], real, NETWORK)
    errors = [abs(outline(x) - outline(real)).mean() for x in (imitation, clean)]
    assert errors[0] < errors[1] / 2


def test_filter_banks_can_be_estimated_from_an_old_stores_cepstra():
    true, estimate = NETWORK.of_samples(turn(JOHN)), banks_from(CEPSTRAL.of_samples(turn(JOHN)))
    a, b = (unit((x - x.mean(axis=0)).ravel()) for x in (true[: len(estimate)], estimate))
    assert a @ b > 0.95


@pytest.fixture(scope="module")
def folder(data):
    return data / "speech/verification/librispeech"


@pytest.fixture(scope="module")
def stores():
    return {}


@pytest.fixture(params=["thesis", pytest.param("neural", marks=pytest.mark.models)])
def empty(request, stores, folder, tmp_path_factory):
    """An empty store from 50 clean voices, and its path. The tests share the object's cohort."""
    if (method := request.param) == "neural":
        request.getfixturevalue("networks")
    if method not in stores:
        path = tmp_path_factory.mktemp("readers") / "store"
        background = evaluation.read_background(folder / "background.txt")[::2]
        stores[method] = Speakers.create(path, *background, method=method), path, path.read_bytes()
    speakers, path, content = stores[method]
    path.write_bytes(content)
    return speakers, path


# For the thesis's method: the fewest of the 30 true trials that must be accepted, which is about
# two thirds of what was measured, and the highest equal error rate, which no threshold can hide.
THESIS_LIMITS = {
    np.asarray: (20, 0.04),
    telephone: (8, 0.16),
    noise: (1, 0.04),
    room: (4, 0.05),
    mp3: (1, 0.16),
    opus: (18, 0.04),
    overdriven: (7, 0.07),
}


@pytest.mark.parametrize("degrade", THESIS_LIMITS)
def test_impostors_are_kept_out_and_true_speakers_let_in_with_one_or_three_enrolled(
    empty, folder, degrade
):
    enrolments = evaluation.read_enrolments(folder / "enroll.txt")
    trials = [t for t in evaluation.read_trials(folder / "trials.txt", enrolments) if t.is_target]
    (speakers, store), names = empty, list(enrolments)[:3]
    for name in names:
        clips = (degrade(load(path)) for path in enrolments[name])
        speakers.enroll(name, *clips, rate=RATE, force=True)
    three = Gallery(store).verifier()
    trials = [t for k, t in enumerate(trials) if t.speaker in names or k % 2]
    # An impostor's best chance is with a single piece, whose score is not averaged.
    clips = (load(t.path)[: None if t.speaker in names else 3 * RATE] for t in trials)
    speech = three.method.embed([pieces_of(Utterance.of(degrade(x), RATE)) for x in clips])
    is_target = np.array([trial.speaker == name for name in names for trial in trials])

    alone = [Verifier(three.method, {n: three.voiceprints[n]}, three.calibration) for n in names]
    for verifiers in (alone, [three] * 3):
        pairs = zip(verifiers, names, strict=True)
        decisions = [verifier.best(x, [name])[1] for verifier, name in pairs for x in speech]
        accepted = np.array([decision.accepted for decision in decisions])
        assert accepted[~is_target].mean() <= 0.02
        if speakers.method == "neural":
            assert (~accepted[is_target]).mean() <= (0.05 if degrade is np.asarray else 0.2)
        else:
            fewest, highest = THESIS_LIMITS[degrade]
            tradeoff = evaluation.Tradeoff.of([decision.score for decision in decisions], is_target)
            assert accepted[is_target].sum() >= fewest
            assert tradeoff.equal_error_rate <= highest


@pytest.mark.parametrize("degrade", [telephone, noise, room])
def test_gmms_keep_strangers_out_when_the_background_is_worse_than_the_audio(
    folder, degrade, tmp_path
):
    background = [
        degrade(load(path)) for path in evaluation.read_background(folder / "background.txt")[:12]
    ]
    speakers = Speakers.create(tmp_path / "store", *background, rate=RATE, method="thesis")
    (name, clips), *others = evaluation.read_enrolments(folder / "enroll.txt").items()
    speakers.enroll(name, *clips, force=True)
    verifier = Gallery(tmp_path / "store").verifier()
    scores = [verifier.score(load(paths[0])[: 5 * RATE], RATE)[name] for _, paths in others]
    assert not any(score.value > verifier.threshold(score, 0.01) for score in scores)
    trials = evaluation.read_trials(folder / "trials.txt", [name, *dict(others)])
    own = [verifier.score(t.path)[name].value for t in trials if t.is_target and t.speaker == name]
    assert np.median(own) > max(score.value for score in scores)


def test_a_wrong_readers_clip_is_refused(empty, folder):
    speakers, store = empty
    speakers.enroll("A", folder / "19/19-227-0000.opus", folder / "19/19-227-0001.opus")
    before = store.read_bytes()
    with pytest.raises(ValueError, match=r"26-495-0001\.opus does not sound like A"):
        speakers.enroll("A", folder / "26/26-495-0001.opus")
    assert store.read_bytes() == before


def test_a_rejection_that_only_the_channel_causes_says_what_would_help(empty, folder):
    speakers, store = empty
    speakers.enroll("A", noise(load(folder / "19/19-227-0000.opus")), rate=RATE)
    verifier = Gallery(store).verifier()
    clip = noise(load(folder / "19/19-227-0068.opus"))
    (score,) = verifier.score(clip, RATE).values()
    assert score.margin > 0
    offset = score.value - verifier.threshold(score, 0.01) + score.margin / 2
    verifier.calibration = verifier.calibration._replace(offset=offset)
    with pytest.warns(PyCASPWarning, match="may be A, but it is rejected.*verify calibrate"):
        assert not verifier.decide(clip, "A", RATE)
