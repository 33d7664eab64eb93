"""Tags as real collections have them, searching for songs, and knowing copies by their sound."""

import contextlib
import shutil
import sqlite3
import struct
from pathlib import Path

import numpy as np
import pytest
import soundfile

import pycasp
from music_support import ALONE, RATE, tune, write_song
from pycasp.io import file_stamp
from pycasp_apps.music import Changes, Library, features, index, reading
from pycasp_apps.music.reading import Tags
from pycasp_apps.music.store import FORMAT
from support import ROOT

SONGS = [
    ("Björk", "Jóga", "Homogenic"),
    ("R.E.M.", "Losing My Religion", "Out of Time"),
    ("Guns N' Roses", "Don\u2019t Cry", "Use Your Illusion I"),
    ("AC/DC", "T.N.T.", "High Voltage"),
    ("!!!", "Me and Giuliani", ""),
    ("宇多田ヒカル", "花束を君に", ""),
    ("First Band; Second Band", "Duet", ""),
    ("Second Band", "Alone", ""),
    *[("Various Artists", "Track 01", "Unknown Album")] * 2,
    *[("Simon & Garfunkel", "Intro", album) for album in ("One", "Two")],
]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("names")
    for k, (artist, title, album) in enumerate(SONGS):
        sound = tune("The Saws", k, 3)
        write_song(folder / f"song{k}.flac", sound, artist=artist, title=title, album=album)
    index(folder / "songs.db", folder, options=ALONE)
    return Library(folder / "songs.db")


@pytest.mark.parametrize(
    ("words", "places"),
    [
        ("Björk - Jóga", [0]),
        *((words, [1]) for words in ("rem losing", "R.E.M", "r e m", "relig los")),
        *((words, [2]) for words in ("dont cry", "DON'T", "guns n roses")),
        *((words, [3]) for words in ("acdc", "ac dc tnt", "oltage")),
        ("!!!", [4]),
        ("君に", [5]),
        ("second", [6, 7]),
        ("simon and garfunkel", [10, 11]),
        *((words, []) for words in ('"joga" OR rem', "title:duet*", "NEAR(a b)", "%")),
    ],
)
def test_a_search_finds_names_as_people_type_them(library, words, places):
    assert [song.path.stem for song in library.songs(words)] == [f"song{k}" for k in places]


def test_songs_are_listed_by_artist_with_the_nameless_last(library):
    artists = [song.artist for song in library.songs()]
    assert (artists[:3], artists[-2:]) == (["!!!", "AC/DC", "Björk"], ["", ""])
    assert [song.album for song in library.songs(artist="simon", album="tw")] == ["Two"]
    assert library.songs(artist="duet") == []


def test_a_song_by_two_artists_is_by_each(library):
    def left_out(**query):
        return {s.title for s in library.songs()} - {s.title for s in library.recommend(**query)}

    assert left_out(artist="First Band", top=99) == {"Duet"}
    assert left_out(artist="Second Band", top=99) == {"Duet", "Alone"}
    assert left_out(title="alone", top=99, other_artists=True) == {"Duet", "Alone"}
    assert left_out(artist="rem", top=99) == {"Losing My Religion"}
    assert Tags("A (feat. B) ; AC/DC / C & D", "", "").artists == ["A", "B", "AC/DC", "C & D"]


def test_songs_that_only_share_a_placeholder_are_not_duplicates(library):
    assert len(library.recommend(title="joga", top=99)) == len(SONGS) - 1


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("07 - Nina Simone - Sinnerman", ("Nina Simone", "Sinnerman", "")),
        ("03. Intro", ("", "Intro", "")),
        ("99 Luftballons", ("", "99 Luftballons", "")),
        ("a\nb\udcff", ("", "a b?", "")),
        ("Nena/Nena/99 Luftballons", ("Nena", "99 Luftballons", "Nena")),
        ("Artist A/Album B/01 Title", ("Artist A", "Title", "Album B")),
        ("Rock/Artist A/Album B/CD 2/2-04 Title", ("Artist A", "Title", "Album B")),
        ("Artist A - Album B/01_Title", ("Artist A", "Title", "Album B")),
        ("Unknown Artist/Unknown Album/01 Title", ("", "Title", "")),
        ("Rock/Title", ("", "Title", "")),
    ],
)
def test_a_song_without_tags_is_named_after_its_file_and_folders(tmp_path, name, expected):
    root = tmp_path / "Music"
    assert reading.complete_tags(root / f"{name}.mp3", [root]) == expected


