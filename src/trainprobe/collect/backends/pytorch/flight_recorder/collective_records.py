"""PyTorch's own record of collectives, which also holds those that DDP starts from C++."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable

import torch

from trainprobe import devices
from trainprobe.collect.backends.pytorch.internals import C10D, COLLECTIVE_DUMPS, known_groups
from trainprobe.collect.hooks import find
from trainprobe.common.spans import format_spans

_EARLIER_NAMES = {
    "TORCH_FR_BUFFER_SIZE": "TORCH_NCCL_TRACE_BUFFER_SIZE",
    "TORCH_FR_DUMP_TEMP_FILE": "TORCH_NCCL_DEBUG_INFO_TEMP_FILE",
}


class CollectiveRecords:
    def __init__(self) -> None:
        self._members: dict[str, str] = {}  # kept, since a script destroys its groups before it exits
        if find(f"torch.{C10D}.{COLLECTIVE_DUMPS[0]}") is None:
            for name, earlier in _EARLIER_NAMES.items():  # later releases warn of these
                if name in os.environ:
                    os.environ.setdefault(earlier, os.environ[name])

    def _dumpers(self) -> list[Callable[..., bytes]]:
        """Gloo, NCCL and HCCL have one each, from the release that brought it."""
        homes = ("torch", *devices.plugins())
        found = (find(f"{home}.{C10D}.{name}") for name in COLLECTIVE_DUMPS for home in homes)
        return list(dict.fromkeys(filter(None, found)))

    def is_safe_while_running(self) -> bool:
        """A full dump queries the device's events, which would break a graph capture on the training thread."""
        return not devices.started() and sys.modules.keys().isdisjoint(devices.plugins())

    def counters(self) -> tuple[str, bool]:
        """How far each group has come, and whether one has a collective under way."""
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return "", False
        names, members = known_groups()
        for group, name in list(names.items()):
            if name not in self._members and (ranks := members.get(group)):
                self._members[name] = format_spans(ranks)
        pairs = [
            (status.get("last_enqueued_collective"), status.get("last_completed_collective"))
            for dump in self._dumpers()
            for status in json.loads(dump(False)).get("pg_status", {}).values()
        ]
        return str(pairs), any(enqueued != completed for enqueued, completed in pairs)

    def dump(self) -> bytes:
        self.counters()
        records = b",".join(dump() for dump in self._dumpers())
        return records and b'{"members": %b, "records": [%b]}' % (json.dumps(self._members).encode(), records)
