"""Fit the models that tell speakers apart, on simulated meetings."""

import argparse
import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import parselmouth
from corpus import RATE
from meeting_set import SPEEDS, Heard, MeetingSet
from meetings import CHANNELS, Meetings
from scipy.optimize import linear_sum_assignment
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier

import pycasp
from pycasp_apps.common.numerics import Perceptron, unit
from pycasp_apps.speech import clustering, embeddings, linking, neural
from pycasp_apps.speech.clustering import Clusters, SpeakerModel
from pycasp_apps.speech.frames import Doubles, Frames, Labels, bridged, dilated, mask_of, runs
from pycasp_apps.speech.methods import MAX_PAUSE_IN_TURN
from pycasp_apps.speech.segmentation import Links

N_MEETINGS, N_FOR_TALK, N_ROUNDS = 1600, 600, 3
N_SHARES = 32
COLLAR_FRAMES, EDGE_WEIGHT = 25, 0.2
MIN_PERSON_SECONDS = 1.0  # A cluster with less of its main speaker than this is nobody's own.


class Examples(NamedTuple):
    rows: Frames
    targets: Frames
    """(rows, classes): the probability of each class."""
    weights: Frames


def fit(parts: list[Examples], width: int, n_networks: int = 1, n_steps: int = 8000) -> Perceptron:
    """The mean of some networks, which is steadier away from the examples, as one wider network."""
    rows, targets, weights = map(np.concatenate, zip(*parts, strict=True))
    centre, scale = rows.mean(axis=0), rows.std(axis=0) + 1e-6
    chosen, classes = targets.nonzero()
    x, weights = ((rows - centre) / scale)[chosen], weights[chosen] * targets[chosen, classes]
    layers = []
    for seed in range(n_networks):
        network, rng = (
            MLPClassifier([width], alpha=0.02, random_state=seed),
            np.random.default_rng(seed),
        )
        for size, share in (128, 0.5), (512, 0.35), (2048, 0.15):  # Larger batches settle it.
            drawn = rng.choice(len(x), round(size * share * n_steps), p=weights / weights.sum())
            network.set_params(batch_size=size)
            network.partial_fit(x[drawn], classes[drawn], classes=range(targets.shape[1]))
        layers.append((*network.coefs_, *network.intercepts_))
    hidden, last, hidden_bias, last_bias = zip(*layers, strict=True)
    first = np.hstack(hidden) / scale[:, None]
    parts = first, np.hstack(hidden_bias) - centre @ first, np.vstack(last) / n_networks
    return Perceptron._make(np.float32(each) for each in (*parts, np.mean(last_bias, axis=0)))


def yes_or_no(rows: Frames, chances: Frames, weights: Frames) -> Examples:
    return Examples(rows, np.column_stack([1 - chances, chances]), weights)


# Nuisances and pitch, from single voices.


def fit_nuisances(data: MeetingSet) -> Frames:
    """The main directions in which an embedding moves if its words are whispered or spoiled."""
    meetings, shifts = Meetings(data.sounds, N_MEETINGS), {"whisper": [], "channel": []}
    for person in data.people:
        for channel in ("whisper", *CHANNELS):
            clean = person.excerpt(len(shifts["channel"]) * 100, 600).samples
            if channel == "whisper":
                kind, changed = "whisper", meetings.whispered(clean)
            else:
                kind, changed = "channel", meetings.spoiled(clean, channel)
            shifts[kind].append((data.embedded(changed) - data.embedded(clean)).mean(axis=0))
    whisper, channels = unit(np.mean(shifts["whisper"], axis=0)), np.array(shifts["channel"])
    others = np.linalg.svd(channels - np.outer(channels @ whisper, whisper), full_matrices=False)[2]
    return np.vstack([whisper, others[: clustering.N_NUISANCES - 1]])


