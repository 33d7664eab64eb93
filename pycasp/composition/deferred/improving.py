"""Making a batch cheaper before it runs."""

from collections import Counter
from collections.abc import Sequence

from pycasp.composition import pipeline
from pycasp.composition.deferred.tasks import Cell, Task

Chain = list[Task]
"""Tasks that run one after the other, in one place. To Dask they are one."""


def chains(tasks: Sequence[Task]) -> list[Chain]:
    """A task joins the only one that it awaits, if no other awaits that. A user's stays alone."""
    left = _fused(tasks)
    awaited = {number: awaited_by(task) & left.keys() for number, task in left.items()}
    n_followers = Counter(k for own in awaited.values() for k in own)
    by_last: dict[int, Chain] = {}
    for number, task in left.items():
        chain = []
        if len(awaited[number]) == 1 and n_followers[k := min(awaited[number])] == 1:
            chain = by_last.pop(k) if _is_ordinary(task) and _is_ordinary(left[k]) else []
        by_last[number] = [*chain, task]
    return list(by_last.values())


def awaited_by(task: Task) -> set[int]:
    return {k for part in (*task.fused, task) for k in part.record.after}


def _is_ordinary(task: Task) -> bool:
    return not (task.operation.is_users or task.operation.takes_every_core)


def _fused(tasks: Sequence[Task]) -> dict[int, Task]:
    """A compiled function whose result only the next one has is run in that one's kernel."""
    left = {task.record.number: task for task in tasks}
    for task in filter(_may_fuse, tasks):
        last = task.given.parts[1].parts[-1]
        if type(last) is Cell and last.n_readers == 1 and not last.is_held:
            earlier = left.get(last.maker)
            if earlier is not None and _may_fuse(earlier):
                del left[last.maker]
                task.fused, earlier.fused = [*earlier.fused, earlier], []
    return left


def _may_fuse(task: Task) -> bool:
    """Its input must be its last positional argument, as a Pipeline's stage's is."""
    return pipeline.may_fuse(task.operation.function) and len(task.given.parts[1].parts) > 1
