"""Timing candidates against each other, and keeping the winner for one machine."""

import hashlib
import json
import math
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from pycasp.jit.cache import Cache

Seconds = Mapping[str, float]
"""Each candidate's shortest time, by its name."""

_MIN_ROUNDS, _MAX_ROUNDS = 5, 40
_ENOUGH_SECONDS, _PLENTY_SECONDS = 1.0, 20.0
_MAX_SLOWDOWN = 1.5  # A trial that takes this many times as long as the best is dropped.


def time_trials(trials: Mapping[str, Callable[[], object]]) -> Seconds:
    """Time the trials in turn, so that a busy moment affects all alike, and drop the slow ones."""
    seconds = dict.fromkeys(trials, math.inf)
    running, began = list(trials), time.perf_counter()
    for rounds in range(1, _MAX_ROUNDS + 1):
        for name in running:
            start = time.perf_counter()
            trials[name]()
            seconds[name] = min(seconds[name], time.perf_counter() - start)
        if rounds >= 3:
            limit = _MAX_SLOWDOWN * min(seconds.values())
            running = [name for name in running if seconds[name] < limit]
        enough = _ENOUGH_SECONDS if rounds >= _MIN_ROUNDS else _PLENTY_SECONDS
        if rounds > 1 and time.perf_counter() - began > enough:
            break
    return seconds


class Record(NamedTuple):
    """The outcome of tuning one problem. Problems and candidates are known by their names."""

    problem: str
    winner: str
    reason: str
    seconds: Seconds


class Records:
    """One machine's records, in a cache that other machines may share.

    Each is a small JSON file. A damaged record is treated as missing.
    """

    def __init__(self, cache: Cache, machine: object) -> None:
        self._cache, self._machine = cache, _digest(repr(machine))

    def find(self, problem: str) -> Record | None:
        record = self._parse(self._cache.read_note(self._name(problem)))
        return record if record and record.problem == problem else None

    def every(self) -> list[Record]:
        records = filter(None, map(self._parse, self._cache.notes("tuning")))
        return sorted(records, key=lambda record: record.problem)

    def keep(self, record: Record) -> None:
        text = json.dumps({"machine": self._machine, **record._asdict()}, indent=1)
        self._cache.write_note(self._name(record.problem), text + "\n")

    def _name(self, problem: str) -> str:
        return f"tuning-{_digest(self._machine + problem)}"

    def _parse(self, text: str) -> Record | None:
        try:
            fields = json.loads(text)
            seconds = {name: float(value) for name, value in fields["seconds"].items()}
            if fields["machine"] == self._machine and fields["winner"] in seconds:
                problem, reason = str(fields["problem"]), str(fields["reason"])
                return Record(problem, fields["winner"], reason, seconds)
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
            pass
        return None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:24]
