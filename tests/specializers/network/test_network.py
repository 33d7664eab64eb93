import functools
import hashlib
import itertools
import os
import pickle
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto

import pycasp
from onnx_support import dense, embedder, recurrent, save
from pycasp import BackendError, Network, Pipeline
from pycasp.specializers.network import engines
from support import ROOT, noise, python
from svm_support import clusters, trained

RNG = np.random.default_rng(0)
WEIGHTS = RNG.normal(0, 0.1, (80, 5)).astype(np.float32)
X = RNG.normal(size=(300, 80)).astype(np.float32)


@pytest.fixture
def path(tmp_path):
    return dense(tmp_path / "dense é.onnx", WEIGHTS)


@pytest.fixture(params=["compiled", "onnxruntime"])
def engine(request, monkeypatch):
    monkeypatch.setenv("PYCASP_BACKEND", "openmp" if request.param == "compiled" else "numpy")
    return request.param


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PYCASP_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def pair(tmp_path):
    """Of a row of floats and some whole numbers: its negative, and its values at those places."""
    nodes = [("Neg", "x", "negative"), ("Gather", "x at", "chosen")]
    inputs = {"x": [3], "at": (TensorProto.INT64, ["K"])}
    return Network(save(tmp_path / "pair.onnx", nodes, inputs, {"negative": [3], "chosen": ["K"]}))


@pytest.fixture
def started(monkeypatch):
    """The options and providers of each session that is started. A GPU is pretended."""
    calls, real = [], onnxruntime.InferenceSession

    def start(content, options, providers, **keywords):
        calls.append((options, providers))
        session = real(content, options, providers[-1:], **keywords)
        session.get_providers = lambda: [p if isinstance(p, str) else p[0] for p in providers]
        return session

    monkeypatch.setattr(onnxruntime, "InferenceSession", start)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [engines._CUDA])
    return calls


def test_a_network_is_a_function_of_any_real_array(path, engine):
    network = Network(path)
    assert network.engine is None
    assert (network.inputs, network.outputs) == ({"x": (None, 80)}, {"y": (None, 5)})
    for x in (X, X.astype(float), X.tolist(), np.asfortranarray(X)):
        assert_allclose(network(x), np.tanh(X @ WEIGHTS), atol=1e-5)
    assert network.engine == engine
    assert network(X[:0]).shape == (0, 5)


def test_several_inputs_and_outputs_are_tuples(pair):
    for negative, chosen in (pair([1, 2, 3], [2, 0]), *pair.map([([1, 2, 3], [2.0, 0.0])])):
        assert (negative.tolist(), chosen.tolist()) == ([-1, -2, -3], [3, 1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([[1, 2, 3]], "each of 'x', 'at', and was given 1"),
        ([[1, 2], [0]], r"'x' of .*pair.onnx has the shape \(3,\).*given \(2,\)"),
        ([[1, 2, np.nan], [0]], "'x' .* is NaN"),
        ([[1, 2, 1e60], [0]], "beyond float32"),
        ([[1, 2, 3], [0.5]], "'at' .* takes int64"),
        ([["a", "b", "c"], [0]], "real numbers"),
        ([[1, 2, 3], [9]], r"pair.onnx cannot run on the shape \(3,\) and \(1,\): .*idx=9"),
    ],
)
def test_bad_input_is_refused_in_silence(pair, capfd, arguments, message):
    with pytest.raises(ValueError, match=message):
        pair(*arguments)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("kept", [0, 10, 1500])
def test_a_damaged_file_is_named(path, kept):
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"dense é\.onnx is damaged"):
        Network(path)
    with pytest.raises(FileNotFoundError, match="absent"):
        Network(path.with_name("absent.onnx"))


def test_weights_may_lie_in_a_file_beside_the_model(path, engine):
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w", size_threshold=0)
    assert path.stat().st_size < WEIGHTS.nbytes
    for weights in (WEIGHTS, -WEIGHTS):  # The model's own file stays the same.
        path.with_name("w").write_bytes(weights.tobytes())
        assert_allclose((network := Network(path))(X), np.tanh(X @ weights), atol=1e-5)
        assert network.engine == engine


