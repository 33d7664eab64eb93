"""What is needed only to read speaker stores that earlier releases wrote."""

import functools
import sqlite3
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pycasp_apps.common.database import version_of
from pycasp_apps.speech.embeddings import has_digital_silence
from pycasp_apps.speech.frames import RATE, Frames
from pycasp_apps.verification.neural import Neural
from pycasp_apps.verification.pieces import CEPSTRAL, NETWORK, Voice
from pycasp_apps.verification.verifier import Method

# Formats 1 and 2 lacked these tables.
_NEW_IN_3 = (
    "TABLE method (name TEXT NOT NULL)",
    "TABLE sources (name TEXT, digest TEXT, source TEXT NOT NULL, PRIMARY KEY (name, digest))",
    "TABLE records (kind TEXT, model TEXT, name TEXT, arrays BLOB NOT NULL, "
    "PRIMARY KEY (kind, model, name))",
)
# Their voiceprints let in impostors who shared a channel, so they are wiped and made anew.
TO_3 = (
    "PRAGMA secure_delete = ON",
    "ALTER TABLE speakers RENAME TO old",
    "CREATE TABLE speakers (name TEXT PRIMARY KEY, seconds REAL NOT NULL)",
    "INSERT INTO speakers SELECT name, seconds FROM old",
    "DROP TABLE old",
    *(f"CREATE {table}" for table in _NEW_IN_3),
)


def add_missing_tables(database: sqlite3.Connection) -> None:
    """Let an older store be read without an upgrade, as if the newer tables were empty."""
    if version_of(database) < 3:
        for table in _NEW_IN_3:
            database.execute(f"CREATE TEMP {table}")


class NeuralFromCepstra(Neural):
    """Formats 1 and 2 kept only cepstra, so all the network's input is estimated from those."""

    front_end = CEPSTRAL

    def _embed(self, stretches: Iterable[Frames]) -> list[Frames]:
        return super()._embed(map(banks_from, stretches))


def banks_from(spectra: Frames) -> Frames:
    """The network's filter banks, estimated from `CEPSTRAL`'s spectra."""
    weights, offsets = _kriging()
    return np.asarray(spectra @ weights + offsets, np.float32)


@functools.cache
def _kriging() -> tuple[Frames, Frames]:
    """The best linear estimate, if log power is alike at nearby frequencies."""
    hertz = np.fft.rfftfreq(512, 1 / RATE)

    def triangles(centres: Frames) -> Frames:
        edges = np.concatenate([[20], centres, [RATE / 2]])
        return np.array([np.interp(hertz, edges, row) for row in np.eye(len(edges))[1:-1]])

    filters = np.vstack([*map(triangles, np.split(CEPSTRAL.hertz, 2)), triangles(NETWORK.hertz)])
    areas, n_known = filters.sum(axis=1), len(CEPSTRAL.hertz)
    known, wanted = np.split(filters / areas[:, None], [n_known])
    covariances = known @ np.exp(-abs(hertz[:, None] - hertz) / 250)
    weights = np.linalg.solve(covariances @ known.T + np.eye(n_known) / 100, covariances @ wanted.T)
    weights /= weights.sum(axis=0)  # So that loudness only adds a constant.
    return weights, np.log(areas[n_known:]) - np.log(areas[:n_known]) @ weights


class Floored(NamedTuple):
    """A record beside a voiceprint, which says that any digital silence was floored for it."""

    is_floored: bool = True


def needs_no_floor(method: Method, voices: Iterable[Voice]) -> bool:
    """Whether a neural voiceprint without a `Floored` record is still right for this speech."""
    assert isinstance(method, Neural)
    return not any(has_digital_silence(method.front_end.of_voice(voice)) for voice in voices)
