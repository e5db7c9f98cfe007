"""The trainer, on MindSpore unless its settings name a framework."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from trainprobe_compat.refusals import refuse_given

import trainprobe
from trainprobe.train.config.loading import Settings
from trainprobe.train.progress import Step

__all__ = ["Trainer"]


class Trainer(trainprobe.Trainer):
    def __init__(self, config: str | os.PathLike[str] | Mapping[str, Any], **others: Any) -> None:
        refuse_given("Trainer", **others)
        is_unset = isinstance(config, str | os.PathLike | Mapping) and "framework" not in Settings(config, {}).values
        super().__init__(config, overrides={"framework": "mindspore"} if is_unset else None)

    def train(self, **options: Any) -> list[Step]:
        refuse_given("Trainer.train", **options)
        return super().train()
