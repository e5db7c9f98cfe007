"""The one way into a comparison: tell what was given, run the check for it, and judge the coverage.

The rarer checks are imported where they run: imports are half of the time of a usual comparison.
"""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Sequence

from trainprobe.analysis.compare.checks import resumes, tensors
from trainprobe.analysis.compare.checks.calls.compare_runs import compare_runs
from trainprobe.analysis.compare.checks.curves import compare_curves as curves
from trainprobe.analysis.compare.checks.curves.divergence import later_divergence
from trainprobe.analysis.compare.checks.exact import judge_bits
from trainprobe.analysis.compare.coverage import judge_whole_job
from trainprobe.analysis.compare.options import COLUMNS, Options
from trainprobe.analysis.compare.readers.subjects import (
    Location,
    Subject,
    are_logged_curves,
    layouts_differ,
    monitored_pair,
    subject_of,
)
from trainprobe.analysis.compare.roles import compare_roles
from trainprobe.analysis.compare.verdict import Comparison
from trainprobe.analysis.config.compare_configs import configuration_findings
from trainprobe.analysis.pooled import open_for_pool
from trainprobe.errors import TrainprobeError
from trainprobe.store.run.reader import Run, open_run
from trainprobe.store.run.roles import locations_in


def compare(bench: Location, target: Location | None, options: Options) -> Comparison:
    """As `compare_paths`, but monitored runs are compared by their curves, and recorded ones by their settings too."""
    if options.by_token:
        return _compare_by_token(bench, target, options)
    ours, theirs = locations_in(bench), None if target is None else locations_in(target)
    if max(len(ours), len(theirs or ())) > 1:
        return compare_roles(ours, theirs, functools.partial(_compare_one, options=options))
    return _compare_one(next(iter(ours.values())), next(iter(theirs.values())) if theirs else None, options)


def _compare_one(bench: Location, target: Location | None, options: Options) -> Comparison:
    if are_logged_curves(bench, target):
        return _compare_logged(bench, target, options)
    if runs := monitored_pair(bench, target, has_mapping=options.mapping is not None):
        if options.exact:
            raise TrainprobeError("--exact compares the bits of calls, which `monitor` does not keep; record both jobs")
        return curves.compare_curves(*runs, options)
    comparison = compare_paths(bench, target, options)
    if len(comparison.runs) == 2:
        found = configuration_findings(*comparison.runs)
        # The draws are those of each job's own first steps.
        comparison.remarks += (f for f in found if not (comparison.runs[0].offset and f.evidence["item"] == "random"))
    return comparison


def _compare_logged(bench: Location, target: Location | None, options: Options) -> Comparison:
    from trainprobe.analysis.compare.checks.curves.compare_logged import compare_logged
    from trainprobe.analysis.compare.readers.logged import read_job

    if options.exact or options.mapping is not None:
        option = "--exact" if options.exact else "the mapping"
        raise TrainprobeError(f"logged curves hold no calls and no layers; leave {option} out")
    ours = read_job(bench)
    if target is None:
        raise TrainprobeError(f"{bench} holds one job's curves, and only a run can be checked alone; name a second one")
    return compare_logged(ours, read_job(target), options)


def _compare_by_token(bench: Location, target: Location | None, options: Options) -> Comparison:
    from trainprobe.analysis.compare.checks.by_token.compare_tokens import compare_tokens

    if are_logged_curves(bench, target):
        raise TrainprobeError("--by-token needs recorded runs, not logged curves; use `trainprobe record`")
    if (subject := subject_of(bench, target)) is not Subject.RUN:
        raise TrainprobeError(f"--by-token needs recorded runs, not {subject.value}; use `trainprobe record`")
    return compare_tokens([open_run(path) for path in (bench, target) if path is not None], options)


def compare_paths(bench: Location, target: Location | None, options: Options) -> Comparison:
    """Compare the tensors of two recorded runs, two dumps or two checkpoints.

    Args:
        bench: The one that is known to be right.
        target: The one to check. With None, the ranks of `bench` are checked against each other.
        options: The tolerance, the mapping of names, where the work is done, and what is kept of it.
    """
    subject = subject_of(bench, target)
    if (options.exact or options.offset is not None) and (subject is not Subject.RUN or target is None):
        option, given = "--exact" if options.exact else "--offset", "alone" if target is None else subject.value
        raise TrainprobeError(f"{option} needs two runs, and {bench} is {given}; leave {option} out")
    if subject is not Subject.RUN:
        from trainprobe.analysis.compare.checks.dumps.compare_dumps import compare_dumps

        if target is None:
            raise TrainprobeError(f"{bench} is {subject.value}, and only a run can be checked alone; name a second one")
        check = compare_dumps if subject is Subject.DUMP else tensors.compare_checkpoints
        return check(os.path.expanduser(bench), os.path.expanduser(target), options)
    ours = open_for_pool(bench, options.executor)
    if target is not None:
        return _compare_recorded(ours, open_for_pool(target, options.executor), options)
    from trainprobe.analysis.compare.checks.replicas import compare_replicas

    comparison = compare_replicas(ours, options)
    judge_whole_job(comparison, later_divergence)
    return comparison


def _compare_recorded(bench: Run, target: Run, options: Options) -> Comparison:
    """Steps go by the target's numbers."""
    found = resumes.offset_between(bench, target, options.offset)
    offset = found.steps if found.is_shared else 0
    bench, options = bench.renumbered(offset) if offset else bench, dataclasses.replace(options, offset=offset)
    is_cut_otherwise = layouts_differ(bench, target)
    if is_cut_otherwise and options.exact:
        raise TrainprobeError("the runs have different layouts, which add up in different orders; leave --exact out")
    if is_cut_otherwise:
        from trainprobe.analysis.compare.checks.sharded.compare_layouts import compare_layouts

        comparison = compare_layouts(bench, target, options)
    else:
        comparison = compare_runs(bench, target, options)
    comparison.compared["offset"] = offset
    if offset and is_cut_otherwise:
        resumes.name_parts_across_layouts(comparison, offset)
    if offset:
        resumes.judge_resume(comparison)
    elif not found.is_shared:
        resumes.note_unshared(comparison, found.steps)
    judge_whole_job(comparison, later_divergence)
    if found.is_shared and not is_cut_otherwise:
        judge_bits(comparison, is_exact=options.exact)
    resumes.advise_in_own_steps(comparison, offset)
    return comparison


def table_of(bench: Location, target: Location | None) -> tuple[str, Sequence[str]]:
    """The name and the columns of the rows that `compare` gives for `bench` and `target`."""
    if are_logged_curves(bench, target) or monitored_pair(bench, target, has_mapping=False):
        return "curves", curves.COLUMNS
    return ("tensors", tensors.COLUMNS) if subject_of(bench, target) is Subject.CHECKPOINT else ("calls", COLUMNS)