def test_a_model_and_its_weights_may_be_links_as_in_the_hubs_cache(path, engine, tmp_path):
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w", size_threshold=0)
    (snapshot := tmp_path / "models--a--b/snapshots/1/onnx").mkdir(parents=True)
    for file, blob in {path: "models--a--b/blobs/2", path.with_name("w"): "blobs/3/4"}.items():
        (tmp_path / blob).parent.mkdir(parents=True)
        (snapshot / file.name).symlink_to(os.path.relpath(file.rename(tmp_path / blob), snapshot))
    for weights in (WEIGHTS, -WEIGHTS):
        (snapshot / "w").write_bytes(weights.tobytes())
        network = Network(snapshot / path.name)
        assert_allclose(network(X), np.tanh(X @ weights), atol=1e-5)
        assert network.engine == engine


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent", "keeps its weights in .*absent, which is missing"),
        ("../{folder.name}/w", "outside its own folder"),
        ("{folder}/w", "outside its own folder"),
        ("short", "is damaged"),
    ],
)
def test_weights_that_cannot_be_used_are_explained(path, engine, name, message):
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w", size_threshold=0)
    path.with_name("short").write_bytes(WEIGHTS.tobytes()[:100])
    (entry,) = engines.external_locations(model := onnx.load(path, load_external_data=False))
    entry.value = name.format(folder=path.parent)
    path.write_bytes(model.SerializeToString())
    with pytest.raises(ValueError, match=message):
        Network(path)(X)


def test_a_pickle_needs_no_file_and_a_later_edit_changes_nothing(path):
    network = Network(path)
    dense(path, -WEIGHTS)
    copy = pickle.loads(pickle.dumps(network))
    path.unlink()
    for each in (network, copy):
        assert_allclose(each(X), np.tanh(X @ WEIGHTS), atol=1e-5)


def test_it_is_a_stage_of_a_pipeline(backend, path):
    samples, features = noise(16000), functools.partial(pycasp.fbank, rate=16000)
    decide = trained(*clusters(40)).decision_function
    expected = decide(np.tanh(features(samples) @ WEIGHTS))
    found = Pipeline(features, Network(path, backend="auto"), decide)(samples)
    assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize("same_shapes", [False, True])
def test_map_keeps_the_order_and_the_bits_with_any_threads(path, engine, same_shapes):
    def refilled(size):
        batch = np.empty((size, 80), np.float32)
        for part in X.reshape(-1, size, 80):
            batch[:] = part
            yield batch

    network, results = Network(path), []
    for threads, size in [(1, 10), (5, 10), (2, 3)]:
        pycasp.configure({"threads": threads})
        results.append(np.concatenate(list(network.map(refilled(size), same_shapes=same_shapes))))
        assert_allclose(results[-1], np.tanh(X @ WEIGHTS), atol=1e-5)
    assert_array_equal(results[0], results[1])


def test_map_reads_only_a_little_ahead(path):
    pycasp.configure({"threads": 2})
    counter = itertools.count()
    next(Network(path).map(X for _ in counter))
    assert next(counter) <= 8


def test_threads_and_the_device_follow_the_configuration(path, started, monkeypatch):
    """Without CuPy, ONNX Runtime's GPU build runs even a network that could be compiled."""
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: started.append("preloaded"))
    network = Network(path)
    pycasp.configure({"threads": 3, "name_of_backend_to_use": "numpy"})
    network(X)
    assert (started[-1][0].intra_op_num_threads, started[-1][1]) == (3, [engines._CPU])
    pycasp.configure({"Network": {"name_of_backend_to_use": "cuda", "cuda_device_id": 2}})
    network(X)
    assert (started[-2], started[-1][1][0]) == ("preloaded", (engines._CUDA, {"device_id": 2}))
    Network(path, backend="numpy")(X)
    assert started[-1][1] == [engines._CPU]


def test_a_gpu_that_was_asked_for_is_never_replaced_by_the_cpu(path, pair, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [engines._CPU])
    monkeypatch.setitem(sys.modules, "cupy", None)
    pycasp.configure({"backend": "cuda", "cuda_device_id": 5})
    with pytest.raises(BackendError, match="needs CuPy"):
        Network(path)(X)
    with pytest.raises(BackendError, match=r'Leave onnxruntime .*"onnxruntime-gpu\[cuda,cudnn]=='):
        pair([1, 2, 3], [0])


FORKS = """
import os, sys, numpy, pycasp
pycasp.configure({"threads": 4})
network, x = pycasp.Network(sys.argv[1]), numpy.ones((50_000, 80))
expected = network(x)
if os.fork() == 0:  # The child leaves in the ordinary way, which frees what it inherited.
    sys.exit(not ((network(x) == expected).all() and len(list(network.map([x, x]))) == 2))
print(os.wait()[1], (network(x) == expected).all())
"""


def test_it_runs_in_a_forked_child_and_then_in_the_parent(path, engine):
    assert python("-c", FORKS, path, timeout=60).stdout == "0 True\n"


INTERRUPTED = """
import os, signal, sys, threading, numpy, pycasp
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without it.
network = pycasp.Network(sys.argv[1])
network.prepare((1, 500))
for run in (network, lambda x: list(network.map([x] * 9))):
    threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
    try:
        run(numpy.ones((20_000, 500)))
    except KeyboardInterrupt:
        print(network(numpy.ones((1, 500))).sum())
"""


