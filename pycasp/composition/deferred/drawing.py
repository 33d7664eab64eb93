"""A picture of a block's tasks. It needs the extra `plot`."""

import io
import os
from collections.abc import Sequence
from pathlib import Path

from pycasp.composition.deferred.tasks import Record
from pycasp.errors import BackendError, how_to_install

_MAX_ARROWS, _MAX_KINDS = 300, 10


def draw(records: Sequence[Record], path: str | os.PathLike[str]) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise BackendError(f"Drawing needs matplotlib. {how_to_install('plot')}") from None
    ran = {record.number: record for record in records if record.worker}
    zero = min((record.start for record in ran.values()), default=0)
    lanes = sorted({_lane(record) for record in ran.values()})
    kinds: dict[str, list[Record]] = {}
    for record in ran.values():
        kinds.setdefault(
            f"{record.name}, {Path(record.site.file).name}:{record.site.line}", []
        ).append(record)

    figure = Figure(
        (11, 1.6 + 0.6 * len(lanes) + 0.1 * min(len(kinds), _MAX_KINDS)), layout="constrained"
    )
    axes = figure.add_subplot()

    def place(record: Record, time: float) -> tuple[float, int]:
        return 1e3 * (time - zero), lanes.index(_lane(record))

    for k, (kind, own) in enumerate(kinds.items()):
        starts, rows = zip(*(place(record, record.start) for record in own), strict=True)
        widths = [1e3 * (record.end - record.start) for record in own]
        label = f"{kind} ({len(own)})".replace("$", r"\$").lstrip("_") if k < _MAX_KINDS else None
        axes.barh(rows, widths, 0.5, left=starts, label=label, edgecolor="white", linewidth=0.5)
    uses = [(ran[k], record) for record in ran.values() for k in record.after if k in ran]
    for maker, user in uses if len(uses) <= _MAX_ARROWS else []:
        arrow = {"arrowstyle": "->", "color": "0.25", "linewidth": 0.6, "alpha": 0.6}
        axes.annotate("", place(user, user.start), place(maker, maker.end), arrowprops=arrow)
    axes.set_yticks(range(len(lanes)), lanes)
    axes.set(xlabel="milliseconds", title=f"{len(records)} calls in {len(ran)} tasks")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    if kinds:
        figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(picture := io.BytesIO(), format=Path(path).suffix[1:].lower() or "png")
    Path(path).write_bytes(picture.getvalue())


def _lane(record: Record) -> str:
    return f"{record.worker}, on {record.device}" if record.device else record.worker
