"""Writing a standalone script, with its tensors, that repeats one recorded call."""

from __future__ import annotations

import importlib.resources
import json
import re
from typing import Any

import numpy as np
import safetensors.numpy

from trainprobe.replay.calls import REPRODUCER_FILES
from trainprobe.store.folder import Folder
from trainprobe.store.run.schema import Kind, Phase
from trainprobe.store.steps.step import Step
from trainprobe.store.steps.whole import WholeTensors


def write_reproducer(folder: Folder, bench: Step, target: Step, call: int, tensors: tuple[int, int]) -> bool:
    """`tensors` are the two runs' results of the target's `call`. False if it cannot be repeated alone."""
    calls, whole = target.calls, WholeTensors(target)
    is_backward = calls.phase[call] == Phase.BACKWARD
    forward = calls.forward[call] if is_backward else call
    if calls.kind[call] != Kind.API or not calls.replay[forward] or tensors[1] not in calls.outputs[call]:
        return False
    if not re.fullmatch(r"torch(\.\w+)+", calls.op[forward]):
        return False
    stored = {f"input.{slot}": tensor for slot, tensor in enumerate(calls.inputs[forward])} | {"target": tensors[1]}
    place = list(calls.outputs[call]).index(tensors[1])
    description: dict[str, Any] = {
        "version": 1,
        "op": calls.op[forward],
        "place": f"{calls.module[forward]} at {calls.file[forward]}:{calls.line[forward]}",
        "device": target.device,
        "call": json.loads(calls.replay[forward]),
        "output": place,
    }
    if is_backward:
        if calls.output_names[call][place] not in calls.input_names[forward]:
            return False
        description["gradient_of"] = calls.input_names[forward].index(calls.output_names[call][place])
        for name, tensor in zip(calls.input_names[call], calls.inputs[call], strict=True):
            stored[f"gradient.{name.partition('.')[2] or 0}"] = tensor
    arrays = {name: whole.get(tensor) for name, tensor in stored.items()}
    arrays["benchmark"] = WholeTensors(bench).get(tensors[0])
    present = {name: np.array(values, order="C") for name, values in arrays.items() if values is not None}
    if len(present) < len(arrays):
        return False
    description["dtypes"] = {name: target.tensors.dtype[tensor] for name, tensor in stored.items()}
    # The script is the same text every time: nothing from a run is ever written as code.
    folder.write(REPRODUCER_FILES[0], importlib.resources.files(__package__).joinpath("reproduce.py.txt").read_bytes())
    folder.write(REPRODUCER_FILES[1], json.dumps(description, indent=1).encode())
    folder.write(REPRODUCER_FILES[2], safetensors.numpy.save(present), is_private=True)
    return True
