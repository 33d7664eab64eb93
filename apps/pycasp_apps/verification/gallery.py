"""The enrolled speakers: the public class `Speakers`, and the gallery of voiceprints behind it."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pycasp import Network, PyCASPWarning, Turn, single_threaded_blas
from pycasp.io import display_name, is_path_or_file, printable, rttm_ids
from pycasp_apps.common import pretrained
from pycasp_apps.common.files import media_files
from pycasp_apps.common.turns import is_anonymous
from pycasp_apps.speech import hmm, neural
from pycasp_apps.speech.embeddings import Utterance
from pycasp_apps.speech.frames import RATE, Source
from pycasp_apps.speech.methods import Models, Options, load_models
from pycasp_apps.verification import migrations, store
from pycasp_apps.verification.background import Background, voices_in
from pycasp_apps.verification.neural import Neural
from pycasp_apps.verification.pieces import Features, UBMs, Voice, seconds_in
from pycasp_apps.verification.store import StoredClip, Tables
from pycasp_apps.verification.thesis import Thesis
from pycasp_apps.verification.verifier import (
    FALSE_ACCEPT,
    Calibration,
    Decision,
    Embeddings,
    Method,
    Verifier,
    Voiceprint,
    checked_name,
    composed,
    enrolled_name,
    name_for_label,
)

MIN_SECONDS_TO_ENROLL = 2
MIN_SECOND_VOICE_SECONDS = 1.5  # A shorter one cannot be told from a cough or a laugh.


class Clip(NamedTuple):
    id: str
    seconds: float
    """The length of its speech."""
    source: str | None
    """The file that it came from, if that is known."""


class Speakers:
    """The people enrolled in a store.

    A source is the path of an audio or video file, or mono samples at `rate` Hz. `false_accept` is
    the share of strangers that may be taken for someone enrolled. `method` is "neural", "thesis" or
    "auto", which is "neural" if the speaker network can be had. By default it is the store's.
    """

    def __init__(self, store_path: str | os.PathLike[str], *, method: str | None = None) -> None:
        self._gallery = Gallery(Path(store_path), method)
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
        network, found = network_for(method), []
        models = models_for(network)
        for source in sources:
            recordings = (
                media_files([source]) if isinstance(source, str | os.PathLike) else [source]
            )
            found += [voices_in(recording, rate, models) for recording in recordings]
        create(Path(store_path), Background.train(found), method, network)
        return cls(store_path)

    @property
    def method(self) -> str:
        """The method in use: "neural" or "thesis"."""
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
        """The clips that a speaker was enrolled from."""
        with self._store.transaction() as tables:
            clips = tables.clips(enrolled_name(name, tables.seconds()))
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
        name = checked_name(name)
        if not sources:
            raise ValueError(f"Give at least one recording of {name}.")
        if turns is None:
            if label is not None:
                raise ValueError("label picks a speaker's turns, so give turns as well.")
            method = None if force else self._gallery.method
            new_clips = [
                _NewClip.of_recording(each, rate, n, method) for n, each in enumerate(sources, 1)
            ]
        elif len(sources) > 1:
            raise ValueError("Turns belong to one recording. Enrol from each in its turn.")
        else:
            turns, enrolled = list(turns), self.enrolled()
            name = name_for_label(name, enrolled)
            label = _label_in(turns, label or name, list(enrolled))
            new_clips = [_NewClip.of_speakers(sources[0], rate, turns, [label])[label]]
        self._gallery.add({name: new_clips}, force)

    def enroll_all(
        self, source: Source, turns: Iterable[Turn], *, rate: int | None = None, force: bool = False
    ) -> None:
        """`enroll` everyone whom the turns name. Labels such as speaker_1 are passed over."""
        turns, enrolled = list(turns), self.enrolled()
        labels = sorted({turn.speaker for turn in turns if not is_anonymous(turn.speaker)})
        if not labels:
            raise ValueError("No turn has a name. Replace labels such as speaker_1 with names.")
        new_clips: dict[str, list[_NewClip]] = {}
        for label, new in _NewClip.of_speakers(source, rate, turns, labels).items():
            new_clips.setdefault(name_for_label(label, enrolled), []).append(new)
        self._gallery.add(new_clips, force)

    def remove(self, name: str, *, clip: str | os.PathLike[str] | None = None) -> None:
        """Forget a speaker, or one of their clips by its id or its source, and wipe the speech."""
        if clip is not None:
            return self._gallery.remove_clip(name, os.fspath(clip))
        with self._store.transaction(write=True) as tables:
            for digest in tables.digests(name := enrolled_name(name, tables.seconds())):
                tables.remove_clip(name, digest)
            tables.reset_speaker(name, [])

    def update(self) -> None:
        """Compute and save any missing voiceprints, so that later uses need not."""
        with self._gallery.changing():
            pass

    def calibrate(
        self,
        strangers: Iterable[tuple[Source, Iterable[str]]] | None,
        *,
        rate: int | None = None,
        false_accept: float = FALSE_ACCEPT,
    ) -> None:
        """Set the thresholds from recordings, each with enrolled names of people who are not in it.

        None goes back to the default thresholds.
        """
        if strangers is None:
            return self._gallery.set_calibration(Calibration())
        verifier, found = self._gallery.everyone(), []
        for source, others in strangers:
            scores = verifier.score(source, rate)
            listed = [others] if isinstance(others, str) else others
            found += [scores[enrolled_name(name, scores)] for name in listed]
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
        """Whether a recording is of this speaker. `threshold` overrides `false_accept`."""
        name = enrolled_name(name, self.enrolled())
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
            if composed(found) == composed(spelling):
                return found
    raise ValueError(f"No turn is labelled {label!r}. Give one of the labels {labels}.")


class Gallery:
    """One method's voiceprints for a store's speakers, kept in step with their speech.

    Any that the store lacks are computed, and are saved at the next change, since reading never
    changes a store. `method` is by default the one that the store was made with.
    """

    def __init__(self, path: Path, method: str | None = None) -> None:
        self.store = store.Store(path)
        self._wanted = _checked_method(self.store.method if method is None else method)
        self._unsaved: dict[tuple[str, ...], Voiceprint] = {}  # By name and the clips' digests.
        self._confirmed: set[tuple[str, ...]] = set()  # The keys that lack only a `Floored` record.

    @functools.cached_property
    def method(self) -> Thesis | Neural:
        store = self.store
        method = _method(network_for(self._wanted), store.ubms, store.background, store.has_banks)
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
                current &= tables.records(migrations.Floored, model).keys()
            lacking = [(n, *tables.digests(n)) for n in tables.seconds() if n not in current]
        known, self._unsaved = self._unsaved, {}
        for key in lacking:
            name = key[0]
            if key not in known:
                with self.store.transaction() as tables:  # A short one, which holds up no writer.
                    clips = tables.clips(name)
                if not clips:  # The speaker has just been removed.
                    continue
                earlier, key = key, (name, *(clip.digest for clip in clips))
                is_stored = name in voiceprints and key == earlier
                if is_stored and migrations.needs_no_floor(self.method, (c.pieces for c in clips)):
                    known[key] = voiceprints[name]
                    self._confirmed.add(key)
                else:
                    known[key] = self._train(name, clips)[0]
            voiceprints[name] = self._unsaved[key] = known[key]
        return Verifier(self.method, dict(sorted(voiceprints.items())), calibration)

    def everyone(self) -> Verifier:
        """Like `verifier`, for a task that needs at least one speaker to be enrolled."""
        with self.store.transaction() as tables:
            is_anyone = bool(tables.seconds())  # An empty store should not cost a download.
        if is_anyone and (verifier := self.verifier()).voiceprints:
            return verifier
        raise ValueError(f"Nobody is enrolled in {self.store.path}. Use `pycasp verify enroll`.")

    def add(self, new_clips: Mapping[str, Sequence["_NewClip"]], force: bool) -> None:
        """Enrol each name from its clips: all of them or, after an error, none."""
        before = self.verifier()
        with single_threaded_blas(), self._saving() as tables:
            for name, clips in new_clips.items():
                if speech := self._add(tables, name, clips, force):
                    _warn_if_confusable(name, Embeddings.joined(speech), before)

    def remove_clip(self, name: str, id_or_source: str) -> None:
        with self.changing() as tables:
            clips = tables.clips(name := enrolled_name(name, tables.seconds()))
            found = [clip for clip in clips if id_or_source in (clip.id, clip.source)]
            if len(found) != 1:
                raise ValueError(
                    f"{name} has {len(found) or 'no'} clips called {id_or_source!r}. Give one of "
                    f"the ids {', '.join(clip.id for clip in clips)}."
                )
            clips = [clip for clip in clips if clip is not found[0]]
            tables.remove_clip(name, found[0].digest)
            tables.reset_speaker(name, clips)
            if clips:
                self._put(tables, name, self._train(name, clips)[0])

    def set_calibration(self, calibration: Calibration) -> None:
        with self.changing() as tables:
            tables.put(calibration, self.method.model)

    def changing(self) -> contextlib.AbstractContextManager[Tables]:
        """A transaction that also saves any missing voiceprints, which it computes first."""
        self.verifier()
        return self._saving()

    @contextlib.contextmanager
    def _saving(self) -> Iterator[Tables]:
        """Like `changing`, for a caller that has just called `verifier`."""
        self.store.background()  # Read it now, since the transaction would block that.
        with single_threaded_blas():
            baseline = self.method.baseline
        with self.store.transaction(write=True) as tables:
            tables.put(baseline, self.method.model)
            for (name, *digests), voiceprint in self._unsaved.items():
                if digests == tables.digests(name):
                    self._put(tables, name, voiceprint)
            yield tables

    def _put(self, tables: Tables, name: str, voiceprint: Voiceprint) -> None:
        for record in (voiceprint, migrations.Floored()):
            tables.put(record, self.method.model, name)

    def _add(
        self, tables: Tables, name: str, new_clips: Sequence["_NewClip"], force: bool
    ) -> list[Embeddings]:
        """Add the clips that the speaker does not have yet, and return their embeddings."""
        earlier = tables.clips(name)
        digests = {clip.digest for clip in earlier}
        unseen = {new.clip.digest: new for new in new_clips if new.clip.digest not in digests}
        if not unseen:
            return []
        for new in unseen.values():
            tables.add_clip(name, new.clip)
        tables.reset_speaker(name, clips := tables.clips(name))
        voiceprint, speech = self._train(name, clips)
        if not force:
            for new in unseen.values():
                _check_one_voice(new, self.method)
            _check_one_person(name, earlier, list(unseen.values()), speech, self.method)
        self._put(tables, name, voiceprint)
        return [speech[digest] for digest in unseen]

    def _train(
        self, name: str, clips: Sequence[StoredClip]
    ) -> tuple[Voiceprint, dict[str, Embeddings]]:
        """The speaker's voiceprint, and each clip's embeddings by its digest."""
        digests, _, voices = zip(*clips, strict=True)
        if (seconds := round(sum(map(seconds_in, voices)), 2)) < MIN_SECONDS_TO_ENROLL:
            raise ValueError(
                f"{seconds} s of speech is too short to enrol {name}. "
                f"Give at least {MIN_SECONDS_TO_ENROLL} s, and 30 s if you can."
            )
        with single_threaded_blas():
            speech = self.method.embed(voices)
            voiceprint = self.method.voiceprint(voices, Embeddings.joined(speech))
        return voiceprint, dict(zip(digests, speech, strict=True))


def create(path: Path, background: Background, method: str, network: Network | None) -> None:
    """Make a store. `network` is what `network_for` gave for the method."""
    chosen = _method(network, background.ubms, lambda: background, has_banks=True)
    with single_threaded_blas(), store.creation(path, background, method) as tables:
        tables.put(chosen.baseline, chosen.model)


def _method(
    network: Network | None, ubms: UBMs, background: Callable[[], Background], has_banks: bool
) -> Thesis | Neural:
    if network is None:
        return Thesis(ubms, background)
    return (Neural if has_banks else migrations.NeuralFromCepstra)(network, background)


def network_for(method: str) -> Network | None:
    """The speaker network, or None if the thesis's method is to run."""
    if _checked_method(method) == "thesis":
        return None
    if method == "neural":
        return pretrained.load(pretrained.SPEAKER)
    fallback = (
        "Verifying with the thesis method, which is less accurate (choose it by name to skip this)."
    )
    return pretrained.load_if_possible(pretrained.SPEAKER, fallback)


