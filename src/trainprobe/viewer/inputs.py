"""What a path holds, told from the names of its files."""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import os
import re

from trainprobe.errors import TrainprobeError, os_errors
from trainprobe.formats.trace_files import File, list_files
from trainprobe.store import config
from trainprobe.store.folder import open_folder
from trainprobe.store.run import live, profile, schema
from trainprobe.store.run.manifest import RANK_FOLDER, STEP_FOLDER, read_manifest
from trainprobe.store.run.roles import one_role


class Data(enum.Enum):
    RECORDING = enum.auto()
    TENSORS = enum.auto()  # one of msprobe's dumps, or a checkpoint
    TOKENS = enum.auto()  # a trace of a language model's passes, token by token
    CHECKS = enum.auto()  # of `selfcheck`
    METRICS = enum.auto()
    CURVES = enum.auto()  # that another program has logged
    PROFILE = enum.auto()
    SERVICE = enum.auto()
    MEMORY = enum.auto()
    CONFIGURATION = enum.auto()
    LOGS = enum.auto()


_IN_A_RUN = {
    Data.RECORDING: f"/{RANK_FOLDER}/{STEP_FOLDER}/{schema.MARKER}$",
    Data.TOKENS: f"/{RANK_FOLDER}/tokens/",
    Data.METRICS: f"/{RANK_FOLDER}/(metrics/|{live.HEARTBEAT}$)",
    Data.PROFILE: f"/{RANK_FOLDER}/{profile.WINDOW_FOLDER}/{profile.MARKER}$",
    Data.MEMORY: f"/{RANK_FOLDER}/memory/{STEP_FOLDER}/{schema.MARKER}$",
    Data.CONFIGURATION: f"/{RANK_FOLDER}/{config.IN_RUN}$",
    Data.LOGS: r"/node_\d+\.json$",
}


@dataclasses.dataclass
class Input:
    path: str
    data: set[Data]
    size: int
    stamp: str  # changes with any of its files


def examine(path: str, known: Data | None = None) -> Input:
    given = path = one_role(path)
    if "#" in path and "://" not in path:  # it may choose one run of an export
        from trainprobe.formats.curves.sources import source_at

        path = source_at(path).path
    folder = open_folder(path)
    with os_errors(f"cannot read {path}", "check the path"):
        if not folder.exists():
            raise TrainprobeError(f"{path} does not exist; name a run, a profile, or a folder of logs")
        is_run = folder.child(schema.MANIFEST).exists()
    files = list_files(path)
    data = _of_run(path, files) if is_run else {known} if known else _of_other(folder.path, files)
    if not data:
        raise TrainprobeError(
            f"{path} holds nothing to show; name a run with a finished step, a profile, a memory snapshot, "
            "a configuration pack, or a folder of logs"
        )
    lasting = [file for file in files if file.name != live.HEARTBEAT]
    stamp = hashlib.sha256(repr(lasting).encode(errors="replace")).hexdigest()
    return Input(given if Data.CURVES in data else folder.path, data, sum(file.size for file in files), stamp)


def _of_run(path: str, files: list[File]) -> set[Data]:
    manifest = read_manifest(open_folder(path))
    paths = "\n".join(file.path for file in files)
    data = {kind for kind, pattern in _IN_A_RUN.items() if re.search(pattern, paths, re.MULTILINE)}
    # A job that has just started has only its manifest.
    data |= {Data.METRICS} if manifest.get("monitor") else set()
    data |= {Data.CHECKS} if manifest.get("selfcheck") and Data.RECORDING in data else set()
    return data if Data.RECORDING in data else data - {Data.CONFIGURATION}


def _of_other(path: str, files: list[File]) -> set[Data]:
    from trainprobe.analysis.profile.service.analysis import holds_service

    if len(files) == 1 and files[0].name == os.path.basename(path).lower():
        if data := _by_ending(files[0]):
            if data is Data.PROFILE and _holds_curves(path):
                return {Data.CURVES}
            return {Data.SERVICE if holds_service(path) else data}
    elif holds_service(path):
        return {Data.SERVICE}
    from trainprobe.analysis.compare.readers.subjects import recognise
    from trainprobe.analysis.diagnose.logs.ranks import is_log
    from trainprobe.analysis.memory.ascend import is_ascend_table
    from trainprobe.analysis.memory.inputs import is_snapshot
    from trainprobe.analysis.profile.readers.discovery import find_sources

    try:
        traces = find_sources(path) if len(files) > 1 or os.path.isdir(path) else []
    except TrainprobeError:
        traces = []
    found = {
        Data.LOGS: any(re.search(_IN_A_RUN[Data.LOGS], file.path) for file in files),
        Data.PROFILE: any(source.is_certain for source in traces),
        Data.MEMORY: any(is_ascend_table(file) or is_snapshot(file) for file in files),
    }
    if any(found.values()):
        return {data for data, is_there in found.items() if is_there}
    if recognise(path) is not None:
        return {Data.TENSORS}
    # Weights & Biases keeps logs of its own beside a run.
    has_logs = any(is_log(file.path) for file in files) and not any(file.name.endswith(".wandb") for file in files)
    if (len(files) == 1 or not has_logs) and _holds_curves(path):
        return {Data.CURVES}
    if has_logs:
        return {Data.LOGS}
    return {Data.PROFILE} if traces else set()


def _holds_curves(path: str) -> bool:
    from trainprobe.formats.curves.sources import holds_curves

    return "://" not in path and holds_curves(path)


def _by_ending(file: File) -> Data | None:
    if re.search(r"\.(pickle|pkl)$|memory.*\.csv$", file.name):
        return Data.MEMORY
    if re.search(r"\.(json|trace|csv|db)(\.gz)?$", file.name) and "dump" not in file.name:
        return Data.PROFILE
    return Data.CONFIGURATION if file.name.endswith(".zip") else None
