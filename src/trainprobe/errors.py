"""How trainprobe speaks up: one error for bad input, one line for a warning."""

import contextlib
import re
import sys
from collections.abc import Iterator


class TrainprobeError(Exception):
    """Bad input. The message is one line that names the cause and the remedy."""


class SeveralErrors(TrainprobeError):
    """All that is wrong with one input, with a line for each."""

    def __init__(self, lines: list[str]) -> None:
        super().__init__(lines)
        self.lines = lines

    def __str__(self) -> str:
        return "\n".join(self.lines)


@contextlib.contextmanager
def os_errors(problem: str, remedy: str) -> Iterator[None]:
    """Turns an OSError into bad input, with the system's reason between the problem and the remedy."""
    try:
        yield
    except OSError as error:
        raise TrainprobeError(f"{problem}: {error.strerror or error}; {remedy}") from error


def printable(text: str) -> str:
    """Here, and not beside rich: to import that in a job would draw from its random generator."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)


def notify(message: str) -> None:
    """Print a line on stderr. Never raises: the caller may be inside the user's job."""
    with contextlib.suppress(Exception):
        sys.stderr.write(f"trainprobe: {message}\n")
        sys.stderr.flush()
