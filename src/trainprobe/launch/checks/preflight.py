"""The checks that one node can make by itself. Each gives a problem and its remedy, as one line."""

from __future__ import annotations

import glob
import math
import os
import re
from collections.abc import Iterator, Sequence

from trainprobe.devices import ACCELERATORS
from trainprobe.launch.plan import Plan
from trainprobe.numerics.degrees import Degrees, arithmetic, nearest_layouts, spell

_DEGREES = {
    "dp_replicate": r"parallelism\.data_parallel_replicate(_degree)?",
    "dp_shard": r"parallelism\.data_parallel_shard(_degree)?",
    "cp": r"parallelism\.context_parallel(_degree)?|context_parallel_size",
    "tp": r"parallelism\.tensor_parallel(_degree)?|tensor_model_parallel_size",
    "pp": r"parallelism\.pipeline_parallel(_degree)?|pipeline_model_parallel_size",
}


def visible_devices() -> tuple[str, list[str]]:
    """The variable that chooses them, and their ids. Empty if none does."""
    for name in (device.visible_variable for device in ACCELERATORS):
        if os.environ.get(name, "").strip() not in ("", "-1"):
            return name, [device for device in os.environ[name].split(",") if device]
    return "", []


def count_devices() -> int:
    name, devices = visible_devices()
    if name or any(device.visible_variable in os.environ for device in ACCELERATORS):
        return len(devices)
    return next(filter(None, (len(glob.glob(device.files)) for device in ACCELERATORS)), 0)


def local_problems(plan: Plan) -> Iterator[str]:
    name, devices = visible_devices()
    for device in ACCELERATORS:
        if name and name == device.visible_variable and (problem := device.visible_ids_problem(os.environ[name])):
            yield problem
    if name and len(devices) < plan.local_workers:
        yield (
            f"{name}={os.environ[name]} lists only {len(devices)} of the {plan.local_workers} devices that this node's "
            "workers need; list more, or start fewer workers"
        )
    yield from _layout_problems(plan.command, plan.workers)


def _layout_problems(command: Sequence[str], workers: int) -> Iterator[str]:
    if not any("parallel" in word or word.lower().endswith((".yaml", ".yml")) for word in command[1:]):
        return  # reading YAML would slow every start
    from trainprobe.common.redaction import Redactor
    from trainprobe.formats.settings.arguments import plain_name
    from trainprobe.formats.settings.files import command_line_settings

    settings = sorted(command_line_settings(command, Redactor({})), key=lambda s: s.file == "command line")
    degrees = {
        degree: int(setting.value)
        for degree, pattern in _DEGREES.items()
        for setting in settings
        if re.fullmatch(pattern, plain_name(setting.name)) and re.fullmatch(r"[1-9]\d{0,8}", str(setting.value))
    }
    product = math.prod(degrees.values())
    # What is left over goes to the data-parallel degree that is not given.
    is_fixed = "dp_shard" in degrees and "dp_replicate" in degrees
    if workers % product or (is_fixed and workers != product):

        def works(other: Degrees) -> bool:
            """Whatever the model, it can be cut less finely."""
            is_coarser = all(name.startswith("dp") or degrees[name] % other[name] == 0 for name in other)
            return is_coarser and (not is_fixed or math.prod(other.values()) == workers)

        fitting = nearest_layouts(degrees, workers, works)
        yield (
            f"the parallel layout does not fit WORKER_NUM {workers}: {arithmetic(degrees)}; make "
            "dp_replicate * dp_shard * cp * tp * pp equal to WORKER_NUM (expert parallelism is not part of it), "
            f"as with {' or '.join(map(spell, fitting))}"
        )
