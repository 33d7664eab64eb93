"""Files that are visited again and again, each time to add up a function of their contents."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from pycasp.composition.mapreduce.api import Outcomes, hadoop_command, outcomes_of, values_of
from pycasp.composition.mapreduce.options import Options
from pycasp.composition.mapreduce.staging import localised, staged, uris_in
from pycasp.errors import MapError

Visit = Callable[[int, Any], Any]
"""From an item's place and its contents, to something that adds with `+`."""
Total = Callable[[Visit], Any]
Group = list[tuple[int, Any]]


@contextlib.contextmanager
def partitioned(load: Callable[[Any], Any], items: list[Any], options: Options) -> Iterator[Total]:
    """Gives a function that adds up a visit to `load(item)` for each item, in their order.

    Spark keeps what is loaded. Every other runner loads it again for each total.
    """
    count = options.count_tasks(len(items))
    edges = [len(items) * k // count for k in range(count + 1)]
    groups = [list(enumerate(items[a:b], a)) for a, b in itertools.pairwise(edges)]
    contents = functools.partial(_contents, load, hadoop_command(options))
    if options.runner == "spark":
        from pycasp.composition.mapreduce.session import cached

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
