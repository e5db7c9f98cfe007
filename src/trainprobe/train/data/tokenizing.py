"""Text to a token file."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trainprobe.errors import TrainprobeError
from trainprobe.formats.settings.text import read_text
from trainprobe.train.data.indexed import Array, write_token_file
from trainprobe.train.data.texts import Dropped, read_documents
from trainprobe.train.extras import optional_module
from trainprobe.train.hub import local_folder

BYTES = "bytes"
_FILES = ["tokenizer*", "special_tokens_map.json", "vocab.json", "merges.txt", "chat_template.jinja"]
_USUAL_END = "<|endoftext|>"
_BATCH_CHARACTERS = 1 << 20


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
