"""The files from which a framework's fixed script repeats a failure.

reproduce.json describes the call. reproduce.safetensors holds `input.N`, the outputs' `gradient.N`, the device's result
`target`, the exact one `benchmark`, and for floats each element's rounding `noise`.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import safetensors.numpy

from trainprobe.analysis.precheck.cases import Case
from trainprobe.analysis.precheck.freedom import Dropout
from trainprobe.analysis.precheck.judge import Subject, Verdict
from trainprobe.replay.calls import Array
from trainprobe.store.folder import open_folder
from trainprobe.store.run.schema import Phase

FOLDER = "reproducers"
FILES = ("reproduce.py", "reproduce.json", "reproduce.safetensors")


def failure_of(case: Case, verdict: Verdict) -> tuple[str, str, str]:
    """Calls that fail alike are one finding, with one reproducer."""
    return case.call.op, verdict.phase, verdict.dtype


class Reproducers:
    def __init__(self, report: str | None, script: bytes) -> None:
        self._folder = None if report is None else open_folder(report).child(FOLDER)
        self._script = script
        self._written: set[tuple[str, ...]] = set()

    def write(
        self,
        case: Case,
        device: str,
        inputs: Sequence[Array],
        gradients: Mapping[int, Array],
        verdict: Verdict,
        subject: Subject,
    ) -> str:
        """The script's path, or "" if this failure has one already or the folder takes none."""
        failure = failure_of(case, verdict)
        if self._folder is None or failure in self._written:
            return ""
        call, errors = case.call, subject.errors
        measure = "peak" if errors.peak > max(errors.spread, errors.gain) else "spread"
        arrays = {f"input.{slot}": values for slot, values in enumerate(inputs)}
        dtypes = {f"input.{slot}": dtype for slot, dtype in enumerate(call.dtypes)}
        description: dict[str, Any] = {
            "version": 1,
            "op": call.op,
            "place": f"{case.module} at {case.file}:{case.line}",
            "device": device,
            "call": {"args": call.args, "kwargs": call.kwargs, "autocast": call.autocast, "strides": call.strides},
            "written": call.written,
            "output": subject.place,
            "dtypes": dtypes,
            "dtype": subject.dtype,
            "measure": "rate" if verdict.code == "wrong-rate" else measure,
            "dropout": Dropout.rate_of(case),
        }
        if verdict.phase == Phase.BACKWARD:
            description["gradient_of"] = subject.place
            for place, values in gradients.items():
                arrays[f"gradient.{place}"], dtypes[f"gradient.{place}"] = values, case.arriving[place].dtype
        arrays |= {"target": subject.result, "benchmark": subject.exact}
        if subject.noise is not None and verdict.code != "wrong-rate":
            arrays["noise"] = subject.noise.deviations().reshape(subject.exact.shape)
        folder = self._folder.child(re.sub(r"[^A-Za-z0-9_.-]", "_", "-".join(failure))[-120:].lstrip("."))
        try:
            tensors = safetensors.numpy.save({k: np.array(v, order="C") for k, v in arrays.items()})
            folder.write(FILES[2], tensors, is_private=True)
            folder.write(FILES[1], json.dumps(description, indent=1).encode())
            folder.write(FILES[0], self._script)  # the same text every time: nothing from a run is written as code
        except (OSError, MemoryError):
            return ""
        self._written.add(failure)
        return folder.child(FILES[0]).path