def models_for(network: Network | None) -> Models:
    """The networks that tell apart the voices in a recording. The thesis's method uses none."""
    return Models(None, None) if network is None else load_models()


def _checked_method(method: str) -> str:
    if method not in ("auto", "neural", "thesis"):
        raise ValueError(f"method must be 'auto', 'neural' or 'thesis', not {method!r}.")
    return method


# New clips, and the checks that keep other people's speech out of an enrolment.


class _NewClip(NamedTuple):
    """A clip that is to be enrolled."""

    description: str
    clip: StoredClip
    voices: Sequence[tuple[float, Voice]] = ()
    """For each voice that diarization finds in the clip, when it starts, and its speech."""

    @classmethod
    def of_recording(
        cls, source: Source, rate: int | None, number: int, method: Method | None
    ) -> "_NewClip":
        """If a `method` is given, the recording is diarized, to find any second voice."""
        utterance = Utterance.of(source, rate)
        if not is_path_or_file(source):
            utterance = utterance._replace(name=f"Clip {number}")
        features = Features.of(utterance.checked().samples)
        clip = StoredClip.of(_source_name(source), features.cut(utterance))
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
    ) -> dict[str, "_NewClip"]:
        """A clip for each label. The turns are trusted to give one voice to each."""
        recording = Utterance.of(source, rate)
        features = Features.of(recording.samples)
        parts = {label: recording.part_of(label, turns).checked() for label in labels}
        name = _source_name(source)
        return {k: cls(p.name, StoredClip.of(name, features.cut(p))) for k, p in parts.items()}


