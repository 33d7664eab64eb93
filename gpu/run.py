"""Run the GPU's tests and benchmarks from this kit, the most telling first, and write a report.

It needs no network and installs nothing. Whatever the time does not allow is listed as not run.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path

KIT = Path(__file__).absolute().parent
STAGE_SHARE = 0.5  # Of all the time, so that one stage that hangs leaves room for others.

_DESCRIBE = """
import pprint, sys, pycasp.experimental
pycasp.configure({"backend": sys.argv[1]})
pprint.pp(pycasp.experimental.describe())
"""
_TESTS = {
    "Device arrays": "backends/test_device_arrays.py",
    "GMM kernels": "specializers/gmm/test_gmm_kernels.py",
    "k-means": "specializers/kmeans",
    "SVM kernels": "specializers/svm/test_svm_kernels.py",
    "Compiled functions": "specializers/custom/test_custom_arrays.py",
    "The memory map": "composition/test_memory_map.py",
    "Moving fits to the card": "specializers/test_offload.py",
    "The GMM": "specializers/gmm/test_gmm.py specializers/gmm/test_gmm_hard_data.py",
    "The SVM": "specializers/svm/test_svm.py specializers/svm/test_svm_probabilities.py",
}


def stages(backend: str) -> Iterator[tuple[str, list[str]]]:
    """Each one's name, and its arguments to Python."""
    has_models = (recording := KIT / "recording.ogg").exists()
    if has_models and backend == "cuda":  # The simulator would take days.
        yield "Diarization", ["benchmarks/gpu_diarization.py", str(recording)]
    tests = ({"Networks": "specializers/network"} if has_models else {}) | _TESTS
    yield "The back end", ["-c", _DESCRIBE, backend]
    marker = "gpu" if backend == "cuda" else "simulated"
    options = "-q", "--tb=short", "--maxfail=10", "-m", marker
    options += "-p", "xdist.plugin", "-n", "auto", "--maxprocesses=8"
    for name, paths in tests.items():
        yield name, ["-m", "pytest", *options, *(f"tests/{path}" for path in paths.split())]
        if name == "SVM kernels" and backend == "cuda":  # The simulator says nothing about speed.
            yield "Speed", ["benchmarks/gpu.py"]


def unpack(folder: Path) -> None:
    with tarfile.open(KIT / "source.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    for wheel in (KIT / "wheels").glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder / "site")


def perform(arguments: list[str], folder: Path, seconds: float) -> tuple[str, str]:
    """Its verdict, and what it printed."""
    variables = {
        "PYTHONPATH": os.pathsep.join(map(str, [folder, folder / "apps", folder / "site"])),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # The machine's own may not suit the kit's pytest.
        **dict.fromkeys(["PYCASP_CACHE_DIR", "PYCASP_TEST_CACHE"], str(folder / "kernels")),
        **{f"PYCASP_{file.stem.upper()}_MODEL": str(file) for file in KIT.glob("*.onnx")},
    }
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=folder,
            env=os.environ | variables,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            verdict = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        return verdict, log.read()


def main(backend: str, minutes: float, only: list[str] | None, report: Path) -> None:
    end, planned = time.monotonic() + 60 * minutes, dict(stages(backend))
    if unknown := set(only or ()) - planned.keys():
        raise SystemExit(f"There is no stage {min(unknown)!r}. Choose from: {', '.join(planned)}.")
    verdicts, logs = dict.fromkeys(only or planned, "not run"), ""
    with tempfile.TemporaryDirectory(prefix="pycasp-kit-") as temporary:
        unpack(folder := Path(temporary))
        for name in verdicts:
            if (left := end - (began := time.monotonic())) <= 0:
                break
            seconds = left if only else min(left, 60 * minutes * STAGE_SHARE)
            verdicts[name], output = perform(planned[name], folder, seconds)
            print(f"{name}: {verdicts[name]}, in {time.monotonic() - began:.0f} s", flush=True)
            logs += f"\n## {name}\n\n```\n{output.strip()}\n```\n"
            summary = "".join(f"- {each}: {verdict}\n" for each, verdict in verdicts.items())
            report.write_text(f"# PyCASP on {backend}\n\n{summary}{logs}", "utf-8")
    print(f"The report is {report}.")
    sys.exit(set(verdicts.values()) != {"passed"})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["cuda", "cuda-sim"], default="cuda")
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--only", nargs="+", metavar="STAGE")
    parser.add_argument("--report", type=Path, default=Path("report.md"))
    main(**vars(parser.parse_args()))
