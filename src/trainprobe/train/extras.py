"""The packages that training needs beyond the base install."""

from __future__ import annotations

import importlib
from typing import Any

from trainprobe.errors import TrainprobeError


def optional_module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        missing = (error.name or name).partition(".")[0]
        is_framework = missing in ("torch", "mindspore")
        remedy = "install the build for your device" if is_framework else 'run `pip install ".[train]"` in a clone'
        raise TrainprobeError(f"this command needs the package `{missing}`; {remedy}") from error
