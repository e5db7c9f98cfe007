"""The planted faults of `tests/suite`, with the target on the device."""

import dataclasses
import functools

import transformers

from benchmarks.device_check.target import NotRun, expect
from tests.suite.faults import BELOW_THE_FLOOR, FAULTS
from tests.suite.scoring import healthy_error, score
from tests.suite.training import NotPlanted

RELEASE = "5.27."


def is_the_only_origin(fault, target):
    if not transformers.__version__.startswith(RELEASE):
        raise NotRun(f"the right answer is a source line of transformers {RELEASE}x")
    # Two devices draw different dropout masks, so such a pair needs one device.
    bench = fault.bench.but(device=target.device) if fault.bench.dropout else fault.bench
    fault = dataclasses.replace(fault, bench=bench, device=target.device, other_rounding=target.is_simulated)
    if fault.times is not None and not healthy_error(fault, target.recordings):
        raise NotRun("its size is a multiple of the healthy pair's error, which is zero here")
    try:
        outcome = score(fault, target.recordings)
    except NotPlanted as error:
        raise NotRun(f"this device uses another kernel: {error}") from error
    findings = [f"wrong: {', '.join(outcome.wrong) or 'nothing'}", *outcome.comparison.findings]
    errors = [
        found for found in outcome.comparison.findings if found.severity == "error" and "item" not in found.evidence
    ]
    expect(not outcome.wrong and len(errors) == 1, findings)
    return f"{outcome.ratio:.1f} times the healthy pair's error" if fault.times else ""


CHECKS = {
    name: functools.partial(is_the_only_origin, fault) for name, fault in FAULTS.items() if name not in BELOW_THE_FLOOR
}
