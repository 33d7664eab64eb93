import tracemalloc

import kaldi_native_fbank as kaldi
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.fft import dct
from scipy.stats import norm, rankdata

import pycasp
from pycasp import fbank, lfcc, mfcc, spectrogram
from pycasp.specializers.features import extraction
from support import TARGETS, at_the_edge, built_for, encode

NOISE = np.random.default_rng(0).normal(size=70_000).astype(np.float32)


def kaldi_mfcc(samples, rate, n_cepstra, n_filters, window_ms, hop_ms):
    options = kaldi.MfccOptions()
    frames = options.frame_opts
    frames.samp_freq, frames.frame_length_ms, frames.frame_shift_ms = rate, window_ms, hop_ms
    frames.dither, frames.window_type = 0, "hamming"
    options.mel_opts.num_bins, options.num_ceps = n_filters, n_cepstra
    options.use_energy, options.cepstral_lifter = False, 0
    extractor = kaldi.OnlineMfcc(options)
    extractor.accept_waveform(rate, (32768 * samples).tolist())
    extractor.input_finished()
    cepstra = np.array([extractor.get_frame(i) for i in range(extractor.num_frames_ready)])
    cepstra[:, 0] -= np.log(32768**2) * np.sqrt(n_filters)  # Back to a full scale of 1.
    return cepstra


@pytest.mark.parametrize(
    ("rate", "n", "n_filters", "window_ms", "hop_ms"),
    [(16000, 19, 24, 30, 10), (8000, 12, 24, 25, 10), (48000, 39, 40, 20, 5)],
)
def test_cepstra_agree_with_kaldi(backend, conversation, rate, n, n_filters, window_ms, hop_ms):
    samples = np.concatenate([np.zeros(2000, np.float32), conversation[0][:80_000]])
    expected = kaldi_mfcc(samples, rate, n + 1, n_filters, window_ms, hop_ms)
    timing = {"window_seconds": window_ms / 1000, "hop_seconds": hop_ms / 1000}
    with_c0 = mfcc(samples, rate, n_coefficients=n + 1, include_c0=True, **timing)
    # Kaldi works in float32, on log energies of up to 30.
    assert_allclose(with_c0, expected, atol=2e-3)
    assert_allclose(mfcc(samples, rate, n_coefficients=n, **timing), expected[:, 1:], atol=2e-3)


@pytest.mark.parametrize(("window", "n_filters"), [("povey", 80), ("hamming", 40), ("hann", 3)])
def test_filter_banks_agree_with_kaldi(backend, conversation, window, n_filters):
    samples = np.concatenate([np.zeros(2000, np.float32), conversation[0][:40_000]])
    options = kaldi.FbankOptions()
    options.frame_opts.dither, options.mel_opts.num_bins = 0, n_filters
    options.frame_opts.window_type = window.replace("hann", "hanning")
    extractor = kaldi.OnlineFbank(options)
    extractor.accept_waveform(16000, (32768 * samples).tolist())
    expected = [extractor.get_frame(i) for i in range(extractor.num_frames_ready)]
    found = fbank(samples, 16000, n_filters=n_filters, window=window)
    # Both work in float32, so a filter 90 dB under its frame's loudest has few digits.
    assert_allclose(found + np.log(32768**2), expected, atol=1e-2)


@pytest.mark.parametrize(("window", "hop"), [(16, 999), (17, 777), (400, 160), (1024, 2000)])
def test_a_spectrogram_is_the_squared_transform_of_each_windowed_frame(backend, window, hop):
    samples = at_the_edge(NOISE[: window + 33 * hop] + 1)
    frames = np.lib.stride_tricks.sliding_window_view(samples, window)[::hop]
    expected = (
        abs(np.fft.rfft(frames * np.hanning(window), 2 ** int(np.ceil(np.log2(window))))) ** 2
    )
    found = spectrogram(samples, 16000, window_seconds=window / 16000, hop_seconds=hop / 16000)
    assert_allclose(
        np.sqrt(found), np.sqrt(expected), atol=1e-6 * window
    )  # Of a peak of window / 2.


