"""Giving a batch of tasks to Dask's threaded scheduler, and waiting for one of them."""

import functools
import math
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from pycasp.backends import threads
from pycasp.composition.deferred import improving
from pycasp.composition.deferred.helpers import helpers
from pycasp.composition.deferred.improving import Chain
from pycasp.composition.deferred.performing import perform
from pycasp.composition.deferred.tasks import Cell, Task


class Runner:
    """One batch at a time, beside the program, which so stays open to Ctrl-C."""

    def __init__(self) -> None:
        self.n_cores = threads.thread_count()
        self._pool = ThreadPoolExecutor(self.n_cores, "thread")
        self._changed = threading.Condition()
        self._cores = threads.Cores(self.n_cores)
        self._batch: threading.Thread | None = None
        self._awaited: Task | None = None

    def start(self, tasks: Sequence[Task]) -> None:
        if self._batch is not None:
            self._batch.join()
        self._cores = threads.Cores(self.n_cores)
        self._batch = threading.Thread(
            target=self._run, args=(improving.chains(tasks), self._cores), daemon=True
        )
        self._batch.start()

    def wait(self, task: Task) -> None:
        if not task.is_done:
            with self._changed:
                self._awaited = task
                self._changed.wait_for(lambda: task.is_done)
                self._awaited = None

    def cancel(self, *, wait: bool) -> None:
        """No more tasks begin, and those that have begun stop at their next kernel."""
        self._cores.is_cancelled, batch, self._batch = True, self._batch, None
        if wait and batch is not None:
            batch.join()

    def close(self) -> None:
        self.cancel(wait=True)
        self._pool.shutdown(wait=False)

    def _run(self, chains: list[Chain], cores: threads.Cores) -> None:
        from dask import threaded
        from dask.task_spec import Task as DaskTask, TaskRef

        first_failure, n_left = math.inf, len(chains)

        def run(chain: Chain, *_: None) -> None:
            nonlocal first_failure, n_left
            worker = threading.current_thread().name.replace("_", " ")
            if chain[0].record.number < first_failure and not cores.is_cancelled:
                with cores.task(chain[0].operation.takes_every_core):
                    # The only chain that is left can have all the cores, if it stays here.
                    if n_left == 1 or not helpers.perform(chain, worker):
                        share = threads.shared_cores.get()
                        for task in chain:
                            task.context.run(threads.shared_cores.set, share)
                            task.context.run(perform, task, worker)
                            if task.error is not None:
                                first_failure = min(first_failure, task.record.number)
                                break
                if len(chains) > 2 * self.n_cores:
                    helpers.note(chain)
            n_left -= 1
            self._finish(chain)

        keys = {chain[-1].record.number: _key(chain[0].record.number) for chain in chains}
        graph = {}
        for chain, key in zip(chains, keys.values(), strict=True):
            before = (TaskRef(keys[k]) for k in improving.awaited_by(chain[0]) if k in keys)
            graph[key] = DaskTask(key, functools.partial(run, chain), *before)
        try:
            helpers.begin(self.n_cores)
            with threads.blas_threads(1):
                threaded.get(graph, list(graph), pool=self._pool)
        except BaseException as error:  # Or the program would wait for ever.
            for chain in (chain for chain in chains if not chain[0].is_done):
                (chain[0].fused or chain)[0].error = error
                self._finish(chain)
        helpers.end()

    def _finish(self, chain: Chain) -> None:
        with self._changed:
            for each in (each for task in chain for each in (*task.fused, task)):
                each.given, each.inputs, each.result = None, [], Cell()  # So they can be freed.
                each.is_done = True
            if self._awaited is not None and self._awaited.is_done:
                self._changed.notify_all()


def _key(number: int) -> str:
    """Among equals, Dask takes the greatest key first, and the program needs its earliest call."""
    return f"task-{10**12 - 1 - number}"
