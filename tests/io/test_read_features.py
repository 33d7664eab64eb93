"""Feature files: right values from good ones, true causes for bad ones, and audio left alone."""

import contextlib
import io
import os
import pickle
import struct
import tracemalloc
from pathlib import Path

import chardet
import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose, assert_array_equal

from pycasp import GMM, FormatError, KMeans, read_features
from pycasp.io import features
from pycasp.specializers import rows
from support import DEMO, encode

X = np.random.default_rng(0).normal(size=(7, 3)).astype(np.float32)
MFCC, COMPRESSED, CHECKSUM = 6, 0o2000, 0o10000


def htk(x, kind=MFCC, order=">", hop=100_000):
    body, n_rows, row_bytes = x.astype(f"{order}f4").tobytes(), len(x), 4 * x.shape[1]
    if kind & COMPRESSED:
        span = np.ptp(x, axis=0)
        a, b = 2 * 32767 / span, (x.max(axis=0) + x.min(axis=0)) * 32767 / span
        body = np.array([a, b], f"{order}f4").tobytes()
        body += (a * x - b).round().astype(f"{order}i2").tobytes()
        n_rows, row_bytes = n_rows + 4, row_bytes // 2
    header = struct.pack(f"{order}iihH", n_rows, hop, row_bytes, kind)
    return header + body + b"\x12\x34" * bool(kind & CHECKSUM)


def saved(x):
    np.save(file := io.BytesIO(), x)
    return file.getvalue()


def binary(x):
    token = b"\0BFM " if x.dtype == np.float32 else b"\0BDM "
    return token + struct.pack("<bibi", 4, len(x), 4, x.shape[1]) + x.tobytes()


def text(x):
    return (" [\n" + "\n".join(" ".join(map(repr, row)) for row in x.tolist()) + " ]\n").encode()


def compressed(token, least, span, shape, *codes):
    return b"\0B%s " % token + struct.pack("<ffii", least, span, *shape) + b"".join(codes)


# One column, whose least value, quartiles and greatest value are 10, 74, 330 and 960.
QUARTILES = np.array([0, 64, 320, 950], "<u2").tobytes()
CM = compressed(b"CM", 10, 65535, (7, 1), QUARTILES, bytes([0, 1, 64, 65, 192, 193, 255]))
CM2 = compressed(b"CM2", -1, 2, (2, 2), np.array([0, 65535, 13107, 0], "<u2").tobytes())
CM3 = compressed(b"CM3", -1, 2, (2, 2), bytes([0, 255, 51, 0]))


