"""The JSON files of a run, and the check that a folder is a run at all."""

from __future__ import annotations

import json
from typing import Any, TypeVar

import msgspec

from trainprobe.errors import TrainprobeError, os_errors
from trainprobe.store import checksums
from trainprobe.store.folder import Folder
from trainprobe.store.run import schema

RANK_FOLDER = r"rank(\d+)(?:\.(\d+))?"
STEP_FOLDER = r"step(\d+)"
_MAX_JSON_BYTES = 16 << 20
T = TypeVar("T")


def damaged(folder: Folder, name: str, reason: object) -> TrainprobeError:
    detail = " ".join(str(getattr(reason, "strerror", None) or reason).split())[:120]
    return TrainprobeError(f"{folder.child(name).path} is damaged ({detail}); copy or record the run again")


def check_version(path: str, version: int, newest: int) -> None:
    if version > newest:
        raise TrainprobeError(
            f"{path} has format version {version}, and this trainprobe reads up to {newest}; upgrade trainprobe"
        )


def read_object(kind: type[T], folder: Folder, name: str, limit: int = _MAX_JSON_BYTES) -> T:
    try:
        return msgspec.convert(read_json(folder, name, limit), kind)
    except (ValueError, TypeError) as error:
        raise damaged(folder, name, error) from error


def read_json(folder: Folder, name: str, limit: int = _MAX_JSON_BYTES) -> dict[str, Any]:
    return _checked(folder, name, _parse(folder, name, limit))


def _checked(folder: Folder, name: str, content: dict[str, Any]) -> dict[str, Any]:
    try:
        checksums.check_json(content)
    except (ValueError, RecursionError) as error:
        raise damaged(folder, name, error) from error
    return content


def _parse(folder: Folder, name: str, limit: int) -> dict[str, Any]:
    try:
        content = json.loads(folder.read(name, limit))  # from bytes it detects a BOM and UTF-16
    except (OSError, ValueError, RecursionError) as error:
        raise damaged(folder, name, error) from error
    if not isinstance(content, dict):
        raise damaged(folder, name, "not a JSON object")
    return content


def read_manifest(folder: Folder, *, any_version: bool = False) -> dict[str, Any]:
    remedy = "name a folder written by `trainprobe record -o`"
    with os_errors(f"cannot read {folder.path}", remedy):
        if not folder.exists():
            raise TrainprobeError(f"{folder.path} does not exist; {remedy}")
        names = folder.names()
    if not names:
        raise TrainprobeError(f"{folder.path} is empty; {remedy}")
    if schema.MANIFEST not in names:
        raise TrainprobeError(f"{folder.path} is not a trainprobe run (it has no {schema.MANIFEST}); {remedy}")
    manifest = _parse(folder, schema.MANIFEST, _MAX_JSON_BYTES)
    if manifest.get("format") != schema.FORMAT:
        raise TrainprobeError(
            f"{folder.path} is not a trainprobe run (its {schema.MANIFEST} is another program's); {remedy}"
        )
    version = manifest.get("version")
    if not isinstance(version, int) or version < 1:
        raise damaged(folder, schema.MANIFEST, "no format version")
    if any_version:
        return manifest
    check_version(folder.path, version, schema.VERSION)
    return _checked(folder, schema.MANIFEST, manifest)
