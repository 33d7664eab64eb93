"""A progress bar on standard error, for those who ask for one."""

import contextlib
from collections.abc import Callable, Iterator

Advance = Callable[[int], object]
"""Called with the number of rows that have just been visited."""


def unwatched(n_rows: int) -> None:
    pass


@contextlib.contextmanager
def progress_bar(wanted: bool, title: str, most_rows: int) -> Iterator[Advance]:
    if not wanted:
        yield unwatched
        return
    from tqdm import tqdm

    with tqdm(desc=title, total=most_rows, unit="rows", unit_scale=True) as bar:
        yield bar.update
        bar.total = bar.n  # A fit that settles early is complete all the same.