def fit_pitch(data: MeetingSet) -> Perceptron:
    """Praat gives the pitch of the clean sound, and the perceptron hears it through a channel."""
    meetings, rng, parts = Meetings(data.sounds, N_MEETINGS), np.random.default_rng(0), []
    for person in data.people * 5:
        voice = person.excerpt(rng.integers(len(person.speaking)), 500)
        samples = voice.at_speed(rng.choice(SPEEDS)).samples
        if (mood := rng.random()) < 0.4:
            samples = (
                meetings.raised(samples, rng.random())
                if mood > 0.1
                else meetings.whispered(samples)
            )
        track = parselmouth.Sound(samples, RATE).to_pitch(0.01, 55, 550)
        banks = embeddings.filter_banks(np.float32(meetings.spoiled(samples, rng.choice(CHANNELS))))
        hertz = track.selected_array["frequency"]
        nearest = abs(np.log2(hertz.clip(1) / 100)[:, None] - neural.PITCHES).argmin(axis=1)
        targets = np.eye(len(neural.PITCHES) + 1)[np.where(hertz > 0, nearest, -1)]
        frames = ((track.xs() - 0.0125) * 100).round().astype(int).clip(0, len(banks) - 1)
        parts.append(Examples(neural.harmonics(banks[frames]), targets, np.ones(len(frames))))
    return fit(parts, 32)


# Reliability and sameness, from the pieces of meetings.


class Labelled(NamedTuple):
    """A meeting's pieces."""

    qualities: Frames
    embeddings: Frames
    links: Links
    truth: Frames
    """(pieces, people): the seconds for which each person speaks, shared out where two do."""

    @classmethod
    def of(cls, heard: Heard, pieces: neural.Pieces) -> "Labelled":
        shares = heard.speaking / heard.speaking.sum(axis=0).clip(1) / 100
        truth = np.array([shares[:, piece].sum(axis=1) for piece in pieces.frames])
        links = heard.audio.segmentation.links(pieces.owners(len(heard.audio)))
        return cls(pieces.qualities(heard.audio), pieces.embeddings, links, truth)


def reliabilities(meeting: Labelled) -> Iterator[Examples]:
    """Each piece's cosine with the rest of its speaker's, as a share of their better pieces'."""
    for person in range(meeting.truth.shape[1]):
        if (own := meeting.truth.argmax(axis=1) == person).sum() >= 8:
            weighted = meeting.embeddings[own] * meeting.truth[own, person, None]
            cosines = (unit(weighted.sum(axis=0) - weighted) * meeting.embeddings[own]).sum(axis=1)
            shares = (cosines / max(np.quantile(cosines, 0.9), 0.1)).clip(0, 1)
            yield yes_or_no(meeting.qualities[own], shares, np.ones(len(shares)))


def merges(
    meeting: Labelled, rows: Frames, model: SpeakerModel, rng: np.random.Generator
) -> list[Examples]:
    """The pairs that clustering meets with this model, and whether each is one person."""
    parts = []

    def judge(evidence: Frames, labels: Labels, pairs: Labels) -> Frames:
        seconds = clustering.sums(meeting.truth, labels) + 1e-3
        small, large = (seconds / seconds.sum(axis=1, keepdims=True))[pairs.T]
        same = (unit(small**2) * unit(large**2)).sum(axis=1).clip(0, 1)
        is_speech = seconds.sum(axis=1) > 0.4 * clustering.sums(rows[:, 0], labels)
        is_person = (is_speech & (seconds.max(axis=1) >= MIN_PERSON_SECONDS))[pairs[:, 0]]
        # What is nobody's own should join the nearest cluster, and not become a speaker.
        nearest = np.full(len(seconds), -np.inf)
        np.maximum.at(nearest, pairs[:, 0], evidence[:, 1])
        same = np.where(is_person | (evidence[:, 1] < nearest[pairs[:, 0]]), same, 1)
        # The many pairs of the first rounds are easy, and a slip there is mended later.
        kept = rng.random(len(pairs)) < 20 / len(pairs)
        weights = seconds.sum(axis=1)[pairs[:, 0]].clip(2, 30) ** 0.5  # What a mistake costs.
        parts.append(yes_or_no(evidence[kept], same[kept], weights[kept]))
        return model.judge(evidence) if model.same_speaker else 20 * (evidence[:, 1] - 0.65)

    # Live diarization and separate recordings have few links or none.
    kept = rng.random(len(meeting.links.pairs)) < rng.choice([1, 1, 1, 0.2, 0])
    pairs, seconds = (each[kept] for each in meeting.links)
    if rng.random() < 0.3:  # In real rooms, the segmentation more often takes two people for one.
        mistaken = seconds[:, 1] * (rng.random(len(seconds)) < rng.uniform(0.5, 1))
        seconds = seconds + np.outer(mistaken, [1, -1])
    clustering.cluster(rows, Links(pairs, seconds), judge)
    return parts


