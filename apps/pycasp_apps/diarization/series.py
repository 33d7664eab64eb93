"""A folder of linked results: the voices that it keeps, and the names that its user has typed.

With the voices kept, a new recording is linked without diarizing the others again. With the turns
kept as they were last written, a corrected file shows which speaker got which name.
"""

import contextlib
import json
import os
import sqlite3
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pycasp import PyCASPWarning, Turn
from pycasp.io import Diarization, TurnFile, atomic_write
from pycasp_apps.common.database import Format, pack, unpack
from pycasp_apps.common.results import Results
from pycasp_apps.common.turns import VOICES_FILE, id_of, is_anonymous, is_linked, turns_beside
from pycasp_apps.diarization.people import is_local, linked
from pycasp_apps.speech.clustering import embeddings_of

FORMAT = Format(
    noun="file of linked voices",
    maker="pycasp diarize --link",
    mark=b"PCLV",
    version=1,
    schema="""CREATE TABLE recordings (
        name BLOB PRIMARY KEY, recipe TEXT, sound TEXT, model TEXT, facts TEXT, voices BLOB
    )""",
    extractor="speaker statistics",
    extractor_in_1="speaker statistics",
    migrations={},
    is_private=True,
)


@dataclass
class Episode:
    """What is kept of one recording."""

    turns: Diarization
    recipe: str | None
    """A digest of all that the turns were made from."""
    sound: str | None
    """A digest of the recording alone."""
    model: str
    """The voices of two models are never compared."""
    typed: set[str] = field(default_factory=set)
    """The names that the user gave in this recording's own file."""

    def rename(self, names: Mapping[str, str]) -> None:
        self.turns, self.typed = self.turns.renamed(names), {names.get(x, x) for x in self.typed}

    def speakers(self) -> list[str]:
        return list(dict.fromkeys(turn.speaker for turn in self.turns))


class Series:
    """Episodes are named by the paths of their RTTM below `folder`. With none, nothing is kept."""

    def __init__(self, folder: Path | None, model: str) -> None:
        self.episodes: dict[Path, Episode] = {}
        self._folder, self._model = folder, model
        if folder is not None and (folder / VOICES_FILE).exists():
            with FORMAT.transaction(folder / VOICES_FILE) as database:
                rows = database.execute("SELECT * FROM recordings ORDER BY rowid").fetchall()
                self.episodes = {Path(os.fsdecode(name)): _read(*rest) for name, *rest in rows}

    def has(self, name: Path, recipe: str | None) -> bool:
        return bool(recipe) and name in self.episodes and self.episodes[name].recipe == recipe

    def put(self, name: Path, turns: Diarization, recipe: str | None, sound: str | None) -> None:
        """Keep a new result. If it replaces one for the same sound, people keep their labels."""
        episode, old = Episode(turns, recipe, sound, self._model), self.episodes.get(name)
        if old and sound and old.sound == sound:
            matches = _matches(turns, old.turns).items()
            names = _distinct({a: b for a, b in matches if is_local(a)}, episode.speakers())
            episode.rename(names)
            episode.typed = old.typed & {*names.values()}
        self.episodes[name] = episode
        self._save([name])

    def link(self, order: Iterable[Path], results: Results) -> None:
        """Spread any names that have been typed, and label the new speakers in this order."""
        before = {name: (x.turns, {*x.typed}) for name, x in self.episodes.items()}
        files = {name: self._corrections(name, results) for name in self.episodes}
        wishes = self._take({name: file.turns for name, file in files.items() if file})
        as_in_files = {name: episode.turns for name, episode in self.episodes.items()}
        self._spread(wishes)

        inputs = {}
        for name in dict.fromkeys([*filter(self.episodes.__contains__, order), *self.episodes]):
            inputs[name] = Diarization.of((episode := self.episodes[name]).turns)
            inputs[name].voices = episode.turns.voices if episode.model == self._model else {}
        for name, turns in linked(inputs).items():
            episode = self.episodes[name]
            episode.rename(
                {a.speaker: b.speaker for a, b in zip(episode.turns, turns, strict=True)}
            )
        self._save([k for k, x in self.episodes.items() if (x.turns, x.typed) != before[k]])

        for name, file in files.items():
            if file is not None:
                changes = zip(as_in_files[name], self.episodes[name].turns, strict=True)
                file.rename({a.speaker: b.speaker for a, b in changes if a != b})

    def offers(self, name: Path, results: Results) -> dict[str, str]:
        """The names that the next run would give to an episode's labels. Nothing is saved."""
        if name not in self.episodes:
            return {}
        before, files = (
            self.episodes[name].turns,
            {k: self._corrections(k, results) for k in self.episodes},
        )
        self._spread(self._take({k: file.turns for k, file in files.items() if file}))
        pairs = zip(before, self.episodes[name].turns, strict=True)
        return {
            a.speaker: b.speaker
            for a, b in pairs
            if is_linked(a.speaker) and not is_anonymous(b.speaker)
        }

    def _corrections(self, name: Path, results: Results) -> "_Corrections | None":
        """The newest file of turns for an episode, unless that is its result as it was written."""
        if self._folder is None:
            return None
        try:
            newest = next(iter(turns_beside(self._folder / name)), None)
            # `convert --rename` writes through the ledger too, but with no recipe.
            if newest is None or results.has_recipe(newest):
                return None
            return _Corrections(newest)
        except (ValueError, OSError) as error:
            _warn(f"Any names that were typed for {name} are not used. {error}")
            return None

    def _take(self, corrected: Mapping[Path, list[Turn]]) -> dict[str, set[str]]:
        """Rename each episode's speakers as its turns do. Returns the new names of each label."""
        wishes = defaultdict[str, set[str]](set)
        for name, turns in corrected.items():
            episode = self.episodes[name]
            names = {
                old: new
                for old, new in _matches(episode.turns, turns).items()
                if new != old and (not is_anonymous(new) or (is_linked(new) and is_anonymous(old)))
            }
            episode.rename(names)
            episode.typed |= {*names.values()}
            for old, new in names.items():
                if not is_local(old) and not is_linked(new):  # That would mend one wrong link.
                    wishes[old].add(new)
        for name, episode in self.episodes.items():
            renamed = {new for news in wishes.values() for new in news} if name in corrected else ()
            for label in episode.typed.difference(renamed) & wishes.keys():
                wishes[label].add(label)  # It still stands where it was first typed.
        return wishes

    def _spread(self, wishes: Mapping[str, set[str]]) -> None:
        """A person who has got two names was two people, whose other voices are linked afresh."""
        agreed = {old: new for old, (new, *others) in wishes.items() if not others}
        for episode in self.episodes.values():
            speakers = episode.speakers()
            free = [x for x in speakers if x in wishes and x not in episode.typed]
            names = {
                x: agreed.get(x, f"unknown_{len(speakers) + k}") for k, x in enumerate(free, 1)
            }
            episode.rename(_distinct(names, speakers))

    def _save(self, names: list[Path]) -> None:
        if self._folder is None or not names:
            return
        FORMAT.ensure(self._folder / VOICES_FILE)
        with FORMAT.transaction(self._folder / VOICES_FILE, write=True) as database:
            rows = ((os.fsencode(name.as_posix()), *_row(self.episodes[name])) for name in names)
            database.executemany("INSERT OR REPLACE INTO recordings VALUES (?,?,?,?,?,?)", rows)


