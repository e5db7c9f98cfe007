"""Where one node's files go, in msrun's layout or in that of ModelArts."""

from __future__ import annotations

import contextlib
import glob
import os
import re

from trainprobe.errors import TrainprobeError
from trainprobe.store import job


class Layout:
    def __init__(self, root: str, node: int, job_id: str | None) -> None:
        self.root = os.path.abspath(root)
        self.node = node
        self._job = job_id and os.path.join(self.root, f"modelarts-job-{job_id}")
        self.records = os.path.join(self._job, "trainprobe") if self._job else self.root
        self.launcher_log = f"{self._job}-worker-{node}.log" if self._job else f"{self.root}/launcher_{node}.log"
        self.node_file = os.path.join(self.records, f"node_{node}.json")
        self.engine_log = os.path.join(self.records, f"engine_{node}.log")
        self.mindspore = os.path.join(self._job, "mindspore", "log") if self._job else self.root
        self.scheduler_folder = os.path.join(self.mindspore, "scheduler")
        self.scheduler_log = os.path.join(self.records, "scheduler.log")
        self.driver_logs = os.path.join(f"{self._job}/ascend" if self._job else self.root, "msnpureport", str(node))

    @property
    def is_modelarts(self) -> bool:
        return bool(self._job)

    def worker_log(self, rank: int, device: str) -> str:
        device = re.sub(r"[^\w*-]", "_", device)
        return f"{self._job}-proc-rank-{rank}-device-{device}.txt" if self._job else f"{self.root}/worker_{rank}.log"

    def rank_folder(self, rank: int) -> str:
        return os.path.join(self.records, f"rank_{rank}")

    def plog(self, rank: int) -> str:
        return f"{self._job}/ascend/process_log/rank_{rank}" if self._job else f"{self.rank_folder(rank)}/plog"

    def device_dumps(self, rank: int) -> str:
        return f"{self._job}/ascend/npu_collect/rank_{rank}" if self._job else f"{self.rank_folder(rank)}/dump"

    def own_paths(self, ranks: range) -> list[str]:
        """What this node writes in one attempt, as far as it exists. Nodes may share the folder."""
        paths = [
            self.node_file,
            self.engine_log,
            self.driver_logs,
        ]
        paths += [self.scheduler_log, self.scheduler_folder] if self.node == 0 else []
        for rank in ranks:
            paths += glob.glob(glob.escape(self.worker_log(rank, "*")).replace("device-[*]", "device-*"))
            paths += [self.rank_folder(rank), f"{self.mindspore}/rank_{rank}", self.plog(rank), self.device_dumps(rank)]
        return [path for path in dict.fromkeys(paths) if os.path.lexists(path)]

    def earlier_node(self) -> job.Node | None:
        with contextlib.suppress(TrainprobeError):
            return job.load(self.node_file, job.Node)
        return None

    def set_aside(self, ranks: range, workers: int, attempt: str) -> list[str]:
        """Move an earlier attempt's files to earlier/, and return where they now are."""
        earlier = self.earlier_node()
        paths = self.own_paths(ranks)
        if earlier is not None:  # the ranks that no node of this job will replace
            paths += [
                path for rank in earlier.ranks if rank >= workers for path in self.own_paths(range(rank, rank + 1))
            ]
        name = re.sub(r"[^\w.]", "_", earlier.attempt).lstrip(".") if earlier else f"before_{attempt}"
        moved = []
        for path in dict.fromkeys(paths):
            if os.path.lexists(path):
                moved.append(os.path.join(self.root, "earlier", name, os.path.relpath(path, self.root)))
                os.makedirs(os.path.dirname(moved[-1]), exist_ok=True)
                os.replace(path, moved[-1])
        return moved
