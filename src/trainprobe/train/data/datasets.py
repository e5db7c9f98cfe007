"""From `data_path` to the samples for training, validation and test."""

from __future__ import annotations

import functools
import glob
import itertools
import math
import os
import pathlib
import zlib
from collections.abc import Callable

from trainprobe.errors import notify
from trainprobe.train.config.dataset import KEY, Source
from trainprobe.train.config.section import SettingError
from trainprobe.train.data.cache import Cache
from trainprobe.train.data.indexed import TokenFile, chunks
from trainprobe.train.data.samples import Blend, Samples, normalized
from trainprobe.train.data.texts import is_text
from trainprobe.train.data.tokenizing import tokenize

Dataset = Samples | Blend
_SURPLUS = 1.005  # Megatron asks each part of a blend for this much more than its share
_SCAN_TOKENS = 1 << 28
_SCAN_PARTS = 256


def locate(source: Source, beside: str) -> list[str | list[str]]:
    """Each source: the prefix of a token file, or text files. A relative path may also start from `beside`."""
    found: list[str | list[str]] = []
    for path in source.paths:
        places = [os.path.expanduser(os.path.expandvars(path))]
        places.append(os.path.normpath(os.path.join(beside, places[0])))
        prefixes = [place.removesuffix(".bin").removesuffix(".idx") for place in places]
        prefix = next((p for p in prefixes if os.path.exists(f"{p}.idx") or os.path.exists(f"{p}.bin")), None)
        if prefix or not is_text(path):
            found.append(prefix or prefixes[0])
            continue
        texts = next(filter(None, ([p] if os.path.exists(p) else sorted(glob.glob(p)) for p in places)), None)
        if not texts:
            raise SettingError(f"{KEY}.data_path", f"names {path}, which does not exist; correct it")
        if not source.tokenizer:
            raise SettingError(
                f"{KEY}.data_path",
                f"names the text file {path}; set `tokenizer` in the same section, or run `trainprobe tokenize`",
            )
        found.append(texts)
    if source.tokenizer and not any(isinstance(place, list) for place in found):
        raise SettingError(f"{KEY}.tokenizer", "is set, but `data_path` names no text file; remove it")
    return found


def open_files(source: Source, beside: str, vocabulary: int, cache: Cache, share: float) -> list[TokenFile]:
    """Checks every token, once. Ranks divide that work by starting at their `share` of the way through."""
    files = [
        TokenFile(place)
        if isinstance(place, str)
        else TokenFile(_tokenized(place, source, cache), f"the text of {path}")
        for path, place in zip(source.paths, locate(source, beside), strict=True)
    ]
    checks: list[tuple[TokenFile, object, Callable[[], int]]] = []
    for file in files:
        checks.append((file, ["index", file.identity], file.check_index))
        for part in chunks(0, file.token_count, max(_SCAN_TOKENS, -(-file.token_count // _SCAN_PARTS))):
            check = functools.partial(file.check_tokens, part, vocabulary, source.pad)
            checks.append((file, [file.identity, part.start, vocabulary, source.pad], check))
    first = int(share * len(checks))
    order = [*range(first, len(checks)), *range(first)]
    checksums = {number: _checked(checks[number][1], checks[number][2], cache) for number in order}
    for number, (file, _, _) in enumerate(checks):
        file.checksum = zlib.crc32(checksums[number], file.checksum)
    return files


def _checked(depends_on: object, check: Callable[[], int], cache: Cache) -> bytes:
    folder = cache.entry("checked", depends_on, lambda folder: pathlib.Path(folder, "crc32").write_text(str(check())))
    return pathlib.Path(folder, "crc32").read_bytes()


def _tokenized(texts: list[str], source: Source, cache: Cache) -> str:
    def build(folder: str) -> None:
        eod = source.eod if source.eod >= 0 else None
        if (dropped := tokenize(texts, os.path.join(folder, "text"), source.tokenizer, eod=eod).dropped).count:
            notify(f"dropped {dropped}")

    inputs = filter(
        os.path.isfile, [*texts, source.tokenizer, *sorted(glob.glob(f"{glob.escape(source.tokenizer)}/*.json"))]
    )
    states = [(os.path.realpath(path), os.path.getsize(path), os.path.getmtime(path)) for path in inputs]
    return os.path.join(cache.entry("tokens", [states, source.tokenizer, source.eod], build), "text")


def build_dataset(
    files: list[TokenFile], source: Source, part: int, size: int, seed: int, cache: Cache, grown: int = 0
) -> Dataset:
    """`part` of the split is 0, 1 or 2. As in Megatron, the result can be longer than `size`.

    The order depends on `size`. With `grown`, the same samples come first, and a blend goes on with its files' others.
    """
    bounds = list(itertools.accumulate(normalized(source.split).tolist(), initial=0.0))

    def samples(file: TokenFile, wanted: int | None) -> Samples:
        documents = range(*(round(bound * len(file.lengths)) for bound in bounds[part : part + 2]))
        return Samples(file, documents, wanted, source.seq_length, seed, cache)

    if source.weights is not None:
        weights = normalized(source.weights).tolist()
        shares = [math.ceil(size * weight) for weight in weights]
        parts = [samples(file, math.ceil(share * _SURPLUS)) for file, share in zip(files, shares, strict=True)]
        return Blend(parts, weights, max(sum(shares), grown), cache)
    if len(files) == 1:
        return samples(files[0], size)
    parts = [samples(file, None) for file in files]
    return Blend(parts, list(map(len, parts)), min(max(size, grown), sum(map(len, parts))), cache)
