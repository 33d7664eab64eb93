"""The cohort: excerpts of the background that stand for strangers, in any channel."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pycasp_apps.speech.frames import HOP, Frames, Samples
from pycasp_apps.verification import channel
from pycasp_apps.verification.pieces import FrontEnd, Voice, seconds_in, spread

MAX_CHANNELS = 4  # Of one speaker. Each is fitted on a share of the cohort.


class Cohort:
    """Up to `size` excerpts of `n_frames` each, from as many of the voices as possible.

    Its methods give log spectra, of shape (excerpts, frames, filters).
    """

    def __init__(
        self, voices: Sequence[Voice], front_end: FrontEnd, size: int, n_frames: int
    ) -> None:
        self._front_end, self._n_frames = front_end, n_frames
        chosen = spread(range(len(voices)), size)
        excerpts = [
            (owner, excerpt)
            for owner in chosen
            for excerpt in self._excerpts(voices[owner], size // len(chosen))
        ]
        # Each share of the cohort should have a mixture of voices.
        order = np.random.default_rng(0).permutation(len(excerpts))
        self.owners = np.array([excerpts[k][0] for k in order])
        """The voice of each excerpt."""
        self.stored = np.array([excerpts[k][1] for k in order])

    @functools.cached_property
    def synthesised(self) -> Frames:
        """What `stored` becomes on its way through samples. Compare the others with this."""
        return self.distorted(lambda samples: samples)

    def distorted(self, distortion: Callable[[Samples], Samples]) -> Frames:
        return self._front_end.of_samples(distortion(self._samples)).reshape(self.stored.shape)

    def like(self, clips: Sequence[Voice]) -> Frames:
        """In the channels of these clips, each with about its share of the excerpts."""
        ends = np.cumsum([seconds_in(clip) for clip in clips])
        chosen = ends.searchsorted((np.arange(MAX_CHANNELS) + 0.5) / MAX_CHANNELS * ends[-1])
        clip_of_excerpt = chosen[np.arange(len(self.owners)) * MAX_CHANNELS // len(self.owners)]
        step = self._n_frames * HOP
        rows = sliding_window_view(self._samples, step + self._front_end.window - HOP)[::step]
        parts = [
            channel.imitate(
                rows[clip_of_excerpt == k], self._front_end.of_voice(clips[k]), self._front_end
            )
            for k in np.unique(clip_of_excerpt)
        ]
        return np.concatenate(parts)

    @functools.cached_property
    def _samples(self) -> Samples:
        return channel.synthesise(np.concatenate(self.stored), self._front_end)

    def _excerpts(self, voice: Voice, limit: int) -> list[Frames]:
        """A voice that says too little is repeated."""
        spectra, n = self._front_end.of_voice(voice), self._n_frames
        first, count = len(spectra) % n // 2, max(len(spectra) // n, 1)
        starts = spread(range(first * (len(spectra) > n), len(spectra), n)[:count], limit)
        return [channel.levelled(np.resize(spectra[k:], (n, spectra.shape[1]))) for k in starts]
