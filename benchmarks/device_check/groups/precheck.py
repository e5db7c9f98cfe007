"""The device's own kernels pass the pre-check, and the wrong kernels of `tests/precheck` are named."""

import functools

from benchmarks.device_check.target import NotRun, expect
from tests.precheck.checking import blamed
from tests.precheck.kernels import FAULTS, job, run_job

JOBS = {
    "llama-float32": job("llama"),
    "llama-tf32": job("llama", tf32=True),
    "resnet-float32": job("resnet"),
    "resnet-tf32": job("resnet", tf32=True),
    "gpt2-float16": job("gpt2", "float16", dropout=0.1, clip=True),
    "t5-autocast": job("t5", "autocast", clip=True),
    "vit-bfloat16": job("vit", "bfloat16"),
}


def passes(job, target):
    target.unobserved(run_job, job.but(device=target.device))
    result = target.precheck(run_job, job.but(device=target.device))
    remark = f"{result.checked} of {result.signatures} signatures checked"
    expect(not blamed(result) and result.checked >= 0.95 * result.signatures > 0, [remark, *result.findings])
    return remark


def is_named(fault, target):
    job = fault.job.but(device=target.device)
    if not target.unobserved(run_job, job, fault)[1]:
        raise NotRun(f"this device uses another kernel than `{fault.kernel}`")
    result = target.precheck(run_job, job, fault)
    expect(blamed(result) and all(fault.blames(*found) for found in blamed(result)), result.findings)


CHECKS = {
    **{f"healthy-{name}": functools.partial(passes, job) for name, job in JOBS.items()},
    **{name: functools.partial(is_named, fault) for name, fault in FAULTS.items()},
}