@pytest.mark.slow
def test_ctrl_c_stops_a_run_that_would_take_minutes_and_leaves_it_usable(tmp_path, engine):
    nodes = [("MatMul", f"h{n} w", f"h{n + 1}") for n in range(3000)]
    shapes = {"h0": ["N", 500]}, {"h3000": ["N", 500]}
    path = save(tmp_path / "deep.onnx", nodes, *shapes, w=np.eye(500, dtype=np.float32))
    assert python("-c", INTERRUPTED, path, timeout=60).stdout == "500.0\n500.0\n"


def test_onnx_runtime_keeps_no_record_of_its_use(path, tmp_path):
    (home := tmp_path / "home").mkdir()
    script = "import sys, numpy, pycasp; pycasp.Network(sys.argv[1])(numpy.ones((1, 80)))"
    unset = dict.fromkeys(["ORT_DISABLE_TELEMETRY", "XDG_CACHE_HOME"])
    assert python("-c", script, path, HOME=home, **unset).returncode == 0
    assert list(home.iterdir()) == []


def test_a_model_s_shapes_are_noted_so_that_opening_it_again_starts_no_session(
    path, started, own_cache
):
    first, second = Network(path), Network(path)
    assert (second.inputs, second.outputs, len(started)) == (first.inputs, first.outputs, 1)
    (note,) = own_cache.glob("network-*.json")
    note.write_text("[[1]]")
    assert Network(path).inputs == first.inputs
    assert Network(dense(path, WEIGHTS[:, :3])).outputs != first.outputs


@pytest.mark.parametrize("n_rows", [0, 1, 2, 7, 300])
def test_rows_are_put_in_batches_and_come_back_one_by_one(path, engine, n_rows):
    def refilled(row):
        for row[:] in X[:n_rows]:
            yield row

    found = list(Network(path).map_rows(refilled(np.empty(80))))
    assert_allclose(np.reshape(found, (-1, 5)), np.tanh(X[:n_rows] @ WEIGHTS), atol=1e-5)


def test_rows_that_make_no_batch_are_refused(path, pair, tmp_path, engine):
    with pytest.raises(ValueError, match="must have one shape"):
        list(Network(path).map([X, X[:5]], same_shapes=True))
    with pytest.raises(ValueError, match="must have one shape"):
        list(Network(path).map_rows([X[0], X[1, :5]]))
    with pytest.raises(ValueError, match="needs a network with one input"):
        list(pair.map_rows(X))
    nodes = [("Transpose", "x", "y")]
    turned = Network(save(tmp_path / "t.onnx", nodes, {"x": ["N", 80]}, {"y": [80, "N"]}))
    with pytest.raises(ValueError, match="does not give a row for each row"):
        list(turned.map_rows(X))


@pytest.mark.parametrize("batch", [1, 3])
def test_rows_fill_a_batch_whose_length_is_fixed(tmp_path, engine, batch):
    shapes = {"x": [batch, 80]}, {"y": [batch, 5]}
    network = Network(save(tmp_path / "a.onnx", [("MatMul", "x w", "y")], *shapes, w=WEIGHTS))
    assert_allclose(list(network.map_rows(X[:7])), X[:7] @ WEIGHTS, atol=1e-5)
    assert network.engine == engine


def test_quantize_means_int8(tmp_path):
    path, rows = recurrent(tmp_path / "lstm.onnx"), X[:36].reshape(-1, 9, 8)
    narrow = pickle.loads(pickle.dumps(Network(path, precision="int8")))
    assert_array_equal(list(Network(path).map_rows(rows, quantize=True)), narrow(rows))
    assert 1e-4 < abs(narrow(rows) - Network(path)(rows)).max() < 0.05
    with pytest.raises(ValueError, match="precision must be 'float32' or 'int8', not 'int4'"):
        Network(path, precision="int4")


def test_a_program_is_built_once_and_again_if_any_of_it_is_damaged(path, own_cache):
    def builds():
        (network := Network(path)).prepare(X.shape, on_compile=lambda: calls.append(1))
        assert_allclose(network(X), np.tanh(X @ WEIGHTS), atol=1e-5)
        return len(calls)

    calls = []
    assert (builds(), builds()) == (1, 1)
    for count, kind in enumerate(["weights", "program"], 2):
        (kept,) = own_cache.glob(f"{kind}-*/data")
        kept.write_bytes(kept.read_bytes()[:-9])
        assert (builds(), builds()) == (count, count)


WARM = """
import hashlib, sys, numpy, pycasp, pycasp.io.files
pycasp.io.files._CLOCK_TICK_NS, sizes, sha256 = 0, [0], hashlib.sha256
hashlib.sha256 = lambda data: sizes.append(len(data)) or sha256(data)
network = pycasp.Network(sys.argv[1], precision="int8")
network(numpy.ones((3, 80)))
print(sorted({"onnx", "onnxruntime"} & set(sys.modules)), int(sys.argv[2]) in sizes, network.sha256)
"""


