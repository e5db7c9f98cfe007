"""Comparing generation with the training pass over the same tokens, in one run or between two."""

from __future__ import annotations

import numpy as np

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align.mapping import Mapping
from trainprobe.analysis.compare.checks.by_token import evidence
from trainprobe.analysis.compare.checks.by_token.causes import explain, finding_at, token_evidence
from trainprobe.analysis.compare.checks.by_token.gaps import judge_gaps, summarise
from trainprobe.analysis.compare.checks.by_token.result import TokenComparison
from trainprobe.analysis.compare.checks.by_token.rounding import Scan
from trainprobe.analysis.compare.checks.by_token.sequences import Pairing, Process, pair_sequences, processes_of
from trainprobe.analysis.compare.checks.by_token.table import Table
from trainprobe.analysis.compare.checks.by_token.weights import check_weights
from trainprobe.analysis.compare.coverage import judge_endings
from trainprobe.analysis.compare.options import Options
from trainprobe.findings import Finding
from trainprobe.numerics import dtypes
from trainprobe.store.run.reader import Run
from trainprobe.store.run.token_trace import Cut


def compare_tokens(runs: list[Run], options: Options) -> TokenComparison:
    """Of two runs, either may be the engine's."""
    processes = [processes_of(run, number) for number, run in enumerate(runs)]
    sides = [(processes[0], processes[-1]), (processes[-1], processes[0])][: len(runs)]
    paired = ((*own, pair_sequences(*own)) for own in sides)
    generating, training, pairing = max(paired, key=lambda own: (bool(own[2].pairs), bool(own[2].generated)))
    tables = [table for pairs in pairing.groups() if len((table := Table(pairs, options.mapping)).errors)]
    result = TokenComparison(_compared(generating, pairing, tables), tuple(runs))
    names = ["job"] if len(runs) == 1 else [f"job of {run.folder.path}" for run in runs]
    result.doubts, result.remarks = judge_endings(zip(names, (run.ending for run in runs), strict=True), "record")
    result.doubts += [finding for name, run in zip(names, runs, strict=True) for finding in run.unhooked(name)]
    result.doubts += evidence.missing_passes(generating, training, pairing)
    explained = len(result.doubts)
    result.doubts += evidence.missing_tokens(generating, training, pairing)
    scans = [_judge(table, result, options.tolerance) for table in tables]
    if tables and not result.faults:
        # It explains why tokens are missing, and is explained by missing passes.
        result.doubts[explained:explained] = evidence.unseen_logprobs(tables)
        result.floors = _floors(tables, scans)
    decoded = result.compared["trained"] - len(pairing.pairs)  # a sequence's last draw is not fed to the model
    if not result.doubts and (not tables or result.compared["decoded"] < th.COMPARED_TOKENS * decoded):
        message = "too few decoded tokens could be told from those of the other sequences in their batch"
        result.warn("nothing-comparable", message, "Generate different completions.", is_doubt=True)
    for findings in (result.faults, result.doubts, result.remarks):
        findings[:] = _distinct(findings)
    result.gap = summarise(np.concatenate([np.zeros(0), *(table.gaps for table in tables)]))
    result.add_tokens(tables)
    pairs = (
        (own.trained.module, own.generated.module)
        for table in tables
        for own in table.columns
        if not own.trained.is_input and not own.generated.is_input
    )
    result.mapping = Mapping({theirs: ours for theirs, ours in pairs if theirs != ours})
    return result


def _judge(table: Table, result: TokenComparison, tolerance: float) -> Scan:
    scan = Scan(table, tolerance)
    weights = check_weights(table.generation.model, table.training.model, table.generated_name)
    if (fault := explain(table, scan, weights)) is not None:
        result.faults.append(fault)
    if scan.first is None and (found := judge_gaps(table, scan)) is not None:
        (result.faults if found.severity == "error" else result.remarks).append(found)
    if fault is not None:
        return scan
    result.doubts += evidence.weak_evidence(table, scan)
    if scan.ties:
        tokens, module = np.any([own.tokens for own in scan.ties], 0), scan.ties[0].module
        message = f"near ties in routing send {tokens.sum():,} of {len(tokens):,} tokens to other experts"
        advice = "Rounding does this. To close their gap, replay the generation's choices in training."
        found = finding_at(table, "warning", "near-tie", message, advice, module, **token_evidence(table, tokens))
        found.evidence["gap"] = summarise(table.gaps[tokens])
        result.remarks.append(found)
    if dtypes.unit(dtype := table.generation.dtype_in("")) != dtypes.unit(scan.dtype):
        message = f"generation computes in {dtype}, and training in {scan.dtype}"
        result.warn("precision-differs", message, "A fault below the coarser rounding cannot be seen.")
    if weights.unpaired:
        message = (
            f"generation has no counterpart of `{table.path(weights.unpaired[0])}`, so it is judged only by its effect"
        )
        result.warn("weights-unpaired", message)
    return scan


def _distinct(findings: list[Finding]) -> list[Finding]:
    """A later step or another rank repeats a finding."""
    first: dict[tuple[str, str | None], Finding] = {}
    for finding in findings:
        first.setdefault((finding.code, None if finding.step is not None else finding.advice), finding)
    return list(first.values())


def _compared(generating: list[Process], pairing: Pairing, tables: list[Table]) -> dict[str, object]:
    return {
        "kind": "tokens",
        "ranks": sorted({table.training.process.rank for table in tables}),
        "steps": sorted({table.training.header.step for table in tables}),
        "sequences": len(pairing.pairs),
        "is_sample": any(Cut.SAMPLE in process.trace.cuts for process in generating),
        "tokens": sum(len(table.errors) for table in tables),
        "decoded": sum(int(table.is_decoded.sum()) for table in tables),
        "drawn": pairing.drawn,
        "trained": sum(pair.shared for pair in pairing.pairs),
        "after_update": pairing.after_update,
        "points": max((len(table.columns) for table in tables), default=0),
    }


def _floors(tables: list[Table], scans: list[Scan]) -> dict[str, float]:
    by_module: dict[str, float] = {}
    for table, scan in zip(tables, scans, strict=True):
        for column, allowed in scan.allowed.items():
            module = table.path(table.columns[column].module)
            by_module[module] = min(by_module.get(module, np.inf), th.TOKEN_SUSPECT * allowed)
    return {module: float(floor) for module, floor in by_module.items()}