def test_a_later_tracks_number_is_known_by_the_first(tmp_path):
    (album := tmp_path / "A/B").mkdir(parents=True)
    (album / "01 One.mp3").touch()
    assert reading.complete_tags(album / "12 Twelve.mp3") == ("A", "Twelve", "B")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_the_tags_of_a_wav_file_are_read_in_either_encoding(tmp_path, encoding):
    soundfile.write(path := tmp_path / "a.wav", tune("Bells", 0, 1), RATE)
    chunks = b"INFO"
    for name, text in (b"IART", "Señor Müller"), (b"INAM", "Garçon"):
        data = text.encode(encoding) + b"\0"
        chunks += name + struct.pack("<I", len(data)) + data + bytes(len(data) % 2)
    body = path.read_bytes()[8:] + b"LIST" + struct.pack("<I", len(chunks)) + chunks
    path.write_bytes(b"RIFF" + struct.pack("<I", len(body)) + body)
    assert reading.read_tags(path, [], {})[0] == ("Señor Müller", "Garçon", "")


def test_id3v1_is_latin_1_and_matroska_has_tags_too(tmp_path):
    song = write_song(tmp_path / "a.mp3", tune("Bells", 0, 2))
    fields = (text.encode("cp1252").ljust(30, b"\0") for text in ("Déjà vu", "Señor", "É"))
    song.write_bytes(song.read_bytes() + (b"TAG" + b"".join(fields)).ljust(128, b"\0"))
    write_song(tmp_path / "b.mka", tune("Bells", 1, 2), artist="Zoë", title="Ø")
    index(tmp_path / "songs.db", tmp_path, options=ALONE)
    found = [(song.artist, song.title) for song in Library(tmp_path / "songs.db").songs()]
    assert found == [("Señor", "Déjà vu"), ("Zoë", "Ø")]


def id3(encoding, mark=0, **texts):
    """An ID3v2.3 tag. The mark 0 says that the texts are Latin-1, and 1 that they are UTF-16."""
    frames = b""
    for name, text in texts.items():
        data = bytes([mark]) + text.encode(encoding)
        frames += name.encode() + struct.pack(">IH", len(data), 0) + data
    return b"ID3\3\0\0" + bytes(len(frames) >> shift & 127 for shift in (21, 14, 7, 0)) + frames


@pytest.mark.parametrize("ending", [".mp3", ".wav", ".aiff"])
@pytest.mark.parametrize(
    ("encoding", "mark", "names"),
    [
        ("utf-8", 0, ("Björk", "Jóga", "宇多田")),
        ("cp1251", 0, ("Кино", "Группа крови", "Ночь")),
        ("cp1252", 0, ("Señor", "Don\u2019t", "Été")),
        ("utf-16", 1, ("Ã©", "Êèíî Ãðóïïà êðîâè", "Íî÷ü")),  # What names its encoding is believed.
    ],
)
def test_id3_is_read_in_the_encoding_that_it_has(tmp_path, ending, encoding, mark, names):
    tag = id3(encoding, mark, **dict(zip(("TPE1", "TIT2", "TALB"), names, strict=True)))
    soundfile.write(path := tmp_path / f"a{ending}", tune("Bells", 0, 1), RATE)
    size = struct.pack("<I" if ending == ".wav" else ">I", len(tag))
    sound = path.read_bytes()
    path.write_bytes(tag + sound if ending == ".mp3" else sound + b"ID3 " + size + tag)
    assert reading.read_tags(path, [], {})[0] == names


@pytest.mark.parametrize("ending", [".m4a", ".opus", ".flac", ".mka"])
def test_tags_are_found_whatever_the_file_is_called(tmp_path, ending):
    tags = {"artist": "Zoë", "title": "Ø", "album": "A", "composer": "Bach", "track": "3/9"}
    song = write_song(tmp_path / f"a{ending}", tune("Bells", 0, 2), **tags)
    found = reading.read(song.rename(tmp_path / "a.mp3"), kind="audio", known=())
    assert (found.tags, found.details) == (("Zoë", "Ø", "A"), ("", "Bach", "3"))


@pytest.mark.parametrize(
    ("artist", "expected"),
    [
        *((f"A {word} B", ["A", "B"]) for word in ("Feat.", "FEAT", "Ft.", "Featuring")),
        ("A [Feat. B]", ["A", "B"]),
        ("Little Feat & Friends", ["Little Feat & Friends"]),
        ("Little Feat feat. B", ["Little Feat", "B"]),
    ],
)
def test_a_guest_is_split_off_in_any_letter_case(artist, expected):
    assert Tags(artist, "", "").artists == expected


def test_composers_and_album_artists_are_found_and_movements_are_not_duplicates(tmp_path):
    work = {"artist": "Players", "title": "Symphony", "composer": "Antonín Dvořák"}
    for k in range(3):
        tags = work | {"album": "Nine", "album_artist": "Karajan", "track": f"{k + 1}"}
        write_song(tmp_path / f"{k}.flac", tune("Bells", k, 3), **tags)
    write_song(tmp_path / "best.flac", tune("Bells", 3, 3), **work, album="Best", track="9")
    write_song(tmp_path / "z.flac", tune("The Saws", 0, 3), title="Suite", movementname="Gigue")
    index(tmp_path / "songs.db", tmp_path, options=ALONE)
    library = Library(tmp_path / "songs.db")
    searches = "dvorak", "karaj symph", "vora", "gigue"
    assert [len(library.songs(words)) for words in searches] == [4, 3, 4, 1]
    assert library.songs(artist="dvorak") == library.songs(album="karajan") == []
    found = library.recommend(like=tmp_path / "0.flac")
    assert sorted(song.path.stem for song in found) == ["1", "2", "z"]


