"""trainprobe compare, for two monitored runs."""

from __future__ import annotations

import json
import os
import tempfile

from trainprobe.analysis.compare.checks.curves.compare_curves import COLUMNS, CurveComparison, compare_curves
from trainprobe.cli.screens.compare import VERDICT_STYLES
from trainprobe.errors import TrainprobeError
from trainprobe.report.tables import TableFiles
from trainprobe.report.terminal import Screen
from trainprobe.store.folder import Folder, open_folder


def report_curves(bench: Folder, target: Folder, tolerance: float, output: str | None, *, as_json: bool) -> str:
    """Returns the verdict."""
    comparison = compare_curves(bench, target, tolerance)
    written = (
        []
        if output is None
        else [
            os.path.join(output, name)
            for name in _write(comparison, [bench.path, target.path], tolerance, open_folder(output))
        ]
    )
    screen, findings, headline = Screen(stderr=as_json), comparison.findings, "the curves do not diverge"
    if comparison.verdict != "match":
        headline, findings = findings[0].message, findings[1:]
    screen.line((comparison.verdict.upper(), VERDICT_STYLES[comparison.verdict]), "  ", (headline, "bold"))
    screen.line()
    if (origin := comparison.origin) is not None:
        screen.field("when", f"{origin['phase']}, step {origin['step']}")
        screen.field("module", *([] if origin["module"] is None else [origin["module"] or "(top level)"]))
    screen.field("advice", *([] if comparison.verdict == "match" else [comparison.findings[0].advice]))
    if (loss := comparison.gaps.get("loss")) is not None:
        rows = sorted({0, min(loss.row_at(origin["step"] if origin else 0), len(loss.steps) - 1), len(loss.steps) - 1})
        screen.field(
            "loss", *(f"step {loss.steps[r]}: {loss.target[r, 0]:.7g} against {loss.bench[r, 0]:.7g}" for r in rows)
        )
    screen.field("compared", f"{comparison.compared['steps']:,} steps and {comparison.compared['layers']:,} layers")
    screen.findings(findings, len(findings))
    screen.field("wrote", *written)
    if as_json:
        print(json.dumps(comparison.to_json(), allow_nan=False))
    return comparison.verdict


def _write(comparison: CurveComparison, paths: list[str], tolerance: float, output: Folder) -> list[str]:
    from trainprobe.viewer.report import PAGE, report
    from trainprobe.viewer.site import Site

    try:
        with tempfile.TemporaryDirectory(prefix="trainprobe-") as scratch:
            table = TableFiles(scratch, "curves", COLUMNS)
            for row in comparison.rows():
                table.add(row)
            table.close(comparison.findings)
            for name in table.names:
                output.write(name, Folder(scratch).read(name))
        output.write("result.json", json.dumps(comparison.to_json(), indent=1).encode())
        output.write(PAGE, report(Site(paths, tolerance=tolerance)))
    except OSError as error:
        raise TrainprobeError(f"cannot write to {output.path}: {error.strerror or error}; choose another -o") from error
    return [PAGE, *table.names, "result.json"]
