"""The result of a comparison by token."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

from trainprobe.analysis.compare.checks.by_token.table import Table
from trainprobe.analysis.compare.verdict import Comparison
from trainprobe.findings import strict_json

COLUMNS = ("rank", "step", "sequence", "index", "is_decoded", "generation_logprob", "training_logprob", "gap")
_LAYER = re.compile(r"(?:[^\d.][^.]*\.)*\d+")  # a path whose first number is its last part


@dataclasses.dataclass
class TokenComparison(Comparison):
    """Each of `tokens` has the `COLUMNS`, and `errors` with one relative error for each of `layers`."""

    gap: dict[str, Any] | None = None
    layers: list[str] = dataclasses.field(default_factory=list)
    tokens: list[dict[str, Any]] = dataclasses.field(default_factory=list, repr=False)

    @property
    def origin(self) -> dict[str, Any] | None:
        if not self.faults:
            return None
        first = self.faults[0]
        place = {name: getattr(first, name) for name in ("step", "rank", "module", "op", "file", "line")}
        found: dict[str, Any] = strict_json({key: first.evidence.get(key) for key in ("error", "inherited", "token")})
        return {"phase": first.evidence["phase"], **place, **found}

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"gap": strict_json(self.gap), "layers": self.layers, "tokens": self.tokens}

    def add_tokens(self, tables: list[Table]) -> None:
        """The layers' outputs, the logits, and the point of each fault. A model without a list of layers gives all."""
        points = {finding.evidence.get("point") for finding in (*self.faults, *self.doubts)}
        labels = dict.fromkeys(table.path(column.label) for table in tables for column in table.columns)
        is_layered = any(map(_LAYER.fullmatch, labels))
        chosen = (label for label in labels if _LAYER.fullmatch(label) or label in points or label.endswith("(logits)"))
        self.layers = list(chosen if is_layered else labels)
        for table in tables:
            columns = {table.path(column.label): number for number, column in enumerate(table.columns)}
            own = table.generation.tokens[["sequence", "index", "is_decoded"]].tolist()
            rows = zip(own, table.draws["logprob"].tolist(), table.training.tokens["logprob"].tolist(), strict=True)
            for row, (token, generated, trained) in enumerate(rows):
                logprobs = (generated, trained, generated - trained) if table.is_drawn[row] else (None, None, None)
                values = table.training.process.rank, table.training.header.step, *token, *logprobs
                errors = [float(f"{table.errors[row, columns[n]]:.3g}") if n in columns else None for n in self.layers]
                self.tokens.append(strict_json({**dict(zip(COLUMNS, values, strict=True)), "errors": errors}))
