"""The gallery: a store's speakers as one method sees them, kept in step with their speech."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pycasp import Network, PyCASPWarning, single_threaded_blas
from pycasp_apps.common import pretrained
from pycasp_apps.verification import names, store
from pycasp_apps.verification.background import Background
from pycasp_apps.verification.enrolment import NewClip, check_one_person, check_one_voice
from pycasp_apps.verification.neural import Neural
from pycasp_apps.verification.pieces import seconds_in
from pycasp_apps.verification.store import StoredClip, Tables
from pycasp_apps.verification.supervectors import Space
from pycasp_apps.verification.thesis import Thesis
from pycasp_apps.verification.verifier import Calibration, Verifier
from pycasp_apps.verification.voiceprint import Embedded, Voiceprint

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
            for digest in tables.digests(name := names.among(name, tables.seconds())):
                tables.remove_clip(name, digest)
            tables.renew(name, [])

    def remove_clip(self, name: str, id_or_source: str) -> None:
        with self.changing() as tables:
            clips = tables.clips(name := names.among(name, tables.seconds()))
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
