"""The gap between the sampler's log-probabilities and the trainer's, where the modules before them agree."""

from __future__ import annotations

from typing import Any

import numpy as np

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.checks.by_token.causes import finding_at, token_evidence
from trainprobe.analysis.compare.checks.by_token.rounding import Scan
from trainprobe.analysis.compare.checks.by_token.table import Floats, Table, middle
from trainprobe.findings import Finding, Severity
from trainprobe.store.run.token_trace import How

_SAME_SAMPLING = "Use one temperature on both sides, and turn top-k, top-p and penalties off or apply them in training."


def summarise(gaps: Floats) -> dict[str, Any] | None:
    """`kl` estimates KL(generation ‖ training) from the drawn tokens, and is never negative."""
    if not len(gaps := gaps[np.isfinite(gaps)].astype(float)):
        return None
    sizes, kl = np.abs(gaps), np.expm1(np.minimum(-gaps, 700)) + gaps
    return {"tokens": len(gaps), "mean": float(sizes.mean()), "largest": float(sizes.max()), "kl": float(kl.mean())}


def judge_gaps(table: Table, scan: Scan) -> Finding | None:
    """A warning is for a sampler whose filters change little."""
    tokens = np.isfinite(table.gaps) & ~scan.is_flipped & (table.draws["how"] != How.UNSEEN)
    if not tokens.any():
        return None
    draws, gaps = table.draws[tokens], table.gaps[tokens].astype(float)
    spread = 1 + float(np.sqrt(np.mean(draws["slope"].astype(float) ** 2)))
    noise = th.LOGPROB_MARGIN * max(scan.last_error, scan.rounding) * spread
    is_sampled = bool((draws["how"] == How.SAMPLED).any())
    ours, theirs = middle(draws["temperature"]) or 1.0, table.training.header.temperature
    evidence: dict[str, Any] = token_evidence(table, tokens & (np.abs(table.gaps) >= min(noise, np.abs(gaps).max())))
    evidence |= {"gap": float(np.abs(gaps).mean()), "temperature": ours, "training_temperature": theirs}

    def differs(message: str, *, is_fault: bool = True) -> Finding:
        message += f"; the log-probabilities differ by {evidence['gap']:.2g} on average"
        severity: Severity = "error" if is_fault else "warning"
        return finding_at(table, severity, "sampling-differs", message, _SAME_SAMPLING, "", **evidence)

    is_tempered = abs(ours - 1) > th.OTHER_TEMPERATURE
    if theirs is None:  # a fused head shows only its result
        slopes = draws["slope"].astype(float)
        factor = float(slopes @ gaps / max(slopes @ slopes, 1e-30))
        is_explained = np.var(gaps - factor * slopes) < 0.5 * np.var(gaps)
        if abs(factor) > th.OTHER_TEMPERATURE and is_explained and len(gaps) >= th.MANY_TOKENS:
            message = f"generation samples at temperature {ours:.3g}, and training uses another"
            return differs(message) if is_sampled else None
    elif not is_sampled or (is_tempered and not table.training.sees_calls):
        return None
    elif abs(ours / theirs - 1) > th.OTHER_TEMPERATURE:
        return differs(f"generation samples at temperature {ours:.3g}, and training uses {theirs:.3g}")
    # At temperature 1, the sampler's own part of the gap is known without the noise of the model's.
    own = gaps if is_tempered else (draws["logprob"] - draws["raw"]).astype(float)
    size = max(abs(own.mean()), np.abs(own).mean() - noise * is_tempered)
    kept, vocabulary = int(middle(draws["kept"].astype(float))), int(draws["vocabulary"][0])
    is_filtered = is_sampled and (kept < vocabulary if is_tempered else size > 1e-4)
    if is_filtered or (is_tempered and theirs is not None and size > max(noise, th.SAMPLER_GAP)):
        what = f"keeps {kept:,} of {vocabulary:,} tokens" if kept < vocabulary else "changes the logits"
        is_fault = min(size, evidence["gap"]) > th.SAMPLER_GAP
        if is_fault or evidence["gap"] <= max(noise, 2 * size):
            return differs(f"the sampler {what}, and the training pass does not", is_fault=is_fault)
    if theirs is None and evidence["gap"] > noise:
        message = f"the hidden states agree, but the log-probabilities differ by {evidence['gap']:.2g} on average"
        advice = "Check the fused head: its weights, its dtype, and any scale or soft cap of the logits."
        return finding_at(table, "error", "wrong-result", message, advice, "", **evidence)
    return None
