"""Writing a standalone script that compiles the smallest part of a graph that was compiled wrongly."""

from __future__ import annotations

import importlib.resources
import json

import numpy as np
import safetensors.numpy

from trainprobe.replay.calls import REPRODUCER_FILES
from trainprobe.store.folder import Folder
from trainprobe.store.run.schema import Kind
from trainprobe.store.steps.step import Step
from trainprobe.store.steps.whole import WholeTensors


def write_compiled_reproducer(folder: Folder, step: Step, call: int) -> bool:
    """`call` is the `compiled` call that is wrong. False if the run does not describe its part of the graph."""
    calls, whole = step.calls, WholeTensors(step)
    if calls.kind[call] != Kind.COMPILED or not calls.replay[call]:
        return False
    try:
        description = json.loads(calls.replay[call])
        numbers = [int(found.pop("tensor")) for found in description["inputs"]]
    except (ValueError, TypeError, KeyError, AttributeError):
        return False
    description |= {"version": 1, "place": f"{calls.module[call]} at {calls.file[call]}:{calls.line[call]}"}
    arrays = {str(place): whole.get(n) for place, n in enumerate(numbers) if 0 <= n < step.tensors.count}
    kept = {name: np.array(values, order="C") for name, values in arrays.items() if values is not None}
    # The script is the same text every time: nothing from a run is ever written as code.
    script = importlib.resources.files(__package__).joinpath("reproduce_compiled.py.txt").read_bytes()
    folder.write(REPRODUCER_FILES[0], script)
    folder.write(REPRODUCER_FILES[1], json.dumps(description, indent=1).encode())
    folder.write(REPRODUCER_FILES[2], safetensors.numpy.save(kept), is_private=True)
    return True