# Talk, from the frames of meetings.


def talk(
    heard: Heard, owners: Labels, found: clustering.Clustering, rng: np.random.Generator
) -> Examples:
    """For a sample of the frames, whether each candidate speaks, or someone else, or nobody."""
    speakers, evidence = neural.candidates(heard.audio, owners, found)
    at = slice(None, None, neural.TALK_STEP)
    # As in a reference, a turn includes its short pauses, and its vague edges count for little.
    turns = [bridged(runs(row), MAX_PAUSE_IN_TURN) for row in heard.speaking]
    speaking = np.array([mask_of(own, len(owners)) for own in turns])
    at_edge = dilated(np.diff(speaking, prepend=False).any(axis=0), COLLAR_FRAMES)[at]
    speakers, speaking, is_speech = speakers[:, at], speaking[:, at], heard.audio.speech[at]
    own = (speakers[0] == np.arange(len(found.rows))[:, None]) & is_speech
    clusters, people = linear_sum_assignment(own @ np.float32(speaking.T), maximize=True)
    talking = np.zeros((len(found.rows) + 1, len(is_speech)), bool)
    talking[clusters] = speaking[people]
    is_right, n_talking = np.take_along_axis(talking, speakers, axis=0), speaking.sum(axis=0)
    classes = np.where(is_right, 0, np.where(n_talking > np.c_[[0, 1]], 1, 2))
    chances = np.array(
        [0.04 * (n_talking > 0), (0.02 + 0.6 * heard.audio.counts[at, 2]) * (speakers[1] >= 0)]
    )
    kept = (
        rng.random(chances.shape) < chances * is_speech * np.where(at_edge, EDGE_WEIGHT, 1)
    ).ravel()
    return Examples(evidence[kept], np.eye(3)[classes.ravel()[kept]], np.ones(kept.sum()))


# The same person in another recording.


def fit_linking(data: MeetingSet, meetings: dict[int, tuple[Labelled, Doubles]]) -> Perceptron:
    """Each voice is compared with the nearest of some people. Half the time, its owner is one."""
    found, places = [], defaultdict(list)
    for number, (meeting, rows) in meetings.items():
        conditions = data.heard(number).conditions
        for k, role in enumerate(data.cast(number).values()):
            if (own := meeting.truth.argmax(axis=1) == k).any():
                places[role.person, role.speed].append(len(found))
                kind = ("telephone" in conditions) + 2 * ("room" in conditions)
                found.append((rows[own].sum(axis=0), role.person, role.speed, kind))
    voices, who, speeds, kinds = map(np.array, zip(*found, strict=True))
    rng, parts = np.random.default_rng(0), []

    def heard_elsewhere(k: int) -> Doubles:
        others = [j for j in places[who[k], speeds[k]] if j != k]
        return voices[rng.permutation(others).astype(int)[: rng.choice([1, 1, 2, 8])]].sum(axis=0)

    for _ in range(10):
        owners = np.array([heard_elsewhere(k) for k in range(len(voices))])
        strangers = np.where(rng.random((len(voices), 1)) < 0.5, voices, voices + owners)
        is_owner = (owners[:, 0] > 0) & (rng.random(len(voices)) < 0.5)
        owners[~is_owner] = voices[~is_owner]
        own, ours, theirs = (unit(Clusters.of(each).voice) for each in (voices, owners, strangers))
        for k in range(len(voices)):
            # In half the sets, such as a call centre's, everyone is recorded in the same way.
            allowed = (who != who[k]) & ((kinds == kinds[k]) | (rng.random() < 0.5))
            chosen = rng.choice(np.flatnonzero(allowed), linking.N_STRANGERS)
            cosines = theirs[chosen] @ own[k]
            if not (is_owner[k] and ours[k] @ own[k] > cosines.max()):
                owners[k], is_owner[k] = strangers[chosen[cosines.argmax()]], False
        rows = clustering.evidence(Clusters.of(voices), Clusters.of(owners))
        parts.append(yes_or_no(rows, is_owner * 1.0, np.ones(len(rows))))
    return fit(parts, 16, 4)


