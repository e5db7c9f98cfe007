"""The APIs, dtypes and shapes that really ran, inside libraries too."""

from __future__ import annotations

from collections.abc import Iterator

from trainprobe.errors import TrainprobeError
from trainprobe.findings import Finding
from trainprobe.migrate.places import Place
from trainprobe.migrate.support import Release
from trainprobe.migrate.verdicts import api_verdict, dtype_verdict
from trainprobe.store.run.reader import open_run
from trainprobe.store.steps.step import Step

_Shapes = tuple[tuple[int, ...], ...]


def examine_run(path: str, release: Release) -> list[Finding]:
    run = open_run(path)
    if run.workers[min(run.workers)].describe().get("framework") == "mindspore":
        raise TrainprobeError(f"{path} is a MindSpore run; `migrate` reads only PyTorch runs")
    found: dict[tuple[str, str, int], Finding] = {}
    for rank, worker in run.workers.items():
        shapes: dict[tuple[str, str, int], _Shapes] | None = {}
        for number, folder in worker.steps.items():
            step = Step(folder)
            calls, places = step.calls, list(_verdicts(step, release))
            if step.level == "module":
                raise TrainprobeError(f"{path} holds only module calls; record it with `--level api`")
            if shapes is not None and (changed := _first_new_shape(step, shapes)):
                places.append(changed)
                shapes = None  # all that follows it changes too
            for place in places:
                call = place.offset
                finding = Finding(place.severity, place.code, place.message, place.advice, rank, number, op=place.op)
                finding.module, finding.file, finding.line = calls.module[call], calls.file[call], calls.line[call]
                finding.evidence = {"recorded": True, "source": calls.source[call]}
                found.setdefault((place.message, finding.file, finding.line), finding)
    return list(found.values())


def _verdicts(step: Step, release: Release) -> Iterator[Place]:
    """A place's offset is its call."""
    calls = step.calls
    for call in range(calls.count):
        kind, name = calls.kind[call], calls.op[call]
        if kind == "update":
            name = name.removesuffix(".step")
        if calls.phase[call] == "backward" or not name.startswith("torch."):
            continue
        if place := api_verdict(name, release, call):
            yield place
        tensors = calls.inputs[call] or calls.outputs[call]
        if kind == "api" and tensors:
            dtype = step.tensors.dtype[(calls.outputs[call] if name.endswith(".embedding") else tensors)[0]]
            if place := dtype_verdict(name, dtype, release, call):
                yield place


def _first_new_shape(step: Step, earlier: dict[tuple[str, str, int], _Shapes]) -> Place | None:
    calls, seen = step.calls, set()
    for call in range(calls.count):
        key = calls.module[call], calls.op[call], calls.line[call]
        if calls.kind[call] == "api" and calls.phase[call] == "forward" and key not in seen:
            seen.add(key)
            shapes = tuple(step.tensors.shape[tensor] for tensor in calls.outputs[call])
            if earlier.setdefault(key, shapes) != shapes:
                before, now = (" ".join(str(list(shape)) for shape in own) for own in (earlier[key], shapes))
                message = f"the result of `{key[1]}` changes shape between steps, from {before} to {now}"
                return Place(call, "info", "dynamic-shape", message, "Pad the inputs to a few fixed sizes.", key[1])
    return None
