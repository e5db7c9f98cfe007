"""A rank's token trace: what each module gave for each token, in generation and in training.

It holds no token. A token goes by a keyed hash of itself and all tokens before it in its sequence.
"""

from __future__ import annotations

import dataclasses
import enum
import re
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from trainprobe.numerics.fingerprint import WIDTH
from trainprobe.store import parquet
from trainprobe.store.folder import Folder
from trainprobe.store.run.manifest import damaged
from trainprobe.store.steps.step import READ_ERRORS

FOLDER = "tokens"
KEY_VARIABLE = "TRAINPROBE_TOKEN_KEY"
DIGESTED = ("float32", "bfloat16", "float16")  # a weight has a digest of its values as each of these rounds them
_MAX_ROWS = 1 << 22

# `index` counts from the sequence's start, and `position` is what the model was told, or -1. `next` is the hash of the
# following token, or 0, and `logprob` is that token's. `before` counts the padding or other sequences before its own
# in its row. An unsure token may belong to another sequence.
TOKEN = np.dtype(
    [("sequence", "<i4"), ("index", "<i4"), ("position", "<i4"), ("key", "<i8"), ("next", "<i8"), ("logprob", "<f4"),
     ("before", "<i4"), ("is_decoded", "?"), ("is_unsure", "?")]
)  # fmt: skip
# The choice of the token after `index`. `raw` is its log-probability under the logits, `logprob` under the sampler,
# and `slope` the derivative of `raw` by a factor on the logits. The sampler could have drawn `kept` of `vocabulary`.
DRAW = np.dtype(
    [("sequence", "<i4"), ("index", "<i4"), ("next", "<i8"), ("how", "u1"), ("raw", "<f4"), ("logprob", "<f4"),
     ("slope", "<f4"), ("temperature", "<f4"), ("kept", "<i4"), ("vocabulary", "<i4")]
)  # fmt: skip
# A router's choice for one token: a keyed hash of the experts, and the last one's lead over the next, or NaN.
CHOICE = np.dtype([("experts", "<i8"), ("lead", "<f4")])


class How(enum.IntEnum):
    """How the next token was chosen."""

    SAMPLED = 0
    GREEDY = 1
    UNSEEN = 2


class Cut:
    """Why some passes were left out."""

    STEPS = "steps"  # the generation went on long after the chosen steps
    BUDGET = "budget"  # or, in compiled code, after the recorder's budget
    LARGE = "large"  # a pass of a job that does not generate
    FULL = "full"  # the trace of one step has reached its limit
    SAMPLE = "sample"  # only some of a large batch's sequences are traced
    BEAMS = "beams"  # beam search reorders its cache unseen
    FAILED = "failed"


@dataclasses.dataclass(frozen=True)
class Point:
    """A place in the model at which each token's values are taken."""

    module: str
    is_input: bool
    repeat: int  # how often the pass has been here before
    width: int


@dataclasses.dataclass
class ModuleFacts:
    op: str
    file: str
    line: int
    settings: dict[str, Any]


@dataclasses.dataclass
class Weight:
    size: int
    dtype: str
    digests: list[int]  # by `DIGESTED`. Those of a fused weight's parts add up to its own, modulo 2^32.
    levels: float = 0.0  # the share of distinct values in a matrix's first rows, which quantising lowers


@dataclasses.dataclass
class Model:
    """A model as some passes found it."""

    identity: int  # within the process
    prefix: str  # of its modules' paths in the job
    modules: dict[str, ModuleFacts]
    weights: dict[str, Weight]


@dataclasses.dataclass
class Header:
    model: int  # among the trace's
    step: int
    time: float
    has_gradients: bool
    points: list[Point]  # in the order of execution
    routers: list[tuple[str, int]]  # a module, and how many points came before its choice
    dtypes: dict[str, str]  # the coarsest in each module's own code
    sees_calls: bool = True  # those of the script, after the pass
    temperature: float | None = None  # by which the logits were divided, if they were seen


@dataclasses.dataclass
class Pass:
    header: Header
    tokens: NDArray[Any]
    sketches: NDArray[np.float32]  # by token, point and projection
    choices: NDArray[Any]  # by token and router


@dataclasses.dataclass
class Trace:
    key: str = ""  # a hash of the key of the hashes
    models: list[Model] = dataclasses.field(default_factory=list)
    cuts: dict[str, str] = dataclasses.field(default_factory=dict)  # each with its particulars
    passes: list[Pass] = dataclasses.field(default_factory=list)
    draws: list[NDArray[Any]] = dataclasses.field(default_factory=list)


def write_part(worker: Folder, number: int, part: Trace) -> None:
    """The first row has what is not of one pass, and each further row has a pass."""
    rows = [(Trace(part.key, part.models, part.cuts), np.concatenate([np.zeros(0, DRAW), *part.draws]), b"", b"")]
    passes = [(own.header, own.tokens, own.sketches.tobytes(), own.choices.tobytes()) for own in part.passes]
    headers, records, sketches, choices = zip(*rows, *passes, strict=True)
    columns = {
        "header": [msgspec.json.encode(header) for header in headers],
        "records": [own.tobytes() for own in records],
        "sketches": sketches,
        "choices": choices,
    }
    table = pa.table({name: pa.array(values, pa.large_binary()) for name, values in columns.items()})
    parquet.write_table(worker.child(FOLDER), f"{number}.parquet", table, use_dictionary=False, write_statistics=False)


@dataclasses.dataclass
class _Common:
    key: str
    models: list[Model]
    cuts: dict[str, str]


def read_trace(worker: Folder) -> Trace | None:
    """None if the rank has none."""
    folder, trace = worker.child(FOLDER), Trace()
    count = sum(bool(re.fullmatch(r"\d+\.parquet", name)) for name in folder.names()) if folder.exists() else 0
    for name in (f"{number}.parquet" for number in range(count)):
        try:
            first, *rows = parquet.read_table(folder, name, _MAX_ROWS).to_pylist()
            common = msgspec.json.decode(first["header"], type=_Common)
            trace.key = common.key or trace.key
            trace.models += common.models
            trace.cuts |= common.cuts
            trace.draws.append(np.frombuffer(first["records"], DRAW))
            trace.passes += [_pass_of(row, len(trace.models)) for row in rows]
        except (*READ_ERRORS, msgspec.DecodeError) as error:
            raise damaged(folder, name, error) from error
    return trace if count else None


def _pass_of(row: dict[str, bytes], models: int) -> Pass:
    header, tokens = msgspec.json.decode(row["header"], type=Header), np.frombuffer(row["records"], TOKEN)
    if not 0 <= header.model < models:
        raise ValueError("a pass names a model that is not there")
    sketches = np.frombuffer(row["sketches"], "<f4").reshape(len(tokens), len(header.points), WIDTH)
    return Pass(
        header, tokens, sketches, np.frombuffer(row["choices"], CHOICE).reshape(len(tokens), len(header.routers))
    )
