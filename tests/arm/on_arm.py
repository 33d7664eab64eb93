"""A pytest plug-in that has the openmp back end build for 64-bit Arm, and run under qemu-user.

Only the kernels are emulated. Python and the twins stay on this machine, and arrays are copied
through shared memory for each call. Each keeps its place there, as a work space may hold pointers.
"""

import ctypes
import math
import mmap
import os
import re
import shutil
import subprocess
import threading
import uuid
from pathlib import Path

import numpy as np
import pytest

from pycasp.jit.compiler import Compiler

GCC, QEMU = "aarch64-linux-gnu-gcc", ("qemu-aarch64", "-cpu", "neoverse-n1")

# Each stretch of our memory has a window in the file, with room for an array to run past its end.
STRETCH, WINDOW, N_WINDOWS = 1 << 28, 1 << 29, 16

memcmp = ctypes.CDLL(None).memcmp


class Emulator:
    def __init__(self, folder):
        self.folder, self._lock = folder, threading.Lock()
        source, program = Path(__file__).with_name("caller.c"), folder / "caller"
        subprocess.run([GCC, "-O2", "-o", program, source, "-Wl,--no-as-needed", "-lm"], check=True)
        file, self._windows = os.memfd_create("arrays"), {}
        os.ftruncate(file, N_WINDOWS * WINDOW)
        self._memory = mmap.mmap(file, 0)
        command = [*QEMU, "-L", "/usr/aarch64-linux-gnu", program, str(file)]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, pass_fds=[file]
        )

    def call(self, library, function, types, arguments):
        words, copies = [], []
        with self._lock:
            for kind, given in zip(types, arguments, strict=True):
                if not kind.endswith("_array"):
                    words.append(f"d {float(given).hex()}" if kind == "double" else f"i {given:d}")
                    continue
                stretch, offset = divmod(given.ctypes.data, STRETCH)
                offset += self._windows.setdefault(stretch, len(self._windows)) * WINDOW
                words.append(f"a {offset} {len(given)} {math.prod(given.shape[1:])}")
                copies.append((given, np.ndarray(given.shape, given.dtype, self._memory, offset)))
            for array, copy in copies:
                copy[...] = array
            print(len(words), function, library, file=self.process.stdin)
            print(*words, file=self.process.stdin, flush=True)
            result = self.process.stdout.readline()
            assert result, f"{function} crashed on Arm."
            for array, copy in copies:
                if memcmp(array.ctypes, copy.ctypes, ctypes.c_size_t(array.nbytes)):
                    array[...] = copy
        return result.strip() if function == "compiler" else int(result)


class EmulatedLibrary:
    def __init__(self, emulator, path, source):
        self._emulator, self.source = emulator, source
        self._path = shutil.copy(path, emulator.folder / uuid.uuid4().hex)  # The cache may move it.

    def call(self, function, *arguments):
        (declared,) = re.findall(rf"^EXPORT [\w *]+\b{function}\(([^)]*)\)", self.source, re.M)
        types = [each.split()[0] for each in declared.split(",") if each != "void"]
        assert "float" not in types, "caller.c passes only doubles."
        return self._emulator.call(self._path, function, types, arguments)


@pytest.fixture(scope="session", autouse=True)
def _on_arm(tmp_path_factory):
    emulator = Emulator(tmp_path_factory.mktemp("arm"))

    def load(compiler, folder, source, flags):
        return EmulatedLibrary(emulator, folder / compiler.products[0], source)

    with emulator.process, pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", f"{GCC} -mcpu={QEMU[-1]}")
        patch.setenv("PYCASP_BACKEND", "openmp")
        patch.setattr(Compiler, "load", load)
        yield
