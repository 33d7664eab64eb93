"""The two pretrained networks on one core, against ONNX Runtime and OpenVINO.

The rows come from the recording that is given. Each peer gets the better of two lengths of batch.
With --avx2, an x86 machine is held to plain AVX2: our compiler is told to use nothing newer, and a
temporary copy of ONNX Runtime is made to believe that the system has no AVX-512.
"""

import argparse
import importlib.util
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from common import Table, best_times, print_machine

import pycasp
from pycasp_apps.common import pretrained
from pycasp_apps.speech import embeddings, segmentation

N_ROWS, PEERS_BATCHES = 12, (1, 6)

Side = Callable[[], np.ndarray]


def hold_to_avx2(folder: Path) -> None:
    """ONNX Runtime has no setting for this. It asks the system with `xor ecx, ecx; xgetbv`."""
    os.environ["CC"] = f"{os.environ.get('CC', 'gcc')} -mno-avx512f -mno-avxvnni"
    package = Path(importlib.util.find_spec("onnxruntime").origin).parent
    (library,) = shutil.copytree(package, folder / package.name).glob("capi/*pybind11_state*.so")
    asks, answers = bytes.fromhex("31c9 0f01d0"), bytes.fromhex("b807000000")  # mov eax, 7
    if asks not in (code := library.read_bytes()):
        raise SystemExit("This release of ONNX Runtime cannot be held to AVX2.")
    library.write_bytes(code.replace(asks, answers))
    sys.path.insert(0, str(folder))


def on_onnx_runtime(path: Path, batches: list[np.ndarray]) -> Side:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    (given,) = onnxruntime.InferenceSession(path.read_bytes(), options).get_inputs()
    for axis, length in zip(given.shape, batches[0].shape, strict=True):
        if isinstance(axis, str):
            options.add_free_dimension_override_by_name(axis, length)
    session = onnxruntime.InferenceSession(path.read_bytes(), options)
    return lambda: np.concatenate([session.run(None, {given.name: x})[0] for x in batches])


def on_openvino(path: Path, batches: list[np.ndarray]) -> Side:
    sys.modules["openvino_telemetry"] = None  # Or it would report on its use.
    import openvino

    core = openvino.Core()
    if "BF16" not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        print("This processor has no bfloat16, so OpenVINO computes in float32.", file=sys.stderr)
    model = core.read_model(path.read_bytes())
    model.reshape(list(batches[0].shape))
    settings = {"INFERENCE_PRECISION_HINT": "bf16", "INFERENCE_NUM_THREADS": 1, "NUM_STREAMS": 1}
    compiled = core.compile_model(model, "CPU", settings)
    return lambda: np.concatenate([compiled(x)[0] for x in batches])


def compiled(path: Path, rows: np.ndarray, precision: str) -> Side:
    network = pycasp.Network(path, precision=precision)
    network.prepare(rows.shape)
    if network.engine != "compiled":
        raise SystemExit(network.explain())
    return lambda: np.array(list(network.map_rows(rows)))


def main(recording: Path, avx2: bool) -> None:
    print_machine()
    windows = np.resize(pycasp.load_audio(recording), (N_ROWS, 160_000))
    inputs = [
        [segmentation._levelled(each) for each in windows],
        [embeddings._normalised(embeddings.filter_banks(each)[:200]) for each in windows],
    ]
    peers = {"ONNX Runtime": on_onnx_runtime} | ({} if avx2 else {"OpenVINO, bf16": on_openvino})
    for model, rows in zip(pretrained.MODELS, map(np.array, inputs), strict=True):
        path = pretrained.load(model).path
        sides = [
            (name, make(path, np.split(rows, N_ROWS // batch)))
            for name, make in peers.items()
            for batch in PEERS_BATCHES
        ]
        sides += [(f"PyCASP, {each}", compiled(path, rows, each)) for each in ("float32", "int8")]
        times = best_times(*(side for _, side in sides))
        exact, results = sides[0][1](), {}
        for (name, side), seconds in zip(sides, times, strict=True):
            error = np.linalg.norm(side() - exact) / np.linalg.norm(exact)
            results[name] = min(results.get(name, (np.inf,)), (seconds, error))
        table = Table(f"The {model.role} network", "side", "ms a row", "x ONNX Runtime", "error")
        for name, (seconds, error) in results.items():
            ratio = results["ONNX Runtime"][0] / seconds
            table.row(name, 1e3 * seconds / N_ROWS, ratio, f"{error:.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", type=Path)
    parser.add_argument("--avx2", action="store_true")
    arguments = parser.parse_args()
    pycasp.configure({"threads": 1})
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.avx2:
            hold_to_avx2(Path(scratch))
        main(**vars(arguments))
