"""The folders that a layout or a mode promises: filling the last of them, and saying why one stays empty."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence

from trainprobe.launch.checks.layout import Layout
from trainprobe.launch.evidence.ascend_logs import export_driver_logs, has_npu, is_empty
from trainprobe.launch.plan import Plan
from trainprobe.launch.workers import Worker
from trainprobe.store.worker_agent import RING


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
        gaps[layout.mindspore] = "MindSpore wrote no file" if is_mindspore else "this is no MindSpore job"
    for worker in workers if plan.types and failed else ():
        if not os.path.exists(os.path.join(worker.folder, RING)):
            record = os.path.join(layout.rank_folder(worker.rank or 0), "record.json")
            gaps[record] = "the rank ended before importing its framework, or its Python lacks trainprobe"
    return {folder: reason for folder, reason in gaps.items() if reason}