def test_a_warm_start_imports_no_onnx_and_hashes_only_a_file_that_has_changed(
    path, own_cache, monkeypatch
):
    def started():
        *facts, digest = python("-c", WARM, path, path.stat().st_size).stdout.rsplit(maxsplit=2)
        assert digest == hashlib.sha256(path.read_bytes()).hexdigest()
        return facts

    monkeypatch.setattr("pycasp.io.files._CLOCK_TICK_NS", 0)
    Network(path, precision="int8").prepare((3, 80))
    assert started() == ["[]", "False"]
    before = path.stat()
    os.utime(dense(path, -WEIGHTS), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert started() == ["['onnx', 'onnxruntime']", "True"]


def test_what_is_not_compiled_runs_on_onnx_runtime_and_is_explained(tmp_path, pair):
    nodes = [("Relu", "x", "h"), ("CumSum", "h axis", "y")]
    network = Network(save(tmp_path / "a.onnx", nodes, {"x": ["N", 80]}, {"y": None}, axis=1))
    assert "operator CumSum" in network.explain()
    assert "depends on the input's shape" in Network(embedder(tmp_path / "b.onnx")).explain()
    assert_allclose(network(X), X.clip(0).cumsum(axis=1), rtol=1e-5)
    assert (network.engine, "operator CumSum" in network.explain()) == ("onnxruntime", True)
    pair([1, 2, 3], [0])
    assert (pair.engine, "float32" in pair.explain()) == ("onnxruntime", True)


def test_without_a_compiler_onnx_runtime_runs_it(path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler-for-networks")
    network = Network(path, precision="int8")
    with pytest.warns(pycasp.PyCASPWarning, match="no-such-compiler"):
        assert_allclose(network(X), np.tanh(X @ WEIGHTS), atol=1e-5)
    assert network.engine == "onnxruntime"


def test_a_build_that_is_slightly_wrong_is_never_used(path, tmp_path, own_cache):
    """Not even with integers, whose own errors are larger. The right build is in the cache."""
    for precision in ("float32", "int8"):
        Network(path, precision=precision)(X)
    name = "openmp/network/elements.h.mako"
    (wrong := tmp_path / "mine" / name).parent.mkdir(parents=True)
    text = (ROOT / "pycasp/templates" / name).read_text()
    wrong.write_text(text.replace("(x, EVERY_LANE);", "(x, EVERY_LANE) * 1.01f;"))
    pycasp.configure({"template_path": tmp_path / "mine"})
    for precision in ("float32", "int8"):
        with pytest.warns(pycasp.PyCASPWarning, match=r"differed from ONNX Runtime by 1\.0%"):
            Network(path, precision=precision).prepare(X.shape)
        network = Network(path, precision=precision)  # It is not built or checked again.
        assert_allclose(network(X), np.tanh(X @ WEIGHTS), atol=1e-5)
        assert (network.engine, "differed" in network.explain()) == ("onnxruntime", True)


def test_a_network_that_needs_positive_inputs_can_be_checked(tmp_path):
    network = Network(save(tmp_path / "a.onnx", [("Log", "x", "y")], {"x": ["N", 80]}, {"y": None}))
    assert_allclose(network(abs(X)), np.log(abs(X)), atol=1e-6)
    assert network.engine == "compiled"


@pytest.mark.parametrize(("precision", "later"), [("float32", "onnxruntime"), ("int8", "compiled")])
def test_after_four_shapes_a_new_one_is_compiled_only_for_integers(tmp_path, precision, later):
    network, engines = Network(embedder(tmp_path / "a.onnx"), precision=precision), []
    for n_rows, length in [*enumerate(range(10, 16), 1), (9, 10)]:
        x = np.resize(X, (n_rows, length, 80))
        assert_allclose(network(x), abs(x).mean(axis=1), rtol=1e-5)
        engines.append(network.engine)
    assert engines == 4 * ["compiled"] + 2 * [later] + ["compiled"]


def test_only_auto_goes_on_if_the_c_compiler_fails(path, tmp_path, own_cache):
    (broken := tmp_path / "mine/openmp/network.c.mako").parent.mkdir(parents=True)
    broken.write_text("#error not today")
    pycasp.configure({"template_path": tmp_path / "mine"})
    with pytest.raises(pycasp.CompilerError, match="not today"):
        Network(path, backend="openmp")(X)
    network = Network(path)
    with pytest.warns(pycasp.PyCASPWarning, match="not today"):
        network(X)
    assert_allclose(network(X), np.tanh(X @ WEIGHTS), atol=1e-5)
