"""Compiles `csrc/` once for each version of it and of PyTorch, and loads it."""

import ctypes
import fcntl
import hashlib
import os
import pathlib
import subprocess
import tempfile

import torch

SOURCES = pathlib.Path(__file__).parent / "csrc"


def _compile(output):
    root = pathlib.Path(torch.__file__).parent
    # As one unit, since nearly all the time goes into PyTorch's headers.
    unit = "".join(f'#include "{path}"\n' for path in sorted(SOURCES.glob("*.cpp")))
    command = ["g++", "-std=c++20", "-O1", "-shared", "-fPIC", "-x", "c++", "-", "-o", output, f"-I{root}/include"]
    command += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    command += [f"-L{root}/lib", "-lc10", "-ltorch_cpu"]
    subprocess.run(command, input=unit, text=True, check=True)


def _built():
    digest = hashlib.sha256(f"{torch.__version__} {torch.version.git_version}".encode())
    for path in [*sorted(SOURCES.glob("*.cpp")), SOURCES / "device.h", pathlib.Path(__file__)]:
        digest.update(path.read_bytes())
    cache = pathlib.Path(__file__).parents[3] / "build/simulated"
    try:
        cache.mkdir(parents=True, exist_ok=True)
    except OSError:
        cache = pathlib.Path(tempfile.mkdtemp())
    path = cache / f"{digest.hexdigest()[:16]}.so"
    if not path.exists():
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                _compile(path.with_suffix(".part"))
                os.replace(path.with_suffix(".part"), path)
    return path


class State(ctypes.Structure):
    """`State` of `csrc/device.h`."""

    COUNTS = "kernels to_device to_host synchronisations unordered_reads live_bytes peak_bytes".split()
    _fields_ = (
        *((name, ctypes.c_int64) for name in COUNTS),
        *((name, ctypes.c_int64) for name in "matmul_hf32 conv_hf32 silent_hf32 no_float64 poison late_copies".split()),
        ("seed", ctypes.c_uint64),
        ("offset", ctypes.c_uint64),
    )


library = ctypes.CDLL(str(_built()))
library.simulated_is_capturing.restype = ctypes.c_bool
library.simulated_begin_capture.restype = ctypes.c_void_p
library.simulated_replay.restype = ctypes.c_char_p
library.simulated_replay.argtypes = library.simulated_free_graph.argtypes = [ctypes.c_void_p]
library.simulated_read_history.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
state = State.in_dll(library, "simulated_state")
