"""The gallery: a store's speakers as one method sees them, kept in step with their speech."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pycasp import Network, PyCASPWarning, Turn, single_threaded_blas
from pycasp.io import display_name, is_path_or_file, printable
from pycasp_apps.common import pretrained
from pycasp_apps.speech import hmm, neural
from pycasp_apps.speech.embeddings import Utterance
from pycasp_apps.speech.frames import RATE, Samples, Source
from pycasp_apps.speech.methods import Models, Options, load_models
from pycasp_apps.verification import store, verifier
from pycasp_apps.verification.background import Background, Space
from pycasp_apps.verification.neural import Neural
from pycasp_apps.verification.pieces import Features, Voice, seconds_in
from pycasp_apps.verification.store import StoredClip, Tables
from pycasp_apps.verification.thesis import Thesis
from pycasp_apps.verification.verifier import (
    Calibration,
    Embedded,
    Method,
    Verifier,
    Voiceprint,
    quantile,
)

# JOINED from enrolment.py:
# The checks that keep other people's speech out of an enrolment.

MIN_SECOND_VOICE_SECONDS = 1.5  # A shorter one cannot be told from a cough or a laugh.


class NewClip(NamedTuple):
    """A clip that is to be enrolled."""

    description: str
    clip: StoredClip
    voices: Sequence[tuple[float, Voice]] = ()
    """When each of the voices that a diarizer finds in it starts, and its speech."""

    @classmethod
    def of_recording(
        cls, source: Source, rate: int | None, number: int, method: Method | None
    ) -> "NewClip":
        """With a `method`, it is searched for a second voice."""
        utterance = Utterance.of(source, rate)
        if not is_path_or_file(source):
            utterance = utterance._replace(name=f"Clip {number}")
        features = Features.of(utterance.checked().samples)
        clip = StoredClip.of(source_name(source), features.cut(utterance))
        if method is None:
            return cls(utterance.name, clip)
        models = Models(None, None) if method.name == "thesis" else load_models()
        diarize = neural.diarize if models.segmentation else hmm.diarize
        turns = diarize(utterance.samples, RATE, Options(models=models))
        starts = {turn.speaker: turn.start for turn in reversed(turns)}
        voices = [(t, features.cut(utterance.part_of(label, turns))) for label, t in starts.items()]
        return cls(utterance.name, clip, voices)

    @classmethod
    def of_speakers(
        cls, source: Source, rate: int | None, turns: Sequence[Turn], labels: Sequence[str]
    ) -> list["NewClip"]:
        """One for each label. The turns are trusted to give one voice to each."""
        recording = Utterance.of(source, rate)
        features = Features.of(recording.samples)
        parts = [recording.part_of(label, turns).checked() for label in labels]
        return [cls(p.name, StoredClip.of(source_name(source), features.cut(p))) for p in parts]


def source_name(source: Source) -> str | None:
    return printable(display_name(source)) if is_path_or_file(source) else None


def check_one_voice(new: NewClip, method: Method) -> None:
    """A diarizer can split one voice in two, so the method must agree that they differ."""
    voices = [each for each in new.voices if seconds_in(each[1]) >= MIN_SECOND_VOICE_SECONDS]
    if len(voices) < 2:
        return
    starts, pieces = zip(*sorted(voices, key=lambda each: -seconds_in(each[1])), strict=True)
    main, *others = method.embed(pieces)
    for start, other in zip(starts[1:], others, strict=True):
        if method.likeness(main, other) < 1:
            first, second = sorted([starts[0], start])
            raise ValueError(
                f"{new.description} has two voices, which start at {first:.1f} s and "
                f"{second:.1f} s. Nothing was added. Cut it to one voice, or give its turns with "
                "--rttm. If it is one person, add --force (in Python, force=True)."
            )


def check_one_person(
    name: str,
    earlier: Sequence[StoredClip],
    new_clips: Sequence[NewClip],
    speech: Mapping[str, Embedded],
    method: Method,
) -> None:
    """Takes in the clips that match those already in, until none does, and refuses the rest.

    A new speaker starts from the clip that is most like the others. `speech` is by digest.
    """
    known, left, reference = list(earlier), list(new_clips), "their earlier clips"
    if not known:
        everything = Embedded.joined(list(speech.values()))
        likenesses = [method.likeness(speech[new.clip.digest], everything) for new in left]
        first = left.pop(likenesses.index(max(likenesses)))
        known, reference = [first.clip], first.description
    while left:
        joined = Embedded.joined([speech[clip.digest] for clip in known])
        likeness = method.matcher([clip.pieces for clip in known], joined)
        matches = {new.clip.digest for new in left if likeness(speech[new.clip.digest]) >= 1}
        if not matches:
            odd = " and ".join(new.description for new in left)
            raise ValueError(
                f"{odd} {'does' if len(left) == 1 else 'do'} not sound like {name} in {reference}. "
                f"Nothing was added. If all of it is {name}, add --force (in Python, force=True)."
            )
        known += [new.clip for new in left if new.clip.digest in matches]
        left = [new for new in left if new.clip.digest not in matches]


# JOINED from gallery.py:
# The gallery: a store's speakers as one method sees them, kept in step with their speech.

METHODS = ("auto", "neural", "thesis")
MIN_SECONDS_TO_ENROLL = 2


class Floored(NamedTuple):
    """Beside a voiceprint, it says that digital silence was floored or that there was none.

    Without it, a neural voiceprint is of an earlier release, and holds unless its speech has any.
    """

    is_floored: bool = True


class Gallery:
    """Voiceprints that the store lacks for the method are worked out, and kept at the next change.

    Reading never changes a store. `method` is by default the one that the store was made with.
    """

    def __init__(self, path: Path, method: str | None = None) -> None:
        self.store = store.Store(path)
        self._wanted = _checked(self.store.method if method is None else method)
        self._unsaved: dict[tuple[str, ...], Voiceprint] = {}  # By name and the clips' digests.
        self._confirmed: set[tuple[str, ...]] = set()  # Those of them that lack only `Floored`.

    @functools.cached_property
    def method(self) -> Thesis | Neural:
        store = self.store
        method = _method(network_for(self._wanted), store.space, store.background, store.has_banks)
        with store.transaction() as tables:
            for baseline in tables.records(method.baseline_type, method.model).values():
                vars(method)["baseline"] = baseline
        return method

    @property
    def n_unsaved(self) -> int:
        return len(self._unsaved.keys() - self._confirmed)

    def verifier(self) -> Verifier:
        model = self.method.model
        with self.store.transaction() as tables:
            voiceprints = tables.records(Voiceprint, model)
            calibration = tables.records(Calibration, model).get("", Calibration())
            current = set(voiceprints)
            if isinstance(self.method, Neural):
                current &= tables.records(Floored, model).keys()
            lacking = [(n, *tables.digests(n)) for n in tables.seconds() if n not in current]
        known, self._unsaved = self._unsaved, {}
        for key in lacking:
            name = key[0]
            if key not in known:
                with self.store.transaction() as tables:  # A short one, which holds up no writer.
                    clips = tables.clips(name)
                if not clips:  # They have just been removed.
                    continue
                earlier, key = key, (name, *(clip.digest for clip in clips))
                if name in voiceprints and key == earlier and not self._has_digital_silence(clips):
                    known[key] = voiceprints[name]
                    self._confirmed.add(key)
                else:
                    known[key] = self._train(name, clips)[0]
            voiceprints[name] = self._unsaved[key] = known[key]
        return Verifier(self.method, dict(sorted(voiceprints.items())), calibration)

    def everyone(self) -> Verifier:
        """The same, for a task that needs someone to be enrolled."""
        with self.store.transaction() as tables:
            is_anyone = bool(tables.seconds())  # An empty store should not cost a download.
        if is_anyone and (verifier := self.verifier()).voiceprints:
            return verifier
        raise ValueError(f"Nobody is enrolled in {self.store.path}. Use `pycasp verify enroll`.")

    def add(self, new_clips: Mapping[str, Sequence[NewClip]], force: bool) -> None:
        """Enrol each name from its clips: all of them or, after an error, none."""
        before = self.verifier()
        with single_threaded_blas(), self._saving() as tables:
            for name, clips in new_clips.items():
                if speech := self._add(tables, name, clips, force):
                    _warn_of_double(name, Embedded.joined(speech), before)

    def remove(self, name: str) -> None:
        with self.store.transaction(write=True) as tables:
            for digest in tables.digests(name := verifier.among(name, tables.seconds())):
                tables.remove_clip(name, digest)
            tables.renew(name, [])

    def remove_clip(self, name: str, id_or_source: str) -> None:
        with self.changing() as tables:
            clips = tables.clips(name := verifier.among(name, tables.seconds()))
            found = [clip for clip in clips if id_or_source in (clip.id, clip.source)]
            if len(found) != 1:
                raise ValueError(
                    f"{name} has {len(found) or 'no'} clips called {id_or_source!r}. Give one of "
                    f"the ids {', '.join(clip.id for clip in clips)}."
                )
            clips = [clip for clip in clips if clip is not found[0]]
            tables.remove_clip(name, found[0].digest)
            tables.renew(name, clips)
            if clips:
                self._put(tables, name, self._train(name, clips)[0])

    def set_calibration(self, calibration: Calibration) -> None:
        with self.changing() as tables:
            tables.put(calibration, self.method.model)

    def changing(self) -> contextlib.AbstractContextManager[Tables]:
        """A transaction that keeps what the store lacks. That is worked out before it begins."""
        self.verifier()
        return self._saving()

    @contextlib.contextmanager
    def _saving(self) -> Iterator[Tables]:
        """The same, just after a call of `verifier`."""
        self.store.background()  # Inside the transaction, it could not be read.
        with single_threaded_blas():
            baseline = self.method.baseline
        with self.store.transaction(write=True) as tables:
            tables.put(baseline, self.method.model)
            for (name, *digests), voiceprint in self._unsaved.items():
                if digests == tables.digests(name):
                    self._put(tables, name, voiceprint)
            yield tables

    def _put(self, tables: Tables, name: str, voiceprint: Voiceprint) -> None:
        for record in (voiceprint, Floored()):
            tables.put(record, self.method.model, name)

    def _has_digital_silence(self, clips: Sequence[StoredClip]) -> bool:
        assert isinstance(self.method, Neural)
        return any(self.method.has_digital_silence(clip.pieces) for clip in clips)

    def _add(
        self, tables: Tables, name: str, new_clips: Sequence[NewClip], force: bool
    ) -> list[Embedded]:
        """Returns the speech that is new."""
        earlier = tables.clips(name)
        digests = {clip.digest for clip in earlier}
        unseen = {new.clip.digest: new for new in new_clips if new.clip.digest not in digests}
        if not unseen:
            return []
        for new in unseen.values():
            tables.add_clip(name, new.clip)
        tables.renew(name, clips := tables.clips(name))
        voiceprint, speech = self._train(name, clips)
        if not force:
            for new in unseen.values():
                check_one_voice(new, self.method)
            check_one_person(name, earlier, list(unseen.values()), speech, self.method)
        self._put(tables, name, voiceprint)
        return [speech[digest] for digest in unseen]

    def _train(
        self, name: str, clips: Sequence[StoredClip]
    ) -> tuple[Voiceprint, dict[str, Embedded]]:
        """Also gives each clip's speech, by its digest."""
        digests, _, voices = zip(*clips, strict=True)
        if (seconds := round(sum(map(seconds_in, voices)), 2)) < MIN_SECONDS_TO_ENROLL:
            raise ValueError(
                f"{seconds} s of speech is too short to enrol {name}. "
                f"Give at least {MIN_SECONDS_TO_ENROLL} s, and 30 s if you can."
            )
        with single_threaded_blas():
            speech = self.method.embed(voices)
            voiceprint = self.method.voiceprint(voices, Embedded.joined(speech))
        return voiceprint, dict(zip(digests, speech, strict=True))


