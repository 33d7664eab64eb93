import bz2
import gzip
import lzma

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

from pycasp import read_libsvm

TEXT = "+1 1:0.5 3:-2e-1\n-1\n2 2:7\n"
ROWS, LABELS = [[0.5, 0, -0.2], [0, 0, 0], [0, 7, 0]], [1, -1, 2]


@pytest.fixture
def read(tmp_path):
    def read(data, *arguments, **options):
        (tmp_path / "table").write_bytes(data.encode() if isinstance(data, str) else data)
        return read_libsvm(tmp_path / "table", *arguments, **options)

    return read


@pytest.mark.parametrize(
    "data",
    [
        TEXT,
        TEXT.rstrip(),
        TEXT.replace("\n", " \r\n\r\n").replace(" ", "\t"),
        TEXT.replace("\n", "\r"),
        f"# A title\n{TEXT}".replace("7", "7 # why"),
        TEXT.replace("1:0.5 3:-2e-1", "3:-.2 1:5E-1"),
        TEXT.replace("2 2", "2.0 2"),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        *(module.compress(TEXT.encode()) for module in (gzip, bz2, lzma)),
    ],
    ids=range(12),
)
def test_a_table_reads_alike_however_it_was_saved(read, data):
    x, y = read(data)
    assert (x.tolist(), y.tolist(), y.dtype) == (ROWS, LABELS, np.int64)
    assert read(data, sparse=True)[0].toarray().tolist() == ROWS


@pytest.mark.parametrize("zero_based", [False, True])
def test_it_reads_what_scikit_learn_does(tmp_path, zero_based):
    rng, path = np.random.default_rng(0), str(tmp_path / "table")
    x = rng.normal(size=(50, 9)) * 10.0 ** rng.integers(-99, 99, 9) * (rng.random((50, 9)) < 0.4)
    dump_svmlight_file(x, rng.normal(size=50), path, zero_based=zero_based)
    x, y = read_libsvm(path, 12, zero_based=zero_based)
    expected, labels = load_svmlight_file(path, n_features=12, zero_based=zero_based)
    assert_array_equal(x, expected.toarray())
    assert_array_equal(y, labels)


def test_a_very_wide_table_is_read_only_as_a_sparse_one(read):
    with pytest.raises(ValueError, match="Pass sparse=True"):
        read("1 99999999999:1\n")
    assert read("1 99999999999:1\n", sparse=True)[0].shape == (1, 99999999999)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "has no rows"),
        ("1 1:1\nyes 1:1", "line 2: expected one number as the label.*'yes'"),
        ("1,2 1:1", "label.*'1,2'"),
        ("1:1 2:1", "label.*'1:1'"),
        ("1 1:0,5", "index:value.*'1:0,5'"),
        ("1 qid:3 1:1", "'qid:3'"),
        ("1 1:nan", "'1:nan'"),
        ("1 1:1 2:", "'2:'"),
        ("1 1:1e999", "too large"),
        ("1 2:1 1:1 2:3", "index 2 appears twice"),
        ("1 0:1", "zero_based=True"),
        ("1 6:1", "index 6 is past the 5 features"),
        (b"1 1:1 \0\x81", "is not UTF-8 text"),
        (gzip.compress(TEXT.encode())[:-9], "damaged or cut short"),
        (b"BZh9 and no more", "damaged or cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_table_is_named_with_its_line(read, data, message):
    with pytest.raises(ValueError, match=f"table.*{message}"):
        read(data, 5)


@pytest.mark.parametrize("n_features", [0, 2.5, "3"])
def test_a_bad_feature_count_is_named(read, n_features):
    with pytest.raises(ValueError, match="n_features must be a whole number"):
        read(TEXT, n_features)
