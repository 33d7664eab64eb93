"""PyCASP in clean environments outside the checkout, on other versions of Python."""

import shutil
import subprocess
import sys

import pytest

from support import ROOT

pytestmark = pytest.mark.installs

JOBS = """
import pycasp
for runner in ("inline", "local"):
    print(pycasp.map(lambda x: -x, [1], runner=runner))
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, so that it shows what that lacks too."""
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    (path,) = folder.glob("*.whl")
    return path


def install(version, requirement, folder):
    """The folder of programs in a new environment."""
    found = shutil.which(f"python{version}")
    assert found, f"Put python{version} on the PATH."
    subprocess.run([found, "-m", "venv", "--without-pip", folder], check=True)
    pip = sys.executable, "-m", "pip", "--python", folder / "bin/python"
    subprocess.run([*pip, "install", "--quiet", "--no-compile", requirement], check=True)
    return folder / "bin"


@pytest.mark.parametrize("version", ["3.12", "3.13"])
def test_mrjob_runs_on_the_pythons_that_lack_what_it_imports(version, wheel, tmp_path):
    python = install(version, f"{wheel}[cluster]", tmp_path / "env") / "python"
    done = subprocess.run([python, "-c", JOBS], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[-1]\n[-1]\n", "")
