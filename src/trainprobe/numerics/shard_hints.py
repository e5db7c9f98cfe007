"""What the user says of how weights are cut: `record --shard`."""

from __future__ import annotations

import dataclasses
import fnmatch
import re

from trainprobe.errors import TrainprobeError

_HINT = re.compile(r"\s*(\S.*?)\s*=\s*(-?\d)\s*(?:/\s*([1-9]\d{0,5})\s*(?:/\s*([1-9]\d{0,5})\s*)?)?")


@dataclasses.dataclass(frozen=True)
class Hint:
    glob: str
    axis: int
    count: int | None  # all ranks, if not given
    stride: int  # between the ranks of one group

    def matches(self, weight: str) -> bool:
        return any(fnmatch.fnmatchcase(weight, glob) for glob in (self.glob, f"{self.glob}.*"))

    def cut(self, axes: int, rank: int, world_size: int) -> tuple[int, int, int] | None:
        """The axis, and which of how many shards. None for a weight with no such axis, as a bias may be."""
        count = self.count or world_size
        if not -axes <= self.axis < axes or count < 2 or world_size % (count * self.stride):
            return None
        return self.axis, rank // self.stride % count, count


def parse_hint(text: str) -> Hint:
    if not (match := _HINT.fullmatch(text)):
        raise TrainprobeError(f"cannot read --shard {text[:60]!r}; write GLOB=AXIS[/RANKS[/STRIDE]], as in '*.fc1=0/2'")
    return Hint(match[1], int(match[2]), int(match[3]) if match[3] else None, int(match[4] or 1))
