"""Generation against the training pass: each token's error in each layer."""

from __future__ import annotations

from typing import Any

from trainprobe.analysis.compare.checks.by_token.compare_tokens import compare_tokens
from trainprobe.analysis.compare.checks.by_token.result import TokenComparison
from trainprobe.findings import Finding
from trainprobe.store.run.reader import open_run
from trainprobe.viewer.inputs import Data
from trainprobe.viewer.site import Site


def compared(site: Site) -> TokenComparison | None:
    """Unless it was asked for, it counts only if the job both generates and trains."""

    def compare() -> TokenComparison | None:
        found = compare_tokens([open_run(given.path) for given in site.having(Data.TOKENS)], site.options())
        return found if found.tokens or site.by_token else None

    return site.remember("tokens", None, compare)


def findings(site: Site) -> list[Finding]:
    return found.findings if (found := compared(site)) else []


def tokens(site: Site) -> dict[str, Any]:
    """The tokens of each sequence, as columns. An error that is not finite is null, like one that is unknown."""
    found, sequences = compared(site), dict[tuple[int, int, int], list[dict[str, Any]]]()
    for token in found.tokens if found else ():
        sequences.setdefault((token["rank"], token["step"], token["sequence"]), []).append(token)
    columns = ("index", "is_decoded", "gap", "errors")
    return {
        "layers": found.layers if found else [],
        "gap": found and found.gap,
        "sequences": [
            {"rank": rank, "step": step, "sequence": sequence, **{name: [t[name] for t in own] for name in columns}}
            for (rank, step, sequence), own in sequences.items()
        ],
    }
