"""Bringing CANN's plog and the driver's logs under the log path, or saying why they are not there."""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence

from trainprobe.launch.log_layout import Layout
from trainprobe.launch.plan import Plan
from trainprobe.launch.workers import Worker
from trainprobe.store.worker_agent import RING

MSNPUREPORT = "/usr/local/Ascend/driver/tools/msnpureport"
_EXPORT_SECONDS = 120


def is_empty(folder: str) -> bool:
    return not any(names for _, _, names in os.walk(folder))


def has_npu() -> bool:
    return bool(glob.glob("/dev/davinci[0-9]*"))


def gather_plog(folder: str, pid: int | None, began: float) -> str:
    """CANN writes straight into `folder`, unless the user or their script has chosen another."""
    work = os.environ.get("ASCEND_WORK_PATH")
    homes = (os.environ.get("ASCEND_PROCESS_LOG_PATH"), work and f"{work}/log", os.path.expanduser("~/ascend/log"))
    for home in filter(None, homes if pid and is_empty(folder) else ()):
        for path in glob.glob(f"{glob.escape(home)}/*/*/*-{pid}_*.log"):
            if os.path.getmtime(path) >= began - 1:  # an earlier process may have had this id
                target = os.path.join(folder, os.path.relpath(path, home))
                os.makedirs(os.path.dirname(target), exist_ok=True)
                shutil.copy2(path, target)
    if not is_empty(folder):
        return ""
    if "1" in (os.environ.get("ASCEND_SLOG_PRINT_TO_STDOUT"), os.environ.get("ASCEND_LOG_PRINT_TO_STDOUT")):
        return "CANN was told to print to stdout, so its lines are in the rank's log"
    return "CANN wrote no plog for this process" if has_npu() else "this node has no Ascend device"


def export_driver_logs(folder: str) -> str:
    program = shutil.which("msnpureport") or shutil.which(MSNPUREPORT)
    if program is None:
        return f"msnpureport is neither on PATH nor at {MSNPUREPORT}"
    options = ["--docker"] if os.path.exists("/.dockerenv") else []
    try:  # it writes into its working directory
        done = subprocess.run(
            [program, *options], cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=_EXPORT_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"msnpureport failed: {error}"
    if not is_empty(folder):
        return ""
    said = " ".join((done.stderr or done.stdout).decode(errors="replace").split())[-200:]
    return f"msnpureport exported nothing ({said or f'exit code {done.returncode}'}); it needs root"


def fill_folders(
    plan: Plan, layout: Layout, workers: Sequence[Worker], plogs: Mapping[str, str], *, failed: bool
) -> dict[str, str]:
    """`plogs`, and the result, give the reason for each folder that is empty."""
    gaps: dict[str, str] = {}
    dumps = [layout.device_dumps(worker.rank or 0) for worker in workers]
    if layout.is_modelarts or (plan.types and failed and has_npu()):
        os.makedirs(layout.driver_logs, exist_ok=True)
        gaps |= plogs
        gaps |= dict.fromkeys(filter(is_empty, dumps), "CANN dumps an operator only when it fails on an NPU")
        gaps[layout.driver_logs] = export_driver_logs(layout.driver_logs) if failed else "the job did not fail"
    else:
        for folder in (*plogs, *dumps):
            with contextlib.suppress(OSError):
                os.rmdir(folder)
    if layout.is_modelarts and is_empty(layout.mindspore):
        is_mindspore = plan.engine == "msrun"
        gaps[layout.mindspore] = "MindSpore wrote no file" if is_mindspore else "this is not a MindSpore job"
    for worker in workers if plan.types and failed else ():
        if not os.path.exists(os.path.join(worker.folder, RING)):
            record = os.path.join(layout.rank_folder(worker.rank or 0), "record.json")
            gaps[record] = (
                "the rank ended before importing its framework, or trainprobe is not installed in its Python "
                "environment"
            )
    return {folder: reason for folder, reason in gaps.items() if reason}
