"""The requests, batches and latencies of an inference service, from whichever data a path holds."""

from __future__ import annotations

from trainprobe.analysis.profile.readers.discovery import find_sources
from trainprobe.analysis.profile.service import ascend
from trainprobe.analysis.profile.service.latencies import latencies_of, queueing_findings
from trainprobe.analysis.profile.service.marked import read_marked
from trainprobe.analysis.profile.service.model import Batch, Latency, Request, Service
from trainprobe.errors import TrainprobeError
from trainprobe.formats.trace_files import list_files

__all__ = ["Batch", "Latency", "Request", "Service", "holds_service", "read_service"]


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
