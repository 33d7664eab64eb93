"""The clustering of pieces into speakers, with the shipped model and made-up embeddings."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pycasp_apps.common.numerics import unit
from pycasp_apps.speech import clustering
from pycasp_apps.speech.clustering import Clusters, Traits, cluster, shipped_model, statistics
from pycasp_apps.speech.segmentation import Links

NO_LINKS = Links(np.empty((0, 2), int), np.empty((0, 2), np.float32))
DIRECTIONS = unit(np.random.default_rng(1).normal(size=(60, 192)))


def pieces(who, *, noise=0.8, shift=0.0, seconds=2.0, reliability=0.9, clarity=0.9):
    """The statistics of these speakers' pieces, in turn. `shift` is added to every embedding."""
    rng, ones = np.random.default_rng(0), np.ones(len(who))
    vectors = DIRECTIONS[who] + shift + np.c_[noise] * unit(rng.normal(size=(len(who), 192)))
    pitch = 0.6 + 0.1 * rng.normal(size=len(who))
    traits = Traits(np.arange(len(who)) / 30, pitch, 0.6 * ones, clarity * ones, 0.02 * ones)
    nuisances = shipped_model().nuisances
    return statistics(unit(vectors), seconds * ones, reliability * ones, traits, nuisances)


def speakers(rows, *bounds, links=NO_LINKS):
    return cluster(rows, links, shipped_model().judge, *bounds).speakers


def same_partition(a, b):
    return len(set(zip(a, b, strict=True))) == len(set(a)) == len(set(b))


@pytest.mark.parametrize(("noise", "channel"), [(0.5, 0), (1.2, 0), (0.7, 0.7)])
def test_one_model_serves_a_studio_a_meeting_and_a_shared_line(noise, channel):
    who = np.arange(90) % 3
    assert same_partition(speakers(pieces(who, noise=noise, shift=channel * DIRECTIONS[-1])), who)


def test_clustering_in_groups_finds_the_same_speakers(monkeypatch):
    monkeypatch.setattr(clustering, "PIECES_AT_ONCE", 50)
    who = np.random.default_rng(0).permutation(400) % 40
    assert same_partition(speakers(pieces(who)), who)


@pytest.mark.parametrize(
    ("brief", "n_speakers"), [({}, 3), ({"seconds": 0.4, "reliability": 0.58, "clarity": 0}, 2)]
)
def test_a_guest_is_a_speaker_but_a_brief_unclear_sound_is_not(brief, n_speakers):
    who, room = np.insert(np.arange(60) % 2, 9, 2), 0.4 * DIRECTIONS[-1]
    rows = np.where(np.c_[who == 2], pieces(who, shift=room, **brief), pieces(who, shift=room))
    assert speakers(rows).max() + 1 == n_speakers


@pytest.mark.parametrize("nuisance", [0, 1])
def test_a_whisper_or_a_new_channel_makes_nobody_new(nuisance):
    who, is_late = np.arange(80) % 2, np.arange(80) >= 40
    shift = np.outer(is_late, shipped_model().nuisances[nuisance])
    assert same_partition(speakers(pieces(who, shift=shift)), who)


def test_new_people_half_way_are_new_people():
    who = np.append(np.resize([0, 1], 40), np.resize([2, 3], 40))
    assert same_partition(speakers(pieces(who)), who)


def two_alike_and_two_guests(likeness):
    who = np.insert(np.arange(60) % 2, 9, [2, 2, 2, 3, 3, 3])
    noise = np.where(who < 2, 0.8 * np.hypot(1, likeness), 0.8)
    return who, pieces(who, noise=noise, shift=np.outer(who < 2, likeness * DIRECTIONS[-1]))


def test_a_lower_count_joins_the_likest_voices_and_not_the_smallest():
    who, rows = two_alike_and_two_guests(1.2)
    assert same_partition(speakers(rows), who)
    assert same_partition(speakers(rows, 3, 3), who.clip(1))


def test_a_higher_count_parts_the_voices_that_were_taken_for_one():
    who, rows = two_alike_and_two_guests(2)
    assert same_partition(speakers(rows), who.clip(1))
    assert same_partition(speakers(rows, 4, 4), who)


@pytest.mark.parametrize("count", [1, 2, 7, 20])
def test_any_count_is_met(count):
    assert len(set(speakers(pieces(np.arange(20) % 3), count, count))) == count


def test_the_segmentation_s_local_speakers_count_as_evidence():
    who, pairs = np.arange(20) % 2, np.c_[1:20, :19]
    rows, doubts = pieces(who, shift=0.8 * DIRECTIONS[-1], noise=0.6), []
    for seconds in ([0, 2], [2, 0]):
        links = Links(pairs, np.tile(np.float32(seconds), (19, 1)))
        doubts.append(cluster(rows, links, shipped_model().judge, 2, 2).doubts[0])
    assert doubts[0] < doubts[1] - 1


def test_summed_statistics_give_the_mean_cosine_between_different_pieces():
    rows = pieces(np.zeros(200, int), reliability=1)
    vectors = Clusters.of(rows).voice
    cosines = (vectors @ vectors.T)[np.triu_indices(200, 1)]
    assert_allclose(Clusters.of(rows.sum(axis=0, keepdims=True)).coherence, cosines.mean(), 1e-3)
