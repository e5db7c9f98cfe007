"""What runs in the clean process: one case after another, from its tensors to its verdict and its reproducer."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import safetensors.numpy

from trainprobe.analysis.precheck.cases import Case, Recorded
from trainprobe.analysis.precheck.generation import generate, rounded
from trainprobe.analysis.precheck.judge import Dropout, Evaluate, Judge, Subject, Verdict
from trainprobe.errors import TrainprobeError
from trainprobe.numerics.dtypes import is_float
from trainprobe.replay.calls import REPRODUCER_FILES, Array, Backend, Call, Results, Unchecked
from trainprobe.replay.process import Process, describe, free_memory, limit_memory
from trainprobe.replay.references import Sources
from trainprobe.store.folder import open_folder
from trainprobe.store.run.schema import Phase
from trainprobe.store.steps.whole import WholeFolder

_BYTES_PER_ELEMENT = 24  # as stored, widened, and the gradient
_RANDOM = "it draws random numbers"
REPRODUCER_FOLDER = "reproducers"


@dataclasses.dataclass
class Options:
    framework: str
    references: Sources
    device: str | None = None  # where to make the calls again, stored or not
    report: str | None = None  # the folder for reproducers
    needs_device: bool = False


def load_backend(options: Options, on_device: bool) -> Backend:
    try:
        module = importlib.import_module(f"trainprobe.replay.{options.framework}.backend")
    except ImportError as error:
        raise TrainprobeError(
            f"the pre-check needs the run's framework, {options.framework} ({error}); run it where the job runs"
        ) from error
    backend: Backend = module.Backend(options.references.load(), on_device=on_device)
    return backend


class Checker:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._device = Process(f"{__name__}:load_backend", options, True, clean=False)
        if options.needs_device:
            self._device.start()
        before = os.environ.copy()
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # a device's plug-in patches the framework
        self._backend = load_backend(options, False)
        os.environ.pop("TORCH_DEVICE_BACKEND_AUTOLOAD")
        os.environ.update(before)
        self._reproducers = Reproducers(options.report, self._backend.reproducer())
        self._has_device = functools.cache(lambda device: self._device.request("has_device", device))
        self._whole = functools.lru_cache(maxsize=1)(lambda path: WholeFolder(open_folder(path)))
        self._memory = free_memory()
        limit_memory()
        np.seterr(all="ignore")

    def check(self, case: Case) -> Verdict:
        """Raises Unchecked, with the reason, for a call that is skipped."""
        rate = Dropout.rate_of(case)
        obstacle = _RANDOM if case.is_random and rate is None else self._backend.refusal(case.call.op) or case.obstacle
        if obstacle:
            raise Unchecked(obstacle)
        if _BYTES_PER_ELEMENT * sum(math.prod(t.shape) for t in (*case.inputs, *case.outputs)) > self._memory:
            raise MemoryError
        device, call = self._device_for(case), _as_cast(case)
        exactly: Evaluate = functools.partial(self._run, call, None)
        on_cpu: Evaluate | None = functools.partial(self._run, call, "cpu")
        # The CPU goes first: it refuses an index out of range, on which a device may crash.
        if case.is_stored:
            inputs = [self._load(case, tensor) for tensor in case.inputs]
            gradients, results = self._stored_results(case)
            exact = _reference(exactly, _cast(inputs, case, call), gradients)
        else:
            inputs, gradients, exact = _valid_inputs(case, call, exactly)
        if all(values is None or _is_all_nan(values) for values in exact.outputs):
            raise Unchecked("its exact result is NaN throughout")
        if device is not None:
            try:
                results = self._device.request("run", case.call, inputs, gradients, device)
            except Unchecked as error:
                raise Unchecked(f"it cannot run on {device} here: {error}") from error
        dropout = None if rate is None else Dropout(rate, inputs[0], results)
        if dropout is not None:
            exactly, on_cpu, exact = dropout, None, dropout(inputs, gradients)
        verdict, subject = Judge(case, _cast(inputs, case, call), gradients).judge(results, exact, exactly, on_cpu)
        if dropout is not None and (flaw := dropout.wrong_rate()):
            verdict.status, verdict.code, verdict.reason, verdict.phase = "error", "wrong-rate", f"it {flaw}", "forward"
            subject = dataclasses.replace(subject, place=0, result=np.asarray(results.outputs[0]))
        if verdict.status == "error":
            where = device or case.device
            verdict.reproducer = self._reproducers.write(case, where, inputs, gradients, verdict, subject)
        return verdict

    def _device_for(self, case: Case) -> str | None:
        """None where the stored results are judged."""
        if (chosen := self._options.device) is not None:
            if not self._has_device(chosen):
                raise TrainprobeError(f"there is no device {chosen} here; choose another --device")
            return chosen
        if not (case.is_stored or self._has_device(case.device)):
            raise Unchecked(f"its tensors are not stored, and there is no {case.device[:20]} here; check it online")
        return None if case.is_stored else case.device

    def _run(self, call: Call, device: str | None, inputs: Sequence[Array], gradients: Mapping[int, Array]) -> Results:
        return self._backend.run(call, inputs, gradients, device)

    def _load(self, case: Case, tensor: Recorded) -> Array:
        if tensor.number < 0:
            return np.zeros(tensor.shape, np.float32 if is_float(tensor.dtype) else np.int64)
        return self._whole(case.folder).read(tensor.file, tensor.number)

    def _stored_results(self, case: Case) -> tuple[dict[int, Array], Results]:
        """The gradients that arrived, and what the device made."""
        recorded = [*case.arriving.values(), *(part for parts in case.leaving.values() for part in parts)]
        loaded = {tensor.number: self._load(case, tensor) for tensor in recorded}
        # Gradients are stored without the loss scale, but float16 rounded them with it.
        if any(tensor.dtype == "float16" and loaded[tensor.number].dtype != np.float16 for tensor in recorded):
            loaded = {t.number: rounded(loaded[t.number] * case.loss_scale, t.dtype) for t in recorded}
        gradients: dict[int, Array] = {}
        for slot, parts in case.leaving.items():
            arrays = [loaded[part.number] for part in parts]
            gradients[slot] = arrays[0] if len(arrays) == 1 else np.asarray(np.sum(arrays, 0, np.float64))
        arriving = {place: loaded[tensor.number] for place, tensor in case.arriving.items()}
        return arriving, Results([self._load(case, tensor) for tensor in case.outputs], gradients)


def _as_cast(case: Case) -> Call:
    """The call as its kernel got it, since each device's autocast has its own list of what it narrows."""
    call = case.call
    if call.autocast and case.is_product and case.outputs[0].dtype == call.autocast:
        call = dataclasses.replace(call, dtypes=tuple(call.autocast if is_float(t) else t for t in call.dtypes))
    return dataclasses.replace(call, autocast=None)


