"""Where a non-finite value comes from, and what it harmed. These are small: they travel between processes."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Hashable

from trainprobe.findings import Finding


@dataclasses.dataclass(frozen=True, order=True)
class Birth:
    """A call at which a non-finite tensor first shows. Earlier ones sort first."""

    step: int
    call: int
    rank: int
    tensor: int
    site: tuple[str, str, str, int] = dataclasses.field(compare=False)  # phase, operator, file and line
    is_given: bool = False  # the call only read it: a batch, a weight, or a tensor of an earlier step
    mask: str = dataclasses.field(default="", compare=False)  # where the infinity that it turned into NaN was written
    missing: tuple[int, ...] = dataclasses.field(default=(), compare=False)  # unrecorded ranks that may have sent it


@dataclasses.dataclass(frozen=True)
class Arrival:
    """The result of a collective. Whose input it came from is settled once every rank has been read."""

    key: Hashable
    senders: tuple[int, ...]  # empty if any rank may be one
    at: Birth


class Mask(enum.IntEnum):
    """Whether a tensor's infinities were put there on purpose."""

    NO = 0
    MAYBE = 1  # they are if a softmax takes them
    YES = 2


@dataclasses.dataclass(frozen=True)
class Taint:
    """What is known of a non-finite tensor."""

    source: Birth | Arrival
    mask: Mask = Mask.NO
    became_nan: str = ""  # the call that turned the infinity into NaN
    came_back: str = ""  # the call whose backward pass read it from the forward pass

    @property
    def start(self) -> Birth:
        return self.source if isinstance(self.source, Birth) else self.source.at


@dataclasses.dataclass(frozen=True)
class Root:
    """A birth, and the way from there to another rank."""

    birth: Birth
    taint: Taint
    crossed: tuple[str, ...] = ()  # collectives, in the order in which it went through them


class Harmed(enum.Enum):
    """A non-finite value is a fault only if it gets to one of these."""

    LOSS = "the loss"
    OUTPUT = "the model's output"
    LAST_CALL = "the last call before the job ended"
    GRADIENT = "the gradient of {}"
    WEIGHT = "the weight {}"
    STATE = "the optimizer's state for {}"
    STATISTIC = "the running statistic {}"


@dataclasses.dataclass(frozen=True)
class Harm:
    what: Harmed
    name: str
    step: int
    rank: int
    taint: Taint

    def __str__(self) -> str:
        return self.what.value.format(self.name or "a tensor")


@dataclasses.dataclass(frozen=True)
class Attempt:
    """One try at an update. A loss scaler leaves out those whose gradients overflow."""

    step: int
    is_skipped: bool
    scale: float | None = None
    overflow: Harm | None = None


@dataclasses.dataclass
class RankTrace:
    """All that one rank has to say."""

    rank: int
    steps: list[int] = dataclasses.field(default_factory=list)  # those that were read
    harms: list[Harm] = dataclasses.field(default_factory=list)  # of the first step that has any
    sent: dict[Hashable, Taint] = dataclasses.field(default_factory=dict)  # by the key of a collective
    attempts: list[Attempt] = dataclasses.field(default_factory=list)
    calls: int = 0
    harmless: int = 0  # calls that made a non-finite value which went nowhere
    notes: set[str] = dataclasses.field(default_factory=set)
    saturation: Finding | None = None
