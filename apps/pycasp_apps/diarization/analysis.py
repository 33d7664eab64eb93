"""The neural method's one pass over a recording, and the kinds of frame that it finds."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pycasp_apps.common.threads import in_background
from pycasp_apps.diarization.options import Options, Spans
from pycasp_apps.diarization.recording import SpeechFeatures
from pycasp_apps.speech import embeddings
from pycasp_apps.speech.detector import (
    CERTAIN,
    LIKELY,
    MAX_PAUSE_FRAMES,
    POSSIBLE,
    Speech,
    speech_in,
    speech_odds,
)
from pycasp_apps.speech.frames import (
    HOP,
    N_FILTERS,
    RATE,
    WINDOW,
    FilterBanks,
    Samples,
    Source,
    frames_in,
    log_spectra,
    sample_blocks,
    stretches,
)
from pycasp_apps.speech.masks import Mask, bridged, filled, in_runs, runs, widened
from pycasp_apps.speech.network import MARGIN, Activity, voice_activity
from pycasp_apps.speech.segmentation import Chunk, Segmentation, place_windows, segment

SECTION = 18_000  # Solo frames. GMMs work on one section at a time, so their cost is linear.
MIN_AGREEMENT = 0.25  # Of a stretch that our own detector finds, for the rest of it to count too.
REACH = 1000  # Frames. What only the network finds must be this near to what both do.
CLEARLY_SOLO = 0.7  # A probability.

NEAR_SPEECH = 100  # Frames. Any farther from what may be speech are not given to the network.

_FRAMES_AT_ONCE = 4096 - 2 * MARGIN


@dataclass(frozen=True)
class Analysis:
    """Each array has a row for each frame. A slice of frames gives the analysis of those."""

    spectra: FilterBanks
    """For our own detector and the GMMs."""
    banks: FilterBanks
    """For the speaker network."""
    speech: Mask
    overlap: Mask
    solo: Mask
    """Where one voice can be heard, without the pauses that `speech` has."""
    clear: Mask
    """Where both detectors are sure of that, as they seldom are of a laugh or a cough."""
    segmentation: Segmentation

    @classmethod
    def of(cls, source: Source, rate: int | None, options: Options) -> "Analysis":
        """A file is never all in memory."""
        blocks = sample_blocks(source, rate, options.progress)
        return cls.of_frames(*_one_pass(blocks, options), options.speech)

    @classmethod
    def of_frames(
        cls,
        spectra: FilterBanks,
        banks: FilterBanks,
        activity: Activity,
        segmentation: Segmentation,
        spans: Spans | None = None,
    ) -> "Analysis":
        nobody, one, two = segmentation.counts().T
        voiced = nobody < 0.5
        clear = (activity.odds > CERTAIN) & (one > CLEARLY_SOLO)
        speech = _agreed(voiced, activity) if spans is None else frames_in(spans, len(voiced))
        overlap = speech & (two > 0.5)
        solo = speech & voiced & ~overlap
        masks = speech, overlap, solo, clear
        return cls(spectra, banks, *masks, segmentation)

    def for_gmms(self) -> SpeechFeatures:
        """The cepstra of the solo frames."""
        return SpeechFeatures.of_spectra(self.spectra, Speech(self.speech, self.solo))

    def sections(self) -> list[slice]:
        """Slices that cover the recording, with equal shares of its solo frames."""
        rows = np.flatnonzero(self.solo)
        starts = [int(part[0]) for part in np.array_split(rows, len(rows) // SECTION + 1)[1:]]
        return list(map(slice, [0, *starts], [*starts, len(self)]))

    def __len__(self) -> int:
        return len(self.speech)

    def __getitem__(self, frames: slice) -> "Analysis":
        parts: dict[str, Any] = {
            name: value[frames]
            for name, value in vars(self).items()
            if isinstance(value, np.ndarray)
        }
        return replace(self, **parts, segmentation=self.segmentation.section(frames))


def _agreed(voiced: Mask, activity: Activity) -> Mask:
    """What either detector takes for speech, unless the other is against it.

    The segmentation network hears distant and overlapping voices better. Our own detector knows
    better where speech ends, and what is a dog, an engine or a tune.
    """
    ours, theirs = runs(speech_in(activity).turns), bridged(runs(voiced), MAX_PAUSE_FRAMES)
    ours = ours[in_runs(np.add, voiced, ours) > MIN_AGREEMENT * np.diff(ours)[:, 0]]
    is_likely = in_runs(np.maximum, speech_odds(activity), theirs) > LIKELY
    n_begun = ours[:, 0].searchsorted(theirs[:, 1] + REACH)
    n_ended = ours[:, 1].searchsorted(theirs[:, 0] - REACH)
    theirs = theirs[is_likely & (n_begun > n_ended)]
    return filled(ours, len(voiced)) | (voiced & filled(theirs, len(voiced)))


def _one_pass(
    blocks: Iterator[Samples], options: Options
) -> tuple[FilterBanks, FilterBanks, Activity, Segmentation]:
    """The features and our own detector go first, and say where the network need listen."""
    network, offsets = options.models.segmentation, list[int]()
    assert network is not None
    spectra, banks, odds = bytearray(), bytearray(), bytearray()  # Never in memory twice.

    def analysed(stretch: tuple[Samples, slice]) -> tuple[Chunk, list[NDArray[Any]]]:
        samples, own = stretch
        around = log_spectra(samples, RATE).astype(np.float16)
        activity = voice_activity(around)
        parts: list[NDArray[Any]] = [around[own], np.column_stack(activity)[own]]
        if options.models.speaker is not None:
            parts.append(embeddings.filter_banks(samples)[: len(around)][own])
        wanted = widened(activity.odds > POSSIBLE, NEAR_SPEECH) | (options.speech is not None)
        hops = slice(own.start * HOP, own.stop and own.stop * HOP)
        return Chunk(samples[hops], wanted[own]), parts

    def chunks() -> Iterator[Chunk]:
        for chunk, parts in in_background(analysed, _with_margins(blocks)):
            for whole, part in zip((spectra, odds, banks), parts, strict=False):
                whole.extend(part.data)
            yield chunk

    def windows() -> Iterator[Samples]:
        for offset, samples in place_windows(chunks()):
            offsets.append(offset)
            yield samples

    probabilities = segment(windows(), network)
    activity = Activity(*np.frombuffer(odds, np.float32).reshape(-1, 3).T)
    return (
        np.frombuffer(spectra, np.float16).reshape(-1, N_FILTERS),
        np.frombuffer(banks, np.float16).reshape(-1, embeddings.N_FILTERS),
        activity,
        Segmentation(probabilities, np.array(offsets, np.int64), 0, len(activity.odds)),
    )


def _with_margins(blocks: Iterator[Samples]) -> Iterator[tuple[Samples, slice]]:
    """Stretches of samples, and the frames in each that are its own. The rest are their context."""
    length = (_FRAMES_AT_ONCE + 2 * MARGIN) * HOP + WINDOW - HOP
    found = itertools.chain(stretches(blocks, length, _FRAMES_AT_ONCE * HOP), [None])
    for number, (samples, following) in enumerate(itertools.pairwise(found)):
        assert samples is not None
        stop = None if following is None else MARGIN + _FRAMES_AT_ONCE
        yield samples, slice(MARGIN if number else 0, stop)
