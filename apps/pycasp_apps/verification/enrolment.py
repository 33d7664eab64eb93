"""The checks that keep other people's speech out of an enrolment."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pycasp import Turn
from pycasp.io import is_file, name_of, printable
from pycasp_apps.diarization import diarize
from pycasp_apps.speech.frames import RATE, Source
from pycasp_apps.speech.utterance import Utterance
from pycasp_apps.verification.pieces import Features, Voice, seconds_in
from pycasp_apps.verification.store import StoredClip
from pycasp_apps.verification.voiceprint import Embedded, Method

MIN_SECOND_VOICE_SECONDS = 1.5  # A shorter one cannot be told from a cough or a laugh.


class NewClip(NamedTuple):
    """A clip that is to be enrolled."""

    description: str
    clip: StoredClip
    voices: Sequence[tuple[float, Voice]] = ()
    """When each of the voices that a diarizer finds in it starts, and its speech."""

    @classmethod
    def of_recording(
        cls, source: Source, rate: int | None, number: int, method: Method | None
    ) -> "NewClip":
        """With a `method`, it is searched for a second voice."""
        utterance = Utterance.of(source, rate)
        if not is_file(source):
            utterance = utterance._replace(name=f"Clip {number}")
        features = Features.of(utterance.checked().samples)
        clip = StoredClip.of(source_name(source), features.cut(utterance))
        if method is None:
            return cls(utterance.name, clip)
        how = "hmm" if method.name == "thesis" else "auto"
        turns = diarize(utterance.samples, rate=RATE, method=how)
        starts = {turn.speaker: turn.start for turn in reversed(turns)}
        voices = [(t, features.cut(utterance.part_of(label, turns))) for label, t in starts.items()]
        return cls(utterance.name, clip, voices)

    @classmethod
    def of_speakers(
        cls, source: Source, rate: int | None, turns: Sequence[Turn], labels: Sequence[str]
    ) -> list["NewClip"]:
        """One for each label. The turns are trusted to give one voice to each."""
        recording = Utterance.of(source, rate)
        features = Features.of(recording.samples)
        parts = [recording.part_of(label, turns).checked() for label in labels]
        return [cls(p.name, StoredClip.of(source_name(source), features.cut(p))) for p in parts]


def source_name(source: Source) -> str | None:
    return printable(name_of(source)) if is_file(source) else None


def check_one_voice(new: NewClip, method: Method) -> None:
    """A diarizer can split one voice in two, so the method must agree that they differ."""
    voices = [each for each in new.voices if seconds_in(each[1]) >= MIN_SECOND_VOICE_SECONDS]
    if len(voices) < 2:
        return
    starts, pieces = zip(*sorted(voices, key=lambda each: -seconds_in(each[1])), strict=True)
    main, *others = method.embed(pieces)
    for start, other in zip(starts[1:], others, strict=True):
        if method.likeness(main, other) < 1:
            first, second = sorted([starts[0], start])
            raise ValueError(
                f"{new.description} has two voices, which start at {first:.1f} s and "
                f"{second:.1f} s. Nothing was added. Cut it to one voice, or give its turns with "
                "--rttm. If it is one person, add --force (in Python, force=True)."
            )


def check_one_person(
    name: str,
    earlier: Sequence[StoredClip],
    new_clips: Sequence[NewClip],
    speech: Mapping[str, Embedded],
    method: Method,
) -> None:
    """Takes in the clips that match those already in, until none does, and refuses the rest.

    A new speaker starts from the clip that is most like the others. `speech` is by digest.
    """
    known, left, reference = list(earlier), list(new_clips), "their earlier clips"
    if not known:
        everything = Embedded.joined(list(speech.values()))
        likenesses = [method.likeness(speech[new.clip.digest], everything) for new in left]
        first = left.pop(likenesses.index(max(likenesses)))
        known, reference = [first.clip], first.description
    while left:
        joined = Embedded.joined([speech[clip.digest] for clip in known])
        likeness = method.matcher([clip.pieces for clip in known], joined)
        matches = {new.clip.digest for new in left if likeness(speech[new.clip.digest]) >= 1}
        if not matches:
            odd = " and ".join(new.description for new in left)
            raise ValueError(
                f"{odd} {'does' if len(left) == 1 else 'do'} not sound like {name} in {reference}. "
                f"Nothing was added. If all of it is {name}, add --force (in Python, force=True)."
            )
        known += [new.clip for new in left if new.clip.digest in matches]
        left = [new for new in left if new.clip.digest not in matches]
