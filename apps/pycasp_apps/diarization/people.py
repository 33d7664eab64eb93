"""One label for each person, over many recordings."""

import itertools
from collections.abc import Iterable, Mapping
from typing import TypeVar

from pycasp import Turn, single_threaded_blas
from pycasp.io import Diarization
from pycasp_apps.common.turns import LINKED_PREFIX, is_anonymous, is_linked
from pycasp_apps.speech.linking import People

_Id = TypeVar("_Id")


def link(results: Mapping[_Id, Iterable[Turn]]) -> dict[_Id, Diarization]:
    """Give each person the same label in all these results of `diarize`, which are not changed.

    People are called `person_1`, `person_2`, ... as they first appear. A speaker who already has a
    name or such a label keeps it, and passes it on to the same voice in the other recordings. So
    linking again, with more recordings, renames nobody. Two speakers of one recording are never
    joined, and nor are two voices that are in doubt.
    """
    if not isinstance(results, Mapping):
        raise ValueError("link takes a dictionary of results, as in link({'monday': turns}).")
    copies = {id: Diarization.of(turns) for id, turns in results.items()}
    unlinked = [id for id, own in copies.items() if any(is_local(x.speaker) for x in own)]
    # Only a result in which nobody speaks alone has confidences but no voices.
    if deaf := [id for id in unlinked if not copies[id].voices and not copies[id].confidences]:
        raise ValueError(
            f"The result for {deaf[0]!r} has no voices to compare. Give what `diarize` returned "
            "with the neural method, and not turns from a file or from another method."
        )
    return linked(copies)


def linked(results: Mapping[_Id, Diarization]) -> dict[_Id, Diarization]:
    """Like `link`, but a speaker who has no voice is simply a person of their own."""
    labels = {turn.speaker for turns in results.values() for turn in turns}
    last = max((int(x.removeprefix(LINKED_PREFIX)) for x in labels if is_linked(x)), default=0)
    new_labels = (f"{LINKED_PREFIX}{n}" for n in itertools.count(last + 1))
    people, found = People[str](), {}
    for turns in results.values():
        people.add({name: voice for name, voice in turns.voices.items() if not is_local(name)})
    with single_threaded_blas():
        for id, turns in results.items():
            present = dict.fromkeys(turn.speaker for turn in sorted(turns))
            voices = {x: turns.voices[x] for x in present if is_local(x) and x in turns.voices}
            names = people.owners(voices, present)
            names |= {x: next(new_labels) for x in present if is_local(x) and x not in names}
            people.add({names[label]: voice for label, voice in voices.items()})
            found[id] = turns.renamed(names)
    return found


def is_local(label: str) -> bool:
    """Whether the label means nothing outside its own recording."""
    return is_anonymous(label) and not is_linked(label)