# The whole of it.


def fit_clustering(
    meetings: list[tuple[Labelled, Doubles]], model: SpeakerModel, n_rounds: int = N_ROUNDS
) -> SpeakerModel:
    """Each round adds the pairs that the last round's model meets, as in DAgger (Ross, 2011)."""
    parts, rng = list[Examples](), np.random.default_rng(0)
    for rounds_left in reversed(range(n_rounds)):
        parts += (part for each in meetings for part in merges(*each, model, rng))
        fitted = fit(parts, 64) if rounds_left else fit(parts, 64, n_networks=6, n_steps=30_000)
        model = model._replace(same_speaker=fitted)
    return model


def fit_model(
    data: MeetingSet, pieces_of: Callable[[int], neural.Pieces], model: SpeakerModel
) -> tuple[SpeakerModel, dict[int, tuple[Labelled, Doubles]]]:
    """Fit what `model` lacks. Also returns each meeting, with the statistics of its pieces."""
    numbers = [n for n in range(N_MEETINGS) if data.pieces(n).frames]
    labelled = [Labelled.of(data.heard(n), pieces_of(n)) for n in numbers]
    parts = [part for each in labelled for part in reliabilities(each)]
    model = model._replace(reliability=fit(parts, 8))
    rows = (pieces_of(n).statistics(data.heard(n).audio, model) for n in numbers)
    meetings = list(zip(labelled, rows, strict=True))
    model, parts = fit_clustering(meetings, model), []
    for n, (meeting, own) in zip(numbers[:N_FOR_TALK], meetings, strict=False):
        heard, found = data.heard(n), clustering.cluster(own, meeting.links, model.judge)
        owners = pieces_of(n).owners(len(heard.audio))
        parts.append(talk(heard, owners, found, np.random.default_rng(n)))
    return model._replace(talk=fit(parts, 32)), dict(zip(numbers, meetings, strict=True))


def save(model: SpeakerModel, path: Path) -> None:
    arrays = {
        f"{name}_{part}": values
        for name in SpeakerModel._fields[1:]
        for part, values in getattr(model, name)._asdict().items()
    }
    np.savez(path, nuisances=model.nuisances, **arrays)


def prepare(numbers: range, packages: Path, readers: Path) -> None:
    """Make these meetings, which takes most of the time."""
    data = MeetingSet(packages, readers)
    for number in numbers:
        data.pieces(number)


def main(packages: Path, readers: Path) -> None:
    warnings.simplefilter("ignore", ConvergenceWarning)
    data = MeetingSet(packages, readers)
    data.heard(0)  # This makes what the workers share.
    shares = [range(k, N_MEETINGS, N_SHARES) for k in range(N_SHARES)]
    pycasp.map(prepare, shares, runner="local", packages=packages, readers=readers)

    start = SpeakerModel(fit_nuisances(data), fit_pitch(data), None, None, None)
    model, meetings = fit_model(data, data.pieces, start)
    save(model, clustering.model_file())
    np.savez(linking.MODEL_FILE, **fit_linking(data, meetings)._asdict())

    @functools.cache
    def supervectors(number: int) -> neural.Pieces:
        frames = data.pieces(number).frames
        return neural.Pieces(frames, neural.supervectors(data.heard(number).audio, frames))

    model, _ = fit_model(data, supervectors, start)
    save(model, clustering.model_file(has_network=False))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", type=Path, help="a folder for Debian's packages of sound")
    parser.add_argument("readers", type=Path, help="a list of LibriSpeech utterances")
    main(**vars(parser.parse_args()))
