"""`MindDataset`: samples that are stored whole, a row each, in MindRecord files."""

from __future__ import annotations

import functools
import os
import zlib

import numpy as np

from trainprobe.errors import TrainprobeError
from trainprobe.formats.mindrecord import MindRecords, find_files
from trainprobe.store.checksums import of_file
from trainprobe.train.config.dataset import LOADER, Dataloader
from trainprobe.train.config.section import SettingError
from trainprobe.train.data.cache import Cache
from trainprobe.train.data.datasets import places_of, run_checks
from trainprobe.train.data.indexed import Array

_CHECKED_ROWS = 64


class Records:
    def __init__(self, loader: Dataloader, beside: str, length: int, vocabulary: int) -> None:
        places = [places_of(path, beside) for path in loader.dataset_files]
        self._files = find_files([next(filter(os.path.exists, each), each[0]) for each in places])
        self._rows = MindRecords(self._files)
        self._name, self._length, self._vocabulary = loader.dataset_files[0], length, vocabulary
        self._columns = loader.columns
        if absent := [name for name in self._columns if name not in self._rows.columns]:
            problem = f"names {absent[0]}, and {self._name} has only {', '.join(self._rows.columns)}"
            raise SettingError(f"{LOADER}.column_names", f"{problem}; correct it")
        if not len(self):
            raise SettingError(f"{LOADER}.dataset_files", "names files with no rows; correct it")
        # All rows are checked as they are read. These few show most mistakes before the job starts.
        self.read(np.unique(np.linspace(0, len(self) - 1, _CHECKED_ROWS).astype(np.int64)))

    def checksum(self, cache: Cache, share: float) -> int:
        """Of all files, in their order."""
        states = [(os.path.realpath(path), os.path.getsize(path), os.stat(path).st_mtime_ns) for path in self._files]
        checks = [(state, functools.partial(of_file, state[0])) for state in states]
        return zlib.crc32(b" ".join(run_checks(checks, cache, share)))

    def __len__(self) -> int:
        return len(self._rows)

    def read(self, indices: Array) -> dict[str, Array]:
        samples = list(map(self._sample, indices.tolist()))
        return {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}

    def _sample(self, index: int) -> dict[str, Array]:
        row = {name: values.ravel() for name, values in self._rows.row(index, self._columns).items()}
        where, places, ends = f"row {index} of {self._name}", np.arange(self._length), row.pop("actual_seq_len", None)
        for name, values in row.items():
            if len(values) != self._length:
                raise SettingError(
                    "model.seq_length", f"is {self._length}, and {where} has {len(values)} {name}; correct it"
                )
        # As in MindSpore Transformers, the mask's values are the tokens' weights.
        mask = row.get("loss_mask", np.ones(self._length)).astype(np.float32)
        if not (np.isfinite(mask) & (mask >= 0)).all():
            raise TrainprobeError(f"{where} has a `loss_mask` below 0 or not finite; write the files again")
        mask *= row["labels"] >= 0  # fine-tuning data marks its prompts with the label -100
        tokens: dict[str, Array] = {
            "input_ids": row["input_ids"].astype(np.int64),
            "labels": np.where(mask, row["labels"], 0).astype(np.int64),
        }
        for values in tokens.values():
            if len(outside := values[(values < 0) | (values >= self._vocabulary)]):
                problem = f"is {self._vocabulary}, and {where} has the token {outside[0]}"
                raise SettingError("model.vocab_size", f"{problem}; increase it, or use other data")
        # It does not use the stored positions either. Inside a document, only their differences matter.
        sample: dict[str, Array] = tokens | {"loss_mask": mask, "position_ids": places}
        if ends is not None:
            sample["documents"] = np.searchsorted(np.maximum.accumulate(ends), places, "right").astype(np.int32)
        return sample
