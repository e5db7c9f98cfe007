"""Finding the traces in a folder, and which files belong together."""

from __future__ import annotations

import collections
import os
import re
from typing import NamedTuple

from trainprobe.errors import TrainprobeError
from trainprobe.formats.trace_files import File, list_files
from trainprobe.store.run import profile, schema
from trainprobe.store.run.manifest import RANK_FOLDER

_ASCEND_FILES = {
    "trace": r"trace_view\.json|msprof_(slice_\d+_)?\d+(_slice_\d+)?\.json",
    "kernels": r"kernel_details\.csv|op_summary.*\.csv",
    "statistics": r"op_statistic.*\.csv",
    "steps": r"step_trace_time\.csv",
    "collectives": r"communication\.json",
    "links": r"communication_matrix\.json",
    "database": r"ascend_(pytorch|mindspore)_profiler(_\d+)?\.db|msprof_\d+\.db",
    "analysis": r"analysis\.db",
}
_BESIDE = r"profiler_(info(_\d+)?|metadata)\.json"
_OUTPUT_FOLDERS = ("ASCEND_PROFILER_OUTPUT", "mindstudio_profiler_output")
_TRACE = r".*\.json(\.gz)?|.*\.trace(\.gz)?"


class NotATrace(TrainprobeError):
    pass


class Source(NamedTuple):
    """Consecutive steps of one rank."""

    path: str
    files: dict[str, list[File]]  # by their role
    is_certain: bool = True  # false for a JSON file that merely lies in the folder
    communication: tuple[str, ...] = ()  # the user's names for kernels that communicate


def find_sources(location: str | os.PathLike[str]) -> list[Source]:
    files = list_files(location)
    shown = os.fspath(location)
    is_one_file = len(files) == 1 and files[0].name == os.path.basename(shown).lower()
    if "://" not in shown and os.path.basename(shown.rstrip("/")) in _OUTPUT_FOLDERS:
        files += [file for file in list_files(os.path.join(shown, "..")) if re.fullmatch(_BESIDE, file.name)]
    by_folder: dict[str, list[File]] = collections.defaultdict(list)
    for file in files:
        by_folder[file.folder].append(file)
    if is_one_file:
        role = _ascend_role(files[0]) or {"csv": "kernels", "db": "database"}.get(files[0].name.rpartition(".")[2])
        return [Source(files[0].path, {role or "trace": files})]
    sources = _in_windows(_sources_of(by_folder), by_folder)
    if not sources:
        raise TrainprobeError(_why_none(shown, files))
    return sources


def _ascend_role(file: File) -> str | None:
    name = file.name.removesuffix(".gz")
    return next((role for role, pattern in _ASCEND_FILES.items() if re.fullmatch(pattern, name)), None)


def _sources_of(by_folder: dict[str, list[File]]) -> list[Source]:
    sources = []
    analysed = {folder.rpartition("/")[0] for folder in by_folder if folder.endswith("/" + _OUTPUT_FOLDERS[0])}
    for folder, files in by_folder.items():
        above, _, name = folder.rpartition("/")
        if any(outer in analysed and "/PROF_" in folder[len(outer) :] for outer in (above, above.rpartition("/")[0])):
            continue  # msProf's own export of what the framework's folder holds already
        roles: dict[str, list[File]] = collections.defaultdict(list)
        for file in files:
            if (role := _ascend_role(file)) and file.size:
                roles[role].append(file)
        if roles.keys() == {"database"} and f"{folder}/{_OUTPUT_FOLDERS[1]}" in by_folder:
            continue
        if roles.keys() & {"trace", "kernels", "database", "steps", "analysis", "statistics"}:
            root = above if name in _OUTPUT_FOLDERS else folder
            roles["about"] = [file for file in by_folder.get(root, []) if re.fullmatch(_BESIDE, file.name)]
            sources.append(Source(root, {role: _last_export(found) for role, found in roles.items()}))
        elif not any(file.name in (schema.MANIFEST, schema.WORKER) for file in files):
            others = (profile.MARKER, profile.NOTES)
            traces = [file for file in files if re.fullmatch(_TRACE, file.name) and file.name not in others]
            sources += [
                Source(file.path, {"trace": [file]}, is_certain=bool(re.search(r"trace|rank", file.name)))
                for file in traces
                if not re.fullmatch(f"{_BESIDE}|step.json", file.name)
            ]
    return sources


def _last_export(files: list[File]) -> list[File]:
    """Each export by msProf adds a set of files, named with the time."""
    stamps = {file: "" if "slice" in file.name else "".join(re.findall(r"_(\d{14})", file.name)) for file in files}
    return [file for file in files if stamps[file] in ("", max(stamps.values()))]


def _in_windows(sources: list[Source], by_folder: dict[str, list[File]]) -> list[Source]:
    """Adds what `trainprobe profile` wrote. Of a worker that was restarted, the last attempt counts."""
    latest: dict[object, tuple[int, Source]] = {}
    for source in sources:
        window = re.match(f"(.*)/{RANK_FOLDER}/{profile.WINDOW_FOLDER}(?=/)", source.path)
        if window is None:
            latest[source.path] = (0, source)
            continue
        own = {
            "notes": (window[0], profile.NOTES),
            "window": (window[0], profile.MARKER),
            "worker": (window[0].rpartition("/")[0], schema.WORKER),
            "run": (window[1], schema.MANIFEST),
        }
        for role, (folder, name) in own.items():
            source.files[role] = [file for file in by_folder.get(folder, []) if file.name == name]
        key, attempt = (window[1], window[2], window[4]), int(window[3] or 0)
        if key not in latest or latest[key][0] < attempt:
            latest[key] = (attempt, source)
    return [source for _, source in latest.values()]


def _why_none(shown: str, files: list[File]) -> str:
    if any(file.name == schema.MANIFEST for file in files):
        return f"{shown} is a run with no profiled step; make one with `trainprobe profile -o RUN`"
    if any(re.search(r"_ascend_(pt|ms)(/|$)|/PROF_\w+", file.folder) for file in files):
        remedy = "run `torch_npu.profiler.profiler.analyse` or `msprof --export=on` on it first"
        return f"{shown} holds only Ascend's raw data; {remedy}"
    return f"{shown} holds no trace; name a run of `trainprobe profile`, PyTorch's traces, or Ascend's output folders"
