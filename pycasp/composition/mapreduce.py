"""`pycasp.map`: one function over many items, in this process, in others, or on a cluster.

A job is a stream of outcomes, one for each item, which `map` gathers and reduces in order. The file
ends with repeated sums over files, on which distributed training is built.
"""

import contextlib
import functools
import importlib
import inspect
import itertools
import operator
import os
import reprlib
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from pycasp.backends.threads import thread_count
from pycasp.composition import changes, runners
from pycasp.composition.runners import Options
from pycasp.composition.tasks import Entry, JobSpec, localised, staged, uris_in
from pycasp.composition.workers import Outcome, Payload, attempt, decode, pickled, unpickled
from pycasp.deferral import resolved
from pycasp.errors import BackendError, FallbackWarning, MapError, warn

_Function = Callable[[Any], Any]
_Outcomes = Generator[Outcome, None, None]

_FAILURES_SHOWN = 5
_MANY_ARGUMENTS = 32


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
    if not (reduce is None or _accepts(reduce, 1) or _accepts(reduce, 2)):
        raise ValueError(
            "reduce must be a function of one or two arguments, such as sum or operator.add, not "
            f"{reduce!r}."
        )
    bound, items = _bound(function, keywords), items_in(data)
    if not items and reduce is not None and not _accepts(reduce, 1):
        raise ValueError("There is nothing to reduce, since data is empty.")
    outcomes = _outcomes(bound, items, Options.check(runner, options), is_eager=True)
    results = _values(outcomes, len(items))
    return results if reduce is None else _reduced(reduce, results)


