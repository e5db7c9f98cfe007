"""The rank behind a log's name, or behind the label that a platform gave a line."""

from __future__ import annotations

import collections
import os
import re
from collections.abc import Iterable, Sequence

from trainprobe.analysis.diagnose.logs.scan import Scan

TORCHRUN_PATH = re.compile(r"(.*)/attempt_(\d+)/(\d{1,7})/std(?:out|err)\.log")
_RANK_IN_NAME = re.compile(r"(?i)(?:proc-rank-|(?:^|[_.-])(?:worker_(?:.*_)?|rank[_-]?|workerlog\.))(\d{1,7})(?!\d)")
_TASK = re.compile(r"(?:^| )(?:(\d{1,7}):|\[(?:\d+,)?(\d{1,7})\](?:<std\w+>:)?)(?: |$)")
_ROLE = re.compile(
    r"(?i)(?<![a-z])(master|chief|worker|trainer|replica|task|proc|(?:mpi)?rank)[-_.:= ]?(\d{1,7})(?!\d)"
)
_NUMBERED = re.compile(
    r"(.*?(?:^|[-_./]))(\d{1,7})(?:-[a-z0-9]{5})?((?![a-z0-9])\D*)"
)  # a pod's name may end at random
_NOT_RANKS = re.compile(
    r"(?i)(node|host|machine|server|algo|run|attempt|try|seed|epoch|fold|exp|part|log|engine)[-_.]$"
)


def rank_of(path: str) -> int | None:
    if match := TORCHRUN_PATH.fullmatch(path):
        return int(match[3])
    *folders, name = path.split(os.sep)
    in_folders = (re.fullmatch(r"rank_?(\d{1,7})", folder) for folder in folders[:-5:-1])
    match = _RANK_IN_NAME.search(name) or next(filter(None, in_folders), None)
    return int(match[1]) if match else None


def file_ranks(scans: Sequence[Scan]) -> dict[str, int | None]:
    """torchrun names folders by local rank. One line with a global rank places its whole node."""
    ranks = {scan.path: rank_of(scan.path) for scan in scans}
    nodes = {scan.path: match[1] for scan in scans if (match := TORCHRUN_PATH.fullmatch(scan.path))}
    firsts = {
        nodes[scan.path]: clue.rank - (ranks[scan.path] or 0)
        for scan in scans
        if scan.path in nodes
        for clue in scan.clues
        if clue.rank is not None and clue.stack
    }
    is_one_node = len(set(nodes.values())) == 1
    for path, node in nodes.items():
        ranks[path] = (ranks[path] or 0) + firsts.get(node, 0) if node in firsts or is_one_node else None
    return ranks


def apply_task_numbers(scans: Sequence[Scan], ranks: dict[str, int | None]) -> None:
    """A task or pod is a rank, unless something shows that it ran several. Fills in the clues, exits and `ranks`."""
    unnamed = [scan for scan in scans if ranks[scan.path] is None and not TORCHRUN_PATH.fullmatch(scan.path)]
    root = os.path.commonpath([os.path.dirname(os.path.abspath(scan.path)) for scan in unnamed] or ["/"])
    names = {scan.path: os.path.relpath(scan.path, root) for scan in unnamed}
    of_file = _numbers(names.values())
    of_label = _numbers({label for scan in unnamed for label in (*scan.labels.values(), *scan.progress)})
    guesses = [
        (clue, of_label.get(scan.labels.get(clue.offset, ""), of_file.get(names[scan.path])))
        for scan in unnamed
        for clue in scan.clues
        if clue.offset in scan.labels
    ]
    has_engine = any(scan.exits.has_engine for scan in scans)
    if has_engine or any(None not in (clue.rank, guess) and clue.rank != guess for clue, guess in guesses):
        return
    for clue, guess in guesses:
        clue.rank = guess if clue.rank is None else clue.rank
    for scan in unnamed:
        scan.exits.take_tasks_for_ranks(are_labelled=bool(of_label or of_file))
        if not any(label in of_label for label in scan.labels.values()) and not scan.exits.by_process:
            ranks[scan.path] = of_file.get(names[scan.path])


def _numbers(names: Iterable[str]) -> dict[str, int]:
    """By a task's label; by a role, as in job-worker-2; or where names differ only in a number that counts from 0."""
    numbers, roles = {}, {}
    series: dict[tuple[str, str], dict[str, int]] = collections.defaultdict(dict)
    for name in names:
        if task := _TASK.search(name):
            numbers[name] = int(task[1] or task[2])
        elif found := _ROLE.findall(name):
            roles[name], numbers[name] = found[-1][0].lower(), int(found[-1][1])
        elif (match := _NUMBERED.fullmatch(name)) and not _NOT_RANKS.search(match[1]):
            series[match[1], match[3]][name] = int(match[2])
    if {"master", "chief"} & set(roles.values()) and any(roles[n] == "worker" and not numbers[n] for n in roles):
        numbers |= {name: numbers[name] + 1 for name in roles if roles[name] == "worker"}  # as Kubeflow counts
    for members in series.values():
        if len(members) > 1 and sorted(members.values()) == list(range(len(members))):
            numbers |= members
    return numbers
