"""Joining the ranks' outcomes into findings and a verdict."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

from trainprobe.analysis.selfcheck.recorded import recorded_outcomes
from trainprobe.common.spans import format_spans
from trainprobe.errors import TrainprobeError
from trainprobe.findings import Finding, Severity, strict_json, worst_first
from trainprobe.report.result import Result
from trainprobe.store.folder import Folder
from trainprobe.store.run.reader import Run, open_run
from trainprobe.store.run.schema import Phase
from trainprobe.store.run.selfcheck import Check, Outcome, Report, Status, read_report

_ADVICE = {
    "not-repeatable": "Run this call alone several times. Suspect a race in its kernel, or try another device.",
    "unwritten-memory": "Allocate it with `zeros`, or make the kernel write all of it.",
    "gradients-not-repeatable": "Run this call's backward alone several times. Suspect a race or unwritten memory.",
    "samples-leak": "Check the axes of this call: `batch_first`, a `view` in place of a transpose, a sum over axis 0.",
    "future-leaks": "Check the causal mask, or the padding of a convolution.",
    "documents-leak": "Give this call the documents' boundaries, as a mask, `cu_seqlens` or `seq_idx`.",
    "document-positions": "Begin the positions and any recurrent state anew for each document.",
    "padding-leaks": "Pass the padding mask to this call, and count positions from the first real token.",
    "decoding-differs": "Check the positions, the mask and the cache that this call gets for one new token.",
    "dropout-in-evaluation": "Pass `training=self.training`, or a rate of 0 in eval mode.",
    "frozen-weight-trained": "Call `model.train()` before the first step, and before the optimizer is built.",
    "samples-dropped": "Check how it nests and pairs the samples' fields; `zip(..., strict=True)` helps.",
    "workers-share-seed": "Seed each generator in `worker_init_fn`, from `get_worker_info().seed`.",
    "angles-rounded": "Compute positions times frequencies in float32, with autocast off, and cast only the sines.",
    "loss-not-attached": "Go on with the tensor that the function returns.",
    "miscompiled": "Keep this call out of the compiled region with `torch.compiler.disable`, and report it.",
    "recomputation-differs": "Restore the random state and the autocast settings before recomputing.",
    "wrong-derivative": "Compare its backward with autograd's for a plain version of the forward.",
    "labels-shifted": "Shift the labels exactly once. Models of transformers shift them themselves.",
    "loss-counts-padding": "Set the labels of padding to the loss's `ignore_index`.",
    "end-token-ignored": "Mask the labels by the attention mask and not by the token, or pad with another token.",
    "mean-of-means": "Sum each micro-batch's loss, and divide by the count of the whole step.",
    "tie-lost": "Tie them again after `to_empty()`, loading or casting, and before the optimizer is built.",
    "not-saved": "Register it as a persistent buffer or a parameter, and check any override of `state_dict`.",
    "optimizer-not-saved": "Override `state_dict` and `load_state_dict`, so that all state keeps its dtype.",
}
_PHASES = {Check.DERIVATIVES: Phase.BACKWARD, Check.RECOMPUTED: Phase.BACKWARD, Check.ACCUMULATION: Phase.BACKWARD}
_PHASES |= {
    Check.LABELS: Phase.INPUT,
    Check.LOADING: Phase.INPUT,
    Check.TYING: Phase.WEIGHT,
    Check.SAVING: Phase.WEIGHT,
}
_SEVERITIES: dict[Status, Severity] = {Status.FAILED: "error", Status.UNSURE: "warning", Status.WARNED: "warning"}


@dataclasses.dataclass
class Selfcheck(Result):
    """What `selfcheck` found.

    Attributes:
        verdict: "match" if all that applies holds, "diverged" if a check fails, or else "inconclusive".
        findings: The worst first.
        checks: For each check, its `name`, `status` and `message`, and the `error` and `tolerance` that were measured.
        ranks: Those that were checked.
        passes: How many times a rank called the model again.
        seconds: How long that took.
    """

    verdict: str
    findings: list[Finding]
    checks: list[dict[str, Any]]
    ranks: list[int]
    passes: int
    seconds: float

    @property
    def origin(self) -> dict[str, Any] | None:
        """The place of the first error."""
        if self.verdict != "diverged":
            return None
        first = self.findings[0]
        place = {name: getattr(first, name) for name in ("step", "rank", "module", "op", "file", "line")}
        return {"phase": first.evidence["phase"], **place, "error": first.evidence["error"], "inherited": None}

    def to_json(self) -> dict[str, Any]:
        """The result as `--json` prints it."""
        findings = [finding.to_json() for finding in self.findings]
        content: dict[str, Any] = strict_json(vars(self) | {"origin": self.origin, "findings": findings})
        return content


def judge_run(location: str | os.PathLike[str]) -> Selfcheck:
    run = open_run(location)
    if not run.manifest.get("selfcheck"):
        raise TrainprobeError(f"{run.folder.path} holds no self-check; run `trainprobe selfcheck -o RUN COMMAND`")
    reports = {rank: read_report(worker.folder) or Report() for rank, worker in run.workers.items()}
    outcomes = [
        (rank, outcome)
        for rank, worker in run.workers.items()
        for outcome in _with_recorded(reports[rank], worker.steps[min(worker.steps)])
    ]
    outcomes.sort(key=lambda pair: list(Check).index(pair[1].check))
    doubts = _doubts(run, reports)
    statuses = {outcome.status for _, outcome in outcomes}
    is_sure = not doubts and Status.UNSURE not in statuses
    verdict = "diverged" if Status.FAILED in statuses else "match" if is_sure else "inconclusive"
    checks = [_summary(check, [own for _, own in outcomes if own.check is check]) for check in Check]
    passes, seconds = (max(getattr(report, name) for report in reports.values()) for name in ("passes", "seconds"))
    return Selfcheck(verdict, worst_first([*_findings(outcomes), *doubts]), checks, list(reports), passes, seconds)


def _with_recorded(report: Report, step: Folder) -> list[Outcome]:
    """A back end whose recorder cannot see what a check needs has made that check itself."""
    made = {own.check for own in report.outcomes}
    return [*report.outcomes, *(own for own in recorded_outcomes(step) if own.check not in made)]


def _doubts(run: Run, reports: dict[int, Report]) -> list[Finding]:
    doubts = run.unhooked()
    if unfinished := [rank for rank in range(run.world_size) if rank not in reports or not reports[rank].is_complete]:
        message = f"the checks did not finish on rank {format_spans(unfinished)}"
        advice = "See the job's output. On several nodes, copy each node's rank folders into one run."
        doubts.append(Finding("warning", "not-checked", message, advice))
    # A launcher may take our ending of its workers for a failure. A rank that has failed makes no checks.
    if run.ending is not None and run.ending.how == "failed" and (unfinished or run.world_size == 1):
        doubts.append(Finding("warning", "job-failed", f"the job {run.ending.text}", "See the job's output."))
    return doubts


def _findings(outcomes: list[tuple[int, Outcome]]) -> list[Finding]:
    """One for each place. A call that mixes samples also mixes documents, on every rank."""
    found: dict[object, Finding] = {}
    for rank, own in outcomes:
        if own.status not in _SEVERITIES:
            continue
        is_placed = own.file is not None and own.check not in _PHASES
        key = (own.status, own.module, own.file, own.line) if is_placed else (own.code or own.message, own.op)
        if key not in found:
            is_backward = own.code == "gradients-not-repeatable" or "a wrong gradient" in own.message
            phase = _PHASES.get(own.check, Phase.BACKWARD if is_backward else Phase.FORWARD)
            evidence: dict[str, Any] = {
                "phase": phase,
                "error": own.error,
                "tolerance": own.tolerance,
                "checks": [],
                "ranks": [],
            }
            place = rank, own.step, own.module, own.op, own.file, own.line
            code, advice = own.code or "not-checked", _ADVICE.get(own.code, "")
            found[key] = Finding(_SEVERITIES[own.status], code, _sentence(own), advice, *place, evidence)
        for name, value in (("checks", own.check.value), ("ranks", rank)):
            found[key].evidence[name] = list(dict.fromkeys([*found[key].evidence[name], value]))
    return list(found.values())


def _sentence(outcome: Outcome) -> str:
    if outcome.status is Status.UNSURE:
        return f"`{outcome.check.value}` could not be checked: {outcome.message}"
    if outcome.error is None or outcome.tolerance is None:
        return outcome.message + f" (`{outcome.op}`)" * (outcome.check is Check.RECOMPUTED)
    start = f", starting at `{outcome.op}`" if outcome.op and outcome.check not in (*_PHASES, Check.COMPILED) else ""
    return f"{outcome.message}{start}; the error is {outcome.error:.1e}, and rounding explains {outcome.tolerance:.1e}"


def _summary(check: Check, outcomes: list[Outcome]) -> dict[str, Any]:
    outcomes = outcomes or [Outcome(check, Status.UNSURE, "it was not reached")]
    status = min((own.status for own in outcomes), key=list(Status).index)
    # Where one model or optimizer passes and another is left out, both are told.
    shown = [own for own in outcomes if own.status is status or (status is Status.PASSED and check is Check.SAVING)]
    largest = max(shown, key=lambda own: own.error or 0.0)
    message = "; ".join(dict.fromkeys(own.message for own in shown))
    return {
        "name": check.value,
        "status": status.value,
        "message": message,
        "error": largest.error,
        "tolerance": largest.tolerance,
    }
