"""The `train_dataset` section."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field, field_validator

from trainprobe.train.config.section import Count, Integer, Positive, Section, Seed, SettingError, Texts

COLUMNS = ["input_ids", "labels", "loss_mask", "position_ids"]
MAX_SOURCES = 4096
LOADER = "train_dataset.dataloader"
KEY = f"{LOADER}.config"


class Source(Section):
    data_path: Texts = Field(min_length=1, max_length=2 * MAX_SOURCES)
    seq_length: Positive = Field(ge=2, le=1 << 24)
    split: tuple[float, float, float] = (1, 0, 0)
    seed: Seed | None = None
    eod: Integer = -1
    pad: Integer = -1
    eod_mask_loss: bool = False
    reset_position_ids: bool = False
    reset_attention_mask: bool = False
    create_attention_mask: bool = True
    create_compressed_eod_mask: bool = False
    path_to_cache: str = ""
    tokenizer: str = ""

    @field_validator("split", mode="before")
    @classmethod
    def _shares(cls, value: Any) -> list[float]:
        words = value if isinstance(value, list | tuple) else re.split(r"[\s,;/，]+", str(value).strip(" ,"))  # noqa: RUF001
        shares = [_number(str(word)) for word in words]
        if not 1 <= len(shares) <= 3 or not all(0 <= share < math.inf for share in shares) or not shares[0]:
            raise ValueError('should be the shares of training, validation and test, as in "98, 1, 1"')
        return [*shares, 0, 0][:3]

    def problems(self) -> Iterator[SettingError]:
        if self.reset_attention_mask and not (self.create_attention_mask or self.create_compressed_eod_mask):
            yield SettingError(f"{KEY}.reset_attention_mask", "needs a mask; set `create_compressed_eod_mask` too")
        for name in ("eod_mask_loss", "reset_position_ids", "reset_attention_mask", "create_compressed_eod_mask"):
            if getattr(self, name) and self.eod < 0:
                yield SettingError(f"{KEY}.{name}", "needs the token that ends a document; set `eod`")
        weights = self.weights
        if weights is not None and (len(self.data_path) % 2 or not all(0 < weight < 1e300 for weight in weights)):
            yield SettingError(
                f"{KEY}.data_path", "has a weight that is missing or not above 0; put one before each path"
            )

    @property
    def weights(self) -> list[float] | None:
        numbers = [_number(word) for word in self.data_path[::2]]
        return None if all(map(math.isnan, numbers)) else numbers

    @property
    def paths(self) -> list[str]:
        return [path.strip() for path in (self.data_path[1::2] if self.weights else self.data_path)]

    @property
    def separates_documents(self) -> bool:
        return self.create_compressed_eod_mask or self.reset_attention_mask


def _number(word: str) -> float:
    try:
        return float(word)
    except ValueError:
        return math.nan


class Dataloader(Section):
    type: Literal["BlendedMegatronDatasetDataLoader", "MindDataset"] = "BlendedMegatronDatasetDataLoader"
    datasets_type: Literal["GPTDataset"] = "GPTDataset"
    sizes: list[Count] | None = Field(default=None, min_length=1, max_length=3)
    column_names: Texts = COLUMNS
    shuffle: bool = False
    config: Source | None = None
    dataset_files: Texts = Field(default_factory=list, max_length=MAX_SOURCES)

    def problems(self) -> Iterator[SettingError]:
        own, others = ("dataset_files", ("config", "sizes")) if self.reads_records else ("config", ("dataset_files",))
        for name in others:
            if getattr(self, name):
                yield SettingError(f"{LOADER}.{name}", f"does not apply to {self.type}; remove it, or change `type`")
        if not getattr(self, own):
            yield SettingError(f"{LOADER}.{own}", f"is missing, and {self.type} needs it; see docs/train-data.md")
        elif self.reads_records:
            if not {*COLUMNS[:2]} <= {*self.columns} <= {*COLUMNS, "actual_seq_len"}:
                optional = "loss_mask, position_ids and actual_seq_len"
                yield SettingError(
                    f"{LOADER}.column_names", f"is not supported; name input_ids, labels and any of {optional}"
                )
        elif self.config:
            yield from self._problems_of_tokens(self.config)

    def _problems_of_tokens(self, source: Source) -> Iterator[SettingError]:
        allowed = [COLUMNS]
        if source.create_compressed_eod_mask or source.create_attention_mask:
            allowed.append([*COLUMNS, "actual_seq_len" if source.create_compressed_eod_mask else "attention_mask"])
        if self.columns not in allowed:
            yield SettingError(
                f"{LOADER}.column_names",
                f"does not match the columns of the data set; write [{', '.join(allowed[-1])}]",
            )
        if self.sizes and not self.sizes[0]:
            yield SettingError(f"{LOADER}.sizes", "asks for no training samples; increase the first number")
        for part, size, share in zip(("training", "validation", "test"), self.sizes or (), source.split, strict=False):
            if size and not share:
                yield SettingError(
                    f"{KEY}.split", f"gives no documents to the {size} {part} samples; give them a share"
                )

    @property
    def reads_records(self) -> bool:
        return self.type == "MindDataset"

    @property
    def is_of_mindformers(self) -> bool:
        """MindSpore Transformers needs `type`, and this trainer does not."""
        return "type" in self.model_fields_set

    @property
    def columns(self) -> list[str]:
        is_default = self.reads_records and "column_names" not in self.model_fields_set
        return COLUMNS[:2] if is_default else [name.strip().lower() for name in self.column_names]


class TrainDataset(Section):
    dataloader: Dataloader
    drop_remainder: bool = True
    num_parallel_workers: Count = Field(default=1, le=256)
    prefetch_size: Positive = Field(default=1, le=64)
