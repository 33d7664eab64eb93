import errno
import os

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pycasp import GMM
from pycasp.io import saved
from support import ROOT, mixture

X, START = mixture(100, 3, 2)


@pytest.fixture
def path(tmp_path):
    GMM(2, 3, START, variance_floor=5.0).save(tmp_path / "model.gmm")
    return tmp_path / "model.gmm"


def test_a_saved_model_comes_back_whole_from_exactly_its_path(path):
    assert list(path.parent.iterdir()) == [path]
    model = GMM.load(str(path))
    for loaded, original in zip(model.params, START, strict=True):
        assert_array_equal(loaded, original)
    model.train(X)
    assert_array_equal(model.covars, 5.0)


def test_format_version_1_opens():
    model = GMM.load(ROOT / "tests" / "stored" / "gmm-1.npz")
    assert model.weights.tolist() == [0.25, 0.75]
    assert model.means.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert model.covars.tolist() == [[1, 2, 3], [4, 5, 6]]


def test_format_version_1_opens_with_full_covariances():
    model = GMM.load(ROOT / "tests" / "stored" / "gmm-1-full.npz")
    assert model.cvtype == "full"
    assert model.means.tolist() == [[0, 1], [2, 3]]
    assert model.covars.tolist() == [[[2, 1], [1, 2]], [[3, -1], [-1, 4]]]


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space.*model\.gmm"):
        GMM(2, 3, START).save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_saving_keeps_a_link_and_the_file_s_permissions(path):
    link = path.with_name("link")
    link.symlink_to(path)
    path.chmod(0o600)
    GMM(1, 1, ([1], [[0]], [[1]])).save(link)
    assert GMM.load(path).n_components == 1
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_damaged_file_is_refused_by_name(path):
    whole = path.read_bytes()
    flipped = whole.replace(START.means.tobytes(), (START.means + 1).tobytes())
    for damaged in (b"", b"some text", whole[: len(whole) // 2], flipped):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"model\.gmm is damaged"):
            GMM.load(path)


@pytest.mark.parametrize(
    ("kind", "version", "arrays", "message"),
    [
        ("GMM", 2, {}, "version 2.*Upgrade"),
        ("SVM", 1, {}, "saved SVM, not a GMM"),
        ("GMM", 1, {}, "no entry 'means'"),
        ("GMM", 1, {"means": np.array([{}])}, "allow_pickle"),
    ],
)
def test_a_file_with_other_contents_is_refused(path, kind, version, arrays, message):
    saved.write(path, kind, version, {}, arrays)
    with pytest.raises(ValueError, match=message):
        GMM.load(path)
