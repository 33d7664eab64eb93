"""Turns in Praat's TextGrid and ELAN's EAF, which have a tier of intervals for each speaker."""

import math
import mimetypes
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, TypeVar
from urllib.parse import unquote
from xml.etree import ElementTree

from pycasp.errors import warn
from pycasp.io.rttm import Turn

Tier = tuple[str, list[Turn]]
"""Its name and its intervals, whose `speaker` is their text."""

_Value = TypeVar("_Value", str, float)

# Such a tier has everyone's turns, and their texts are the names.
_SHARED = re.compile(r"speakers?|turns?|diari[sz]ation|labels?|default", re.IGNORECASE)
# What Praat's detectors of silence and of speech call their tiers, and their intervals.
_DETECTED = {"silences", "vad", "speech activity"}
_SILENT, _SOUNDING = {"silent", "silence", "nonspeech", "non-speech"}, {"sounding", "speech"}

# By Praat's manual, a file's data are its quoted texts and the numbers that stand free. All else is
# a comment, so the long form and the short one are the same.
_DATUM = re.compile(r'"((?:[^"]|"")*)"|!.*|(?<![^\s=])([-+]?\d*\.?\d+\.?(?:[eE][-+]?\d+)?)(?!\S)')


def textgrid_data(text: str) -> Iterator[Any]:
    """Its numbers and its texts, in order."""
    for found in _DATUM.finditer(text):
        if found.lastindex:
            yield float(found[2]) if found[2] else found[1].replace('""', '"')


def parse_textgrid(text: str, name: str) -> list[Turn]:
    data = textgrid_data(text)

    def take(kind: type[_Value]) -> _Value:
        if (value := next(data, None)) is None:
            raise ValueError(f"{name} is cut short. Save it again from Praat.")
        if not isinstance(value, kind) or value in (math.inf, -math.inf):
            raise damaged
        return value

    damaged = ValueError(f"{name} is a damaged TextGrid. Save it again from Praat.")
    if (take(str), take(str))[1] != "TextGrid":
        raise damaged
    take(float), take(float)
    tiers: list[Tier] = []
    for _ in range(0 if text.rstrip().endswith("<absent>") else int(take(float))):
        kind, tier, _, _, count = take(str), take(str), take(float), take(float), int(take(float))
        if kind == "IntervalTier":
            own = [Turn(take(float), take(float), take(str).strip()) for _ in range(count)]
            tiers.append((tier, [turn for turn in own if turn.speaker]))
        else:
            for _ in range(count):
                take(float), take(str)
    if next(data, None) is not None:  # It has more than its counts say.
        raise damaged
    return _turns(tiers)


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
    try:
        document = ElementTree.fromstring(re.sub(r"^\s*<\?xml.*?\?>", "", text))
        origin, slots, tiers = eaf_origin(document, name), _slots(document), list[Tier]()
        for tier in document.iterfind("TIER"):
            intervals = [
                Turn(
                    (slots[each.attrib["TIME_SLOT_REF1"]] + origin) / 1000,
                    (slots[each.attrib["TIME_SLOT_REF2"]] + origin) / 1000,
                    each.findtext("ANNOTATION_VALUE", "").strip(),
                )
                for each in tier.iterfind("ANNOTATION/ALIGNABLE_ANNOTATION")
            ]
            if not tier.get("PARENT_REF"):
                tiers.append((tier.get("PARTICIPANT") or tier.attrib["TIER_ID"], intervals))
    except (ElementTree.ParseError, KeyError, ValueError):
        raise ValueError(f"{name} is a damaged ELAN file. Save it again from ELAN.") from None
    return _turns(tiers)


def eaf_origin(document: ElementTree.Element, name: str) -> int:
    """The millisecond of the recording at which ELAN's own clock starts."""
    origins = {
        PureWindowsPath(unquote(each.get("MEDIA_URL", ""))): int(each.get("TIME_ORIGIN") or 0)
        for each in document.iterfind("HEADER/MEDIA_DESCRIPTOR")
    }
    if len(set(origins.values())) < 2:
        return next(iter(origins.values()), 0)
    media = min(origins, key=lambda each: each.stem != Path(name).stem)
    warn(f"The files that {name} links start at different times. Its turns follow {media.name}.")
    return origins[media]


def _slots(document: ElementTree.Element) -> dict[str, float]:
    """In milliseconds. As in ELAN, those with no time lie evenly between their neighbours."""
    slots = document.findall("TIME_ORDER/TIME_SLOT")
    times, last = [0.0] * len(slots), -1
    for k, slot in enumerate(slots):
        if (value := slot.get("TIME_VALUE")) is None:
            times[k] = times[max(last, 0)]
            continue
        times[k] = float(value)
        for j in range(last + 1, k):
            times[j] += (times[k] - times[j]) * (j - last) / (k - last)
        last = k
    return {slot.attrib["TIME_SLOT_ID"]: time for slot, time in zip(slots, times, strict=True)}


def format_eaf(turns: Sequence[Turn], media: Path | str | None, folder: Path | None) -> str:
    """`folder` is where the file will lie. Without it, that is taken to be beside the media."""
    from pympi import Elan

    document = Elan.Eaf(author="")
    if isinstance(media, Path) and str(media := media.absolute()).isprintable():
        try:
            relative = Path(os.path.relpath(media, folder or media.parent)).as_posix()
        except ValueError:  # They are on different drives of Windows.
            relative = media.name
        kind = "audio/x-wav" if media.suffix.lower() == ".wav" else mimetypes.guess_type(media)[0]
        document.add_linked_file(
            f"file:///{media.as_posix().removeprefix('/')}",  # ELAN does not decode %20.
            relative if relative.startswith("../") else f"./{relative}",
            kind or "audio/*",
        )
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
    people = [(name, own) for name, own in tiers if not _is_detected(name, own)]
    tiers = people if any(own for _, own in people) else tiers
    tiers = [(name, _sounding(name, own)) for name, own in tiers]
    names = {name.strip() for name, _ in tiers}
    return sorted(
        Turn(
            max(start, 0),
            end,
            text if text in names or (text and _SHARED.fullmatch(name)) else name,
        )
        for name, intervals in tiers
        for start, end, text in intervals
        if end > 0 or start >= 0  # The others are before the recording.
    )


def _says_only_whether(name: str, intervals: list[Turn]) -> bool:
    """Whether the tier marks speech and silence. One that we wrote has its name for each text."""
    texts = {turn.speaker for turn in intervals}
    return texts != {name.rstrip("+")} and set(map(str.casefold, texts)) <= _SILENT | _SOUNDING


def _is_detected(name: str, intervals: list[Turn]) -> bool:
    return name.casefold() in _DETECTED and _says_only_whether(name, intervals)


def _sounding(name: str, intervals: list[Turn]) -> list[Turn]:
    if not _says_only_whether(name, intervals):
        return intervals
    return [turn for turn in intervals if turn.speaker.casefold() in _SOUNDING]
