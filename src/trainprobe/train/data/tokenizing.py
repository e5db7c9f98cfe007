"""From text and JSONL files to a token file, one document at a time."""

from __future__ import annotations

import contextlib
import dataclasses
import glob
import gzip
import io
import json
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trainprobe.common.decoding import UNICODE, encoding_of
from trainprobe.errors import TrainprobeError
from trainprobe.formats.settings.text import read_text
from trainprobe.train.data.indexed import Array, write_token_file
from trainprobe.train.extras import local_folder, optional_module

MAX_DOCUMENT = 64 << 20  # characters

BYTES = "bytes"
_FILES = ["tokenizer*", "special_tokens_map.json", "vocab.json", "merges.txt", "chat_template.jinja"]
_USUAL_END = "<|endoftext|>"
_BATCH_CHARACTERS = 1 << 20


def is_text(path: str) -> bool:
    return bool(re.search(r"(?i)\.(txt|text|md|rst|json|jsonl|ndjson)(\.gz)?$", path))


@dataclasses.dataclass
class Dropped:
    """The rows of JSONL that have no text, and the files that have none."""

    count: int = 0
    first: str = ""

    def add(self, place: str) -> None:
        self.count, self.first = self.count + 1, self.first or place

    def __str__(self) -> str:
        return f"{self.count:,} row(s) or file(s) without text, the first at {self.first}"


def read_documents(path: str, key: str, unit: str, dropped: Dropped | None = None) -> Iterator[str]:
    """`unit` says what a document of plain text is: a line, a paragraph or the file."""
    dropped, has_rows = dropped or Dropped(), False
    texts: Iterator[tuple[str, str]]
    if re.search(r"(?i)\.(json|jsonl|ndjson)(\.gz)?$", path):
        rows = ((f"{path}:{number}", line) for number, line in _lines(path) if line.strip())
        texts = ((place, _text_of(line, key, place)) for place, line in rows)
    else:
        texts = ((path, text) for text in _joined(path, unit) if text.strip())
    for place, text in texts:
        has_rows = True
        if text.strip():
            yield text
        else:
            dropped.add(place)
    if not has_rows:
        dropped.add(path)


def _lines(path: str) -> Iterator[tuple[int, str]]:
    number = 0
    try:
        with gzip.open(path) if path.lower().endswith(".gz") else open(path, "rb") as file:
            # Only Unicode: a wrong guess at another encoding would garble the training data unseen.
            text = io.TextIOWrapper(file, encoding_of(file.peek(4)[:4], UNICODE), "surrogateescape")
            while line := text.readline(MAX_DOCUMENT + 1):
                number += 1
                if len(line) > MAX_DOCUMENT:
                    raise TrainprobeError(f"{path}:{number} is longer than {MAX_DOCUMENT:,} characters; split it")
                if re.search("[\0\udc80-\udcff]", line):
                    raise UnicodeError
                yield number, line.removeprefix("\ufeff")  # files that were joined have one in the middle
    except UnicodeError as error:
        raise TrainprobeError(f"{path}:{max(number, 1)} is not UTF-8 text; convert the file, as with iconv") from error
    except (OSError, EOFError, zlib.error) as error:
        raise TrainprobeError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or error}; check the file"
        ) from error


def _joined(path: str, unit: str) -> Iterator[str]:
    held: list[str] = []
    size = 0
    for number, line in _lines(path):
        if line.strip() or unit == "file":
            held.append(line)
            size += len(line)
        if unit == "line" or (unit == "paragraph" and not line.strip()):
            yield "".join(held).rstrip("\n")
            held, size = [], 0
        if size > MAX_DOCUMENT:
            raise TrainprobeError(
                f"{path}:{number}: a {unit} is longer than {MAX_DOCUMENT:,} characters; use `--documents line`"
            )
    yield "".join(held).rstrip("\n")


def _text_of(line: str, key: str, place: str) -> str:
    try:
        row = json.loads(line, strict=False)
    except (ValueError, RecursionError) as error:
        raise TrainprobeError(
            f"{place} is not JSON ({getattr(error, 'msg', 'too deep')}); write one object on each line"
        ) from error
    if not isinstance(row, dict):
        raise TrainprobeError(f'{place} is not a JSON object; write {{"{key}": "..."}} on each line')
    name = key if key in row else next((name for name in row if name.strip().lower() == key.lower()), None)
    if name is None or not isinstance(row[name], str | None):
        raise TrainprobeError(
            f"{place} has no text under {key!r} (its keys are {list(row)[:8]}); name the key with `--json-key`"
        )
    return re.sub("[\ud800-\udfff]", "\ufffd", row[name] or "")  # half of a pair, which JSON allows and UTF-8 does not


