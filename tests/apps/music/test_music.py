"""Recommending: what is found, what is left out, and how names are matched."""

import csv
import shutil
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose

from music_support import ALONE, ARTISTS, tune, write_song
from pycasp_apps.music import Library, features, index
from pycasp_apps.music.features import Features
from pycasp_apps.music.model import Model
from pycasp_apps.music.reading import fold
from support import ROOT


@pytest.fixture(scope="module")
def library(original):
    return Library(original)


def names(songs):
    return [(song.artist, song.title) for song in songs]


@pytest.mark.parametrize("artist", ARTISTS)
def test_a_song_leads_to_its_artists_others_in_order_of_score(library, artist):
    songs = library.recommend(artist=artist, title="Dawn", top=99)
    assert sorted(names(songs[:3])) == [(artist, title) for title in ("Café Noir", "Rain", "Zero")]
    assert len(songs) == len(library) - 1 == 11
    assert [song.score for song in songs] == sorted((song.score for song in songs), reverse=True)
    assert all(song.path.is_file() and song.album == "First" for song in songs)
    assert_allclose([song.seconds for song in songs], 6, atol=0.2)


def test_a_file_from_outside_is_heard_and_not_added(library, original, tmp_path):
    before = original.read_bytes()
    song = write_song(tmp_path / "unknown.flac", tune("Bells", 9, seconds=25) / 4)
    assert {song.artist for song in library.recommend(like=song, top=4)} == {"Bells"}
    assert original.read_bytes() == before


def test_several_songs_lead_to_what_is_like_any_of_them(library, original):
    files = [original.parent / "songs" / artist / "0.flac" for artist in ("Bells", "The Saws")]
    assert {song.artist for song in library.recommend(like=files, top=3)} == {"Bells", "The Saws"}


def test_one_song_counts_as_much_as_a_whole_artist(library, original):
    def scores(**query):
        found = library.recommend(**query, top=99)
        return np.array(
            [s for _, s in sorted((s.title, s.score) for s in found if "Fl" in s.artist)]
        )

    song = original.parent / "songs/Bells/0.flac"
    both = scores(artist=["The Saws", "saws"], like=song)
    added = scores(artist="The Saws") + scores(like=song)
    assert_allclose(both / np.linalg.norm(both), added / np.linalg.norm(added), atol=1e-4)


def test_pooling_stored_statistics_is_adapting_to_all_the_frames():
    songs = [features.analyse(tune(a, k), "").features for a in ARTISTS for k in range(2)]
    model, (a, b) = Model.learn(songs, features.SUMMARY), songs[1:3]
    both = Features(np.vstack([a.frames, b.frames]), (a.summary + b.summary) / 2, a.drift)
    pooled = model.pool([model.adapt(a), model.adapt(b)])
    assert model.background.n_components == 64
    assert_allclose(pooled, model.adapt(both).vector, atol=1e-4)


def test_limits_on_artists(library):
    query = {"artist": "Bells", "title": "Rain"}
    assert Counter(s.artist for s in library.recommend(**query, max_per_artist=2)) == dict.fromkeys(
        ARTISTS, 2
    )
    others = library.recommend(**query, other_artists=True)
    assert (len(others), "Bells" in {song.artist for song in others}) == (8, False)
    assert library.recommend(artist=list(ARTISTS)) == []


def test_copies_and_other_encodings_are_left_out(original, tmp_path):
    songs = shutil.copytree(original.parent, tmp_path / "copy") / "songs"
    shutil.copy(songs / "Bells/0.flac", songs / "copy.flac")
    write_song(songs / "untagged.mp3", tune("Bells", 0))
    write_song(songs / "live.flac", tune("Bells", 7), artist="BELLS", title="dawn")
    index(songs.with_suffix(".db"), songs, options=ALONE)
    library = Library(songs.with_suffix(".db"))
    assert len(library) == 15
    assert len(library.recommend(like=songs / "Bells/0.flac", top=99)) == 11
    assert 11 <= len(library.recommend(artist="The Saws", title="Rain", top=99)) <= 12


def test_names_match_without_case_or_accents(library):
    exact = library.recommend(artist="Björk Flute", title="Café Noir")
    assert library.recommend(artist=" bjork  FLUTE", title="cafe\u0301 noir") == exact
    assert fold("Sigur Rós \u2013 Ágætis") == "sigur ros - agaetis"


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({"artist": "Bjork Fulte"}, 'Did you mean "Björk Flute"'),
        ({"artist": "e"}, 'part of the names "Bells", "Björk Flute", "The Saws". Give more'),
        ({"artist": "Bells", "album": "Firts"}, 'No song by Bells has the album.*mean "First"'),
        ({"title": "Cafe Nior"}, 'Did you mean "Café Noir"'),
        ({"artist": "Bells", "title": "Rainn"}, 'No song by Bells.*Did you mean "Rain"'),
        ({"artist": "%' OR 1=1 --"}, "No song has the artist"),
        ({"artist": " "}, "empty"),
        ({}, "Say what"),
        ({"artist": "Bells", "top": 0}, "top must be"),
        ({"artist": "Bells", "max_per_artist": 1.5}, "max_per_artist must be"),
    ],
)
def test_a_query_that_cannot_be_answered_says_why(library, query, message):
    with pytest.raises(ValueError, match=message):
        library.recommend(**query)


def test_part_of_an_artists_name_and_an_album_will_do(library):
    expected = library.recommend(artist="The Saws")
    for part in ("saws", "SAW", "aws", "saws, the"):
        assert library.recommend(artist=part, album="first") == expected
    assert library.recommend(album="First") == []


def test_a_library_of_format_1_opens_recommends_and_grows(tmp_path):
    path = shutil.copy(ROOT / "tests/stored/music-1.library", tmp_path / "songs.db")
    library = Library(path)
    assert names(library.recommend(artist="Bells", title="Dawn", top=1)) == [("Bells", "Rain")]
    song = write_song(tmp_path / "new.flac", tune("The Saws", 5), title="New")
    assert {song.artist for song in library.recommend(like=song, top=2)} == {"The Saws"}
    index(path, song, relearn=True, options=ALONE)
    assert (len(library), library.recommend(title="New")[0].artist) == (5, "The Saws")


def test_the_nearest_real_song_is_mostly_by_the_same_artist(data, tmp_path):
    with (data / "music/labels.csv").open(encoding="utf-8") as file:
        labels = {(data / "music" / r["path"]).resolve(): r["label"] for r in csv.DictReader(file)}
    assert not index(tmp_path / "real.db", *labels, options=ALONE).failures
    library = Library(tmp_path / "real.db")
    same = [labels[library.recommend(like=f, top=1)[0].path] == own for f, own in labels.items()]
    assert np.mean(same) >= 0.65
