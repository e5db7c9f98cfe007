"""Creating a run, and writing one worker's steps into it."""

from __future__ import annotations

import contextlib
import datetime
import json
import re
from typing import Any

from trainprobe.errors import TrainprobeError
from trainprobe.store import schema
from trainprobe.store.folder import Folder
from trainprobe.store.manifest import RANK_FOLDER, read_manifest
from trainprobe.version import __version__


def create_run(folder: Folder, options: dict[str, Any], *, overwrite: bool, only_rank: int | None) -> None:
    """Make `folder` a run. With `only_rank`, the other ranks' folders belong to other processes."""
    names = [name for name in folder.names() if not name.startswith(".")] if folder.exists() else []
    # Another node may have started first, but it writes the manifest before anything else.
    if names and schema.MANIFEST not in names:
        raise TrainprobeError(f"{folder.path} holds other files; record into a new or empty folder")
    if names:
        read_manifest(folder, any_version=overwrite)
    ranks = [match for name in names if (match := re.fullmatch(RANK_FOLDER, name))]
    recorded = [match[0] for match in ranks if only_rank in (None, int(match[1]))]
    if recorded and not overwrite:
        raise TrainprobeError(f"{folder.path} already holds a run; choose another folder or add --overwrite")
    for name in recorded:
        with contextlib.suppress(FileNotFoundError):
            folder.child(name).remove()
    if schema.EXITS in names and recorded and len(recorded) == len(ranks):  # a rank names its own, so this is tidying
        with contextlib.suppress(FileNotFoundError):
            folder.child(schema.EXITS).remove()
    manifest = {
        "format": schema.FORMAT,
        "version": schema.VERSION,
        "trainprobe": __version__,
        "created": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
    }
    write_json(folder, schema.MANIFEST, manifest | options)


def claim_rank(run: Folder, rank: int, worker: dict[str, Any]) -> Folder:
    """The folder of this process. A restarted worker gets one beside its first attempt."""
    attempt = 0
    while not (folder := run.child(f"rank{rank}.{attempt}" if attempt else f"rank{rank}")).claim():
        attempt += 1
    write_json(folder, schema.WORKER, {"rank": rank, **worker})
    return folder


def write_json(folder: Folder, name: str, content: dict[str, Any]) -> None:
    folder.write(name, json.dumps(content, indent=1).encode())