@pytest.fixture
def write(tmp_path):
    def write_file(content, name="take.wav"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write_file


@contextlib.contextmanager
def at_most(n_bytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < n_bytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("order", "><")
@pytest.mark.parametrize("flags", [0, CHECKSUM, COMPRESSED, COMPRESSED | CHECKSUM])
def test_an_htk_file_is_one_utterance_with_its_hop(write, order, flags):
    utterances = read_features(write(htk(X, MFCC | flags, order, hop=99_773)))
    assert (len(utterances), utterances.names, utterances.hop_seconds) == (1, ("take",), 0.0099773)
    assert utterances[0].dtype == np.float32
    assert_allclose(utterances[0], X, atol=1e-4 if flags & COMPRESSED else 0)  # 16 bits


@pytest.mark.parametrize("most_loaded", [0, 1000])
@pytest.mark.parametrize("x", [X, X.astype(">f8"), np.asfortranarray(X), X.astype("i2"), X[:0]])
def test_an_npy_file_is_one_utterance_whether_loaded_or_mapped(write, monkeypatch, x, most_loaded):
    monkeypatch.setattr(features, "_MAX_BYTES_LOADED", most_loaded)
    utterances = read_features(write(saved(x)))
    assert (utterances.names, utterances.hop_seconds) == (("take",), None)
    assert_array_equal(*utterances, x)
    assert isinstance(utterances[0], np.memmap) == (x.nbytes > most_loaded)


def test_an_archive_may_mix_every_kind_of_matrix(write):
    kinds = {
        "float": (binary(X), X),
        "zoë": (text(X), X),
        "double": (binary(X.astype(np.float64)), X.astype(np.float64)),
        "empty": (binary(X[:0, :0]), X[:0]),
        "blank": (b" [ ]\n", X[:0]),
        "cm": (CM, np.float32([[10], [11], [74], [76], [330], [340], [960]])),
        "cm2": (CM2, np.float32([[-1, 1], [-0.6, -1]])),
        "cm3": (CM3, np.float32([[-1, 1], [-0.6, -1]])),
    }
    utterances = read_features(write(b"".join(f"{k} ".encode() + kinds[k][0] for k in kinds)))
    assert utterances.names == tuple(kinds)
    for frames, (_, expected) in zip(utterances, kinds.values(), strict=True):
        assert frames.dtype == expected.dtype
        assert_array_equal(frames, expected)


@pytest.mark.parametrize("newline", [b"\r\n", b"\r", b" \n\n"])
def test_a_text_archive_reads_the_same_however_it_was_saved(write, newline):
    content = (b"\xef\xbb\xbfa " + text(X) + b"b\t" + text(X[:1])).replace(b"\n", newline)
    utterances = read_features(write(content))
    assert utterances.names == ("a", "b")
    assert_array_equal(np.concatenate(list(utterances)), np.r_[X, X[:1]])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_script_gives_offsets_whole_files_and_ranges(write, encoding):
    first = b"a " + binary(X) + b"b "
    archive = write(first + text(2 * X), "my é:1.ark")
    write(binary(3 * X), "c.mat")
    lines = {
        "c c.mat": 3 * X,
        f"b\t{archive}:{len(first)} ": 2 * X,
        "a my é:1.ark:2": X,
        "rows my é:1.ark:2[5:8]": X[5:],
        "both c.mat[1:2,0:1]": 3 * X[1:3, :2],
        "columns c.mat[:,2:2]": 3 * X[:, 2:],
    }
    utterances = read_features(write("\r\n\r\n".join(["", *lines]).encode(encoding)))
    assert utterances.names == ("c", "b", "a", "rows", "both", "columns")
    for frames, expected in zip(utterances, lines.values(), strict=True):
        assert_array_equal(frames, expected)


def test_a_relative_path_is_from_the_script_and_else_from_the_working_folder(write, monkeypatch):
    monkeypatch.chdir(write(b"a " + binary(X), "a.ark").parent)
    Path("lists").mkdir()
    write("a a.ark:2\n", "lists/a.scp")
    utterances = read_features("lists/a.scp")
    write(b"a " + binary(-X), "lists/a.ark")
    assert_array_equal(read_features("lists/a.scp")[0], -X)
    monkeypatch.chdir("lists")
    assert_array_equal(utterances[0], X)


@pytest.mark.parametrize("before", ["", "a a.ark:2\n"])
def test_a_command_in_a_script_is_refused_and_never_run(write, tmp_path, before):
    write(b"a " + binary(X), "a.ark")
    with pytest.raises(ValueError, match=r"line \d: this is a command"):
        read_features(write(f"{before}b touch {tmp_path / 'ran'} | \n"))
    assert not (tmp_path / "ran").exists()


def test_utterances_can_be_indexed_read_again_and_pickled(write):
    utterances = read_features(write(b"a " + binary(X) + b"b " + binary(-X)))
    utterances[0][:] = 0
    assert_array_equal(list(utterances), list(pickle.loads(pickle.dumps(utterances))))
    assert_array_equal([utterances[np.int64(0)], utterances[-1]], [X, -X])
    with pytest.raises(IndexError, match="no position 2"):
        utterances[2]
    with pytest.raises(TypeError, match=r"names\.index"):
        utterances["a"]


@pytest.mark.parametrize("make", [lambda: GMM(2, 19), lambda: KMeans(2)], ids=["GMM", "KMeans"])
def test_a_model_streams_from_an_archive(write, monkeypatch, make):
    parts = np.random.default_rng(0).normal(size=(170, 1000, 19)).astype(np.float32)
    parts[::2] += 5
    path = write(b"".join(b"u " + binary(part) for part in parts))
    expected = make().train(parts.reshape(-1, 19))
    monkeypatch.setattr(rows, "MAX_BYTES_COPIED", 1 << 18)
    with at_most(parts.nbytes / 2):
        assert make().train(read_features(path)) == pytest.approx(expected)


DAMAGED = {
    "htk cut": (htk(X)[:-1], "cut short"),
    "htk huge": (b"\x7f\xff\xff\xff" + htk(X)[4:], "needs 25,769,803,764 more bytes"),
    "htk long": (htk(X) + bytes(12), "header gives 7 frames of 12 bytes"),
    "htk waveform": (struct.pack(">iihh", 3, 625, 2, 0) + bytes(6), "holds a waveform"),
    "sphinx": (struct.pack("<i", X.size) + X.tobytes(), "CMU Sphinx"),
    "npy huge": (saved(X).replace(b"(7, 3), }" + b" " * 9, b"(7000000000, 3), }"), "cut short"),
    "npy header": (b"\x93NUMPY\2\0\xff\xff\xff\xff{", "damaged .npy header"),
    "npy pickle": (saved(np.array([[None]])), "pickled objects"),
    "npy complex": (saved(X * 1j), "complex64"),
    "npy vector": (saved(X[0]), r"shape \(3,\)"),
    "ark cut": (b"a " + binary(X) + b"b " + binary(X)[:-1], "utterance 'b', is cut short"),
    "ark cut key": (b"a " + binary(X) + b"b", "no utterance starts at byte 101"),
    "ark huge": (b"a \0BFM " + struct.pack("<bibi", 4, 2**31 - 1, 4, 99), "cut short"),
    "ark huge cm": (b"a " + compressed(b"CM", 0, 1, (0, 2**31 - 1)), "cut short"),
    "ark negative": (b"a \0BFM " + struct.pack("<bibi", 4, -1, 4, -1), "claims -1 x -1"),
    "ark vector": (b"a \0BFV \4\1\0\0\0\0\0\0\0", "holds a vector"),
    "ark unclosed": (b"a [\n1 2\nb [\n3 4 ]", "'a', is cut short.*no closing bracket"),
    "scp offset": (b"a a.ark:999999999999999999", "line 1: .* has only 101 bytes"),
    "scp line": (b"a a.ark:2\n\nb\n", "line 3: expected `key archive:offset`"),
}
DAMAGED_WITHIN = {
    "ark ragged": (b"a [\n1 2\n3 ]", "1 values in row 2, but 2 in row 1"),
    "ark commas": (b"a [\n1 2\n3 4,5 ]", "more than numbers in row 2.*4,5"),
    "scp stale": (b"a a.ark:3", "line 1: .* no Kaldi matrix at byte 3"),
    "scp range": (b"a a.ark:2[0:10]", "range 0:10 does not lie within 0:6"),
}


@pytest.mark.parametrize("case", [*DAMAGED, *DAMAGED_WITHIN])
def test_a_damaged_file_is_refused_with_its_cause_and_nothing_is_allocated(write, case):
    content, cause = (DAMAGED | DAMAGED_WITHIN)[case]
    write(b"a " + binary(X), "a.ark")
    read = read_features if case in DAMAGED else lambda path: list(read_features(path))
    with at_most(1e6), pytest.raises(ValueError, match=rf"take\.wav.*{cause}") as caught:
        read(write(content))
    assert not isinstance(caught.value, FormatError)


def test_what_is_missing_or_cannot_be_read_twice_is_an_os_error(write, tmp_path):
    os.mkfifo(tmp_path / "pipe.ark")
    for path, cause in [
        (tmp_path / "absent", "No such file"),
        (tmp_path / "pipe.ark", "not a regular file"),
        (write("a pipe.ark:2", "a.scp"), "not a regular file"),
        (write("a absent.ark:2", "b.scp"), r"line 1: there is no .*absent\.ark"),
    ]:
        with pytest.raises(OSError, match=cause):
            read_features(path)


def test_audio_and_other_files_are_in_no_feature_format(write, tmp_path):
    silence = np.zeros(8000)
    for kind in ("WAV", "AIFF", "AU", "CAF", "NIST", "W64", "RF64", "FLAC", "OGG"):
        soundfile.write(tmp_path / kind, silence, 8000, format=kind)
    for name, codec in [("mp3", "mp3"), ("mp4", "aac"), ("ts", "mp2"), ("ac3", "ac3")]:
        encode(tmp_path / f"a.{name}", silence, 48000, codec)
    write(b"ID3\3\0\0\0\0\x1f\x40TIT2" + bytes(99), "a tag that is also a fair HTK header")
    write(b"ID3\3\0\0\x03\x68\x1f\x40TIT2" + bytes(99), "and a longer one")
    write(b"RIFF \0B\4WAVEfmt ", "a length that is also Kaldi's mark")
    write(f"a {DEMO}\n", "wav.scp")
    write("Meeting at 12:30\n", "notes")
    write(b"", "empty")
    for path in [DEMO, DEMO.with_suffix(".rttm"), *tmp_path.iterdir()]:
        with pytest.raises(FormatError, match="not a feature file"):
            read_features(path)


@pytest.mark.parametrize(
    "content",
    [
        htk(X),
        htk(X, MFCC | COMPRESSED | CHECKSUM),
        saved(X),
        b"a " + binary(X[:2]) + b"b " + CM + b"c " + CM2 + b"d " + CM3,
        b"a " + text(X[:2]) + b"b " + text(X[:1]),
        b"a a.ark:2\nb a.ark:2[1:3,0:1]\n",
    ],
    ids=["htk", "compressed htk", "npy", "ark", "text ark", "scp"],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::SyntaxWarning")
@pytest.mark.filterwarnings("ignore:.*too little text to tell its encoding")
def test_any_corruption_gives_matrices_or_an_error_that_names_the_file(write, content):
    write(b"a " + binary(X), "a.ark")
    chardet.detect("Привет всем".encode("cp1251"))  # Its tables are loaded once, whatever the file.
    rng = np.random.default_rng(0)
    scraps = [b"", b"\0", b"\xff\xff\xff\x7f", b"\xff" * 4, b"9" * 30, b"-", b"\n", b"[", b"]"]
    for _ in range(400):
        changed = bytearray(content)
        for start in rng.integers(len(content), size=rng.integers(1, 4)) // rng.integers(1, 4):
            scrap = scraps[rng.integers(len(scraps))] if rng.random() < 0.6 else rng.bytes(1)
            changed[start : start + rng.choice([len(scrap), 1, 999], p=[0.7, 0.2, 0.1])] = scrap
        message = "take.wav"
        with at_most(1e6):
            try:
                assert all(frames.ndim == 2 for frames in read_features(write(bytes(changed))))
            except (ValueError, OSError) as error:
                message = str(error)
        assert "take.wav" in message, changed


def test_real_htk_files_hold_what_hcopy_wrote(data):
    for name, n_features in [("test_mfcc", 39), ("test_fbank", 23)]:
        path = data / f"formats/htk/{name}.htk"
        utterances = read_features(path)
        assert (utterances.names, utterances.hop_seconds) == ((name,), 0.01)
        assert_array_equal(*utterances, np.fromfile(path, ">f4")[3:].reshape(142, n_features))


def test_real_archives_agree_whether_binary_compressed_or_text(data):
    plain, packed, typed = (
        read_features(data / f"formats/kaldi/feats{kind}.ark")
        for kind in ("", "_compressed", "_ascii")
    )
    assert (len(plain), len(typed), plain[0].shape) == (10, 2, (285, 13))
    assert (packed.names, typed.names) == (plain.names, plain.names[:2])
    for exact, frames in zip(plain, packed, strict=True):
        assert (abs(frames - exact) < np.ptp(exact, axis=0) / 100).all()  # 8 bits
    for exact, frames in zip(plain, typed, strict=False):
        assert_allclose(frames, exact, rtol=1e-6)  # Seven digits.


def test_real_sphinx_cepstra_are_not_taken_for_htk(data):
    with pytest.raises(ValueError, match="CMU Sphinx"):
        read_features(data / "formats/sphinx/goforward.mfc")


def test_no_other_real_file_is_taken_for_features(data):
    for path in data.rglob("*"):
        if path.is_file() and path.suffix not in (".htk", ".ark", ".mfc"):
            with pytest.raises(FormatError):
                read_features(path)
