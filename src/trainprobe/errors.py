"""How trainprobe speaks up: one error for bad input, one line for a warning."""

import contextlib
import sys


class TrainprobeError(Exception):
    """Bad input. The message is one line that names the cause and the remedy."""


def notify(message: str) -> None:
    """Print a line on stderr. Never raises: the caller may be inside the user's job."""
    with contextlib.suppress(Exception):
        sys.stderr.write(f"trainprobe: {message}\n")
        sys.stderr.flush()
