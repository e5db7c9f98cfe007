"""What training needs beyond the base install: optional packages, and downloads of hf://OWNER/NAME."""

from __future__ import annotations

import importlib
import os
from typing import Any

from trainprobe.errors import TrainprobeError

_SCHEME = "hf://"


def optional_module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        missing = (error.name or name).partition(".")[0]
        is_framework = missing in ("torch", "mindspore")
        remedy = "install the build for your device" if is_framework else 'run `pip install ".[train]"` in a clone'
        raise TrainprobeError(f"this command needs the package `{missing}`; {remedy}") from error


def local_folder(location: str, patterns: list[str]) -> str:
    """Only the scheme makes a download, so a mistyped path never fetches a stranger's model."""
    if not location.startswith(_SCHEME):
        return os.path.expanduser(location)
    hub = optional_module("huggingface_hub")
    try:
        return str(hub.snapshot_download(location.removeprefix(_SCHEME), allow_patterns=patterns))
    except Exception as error:  # its HTTP client's errors share no base class
        reason = (str(error).strip() or type(error).__name__).splitlines()[0][:160]
        raise TrainprobeError(
            f"cannot download {location} ({reason}); check the name, or name a local folder"
        ) from error
