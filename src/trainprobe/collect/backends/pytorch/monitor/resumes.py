"""Noticing that a distributed checkpoint's optimizer state is passed over."""

from __future__ import annotations

from typing import Any


def skips_optimizer_state(planner: Any) -> bool:
    """Such a checkpoint fills only the tensors that it is given, and a new optimizer's `state_dict` has none."""
    wanted, stored = list(planner.state_dict), getattr(planner.metadata, "state_dict_metadata", ())
    optimizers = {key.partition("param_groups")[0] for key in wanted if "param_groups" in key}
    states = [f"{optimizer}state." for optimizer in optimizers]
    return any(
        any(key.startswith(state) for key in stored) and not any(key.startswith(state) for key in wanted)
        for state in states
    )
