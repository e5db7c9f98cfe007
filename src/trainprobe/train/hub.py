"""hf://OWNER/NAME as a local folder."""

from __future__ import annotations

import os

from trainprobe.errors import TrainprobeError
from trainprobe.train.extras import optional_module

_SCHEME = "hf://"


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
