"""What a model learns from: the windows of each clip and of its copies, and what is in them."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from pycasp_apps.common.threads import in_threads
from pycasp_apps.events import augmentation
from pycasp_apps.events.augmentation import RECIPES, Recipe
from pycasp_apps.events.description import (
    RELIABLE_SECONDS,
    Description,
    Features,
    check_audible,
    samples_of,
)
from pycasp_apps.events.features import WINDOW, in_windows, levels, powers
from pycasp_apps.events.labels import Span
from pycasp_apps.speech.frames import RATE, Samples
from pycasp_apps.speech.masks import Mask

Levels = NDArray[np.float32] | NDArray[np.int8]

MAX_SECONDS = 20  # Of one clip, so that a long one cannot outweigh the others.
_PIECES = 5  # Of a longer one.
_SALIENT_DB = 17  # A window that is further under the clip's loudest holds an echo or a pause.
_ABSENT_DB = 40
_RIM = WINDOW // 10


class Sample(NamedTuple):
    """A clip as it is, or one copy of it."""

    heard: Description
    has_event: Mask
    """For each window."""
    lacks_event: Mask
    """A window may be neither, if it has only the event's echo."""
    has_other: Mask
    """Whether the sound that it was put under is there."""
    under: str


class Task(NamedTuple):
    clip: Samples
    other: Samples | None
    """A clip of another label, to overlap it with."""
    n_copies: int


def cut(recording: tuple[Path, Sequence[Span | None]]) -> list[Samples | ValueError]:
    """Each of its clips, or what is wrong with it. It is decoded once for all."""
    path, spans = recording
    samples, clips = samples_of(path, None), list[Samples | ValueError]()
    for span in spans:
        try:
            clip = _shortened(samples if span is None else _part(samples, span))
            check_audible(levels(powers(clip)))
        except ValueError as error:
            clips.append(error)
        else:
            clips.append(clip)
    return clips


def _part(samples: Samples, span: Span) -> Samples:
    if span.start * RATE >= len(samples):
        raise ValueError(
            f"It ends at {len(samples) / RATE:.1f} s, before the clip at {span.start:g} s. "
            "Times are in seconds."
        )
    # A click is taken with what is around it.
    spare = max(RELIABLE_SECONDS - (span.end - span.start), 0) / 2
    return samples[round(max(span.start - spare, 0) * RATE) : round((span.end + spare) * RATE)]


def _shortened(clip: Samples) -> Samples:
    """The loudest few seconds of each fifth of a long one."""
    if len(clip) <= MAX_SECONDS * RATE:
        return clip.copy()
    pieces, length = [], MAX_SECONDS * RATE // _PIECES
    for part in np.array_split(clip, _PIECES):
        pieces.append(
            part[min(max(abs(part).argmax() - length // 2, 0), len(part) - length) :][:length]
        )
    return np.concatenate(pieces)


def samples_for(tasks: Sequence[Task], *, features: Features) -> list[list[Sample]]:
    return in_threads(lambda task: _samples(task, features), tasks)


def _samples(task: Task, features: Features) -> list[Sample]:
    """The clip's own first. It seeds the rest, so its name and place in the list change nothing."""
    rng = np.random.default_rng(xxhash.xxh3_64_intdigest(task.clip.data))
    samples = [_sample(heard := features.describe(task.clip), heard.levels, heard.levels, "")]
    for k in rng.integers(len(RECIPES)) + np.arange(task.n_copies):
        recipe = RECIPES[k % len(RECIPES)]
        other = task.other if recipe.under == "event" else None
        recipe = Recipe() if recipe.under == "event" and other is None else recipe
        mixture, *parts = augmentation.copy(task.clip, recipe, rng, other)
        event, other_levels = (levels(powers(part)) for part in parts)
        samples.append(_sample(features.describe(mixture), event, other_levels, recipe.under))
    return samples


def _sample(heard: Description, event: Levels, other: Levels, under: str) -> Sample:
    own, others = (in_windows(x - np.float32(x.max()), heard.starts) for x in (event, other))
    has_event, has_other = (each[:, _RIM:-_RIM].max(axis=1) for each in (own, others))
    is_salient = has_event >= min(-_SALIENT_DB, has_event.max())
    return Sample(
        heard, is_salient, own.max(axis=1) < -_ABSENT_DB, has_other >= -_SALIENT_DB, under
    )