def test_cepstra_are_the_dct_of_the_filter_banks(backend):
    banks = fbank(NOISE[:9000], 16000, n_filters=24, window="hamming", window_seconds=0.03)
    assert_allclose(dct(banks, norm="ortho")[:, 1:20], mfcc(NOISE[:9000], 16000), atol=1e-4)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (fbank, {"n_filters": 0}, "n_filters must be"),
        (fbank, {"n_filters": 200}, "too short to fill 200 mel filters.*lower n_filters"),
        (fbank, {"window": "square"}, "window must be one of 'hann'"),
        (spectrogram, {"window_seconds": 0.0005}, "window_seconds must be from 0.001"),
    ],
)
def test_bad_input_to_the_spectra_is_refused(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(**{"samples": np.zeros(999), "rate": 16000, **arguments})


@pytest.mark.parametrize(("n_samples", "n_frames"), [(0, 0), (479, 0), (480, 1), (16000, 98)])
def test_only_whole_frames_are_made_and_constant_sound_is_finite(backend, n_samples, n_frames):
    cepstra = mfcc(np.ones(n_samples), 16000)
    assert (cepstra.shape, cepstra.dtype) == ((n_frames, 19), np.float32)
    assert np.isfinite(cepstra).all()


@pytest.mark.parametrize("dtype", [np.int16, np.int64])
def test_the_scale_of_the_samples_makes_no_difference(dtype):
    samples = np.random.default_rng(0).integers(-9000, 9000, 4000, dtype=dtype)
    assert_allclose(*(mfcc(s, 16000) for s in (samples, samples / 32768)), atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"samples": np.zeros((999, 2))}, "mono"),
        ({"samples": ["a.wav"]}, "real numbers"),
        ({"rate": None}, "need their rate"),
        ({"deltas": 4}, "deltas"),
        ({"warp_seconds": 300}, "warp_seconds.*3 is usual"),
        ({"rate": 16}, "rate"),
        ({"window_seconds": 30}, "window_seconds"),
        ({"hop_seconds": 0}, "hop_seconds"),
        ({"n_coefficients": 0}, "n_coefficients"),
        ({"n_coefficients": 300}, "too short to fill 301 mel filters"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        mfcc(**{"samples": np.zeros(999), "rate": 16000, **arguments})


@pytest.mark.parametrize(
    ("function", "samples", "message"),
    [
        (spectrogram, np.append(np.nan, np.zeros(999)), "Sample 0 is NaN"),
        (mfcc, [0, 0, np.nan], "Sample 2 is NaN"),
        (mfcc, np.arange(999) * 1e200, "overflows"),
        (mfcc, np.append(np.zeros(700), [np.inf] * 99), "Sample 700 is NaN or infinite"),
        (mfcc, np.append(np.zeros(990), np.nan), "Sample 990 is NaN"),
    ],
)
def test_a_bad_sample_is_refused(backend, function, samples, message):
    with pytest.raises(ValueError, match=message):
        function(samples, 16000)


def plain_lfcc(samples, window, hop):
    """c1 to c19 at 16 kHz, from the definition."""
    frames = np.lib.stride_tricks.sliding_window_view(samples.astype(np.float64), window)[::hop]
    frames = frames - frames.mean(axis=1, keepdims=True)
    frames = frames - 0.97 * np.hstack([frames[:, :1], frames[:, :-1]])
    n_fft, edges = 2 ** int(np.ceil(np.log2(window))), np.linspace(20, 8000, 26)
    hertz = np.fft.rfftfreq(n_fft, 1 / 16000)
    filters = np.array([np.interp(hertz, edges[f : f + 3], [0, 1, 0]) for f in range(24)])
    power = abs(np.fft.rfft(frames * np.hamming(window), n_fft)) ** 2
    return dct(np.log(power @ filters.T), norm="ortho")[:, 1:20]


@pytest.mark.parametrize(
    ("window", "hop", "dtype"),
    [
        (33, 900, np.float64),
        (256, 777, np.float32),
        (480, 999, np.float32),
        (2000, 3001, np.float64),
        (20_000, 9000, np.float32),
    ],
)
def test_linear_cepstra_follow_their_definition(backend, window, hop, dtype):
    samples = at_the_edge(NOISE[: window + (len(NOISE) - window) // hop * hop].astype(dtype))
    found = lfcc(samples, 16000, window_seconds=window / 16000, hop_seconds=hop / 16000)
    assert_allclose(
        found, plain_lfcc(samples, window, hop), atol=1e-6 if dtype is np.float64 else 1e-4
    )


@pytest.mark.widths
@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_the_templates_serve_every_vector_width(target, use):
    expected = mfcc(NOISE, 16000, deltas=1, warp_seconds=1, backend="numpy")
    use(built_for(target))
    assert_allclose(lfcc(NOISE, 16000), plain_lfcc(NOISE, 480, 160), atol=1e-4)
    found = mfcc(NOISE, 16000, deltas=1, warp_seconds=1)
    assert np.isclose(found, expected, atol=1e-5).mean() > 0.99  # Rounding may swap two ranks.


@pytest.mark.parametrize("n_frames", [0, 1, 2, 50, 101, 2100])
def test_warping_gives_the_normal_quantile_of_each_rank(backend, n_frames):
    samples = np.append(NOISE, np.zeros(999, np.float32))[-(479 + 16 * n_frames) :]  # Zeros tie.
    x = mfcc(samples, 16000, hop_seconds=0.001).astype(np.float64)  # Or SciPy ranks in float32.
    W, ranks = min(101, n_frames), np.empty((n_frames, 19))
    for i in range(n_frames):
        first = np.clip(i - W // 2, 0, n_frames - W)
        ranks[i] = rankdata(x[first : first + W], axis=0)[i - first]
    expected = norm.ppf((ranks - 0.5) / W)
    assert_allclose(mfcc(samples, 16000, hop_seconds=0.001, warp_seconds=0.1), expected, atol=1e-6)


@pytest.mark.parametrize("warp_seconds", [None, 0.5])
def test_deltas_are_slopes_over_five_frames_with_the_ends_repeated(backend, warp_seconds):
    x = mfcc(NOISE[:9000], 16000, warp_seconds=warp_seconds)
    orders = [np.pad(x, [(4, 4), (0, 0)], "edge")]
    for _ in range(2):
        y = orders[-1]
        orders.append((y[3:-1] - y[1:-3] + 2 * (y[4:] - y[:-4])) / 10)
    found = mfcc(NOISE[:9000], 16000, warp_seconds=warp_seconds, deltas=2)
    assert_allclose(found, np.hstack([x, orders[1][2:-2], orders[2]]), atol=1e-5)
    assert mfcc([], 16000, deltas=2).shape == (0, 57)


@pytest.fixture(scope="module")
def wav(conversation, tmp_path_factory):
    """Twenty seconds of the demo, in a format that is quick to decode."""
    path = tmp_path_factory.mktemp("features") / "conversation.wav"
    return encode(path, conversation[0][:320_000], 16000, "pcm_s16le")


@pytest.mark.parametrize(("rate", "hop_seconds"), [(None, 0.25), (8000, 0.02), (8000, 9.5)])
def test_a_file_gives_the_features_of_its_samples(backend, monkeypatch, wav, rate, hop_seconds):
    monkeypatch.setattr(extraction, "_DECODED_AT_ONCE", 9999)
    options = {"hop_seconds": hop_seconds, "deltas": 1}
    expected = mfcc(pycasp.load_audio(wav, rate or 16000), rate or 16000, **options)
    tolerance = 1e-4 if backend.name == "numpy" else 0  # BLAS's bits follow the blocks' lengths.
    assert_allclose(mfcc(wav, rate, **options), expected, rtol=0, atol=tolerance)


def test_a_files_samples_are_never_all_in_memory(wav, tmp_path):
    samples = np.tile(NOISE / 9, 200)
    path = encode(tmp_path / "long.wav", samples, 16000, "pcm_s16le")
    mfcc(wav)  # Builds the library.
    tracemalloc.start()
    try:
        n_frames, peak = len(mfcc(path)), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert n_frames == len(samples) // 160 - 2
    assert peak < samples.nbytes / 2
    with pytest.raises(OSError, match="absent"):
        mfcc(tmp_path / "absent.wav")


def test_the_thread_count_and_the_pieces_change_no_bit(monkeypatch):
    expected = mfcc(NOISE, 16000, hop_seconds=0.001, warp_seconds=0.2, deltas=1)
    pycasp.configure({"threads": 5})
    monkeypatch.setattr(pycasp.backends.select("Features"), "work_per_launch", 1 << 24)
    assert_array_equal(mfcc(NOISE, 16000, hop_seconds=0.001, warp_seconds=0.2, deltas=1), expected)
