"""Turns in Praat's TextGrid and ELAN's EAF, which have a tier of intervals for each speaker."""

import mimetypes
import re
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from pycasp.io.rttm import Turn

Tier = tuple[str, list[Turn]]
"""Its name and its intervals, whose `speaker` is their text."""

# Such a tier has everyone's turns, and their texts are the names.
_SHARED = re.compile(r"speakers?|turns?|diari[sz]ation|labels?|default", re.IGNORECASE)


def parse_textgrid(text: str, name: str) -> list[Turn]:
    from praatio.utilities import errors, textgrid_io

    try:
        grid = textgrid_io.parseTextgridStr("\n".join(text.strip().splitlines()) + "\n", True)
        tiers = [
            (tier["name"], [Turn(float(a), float(b), label) for a, b, label in tier["entries"]])
            for tier in grid["tiers"]
            if tier["class"] == "IntervalTier"
        ]
    except (errors.PraatioException, LookupError, ValueError):
        raise ValueError(f"{name} is a damaged TextGrid. Save it again from Praat.") from None
    # praatio takes whatever is there.
    promised = re.search(r"<exists>\s+(?:size = )?(\d+)", text)
    n_intervals = sum(map(int, re.findall(r"(?m)^\s*intervals: size = (\d+)", text)))
    if n_intervals > sum(len(own) for _, own in tiers) or (
        promised and int(promised[1]) > len(grid["tiers"])
    ):
        raise ValueError(f"{name} is cut short. Save it again from Praat.")
    return _turns([(tier, [turn for turn in own if turn.speaker]) for tier, own in tiers])


def format_textgrid(turns: Sequence[Turn]) -> str:
    from praatio.utilities import textgrid_io

    span = {"xmin": 0, "xmax": max((turn.end for turn in turns), default=0) or 1}
    tiers = [
        {"class": "IntervalTier", "name": name, "entries": own, **span}
        for name, own in _tiers(turns) or [("speakers", [])]
    ]
    return str(textgrid_io.getTextgridAsStr({"tiers": tiers, **span}, "long_textgrid", True))


def parse_eaf(text: str, name: str) -> list[Turn]:
    """A tier's participant, if it has one, is its speaker. Dependent tiers only add to others."""
    from pympi import Eaf

    with tempfile.TemporaryDirectory() as folder:  # pympi reads nothing but a path.
        copy = Path(folder, "turns.eaf")
        copy.write_text(re.sub(r"^\s*<\?xml.*?\?>", "", text), "utf-8")
        try:
            document = Eaf(copy, suppress_version_warning=True)
            tiers = [
                (facts.get("PARTICIPANT") or tier, document.get_annotation_data_for_tier(tier))
                for tier in document.get_tier_names()
                if not (facts := document.get_parameters_for_tier(tier)).get("PARENT_REF")
            ]
            return _turns(
                [(tier, [Turn(a / 1000, b / 1000, c) for a, b, c in own]) for tier, own in tiers]
            )
        except Exception:  # It raises a bare Exception, among others.
            raise ValueError(f"{name} is a damaged ELAN file. Save it again from ELAN.") from None


def format_eaf(turns: Sequence[Turn], media: Path | str | None) -> str:
    from pympi import Elan

    document = Elan.Eaf(author="")
    if isinstance(media, Path):
        kind = mimetypes.guess_type(media)[0] or "unknown"
        document.add_linked_file(media.absolute().as_uri(), mimetype=kind)
    if tiers := _tiers(turns):
        document.remove_tier("default")
    for name, own in tiers:
        document.add_tier(name)
        for start, end, speaker in own:
            document.add_annotation(name, round(start * 1000), round(end * 1000), speaker)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{Elan.to_string(document).strip()}\n'


def _tiers(turns: Iterable[Turn]) -> list[Tier]:
    """A tier's intervals cannot be empty or overlap, so a speaker may need a second tier."""
    turns = [turn for turn in sorted(turns) if turn.start < turn.end]
    tiers: dict[str, list[Turn]] = {turn.speaker: [] for turn in turns}
    for turn in turns:
        name = turn.speaker
        while (own := tiers.setdefault(name, [])) and own[-1].end > turn.start:
            name += "+"
        own.append(turn)
    return list(tiers.items())


def _turns(tiers: Sequence[Tier]) -> list[Turn]:
    """A text is what was said, unless it is the name of a tier or lies in a shared tier."""
    names = {name.strip() for name, _ in tiers}
    return sorted(
        Turn(start, end, text if text in names or (text and _SHARED.fullmatch(name)) else name)
        for name, intervals in tiers
        for start, end, text in intervals
    )
