"""What a known log line means."""

from __future__ import annotations

import dataclasses
import enum


class Kind(enum.Enum):
    CAUSE = enum.auto()  # the rank failed by itself, and the line says why
    EXCEPTION = enum.auto()  # the same, for a reason that only the script knows
    VAGUE = enum.auto()  # a wrapper, which a better line usually accompanies
    MISMATCH = enum.auto()  # two ranks disagreed; the one that noticed need not be the one at fault
    NETWORK = enum.auto()  # a dead peer looks the same, so it counts only if no rank failed by itself
    WAITED = enum.auto()  # gave up waiting for another rank
    ECHO = enum.auto()  # only died of another rank's failure


BETWEEN_RANKS = (Kind.MISMATCH, Kind.NETWORK, Kind.WAITED, Kind.ECHO)


@dataclasses.dataclass(frozen=True)
class Rule:
    code: str
    kind: Kind
    says: str  # follows "rank 3"
    needles: tuple[str, ...]
    advice: str
    requires: str = ""  # a pattern that the line must match as well
    suspects: str = ""  # a pattern whose group lists the ranks that the line accuses
    ends_job: bool = False  # it is said of the whole job, and not of the rank in whose log it stands
    node: str = ""  # a pattern with a group for the node that the line names
