"""The public class."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from pycasp import Turn
from pycasp.io import rttm_ids
from pycasp_apps.common.files import media_files
from pycasp_apps.speech.frames import Source
from pycasp_apps.verification import gallery, store, verifier
from pycasp_apps.verification.background import Background, voices_in
from pycasp_apps.verification.gallery import NewClip
from pycasp_apps.verification.pieces import seconds_in
from pycasp_apps.verification.verifier import FALSE_ACCEPT, Calibration, Decision, among


class Clip(NamedTuple):
    id: str
    seconds: float
    """Of speech."""
    source: str | None
    """The file that it came from, if that is known."""


class Speakers:
    """The people enrolled in a store.

    A source is the path of an audio or video file, or mono samples at `rate` Hz. `false_accept` is
    the share of strangers that may be taken for someone enrolled. `method` is "neural", "thesis" or
    "auto", which is "neural" if the speaker network can be had. By default it is the store's.
    """

    def __init__(self, store_path: str | os.PathLike[str], *, method: str | None = None) -> None:
        self._gallery = gallery.Gallery(Path(store_path), method)
        self._store = self._gallery.store

    @classmethod
    def create(
        cls,
        store_path: str | os.PathLike[str],
        *sources: Source,
        rate: int | None = None,
        method: str = "auto",
    ) -> "Speakers":
        """Make a store from unlabelled recordings, or folders of them, of two or more people."""
        store.FORMAT.check_vacant(Path(store_path))
        network, voices = gallery.network_for(method), []
        for source in sources:
            recordings = (
                media_files([source]) if isinstance(source, str | os.PathLike) else [source]
            )
            voices += [voice for recording in recordings for voice in voices_in(recording, rate)]
        gallery.create(Path(store_path), Background.train(voices), method, network)
        return cls(store_path)

    @property
    def method(self) -> str:
        """The one in use: "neural" or "thesis"."""
        return self._gallery.method.name

    @property
    def background_voices(self) -> int:
        """How many voices the background seems to hold. Thresholds rest on them."""
        return int(self._store.n_voices)

    def enrolled(self) -> dict[str, float]:
        """The seconds of speech that are kept for each name, in order of name."""
        with self._store.transaction() as tables:
            return tables.seconds()

    def clips(self, name: str) -> list[Clip]:
        """What a speaker was enrolled from."""
        with self._store.transaction() as tables:
            clips = tables.clips(verifier.among(name, tables.seconds()))
        return [Clip(clip.id, seconds_in(clip.pieces), clip.source) for clip in clips]

    def enroll(
        self,
        name: str,
        *sources: Source,
        rate: int | None = None,
        turns: Iterable[Turn] | None = None,
        label: str | None = None,
        force: bool = False,
    ) -> None:
        """Add speech to a new or enrolled speaker: all of it or, after an error, none.

        With the `turns` of one recording, take only where `label` (or else `name`) talks alone.
        A clip of someone else, or with two voices, is a ValueError unless there is `force`.
        """
        name = verifier.checked(name)
        if not sources:
            raise ValueError(f"Give at least one recording of {name}.")
        if turns is None:
            if label is not None:
                raise ValueError("label picks a speaker's turns, so give turns as well.")
            method = None if force else self._gallery.method
            new_clips = [
                NewClip.of_recording(each, rate, n, method) for n, each in enumerate(sources, 1)
            ]
        elif len(sources) > 1:
            raise ValueError("Turns belong to one recording. Enrol from each in its turn.")
        else:
            turns, enrolled = list(turns), self.enrolled()
            name = verifier.written_as(name, enrolled)
            label = _label_in(turns, label or name, list(enrolled))
            new_clips = NewClip.of_speakers(sources[0], rate, turns, [label])
        self._gallery.add({name: new_clips}, force)

    def enroll_all(
        self, source: Source, turns: Iterable[Turn], *, rate: int | None = None, force: bool = False
    ) -> None:
        """`enroll` everyone whom the turns name. Labels such as speaker_1 are passed over."""
        turns, enrolled = list(turns), self.enrolled()
        labels = sorted({turn.speaker for turn in turns if not verifier.is_anonymous(turn.speaker)})
        if not labels:
            raise ValueError("No turn has a name. Replace labels such as speaker_1 with names.")
        new_clips: dict[str, list[NewClip]] = {}
        for label, new in zip(
            labels, NewClip.of_speakers(source, rate, turns, labels), strict=True
        ):
            new_clips.setdefault(verifier.written_as(label, enrolled), []).append(new)
        self._gallery.add(new_clips, force)

    def remove(self, name: str, *, clip: str | os.PathLike[str] | None = None) -> None:
        """Forget a speaker, or one of their clips by its id or its source, and wipe the speech."""
        if clip is None:
            self._gallery.remove(name)
        else:
            self._gallery.remove_clip(name, os.fspath(clip))

    def update(self) -> None:
        """Keep in the store any voiceprints that would have to be worked out at every opening."""
        with self._gallery.changing():
            pass

    def calibrate(
        self,
        strangers: Iterable[tuple[Source, Iterable[str]]] | None,
        *,
        rate: int | None = None,
        false_accept: float = FALSE_ACCEPT,
    ) -> None:
        """Set the thresholds from recordings, each with the enrolled names that it is not of.

        None goes back to the default thresholds.
        """
        if strangers is None:
            return self._gallery.set_calibration(Calibration())
        verifier, found = self._gallery.everyone(), []
        for source, others in strangers:
            scores = verifier.score(source, rate)
            listed = [others] if isinstance(others, str) else others
            found += [scores[among(name, scores)] for name in listed]
        return self._gallery.set_calibration(Calibration.fit(found, false_accept))

    def scores(self, source: Source, *, rate: int | None = None) -> dict[str, float]:
        """Each enrolled speaker's score for a recording of one person."""
        scores = self._gallery.verifier().score(source, rate)
        return {name: score.value for name, score in scores.items()}

    def test(
        self,
        name: str,
        source: Source,
        *,
        rate: int | None = None,
        false_accept: float = FALSE_ACCEPT,
        threshold: float | None = None,
    ) -> Decision:
        """Whether a recording of one person is of this one. `threshold` overrides the rate."""
        name = verifier.among(name, self.enrolled())
        return self._gallery.verifier().decide(source, name, rate, false_accept, threshold)

    def identify(
        self,
        source: Source,
        *,
        rate: int | None = None,
        false_accept: float = FALSE_ACCEPT,
        threshold: float | None = None,
    ) -> Decision:
        """Which enrolled speaker, if any, a recording of one person is of."""
        return self._gallery.everyone().decide(source, None, rate, false_accept, threshold)

    def name_turns(
        self,
        source: Source,
        turns: Iterable[Turn],
        *,
        rate: int | None = None,
        false_accept: float = FALSE_ACCEPT,
    ) -> list[Turn]:
        """The turns, with each speaker identified, or else called unknown_1, unknown_2, ..."""
        return self._gallery.everyone().name_turns(source, turns, rate, false_accept)


def _label_in(turns: Sequence[Turn], label: str, known: Sequence[str]) -> str:
    """The label as the turns have it: whole, or as the one word that PyCASP writes in RTTM."""
    labels = sorted({turn.speaker for turn in turns})
    for spelling in (label, rttm_ids([*known, label])[label]):
        for found in labels:
            if verifier.composed(found) == verifier.composed(spelling):
                return found
    raise ValueError(f"No turn is labelled {label!r}. Give one of the labels {labels}.")
