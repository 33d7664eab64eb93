"""MFCCs against kaldi-native-fbank and librosa, on ten minutes of speech at 16 kHz.

Each side makes c0 to c19 from 24 mel filters, with 30 ms Hamming windows every 10 ms and transforms
of 512 samples. The run fails unless ours equal Kaldi's. librosa skips the mean and pre-emphasis.
"""

from pathlib import Path

import kaldi_native_fbank as kaldi
import librosa
import numpy as np
from common import Table, best_times, milliseconds, print_machine

import pycasp

RATE, SECONDS, COEFFICIENTS, FILTERS = 16000, 600, 20, 24
DEMO = Path(__file__).parent.parent / "demo" / "conversation.opus"


def with_kaldi(samples: list[float]) -> kaldi.OnlineMfcc:
    """It is given the list that it takes, and is not charged for handing its frames back."""
    options = kaldi.MfccOptions()
    frames = options.frame_opts
    frames.samp_freq, frames.frame_length_ms, frames.dither = RATE, 30, 0
    frames.window_type, options.mel_opts.num_bins = "hamming", FILTERS
    options.num_ceps, options.use_energy, options.cepstral_lifter = COEFFICIENTS, False, 0
    extractor = kaldi.OnlineMfcc(options)
    extractor.accept_waveform(RATE, samples)
    extractor.input_finished()
    return extractor


def with_librosa(samples: np.ndarray) -> np.ndarray:
    framing = {"n_fft": 512, "win_length": 480, "hop_length": 160, "center": False}
    filters = {"n_mels": FILTERS, "fmin": 20, "htk": True, "window": "hamming"}
    return librosa.feature.mfcc(y=samples, sr=RATE, n_mfcc=COEFFICIENTS, **framing, **filters)


def ours(samples: np.ndarray, backend: str = "openmp", **options: float) -> np.ndarray:
    return pycasp.mfcc(
        samples, RATE, n_coefficients=COEFFICIENTS, include_c0=True, backend=backend, **options
    )


def main() -> None:
    print_machine()
    samples = np.resize(pycasp.load_audio(DEMO), RATE * SECONDS) * 32768
    samples += np.random.default_rng(0).standard_normal(len(samples), np.float32)  # No silence.
    listed = samples.tolist()
    extractor = with_kaldi(listed)
    expected = np.array([extractor.get_frame(i) for i in range(extractor.num_frames_ready)])
    if (error := abs(ours(samples) - expected).max()) > 5e-3:
        raise SystemExit(f"Our cepstra differ from Kaldi's by {error}")

    sides = {
        "kaldi-native-fbank": lambda: with_kaldi(listed),
        "librosa": lambda: with_librosa(samples),
        "openmp": lambda: ours(samples),
        "openmp, warping, deltas": lambda: ours(samples, warp_seconds=3, deltas=2),
        "numpy": lambda: ours(samples, "numpy"),
    }
    times = best_times(*sides.values(), peers=True)
    table = Table(f"MFCCs, within {error:.1g} of Kaldi's", "side", "time      ", "times as fast")
    for name, seconds in zip(sides, times, strict=True):
        table.row(name, milliseconds(seconds), min(times[:2]) / seconds)


if __name__ == "__main__":
    main()