def test_a_library_of_format_3_gains_composers_and_keeps_its_ids(tmp_path):
    path = Path(shutil.copy(ROOT / "tests/stored/music-3.library", tmp_path / "songs.db"))
    tags = {"artist": "Bells", "title": "Dawn", "composer": "Bach"}
    song = write_song(tmp_path / "songs/0.flac", tune("Bells", 0), **tags)
    with contextlib.closing(sqlite3.connect(path)) as database, database:  # As if it were indexed.
        fingerprint = reading.read(song, kind="audio", known=()).fingerprint
        database.execute("UPDATE sounds SET fingerprint = ? WHERE id = 1", [fingerprint])
        database.execute("UPDATE songs SET size = ?, modified_ns = ?", file_stamp(song))
    assert (Library(path).songs("bach"), len(Library(path).songs("ells"))) == ([], 2)
    assert index(path, song.parent, options=ALONE) == Changes(upgraded=1)
    assert index(path, song.parent, options=ALONE) == Changes(unchanged=1)
    index(path, song.parent.rename(tmp_path / "moved"), options=ALONE)
    assert [song.path.parent.name for song in Library(path).songs("bach")] == ["moved"]
    with FORMAT.transaction(path) as database:
        assert database.execute("SELECT id FROM songs ORDER BY id").fetchall() == [
            *zip([1, 2, 3, 4])
        ]


def test_a_library_of_format_4_opens():
    library = Library(ROOT / "tests/stored/music-4.library")
    assert [song.title for song in library.songs("bach")] == ["Dawn", "Rain"]
    assert library.recommend(artist="Bells", title="Dawn")[0].title == "Rain"


def test_a_copy_is_known_wherever_it_starts_and_a_shared_opening_is_not_one(tmp_path):
    song, other = tune("Bells", 0, 30), tune("Bells", 1, 30)
    for name, samples in {
        "song.flac": song,
        "padded.mp3": np.pad(song, (51_234, 9000)),
        "cut.opus": song[123_456:300_000] / 3,
        "opening.flac": np.append(song[: 8 * RATE], other),
        "other.flac": tune("The Saws", 0),
    }.items():
        write_song(tmp_path / name, samples)
    index(tmp_path / "songs.db", tmp_path, options=ALONE)
    library = Library(tmp_path / "songs.db")
    assert [each.title for each in library.recommend(title="song")] == ["opening", "other"]
    assert len(library.recommend(title="other")) == 2


@pytest.mark.parametrize("version", [1, 2, 3])
def test_an_older_library_gains_words_at_its_next_index(tmp_path, version):
    path = shutil.copy(ROOT / f"tests/stored/music-{version}.library", tmp_path / "songs.db")
    before = Library(path).songs("bells")
    assert [song.title for song in before] == ["Dawn", "Rain"]
    assert index(path, options=ALONE) == Changes()
    assert Library(path).songs("bells - !") == before


def test_songs_without_landmarks_are_read_once_more(tmp_path):
    write_song(tmp_path / "a/song.flac", tune("Bells", 0, 12), artist="A", title="Song")
    write_song(tmp_path / "b/cut.flac", tune("Bells", 0, 12)[20_000:])
    index(path := tmp_path / "songs.db", tmp_path, options=ALONE)
    with FORMAT.transaction(path, write=True) as database:
        database.execute("DELETE FROM landmarks")
        database.execute("UPDATE songs SET artist = 'garbled' WHERE artist = 'A'")
    assert len(Library(path).recommend(title="Song")) == 1
    assert index(path, tmp_path / "b", options=ALONE) == Changes(upgraded=2)
    assert Library(path).recommend(artist="A") == []
    assert index(path, tmp_path, options=ALONE) == Changes(unchanged=2)


def test_no_real_song_is_taken_for_another_and_each_is_known_from_a_part(data, tmp_path):
    known = features.Recordings()
    for k, file in enumerate(sorted((data / "music").glob("*/*.opus"))):
        samples = pycasp.load_audio(file, RATE)
        own = features.find_landmarks(samples, RATE)
        assert own not in known
        known.add(own)
        if k % 8 == 0:
            part = write_song(tmp_path / "part.mp3", samples[1000 * k + 77 :][: 10 * RATE])
            assert features.find_landmarks(pycasp.load_audio(part, RATE), RATE) in known
