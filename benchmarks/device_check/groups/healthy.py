"""The healthy pairs of `tests/suite` with the target on the device, and each model with TF32 on and off."""

import functools

import trainprobe
from benchmarks.device_check.target import expect
from tests.suite.healthy import HEALTHY
from tests.suite.training import Job, prepare, train

MODELS = ("llama", "gpt2", "bert", "t5", "mixtral", "vit", "resnet", "convnext")


def matches_both_ways(bench, job, target):
    # A real device has rounding of its own. Two devices draw different dropout masks, so such a pair needs one device.
    job = job.but(device=target.device, other_rounding=job.other_rounding and target.is_simulated)
    bench = bench.but(device=target.device) if bench.dropout else bench
    target.unobserved(lambda: train(job.but(steps=1), prepare(job)))
    runs = [target.recordings.of(bench), target.recordings.of(job)]
    for pair in (runs, runs[::-1]):
        comparison = trainprobe.compare(*pair)
        expect(comparison.verdict == "match", [comparison.verdict, *comparison.findings])
    return ", ".join(sorted({finding.code for finding in comparison.findings if finding.severity == "warning"}))


PAIRS = HEALTHY | {f"tf32-{model}": (Job(model), Job(model, tf32=True)) for model in MODELS}
CHECKS = {name: functools.partial(matches_both_ways, *jobs) for name, jobs in PAIRS.items()}
