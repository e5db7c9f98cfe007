"""What a leader keeps for its follower in one step, and the follower's account of what it has taken."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from trainprobe.store.folder import Folder
from trainprobe.store.run import schema
from trainprobe.store.run.manifest import damaged, read_json, read_object
from trainprobe.store.run.writer import write_json
from trainprobe.store.steps.whole import WholeFiles, WholeFolder

LEAD, FOLLOWED = "lead", "followed.json"  # in a step's folder
_INDEX = "index.json"
_MAX_INDEX_BYTES = 256 << 20


class Kept:
    """The kinds of item."""

    WEIGHT = "weight"
    STATE = "state"  # of an optimizer
    BATCH = "batch"
    INPUT = "input"  # of a module
    GRADIENT = "gradient"  # of a module's output
    DRAW = "draw"
    CHOICE = "choice"
    GENERATORS = "generators"  # of Python and NumPy, which draw alike on every device


@dataclasses.dataclass(slots=True)
class Item:
    kind: str
    place: str  # a model, or one of its forward passes
    module: str = ""
    name: str = ""
    code: str = ""  # equal for the same class, function or source line
    number: int = -1  # among the step's tensors
    scale: float = 1.0  # the loss scale that a gradient carries
    is_trained: bool = False
    shape: tuple[int, ...] = ()
    dtype: str = ""
    key: int = -1  # in the file, or -1 for a draw that was turned off
    file: str = ""


@dataclasses.dataclass
class Index:
    items: list[Item] = dataclasses.field(default_factory=list)
    boundaries: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # by model
    is_training: bool = False
    has_gradients: bool = False
    size: int = 0  # in bytes


@dataclasses.dataclass
class Replaced:
    """A recorded tensor that the follower has overwritten."""

    tensor: int  # its row holds the follower's own values
    taken: int  # the row of the values that it got
    leaders: int  # the leader's row
    position: int  # the first call that can have read them


@dataclasses.dataclass
class Forced:
    """A discrete choice in which the follower would have differed."""

    call: int
    changed: int
    count: int
    loss: float  # the largest distance between the score of its own choice and that of the leader's


@dataclasses.dataclass
class Own:
    """The follower's own weight, batch or draw beside the leader's. It holds none of their values."""

    kind: str
    name: str
    size: int
    dtypes: tuple[str, str]  # the leader's, then its own
    call: int = -1
    place: str = ""  # the forward pass
    module: str = ""
    is_trained: bool = False
    is_constant: bool = False  # the leader's takes one value, or counts up
    is_mask: bool = False  # both hold only zeros and ones
    both_count_up: bool = False  # as positions do, whatever the data
    error: float = 0.0  # relative
    correlation: float = 0.0
    samples: int = 0  # of each, for the following
    distribution_gap: float = 0.0  # the Kolmogorov-Smirnov statistic
    spread: float = 1.0  # its standard deviation over the leader's
    spread_noise: float = 0.0  # the standard error of that ratio's logarithm
    shift: float = 0.0  # between the means, in standard deviations
    is_noise: bool = False  # both are standard normal, or uniform on [0, 1)
    lost_offset: int | None = None  # the leader's is the first batch, moved by this much, and its own is not


@dataclasses.dataclass
class Followed:
    leader: int  # the checksum of the leader's tensors in this step
    is_first: bool  # the step before it was not followed
    replaced: list[Replaced] = dataclasses.field(default_factory=list)
    forced: list[Forced] = dataclasses.field(default_factory=list)
    own: list[Own] = dataclasses.field(default_factory=list)
    turned_off: list[int] = dataclasses.field(default_factory=list)  # calls whose draws were
    not_taken: list[int] = dataclasses.field(default_factory=list)  # those of them where the leader did draw
    transposed: list[str] = dataclasses.field(default_factory=list)  # the leader's weights

    def write(self, step: Folder) -> None:
        write_json(step, FOLLOWED, dataclasses.asdict(self))


def read_followed(step: Folder) -> Followed:
    return read_object(Followed, step, FOLLOWED, _MAX_INDEX_BYTES)


def identity_of(step: Folder) -> int:
    try:
        return int(read_json(step, schema.MARKER)["crc32"][schema.TENSORS])
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(step, schema.MARKER, error) from error


def digest_of(values: NDArray[Any]) -> bytes:
    return hashlib.sha1(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data, usedforsecurity=False).digest()


def _packed(values: NDArray[Any], dtype: str) -> NDArray[Any]:
    flat = values.reshape(-1)
    if dtype == "bool":
        return np.packbits(flat)
    if dtype == "bfloat16":
        return (flat.view(np.uint32) >> 16).astype(np.uint16)
    if flat.dtype.kind == "i" and flat.size:
        return flat.astype(np.min_scalar_type(min(-int(flat.max()) - 1, int(flat.min()))))
    return np.array(flat)


class LeadWriter:
    """Equal values are stored once. `step` gives the step's folder, which may move."""

    def __init__(self, step: Callable[[], Folder]) -> None:
        self.index = Index()
        self._step = step
        self._files = WholeFiles(
            lambda name, data: step().child(LEAD).write(name, data, is_private=True), safetensors.numpy.save
        )
        self._stored: dict[tuple[str, bytes], tuple[int, str]] = {}

    def add(self, item: Item, values: NDArray[Any] | None) -> None:
        """bfloat16 is given as float32."""
        self.index.items.append(item)
        if values is not None:
            item.shape, packed = values.shape, _packed(values, item.dtype)
            if (identity := (packed.dtype.str, digest_of(packed))) not in self._stored:
                self._stored[identity] = (key := len(self._stored)), self._files.add(key, packed, packed.nbytes)
                self.index.size += packed.nbytes
            item.key, item.file = self._stored[identity]

    def close(self) -> None:
        self._files.flush()
        write_json(self._step().child(LEAD), _INDEX, msgspec.to_builtins(self.index))


class LeadReader:
    def __init__(self, step: Folder) -> None:
        self._folder = step.child(LEAD)
        self.index = read_object(Index, self._folder, _INDEX, _MAX_INDEX_BYTES)
        self._files = WholeFolder(self._folder)

    def read(self, item: Item) -> NDArray[Any]:
        values = self._files.read(item.file, item.key)
        try:
            if item.dtype == "bool":
                values = np.unpackbits(values, count=int(np.prod(item.shape))).view(np.bool_)
            elif item.dtype == "bfloat16":
                values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
            return values.astype(np.int64 if values.dtype.kind == "i" else values.dtype, copy=False).reshape(item.shape)
        except (ValueError, TypeError) as error:
            raise damaged(self._folder, _INDEX, error) from error

    def verify(self) -> None:
        for file, key in sorted({(item.file, item.key) for item in self.index.items if item.key >= 0}):
            self._files.read(file, key)
