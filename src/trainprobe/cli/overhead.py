"""Most reports take under a second, so the interpreter's start and exit count."""

import atexit
import functools
import gc
import os


@functools.cache
def cut_overhead() -> None:
    """Before NumPy is imported, and only in a command that starts no job, which would inherit the setting."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the matrices are 8 by 8; threads only slow the start
    atexit.register(gc.freeze)  # the exit would search every imported module for cycles
