"""Saving an optimizer, and loading it into one that is like new, must restore its state."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch.optim import Optimizer

from trainprobe.collect.selfcheck.batch import mapped
from trainprobe.collect.selfcheck.framework import Framework, Refused
from trainprobe.collect.selfcheck.layout import signature
from trainprobe.common.module_paths import owner_of
from trainprobe.store.run.selfcheck import Check, Outcome, Status

_SCHEDULERS_COUNT = "_step_count"


def _parts(optimizer: Any) -> list[Any]:
    """With those that it wraps."""
    held = [
        item for value in vars(optimizer).values() for item in (value if isinstance(value, list | tuple) else [value])
    ]
    return [optimizer, *(value for value in held if isinstance(value, Optimizer) and value is not optimizer)]


def _counters(optimizer: Any) -> dict[str, int]:
    return {name: value for name, value in vars(optimizer).items() if type(value) is int and name != _SCHEDULERS_COUNT}


@dataclasses.dataclass
class Stepped:
    optimizer: Any
    counters: dict[str, int]  # before its first update
    updates: int = 0

    @classmethod
    def of(cls, optimizer: Any) -> Stepped:
        return cls(optimizer, _counters(optimizer))


def check_optimizer(framework: Framework, stepped: Stepped, names: dict[int, str]) -> Outcome:
    """`names` are those of the models' weights, by id."""
    optimizer, kind = stepped.optimizer, type(stepped.optimizer).__name__
    if not any(id(weight) in names for group in optimizer.param_groups for weight in group["params"]):
        return Outcome(Check.SAVING, Status.SKIPPED, f"`{kind}` steps copies of the weights, which its wrapper saves")
    counts = {
        name: value
        for name, value in _counters(optimizer).items()
        if value == stepped.counters.get(name, value) + stepped.updates
    }

    def state() -> dict[tuple[str, str], tuple[Any, str]]:
        found = {("", name): (getattr(optimizer, name), "") for name in counts}

        def note(weight: str, key: str, value: Any) -> None:
            if isinstance(value, torch.Tensor):
                found[weight, key] = signature(framework, value), framework.dtype(value)
            elif isinstance(value, int | float):
                found[weight, key] = value, ""

        for part in _parts(optimizer):
            for weight, own in part.state.items():
                mapped(own, lambda key, value, weight=weight: note(names.get(id(weight), ""), key, value))  # type: ignore[misc]
        return found

    before = state()
    try:
        with framework.reloaded(optimizer):
            for part in _parts(optimizer):
                part.state.clear()
            vars(optimizer).update({name: stepped.counters[name] for name in counts})
    except Refused as error:
        return Outcome(Check.SAVING, Status.SKIPPED, f"saving and loading `{kind}` by itself raises {error}")
    after = state()
    for (weight, key), (values, dtype) in before.items():
        restored, new_dtype = after.get((weight, key), (None, dtype))
        if restored != values:
            what = f"`{key}`" + (f" of `{weight}`" if weight else "")
            how = f"turns {what} from {dtype} into {new_dtype}" if new_dtype != dtype else f"does not restore {what}"
            place = owner_of(weight), f"{kind}.load_state_dict", *framework.sites.of_function(type(optimizer).step)
            return Outcome(
                Check.SAVING, Status.FAILED, f"saving and loading `{kind}` {how}", "optimizer-not-saved", *place
            )
    return Outcome(Check.SAVING, Status.PASSED, f"saving and loading restores `{kind}`")
