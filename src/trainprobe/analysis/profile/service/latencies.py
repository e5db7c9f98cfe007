"""How long requests take, and whether the queue is to blame."""

from __future__ import annotations

import numpy as np

from trainprobe.analysis.profile.service.model import Latency, Request
from trainprobe.common.units import duration_text, milliseconds
from trainprobe.findings import Finding

_FEWEST_REQUESTS = 10  # to say anything about the service
_MOST_QUEUEING = 0.5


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
