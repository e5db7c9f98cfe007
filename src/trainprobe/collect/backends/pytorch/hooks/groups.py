"""The calls of a process group's methods, as collectives."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from trainprobe.collect.backends.pytorch import internals
from trainprobe.collect.events import Collective
from trainprobe.collect.hooks import Call, Subscriptions


def collective_of(call: Call) -> Collective:
    (op, *places), (group, *args) = internals.GROUP_METHODS[call.name], call.args
    inputs, outputs = (args[place] if place is not None and place < len(args) else None for place in places)
    return Collective(op, group, inputs, outputs, call)


def follow_new_backends(subscriptions: Subscriptions) -> None:
    """A plug-in may add its back end after the hooks were set. A job has to look one up before it can call it."""
    known: set[type] = set()

    def looked_up(call: Call, backend: Any) -> None:
        if type(backend) not in known:
            known.add(type(backend))
            for hook in (internals.COLLECTIVE, internals.WAIT):
                with contextlib.suppress(AttributeError, TypeError):  # a class that cannot be changed
                    hook.refresh()

    subscriptions.after(internals.BACKEND_LOOKUP, looked_up)


def ranks_of(group: Any) -> list[int]:
    try:
        return torch.distributed.get_process_group_ranks(group)
    except (AttributeError, KeyError, ValueError, RuntimeError):  # a group made outside torch.distributed's registry
        return []