def create(path: Path, background: Background, method: str, network: Network | None) -> None:
    """`network` is what `network_for` gave for the method."""
    chosen = _method(network, background.space, lambda: background, has_banks=True)
    with single_threaded_blas(), store.creation(path, background, method) as tables:
        tables.put(chosen.baseline, chosen.model)


def network_for(method: str) -> Network | None:
    """The speaker network, or None if the thesis's method is to run."""
    if _checked(method) == "thesis":
        return None
    if method == "neural":
        return pretrained.load(pretrained.SPEAKER)
    fallback = (
        "Verifying with the thesis method, which is less accurate (choose it by name to skip this)."
    )
    return pretrained.load_if_possible(pretrained.SPEAKER, fallback)


def _method(
    network: Network | None, space: Space, background: Callable[[], Background], has_banks: bool
) -> Thesis | Neural:
    if network is None:
        return Thesis(space, background)
    return Neural(network, network.sha256, background, has_banks=has_banks)


def _checked(method: str) -> str:
    if method not in METHODS:
        raise ValueError(f"method must be 'auto', 'neural' or 'thesis', not {method!r}.")
    return method


def _warn_of_double(name: str, speech: Embedded, verifier: Verifier) -> None:
    if others := [other for other in verifier.voiceprints if other != name]:
        other, decision = verifier.best(speech, others)
        if decision:
            warnings.warn(
                f"This speech of {name} passes for {other}. Unless they are one person, strangers "
                "may too. Make a store whose background has people in the same room, or on the "
                "same kind of microphone.",
                PyCASPWarning,
                stacklevel=4,
            )