def _source_name(source: Source) -> str | None:
    return printable(display_name(source)) if is_path_or_file(source) else None


def _check_one_voice(new: _NewClip, method: Method) -> None:
    """Refuse a clip with two voices. Diarization may split one, so the method must agree."""
    voices = [each for each in new.voices if seconds_in(each[1]) >= MIN_SECOND_VOICE_SECONDS]
    if len(voices) < 2:
        return
    starts, pieces = zip(*sorted(voices, key=lambda each: -seconds_in(each[1])), strict=True)
    main, *others = method.embed(pieces)
    for start, other in zip(starts[1:], others, strict=True):
        if method.similarity(main, other) < 1:
            first, second = sorted([starts[0], start])
            raise ValueError(
                f"{new.description} has two voices, which start at {first:.1f} s and "
                f"{second:.1f} s. Nothing was added. Cut it to one voice, or give its turns with "
                "--rttm. If it is one person, add --force (in Python, force=True)."
            )


def _check_one_person(
    name: str,
    earlier: Sequence[StoredClip],
    new_clips: Sequence[_NewClip],
    speech: Mapping[str, Embeddings],
    method: Method,
) -> None:
    """Accept the clips that match those already accepted, until none does, and refuse the rest.

    A new speaker starts from the clip that is most like the others. `speech` has each clip's
    embeddings, by its digest.
    """
    known, left, reference = list(earlier), list(new_clips), "their earlier clips"
    if not known:
        everything = Embeddings.joined(list(speech.values()))
        similarities = [method.similarity(speech[new.clip.digest], everything) for new in left]
        first = left.pop(similarities.index(max(similarities)))
        known, reference = [first.clip], first.description
    while left:
        joined = Embeddings.joined([speech[clip.digest] for clip in known])
        similarity = method.matcher([clip.pieces for clip in known], joined)
        matches = {new.clip.digest for new in left if similarity(speech[new.clip.digest]) >= 1}
        if not matches:
            mismatched = " and ".join(new.description for new in left)
            verb = "does" if len(left) == 1 else "do"
            raise ValueError(
                f"{mismatched} {verb} not sound like {name} in {reference}. "
                f"Nothing was added. If all of it is {name}, add --force (in Python, force=True)."
            )
        known += [new.clip for new in left if new.clip.digest in matches]
        left = [new for new in left if new.clip.digest not in matches]


def _warn_if_confusable(name: str, speech: Embeddings, verifier: Verifier) -> None:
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
