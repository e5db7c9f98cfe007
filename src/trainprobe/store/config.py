"""One rank's configuration, as packs and runs hold it. docs/config-format.md describes every field."""

from __future__ import annotations

import base64
import dataclasses
import json
import re
from typing import Any

import msgspec

VERSION = 2
IN_RUN = "config.json"
MAX_BYTES = 256 << 20
UNRESOLVED = "<unresolved>"
_FINGERPRINT_BYTES = 70 * 4


class Source:
    """The kinds of place that a setting comes from."""

    SCRIPT = "script"  # a launch script, a command line or a config
    MEGATRON = "megatron"
    OPTIMIZER = "optimizer"
    FRAMEWORK = "framework"


@dataclasses.dataclass
class Setting:
    name: str
    value: Any
    source: str = Source.SCRIPT
    file: str = ""
    line: int = 0
    unresolved: str = ""  # why the value is not known; `value` is then the script's own text
    overridden: list[Any] = dataclasses.field(default_factory=list)  # earlier values of a repeated option

    @property
    def is_unread(self) -> bool:
        """It stands for a whole file or line, whose settings are missing."""
        return self.value is None and bool(self.unresolved)


def unread(what: str, reason: str, file: str = "", line: int = 0) -> Setting:
    return Setting(what, None, file=file, line=line, unresolved=reason)


@dataclasses.dataclass
class TensorSummary:
    max: float | None = None
    min: float | None = None
    mean: float | None = None
    norm: float | None = None
    shape: list[int] | None = None
    dtype: str = ""
    fits: str = ""  # a narrower float type that holds its values exactly
    fingerprint: str = ""  # its row of little-endian float32, in base64
    digest: int = 0
    is_buffer: bool = False
    salt: int | None = None  # of an integer tensor, whose fingerprint is then that of its bits

    def __post_init__(self) -> None:
        if self.fingerprint and len(base64.b64decode(self.fingerprint, validate=True)) != _FINGERPRINT_BYTES:
            raise ValueError("a fingerprint has the wrong length")


@dataclasses.dataclass
class Draw:
    """The calls of one random function at one line."""

    op: str
    file: str
    line: int
    code: str
    count: int = 1
    seeds: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Generator:
    state: str
    seed: str = ""


@dataclasses.dataclass
class MicroStep:
    """What the job holds as a forward pass begins. None stands for not collected."""

    batch: dict[str, TensorSummary] | None = None
    weights: dict[str, TensorSummary] | None = None
    draws: list[Draw] | None = None  # since the pass before began
    generators: dict[str, Generator] | None = None  # those that have been seeded or drawn from


@dataclasses.dataclass
class Config:
    rank: int = 0
    world_size: int = 1
    variables: dict[str, str] | None = None
    passed_on: list[str] = dataclasses.field(default_factory=list)  # variables that a script sets for the job alone
    packages: dict[str, str] | None = None
    stack: dict[str, str] | None = None
    settings: list[Setting] = dataclasses.field(default_factory=list)
    micro_steps: list[MicroStep] = dataclasses.field(default_factory=list)

    @property
    def is_from_msprobe(self) -> bool:
        """Its packs have no stack; nor buffers, optimizers or switches."""
        return self.stack is None

    def encode(self, indent: int | None = 1) -> bytes:
        return json.dumps({"version": VERSION, **vars(self)}, default=vars, indent=indent).encode()


def package_name(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def decode(data: bytes) -> Config:
    """Raises ValueError for what is not a configuration."""
    try:
        content = json.loads(data)
        if isinstance(content, dict) and content.get("version") not in range(1, VERSION + 1):
            raise ValueError(f"it has format version {content.get('version')}, which needs a later trainprobe")
        config: Config = msgspec.convert(content, Config)
    except (TypeError, RecursionError) as error:
        raise ValueError(str(error)) from error
    return config
