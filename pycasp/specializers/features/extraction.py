"""The front end's public functions. Each takes the same analysis one stage further."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from pycasp import backends, config
from pycasp.backends.base import Backend
from pycasp.backends.device import DeviceArray
from pycasp.composition import arrays, memory
from pycasp.composition.pipeline import analyser
from pycasp.specializers.features.recipe import Recipe, Shape, SpectraSpec
from pycasp.specializers.features.sound import Given, Sound
from pycasp.specializers.features.trajectories import Trajectories

Features = NDArray[np.float32] | DeviceArray

_TRIAL_WORK = 1 << 28


@analyser
def spectrogram(
    samples: Given,
    rate: int | None = None,
    *,
    window_seconds: float = 0.025,
    hop_seconds: float = 0.01,
    window: str = "hann",
    backend: str | None = None,
    progress: bool = False,
) -> Features:
    """(frames, n_fft / 2 + 1) float32 power spectra, of samples or of a file as for `mfcc`.

    A frame is multiplied by the `window`, "hann", "hamming" or "povey", and padded with zeros to
    n_fft, the next power of two. Column k is the squared magnitude at k * rate / n_fft Hz.
    """
    sound = Sound(samples, rate, progress)
    recipe = Recipe.check(sound.rate, window_seconds, hop_seconds, window)
    return _extract(sound, recipe, Trajectories(0, 0), backend)


@analyser
def fbank(
    samples: Given,
    rate: int | None = None,
    *,
    n_filters: int = 80,
    window_seconds: float = 0.025,
    hop_seconds: float = 0.01,
    window: str = "povey",
    deltas: int = 0,
    warp_seconds: float | None = None,
    backend: str | None = None,
    progress: bool = False,
) -> Features:
    """(frames, filters) float32 natural logarithms of the power in mel filters, as Kaldi's.

    `window` is "povey", "hamming" or "hann". The other arguments are those of `mfcc`.
    """
    sound = Sound(samples, rate, progress)
    recipe = Recipe.check(sound.rate, window_seconds, hop_seconds, window).with_filters(n_filters)
    return _extract(sound, recipe, Trajectories.check(recipe, deltas, warp_seconds), backend)


@analyser
def mfcc(
    samples: Given,
    rate: int | None = None,
    *,
    n_coefficients: int = 19,
    window_seconds: float = 0.03,
    hop_seconds: float = 0.01,
    include_c0: bool = False,
    deltas: int = 0,
    warp_seconds: float | None = None,
    backend: str | None = None,
    progress: bool = False,
) -> Features:
    """(frames, coefficients) float32 mel cepstra of mono `samples` at `rate` Hz.

    `samples` may be a file's path, whose sound is decoded a piece at a time, at 16 kHz by default.
    The columns are c1 onwards, which do not depend on loudness, or c0 onwards if `include_c0`.
    Frame i starts at sample i * round(hop_seconds * rate), and only whole frames are made.
    `warp_seconds` makes each column normal within a sliding window of that length. Then `deltas`
    orders of differences are added, each as `n_coefficients` more columns. `progress` shows
    how much of a file has been read.
    """
    sound = Sound(samples, rate, progress)
    recipe = Recipe.check(sound.rate, window_seconds, hop_seconds, "hamming")
    recipe = recipe.with_cepstra("mel", n_coefficients, include_c0)
    return _extract(sound, recipe, Trajectories.check(recipe, deltas, warp_seconds), backend)


@analyser
def lfcc(
    samples: Given,
    rate: int | None = None,
    *,
    n_coefficients: int = 19,
    window_seconds: float = 0.03,
    hop_seconds: float = 0.01,
    include_c0: bool = False,
    deltas: int = 0,
    warp_seconds: float | None = None,
    backend: str | None = None,
    progress: bool = False,
) -> Features:
    """`mfcc`, with filters of equal width in hertz."""
    sound = Sound(samples, rate, progress)
    recipe = Recipe.check(sound.rate, window_seconds, hop_seconds, "hamming")
    recipe = recipe.with_cepstra("linear", n_coefficients, include_c0)
    return _extract(sound, recipe, Trajectories.check(recipe, deltas, warp_seconds), backend)


def _extract(sound: Sound, recipe: Recipe, after: Trajectories, name: str | None) -> Features:
    name = None if name is None else config.backend_name(name)
    backend = backends.select_near(sound.device, "Features", name)
    shape, tables = Shape(recipe.n_fft, sound.dtype.itemsize), recipe.tables(sound.dtype)
    spec = backend.best(shape, lambda each: trial(backend, recipe, each))
    uploaded = memory.cached(backend, tables, None, lambda: [*map(backend.upload, tables.arrays)])
    parts = []
    for piece, n_frames in sound.pieces(backend, recipe.window, recipe.hop, spec.work):
        parts.append(backend.empty((n_frames, recipe.n_columns), np.float32))
        backend.launch(spec, "spectra", piece, recipe.hop, *uploaded, parts[-1])

    no_frames = np.empty((0, recipe.n_columns), np.float32)
    features = arrays.concatenate(backend, parts) if parts else no_frames
    finite = arrays.is_finite(backend, features)
    # Finite features vouch for the samples that their frames cover, which saves a pass over them.
    is_vouched_for = finite and recipe.hop <= recipe.window
    sound.check_from(backend, len(features) * recipe.hop * is_vouched_for)
    if not finite:
        raise ValueError("The samples are so large that their power overflows. Scale them down.")
    return after.apply(backend, features)


def trial(backend: Backend, recipe: Recipe, spec: SpectraSpec) -> Callable[[], object]:
    """The analysis of some noise, for tuning."""
    dtype, n_frames = np.dtype(f"f{spec.itemsize}"), _TRIAL_WORK // spec.work + 1
    hop = min(recipe.hop, recipe.window)
    noise = np.random.default_rng(0).standard_normal(n_frames * hop + recipe.window, dtype)
    samples, *tables = map(backend.upload, (noise, *recipe.tables(dtype).arrays))
    out = backend.empty((n_frames, recipe.n_columns), np.float32)

    def run() -> object:
        backend.launch(spec, "spectra", samples, hop, *tables, out)
        return backend.download(out)

    return run
