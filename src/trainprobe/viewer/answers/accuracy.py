"""What the recorded steps give: a comparison, a trace of NaN, and the pre-check's report."""

from __future__ import annotations

import dataclasses
import operator

import msgspec

from trainprobe.analysis.compare.checks.resumes import offset_between
from trainprobe.analysis.compare.engine import compare_paths
from trainprobe.analysis.compare.options import Marks
from trainprobe.analysis.compare.readers import subjects
from trainprobe.analysis.compare.verdict import Comparison
from trainprobe.common.pools import local_pool
from trainprobe.errors import TrainprobeError
from trainprobe.findings import Finding
from trainprobe.store import cache
from trainprobe.store.folder import open_folder
from trainprobe.store.run.manifest import damaged, read_json
from trainprobe.store.run.reader import Run, open_run
from trainprobe.store.run.schema import PRECHECK
from trainprobe.viewer.inputs import Data
from trainprobe.viewer.site import Site


@dataclasses.dataclass
class Compared:
    """As much of a `Comparison` as the page shows, in a form that the cache can hold."""

    verdict: str
    findings: list[Finding]
    doubts: list[Finding]
    is_followed: bool
    floors: dict[str, float]
    marks: dict[int, dict[int, Marks]]
    boundaries: dict[tuple[int, str, str], float]

    @classmethod
    def of(cls, comparison: Comparison) -> Compared:
        return cls(*(getattr(comparison, field.name) for field in dataclasses.fields(cls)))


def runs(site: Site) -> list[Run]:
    """The steps of a benchmark go by the target's numbers, as in a comparison."""

    def read() -> list[Run]:
        found = [open_run(given.path) for given in site.having(Data.RECORDING)]
        if site.by_token:  # an engine's run and a trainer's have no calls in common
            return found[-1:]
        if len(found) == 2 and (offset := offset_between(found[0], found[1], site.offset)).steps and offset.is_shared:
            found[0] = found[0].renumbered(offset.steps)
        return found

    return site.remember("runs", None, read)


def layouts_differ(site: Site) -> bool:
    return site.remember("layouts", None, lambda: len(runs(site)) == 2 and subjects.layouts_differ(*runs(site)))


def compared(site: Site, made: Comparison | None = None) -> Compared | None:
    """None for one run of one rank. `made` spares the work to a caller that has just done it, and to later ones."""

    def compare() -> Compared | None:
        paths = [held.path for held in site.having(Data.RECORDING) or site.having(Data.TENSORS)]
        if site.by_token or not paths or (len(paths) == 1 and runs(site) and len(runs(site)[0].workers) == 1):
            return None
        # A running job may have written more since `made` was read.
        is_lasting = made is None or not any(run.ending and run.ending.how == "running" for run in made.runs)
        path = site.cache_path("comparison") if is_lasting else None
        if made is None and (content := cache.kept(path)):
            return msgspec.msgpack.decode(content, type=Compared)
        found = Compared.of(made or compare_paths(paths[0], paths[1] if paths[1:] else None, site.options()))
        as_list = operator.methodcaller("tolist")  # of arrays, and of NumPy's numbers
        cache.keep(path, lambda partial: partial.write_bytes(msgspec.msgpack.encode(found, enc_hook=as_list)))
        if path:
            cache.prune()
        return found

    return site.remember("comparison", None, compare)


def differences(site: Site) -> list[Finding]:
    """Monitored runs record a step after an alarm, so theirs may have none in common."""
    found, recorded = compared(site), site.having(Data.RECORDING)
    are_monitored = recorded and all(Data.METRICS in given.data for given in recorded)
    if found is None or (found.verdict == "inconclusive" and are_monitored):
        return []
    return [finding for finding in found.findings if "item" not in finding.evidence]


def recorded(site: Site) -> dict[int, list[int]]:
    """The target's steps, by rank."""
    return {rank: list(worker.steps) for run in runs(site)[-1:] for rank, worker in run.workers.items()}


def overflows(site: Site) -> list[Finding]:
    from trainprobe.analysis.overflow.tracing import trace_run  # `compare` imports this file, and does not need it

    findings = trace_run(site.path_of(Data.RECORDING), local_pool).findings
    return [finding for finding in findings if finding.code not in ("unseen", "restarted", "rank-missing")]


def precheck_report(site: Site) -> tuple[list[Finding], dict[str, str]]:
    """The findings and each operator's status. It is read, not made: that needs the job's framework and device."""
    folder = open_folder(site.path_of(Data.RECORDING)).child(PRECHECK)
    if not folder.child("result.json").exists():
        return [], {}
    report = read_json(folder, "result.json")
    try:
        findings = [msgspec.convert(finding, Finding) for finding in report["findings"]]
        return findings, {str(api["op"]): str(api["status"]) for api in report["apis"]}
    except (KeyError, TypeError, ValueError, TrainprobeError) as error:
        raise damaged(folder, "result.json", error) from error


def wrong_operators(site: Site) -> list[Finding]:
    return precheck_report(site)[0]