class _Corrections:
    """A file of turns that the user has changed."""

    def __init__(self, path: Path) -> None:
        self._path, self._content = path, path.read_bytes()
        self._file = TurnFile(self._content, path)
        self._id = id_of(path, self._file.recordings, path)
        self.turns = self._file.recordings.get(self._id, [])

    def rename(self, names: Mapping[str, str]) -> None:
        """Put in names that were given elsewhere. Everything else in the file stays as it is."""
        speakers = [*{turn.speaker for turn in self.turns}]
        names = _distinct({old: new for old, new in names.items() if old in speakers}, speakers)
        if not names:
            return
        content = self._file.with_turns(
            self._id, Diarization(self.turns).renamed(names), self._path
        )
        with contextlib.suppress(OSError):
            if content is not None and self._path.read_bytes() == self._content:
                with atomic_write(self._path) as file:
                    file.write(content)
                return
        wanted = ", ".join(f"{old} is {new}" for old, new in names.items())
        _warn(f"{self._path} cannot be changed safely, so type these names yourself: {wanted}.")


def _matches(turns: list[Turn], others: list[Turn]) -> dict[str, str]:
    """For each speaker, the one among the `others` who has most of their time, if anyone has."""
    theirs, owners = np.unique([turn.speaker for turn in others], return_inverse=True)
    starts, ends = np.reshape([turn[:2] for turn in others], (-1, 2)).T
    found = {}
    for speaker in dict.fromkeys(turn.speaker for turn in turns) if others else ():
        own = np.array([turn[:2] for turn in turns if turn.speaker == speaker])
        overlaps = sum((ends.clip(max=b) - starts.clip(min=a)).clip(0) for a, b in own)
        # Someone who talks over this speaker has their time too, but much else in the same turns.
        best = np.bincount(owners, overlaps * (1 + overlaps / (ends - starts + 1e-9))).argmax()
        if np.bincount(owners, overlaps)[best] > np.diff(own).sum() / 2:
            found[speaker] = str(theirs[best])
    return found


def _distinct(names: Mapping[str, str], speakers: list[str]) -> dict[str, str]:
    """The changes of name that join no two of these speakers. Earlier ones come first."""
    kept: dict[str, str] = {}
    for old, new in names.items():
        kept |= {} if new in kept.values() else {old: new}
    while clashes := [old for old, new in kept.items() if new in speakers and new not in kept]:
        del kept[clashes[0]]
    return kept


def _row(episode: Episode) -> tuple[object, ...]:
    turns = episode.turns
    facts = {"turns": turns, "confidences": turns.confidences, "typed": sorted(episode.typed)}
    voices = pack({"voices": np.array([*turns.voices.values()])})
    text = json.dumps({**facts, "speakers": [*turns.voices]})
    return episode.recipe, episode.sound, episode.model, text, voices


def _read(recipe: str | None, sound: str | None, model: str, text: str, blob: bytes) -> Episode:
    try:
        facts = json.loads(text)
        turns = Diarization(map(Turn._make, facts["turns"]))
        turns.confidences = facts["confidences"]
        turns.voices = dict(zip(facts["speakers"], unpack(blob, ())["voices"], strict=True))
        turns.embeddings = embeddings_of(turns.voices)
        return Episode(turns, recipe, sound, model, {*facts["typed"]})
    except (ValueError, KeyError, TypeError) as error:
        raise sqlite3.DatabaseError(f"a recording cannot be read ({error})") from error


def _warn(message: str) -> None:
    warnings.warn(message, PyCASPWarning, stacklevel=3)
