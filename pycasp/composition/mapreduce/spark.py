"""What runs in Spark's executors."""

from collections.abc import Iterator
from typing import Any

from pycasp.composition.mapreduce import task


def run_task(orders: Any, line: str) -> Iterator[str]:
    """`orders` are a broadcast of their text."""
    return task.run(task.from_text(orders.value), line, *_granted())


def _granted() -> tuple[int, list[str] | None]:
    """This task's cores and any GPUs."""
    from pyspark import TaskContext

    context = TaskContext.get()
    assert context is not None
    gpus = context.resources().get("gpu")
    return max(int(context.cpus()), 1), None if gpus is None else list(gpus.addresses)
