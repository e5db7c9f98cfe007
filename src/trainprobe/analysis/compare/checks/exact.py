"""Whether two recorded runs are bit-identical: the verdict under `--exact`, and a remark without it."""

from __future__ import annotations

import dataclasses
import math

from trainprobe.analysis.compare.nondeterminism import is_nondeterministic
from trainprobe.analysis.compare.origins import Origin
from trainprobe.analysis.compare.verdict import RUN_NAMES, Comparison
from trainprobe.findings import Finding
from trainprobe.store.run import schema
from trainprobe.store.run.manifest import read_json
from trainprobe.store.run.schema import Phase

_RERUN = (
    "Record the target again. If another call differs then, or none, suspect the hardware; if this one does, compare "
    "the kernels: the libraries' versions, the number of threads, and the inputs' strides."
)


def judge_bits(comparison: Comparison, *, is_exact: bool) -> None:
    """For a comparison of two runs of one layout."""
    origin, unknown = comparison.bits.first, comparison.bits.unknown
    later = _first_other_loss(comparison) if origin is None else None
    is_known = bool(comparison.compared["tensors"]) and not unknown
    is_identical = False if origin is not None or later is not None else True if is_known else None
    comparison.compared |= {"exact": is_exact, "bit_identical": is_identical}
    if not is_exact:
        if origin is not None and not (unknown or comparison.faults or comparison.is_followed):
            comparison.remarks.append(dataclasses.replace(_finding(origin), severity="info"))
        elif later is not None and is_known and comparison.verdict == "match":
            comparison.remarks.append(dataclasses.replace(later, severity="info", evidence={}))
        return
    if origin is not None:
        if _is_same_call(origin, comparison.first_origin) and origin.evidence["equal_inputs"]:
            del comparison.faults[0]
        comparison.faults.insert(0, _finding(origin))
        comparison.first_origin, comparison.floors = origin, {}
    if unknown:
        comparison.doubts.append(_undigested(comparison))
    if later is not None and not any(doubt.code == later.code for doubt in comparison.doubts):
        comparison.doubts.append(later)


def _is_same_call(first: Origin, other: Origin | None) -> bool:
    return other is not None and (first.step, first.rank, first.call) == (other.step, other.rank, other.call)


def _finding(origin: Origin) -> Finding:
    equal, is_recomputed = origin.evidence["equal_inputs"], origin.evidence.get("is_recomputed")
    phase = Phase.FORWARD if is_recomputed else origin.phase
    is_known = not origin.tensor and is_nondeterministic(origin.op, phase, origin.evidence.get("device", "cpu"))
    call = f"the backward pass of `{origin.op}`" if phase == Phase.BACKWARD else f"`{origin.op}`"
    call = f"the recomputation of {call}" if is_recomputed else call
    call += f", in {origin.evidence['written']}" if "written" in origin.evidence else ""
    message = f"the bits first differ in step {origin.step}, at {call}"
    if origin.tensor:
        message = (
            f"the bits first differ in step {origin.step}, in {origin.tensor}, before any recorded call changes it"
        )
        advice = "Check how it is created or loaded; `--deterministic` seeds the generators."
        if origin.step and origin.phase != Phase.INPUT:
            advice = "Record the step before it too. If that step has the same bits, suspect the memory."
    elif equal is False:
        message += f": {origin.details[0] if origin.details else 'its inputs differ'}"
        advice = "Make this the same in both runs, then record again."
    elif origin.phase == Phase.COMMUNICATION:
        message += ", although the recorded ranks gave it the same inputs"
        advice = "Record every rank. If none differs earlier, fix the order of the reduction, as `NCCL_ALGO` does."
    else:
        message += ", which has the same inputs in both runs" if equal else ", whose inputs agree to within rounding"
        message += f"; its kernel is {'' if is_known else 'not '}known to be nondeterministic"
        advice = "Record both runs with `--deterministic`, and compare those." if is_known else _RERUN
    origin.evidence["nondeterministic"] = is_known
    return dataclasses.replace(origin.finding("error"), message=message, advice=advice)


def _undigested(comparison: Comparison) -> Finding:
    rank, step = comparison.compared["ranks"][0], comparison.compared["steps"][0]
    folders = (run.workers[rank].steps for run in comparison.runs)
    markers = [read_json(steps.get(step) or next(iter(steps.values())), schema.MARKER) for steps in folders]
    devices = [marker.get("device") for marker in markers]
    if old := [name for name, marker in zip(RUN_NAMES, markers, strict=True) if not marker.get("has_digests")]:
        reason, advice = f"an earlier trainprobe recorded the {old[0]}", f"Record the {' and the '.join(old)} again."
    elif devices[0] != devices[1]:
        reason = f"the benchmark ran on `{devices[0]}` and the target on `{devices[1]}`"
        advice = "Record both on one kind of device, or leave `--exact` out."
    else:
        reason = "their device cannot compute a digest, or they lie on the host in only one run"
        advice = "Leave `--exact` out."
    message = f"the bits of {comparison.bits.unknown:,} tensors could not be compared, because {reason}"
    return Finding("warning", "bits-unknown", message, advice)


def _first_other_loss(comparison: Comparison) -> Finding | None:
    """The losses are stored with all of float32's digits."""
    bench, target = comparison.runs
    if bench.workers.keys() != target.workers.keys():
        return None
    ours, theirs = bench.losses.by_step, target.losses.by_step
    for step in sorted(ours.keys() & theirs.keys() - set(comparison.compared["steps"])):
        if ours[step] != theirs[step] and not (math.isnan(ours[step]) and math.isnan(theirs[step])):
            message = (
                f"the recorded steps have the same bits, but the loss of step {step} is {theirs[step]:.9g} in the "
                f"target and {ours[step]:.9g} in the benchmark"
            )
            there = f"{max(0, step - 2)}-{step}"
            advice = f"Record both jobs with --steps {there}, and compare those runs."
            return Finding("warning", "losses-diverge", message, advice, step=step, evidence={"record_steps": there})
    return None