@dataclass(frozen=True)
class Tokenizer:
    encode: Callable[[list[str]], Iterable[Sequence[int] | Array]]
    vocabulary: int
    eod: int | None


@dataclass(frozen=True)
class Tokenized:
    documents: int
    tokens: int
    vocabulary: int
    eod: int
    dropped: Dropped


def tokenizer_file(name: str) -> str:
    if name.lower() == BYTES:
        raise TrainprobeError("the tokenizer `bytes` has no files; leave `--tokenizer` out")
    path = local_folder(name, _FILES)
    path = os.path.join(path, "tokenizer.json") if os.path.isdir(path) else path
    if not os.path.isfile(path):
        raise TrainprobeError(f"there is no tokenizer at {path}; name a tokenizer.json, its folder, or hf://OWNER/NAME")
    return path


def load_tokenizer(name: str) -> Tokenizer:
    """`bytes`, a tokenizer.json, a folder that has one, or hf://OWNER/NAME."""
    if name.lower() == BYTES:
        return Tokenizer(lambda texts: (np.frombuffer(text.encode(), np.uint8) for text in texts), 257, 256)
    path, library = tokenizer_file(name), optional_module("tokenizers")
    try:
        tokenizer = library.Tokenizer.from_file(path)
    except Exception as error:  # the library raises nothing more specific
        raise TrainprobeError(f"{path} is not a Hugging Face tokenizer ({error}); name its tokenizer.json") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    end = _end_token(os.path.join(os.path.dirname(path), "tokenizer_config.json"))
    return Tokenizer(
        lambda texts: (encoding.ids for encoding in tokenizer.encode_batch_fast(texts)),
        max(tokenizer.get_vocab().values()) + 1,
        tokenizer.token_to_id(end or _USUAL_END),
    )


def copy_tokenizer(path: str, folder: str) -> None:
    """GPT-2's leaves its end token to its model's class, which an exported model does not have."""
    for pattern in _FILES:
        for file in filter(os.path.isfile, glob.glob(os.path.join(glob.escape(os.path.dirname(path)), pattern))):
            shutil.copyfile(file, os.path.join(folder, os.path.basename(file)))
    settings = os.path.join(folder, "tokenizer_config.json")
    if not _end_token(settings) and load_tokenizer(path).eod is not None:
        earlier = {}
        with contextlib.suppress(TrainprobeError, ValueError, TypeError):
            earlier = dict(json.loads(read_text(settings)))
        with open(settings, "w", encoding="utf-8") as out:
            json.dump(earlier | {"eos_token": _USUAL_END}, out)


def _end_token(path: str) -> str:
    try:
        token = json.loads(read_text(path))["eos_token"]
        return str(token["content"] if isinstance(token, dict) else token)
    except (TrainprobeError, ValueError, LookupError, TypeError, RecursionError):
        return ""


def tokenize(
    paths: Sequence[str],
    prefix: str,
    name: str,
    *,
    eod: int | None = None,
    key: str = "text",
    unit: str = "paragraph",
    on_progress: Callable[[int], None] = lambda tokens: None,
) -> Tokenized:
    """Every document ends with the token `eod`."""
    tokenizer = load_tokenizer(name)
    end = tokenizer.eod if eod is None else eod
    if end is None:
        raise TrainprobeError(f"{name} names no token for the end of a document; give its id as `eod`")
    if not 0 <= end < tokenizer.vocabulary:
        raise TrainprobeError(
            f"`eod` {end} is outside the tokenizer's vocabulary; choose from 0-{tokenizer.vocabulary - 1}"
        )

    dropped = Dropped()

    def documents() -> Iterator[Array]:
        total = 0
        for texts in _in_batches(text for path in paths for text in read_documents(path, key, unit, dropped)):
            for ids in tokenizer.encode(texts):
                yield np.append(np.asarray(ids, np.int32), end)
                total += len(ids) + 1
            on_progress(total)
        if not total:
            raise TrainprobeError(f"there is no text in {', '.join(paths[:3])}; check the files")

    return Tokenized(*write_token_file(prefix, documents(), tokenizer.vocabulary), tokenizer.vocabulary, end, dropped)


def _in_batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for text in texts:
        batch.append(text)
        size += len(text)
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch
