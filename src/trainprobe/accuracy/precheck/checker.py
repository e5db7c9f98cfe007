"""What runs in the clean process: one case after another, from its tensors to its verdict."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import math
import os
from collections.abc import Mapping, Sequence

import numpy as np

from trainprobe.accuracy.precheck import dtypes
from trainprobe.accuracy.precheck.cases import Case, Recorded
from trainprobe.accuracy.precheck.freedom import Dropout
from trainprobe.accuracy.precheck.generation import generate
from trainprobe.accuracy.precheck.judge import Evaluate, Judge, Verdict
from trainprobe.accuracy.precheck.reproducers import Reproducers
from trainprobe.errors import TrainprobeError
from trainprobe.replay.calls import Array, Backend, Call, Results, Unchecked
from trainprobe.replay.process import Process, describe, free_memory, limit_memory
from trainprobe.replay.references import Sources
from trainprobe.rounding import is_float
from trainprobe.store.folder import open_folder
from trainprobe.store.whole import WholeFolder

_BYTES_PER_ELEMENT = 24  # as stored, widened, and the gradient
_RANDOM = "it draws random numbers"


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
        rate = Dropout.rate_of(case)
        obstacle = _RANDOM if case.is_random and rate is None else self._backend.refusal(case.call.op) or case.obstacle
        if obstacle:
            raise Unchecked(obstacle)
        if _BYTES_PER_ELEMENT * sum(math.prod(t.shape) for t in (*case.inputs, *case.outputs)) > self._memory:
            raise MemoryError
        device = self._options.device or case.device
        is_repeated = self._options.device is not None or not case.is_stored
        if is_repeated and not self._has_device(device):
            if self._options.device is not None:
                raise TrainprobeError(f"there is no device {device} here; choose another --device")
            raise Unchecked(f"its tensors are not stored, and there is no {device[:20]} here; check the job online")
        call = _as_cast(case)
        exactly: Evaluate = functools.partial(self._run, call, None)
        on_cpu: Evaluate | None = functools.partial(self._run, call, "cpu")
        for tame in (False, True):
            if case.is_stored:
                inputs = [self._load(case, tensor) for tensor in case.inputs]
                gradients, results = self._stored_results(case)
            else:
                inputs, gradients = generate(case, tame=tame)
            cast = [
                v if a == b else dtypes.rounded(v, b)
                for v, a, b in zip(inputs, case.call.dtypes, call.dtypes, strict=True)
            ]
            # The CPU goes first: it refuses an index out of range, on which a device may crash.
            try:
                exact = exactly(cast, gradients)
            except Unchecked:
                raise
            except Exception as error:
                if case.is_stored or tame:
                    raise Unchecked(f"it has no reference on the CPU: {describe(error)}") from error
                continue
            if case.is_stored or not _has_nan(exact):
                break
        if is_repeated:
            results = self._device.request("run", case.call, inputs, gradients, device)
        dropout = None if rate is None else Dropout(rate, inputs[0], gradients, results)
        if dropout is not None:
            exactly, on_cpu, exact = dropout, None, dropout(inputs, gradients)
        if all(
            values is None or (values.size and np.isnan(values.reshape(-1)[0]) and np.isnan(values).all())
            for values in exact.outputs
        ):
            raise Unchecked("its exact result is NaN throughout")
        verdict, subject = Judge(case, cast, gradients).judge(results, exact, exactly, on_cpu)
        if dropout is not None and (flaw := dropout.wrong_rate()):
            verdict.status, verdict.code, verdict.reason, verdict.phase = "error", "wrong-rate", f"it {flaw}", "forward"
            subject = dataclasses.replace(subject, place=0, result=np.asarray(results.outputs[0]))
        if verdict.status == "error":
            verdict.reproducer = self._reproducers.write(case, device, inputs, gradients, verdict, subject)
        return verdict

    def _run(self, call: Call, device: str | None, inputs: Sequence[Array], gradients: Mapping[int, Array]) -> Results:
        return self._backend.run(call, inputs, gradients, device)

    def _load(self, case: Case, tensor: Recorded) -> Array:
        return self._whole(case.folder).read(tensor.file, tensor.number)

    def _stored_results(self, case: Case) -> tuple[dict[int, Array], Results]:
        """The gradients that arrived, and what the device made."""
        recorded = [*case.arriving.values(), *(part for parts in case.leaving.values() for part in parts)]
        loaded = {tensor.number: self._load(case, tensor) for tensor in recorded}
        # Gradients are stored without the loss scale, but float16 rounded them with it.
        if any(tensor.dtype == "float16" and loaded[tensor.number].dtype != np.float16 for tensor in recorded):
            loaded = {t.number: dtypes.rounded(loaded[t.number] * case.loss_scale, t.dtype) for t in recorded}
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


def _has_nan(results: Results) -> bool:
    arrays = (*results.outputs, *results.gradients.values())
    return any(values is not None and values.dtype.kind == "f" and np.isnan(values.sum()) for values in arrays)
