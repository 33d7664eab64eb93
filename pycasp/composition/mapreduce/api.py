"""`pycasp.map`, the stream of outcomes that it is made of, and repeated sums over files."""

import contextlib
import functools
import importlib
import inspect
import itertools
import operator
import os
import reprlib
import shlex
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from pycasp.backends.threads import thread_count
from pycasp.composition.mapreduce import changes, engines
from pycasp.composition.mapreduce.options import Options
from pycasp.composition.mapreduce.payload import Payload, localised, pickled, staged, uris_in
from pycasp.composition.mapreduce.task import Entry, JobSpec
from pycasp.composition.mapreduce.worker import Outcome, decode
from pycasp.deferral import resolved
from pycasp.errors import BackendError, FallbackWarning, MapError, warn

Function = Callable[[Any], Any]
Outcomes = Generator[Outcome, None, None]

_FAILURES_SHOWN = 5


Visit = Callable[[int, Any], Any]
"""From an item's place and its contents, to something that adds with `+`."""
Total = Callable[[Visit], Any]
Group = list[tuple[int, Any]]


def map(
    function: Callable[..., Any],
    data: Iterable[Any],
    *,
    runner: str | None = None,
    reduce: Callable[..., Any] | None = None,
    options: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> Any:
    """`[function(item, **keywords) for item in data]`, on the runner "inline", "local",
    "dask", "hadoop" or "spark".

    A `reduce` of two arguments, such as `operator.add`, is folded over the results in order, and
    one of a single argument, such as `sum`, is given their list. If any items fail, the rest are
    still done, and then MapError is raised. docs/clusters.md lists the `options`.
    """
    if not (reduce is None or callable(reduce)):
        raise ValueError(f"reduce must be a function, such as operator.add, not {reduce!r}.")
    bound, items = _bound(function, keywords), items_in(data)
    if not items and reduce is not None and _takes_two(reduce):
        raise ValueError("There is nothing to reduce, since data is empty.")
    outcomes = outcomes_of(bound, items, Options.check(runner, options), is_eager=True)
    results = values_of(outcomes, len(items))
    if reduce is None:
        return results
    return functools.reduce(reduce, results) if _takes_two(reduce) else reduce(results)


def map_outcomes(
    function: Callable[..., Any],
    data: Iterable[Any],
    *,
    runner: str | None = None,
    options: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> Outcomes:
    """The same work, as an `Outcome` for each item in the order in which they finish.

    Nothing is kept, and an item's error and warnings are left to the caller. Closing the
    generator stops the job.
    """
    return outcomes_of(_bound(function, keywords), items_in(data), Options.check(runner, options))


def outcomes_of(
    function: Function, items: list[Any], options: Options, *, is_eager: bool = False
) -> Outcomes:
    """`is_eager` promises that none of the user's code runs between one outcome and the next."""
    job = function, dict(enumerate(items)), options
    stream = _resumed(*job, is_eager) if options.resume else _fresh(*job)
    return watched(stream, len(items), options.progress)


def watched(stream: Outcomes, count: int, progress: bool) -> Outcomes:
    """With any bar, and with one warning at the end for all the nodes that fell back to NumPy."""
    fallbacks: dict[str, Warning] = {}
    with contextlib.closing(stream), contextlib.ExitStack() as stack:
        bar = None
        if progress:
            from tqdm import tqdm

            bar = stack.enter_context(tqdm(total=count, unit="item", leave=False))
        for outcome in stream:
            for warning in outcome.warnings:
                if isinstance(warning, FallbackWarning):
                    fallbacks.setdefault(outcome.node, warning)
            if bar is not None:
                bar.update()
            others = (w for w in outcome.warnings if not isinstance(w, FallbackWarning))
            yield replace(outcome, warnings=tuple(others))
    if fallbacks:
        warn(f"On {', '.join(sorted(fallbacks))}: {fallbacks[min(fallbacks)]}", FallbackWarning)


def values_of(outcomes: Outcomes, count: int) -> list[Any]:
    """In order, with their warnings issued. MapError if any has failed."""
    results: list[Any] = [None] * count
    failures = []
    with contextlib.closing(outcomes):
        for outcome in outcomes:
            results[outcome.index] = outcome.value
            for warning in outcome.warnings:
                warnings.warn(warning, stacklevel=3)
            if outcome.error is not None:
                failures.append(outcome)
    if failures:
        failures.sort(key=lambda failure: failure.index)
        raise MapError(_summary(failures, count), results, failures) from failures[0].error
    return results


def hadoop_command(options: Options) -> list[str] | None:
    given = options.engine.get("hadoop_bin")
    if isinstance(given, os.PathLike):
        return [os.fspath(given)]
    return shlex.split(given) if isinstance(given, str) else given


def items_in(data: Iterable[Any]) -> list[Any]:
    if isinstance(data, str | bytes | os.PathLike) or not isinstance(data, Iterable):
        raise ValueError(f"data must hold the items, as in [{reprlib.repr(data)}].")
    return [resolved(item) for item in data]


def _bound(function: Callable[..., Any], keywords: dict[str, Any]) -> Function:
    if not callable(function):
        raise ValueError(f"The first argument must be a function, not {reprlib.repr(function)}.")
    with contextlib.suppress(ValueError):  # Some built-in functions have no signature.
        try:
            inspect.signature(function, follow_wrapped=False).bind(None, **keywords)
        except TypeError as error:
            raise TypeError(
                f"The function cannot be called with an item and these keywords: {error}. Settings "
                "of map itself, such as progress and timeout, go in options={...}."
            ) from None
    return functools.partial(function, **keywords)


def _takes_two(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return True
    except ValueError:
        pass
    return getattr(function, "nin", 1) == 2  # A NumPy ufunc's signature may not say.


def _resumed(
    function: Function, items: dict[int, Any], options: Options, is_eager: bool
) -> Outcomes:
    from pycasp.composition.mapreduce.journal import Journal  # Most jobs do without it.

    assert options.resume is not None
    prepared = _prepared(function, list(items.values()))
    journal = Journal(options.resume, prepared, items, hadoop_command(options))
    with contextlib.closing(journal):
        journal.adopt_format_1(function)
        left = {}
        for index, item in items.items():
            if (outcome := journal.find(index)) is None:
                left[index] = item
            else:
                yield outcome
        watches = {index: changes.Watch(item) for index, item in left.items()}
        try:
            with contextlib.closing(_run(prepared, left, options)) as outcomes:
                for outcome in outcomes:
                    # To skip an item that the function changes would leave it unchanged.
                    if outcome.error is None and not watches.pop(outcome.index).changes():
                        journal.keep(outcome)
                    yield outcome
        finally:
            if is_eager and left:  # Otherwise the caller may have changed something meanwhile.
                journal.note_side_effects()


def _fresh(function: Function, items: dict[int, Any], options: Options) -> Outcomes:
    yield from _run(_prepared(function, list(items.values())), items, options)


def _prepared(function: Function, items: list[Any]) -> Function:
    """With any more keywords that the function wants worked out once, here, for all the items.

    It asks for that by having a `prepare_map(items, keywords)` that returns them.
    """
    if items and isinstance(function, functools.partial) and hasattr(function.func, "prepare_map"):
        return functools.partial(function, **function.func.prepare_map(items, function.keywords))
    return function


def _run(function: Function, items: dict[int, Any], options: Options) -> Outcomes:
    n_workers, hadoop = min(options.workers, len(items)), hadoop_command(options)
    if not items or (options.runner, options.workers, options.timeout) == ("inline", 1, None):
        yield from engines.run_here(function, items, hadoop)
        return
    threads = max(thread_count() // n_workers, 1) if options.is_one_machine else None
    job_spec = JobSpec(
        Payload.of(function), options.timeout, options.status_seconds, hadoop, threads
    )
    entries = [Entry(k, pickled(item, f"Item {k}"), uris_in(item)) for k, item in items.items()]
    answers: Iterator[tuple[int, bytes]]
    if options.runner == "inline":
        answers = engines.run_in_workers(job_spec, entries, n_workers)
    elif options.runner == "dask":
        from pycasp.composition.mapreduce import dask_runner

        answers = dask_runner.run(job_spec, entries, options)
    else:
        answers = engines.run(job_spec, entries, options)

    left, changed = dict(items), set[int]()
    lost = BackendError(f"The {options.runner} job ended without this item's result.")
    try:
        with contextlib.closing(answers):  # type: ignore[type-var]
            for index, answer in answers:
                if index in left:  # An engine may run a task twice.
                    yield _brought_back(decode(answer, index, left.pop(index)), changed)
    except BackendError as error:
        if len(left) == len(items):
            raise
        lost = error
    yield from (Outcome(index, item, error=lost) for index, item in left.items())


def _brought_back(outcome: Outcome, changed: set[int]) -> Outcome:
    """A worker gives the function's value, and any changes that it made to its item."""
    if outcome.error is not None:
        return outcome
    value, own = outcome.value
    try:
        if own:
            changes.apply(own, outcome.item, changed)
    except ValueError as error:
        return replace(outcome, value=None, error=error)
    return replace(outcome, value=value)


def _summary(failures: list[Outcome], count: int) -> str:
    lines = [f"{len(failures)} of {count} items failed. The others' values are in .results."]
    for failure in failures[:_FAILURES_SHOWN]:
        item, error = failure.item, failure.error
        name = os.fspath(item) if isinstance(item, str | os.PathLike) else reprlib.repr(item)
        lines.append(f"{name}, on {failure.node}: {type(error).__name__}: {error}")
    if len(failures) > _FAILURES_SHOWN:
        lines.append(f"and {len(failures) - _FAILURES_SHOWN} more, in .failures.")
    return "\n  ".join(lines)


@contextlib.contextmanager
def partitioned(load: Callable[[Any], Any], items: list[Any], options: Options) -> Iterator[Total]:
    """Gives a function that adds up a visit to `load(item)` for each item, in their order.

    Dask and Spark keep what is loaded. The others load it again for each total.
    """
    count = options.count_tasks(len(items))
    edges = [len(items) * k // count for k in range(count + 1)]
    groups = [list(enumerate(items[a:b], a)) for a, b in itertools.pairwise(edges)]
    contents = functools.partial(_contents, load, hadoop_command(options))
    if options.runner in ("dask", "spark"):
        module = {"dask": "dask_runner", "spark": "spark"}[options.runner]
        cached = importlib.import_module(f"{__package__}.{module}").cached
        with cached(contents, groups, options) as run:
            yield lambda visit: _total(run(functools.partial(_visited, visit)), count)
    else:
        each = replace(options, tasks=count, resume=None)
        yield lambda visit: _total(
            outcomes_of(lambda group: _visited(visit, contents(group)), groups, each), count
        )


def _total(outcomes: Outcomes, count: int) -> Any:
    """It needs every item, so the first one's failure is the whole story."""
    try:
        return _sum(values_of(outcomes, count))
    except MapError as failed:
        error = failed.failures[0].error
    raise error


def _sum(values: Iterable[Any]) -> Any:
    return functools.reduce(operator.add, values)


def _contents(
    load: Callable[[Any], Any], hadoop: list[str] | None, group: Group
) -> Iterator[tuple[int, Any, Any]]:
    copies = staged([uris_in(item) for _, item in group], hadoop)
    for own, (index, item) in zip(copies, group, strict=True):
        with _naming(item):
            loaded = load(localised(item, own))
        yield index, item, loaded


def _visited(visit: Visit, contents: Iterable[tuple[int, Any, Any]]) -> Any:
    def one(index: int, item: Any, loaded: Any) -> Any:
        with _naming(item):
            return visit(index, loaded)

    return _sum(itertools.starmap(one, contents))


@contextlib.contextmanager
def _naming(item: Any) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        if str(item) in str(error):
            raise
        kind = OSError if isinstance(error, OSError) else ValueError
        raise kind(f"{item}: {error}") from error
