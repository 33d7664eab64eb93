import pytest

import pycasp
from pycasp import ConfigurationError, backends
from pycasp.config import COMPONENTS, as_mapping, settings
from support import ROOT

EXAMPLES = {"components": "openmp", "mapreduce": "openmp", "numpy": "numpy", "openmp": "openmp"}


@pytest.mark.parametrize("path", sorted((ROOT / "configs").iterdir()), ids=lambda path: path.name)
def test_each_example_selects_its_back_end(path):
    pycasp.configure(path)
    if path.stem in ("cuda", "opencl"):  # There may be no card to open.
        assert {settings(component).backend for component in COMPONENTS} == {path.stem}
    else:
        assert backends.select("GMM").name == EXAMPLES[path.stem]


def test_the_thesis_s_keys_and_values_are_accepted(tmp_path):
    section = {"autotune": False, "template_path": str(tmp_path / "absent"), "cuda_device_id": 0}
    pycasp.configure(
        {
            "GMM": {"name_of_backend_to_use": "cilk", **section},
            "SVM": {"name_of_backend_to_use": "cuda", **section},
        }
    )
    assert (settings("GMM").backend, settings("SVM").backend) == ("openmp", "cuda")


def test_backend_is_the_short_name_of_the_thesis_s_key():
    pycasp.configure({"name_of_backend_to_use": "cuda", "GMM": {"backend": "numpy"}})
    assert (settings("GMM").backend, settings("SVM").backend) == ("numpy", "cuda")
    pycasp.configure({"backend": "openmp", "name_of_backend_to_use": "cilk"})  # They agree.
    assert settings("GMM").backend == "openmp"


def test_the_encoding_is_overridden_by_its_variable_and_is_sent_to_workers(monkeypatch):
    pycasp.configure({"encoding": 1251})
    assert settings().encoding == "cp1251"
    monkeypatch.setenv("PYCASP_ENCODING", "Shift-JIS")
    sent = as_mapping()
    monkeypatch.delenv("PYCASP_ENCODING")
    pycasp.configure(sent)
    assert settings().encoding == "shift_jis"


def test_each_source_overrides_the_weaker_ones_key_by_key(tmp_path, monkeypatch):
    def in_force():
        return settings("GMM").backend, settings("GMM").threads

    (tmp_path / "pycasp").mkdir()
    (tmp_path / "pycasp/config.yaml").write_text("threads: 3\nGMM: {name_of_backend_to_use: cuda}")
    (tmp_path / "named.yaml").write_text("name_of_backend_to_use: numpy")
    monkeypatch.setattr("platformdirs.user_config_path", lambda name, **_: tmp_path / name)
    assert in_force() == ("cuda", 3)
    monkeypatch.setenv("PYCASP_CONFIG", str(tmp_path / "named.yaml"))
    assert in_force() == ("numpy", 3)
    pycasp.configure(
        {"GMM": {"name_of_backend_to_use": "openmp"}, "name_of_backend_to_use": "cuda"}
    )
    assert in_force() == ("openmp", 3)
    monkeypatch.setenv("PYCASP_BACKEND", "numpy")
    monkeypatch.setenv("OMP_NUM_THREADS", "5,1")
    assert in_force() == ("numpy", 5)
    assert backends.select("GMM", "openmp").describe()["threads"] == "5"


def test_the_working_folder_is_never_searched(tmp_path, monkeypatch):
    (tmp_path / "pycasp").mkdir()
    for name in ("config.yaml", "pycasp.yaml", "pycasp/config.yaml"):
        (tmp_path / name).write_text("threads: 7")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", ".")
    assert settings().threads is None


def test_paths_are_relative_to_the_file(tmp_path, monkeypatch):
    monkeypatch.delenv("PYCASP_CACHE_DIR")
    (tmp_path / "c.yaml").write_text("cache_dir: built\nGMM:\n  template_path: mine")
    pycasp.configure(tmp_path / "c.yaml")
    assert settings("GMM").cache_dir == tmp_path / "built"
    assert settings("GMM").template_path == tmp_path / "mine"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_from_other_editors_read_the_same(tmp_path, encoding):
    text = "# Zoë\r\nThreads: '2'\r\ngmm:\r\n  NAME_OF_BACKEND_TO_USE: NumPy \r\n"
    (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
    pycasp.configure(tmp_path / "c.yaml")
    assert (settings("GMM").backend, settings("GMM").threads) == ("numpy", 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("treads: 2", "unknown key 'treads'. Did you mean 'threads'"),
        ("back_end: numpy", "Did you mean 'backend'"),
        ("backend: numpy\nname_of_backend_to_use: cuda", "cuda` conflicts .* backend to numpy"),
        ("SVM: {name_of_backend_to_use: cuda, backend: numpy}", "under SVM: `backend: numpy` con"),
        ("encoding: russian", "encoding: Expected an encoding such as"),
        ("encoding: base64", "encoding: Expected an encoding such as"),
        ("GMM: {encoding: gbk}", "top level"),
        ("GMN: {}", "Did you mean 'gmm'"),
        ("GMM: {autotun: true}", "under GMM: unknown key 'autotun'. Did you mean 'autotune'"),
        ("GMM: {threads: 2}", "top level"),
        ("GMM: numpy", "under GMM: expected `key: value`"),
        ("name_of_backend_to_use: opnmp", "Did you mean 'openmp'"),
        ("threads: 0", "threads: Expected a whole number from 1"),
        ("threads: true", "whole number"),
        ("threads: [1, 2]", "single value"),
        ("autotune: maybe", "true or false"),
        ("cache_dir: 3", "Expected a path"),
        ("threads: 1\nthreads: 2", "line 2: 'threads' is given twice"),
        ("GMM:\n\tautotune: true", "line 2.*spaces"),
        ("threads:\xa02\nautotune: true", "no-break spaces"),
        ("- threads", "expected `key: value`"),
        ("threads: !!python/object/apply:os.getpid []", "line 1.*constructor"),
        ("threads: \0", "read as YAML"),
    ],
)
def test_a_faulty_file_is_refused_and_changes_nothing(tmp_path, text, message):
    pycasp.configure({"threads": 3})
    (tmp_path / "c.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(ConfigurationError, match=rf"c\.yaml.*{message}"):
        pycasp.configure(tmp_path / "c.yaml")
    assert settings().threads == 3


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("PYCASP_BACKEND", "PYCASP_BACKEND: Unknown back end 'nonsense'"),
        ("PYCASP_ENCODING", "PYCASP_ENCODING: Expected an encoding"),
        ("OMP_NUM_THREADS", "OMP_NUM_THREADS: Expected"),
        ("PYCASP_CONFIG", "Cannot read.*nonsense: No such file"),
    ],
)
def test_a_faulty_variable_is_named(monkeypatch, name, message):
    monkeypatch.setenv(name, "nonsense")
    with pytest.raises(ConfigurationError, match=message):
        settings()
