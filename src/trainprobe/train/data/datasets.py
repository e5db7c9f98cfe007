"""From `data_path` to the samples for training, validation and test.

Token files are cut into samples of a fixed length, and blended, in the order that Megatron gives for a seed.
"""

from __future__ import annotations

import functools
import glob
import itertools
import math
import os
import pathlib
import zlib
from collections.abc import Callable, Sequence

import numpy as np

from trainprobe.errors import TrainprobeError, notify
from trainprobe.train.config.dataset import KEY, Source
from trainprobe.train.config.section import SettingError
from trainprobe.train.data.cache import Cache, new_array, stored_array
from trainprobe.train.data.indexed import Array, TokenFile, chunks
from trainprobe.train.data.tokenizing import is_text, tokenize

MAX_SAMPLES = 4_000_000_000
_FULL_EPOCH = 0.8  # a last epoch that is used less than this is shuffled apart, so that no sample comes twice too soon
_LANE = 512
_LANES = 1024


class Samples:
    """The documents are shuffled and joined into a stream, which is cut into samples, which are shuffled."""

    def __init__(
        self, file: TokenFile, documents: range, wanted: int | None, length: int, seed: int, cache: Cache
    ) -> None:
        self._file, self._length = file, length
        tokens = int(file.lengths[documents.start : documents.stop].sum(dtype=np.int64))
        if tokens <= (length if wanted is None else 1):
            raise TrainprobeError(
                f"{file.name} has {tokens} tokens in {len(documents)} documents for one part of the split; "
                "give that part a larger share, or add text"
            )
        epochs = 1 if wanted is None else max(1, -(-(wanted * length + 1) // tokens))
        count = (epochs * tokens - 1) // length
        if max(count, epochs * len(documents)) > MAX_SAMPLES:
            raise TrainprobeError(
                f"{file.name} would give more than {MAX_SAMPLES:,} samples or documents; lower `sizes`"
            )
        before_last = ((epochs - 1) * tokens - 1) // length
        is_apart = epochs > 1 and (wanted or 0) - before_last < int(_FULL_EPOCH * ((tokens - 1) // length))

        def build(folder: str) -> None:
            random = np.random.RandomState(seed)
            order = new_array(folder, "documents", "<i4", epochs * len(documents))
            _fill_shuffled(order, documents, len(order) - len(documents) if is_apart else 0, random)
            ends, total = new_array(folder, "ends", "<i8", len(order)), 0
            for part in chunks(0, len(order)):
                ends[part] = total + np.cumsum(file.lengths[order[part]], dtype=np.int64)
                total = int(ends[part.stop - 1])
            _fill_shuffled(
                new_array(folder, "samples", "<u4", count), range(count), before_last if is_apart else 0, random
            )

        folder = cache.entry(
            "samples", [file.identity, documents.start, documents.stop, epochs, is_apart, length, seed], build
        )
        self._documents, self._ends, self._samples = (
            stored_array(folder, name) for name in ("documents", "ends", "samples")
        )

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Array:
        """One token more than the length: the last label."""
        start = int(self._samples[index]) * self._length
        first, last = np.searchsorted(self._ends, [start, start + self._length], "right")
        pieces = [self._file.document(number) for number in self._documents[first : last + 1]]
        pieces[-1] = pieces[-1][: len(pieces[-1]) - (int(self._ends[last]) - start - self._length - 1)]
        pieces[0] = pieces[0][start - (int(self._ends[first - 1]) if first else 0) :]
        return np.concatenate(pieces, dtype=np.int64)


def _fill_shuffled(array: Array, values: range, cut: int, random: np.random.RandomState) -> None:
    """With the values over and over, shuffled in place before the cut and then after it."""
    for part in chunks(0, len(array)):
        array[part] = values.start + np.arange(part.start, part.stop) % len(values)
    random.shuffle(array[:cut])
    random.shuffle(array[cut:])


def normalized(weights: Sequence[float]) -> Array:
    shares = np.array(weights, np.float64)
    return np.asarray(shares / shares.sum())


class Blend:
    """Several sets of samples as one. Each turn goes to the set that is furthest behind its weight."""

    def __init__(self, parts: list[Samples], weights: Sequence[float], size: int, cache: Cache) -> None:
        def build(folder: str) -> None:
            fill_turns(
                normalized(weights), new_array(folder, "parts", "<i2", size), new_array(folder, "samples", "<u4", size)
            )

        folder = cache.entry("blend", [list(weights), size], build)
        self._parts, self._part_of, self._sample_of = (
            parts,
            stored_array(folder, "parts"),
            stored_array(folder, "samples"),
        )

    def __len__(self) -> int:
        return len(self._part_of)

    def __getitem__(self, index: int) -> Array:
        part = self._parts[int(self._part_of[index])]
        # A part that is used up starts over. Megatron fails there.
        return part[int(self._sample_of[index]) % len(part)]


def fill_turns(weights: Array, parts: Array, samples: Array, lane: int = _LANE) -> None:
    """Whose turn each place is, and how many turns that part has had.

    A turn depends on all before it, and a loop in Python would take minutes. But the rule forgets a wrong start. So
    stretches run side by side from guessed counts, and one runs again until it starts as the one before it ended.
    """
    counts = np.zeros(len(weights))
    for window in chunks(0, len(parts), lane * _LANES):
        firsts = np.arange(window.start, window.stop, lane, dtype=np.float64)
        starts = np.vstack([counts, _guessed_counts(weights, firsts[1:])])
        ends = np.empty_like(starts)
        chosen, earlier = np.empty((2, len(firsts), lane), np.int64)
        stale = np.arange(len(firsts))
        while len(stale):
            chosen[stale], earlier[stale], ends[stale] = _take_turns(weights, firsts[stale], starts[stale], lane)
            stale = 1 + np.flatnonzero((starts[1:] != ends[:-1]).any(axis=1))
            starts[stale] = ends[stale - 1]
        size, counts = window.stop - window.start, ends[-1]
        parts[window], samples[window] = chosen.ravel()[:size], earlier.ravel()[:size]


def _guessed_counts(weights: Array, places: Array) -> Array:
    fractions, counts = np.modf(places[:, None] * weights)
    ranking = np.argsort(np.argsort(-fractions, axis=1, kind="stable"), axis=1)
    return np.asarray(counts + (ranking < (places - counts.sum(axis=1))[:, None]))


def _take_turns(weights: Array, firsts: Array, counts: Array, lane: int) -> tuple[Array, Array, Array]:
    rows = np.arange(len(firsts))
    chosen, earlier = np.empty((2, lane, len(firsts)), np.int64)
    for turn in range(lane):
        chosen[turn] = (np.maximum(firsts + turn, 1)[:, None] * weights - counts).argmax(axis=1)
        earlier[turn] = counts[rows, chosen[turn]]
        counts[rows, chosen[turn]] = earlier[turn] + 1
    return chosen.T, earlier.T, counts


Dataset = Samples | Blend
_SURPLUS = 1.005  # Megatron asks each part of a blend for this much more than its share
_SCAN_TOKENS = 1 << 28
_SCAN_PARTS = 256


def places_of(path: str, beside: str) -> list[str]:
    """A relative path may also start from `beside`."""
    expanded = os.path.expanduser(os.path.expandvars(path.strip()))
    return [expanded, os.path.normpath(os.path.join(beside, expanded))]


def locate(source: Source, beside: str) -> list[str | list[str]]:
    """Each source: the prefix of a token file, or text files."""
    found: list[str | list[str]] = []
    for path in source.paths:
        places = places_of(path, beside)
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
    """Checks every token, once."""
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
    for (file, _, _), checksum in zip(checks, run_checks([check[1:] for check in checks], cache, share), strict=True):
        file.checksum = zlib.crc32(checksum, file.checksum)
    return files


def run_checks(checks: Sequence[tuple[object, Callable[[], int]]], cache: Cache, share: float) -> list[bytes]:
    """Each check's checksum, cached by what it depends on. Ranks divide the work by starting at their `share`."""
    first = int(share * len(checks))
    checksums = {number: _checked(cache, *checks[number]) for number in [*range(first, len(checks)), *range(first)]}
    return [checksums[number] for number in range(len(checks))]


def _checked(cache: Cache, depends_on: object, check: Callable[[], int]) -> bytes:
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
