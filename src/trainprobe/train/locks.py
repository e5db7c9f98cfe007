"""A lock between processes that ends with its holder. A file system without locks does without."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def locked(path: str, *, waits: bool = True) -> Iterator[None]:
    """Unless it waits, it raises BlockingIOError where another process has the lock."""
    with open(path, "ab") as file:
        try:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
        except BlockingIOError:
            raise
        except (ImportError, OSError):
            pass
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                os.unlink(path)
