"""Make a folder that tests and times the CUDA back end on a machine with no package index.

That machine has Python 3.12, NumPy, CuPy and nvcc. The folder has the wheels of all else that the
tests of the components need, the source, and `run.py`. PyAV alone would take most of the room, so
only libsndfile's formats can be read there.

With a recording, the folder also has the two diarization models. To make room for them, the machine
must then have SciPy, scikit-learn, ONNX and ONNX Runtime.
"""

import argparse
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

HERE = Path(__file__).parent
MAX_BYTES, RATE = 64_000_000, 16000

# With all that each needs, but for NumPy. The large ones are pinned, since they only just fit, and
# later releases of pytest need Pygments.
WHEELS = """
cffi pycparser mako markupsafe cloudpickle lazy-loader packaging platformdirs pyyaml threadpoolctl
tqdm xxhash pytest==8.3.5 iniconfig pluggy pytest-xdist execnet
"""
WITHOUT_MODELS = "scipy==1.18.1 scikit-learn==1.10.0 joblib narwhals"
WITH_MODELS = "click soundfile typing-extensions"
SOURCE = "pycasp", "apps", "tests", "benchmarks", "setup.cfg", "LICENSE"
LEFT_OUT = "*/__pycache__", "tests/apps", "tests/stored", "apps/*/events/*.npz", "*.opus"


def add_diarization(folder: Path, recording: Path) -> None:
    """The recording goes as Opus, in which an hour takes 8 MB. The benchmark makes a WAV of it."""
    import soundfile

    from pycasp.io import stream_audio
    from pycasp_apps.common import pretrained

    for model in pretrained.MODELS:
        shutil.copyfile(pretrained.load(model).path, folder / f"{model.role}.onnx")
    opus = {"subtype": "OPUS", "compression_level": 0.95}
    with soundfile.SoundFile(folder / "recording.ogg", "w", RATE, 1, **opus) as file:
        for block in stream_audio(recording, RATE):
            file.write(block[: 3600 * RATE - file.tell()])


def main(folder: Path, machine: str, recording: Path | None) -> None:
    (wheels := folder / "wheels").mkdir(parents=True)
    platforms = (f"--platform=manylinux{each}_{machine}" for each in ("2014", "_2_27", "_2_28"))
    options = "--quiet", "--no-deps", "--only-binary=:all:", "--python-version=3.12", *platforms
    download = sys.executable, "-m", "pip", "download", *options, "--dest", wheels
    wanted = f"{WHEELS} {WITH_MODELS if recording else WITHOUT_MODELS}".split()
    subprocess.run([*download, *wanted], check=True)
    if recording:
        add_diarization(folder, recording)

    def kept(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        return None if any(map(Path(member.name).match, LEFT_OUT)) else member

    with tarfile.open(folder / "source.tar.xz", "w:xz") as archive:
        for name in SOURCE:
            archive.add(HERE.parent / name, name, filter=kept)
    shutil.copy(HERE / "run.py", folder)
    size = sum(path.stat().st_size for path in folder.rglob("*"))
    if size > MAX_BYTES:
        raise SystemExit(f"{folder} takes {size / 1e6:.1f} MB, which is over {MAX_BYTES / 1e6:g}.")
    print(f"Copy {folder} ({size / 1e6:.1f} MB) to the machine, and there: python3 run.py")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="it must not be there yet")
    parser.add_argument("--machine", default="x86_64", choices=["x86_64", "aarch64"])
    parser.add_argument("--recording", type=Path, help="speech, to time diarization on")
    main(**vars(parser.parse_args()))