def map_outcomes(
    function: Callable[..., Any],
    data: Iterable[Any],
    *,
    runner: str | None = None,
    options: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> _Outcomes:
    """The same work, as an `Outcome` for each item in the order in which they finish.

    Nothing is kept, and an item's error and warnings are left to the caller. Closing the
    generator stops the job.
    """
    return _outcomes(_bound(function, keywords), items_in(data), Options.check(runner, options))


def _outcomes(
    function: _Function, items: list[Any], options: Options, *, is_eager: bool = False
) -> _Outcomes:
    """`is_eager` promises that none of the user's code runs between one outcome and the next."""
    job = _prepared(function, items), dict(enumerate(items)), options
    stream = _resumed(function, *job, is_eager) if options.resume else _run(*job)
    yield from _reported(stream, len(items), options.progress)


def _reported(stream: _Outcomes, count: int, progress: bool) -> _Outcomes:
    """Add any progress bar, and one warning at the end for all nodes that fell back to NumPy."""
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


def _values(outcomes: _Outcomes, count: int) -> list[Any]:
    """The values in order, after issuing their warnings. Raises MapError if any has failed."""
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


def items_in(data: Iterable[Any]) -> list[Any]:
    if isinstance(data, str | bytes | os.PathLike) or not isinstance(data, Iterable):
        raise ValueError(f"data must hold the items, as in [{reprlib.repr(data)}].")
    return [resolved(item) for item in data]


def _bound(function: Callable[..., Any], keywords: dict[str, Any]) -> _Function:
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


def _accepts(function: Any, n_arguments: int) -> bool:
    """Whether its signature allows so many arguments. Some built-in functions have no signature."""
    try:
        inspect.signature(function).bind(*range(n_arguments))
    except TypeError:
        return False
    except ValueError:
        pass
    return bool(getattr(function, "nin", n_arguments) == n_arguments)  # A ufunc's inputs.


def _reduced(reduce: Callable[..., Any], results: list[Any]) -> Any:
    if _accepts(reduce, 1):
        try:
            return reduce(results)
        except TypeError:
            # One that takes any number of arguments, such as math.gcd, cannot say which it wants.
            if not (results and _accepts(reduce, _MANY_ARGUMENTS)):
                raise
    return functools.reduce(reduce, results)


def _resumed(
    given: _Function, prepared: _Function, items: dict[int, Any], options: Options, is_eager: bool
) -> _Outcomes:
    from pycasp.composition.journal import Journal  # Most jobs do without it.

    assert options.resume is not None
    journal = Journal(options.resume, prepared, items, options.hadoop_command)
    with contextlib.closing(journal):
        journal.adopt_format_1(given)
        left = {}
        for index, item in items.items():
            if (outcome := journal.find(index)) is None:
                left[index] = item
            else:
                yield outcome
        watches = {index: changes.Watch(changes.parts_of(item)) for index, item in left.items()}
        try:
            with contextlib.closing(_run(prepared, left, options)) as outcomes:
                for outcome in outcomes:
                    # To skip an item that the function changes would leave it unchanged.
                    if outcome.error is None and not watches.pop(outcome.index).changed():
                        journal.keep(outcome)
                    yield outcome
        finally:
            if is_eager and left:  # Otherwise the caller may have changed something meanwhile.
                journal.note_side_effects()


def _prepared(function: _Function, items: list[Any]) -> _Function:
    """Add any keywords that the function wants computed once, in the caller, for all the items.

    A function asks for them through its attribute `prepare_map(items, keywords)`.
    """
    if items and isinstance(function, functools.partial) and hasattr(function.func, "prepare_map"):
        return functools.partial(function, **function.func.prepare_map(items, function.keywords))
    return function


def _run(function: _Function, items: dict[int, Any], options: Options) -> _Outcomes:
    n_workers, hadoop = min(options.workers, len(items)), options.hadoop_command
    if not items or options.is_in_process:
        copies = staged([uris_in(item) for item in items.values()], hadoop)
        for own, (index, item) in zip(copies, items.items(), strict=True):
            outcome = attempt(lambda pair: function(localised(*pair)), index, (item, own))
            yield replace(outcome, item=item)
        return
    changes.check_keywords(getattr(function, "keywords", {}))
    in_function: list[Any] = []
    job_spec = JobSpec(
        Payload.of(function, in_function),
        options.timeout,
        options.status_seconds,
        hadoop,
        max(thread_count() // n_workers, 1) if options.is_one_machine else None,
        changes.is_numpy_seeded(),
    )
    sent = changes.SentItems(items, in_function)
    del in_function
    entries = [
        Entry(k, pickled((item, len(sent.parts[k])), f"Item {k}"), uris_in(item))
        for k, item in items.items()
    ]
    answers: Iterator[tuple[int, bytes]]
    if options.runner == "inline":
        answers = runners.run_in_workers(job_spec, entries, n_workers)
    elif options.runner == "dask":
        from pycasp.composition import dask_runner

        answers = dask_runner.run(job_spec, entries, options)
    else:
        answers = runners.run_on_mrjob(job_spec, entries, options)

    left = dict(items)
    lost = BackendError(f"The {options.runner} job ended without this item's result.")
    try:
        with contextlib.closing(answers):  # type: ignore[type-var]
            for index, answer in answers:
                if index in left:  # An engine may run a task twice.
                    yield _brought_back(answer, index, left.pop(index), sent)
    except BackendError as error:
        if len(left) == len(items):
            raise
        lost = error
    yield from (Outcome(index, item, error=lost) for index, item in left.items())


def _brought_back(answer: bytes, index: int, item: Any, sent: changes.SentItems) -> Outcome:
    """A worker answers with the function's value, and with any changes that it made to its item."""
    outcome = decode(answer, index, item, functools.partial(unpickled, parts=sent.parts[index]))
    if outcome.error is not None:
        return outcome
    value, contents = outcome.value
    try:
        sent.apply(index, contents)
    except Exception as error:  # A part's own __setstate__ may raise anything.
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


# Repeated sums over files.

_Visit = Callable[[int, Any], Any]
"""From an item's place and its contents, to something that adds with `+`."""
_Group = list[tuple[int, Any]]


@contextlib.contextmanager
def partitioned(
    load: Callable[[Any], Any], items: list[Any], options: Options
) -> Iterator[Callable[[_Visit], Any]]:
    """Gives a function that adds up a visit to `load(item)` for each item, in their order.

    Dask and Spark keep what is loaded. The others load it again for each total.
    """
    count = options.count_tasks(len(items))
    edges = [len(items) * k // count for k in range(count + 1)]
    groups = [list(enumerate(items[a:b], a)) for a, b in itertools.pairwise(edges)]
    contents = functools.partial(_contents, load, options.hadoop_command)
    if options.runner in ("dask", "spark"):
        cached = importlib.import_module(f"{__package__}.{options.runner}_runner").cached
        with cached(contents, groups, options) as run:
            yield lambda visit: _total(
                _reported(run(functools.partial(_visited, visit)), count, options.progress), count
            )
    else:
        each = replace(options, tasks=count, resume=None)
        yield lambda visit: _total(
            _outcomes(lambda group: _visited(visit, contents(group)), groups, each), count
        )


def _total(outcomes: _Outcomes, count: int) -> Any:
    """A total needs every item, so the first failure is raised as it is."""
    try:
        return _sum(_values(outcomes, count))
    except MapError as failed:
        error = failed.failures[0].error
    raise error


def _sum(values: Iterable[Any]) -> Any:
    return functools.reduce(operator.add, values)


def _contents(
    load: Callable[[Any], Any], hadoop: list[str] | None, group: _Group
) -> Iterator[tuple[int, Any, Any]]:
    copies = staged([uris_in(item) for _, item in group], hadoop)
    for own, (index, item) in zip(copies, group, strict=True):
        with _naming(item):
            loaded = load(localised(item, own))
        yield index, item, loaded


def _visited(visit: _Visit, contents: Iterable[tuple[int, Any, Any]]) -> Any:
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
