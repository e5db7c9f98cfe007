"""Whether a rank that has been long in one step is saving a checkpoint, and getting on with it."""

from __future__ import annotations

import re
import threading

from trainprobe.store.run.live import Stack

_SAVES = re.compile(r"_*(async_|legacy_)?save(_file)?|write_data")
_HOMES = re.compile(r"serialization|safetensors|checkpoint")
_OF_A_CHECKPOINT = re.compile(r"(save|write)\w*_(checkpoint|ckpt|pretrained|model|state|weights)")
_PROGRESS_BYTES = 1 << 18  # between two looks; a log is less
_QUIET_SECONDS = 60.0  # to gather and serialise, or to flush


def _is_saving(file: str, function: str) -> bool:
    return bool(_OF_A_CHECKPOINT.search(function) or (_SAVES.fullmatch(function) and _HOMES.search(file)))


def _written(path: str) -> int:
    try:
        with open(path) as file:
            return next(int(line.split()[1]) for line in file if line.startswith("wchar"))
    except (OSError, StopIteration):  # not every kernel counts
        return 0


class Saving:
    """Made on the training thread. A save that has written nothing for a minute is stalled like anything else."""

    def __init__(self) -> None:
        self._paths = f"/proc/self/task/{threading.get_native_id()}/io", "/proc/self/io"
        self._written = [_written(path) for path in self._paths]
        self._progressed: float | None = None

    def is_under_way(self, stack: Stack, now: float) -> bool:
        """The `stack` is empty while the step is still short."""
        before, self._written = self._written, [_written(path) for path in self._paths]
        thread_writes, process_writes = (b - a >= _PROGRESS_BYTES for a, b in zip(before, self._written, strict=True))
        # Other threads may write all the time, so theirs counts only while this one is in a function that saves.
        if not (stack and thread_writes) and not any(_is_saving(file, function) for file, _, function in stack):
            self._progressed = None
            return False
        if self._progressed is None or process_writes:
            self._progressed = now
        return now - self._progressed < _QUIET_SECONDS
