"""Cepstral coefficients, by Kaldi's recipe with a Hamming window and no lifter."""

from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from pycasp import backends, config
from pycasp.backends.base import Backend
from pycasp.backends.device import DeviceArray
from pycasp.composition import arrays, memory
from pycasp.composition.pipeline import producer
from pycasp.specializers.features.recipe import Recipe
from pycasp.specializers.features.sound import Given, Sound
from pycasp.specializers.features.spec import CepstraSpec
from pycasp.specializers.features.trajectories import Trajectories

Features = NDArray[np.float32] | DeviceArray


@producer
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
    recipe = Recipe.check(
        "mel", sound.rate, n_coefficients, window_seconds, hop_seconds, include_c0
    )
    return _extract(sound, recipe, Trajectories.check(recipe, deltas, warp_seconds), backend)


@producer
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
    sound, timing = Sound(samples, rate, progress), (window_seconds, hop_seconds)
    recipe = Recipe.check("linear", sound.rate, n_coefficients, *timing, include_c0)
    return _extract(sound, recipe, Trajectories.check(recipe, deltas, warp_seconds), backend)


def _extract(sound: Sound, recipe: Recipe, after: Trajectories, name: str | None) -> Features:
    name = None if name is None else config.backend_name(name)
    backend = backends.select_near(sound.device, "Features", name)
    spec, tables = CepstraSpec(recipe.n_fft, sound.dtype.itemsize), recipe.tables(sound.dtype)
    on_device = memory.map_of(backend.device).get(
        tables, backend, lambda: [backend.upload(table) for table in tables.arrays]
    )
    parts = []
    for piece, n_frames in sound.pieces(backend, recipe.window, recipe.hop, spec.work):
        parts.append(backend.empty((n_frames, recipe.n_coefficients), np.float32))
        backend.launch(spec, "cepstra", piece, recipe.hop, *on_device, parts[-1])

    cepstra = _joined(backend, parts, recipe.n_coefficients)
    if isinstance(cepstra, DeviceArray):
        finite = arrays.is_finite(backend, cepstra)
    else:
        finite = bool(np.isfinite(cepstra).all())
    # Finite cepstra vouch for the samples that their frames cover, which saves a pass over them.
    sound.check_from(backend, len(cepstra) * recipe.hop * (finite and recipe.hop <= recipe.window))
    if not finite:
        raise ValueError("The samples are so large that their power overflows. Scale them down.")
    return after.apply(backend, cepstra)


def _joined(backend: Backend, parts: list[Any], n_columns: int) -> Features:
    """On the device, if the back end has one."""
    if not parts:
        return np.empty((0, n_columns), np.float32)
    if backend.device is None:
        parts = [backend.download(part) for part in parts]
    if len(parts) == 1:
        return cast("Features", parts[0])
    if backend.device is None:
        return np.concatenate(parts)
    whole, first = backend.device.empty((sum(map(len, parts)), n_columns), np.float32), 0
    for part in parts:
        whole[first : (first := first + len(part))].write(part)
    return whole
