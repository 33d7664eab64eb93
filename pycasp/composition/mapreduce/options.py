"""The settings of one map: its arguments over the configuration's, checked."""

import contextlib
import importlib.util
import math
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple

from pycasp import config
from pycasp.backends.threads import thread_count
from pycasp.errors import BackendError, ConfigurationError, how_to_install

RUNNERS = ("inline", "local", "dask", "hadoop", "spark")

_ITEMS_WORTH_A_TASK = 32  # A task takes most of a second to start.
_MAX_TASKS_PER_WORKER = 4  # More than one, so that a worker with quick items takes on others.


class Scheduler(NamedTuple):
    """How to reach a Dask scheduler."""

    address: str
    security: Any = None
    """The credentials of the user's client or cluster. With None, Dask's configuration has them."""


@dataclass(frozen=True)
class Options:
    runner: str
    engine: dict[str, Any]
    """mrjob's own."""
    workers: int
    tasks: int | None
    timeout: float | None
    status_seconds: float
    progress: bool
    resume: Path | None
    address: Scheduler | None

    @classmethod
    def check(cls, runner: str | None, given: Mapping[str, Any] | None) -> "Options":
        if not isinstance(given, Mapping | None):
            raise ConfigurationError(f"options must be a dictionary, not {given!r}.")
        configured = config.map_options()
        if "resume" in configured:
            raise ConfigurationError("resume names one batch's file, so give it in options=.")
        values = {k: v for k, v in {**configured, **(given or {})}.items() if v is not None}
        name = str(values.pop("runner", "inline") if runner is None else runner).strip().lower()
        values.pop("runner", None)
        if name not in RUNNERS:
            raise ConfigurationError(f"Unknown runner {name!r}. {config.suggest(name, RUNNERS)}")
        if name != "inline":
            _require("distributed" if name == "dask" else "mrjob", name)
        if name == "spark":
            _require("pyspark", name)

        usual = 1 if name == "inline" else values.pop("num_cores", "auto")
        workers, resume = values.pop("workers", usual), values.pop("resume", None)
        if not isinstance(resume, str | os.PathLike | None):
            raise ConfigurationError(f"resume must name a file to keep results in, not {resume!r}.")
        return cls(
            name,
            workers=thread_count()
            if workers == "auto"
            else _positive("workers", workers, Integral),
            tasks=_positive("tasks", values.pop("tasks", None), Integral),
            timeout=_positive("timeout", values.pop("timeout", None), Real),
            status_seconds=_positive("status_seconds", values.pop("status_seconds", 30), Real),
            progress=bool(values.pop("progress", False)),
            resume=None if resume is None else Path(resume),
            address=_scheduler(values.pop("address", None)),
            engine=_for_mrjob(name, values),
        )

    @property
    def is_one_machine(self) -> bool:
        return self.runner in ("inline", "local") or (self.runner == "dask" and not self.address)

    def count_tasks(self, n_items: int) -> int:
        if self.is_one_machine:
            rounds = math.ceil(n_items / (self.workers * _ITEMS_WORTH_A_TASK))
            usual = self.workers * min(rounds, _MAX_TASKS_PER_WORKER)
        else:  # The cluster's size is unknown. With more items there are more tasks, and longer.
            usual = math.ceil(2 * math.sqrt(n_items))
        return min(self.tasks or usual, n_items)


def _require(module: str, runner: str) -> None:
    if importlib.util.find_spec(module) is None:
        extra = runner if runner in ("dask", "spark") else "cluster"
        raise BackendError(f"The {runner} runner needs {module}. {how_to_install(extra)}")


def _scheduler(given: Any) -> Scheduler | None:
    """By default, that of the program's own client, as it is for Dask's collections."""
    dask = sys.modules.get("distributed")
    if given is None and dask:
        with contextlib.suppress(ValueError):
            given = dask.default_client()
    if isinstance(given, str | None):
        return Scheduler(given) if given else None
    if dask and isinstance(given, dask.Client):
        if given.scheduler is None:
            raise ConfigurationError("The Dask client is not connected. Give one that is open.")
        return Scheduler(given.scheduler.address, given.security)
    if not isinstance(address := getattr(given, "scheduler_address", None), str):
        raise ConfigurationError(
            f"address must be a Dask client, a cluster, or like 'tcp://node:8786', not {given!r}."
        )
    return Scheduler(address, getattr(given, "security", None))


def _positive(name: str, value: Any, kind: type) -> Any:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, kind) or not 0 < float(value) < math.inf:  # type: ignore[arg-type]
        what = "a whole number" if kind is Integral else "a number of seconds"
        raise ConfigurationError(f"The option {name} must be {what} above 0, not {value!r}.")
    return int(value) if kind is Integral else float(value)  # type: ignore[call-overload, arg-type]


def _for_mrjob(runner: str, values: dict[str, Any]) -> dict[str, Any]:
    """Options of any runner are allowed, so that one configuration serves them all."""
    known = [field.name for field in fields(Options) if field.name != "engine"]
    if values and importlib.util.find_spec("mrjob"):
        from mrjob.options import _RUNNER_OPTS

        known += _RUNNER_OPTS
    for key in values:
        if key not in known:
            advice = config.suggest(str(key), known, otherwise="See docs/clusters.md.")
            raise ConfigurationError(f"Unknown option {key!r} for the {runner} runner. {advice}")
    return values
