"""The calls of a process group's methods, as collectives."""

from __future__ import annotations

from typing import Any

import torch

from trainprobe.collect.backends.pytorch import internals
from trainprobe.collect.events import Collective
from trainprobe.collect.hooks import Call


def collective_of(call: Call) -> Collective:
    (op, *places), (group, *args) = internals.GROUP_METHODS[call.name], call.args
    inputs, outputs = (args[place] if place is not None and place < len(args) else None for place in places)
    return Collective(op, group, inputs, outputs, call)


def ranks_of(group: Any) -> list[int]:
    try:
        return torch.distributed.get_process_group_ranks(group)
    except (KeyError, ValueError, RuntimeError):  # a group made outside torch.distributed's registry
        return []