# JOINED from naming.py:
# Naming the voices of a stream, as their speech comes in.

# A voice is tried at most once for each of these amounts of its speech. Every try is another chance
# for a stranger, so they share the false-accept rate.
TRIAL_SECONDS = (1, 4, 10, 20)
MAX_UNDECIDED = 32  # Voices whose sound is kept. The one that was heard longest ago goes first.


@dataclass
class _Voice:
    blocks: list[Samples] = field(default_factory=list)
    n_tried: int = 0

    def n_due(self) -> int:
        return sum(sum(map(len, self.blocks)) >= seconds * RATE for seconds in TRIAL_SECONDS)


class LiveNames:
    """A voice that has been given an enrolled name keeps it."""

    def __init__(self, store: str | os.PathLike[str], false_accept: float) -> None:
        quantile(false_accept)
        self._verifier = Gallery(Path(store), None).everyone()
        self._false_accept = false_accept / len(TRIAL_SECONDS)
        self._undecided: dict[int, _Voice] = {}
        self._decided: dict[int, str | None] = {}
        self._numbers: dict[int, int] = {}

    def hear(self, label: int, samples: Samples) -> None:
        """More of one voice alone."""
        if label not in self._decided:
            voice = self._undecided[label] = self._undecided.pop(label, _Voice())
            if len(samples) and voice.n_due() < len(TRIAL_SECONDS):
                voice.blocks.append(samples)
        if len(self._undecided) > MAX_UNDECIDED:
            del self._undecided[next(iter(self._undecided))]

    def name(self, label: int) -> str:
        if (voice := self._undecided.get(label)) and voice.n_due() > voice.n_tried:
            samples, voice.n_tried = np.concatenate(voice.blocks), voice.n_due()
            whole = [Turn(0, len(samples) / RATE, "")]
            ((*_, name),) = self._verifier.name_turns(samples, whole, RATE, self._false_accept)
            if (is_known := name in self._verifier.voiceprints) or voice.n_tried == len(
                TRIAL_SECONDS
            ):
                self._decided[label] = name if is_known else None
                del self._undecided[label]
        return self._decided.get(label) or verifier.unknown(
            self._numbers.setdefault(label, len(self._numbers) + 1)
        )