def _cast(inputs: Sequence[Array], case: Case, call: Call) -> list[Array]:
    changes = zip(inputs, case.call.dtypes, call.dtypes, strict=True)
    return [values if before == after else rounded(values, after) for values, before, after in changes]


def _reference(exactly: Evaluate, inputs: Sequence[Array], gradients: Mapping[int, Array]) -> Results:
    try:
        return exactly(inputs, gradients)
    except (Unchecked, NotImplementedError):
        raise
    except Exception as error:
        raise Unchecked(f"its reference failed: {describe(error)}") from error


def _valid_inputs(case: Case, call: Call, exactly: Evaluate) -> tuple[list[Array], dict[int, Array], Results]:
    """Generated inputs and gradients that lie in the operator's domain, and their exact results."""
    with contextlib.suppress(Exception):
        inputs, gradients = generate(case, tame=False)
        if not _has_nan(exact := exactly(_cast(inputs, case, call), gradients)):
            return inputs, gradients, exact
    inputs, gradients = generate(case, tame=True)
    return inputs, gradients, _reference(exactly, _cast(inputs, case, call), gradients)


def _is_all_nan(values: Array) -> bool:
    return bool(values.size and np.isnan(values.reshape(-1)[0]) and np.isnan(values).all())


def _has_nan(results: Results) -> bool:
    arrays = (*results.outputs, *results.gradients.values())
    return any(values is not None and values.dtype.kind == "f" and np.isnan(values.sum()) for values in arrays)


def failure_of(case: Case, verdict: Verdict) -> tuple[str, str, str]:
    """Calls that fail alike are one finding, with one reproducer."""
    return case.call.op, verdict.phase, verdict.dtype


class Reproducers:
    """The files from which a framework's fixed script repeats a failure.

    reproduce.json describes the call. reproduce.safetensors holds `input.N`, the outputs' `gradient.N`, the device's
    result `target`, the exact one `benchmark`, and for floats each element's rounding `noise`.
    """

    def __init__(self, report: str | None, script: bytes) -> None:
        self._folder = None if report is None else open_folder(report).child(REPRODUCER_FOLDER)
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
            folder.write(REPRODUCER_FILES[2], tensors, is_private=True)
            folder.write(REPRODUCER_FILES[1], json.dumps(description, indent=1).encode())
            # The same text every time: nothing from a run is written as code.
            folder.write(REPRODUCER_FILES[0], self._script)
        except (OSError, MemoryError):
            return ""
        self._written.add(failure)
        return folder.child(REPRODUCER_FILES[0]).path
