"""The output folder of a comparison: `bench/`, `cmp/`, `result.xlsx` and `result.json`."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile

from trainprobe.analysis.config.compare_configs import CHECKS, ConfigComparison
from trainprobe.common.spans import format_spans
from trainprobe.errors import TrainprobeError, os_errors
from trainprobe.report.tables import Sheet, workbook_bytes
from trainprobe.store.folder import Folder

WORKBOOK = "result.xlsx"
DEFAULT_FOLDER = "config_check_result"
_WRITTEN = ".trainprobe-unpacked.json"  # so that the next comparison removes only what this one wrote


def _sheets(comparison: ConfigComparison) -> list[Sheet]:
    sheets = [Sheet("summary", ("file_name", "pass_check"), list(comparison.summary.items()))]
    for name, rows in comparison.items.items():
        if rows is not None:
            own = CHECKS[name].columns
            ranks = () if "rank" in own else ("ranks",)
            cells = [
                [*map(row.cells.get, own), row.level, row.message, row.why, *(format_spans(row.ranks) for _ in ranks)]
                for row in rows
            ]
            sheets.append(Sheet(name, (*own, "level", "difference", "why", *ranks), cells))
    return sheets


def write_results(path: str, comparison: ConfigComparison, bench: dict[str, bytes], cmp: dict[str, bytes]) -> None:
    """Write `comparison` to the local folder `path`, beside the files of the two packs, `bench` and `cmp`, by name."""
    if not path or "://" in path:
        raise TrainprobeError(f"-o {path!r} is not a local folder; name one")
    folder = Folder(os.path.expanduser(path))
    unpacked = {
        f"{side}/{name}": data for side, members in (("bench", bench), ("cmp", cmp)) for name, data in members.items()
    }
    with os_errors(f"cannot write to {path}", "choose another -o"):
        earlier = _earlier_files(folder)
        results = {
            WORKBOOK: workbook_bytes(_sheets(comparison)),
            "result.json": json.dumps(comparison.to_json(), indent=1).encode(),
        }
        ours = {*earlier, *results} if folder.child(_WRITTEN).exists() else earlier
        for name in [*unpacked, *results]:
            place = folder.child(name)
            is_taken = place.exists() and (name not in ours or os.path.isdir(place.path))
            if is_taken or not (name in results or _is_inside(folder, name)):
                raise TrainprobeError(f"{place.path} is in the way, and is not an earlier result; choose another -o")
        _replace(folder, earlier, unpacked, results)


def _replace(folder: Folder, earlier: set[str], unpacked: dict[str, bytes], results: dict[str, bytes]) -> None:
    """All is written aside first, so that a full disk leaves the earlier result whole."""
    os.makedirs(folder.path, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", ".", folder.path) as aside:
        files = {**unpacked, **results, _WRITTEN: json.dumps(sorted(unpacked)).encode()}
        for number, data in enumerate(files.values()):
            Folder(aside).write(str(number), data)
        folder.write(_WRITTEN, json.dumps(sorted({*earlier, *unpacked})).encode())
        for name in [*results, *earlier]:  # the verdict goes first and comes last, so it never describes other packs
            with contextlib.suppress(OSError):
                os.unlink(folder.child(name).path)
                os.removedirs(os.path.dirname(folder.child(name).path))
        for number, name in enumerate(files):
            os.makedirs(os.path.dirname(folder.child(name).path), exist_ok=True)
            os.replace(os.path.join(aside, str(number)), folder.child(name).path)


def _is_inside(folder: Folder, name: str) -> bool:
    path = os.path.join(os.path.realpath(folder.path), name)
    return name.startswith(("bench/", "cmp/")) and os.path.realpath(path) == path


def _earlier_files(folder: Folder) -> set[str]:
    try:
        return {name for name in json.loads(folder.read(_WRITTEN)) if _is_inside(folder, name)}
    except (FileNotFoundError, ValueError, TypeError, AttributeError):
        return set()
