"""The requests, batches and latencies of an inference service, from whichever data a path holds."""

from __future__ import annotations

import numpy as np

from trainprobe.analysis.profile.readers.discovery import find_sources
from trainprobe.analysis.profile.service import ascend
from trainprobe.analysis.profile.service.model import Latency, Request, Service
from trainprobe.analysis.profile.service.ranges import read_marked
from trainprobe.common.units import duration_text, milliseconds
from trainprobe.errors import TrainprobeError
from trainprobe.findings import Finding
from trainprobe.formats.trace_files import list_files

_FEWEST_REQUESTS = 10  # to say anything about the service
_MOST_QUEUEING = 0.5


def holds_service(path: str) -> bool:
    """Whether Ascend's service data is there, going by the names of files. Raw data counts, so that it is explained."""
    try:
        return any(file.name in ascend.EXPORTED or ascend.RAW.fullmatch(file.name) for file in list_files(path))
    except TrainprobeError:
        return False


def read_service(path: str) -> Service | None:
    """None for a profile with no ranges that tell of requests."""
    files = list_files(path)
    if exported := [file for file in files if file.name in ascend.EXPORTED]:
        return _completed(ascend.read_export(exported))
    if any(ascend.RAW.fullmatch(file.name) for file in files):
        remedy = "run `python -m ms_service_profiler.parse --input-path FOLDER`, and name the output"
        raise TrainprobeError(f"{path} holds the raw data of Ascend's service profiler; {remedy}")
    service = read_marked(find_sources(path))
    return service and _completed(service)


def _completed(service: Service) -> Service:
    requests, batches = service.requests, service.batches
    requests.sort(key=lambda request: request.arrived)
    batches.sort(key=lambda batch: batch.start)
    service.origin = min([request.arrived for request in requests[:1]] + [batch.start for batch in batches[:1]])
    for request in requests:
        for field in ("arrived", "prefill_start", "first_token", "finished"):
            if (moment := getattr(request, field)) is not None:
                setattr(request, field, moment - service.origin)
    for batch in batches:
        batch.start -= service.origin
        batch.end -= service.origin
    service.latencies = latencies_of(requests)
    service.findings += queueing_findings(requests)
    return service


def latencies_of(requests: list[Request]) -> dict[str, Latency]:
    samples: dict[str, list[float]] = {
        "queueing": [each.prefill_start - each.arrived for each in requests if each.prefill_start is not None],
        "first token": [each.first_token - each.arrived for each in requests if each.first_token is not None],
        "per output token": [time for time in map(_per_output_token, requests) if time is not None],
        "whole request": [each.finished - each.arrived for each in requests if each.finished is not None],
    }
    return {name: _summary(times) for name, times in samples.items() if times}


def _per_output_token(request: Request) -> float | None:
    later_tokens = (request.output_tokens or 0) - 1
    if request.first_token is None or request.finished is None or later_tokens < 1:
        return None
    return (request.finished - request.first_token) / later_tokens


def _summary(times: list[float]) -> Latency:
    values = np.array(times, float)
    return Latency(len(times), float(values.mean()), *np.percentile(values, [50, 90, 99, 100]).tolist())


def queueing_findings(requests: list[Request]) -> list[Finding]:
    pairs = [
        (request.prefill_start - request.arrived, request.finished - request.arrived)
        for request in requests
        if request.prefill_start is not None and request.finished is not None
    ]
    waited, whole = sum(pair[0] for pair in pairs), sum(pair[1] for pair in pairs)
    if len(pairs) < _FEWEST_REQUESTS or waited <= whole * _MOST_QUEUEING:
        return []
    mean = waited / len(pairs)
    message = f"requests spend {waited / whole:.0%} of their time waiting for a first batch, {duration_text(mean)} each"
    advice = "Allow larger batches or more KV cache, add a replica, or admit fewer requests at once."
    evidence = {"share": waited / whole, "queueing_ms": milliseconds(mean), "requests": len(pairs)}
    return [Finding("warning", "long-queue", message, advice, evidence=evidence)]
